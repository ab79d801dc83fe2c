//! Layouts and numbers that cross the network. Integers are little-endian.
//!
//! Citations give a section or figure by number, or by title in quotes. The documents cited
//! are the copyright of NVM Express, Inc.:
//!
//! | Name | Document |
//! |---|---|
//! | Base | NVM Express Base Specification 1.4 |
//! | Base 2.0 | Its revision 2.0, for authentication |
//! | Fabrics | NVM Express over Fabrics 1.1 |
//! | TCP | NVM Express TCP Transport Specification 1.0 |

mod capsule;
pub mod codes;
mod connect;
mod sgl;
mod status;

pub use capsule::{Command, Direction, Fuse, Response};
pub use connect::{ConnectData, DISCOVERY_NQN, RdmaAccept, RdmaReject, RdmaRequest};
pub use sgl::{Data, Keyed, Sgl};
pub use status::Status;
