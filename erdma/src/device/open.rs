//! Bringing a device up, and taking it down.

use super::control::Adapter;
use super::waiting::{block_on, poll_once, until};
use super::{Device, EventLog, EventQueue, Info, Mode};
use crate::abi::command::{
    ATTRIBUTE_DELAYED_ACKS, CommonOpcode, ConfigureDevice, DoorbellCommand, DoorbellKinds,
    DoorbellPages, ExtendedAttributes, RdmaOpcode,
};
use crate::abi::limits::{MAX_CEQS, MIN_PAGE_SHIFT};
use crate::address::AddressBook;
use crate::doorbell::DoorbellMap;
use crate::lifecycle::{Command, Numbers};
use crate::{Error, Machine, Result};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::cell::RefCell;
use core::fmt;
use core::pin::Pin;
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
    /// Whether queues ring in doorbell pages that the adapter sets aside, until
    /// [`Device::free_doorbell_pages`]. Default: no.
    pub extended_doorbells: bool,
    /// How long opening waits once the event queues exist. Alibaba's driver waits 500 ms.
    /// Default: no time, as in Linux.
    pub start_delay: Duration,
    /// How often the adapter resends a packet. `None` leaves its own setting. Default: 24, as in
    /// Alibaba's driver.
    pub retransmissions: Option<u32>,
    /// Whether the adapter may go on delaying its ACKs. Default: no, as in Alibaba's driver.
    pub delayed_acks: bool,
    /// The least time between stopping a QP and flushing it. Linux waits 100 µs. Default: no time.
    pub flush_delay: Duration,
    /// Whether one doorbell announces all new receives. Linux rings for each. Default: yes.
    pub batch_receives: bool,
    /// Whether an adapter has failed if its status stops saying that it has started. Without
    /// this, only a command's time-out tells. Default: yes, if the status lasts through opening.
    pub watch_status: bool,
    /// Where QP numbers start their rotation. With more than 1, no ordinary QP gets number 1,
    /// which peers in compatibility mode may take for the general services QP. Default: 1.
    pub first_qp_number: u32,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            command_timeout: Duration::from_secs(15),
            heartbeat: None,
            event_queues: 1,
            interrupts: false,
            extended_doorbells: false,
            start_delay: Duration::ZERO,
            retransmissions: Some(24),
            delayed_acks: false,
            flush_delay: Duration::ZERO,
            batch_receives: true,
            watch_status: true,
            first_qp_number: 1,
        }
    }
}

type BringUp<M> = Pin<Box<dyn Future<Output = Result<Device<M>>> + Send>>;

/// A device on its way up, from [`Device::begin_open`].
///
/// It always ends, at worst with [`Error::Timeout`]. Dropping it before that resets the adapter,
/// and blocks as dropping a [`Device`] does.
///
/// ```
/// # use erdma::{Device, DeviceOptions, Machine};
/// # fn example(machine: impl Machine) -> erdma::Result<()> {
/// let mut opening = Device::begin_open(machine, DeviceOptions::default());
/// let device = loop {
///     if let Some(outcome) = opening.poll() {
///         break outcome?;
///     }
///     // Other work goes here.
/// };
/// # Ok(()) }
/// ```
#[must_use = "nothing happens unless it is polled"]
pub struct Opening<M: Machine>(Option<BringUp<M>>);

impl<M: Machine> Opening<M> {
    /// Goes on as far as it can without waiting for the adapter. Gives the outcome, or `None`
    /// while there is none yet. Once that has been taken, further calls give [`Error::Gone`].
    pub fn poll(&mut self) -> Option<Result<Device<M>>> {
        let Some(bring_up) = &mut self.0 else {
            return Some(Err(Error::Gone));
        };
        poll_once(bring_up.as_mut()).inspect(|_| self.0 = None)
    }
}

impl<M: Machine> fmt::Debug for Opening<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opening").finish_non_exhaustive()
    }
}

/// A device on its way down, from [`Device::begin_close`].
///
/// It always ends, at worst with [`Error::Timeout`]. Dropping it before that blocks until then.
#[must_use = "dropping it waits for the reset"]
pub struct Closing<M: Machine>(Option<Box<Adapter<M>>>);

impl<M: Machine> Closing<M> {
    /// Goes on as far as it can without waiting for the adapter. Gives the outcome, or `None`
    /// while there is none yet. From then on the function can be opened again, and further calls
    /// give [`Error::Gone`].
    pub fn poll(&mut self) -> Option<Result<()>> {
        let Some(adapter) = &mut self.0 else {
            return Some(Err(Error::Gone));
        };
        adapter.poll_close().inspect(|_| self.0 = None)
    }
}

impl<M: Machine> fmt::Debug for Closing<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Closing").finish_non_exhaustive()
    }
}

impl<M: Machine> Device<M> {
    /// Resets and starts the adapter. Memory decoding and bus mastering must be on: see
    /// [`reset`](crate::reset) for when to allow the latter. MSI-X should be on too, as it is for
    /// Linux. A kernel that polls masks every entry.
    ///
    /// This is the only time that the driver needs adjacent frames: 16 at most.
    ///
    /// A function has one device at a time. To open it again, [`close`](Self::close) that first.
    pub fn open(machine: M, options: DeviceOptions) -> Result<Self> {
        block_on(bring_up(machine, options))
    }

    /// As [`open`](Self::open), without blocking.
    pub fn begin_open(machine: M, options: DeviceOptions) -> Opening<M> {
        Opening(Some(Box::pin(bring_up(machine, options))))
    }

    /// Resets the adapter and releases all that it held. Dropping the device does the same.
    ///
    /// Objects that outlive it do nothing, and free their memory when dropped. If the reset fails,
    /// no memory that the adapter knew of is ever freed.
    pub fn close(self) -> Result<()> {
        let mut closing = self.begin_close();
        block_on(until(|| closing.poll()))
    }

    /// As [`close`](Self::close), without blocking. The adapter may use its memory until the
    /// result has been polled to success.
    pub fn begin_close(self) -> Closing<M> {
        self.adapter.context.close();
        Closing(Some(Box::new(self.adapter)))
    }
}

async fn bring_up<M: Machine>(machine: M, options: DeviceOptions) -> Result<Device<M>> {
    if !(1..=MAX_CEQS).contains(&options.event_queues) {
        return Err(Error::Invalid("there must be 1 to 31 event queues"));
    }
    let mut adapter = Adapter::prepare(machine, &options).await?;
    let (event_queues, info, doorbells) = match set_up(&mut adapter, &options).await {
        Ok(parts) => parts,
        Err(error) => {
            // Dropping the adapter would wait for this reset.
            _ = until(|| adapter.poll_close()).await;
            return Err(error);
        }
    };
    let has_gsi = info.mode == Mode::RoceV2;
    let reserved = u32::from(has_gsi || options.first_qp_number > 1);
    let qp_numbers = Numbers::above(reserved, "QPs", info.max_qps - reserved);
    Ok(Device {
        qp_numbers: qp_numbers.starting_at(options.first_qp_number),
        gsi_number: Numbers::new("general services QPs", has_gsi.into()),
        address_book: AddressBook::new(&adapter.context, &info),
        cq_numbers: Numbers::new("CQs", info.max_cqs),
        region_numbers: Numbers::new("regions", info.max_regions),
        pd_numbers: Numbers::new("protection domains", info.max_pds),
        adapter,
        info,
        doorbells,
        event_queues,
        event_log: EventLog::default(),
        watchers: RefCell::default(),
        mtu: Arc::default(),
        link_is_up: true,
        batches_receives: options.batch_receives,
    })
}

async fn set_up<M: Machine>(
    adapter: &mut Adapter<M>,
    options: &DeviceOptions,
) -> Result<(Vec<Option<EventQueue<M>>>, Info, DoorbellMap)> {
    adapter.start().await?;
    let mut event_queues = Vec::new();
    for number in 1..=options.event_queues {
        let queue = EventQueue::new(&adapter.machine, &adapter.context, number)?;
        adapter.hold_until_reset(queue.ring.memory());
        adapter.execute(queue.create_command()).await?;
        event_queues.push(Some(queue));
    }
    let deadline = adapter.machine.now().saturating_add(options.start_delay);
    until(|| (adapter.machine.now() >= deadline).then_some(())).await;
    adapter.arm_commands();
    let query = Command::rdma(RdmaOpcode::QueryDevice, ());
    let capabilities = adapter.execute(query).await?;
    let query = Command::common(CommonOpcode::QueryFirmware, ());
    let [firmware, _] = adapter.execute(query).await?;
    let info = Info::decode(&adapter.machine, capabilities, firmware as u32, options)?;
    tune_transport(adapter, options).await?;
    let doorbells = match options.extended_doorbells {
        true => allocate_doorbells(adapter, &info).await?,
        false => DoorbellMap::default(),
    };
    if options.watch_status {
        adapter.watch_status();
    }
    Ok((event_queues, info, doorbells))
}

/// Sends what Alibaba's driver sends. Linux does without, so an adapter may refuse it.
async fn tune_transport<M: Machine>(
    adapter: &mut Adapter<M>,
    options: &DeviceOptions,
) -> Result<()> {
    let prompt_acks = ExtendedAttributes {
        mask: ATTRIBUTE_DELAYED_ACKS,
        ..ExtendedAttributes::default()
    };
    let acks = Command::common(CommonOpcode::SetExtendedAttributes, prompt_acks);
    let retransmissions = |count| Command::common(CommonOpcode::SetRetransmissions, count);
    let commands = [
        (!options.delayed_acks).then_some(acks),
        options.retransmissions.map(retransmissions),
    ];
    for command in commands.into_iter().flatten() {
        match adapter.execute(command).await {
            Ok(_) | Err(Error::Refused { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

async fn allocate_doorbells<M: Machine>(
    adapter: &mut Adapter<M>,
    info: &Info,
) -> Result<DoorbellMap> {
    if !info.extended_doorbells {
        return Err(Error::Unsupported("extended doorbells"));
    }
    let enable = ConfigureDevice::new()
        .with_enable(true)
        .with_page_shift(MIN_PAGE_SHIFT);
    let configure = Command::common(CommonOpcode::ConfigureDevice, enable);
    adapter.execute(configure).await?;
    let all = DoorbellCommand {
        kinds: DoorbellKinds::all().bits(),
        ..DoorbellCommand::default()
    };
    let allocate = Command::common(CommonOpcode::AllocateDoorbells, all);
    let [pages, _] = adapter.execute(allocate).await?;
    DoorbellMap::extended(
        &adapter.context,
        DoorbellPages::from_bits(pages),
        adapter.machine.bar_size(),
    )
}
