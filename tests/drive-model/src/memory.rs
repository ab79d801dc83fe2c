//! The memory that a drive reaches.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use erdma::{Frames, PAGE_SIZE};

/// DMA memory. Implement it to put a drive on the same bus as another model.
///
/// # Safety
///
/// `allocate` and `release` keep the promises of [`erdma::Machine`], and `locate` returns only
/// ranges that lie within allocated frames.
pub unsafe trait Memory: Send + Sync {
    /// Allocates `count` adjacent frames with any contents.
    fn allocate(&self, count: usize) -> Option<Frames>;

    /// Takes frames back.
    ///
    /// # Safety
    ///
    /// As for [`erdma::Machine::release`].
    unsafe fn release(&self, frames: Frames);

    /// Where the CPU finds the `len` bytes at `bus`, if they are allocated.
    fn locate(&self, bus: u64, len: usize) -> Option<NonNull<u8>>;
}

impl dyn Memory {
    fn reach(&self, bus: u64, len: usize) -> *mut u8 {
        let found = self.locate(bus, len);
        let found = found.unwrap_or_else(|| panic!("DMA to {len} unallocated bytes at {bus:#x}"));
        found.as_ptr()
    }

    pub(crate) fn read(&self, bus: u64, bytes: &mut [u8]) {
        let source = self.reach(bus, bytes.len());
        // SAFETY: the range is allocated DMA memory, which no reference points into.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
    }

    pub(crate) fn write(&self, bus: u64, bytes: &[u8]) {
        let target = self.reach(bus, bytes.len());
        // SAFETY: as in `read`.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub(crate) fn read_u64(&self, bus: u64) -> u64 {
        let mut bytes = [0; 8];
        self.read(bus, &mut bytes);
        u64::from_le_bytes(bytes)
    }
}

/// Frames from the process's heap, filled with junk, at bus addresses that differ from the CPU's.
pub struct Heap {
    limit: usize,
    allocations: Mutex<BTreeMap<u64, Frames>>,
}

const BUS_OFFSET: u64 = 1 << 56;
const JUNK: u8 = 0xa5;

impl Heap {
    /// A heap that lends at most `limit` frames at a time.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            allocations: Mutex::default(),
        }
    }

    /// The number of frames that are allocated.
    pub fn in_use(&self) -> usize {
        self.allocations().values().map(|frames| frames.count).sum()
    }

    fn allocations(&self) -> MutexGuard<'_, BTreeMap<u64, Frames>> {
        self.allocations
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

fn layout(count: usize) -> Layout {
    Layout::from_size_align(count * PAGE_SIZE, PAGE_SIZE).expect("the size is within the limit")
}

// SAFETY: each allocation is a page-aligned block of its own, listed for as long as it lives.
unsafe impl Memory for Heap {
    fn allocate(&self, count: usize) -> Option<Frames> {
        if count == 0 || count > self.limit.saturating_sub(self.in_use()) {
            return None;
        }
        // SAFETY: the size is not zero.
        let cpu = NonNull::new(unsafe { alloc(layout(count)) })?;
        // SAFETY: the block is this long.
        unsafe { cpu.write_bytes(JUNK, count * PAGE_SIZE) };
        let bus = cpu.addr().get() as u64 + BUS_OFFSET;
        let frames = Frames { cpu, bus, count };
        self.allocations().insert(bus, frames);
        Some(frames)
    }

    unsafe fn release(&self, frames: Frames) {
        assert_eq!(self.allocations().remove(&frames.bus), Some(frames));
        // SAFETY: `allocate` returned it, with this layout.
        unsafe { dealloc(frames.cpu.as_ptr(), layout(frames.count)) };
    }

    fn locate(&self, bus: u64, len: usize) -> Option<NonNull<u8>> {
        let frames = *self.allocations().range(..=bus).next_back()?.1;
        let offset = (bus - frames.bus) as usize;
        let within = offset.checked_add(len)? <= frames.count * PAGE_SIZE;
        // SAFETY: the offset lies within the block.
        within.then(|| unsafe { frames.cpu.add(offset) })
    }
}
