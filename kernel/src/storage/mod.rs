//! One core's view of the volumes: the RAM disks and drives behind the namespaces.

mod counters;
mod identity;
mod job;
mod layout;
mod limit;
mod ram;
mod route;
mod shelf;

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::Memory;
use nvmf::io::Extent;
use nvmf::{Namespace, QueueId};

pub(crate) use counters::{Counters, Gauges, Histogram, LATENCY_BOUNDS};
pub(crate) use job::{Buffers, Job, MAX_SCRATCH, Piece};
pub(crate) use layout::{Export, Layout, LeftOut};
pub(crate) use limit::Limit;
pub(crate) use route::Finished;
use route::Route;
pub use shelf::may_export;
pub(crate) use shelf::{Shelf, Shelved, Unusable};

use crate::Span;
use crate::drive::{Action, DriveQueue, Geometry, QueueFull};
use crate::message::Tag;

#[derive(Clone)]
enum Backing {
    /// No namespace has the volume.
    Vacant,
    Ram(Arc<Memory>),
    Disk {
        drive: usize,
        disk: u32,
    },
}

/// What the control core decides about a volume.
pub(crate) struct Setting {
    pub namespace: Namespace,
    pub geometry: Geometry,
    backing: Backing,
    pub limit: Option<Arc<Limit>>,
    /// This core's own.
    pub counters: Arc<Counters>,
}

impl Setting {
    pub fn vacant() -> Self {
        Self {
            namespace: Namespace::default(),
            geometry: Geometry {
                blocks: 0,
                block_shift: 9,
                max_transfer_blocks: 1,
                max_zero_blocks: 0,
                max_discard_blocks: 0,
                write_cache: false,
                force_unit_access: false,
                read_only: true,
            },
            backing: Backing::Vacant,
            limit: None,
            counters: Arc::default(),
        }
    }

    pub fn memory(&self) -> Option<Arc<Memory>> {
        match &self.backing {
            Backing::Ram(memory) => Some(memory.clone()),
            _ => None,
        }
    }
}

/// Where the short ways lead, so that they have one thing to check.
pub(crate) enum Shortcut {
    /// The volume is paused, limited or vacant.
    Closed,
    Ram(Arc<Memory>),
    Disk(DiskAddress),
}

#[derive(Clone, Copy)]
pub(crate) struct DiskAddress {
    drive: usize,
    disk: u32,
}

impl DiskAddress {
    /// As [`Volume::lane`].
    #[inline]
    pub fn lane(self) -> usize {
        2 + self.drive
    }
}

/// The storage behind one namespace, and this core's commands on it.
pub(crate) struct Volume {
    setting: Setting,
    /// Another command has, or is about to have, the volume to itself.
    paused: bool,
    shortcut: Shortcut,
    /// The commands that wait for the limit, oldest first.
    pub throttled: VecDeque<Tag>,
    /// When the oldest of them may run, once it has been charged.
    booked: Option<Duration>,
    /// The commands that wait for the pause to end.
    pub parked: Vec<Tag>,
    /// The commands that have started and not finished.
    pub running: u32,
}

impl core::ops::Deref for Volume {
    type Target = Setting;

    #[inline]
    fn deref(&self) -> &Setting {
        &self.setting
    }
}

impl Volume {
    #[inline]
    pub fn shortcut(&self) -> &Shortcut {
        &self.shortcut
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.shortcut = match self.backing {
            _ if paused || self.limit.is_some() => Shortcut::Closed,
            Backing::Vacant => Shortcut::Closed,
            Backing::Ram(ref memory) => Shortcut::Ram(memory.clone()),
            Backing::Disk { drive, disk } => Shortcut::Disk(DiskAddress { drive, disk }),
        };
    }

    /// When the oldest throttled command may run. It is charged the first time.
    pub fn book_oldest(&mut self, length: u32, now: Duration) -> Duration {
        let Some(limit) = &self.setting.limit else {
            return now;
        };
        *self.booked.get_or_insert_with(|| limit.book(length, now))
    }

    pub fn pop_oldest(&mut self) {
        self.throttled.pop_front();
        self.booked = None;
    }

    /// Drops a stopped queue's waiting commands.
    pub fn forget_queue(&mut self, id: QueueId) {
        self.parked.retain(|tag| tag.queue != id);
        if self.throttled.front().is_some_and(|tag| tag.queue == id) {
            self.booked = None;
        }
        self.throttled.retain(|tag| tag.queue != id);
    }

    /// The blocks themselves, if they are in memory.
    #[inline]
    pub fn in_memory(&self, extent: Extent) -> Option<Span<'_>> {
        let Backing::Ram(ram) = &self.backing else {
            return None;
        };
        let shift = self.geometry.block_shift;
        Some(Span::of(ram).slice(
            (extent.start as usize) << shift,
            (extent.blocks as usize) << shift,
        ))
    }

    /// The lane of the buffer pool that its commands use. Lane 0 is for Fabrics commands.
    #[inline]
    pub fn lane(&self) -> usize {
        match self.backing {
            Backing::Vacant | Backing::Ram(_) => 1,
            Backing::Disk { drive, disk } => DiskAddress { drive, disk }.lane(),
        }
    }

    #[inline]
    pub fn is_ram(&self) -> bool {
        matches!(self.backing, Backing::Ram(_))
    }
}

struct DriveAccess<Q> {
    route: Route<Q>,
    /// The requests that found the queue full, oldest first.
    waiting: VecDeque<u32>,
    /// Whether the oldest may try again before the next poll.
    may_retry: bool,
}

pub(crate) struct Store<Q> {
    pub volumes: Vec<Volume>,
    drives: Vec<DriveAccess<Q>>,
    /// The drives past these have never backed a volume.
    polled_drives: usize,
    /// How many volumes each lane has.
    lane_volumes: Vec<usize>,
    /// Work on RAM disks, which is done a little at a time so that other commands go on.
    ram_waiting: VecDeque<u32>,
    ram_turns: usize,
}

/// Whether a request has already waited its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    New,
    /// [`Store::next_due`] named it.
    Due,
}

/// What became of a submitted request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Submitted {
    Finished,
    /// Either the drive has it, and its name will come from [`Store::poll`], or it waits its
    /// turn, and its name will come from [`Store::next_due`].
    Pending,
}

impl<Q: DriveQueue> Store<Q> {
    /// The most requests on RAM disks in one poll, each of up to 1 MiB.
    const RAM_TURNS: usize = 2;

    /// A store without volumes, with this core's route to each drive.
    pub fn new(routes: Vec<Route<Q>>) -> Self {
        let access = |route| DriveAccess {
            route,
            waiting: VecDeque::new(),
            may_retry: false,
        };
        Self {
            volumes: Vec::new(),
            lane_volumes: alloc::vec![0; 2 + routes.len()],
            drives: routes.into_iter().map(access).collect(),
            polled_drives: 0,
            ram_waiting: VecDeque::new(),
            ram_turns: 0,
        }
    }

    /// Gives the setting that the volume had. Its commands and its pause stay as they are.
    pub fn set_volume(&mut self, index: u32, setting: Setting) -> Setting {
        let vacant = || Volume {
            setting: Setting::vacant(),
            paused: false,
            shortcut: Shortcut::Closed,
            throttled: VecDeque::new(),
            booked: None,
            parked: Vec::new(),
            running: 0,
        };
        let count = self.volumes.len().max(index as usize + 1);
        self.volumes.resize_with(count, vacant);
        if let Backing::Disk { drive, .. } = setting.backing {
            self.polled_drives = self.polled_drives.max(drive + 1);
        }
        let volume = &mut self.volumes[index as usize];
        let in_use = |volume: &Volume| usize::from(!matches!(volume.backing, Backing::Vacant));
        self.lane_volumes[volume.lane()] -= in_use(volume);
        let old = core::mem::replace(&mut volume.setting, setting);
        self.lane_volumes[volume.lane()] += in_use(volume);
        volume.set_paused(volume.paused);
        if old.limit.as_ref().map(Arc::as_ptr) != volume.limit.as_ref().map(Arc::as_ptr) {
            volume.booked = None;
        }
        old
    }

    /// One more than the highest [`Volume::lane`].
    pub fn lanes(&self) -> usize {
        self.lane_volumes.len()
    }

    /// How many lanes have a volume.
    pub fn volume_lanes(&self) -> usize {
        self.lane_volumes.iter().filter(|&&count| count > 0).count()
    }

    /// Starts `piece`, or has it wait.
    ///
    /// # Safety
    ///
    /// If the result is [`Submitted::Pending`], the pages of `data` stay allocated until `name`
    /// comes back.
    #[expect(unsafe_code, reason = "passes the promise on to the drive")]
    #[inline]
    pub unsafe fn submit(
        &mut self,
        name: u32,
        volume: u32,
        (piece, data): (Piece, Span<'_>),
        turn: Turn,
    ) -> Submitted {
        let volume = &self.volumes[volume as usize];
        let Backing::Disk { drive, disk } = volume.backing else {
            if turn == Turn::New {
                self.ram_waiting.push_back(name);
                return Submitted::Pending;
            }
            match (piece.action, volume.in_memory(piece.extent)) {
                (Action::Read, Some(blocks)) => data.copy_from(blocks),
                (Action::Write, Some(blocks)) => blocks.copy_from(data),
                (Action::Discard | Action::WriteZeroes { .. }, Some(blocks)) => blocks.zero(),
                _ => {}
            }
            return Submitted::Finished;
        };
        let drive = &mut self.drives[drive];
        let request = piece.request(name, disk);
        if turn == Turn::New && !drive.waiting.is_empty() {
            drive.waiting.push_back(name);
        // SAFETY: the caller's promise.
        } else if let Err(QueueFull) = unsafe { drive.route.submit(&request, data) } {
            match turn {
                Turn::New => drive.waiting.push_back(name),
                Turn::Due => {
                    drive.waiting.push_front(name);
                    drive.may_retry = false;
                }
            }
        }
        Submitted::Pending
    }

    /// Gives `piece` to a drive, if it has room and nothing waits for it.
    ///
    /// # Safety
    ///
    /// If the result is true, the pages of `data` stay allocated until `name` comes back.
    #[expect(unsafe_code, reason = "passes the promise on to the drive")]
    #[inline(always)]
    pub unsafe fn submit_at_once(
        &mut self,
        name: u32,
        DiskAddress { drive, disk }: DiskAddress,
        (piece, data): (Piece, Span<'_>),
    ) -> bool {
        let DriveAccess { route, waiting, .. } = &mut self.drives[drive];
        // SAFETY: the caller's promise.
        waiting.is_empty() && unsafe { route.submit(&piece.request(name, disk), data) }.is_ok()
    }

    /// Adds this core's finished requests to `finished`. Returns whether it served another core.
    #[inline]
    pub fn poll(&mut self, now: Duration, finished: &mut Vec<Finished>) -> bool {
        self.ram_turns = Self::RAM_TURNS;
        let mut served = false;
        for drive in &mut self.drives[..self.polled_drives] {
            served |= drive.route.poll(now, finished);
            drive.may_retry = true;
        }
        served
    }

    /// A waiting request whose turn has come. The caller submits it again, or drops it.
    #[inline]
    pub fn next_due(&mut self) -> Option<u32> {
        if self.ram_turns > 0
            && let Some(name) = self.ram_waiting.pop_front()
        {
            self.ram_turns -= 1;
            return Some(name);
        }
        let mut open = self.drives.iter_mut().filter(|drive| drive.may_retry);
        open.find_map(|drive| drive.waiting.pop_front())
    }
}
