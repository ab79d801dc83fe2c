//! What each command does.

mod host;
mod image;
mod run_kernel;
mod up;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::cache::Cache;
use crate::cli::{Cli, Command};
use crate::plan::{ConfigFile, Plan};
use crate::{lab, note};

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Demo(appliances) => host::demo(&appliances),
        Command::Host { host, appliances } => host::run(&appliances, &host),
        Command::Up(appliances) => up::run(&appliances),
        Command::Check { file, show_secrets } => check(&file, show_secrets),
        Command::Image { config, out } => image::run(config.as_deref(), &out),
        Command::Import { file, map, address } => crate::import::run(&file, &map, address),
        Command::RunKernel(flags) => run_kernel::run(&flags),
        Command::Bench(flags) => crate::bench::run(&flags),
        Command::Compare(flags) => crate::compare::run(&flags),
        Command::Apply(flags) => crate::manage::apply(&flags),
        Command::Status { remote, json } => crate::manage::status(&remote, json),
        Command::Completions { shell } => completions(shell),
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

fn check(file: &Path, show_secrets: bool) -> Result<ExitCode> {
    let config = ConfigFile::read_new(file)?.config;
    let text = match show_secrets {
        true => config.to_string(),
        false => config.redacted().to_string(),
    };
    write!(io::stdout(), "{text}").context("cannot print the configuration")?;
    if config.has_secrets() && !show_secrets {
        note("secrets are masked: --show-secrets prints them");
    }
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: clap_complete::Shell) -> Result<ExitCode> {
    // The generators offer hidden commands too, and panic when they cannot write.
    let all = Cli::command();
    let mut offered = clap::Command::new("pollux")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|each| !each.is_hide_set()));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut offered, "pollux", &mut script);
    io::stdout()
        .write_all(&script)
        .context("cannot print the completions")?;
    Ok(ExitCode::SUCCESS)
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
