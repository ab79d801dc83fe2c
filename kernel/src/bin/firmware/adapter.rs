//! Picks the erdma function and its network card.
#![allow(unsafe_code)]

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use boot::erdma::{Bar0, Pair};
use boot::pci::Function;
use boot::virtio::Net;
use boot::{fatal, memory};
use erdma::{Frames, Machine, PAGE_SIZE};

/// The frames that queues and buffers leave to the heap. A connection that finds no frames is
/// refused, whereas an exhausted heap would restart the machine.
const HEAP_RESERVE: usize = (4 << 20) / PAGE_SIZE;

/// The pair with the MAC address `wanted`, or else the first.
pub fn find(functions: &mut Vec<Function>, wanted: Option<[u8; 6]>) -> (Adapter, Net) {
    let found = boot::erdma::find(functions);
    if found.pairs.is_empty() {
        match found.lone_adapters.first() {
            None => fatal("no erdma adapter: attach one, or enable the machine's RDMA interface"),
            Some(adapter) => fatal(format_args!(
                "no network card has the erdma adapter's MAC address {}: attach a virtio one that has",
                mac_text(adapter.mac())
            )),
        }
    }
    for Pair { adapter, card } in &found.pairs {
        let mac = mac_text(adapter.mac());
        log::info!(
            "erdma adapter {} and network card {} are {mac}",
            adapter.address(),
            card.address()
        );
    }
    let is_wanted = |pair: &Pair| wanted.is_none_or(|mac| mac == pair.adapter.mac());
    match found.pairs.into_iter().find(is_wanted) {
        Some(Pair { adapter, card }) => (Adapter(adapter.into_machine()), card),
        None => {
            fatal("no erdma adapter has the address in network.mac: use one from the list above")
        }
    }
}

/// As `network.mac` takes it.
fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// The bytes that an [`Adapter`] can still allocate.
pub fn free_memory() -> u64 {
    (memory::free_frames().saturating_sub(HEAP_RESERVE) * PAGE_SIZE) as u64
}

/// The erdma function, with all memory but the heap's reserve.
#[derive(Clone, Copy)]
pub struct Adapter(Bar0);

// SAFETY: every call goes to `Bar0`, and an allocation may always be refused.
unsafe impl Machine for Adapter {
    fn read32(&self, offset: usize) -> u32 {
        self.0.read32(offset)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.0.write32(offset, value) }
    }

    #[inline]
    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's promise.
        unsafe { self.0.write64(offset, value) }
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        let fits = count.saturating_add(HEAP_RESERVE) <= memory::free_frames();
        fits.then(|| self.0.allocate(count))?
    }

    unsafe fn release(&self, frames: Frames) {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(frames) }
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn bar_size(&self) -> usize {
        self.0.bar_size()
    }

    fn bus_domain(&self) -> usize {
        self.0.bus_domain()
    }
}
