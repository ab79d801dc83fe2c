//! Hosts' TLS keys. nvmet has them in Linux's keyring, and not in its saved file.

use anyhow::{Context, Result};
use nvmf::auth::{Key, KeyKind};
use toml::{Table, Value, toml};

use crate::hosts::Hosts;
use crate::{DISCOVERY_NQN, Report};

/// What `nvme tls-key --export` printed.
pub struct Keyring(Vec<Key>);

impl Keyring {
    /// Reads an identity and a key from each line. An error shows no part of the file.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let text = config::decode(file)?;
        let lines = (1..).zip(text.lines().map(str::trim));
        let mut keys = Vec::new();
        for (number, line) in lines.filter(|(_, line)| !line.is_empty()) {
            let key = Key::parse(line, KeyKind::Tls).ok();
            let key = key.filter(|it| it.identity().is_some()).with_context(|| {
                format!(
                    "line {number} is not an identity and a whole key; \
                     use all that `nvme tls-key --export` prints on the target"
                )
            })?;
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Ok(Self(keys))
    }

    /// Gives each host its keys for discovery and for the `secured` subsystems.
    pub(crate) fn carry(&self, secured: &[&str], hosts: &mut Hosts, report: &mut Report) {
        for key in &self.0 {
            let identity = key.identity().expect("`parse` has checked it");
            let (nqn, subsystem) = (identity.host, identity.subsystem);
            let is_served =
                secured.contains(&subsystem) || subsystem == DISCOVERY_NQN && !secured.is_empty();
            if !is_served || hosts.barred.contains(nqn) {
                report.notes.push(format!(
                    "the TLS key of host {nqn:?} for {subsystem:?} is dropped, \
                     as no port with TLS serves that pair"
                ));
                continue;
            }
            let is_its = |table: &Table| table["nqn"].as_str() == Some(nqn);
            let table = match hosts.tables.iter().position(is_its) {
                Some(index) => &mut hosts.tables[index],
                None => hosts.tables.push_mut(toml! { nqn = nqn }),
            };
            let keys = table.entry("tls_key").or_insert(Value::Array(Vec::new()));
            let keys = keys.as_array_mut().expect("only this function sets it");
            keys.push(key.reveal().into());
        }
    }
}
