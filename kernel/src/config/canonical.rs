//! The canonical form: every setting, in a fixed order and one spelling.

use core::fmt::{self, Display, Formatter};
use uuid::Uuid;

use super::{Address, Backing, Config, Namespace, Network, Pool, Size, Subsystem, Transport};

impl Display for Config {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_network(f, &self.network)?;
        for port in &self.ports {
            writeln!(f, "\n[[port]]")?;
            writeln!(f, "transport = \"{}\"", port.transport)?;
            writeln!(f, "service = {}", port.service)?;
        }
        for subsystem in &self.subsystems {
            write_subsystem(f, subsystem)?;
        }
        for referral in &self.referrals {
            writeln!(f, "\n[[referral]]")?;
            writeln!(f, "address = \"{}\"", referral.address)?;
            writeln!(f, "service = {}", referral.service)?;
        }
        write_pool(f, &self.pool)?;
        writeln!(f, "\n[polling]\nspin = {}", self.polling.spin)
    }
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

fn write_network(f: &mut Formatter<'_>, network: &Network) -> fmt::Result {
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

fn write_subsystem(f: &mut Formatter<'_>, subsystem: &Subsystem) -> fmt::Result {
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
    let mut namespaces = subsystem.namespaces.iter();
    namespaces.try_for_each(|namespace| write_namespace(f, namespace))
}

fn write_namespace(f: &mut Formatter<'_>, namespace: &Namespace) -> fmt::Result {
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
    Ok(())
}

fn write_pool(f: &mut Formatter<'_>, pool: &Pool) -> fmt::Result {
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
