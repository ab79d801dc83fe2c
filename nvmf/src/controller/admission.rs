//! Which connections are let in, and who is charged for each.
//!
//! A connection starts as a stranger's. Once its host has connected to a subsystem, and has
//! authenticated if it must, that host is charged for it. Strangers have a small capacity of their
//! own, in which they give way to newcomers. The I/O connections of an address that has a
//! controller wait apart from them, in what the hosts have left.

use core::net::IpAddr;
use core::time::Duration;

use zerocopy::FromBytes;

use super::hosts::{Charge, SHARE};
use super::load::Load;
use super::state::ControllerKey;
use super::{Queue, QueueId, Target};
use crate::wire::codes::fabrics;
use crate::wire::{Command, RdmaReject, RdmaRequest};
use crate::{IN_CAPSULE_BYTES, MAX_IO_QUEUES, MAX_QUEUE_DEPTH, Origin, Transport};

/// How long a connection may take to send Connect, and then to authenticate. A host opens all its
/// connections before it sends Connect on any.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
/// The admin queue that every controller must allow.
const USUAL_ADMIN_DEPTH: u16 = 32;

/// What all hosts together may have, and what strangers may have beside that.
const MAX_CONNECTIONS: u64 = 2048;
const MAX_CONTROLLERS: u64 = 1024;
const MAX_STRANGERS: u64 = 512;
/// Room for the deepest admin queue, however small the machine.
const LEAST_STRANGER_BYTES: u64 = 1 << 20;

/// The most that the target keeps for a connection: its records, its logs and a waiting Connect.
const QUEUE_BYTES: u64 = 6 << 10;
/// An exchange in the largest group, with its table of powers.
const EXCHANGE_BYTES: u64 = 28 << 10;
/// A controller's own view of one namespace, the view before that, its masks and its notices.
const NAMESPACE_BYTES: u64 = 320;

/// What the transport must provide for an admitted connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePlan {
    /// The queue's id within its controller: zero for an admin queue.
    pub queue_id: u16,
    /// How many commands may be outstanding.
    pub depth: u16,
    /// How many bytes may follow each command.
    pub in_capsule_bytes: u32,
    /// The host's address.
    pub peer: IpAddr,
    /// How the host is connected.
    pub transport: Transport,
    /// The number of the port that it connected to.
    pub service: u16,
}

impl QueuePlan {
    /// What its address counts as.
    pub fn origin(&self) -> Origin {
        Origin::of(self.peer)
    }

    /// Whether it is an I/O queue with room for a write in each capsule.
    pub(super) fn takes_in_capsule_writes(&self) -> bool {
        self.queue_id != 0 && self.in_capsule_bytes == IN_CAPSULE_BYTES
    }
}

impl Target {
    /// Judges an RDMA connection request. If it is admitted, `id` names it from now on.
    pub fn admit(
        &mut self,
        id: QueueId,
        peer: IpAddr,
        service: u16,
        private_data: &[u8],
    ) -> Result<QueuePlan, RdmaReject> {
        let (request, _) =
            RdmaRequest::read_from_prefix(private_data).map_err(|_| RdmaReject::Length)?;
        let queue_id = request.queue_id.get();
        let depth = request.send_entries_minus_one.get().saturating_add(1);
        if request.format != 0 {
            return Err(RdmaReject::Format);
        } else if queue_id > MAX_IO_QUEUES {
            return Err(RdmaReject::QueueId);
        } else if !(2..=MAX_QUEUE_DEPTH).contains(&depth) {
            return Err(RdmaReject::SendEntries);
        } else if request.receive_entries == 0 {
            return Err(RdmaReject::ReceiveEntries);
        }
        let plan = QueuePlan {
            queue_id,
            depth,
            in_capsule_bytes: 0,
            peer,
            transport: Transport::Rdma,
            service,
        };
        let admitted = self.enter(id, plan, request.controller_id.get());
        admitted.ok_or(RdmaReject::NoResources)
    }

    /// Admits a TCP connection, if there is room, as the queue that its `first` command asks for.
    /// If that is no valid Connect, it gets a queue on which to hear so.
    pub fn admit_stream(
        &mut self,
        id: QueueId,
        peer: IpAddr,
        service: u16,
        first: &Command,
    ) -> Option<QueuePlan> {
        let is_connect = first.fabrics_type() == Some(fabrics::CONNECT);
        let entries = (first.dword::<11>() as u16).saturating_add(1);
        let (queue_id, depth) = match (first.dword::<10>() >> 16) as u16 {
            queue_id @ 1..=MAX_IO_QUEUES if is_connect => (queue_id, entries),
            0 if is_connect => (0, entries.max(USUAL_ADMIN_DEPTH)),
            _ => (0, USUAL_ADMIN_DEPTH),
        };
        let plan = QueuePlan {
            queue_id,
            depth: depth.clamp(2, MAX_QUEUE_DEPTH),
            in_capsule_bytes: match queue_id {
                0 => IN_CAPSULE_BYTES,
                _ => Transport::Tcp.fabrics_data_bytes(),
            },
            peer,
            transport: Transport::Tcp,
            service,
        };
        self.enter(id, plan, 0)
    }

    fn enter(&mut self, id: QueueId, mut plan: QueuePlan, controller_id: u16) -> Option<QueuePlan> {
        let is_io = plan.queue_id != 0;
        if is_io && self.joinable.needs_in_capsule(plan.origin(), controller_id) {
            plan.in_capsule_bytes = IN_CAPSULE_BYTES;
        }
        let load = self.load_of(&plan);
        let (capacity, pool) = match is_io && self.joinable.has_any_at(plan.origin()) {
            true => (self.room_for_joining(), &mut self.joining),
            false => (self.room_for_strangers(), &mut self.strangers),
        };
        if !load.fits(capacity) || !pool.has_room(plan.origin(), load, capacity) {
            return None;
        }
        pool.insert(id, plan.origin(), load);
        self.last_ticket += 1;
        let queue = Queue {
            plan,
            number: self.last_ticket,
            member: None,
            waits_for: None,
            last_refusal: None,
            is_trusted: false,
            charge: None,
            authentication: None,
            proven_key: None,
            tls: None,
            closing: false,
        };
        self.queues.insert(id, queue);
        self.deadlines.set(id, self.now + PATIENCE);
        self.make_strangers_give_way();
        Some(plan)
    }

    fn make_strangers_give_way(&mut self) {
        while let Some(id) = (self.strangers.victim(self.room_for_strangers()))
            .or_else(|| self.joining.victim(self.room_for_joining()))
        {
            self.evict(id, "it uses no subsystem, and a newer one needs its place");
        }
    }

    pub(super) fn load_of(&self, plan: &QueuePlan) -> Load {
        let exchange = u64::from(!self.catalog.hosts.is_empty()) * EXCHANGE_BYTES;
        Load {
            connections: 1,
            controllers: 0,
            bytes: (self.footprint)(plan) + QUEUE_BYTES + exchange,
        }
    }

    /// Strangers get an eighth of the memory, and half as much again while some of them close.
    fn room_for_strangers(&self) -> Load {
        Load {
            connections: MAX_STRANGERS,
            controllers: 0,
            bytes: (self.catalog.connection_memory / 8).max(LEAST_STRANGER_BYTES),
        }
    }

    /// Registrations have their part set aside, so that no host's connections can prevent a fence.
    pub(super) fn room_for_hosts(&self) -> Load {
        Load {
            connections: MAX_CONNECTIONS,
            controllers: MAX_CONTROLLERS,
            bytes: self.catalog.connection_memory / 16 * 13 - self.ledger.memory(),
        }
    }

    /// As much as one host could be charged for.
    pub(super) fn room_for_joining(&self) -> Load {
        self.hosts.free().scaled(SHARE, SHARE + 1)
    }

    /// An admin queue is charged for its controller too.
    fn charge_for(&self, id: QueueId, subsystem: Option<usize>) -> Charge {
        let plan = &self.queues[&id].plan;
        let mut load = self.load_of(plan);
        if let Some(subsystem) = subsystem.filter(|_| plan.queue_id == 0) {
            load.controllers = 1;
            load.bytes += self.subsystems[&subsystem].view.len() as u64 * NAMESPACE_BYTES;
        }
        let in_capsule = u64::from(plan.depth) * u64::from(IN_CAPSULE_BYTES);
        Charge {
            address: plan.origin(),
            load,
            in_capsule: in_capsule * u64::from(plan.takes_in_capsule_writes()),
        }
    }

    pub(super) fn host_affords(&self, id: QueueId, subsystem: Option<usize>, nqn: &str) -> bool {
        let charge = self.charge_for(id, subsystem);
        self.hosts.affords(nqn, charge.address, charge.load)
    }

    /// Charges the controller's host for a connection, unless that would be over its share.
    pub(super) fn charge_host(&mut self, id: QueueId, key: ControllerKey) -> bool {
        let (charge, controller) = (self.charge_for(id, key.subsystem), &self.controllers[&key]);
        if !(self.hosts).affords(&controller.host.nqn, charge.address, charge.load) {
            return false;
        }
        self.controller(key).host_index = self.hosts.charge(&controller.host.nqn, charge);
        self.queue(id).charge = Some(charge);
        self.strangers.remove(id);
        self.joining.remove(id);
        true
    }
}
