//! How a core waits between turns of its loop.

use core::time::Duration;

use boot::{clock, cpu, watchdog};

/// A core polls without pause for this long after its last work.
const SPIN_FOR: Duration = Duration::from_micros(500);
/// After that it sleeps for this fraction of the time that it has been idle,
const IDLE_FRACTION: u32 = 8;
/// up to this long.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

pub struct Pace {
    spin: bool,
    last_busy: Duration,
}

impl Pace {
    pub fn new(spin: bool) -> Self {
        Self {
            spin,
            last_busy: clock::now(),
        }
    }

    /// Runs `step`, which says whether it had anything to do.
    #[inline]
    pub fn turn(&mut self, step: impl FnOnce(Duration) -> bool) {
        watchdog::feed();
        let now = clock::now();
        if step(now) || self.spin {
            self.last_busy = now;
            return;
        }
        let idle = now.saturating_sub(self.last_busy);
        if idle > SPIN_FOR {
            cpu::sleep((idle / IDLE_FRACTION).min(LONGEST_SLEEP));
        }
    }
}
