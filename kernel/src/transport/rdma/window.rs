//! Bounds the large transfers that one connection has on the link, in one direction.
//!
//! The adapter takes all that is posted at once, so without a bound another host's small command
//! would wait behind a whole queue of them.

use dma::PAGE_SIZE;

/// The most that a connection has under way while hosts compete, unless one transfer is larger.
const PAGES: usize = (128 << 10) / PAGE_SIZE;

/// Transfers go out in bursts. Places in the send queue are counted in WQEBBs, from its first.
#[derive(Default)]
pub(super) struct Window {
    pages: usize,
    /// The place at which the burst ends.
    end: u64,
}

impl Window {
    /// Whether a transfer may start, now that the send queue has completed all before `sent`.
    #[inline]
    pub fn admits(&self, pages: usize, sent: u64) -> bool {
        sent >= self.end || self.pages + pages <= PAGES
    }

    /// Counts a transfer that ends at the place `end`.
    #[inline]
    pub fn add(&mut self, pages: usize, sent: u64, end: u64) {
        let earlier = if sent >= self.end { 0 } else { self.pages };
        (self.pages, self.end) = (earlier + pages, end);
    }
}
