//! The Connect command: a new controller, or one more queue of an existing one.

use core::mem::offset_of;
use core::net::Ipv4Addr;
use core::ops::RangeInclusive;
use core::time::Duration;

use log::Level;
use zerocopy::FromBytes;

use super::admission::{PATIENCE, max_depth};
use super::controller::{Controller, ControllerKey, Host};
use super::{Handled, Member, Outcome, QueueId, QueuePlan, Submission, Target};
use crate::wire::{ConnectData, DISCOVERY_NQN, Status};

const NO_FLOW_CONTROL: u32 = 1 << 18;
const AUTHENTICATION_REQUIRED: u64 = 1 << 17;
const MAX_CONTROLLERS: usize = 1024;
/// Enough for a host that uses every subsystem.
const MAX_CONTROLLERS_PER_ADDRESS: usize = 640;
const DISCOVERY_CONTROLLER_IDS: RangeInclusive<u16> = 1..=0xffef;

/// The field that a refusal points at: its offset, plus a flag if it is in the data.
#[derive(Clone, Copy)]
struct Parameter(usize);

impl Parameter {
    const IN_DATA: usize = 1 << 16;
    const QUEUE_ID: Self = Self(42);
    const QUEUE_SIZE: Self = Self(44);
    const HOST_ID: Self = Self(Self::IN_DATA | offset_of!(ConnectData, host_id));
    const CONTROLLER_ID: Self = Self(Self::IN_DATA | offset_of!(ConnectData, controller_id));
    const SUBSYSTEM_NQN: Self = Self(Self::IN_DATA | offset_of!(ConnectData, subsystem_nqn));
    const HOST_NQN: Self = Self(Self::IN_DATA | offset_of!(ConnectData, host_nqn));
}

impl From<Parameter> for Outcome {
    fn from(parameter: Parameter) -> Self {
        Self {
            result: parameter.0 as u64,
            ..Status::CONNECT_PARAMETER.into()
        }
    }
}

/// A Connect whose fields are well formed and name something that exists.
struct Request {
    plan: QueuePlan,
    entries: u16,
    controller_id: u16,
    subsystem: Option<usize>,
    host: Host,
}

impl Request {
    fn controller(&self) -> ControllerKey {
        ControllerKey {
            id: self.controller_id,
            subsystem: self.subsystem,
        }
    }
}

impl Target {
    pub(super) fn connect(&mut self, submission: &Submission) -> Handled {
        Ok(self.try_connect(submission).unwrap_or_else(Some))
    }

    fn try_connect(&mut self, submission: &Submission) -> Result<Option<Outcome>, Outcome> {
        let request = self.parse_connect(submission)?;
        let entries = request.entries;
        let controller = if request.plan.queue_id == 0 {
            self.create_controller(submission, request)?
        } else if self.must_wait(&request) {
            self.waiting_connects.push(submission.clone());
            return Ok(None);
        } else {
            self.join_controller(submission, &request)?
        };
        let flow_control = submission.command.dword::<11>() & NO_FLOW_CONTROL == 0;
        self.queue(submission.queue).member = Some(Member {
            controller,
            entries,
            flow_control,
        });
        let mut result = controller.id.into();
        if self.controller(controller).key.is_some() {
            result |= AUTHENTICATION_REQUIRED;
            self.queue(submission.queue).deadline = Some(self.now + PATIENCE);
            self.bind(submission.queue);
        } else {
            self.trust(submission.queue, controller);
        }
        Ok(Some(Outcome::result(result)))
    }

    /// Lets the host use a queue. Until now it has had no effect on anyone else.
    pub(super) fn trust(&mut self, id: QueueId, key: ControllerKey) {
        let (queue, now) = (self.queues.get_mut(&id), self.now);
        let Some(queue) = queue.filter(|queue| !queue.is_trusted) else {
            return;
        };
        (queue.is_trusted, queue.deadline) = (true, None);
        let is_admin = queue.plan.queue_id == 0;
        if is_admin && key.subsystem.is_some() {
            let index = self.hosts.add(&self.controllers[&key].host.nqn);
            self.controller(key).host_index = index;
        }
        self.bind(id);
        if !is_admin {
            return;
        }
        let controller = self.controller(key);
        (controller.is_trusted, controller.last_keep_alive) = (true, now);
        if let Some(subsystem) = key.subsystem {
            self.refresh_view(key);
            self.await_earlier_controllers(key);
            let (controller, nqn) = (
                &self.controllers[&key],
                &self.subsystems[&subsystem].offer.nqn,
            );
            let line = format_args!("{controller}: connected to {nqn}");
            self.journal.write(now, Level::Info, line);
        }
    }

    /// Gives the Connects that wait another try.
    pub(super) fn retry_connects(&mut self) {
        for submission in core::mem::take(&mut self.waiting_connects) {
            let handled = self.connect(&submission);
            self.finish(&submission, handled);
        }
    }

    fn parse_connect(&mut self, submission: &Submission) -> Result<Request, Outcome> {
        let queue = self
            .queues
            .get(&submission.queue)
            .filter(|queue| queue.member.is_none());
        let plan = queue.ok_or(Status::SEQUENCE_ERROR)?.plan;
        let data = ConnectData::ref_from_bytes(&submission.data).map_err(|_| Status::SGL_LENGTH)?;
        let command = &submission.command;
        let (format, queue_id) = (command.dword::<10>() as u16, command.dword::<10>() >> 16);
        let last_entry = command.dword::<11>() as u16;
        if format != 0 {
            return Err(Status::CONNECT_FORMAT.into());
        } else if queue_id != plan.queue_id.into() {
            return Err(Parameter::QUEUE_ID.into());
        } else if !(1..max_depth(plan.queue_id)).contains(&last_entry) || last_entry > plan.depth {
            return Err(Parameter::QUEUE_SIZE.into());
        }
        let name = ConnectData::nqn(&data.subsystem_nqn).ok_or(Parameter::SUBSYSTEM_NQN)?;
        let host_nqn = ConnectData::nqn(&data.host_nqn).ok_or(Parameter::HOST_NQN)?;
        let subsystem = self.subsystem_named(name);
        if subsystem.is_none() && name != DISCOVERY_NQN {
            self.warn(format_args!(
                "host {host_nqn:?} asked for {name:?}, which is not a subsystem here"
            ));
            return Err(Parameter::SUBSYSTEM_NQN.into());
        }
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
            },
        })
    }

    fn create_controller(
        &mut self,
        submission: &Submission,
        request: Request,
    ) -> Result<ControllerKey, Outcome> {
        if request.controller_id != ConnectData::ANY_CONTROLLER {
            return Err(Parameter::CONTROLLER_ID.into());
        }
        let subsystem = request.subsystem.map(|key| &self.subsystems[&key].offer);
        if let Some(subsystem) = subsystem.filter(|s| !s.admits(&request.host.nqn)) {
            let (host, nqn) = (&request.host.nqn, &subsystem.nqn);
            let line = format_args!("host {host:?} may not use {nqn}: add it to allowed_hosts");
            self.journal.write(self.now, Level::Warn, line);
            return Err(Status::CONNECT_HOST.into());
        }
        let ids = subsystem.map_or(DISCOVERY_CONTROLLER_IDS, |s| s.controller_ids.clone());
        let has_write_cache = subsystem.is_some_and(|it| it.has_write_cache());
        let id = self.free_controller_id(request.subsystem, ids);
        let Some(id) = id.filter(|_| self.has_room_for_controller(request.host.address)) else {
            let host = &request.host.nqn;
            self.warn(format_args!(
                "no controller is free for host {host:?}: disconnect some, or widen controller_ids"
            ));
            return Err(Status::CONNECT_BUSY.into());
        };
        self.last_controller_id = id;
        let key = ControllerKey {
            id,
            subsystem: request.subsystem,
        };
        // Linux gives no secret to discovery unless told to, as its own target asks for none.
        let known = key
            .subsystem
            .and(self.catalog.known_host(&request.host.nqn));
        let mut controller = Controller::new(key, request.host, submission.queue, self.now);
        controller.key = known.map(|known| known.key.clone());
        controller.has_write_cache = has_write_cache;
        controller.keep_alive_timeout =
            Duration::from_millis(submission.command.dword::<12>().into());
        self.controllers.insert(key, controller);
        Ok(key)
    }

    fn has_room_for_controller(&self, address: Ipv4Addr) -> bool {
        let of_address = (self.controllers.values()).filter(|it| it.host.address == address);
        self.controllers.len() < MAX_CONTROLLERS && of_address.count() < MAX_CONTROLLERS_PER_ADDRESS
    }

    /// Goes round the range, so that a late I/O Connect does not meet a stranger's controller.
    fn free_controller_id(
        &self,
        subsystem: Option<usize>,
        ids: RangeInclusive<u16>,
    ) -> Option<u16> {
        let (first, last) = ids.into_inner();
        let next = self.last_controller_id.saturating_add(1).max(first);
        (next..=last).chain(first..=last).find(|&id| {
            !self
                .controllers
                .contains_key(&ControllerKey { id, subsystem })
        })
    }

    /// Whether an earlier connection of the host may still have writes to make.
    fn must_wait(&self, request: &Request) -> bool {
        self.controllers
            .get(&request.controller())
            .filter(|controller| {
                controller.is_running() && controller.may_be_joined_by(&request.host)
            })
            .is_some_and(|controller| {
                let predecessor = controller.io_queues.get(&request.plan.queue_id);
                predecessor.is_some_and(|id| self.queues[id].closing)
                    || !controller.awaited_barriers.is_empty()
            })
    }

    fn join_controller(
        &mut self,
        submission: &Submission,
        request: &Request,
    ) -> Result<ControllerKey, Outcome> {
        let key = request.controller();
        let controller = self
            .controllers
            .get_mut(&key)
            .filter(|controller| controller.may_be_joined_by(&request.host))
            .ok_or(Parameter::CONTROLLER_ID)?;
        let queue_id = request.plan.queue_id;
        if controller.subsystem.is_none() || queue_id > controller.io_queue_limit() {
            return Err(Parameter::QUEUE_ID.into());
        } else if ![controller.host.id, [0; 16]].contains(&request.host.id) {
            return Err(Parameter::HOST_ID.into());
        } else if !controller.is_running() || controller.io_queues.contains_key(&queue_id) {
            return Err(Status::SEQUENCE_ERROR.into());
        } else if controller.has_in_capsule_data() && !request.plan.takes_in_capsule_writes() {
            return Err(Status::CONNECT_BUSY.into());
        }
        controller.io_queues.insert(queue_id, submission.queue);
        Ok(key)
    }
}
