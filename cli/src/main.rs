//! `pollux`, the command line. `docs/guide/lab.md` is its manual.

mod cli;
mod image;
mod import;
mod manage;
mod new;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::CommandFactory;
use runner::interrupt::Interrupted;
use runner::{ConfigFile, note};

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    run(Cli::read()).unwrap_or_else(|error| {
        note(format_args!("{error:#}"));
        error
            .downcast_ref::<Interrupted>()
            .map_or(ExitCode::FAILURE, Interrupted::exit_code)
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Check { file, show_secrets } => check(&file, show_secrets),
        Command::Image {
            upgrade: Some(disk),
            no_trial,
            ..
        } => image::upgrade(&disk, !no_trial),
        Command::Image { config, out, .. } => {
            image::run(config.as_deref(), &out.context("give --out")?)
        }
        Command::Import {
            file,
            map,
            address,
            tls_keys,
        } => import::run(&file, &map, address, tls_keys.as_deref()),
        Command::Apply(flags) => manage::apply(&flags),
        Command::Status { remote, check, .. } if check => manage::check(&remote),
        Command::Status { remote, json, .. } => manage::status(&remote, json),
        Command::Volume {
            action,
            volume,
            remote,
            json,
        } => {
            ensure!(
                action == "delete" || volume.is_none(),
                "`volume list` takes no name: it lists them all"
            );
            manage::volumes(&remote, volume.as_deref(), json)
        }
        Command::Config(remote) => manage::config(&remote),
        Command::Logs { remote, follow } => manage::logs(&remote, follow),
        Command::Reboot(remote) => manage::reboot(&remote),
        Command::Upgrade {
            remote,
            rollback: true,
            ..
        } => manage::roll_back(&remote),
        Command::Upgrade {
            remote, firmware, ..
        } => manage::upgrade(&remote, firmware.as_deref()),
        Command::Certificate { token_file } => manage::certificate(token_file.as_deref()),
        Command::New { name } => new::run(&name),
        Command::Lab(command) => runner::run(command),
        Command::Completions { shell } => completions(shell),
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
        .version(runner::VERSION)
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|each| !each.is_hide_set()));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut offered, "pollux", &mut script);
    io::stdout()
        .write_all(&script)
        .context("cannot print the completions")?;
    Ok(ExitCode::SUCCESS)
}
