//! Bringing a device up.

use super::control::Adapter;
use super::{Device, EventQueue, Info, Mode};
use crate::abi::command::{
    CommonOpcode, ConfigureDevice, DoorbellCommand, DoorbellKinds, DoorbellPages, RdmaOpcode,
};
use crate::abi::limits::{MAX_CEQS, MIN_PAGE_SHIFT};
use crate::address::AddressBook;
use crate::doorbell::DoorbellMap;
use crate::lifecycle::{Command, Numbers};
use crate::{Error, Machine, Result};
use alloc::sync::Arc;
use core::cell::RefCell;
use core::time::Duration;

/// How to open a [`Device`]. The default suits a kernel that polls.
///
/// ```
/// let mut options = erdma::DeviceOptions::default();
/// options.interrupts = true;
/// options.event_queues = 4;
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// How long the adapter has to answer a command. Default: 15 seconds.
    pub command_timeout: Duration,
    /// How often [`Device::step`] sends a harmless command if no other is under way, so that an
    /// adapter that dies in silence is noticed. Default: never.
    pub heartbeat: Option<Duration>,
    /// The number of [`EventQueue`]s, from 1 to 31. Default: 1.
    pub event_queues: u8,
    /// Whether answers and asynchronous events interrupt on MSI-X vector 0. After each interrupt,
    /// call [`Device::step`] and drain [`Device::poll_event`]. Default: no.
    pub interrupts: bool,
    /// Whether queues ring in doorbell pages that the adapter sets aside. Default: no.
    pub extended_doorbells: bool,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            command_timeout: Duration::from_secs(15),
            heartbeat: None,
            event_queues: 1,
            interrupts: false,
            extended_doorbells: false,
        }
    }
}

impl<M: Machine> Device<M> {
    /// Resets and starts the adapter. Memory decoding and bus mastering must be on.
    ///
    /// This is the only time that the driver needs adjacent frames: 16 at most.
    ///
    /// A function has one device at a time. To open it again, [`close`](Self::close) that first.
    pub fn open(machine: M, options: DeviceOptions) -> Result<Self> {
        if !(1..=MAX_CEQS).contains(&options.event_queues) {
            return Err(Error::Invalid("there must be 1 to 31 event queues"));
        }
        let mut adapter = Adapter::start(machine, &options)?;
        let event_queues = (1..=options.event_queues)
            .map(|number| create_event_queue(&mut adapter, number).map(Some))
            .collect::<Result<_>>()?;
        let capabilities = adapter.execute(Command::rdma(RdmaOpcode::QueryDevice, ()))?;
        let [firmware, _] = adapter.execute(Command::common(CommonOpcode::QueryFirmware, ()))?;
        let info = Info::decode(&adapter.machine, capabilities, firmware as u32, &options)?;
        let doorbells = match options.extended_doorbells {
            true => allocate_doorbells(&mut adapter, &info)?,
            false => DoorbellMap::default(),
        };
        let reserved = u32::from(info.mode == Mode::RoceV2);
        Ok(Self {
            qp_numbers: Numbers::above(reserved, "QPs", info.max_qps - reserved),
            gsi_number: Numbers::new("general services QPs", reserved),
            address_book: AddressBook::new(&adapter.context, &info),
            cq_numbers: Numbers::new("CQs", info.max_cqs),
            region_numbers: Numbers::new("regions", info.max_regions),
            pd_numbers: Numbers::new("protection domains", info.max_pds),
            adapter,
            info,
            doorbells,
            event_queues,
            watchers: RefCell::default(),
            mtu: Arc::default(),
        })
    }
}

fn create_event_queue<M: Machine>(adapter: &mut Adapter<M>, number: u8) -> Result<EventQueue<M>> {
    let queue = EventQueue::new(&adapter.machine, &adapter.context, number)?;
    adapter.hold_until_reset(queue.ring.memory());
    adapter.execute(queue.create_command())?;
    Ok(queue)
}

fn allocate_doorbells<M: Machine>(adapter: &mut Adapter<M>, info: &Info) -> Result<DoorbellMap> {
    if !info.extended_doorbells {
        return Err(Error::Unsupported("extended doorbells"));
    }
    let enable = ConfigureDevice::new()
        .with_enable(true)
        .with_page_shift(MIN_PAGE_SHIFT);
    adapter.execute(Command::common(CommonOpcode::ConfigureDevice, enable))?;
    let all = DoorbellCommand {
        kinds: DoorbellKinds::all().bits(),
        ..DoorbellCommand::default()
    };
    let [pages, _] = adapter.execute(Command::common(CommonOpcode::AllocateDoorbells, all))?;
    DoorbellMap::extended(DoorbellPages::from_bits(pages), adapter.machine.bar_size())
}
