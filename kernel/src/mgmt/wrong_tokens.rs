//! Logs who sends wrong tokens, in so few lines that they push nothing else out of the log.

use alloc::vec::Vec;
use core::time::Duration;

use nvmf::Origin;
use smoltcp::wire::IpAddress;

const PERIOD: Duration = Duration::from_secs(60);
/// How many addresses a period names. The others share a line.
const MAX_NAMED: usize = 4;

/// An address's first wrong token in a period is logged at once, and the rest at its end.
#[derive(Default)]
pub(super) struct WrongTokens {
    /// Since the boot.
    pub total: u64,
    period_end: Option<Duration>,
    /// With the number that have not been logged.
    named: Vec<(IpAddress, u64)>,
    /// The last of the other addresses, and the number from them all.
    others: Option<(IpAddress, u64)>,
}

impl WrongTokens {
    pub fn record(&mut self, sender: IpAddress, now: Duration) {
        self.total += 1;
        self.period_end.get_or_insert(now + PERIOD);
        if let Some((_, count)) = self
            .named
            .iter_mut()
            .find(|(it, _)| Origin::of(*it) == Origin::of(sender))
        {
            *count += 1;
        } else if self.named.len() < MAX_NAMED {
            self.named.push((sender, 0));
            log::warn!("management: a wrong token from {sender}");
        } else {
            self.others = Some((sender, self.others.map_or(1, |(_, count)| count + 1)));
        }
    }

    /// Whether the address may have sent a wrong token in this period.
    pub fn suspects(&self, sender: IpAddress) -> bool {
        self.others.is_some()
            || self
                .named
                .iter()
                .any(|(it, _)| Origin::of(*it) == Origin::of(sender))
    }

    /// When [`sum_up`](Self::sum_up) next has work.
    pub fn due(&self) -> Duration {
        self.period_end.unwrap_or(Duration::MAX)
    }

    pub fn sum_up(&mut self, now: Duration) {
        if self.period_end.take_if(|end| now >= *end).is_none() {
            return;
        }
        for (sender, count) in self.named.drain(..).filter(|&(_, count)| count > 0) {
            log::warn!("management: {count} more wrong tokens from {sender} in the last minute");
        }
        if let Some((last, count)) = self.others.take() {
            log::warn!(
                "management: {count} wrong tokens from other addresses in the last minute, \
                 the last from {last}"
            );
        }
    }
}
