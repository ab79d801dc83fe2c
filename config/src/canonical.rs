//! The canonical form: every setting, in a fixed order and one spelling.

use core::fmt::{self, Display, Formatter, Write};

use crate::print::{Keys, Printed, Quoted, list};
use crate::{
    Adapter, AnaGroup, Config, Drives, Host, Log, Management, Namespace, Network, Polling, Pool,
    Port, Referral, State, Subsystem, Time, UNCHANGED, VolumeGroup,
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
    VolumeGroup(&'a VolumeGroup),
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
    Drives(&'a Drives),
    Adapter(&'a Adapter),
    Log(&'a Log),
    Time(&'a Time),
    Management(&'a Management),
    ManagementNetwork(&'a Network),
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
            .chain(self.volume_groups.iter().map(Part::VolumeGroup))
            .chain(subsystems)
            .chain(self.hosts.iter().map(Part::Host))
            .chain(self.referrals.iter().map(Part::Referral))
            .chain([Part::Pool(&self.pool), Part::Polling(&self.polling)])
            .chain((self.drives != Drives::DEFAULT).then_some(Part::Drives(&self.drives)))
            .chain((self.adapter != Adapter::DEFAULT).then_some(Part::Adapter(&self.adapter)))
            .chain(self.log.iter().map(Part::Log))
            .chain(self.time.iter().map(Part::Time))
            .chain(self.management.iter().map(Part::Management))
            .chain(self.management_network().map(Part::ManagementNetwork))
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
            Self::VolumeGroup(_) => "volume_group",
            Self::Subsystem(_)
            | Self::AllowedHost(..)
            | Self::Settings(_)
            | Self::AnaGroup(_)
            | Self::Namespace(_) => "subsystem",
            Self::Host(_) => "host",
            Self::Referral(_) => "referral",
            Self::Pool(_) => "pool",
            Self::Polling(_) => "polling",
            Self::Drives(_) => "drives",
            Self::Adapter(_) => "adapter",
            Self::Log(_) => "log",
            Self::Time(_) => "time",
            Self::Management(_) | Self::ManagementNetwork(_) => "management",
            Self::State(_) => "state",
        }
    }

    /// Prints it.
    pub fn write(self, f: &mut dyn Write, secrets: Secrets) -> fmt::Result {
        let table: &dyn Keys = match self {
            Self::Subsystem(subsystem) => {
                let (header, nqn) = (subsystem.header(), Quoted(&subsystem.nqn));
                writeln!(f, "\n{header}\nnqn = {nqn}")?;
                return f.write_str(match subsystem.allowed_hosts[..] {
                    _ if subsystem.allow_any_host => "allow_any_host = true\n",
                    [] => "allowed_hosts = []\n",
                    _ => "allowed_hosts = [",
                });
            }
            Self::AllowedHost(nqn, 0) => return writeln!(f, "{}]", Quoted(nqn)),
            Self::AllowedHost(nqn, _) => return write!(f, "{}, ", Quoted(nqn)),
            Self::Settings(subsystem) => {
                return subsystem.visit(&mut |key, value| match key {
                    "nqn" | "allow_any_host" => Ok(()),
                    _ => secrets.write(f, key, value),
                });
            }
            Self::ManagementNetwork(table) => {
                f.write_str("\n[management.network]\n")?;
                return table.visit(&mut |key, value| secrets.write(f, key, value));
            }
            Self::Network(table) => table,
            Self::Port(table) => table,
            Self::VolumeGroup(table) => table,
            Self::AnaGroup(table) => table,
            Self::Namespace(table) => table,
            Self::Host(table) => table,
            Self::Referral(table) => table,
            Self::Pool(table) => table,
            Self::Polling(table) => table,
            Self::Drives(table) => table,
            Self::Adapter(table) => table,
            Self::Log(table) => table,
            Self::Time(table) => table,
            Self::Management(table) => table,
            Self::State(table) => table,
        };
        let is_first = matches!(self, Self::Network(_));
        writeln!(f, "{}{}", if is_first { "" } else { "\n" }, table.header())?;
        table.visit(&mut |key, value| secrets.write(f, key, value))
    }
}

impl Secrets {
    fn write(self, f: &mut dyn Write, key: &str, value: Printed<'_>) -> fmt::Result {
        match value {
            Printed::Plain(value) => writeln!(f, "{key} = {value}"),
            Printed::Secret(secret) => writeln!(f, "{key} = {}", Quoted(self.show(secret))),
            Printed::Secrets(all) => {
                writeln!(f, "{key} = {}", list(all.iter().map(|it| self.show(it))))
            }
        }
    }

    fn show(self, secret: &str) -> &str {
        match self {
            Self::Shown => secret,
            Self::Hidden => UNCHANGED,
        }
    }
}
