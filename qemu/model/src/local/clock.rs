//! A clock that moves only when told to.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Default)]
pub(crate) struct Clock {
    nanos: AtomicU64,
    tick_nanos: AtomicU64,
    /// How many looks cost nothing after each advance, and how many there have been.
    free_looks: AtomicU64,
    looks: AtomicU64,
}

impl Clock {
    pub fn peek(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Relaxed))
    }

    /// A driver's look at the clock, which costs one tick unless it is free.
    pub fn read(&self) -> Duration {
        if self.looks.fetch_add(1, Relaxed) < self.free_looks.load(Relaxed) {
            return self.peek();
        }
        Duration::from_nanos(self.nanos.fetch_add(self.tick_nanos.load(Relaxed), Relaxed))
    }

    pub fn advance(&self, by: Duration) {
        self.looks.store(0, Relaxed);
        self.nanos.fetch_add(by.as_nanos() as u64, Relaxed);
    }

    pub fn set_tick(&self, tick: Duration, free_looks: u64) {
        self.free_looks.store(free_looks, Relaxed);
        self.tick_nanos.store(tick.as_nanos() as u64, Relaxed);
    }
}
