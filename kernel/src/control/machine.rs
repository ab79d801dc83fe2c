//! What the boot found and decided, and whether a configuration fits that.

use alloc::format;
use alloc::vec::Vec;
use core::net::SocketAddr;

use dma::{PAGE_SIZE, Platform, PoolOptions};
use nvmf::{Catalog, KnownHost, MAX_TRANSFER, Port, Transport};

use super::{Refusal, RefusalKind};
use crate::bdev::Layout;
use crate::config::{self, Config, Size};

/// What must be left beside the RAM namespaces: for the adapter's rings and a first host.
const BASE_MEMORY: u64 = 3 << 20;
/// The same for each polling core's least share of the pool.
const MEMORY_PER_CORE: u64 = 2 << 20;
/// TCP's sockets get one of this many parts of the spare memory.
const SOCKET_SHARE: u64 = 8;
/// The pages of the largest command. Each pool always holds that many.
const COMMAND_PAGES: usize = MAX_TRANSFER as usize / PAGE_SIZE;

/// How many of a machine's `cores` serve I/O queues.
pub fn polling_cores(cores: usize) -> usize {
    cores.saturating_sub(1).max(1)
}

pub(super) struct Booted {
    /// The parts of the configuration that only a boot acts on.
    network: config::Network,
    pool: config::Pool,
    polling: config::Polling,
    drives: config::Drives,
    adapter: config::Adapter,
    state: Option<config::State>,
    management_network: Option<config::Network>,
    mac: [u8; 6],
    /// Those of the machine's other cards.
    pub other_macs: Vec<[u8; 6]>,
    has_adapter: bool,
    /// Whether RDMA's connections are set up over TCP, and so take TCP's port numbers.
    pub is_iwarp: bool,
    pub has_state_drive: bool,
    free_memory: u64,
    polling_cores: usize,
    /// The pool's sizes as they were fitted to the machine, and the memory that was spare then.
    fitted: (config::Pool, u64),
}

impl Booted {
    /// An error gives the memory that is lacking.
    pub fn new(
        config: &Config,
        mac: [u8; 6],
        has_adapter: bool,
        free_memory: u64,
        polling_cores: usize,
    ) -> Result<Self, Size> {
        Ok(Self {
            network: config.network,
            pool: config.pool,
            polling: config.polling,
            drives: config.drives,
            adapter: config.adapter,
            state: config.state.clone(),
            management_network: config.management_network().copied(),
            mac,
            other_macs: Vec::new(),
            is_iwarp: false,
            has_adapter,
            has_state_drive: false,
            free_memory,
            polling_cores,
            fitted: fit_pool(config, free_memory, polling_cores)?,
        })
    }

    /// The ports that the configuration asks for, less those that this machine cannot have.
    pub fn ports(&self, config: &Config) -> impl Iterator<Item = Port> {
        let ports = config.ports.iter().cloned().chain(config.discovery_port());
        let usable = ports.filter(|port| match port.transport {
            Transport::Rdma => self.has_adapter,
            Transport::Tcp => !self.is_taken_by_iwarp(port, config),
        });
        usable.map(|port| Port {
            transport: port.transport,
            service: port.service,
            tls: port.tls.0,
            subsystems: port.subsystems,
        })
    }

    fn is_taken_by_iwarp(&self, port: &config::Port, config: &Config) -> bool {
        let mut rdma = (config.ports.iter()).filter(|it| it.transport == Transport::Rdma);
        self.is_iwarp
            && port.transport == Transport::Tcp
            && rdma.any(|it| it.service == port.service)
    }

    /// Refuses a TCP port that has the number of an iWARP port.
    pub fn check_ports(&self, config: &Config) -> Result<(), Refusal> {
        match config
            .ports
            .iter()
            .find(|it| self.is_taken_by_iwarp(it, config))
        {
            None => Ok(()),
            Some(config::Port { service, .. }) => Err(Refusal::new(
                RefusalKind::Impossible,
                format!("RDMA and TCP cannot share port {service}, since iWARP connects over TCP"),
                "give one of them another `service`, such as 4421",
            )),
        }
    }

    pub fn socket_memory(&self) -> u64 {
        self.fitted.1 / SOCKET_SHARE
    }

    /// One polling core's pool, and the most pages that its hosts share.
    pub fn io_pool(&self) -> (PoolOptions, usize) {
        let pool = self.fitted.0;
        let share =
            |bytes: u64| (bytes as usize / PAGE_SIZE / self.polling_cores).max(COMMAND_PAGES);
        let (max, unit) = (share(pool.max), pool.unit as usize / PAGE_SIZE);
        let options = PoolOptions {
            unit: unit.clamp(1, max),
            min: share(pool.min).min(max),
            max_retired: (max / 4).max(2 * COMMAND_PAGES),
        };
        (options, max)
    }

    /// The same for admin queues, whose pool is apart so that I/O can never starve them.
    pub fn admin_pool() -> (PoolOptions, usize) {
        let options = PoolOptions {
            unit: COMMAND_PAGES,
            min: COMMAND_PAGES,
            max_retired: 0,
        };
        (options, 2 * COMMAND_PAGES)
    }

    /// What the pool and TCP's sockets leave of the spare memory.
    fn connection_memory(&self, config: &Config) -> u64 {
        let fitted = fit_pool(config, self.free_memory, self.polling_cores);
        let spare = fitted.map_or(0, |(_, spare)| spare);
        BASE_MEMORY + spare - self.pool.max.min(spare / 2) - spare / SOCKET_SHARE
    }

    pub fn catalog(&self, config: &Config, layout: &Layout<impl Platform>) -> Catalog {
        let referrals = config.referrals.iter();
        let known = |host: &config::Host| KnownHost {
            nqn: host.nqn.clone(),
            keys: host.key.to_vec(),
            tls_keys: host.tls_key.to_vec(),
            controller_key: host.controller_key.clone(),
            hash: host.hash,
            dh_group: host.dh_group,
        };
        Catalog {
            subsystems: layout.subsystems.clone(),
            ports: self.ports(config).collect(),
            referrals: referrals
                .map(|to| (to.transport, SocketAddr::new(to.address, to.service)))
                .collect(),
            connection_memory: self.connection_memory(config),
            in_capsule_budget: self.fitted.0.in_capsule,
            hosts: config.hosts.iter().map(known).collect(),
            drives: (layout.exports())
                .filter_map(|(_, it)| Some((it.namespace.volume, it.storage.clone()?)))
                .collect(),
        }
    }

    pub fn awaiting_restart(&self, config: &Config) -> Vec<&'static str> {
        let parts = [
            ("network", self.network != config.network),
            (
                "management.network",
                self.management_network.as_ref() != config.management_network(),
            ),
            ("pool", self.pool != config.pool),
            ("polling", self.polling != config.polling),
            ("drives", self.drives != config.drives),
            ("adapter", self.adapter != config.adapter),
            ("state", self.state != config.state),
        ];
        let differing = parts.into_iter().filter(|&(_, differs)| differs);
        differing.map(|(name, _)| name).collect()
    }

    /// The file is saved, so one that cannot boot would leave the appliance out of reach.
    /// The heap keeps the `parsing_bytes` that it takes to read it then.
    pub fn check_next_boot(&self, config: &Config, parsing_bytes: u64) -> Result<(), Refusal> {
        let impossible = |cause, cure| Err(Refusal::new(RefusalKind::Impossible, cause, cure));
        if self.has_state_drive && config.state != self.state {
            return impossible(
                "[state] differs, but the next boot needs it to find what is saved",
                "keep it as it is, or change it in the boot file",
            );
        }
        if config.network.mac.is_some_and(|mac| mac != self.mac) {
            return impossible(
                "network.mac is not the address of the card in use",
                "to use another card, change it in the boot medium's own file",
            );
        }
        let apart = config.management_network();
        let other_card = apart.and_then(|it| it.mac).filter(|&mac| mac != self.mac);
        if other_card.is_some_and(|mac| !self.other_macs.contains(&mac)) {
            return impossible(
                "no network card has the address in management.network.mac",
                "use one that the log lists at the boot",
            );
        }
        if other_card.is_none() && apart.is_some_and(|it| it.vlan == config.network.vlan) {
            return impossible(
                "[management.network] is on the same card and VLAN as [network]",
                "give it a `vlan` of its own, or another card's `mac`",
            );
        }
        self.check_ports(config)?;
        if self.ports(config).next().is_none() {
            return impossible(
                "the machine has no erdma adapter, and the file has no TCP port",
                "add a [[port]] with transport = \"tcp\"",
            );
        }
        let free_memory = self.free_memory.saturating_sub(parsing_bytes);
        let fitted = fit_pool(config, free_memory, self.polling_cores).map(drop);
        fitted.map_err(|lack| {
            Refusal::too_little_memory(format!("the machine is at least {lack} too small"))
        })
    }
}

/// The pool's sizes, lowered so that load alone cannot use up a small machine's memory, and the
/// memory that is spare. An error gives the memory that is lacking.
fn fit_pool(config: &Config, free_memory: u64, cores: usize) -> Result<(config::Pool, u64), Size> {
    let sizes = config.namespaces().filter_map(|it| it.backing.ram_size());
    let ram = sizes.fold(0, u64::saturating_add);
    let mut pool = config.pool;
    let least_pool = pool.min.max(MEMORY_PER_CORE * cores as u64);
    // A RAM namespace's page table takes less than 1/256 of its size.
    let needed = [ram / 256, least_pool, BASE_MEMORY]
        .into_iter()
        .fold(ram, u64::saturating_add);
    let Some(spare) = free_memory.checked_sub(needed) else {
        return Err(Size(
            (needed - free_memory)
                .div_ceil(1 << 20)
                .saturating_mul(1 << 20),
        ));
    };
    pool.max = pool.max.min(least_pool + spare / 2);
    pool.in_capsule = pool.in_capsule.min(spare / 4);
    Ok((pool, spare))
}
