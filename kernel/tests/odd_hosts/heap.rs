//! Counts the heap that chosen parts of a test allocate, until any part frees it.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static IS_COUNTING: Cell<bool> = const { Cell::new(false) };
    /// The counted bytes in use, and the most that they have been.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// Each block has one more byte, which says whether it was counted.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (used, most) = HEAP.get();
    HEAP.set((used + bytes, most.max(used + bytes)));
}

fn with_mark(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size() + 1, layout.align()).unwrap()
}

/// # Safety
///
/// `block` is null, or was allocated [`with_mark`].
unsafe fn mark(block: *mut u8, layout: Layout) -> *mut u8 {
    if !block.is_null() {
        // SAFETY: the byte lies in the block.
        unsafe { block.add(layout.size()).write(IS_COUNTING.get().into()) };
        count(layout.size() as isize * isize::from(IS_COUNTING.get()));
    }
    block
}

// SAFETY: each block is one of the system's, with the same alignment and one more byte.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the size is not zero, and the block has its mark's byte.
        unsafe { mark(System.alloc(with_mark(layout)), layout) }
    }

    // A machine's memory is one such block, which must not be touched all over.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as for `alloc`.
        unsafe { mark(System.alloc_zeroed(with_mark(layout)), layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block was allocated with this layout and a mark, which was written then.
        unsafe {
            count(-(layout.size() as isize) * isize::from(block.add(layout.size()).read()));
            System.dealloc(block, with_mark(layout));
        }
    }
}

pub fn counting(work: impl FnOnce()) {
    IS_COUNTING.set(true);
    work();
    IS_COUNTING.set(false);
}

/// The most that the counted heap of this thread grows by while `work` runs.
pub fn growth_during(work: impl FnOnce()) -> usize {
    HEAP.set((0, 0));
    work();
    HEAP.get().1 as usize
}
