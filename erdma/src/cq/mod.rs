//! Completion queues.

mod position;
mod room;

pub(crate) use position::{CqId, Position};
pub(crate) use room::Reservation;

use crate::abi::command::{CqMtt, CqShape, CreateCq, RdmaOpcode};
use crate::abi::completion::Cqe;
use crate::abi::doorbell::CqDoorbell;
use crate::abi::limits::{MAX_CQ_PAGE_SHIFT, MAX_INLINE_CQ_PAGES, MIN_PAGE_SHIFT};
use crate::abi::roce::DatagramSource;
use crate::doorbell::Doorbell;
use crate::lifecycle::{Command, Number, Object, Sealed};
use crate::memory::mtt::{RingPages, halves};
use crate::memory::ring::{CqeInbox, Ring};
use crate::{Completion, Device, Error, Machine, Memory, Pending, Resource, Result, Sender};
use alloc::sync::Arc;
use room::Room;

/// A doorbell has two bits for the count of events taken.
pub(crate) const EVENT_COUNT_MASK: u8 = 0b11;

/// How to create a [`Cq`].
#[derive(Debug)]
pub struct CqOptions {
    entries: usize,
    event_queue: u8,
    memory: Option<Memory>,
}

impl CqOptions {
    /// A CQ of at least `entries`. Each QP takes [`QpOptions::cq_entries`] of them.
    ///
    /// [`QpOptions::cq_entries`]: crate::QpOptions::cq_entries
    pub fn new(entries: usize) -> Self {
        Self {
            entries,
            event_queue: 1,
            memory: None,
        }
    }

    /// Sends the CQ's events to this [`EventQueue`](crate::EventQueue) in place of the first.
    #[must_use]
    pub fn event_queue(mut self, number: u8) -> Self {
        self.event_queue = number;
        self
    }

    /// Puts the ring, of 32 bytes an entry, in `memory`, which no region may cover.
    ///
    /// Adjacent frames, as from [`Memory::allocate_runs`], make large pages of up to 32 MiB.
    #[must_use]
    pub fn memory(mut self, memory: Memory) -> Self {
        self.memory = Some(memory);
        self
    }
}

/// Which completion fires an armed CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notify {
    /// Any.
    Next,
    /// A receive that the sender marked solicited, or a failure.
    Solicited,
}

/// Names a CQ when a QP is created, while the [`Cq`] itself is on another core.
///
/// The CQ stays on the adapter as long as a handle or a QP of it exists.
#[derive(Clone)]
pub struct CqHandle {
    pub(crate) object: Arc<Object>,
    room: Arc<Room>,
    number: u32,
    entries: usize,
}

impl CqHandle {
    /// The CQ's number on the adapter.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The entries in the ring.
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// The entries that no QP has reserved.
    ///
    /// A QP that is destroyed with work outstanding gives its share back only when the CQ has
    /// been polled past its last completion.
    pub fn room(&self) -> usize {
        self.room.free()
    }

    pub(crate) fn holds(&self, reservation: &Reservation) -> bool {
        reservation.is_in(&self.room)
    }

    pub(crate) fn reserve(&self, entries: usize, qp: &Arc<Number>) -> Result<Reservation> {
        self.room.reserve(entries, qp)
    }
}

/// A completion queue, which any number of QPs can share. It cannot overflow.
///
/// A destroyed QP's number is not reused while a completion with it could still be in the ring.
/// So a completion whose number matches no live QP can simply be dropped.
///
/// ```
/// # use erdma::{Cq, Machine, Qp};
/// fn reap<M: Machine>(cq: &mut Cq<M>, qps: &mut [Qp<M>]) -> erdma::Result<()> {
///     while let Some(completion) = cq.poll() {
///         if let Some(qp) = qps.iter_mut().find(|qp| qp.number() == completion.qp_number()) {
///             let token = qp.complete(&completion)?;
///             // `completion.status()` tells how the request with `token` went.
///         }
///     }
///     Ok(())
/// }
/// ```
pub struct Cq<M> {
    inbox: CqeInbox,
    id: CqId,
    handle: CqHandle,
    doorbell: Doorbell<M>,
    doorbell_count: u8,
    event_count: u8,
    page_shift: u8,
}

impl<M: Machine> Cq<M> {
    /// The CQ's number on the adapter.
    pub fn number(&self) -> u32 {
        self.handle.number
    }

    /// What QPs are created on.
    pub fn handle(&self) -> &CqHandle {
        &self.handle
    }

    /// The size of the pages that the adapter was given: see [`CqOptions::memory`].
    pub fn page_size(&self) -> usize {
        1 << self.page_shift
    }

    /// Takes the next completion, if any. Pass it to its QP's [`complete`](crate::Qp::complete).
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        self.pop()
            .map(|cqe| Completion::decode(cqe, self.position()))
    }

    /// The same, with the sender, which counts only for a receive on a datagram QP.
    pub fn poll_datagram(&mut self) -> Option<(Completion, Sender)> {
        let cqe = self.pop()?;
        let source = DatagramSource::from_bits(cqe.datagram.get());
        let sender = Sender {
            qp_number: source.qpn(),
            is_ipv6: source.ipv6(),
        };
        Some((Completion::decode(cqe, self.position()), sender))
    }

    #[inline(always)]
    pub(crate) fn position(&self) -> Position {
        Position {
            cq: self.id,
            polled: self.inbox.taken(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.inbox.is_empty()
    }

    pub(crate) fn remove_completions(&mut self, qp_number: u32) {
        self.inbox.remove(|words| {
            let cqe: Cqe = zerocopy::transmute!(words);
            cqe.qpn == qp_number
        });
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Cqe> {
        let room = &self.handle.room;
        let Some(words) = self.inbox.pop() else {
            if room.has_leftovers() {
                room.release_if(self.inbox.taken(), || self.inbox.is_empty());
            }
            return None;
        };
        if self.inbox.at_lap_start() && room.has_leftovers() {
            room.start_lap(self.inbox.taken());
        }
        Some(zerocopy::transmute!(words))
    }

    /// Asks for one event on the CQ's [`EventQueue`](crate::EventQueue).
    ///
    /// Poll once more after arming, for a completion that came just before.
    pub fn arm(&mut self, notify: Notify) {
        let value = CqDoorbell::new()
            .with_cqn(self.number())
            .with_consumer(self.inbox.consumer())
            .with_arm(true)
            .with_solicited_only(notify == Notify::Solicited)
            .with_event_count(self.event_count & EVENT_COUNT_MASK)
            .with_doorbell_count(self.doorbell_count);
        self.doorbell.ring(value.into_bits());
        self.doorbell_count = self.doorbell_count.wrapping_add(1);
    }

    /// Counts an event that named this CQ. Call it before arming again.
    pub fn acknowledge_event(&mut self) {
        self.event_count = self.event_count.wrapping_add(1);
    }
}

impl<M> Sealed for Cq<M> {
    fn object(&self) -> &Object {
        &self.handle.object
    }
}

impl<M> Resource for Cq<M> {}

impl<M: Machine> Device<M> {
    /// Creates a completion queue.
    pub fn create_cq(&self, options: CqOptions) -> Pending<Cq<M>> {
        Pending::start(|| self.start_cq(options))
    }

    fn start_cq(&self, options: CqOptions) -> Result<Pending<Cq<M>>> {
        let (machine, context) = (self.machine(), self.context());
        Error::check_limit("CQ entries", options.entries, self.info().max_cq_entries)?;
        if !(1..=self.info().event_queues).contains(&options.event_queue) {
            return Err(Error::Invalid("the device has no such event queue"));
        }
        let entries = options.entries.next_power_of_two();
        let number = self.cq_numbers.take()?;
        let cqn = number.value;
        let ring = Ring::new(machine, entries, options.memory)?;
        let pages = RingPages::new(machine, &ring, MAX_INLINE_CQ_PAGES, MAX_CQ_PAGE_SHIFT)?;
        let page_shift = pages.page_shift;
        let doorbell = Doorbell::new(machine, context, self.doorbells.cq(cqn))?;

        let (address_low, address_high) = halves(pages.mtt.addresses[0]);
        let body = CreateCq {
            shape: CqShape::new()
                .with_cqn(cqn)
                .with_page_shift(page_shift - MIN_PAGE_SHIFT)
                .with_log_depth(ring.log_depth()),
            address_low,
            address_high,
            mtt: CqMtt::new()
                .with_eqn(options.event_queue.into())
                .with_extended_doorbell(self.doorbells.is_extended())
                .with_level(pages.mtt.level())
                .with_page_count(pages.count),
            record: doorbell.record.bus(),
            first_page_offset: pages.offset,
            doorbell_page: self.doorbells.pages().cq(),
            ..CreateCq::default()
        };
        let held = (
            number,
            ring.backing(),
            pages,
            doorbell.record.clone(),
            self.doorbells.clone(),
        );
        let object = Object::new(context, Command::rdma(RdmaOpcode::DestroyCq, cqn), held);
        let create = Command::rdma(RdmaOpcode::CreateCq, body);
        let id = CqId::new();
        Ok(object.create(create, move |object, _| Cq {
            inbox: CqeInbox::new(ring),
            id,
            handle: CqHandle {
                object,
                room: Room::new(id, entries),
                number: cqn,
                entries,
            },
            doorbell,
            doorbell_count: 0,
            event_count: 0,
            page_shift,
        }))
    }
}
