//! Hosts' TLS keys. nvmet has them in Linux's keyring, and not in its saved file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use nvmf::auth::{Key, KeyKind};
use toml::{Table, Value, toml};

use crate::hosts::Hosts;
use crate::subsystems::Subsystem;
use crate::{DISCOVERY_NQN, Report, check};

const CURE: &str = "use all that `nvme tls-key --export` prints on the target";
/// How the identity of a key starts that Linux has made for one connection.
const GENERATED: [&str; 2] = ["NVMe0G", "NVMe1G"];

/// What `nvme tls-key --export` printed: each host's keys.
pub struct Keyring(BTreeMap<String, Vec<Key>>);

impl Keyring {
    /// Reads an identity and a key from each line. An error shows no key.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let (text, mut keyring) = (config::decode(file)?, Self(BTreeMap::new()));
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if !line.is_empty() && !GENERATED.iter().any(|it| line.starts_with(it)) {
                keyring
                    .add(line)
                    .with_context(|| format!("line {number}"))?;
            }
        }
        ensure!(!keyring.0.is_empty(), "it has no host's key; {CURE}");
        Ok(keyring)
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let key = Key::parse(line, KeyKind::Tls).ok();
        let host = key
            .as_ref()
            .and_then(Key::identity)
            .map(|it| it.host.to_owned());
        let (key, host) = (key.zip(host))
            .with_context(|| format!("it is not an identity and its whole key; {CURE}"))?;
        let keys = self.0.entry(host.clone()).or_default();
        if !keys.contains(&key) {
            keys.push(key);
        }
        let texts = Vec::from_iter(keys.iter().map(Key::reveal));
        check::host(toml! { nqn = host tls_key = texts }).map(drop)
    }

    /// Gives each host its keys for the `secured` subsystems and for their discovery. A host with a
    /// key is served only over TLS, so it loses the `plain` ones.
    pub(crate) fn carry(
        &self,
        [secured, plain]: [&[&Subsystem]; 2],
        hosts: &mut Hosts,
        report: &mut Report,
    ) {
        let mut keyed = Vec::new();
        for (nqn, keys) in self
            .0
            .iter()
            .filter(|(nqn, _)| !hosts.barred.contains(*nqn))
        {
            let mut kept = Vec::new();
            for key in keys {
                let subsystem = key.identity().expect("`add` has checked it").subsystem;
                match (secured.iter()).any(|it| [&it.nqn, DISCOVERY_NQN].contains(&subsystem)) {
                    true => kept.push(Value::from(key.reveal())),
                    false => report.notes.push(format!(
                        "the TLS key of host {nqn:?} for {subsystem:?} is dropped, \
                         as no port with TLS serves that"
                    )),
                }
            }
            if kept.is_empty() {
                continue;
            }
            let is_its = |table: &Table| table["nqn"].as_str() == Some(nqn);
            let table = match hosts.tables.iter().position(is_its) {
                Some(index) => &mut hosts.tables[index],
                None => hosts.tables.push_mut(toml! { nqn = (nqn.as_str()) }),
            };
            table.insert("tls_key".into(), kept.into());
            keyed.push(nqn);
        }
        for subsystem in plain {
            if let Some(host) = keyed.iter().find(|it| subsystem.admits(it)) {
                report.leave_out(format!(
                    "{}hosts with a TLS key, such as {host:?}, are served only over TLS, and so \
                     lose it; put it on a port with TLS, and give them keys for it",
                    subsystem.name
                ));
            }
        }
    }
}
