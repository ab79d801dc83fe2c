//! A connection's life on the control core, as far as it is the same for every transport.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::fmt::Display;
use core::net::Ipv4Addr;

use erdma::cm::ConnectionId;
use erdma::{Error, Fault, Machine};
use nvmf::{QueueId, QueuePlan, Transport};

use super::rdma::Verbs;
use super::{Card, Control, State};
use crate::drive::DriveQueue;
use crate::link::Link;
use crate::message::{Order, QueueOrder};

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

pub(super) struct Connection<M> {
    pub plan: QueuePlan,
    pub worker: usize,
    /// `None` over TCP.
    pub verbs: Option<Verbs<M>>,
}

pub(super) struct Connections<M> {
    pub by_id: BTreeMap<QueueId, Connection<M>>,
    pub by_cm: BTreeMap<ConnectionId, QueueId>,
    /// Those that wait for the adapter.
    pub pending: Vec<QueueId>,
    /// The ids that have been given back.
    unused_ids: BTreeSet<QueueId>,
}

impl<M> Connections<M> {
    pub fn new() -> Self {
        Self {
            by_id: BTreeMap::new(),
            by_cm: BTreeMap::new(),
            pending: Vec::new(),
            unused_ids: BTreeSet::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// The lowest unused id, which keeps the workers' tables short. The target limits how many
    /// are in use.
    pub(super) fn free_id(&self) -> Option<QueueId> {
        let next = QueueId(self.connections.count() as u16);
        let id = self.connections.unused_ids.first().copied().unwrap_or(next);
        (self.state == State::Running).then_some(id)
    }

    /// Records a connection that the target has admitted, and gives the index of its worker.
    pub(super) fn enter(&mut self, id: QueueId, plan: QueuePlan, verbs: Option<Verbs<M>>) -> usize {
        let admin = self.admin_worker();
        let least_loaded = (0..admin).min_by_key(|&worker| self.workers[worker].load);
        let worker = least_loaded.filter(|_| plan.queue_id != 0).unwrap_or(admin);
        self.workers[worker].load += 1;
        let connection = Connection {
            plan,
            worker,
            verbs,
        };
        self.connections.by_id.insert(id, connection);
        self.connections.unused_ids.remove(&id);
        worker
    }

    pub(super) fn warn_of_refusal(&mut self, peer: Ipv4Addr, why: impl Display) {
        (self.target).warn_of_connection(format_args!("refused a connection from {peer}: {why}"));
    }

    pub(super) fn warn_of_drop(&mut self, peer: Ipv4Addr, why: impl Display) {
        (self.target).warn_of_connection(format_args!("dropped a connection from {peer}: {why}"));
    }

    pub(super) fn order_queue(&mut self, id: QueueId, order: QueueOrder) {
        self.order_worker_of(id, Order::Queue(id, order));
    }

    pub(super) fn order_worker_of(&mut self, id: QueueId, order: Order<M>) {
        if let Some(connection) = self.connections.by_id.get(&id) {
            self.workers[connection.worker].channel.send(order);
        }
    }

    /// Carries out the target's decision to end a connection.
    pub(super) fn close(&mut self, id: QueueId) {
        match self.connections.by_id.get(&id).map(|it| &it.verbs) {
            Some(Some(_)) => self.close_verbs(id),
            Some(None) => {
                self.network.streams().close(id);
                self.order_worker_of(id, Order::Stop(id));
            }
            None => {}
        }
    }

    pub(super) fn on_stopped(&mut self, id: QueueId, link: Link<M>) {
        // A host that disconnects leaves work behind that fails in one of these two ways.
        if let Some(fault) = link.fault()
            && !matches!(fault, Error::Work(Fault::Flushed | Fault::RetriesExceeded))
        {
            self.warn_of_drop(link.plan().peer, fault);
        }
        match link {
            Link::Rdma(link) => self.destroy_verbs(id, link),
            Link::Tcp(_) => {
                self.network.streams().close(id);
                self.order_worker_of(id, Order::Release(id));
            }
        }
        self.target.queue_stopped(id);
    }

    /// Nothing holds anything of the connection any more.
    pub(super) fn forget(&mut self, id: QueueId) {
        if let Some(Connection { worker, verbs, .. }) = self.connections.by_id.remove(&id) {
            if let Some(verbs) = &verbs {
                self.connections.by_cm.remove(&verbs.cm);
            }
            self.workers[worker].remove_queue(verbs.and_then(|it| it.cq));
            self.connections.unused_ids.insert(id);
            self.target.queue_closed(id);
        }
    }
}
