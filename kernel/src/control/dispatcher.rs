//! The target, and the control core's line to each poll group and each connection.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt::Display;
use core::net::IpAddr;

use erdma::Machine;
use nvmf::{QueueId, QueuePlan, Target, Transport};

use crate::bdev::Gauges;
use crate::channel::Channel;
use crate::message::{Event, Message, QueueMessage};

/// The memory that the target charges for a connection, apart from its own records.
pub(super) fn footprint(plan: &QueuePlan) -> u64 {
    // A QP's smallest rings and its first keys, or a socket's smallest buffers.
    let connection = match plan.transport {
        Transport::Rdma => 24 << 10,
        Transport::Tcp => 40 << 10,
    };
    // For each entry: its command, its state, its part of the rings and a message about it.
    const ENTRY_BYTES: u32 = 704;
    connection + u64::from(plan.depth) * u64::from(ENTRY_BYTES + plan.in_capsule_bytes)
}

/// The control core's handle to one poll group.
pub(crate) struct GroupHandle<M: Machine> {
    pub channel: Channel<Message<M>, Event<M>>,
    /// The queues that it has been given, or is about to be.
    pub load: usize,
    pub gauges: Arc<Gauges>,
    /// Where in the channel's backlog each queue's last binding is.
    bindings: BTreeMap<QueueId, u64>,
}

impl<M: Machine> GroupHandle<M> {
    pub fn new(channel: Channel<Message<M>, Event<M>>, gauges: Arc<Gauges>) -> Self {
        Self {
            channel,
            load: 0,
            gauges,
            bindings: BTreeMap::new(),
        }
    }

    /// One command can bind all of its controller's queues anew, and faster than a group takes
    /// messages. So a binding replaces an unsent one, unless something between may depend on that.
    fn send(&mut self, message: Message<M>) {
        match message {
            Message::Queue(id, QueueMessage::Bind(_)) => {
                let place = self.bindings.remove(&id);
                let place = match place.and_then(|it| self.channel.unsent(it)) {
                    Some(older) => {
                        *older = message;
                        place
                    }
                    None => {
                        self.channel.send(message);
                        self.channel.last_place()
                    }
                };
                return self.bindings.extend(place.map(|it| (id, it)));
            }
            Message::Open(id, _) => _ = self.bindings.remove(&id),
            Message::SetVolume(..) | Message::Task(..) => self.bindings.clear(),
            _ => {}
        }
        self.channel.send(message);
    }
}

pub(crate) struct Dispatcher<M: Machine> {
    pub target: Target,
    /// The groups for I/O queues, and last the one for admin queues.
    pub groups: Vec<GroupHandle<M>>,
    /// With the index of its group.
    connections: BTreeMap<QueueId, (QueuePlan, usize)>,
    /// The ids that have been given back.
    unused_ids: BTreeSet<QueueId>,
    /// False on the way down.
    pub is_open: bool,
}

impl<M: Machine> Dispatcher<M> {
    pub fn new(target: Target, groups: Vec<GroupHandle<M>>) -> Self {
        let (connections, unused_ids) = Default::default();
        Self {
            target,
            groups,
            connections,
            unused_ids,
            is_open: true,
        }
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// The groups for I/O queues. Their number is the admin group's index.
    #[inline]
    pub fn io_groups(&self) -> &[GroupHandle<M>] {
        &self.groups[..self.groups.len() - 1]
    }

    /// The lowest unused id, which keeps the groups' tables short. The target limits how many are
    /// in use.
    pub fn free_id(&self) -> Option<QueueId> {
        let next = QueueId(self.connections.len() as u16);
        self.is_open
            .then(|| self.unused_ids.first().copied().unwrap_or(next))
    }

    /// Records a connection that the target has admitted, and gives the index of its group. That is
    /// the one that the card has `steered` it to, unless that has far more than its share.
    pub fn enter(&mut self, id: QueueId, plan: QueuePlan, steered: Option<usize>) -> usize {
        const HEAD_START: usize = 2;
        let admin = self.io_groups().len();
        let handicap = |group| HEAD_START * usize::from(steered != Some(group));
        let least_loaded =
            (0..admin).min_by_key(|&group| self.groups[group].load + handicap(group));
        let group = least_loaded.filter(|_| plan.queue_id != 0).unwrap_or(admin);
        self.groups[group].load += 1;
        self.connections.insert(id, (plan, group));
        self.unused_ids.remove(&id);
        group
    }

    pub fn plan(&self, id: QueueId) -> Option<QueuePlan> {
        self.connections.get(&id).map(|it| it.0)
    }

    /// Nothing holds anything of the connection any more.
    pub fn forget(&mut self, id: QueueId) {
        if let Some((_, group)) = self.connections.remove(&id) {
            self.groups[group].load -= 1;
            self.unused_ids.insert(id);
            self.target.queue_closed(id);
        }
    }

    pub fn send(&mut self, group: usize, message: Message<M>) {
        self.groups[group].send(message);
    }

    /// Sends a message to the group that has the queue.
    pub fn send_for(&mut self, id: QueueId, message: Message<M>) {
        if let Some(&(_, group)) = self.connections.get(&id) {
            self.send(group, message);
        }
    }

    pub fn warn_of_refusal(&mut self, peer: IpAddr, why: impl Display) {
        (self.target).warn_of_connection(format_args!("refused a connection from {peer}: {why}"));
    }

    pub fn warn_of_drop(&mut self, peer: IpAddr, why: impl Display) {
        (self.target).warn_of_connection(format_args!("dropped a connection from {peer}: {why}"));
    }
}
