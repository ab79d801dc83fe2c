//! The target side of NVMe over Fabrics, free of I/O and drives.
//!
//! - [`wire`] holds the layouts and numbers that cross the network.
//! - [`io`] checks an I/O command and turns it into an operation on blocks. It keeps no shared
//!   state, so each polling core calls it directly.
//! - [`tcp`] reads and builds the PDUs of NVMe/TCP.
//! - [`Target`] holds everything else: controllers, admin commands, discovery and timers.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod address;
mod ana;
pub mod auth;
mod catalog;
mod controller;
pub mod io;
mod medium;
mod queue;
mod reservation;
pub mod tcp;
pub mod wire;

pub use address::{Addresses, Origin};
pub use ana::AnaState;
pub use catalog::{Access, Catalog, KnownHost, Namespace, Port, Subsystem, Transport};
pub use controller::{
    Action, ControllerView, Failure, FlushId, Footprint, HostTotals, Outcome, QueueId, QueuePlan,
    Target, Usage, UsageSource,
};
pub use medium::{Shape, Smart};
pub use queue::{Binding, Responder};
pub use reservation::{Keeping, MAX_SAVED_BYTES, Reservations, SavedReservations};

/// The most entries in a queue.
pub const MAX_QUEUE_DEPTH: u16 = 128;
/// The most I/O queues that one controller is granted.
pub const MAX_IO_QUEUES: u16 = 128;
/// The most namespaces in a subsystem. Hosts size their copy of the ANA log by it.
pub const MAX_NAMESPACES: u32 = 2048;
/// ANA group ids run from 1 to this.
pub const MAX_ANA_GROUPS: u32 = 128;
/// The most bytes that one command moves.
pub const MAX_TRANSFER: u32 = 1 << 20;
/// The most bytes that follow a command in its capsule, where a controller is offered any.
pub const IN_CAPSULE_BYTES: u32 = 4096;
