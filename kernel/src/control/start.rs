//! Builds the appliance from a configuration and the machine's devices.

use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use dma::Domain;
use drivers::{Drive, DriveQueue};
use erdma::Machine;
use nvmf::Target;

use super::dispatcher::{GroupHandle, footprint};
use super::labels;
use super::machine::{Booted, polling_cores};
use super::{Control, Dispatcher, Exports, Groups, Management, Refusal, ReservationSaver, State};
use crate::PollGroup;
use crate::bdev::{Devices, Inventory, Layout, LeftOut, Opener, survey};
use crate::channel::Channel;
use crate::config::{Config, Size};
use crate::gather::gather;
use crate::net::{Card, FRAME_OVERHEAD, FrameRing, Network};
use crate::resources::Resources;
use crate::transport::{Listeners, Pollers, rdma, tcp};

/// The machine that an appliance runs on.
pub struct Hardware<M, C, Q> {
    /// The erdma function. All DMA memory comes from it too, and the time.
    pub adapter: M,
    /// If not, `adapter` has no registers, and only TCP ports are served.
    pub has_adapter: bool,
    /// The network card.
    pub card: C,
    /// Its other cards, one of which management may have to itself.
    pub other_cards: Vec<C>,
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
    /// There is no adapter, and every port needs one.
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
        }
    }
}

impl core::error::Error for StartError {}

type Started<M, C, Q> = (Control<M, C, Q>, Vec<PollGroup<M, Q>>);

pub(super) fn start<M: Machine, C: Card, Q: DriveQueue>(
    config: &Config,
    hardware: Hardware<M, C, Q>,
) -> Result<Started<M, C, Q>, StartError> {
    let Hardware {
        adapter: machine,
        has_adapter,
        card,
        other_cards,
        drives,
        cores,
        free_memory,
        boot_id,
        random,
    } = hardware;
    let (polling, mac, offloads) = (polling_cores(cores), card.mac(), card.capabilities());
    let mut booted = Booted::new(config, mac, has_adapter, free_memory, polling)
        .map_err(StartError::TooLittleMemory)?;
    let mut network = Network::new(card, &config.network, boot_id as u64);
    booted.other_macs = other_cards.iter().map(Card::mac).collect();
    let may_manage = (config.management_network()).is_none_or(|it| {
        let seed = (boot_id >> 32) as u64;
        network
            .set_apart(other_cards, it, seed)
            .inspect_err(|why| log::error!("there is no management: {why}"))
            .is_ok()
    });
    let mtu = network.mtu();
    let stack = || {
        tcp::Stack::new(
            mac,
            offloads.clone(),
            mtu,
            (boot_id >> 64) as u64 ^ boot_id as u64,
        )
    };
    let adapter = rdma::Adapter::new(machine.clone(), config.adapter, mtu.into(), boot_id as u16);
    let mut listeners = Listeners {
        rdma: rdma::Listener::new(adapter, polling + 1),
        tcp: tcp::Listener::new(machine.clone(), stack(), mtu, booted.socket_memory()),
    };
    if has_adapter {
        listeners.rdma.open_adapter().ok_or(StartError::Memory)?;
        let mode = listeners.rdma.device().map(|it| it.info().mode);
        booted.is_iwarp = mode == Some(erdma::Mode::Iwarp);
        if let Err(Refusal { cause, cure, .. }) = booted.check_ports(config) {
            log::error!("a TCP port is not served: {cause}: {cure}");
        }
    } else {
        booted.ports(config).next().ok_or(StartError::NoAdapter)?;
        log::info!("no erdma adapter: serving TCP alone");
    }

    let ((io_pool, io_pages), (admin_pool, admin_pages)) = (booted.io_pool(), Booted::admin_pool());
    let (domain, io_pools) =
        Domain::new(machine.clone(), polling, io_pool).ok_or(StartError::Memory)?;
    let (_, admin_pools) = Domain::new(machine.clone(), 1, admin_pool).ok_or(StartError::Memory)?;
    let (inventory, channels) = Inventory::new(config, drives, polling);
    let devices = io_pools.into_iter().zip(channels);
    let mut devices = Vec::from_iter(devices.map(|(pool, drives)| Devices { pool, drives }));
    let nothing = Layout::empty(domain, polling, boot_id);
    let survey = survey([config; 2], Opener::new(&nothing, &inventory, 0), false);
    let findings = labels::read_at_boot(survey, &machine, &mut devices).findings;
    let mut layout = nothing.successor(config, &inventory, &findings);
    // A volume with a `size` is made once the rest is served, since zeroing it may take long.
    let sized = config
        .namespaces()
        .filter_map(|it| Some((&it.backing, it.size?)));
    let lacking =
        sized.filter(|&(backing, size)| layout.serving(backing).is_none_or(|it| it.size() < size));
    let lacking: BTreeSet<_> = gather(lacking.map(|(backing, _)| backing));
    (layout
        .left_out
        .iter()
        .filter(|it| !lacking.contains(&it.backing)))
    .for_each(LeftOut::log);
    while !layout.allocate().ok_or(StartError::Memory)? {}

    let (mut handles, mut rings, mut groups) = (Vec::new(), Vec::new(), Vec::new());
    let contention = Arc::default();
    let for_io = devices.into_iter().map(|devices| (devices, io_pages));
    let for_admin = admin_pools.into_iter().map(|pool| {
        (
            Devices {
                pool,
                drives: Vec::new(),
            },
            admin_pages,
        )
    });
    for (index, (devices, max_pages)) in for_io.chain(for_admin).enumerate() {
        let ((channel, to_control), gauges) = (Channel::pair(), Arc::default());
        let ring = (index + 1 < cores).then(|| {
            let [ours, theirs] = FrameRing::pair(usize::from(mtu) + FRAME_OVERHEAD);
            rings.push(ours);
            theirs
        });
        let resources = Resources::new(to_control, devices, max_pages);
        let group = groups.push_mut(PollGroup::new(
            resources,
            Pollers::new(stack()),
            ring,
            Arc::clone(&gauges),
            Arc::clone(&contention),
        ));
        for (_, export) in layout.exports().filter(|_| index < polling) {
            group.set_volume(export.namespace.volume, export.spec(index));
        }
        handles.push(GroupHandle::new(channel, gauges));
    }
    let local = groups.split_off(rings.len());

    let mut control = Control {
        listeners,
        dispatcher: Dispatcher::new(
            Target::new(booted.catalog(config, &layout), footprint, random),
            handles,
        ),
        groups: Groups::new(rings, local),
        broadcasts: Default::default(),
        connects: Default::default(),
        exports: Exports::new(config.clone(), booted, inventory, layout),
        refresh: Default::default(),
        ports: Default::default(),
        reservations: ReservationSaver::without_store(),
        management: may_manage
            .then(|| Management::new(config, boot_id, &mut network))
            .flatten(),
        network,
        next_timer: Duration::ZERO,
        state: State::Running,
        has_drained: false,
        ending: super::Ending::Shutdown,
        platform: alloc::rc::Rc::new(crate::mgmt::NoPlatform),
        servers: crate::net::Servers::new((boot_id >> 16) as u64 ^ (boot_id >> 80) as u64),
        slots: crate::upgrade::Slots::none(),
    };
    if config.namespaces().any(|it| it.size.is_some()) {
        control.refresh.request();
    }
    control.follow_ports();
    Ok((control, groups))
}
