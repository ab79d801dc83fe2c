//! `pollux import`.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use nvmet_import::{Address, Keyring, Mapping, convert};
use runner::{note, read_file};

/// Prints the converted file, and tells the user what it lacks.
pub(crate) fn run(
    path: &Path,
    mappings: &[Mapping],
    address: Option<Address>,
    tls_keys: Option<&Path>,
) -> Result<ExitCode> {
    let keyring = tls_keys.map(|path| read_file(path, |bytes| Keyring::parse(&bytes)));
    let keyring = keyring.transpose()?;
    let import = read_file(path, |bytes| {
        convert(&bytes, mappings, address, keyring.as_ref())
    })?;
    for line in &import.report.left_out {
        note(format_args!("LEFT OUT: {line}"));
    }
    for line in &import.report.notes {
        note(format_args!("note: {line}"));
    }
    if !import.config.hosts.is_empty() {
        note("the result has the hosts' keys in it, so let nobody else read it");
    }
    write!(io::stdout(), "{import}").context("cannot print the configuration")?;
    Ok(ExitCode::SUCCESS)
}
