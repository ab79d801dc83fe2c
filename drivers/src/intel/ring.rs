//! A ring of descriptors, each with a buffer. The two make a slot, which is with the card or with us.
//!
//! The buffers lie side by side, so a frame in several slots is one slice. Where it passes the
//! ring's end, the slice runs on into spare memory, which goes with the last slot.
#![allow(unsafe_code)]

use core::sync::atomic::{Ordering, fence};

use dma::{Frames, PAGE_SIZE, Registers};

use super::{Error, Port};

/// So that a `u8` counts round the ring.
pub(super) const SLOTS: usize = 256;
pub(super) const SLOT_SIZE: usize = 2048;

/// The second word holds the status, in both directions.
pub(super) type Descriptor = [u64; 2];
const BUFFERS: usize = SLOTS * size_of::<Descriptor>();

pub(super) const BASE_LOW: usize = 0x00;
pub(super) const BASE_HIGH: usize = 0x04;
const LENGTH: usize = 0x08;
pub(super) const HEAD: usize = 0x10;
pub(super) const TAIL: usize = 0x18;

pub(super) struct Ring<M: Registers> {
    pub port: Port<M>,
    /// Where the queue's registers start.
    pub registers: usize,
    frames: Frames,
    /// The most slots of one frame.
    longest: usize,
    /// We hold so many slots, from that one on. One is always kept, or a full ring would look empty.
    held: usize,
    first: u8,
    /// The tail that the card knows of.
    announced: u8,
}

impl<M: Registers> Ring<M> {
    /// Gives a queue that is not running a ring, of which we hold every slot.
    pub fn new(port: &Port<M>, registers: usize, longest: usize) -> Result<Self, Error> {
        let count = (BUFFERS + (SLOTS + longest) * SLOT_SIZE).div_ceil(PAGE_SIZE);
        let frames = port.machine.allocate(count).ok_or(Error::OutOfMemory)?;
        let settings = [
            (BASE_LOW, frames.bus as u32),
            (BASE_HIGH, (frames.bus >> 32) as u32),
            (LENGTH, BUFFERS as u32),
            (HEAD, 0),
            (TAIL, 0),
        ];
        // SAFETY: the frames are ours, and are released only once the card has stopped.
        unsafe {
            frames.cpu.write_bytes(0, count * PAGE_SIZE);
            for (offset, value) in settings {
                port.machine.write32(registers + offset, value);
            }
        }
        Ok(Self {
            port: port.share(),
            registers,
            frames,
            longest,
            held: SLOTS,
            first: 0,
            announced: 0,
        })
    }

    #[inline]
    pub fn held(&self) -> usize {
        self.held
    }

    /// The number of the slot that lies `index` past the first that we hold.
    #[inline]
    pub fn slot(&self, index: usize) -> usize {
        (usize::from(self.first) + index) % SLOTS
    }

    /// Where the card finds the buffer of a `slot`.
    #[inline]
    pub fn address(&self, slot: usize) -> u64 {
        self.frames.bus + (BUFFERS + slot * SLOT_SIZE) as u64
    }

    /// The status of the slot that has been with the card longest, but for `older` others.
    #[inline]
    pub fn status(&self, older: usize) -> u64 {
        let slot = self.slot(self.held + older);
        // SAFETY: the word lies in the ring, and any bits will do.
        unsafe { (self.frames.cpu.cast::<u64>().add(2 * slot + 1)).read_volatile() }
    }

    /// Takes back the `count` slots of a frame that the card has finished.
    #[inline]
    pub fn take(&mut self, count: usize) {
        fence(Ordering::Acquire);
        self.held += count;
        assert!(self.held <= SLOTS, "the card has had these slots");
    }

    /// The `length` bytes from the slot that lies `index` past our first.
    #[inline]
    pub fn bytes(&mut self, index: usize, length: usize) -> &mut [u8] {
        let count = length.div_ceil(SLOT_SIZE);
        assert!(
            count <= self.longest && index + count <= self.held,
            "a frame fits the slots that we hold"
        );
        // SAFETY: the bytes lie in slots that we hold, or in the spare memory while we hold the last.
        unsafe {
            let start = self.frames.cpu.add(BUFFERS + self.slot(index) * SLOT_SIZE);
            core::slice::from_raw_parts_mut(start.as_ptr(), length)
        }
    }

    /// As [`bytes`](Self::bytes), for a frame whose end the card may have put in the first slots.
    #[inline]
    pub fn joined(&mut self, index: usize, length: usize) -> &[u8] {
        let (to_end, start) = ((SLOTS - self.slot(index)) * SLOT_SIZE, self.frames.cpu);
        let bytes = self.bytes(index, length);
        if let Some(rest) = bytes.get_mut(to_end..) {
            // SAFETY: we hold all the frame's slots, so also the first ones, which are not `rest`.
            unsafe { (start.add(BUFFERS).as_ptr()).copy_to(rest.as_mut_ptr(), rest.len()) };
        }
        bytes
    }

    /// Gives up our first slot, which the card sees at the next [`announce`](Self::announce).
    ///
    /// # Safety
    ///
    /// The descriptor names only the memory of slots that are given up and taken back with this one.
    #[inline]
    pub unsafe fn give(&mut self, descriptor: Descriptor) {
        assert!(self.held > 1, "a slot is always kept");
        // SAFETY: the descriptor lies in the ring, and we hold it.
        unsafe { (self.frames.cpu.cast().add(self.slot(0))).write_volatile(descriptor) };
        (self.first, self.held) = (self.first.wrapping_add(1), self.held - 1);
    }

    /// Writes the tail, if it has moved.
    #[inline]
    pub fn announce(&mut self) {
        if core::mem::replace(&mut self.announced, self.first) != self.first {
            // SAFETY: `give` has made each descriptor before the tail.
            unsafe { (self.port.machine).write32(self.registers + TAIL, self.first.into()) };
        }
    }
}

/// Stops the whole port. The memory of one that will not stop leaks.
impl<M: Registers> Drop for Ring<M> {
    fn drop(&mut self) {
        if self.port.stop().is_ok() {
            // SAFETY: `new` allocated the frames, and the card has let go of them.
            unsafe { self.port.machine.release(self.frames) };
        }
    }
}
