//! What a target offers to hosts.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::ops::RangeInclusive;

use crate::auth::{Group, Hash, Key};
use crate::wire::Status;
use crate::{AnaState, QueuePlan, Shape};

/// How capsules and data travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    /// NVMe over RDMA.
    Rdma,
    /// NVMe/TCP.
    Tcp,
}

impl Transport {
    /// As nvme-cli and the configuration spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        }
    }

    /// The room that every capsule needs. Over TCP a Fabrics command always brings its data, and
    /// the longest is an authentication's reply.
    pub(crate) fn fabrics_data_bytes(self) -> u32 {
        match self {
            Self::Rdma => 0,
            Self::Tcp => 1216,
        }
    }
}

/// Everything that a [`Target`](crate::Target) serves.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// The subsystems.
    pub subsystems: Vec<Subsystem>,
    /// Where hosts connect.
    pub ports: Vec<Port>,
    /// Other discovery services.
    pub referrals: Vec<(Transport, SocketAddr)>,
    /// The bytes that all connections and registrations together may take.
    pub connection_memory: u64,
    /// A host whose queues have this many bytes for in-capsule data is offered no more of it.
    pub in_capsule_budget: u64,
    /// The hosts that must authenticate.
    pub hosts: Vec<KnownHost>,
    /// The volumes whose data outlasts a restart. Each has a name of at most 255 bytes, under
    /// which its reservations are saved.
    pub drives: BTreeMap<u32, Arc<str>>,
}

impl Catalog {
    /// Sorts the lists of hosts, so that they can be searched.
    pub(crate) fn sort_hosts(&mut self) {
        self.hosts.sort_unstable_by(|a, b| a.nqn.cmp(&b.nqn));
        for subsystem in &mut self.subsystems {
            (subsystem.allowed_hosts.iter_mut()).for_each(|hosts| hosts.sort_unstable());
        }
    }

    /// The port that a connection came through, unless that has been removed since.
    pub(crate) fn port_of(&self, plan: &QueuePlan) -> Option<&Port> {
        let mut ports = self.ports.iter();
        ports.find(|it| (it.transport, it.service) == (plan.transport, plan.service))
    }

    /// The host, if it must pass DH-HMAC-CHAP.
    pub(crate) fn chap_host(&self, nqn: &str) -> Option<&KnownHost> {
        self.known_host(nqn).filter(|it| !it.keys.is_empty())
    }

    /// A host that has any is served only over TLS.
    pub(crate) fn tls_keys(&self, nqn: &str) -> &[Key] {
        self.known_host(nqn).map_or(&[], |it| &it.tls_keys)
    }

    fn known_host(&self, nqn: &str) -> Option<&KnownHost> {
        let found = self.hosts.binary_search_by_key(&nqn, |host| &host.nqn);
        self.hosts.get(found.ok()?)
    }
}

/// Where hosts connect. Every port serves discovery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// How capsules travel.
    pub transport: Transport,
    /// The port number.
    pub service: u16,
    /// Whether every connection must use TLS.
    pub tls: bool,
    /// The NQNs of the subsystems that it serves, or `None` for all.
    pub subsystems: Option<BTreeSet<String>>,
}

impl Port {
    /// A port that serves every subsystem.
    pub fn for_all(transport: Transport, service: u16) -> Self {
        Self {
            transport,
            service,
            tls: false,
            subsystems: None,
        }
    }

    pub(crate) fn serves(&self, nqn: &str) -> bool {
        self.subsystems.as_ref().is_none_or(|it| it.contains(nqn))
    }

    /// Whether it serves discovery alone.
    pub fn is_for_discovery(&self) -> bool {
        self.subsystems.as_ref().is_some_and(BTreeSet::is_empty)
    }
}

/// A host that must prove who it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownHost {
    /// Its NVMe qualified name.
    pub nqn: String,
    /// It passes DH-HMAC-CHAP with any one of these, unless there are none.
    pub keys: Vec<Key>,
    /// The same for TLS.
    pub tls_keys: Vec<Key>,
    /// The key that the controller proves itself with, if the host asks.
    pub controller_key: Option<Key>,
    /// The hash to use.
    pub hash: Hash,
    /// The Diffie-Hellman group to use.
    pub dh_group: Group,
}

/// A named set of namespaces, and who may use it.
#[derive(Clone, Debug)]
pub struct Subsystem {
    /// The NVMe qualified name.
    pub nqn: String,
    /// The serial number that Identify reports.
    pub serial: String,
    /// The model that Identify reports.
    pub model: String,
    /// The NQNs of the hosts that may connect, or `None` for any host.
    pub allowed_hosts: Option<Vec<String>>,
    /// The ids that its controllers may take.
    pub controller_ids: RangeInclusive<u16>,
    /// The states of ANA groups. A group that is not here is optimized.
    pub ana_states: BTreeMap<u32, AnaState>,
    /// Whether other appliances serve it too.
    pub shared: bool,
    /// The namespaces, in ascending order of id.
    pub namespaces: Arc<[Namespace]>,
}

impl Subsystem {
    pub(crate) fn admits(&self, host_nqn: &str) -> bool {
        self.allowed_hosts
            .as_ref()
            .is_none_or(|hosts| hosts.binary_search_by_key(&host_nqn, |it| it).is_ok())
    }

    pub(crate) fn ana_state(&self, group: u32) -> AnaState {
        self.ana_states.get(&group).copied().unwrap_or_default()
    }

    pub(crate) fn has_write_cache(&self) -> bool {
        self.namespaces.iter().any(|namespace| namespace.write_back)
    }
}

/// What one host may do with a namespace. Each value allows less than the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Anything.
    #[default]
    Full,
    /// A reservation keeps it from writing.
    WriteReserved,
    /// A reservation keeps it from reading and writing.
    Reserved,
    /// It must use another path.
    Inaccessible,
}

impl Access {
    /// Checks that it allows at least as much as `needed`.
    #[inline(always)]
    pub(crate) fn allows(self, needed: Self) -> Result<(), Status> {
        if self <= needed {
            return Ok(());
        }
        core::hint::cold_path();
        Err(match self {
            Self::Inaccessible => Status::ANA_INACCESSIBLE,
            _ => Status::RESERVATION_CONFLICT,
        })
    }
}

/// A run of blocks as hosts see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    /// The id within its subsystem.
    pub id: u32,
    /// The owner's name for the storage behind it.
    pub volume: u32,
    /// The number of blocks.
    pub blocks: u64,
    /// The block size is two to this power.
    pub block_shift: u8,
    /// The sizes of write that suit it.
    pub shape: Shape,
    /// Whether commands that change blocks are refused.
    pub read_only: bool,
    /// Whether a write may be acknowledged before it is durable.
    pub write_back: bool,
    /// Whether deallocated blocks read as zeroes.
    pub deallocates_to_zero: bool,
    /// Its ANA group, from 1.
    pub ana_group: u32,
    /// What the host may do with it. The target sets this in each queue's view.
    pub access: Access,
    /// Whether other appliances serve it too. The target sets this from the subsystem.
    pub shared: bool,
    /// The identity that hosts know it by.
    pub uuid: [u8; 16],
    /// The same, in NVMe's own form.
    pub nguid: [u8; 16],
}

impl Namespace {
    pub(crate) fn identity(&self) -> [[u8; 16]; 2] {
        [self.uuid, self.nguid]
    }

    /// Looks `id` up in a sorted list, in one step where ids count up from 1.
    #[inline]
    pub fn find(namespaces: &[Self], id: u32) -> Option<&Self> {
        match namespaces.get(id.wrapping_sub(1) as usize) {
            Some(namespace) if namespace.id == id => Some(namespace),
            _ => Self::search(namespaces, id),
        }
    }

    #[cold]
    #[inline(never)]
    fn search(namespaces: &[Self], id: u32) -> Option<&Self> {
        let found = namespaces.binary_search_by_key(&id, |namespace| namespace.id);
        namespaces.get(found.ok()?)
    }
}
