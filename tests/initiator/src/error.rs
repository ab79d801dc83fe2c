//! What can go wrong.

use std::fmt;

use nvmf::wire::Status;

/// The outcome of a call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The host's own adapter failed.
    Adapter(erdma::Error),
    /// The target refused the connection, with this private data.
    Rejected(Vec<u8>),
    /// The connection has ended.
    Disconnected(erdma::Error),
    /// A command that had to succeed did not.
    Failed {
        /// Its status.
        status: Status,
        /// Its result, which for Connect points at the field at fault.
        result: u64,
    },
    /// The queue has as many commands outstanding as it has entries.
    QueueFull,
    /// The target broke this rule.
    Protocol(&'static str),
    /// This did not come in time.
    Timeout(&'static str),
}

impl From<erdma::Error> for Error {
    fn from(error: erdma::Error) -> Self {
        Self::Adapter(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Adapter(error) => write!(f, "the host's adapter failed: {error}"),
            Self::Rejected(data) => write!(f, "the target refused the connection: {data:02x?}"),
            Self::Disconnected(cause) => write!(f, "the connection ended: {cause}"),
            Self::Failed { status, result } => {
                write!(f, "a command failed with {status:?}, result {result:#x}")
            }
            Self::QueueFull => write!(f, "the queue is full"),
            Self::Protocol(rule) => write!(f, "the target sent {rule}"),
            Self::Timeout(what) => write!(f, "timed out waiting for {what}"),
        }
    }
}

impl std::error::Error for Error {}
