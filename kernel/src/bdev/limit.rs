//! A namespace's limits on commands and bytes for each second.

use alloc::sync::Arc;
use core::num::NonZeroU64;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use crate::fair::FairQueue;
use crate::message::Tag;

const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// Unused allowance is kept for this long, so a core that looks late loses none.
const BURST: Duration = Duration::from_millis(100);

/// The work that a command is about to cause, or has caused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cost {
    pub commands: u32,
    pub bytes: u32,
}

/// One volume's limits, which all cores share.
pub(crate) struct Limit {
    commands: Option<Rate>,
    bytes: Option<Rate>,
}

struct Rate {
    per_second: NonZeroU64,
    /// In nanoseconds, when all that has been booked will have been paid for.
    paid_until: AtomicU64,
}

impl Rate {
    fn new(per_second: Option<u64>) -> Option<Self> {
        Some(Self {
            per_second: NonZeroU64::new(per_second?)?,
            paid_until: AtomicU64::new(0),
        })
    }

    fn book(&self, amount: u32, now: Duration) -> Duration {
        let cost = (u64::from(amount) * NANOS_PER_SECOND).div_ceil(self.per_second.get());
        let earliest = now.saturating_sub(BURST).as_nanos() as u64;
        let extend = |until: u64| until.max(earliest).saturating_add(cost);
        Duration::from_nanos(self.paid_until.update(Relaxed, Relaxed, extend))
    }
}

impl Limit {
    pub fn new(iops: Option<u32>, bandwidth: Option<u64>) -> Option<Arc<Self>> {
        let (commands, bytes) = (Rate::new(iops.map(u64::from)), Rate::new(bandwidth));
        (commands.is_some() || bytes.is_some()).then(|| Arc::new(Self { commands, bytes }))
    }

    /// Charges `cost`, and gives the time from which its command may go on.
    fn book(&self, cost: Cost, now: Duration) -> Duration {
        [(&self.commands, cost.commands), (&self.bytes, cost.bytes)]
            .into_iter()
            .filter(|&(_, amount)| amount > 0)
            .filter_map(|(rate, amount)| Some(rate.as_ref()?.book(amount, now)))
            .fold(Duration::ZERO, Duration::max)
    }
}

/// One core's commands that wait for a volume's limits.
///
/// Only the first in line is booked. So cores and hosts take turns, and a host that leaves with a
/// full queue leaves no debt.
#[derive(Default)]
pub(crate) struct Throttle {
    limit: Option<Arc<Limit>>,
    waiting: FairQueue<(Tag, Cost)>,
    /// When the first in line may go on, once it has been charged.
    booked: Option<Duration>,
}

impl Throttle {
    #[inline(always)]
    pub fn is_limited(&self) -> bool {
        self.limit.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn set_limit(&mut self, limit: Option<Arc<Limit>>) {
        if self.limit.as_ref().map(Arc::as_ptr) != limit.as_ref().map(Arc::as_ptr) {
            (self.limit, self.booked) = (limit, None);
        }
    }

    pub fn wait(&mut self, account: u32, tag: Tag, cost: Cost) {
        self.waiting.push(account, (tag, cost));
    }

    pub fn withdraw(&mut self, account: u32, is_gone: impl Fn(Tag) -> bool) {
        self.booked
            .take_if(|_| self.waiting.front().is_some_and(|it| is_gone(it.0)));
        self.waiting.remove(account, |it| is_gone(it.0));
    }

    /// The next command that may go on.
    pub fn next_due(&mut self, now: Duration) -> Option<Tag> {
        let &(tag, cost) = self.waiting.front()?;
        if let Some(limit) = &self.limit
            && now < *self.booked.get_or_insert_with(|| limit.book(cost, now))
        {
            return None;
        }
        self.booked = None;
        self.waiting.pop();
        Some(tag)
    }
}
