//! An RDMA connection on the control core: request, set-up, hand-over to a worker, teardown.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem;
use core::net::Ipv4Addr;

use erdma::cm::{self, ConnectionId};
use erdma::{Error, Machine, Pd, QpHandle};
use nvmf::QueueId;
use nvmf::wire::{RdmaAccept, RdmaReject};
use zerocopy::IntoBytes;

use super::connections::{Connection, Connections};
use super::{Card, Control};
use crate::drive::DriveQueue;
use crate::link::Link;
use crate::message::{Order, QueueOrder};
use crate::rdma::{self, NewKeys, Setup, Teardown};

enum Stage<M> {
    AwaitingCq,
    Creating(Box<Setup<M>>),
    /// A worker has the link. The adapter may be making more keys for it.
    Working(QpHandle, Option<NewKeys>),
    /// The worker has given the link back, and the adapter is destroying it.
    Destroying(Teardown),
    /// The adapter failed to destroy it, and may use its buffers until it has been reset.
    AwaitingReset {
        _held: Option<Teardown>,
    },
    /// Drives may still hold its commands.
    Draining,
}

/// What a connection has on the adapter.
pub(super) struct Verbs<M> {
    pub cm: ConnectionId,
    /// Its own, so that a host's adapter can reach no key of another connection.
    pd: Pd,
    pub cq: Option<u32>,
    keys: usize,
    most_keys: usize,
    stage: Stage<M>,
}

impl<M> Connections<M> {
    /// Whether no worker has a QP, and none is about to get one.
    pub fn have_left_adapter(&self) -> bool {
        use Stage::{AwaitingReset, Destroying, Draining};
        let mut all = self.by_id.values().filter_map(|it| it.verbs.as_ref());
        all.all(|it| matches!(it.stage, Destroying(_) | AwaitingReset { .. } | Draining))
    }

    fn verbs(&mut self, id: QueueId) -> Option<&mut Verbs<M>> {
        self.by_id.get_mut(&id)?.verbs.as_mut()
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
                read_depth,
                ..
            } => {
                if let Err(reason) = self.admit(id, *peer.ip(), &private_data, read_depth) {
                    self.warn_of_refusal(*peer.ip(), reason);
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

    fn admit(
        &mut self,
        cm: ConnectionId,
        peer: Ipv4Addr,
        data: &[u8],
        read_depth: usize,
    ) -> Result<(), RdmaReject> {
        let id = self.free_id().filter(|_| self.recovery.is_none());
        let id = id.ok_or(RdmaReject::NoResources)?;
        let pd = self.device.as_ref().and_then(|it| it.create_pd().ok());
        // A key has one RDMA READ in flight. A host that claims to serve none gets one.
        let most_keys = read_depth.clamp(1, NewKeys::MOST);
        let verbs = Verbs {
            cm,
            pd: pd.ok_or(RdmaReject::NoResources)?,
            cq: None,
            keys: NewKeys::FIRST.min(most_keys),
            most_keys,
            stage: Stage::AwaitingCq,
        };
        let plan = self.target.admit(id, peer, data)?;
        self.enter(id, plan, Some(verbs));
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
        let (
            Some(Connection {
                plan,
                worker,
                verbs: Some(verbs),
            }),
            Some(device),
        ) = (self.connections.by_id.get_mut(&id), &self.device)
        else {
            return Ok(false);
        };
        let worker = &mut self.workers[*worker];
        match &mut verbs.stage {
            Stage::AwaitingCq => {
                if let Some(cq) = worker.join_cq(device, Setup::<M>::cq_entries(plan))? {
                    verbs.cq = Some(cq.number());
                    let setup = Setup::start(device, &verbs.pd, &cq, *plan, verbs.keys)?;
                    verbs.stage = Stage::Creating(Box::new(setup));
                }
                Ok(true)
            }
            Stage::Creating(setup) => {
                if setup.has_ended()
                    && let Stage::Creating(setup) =
                        mem::replace(&mut verbs.stage, Stage::AwaitingCq)
                {
                    let (link, inbox) = setup.finish()?;
                    verbs.stage = Stage::Working(link.handle().clone(), None);
                    let parts = Box::new((Link::Rdma(link), inbox));
                    worker.channel.send(Order::Open(id, parts));
                    return Ok(false);
                }
                Ok(true)
            }
            Stage::Working(_, new_keys) => {
                if let Some(made) = new_keys.take_if(|keys| keys.has_ended()) {
                    let keys: Vec<_> = made.into_keys().flatten().collect();
                    verbs.keys += keys.len();
                    (worker.channel).send(Order::Queue(id, QueueOrder::AddKeys(keys)));
                }
                Ok(new_keys.is_some())
            }
            Stage::Destroying(teardown) => match teardown.advance(device) {
                Ok(false) => Ok(true),
                Ok(true) => {
                    verbs.stage = Stage::Draining;
                    worker.channel.send(Order::Release(id));
                    Ok(false)
                }
                Err(error) => {
                    if let Stage::Destroying(held) = mem::replace(&mut verbs.stage, Stage::Draining)
                    {
                        verbs.stage = Stage::AwaitingReset { _held: Some(held) };
                    }
                    self.on_adapter_failure(error);
                    Ok(false)
                }
            },
            Stage::AwaitingReset { .. } | Stage::Draining => Ok(false),
        }
    }

    fn refuse(&mut self, id: QueueId, error: Error) {
        if let Some(&Connection {
            plan,
            verbs: Some(Verbs { cm, .. }),
            ..
        }) = self.connections.by_id.get(&id)
        {
            self.warn_of_refusal(plan.peer, error);
            let reason = RdmaReject::NoResources.to_bytes();
            self.network.manager().reject(cm, &reason).ok();
        }
        self.forget(id);
    }

    /// Accepts only now, so that no command can arrive before the worker knows its queue.
    pub(super) fn on_opened(&mut self, id: QueueId) {
        if let Some(Connection {
            plan,
            verbs: Some(verbs),
            ..
        }) = self.connections.by_id.get(&id)
            && let Stage::Working(qp, _) = &verbs.stage
            && (self.network.manager())
                .accept(verbs.cm, qp, RdmaAccept::new(plan.depth).as_bytes())
                .is_err()
        {
            self.target.close_queue(id);
        }
    }

    pub(super) fn make_keys(&mut self, id: QueueId) {
        if let Some(Verbs {
            pd,
            keys,
            most_keys,
            stage: Stage::Working(_, new_keys),
            ..
        }) = self.connections.verbs(id)
            && let Some(device) = &self.device
        {
            // Extra keys are never given back, so half of all are kept for later connections.
            let half = device.info().max_regions as usize / 2;
            let spare = half.saturating_sub(device.objects().regions);
            let count = (*keys).min(*most_keys - *keys).min(spare);
            *new_keys = Some(NewKeys::start(device, pd, count));
            self.connections.watch(id);
        }
    }

    pub(super) fn close_verbs(&mut self, id: QueueId) {
        let Some(verbs) = self.connections.verbs(id) else {
            return;
        };
        self.network.manager().disconnect(verbs.cm);
        match verbs.stage {
            Stage::AwaitingCq | Stage::Creating(_) => self.forget(id),
            Stage::Working(..) => self.order_worker_of(id, Order::Stop(id)),
            Stage::Destroying(_) | Stage::AwaitingReset { .. } | Stage::Draining => {}
        }
    }

    pub(super) fn destroy_verbs(&mut self, id: QueueId, link: rdma::Link<M>) {
        if let Some(verbs) = self.connections.verbs(id) {
            self.network.manager().disconnect(verbs.cm);
            let destroying = self.device.as_ref().map(|device| link.destroy(device));
            verbs.stage =
                destroying.map_or(Stage::AwaitingReset { _held: None }, Stage::Destroying);
            self.connections.watch(id);
        }
    }

    /// The adapter has let go of everything.
    pub(super) fn release_after_reset(&mut self) {
        for (&id, connection) in &mut self.connections.by_id {
            let Some(verbs) = &mut connection.verbs else {
                continue;
            };
            verbs.cq = None;
            let stage = mem::replace(&mut verbs.stage, Stage::Draining);
            if !matches!(stage, Stage::Draining) {
                (self.workers[connection.worker].channel).send(Order::Release(id));
            }
        }
        self.workers.iter_mut().for_each(super::Peer::drop_cqs);
    }

    pub(super) fn on_adapter_event(&mut self, event: erdma::Event) {
        self.network.manager().notice(event);
        let is_hit = |verbs: &Verbs<M>| match (event, &verbs.stage) {
            (erdma::Event::QpError { qp_number, .. }, Stage::Working(qp, _)) => {
                qp.number() == qp_number
            }
            (erdma::Event::CqError { cq_number, .. }, _) => verbs.cq == Some(cq_number),
            _ => false,
        };
        let all = self.connections.by_id.iter();
        let hit = all.filter(|(_, it)| it.verbs.as_ref().is_some_and(is_hit));
        for (id, peer) in (hit.map(|(&id, it)| (id, it.plan.peer))).collect::<Vec<_>>() {
            self.warn_of_drop(peer, format_args!("{event:?}"));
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
