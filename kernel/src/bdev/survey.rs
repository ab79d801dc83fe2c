//! Finds a configuration's partitions and volumes, by the labels on its drives.
//!
//! A [`Survey`] asks for one read at a time, and whoever steps it has a poll group do that. Only
//! the disks that the file names for it are read, and none on which a host could write a label.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::fmt;
use core::future::poll_fn;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};
use core::time::Duration;

use dma::{Platform, Purpose};
use drivers::{Action, DriveQueue, Extent, Geometry, Io};
use labels::{Fault, Map, gpt, lvm};

use super::{
    BlockDevice, Devices, Disk, Inventory, Layout, Mapped, Submission, Submitted, Unusable, Use,
    identity,
};
use crate::config::{Backing, Config, Partition, VolumeGroup};

/// How long a read may take. Its disk is then given up, so that a dead drive costs this once.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long all the reads of one disk may take.
const PATIENCE_WITH_DISK: Duration = Duration::from_secs(30);
/// The most stripes that all volumes together keep in the heap.
const MOST_STRIPES: usize = lvm::MAX_STRIPES;

/// A partition or a volume that has been found.
#[derive(Clone)]
pub(crate) struct Located {
    pub device: Mapped,
    /// What its reservations are saved under.
    pub name: Arc<str>,
    pub uuid: [u8; 16],
}

impl Located {
    /// Whether it is the same partition or volume, and still on each of the other's disks.
    pub fn covers_disks_of(&self, other: &Self) -> bool {
        let disks = |it: &Self| BTreeSet::from_iter(it.device.map().runs().map(|(disk, _)| disk));
        self.name == other.name && disks(self).is_superset(&disks(other))
    }
}

/// What a survey has found for each backing that it looked for.
pub(crate) type Findings = BTreeMap<Backing, Result<Located, Unusable>>;

/// Blocks of a disk that hold labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LabelRead {
    pub disk: Disk,
    pub extent: Extent,
}

impl LabelRead {
    /// Returns whether the drive has taken it. It goes ahead of the requests that wait there.
    pub fn start<P: Platform>(self, tag: u32, devices: &mut Devices<P, impl DriveQueue>) -> bool {
        let submission = Submission {
            io: Io {
                tag,
                action: Action::Read,
                extent: self.extent,
                force_unit_access: false,
                offset: 0,
            },
            purpose: Purpose::Scratch,
            has_turn: true,
            cursor: 0,
        };
        self.disk.submit(devices, submission, &mut None) == Submitted::Pending(0)
    }
}

pub(crate) enum Step {
    /// Pass the outcome to [`Survey::answer`].
    Read(LabelRead),
    Waiting,
    Working,
    Done(Findings),
}

pub(crate) struct Survey {
    work: Pin<Box<dyn Future<Output = Findings>>>,
    mailbox: Rc<Mailbox>,
    /// When the read under way is given up.
    deadline: Option<Duration>,
}

#[derive(Default)]
struct Mailbox {
    now: Cell<Duration>,
    request: Cell<Option<LabelRead>>,
    answer: Cell<Option<Answer>>,
}

enum Answer {
    Read(Option<Vec<u8>>),
    TimedOut,
}

impl Survey {
    /// Looks for what `new` has, but for what the `layout` of `old` serves already.
    pub fn new(
        new: &Config,
        (old, layout): (&Config, &Layout<impl Platform>),
        inventory: &Inventory,
    ) -> Self {
        let (mut tables, mut groups) = (BTreeMap::new(), BTreeMap::new());
        for backing in new.namespaces().map(|it| &it.backing) {
            let is_new = !layout.serves(backing);
            let list: &mut Vec<_> = match (backing, backing.disk()) {
                (Backing::Partition { .. }, Some(disk)) if is_new => {
                    tables.entry(disk).or_default()
                }
                (Backing::Volume { group, .. }, _)
                    if is_new || old.volume_group(group) != new.volume_group(group) =>
                {
                    groups.entry(group).or_default()
                }
                _ => continue,
            };
            list.push(backing.clone());
        }
        let mailbox = Rc::<Mailbox>::default();
        let open = |serial: &str, id, purpose| {
            let (disk, geometry) = inventory
                .find(serial, Some(id))
                .map_err(|why| Fault::new(format_args!("drive {serial:?} {why}"), why.cure()))?;
            if layout.use_of(disk).is_some_and(|it| it != purpose) {
                let cause = format_args!("drive {serial:?} is exported in another way now");
                return Err(Fault::new(cause, Unusable::InUse.cure()));
            }
            Ok(Source {
                serial: serial.into(),
                disk,
                geometry,
                mailbox: mailbox.clone(),
                given_up_at: Cell::new(None),
            })
        };
        let tables = Vec::from_iter(
            (tables.into_iter())
                .map(|((serial, id), wanted)| (open(serial, id, Use::Partitions), wanted)),
        );
        let groups = Vec::from_iter(groups.into_iter().filter_map(|(name, wanted)| {
            let VolumeGroup { name, drives } = new.volume_group(name)?;
            let drives = Vec::from_iter(drives.iter().map(|it| open(it, 1, Use::Volumes)));
            Some((name.clone(), drives, wanted))
        }));
        let mut finder = Finder {
            findings: Findings::new(),
            spare_stripes: MOST_STRIPES.saturating_sub(layout.runs().count()),
        };
        let work = Box::pin(async move {
            for (source, wanted) in tables {
                finder.find_partitions(source, wanted).await;
            }
            for (name, drives, wanted) in groups {
                finder.find_volumes(&name, drives, wanted).await;
            }
            finder.findings
        });
        Self {
            work,
            mailbox,
            deadline: None,
        }
    }

    /// Does a bounded amount of work. It must not be called after [`Step::Done`].
    pub fn step(&mut self, now: Duration) -> Step {
        match self.deadline {
            Some(deadline) if now < deadline => return Step::Waiting,
            Some(_) => self.mailbox.answer.set(Some(Answer::TimedOut)),
            None => {}
        }
        self.mailbox.now.set(now);
        let context = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(findings) = self.work.as_mut().poll(context) {
            return Step::Done(findings);
        }
        let request = self.mailbox.request.take();
        self.deadline = request.map(|_| now + PATIENCE);
        request.map_or(Step::Working, Step::Read)
    }

    /// Takes the bytes of the latest read, unless it has failed.
    pub fn answer(&mut self, bytes: Option<Vec<u8>>) {
        if self.deadline.take().is_some() {
            self.mailbox.answer.set(Some(Answer::Read(bytes)));
        }
    }
}

/// A disk, as the readers of labels see it.
struct Source {
    serial: String,
    disk: Disk,
    geometry: Geometry,
    mailbox: Rc<Mailbox>,
    given_up_at: Cell<Option<Duration>>,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "drive {:?}", self.serial)
    }
}

impl labels::Disk for Source {
    type Id = Disk;

    fn id(&self) -> Disk {
        self.disk
    }

    fn blocks(&self) -> u64 {
        self.geometry.blocks
    }

    fn block_shift(&self) -> u8 {
        self.geometry.block_shift
    }

    async fn read(&self, start: u64, blocks: u32) -> Option<Vec<u8>> {
        let now = self.mailbox.now.get();
        let given_up_at = self.given_up_at.get().unwrap_or(now + PATIENCE_WITH_DISK);
        self.given_up_at.set(Some(given_up_at));
        if now >= given_up_at {
            return None;
        }
        let (disk, extent) = (self.disk, Extent { start, blocks });
        self.mailbox.request.set(Some(LabelRead { disk, extent }));
        let answer = poll_fn(|_| {
            self.mailbox
                .answer
                .take()
                .map_or(Poll::Pending, Poll::Ready)
        });
        match answer.await {
            Answer::Read(bytes) => bytes,
            Answer::TimedOut => {
                self.given_up_at.set(Some(now));
                None
            }
        }
    }
}

struct Finder {
    findings: Findings,
    spare_stripes: usize,
}

impl Finder {
    async fn find_partitions(&mut self, source: Result<Source, Fault>, wanted: Vec<Backing>) {
        let read = async {
            let source = source?;
            Ok((gpt::read(&source).await?, source))
        };
        let (table, source) = match read.await {
            Ok(read) => read,
            Err(fault) => return self.fail(wanted, fault),
        };
        if let Some(warning) = &table.warning {
            log::warn!("the primary table is used alone: {warning}");
        }
        for backing in wanted {
            let Backing::Partition { partition, .. } = backing else {
                continue;
            };
            let entry = table.partitions.iter().find(|it| match partition {
                Partition::Number(number) => it.number == number,
                Partition::Uuid(uuid) => it.uuid.into_bytes() == uuid,
            });
            let found = entry.ok_or_else(|| {
                let cure = "use a number or a UUID that `sfdisk --dump` shows in Linux";
                Fault::new("the drive's GPT has no such partition", cure)
            });
            let sources = core::slice::from_ref(&source);
            let found = found.and_then(|it| {
                let (map, uuid) = (it.map(source.disk), it.uuid.into_bytes());
                let device = self.device(map, false, sources)?;
                let name = identity::name_of_partition(uuid);
                Ok(Located { device, name, uuid })
            });
            self.findings.insert(backing, found.map_err(Unusable::from));
            end_turn().await;
        }
    }

    async fn find_volumes(
        &mut self,
        name: &str,
        drives: Vec<Result<Source, Fault>>,
        wanted: Vec<Backing>,
    ) {
        let (mut sources, mut faults) = (Vec::new(), Vec::new());
        for drive in drives {
            match drive {
                Ok(source) => sources.push(source),
                Err(fault) => faults.push(fault),
            }
        }
        let names = BTreeSet::from_iter(wanted.iter().filter_map(volume_name));
        let read = lvm::read(name, &sources, &names).await;
        faults.extend(read.iter().flat_map(|it| &it.warnings).cloned());
        let group = match read {
            Ok(group) => group,
            Err(fault) if faults.is_empty() => return self.fail(wanted, fault),
            Err(_) if sources.is_empty() => return self.fail(wanted, faults.swap_remove(0)),
            Err(fault) => return self.fail(wanted, with_context(fault, faults.first())),
        };
        for fault in &faults {
            log::warn!("volume group {name:?}: {fault}");
        }
        for backing in wanted {
            let found = group.volume(volume_name(&backing).unwrap_or_default());
            let found = found.and_then(|volume| {
                let (name, uuid) = identity::of_volume(volume.id);
                let device = self.device(volume.map, !volume.is_writable, &sources)?;
                Ok(Located { device, name, uuid })
            });
            let found = found.map_err(|fault| with_context(fault, faults.first()).into());
            self.findings.insert(backing, found);
            end_turn().await;
        }
    }

    fn device(
        &mut self,
        map: Map<Disk>,
        read_only: bool,
        sources: &[Source],
    ) -> Result<Mapped, Fault> {
        let geometry_of = |disk| Some(sources.iter().find(|it| it.disk == disk)?.geometry);
        let left = self.spare_stripes.checked_sub(map.runs().count());
        let Some((left, device)) = left.zip(Mapped::new(map, read_only, geometry_of)) else {
            let cause = format_args!("all namespaces would have more than {MOST_STRIPES} stripes");
            return Err(Fault::new(cause, "export fewer volumes"));
        };
        self.spare_stripes = left;
        Ok(device)
    }

    fn fail(&mut self, wanted: Vec<Backing>, fault: Fault) {
        let why = Unusable::from(fault);
        (self.findings).extend(wanted.into_iter().map(|it| (it, Err(why.clone()))));
    }
}

fn volume_name(backing: &Backing) -> Option<&str> {
    match backing {
        Backing::Volume { name, .. } => Some(name),
        _ => None,
    }
}

/// What is wrong with one of a group's drives is often why a volume cannot be used.
fn with_context(mut fault: Fault, of_drive: Option<&Fault>) -> Fault {
    if let Some(Fault { cause, .. }) = of_drive {
        fault.cause += &format!(" (and {cause})");
    }
    fault
}

/// Leaves the rest of the work for the next step.
async fn end_turn() {
    let mut has_waited = false;
    poll_fn(|_| match core::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await;
}
