//! Configuration files: the user's, and the one that stands in for them.

use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kernel::config::{Config, MAX_FILE_SIZE, Transport};

use super::Drive;

const DEFAULT_NQN: &str = "nqn.2026-12.example.pollux:demo";
const DEFAULT_RAM: &str = "256MiB";

/// Reads a configuration of any format through `parse`, whose errors then name the file.
pub fn read_file<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    let mut bytes = Vec::new();
    // One byte past the limit is enough for the parser to refuse the file.
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the configuration {path:?}"))?;
    parse(bytes).with_context(|| path.to_string_lossy().escape_debug().to_string())
}

/// A valid configuration. The firmware gets the bytes just as the user saved them.
pub struct ConfigFile {
    /// The file itself.
    pub bytes: Vec<u8>,
    /// What it says.
    pub config: Config,
}

impl ConfigFile {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        read_file(path, Self::parse)
    }

    /// Reads a file that is to be put on a machine, which may therefore not have a short token.
    pub fn read_new(path: &Path) -> Result<Self> {
        read_file(path, |bytes| {
            let config = Config::parse_new(&bytes)?;
            Ok(Self { bytes, config })
        })
    }

    /// DHCP, and no subsystem.
    pub fn exporting_nothing() -> Result<Self> {
        Self::parse("# Nothing is exported. Replace this file with a configuration.\n".into())
    }

    /// One subsystem for any host, with `drives` as its namespaces, or else RAM.
    pub(crate) fn open_to_all(
        address: &str,
        transport: Transport,
        drives: &[Drive],
    ) -> Result<Self> {
        let mut text = format!("[network]\naddress = {address:?}\n");
        if transport != Transport::Rdma {
            writeln!(text, "\n[[port]]\ntransport = {:?}", transport.name())?;
        }
        writeln!(
            text,
            "\n[[subsystem]]\nnqn = {DEFAULT_NQN:?}\nallow_any_host = true"
        )?;
        // Serial numbers are printable ASCII, which Rust and TOML quote alike.
        let drives = drives
            .iter()
            .map(|drive| format!("drive = {:?}", drive.serial));
        let ram = (drives.len() == 0).then(|| format!("ram = {DEFAULT_RAM:?}"));
        for (id, backing) in (1..).zip(drives.chain(ram)) {
            writeln!(text, "\n[[subsystem.namespace]]\nid = {id}\n{backing}")?;
        }
        Self::parse(text.into()).context("cannot export the drives")
    }

    fn parse(bytes: Vec<u8>) -> Result<Self> {
        let config = Config::parse(&bytes).map_err(|error| anyhow!("{error}"))?;
        Ok(Self { bytes, config })
    }
}
