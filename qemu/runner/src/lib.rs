//! The lab, the benchmark and the making of boot images, for the `pollux` command.
//!
//! `docs/guide/lab.md` is the manual.

mod bench;
mod cache;
mod cli;
mod commands;
mod compare;
mod image;
pub mod interrupt;
mod lab;
mod plan;
mod process;
mod shell;
mod tail;

use std::io::Write;

pub use cli::{Appliances, Command};
pub use commands::run;
pub use image::{FIRMWARE, FirmwareImage, Medium, VERSION, upgrade_disk};
pub use plan::{ConfigFile, read_file};
pub use symbols::Trace;

/// Tells the user something. Standard output is kept for what the user asked for.
pub fn note(message: impl std::fmt::Display) {
    relay(format_args!("pollux: {message}"));
}

/// Shows the user a line from another program.
fn relay(line: impl std::fmt::Display) {
    // With standard error gone, there is nobody left to tell.
    let _ = writeln!(std::io::stderr(), "{line}");
}
