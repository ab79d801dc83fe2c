//! From an x86-64 loader to Rust on every core, on stable Rust with the host target.
//!
//! A kernel is a `#![no_std]`, `#![no_main]` binary that names its main function with [`entry!`].
//! The same ELF boots through PVH (QEMU's `-kernel`) and Multiboot2 (GRUB on BIOS or UEFI).
//!
//! ```no_run
//! boot::entry!(run);
//!
//! fn run(system: boot::System) {
//!     for function in &system.pci {
//!         boot::log::info!("found {function}");
//!     }
//!     for core in system.cores {
//!         core.run(|| boot::log::info!("core {} is up", boot::cpu::current()));
//!     }
//! }
//! # fn main() {}
//! ```
//!
//! Its profile sets `panic = "abort"`, and its `build.rs` has one line:
//!
//! ```no_run
//! println!("cargo::rustc-link-arg-bins={}", std::env::var("DEP_BOOT_LINK").unwrap());
//! ```
//!
//! `pollux new NAME` makes such a project, in which `cargo run` boots the kernel in QEMU and
//! `cargo test` runs its [`tests!`] there.
//!
//! Everything here works only in a kernel that [`entry!`] started.
#![cfg_attr(not(test), no_std)]

extern crate alloc;

pub mod clock;
pub mod cpu;
#[cfg(feature = "erdma")]
pub mod erdma;
pub mod memory;
pub mod pci;
pub mod power;
pub mod random;
pub mod virtio;
pub mod watchdog;

mod console;
mod failure;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod platform;
mod start;

pub use console::on_log;
pub use failure::{Failure, fatal, finish_booting, on_failure};
pub use start::{Module, System, verdict::Verdict};
pub use {log, smoltcp};

/// What the macros expand to. Not for direct use.
#[doc(hidden)]
pub mod __private {
    pub use crate::cpu::smp::{STARTUP, secondary_start};
    pub use crate::failure::panic;
    pub use crate::memory::heap::Allocator;
    pub use crate::start::mistakes::Unwinding;
    pub use crate::start::testing::{Test, chosen_test};
    pub use crate::start::verdict::Returned;
    pub use crate::start::{Kernel, mem, start};
}
