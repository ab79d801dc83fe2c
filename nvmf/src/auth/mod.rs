//! In-band authentication with DH-HMAC-CHAP (Base 2.0, section 8.13.5), and keys for TLS.
//! [`crate::wire`] names the documents cited.

mod exchange;
mod group;
mod hash;
mod key;
mod message;
mod power;
mod primes;
#[cfg(test)]
mod tests;
mod tls;

pub(crate) use exchange::{Exchange, Parties};
pub use group::Group;
pub use hash::Hash;
pub use key::{Key, KeyError, KeyFault, KeyKind};
pub use tls::{Identity, TlsProof};

/// Fills its argument with bytes that nobody can predict, or returns false.
pub type Random = fn(&mut [u8]) -> bool;
