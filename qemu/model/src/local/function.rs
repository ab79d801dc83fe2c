//! A function whose driver runs in this process.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::time::Duration;

use erdma::{Frames, Machine, PAGE_SIZE};
use vm_memory::MmapRegion;

use super::FramePool;
use crate::Adapter;
use crate::device::BAR0_SIZE;

/// Each function's arena starts at its own multiple of this, so that a bus address is of no use to
/// the CPU or to another function, and does not fit in 32 bits.
const BUS_STRIDE: u64 = 1 << 38;
/// What a frame holds when it is handed out. It sets every owner bit.
const DIRT: u8 = 0xdb;

/// An [`erdma::Machine`]: a modelled function, an arena of frames and the fabric's clock.
///
/// Frames are handed out dirty, and DMA to one that is not allocated is a violation. Clones are
/// the same function. It dereferences to its [`Adapter`], for counters and faults.
#[derive(Clone)]
pub struct Function {
    adapter: Adapter,
    /// The arena's address for the CPU. The fabric owns the mapping.
    cpu_base: usize,
    bus_base: u64,
}

impl Function {
    pub(crate) fn new(adapter: Adapter, memory: usize) -> Self {
        let count = memory / PAGE_SIZE;
        let arena = MmapRegion::new(count * PAGE_SIZE)
            .unwrap_or_else(|error| panic!("cannot map {memory} bytes of frames: {error}"));
        let cpu_base = arena.as_ptr().expose_provenance();
        let bus_base = (adapter.index as u64 + 1) * BUS_STRIDE;
        adapter.with(|device| {
            device.memory.map(bus_base, arena);
            device.memory.frames = Some(FramePool::new(bus_base, count));
        });
        Self {
            adapter,
            cpu_base,
            bus_base,
        }
    }

    fn pool<T>(&self, action: impl FnOnce(&mut FramePool) -> T) -> T {
        self.with(|device| action(device.memory.frames.as_mut().expect("`new` made the pool")))
    }

    fn cpu_address(&self, bus: u64) -> Option<NonNull<u8>> {
        let address = self.cpu_base + (bus - self.bus_base) as usize;
        NonNull::new(ptr::with_exposed_provenance_mut(address))
    }

    /// Where the CPU finds the `len` bytes at `bus`, if they are allocated. It lets the model of
    /// another device reach the same frames.
    pub fn locate(&self, bus: u64, len: usize) -> Option<NonNull<u8>> {
        self.pool(|pool| pool.holds(bus, len))
            .then(|| self.cpu_address(bus))?
    }

    /// How many frames are allocated now.
    pub fn frames_in_use(&self) -> usize {
        self.pool(|pool| pool.in_use)
    }

    /// How many allocations have been asked for, failed ones included.
    pub fn allocations(&self) -> u64 {
        self.pool(|pool| pool.allocations)
    }

    /// Fails one allocation: the next for `Some(0)`, the one after for `Some(1)`, and so on.
    /// `None` withdraws a failure that has not yet happened.
    pub fn fail_allocation(&self, nth: Option<u64>) {
        self.pool(|pool| pool.fail_at = nth.map(|nth| pool.allocations + nth));
    }

    /// Frees every frame, as a new boot finds them.
    ///
    /// # Safety
    ///
    /// Nothing uses or releases a frame that was allocated before.
    pub unsafe fn release_all(&self) {
        self.pool(FramePool::release_all);
    }

    /// Withholds every other free frame for good, so that no two free frames are adjacent.
    pub fn fragment(&self) {
        self.pool(FramePool::fragment);
    }

    /// Returns the MSI-X vectors raised since the last call, a bit each.
    pub fn take_interrupts(&self) -> u32 {
        self.with(|device| device.interrupts.take_pending())
    }
}

impl Deref for Function {
    type Target = Adapter;

    fn deref(&self) -> &Adapter {
        &self.adapter
    }
}

// SAFETY: clones share one device. The device acts under the fabric's lock, which orders it after
// the caller's stores. The pool hands each frame of the page-aligned arena to one holder at a
// time, and the arena stays mapped while any clone holds the fabric.
unsafe impl Machine for Function {
    fn read32(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.with(|device| device.read(offset, &mut bytes));
        u32::from_le_bytes(bytes)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        self.write(offset, &value.to_le_bytes());
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        self.write(offset, &value.to_le_bytes());
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        let bus = self.pool(|pool| pool.allocate(count))?;
        let cpu = self.cpu_address(bus)?;
        // SAFETY: the frames lie within the arena, and nobody else has them yet.
        unsafe { cpu.write_bytes(DIRT, count * PAGE_SIZE) };
        Some(Frames { cpu, bus, count })
    }

    unsafe fn release(&self, frames: Frames) {
        let released = self.pool(|pool| pool.release(frames.bus, frames.count));
        self.with(|device| device.note(released));
    }

    fn now(&self) -> Duration {
        self.fabric().clock().read()
    }

    fn bar_size(&self) -> usize {
        BAR0_SIZE
    }

    /// No two live arenas share an address, even on different fabrics.
    fn bus_domain(&self) -> usize {
        self.cpu_base
    }
}
