//! What each of the lab's commands does.

mod host;
mod run_kernel;
mod up;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::cache::Cache;
use crate::cli::Command;
use crate::plan::Plan;
use crate::{lab, note};

/// Runs a command to its end.
pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Demo(appliances) => host::demo(&appliances),
        Command::Host { host, appliances } => host::run(&appliances, &host),
        Command::Up(appliances) => up::run(&appliances),
        Command::RunKernel(flags) => run_kernel::run(flags),
        Command::Bench(flags) => crate::bench::run(&flags),
        Command::Compare(flags) => crate::compare::run(&flags),
        Command::BareQemu { arguments } => {
            let mut qemu = lab::qemu_program(&Cache::open_tools()?);
            Err(qemu.args(arguments).exec()).context("cannot start QEMU")
        }
        Command::TestTools => {
            show(Cache::test_tools()?.display());
            Ok(ExitCode::SUCCESS)
        }
        Command::Model { arguments } => Ok(erdma_model::serve(arguments)),
    }
}

/// DHCP is a configuration's default, and the lab has no server of its own.
fn explain_dhcp(plan: &Plan) {
    for appliance in plan.appliances.iter().filter(|each| each.uses_dhcp()) {
        let (name, ip) = (&appliance.name, appliance.station.ip);
        note(format_args!(
            "{name} serves only once DHCP gives it an address: set network.address, \
             or run `dnsmasq --port=0 --dhcp-range={ip},{ip}` on the host"
        ));
    }
}

/// Prints a line of a console. The machine runs on when nobody reads it.
fn show(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
