//! The shared state of a target: its queues, its controllers and their timers.

mod abort;
mod action;
mod admin;
mod admission;
mod ana;
mod authentication;
mod barriers;
mod changes;
mod closing;
mod connect;
mod controller;
mod discovery;
mod events;
mod features;
mod flushes;
mod hosts;
mod identify;
mod journal;
mod logs;
mod news;
mod notifications;
mod properties;
mod record;
mod reservations;
mod views;

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::net::Ipv4Addr;
use core::time::Duration;

pub use action::{Action, Outcome};
pub use admission::QueuePlan;
pub use controller::ControllerView;
pub use logs::{Failure, Usage, UsageSource};

use crate::auth::{Exchange, Random};
use crate::io::RESERVATION_COMMANDS;
use crate::reservation::Reservations;
use crate::wire::codes::{fabrics, nvm};
use crate::wire::{Command, Direction, Fuse, Status};
use crate::{Catalog, Namespace, Subsystem};
use ana::ChangeCounts;
use authentication::Backlog;
use barriers::Barriers;
use controller::{Controller, ControllerKey};
use flushes::Flushes;
use hosts::Hosts;
use journal::Journal;
use log::Level;

/// The owner's name for one connection. It may be used again after [`Target::queue_closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(pub u16);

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
    /// When it is closed, unless its host has connected and authenticated by then.
    deadline: Option<Duration>,
    /// Set by a successful Connect.
    member: Option<Member>,
    /// Its host has connected, and has authenticated if it must.
    is_trusted: bool,
    authentication: Option<Box<Exchange>>,
    barriers: Barriers,
    /// The connection is ending, but drives may still hold its commands.
    closing: bool,
}

#[derive(Clone, Copy)]
struct Member {
    controller: ControllerKey,
    entries: u16,
    flow_control: bool,
}

/// A subsystem, with the state that outlasts a change of the catalog.
struct Served {
    offer: Subsystem,
    /// The namespaces as a host sees them that no reservation keeps out.
    view: Arc<[Namespace]>,
    /// By namespace id, for those that have ever had a registrant.
    reservations: BTreeMap<u32, Reservations>,
    ana_changes: ChangeCounts,
    flushes: Flushes,
}

/// An NVMe over Fabrics target, apart from its I/O commands.
///
/// The owner reports connections and commands, and carries out each [`Action`].
pub struct Target {
    catalog: Catalog,
    /// By a key that is never used again. Only a controller that has ended can name a missing one.
    subsystems: BTreeMap<usize, Served>,
    last_subsystem_key: usize,
    polling_cores: u16,
    random: Random,
    address: Ipv4Addr,
    discovery_generation: u64,
    queues: BTreeMap<QueueId, Queue>,
    controllers: BTreeMap<ControllerKey, Controller>,
    last_controller_id: u16,
    hosts: Hosts,
    /// The controller of each Abort that waits, by its ticket.
    aborting: BTreeMap<u64, ControllerKey>,
    /// I/O Connects that wait for their host's earlier connections.
    waiting_connects: Vec<Submission>,
    backlog: Backlog,
    /// The reservation commands that wait for their [`Action::Settle`], by its ticket.
    settling: BTreeMap<u64, (QueueId, u16)>,
    last_ticket: u64,
    journal: Journal,
    actions: VecDeque<Action>,
    now: Duration,
}

impl Target {
    /// A target without connections, whose I/O queues are spread over `polling_cores`.
    pub fn new(catalog: Catalog, polling_cores: u16, random: Random) -> Self {
        let mut target = Self {
            catalog: Catalog::default(),
            subsystems: BTreeMap::new(),
            last_subsystem_key: 0,
            polling_cores,
            random,
            address: Ipv4Addr::UNSPECIFIED,
            discovery_generation: 0,
            queues: BTreeMap::new(),
            controllers: BTreeMap::new(),
            last_controller_id: 0,
            hosts: Hosts::default(),
            aborting: BTreeMap::new(),
            waiting_connects: Vec::new(),
            backlog: Backlog::default(),
            settling: BTreeMap::new(),
            last_ticket: 0,
            journal: Journal::default(),
            actions: VecDeque::new(),
            now: Duration::ZERO,
        };
        target.replace_catalog(catalog);
        target.discovery_generation = 0;
        target
    }

    /// The oldest action that has not been carried out.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Takes a command from an admin queue or a queue that is not bound, or one that
    /// [`is_for_target`](crate::io::is_for_target).
    /// Its SGL describes `length` bytes; `data` holds them if the host sent them.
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
        let kind = command.fabrics_type();
        if kind == Some(fabrics::CONNECT) {
            return self.connect(submission);
        }
        let queue = &self.queues[&submission.queue];
        let key = queue.member.ok_or(Status::INVALID_OPCODE)?.controller;
        match (kind, queue.plan.queue_id) {
            (Some(fabrics::AUTHENTICATION_SEND), _) => self.take_message(key, submission),
            (Some(fabrics::AUTHENTICATION_RECEIVE), _) => self.give_message(key, submission),
            _ if !queue.is_trusted => Err(Status::AUTHENTICATION_REQUIRED),
            (Some(fabrics::PROPERTY_GET), 0) => self.get_property(key, command),
            (Some(fabrics::PROPERTY_SET), 0) => self.set_property(key, command),
            (None, 0) => self.admin(key, submission, usage),
            (None, _) if RESERVATION_COMMANDS.contains(&command.opcode) => {
                self.reservation_command(key, submission)
            }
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
                // An I/O queue can ask for far more of these than the heap could pad.
                let may_be_short = command.opcode == nvm::RESERVATION_REPORT
                    || command.fabrics_type() == Some(fabrics::AUTHENTICATION_RECEIVE);
                let fits = (may_be_short || outcome.data.len() == length as usize)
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

    fn queue(&mut self, id: QueueId) -> &mut Queue {
        let queue = self.queues.get_mut(&id);
        queue.expect("nothing refers to a queue that has closed")
    }

    fn served(&mut self, subsystem: usize) -> &mut Served {
        let served = self.subsystems.get_mut(&subsystem);
        served.expect("a subsystem's controllers end before it goes")
    }

    /// The controllers that have not ended and meet `condition`.
    fn controllers_where(&self, condition: impl Fn(&Controller) -> bool) -> Vec<ControllerKey> {
        let controllers = self.controllers.iter();
        let chosen = controllers.filter(|(_, it)| !it.has_ended() && condition(it));
        chosen.map(|(&key, _)| key).collect()
    }
}
