//! The adapter as a whole.

mod claim;
mod commands;
mod control;
mod event_log;
mod events;
mod health;
mod info;
mod open;
mod pd;
mod port;
mod waiting;

pub(crate) use claim::DeviceId;
pub use control::reset;
pub(crate) use events::EVENT_DEPTH;
pub use events::{Event, EventQueue, QpErrorKind};
pub use info::{Counters, Info, Mode, Objects, Traffic};
pub use open::{Closing, DeviceOptions, Opening};
pub use pd::Pd;
pub use port::Port;

use crate::abi::command::CommonOpcode;
use crate::address::AddressBook;
use crate::doorbell::DoorbellMap;
use crate::lifecycle::{Command, Context, Job, Numbers, Object, Pending, Reply, Resource};
use crate::{Error, Machine, Result};
use alloc::{collections::VecDeque, sync::Arc, vec::Vec};
use control::Adapter;
use core::cell::RefCell;
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;
use event_log::EventLog;

/// The least MTU of an IPv4 link, and the most that its length field allows.
const MTU_RANGE: core::ops::RangeInclusive<u32> = 68..=65_535;

/// One erdma function, from start to reset.
///
/// It belongs to one core, which calls [`step`](Self::step) from time to time. The objects that
/// it creates work on any core without it. Nothing blocks but [`open`](Self::open),
/// [`wait`](Self::wait), [`close`](Self::close) and dropping it, and those have deadlines.
/// [`begin_open`](Self::begin_open) and [`begin_close`](Self::begin_close) do without waiting.
///
/// ```
/// # use erdma::{Access, CqOptions, Device, DeviceOptions, Machine, Memory, QpOptions};
/// # fn example(machine: impl Machine) -> erdma::Result<()> {
/// let mut device = Device::open(machine, DeviceOptions::default())?;
/// let pd = device.create_pd()?;
/// let cq = device.wait(device.create_cq(CqOptions::new(1024)))?;
/// let qp = device.wait(device.create_qp(&pd, cq.handle(), QpOptions::new(256, 64)))?;
/// let memory = Memory::allocate(device.machine(), 1 << 20)?;
/// let region = device.wait(device.register(&pd, &memory, .., Access::LOCAL_WRITE))?;
/// # Ok(()) }
/// ```
pub struct Device<M: Machine> {
    adapter: Adapter<M>,
    info: Info,
    pub(crate) doorbells: DoorbellMap,
    pub(crate) qp_numbers: Numbers,
    /// Only the number 1, and only in RoCEv2 mode.
    pub(crate) gsi_number: Numbers,
    pub(crate) address_book: AddressBook,
    pub(crate) cq_numbers: Numbers,
    pub(crate) region_numbers: Numbers,
    pd_numbers: Numbers,
    event_queues: Vec<Option<EventQueue<M>>>,
    event_log: EventLog,
    /// Callers of `destroy`, by deadline.
    watchers: RefCell<VecDeque<(Duration, Reply)>>,
    /// Zero until one is set.
    mtu: Arc<AtomicU32>,
    link_is_up: bool,
    pub(crate) batches_receives: bool,
}

impl<M: Machine> Device<M> {
    /// The machine that the device was opened on.
    pub fn machine(&self) -> &M {
        &self.adapter.machine
    }

    /// What the adapter is and offers.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// How many objects hold a number. Dropped ones count until the number can be reused.
    pub fn objects(&self) -> Objects {
        Objects {
            qps: self.qp_numbers.in_use() + self.gsi_number.in_use(),
            address_handles: self.address_book.numbers.in_use(),
            cqs: self.cq_numbers.in_use(),
            regions: self.region_numbers.in_use(),
            pds: self.pd_numbers.in_use(),
        }
    }

    /// Collects the adapter's answers, sends waiting commands and enforces deadlines.
    pub fn step(&mut self) {
        self.adapter.step();
        let watchers = self.watchers.get_mut();
        while let Some((deadline, reply)) = watchers.front() {
            if reply.get().is_none() && self.adapter.machine.now() < *deadline {
                break;
            }
            reply.send(Err(Error::Timeout("the object's other users to go")));
            watchers.pop_front();
        }
    }

    /// Whether commands are waiting or under way, so that [`step`](Self::step) is due soon.
    pub fn is_busy(&self) -> bool {
        self.adapter.is_busy() || !self.watchers.borrow().is_empty()
    }

    /// The adapter's first refusal to destroy an object, even one that was only dropped. That
    /// object's memory is held until the device is closed.
    pub fn refused_destroy(&self) -> Option<Error> {
        self.adapter.refused_destroy()
    }

    /// Steps until `pending`, which must come from this device, has an outcome.
    pub fn wait<T>(&mut self, mut pending: Pending<T>) -> Result<T> {
        loop {
            self.step();
            if let Some(outcome) = pending.poll() {
                return outcome;
            }
            if !self.is_busy() {
                return Err(Error::Invalid("the operation belongs to another device"));
            }
        }
    }

    /// Drops a QP, CQ, region or address handle, and tells when the adapter has let go of it.
    ///
    /// From then on the adapter touches none of its memory and writes no completion for it. A CQ
    /// goes only after its QPs and handles, and a fast region only after each registration of a
    /// safe mapping is retired or its QP is destroyed. If this fails, the adapter may still use
    /// the memory, which the driver then holds until [`close`](Self::close).
    pub fn destroy(&self, resource: impl Resource) -> Pending<()> {
        self.watch(resource.object())
    }

    /// Gives the pages of [`DeviceOptions::extended_doorbells`] back to the adapter, which has few.
    ///
    /// Queues that are created from now on ring at the common addresses. The pages go once the
    /// earlier queues have been destroyed, even if the result has timed out by then.
    pub fn free_doorbell_pages(&mut self) -> Pending<()> {
        let pages = core::mem::take(&mut self.doorbells).object;
        let pages = pages.ok_or(Error::Invalid(
            "the device has no doorbell pages of its own",
        ));
        Pending::start(|| Ok(self.watch(&*pages?)))
    }

    /// Tells when the adapter has destroyed `object`.
    fn watch(&self, object: &Object) -> Pending<()> {
        let (pending, reply) = Pending::new(|_| Ok(()));
        object.watch(reply.clone());
        // One time-out for the commands that come first, and one for its own.
        let patience = self.adapter.timeout().saturating_mul(2);
        let deadline = self.machine().now().saturating_add(patience);
        self.watchers.borrow_mut().push_back((deadline, reply));
        pending
    }

    /// The next asynchronous event, if any.
    pub fn poll_event(&mut self) -> Option<Event> {
        (self.event_log).next_for_caller(|| self.adapter.poll_event())
    }

    /// The same for an endpoint. The event is still there for [`poll_event`](Self::poll_event).
    pub(crate) fn observe_event(&mut self) -> Option<Event> {
        (self.event_log).next_for_endpoint(|| self.adapter.poll_event())
    }

    pub(crate) fn is_unresponsive(&self) -> bool {
        self.adapter.is_unresponsive()
    }

    /// Takes completion event queue `number`, counted from 1, if it exists and is still here.
    pub fn take_event_queue(&mut self, number: u8) -> Option<EventQueue<M>> {
        let index = usize::from(number).checked_sub(1)?;
        self.event_queues.get_mut(index)?.take()
    }

    /// Tells the adapter the MTU, in bytes of IP packet, of its partner network card.
    pub fn set_mtu(&self, mtu: u32) -> Pending<()> {
        Pending::start(|| {
            if !MTU_RANGE.contains(&mtu) {
                return Err(Error::Invalid("the MTU must be from 68 to 65535"));
            }
            let (pending, reply) = Pending::new(|_| Ok(()));
            let current = self.mtu.clone();
            let command = Command::common(CommonOpcode::ConfigureMtu, mtu);
            self.context().submit(Job::new(command, (), move |outcome| {
                if outcome.is_ok() {
                    current.store(mtu, Ordering::Relaxed);
                }
                reply.send(outcome);
            }));
            Ok(pending)
        })
    }

    /// The last MTU that the adapter accepted.
    pub fn mtu(&self) -> Option<u32> {
        Some(self.mtu.load(Ordering::Relaxed)).filter(|&mtu| mtu != 0)
    }

    pub(crate) fn id(&self) -> DeviceId {
        self.adapter.claim.device
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.adapter.context
    }

    /// Checks that an object with `context` was made here.
    pub(crate) fn check_own(&self, context: &Arc<Context>) -> Result<()> {
        let own = Arc::ptr_eq(context, self.context()).then_some(());
        own.ok_or(Error::Invalid("the object belongs to another device"))
    }
}
