//! A clock that moves only when told to.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Default)]
pub(crate) struct Clock {
    nanos: AtomicU64,
    tick_nanos: AtomicU64,
}

impl Clock {
    pub fn peek(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Relaxed))
    }

    /// A driver's look at the clock, which costs one tick.
    pub fn read(&self) -> Duration {
        Duration::from_nanos(self.nanos.fetch_add(self.tick_nanos.load(Relaxed), Relaxed))
    }

    pub fn advance(&self, by: Duration) {
        self.nanos.fetch_add(by.as_nanos() as u64, Relaxed);
    }

    pub fn set_tick(&self, tick: Duration) {
        self.tick_nanos.store(tick.as_nanos() as u64, Relaxed);
    }
}
