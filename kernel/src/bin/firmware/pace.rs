//! How a core waits between turns of its loop.

use core::arch::x86_64::__cpuid;
use core::time::Duration;

use boot::{clock, cpu, watchdog};

/// A core polls without pause for this long after its last work.
const SPIN_FOR: Duration = Duration::from_micros(500);
/// After that it sleeps for this fraction of the time that it has been idle,
const IDLE_FRACTION: u32 = 8;
/// up to this long.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// A virtual core may share its processor with the devices and guests that it waits for. So if its
/// recent waits were longer than this on average, it polls no longer than this,
const SHORT_WAIT: Duration = Duration::from_micros(50);
/// and then sleeps for long enough to repay the sleep's cost.
const SHORTEST_VIRTUAL_SLEEP: Duration = Duration::from_micros(100);
/// About how many waits count as recent.
const RECENT_WAITS: u32 = 16;
const CPUID_HYPERVISOR: u32 = 1 << 31;

pub struct Pace {
    spin: bool,
    is_virtual: bool,
    idle_since: Option<Duration>,
    usual_wait: Duration,
}

impl Pace {
    pub fn new(spin: bool) -> Self {
        Self {
            spin,
            is_virtual: __cpuid(1).ecx & CPUID_HYPERVISOR != 0,
            idle_since: None,
            usual_wait: Duration::ZERO,
        }
    }

    /// Runs `step`, which says whether it had anything to do.
    #[inline]
    pub fn turn(&mut self, step: impl FnOnce(Duration) -> bool) {
        watchdog::feed();
        let now = clock::now();
        if step(now) || self.spin {
            if let Some(since) = self.idle_since.take() {
                let wait = now.saturating_sub(since).min(SPIN_FOR);
                self.usual_wait = (self.usual_wait * (RECENT_WAITS - 1) + wait) / RECENT_WAITS;
            }
            return;
        }
        let idle = now.saturating_sub(*self.idle_since.get_or_insert(now));
        let (patience, shortest) = match self.is_virtual && self.usual_wait > SHORT_WAIT {
            true => (SHORT_WAIT, SHORTEST_VIRTUAL_SLEEP),
            false => (SPIN_FOR, Duration::ZERO),
        };
        if idle > patience {
            cpu::sleep((idle / IDLE_FRACTION).clamp(shortest, LONGEST_SLEEP));
        }
    }
}
