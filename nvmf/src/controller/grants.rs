//! How many I/O queues a controller is granted, and whether they take in-capsule data.
//!
//! Nothing is set aside for a grant, because many hosts ask for far more queues than they connect.
//! It follows from the machine alone, and is small enough for several hosts to use all of it.

use alloc::collections::BTreeSet;

use super::load::Load;
use super::state::{Controller, ControllerKey};
use super::{QueuePlan, Target};
use crate::{IN_CAPSULE_BYTES, MAX_IO_QUEUES, MAX_QUEUE_DEPTH, Origin, Transport};

/// Eight hosts can connect a full grant at the greatest depth, and a ninth part is left over.
const GRANTS_IN_CAPACITY: u64 = 9;
/// A small machine still grants this many, as far as they fit in half of its capacity.
const USEFUL_GRANT: u64 = 16;

/// The I/O controllers that may still connect queues. A connection gets its receive buffers before
/// its Connect names the controller, so only its address and its private data tell what it needs.
#[derive(Default)]
pub(super) struct Joinable {
    /// By address, and then by whether they were offered in-capsule data.
    controllers: BTreeSet<(Origin, bool, ControllerKey)>,
    with_in_capsule: BTreeSet<ControllerKey>,
}

impl Joinable {
    pub fn insert(&mut self, controller: &Controller) {
        let entry @ (_, in_capsule, key) = Self::entry(controller);
        self.controllers.insert(entry);
        self.with_in_capsule.extend(in_capsule.then_some(key));
    }

    pub fn remove(&mut self, controller: &Controller) {
        self.controllers.remove(&Self::entry(controller));
        self.with_in_capsule.remove(&controller.table_key());
    }

    fn entry(it: &Controller) -> (Origin, bool, ControllerKey) {
        (
            Origin::of(it.host.address),
            it.has_in_capsule_data(),
            it.table_key(),
        )
    }

    /// The lowest id from `id` on among the address's controllers of one kind.
    fn first_from(&self, address: Origin, in_capsule: bool, id: u16) -> Option<u16> {
        let subsystem = None;
        let start = (address, in_capsule, ControllerKey { id, subsystem });
        let &(at, kind, key) = self.controllers.range(start..).next()?;
        ((at, kind) == (address, in_capsule)).then_some(key.id)
    }

    pub fn has_any_at(&self, address: Origin) -> bool {
        let has = |in_capsule| self.first_from(address, in_capsule, 0).is_some();
        has(true) || has(false)
    }

    /// Whether an I/O queue may be for a controller with in-capsule data. The `id` is zero if the
    /// host has not given it. A host may also connect its queues from a second address.
    pub fn needs_in_capsule(&self, address: Origin, id: u16) -> bool {
        let is_named = |in_capsule| self.first_from(address, in_capsule, id) == Some(id);
        if is_named(true) || is_named(false) {
            is_named(true)
        } else if self.has_any_at(address) {
            self.first_from(address, true, 0).is_some()
        } else {
            let subsystem = None;
            let mut later = self
                .with_in_capsule
                .range(ControllerKey { id, subsystem }..);
            later.next().is_some_and(|it| id == 0 || it.id == id)
        }
    }
}

impl Target {
    fn deepest_queue(&self, transport: Transport, in_capsule: bool) -> Load {
        self.load_of(&QueuePlan {
            queue_id: 1,
            depth: MAX_QUEUE_DEPTH,
            in_capsule_bytes: match in_capsule {
                true => IN_CAPSULE_BYTES,
                false => transport.fabrics_data_bytes(),
            },
            peer: core::net::Ipv4Addr::UNSPECIFIED.into(),
            service: 0,
            transport,
        })
    }

    /// The most I/O queues that any controller on this transport is granted.
    pub(super) fn full_grant(&self, transport: Transport) -> u16 {
        let queue = self.deepest_queue(transport, self.catalog.in_capsule_budget > 0);
        let in_all = self.hosts.capacity.bytes / queue.bytes;
        let grant = (in_all / GRANTS_IN_CAPACITY).max(USEFUL_GRANT.min(in_all / 2));
        grant.clamp(1, MAX_IO_QUEUES.into()) as u16
    }

    /// Offers in-capsule data to a host that is within its budget, if a full grant of such queues
    /// would be let in. The answer stands for as long as the controller does.
    pub(super) fn decide_in_capsule(&mut self, key: ControllerKey) {
        let controller = &self.controllers[&key];
        if controller.in_capsule.is_some() || key.subsystem.is_none() {
            return;
        }
        let host = &controller.host;
        // A host that has already sized its queues did so without in-capsule data.
        let in_time = controller.features.io_queues.is_none() && controller.io_queues.is_empty();
        let queues = self.deepest_queue(host.transport, true);
        let queues = queues.scaled(controller.full_grant.into(), 1);
        let is_offered = in_time
            && self.hosts.in_capsule(&host.nqn) < self.catalog.in_capsule_budget
            && self
                .hosts
                .affords(&host.nqn, Origin::of(host.address), queues)
            && queues.fits(self.room_for_joining());
        self.joinable.remove(controller);
        self.controller(key).in_capsule = Some(is_offered);
        self.joinable.insert(&self.controllers[&key]);
    }
}
