//! A queue pair, as its poll group holds it: a connection, its settings, and a slot for each command.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use dma::Slots;
use erdma::Machine;
use nvmf::wire::Command;
use nvmf::{Binding, Namespace, QueueId, QueuePlan, Responder};

use crate::accounts::{Accounts, Owner};
use crate::fused::FirstHalf;
use crate::message::{Event, NewQueue, Tag};
use crate::request::{Request, State};
use crate::transport::{AnyConnection, Connection};

/// How long a host may leave a transfer unfinished, while it keeps another host waiting.
const STALL_LIMIT: Duration = Duration::from_secs(2);

/// Commands and their bytes in one word, so that counting a command is one addition. It is emptied
/// ten times a second, long before either part is full.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Moved(u64);

impl Moved {
    const COUNT_BITS: u32 = 24;

    #[inline(always)]
    pub fn add(&mut self, bytes: u32) {
        self.0 = (self.0).wrapping_add(u64::from(bytes) << Self::COUNT_BITS | 1);
    }

    pub fn commands(self) -> u64 {
        self.0 % (1 << Self::COUNT_BITS)
    }

    pub fn bytes(self) -> u64 {
        self.0 >> Self::COUNT_BITS
    }
}

/// The two parts are apart so that a request can change its queue pair.
pub(crate) struct Queue<M: Machine> {
    pub qpair: QueuePair<M>,
    /// By slot. A command keeps the receive buffer that it arrived in until its response, so a host
    /// cannot have more commands in the appliance than its queue is deep.
    pub requests: Box<[Request]>,
}

pub(crate) struct QueuePair<M: Machine> {
    pub id: QueueId,
    pub plan: QueuePlan,
    pub connection: AnyConnection<M>,
    pub slots: Slots<M>,
    pub responder: Responder,
    /// The namespaces as its host may use them. `Some` on an I/O queue that has seen Connect.
    pub view: Option<Arc<[Namespace]>>,
    pub write_cache: bool,
    pub host_name: u64,
    /// The reads and the writes that the control core has yet to hear of.
    pub moved: [Moved; 2],
    /// The first of its owner's accounts.
    pub account: u32,
    pub first_half: Option<FirstHalf>,
    /// The one command that may bring data for the control core now. That bounds the data's copies
    /// on the heap. It is charged to nobody, so that any host can connect.
    pub input: Option<u16>,
    pub awaiting_input: VecDeque<u16>,
    /// The slots that wait for the transport to fetch their data, and to send their reply.
    pub awaiting_fetch: VecDeque<u16>,
    pub awaiting_reply: VecDeque<u16>,
    /// Whether it is on the group's list of those to flush at the end of the turn.
    pub is_touched: bool,
    /// Once it has stopped, how many of its requests drives still hold.
    pub draining: usize,
    /// The number of the transfer that is being timed, and since when.
    watched: Option<(u64, Duration)>,
}

impl<M: Machine> Queue<M> {
    pub fn new(id: QueueId, new: NewQueue<M>, accounts: &mut Accounts) -> Self {
        let NewQueue {
            plan,
            connection,
            slots,
        } = new;
        let qpair = QueuePair {
            id,
            plan,
            connection,
            slots,
            responder: Responder::new(plan.queue_id),
            view: None,
            write_cache: true,
            host_name: 0,
            moved: Default::default(),
            account: accounts.open(Owner::Stranger(plan.origin())),
            first_half: None,
            input: None,
            awaiting_input: VecDeque::new(),
            awaiting_fetch: VecDeque::new(),
            awaiting_reply: VecDeque::new(),
            is_touched: false,
            draining: 0,
            watched: None,
        };
        let requests = (0..plan.depth).map(|_| Request::free()).collect();
        Self { qpair, requests }
    }

    #[inline]
    pub fn is_free(&self, slot: u16) -> bool {
        self.requests[usize::from(slot)].state == State::Free
    }
}

impl<M: Machine> QueuePair<M> {
    #[inline(always)]
    pub fn tag(&self, slot: u16) -> Tag {
        Tag {
            queue: self.id,
            slot,
        }
    }

    /// The submission queue entry (SQE) in `slot`. It stays there until the slot is answered.
    #[inline(always)]
    pub fn command(&self, slot: u16) -> Command {
        zerocopy::transmute!(self.slots.header(slot))
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        self.awaiting_input.len() | self.awaiting_fetch.len() | self.awaiting_reply.len() != 0
    }

    pub fn bind(&mut self, binding: Binding, accounts: &mut Accounts) {
        self.responder.bind(&binding);
        let owner = match binding.host {
            Binding::STRANGER => Owner::Stranger(self.plan.origin()),
            host => Owner::Host(host),
        };
        if accounts.owner(self.account) != owner {
            accounts.close(self.account);
            self.account = accounts.open(owner);
        }
        (self.view, self.write_cache) = (binding.namespaces, binding.write_cache);
        self.host_name = binding.host_name;
    }

    /// What to tell the control core of the reads and writes since the last call.
    pub fn take_moved(&mut self) -> Option<Event<M>> {
        let moved = core::mem::take(&mut self.moved);
        (moved != [Moved::default(); 2]).then_some(Event::Moved(self.host_name, moved))
    }

    /// Whether a transfer that was under way two seconds ago still is. Call it now and then.
    pub fn has_stalled(&mut self, now: Duration) -> bool {
        let under_way = self.connection.transfers();
        let earlier = self.watched.filter(|&(last, _)| last >= under_way.start);
        let newest = under_way.last().map(|last| (last, now));
        self.watched = newest.map(|newest| earlier.unwrap_or(newest));
        self.watched
            .is_some_and(|(_, since)| now >= since + STALL_LIMIT)
    }
}

/// A poll group's queues, by id.
pub(crate) struct Queues<M: Machine>(Vec<Option<Box<Queue<M>>>>);

impl<M: Machine> Queues<M> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    #[inline(always)]
    pub fn get(&mut self, id: QueueId) -> Option<&mut Queue<M>> {
        self.0.get_mut(usize::from(id.0))?.as_deref_mut()
    }

    pub fn insert(&mut self, queue: Queue<M>) -> &mut Queue<M> {
        let index = usize::from(queue.qpair.id.0);
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index].insert(Box::new(queue))
    }

    pub fn remove_if(
        &mut self,
        id: QueueId,
        is_done: impl FnOnce(&Queue<M>) -> bool,
    ) -> Option<Box<Queue<M>>> {
        self.0
            .get_mut(usize::from(id.0))?
            .take_if(|queue| is_done(queue))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queue<M>> {
        self.0.iter_mut().flatten().map(|queue| &mut **queue)
    }
}
