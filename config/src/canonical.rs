//! The canonical form: every setting, in a fixed order and one spelling.

use core::fmt::{self, Display, Formatter, Write};
use uuid::Uuid;

use super::{
    Address, AnaGroup, Backing, Config, Host, Management, Namespace, Network, Polling, Pool, Port,
    Referral, Size, State, Subsystem, UNCHANGED,
};

/// Whether keys and the token are printed, or [`UNCHANGED`] in their place.
#[derive(Clone, Copy)]
pub enum Secrets {
    /// The secrets themselves.
    Shown,
    /// [`UNCHANGED`].
    Hidden,
}

/// A short stretch of the canonical form. The firmware prints a long file a few at a time.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "most variants are a table, and named after it")]
pub enum Part<'a> {
    Network(&'a Network),
    Port(&'a Port),
    /// As far as its first allowed host.
    Subsystem(&'a Subsystem),
    /// With the number of those that follow it.
    AllowedHost(&'a str, usize),
    /// The rest of a subsystem's own keys.
    Settings(&'a Subsystem),
    AnaGroup(&'a AnaGroup),
    Namespace(&'a Namespace),
    Host(&'a Host),
    Referral(&'a Referral),
    Pool(&'a Pool),
    Polling(&'a Polling),
    Management(&'a Management),
    State(&'a State),
}

impl Config {
    /// The canonical form, with [`UNCHANGED`] in place of each secret.
    pub fn redacted(&self) -> impl Display {
        fmt::from_fn(|f| {
            self.parts()
                .try_for_each(|part| part.write(f, Secrets::Hidden))
        })
    }

    /// The canonical form, in order.
    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let subsystems = self.subsystems.iter().flat_map(|subsystem| {
            let hosts = &subsystem.allowed_hosts;
            let host = |index: usize| Part::AllowedHost(&hosts[index], hosts.len() - 1 - index);
            [Part::Subsystem(subsystem)]
                .into_iter()
                .chain((0..hosts.len()).map(host))
                .chain([Part::Settings(subsystem)])
                .chain(subsystem.ana_groups.iter().map(Part::AnaGroup))
                .chain(subsystem.namespaces.iter().map(Part::Namespace))
        });
        [Part::Network(&self.network)]
            .into_iter()
            .chain(self.ports.iter().map(Part::Port))
            .chain(subsystems)
            .chain(self.hosts.iter().map(Part::Host))
            .chain(self.referrals.iter().map(Part::Referral))
            .chain([Part::Pool(&self.pool), Part::Polling(&self.polling)])
            .chain(self.management.iter().map(Part::Management))
            .chain(self.state.iter().map(Part::State))
    }
}

impl Display for Config {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.parts()
            .try_for_each(|part| part.write(f, Secrets::Shown))
    }
}

impl Part<'_> {
    /// The top-level key that it belongs to.
    pub fn table(self) -> &'static str {
        match self {
            Self::Network(_) => "network",
            Self::Port(_) => "port",
            Self::Subsystem(_)
            | Self::AllowedHost(..)
            | Self::Settings(_)
            | Self::AnaGroup(_)
            | Self::Namespace(_) => "subsystem",
            Self::Host(_) => "host",
            Self::Referral(_) => "referral",
            Self::Pool(_) => "pool",
            Self::Polling(_) => "polling",
            Self::Management(_) => "management",
            Self::State(_) => "state",
        }
    }

    /// Prints it.
    pub fn write(self, f: &mut dyn Write, secrets: Secrets) -> fmt::Result {
        match self {
            Self::Network(network) => write_network(f, network),
            Self::Port(Port { transport, service }) => {
                let transport = transport.name();
                writeln!(
                    f,
                    "\n[[port]]\ntransport = \"{transport}\"\nservice = {service}"
                )
            }
            Self::Subsystem(subsystem) => {
                writeln!(f, "\n[[subsystem]]\nnqn = {}", Quoted(&subsystem.nqn))?;
                f.write_str(match subsystem.allowed_hosts[..] {
                    _ if subsystem.allow_any_host => "allow_any_host = true\n",
                    [] => "allowed_hosts = []\n",
                    _ => "allowed_hosts = [",
                })
            }
            Self::AllowedHost(nqn, 0) => writeln!(f, "{}]", Quoted(nqn)),
            Self::AllowedHost(nqn, _) => write!(f, "{}, ", Quoted(nqn)),
            Self::Settings(subsystem) => write_settings(f, subsystem),
            Self::AnaGroup(AnaGroup { id, state }) => {
                writeln!(f, "\n[[subsystem.ana_group]]\nid = {id}")?;
                writeln!(f, "state = \"{}\"", state.name())
            }
            Self::Namespace(namespace) => write_namespace(f, namespace),
            Self::Host(host) => write_host(f, host, secrets),
            Self::Referral(Referral {
                address,
                service,
                transport,
            }) => {
                writeln!(f, "\n[[referral]]\naddress = \"{address}\"")?;
                writeln!(f, "transport = \"{}\"", transport.name())?;
                writeln!(f, "service = {service}")
            }
            Self::Pool(pool) => write_pool(f, pool),
            Self::Polling(Polling { spin }) => writeln!(f, "\n[polling]\nspin = {spin}"),
            Self::Management(Management { service, token }) => {
                writeln!(f, "\n[management]\nservice = {service}")?;
                secrets.write(f, "token", token.reveal())
            }
            Self::State(State { drive }) => writeln!(f, "\n[state]\ndrive = {}", Quoted(drive)),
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

fn write_settings(f: &mut dyn Write, subsystem: &Subsystem) -> fmt::Result {
    let ids = &subsystem.controller_ids;
    writeln!(f, "controller_ids = [{}, {}]", ids.start(), ids.end())?;
    writeln!(f, "serial = {}", Quoted(&subsystem.serial))?;
    writeln!(f, "model = {}", Quoted(&subsystem.model))?;
    writeln!(f, "shared = {}", subsystem.shared)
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
