//! Stacks, each with unmapped pages below it.

use alloc::boxed::Box;
use core::arch::asm;
use core::convert::Infallible;
use core::sync::atomic::{AtomicU64, Ordering};

use super::paging::{self, STACKS};
use super::{FRAME_SIZE, exhausted};

/// Each stack is at the top of a span of this size, and the rest of the span is its guard.
const SPAN: u64 = 1 << 20;

static NEXT_SPAN: AtomicU64 = AtomicU64::new(STACKS.start);

/// A stack that is never freed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stack {
    top: u64,
    size: u64,
}

impl Stack {
    pub fn new(size: u64) -> Self {
        assert!(size < SPAN);
        let top = NEXT_SPAN.fetch_add(SPAN, Ordering::Relaxed) + SPAN;
        for page in (top - size..top).step_by(FRAME_SIZE) {
            paging::map_new_page(page).unwrap_or_else(|| exhausted("a core's stacks"));
        }
        Self { top, size }
    }

    pub fn top(self) -> u64 {
        self.top
    }

    /// Whether `address` is in the guard below this stack.
    pub fn guards(self, address: u64) -> bool {
        (self.top - SPAN..self.top - self.size).contains(&address)
    }

    /// The words from `pointer` to the top, or none if it points at another stack.
    pub fn words_above(self, pointer: u64) -> impl Iterator<Item = u64> {
        let ours = (self.top - SPAN..self.top).contains(&pointer);
        let start = if ours { pointer & !7 } else { self.top };
        let addresses = (start.max(self.top - self.size)..self.top).step_by(size_of::<u64>());
        // SAFETY: each address is aligned, and in the mapped part of this stack.
        addresses.map(|address| unsafe { (address as *const u64).read_volatile() })
    }
}

/// Leaves the current stack for good, and runs `next` on the unused one that ends at `top`.
pub(crate) fn switch<F: FnOnce() -> Infallible + 'static>(top: u64, next: F) -> ! {
    extern "C" fn call<F: FnOnce() -> Infallible>(next: Box<F>) -> ! {
        match next() {}
    }
    // SAFETY: `next` borrows nothing from the old stack, and nothing returns to it.
    unsafe {
        asm!(
            "mov rsp, {top}",
            "call {call}",
            top = in(reg) top,
            call = sym call::<F>,
            in("rdi") Box::into_raw(Box::new(next)),
            options(noreturn),
        )
    }
}
