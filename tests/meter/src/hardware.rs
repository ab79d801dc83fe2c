//! The models, as devices whose own work is not charged to the appliance.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::time::Duration;

use erdma::smoltcp::phy::{self, RxToken as _};
use erdma::smoltcp::time::Instant;
use erdma::{Frames, Machine, PAGE_SIZE};
use erdma_model::{Function, Port};

use crate::account::exempt;
use crate::lines;

/// A modelled PCI function.
#[derive(Clone)]
pub(crate) struct Exempt<M>(pub M);

// SAFETY: every call goes to `M` unchanged.
unsafe impl<M: Machine> Machine for Exempt<M> {
    fn read32(&self, offset: usize) -> u32 {
        exempt(|| self.0.read32(offset))
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's promise.
        exempt(|| unsafe { self.0.write32(offset, value) });
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's promise.
        exempt(|| unsafe { self.0.write64(offset, value) });
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        exempt(|| {
            let frames = self.0.allocate(count)?;
            // SAFETY: `release` forgets them.
            unsafe { lines::note(frames.cpu.as_ptr(), count * PAGE_SIZE) };
            Some(frames)
        })
    }

    unsafe fn release(&self, frames: Frames) {
        exempt(|| lines::forget(frames.cpu.as_ptr()));
        // SAFETY: the caller's promise.
        exempt(|| unsafe { self.0.release(frames) });
    }

    fn now(&self) -> Duration {
        exempt(|| self.0.now())
    }

    fn bar_size(&self) -> usize {
        self.0.bar_size()
    }

    fn bus_domain(&self) -> usize {
        self.0.bus_domain()
    }
}

/// The adapter's frames, which a drive must reach too.
pub(crate) struct SharedFrames(pub Function);

// SAFETY: a `Function` is a `Machine`, and locates only what is allocated.
unsafe impl drive_model::Memory for SharedFrames {
    fn allocate(&self, count: usize) -> Option<Frames> {
        self.0.allocate(count)
    }

    unsafe fn release(&self, frames: Frames) {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(frames) }
    }

    fn locate(&self, bus: u64, len: usize) -> Option<NonNull<u8>> {
        self.0.locate(bus, len)
    }
}

/// A network card. Ethernet frames on the wire are no part of the appliance's heap.
pub(crate) struct Card(pub Port);

pub(crate) struct Arrived(Vec<u8>);

pub(crate) struct Room<'a>(&'a mut Port, Instant);

impl phy::RxToken for Arrived {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        let result = read(&self.0);
        exempt(|| drop(self.0));
        result
    }
}

impl phy::TxToken for Room<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut frame = exempt(|| vec![0; len]);
        let result = fill(&mut frame);
        exempt(move || {
            if let Some(room) = phy::Device::transmit(self.0, self.1) {
                room.consume(len, |bytes| bytes.copy_from_slice(&frame));
            }
        });
        result
    }
}

impl phy::Device for Card {
    type RxToken<'a> = Arrived;
    type TxToken<'a> = Room<'a>;

    fn receive(&mut self, now: Instant) -> Option<(Arrived, Room<'_>)> {
        let frame = exempt(|| Some(self.0.receive(now)?.0.consume(<[u8]>::to_vec)))?;
        Some((Arrived(frame), Room(&mut self.0, now)))
    }

    fn transmit(&mut self, now: Instant) -> Option<Room<'_>> {
        Some(Room(&mut self.0, now))
    }

    fn capabilities(&self) -> phy::DeviceCapabilities {
        exempt(|| self.0.capabilities())
    }
}

impl kernel::Card for Card {
    fn mac(&self) -> [u8; 6] {
        exempt(|| self.0.mac())
    }

    fn link_is_up(&self) -> bool {
        true
    }

    fn frame_waiting(&self) -> bool {
        exempt(|| self.0.has_frame())
    }
}
