//! A namespace's limits on commands and bytes for each second.

use alloc::sync::Arc;
use core::num::NonZeroU64;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// Unused allowance is kept for this long, so a core that looks late loses none.
const BURST: Duration = Duration::from_millis(100);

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

    /// Charges one command that carries `length` bytes, and gives the time from which it may run.
    pub fn book(&self, length: u32, now: Duration) -> Duration {
        [(&self.commands, 1), (&self.bytes, length)]
            .into_iter()
            .filter_map(|(rate, amount)| Some(rate.as_ref()?.book(amount, now)))
            .fold(Duration::ZERO, Duration::max)
    }
}
