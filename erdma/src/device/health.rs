//! When to look at whether the adapter is still alive.
//!
//! A register read is slow, so the status is read only on suspicion, never while all is well.

use core::time::Duration;

/// How late an answer must be to raise suspicion, and the least time between two such looks.
const PATIENCE: Duration = Duration::from_millis(100);

pub(super) enum Check {
    SendHeartbeat,
    ReadStatus,
}

pub(super) struct Health {
    heartbeat: Option<Duration>,
    last_check: Duration,
}

impl Health {
    pub fn new(heartbeat: Option<Duration>, now: Duration) -> Self {
        Self {
            heartbeat,
            last_check: now,
        }
    }

    /// The check that is due, given when the oldest unanswered command was sent.
    pub fn due(&mut self, now: Duration, waiting_since: Option<Duration>) -> Option<Check> {
        let (check, since, interval) = match waiting_since {
            Some(sent) => (Check::ReadStatus, sent.max(self.last_check), PATIENCE),
            None => (Check::SendHeartbeat, self.last_check, self.heartbeat?),
        };
        (now.saturating_sub(since) >= interval).then(|| {
            self.last_check = now;
            check
        })
    }
}
