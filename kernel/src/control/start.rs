//! Builds the appliance from a configuration and the machine's devices.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt;
use core::net::SocketAddrV4;
use core::time::Duration;

use erdma::{Device, DeviceOptions, Machine};
use nvmf::{Catalog, Target};

use super::{Card, Connections, Control, Locks, Network, Peer, State, Volumes};
use crate::Worker;
use crate::buffers::BufferPool;
use crate::channel::Channel;
use crate::config::{self, Backing, Config, Size};
use crate::drive::{Drive, DriveQueue};
use crate::storage::{AllCounters, Layout, Store};

/// What must be left beside the RAM namespaces: for the adapter's rings and a first host.
const BASE_MEMORY: u64 = 3 << 20;
/// The same for each polling core's least share of the pool.
const MEMORY_PER_CORE: u64 = 2 << 20;

/// The machine that an appliance runs on.
pub struct Hardware<M, C, Q> {
    /// The erdma function. All DMA memory comes from it too.
    pub adapter: M,
    /// The network card with the adapter's MAC address.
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

/// The pool's sizes, lowered so that load alone cannot use up a small machine's memory.
fn fit_pool(config: &Config, free_memory: u64, cores: usize) -> Result<config::Pool, StartError> {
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
        return Err(StartError::TooLittleMemory(Size(lack)));
    };
    pool.max = pool.max.min(least_pool + spare / 2);
    pool.in_capsule = pool.in_capsule.min(spare / 4);
    Ok(pool)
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
            card,
            drives,
            cores,
            free_memory,
            boot_id,
            random: _,
        } = hardware;
        let polling = polling_cores(cores);
        let pool = fit_pool(config, free_memory, polling)?;
        let mut device = Device::open(adapter.clone(), DeviceOptions::default())?;
        let mut network = Network::new(card, &config.network, boot_id as u64, adapter.now());
        device.wait(device.set_mtu(network.mtu()))?;
        let Layout { subsystems, stores } =
            Layout::new(config, &adapter, drives, polling, boot_id)?;
        let counters = AllCounters(stores.iter().map(|store| store.counters.clone()).collect());

        let is_ram = |volume| stores[0].volumes[volume as usize].is_ram();
        let volumes = subsystems
            .iter()
            .map(|subsystem| Volumes::of(subsystem, is_ram))
            .collect();

        let mut peers = Vec::new();
        let mut hire = |store, buffers| {
            let (ours, theirs) = Channel::pair();
            peers.push(Peer::new(ours));
            Worker::new(theirs, store, buffers)
        };
        let mut workers = Vec::new();
        for store in stores {
            let buffers = BufferPool::share(adapter.clone(), &pool, polling, &store)?;
            workers.push(hire(store, buffers));
        }
        workers.push(hire(Store::empty(), BufferPool::for_admin(adapter)?));
        let local_workers = workers.split_off(cores.saturating_sub(1));

        let ports: Vec<_> = config.ports.iter().map(|port| port.service).collect();
        for &port in &ports {
            network.manager().listen(port)?;
        }

        let referrals = config
            .referrals
            .iter()
            .map(|to| SocketAddrV4::new(to.address, to.service));
        let catalog = Catalog {
            subsystems,
            ports: ports.clone(),
            referrals: referrals.collect(),
            in_capsule_budget: pool.in_capsule,
        };
        let control = Self {
            device,
            network,
            target: Target::new(catalog, polling as u16),
            connections: Connections::new(),
            workers: peers,
            admin_worker: polling,
            local_workers,
            counters,
            locks: Locks::new(polling),
            volumes,
            flushes: BTreeMap::new(),
            ports,
            standing: None,
            next_timer: Duration::ZERO,
            state: State::Running,
            has_drained: false,
        };
        Ok((control, workers))
    }
}
