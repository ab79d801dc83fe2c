//! The shared state of a target: its queues, its controllers and their timers.

mod admin;
mod admission;
mod connect;
mod controller;
mod discovery;
mod events;
mod features;
mod flushes;
mod identify;
mod journal;
mod logs;
mod properties;
mod record;

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::net::Ipv4Addr;
use core::time::Duration;

pub use admission::QueuePlan;
pub use logs::{Failure, Usage, UsageSource};

use crate::wire::codes::fabrics;
use crate::wire::{Command, Direction, Fuse, Status};
use crate::{Binding, Catalog, Namespace};
use controller::{Controller, ControllerKey};
use flushes::Flushes;
use journal::Journal;
use log::Level;

/// The owner's name for one connection. It may be used again after [`Target::queue_closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(pub u16);

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The status of the response.
    pub status: Status,
    /// The result of the response.
    pub result: u64,
    /// What to send first: nothing, or exactly as many bytes as the SGL describes.
    pub data: Vec<u8>,
}

impl Outcome {
    fn result(result: u64) -> Self {
        Self {
            status: Status::SUCCESS,
            result,
            data: Vec::new(),
        }
    }

    fn data(data: Vec<u8>) -> Self {
        Self {
            data,
            ..Self::result(0)
        }
    }
}

impl From<Status> for Outcome {
    fn from(status: Status) -> Self {
        Self {
            status,
            ..Self::result(0)
        }
    }
}

/// What a [`Target`] asks of its owner. Actions on one queue must take effect in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Complete the command that was submitted with this tag.
    Respond(QueueId, u16, Outcome),
    /// Drop the command that was submitted with this tag, without a response.
    Forget(QueueId, u16),
    /// Apply these settings to the queue's later commands.
    Bind(QueueId, Binding),
    /// End the connection, then call [`Target::queue_closed`].
    Close(QueueId),
    /// Once earlier actions have taken effect on every queue, make the acknowledged writes of
    /// these namespaces durable, then call [`Target::flushed`] with the number. No other flush
    /// with that number is under way.
    Flush(usize, Arc<[Namespace]>),
    /// Start no command on these namespaces until those under way on it have ended.
    /// A host sends its unanswered writes again, and an old copy must not land after what follows.
    Fence(Arc<[Namespace]>),
    /// Once earlier actions have taken effect on every queue, and every command that had started
    /// on this volume by then has ended, call [`Target::settled`] with the ticket.
    Settle(u32, u64),
    /// Call [`Target::passed`] once every write that has reached this queue by now has ended,
    /// unless the queue closes first.
    Barrier(QueueId),
}

/// A command on its way through the target.
#[derive(Clone, Debug)]
struct Submission {
    queue: QueueId,
    tag: u16,
    command: Command,
    /// The length that the SGL describes.
    length: u32,
    data: Vec<u8>,
}

/// A handler's answer: `None` if the command completes later.
type Handled = Result<Option<Outcome>, Status>;

struct Queue {
    plan: QueuePlan,
    opened: Duration,
    /// Set by a successful Connect.
    member: Option<Member>,
    /// The connection is ending, but drives may still hold its commands.
    closing: bool,
}

#[derive(Clone, Copy)]
struct Member {
    controller: ControllerKey,
    entries: u16,
    flow_control: bool,
}

/// An NVMe over Fabrics target, apart from its I/O commands.
///
/// The owner reports connections and commands, and carries out each [`Action`].
pub struct Target {
    catalog: Catalog,
    polling_cores: u16,
    address: Ipv4Addr,
    discovery_generation: u64,
    queues: BTreeMap<QueueId, Queue>,
    controllers: BTreeMap<ControllerKey, Controller>,
    last_controller_id: u16,
    /// I/O Connects that wait for an earlier connection with their queue id to close.
    waiting_connects: Vec<Submission>,
    /// By subsystem.
    flushes: Vec<Flushes>,
    journal: Journal,
    actions: VecDeque<Action>,
    now: Duration,
}

impl Target {
    /// A host opens all its connections before it sends Connect on any.
    const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

    /// A target without connections, whose I/O queues are spread over `polling_cores`.
    pub fn new(catalog: Catalog, polling_cores: u16, _random: fn(&mut [u8]) -> bool) -> Self {
        Self {
            flushes: alloc::vec![Flushes::default(); catalog.subsystems.len()],
            catalog,
            polling_cores,
            address: Ipv4Addr::UNSPECIFIED,
            discovery_generation: 0,
            queues: BTreeMap::new(),
            controllers: BTreeMap::new(),
            last_controller_id: 0,
            waiting_connects: Vec::new(),
            journal: Journal::default(),
            actions: VecDeque::new(),
            now: Duration::ZERO,
        }
    }

    /// Serves `catalog` from now on. A namespace keeps its volume for as long as it keeps its data.
    pub fn replace_catalog(&mut self, catalog: Catalog) {
        self.close_all();
        self.flushes.resize(
            catalog.subsystems.len().max(self.flushes.len()),
            Flushes::default(),
        );
        self.catalog = catalog;
    }

    /// Does a bounded slice of slow arithmetic. Returns whether there was any.
    #[inline]
    pub fn work(&mut self) -> bool {
        false
    }

    /// Reports that an [`Action::Settle`] has ended.
    pub fn settled(&mut self, _ticket: u64) {}

    /// Reports that the queue's oldest [`Action::Barrier`] has ended.
    pub fn passed(&mut self, _queue: QueueId) {}

    fn namespaces(&self, subsystem: usize) -> Arc<[Namespace]> {
        let found = self.catalog.subsystems.get(subsystem);
        found.map(|it| it.namespaces.clone()).unwrap_or_default()
    }

    fn fence(&mut self, subsystem: Option<usize>) {
        let namespaces = subsystem.map(|index| self.namespaces(index));
        self.actions.extend(namespaces.map(Action::Fence));
    }

    /// The oldest action that has not been carried out.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Takes a command from an admin queue or a queue that is not bound, or a Fabrics command
    /// from any queue. Its SGL describes `length` bytes; `data` holds them if the host sent them.
    pub fn submit(
        &mut self,
        (queue, tag): (QueueId, u16),
        command: Command,
        length: u32,
        data: Vec<u8>,
        usage: &impl UsageSource,
    ) {
        if self.queues.get(&queue).is_some_and(|queue| !queue.closing) {
            let submission = Submission {
                queue,
                tag,
                command,
                length,
                data,
            };
            let handled = self.handle(&submission, usage);
            self.finish(&submission, handled);
        }
    }

    fn handle(&mut self, submission: &Submission, usage: &impl UsageSource) -> Handled {
        let command = &submission.command;
        command.check_flags()?;
        if command.fuse() != Fuse::None {
            return Err(Status::INVALID_FIELD);
        }
        let admin_of = self.queues.get(&submission.queue).and_then(|queue| {
            queue
                .member
                .filter(|_| queue.plan.queue_id == 0)
                .map(|member| member.controller)
        });
        match (command.fabrics_type(), admin_of) {
            (Some(fabrics::CONNECT), _) => self.connect(submission),
            (Some(fabrics::PROPERTY_GET), Some(key)) => self.get_property(key, command),
            (Some(fabrics::PROPERTY_SET), Some(key)) => self.set_property(key, command),
            (None, Some(key)) => self.admin(key, submission, usage),
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    fn finish(&mut self, submission: &Submission, handled: Handled) {
        let Submission {
            queue,
            tag,
            ref command,
            length,
            ..
        } = *submission;
        let outcome = match handled {
            Ok(None) => return,
            Ok(Some(outcome)) if outcome.data.is_empty() => outcome,
            Ok(Some(outcome)) => {
                let fits = outcome.data.len() == length as usize
                    && command.direction() == Direction::ToHost;
                if fits {
                    outcome
                } else {
                    Status::SGL_LENGTH.into()
                }
            }
            Err(status) => status.into(),
        };
        self.actions.push_back(Action::Respond(queue, tag, outcome));
    }

    /// Sets the clock. Call it before the other methods whenever time has passed.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    /// Closes the connections whose time is up. Call it a few times a second.
    pub fn expire(&mut self) {
        let now = self.now;
        for controller in self.controllers.values().filter(|c| c.has_expired(now)) {
            let line = format_args!("{controller}: no keep-alive in time; closing its connections");
            self.journal.write(now, Level::Warn, line);
        }
        self.journal.catch_up(now);
        self.close_where(|target, queue| match queue.member {
            None => now >= queue.opened + Self::CONNECT_TIMEOUT,
            Some(member) => target.controllers[&member.controller].has_expired(now),
        });
    }

    /// Closes every connection.
    pub fn close_all(&mut self) {
        self.close_where(|_, _| true);
    }

    fn close_where(&mut self, condition: impl Fn(&Self, &Queue) -> bool) {
        let chosen = self
            .queues
            .iter()
            .filter(|(_, queue)| condition(self, queue));
        for id in chosen.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.close_queue(id);
        }
    }

    /// Starts to close a connection that has failed or that its host has ended.
    pub fn close_queue(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.closing) else {
            return;
        };
        queue.closing = true;
        self.actions.push_back(Action::Close(id));
        self.waiting_connects
            .retain(|submission| submission.queue != id);
        let Some(Member {
            controller: key, ..
        }) = queue.member
        else {
            return;
        };
        if queue.plan.queue_id == 0 {
            self.controller(key).end();
            self.close_io_queues(key);
        } else {
            self.fence(key.subsystem);
        }
    }

    fn close_io_queues(&mut self, key: ControllerKey) {
        for id in self.controller(key).io_queues.clone().into_values() {
            self.close_queue(id);
        }
    }

    /// Reports that a connection is gone, and that no drive holds any command of it.
    pub fn queue_closed(&mut self, id: QueueId) {
        self.close_queue(id);
        self.actions
            .retain(|action| !matches!(action, Action::Close(queue) if *queue == id));
        let Some(Queue {
            member: Some(member),
            plan,
            ..
        }) = self.queues.remove(&id)
        else {
            return;
        };
        let controller = self.controller(member.controller);
        if plan.queue_id == 0 {
            controller.admin_queue = None;
        } else {
            controller.io_queues.remove(&plan.queue_id);
        }
        if controller.admin_queue.is_none() && controller.io_queues.is_empty() {
            let gone = self.controllers.remove(&member.controller);
            if let Some(controller) = gone.filter(|controller| controller.subsystem.is_some()) {
                self.journal.write(
                    self.now,
                    Level::Info,
                    format_args!("{controller}: disconnected"),
                );
            }
        } else {
            self.continue_shutdown(member.controller);
        }
        for submission in core::mem::take(&mut self.waiting_connects) {
            let handled = self.connect(&submission);
            self.finish(&submission, handled);
        }
    }

    /// Logs a warning that hosts can cause, unless they have caused too many lines lately.
    pub fn warn(&mut self, line: fmt::Arguments<'_>) {
        self.journal.write(self.now, Level::Warn, line);
    }

    /// A controller lives as long as any of its queues, and keys come only from queues.
    fn controller(&mut self, key: ControllerKey) -> &mut Controller {
        self.controllers
            .get_mut(&key)
            .expect("a queue's controller outlives it")
    }

    /// Tells the owner of a connected queue its current settings.
    fn bind(&mut self, id: QueueId) {
        let Some(Queue {
            member: Some(member),
            plan,
            ..
        }) = self.queues.get(&id)
        else {
            return;
        };
        let controller = &self.controllers[&member.controller];
        let binding = Binding {
            namespaces: (controller.subsystem.filter(|_| plan.queue_id != 0))
                .map(|index| self.namespaces(index)),
            entries: member.entries,
            flow_control: member.flow_control,
            write_cache: controller.features.write_cache,
            retry_delay: controller.features.retry_delay,
        };
        self.actions.push_back(Action::Bind(id, binding));
    }
}
