//! A platform for tests that need no device.

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::sync::Arc;
use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use crate::{Frames, PAGE_SIZE, Platform};

/// Takes frames from the heap, and counts them. Its clock stands still.
#[derive(Clone, Default)]
pub struct Heap(Arc<AtomicUsize>);

impl Heap {
    /// How many frames are allocated.
    pub fn frames_in_use(&self) -> usize {
        self.0.load(Relaxed)
    }
}

fn layout(count: usize) -> Option<Layout> {
    Layout::from_size_align(count.max(1) * PAGE_SIZE, PAGE_SIZE).ok()
}

// SAFETY: the heap hands out each block once, and there is no device.
unsafe impl Platform for Heap {
    fn allocate(&self, count: usize) -> Option<Frames> {
        // SAFETY: the layout is not empty.
        let cpu = NonNull::new(unsafe { alloc(layout(count)?) })?;
        // SAFETY: the block has just been allocated. Junk shows what a test fails to write.
        unsafe { cpu.write_bytes(0xa5, count * PAGE_SIZE) };
        self.0.fetch_add(count, Relaxed);
        let bus = cpu.addr().get() as u64 + (1 << 60);
        Some(Frames { cpu, bus, count })
    }

    unsafe fn release(&self, frames: Frames) {
        self.0.fetch_sub(frames.count, Relaxed);
        // SAFETY: `allocate` made the block with this layout.
        unsafe {
            frames.cpu.write_bytes(0xdd, frames.count * PAGE_SIZE);
            dealloc(frames.cpu.as_ptr(), layout(frames.count).unwrap_unchecked());
        }
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}
