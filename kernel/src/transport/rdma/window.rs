//! Holds one connection's large transfers back while hosts compete, and lets them go in bursts.
//!
//! The adapter takes all that is posted at once, so without a bound another host's small command
//! would wait behind a whole queue of them. Places in the send queue are counted in WQEBBs.

use core::mem;

use dma::PAGE_SIZE;

/// The most that one burst moves each way, unless a single transfer is larger.
const BURST_PAGES: usize = (128 << 10) / PAGE_SIZE;

/// Each has a share of its own, or a queue's reads would wait for all of its writes.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    In,
    Out,
}

#[derive(Default)]
pub(super) struct Window {
    pub is_contended: bool,
    /// In its turn, the pages that have been admitted in each direction.
    burst: Option<[usize; 2]>,
    /// The place at which the last burst ends.
    end: u64,
    /// That burst has stood still. Until it ends nothing is held back, so that a stalled host's
    /// transfers are all posted, and so timed.
    is_overdue: bool,
    has_refused: bool,
    is_in_line: bool,
}

impl Window {
    /// Whether a transfer may start, now that the send queue has completed all before `sent`.
    #[inline]
    pub fn admit(&mut self, direction: Direction, pages: usize, sent: u64) -> bool {
        if pages <= 1 || !self.is_contended || self.is_overdue && self.is_bursting(sent) {
            return true;
        }
        let burst = self.burst.as_mut().map(|it| &mut it[direction as usize]);
        let room = burst.filter(|it| **it == 0 || **it + pages <= BURST_PAGES);
        let is_admitted = room.map(|it| *it += pages).is_some();
        self.has_refused |= !is_admitted;
        is_admitted
    }

    pub fn is_bursting(&self, sent: u64) -> bool {
        sent < self.end
    }

    pub fn set_overdue(&mut self) {
        self.is_overdue = true;
    }

    /// Admits one burst, until the next [`close`](Self::close).
    pub fn open(&mut self) {
        (self.burst, self.is_in_line) = (Some([0; 2]), false);
    }

    /// Ends a round of posting at the place `posted`. Returns true if it must now get in line.
    #[inline]
    pub fn close(&mut self, posted: u64) -> bool {
        if self.burst.take().is_some_and(|pages| pages != [0; 2]) {
            (self.end, self.is_overdue) = (posted, false);
        }
        mem::take(&mut self.has_refused) && !mem::replace(&mut self.is_in_line, true)
    }
}
