//! `pollux import`: from a saved nvmetcli configuration to ours.

mod drives;
mod hosts;
mod json;
mod ports;
mod subsystems;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use kernel::config::{self, Config};
use toml::Table;

use drives::Drives;
pub(crate) use drives::Mapping;
use json::{Notes, Object};

const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";

/// Prints the converted file, and tells the user what it lacks.
pub(crate) fn run(path: &Path, mappings: &[Mapping]) -> Result<ExitCode> {
    let import = crate::plan::read_file(path, |bytes| convert(&bytes, mappings))?;
    for note in &import.notes {
        crate::note(format_args!("not carried over: {note}"));
    }
    if !import.config.hosts.is_empty() {
        crate::note("the result has the hosts' keys in it, so let nobody else read it");
    }
    write!(io::stdout(), "{import}").context("cannot print the configuration")?;
    Ok(ExitCode::SUCCESS)
}

/// A converted configuration. It prints as a file, with the notes as comments on top.
struct Import {
    config: Config,
    /// One line for each setting that was not carried over.
    notes: Vec<String>,
}

impl Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.notes.is_empty() {
            writeln!(f, "# Not carried over from nvmetcli:")?;
            for note in &self.notes {
                writeln!(f, "# - {note}")?;
            }
            writeln!(f)?;
        }
        self.config.fmt(f)
    }
}

/// Converts the contents of a file that `nvmetcli save` wrote.
fn convert(file: &[u8], mappings: &[Mapping]) -> Result<Import> {
    let notes = Notes::default();
    let mut root = Object::parse(&config::decode(file)?, &notes)?;
    if !["hosts", "ports", "subsystems"]
        .iter()
        .any(|key| root.has(key))
    {
        bail!("the file has no hosts, ports or subsystems; use one that `nvmetcli save` wrote");
    }
    let hosts = hosts::convert(&mut root)?;
    let mut discovery = root.object("discovery")?;
    discovery.drop_default("nqn", &[DISCOVERY_NQN]);
    discovery.finish();

    let mut ours = Table::new();
    let mut drives = Drives::new(mappings)?;
    let links = ports::convert(&mut root, &mut ours)?;
    let subsystems = subsystems::convert(&mut root, &links, &mut drives)?;
    ours.insert("subsystem".into(), subsystems.into());
    ours.insert("host".into(), hosts.into());
    drives.finish(&notes)?;
    root.finish();
    Ok(Import {
        config: check(&ours)?,
        notes: notes.into_lines(),
    })
}

/// Puts the result through the appliance's own checks.
fn check(ours: &Table) -> Result<Config> {
    let text = ours.to_string();
    Config::parse(text.as_bytes()).map_err(|error| {
        let line = error.line.and_then(|line| text.lines().nth(line - 1));
        let setting = match line.and_then(|line| line.split_once(" = ")) {
            Some((key @ ("key" | "controller_key"), _)) => format!("a host's {key}"),
            _ => line.unwrap_or("the result").escape_debug().to_string(),
        };
        // The cause may name a line of `text`, which the user never sees.
        let cause = error.cause.split(" on line ").next().unwrap_or_default();
        let cause = cause.replace("is already", "is there twice");
        anyhow!(
            "cannot carry over {}: {cause}; {}",
            setting.replace("\\\"", "\""),
            error.cure
        )
    })
}
