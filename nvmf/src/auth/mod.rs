//! In-band authentication with DH-HMAC-CHAP.

#[allow(dead_code)]
mod exchange;
mod group;
mod hash;
mod key;
#[allow(dead_code)]
mod message;
mod power;
mod primes;

use alloc::string::String;

#[allow(unused_imports)]
pub(crate) use exchange::{Exchange, Parties};
pub use group::Group;
pub use hash::Hash;
pub use key::{Key, KeyError};

/// Fills its argument with bytes that nobody can predict, or returns false.
pub type Random = fn(&mut [u8]) -> bool;

/// How one host must prove who it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// The host's NQN.
    pub nqn: String,
    /// The host's secret.
    pub key: Key,
    /// The secret that the target proves itself with, if the host asks.
    pub controller_key: Option<Key>,
    /// The only hash that the host may use.
    pub hash: Hash,
    /// The only group that the host may use.
    pub group: Group,
}
