//! What `pollux import` does: from a saved nvmetcli configuration to ours.
//!
//! The result never widens access. No host reaches a byte through it that it could not reach
//! before, at the same address, transport and port number, and none reaches in the clear what was
//! encrypted. Whatever is not known to keep that promise is left out.

mod check;
mod drives;
mod hosts;
mod json;
mod keyring;
mod namespaces;
mod paths;
mod ports;
mod report;
mod selection;
mod subsystems;

use std::fmt::{self, Display};

use anyhow::{Result, bail};
use config::Config;
use toml::Table;

use drives::Drives;
pub use drives::Mapping;
use json::Object;
pub use keyring::Keyring;
use namespaces::Exports;
pub use report::Report;
pub use selection::Address;
use selection::Selection;
use subsystems::Subsystem;

const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";

/// A converted configuration. It prints as a file, with the report as comments on top.
#[derive(Debug)]
pub struct Import {
    /// What was carried over.
    pub config: Config,
    /// What was not.
    pub report: Report,
}

impl Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.report.comments(), self.config)
    }
}

/// Converts the contents of a file that `nvmetcli save` wrote.
///
/// `address` chooses among the addresses that its ports listen on.
pub fn convert(
    file: &[u8],
    mappings: &[Mapping],
    address: Option<Address>,
    keyring: Option<&Keyring>,
) -> Result<Import> {
    let mut root = Object::parse(&config::decode(file)?)?;
    if !["hosts", "ports", "subsystems"]
        .iter()
        .any(|key| root.has(key))
    {
        bail!("the file has no hosts, ports or subsystems; use one that `nvmetcli save` wrote");
    }
    let drives = Drives::new(mappings)?;
    let mut report = Report::default();
    let mut hosts = hosts::read(&mut root, &mut report)?;
    let ports = ports::read(&mut root, &mut report)?;
    let subsystems = subsystems::read(&mut root, &hosts, &drives, &mut report)?;
    let mut discovery = root.object("discovery")?;
    discovery.drop_default("nqn", &[DISCOVERY_NQN]);
    discovery.finish();

    // A file without a port would get the default one, which nvmet may never have had.
    let Some(selection) = Selection::new(&ports, &subsystems, address, &mut report) else {
        let reasons = String::from_iter(report.left_out.iter().map(|it| format!("\n  {it}")));
        bail!(
            "nothing can be carried over safely, because no RDMA or TCP port that other \
             machines reach serves a subsystem; write the configuration by hand{reasons}"
        );
    };
    let mut ours = selection.tables(&subsystems, &mut report);
    let mut exports = Exports::default();
    let mut tables = Vec::<Table>::new();
    for subsystem in &subsystems {
        tables.extend(subsystem.carry(&selection, &mut exports, &mut report));
    }
    let has_tls = |it: &&Subsystem| selection.ports_of(it).any(|port| port.endpoint.tls);
    let carried = (subsystems.iter()).filter(|it| selection.ports_of(it).next().is_some());
    let (secured, plain): (Vec<_>, Vec<_>) = carried.partition(has_tls);
    match keyring {
        Some(keyring) => keyring.carry([&secured, &plain], &mut hosts, &mut report),
        None if secured.is_empty() => {}
        None => report.leave_out(
            "the hosts' TLS keys: they are in Linux's keyring; save what `nvme tls-key --export` \
             prints, and add --tls-keys FILE",
        ),
    }
    drives.finish(&exports, &mut report)?;
    ours.insert("volume_group".into(), exports.volume_groups.into());
    ours.insert("subsystem".into(), tables.into());
    ours.insert("host".into(), hosts.tables.into());
    report.keep(&root.finish());
    match check::whole(&ours) {
        Ok(config) => Ok(Import { config, report }),
        Err(error) => bail!("cannot carry over {error}"),
    }
}
