//! The Connect command: a new controller, or one more queue of an existing one
//! (NVMe over Fabrics 1.1, section 3.3).

use alloc::vec::Vec;
use core::ops::RangeBounds;
use core::time::Duration;

use log::Level;
use zerocopy::FromBytes;

use super::admission::PATIENCE;
use super::refusal::Refusal;
use super::state::{Controller, ControllerKey, Host};
use super::{Handled, Member, Outcome, QueueId, QueuePlan, Submission, Target};
use crate::MAX_QUEUE_DEPTH;
use crate::wire::{ConnectData, DISCOVERY_NQN};

/// In CATTR: the host turns SQ flow control off.
const NO_FLOW_CONTROL: u32 = 1 << 18;
/// In the response's AUTHREQ.
const AUTHENTICATION_REQUIRED: u64 = 1 << 17;

/// A Connect whose fields are well formed and name something that exists.
struct Request {
    plan: QueuePlan,
    entries: u16,
    controller_id: u16,
    subsystem: Option<usize>,
    host: Host,
}

impl Target {
    pub(super) fn connect(&mut self, submission: &Submission) -> Handled {
        Ok(self.try_connect(submission).unwrap_or_else(|refusal| {
            self.log_refusal(submission, refusal);
            Some(refusal.outcome())
        }))
    }

    /// A connection that is refused for one reason again and again gets one line.
    fn log_refusal(&mut self, submission: &Submission, refusal: Refusal) {
        let queue = self.queue(submission.queue);
        if queue.last_refusal.replace(refusal) == Some(refusal) {
            return;
        }
        let peer = queue.plan.peer;
        let data = ConnectData::ref_from_bytes(&submission.data).ok();
        match data.and_then(|it| it.host().zip(it.subsystem())) {
            Some((host, nqn)) => {
                self.totals.claimed(host).refusals += 1;
                self.warn_of_connection(format_args!(
                    "host {host:?} at {peer} may not use {nqn:?}: {refusal}"
                ));
            }
            None => {
                self.warn_of_connection(format_args!("refused a Connect from {peer}: {refusal}"));
            }
        }
    }

    fn try_connect(&mut self, submission: &Submission) -> Result<Option<Outcome>, Refusal> {
        let (id, request) = (submission.queue, self.parse_connect(submission)?);
        let entries = request.entries;
        let controller = match request.plan.queue_id {
            0 => self.create_controller(submission, request)?,
            _ => match self.join_controller(submission, &request)? {
                Some(controller) => controller,
                None => return Ok(None),
            },
        };
        let flow_control = submission.command.dword::<11>() & NO_FLOW_CONTROL == 0;
        self.queue(id).member = Some(Member {
            controller,
            entries,
            flow_control,
        });
        let mut result = controller.id.into();
        if self.controller(controller).must_authenticate {
            result |= AUTHENTICATION_REQUIRED;
            self.deadlines.set(id, self.now + PATIENCE);
            self.bind(id);
        } else {
            self.trust(id, controller);
        }
        Ok(Some(Outcome::result(result)))
    }

    /// Lets the host use a queue. Until now it has had no effect on any other host.
    pub(super) fn trust(&mut self, id: QueueId, key: ControllerKey) {
        if self.queue(id).is_trusted {
            return;
        }
        // Others may have taken the room while it authenticated.
        if key.subsystem.is_some() && !self.charge_host(id, key) {
            return self.evict(id, Refusal::OverShare);
        }
        self.deadlines.cancel(id);
        let queue = self.queue(id);
        queue.is_trusted = true;
        let is_admin = queue.plan.queue_id == 0;
        self.bind(id);
        if !is_admin {
            return;
        }
        self.controller(key).is_trusted = true;
        self.restart_keep_alive(key);
        if let Some(subsystem) = key.subsystem {
            let (controller, served) = (&self.controllers[&key], &self.subsystems[&subsystem]);
            self.hosts.add_controller(&controller.host.nqn, key);
            (self.totals).admit(&controller.host.nqn, |it| self.hosts.has(it));
            self.controller_ids.authenticated(key);
            self.joinable.insert(controller);
            let line = format_args!("{controller}: connected to {}", served.offer.nqn);
            self.journal.write(self.now, Level::Info, line);
            self.refresh_view(key);
        }
    }

    /// Gives another try to the Connects that wait for these queue ids of a controller.
    pub(super) fn retry_connects(&mut self, key: ControllerKey, ids: impl RangeBounds<u16>) {
        let waiting = &mut self.controller(key).waiting_connects;
        for (_, submission) in waiting.extract_if(ids, |_, _| true).collect::<Vec<_>>() {
            // It has given way to one of those before it, if it no longer waits.
            if self.queue(submission.queue).waits_for.take().is_some() {
                let handled = self.connect(&submission);
                self.finish(&submission, handled);
            }
        }
    }

    fn parse_connect(&self, submission: &Submission) -> Result<Request, Refusal> {
        let queue = &self.queues[&submission.queue];
        if queue.member.is_some() || queue.waits_for.is_some() {
            return Err(Refusal::SecondConnect);
        }
        let data =
            ConnectData::ref_from_bytes(&submission.data).map_err(|_| Refusal::DataLength)?;
        let (plan, command) = (queue.plan, &submission.command);
        let (format, queue_id) = (command.dword::<10>() as u16, command.dword::<10>() >> 16);
        let last_entry = command.dword::<11>() as u16;
        if format != 0 {
            return Err(Refusal::Format);
        } else if queue_id != plan.queue_id.into() {
            return Err(Refusal::OtherQueueId);
        } else if !(1..MAX_QUEUE_DEPTH).contains(&last_entry) || last_entry > plan.depth {
            return Err(Refusal::QueueSize);
        }
        let name = data.subsystem().ok_or(Refusal::SubsystemName)?;
        let host_nqn = data.host().ok_or(Refusal::HostName)?;
        let subsystem = self.subsystem_named(name);
        if subsystem.is_none() && name != DISCOVERY_NQN {
            return Err(Refusal::NoSuchSubsystem);
        }
        let port = self.catalog.port_of(&plan);
        if subsystem.is_some() && !port.is_some_and(|it| it.serves(name)) {
            return Err(Refusal::NotOnPort);
        }
        self.check_tls(queue, host_nqn, name)?;
        Ok(Request {
            plan,
            entries: last_entry + 1,
            controller_id: data.controller_id.get(),
            subsystem,
            host: Host {
                nqn: host_nqn.into(),
                id: data.host_id,
                address: plan.peer,
                transport: plan.transport,
                tls: queue.tls.is_some(),
            },
        })
    }

    fn create_controller(
        &mut self,
        submission: &Submission,
        Request {
            controller_id,
            subsystem,
            host,
            ..
        }: Request,
    ) -> Result<ControllerKey, Refusal> {
        if controller_id != ConnectData::ANY_CONTROLLER {
            return Err(Refusal::StaticController);
        }
        let offer = subsystem.map(|key| &self.subsystems[&key].offer);
        if offer.is_some_and(|it| !it.admits(&host.nqn)) {
            return Err(Refusal::NotAllowed);
        } else if offer.is_some() && !self.host_affords(submission.queue, subsystem, &host.nqn) {
            return Err(Refusal::OverShare);
        }
        let has_write_cache = offer.is_some_and(|it| it.has_write_cache());
        let key = (self.take_controller_id(subsystem, &host.nqn)).ok_or(Refusal::NoControllerId)?;
        // Linux gives no secret to discovery unless told to, as its own target asks for none.
        let known = subsystem.and(self.catalog.chap_host(&host.nqn));
        let mut controller = Controller::new(key, host, submission.queue);
        controller.must_authenticate = known.is_some();
        controller.has_write_cache = has_write_cache;
        controller.full_grant = self.full_grant(controller.host.transport);
        controller.keep_alive_timeout =
            Duration::from_millis(submission.command.dword::<12>().into());
        self.controllers.insert(key, controller);
        Ok(key)
    }

    /// Gives `None` while the queue's earlier connection is still closing.
    fn join_controller(
        &mut self,
        submission: &Submission,
        request: &Request,
    ) -> Result<Option<ControllerKey>, Refusal> {
        let (id, queue_id) = (submission.queue, request.plan.queue_id);
        let key = ControllerKey {
            id: request.controller_id,
            subsystem: request.subsystem,
        };
        let controller = (self.controllers.get(&key))
            .filter(|controller| controller.may_be_joined_by(&request.host))
            .ok_or(Refusal::NoSuchController)?;
        let predecessor = controller.io_queues.get(&queue_id);
        if key.subsystem.is_none() || queue_id > controller.io_queue_limit() {
            return Err(Refusal::NotGranted);
        } else if ![controller.host.id, [0; 16]].contains(&request.host.id) {
            return Err(Refusal::OtherHostId);
        } else if !controller.is_running() || self.queues[&id].number <= controller.reset_after {
            // A Connect that a reset has overtaken would take a queue id from its successor.
            return Err(Refusal::NotEnabled);
        } else if predecessor.is_some_and(|it| !self.queues[it].closing)
            || controller.waiting_connects.contains_key(&queue_id)
        {
            return Err(Refusal::QueueIdInUse);
        } else if controller.has_in_capsule_data() && !request.plan.takes_in_capsule_writes() {
            return Err(Refusal::NoCapsuleRoom);
        } else if predecessor.is_some() {
            (self.controller(key).waiting_connects).insert(queue_id, submission.clone());
            self.queue(id).waits_for = Some(key);
            return Ok(None);
        } else if !self.host_affords(id, key.subsystem, &request.host.nqn) {
            return Err(Refusal::OverShare);
        }
        self.controller(key).io_queues.insert(queue_id, id);
        Ok(Some(key))
    }
}
