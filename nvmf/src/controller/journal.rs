//! Console lines that hosts cause. A serial console is slow and the control core waits for it,
//! so a host must not be able to cause lines without limit.

use core::fmt;
use core::time::Duration;

use log::Level;

const BURST: u32 = 32;
const LINE_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Journal {
    /// When the lines so far will have been paid for, at one for each period.
    paid_until: Duration,
    dropped: u64,
}

impl Journal {
    pub fn write(&mut self, now: Duration, level: Level, line: fmt::Arguments<'_>) {
        if self.admits(now) {
            log::log!(level, "{line}");
        }
    }

    /// Says how many lines were left out, once there is time to.
    pub fn catch_up(&mut self, now: Duration) {
        if self.dropped > 0 && self.paid_until <= now {
            log::warn!(
                "{} lines about hosts were left out",
                core::mem::take(&mut self.dropped)
            );
        }
    }

    fn admits(&mut self, now: Duration) -> bool {
        let paid_until = self.paid_until.max(now) + LINE_PERIOD;
        let admitted = paid_until <= now + LINE_PERIOD * BURST;
        if admitted {
            self.paid_until = paid_until;
        } else {
            self.dropped += 1;
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_one_burst_and_then_four_lines_a_second() {
        let mut journal = Journal::default();
        let mut flood = |second| {
            (0..1000)
                .filter(|_| journal.admits(Duration::from_secs(second)))
                .count()
        };
        assert_eq!([flood(0), flood(1), flood(2), flood(60)], [32, 4, 4, 32]);
    }
}
