//! What surrounds a request's data, and the requests that the driver makes for itself.
#![allow(unsafe_code)]

use core::iter;
use core::mem::{ManuallyDrop, offset_of};
use core::task::Poll;
use core::time::Duration;

use boot::clock;
use boot::memory::Frames;
use boot::virtio::{self, Buffer, Queue};
use dma::PAGE_SIZE;

use super::Error;

pub(super) const READ: u32 = 0;
pub(super) const WRITE: u32 = 1;
pub(super) const FLUSH: u32 = 4;
const GET_SERIAL: u32 = 8;
pub(super) const DISCARD: u32 = 11;
pub(super) const WRITE_ZEROES: u32 = 13;

pub(super) const SUCCESS: u8 = 0;
pub(super) const UNSUPPORTED: u8 = 2;
/// No drive reports this, so a status that was never written is an error.
const UNANSWERED: u8 = u8::MAX;

const SERIAL_SIZE: usize = 20;
const SERIAL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: u32,
    pub(super) unused: u32,
    pub(super) sector: u64,
}

/// The data of a discard or a write of zeroes.
#[derive(Default)]
#[repr(C)]
pub(super) struct Range {
    pub(super) sector: u64,
    pub(super) sectors: u32,
    pub(super) deallocate: u32,
}

/// All of a request that is not the caller's data.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Envelope {
    pub(super) header: Header,
    pub(super) range: Range,
    pub(super) serial: [u8; SERIAL_SIZE],
    pub(super) status: u8,
}

/// Envelopes that the drive reaches. They are not freed when dropped, as it may still hold some.
pub(super) struct Envelopes(ManuallyDrop<Frames>);

impl Envelopes {
    pub(super) fn new(count: u8) -> Result<Self, Error> {
        let bytes = usize::from(count) * size_of::<Envelope>();
        let frames = Frames::zeroed(bytes.div_ceil(PAGE_SIZE));
        let frames = frames.ok_or(virtio::Error::OutOfMemory)?;
        Ok(Self(ManuallyDrop::new(frames)))
    }

    pub(super) fn at(&self, index: usize) -> *mut Envelope {
        let first = self.0.start().cast::<Envelope>();
        first.as_ptr().wrapping_add(index)
    }

    pub(super) fn address(&self, index: usize, field: usize) -> u64 {
        self.0.address() + (index * size_of::<Envelope>() + field) as u64
    }

    /// Fills envelope `index`, and adds it to `ring` around `data`. Returns the ring's id for it.
    ///
    /// # Safety
    ///
    /// The envelope exists and is free, and `data` stays allocated until the request is popped.
    pub(super) unsafe fn post(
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

/// A drive that has no serial number gives zeroes.
pub(super) type Serial = [u8; SERIAL_SIZE];

/// Asks a drive one thing at a time, on a ring that is otherwise idle.
pub(super) struct Inquiry {
    envelopes: Envelopes,
    block: ManuallyDrop<Frames>,
    deadline: Duration,
}

impl Inquiry {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            envelopes: Envelopes::new(1)?,
            block: ManuallyDrop::new(Frames::zeroed(1).ok_or(virtio::Error::OutOfMemory)?),
            deadline: Duration::ZERO,
        })
    }

    pub(super) fn ask_serial(&mut self, ring: &mut Queue) -> Result<(), Error> {
        self.deadline = clock::now() + SERIAL_TIMEOUT;
        let serial = self.envelopes.address(0, offset_of!(Envelope, serial));
        let asked = self.ask(ring, GET_SERIAL, serial, SERIAL_SIZE as u32);
        asked.ok_or(Error::TinyRequests)
    }

    /// The answer to [`ask_serial`](Self::ask_serial).
    pub(super) fn serial(&self, ring: &mut Queue) -> Poll<Result<Serial, Error>> {
        let late = clock::now() > self.deadline;
        match ring.pop()? {
            None if late => return Poll::Ready(Err(Error::Timeout)),
            None => return Poll::Pending,
            Some(_) => {}
        }
        // SAFETY: the drive has finished with the envelope, and any bits are valid.
        let answer = unsafe { self.envelopes.at(0).read_volatile() };
        Poll::Ready(Ok(match answer.status {
            SUCCESS => answer.serial,
            _ => [0; SERIAL_SIZE],
        }))
    }

    pub(super) fn read_first_block(&self, ring: &mut Queue, size: u32) {
        self.ask(ring, READ, self.block.address(), size.min(PAGE_SIZE as u32));
    }

    /// Gives the memory back.
    ///
    /// # Safety
    ///
    /// The last request has been popped.
    pub(super) unsafe fn free(self) {
        drop([self.envelopes.0, self.block].map(ManuallyDrop::into_inner));
    }

    fn ask(&self, ring: &mut Queue, kind: u32, answer: u64, length: u32) -> Option<()> {
        let mut envelope = Envelope::default();
        envelope.header.kind = kind;
        let data = iter::once(Buffer::writable(answer, length));
        // SAFETY: the ring is idle, so the envelope is free. The answer goes to this value's
        // memory, which is freed only after the request is popped.
        unsafe { self.envelopes.post(ring, 0, envelope, data) }?;
        ring.notify();
        Some(())
    }
}
