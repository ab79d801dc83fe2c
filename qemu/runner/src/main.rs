//! `pollux`, the command line. `docs/lab.md` is its manual.

mod bench;
mod cache;
mod cli;
mod commands;
mod compare;
mod image;
mod import;
mod interrupt;
mod lab;
mod manage;
mod plan;
mod process;
mod shell;
mod tail;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    commands::run(cli::Cli::parse().into_command()).unwrap_or_else(|error| {
        note(format_args!("{error:#}"));
        error
            .downcast_ref::<interrupt::Interrupted>()
            .map_or(ExitCode::FAILURE, interrupt::Interrupted::exit_code)
    })
}

/// Tells the user something. Standard output is kept for what the user asked for.
fn note(message: impl std::fmt::Display) {
    relay(format_args!("pollux: {message}"));
}

/// Shows the user a line from another program.
fn relay(line: impl std::fmt::Display) {
    // With standard error gone, there is nobody left to tell.
    let _ = writeln!(std::io::stderr(), "{line}");
}
