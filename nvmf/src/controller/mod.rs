//! The shared state of a target: its queues, its controllers and their timers.

mod abort;
mod action;
mod admin;
mod admission;
mod ana;
mod authentication;
mod changes;
mod closing;
mod connect;
mod controller_ids;
mod discovery;
mod events;
mod features;
mod flushes;
mod grants;
mod hints;
mod hosts;
mod identify;
mod journal;
mod load;
mod logs;
mod news;
mod notifications;
mod properties;
mod record;
mod refusal;
mod reservations;
mod state;
mod strangers;
#[cfg(test)]
mod tests;
mod timers;
mod tls;
mod totals;
mod views;

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

pub use action::{Action, FlushId, Outcome};
pub use admission::QueuePlan;
pub use logs::{Failure, Usage, UsageSource};
pub use state::ControllerView;
pub use totals::HostTotals;

use crate::auth::{Exchange, Random, TlsProof};
use crate::io::RESERVATION_COMMANDS;
use crate::reservation::Ledger;
use crate::wire::codes::admin::GET_LOG_PAGE;
use crate::wire::codes::{fabrics, nvm};
use crate::wire::{Command, Direction, Fuse, Status};
use crate::{Addresses, Catalog, Namespace, Subsystem};
use ana::ChangeCounts;
use authentication::Backlog;
use controller_ids::ControllerIds;
use flushes::Flushes;
use grants::Joinable;
use hosts::{Charge, Hosts};
use journal::Journal;
use log::Level;
use refusal::Refusal;
use state::{Controller, ControllerKey};
use strangers::StrangerPool;
use timers::Timers;

/// The owner's name for one connection. It may be used again after [`Target::queue_closed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(pub u16);

/// The bytes that the owner needs for a connection, from when it is admitted until it has closed.
pub type Footprint = fn(&QueuePlan) -> u64;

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
    /// Greater for each later connection.
    number: u64,
    /// Set by a successful Connect.
    member: Option<Member>,
    /// The controller that holds its Connect, while that waits.
    waits_for: Option<ControllerKey>,
    last_refusal: Option<Refusal>,
    /// Its host has connected, and has authenticated if it must.
    is_trusted: bool,
    /// What its host is charged. Without this, it is in one of the pools of strangers.
    charge: Option<Charge>,
    authentication: Option<Box<Exchange>>,
    /// The key with which its host last authenticated on it.
    proven_key: Option<crate::auth::Key>,
    tls: Option<Box<TlsProof>>,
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
    ana_changes: ChangeCounts,
    flushes: Flushes,
}

/// An NVMe over Fabrics target, apart from its I/O commands.
///
/// The owner reports connections and commands, and carries out each [`Action`].
///
/// What it keeps for a connection is bounded, and is charged when the connection is admitted. What
/// it does for a connection, a command or a timer depends on that host's own objects and on the
/// catalog. Other hosts add only the logarithm of a lookup.
pub struct Target {
    catalog: Catalog,
    /// By a key that is never used again. Only a controller that has ended can name a missing one.
    subsystems: BTreeMap<usize, Served>,
    last_subsystem_key: usize,
    subsystem_keys: BTreeMap<String, usize>,
    footprint: Footprint,
    random: Random,
    addresses: Addresses,
    discovery_generation: u64,
    queues: BTreeMap<QueueId, Queue>,
    controllers: BTreeMap<ControllerKey, Controller>,
    controller_ids: ControllerIds,
    hosts: Hosts,
    totals: totals::Totals,
    /// Discovery controllers, and connections that have yet to connect or authenticate.
    strangers: StrangerPool,
    /// Of the latter, the I/O connections from an address that has a controller.
    joining: StrangerPool,
    joinable: Joinable,
    /// When a connection is closed, unless its host has connected and authenticated by then.
    deadlines: Timers<QueueId>,
    keep_alives: Timers<ControllerKey>,
    /// The controllers whose I/O queues have yet to hear of a Set Features.
    with_new_features: BTreeSet<ControllerKey>,
    /// The controller of each Abort that waits, by its ticket.
    aborting: BTreeMap<u64, ControllerKey>,
    backlog: Backlog,
    ledger: Ledger,
    /// The subsystem and the namespace id of each volume.
    places: BTreeMap<u32, (usize, u32)>,
    pending: reservations::Pending,
    /// The reservation commands whose changes are being saved.
    drafted: Vec<reservations::Applied>,
    last_ticket: u64,
    journal: Journal,
    /// For the lines that anyone can cause, so that they do not crowd out the rest.
    stranger_journal: Journal,
    actions: VecDeque<Action>,
    now: Duration,
}

impl Target {
    /// A target without connections.
    pub fn new(catalog: Catalog, footprint: Footprint, random: Random) -> Self {
        let mut target = Self {
            catalog: Catalog::default(),
            subsystems: BTreeMap::new(),
            last_subsystem_key: 0,
            subsystem_keys: BTreeMap::new(),
            footprint,
            random,
            addresses: Addresses::default(),
            discovery_generation: 0,
            queues: BTreeMap::new(),
            controllers: BTreeMap::new(),
            controller_ids: ControllerIds::default(),
            hosts: Hosts::default(),
            totals: Default::default(),
            strangers: StrangerPool::default(),
            joining: StrangerPool::default(),
            joinable: Joinable::default(),
            deadlines: Timers::new(),
            keep_alives: Timers::new(),
            with_new_features: BTreeSet::new(),
            aborting: BTreeMap::new(),
            backlog: Backlog::default(),
            ledger: Ledger::new(),
            places: BTreeMap::new(),
            pending: Default::default(),
            drafted: Vec::new(),
            last_ticket: 0,
            journal: Journal::default(),
            stranger_journal: Journal::default(),
            actions: VecDeque::new(),
            now: Duration::ZERO,
        };
        target.replace_catalog(catalog);
        target.discovery_generation = 0;
        target
    }

    /// The oldest action that has not been carried out.
    pub fn next_action(&mut self) -> Option<Action> {
        // This comes last, so that all the commands of the owner's turn share their new views.
        if self.actions.is_empty() && self.pending.has_volatile_batch() {
            self.execute_volatile_batch();
        }
        self.actions.pop_front()
    }

    /// Takes a command from an admin queue or a queue that is not bound, or one that
    /// [`is_for_target`](crate::io::is_for_target).
    /// Its SGL describes `length` bytes; `data` holds them if the host sent them.
    /// A reply's data is on the heap and may be as long, so the owner must limit the sum of the
    /// lengths that it has outstanding.
    pub fn submit(
        &mut self,
        (queue, tag): (QueueId, u16),
        command: Command,
        length: u32,
        data: Vec<u8>,
        usage: &impl UsageSource,
    ) {
        if self.queues.get(&queue).is_some_and(|queue| !queue.closing) {
            self.touch(queue);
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
                // A host can ask for far more of these than the heap could pad.
                let may_be_short = [nvm::RESERVATION_REPORT, GET_LOG_PAGE]
                    .contains(&command.opcode)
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

    /// The same for a connection that is refused or dropped, which anyone can cause.
    pub fn warn_of_connection(&mut self, line: fmt::Arguments<'_>) {
        self.stranger_journal.write(self.now, Level::Warn, line);
    }

    /// Strangers' connections give way in the order in which they were last used.
    fn touch(&mut self, id: QueueId) {
        self.strangers.touch(id);
        self.joining.touch(id);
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

    /// The subsystem's controllers that have not ended and meet `condition`.
    fn controllers_in(
        &self,
        subsystem: Option<usize>,
        condition: impl Fn(&Controller) -> bool,
    ) -> Vec<ControllerKey> {
        let is_chosen = |it: &Controller| !it.has_ended() && condition(it);
        let keys = self.controller_ids.of(subsystem);
        keys.filter(|key| is_chosen(&self.controllers[key]))
            .collect()
    }

    /// The controllers that have not ended and meet `condition`.
    fn controllers_where(&self, condition: impl Fn(&Controller) -> bool) -> Vec<ControllerKey> {
        let controllers = self.controllers.iter();
        let chosen = controllers.filter(|(_, it)| !it.has_ended() && condition(it));
        chosen.map(|(&key, _)| key).collect()
    }
}
