//! Layouts and numbers that cross the network. Integers are little-endian.

mod capsule;
pub mod codes;
mod connect;
mod sgl;
mod status;

pub use capsule::{Command, Direction, Fuse, Response};
pub use connect::{ConnectData, DISCOVERY_NQN, RdmaAccept, RdmaReject, RdmaRequest};
pub use sgl::{Data, Keyed, Sgl};
pub use status::Status;
