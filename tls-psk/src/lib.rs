//! A TLS 1.3 server for external pre-shared keys (RFC 8446). Sections cited are that document's.
//!
//! It has no certificates, tickets or early data, and always makes a key exchange. It does no I/O:
//! a [`Framer`] gathers records, a [`Handshake`] answers them, and a [`Session`] protects the rest.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod error;
mod handshake;
mod hello;
mod record;
mod schedule;
mod session;
#[cfg(feature = "testing")]
pub mod testing;
mod wire;

pub use error::Error;
pub use handshake::{Handshake, Progress};
pub use record::{Framer, HEADER_SIZE, MAX_PLAINTEXT, MAX_RECORD, OVERHEAD};
pub use session::Session;
