//! A strict model of the erdma adapter.
//!
//! One core has two faces. [`serve`] offers functions to QEMU over vfio-user. A [`Fabric`] offers
//! them to a driver in the same process, with a clock, memory and faults under a test's control.
//! Either way, each rule that a driver breaks becomes a [`Violation`].
//!
//! ```
//! use erdma::Machine;
//!
//! let fabric = erdma_model::Fabric::new();
//! let function = fabric.add_function([0x52, 0x54, 0, 0, 0, 1], 16 << 20);
//! let frames = function.allocate(2).unwrap();
//! assert_ne!(frames.bus, frames.cpu.as_ptr() as u64);
//! assert_eq!(function.frames_in_use(), 2);
//! fabric.assert_clean();
//! ```

mod adapter;
mod device;
mod fabric;
mod local;
mod memory;
mod settings;
mod vfio;
mod violation;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use adapter::Adapter;
pub use device::{CommandFault, Commands, Counters, Crash, Inbox, Objects, Tuning};
pub use fabric::Fabric;
pub use local::{Function, Port, Steering};
pub use settings::{LatePosts, Settings};
pub use vfio::serve;
pub use violation::{Rule, Violation};

/// Locks even after a panic elsewhere, so that a failing test can still drop its driver.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
