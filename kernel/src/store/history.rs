//! Why the machine has booted each time, and its last crash. `docs/internals/store.md` has the format.

use alloc::boxed::Box;
use alloc::string::String;
use core::time::Duration;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::direct::Direct;
use super::format::{BLOCK, HISTORY_OFFSET};

const MAGIC: [u8; 8] = *b"PolluxH1";
const TEXT_SIZE: usize = BLOCK - 128;

/// How a run ends, which is the cause of the next boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The power was cut, the machine was reset, or it has never run.
    PowerOn,
    /// The power button was pressed.
    Shutdown,
    /// An operator asked for a restart.
    Reboot,
    /// An operator asked for another firmware.
    Upgrade,
    /// A panic or an exception.
    Panic,
    /// A core was stuck.
    Watchdog,
    /// It stopped before it served, or a firmware failed its trial.
    FailedBoot,
}

impl Cause {
    /// In the order of their numbers, with their names.
    pub(crate) const ALL: [(Self, &str); 7] = [
        (Self::PowerOn, "power_on"),
        (Self::Shutdown, "shutdown"),
        (Self::Reboot, "reboot"),
        (Self::Upgrade, "upgrade"),
        (Self::Panic, "panic"),
        (Self::Watchdog, "watchdog"),
        (Self::FailedBoot, "failed_boot"),
    ];

    fn numbered(number: u8) -> Self {
        Self::ALL
            .get(usize::from(number))
            .map_or(Self::PowerOn, |it| it.0)
    }

    pub(crate) fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    magic: [u8; 8],
    /// Of all that follows.
    checksum: U32,
    ending: u8,
    /// Zero if there has been none.
    crash: u8,
    reserved: [u8; 2],
    generation: U64,
    crashed_at: U64,
    boots: [U32; 12],
    version: [u8; 48],
    lines: [u8; TEXT_SIZE],
}

const _: () = assert!(size_of::<Record>() == BLOCK);

impl Record {
    fn sum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[core::mem::offset_of!(Self, ending)..])
    }
}

/// What the store knows of the earlier runs.
#[derive(Clone)]
pub struct Past {
    pub(crate) cause: Cause,
    /// By cause, this one included.
    pub(crate) boots: [u32; Cause::ALL.len()],
    pub(crate) crash: Option<Crash>,
}

#[derive(Clone)]
pub(crate) struct Crash {
    pub cause: Cause,
    pub unix_time: Option<Duration>,
    pub version: String,
    /// The console's last, which end with the cause and the callers.
    pub lines: String,
}

/// Records how this run ends. It waits for the drive, so it is for the boot and the end alone.
pub struct History {
    disk: Direct,
    place: u64,
    record: Box<Record>,
}

impl History {
    /// Counts this boot. `None` if the store at `start` cannot be read.
    pub(super) fn open(
        disk: Direct,
        start: u64,
        clock: &dyn Fn() -> Duration,
    ) -> Option<(Self, Past)> {
        let place = start + HISTORY_OFFSET as u64;
        let copies = disk.finish(clock, disk.read(place, 2 * BLOCK))?;
        let copies = copies
            .chunks(BLOCK)
            .filter_map(|it| Record::read_from_bytes(it).ok());
        let whole = copies.filter(|it| it.magic == MAGIC && it.checksum == it.sum());
        let newest = whole.max_by_key(|it| it.generation.get());
        let mut record = Box::new(newest.unwrap_or_else(Record::new_zeroed));
        let cause = Cause::numbered(record.ending);
        let count = &mut record.boots[cause as usize];
        count.set(count.get().saturating_add(1));
        let text = |it: &[u8]| String::from_utf8_lossy(it).trim_end_matches('\0').into();
        let past = Past {
            cause,
            boots: core::array::from_fn(|index| record.boots[index].get()),
            crash: (record.crash != 0).then(|| Crash {
                cause: Cause::numbered(record.crash),
                unix_time: (record.crashed_at != 0)
                    .then(|| Duration::from_secs(record.crashed_at.get())),
                version: text(&record.version),
                lines: text(&record.lines),
            }),
        };
        if let Cause::Panic | Cause::Watchdog | Cause::FailedBoot = cause {
            log::warn!(
                "the last run ended in a crash ({}): `pollux status` shows it",
                cause.name()
            );
        }
        let mut history = Self {
            disk,
            place,
            record,
        };
        history.end(Cause::PowerOn, clock);
        Some((history, past))
    }

    /// Saves what the next boot will count. It allocates nothing.
    pub fn end(&mut self, cause: Cause, clock: &dyn Fn() -> Duration) {
        if !self.disk.seize() {
            return;
        }
        let Self {
            disk,
            record,
            place,
        } = self;
        (record.magic, record.ending) = (MAGIC, cause as u8);
        record
            .generation
            .set(record.generation.get().wrapping_add(1));
        record.checksum = record.sum().into();
        // The other copy stays whole meanwhile.
        let place = *place + record.generation.get() % 2 * BLOCK as u64;
        disk.finish(clock, async {
            disk.write(place, record.as_bytes()).await?;
            disk.flush().await
        });
    }

    /// Takes a crash into the record, for [`end`](Self::end) to save. It allocates nothing.
    pub fn note_crash(
        &mut self,
        cause: Cause,
        unix_time: Option<Duration>,
        version: &str,
        mut lines: &str,
    ) {
        while lines.len() > TEXT_SIZE {
            lines = lines.split_once('\n').map_or("", |it| it.1);
        }
        let record = &mut *self.record;
        record.crash = cause as u8;
        record
            .crashed_at
            .set(unix_time.map_or(0, |it| it.as_secs()));
        for (field, text) in [
            (&mut record.version[..], version),
            (&mut record.lines, lines),
        ] {
            field.fill(0);
            field
                .iter_mut()
                .zip(text.bytes())
                .for_each(|(to, from)| *to = from);
        }
    }
}
