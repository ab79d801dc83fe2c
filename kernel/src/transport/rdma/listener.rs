//! An RDMA connection on the control core: request, set-up, hand-over to a poll group, teardown.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::mem;
use core::net::IpAddr;
use core::time::Duration;

use erdma::cm::{self, ConnectionId, Manager};
use erdma::{Device, Error, Fault, Machine, Pd, QpHandle};
use nvmf::wire::{RdmaAccept, RdmaReject};
use nvmf::{QueueId, QueuePlan, Transport};
use zerocopy::IntoBytes;

use super::adapter::{Adapter, WasReset};
use super::cqs::CqSet;
use super::setup::{NewKeys, Setup};
use super::teardown::Teardown;
use super::{RdmaConnection, ToListener, ToPoller};
use crate::control::Dispatcher;
use crate::message::{Message, NewQueue};
use crate::net::{Card, Network};
use crate::transport::{AnyConnection, TransportMessage};

enum Stage<M: Machine> {
    AwaitingCq,
    Creating(Box<Setup<M>>),
    /// A poll group has the connection. The adapter may be making more keys for it.
    Working(QpHandle, Option<NewKeys>),
    /// The group has given it back, and the adapter is destroying it.
    Destroying(Teardown),
    /// Drives may still hold its commands.
    Draining,
}

/// What a connection has on the adapter.
struct Verbs<M: Machine> {
    plan: QueuePlan,
    group: usize,
    cm: ConnectionId,
    /// Its own, so that a host's adapter can reach no key of another connection.
    pd: Pd,
    cq: Option<u32>,
    keys: usize,
    most_keys: usize,
    stage: Stage<M>,
}

pub(crate) struct Listener<M: Machine> {
    // First, so that a dropped appliance resets the adapter before anything else goes.
    adapter: Adapter<M>,
    manager: Manager,
    /// Whether the manager has been given something to send.
    is_manager_due: bool,
    ports: Vec<u16>,
    by_id: BTreeMap<QueueId, Verbs<M>>,
    by_cm: BTreeMap<ConnectionId, QueueId>,
    /// The connections that wait for the adapter.
    pending: BTreeSet<QueueId>,
    /// By poll group.
    cqs: Vec<CqSet<M>>,
}

fn teller<M: Machine>(dispatcher: &mut Dispatcher<M>, group: usize) -> impl FnMut(ToPoller<M>) {
    move |message| dispatcher.send(group, Message::Transport(TransportMessage::Rdma(message)))
}

impl<M: Machine> Listener<M> {
    /// The adapter is closed until [`open_adapter`](Self::open_adapter).
    pub fn new(adapter: Adapter<M>, groups: usize) -> Self {
        let mut manager = Manager::new(cm::Options::default());
        manager.enable_compatibility(cm::Compatibility::Accept);
        Self {
            adapter,
            manager,
            is_manager_due: true,
            ports: Vec::new(),
            by_id: BTreeMap::new(),
            by_cm: BTreeMap::new(),
            pending: BTreeSet::new(),
            cqs: (0..groups).map(|_| CqSet::new()).collect(),
        }
    }

    /// `None` if memory has run out.
    pub fn open_adapter(&mut self) -> Option<()> {
        self.adapter.open(&mut self.manager)
    }

    pub fn device(&self) -> Option<&Device<M>> {
        self.adapter.device()
    }

    pub fn adapter_resets(&self) -> u64 {
        self.adapter.resets()
    }

    /// Why the adapter has been given up, if it has.
    #[inline]
    pub fn failure(&self) -> Option<Error> {
        self.adapter.failure()
    }

    fn manager(&mut self) -> &mut Manager {
        self.is_manager_due = true;
        &mut self.manager
    }

    pub fn listen(&mut self, ports: Vec<u16>) {
        for port in mem::replace(&mut self.ports, ports.clone()) {
            self.manager().stop_listening(port);
        }
        for port in ports {
            self.manager()
                .listen(port)
                .expect("a configuration never names port 0");
        }
    }

    /// Runs the control core's TCP/IP stack if anything is due. Returns whether it did.
    #[inline]
    pub fn poll_network(
        &mut self,
        now: Duration,
        network: &mut Network<impl Card>,
        dispatcher: &mut Dispatcher<M>,
    ) -> bool {
        let is_due = mem::take(&mut self.is_manager_due)
            || network.is_due(now)
            || self.manager.has_messages();
        if is_due {
            network.poll(now, &mut self.manager);
            self.adapter.follow_mtu(network.mtu().into());
            while let Some(event) = self.manager.next_event() {
                self.take_cm_event(event, dispatcher);
            }
        }
        is_due
    }

    fn take_cm_event(&mut self, event: cm::Event, dispatcher: &mut Dispatcher<M>) {
        match event {
            cm::Event::Request {
                id,
                peer,
                local,
                private_data,
                read_depth,
                ..
            } => {
                if let Err(reason) = self.admit(
                    id,
                    ((*peer.ip()).into(), local.port()),
                    &private_data,
                    read_depth,
                    dispatcher,
                ) {
                    dispatcher.warn_of_refusal((*peer.ip()).into(), reason);
                    self.manager().reject(id, &reason.to_bytes()).ok();
                }
            }
            cm::Event::Disconnected { id, .. } => {
                if let Some(&queue) = self.by_cm.get(&id) {
                    dispatcher.target.close_queue(queue);
                }
            }
            _ => {}
        }
    }

    fn admit(
        &mut self,
        cm: ConnectionId,
        (peer, service): (IpAddr, u16),
        data: &[u8],
        read_depth: usize,
        dispatcher: &mut Dispatcher<M>,
    ) -> Result<(), RdmaReject> {
        let device = self
            .adapter
            .device()
            .filter(|_| !self.adapter.is_recovering());
        let pd = device.and_then(|it| it.create_pd().ok());
        let (id, pd) = dispatcher
            .free_id()
            .zip(pd)
            .ok_or(RdmaReject::NoResources)?;
        let plan = dispatcher.target.admit(id, peer, service, data)?;
        let group = dispatcher.enter(id, plan, None);
        // A key has one RDMA READ in flight. A host that claims to serve none gets one.
        let most_keys = read_depth.clamp(1, NewKeys::MOST);
        let (keys, stage) = (NewKeys::FIRST.min(most_keys), Stage::AwaitingCq);
        self.by_id.insert(
            id,
            Verbs {
                plan,
                group,
                cm,
                pd,
                cq: None,
                keys,
                most_keys,
                stage,
            },
        );
        self.by_cm.insert(cm, id);
        self.cqs[group].add_connection();
        self.pending.insert(id);
        Ok(())
    }

    /// Moves on what waits for the adapter. Returns whether anything does.
    #[inline]
    pub fn step(&mut self, now: Duration, dispatcher: &mut Dispatcher<M>) -> bool {
        let commands = self.adapter.device_mut().filter(|it| it.is_busy());
        let busy = commands.map(Device::step).is_some() || !self.pending.is_empty();
        while let Some(event) = self.adapter.device_mut().and_then(Device::poll_event) {
            self.take_adapter_event(event, dispatcher);
        }
        if !self.pending.is_empty() {
            self.advance_connections(dispatcher);
        }
        if self.adapter.is_recovering() {
            self.recover(now, dispatcher);
        }
        busy
    }

    fn advance_connections(&mut self, dispatcher: &mut Dispatcher<M>) {
        for id in mem::take(&mut self.pending) {
            match self.advance(id, dispatcher) {
                Ok(true) => _ = self.pending.insert(id),
                Ok(false) => {}
                Err(error) => self.refuse(id, error, dispatcher),
            }
        }
    }

    /// Returns whether the connection still waits. Only one that no poll group has can fail.
    fn advance(&mut self, id: QueueId, dispatcher: &mut Dispatcher<M>) -> erdma::Result<bool> {
        let (Some(verbs), Some(device)) = (self.by_id.get_mut(&id), self.adapter.device()) else {
            return Ok(false);
        };
        let (plan, group) = (verbs.plan, verbs.group);
        match mem::replace(&mut verbs.stage, Stage::Draining) {
            Stage::AwaitingCq => {
                verbs.stage = Stage::AwaitingCq;
                let entries = Setup::<M>::cq_entries(&plan);
                if let Some(cq) =
                    self.cqs[group].join(device, entries, teller(dispatcher, group))?
                {
                    verbs.cq = Some(cq.number());
                    let setup = Setup::start(device, &verbs.pd, &cq, plan, verbs.keys)?;
                    verbs.stage = Stage::Creating(Box::new(setup));
                }
            }
            Stage::Creating(mut setup) => {
                if setup.has_ended() {
                    let (connection, slots) =
                        setup.finish(self.adapter.settings.invalidate_keys)?;
                    verbs.stage = Stage::Working(connection.handle().clone(), None);
                    let connection = AnyConnection::Rdma(connection);
                    dispatcher.send(
                        group,
                        Message::Open(
                            id,
                            Box::new(NewQueue {
                                plan,
                                connection,
                                slots,
                            }),
                        ),
                    );
                    return Ok(false);
                }
                verbs.stage = Stage::Creating(setup);
            }
            Stage::Working(qp, mut new_keys) => {
                if let Some(made) = new_keys.take_if(|keys| keys.has_ended()) {
                    let keys: Vec<_> = made.into_keys().flatten().collect();
                    verbs.keys += keys.len();
                    teller(dispatcher, group)(ToPoller::AddKeys(id, keys));
                }
                let waits = new_keys.is_some();
                verbs.stage = Stage::Working(qp, new_keys);
                return Ok(waits);
            }
            Stage::Destroying(mut teardown) => {
                let outcome = teardown.advance(device);
                if let Ok(Some(buffers)) = outcome {
                    dispatcher.send(group, Message::Release(id, buffers));
                    return Ok(false);
                }
                let waits = !teardown.is_stuck();
                verbs.stage = Stage::Destroying(teardown);
                outcome
                    .err()
                    .into_iter()
                    .for_each(|error| self.fail_adapter(error, dispatcher));
                return Ok(waits);
            }
            Stage::Draining => return Ok(false),
        }
        Ok(true)
    }

    fn refuse(&mut self, id: QueueId, error: Error, dispatcher: &mut Dispatcher<M>) {
        if let Some(&Verbs { plan, cm, .. }) = self.by_id.get(&id) {
            dispatcher.warn_of_refusal(plan.peer, error);
            self.manager()
                .reject(cm, &RdmaReject::NoResources.to_bytes())
                .ok();
        }
        self.forget(id, dispatcher);
        dispatcher.forget(id);
    }

    /// Accepts only now, so that no command can arrive before the poll group knows its queue.
    pub fn accept(&mut self, id: QueueId, dispatcher: &mut Dispatcher<M>) {
        if let Some(Verbs {
            plan,
            cm,
            stage: Stage::Working(qp, _),
            ..
        }) = self.by_id.get(&id)
        {
            self.is_manager_due = true;
            if self
                .manager
                .accept(*cm, qp, RdmaAccept::new(plan.depth).as_bytes())
                .is_err()
            {
                dispatcher.target.close_queue(id);
            }
        }
    }

    pub fn take_event(&mut self, ToListener::WantKeys(id): ToListener) {
        if let Some(Verbs {
            pd,
            keys,
            most_keys,
            stage: Stage::Working(_, new_keys),
            ..
        }) = self.by_id.get_mut(&id)
            && let Some(device) = self.adapter.device()
        {
            // Extra keys are never given back, so half of all are kept for later connections.
            let half = device.info().max_regions as usize / 2;
            let spare = half.saturating_sub(device.objects().regions);
            let count = (*keys).min(*most_keys - *keys).min(spare);
            *new_keys = Some(NewKeys::start(device, pd, count));
            self.pending.insert(id);
        }
    }

    /// Returns whether the queue's poll group must stop it, as it must any other transport's.
    pub fn disconnect(&mut self, id: QueueId, dispatcher: &mut Dispatcher<M>) -> bool {
        let Some(verbs) = self.by_id.get(&id) else {
            return true;
        };
        let (cm, is_working) = (verbs.cm, matches!(verbs.stage, Stage::Working(..)));
        let is_new = matches!(verbs.stage, Stage::AwaitingCq | Stage::Creating(_));
        self.manager().disconnect(cm);
        if is_new {
            self.forget(id, dispatcher);
            dispatcher.forget(id);
        }
        is_working
    }

    pub fn destroy(
        &mut self,
        id: QueueId,
        connection: RdmaConnection<M>,
        dispatcher: &mut Dispatcher<M>,
    ) {
        let Some(verbs) = self.by_id.get_mut(&id) else {
            return;
        };
        // A host that disconnects leaves work behind that fails in one of these two ways.
        let is_odd =
            |it: &Error| !matches!(it, Error::Work(Fault::Flushed | Fault::RetriesExceeded));
        if let Some(fault) = connection.fault().filter(is_odd) {
            dispatcher.warn_of_drop(verbs.plan.peer, fault);
        }
        self.manager.disconnect(verbs.cm);
        self.is_manager_due = true;
        verbs.stage = Stage::Destroying(connection.destroy(self.adapter.device()));
        self.pending.insert(id);
    }

    pub fn forget(&mut self, id: QueueId, dispatcher: &mut Dispatcher<M>) {
        if let Some(Verbs { group, cm, cq, .. }) = self.by_id.remove(&id) {
            self.by_cm.remove(&cm);
            self.cqs[group].remove_connection(cq, teller(dispatcher, group));
        }
    }

    /// Takes the adapter's events, and sees whether it lives. Call it a few times a second.
    pub fn check_adapter(&mut self, dispatcher: &mut Dispatcher<M>) {
        self.adapter.device_mut().into_iter().for_each(Device::step);
        // Only a reset frees what the adapter would not destroy.
        let refusal = self.device().and_then(Device::refused_destroy);
        if let Some(error) = refusal.or(self.manager.failure()) {
            self.fail_adapter(error, dispatcher);
        }
    }

    #[cold]
    fn take_adapter_event(&mut self, event: erdma::Event, dispatcher: &mut Dispatcher<M>) {
        self.manager().notice(event);
        let is_hit = |verbs: &Verbs<M>| match (event, &verbs.stage) {
            (erdma::Event::QpError { qp_number, .. }, Stage::Working(qp, _)) => {
                qp.number() == qp_number
            }
            (erdma::Event::CqError { cq_number, .. }, _) => verbs.cq == Some(cq_number),
            _ => false,
        };
        for (&id, verbs) in self.by_id.iter().filter(|it| is_hit(it.1)) {
            dispatcher.warn_of_drop(verbs.plan.peer, format_args!("{event:?}"));
            dispatcher.target.close_queue(id);
        }
        match event {
            erdma::Event::CqError { cq_number, .. } => {
                self.cqs.iter_mut().for_each(|it| it.retire(cq_number))
            }
            erdma::Event::Unresponsive => self.fail_adapter(Error::Unresponsive, dispatcher),
            _ => {}
        }
    }

    fn fail_adapter(&mut self, error: Error, dispatcher: &mut Dispatcher<M>) {
        if self.adapter.fail(error) {
            dispatcher.target.close_all_of(Transport::Rdma);
        }
    }

    #[cold]
    fn recover(&mut self, now: Duration, dispatcher: &mut Dispatcher<M>) {
        let has_left = |it: &Verbs<M>| matches!(it.stage, Stage::Destroying(_) | Stage::Draining);
        let is_unused = || self.by_id.values().all(has_left);
        if let Some(reset) = self.adapter.recover(now, &mut self.manager, is_unused) {
            self.release_all(&reset, dispatcher);
        }
        self.is_manager_due |= !self.adapter.is_recovering();
    }

    fn release_all(&mut self, reset: &WasReset, dispatcher: &mut Dispatcher<M>) {
        for (&id, verbs) in &mut self.by_id {
            verbs.cq = None;
            if let Stage::Destroying(teardown) = mem::replace(&mut verbs.stage, Stage::Draining) {
                dispatcher.send(
                    verbs.group,
                    Message::Release(id, teardown.end_by_reset(reset)),
                );
            }
        }
        for (group, cqs) in self.cqs.iter_mut().enumerate() {
            cqs.clear(teller(dispatcher, group));
        }
    }
}
