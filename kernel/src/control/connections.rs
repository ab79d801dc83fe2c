//! A connection's life on the control core: request, set-up, hand-over to a worker, teardown.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::mem;
use core::net::Ipv4Addr;

use erdma::cm::{self, ConnectionId};
use erdma::{Error, Fault, Machine, Pd, QpHandle};
use nvmf::wire::{RdmaAccept, RdmaReject};
use nvmf::{QueueId, QueuePlan};
use zerocopy::IntoBytes;

use super::{Card, Control, State};
use crate::drive::DriveQueue;
use crate::message::{Order, QueueOrder};
use crate::rdma::{Link, NewKeys, Setup, Teardown};

/// The most connections at once, in all and from one address.
const MAX_CONNECTIONS: u16 = 2048;
const MAX_CONNECTIONS_PER_HOST: usize = 1280;

enum Stage<M> {
    AwaitingCq,
    Creating(Box<Setup<M>>),
    /// A worker has the link. The adapter may be making more keys for it.
    Working(QpHandle, Option<NewKeys>),
    /// The worker has given the link back, and the adapter is destroying it.
    Destroying(Teardown),
    /// The adapter failed to destroy it, and may use its buffers until it has been reset.
    AwaitingReset { _held: Option<Teardown> },
    /// Drives may still hold its commands.
    Draining,
}

struct Connection<M> {
    cm: ConnectionId,
    plan: QueuePlan,
    worker: usize,
    /// Its own, so that a host's adapter can reach no key of another connection.
    pd: Pd,
    cq: Option<u32>,
    keys: usize,
    stage: Stage<M>,
}

pub(super) struct Connections<M> {
    by_id: BTreeMap<QueueId, Connection<M>>,
    by_cm: BTreeMap<ConnectionId, QueueId>,
    /// Those that wait for the adapter.
    pending: Vec<QueueId>,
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

    /// Whether no worker has a link, and none is about to get one.
    pub fn have_all_stopped(&self) -> bool {
        use Stage::{AwaitingReset, Destroying, Draining};
        (self.by_id.values()).all(|it| matches!(it.stage, Destroying(_) | AwaitingReset { .. } | Draining))
    }

    /// The lowest unused id, which keeps the workers' tables short.
    fn free_id(&self, peer: Ipv4Addr) -> Option<QueueId> {
        let of_host = self
            .by_id
            .values()
            .filter(|connection| connection.plan.peer == peer)
            .count();
        let in_a_row = self
            .by_id
            .keys()
            .zip(0..)
            .take_while(|(id, index)| id.0 == *index)
            .count();
        let id = in_a_row as u16;
        (id < MAX_CONNECTIONS && of_host < MAX_CONNECTIONS_PER_HOST).then_some(QueueId(id))
    }

    fn watch(&mut self, id: QueueId) {
        if !self.pending.contains(&id) {
            self.pending.push(id);
        }
    }
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    pub(super) fn on_network_event(&mut self, event: cm::Event) {
        match event {
            cm::Event::Request {
                id,
                peer,
                private_data,
                ..
            } => {
                if let Err(reason) = self.admit(id, *peer.ip(), &private_data) {
                    self.target.warn(format_args!(
                        "refused a connection from {}: {reason}",
                        peer.ip()
                    ));
                    self.network.manager().reject(id, &reason.to_bytes()).ok();
                }
            }
            cm::Event::Disconnected { id, .. } => {
                if let Some(&queue) = self.connections.by_cm.get(&id) {
                    self.target.close_queue(queue);
                }
            }
            _ => {}
        }
    }

    fn admit(&mut self, cm: ConnectionId, peer: Ipv4Addr, data: &[u8]) -> Result<(), RdmaReject> {
        let id = self
            .connections
            .free_id(peer)
            .filter(|_| self.state == State::Running && self.recovery.is_none());
        let id = id.ok_or(RdmaReject::NoResources)?;
        let pd = self
            .device
            .as_ref()
            .and_then(|device| device.create_pd().ok());
        let pd = pd.ok_or(RdmaReject::NoResources)?;
        let plan = self.target.admit(id, peer, data)?;
        let admin = self.admin_worker();
        let least_loaded = (0..admin).min_by_key(|&worker| self.workers[worker].load);
        let worker = least_loaded.filter(|_| plan.queue_id != 0).unwrap_or(admin);
        self.workers[worker].load += 1;
        let (keys, stage) = (NewKeys::FIRST, Stage::AwaitingCq);
        self.connections.by_id.insert(
            id,
            Connection {
                cm,
                plan,
                worker,
                pd,
                cq: None,
                keys,
                stage,
            },
        );
        self.connections.by_cm.insert(cm, id);
        self.connections.watch(id);
        Ok(())
    }

    /// Moves on each connection that waits for the adapter. Returns whether any does.
    pub(super) fn advance_connections(&mut self) -> bool {
        let pending = mem::take(&mut self.connections.pending);
        for &id in &pending {
            match self.advance(id) {
                Ok(true) => self.connections.pending.push(id),
                Ok(false) => {}
                Err(error) => self.refuse(id, error),
            }
        }
        !pending.is_empty()
    }

    /// Returns whether the connection still waits. Only one that no worker has can fail.
    fn advance(&mut self, id: QueueId) -> erdma::Result<bool> {
        let (Some(connection), Some(device)) = (self.connections.by_id.get_mut(&id), &self.device)
        else {
            return Ok(false);
        };
        let worker = &mut self.workers[connection.worker];
        match &mut connection.stage {
            Stage::AwaitingCq => {
                let entries = Setup::<M>::cq_entries(&connection.plan);
                if let Some(cq) = worker.join_cq(device, entries)? {
                    connection.cq = Some(cq.number());
                    let setup = Setup::start(device, &connection.pd, &cq, connection.plan)?;
                    connection.stage = Stage::Creating(Box::new(setup));
                }
                Ok(true)
            }
            Stage::Creating(setup) => {
                if setup.has_ended()
                    && let Stage::Creating(setup) =
                        mem::replace(&mut connection.stage, Stage::AwaitingCq)
                {
                    let parts = setup.finish()?;
                    connection.stage = Stage::Working(parts.0.handle().clone(), None);
                    worker.channel.send(Order::Open(id, Box::new(parts)));
                    return Ok(false);
                }
                Ok(true)
            }
            Stage::Working(_, new_keys) => {
                if let Some(made) = new_keys.take_if(|keys| keys.has_ended()) {
                    let keys: Vec<_> = made.into_keys().flatten().collect();
                    connection.keys += keys.len();
                    worker
                        .channel
                        .send(Order::Queue(id, QueueOrder::AddKeys(keys)));
                }
                Ok(new_keys.is_some())
            }
            Stage::Destroying(teardown) => match teardown.advance(device) {
                Ok(false) => Ok(true),
                Ok(true) => {
                    connection.stage = Stage::Draining;
                    worker.channel.send(Order::Release(id));
                    Ok(false)
                }
                Err(error) => {
                    if let Stage::Destroying(held) = mem::replace(&mut connection.stage, Stage::Draining) {
                        connection.stage = Stage::AwaitingReset { _held: Some(held) };
                    }
                    self.on_adapter_failure(error);
                    Ok(false)
                }
            },
            Stage::AwaitingReset { .. } | Stage::Draining => Ok(false),
        }
    }

    fn refuse(&mut self, id: QueueId, error: Error) {
        if let Some(connection) = self.connections.by_id.get(&id) {
            self.target.warn(format_args!(
                "refused a connection from {}: {error}",
                connection.plan.peer
            ));
            self.network
                .manager()
                .reject(connection.cm, &RdmaReject::NoResources.to_bytes())
                .ok();
        }
        self.forget(id);
    }

    /// Accepts only now, so that no command can arrive before the worker knows its queue.
    pub(super) fn on_opened(&mut self, id: QueueId) {
        if let Some(Connection {
            cm,
            plan,
            stage: Stage::Working(qp, _),
            ..
        }) = self.connections.by_id.get(&id)
            && self
                .network
                .manager()
                .accept(*cm, qp, RdmaAccept::new(plan.depth).as_bytes())
                .is_err()
        {
            self.target.close_queue(id);
        }
    }

    pub(super) fn make_keys(&mut self, id: QueueId) {
        if let Some(Connection {
            pd,
            keys,
            stage: Stage::Working(_, new_keys),
            ..
        }) = self.connections.by_id.get_mut(&id)
            && let Some(device) = &self.device
        {
            // Extra keys are never given back, so half of all are kept for later connections.
            let half = device.info().max_regions as usize / 2;
            let spare = half.saturating_sub(device.objects().regions);
            let count = (*keys).min(NewKeys::MOST - *keys).min(spare);
            *new_keys = Some(NewKeys::start(device, pd, count));
            self.connections.watch(id);
        }
    }

    pub(super) fn order_queue(&mut self, id: QueueId, order: QueueOrder) {
        if let Some(connection) = self.connections.by_id.get(&id) {
            self.workers[connection.worker]
                .channel
                .send(Order::Queue(id, order));
        }
    }

    /// Carries out the target's decision to end a connection.
    pub(super) fn close(&mut self, id: QueueId) {
        let Some(connection) = self.connections.by_id.get(&id) else {
            return;
        };
        self.network.manager().disconnect(connection.cm);
        match connection.stage {
            Stage::AwaitingCq | Stage::Creating(_) => self.forget(id),
            Stage::Working(..) => self.workers[connection.worker]
                .channel
                .send(Order::Stop(id)),
            Stage::Destroying(_) | Stage::AwaitingReset { .. } | Stage::Draining => {}
        }
    }

    pub(super) fn on_stopped(&mut self, id: QueueId, link: Link<M>) {
        let Some(connection) = self.connections.by_id.get_mut(&id) else {
            return;
        };
        // A host that disconnects leaves work behind that fails in one of these two ways.
        if let Some(fault) = link.fault()
            && !matches!(fault, Error::Work(Fault::Flushed | Fault::RetriesExceeded))
        {
            self.target.warn(format_args!(
                "dropped a connection from {}: {fault}",
                connection.plan.peer
            ));
        }
        self.network.manager().disconnect(connection.cm);
        let destroying = self.device.as_ref().map(|device| link.destroy(device));
        connection.stage = destroying.map_or(Stage::AwaitingReset { _held: None }, Stage::Destroying);
        self.connections.watch(id);
        self.target.queue_stopped(id);
    }

    /// The adapter has let go of everything.
    pub(super) fn release_after_reset(&mut self) {
        for (&id, connection) in &mut self.connections.by_id {
            connection.cq = None;
            if !matches!(
                mem::replace(&mut connection.stage, Stage::Draining),
                Stage::Draining
            ) {
                self.workers[connection.worker]
                    .channel
                    .send(Order::Release(id));
            }
        }
        self.workers.iter_mut().for_each(super::Peer::drop_cqs);
    }

    /// Nothing holds anything of the connection any more.
    pub(super) fn forget(&mut self, id: QueueId) {
        if let Some(connection) = self.connections.by_id.remove(&id) {
            self.connections.by_cm.remove(&connection.cm);
            self.workers[connection.worker].remove_queue(connection.cq);
            self.target.queue_closed(id);
        }
    }

    pub(super) fn on_adapter_event(&mut self, event: erdma::Event) {
        let is_hit = |connection: &Connection<M>| match (event, &connection.stage) {
            (erdma::Event::QpError { qp_number, .. }, Stage::Working(qp, _)) => {
                qp.number() == qp_number
            }
            (erdma::Event::CqError { cq_number, .. }, _) => connection.cq == Some(cq_number),
            _ => false,
        };
        for (&id, connection) in self.connections.by_id.iter().filter(|(_, c)| is_hit(c)) {
            self.target.warn(format_args!(
                "dropped a connection from {}: {event:?}",
                connection.plan.peer
            ));
            self.target.close_queue(id);
        }
        match event {
            erdma::Event::CqError { cq_number, .. } => {
                (self.workers.iter_mut()).for_each(|worker| worker.retire_cq(cq_number));
            }
            erdma::Event::Unresponsive => self.on_adapter_failure(Error::Unresponsive),
            _ => {}
        }
    }
}
