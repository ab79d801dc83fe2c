//! In-band authentication with DH-HMAC-CHAP.

mod group;
mod hash;
mod key;

pub use group::Group;
pub use hash::Hash;
pub use key::{Key, KeyError};
