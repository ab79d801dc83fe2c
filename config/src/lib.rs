//! The configuration file. `docs/configuration.md` is its reference.
//!
//! [`Config::parse`] reads a file and fills in the defaults. Printing a [`Config`] gives the
//! canonical form, which parses to the same value and so holds the secrets. [`Config::redacted`]
//! prints without them.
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
mod canonical;
mod document;
mod error;
#[cfg(test)]
mod memory_tests;
mod sections;
mod size;
mod subsystems;
mod table;
#[cfg(test)]
mod tests;
mod value;

use alloc::{string::String, vec::Vec};
use core::{net::Ipv4Addr, ops::RangeInclusive};
use nvmf::AnaState;
use nvmf::auth::{Group, Hash, Key};

pub use access::{Token, UNCHANGED};
pub use canonical::{Part, Secrets};
pub use document::decode;
pub use document::{memory_to_decode, memory_to_parse};
pub use error::Error;
pub use nvmf::Transport;
pub use size::Size;

/// The largest file that [`Config::parse`] accepts, in bytes.
pub const MAX_FILE_SIZE: usize = 1 << 20;

/// A checked configuration, with every default filled in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The appliance's place on the network.
    pub network: Network,
    /// Where hosts connect. Never empty.
    pub ports: Vec<Port>,
    /// What hosts connect to, in the file's order.
    pub subsystems: Vec<Subsystem>,
    /// The hosts that must authenticate, in the file's order.
    pub hosts: Vec<Host>,
    /// Other discovery services that ours points to.
    pub referrals: Vec<Referral>,
    /// Memory for data in flight.
    pub pool: Pool,
    /// How idle cores wait.
    pub polling: Polling,
    /// The management service. Without it nothing listens.
    pub management: Option<Management>,
    /// Where to save, if not on the boot disk.
    pub state: Option<State>,
}

impl Config {
    /// Reads and checks a configuration that is to boot. It may have a short token, because a
    /// machine that has one stored must still start.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        Self::read(&decode(file)?, Purpose::Boot)
    }

    /// Reads and checks a configuration that is to be put on a machine.
    pub fn parse_new(file: &[u8]) -> Result<Self, Error> {
        Self::read(&decode(file)?, Purpose::Install)
    }

    /// Reads a file that is to replace this configuration, whose secrets [`UNCHANGED`] keeps.
    pub fn parse_successor(&self, file: &[u8]) -> Result<Self, Error> {
        Self::read(&decode(file)?, Purpose::Replace(self))
    }

    /// Whether it has a token or a key.
    pub fn has_secrets(&self) -> bool {
        self.management.is_some() || !self.hosts.is_empty()
    }

    /// Whether a namespace is on the drive with this serial number.
    pub fn names_drive(&self, wanted: &str) -> bool {
        let mut namespaces = self.subsystems.iter().flat_map(|it| &it.namespaces);
        namespaces
            .any(|it| matches!(&it.backing, Backing::Drive { serial, .. } if serial == wanted))
    }

    /// Reads the text that [`decode`] gives, for a caller that sets memory aside between the two.
    pub fn read(text: &str, purpose: Purpose<'_>) -> Result<Self, Error> {
        sections::read(text, &document::parse(text)?, purpose)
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

/// The `[network]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    /// The appliance's own address.
    pub address: Address,
    /// The default route. Only with a static address, and within its subnet.
    pub gateway: Option<Ipv4Addr>,
    /// Picks among several network cards.
    pub mac: Option<[u8; 6]>,
}

/// Where the appliance gets its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// From a DHCP server.
    Dhcp,
    /// From the file.
    Static {
        /// A unicast address.
        ip: Ipv4Addr,
        /// The subnet's prefix length, from 1 to 32.
        prefix_len: u8,
    },
}

/// A `[[port]]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// How capsules travel.
    pub transport: Transport,
    /// The port number, never 0.
    pub service: u16,
}

/// A `[[subsystem]]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subsystem {
    /// Its name: unique, and at most 222 bytes.
    pub nqn: String,
    /// Whether every host may connect. If so, `allowed_hosts` is empty.
    pub allow_any_host: bool,
    /// The NQNs of the hosts that may connect.
    pub allowed_hosts: Vec<String>,
    /// The ids that its controllers get: not empty, and within `1..=0xffef`.
    pub controller_ids: RangeInclusive<u16>,
    /// The serial number that hosts see: at most 20 ASCII characters.
    pub serial: String,
    /// The model that hosts see: at most 40 ASCII characters.
    pub model: String,
    /// Whether other appliances serve it too. If so, it has no reservations or fused commands.
    pub shared: bool,
    /// The ANA groups that the file lists, by ascending id. Any other group is optimized.
    pub ana_groups: Vec<AnaGroup>,
    /// Its namespaces, by ascending id.
    pub namespaces: Vec<Namespace>,
}

/// A `[[subsystem.ana_group]]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnaGroup {
    /// Within `1..=128`.
    pub id: u32,
    /// How good a path this appliance is to the group's namespaces.
    pub state: AnaState,
}

/// A `[[subsystem.namespace]]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace {
    /// The NSID, within `1..=0xffff_fffe`.
    pub id: u32,
    /// What holds its blocks.
    pub backing: Backing,
    /// Whether writes are refused.
    pub read_only: bool,
    /// Whether a write may be acknowledged before it is durable.
    pub write_back: bool,
    /// A pinned UUID: not zero, and unique in the file.
    pub uuid: Option<[u8; 16]>,
    /// A pinned NGUID: not zero, and unique in the file.
    pub nguid: Option<[u8; 16]>,
    /// Its ANA group, within `1..=128`.
    pub ana_group: u32,
    /// The most commands in a second, over all hosts. Never 0.
    pub max_iops: Option<u32>,
    /// The most bytes in a second, over all hosts. At least 4 KiB.
    pub max_bandwidth: Option<u64>,
}

/// What holds a namespace's blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing {
    /// A local drive.
    Drive {
        /// Its serial number, without padding.
        serial: String,
        /// Which namespace of an NVMe drive. `None` is namespace 1.
        namespace: Option<u32>,
    },
    /// The appliance's memory.
    Ram {
        /// In bytes: a whole number of blocks, at least one.
        size: u64,
        /// 512 or 4096.
        block_size: u32,
    },
}

/// A `[[host]]` table: a host that must pass DH-HMAC-CHAP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// Its name: unique, and at most 223 bytes.
    pub nqn: String,
    /// What the host proves itself with.
    pub key: Key,
    /// What the appliance proves itself with, if the host asks.
    pub controller_key: Option<Key>,
    /// The hash function of the exchange.
    pub hash: Hash,
    /// The Diffie-Hellman group of the exchange.
    pub dh_group: Group,
}

/// The `[management]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Management {
    /// The TCP port number: never 0, nor that of a `[[port]]`.
    pub service: u16,
    /// What each request must present.
    pub token: Token,
}

/// The `[state]` table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    /// The serial number of the drive to save on, without padding. No namespace is on it.
    pub drive: String,
}

/// A `[[referral]]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Referral {
    /// The other appliance's address.
    pub address: Ipv4Addr,
    /// Its port number, never 0.
    pub service: u16,
    /// How hosts reach that port.
    pub transport: Transport,
}

/// The `[pool]` table. Sizes are in bytes, and multiples of 4 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pool {
    /// The step by which the pool grows and shrinks: not 0, and at most `max`.
    pub unit: u64,
    /// What an idle pool keeps: at most `max`.
    pub min: u64,
    /// What the pool may grow to: at least 1 MiB.
    pub max: u64,
    /// Each host's budget for in-capsule receive buffers, apart from the pool. 0 turns them off.
    pub in_capsule: u64,
}

/// The `[polling]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Polling {
    /// Whether idle cores keep polling instead of sleeping briefly.
    pub spin: bool,
}
