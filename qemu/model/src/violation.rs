//! The rules that a driver can break, and the record of one being broken.

use std::fmt;

/// A rule of the adapter. `docs/internals/model.md` spells each one out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// Registers are accessed at their own offset, width and direction, in the right order.
    Register,
    /// A doorbell is one 64-bit write, after start-up, for a queue that exists.
    Doorbell,
    /// A producer index moves forward, by whole entries, and stays within one ring.
    ProducerIndex,
    /// An entry's header agrees with its place and its body.
    Header,
    /// A doorbell record is at least as new as its doorbell.
    Record,
    /// An object's number is in range, free when it is created, and live when it is named.
    Number,
    /// A command describes memory fully, and asks only for what the adapter offers.
    Command,
    /// A work request keeps to the limits, and its lengths add up.
    WorkRequest,
    /// A local access names a valid region with the right key, domain, rights and range.
    LocalAccess,
    /// So does an access to the peer's memory. Only between two QPs of one function, or with
    /// [`Settings::remote_fault_is_violation`](crate::Settings::remote_fault_is_violation).
    RemoteAccess,
    /// The sink of an RDMA read allows remote writes, or in RoCEv2 mode local ones.
    ReadSink,
    /// Only a fast-register region is registered or invalidated by a work request.
    FastRegistration,
    /// A send fits its receive buffer.
    ReceiveTooShort,
    /// A send finds a receive posted. Only with [`Settings::missing_receive_is_fatal`].
    ///
    /// [`Settings::missing_receive_is_fatal`]: crate::Settings::missing_receive_is_fatal
    NoReceive,
    /// A CQ has room for a flush of all that is posted. Only with
    /// [`Settings::cq_must_hold_a_flush`](crate::Settings::cq_must_hold_a_flush).
    CqTooSmall,
    /// Both ends describe a connection alike.
    Connection,
    /// A ring's page table stays as it was while the ring exists.
    RingTable,
    /// A work request stays in its ring until a completion covers it.
    Overwritten,
    /// The adapter is pointed only at memory that the driver holds.
    Dma,
}

/// One broken rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The function whose driver is at fault.
    pub mac: [u8; 6],
    /// What it broke.
    pub rule: Rule,
    /// How.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mac = Mac(self.mac);
        write!(f, "VIOLATION {mac} {:?}: {}", self.rule, self.detail)
    }
}

pub(crate) struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// A broken rule that has not yet been laid at a function's door.
#[derive(Debug)]
pub(crate) struct Breach {
    pub rule: Rule,
    pub detail: String,
}

impl Breach {
    /// Says which object the rule was broken on.
    pub fn on(self, object: impl fmt::Display) -> Self {
        let detail = format!("{object}: {}", self.detail);
        Self { detail, ..self }
    }
}

pub(crate) type Checked<T = ()> = Result<T, Breach>;

/// Builds a [`Breach`] of the named rule, with a formatted detail.
macro_rules! breach {
    ($rule:ident, $($detail:tt)+) => {
        $crate::violation::Breach {
            rule: $crate::violation::Rule::$rule,
            detail: format!($($detail)+),
        }
    };
}

/// Returns a [`Breach`] from the enclosing function unless the condition holds.
macro_rules! require {
    ($condition:expr, $($breach:tt)+) => {
        if !$condition {
            return Err($crate::violation::breach!($($breach)+).into());
        }
    };
}

pub(crate) use {breach, require};
