//! One request at a time on a drive, with a buffer of its own.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::mem::ManuallyDrop;
use core::time::Duration;

use dma::{Page, Span};
use erdma::{Machine, Memory};

use drivers::{Action, Disk, DriveError, DriveQueue, Extent, Request};

pub(super) const BUFFER_SIZE: usize = 32 << 10;

pub(super) struct Port {
    /// Never freed while a drive has it.
    buffer: ManuallyDrop<Memory>,
    pages: Vec<Page>,
    is_busy: bool,
}

impl Port {
    pub fn new(machine: &impl Machine) -> Option<Self> {
        let buffer = ManuallyDrop::new(Memory::allocate(machine, BUFFER_SIZE).ok()?);
        let pages = buffer.pages().iter().map(|it| Page {
            cpu: it.cpu,
            bus: it.bus,
        });
        Some(Self {
            pages: pages.collect(),
            buffer,
            is_busy: false,
        })
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Copies the start of the buffer into `bytes`.
    pub fn read(&self, bytes: &mut [u8]) {
        self.buffer
            .read(0, bytes)
            .expect("no request is longer than the buffer");
    }

    /// Copies `bytes` to the start of the buffer, unless a drive has that.
    pub fn write(&mut self, bytes: &[u8]) {
        if !self.is_busy {
            self.buffer
                .write(0, bytes)
                .expect("no request is longer than the buffer");
        }
    }

    /// The most bytes in one request to `disk`.
    pub fn reach(disk: &Disk) -> usize {
        BUFFER_SIZE.min((disk.geometry.max_transfer_blocks as usize) << disk.geometry.block_shift)
    }

    /// Starts to move the buffer's first `length` bytes, or to flush. `queues` are all the drive's,
    /// and nobody else uses them until [`poll`](Self::poll) has given the outcome.
    pub fn submit(
        &mut self,
        queues: &mut [impl DriveQueue],
        disk: &Disk,
        action: Action,
        offset: u64,
        length: usize,
    ) -> Result<(), DriveError> {
        let queue = queues
            .first_mut()
            .filter(|_| !self.is_busy)
            .ok_or(DriveError::Failed)?;
        let shift = disk.geometry.block_shift;
        let request = Request {
            tag: 0,
            disk: disk.id,
            action,
            extent: Extent {
                start: offset >> shift,
                blocks: (length >> shift) as u32,
            },
            force_unit_access: false,
        };
        // SAFETY: the buffer is freed only while `is_busy` is false, which `poll` makes it once
        // the request has been reported.
        unsafe { queue.submit(&request, Span::new(&self.pages).slice(0, length)) }
            .map_err(|_| DriveError::Failed)?;
        self.is_busy = true;
        Ok(())
    }

    /// Polls every queue, since a driver that resets its drive needs them all.
    pub fn poll(
        &mut self,
        queues: &mut [impl DriveQueue],
        now: Duration,
    ) -> Option<Result<(), DriveError>> {
        let mut outcome = None;
        for queue in queues {
            queue.poll(now, |_, result| outcome = Some(result));
        }
        self.is_busy &= outcome.is_none();
        outcome
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if !self.is_busy {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.buffer) };
        }
    }
}
