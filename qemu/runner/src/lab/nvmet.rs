//! A configuration, as calls of the functions in `guest/target.sh`.

use std::fmt::Display;

use kernel::config::{Backing, Config, Host, Namespace, Subsystem};
use nvmf::auth::Key;
use sha2::{Digest, Sha256};

use crate::shell::quote;

pub(super) fn script(config: &Config) -> String {
    let mut script = Script::default();
    script.load_ram_disks(config);
    for host in config.hosts.iter().filter(|it| !it.key.is_empty()) {
        script.host(host);
    }
    for host in &config.hosts {
        if let Some(key) = &host.tls_key.first().map(Key::reveal) {
            for subsystem in &config.subsystems {
                script.call("tls_key", &[&host.nqn, &subsystem.nqn, key]);
            }
        }
    }
    for subsystem in &config.subsystems {
        script.subsystem(subsystem);
    }
    for port in &config.ports {
        script.call(
            "port",
            &[&port.transport.name(), &port.service, &port.tls.0],
        );
        for subsystem in config.subsystems.iter().filter(|it| port.serves(&it.nqn)) {
            script.call("serve", &[&subsystem.nqn]);
        }
        for referral in &config.referrals {
            script.call(
                "referral",
                &[
                    &referral.transport.name(),
                    &referral.address,
                    &referral.service,
                ],
            );
        }
    }
    script.0
}

#[derive(Default)]
struct Script(String);

impl Script {
    fn call(&mut self, function: &str, arguments: &[&dyn Display]) {
        self.0 += function;
        for argument in arguments {
            self.0 += " ";
            self.0 += &quote(&argument.to_string());
        }
        self.0 += "\n";
    }

    fn load_ram_disks(&mut self, config: &Config) {
        let sizes = Vec::from_iter(config.namespaces().filter_map(|it| it.backing.ram_size()));
        if let Some(largest) = sizes.iter().max() {
            self.call("load_ram_disks", &[&sizes.len(), largest]);
        }
    }

    fn host(&mut self, host: &Host) {
        // nvmet has one key for a host.
        let (key, hash, group) = (host.key[0].reveal(), host.hash.name(), host.dh_group.name());
        let controller_key = host.controller_key.as_ref().map(Key::reveal);
        let controller_key = controller_key.unwrap_or_default();
        self.call("host", &[&host.nqn, &key, &controller_key, &hash, &group]);
    }

    fn subsystem(&mut self, subsystem: &Subsystem) {
        let Subsystem {
            nqn,
            serial,
            model,
            controller_ids: ids,
            ..
        } = subsystem;
        let any_host = u8::from(subsystem.allow_any_host);
        self.call(
            "subsystem",
            &[nqn, serial, model, ids.start(), ids.end(), &any_host],
        );
        for host in &subsystem.allowed_hosts {
            self.call("allow", &[host]);
        }
        for namespace in &subsystem.namespaces {
            self.namespace(namespace);
        }
    }

    fn namespace(&mut self, namespace: &Namespace) {
        let mut uuid = namespace.uuid;
        match &namespace.backing {
            Backing::Ram { size, block_size } => self.call("ram", &[size, block_size]),
            other @ (Backing::Partition { .. } | Backing::Volume { .. }) => {
                self.call("unsupported", &[other]);
            }
            Backing::Drive { serial, namespace } => {
                let id = namespace.unwrap_or(1);
                self.call("drive", &[serial, &id]);
                // nvmet would pick a new one at each boot, and hosts would drop the disk.
                uuid = uuid.or(Sha256::digest(format!("{id} {serial}"))
                    .first_chunk()
                    .copied());
            }
        }
        let [uuid, nguid] = [uuid, namespace.nguid].map(|id| id.map(uuid_text));
        self.call(
            "namespace",
            &[
                &namespace.id,
                &uuid.unwrap_or_default(),
                &nguid.unwrap_or_default(),
            ],
        );
    }
}

fn uuid_text(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ]
    .join("-")
}
