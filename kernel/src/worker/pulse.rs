//! A worker's clock, and what it shows of itself.

use alloc::sync::Arc;
use core::time::Duration;

use erdma::Machine;

use crate::buffers::BufferPool;
use crate::storage::Gauges;

/// How often the pool is looked at and the gauges are set.
const PERIOD_MICROS: u64 = 100_000;

/// A time in microseconds, narrow enough to keep with each command.
#[derive(Clone, Copy)]
pub(super) struct Stamp(u32);

pub(super) struct Pulse {
    /// When this turn began.
    micros: u64,
    /// Whether the turn before it had something to do.
    pub was_busy: bool,
    busy_micros: u64,
    next_review: u64,
    gauges: Arc<Gauges>,
}

impl Pulse {
    pub fn new(gauges: Arc<Gauges>) -> Self {
        Self {
            micros: 0,
            was_busy: false,
            busy_micros: 0,
            next_review: 0,
            gauges,
        }
    }

    /// Returns whether a [`review`](Self::review) is due.
    #[inline]
    pub fn begin_turn(&mut self, now: Duration) -> bool {
        let last = core::mem::replace(&mut self.micros, now.as_micros() as u64);
        if self.was_busy {
            self.busy_micros += self.micros.wrapping_sub(last);
        }
        self.micros >= self.next_review
    }

    #[cold]
    pub fn review(&mut self, now: Duration, pool: &mut BufferPool<impl Machine>) {
        self.next_review = self.micros + PERIOD_MICROS;
        pool.shrink(now);
        pool.report(&self.gauges);
        self.gauges.busy_nanos.set(self.busy_micros * 1000);
    }

    #[inline]
    pub fn stamp(&self) -> Stamp {
        Stamp(self.micros as u32)
    }

    #[inline]
    pub fn micros_since(&self, stamp: Stamp) -> u32 {
        self.stamp().0.wrapping_sub(stamp.0)
    }
}
