//! A connection's life on the control core, as far as it is the same for every transport.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt::Display;
use core::net::Ipv4Addr;

use erdma::cm::ConnectionId;
use erdma::{Error, Fault, Machine};
use nvmf::{QueueId, QueuePlan};

use super::rdma::Verbs;
use super::{Card, Control, State};
use crate::drive::DriveQueue;
use crate::link::Link;
use crate::message::{Order, QueueOrder};

/// The most connections at once, in all and from one address.
const MAX_CONNECTIONS: u16 = 2048;
const MAX_CONNECTIONS_PER_HOST: usize = 1280;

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
}

impl<M> Connections<M> {
    pub fn new() -> Self {
        Self {
            by_id: BTreeMap::new(),
            by_cm: BTreeMap::new(),
            pending: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// The lowest unused id, which keeps the workers' tables short, if `peer` may have one.
    pub(super) fn free_id(&self, peer: Ipv4Addr) -> Option<QueueId> {
        let by_id = &self.connections.by_id;
        let of_host = by_id.values().filter(|it| it.plan.peer == peer).count();
        let in_a_row = (by_id.keys().zip(0..)).take_while(|(id, index)| id.0 == *index);
        let id = in_a_row.count() as u16;
        let has_room = id < MAX_CONNECTIONS && of_host < MAX_CONNECTIONS_PER_HOST;
        (has_room && self.state == State::Running).then_some(QueueId(id))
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
        worker
    }

    pub(super) fn warn_of_refusal(&mut self, peer: Ipv4Addr, why: impl Display) {
        (self.target).warn(format_args!("refused a connection from {peer}: {why}"));
    }

    pub(super) fn warn_of_drop(&mut self, peer: Ipv4Addr, why: impl Display) {
        (self.target).warn(format_args!("dropped a connection from {peer}: {why}"));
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
            self.target.queue_closed(id);
        }
    }
}
