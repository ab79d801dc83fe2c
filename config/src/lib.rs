//! The configuration file. `docs/guide/configuration.md` is its reference.
//!
//! [`Config::parse`] reads a file and fills in the defaults. Printing a [`Config`] gives the
//! canonical form, which parses to the same value and so holds the secrets. [`Config::redacted`]
//! prints without them.
//!
//! Each key is declared once, in its table's `table!`. That gives the field, the keys that a file
//! may have, how each is read, and its line in the canonical form.
//!
//! ```
//! use config::Config;
//!
//! let config = Config::parse(b"[pool]\nmax = '64 mib'")?;
//! assert_eq!(config.pool.max, 64 << 20);
//! assert_eq!(config.ports[0].service, 4420);
//! assert_eq!(Config::parse(config.to_string().as_bytes())?, config);
//! # Ok::<(), config::Error>(())
//! ```
#![no_std]

extern crate alloc;

mod access;
mod backing;
mod canonical;
mod certificate;
mod document;
mod error;
mod machine;
#[cfg(test)]
mod memory_tests;
mod network;
mod print;
mod schema;
mod size;
mod subsystems;
mod table;
#[cfg(test)]
mod tests;
mod value;
mod volume_groups;

use alloc::vec::Vec;

pub use access::{Host, Keys, Management, Scheme, Token, UNCHANGED};
pub use backing::{Backing, Partition};
pub use canonical::{Part, Secrets};
pub use certificate::Certificate;
pub use document::{decode, memory_to_decode, memory_to_parse};
pub use error::Error;
pub use machine::{Adapter, Drives, Log, Polling, Pool, State, Time};
pub use network::{Address, MTUS, Network, Nqns, Port, Referral};
pub use nvmf::Transport;
pub use print::Flag;
pub use size::Size;
pub use subsystems::{AnaGroup, Namespace, Subsystem};
pub use volume_groups::{VolumeGroup, is_lvm_name};

use backing::Backings;
use error::Place;
use table::Table;

/// The largest file that [`Config::parse`] accepts, in bytes.
pub const MAX_FILE_SIZE: usize = 1 << 20;

schema::table! {
    /// A checked configuration, with every default filled in.
    pub struct Config in "the top level", read(key, purpose: Purpose<'_>) {
        /// The appliance's place on the network.
        network: Network = Network::read(key.table(&Network::SCHEMA)?)?,
        /// Where to save, if not on the boot disk.
        state: Option<State> = key.optional(|it| State::read(it.table(&State::SCHEMA)?))?,
        /// The LVM2 groups whose volumes may be served, in the file's order.
        volume_groups["volume_group"]: Vec<VolumeGroup> = volume_groups::read(key, state.as_ref())?,
        /// What hosts connect to, in the file's order.
        subsystems["subsystem"]: Vec<Subsystem> = subsystems::read(key, Backings::new(state.as_ref(), &volume_groups))?,
        /// Where hosts connect. Never empty.
        ports["port"]: Vec<Port> = network::ports(key, &subsystems, &network)?,
        /// The hosts that must authenticate, in the file's order.
        hosts["host"]: Vec<Host> = access::hosts(key, purpose)?,
        /// Other discovery services that ours points to.
        referrals["referral"]: Vec<Referral> = network::referrals(key)?,
        /// Memory for data in flight.
        pool: Pool = machine::pool(key.table(&Pool::SCHEMA)?)?,
        /// How idle cores wait.
        polling: Polling = Polling::read(key.table(&Polling::SCHEMA)?)?,
        /// How drives are treated.
        drives: Drives = machine::drives(key.table(&Drives::SCHEMA)?, &subsystems)?,
        /// How the erdma adapter is driven.
        adapter: Adapter = Adapter::read(key.table(&Adapter::SCHEMA)?)?,
        /// Where the log is sent.
        log: Option<Log> = key.optional(|it| Log::read(it.table(&Log::SCHEMA)?))?,
        /// Where the time comes from, if not from the machine's clock alone.
        time: Option<Time> = key.optional(|it| Time::read(it.table(&Time::SCHEMA)?))?,
        /// The management service. Without it nothing listens.
        management: Option<Management> = key.optional(|it| access::management(it, &ports, &network, purpose))?,
    }
}

impl Config {
    /// Reads and checks a configuration that is to boot. It may have a short token, because a
    /// machine that has one stored must still start.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        Self::parse_text(&decode(file)?, Purpose::Boot)
    }

    /// Reads and checks a configuration that is to be put on a machine.
    pub fn parse_new(file: &[u8]) -> Result<Self, Error> {
        Self::parse_text(&decode(file)?, Purpose::Install)
    }

    /// Reads a file that is to replace this configuration, whose secrets [`UNCHANGED`] keeps.
    pub fn parse_successor(&self, file: &[u8]) -> Result<Self, Error> {
        Self::parse_text(&decode(file)?, Purpose::Replace(self))
    }

    /// Whether it has a token or a key.
    pub fn has_secrets(&self) -> bool {
        self.management.is_some() || !self.hosts.is_empty()
    }

    /// The network that management has to itself, if it has one.
    pub fn management_network(&self) -> Option<&Network> {
        self.management.as_ref()?.network.as_ref()
    }

    /// The namespaces of all its subsystems.
    pub fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.subsystems.iter().flat_map(|it| &it.namespaces)
    }

    /// The group with this name.
    pub fn volume_group(&self, name: &str) -> Option<&VolumeGroup> {
        self.volume_groups.iter().find(|it| it.name == name)
    }

    /// Whether a namespace or a volume group is on the drive with this serial number.
    pub fn names_drive(&self, wanted: &str) -> bool {
        self.named_drives().any(|serial| serial == wanted)
    }

    /// The serial numbers of all such drives, with repeats.
    pub fn named_drives(&self) -> impl Iterator<Item = &str> {
        let disks = self.namespaces().filter_map(|it| it.backing.disk());
        let in_groups = self.volume_groups.iter().flat_map(|it| &it.drives);
        (disks.map(|(serial, _)| serial)).chain(in_groups.map(|it| it.as_str()))
    }

    /// Reads the text that [`decode`] gives, for a caller that sets memory aside between the two.
    pub fn parse_text(text: &str, purpose: Purpose<'_>) -> Result<Self, Error> {
        let (place, root) = (Place { text, offset: 0 }, document::parse(text)?);
        Self::read(Table::new(place, &Self::SCHEMA, &root)?, purpose)
    }
}

/// What a file is read for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// To start from.
    Boot,
    /// To be put on a machine.
    Install,
    /// To take the place of this running configuration.
    Replace(&'a Config),
}

impl<'a> Purpose<'a> {
    fn current(self) -> Option<&'a Config> {
        match self {
            Self::Boot | Self::Install => None,
            Self::Replace(current) => Some(current),
        }
    }
}
