//! Tells the appliance's instructions and heap from those of the models and the host.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::callgrind;
use crate::lines::{self, LINE};

thread_local! {
    static IS_APPLIANCE: Cell<bool> = const { Cell::new(false) };
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static HEAP_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Charges `work` to the appliance.
pub(crate) fn charged<T>(work: impl FnOnce() -> T) -> T {
    switched(true, work)
}

/// Keeps a device's `work` off the account, if the appliance is what called it.
#[inline]
pub(crate) fn exempt<T>(work: impl FnOnce() -> T) -> T {
    if IS_APPLIANCE.get() {
        switched(false, work)
    } else {
        work()
    }
}

#[inline(always)]
fn switched<T>(is_appliance: bool, work: impl FnOnce() -> T) -> T {
    IS_APPLIANCE.set(is_appliance);
    callgrind::toggle();
    let result = apart(work);
    callgrind::toggle();
    IS_APPLIANCE.set(!is_appliance);
    result
}

/// A call of its own, so that the compiler moves none of the work across a toggle.
#[inline(never)]
fn apart<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// How often the appliance has allocated from the heap.
pub(crate) fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// The bytes of heap that the appliance holds.
pub(crate) fn heap_bytes() -> usize {
    HEAP_BYTES.get()
}

fn note_heap(freed: usize, taken: usize) {
    if IS_APPLIANCE.get() {
        let [freed, taken] = [freed, taken].map(|size| size.next_multiple_of(LINE));
        ALLOCATIONS.set(ALLOCATIONS.get() + u64::from(taken != 0));
        HEAP_BYTES.set(HEAP_BYTES.get().wrapping_add(taken).wrapping_sub(freed));
    }
}

/// # Safety
///
/// `block` is null, or has just been allocated from the heap with `size` bytes.
unsafe fn noted(block: *mut u8, size: usize) -> *mut u8 {
    if IS_APPLIANCE.get() && !block.is_null() {
        // SAFETY: the heap forgets a block before it frees or moves it.
        exempt(|| unsafe { lines::note(block, size) });
    }
    block
}

struct WatchedHeap;

#[global_allocator]
static HEAP: WatchedHeap = WatchedHeap;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for WatchedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note_heap(0, layout.size());
        // SAFETY: the caller's promise.
        unsafe { noted(System.alloc(layout), layout.size()) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note_heap(0, layout.size());
        // SAFETY: the caller's promise.
        unsafe { noted(System.alloc_zeroed(layout), layout.size()) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        note_heap(layout.size(), size);
        exempt(|| lines::forget(block));
        // SAFETY: the caller's promise.
        unsafe { noted(System.realloc(block, layout, size), size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        note_heap(layout.size(), 0);
        exempt(|| lines::forget(block));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn charges_only_what_the_appliance_allocates() {
        let block = |size| black_box(vec![1u8; size]);
        let _hosts = (block(1000), exempt(|| block(1000)));
        let (ours, _models) = charged(|| (block(100), exempt(|| block(1000))));
        assert_eq!((allocations(), heap_bytes()), (1, 128));
        charged(|| drop(ours));
        assert_eq!((allocations(), heap_bytes()), (1, 0));
    }
}
