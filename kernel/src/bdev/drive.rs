//! A block device that is a whole disk of a drive.

use dma::{Buffer, Platform};
use drivers::{Action, Channel, DriveQueue, Io};

use super::{BlockDevice, Devices, Submission, Submitted};
use crate::fair::FairQueue;
use crate::message::Tag;

/// One core's channel to a drive, and the commands that wait for room in it.
pub(crate) struct DriveChannel<Q> {
    pub channel: Channel<Q>,
    pub waiting: FairQueue<Tag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Disk {
    /// The index of its drive among each core's channels.
    pub drive: u32,
    /// Its index among the drive's disks.
    pub index: u32,
    pub block_shift: u8,
}

impl<P: Platform> BlockDevice<P> for Disk {
    #[inline(always)]
    fn is_immediate(&self) -> bool {
        false
    }

    #[inline(always)]
    fn lane(&self) -> u32 {
        1 + self.drive
    }

    fn cache_losses(&self, devices: &Devices<P, impl DriveQueue>) -> u32 {
        devices.drives[self.drive as usize].channel.cache_losses()
    }

    #[inline(always)]
    fn submit(
        &self,
        devices: &mut Devices<P, impl DriveQueue>,
        submission: Submission,
        buffer: &mut Option<Buffer>,
    ) -> Submitted {
        let Io { action, extent, .. } = submission.io;
        let sink_blocks = (action == Action::Read).then_some(extent.blocks);
        self.start(devices, submission, sink_blocks, buffer)
    }
}

impl Disk {
    /// Starts an I/O with a new buffer of `sink_blocks`, or else with `buffer`.
    #[inline(always)]
    pub(super) fn start<P: Platform>(
        self,
        Devices { pool, drives }: &mut Devices<P, impl DriveQueue>,
        Submission {
            io,
            purpose,
            has_turn,
            ..
        }: Submission,
        sink_blocks: Option<u32>,
        buffer: &mut Option<Buffer>,
    ) -> Submitted {
        let DriveChannel { channel, waiting } = &mut drives[self.drive as usize];
        if !waiting.is_empty() && !has_turn {
            return Submitted::Full(self.drive as usize);
        }
        let mut sink = None;
        if let Some(blocks) = sink_blocks {
            sink = pool.allocate(blocks << self.block_shift, purpose);
            if sink.is_none() {
                return Submitted::NoMemory;
            }
        }
        let buffer = if sink_blocks.is_some() {
            &mut sink
        } else {
            buffer
        };
        if channel.submit(self.index as usize, io, buffer).is_ok() {
            return Submitted::Pending(0);
        }
        pool.release_any(sink);
        Submitted::Full(self.drive as usize)
    }
}
