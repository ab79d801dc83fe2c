//! Block devices: the RAM, drives, partitions and LVM2 volumes behind the namespaces.
//!
//! A [`BlockDevice`] only moves blocks. A [`Job`] breaks a command into such moves, in an order
//! that [`claims`] allows. A [`Volume`] is one core's state for one namespace's device.
//!
//! To add a kind of device, implement the trait and add it to [`Backing`] and [`Device`] below.

mod cache;
mod claims;
mod counters;
mod drive;
mod errand;
mod groups;
pub(crate) mod identity;
mod inventory;
mod job;
mod layout;
mod limit;
mod mapped;
mod ram;
mod ranges;
mod survey;
mod volume;
mod writes;

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use dma::{Buffer, PageTable, Platform, Pool, Purpose};
use drivers::{Completion, DriveQueue, Io};

pub(crate) use counters::{Counter, Counters, Gauges, Histogram, LATENCY_BOUNDS};
pub(crate) use drive::{Disk, DriveChannel};
pub(crate) use errand::{Errand, LabelIo, Step};
pub(crate) use groups::{Opener, Work};
pub use inventory::may_export;
pub(crate) use inventory::{Inventory, KnownDrive, Unusable};
pub(crate) use job::{Context, Job, Pause};
pub(crate) use layout::{Export, Layout, LeftOut, Use};
pub(crate) use limit::{Cost, Limit};
pub(crate) use mapped::Mapped;
use ram::Ram;
pub(crate) use survey::{Findings, Located, Report, survey};
pub(crate) use volume::{Volume, VolumeSpec};

/// What one core's block devices draw on.
pub(crate) struct Devices<P: Platform, Q> {
    pub pool: Pool<P>,
    pub drives: Vec<DriveChannel<Q>>,
}

impl<P: Platform, Q> Devices<P, Q> {
    /// Ends a [`LabelIo`], and gives what is in its buffer unless it has failed.
    pub fn take_bytes(&mut self, completion: Completion) -> Option<Vec<u8>> {
        let Some(buffer) = completion.buffer else {
            return completion.result.ok().map(|()| Vec::new());
        };
        let mut bytes = vec![0; buffer.len()];
        buffer.span().read(0, &mut bytes);
        self.pool.release(buffer);
        completion.result.ok().map(|()| bytes)
    }
}

/// An I/O for a block device.
#[derive(Clone, Copy)]
pub(crate) struct Submission {
    pub io: Io,
    /// What a read's buffer is for.
    pub purpose: Purpose,
    /// Whether it is first in line for a device that was full.
    pub has_turn: bool,
    /// Which of its parts to start: 0, or what [`Submitted::Pending`] gave for the one before.
    pub cursor: u32,
}

/// What became of a [`Submission`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Submitted {
    /// So many of its blocks are done: at least one, and all of a read's.
    Done(u32),
    /// The device has a part of it and its buffer, and will report both. Unless this cursor is 0,
    /// it must then be submitted again with the cursor and that buffer.
    Pending(u32),
    /// Nothing has happened, since the drive at this index has no room.
    Full(usize),
    /// Nothing has happened, since the pool has no pages.
    NoMemory,
    /// Nothing has happened, since it is not within the device. Commands are checked before, so
    /// this is a second guard for the device's neighbours on its disks.
    OutOfRange,
}

pub(crate) trait BlockDevice<P: Platform> {
    /// Whether no I/O is ever [`Submitted::Pending`].
    fn is_immediate(&self) -> bool;

    /// Which of a host's accounts pays for the device's buffers.
    fn lane(&self) -> u32;

    /// How often the device's volatile cache has been lost.
    fn cache_losses(&self, devices: &Devices<P, impl DriveQueue>) -> u32;

    /// Starts an I/O. A write brings its `buffer`, and a read gets one from the device.
    fn submit(
        &self,
        devices: &mut Devices<P, impl DriveQueue>,
        submission: Submission,
        buffer: &mut Option<Buffer>,
    ) -> Submitted;
}

/// The storage behind a volume, as the control core describes it to every poll group.
#[derive(Clone)]
pub(crate) enum Backing<P: Platform> {
    Ram(Arc<PageTable<P>>),
    Disk(Disk),
    Mapped(Mapped),
}

/// One core's access to a [`Backing`].
pub(crate) enum Device<P: Platform> {
    Ram(Ram<P>),
    Disk(Disk),
    Mapped(Mapped),
    /// No namespace has the volume, so no command reaches it.
    Vacant,
}

impl<P: Platform> Device<P> {
    fn open(backing: Backing<P>, pool: &mut Pool<P>, block_shift: u8) -> Self {
        match backing {
            Backing::Ram(table) => Self::Ram(Ram::open(table, pool, block_shift)),
            Backing::Disk(disk) => Self::Disk(disk),
            Backing::Mapped(mapped) => Self::Mapped(mapped),
        }
    }

    /// Its drives are among so many of each core's channels.
    fn reach(&self) -> usize {
        match self {
            Self::Disk(disk) => disk.drive as usize + 1,
            Self::Mapped(mapped) => mapped.reach(),
            Self::Ram(_) | Self::Vacant => 0,
        }
    }

    fn close(self, pool: &mut Pool<P>) {
        if let Self::Ram(ram) = self {
            ram.close(pool);
        }
    }
}

macro_rules! dispatch {
    ($device:expr, $it:ident => $call:expr, $vacant:expr) => {
        match $device {
            Device::Ram($it) => $call,
            Device::Disk($it) => $call,
            Device::Mapped($it) => $call,
            Device::Vacant => $vacant,
        }
    };
}

impl<P: Platform> BlockDevice<P> for Device<P> {
    #[inline(always)]
    fn is_immediate(&self) -> bool {
        dispatch!(self, it => BlockDevice::<P>::is_immediate(it), false)
    }

    #[inline(always)]
    fn lane(&self) -> u32 {
        dispatch!(self, it => BlockDevice::<P>::lane(it), 0)
    }

    fn cache_losses(&self, devices: &Devices<P, impl DriveQueue>) -> u32 {
        dispatch!(self, it => it.cache_losses(devices), 0)
    }

    #[inline(always)]
    fn submit(
        &self,
        devices: &mut Devices<P, impl DriveQueue>,
        mut submission: Submission,
        buffer: &mut Option<Buffer>,
    ) -> Submitted {
        // Both kinds share one copy of the way to a disk. With two, the compiler gives up on
        // keeping a request in registers.
        let disk = match self {
            Self::Ram(ram) => return ram.submit(devices, submission, buffer),
            &Self::Disk(disk) => disk,
            Self::Mapped(mapped) => {
                let Some((disk, start)) = mapped.locate(submission.io) else {
                    return mapped.submit(devices, submission, buffer);
                };
                submission.io.extent.start = start;
                disk
            }
            Self::Vacant => return Submitted::NoMemory,
        };
        disk.submit(devices, submission, buffer)
    }
}
