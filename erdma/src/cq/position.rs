//! Tells a new completion from one that was kept.
//!
//! A completion names its work by a QP number and a 16-bit index, and both come round again. If an
//! old one passed for new, it would retire work that the adapter has yet to do, and free its
//! memory. So each carries the position at which it was polled, and each work queue takes only
//! those that lie past the last that it took.

use core::sync::atomic::{AtomicU64, Ordering};

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

/// Tells a CQ from every other that any device has ever had. A later CQ has a greater one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CqId(u64);

impl CqId {
    pub fn new() -> Self {
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }
}

/// A place in the sequence of one CQ's completions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Position {
    pub cq: CqId,
    /// How many completions come before it.
    pub polled: u64,
}

impl Position {
    #[inline(always)]
    pub fn is_past(self, earlier: Self) -> bool {
        self.cq == earlier.cq && self.polled > earlier.polled
    }
}
