//! Reads and writes that wait for the drive, as only a boot may.

use alloc::vec;
use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use erdma::Machine;

use super::format::{BLOCK, STORE_SIZE, Slots};
use super::port::Port;
use drivers::{Action, Disk, Drive, DriveQueue};

const TIMEOUT: Duration = Duration::from_secs(60);

/// One disk, with offsets from the place where it may have a store.
pub(super) struct Reader<'a, M, Q> {
    machine: &'a M,
    pub drive: &'a mut Drive<Q>,
    pub disk: Disk,
    pub start: u64,
    pub port: Port,
}

impl<'a, M: Machine, Q: DriveQueue> Reader<'a, M, Q> {
    pub fn has_room(disk: &Disk, start: u64) -> bool {
        let block_size = 1 << disk.geometry.block_shift;
        block_size <= BLOCK as u64
            && (start + STORE_SIZE as u64).div_ceil(block_size) <= disk.geometry.blocks
    }

    /// `None` if the disk has no room for a store there, or memory has run out.
    pub fn new(machine: &'a M, drive: &'a mut Drive<Q>, disk: Disk, start: u64) -> Option<Self> {
        let port = Self::has_room(&disk, start).then(|| Port::new(machine))??;
        Some(Self {
            machine,
            drive,
            disk,
            start,
            port,
        })
    }

    /// `offset` and `length` are multiples of the disk's block size.
    pub fn read(&mut self, offset: u64, length: usize) -> Option<Vec<u8>> {
        let (mut bytes, reach) = (vec![0; length], Port::reach(&self.disk));
        for (piece, offset) in bytes.chunks_mut(reach).zip((offset..).step_by(reach)) {
            self.run(Action::Read, offset, piece.len())?;
            self.port.read(piece);
        }
        Some(bytes)
    }

    /// The disk's own block at `offset`.
    pub fn read_block(&mut self, offset: usize) -> Option<Vec<u8>> {
        self.read(offset as u64, 1 << self.disk.geometry.block_shift)
    }

    /// What both slots hold. One that cannot be read looks damaged.
    pub fn read_slots(&mut self, slots: Slots) -> [Vec<u8>; 2] {
        [0, 1].map(|slot| {
            let offset = slots.offset(slot) as u64;
            let first = self.read(offset, BLOCK);
            let whole = first.and_then(|first| match slots.length_in_use(&first) {
                BLOCK => Some(first),
                length => self.read(offset, length),
            });
            whole.unwrap_or_else(|| vec![0xff; BLOCK])
        })
    }

    /// Makes the store's first block durable.
    pub fn write_label(&mut self, mut label: Vec<u8>) -> Option<()> {
        label.resize(1 << self.disk.geometry.block_shift, 0);
        self.port.write(&label);
        self.run(Action::Write, 0, label.len())?;
        match self.disk.geometry.write_cache {
            true => self.run(Action::Flush, 0, 0),
            false => Some(()),
        }
    }

    fn run(&mut self, action: Action, offset: u64, length: usize) -> Option<()> {
        let (queues, place) = (&mut self.drive.queues, self.start + offset);
        (self.port.submit(queues, &self.disk, action, place, length)).ok()?;
        let deadline = self.machine.now() + TIMEOUT;
        while self.machine.now() < deadline {
            if let Some(outcome) = self.port.poll(queues, self.machine.now()) {
                return outcome.ok();
            }
        }
        let serial = &self.drive.serial;
        log::warn!("cannot use drive {serial:?}: it does not answer");
        // The request may yet complete, so the queues can be neither freed nor given to a worker.
        mem::forget(mem::take(queues));
        None
    }
}
