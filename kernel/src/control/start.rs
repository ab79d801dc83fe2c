//! Builds the appliance from a configuration and the machine's devices.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt;
use core::net::SocketAddrV4;
use core::time::Duration;

use erdma::Machine;
use nvmf::{Catalog, KnownHost, Target};

use super::reservations::{ReservationSaver, drive_name};
use super::{Card, Connections, Control, Locks, Management, Network, Peer, State, ports, recovery};
use crate::Worker;
use crate::buffers::BufferPool;
use crate::channel::Channel;
use crate::config::{self, Backing, Config, Size};
use crate::drive::{Drive, DriveQueue};
use crate::saved;
use crate::storage::{Layout, LeftOut, Shelf, Store};
use crate::tcp::Server;

/// What must be left beside the RAM namespaces: for the adapter's rings and a first host.
const BASE_MEMORY: u64 = 3 << 20;
/// The same for each polling core's least share of the pool.
const MEMORY_PER_CORE: u64 = 2 << 20;
/// TCP's sockets get one of this many parts of the spare memory.
const SOCKET_SHARE: u64 = 8;

/// The machine that an appliance runs on.
pub struct Hardware<M, C, Q> {
    /// The erdma function. All DMA memory comes from it too, and the time.
    pub adapter: M,
    /// If not, `adapter` has no registers, and only TCP ports are served.
    pub has_adapter: bool,
    /// The network card.
    pub card: C,
    /// Every drive, exported or not.
    pub drives: Vec<Drive<Q>>,
    /// The number of cores, the control core included.
    pub cores: usize,
    /// The bytes that `adapter` can still allocate.
    pub free_memory: u64,
    /// A random number that differs on every boot.
    pub boot_id: u128,
    /// Fills the bytes from a source that is fit for keys. Returns false if there is none.
    pub random: fn(&mut [u8]) -> bool,
}

/// Why the appliance cannot start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartError {
    /// The machine is too small for the configuration, by at least this much.
    TooLittleMemory(Size),
    /// Memory ran out although there seemed to be enough.
    Memory,
    /// The adapter did not come up.
    Adapter(erdma::Error),
    /// There is none, and every port needs one.
    NoAdapter,
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OR_SHRINK: &str = "or make the RAM namespaces or pool.min smaller";
        match self {
            Self::TooLittleMemory(lack) => {
                write!(
                    f,
                    "too little memory: give the machine at least {lack} more, {OR_SHRINK}"
                )
            }
            Self::Memory => write!(f, "too little memory: give the machine more, {OR_SHRINK}"),
            Self::NoAdapter => f.write_str(
                "no erdma adapter: attach one, enable the machine's RDMA interface, \
                 or add a [[port]] with transport = \"tcp\"",
            ),
            Self::Adapter(error) => {
                write!(
                    f,
                    "the erdma adapter did not start: {error}; check that RDMA is enabled"
                )
            }
        }
    }
}

impl core::error::Error for StartError {}

impl From<erdma::Error> for StartError {
    fn from(error: erdma::Error) -> Self {
        match error {
            erdma::Error::OutOfMemory => Self::Memory,
            error => Self::Adapter(error),
        }
    }
}

/// How many of a machine's `cores` serve I/O queues.
pub fn polling_cores(cores: usize) -> usize {
    cores.saturating_sub(1).max(1)
}

/// The parts of a configuration that only a boot acts on.
pub(super) struct BootSettings {
    pub network: config::Network,
    pub pool: config::Pool,
    pub polling: config::Polling,
    pub state: Option<config::State>,
}

impl BootSettings {
    pub fn of(config: &Config) -> Self {
        Self {
            network: config.network,
            pool: config.pool,
            polling: config.polling,
            state: config.state.clone(),
        }
    }
}

/// What the boot found and decided.
pub(super) struct Booted {
    pub settings: BootSettings,
    pub has_adapter: bool,
    pub has_state_drive: bool,
    pub free_memory: u64,
    pub polling_cores: usize,
    /// The budget for in-capsule data, as it was fitted to the machine.
    pub in_capsule: u64,
}

impl Booted {
    /// What the pool and TCP's sockets leave of the spare memory.
    fn connection_memory(&self, config: &Config) -> u64 {
        let fitted = fit_pool(config, self.free_memory, self.polling_cores);
        let spare = fitted.map_or(0, |(_, spare)| spare);
        let pool = self.settings.pool.max.min(spare / 2);
        BASE_MEMORY + spare - pool - spare / SOCKET_SHARE
    }

    pub fn catalog(&self, config: &Config, layout: &Layout<impl Machine>) -> Catalog {
        let ports = ports::served(config, self.has_adapter);
        let referrals = config.referrals.iter();
        let known = |host: &config::Host| KnownHost {
            nqn: host.nqn.clone(),
            key: host.key.clone(),
            controller_key: host.controller_key.clone(),
            hash: host.hash,
            dh_group: host.dh_group,
        };
        Catalog {
            subsystems: layout.subsystems.clone(),
            ports: ports.map(|port| (port.transport, port.service)).collect(),
            referrals: referrals
                .map(|to| (to.transport, SocketAddrV4::new(to.address, to.service)))
                .collect(),
            connection_memory: self.connection_memory(config),
            in_capsule_budget: self.in_capsule,
            hosts: config.hosts.iter().map(known).collect(),
            drives: (layout.exports())
                .filter_map(|(_, it)| Some((it.namespace.volume, drive_name(&it.config.backing)?)))
                .collect(),
        }
    }
}

/// The pool's sizes, lowered so that load alone cannot use up a small machine's memory, and the
/// memory that is spare. An error gives the memory that is lacking.
pub(super) fn fit_pool(
    config: &Config,
    free_memory: u64,
    cores: usize,
) -> Result<(config::Pool, u64), Size> {
    let namespaces = config
        .subsystems
        .iter()
        .flat_map(|subsystem| &subsystem.namespaces);
    let ram = namespaces.fold(0, |sum: u64, namespace| match namespace.backing {
        Backing::Ram { size, .. } => sum.saturating_add(size),
        Backing::Drive { .. } => sum,
    });
    let mut pool = config.pool;
    let least_pool = pool.min.max(MEMORY_PER_CORE * cores as u64);
    // A RAM namespace's list of pages takes 1/256 of its size.
    let needed = [ram / 256, least_pool, BASE_MEMORY]
        .into_iter()
        .fold(ram, u64::saturating_add);
    let Some(spare) = free_memory.checked_sub(needed) else {
        let lack = (needed - free_memory)
            .div_ceil(1 << 20)
            .saturating_mul(1 << 20);
        return Err(Size(lack));
    };
    pool.max = pool.max.min(least_pool + spare / 2);
    pool.in_capsule = pool.in_capsule.min(spare / 4);
    Ok((pool, spare))
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// Brings the adapter up and lays out the namespaces, and only then listens.
    ///
    /// Returns the control loop, and one worker for each other core.
    pub fn start(
        config: &Config,
        hardware: Hardware<M, C, Q>,
    ) -> Result<(Self, Vec<Worker<M, Q>>), StartError> {
        let Hardware {
            adapter,
            has_adapter,
            card,
            drives,
            cores,
            free_memory,
            boot_id,
            random,
        } = hardware;
        let polling = polling_cores(cores);
        let (pool, spare) =
            fit_pool(config, free_memory, polling).map_err(StartError::TooLittleMemory)?;
        if !has_adapter {
            let served = ports::served(config, false).next();
            served.ok_or(StartError::NoAdapter)?;
            log::info!("no erdma adapter: serving TCP alone");
        }
        let streams = Server::new(adapter.clone(), spare / SOCKET_SHARE);
        let mut network = Network::new(
            card,
            streams,
            &config.network,
            boot_id as u64,
            adapter.now(),
        );
        let device = has_adapter.then(|| recovery::open(&adapter, &mut network));
        let device = device.transpose()?;
        if let Some(device) = &device {
            log::info!("the erdma adapter is in {} mode", device.info().mode);
        }
        let (shelf, routes) = Shelf::new(config, drives, polling);
        let mut layout = Layout::empty(polling, boot_id).successor(config, &shelf);
        for LeftOut { name, serial, why } in &layout.left_out {
            let ((nqn, id), cure) = (name, why.cure());
            log::error!("namespace {id} of {nqn} is not served: drive {serial:?} {why}: {cure}");
        }
        while !layout.allocate(&adapter)? {}

        let mut peers = Vec::new();
        let mut hire = |store, buffers| {
            let (ours, theirs) = Channel::pair();
            let peer = peers.push_mut(Peer::new(ours));
            Worker::new(theirs, store, buffers, peer.gauges.clone())
        };
        let mut workers = Vec::new();
        let may_change = config.management.is_some();
        for (core, routes) in routes.into_iter().enumerate() {
            let mut store = Store::new(routes);
            for (_, export) in layout.exports() {
                store.set_volume(export.namespace.volume, export.setting(core));
            }
            let buffers = BufferPool::share(adapter.clone(), &pool, polling, &store, may_change)?;
            workers.push(hire(store, buffers));
        }
        let admin_buffers = BufferPool::for_admin(adapter.clone())?;
        workers.push(hire(Store::new(Vec::new()), admin_buffers));
        let local_workers = workers.split_off(cores.saturating_sub(1));

        let booted = Booted {
            settings: BootSettings::of(config),
            has_adapter,
            has_state_drive: false,
            free_memory,
            polling_cores: polling,
            in_capsule: pool.in_capsule,
        };
        let catalog = booted.catalog(config, &layout);
        let mut control = Self {
            device,
            adapter,
            recovery: None,
            adapter_resets: 0,
            config: config.clone(),
            booted,
            change: None,
            management: Management::new(config, boot_id, &mut network),
            network,
            target: Target::new(catalog, super::connections::footprint, random),
            reservations: ReservationSaver::without_store(),
            connections: Connections::new(),
            workers: peers,
            unsynchronised: 0,
            local_workers,
            shelf,
            layout,
            locks: Locks::new(polling),
            flushes: BTreeMap::new(),
            ports: Vec::new(),
            standing: None,
            next_timer: Duration::ZERO,
            state: State::Running,
            has_drained: false,
        };
        control.follow_ports();
        Ok((control, workers))
    }

    /// Gives the appliance its saved reservations, and a place to save. Call it before the first
    /// step. Without it, nothing is saved and drives offer no reservations.
    pub fn use_store(&mut self, store: saved::Store<Q>) {
        self.booted.has_state_drive = store.is_on_state_drive;
        self.reservations = ReservationSaver::restore(
            store.reservations,
            store.found,
            &self.config,
            &mut self.target,
        );
        if let Some(management) = &mut self.management {
            management.save_to(store.saving);
        }
    }
}
