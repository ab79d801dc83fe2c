//! What can go wrong.

use crate::Fault;
use core::fmt;

/// The result of a driver operation.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The machine has no frames, or the heap no room for a table whose size the caller chose.
    /// Small heap allocations fail as any in `alloc` do.
    OutOfMemory,
    /// All of the named thing are in use.
    Exhausted(&'static str),
    /// A value is past a limit.
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// The most that is allowed.
        limit: u64,
    },
    /// An argument is wrong, as the text says.
    Invalid(&'static str),
    /// A range does not lie within its memory or region.
    OutOfBounds,
    /// The adapter or the driver lacks the named feature.
    Unsupported(&'static str),
    /// The adapter refused a command.
    Refused {
        /// The command's name.
        command: &'static str,
        /// The adapter's status code, whose values are not public.
        status: u8,
    },
    /// The named step missed its deadline.
    Timeout(&'static str),
    /// The adapter has failed or left a command unanswered, so no more are sent.
    Unresponsive,
    /// The device has been closed, or the QP or connection is gone.
    Gone,
    /// The adapter reported something impossible, as the text says.
    Garbage(&'static str),
    /// The CQ could not hold a full flush of this QP as well as its others.
    CqFull,
    /// The ring has no room until earlier work completes.
    QueueFull,
    /// Another QP has its turn on the shared send ring.
    Busy,
    /// The state of the QP or connection does not allow this.
    WrongState,
    /// A work request failed.
    Work(Fault),
    /// The peer rejected the connection.
    Rejected,
    /// The peer closed or reset the connection, or does not listen.
    ConnectionClosed,
    /// Nobody listens on the peer's port. Only `Endpoint::connect_within` tells this from
    /// [`ConnectionClosed`](Self::ConnectionClosed).
    NoListener,
    /// The peer broke the connection protocol, as the text says.
    Protocol(&'static str),
}

impl Error {
    /// Passes `value` if it is at most `limit`.
    #[inline]
    pub(crate) fn check_limit(what: &'static str, value: usize, limit: usize) -> Result<()> {
        if value > limit {
            let limit = limit as u64;
            return Err(Self::TooLarge { what, limit });
        }
        Ok(())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory => f.write_str("out of memory"),
            Self::Exhausted(what) => write!(f, "all {what} are in use"),
            Self::TooLarge { what, limit } => write!(f, "too many {what}: the limit is {limit}"),
            Self::Invalid(why) => f.write_str(why),
            Self::OutOfBounds => f.write_str("the range lies outside its memory"),
            Self::Unsupported(what) => write!(f, "no support for {what}"),
            Self::Refused { command, status } => {
                write!(f, "the adapter refused {command} with status {status:#04x}")
            }
            Self::Timeout(step) => write!(f, "timed out waiting for {step}"),
            Self::Unresponsive => f.write_str("the adapter stopped answering: close and reopen it"),
            Self::Gone => f.write_str("the device, QP or connection is gone"),
            Self::Garbage(what) => write!(f, "the adapter reported {what}"),
            Self::CqFull => f.write_str("the CQ has no room for this QP: use another CQ"),
            Self::QueueFull => f.write_str("the queue is full: retire completions first"),
            Self::Busy => f.write_str("another QP holds the shared send ring: post again later"),
            Self::WrongState => f.write_str("the QP or connection is in the wrong state"),
            Self::Work(fault) => write!(f, "a work request failed: {fault}"),
            Self::Rejected => f.write_str("the peer rejected the connection"),
            Self::ConnectionClosed => f.write_str("the peer closed the connection"),
            Self::NoListener => f.write_str("nobody listens on the peer's port"),
            Self::Protocol(what) => write!(f, "the peer sent {what}"),
        }
    }
}

impl core::error::Error for Error {}

/// How far a batch got before a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchError {
    /// The requests that were posted and rung. It is also the index of the one that failed.
    pub posted: usize,
    /// Why that one failed.
    pub error: Error,
}

impl fmt::Display for BatchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "after {} requests: {}", self.posted, self.error)
    }
}

impl core::error::Error for BatchError {}

impl From<BatchError> for Error {
    fn from(batch: BatchError) -> Self {
        batch.error
    }
}
