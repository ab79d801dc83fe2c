//! The I/O path.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::iter;
use core::mem::{ManuallyDrop, offset_of};
use core::time::Duration;

use boot::virtio::{Buffer, Queue};

use super::Error;
use super::device::{Ring, VirtioDevice};
use super::envelope::{DISCARD, FLUSH, READ, SUCCESS, UNSUPPORTED, WRITE, WRITE_ZEROES};
use super::envelope::{Envelope, Envelopes, Header, Range};
use super::geometry::{FRAMING_DESCRIPTORS, SECTOR_SHIFT};
use crate::slots::Slots;
use crate::watch::{Settled, Watch};
use crate::{Action, DriveError, DriveQueue, Monitor, QueueFull, Request};
use dma::Span;

/// One queue on a virtio drive. Dropping the first stops the whole drive.
pub struct VirtioQueue {
    ring: Ring,
    watch: Watch<VirtioDevice>,
    /// One for each slot.
    envelopes: Envelopes,
    /// The slots' id of each request, by the ring's id.
    ids: Vec<u16>,
    sectors_shift: u8,
    segment_bytes: u32,
}

impl VirtioQueue {
    /// `watch` makes a watch with that many slots.
    pub(super) fn new(
        ring: Queue,
        block_shift: u8,
        segment_bytes: u32,
        watch: impl FnOnce(u8) -> Watch<VirtioDevice>,
    ) -> Result<Self, Error> {
        let count = u8::try_from(ring.size() / FRAMING_DESCRIPTORS).unwrap_or(u8::MAX);
        Ok(Self {
            watch: watch(count),
            envelopes: Envelopes::new(count)?,
            ids: vec![0; ring.size().into()],
            ring: ManuallyDrop::new(ring),
            sectors_shift: block_shift - SECTOR_SHIFT,
            segment_bytes,
        })
    }

    fn exchange(&mut self, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        // The bound holds the loop even against a drive that completes what it was never given.
        for _ in 0..self.ring.size() {
            let id = match self.ring.pop() {
                Ok(Some(used)) => self.ids[usize::from(used.id)],
                Ok(None) => break,
                Err(_) => continue,
            };
            let envelope = self.envelopes.at(Slots::index(id));
            // SAFETY: `ids` holds only ids of slots, and each slot has an envelope.
            let outcome = match unsafe { (&raw const (*envelope).status).read_volatile() } {
                SUCCESS => Ok(()),
                UNSUPPORTED => Err(DriveError::Refused),
                _ => Err(DriveError::Failed),
            };
            self.watch.completions += 1;
            match self.watch.settle(id, outcome) {
                Settled::Nothing => {}
                Settled::Finished(tag, result) => finished(tag, result),
                Settled::Flush { id, .. } => self.follow_with_flush(id),
            }
        }
        self.ring.notify();
    }

    fn follow_with_flush(&mut self, id: u16) {
        let mut flush = Envelope::default();
        flush.header.kind = FLUSH;
        let (ring, index) = (&mut self.ring, Slots::index(id));
        // SAFETY: the slot's write has ended, so its envelope is free.
        let head = unsafe { self.envelopes.post(ring, index, flush, iter::empty()) };
        let head = head.expect("the write has just freed more descriptors than a flush takes");
        self.ids[usize::from(head)] = id;
    }

    fn encode(&self, request: &Request) -> Envelope {
        let sector = request.extent.start << self.sectors_shift;
        let range = |deallocate: bool| Range {
            sector,
            sectors: request.extent.blocks << self.sectors_shift,
            deallocate: deallocate.into(),
        };
        let (kind, sector, range) = match request.action {
            Action::Read => (READ, sector, Range::default()),
            Action::Write => (WRITE, sector, Range::default()),
            Action::Flush => (FLUSH, 0, Range::default()),
            Action::Discard => (DISCARD, 0, range(false)),
            Action::WriteZeroes { deallocate } => (WRITE_ZEROES, 0, range(deallocate)),
        };
        Envelope {
            header: Header {
                kind,
                unused: 0,
                sector,
            },
            range,
            ..Envelope::default()
        }
    }
}

// SAFETY: a request is reported once it has been used, or the device has been stopped.
unsafe impl DriveQueue for VirtioQueue {
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        let id = self.watch.admit(request).ok_or(QueueFull)?;
        if !self.watch.is_serving() {
            // The watch fails it.
            return Ok(());
        }
        let index = Slots::index(id);
        let envelope = self.encode(request);
        let range = (envelope.range.sectors != 0).then(|| {
            let address = self.envelopes.address(index, offset_of!(Envelope, range));
            Buffer::readable(address, size_of::<Range>() as u32)
        });
        let data = runs(data, self.segment_bytes).map(|(address, length)| match request.action {
            Action::Read => Buffer::writable(address, length),
            _ => Buffer::readable(address, length),
        });
        // SAFETY: the slot was free and has an envelope, and the caller keeps the data allocated.
        let posted =
            unsafe { (self.envelopes).post(&mut self.ring, index, envelope, data.chain(range)) };
        let Some(head) = posted else {
            self.watch.slots.release(id);
            return Err(QueueFull);
        };
        self.ids[usize::from(head)] = id;
        Ok(())
    }

    fn poll(&mut self, now: Duration, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        if self.watch.is_serving() {
            self.exchange(&mut finished);
        }
        if self.watch.is_due(now) {
            self.watch.look(now, &mut self.ring, finished);
        }
    }

    fn monitor(&self) -> Option<Arc<Monitor>> {
        Some(Arc::clone(&self.watch.monitor))
    }
}

/// The address and length of each run of adjacent bytes in `data`, none longer than `limit`.
fn runs(data: Span<'_>, limit: u32) -> impl Iterator<Item = (u64, u32)> {
    let mut segments = data.segments().peekable();
    iter::from_fn(move || {
        let first = segments.next()?;
        let mut length = first.len;
        while let Some(next) = segments.next_if(|next| {
            next.bus == first.bus + length as u64 && length + next.len <= limit as usize
        }) {
            length += next.len;
        }
        Some((first.bus, length as u32))
    })
}
