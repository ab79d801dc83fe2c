//! What every part of one run shares, and how a run fails.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use crate::excuses::{Excuses, Harm, Transport};
use crate::reference::Reference;
use crate::tally::Tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "each says what never happens")]
pub enum Promise {
    /// An acknowledged write is there, even after a power cut if it is durable or flushed.
    NoLostWrite,
    NoTornBlock,
    /// No write that its host has given up lands after the host's newer one.
    NoLateWrite,
    /// No host sees, and no block holds, another's bytes or stale ones.
    NoForeignBytes,
    /// Nothing comes between a fused Compare and its Write.
    NoBrokenPair,
    /// No write of a host that a reservation shuts out lands, and no read gives it later bytes.
    NoBrokenFence,
    NoLeak,
    /// Once the faults stop, every command ends and every host is served.
    NoHang,
    /// No command fails and no connection ends without a fault to explain it.
    NoDisturbance,
    /// Nothing panics, and nothing breaks a rule of the adapter, a drive or the protocol.
    NoCrash,
}

impl Promise {
    pub fn broken(self, how: impl fmt::Display) -> Breach {
        Breach {
            promise: self,
            how: how.to_string(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breach {
    pub promise: Promise,
    how: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken: {}", self.promise, self.how)
    }
}

pub type Checked<T = ()> = Result<T, Breach>;

pub struct Scene {
    pub now: Duration,
    pub rng: Rng,
    pub reference: Reference,
    pub tally: Tally,
    pub is_roce: bool,
    /// Whether anything has moved in this turn. While nothing does, the clock runs faster.
    pub active: bool,
    pub excuses: Excuses,
    /// When the store last failed a request, which excuses Internal Error to a reservation command.
    pub store_failed_at: Option<Duration>,
    pub last_power_cut: Option<Duration>,
}

impl Scene {
    /// It may have been the news of a close.
    pub fn lose_datagram(&mut self) {
        let span = (self.now, Duration::ZERO);
        (self.excuses).grant(Harm::MissedClose, &[Transport::Roce], span);
    }

    /// Small values are as likely as large ones, digit for digit.
    pub fn span(&mut self, longest: Duration) -> Duration {
        longest / (1 << self.rng.u32(..16))
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}

/// Adds a line to the story that a replay prints.
macro_rules! tell {
    ($now:expr, $($line:tt)+) => {
        log::info!("[{:.6}] {}", $now.as_secs_f64(), format_args!($($line)+))
    };
}
pub(crate) use tell;
