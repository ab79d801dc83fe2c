//! When a core that has found no work should sleep, and for how long.

use core::time::Duration;

/// A core polls without pause for this long after its last work.
const SPIN_FOR: Duration = Duration::from_micros(500);
/// After that it sleeps for this fraction of the time that it has been idle,
const IDLE_FRACTION: u32 = 8;
/// up to this long.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// A virtual core may share its processor with the devices and guests that it waits for. An idle
/// turn that takes this long shows it: somebody else had the processor.
const THEFT: Duration = Duration::from_micros(250);
/// The processor then counts as shared for this many times as long,
const THEFT_MEMORY: u32 = 32;
/// up to this long.
const LONGEST_MEMORY: Duration = Duration::from_secs(1);
/// Meanwhile, if its recent waits were longer than this on average, it polls no longer than this,
const SHORT_WAIT: Duration = Duration::from_micros(50);
/// and then sleeps for long enough to repay the sleep's cost.
const SHORTEST_SHARED_SLEEP: Duration = Duration::from_micros(100);
/// About how many waits count as recent.
const RECENT_WAITS: u32 = 16;

/// One core's rule for sleeping between the turns of its loop.
#[derive(Default)]
pub struct Rest {
    idle_since: Option<Duration>,
    usual_wait: Duration,
    /// When the last turn began, if it found no work and no sleep followed.
    last_poll: Option<Duration>,
    shared_until: Duration,
}

impl Rest {
    /// Takes note of a turn that began at `now`, and gives the sleep that should follow it.
    #[inline]
    pub fn after_turn(&mut self, now: Duration, was_busy: bool) -> Option<Duration> {
        if let Some(last) = self.last_poll.take()
            && now >= last + THEFT
        {
            let memory = ((now - last) * THEFT_MEMORY).min(LONGEST_MEMORY);
            self.shared_until = self.shared_until.max(now + memory);
        }
        if was_busy {
            if let Some(since) = self.idle_since.take() {
                let wait = now.saturating_sub(since).min(SPIN_FOR);
                self.usual_wait = (self.usual_wait * (RECENT_WAITS - 1) + wait) / RECENT_WAITS;
            }
            return None;
        }
        let idle = now.saturating_sub(*self.idle_since.get_or_insert(now));
        let (patience, shortest) = match now < self.shared_until && self.usual_wait > SHORT_WAIT {
            true => (SHORT_WAIT, SHORTEST_SHARED_SLEEP),
            false => (SPIN_FOR, Duration::ZERO),
        };
        if idle <= patience {
            self.last_poll = Some(now);
            return None;
        }
        Some((idle / IDLE_FRACTION).clamp(shortest, LONGEST_SLEEP))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURN: Duration = Duration::from_micros(5);

    #[derive(Default)]
    struct Core {
        rest: Rest,
        now: Duration,
    }

    impl Core {
        /// Gets work every `gap`, `count` times. Gives the share of that time that it slept.
        fn serve(&mut self, gap: Duration, count: usize) -> f64 {
            let (start, mut slept) = (self.now, Duration::ZERO);
            for _ in 0..count {
                let due = self.now + gap;
                while self.now < due {
                    let sleep = self.rest.after_turn(self.now, false).unwrap_or_default();
                    assert!(sleep <= LONGEST_SLEEP);
                    slept += sleep;
                    self.now += TURN + sleep;
                }
                assert_eq!(self.rest.after_turn(self.now, true), None);
            }
            slept.div_duration_f64(self.now - start)
        }

        fn lose_processor(&mut self) {
            self.rest.after_turn(self.now, false);
            self.now += Duration::from_millis(3);
            self.rest.after_turn(self.now, true);
        }
    }

    #[test]
    fn a_core_with_its_own_processor_sleeps_only_when_long_idle() {
        let mut core = Core::default();
        assert!(core.serve(Duration::from_secs(1), 1) > 0.99);
        assert_eq!(core.serve(Duration::from_micros(400), 100), 0.0);
    }

    #[test]
    fn a_core_that_lost_its_processor_gives_way_in_long_waits_for_a_while() {
        let (mut core, long) = (Core::default(), Duration::from_micros(400));
        core.lose_processor();
        assert!(core.serve(long, 100) > 0.5);
        core.serve(long, 200);
        assert_eq!(core.serve(long, 100), 0.0);

        core.serve(Duration::from_micros(20), 100);
        core.lose_processor();
        assert_eq!(core.serve(Duration::from_micros(20), 100), 0.0);
    }
}
