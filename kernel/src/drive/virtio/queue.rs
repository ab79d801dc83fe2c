//! The I/O path.
#![allow(unsafe_code)]

use alloc::vec;
use alloc::vec::Vec;
use core::hint::spin_loop;
use core::iter;
use core::mem::{ManuallyDrop, offset_of};
use core::time::Duration;

use boot::clock;
use boot::memory::Frames;
use boot::virtio::{self, Buffer, Queue};
use erdma::PAGE_SIZE;

use super::Error;
use super::geometry::{FRAMING_DESCRIPTORS, SECTOR_SHIFT};
use crate::Span;
use crate::drive::slots::Slots;
use crate::drive::{Action, DriveError, DriveQueue, QueueFull, Request};

const READ: u32 = 0;
const WRITE: u32 = 1;
const FLUSH: u32 = 4;
const GET_SERIAL: u32 = 8;
const DISCARD: u32 = 11;
const WRITE_ZEROES: u32 = 13;

const SUCCESS: u8 = 0;
const UNSUPPORTED: u8 = 2;
/// No drive reports this, so a status that was never written is an error.
const UNANSWERED: u8 = u8::MAX;

const SERIAL_SIZE: usize = 20;
const SERIAL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
#[repr(C)]
struct Header {
    kind: u32,
    unused: u32,
    sector: u64,
}

/// The data of a discard or a write of zeroes.
#[derive(Default)]
#[repr(C)]
struct Range {
    sector: u64,
    sectors: u32,
    deallocate: u32,
}

/// All of a request that is not the caller's data.
#[derive(Default)]
#[repr(C, align(64))]
struct Envelope {
    header: Header,
    range: Range,
    serial: [u8; SERIAL_SIZE],
    status: u8,
}

/// Envelopes that the drive reaches. They are not freed when dropped, as it may still hold some.
struct Envelopes(ManuallyDrop<Frames>);

impl Envelopes {
    fn new(count: u8) -> Result<Self, Error> {
        let bytes = usize::from(count) * size_of::<Envelope>();
        let frames = Frames::zeroed(bytes.div_ceil(PAGE_SIZE));
        let frames = frames.ok_or(virtio::Error::OutOfMemory)?;
        Ok(Self(ManuallyDrop::new(frames)))
    }

    fn at(&self, index: usize) -> *mut Envelope {
        let first = self.0.start().cast::<Envelope>();
        first.as_ptr().wrapping_add(index)
    }

    fn address(&self, index: usize, field: usize) -> u64 {
        self.0.address() + (index * size_of::<Envelope>() + field) as u64
    }

    /// Fills envelope `index`, and adds it to `ring` around `data`. Returns the ring's id for it.
    ///
    /// # Safety
    ///
    /// The envelope exists and is free, and `data` stays allocated until the request is popped.
    unsafe fn post(
        &self,
        ring: &mut Queue,
        index: usize,
        envelope: Envelope,
        data: impl Iterator<Item = Buffer>,
    ) -> Option<u16> {
        let header = self.address(index, offset_of!(Envelope, header));
        let status = self.address(index, offset_of!(Envelope, status));
        let chain = iter::once(Buffer::readable(header, size_of::<Header>() as u32))
            .chain(data)
            .chain([Buffer::writable(status, 1)]);
        // SAFETY: the caller vouches for the envelope and the data.
        unsafe {
            self.at(index).write(Envelope {
                status: UNANSWERED,
                ..envelope
            });
            ring.push(chain)
        }
    }
}

/// Asks a drive for its serial number on an idle ring. One that has none gives zeroes.
pub(super) fn read_serial(ring: &mut Queue) -> Result<[u8; SERIAL_SIZE], Error> {
    let envelopes = Envelopes::new(1)?;
    let mut envelope = Envelope::default();
    envelope.header.kind = GET_SERIAL;
    let serial = envelopes.address(0, offset_of!(Envelope, serial));
    let data = iter::once(Buffer::writable(serial, SERIAL_SIZE as u32));
    // SAFETY: the envelope is new, holds the data, and is freed only after the request is popped.
    unsafe { envelopes.post(ring, 0, envelope, data) }.ok_or(Error::TinyRequests)?;
    ring.notify();

    let deadline = clock::now() + SERIAL_TIMEOUT;
    while ring.pop()?.is_none() {
        if clock::now() > deadline {
            return Err(Error::Timeout);
        }
        spin_loop();
    }
    // SAFETY: the drive has finished with the envelope, and any bits are valid.
    let answer = unsafe { envelopes.at(0).read_volatile() };
    drop(ManuallyDrop::into_inner(envelopes.0));
    Ok(match answer.status {
        SUCCESS => answer.serial,
        _ => [0; SERIAL_SIZE],
    })
}

/// One queue on a virtio drive. Dropping it stops the whole drive.
pub struct VirtioQueue {
    ring: Queue,
    slots: Slots,
    /// One for each slot.
    envelopes: Envelopes,
    /// The slots' id of each request, by the ring's id.
    ids: Vec<u16>,
    sectors_shift: u8,
    segment_bytes: u32,
}

impl VirtioQueue {
    pub(super) fn new(ring: Queue, block_shift: u8, segment_bytes: u32) -> Result<Self, Error> {
        let count = u8::try_from(ring.size() / FRAMING_DESCRIPTORS).unwrap_or(u8::MAX);
        Ok(Self {
            slots: Slots::new(count),
            envelopes: Envelopes::new(count)?,
            ids: vec![0; ring.size().into()],
            ring,
            sectors_shift: block_shift - SECTOR_SHIFT,
            segment_bytes,
        })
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

impl DriveQueue for VirtioQueue {
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        let id = self.slots.take(request.tag).ok_or(QueueFull)?;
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
            self.slots.release(id);
            return Err(QueueFull);
        };
        self.ids[usize::from(head)] = id;
        Ok(())
    }

    fn poll(&mut self, _now: Duration, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        self.ring.notify();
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
            if let Some(tag) = self.slots.release(id) {
                finished(tag, outcome);
            }
        }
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
