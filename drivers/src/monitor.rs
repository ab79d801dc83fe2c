//! What a drive's queues share. No command that succeeds in time writes to it.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use core::time::Duration;

use log::{info, warn};
use spin::mutex::SpinMutex;

use super::{Disk, Smart};

/// So many failures with no success between them are more than bad luck.
const FAILING_AFTER: u32 = 4;
/// With the time for a reset, this stays below the 30 s after which Linux gives up on a command.
const DEFAULT_TIMEOUT_SECONDS: u32 = 20;

/// Whether a drive serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It takes commands.
    Healthy,
    /// It takes commands, but its SMART log has a critical warning.
    Warning,
    /// It takes commands, but has failed all the last ones.
    Failing,
    /// It stopped answering or reported a fault, and is being reset.
    Resetting,
    /// A reset did not bring it back. Its commands fail at once, and it is tried again and again.
    Failed,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Healthy => "healthy",
            Self::Warning => "warning",
            Self::Failing => "failing",
            Self::Resetting => "resetting",
            Self::Failed => "failed",
        })
    }
}

/// What the queues are to do. The first queue orders it, and each says when it has obeyed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Serving,
    /// Leave the drive alone, and keep its commands: it may still use their data.
    Stopping,
    /// The drive has let go. Fail every command, and keep the ring as new.
    Released,
}

/// A dropped queue's report, in place of a phase.
const GONE: u8 = u8::MAX;

#[derive(Default)]
#[repr(align(64))]
struct Report {
    phase: AtomicU8,
    age: AtomicU8,
}

type Notice = Box<dyn Fn() + Send + Sync>;

/// A drive as any core may see it.
pub struct Monitor {
    pub(super) serial: String,
    health: AtomicU8,
    resets: AtomicU32,
    /// The commands that have failed since one succeeded.
    failures: AtomicU32,
    smart: SpinMutex<Option<Smart>>,
    timeout_seconds: AtomicU32,
    pub(super) cache_losses: Arc<AtomicU32>,
    phase: AtomicU8,
    reports: Box<[Report]>,
    /// The [`disk_bit`] of each disk that stopped queues have written through the cache.
    written: AtomicU64,
    /// The id of each disk with a cache, ascending, and whether its next flush must fail.
    losses: Box<[(u32, AtomicBool)]>,
    /// The id of each disk, and the most blocks that it has had.
    sizes: Box<[(u32, AtomicU64)]>,
    is_unplugged: AtomicBool,
    /// Whether its driver has ceased to touch it.
    is_dropped: AtomicBool,
    shutdown_notice: Notice,
}

/// Disks that share a bit share each other's false alarms.
#[inline]
pub(super) fn disk_bit(disk: u32) -> u64 {
    1 << (disk % u64::BITS)
}

impl Monitor {
    /// The drive's health.
    pub fn health(&self) -> Health {
        match self.health.load(Relaxed) {
            it if it == Health::Resetting as u8 => Health::Resetting,
            it if it == Health::Failed as u8 => Health::Failed,
            _ if self.failures.load(Relaxed) >= FAILING_AFTER => Health::Failing,
            _ if self.smart().is_some_and(|it| it.critical_warning != 0) => Health::Warning,
            _ => Health::Healthy,
        }
    }

    /// The drive's latest figures, if it has any.
    pub fn smart(&self) -> Option<Smart> {
        *self.smart.lock()
    }

    /// Sets how long the drive may hold a command before it is reset: at most 900 s.
    pub fn set_timeout(&self, seconds: u32) {
        self.timeout_seconds.store(seconds, Relaxed);
    }

    /// The blocks of each disk, in order. A disk may have grown since it was brought up.
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        self.sizes.iter().map(|(_, blocks)| blocks.load(Relaxed))
    }

    /// Says that the drive has left the bus. Its commands fail from then on.
    pub fn unplug(&self) {
        self.is_unplugged.store(true, Relaxed);
    }

    /// Whether its driver has let go of an unplugged drive, so that another may take its place.
    pub fn is_gone(&self) -> bool {
        self.is_unplugged() && self.is_dropped.load(Acquire)
    }

    /// How often the drive has been reset.
    pub fn resets(&self) -> u32 {
        self.resets.load(Relaxed)
    }

    /// Tells a drive that serves that the power is about to go, and waits up to 5 s for it to get
    /// ready. Submit nothing to it afterwards.
    pub fn shut_down(&self) {
        if !matches!(self.health(), Health::Resetting | Health::Failed) {
            (self.shutdown_notice)();
        }
    }

    pub(super) fn new(serial: &str, disks: &[Disk], queues: usize, notice: Notice) -> Self {
        let cached = disks.iter().filter(|disk| disk.geometry.write_cache);
        Self {
            serial: serial.into(),
            health: AtomicU8::new(Health::Healthy as u8),
            resets: AtomicU32::new(0),
            failures: AtomicU32::new(0),
            smart: SpinMutex::new(None),
            timeout_seconds: AtomicU32::new(DEFAULT_TIMEOUT_SECONDS),
            cache_losses: Arc::default(),
            phase: AtomicU8::new(Phase::Serving as u8),
            reports: (0..queues).map(|_| Report::default()).collect(),
            written: AtomicU64::new(0),
            losses: cached.map(|disk| (disk.id, false.into())).collect(),
            sizes: (disks.iter().map(|it| (it.id, it.geometry.blocks.into()))).collect(),
            is_unplugged: false.into(),
            is_dropped: false.into(),
            shutdown_notice: notice,
        }
    }

    pub(super) fn set_health(&self, health: Health) {
        self.health.store(health as u8, Relaxed);
        (self.resets).fetch_add((health == Health::Resetting).into(), Relaxed);
    }

    pub(super) fn is_unplugged(&self) -> bool {
        self.is_unplugged.load(Relaxed)
    }

    pub(super) fn report_dropped(&self) {
        self.is_dropped.store(true, Release);
    }

    pub(super) fn report_size(&self, disk: u32, blocks: u64) {
        let own = self.sizes.iter().filter(|(id, _)| *id == disk);
        own.for_each(|(_, most)| _ = most.fetch_max(blocks, Relaxed));
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.load(Relaxed).into())
    }

    /// Takes the outcomes of one queue's commands since its last look.
    pub(super) fn report_outcomes(&self, any_succeeded: bool, failed: u32) {
        let serial = &self.serial;
        if any_succeeded {
            if self.failures.load(Relaxed) != 0 && self.failures.swap(0, Relaxed) >= FAILING_AFTER {
                info!("drive \"{serial}\" completes commands again");
            }
        } else if failed != 0 && self.failures.load(Relaxed) < FAILING_AFTER {
            let before = self.failures.fetch_add(failed, Relaxed);
            if before < FAILING_AFTER && before + failed >= FAILING_AFTER {
                warn!("drive \"{serial}\" has failed all its last commands; check the drive");
            }
        }
    }

    pub(super) fn report_smart(&self, smart: Smart) {
        let old = self.smart.lock().replace(smart).unwrap_or(Smart::UNKNOWN);
        let news = Smart {
            critical_warning: smart.critical_warning & !old.critical_warning,
            ..smart
        };
        for warning in news.warnings() {
            warn!(
                "drive \"{}\" warns of {warning}; check the drive",
                self.serial
            );
        }
    }

    pub(super) fn phase(&self) -> Phase {
        [Phase::Serving, Phase::Stopping, Phase::Released][usize::from(self.phase.load(Acquire))]
    }

    pub(super) fn order(&self, phase: Phase) {
        self.phase.store(phase as u8, Release);
    }

    /// Says that `queue` has entered `phase`, or has been dropped.
    pub(super) fn report_phase(&self, queue: usize, phase: Option<Phase>) {
        let phase = phase.map_or(GONE, |phase| phase as u8);
        self.reports[queue].phase.store(phase, Release);
    }

    /// Whether every queue is in `phase`. One that was dropped has stopped, but its ring is never
    /// as new.
    pub(super) fn all_in(&self, phase: Phase) -> bool {
        let mut phases = self.reports.iter().map(|report| report.phase.load(Acquire));
        phases.all(|seen| seen == phase as u8 || (seen == GONE && phase == Phase::Stopping))
    }

    pub(super) fn report_age(&self, queue: usize, age: u8) {
        if self.reports[queue].age.load(Relaxed) != age {
            self.reports[queue].age.store(age, Relaxed);
        }
    }

    /// The age of the oldest command on any queue, or 0 if none is late.
    pub(super) fn oldest(&self) -> u8 {
        let ages = self.reports.iter().map(|report| report.age.load(Relaxed));
        ages.fold(0, u8::max)
    }

    pub(super) fn report_written(&self, disks: u64) {
        self.written.fetch_or(disks, Relaxed);
    }

    /// Gives up on all that was written through the cache. Returns whether there was anything.
    pub(super) fn lose_cache(&self) -> bool {
        self.cache_losses.fetch_add(1, Release);
        let written = self.written.swap(0, Relaxed);
        let hit = (self.losses.iter()).filter(|&&(disk, _)| written & disk_bit(disk) != 0);
        hit.fold(false, |_, (_, lost)| {
            lost.store(true, Relaxed);
            true
        })
    }

    /// Whether `disk` may have lost writes that no flush has owned up to yet.
    pub(super) fn take_loss(&self, disk: u32) -> bool {
        let found = self.losses.binary_search_by_key(&disk, |&(id, _)| id);
        let lost = found.map(|index| &self.losses[index].1);
        lost.is_ok_and(|lost| lost.load(Relaxed) && lost.swap(false, AcqRel))
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "drive {:?}: {}", self.serial, self.health())
    }
}
