//! The canonical form: every setting, in a fixed order and one spelling.

use core::fmt::{self, Display, Formatter, Write};
use core::iter::once;
use uuid::Uuid;

use super::{
    Address, Backing, Config, Host, Namespace, Network, Pool, Size, Subsystem, Transport, UNCHANGED,
};

/// Whether keys and the token are printed, or [`UNCHANGED`] in their place.
#[derive(Clone, Copy)]
pub(crate) enum Secrets {
    Shown,
    Hidden,
}

/// A stretch of the canonical form. The firmware prints a long file a few at a time.
#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    /// The network and the ports.
    Opening(&'a Config),
    /// Without its namespaces.
    Subsystem(&'a Subsystem),
    Namespace(&'a Namespace),
    Host(&'a Host),
    /// Every table after the hosts.
    Closing(&'a Config),
}

impl Config {
    /// The canonical form, with [`UNCHANGED`] in place of each secret.
    pub fn redacted(&self) -> impl Display {
        fmt::from_fn(|f| {
            self.parts()
                .try_for_each(|part| part.write(f, Secrets::Hidden))
        })
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let subsystems = self.subsystems.iter().flat_map(|subsystem| {
            let namespaces = subsystem.namespaces.iter().map(Part::Namespace);
            once(Part::Subsystem(subsystem)).chain(namespaces)
        });
        once(Part::Opening(self))
            .chain(subsystems)
            .chain(self.hosts.iter().map(Part::Host))
            .chain([Part::Closing(self)])
    }
}

impl Display for Config {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.parts()
            .try_for_each(|part| part.write(f, Secrets::Shown))
    }
}

impl Part<'_> {
    pub(crate) fn write(self, f: &mut dyn Write, secrets: Secrets) -> fmt::Result {
        match self {
            Self::Opening(config) => write_opening(f, config),
            Self::Subsystem(subsystem) => write_subsystem(f, subsystem),
            Self::Namespace(namespace) => write_namespace(f, namespace),
            Self::Host(host) => write_host(f, host, secrets),
            Self::Closing(config) => write_closing(f, config, secrets),
        }
    }
}

impl Secrets {
    fn write(self, f: &mut dyn Write, key: &str, secret: &str) -> fmt::Result {
        let shown = match self {
            Self::Shown => secret,
            Self::Hidden => UNCHANGED,
        };
        writeln!(f, "{key} = {}", Quoted(shown))
    }
}

fn write_opening(f: &mut dyn Write, config: &Config) -> fmt::Result {
    write_network(f, &config.network)?;
    for port in &config.ports {
        writeln!(f, "\n[[port]]")?;
        writeln!(f, "transport = \"{}\"", port.transport)?;
        writeln!(f, "service = {}", port.service)?;
    }
    Ok(())
}

fn write_closing(f: &mut dyn Write, config: &Config, secrets: Secrets) -> fmt::Result {
    for referral in &config.referrals {
        writeln!(f, "\n[[referral]]")?;
        writeln!(f, "address = \"{}\"", referral.address)?;
        writeln!(f, "service = {}", referral.service)?;
    }
    write_pool(f, &config.pool)?;
    writeln!(f, "\n[polling]\nspin = {}", config.polling.spin)?;
    if let Some(management) = &config.management {
        writeln!(f, "\n[management]\nservice = {}", management.service)?;
        secrets.write(f, "token", management.token.reveal())?;
    }
    Ok(())
}

fn write_host(f: &mut dyn Write, host: &Host, secrets: Secrets) -> fmt::Result {
    writeln!(f, "\n[[host]]\nnqn = {}", Quoted(&host.nqn))?;
    secrets.write(f, "key", &host.key.reveal())?;
    if let Some(key) = &host.controller_key {
        secrets.write(f, "controller_key", &key.reveal())?;
    }
    writeln!(f, "hash = \"{}\"", host.hash.name())?;
    writeln!(f, "dh_group = \"{}\"", host.dh_group.name())
}

impl Display for Address {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dhcp => f.write_str("dhcp"),
            Self::Static { ip, prefix_len } => write!(f, "{ip}/{prefix_len}"),
        }
    }
}

impl Display for Transport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rdma => f.write_str("rdma"),
        }
    }
}

fn write_network(f: &mut dyn Write, network: &Network) -> fmt::Result {
    writeln!(f, "[network]\naddress = \"{}\"", network.address)?;
    if let Some(gateway) = network.gateway {
        writeln!(f, "gateway = \"{gateway}\"")?;
    }
    if let Some([first, rest @ ..]) = network.mac {
        write!(f, "mac = \"{first:02x}")?;
        rest.iter().try_for_each(|byte| write!(f, ":{byte:02x}"))?;
        writeln!(f, "\"")?;
    }
    Ok(())
}

fn write_subsystem(f: &mut dyn Write, subsystem: &Subsystem) -> fmt::Result {
    writeln!(f, "\n[[subsystem]]\nnqn = {}", Quoted(&subsystem.nqn))?;
    if subsystem.allow_any_host {
        writeln!(f, "allow_any_host = true")?;
    } else {
        write!(f, "allowed_hosts = [")?;
        for (index, host) in subsystem.allowed_hosts.iter().enumerate() {
            let separator = if index == 0 { "" } else { ", " };
            write!(f, "{separator}{}", Quoted(host))?;
        }
        writeln!(f, "]")?;
    }
    let ids = &subsystem.controller_ids;
    writeln!(f, "controller_ids = [{}, {}]", ids.start(), ids.end())?;
    writeln!(f, "serial = {}", Quoted(&subsystem.serial))?;
    writeln!(f, "model = {}", Quoted(&subsystem.model))?;
    writeln!(f, "shared = {}", subsystem.shared)?;
    for group in &subsystem.ana_groups {
        writeln!(f, "\n[[subsystem.ana_group]]\nid = {}", group.id)?;
        writeln!(f, "state = \"{}\"", group.state.name())?;
    }
    Ok(())
}

fn write_namespace(f: &mut dyn Write, namespace: &Namespace) -> fmt::Result {
    writeln!(f, "\n[[subsystem.namespace]]\nid = {}", namespace.id)?;
    match &namespace.backing {
        Backing::Drive { serial, namespace } => {
            writeln!(f, "drive = {}", Quoted(serial))?;
            if let Some(id) = namespace {
                writeln!(f, "drive_namespace = {id}")?;
            }
        }
        Backing::Ram { size, block_size } => {
            writeln!(f, "ram = \"{}\"\nblock_size = {block_size}", Size(*size))?;
        }
    }
    writeln!(f, "read_only = {}", namespace.read_only)?;
    writeln!(f, "write_back = {}", namespace.write_back)?;
    for (key, id) in [("uuid", namespace.uuid), ("nguid", namespace.nguid)] {
        if let Some(id) = id {
            writeln!(f, "{key} = \"{}\"", Uuid::from_bytes(id))?;
        }
    }
    writeln!(f, "ana_group = {}", namespace.ana_group)?;
    if let Some(iops) = namespace.max_iops {
        writeln!(f, "max_iops = {iops}")?;
    }
    if let Some(bytes) = namespace.max_bandwidth {
        writeln!(f, "max_bandwidth = \"{}\"", Size(bytes))?;
    }
    Ok(())
}

fn write_pool(f: &mut dyn Write, pool: &Pool) -> fmt::Result {
    writeln!(f, "\n[pool]")?;
    writeln!(f, "unit = \"{}\"", Size(pool.unit))?;
    writeln!(f, "min = \"{}\"", Size(pool.min))?;
    writeln!(f, "max = \"{}\"", Size(pool.max))?;
    writeln!(f, "in_capsule = \"{}\"", Size(pool.in_capsule))
}

/// Prints text as a TOML string.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("\"")?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' => write!(f, "\\{character}")?,
                _ if character.is_control() => write!(f, "\\u{:04X}", u32::from(character))?,
                _ => write!(f, "{character}")?,
            }
        }
        f.write_str("\"")
    }
}
