//! Which connections are let in, and which of them get room for in-capsule data.

use alloc::collections::BTreeMap;
use core::net::Ipv4Addr;
use core::time::Duration;

use zerocopy::FromBytes;

use super::barriers::Barriers;
use super::controller::ControllerKey;
use super::{Queue, QueueId, Target};
use crate::wire::codes::fabrics;
use crate::wire::{Command, RdmaReject, RdmaRequest};
use crate::{IN_CAPSULE_BYTES, MAX_IO_QUEUES, MAX_QUEUE_DEPTH, Transport};

pub(super) const MAX_ADMIN_DEPTH: u16 = 32;
/// How long a connection may take to send Connect, and then to authenticate. A host opens all its
/// connections before it sends Connect on any.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
/// Limits on the connections that have yet to do either.
const MAX_UNTRUSTED: usize = 1024;
const MAX_UNTRUSTED_PER_ADDRESS: usize = 512;
/// Over TCP a Fabrics command always brings its data. The longest is an authentication's reply.
const FABRICS_DATA_BYTES: u32 = 1216;

/// The queues with in-capsule data of one address.
#[derive(Clone, Copy, Default)]
struct Claim {
    /// What its controllers have been granted.
    promised: u16,
    /// A closing queue does not count: its host may already be connecting its successor.
    open: u16,
}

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
    pub peer: Ipv4Addr,
    /// How the host is connected.
    pub transport: Transport,
}

impl QueuePlan {
    /// Whether it is an I/O queue with room for a write in each capsule.
    pub(super) fn takes_in_capsule_writes(&self) -> bool {
        self.queue_id != 0 && self.in_capsule_bytes == IN_CAPSULE_BYTES
    }
}

pub(super) fn max_depth(queue_id: u16) -> u16 {
    match queue_id {
        0 => MAX_ADMIN_DEPTH,
        _ => MAX_QUEUE_DEPTH,
    }
}

impl Target {
    /// Judges an RDMA connection request. If it is admitted, `id` names it from now on.
    pub fn admit(
        &mut self,
        id: QueueId,
        peer: Ipv4Addr,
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
        } else if !(2..=max_depth(queue_id)).contains(&depth) {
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
        };
        let admitted = self.enter(id, plan, request.controller_id.get());
        admitted.ok_or(RdmaReject::NoResources)
    }

    /// Admits a TCP connection, if there is room, as the queue that its `first` command asks for.
    /// If that is no valid Connect, it gets a queue on which to hear so.
    pub fn admit_stream(
        &mut self,
        id: QueueId,
        peer: Ipv4Addr,
        first: &Command,
    ) -> Option<QueuePlan> {
        let (queue_id, depth) = match (first.fabrics_type(), (first.dword::<10>() >> 16) as u16) {
            (Some(fabrics::CONNECT), queue_id @ 1..=MAX_IO_QUEUES) => {
                (queue_id, (first.dword::<11>() as u16).saturating_add(1))
            }
            _ => (0, MAX_ADMIN_DEPTH),
        };
        let plan = QueuePlan {
            queue_id,
            depth: depth.clamp(2, max_depth(queue_id)),
            in_capsule_bytes: match queue_id {
                0 => IN_CAPSULE_BYTES,
                _ => FABRICS_DATA_BYTES,
            },
            peer,
            transport: Transport::Tcp,
        };
        self.enter(id, plan, 0)
    }

    fn enter(&mut self, id: QueueId, mut plan: QueuePlan, controller_id: u16) -> Option<QueuePlan> {
        if !self.has_room_for_untrusted(plan.peer) {
            return None;
        }
        // A queue that goes without, although its controller needs it, is turned away at Connect.
        if plan.queue_id != 0
            && self.expects_in_capsule(plan.peer, controller_id)
            && self.affords_in_capsule_queue(plan.peer)
        {
            plan.in_capsule_bytes = IN_CAPSULE_BYTES;
        }
        self.queues.insert(
            id,
            Queue {
                plan,
                deadline: Some(self.now + PATIENCE),
                member: None,
                is_trusted: false,
                authentication: None,
                barriers: Barriers::default(),
                closing: false,
            },
        );
        Some(plan)
    }

    fn has_room_for_untrusted(&self, peer: Ipv4Addr) -> bool {
        let untrusted = || (self.queues.values()).filter(|it| !it.is_trusted && !it.closing);
        untrusted().count() < MAX_UNTRUSTED
            && untrusted().filter(|it| it.plan.peer == peer).count() < MAX_UNTRUSTED_PER_ADDRESS
    }

    /// Receive buffers are posted before Connect names the controller, and the id in the private
    /// data is optional. Without a match, any controller of that host may be the one.
    fn expects_in_capsule(&self, peer: Ipv4Addr, controller_id: u16) -> bool {
        let candidates = || {
            self.controllers
                .values()
                .filter(|c| c.host.address == peer && c.is_running())
        };
        let named = candidates().any(|c| c.id == controller_id);
        candidates().any(|c| c.has_in_capsule_data() && (c.id == controller_id || !named))
    }

    /// Claims go by address, since a connection has its buffers before it names its controller.
    fn in_capsule_claims(&self) -> BTreeMap<Ipv4Addr, Claim> {
        let mut claims = BTreeMap::<_, Claim>::new();
        for controller in self.controllers.values() {
            let claim = claims.entry(controller.host.address).or_default();
            claim.promised += controller.in_capsule_queues.unwrap_or(0);
        }
        for queue in self.queues.values().filter(|queue| !queue.closing) {
            claims.entry(queue.plan.peer).or_default().open +=
                u16::from(queue.plan.takes_in_capsule_writes());
        }
        claims
    }

    /// What is neither promised nor in use.
    fn spare_in_capsule_queues(&self) -> u16 {
        let per_queue = u64::from(MAX_QUEUE_DEPTH) * u64::from(IN_CAPSULE_BYTES);
        let budget = u16::try_from(self.catalog.in_capsule_budget / per_queue).unwrap_or(u16::MAX);
        let claims = self.in_capsule_claims().into_values();
        claims.fold(budget, |left, it| {
            left.saturating_sub(it.promised.max(it.open))
        })
    }

    fn affords_in_capsule_queue(&self, peer: Ipv4Addr) -> bool {
        let claim = self.in_capsule_claims().remove(&peer).unwrap_or_default();
        claim.open < claim.promised || self.spare_in_capsule_queues() > 0
    }

    /// Offers in-capsule data only while the budget has a queue for every polling core.
    pub(super) fn decide_in_capsule(&mut self, key: ControllerKey) {
        let wanted = self.polling_cores.min(MAX_IO_QUEUES);
        let affordable = self.spare_in_capsule_queues() >= wanted;
        let controller = self.controller(key);
        // A host that has already sized its queues did so without in-capsule data.
        let in_time = controller.features.io_queues.is_none() && controller.io_queues.is_empty();
        let offered = affordable && in_time && controller.subsystem.is_some();
        controller
            .in_capsule_queues
            .get_or_insert(if offered { wanted } else { 0 });
    }

    /// Grants up to `wanted` I/O queues. A controller with in-capsule data takes at most half of
    /// what is left of the budget, so that later hosts find some too.
    pub(super) fn grant_io_queues(&mut self, key: ControllerKey, wanted: u16) -> u16 {
        let spare = self.spare_in_capsule_queues();
        let controller = self.controller(key);
        let mut granted = wanted.min(MAX_IO_QUEUES);
        if let Some(held @ 1..) = &mut controller.in_capsule_queues {
            granted = granted.min((*held).max((*held + spare) / 2));
            *held = granted;
        }
        controller.features.io_queues = Some(granted);
        granted
    }
}
