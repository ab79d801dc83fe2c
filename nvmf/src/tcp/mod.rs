//! NVMe/TCP: the PDUs that carry capsules and data over a stream of bytes (TCP, section 3).
//! [`crate::wire`] names the documents cited.
//!
//! A [`Receiver`] reads what a host sends, however the stream is cut, and keeps the connection's
//! state. [`Settings`] builds what the controller sends.

pub mod pdu;
mod receiver;
#[cfg(test)]
mod tests;

pub use pdu::{Digest, Header, Settings, Termination};
pub use receiver::{Received, Receiver};

/// The most data in any capsule. A host may send this much with a Fabrics or admin command,
/// whatever Identify says.
pub const MAX_CAPSULE_DATA: u32 = 8192;
