//! Plays a card's side of the registers and the rings, for tests and for fuzzing.
#![allow(unsafe_code)]

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use dma::testing::Heap;
use dma::{Frames, Platform, Registers};
use smoltcp::phy::{Device, RxToken};
use smoltcp::time::Instant;
use spin::mutex::SpinMutex;

use super::receive::{DONE, LENGTH_SHIFT};
use super::registers::*;
use super::ring::{BASE_HIGH, BASE_LOW, Descriptor, HEAD, SLOT_SIZE, SLOTS, TAIL};
use super::{Card, Model, Port, offload};

/// Its registers keep what is written, but for those that a driver waits on.
#[derive(Clone, Default)]
pub(super) struct Fake {
    pub heap: Heap,
    registers: Arc<SpinMutex<BTreeMap<usize, u32>>>,
    milliseconds: Arc<AtomicU64>,
}

// SAFETY: the heap keeps the promise.
unsafe impl Platform for Fake {
    fn allocate(&self, count: usize) -> Option<Frames> {
        let frames = self.heap.allocate(count)?;
        let bus = frames.cpu.as_ptr().expose_provenance() as u64;
        Some(Frames { bus, ..frames })
    }

    unsafe fn release(&self, frames: Frames) {
        // SAFETY: the caller's promise.
        unsafe { self.heap.release(frames) }
    }

    fn now(&self) -> Duration {
        Duration::from_millis(self.milliseconds.fetch_add(1, Relaxed))
    }
}

// SAFETY: there is one thread, and no device.
unsafe impl Registers for Fake {
    fn read32(&self, offset: usize) -> u32 {
        self.registers.lock().get(&offset).copied().unwrap_or(0)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        let value = match offset {
            _ if offset == CTRL.0 => value & !CTRL_RST,
            _ if offset == MDIC.0 => value | MDIC_READY,
            _ => value,
        };
        self.set(offset, value);
    }
}

impl Fake {
    pub fn set(&self, offset: usize, value: u32) {
        self.registers.lock().insert(offset, value);
    }

    /// The first queue pair of a tuned card with this device id.
    pub fn card(device: u16) -> (Self, Card<Self>) {
        let fake = Self::default();
        fake.set(RAH.0, RAH_AV | 1);
        let port = Port::reset(fake.clone(), Model::of((0x8086, device)).unwrap()).unwrap();
        (fake, port.start_pairs(1, Some(&[0; _])).unwrap().remove(0))
    }

    /// Lends the descriptor at the head of a `queue` to `work`, if the card has any, and passes it.
    pub fn with_next<T>(&self, queue: usize, work: impl FnOnce(&mut Descriptor) -> T) -> Option<T> {
        let [low, high, head, tail] =
            [BASE_LOW, BASE_HIGH, HEAD, TAIL].map(|it| self.read32(queue + it) as usize);
        (head != tail).then(|| {
            self.set(queue + HEAD, ((head + 1) % SLOTS) as u32);
            let ring = core::ptr::with_exposed_provenance_mut::<Descriptor>(high << 32 | low);
            // SAFETY: the driver has lent the descriptors from the head to the tail.
            work(unsafe { &mut *ring.add(head) })
        })
    }

    /// Fills the next buffer of a receive `queue`. `status` is written back as it is.
    pub fn fill(&self, queue: usize, bytes: &[u8], status: u64) -> Option<()> {
        self.with_next(queue, |descriptor| {
            let buffer = core::ptr::with_exposed_provenance_mut::<u8>(descriptor[0] as usize);
            // SAFETY: the driver has lent a buffer of that size with the descriptor.
            unsafe { buffer.copy_from(bytes.as_ptr(), bytes.len().min(SLOT_SIZE)) };
            *descriptor = [u64::MAX, status];
        })
    }
}

/// The frames that a card has for us. They all go back to it.
pub(super) fn take_all(card: &mut Card<Fake>) -> Vec<Vec<u8>> {
    let next = || Some(card.receive(Instant::ZERO)?.0.consume(<[u8]>::to_vec));
    let frames = core::iter::from_fn(next).collect();
    card.flush();
    frames
}

/// Has a card receive any bytes, with any status. Each six bytes are a descriptor's, and what
/// follows them is its buffer's. No slot may be lost, and no frame may panic the search for its segment.
#[doc(hidden)]
pub fn fuzz_receive(bytes: &[u8]) {
    let (fake, mut card) = Fake::card(0x10c9);
    let (queue, family) = (card.receive.ring.registers, card.port().family());
    for (index, &[a, b, c, d, e, f]) in bytes.as_chunks().0.iter().enumerate() {
        let status = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]) | DONE;
        let filled = fake.fill(queue, &bytes[6 * (index + 1)..], status);
        assert!(filled.is_some(), "the driver has kept slots");
        for mut frame in take_all(&mut card) {
            assert!(frame.is_empty() || frame.len() >= (status >> LENGTH_SHIFT) as usize);
            offload::offload(family, &mut frame, u16::from(b).try_into().ok());
        }
    }
    drop(card);
    assert_eq!(fake.heap.frames_in_use(), 0);
}
