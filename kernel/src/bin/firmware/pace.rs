//! How a core waits between turns of its loop.

use core::time::Duration;

use boot::{clock, cpu, watchdog};
use kernel::Rest;

pub struct Pace {
    spin: bool,
    rest: Rest,
}

impl Pace {
    pub fn new(spin: bool) -> Self {
        let rest = Rest::default();
        Self { spin, rest }
    }

    /// Runs `step`, which says whether it had anything to do.
    #[inline]
    pub fn turn(&mut self, step: impl FnOnce(Duration) -> bool) {
        watchdog::feed();
        let now = clock::now();
        if let Some(sleep) = self.rest.after_turn(now, step(now) || self.spin) {
            cpu::sleep(sleep);
        }
    }
}
