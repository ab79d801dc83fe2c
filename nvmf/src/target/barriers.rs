//! A host that makes another controller may have given its earlier connections up without our
//! hearing of it, and will send their writes again. The new controller gets no I/O queue until the
//! old copies have landed, or are behind a fence.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use super::controller::{Controller, ControllerKey};
use super::{Action, QueueId, Target};

/// A queue has one barrier under way at most. Controllers that come meanwhile share the next.
#[derive(Default)]
pub(super) struct QueueBarriers {
    /// The number of the first controller that waits for the one under way, and for the next.
    running: Option<u64>,
    next: Option<u64>,
    has_stopped: bool,
}

#[derive(Default)]
pub(super) struct Barriers {
    last_number: u64,
    /// Those under way: by host, subsystem and the first controller that waits.
    running: BTreeSet<(u32, Option<usize>, u64, QueueId)>,
}

impl Barriers {
    pub fn hold(&self, controller: &Controller) -> bool {
        let (host, subsystem) = (controller.host_index, controller.subsystem);
        let last = (host, subsystem, controller.number, QueueId(u16::MAX));
        let mut earlier = self.running.range((host, subsystem, 0, QueueId(0))..=last);
        earlier.next().is_some()
    }
}

impl Target {
    pub(super) fn await_earlier_controllers(&mut self, key: ControllerKey) {
        self.barriers.last_number += 1;
        let number = self.barriers.last_number;
        self.controller(key).number = number;
        let earlier: Vec<QueueId> = (self.siblings(key))
            .flat_map(|it| self.controllers[&it].io_queues.values().copied())
            .filter(|id| self.queues[id].is_trusted && !self.queues[id].barriers.has_stopped)
            .collect();
        for id in earlier {
            let barriers = &mut self.queue(id).barriers;
            if barriers.running.is_some() {
                barriers.next.get_or_insert(number);
            } else {
                self.raise_barrier(id, key, number);
            }
        }
    }

    /// All controllers of the same host and subsystem.
    fn siblings(&self, key: ControllerKey) -> impl Iterator<Item = ControllerKey> {
        (self.hosts).controllers(&self.controllers[&key].host.nqn, key.subsystem)
    }

    fn raise_barrier(&mut self, id: QueueId, key: ControllerKey, number: u64) {
        let host = self.controllers[&key].host_index;
        (self.barriers.running).insert((host, key.subsystem, number, id));
        let queue = self.queue(id);
        queue.barriers.running = Some(number);
        if !queue.closing {
            self.actions.push_back(Action::Barrier(id));
        }
    }

    /// Reports that the queue's [`Action::Barrier`] has ended.
    pub fn passed(&mut self, id: QueueId) {
        if let Some(member) = self.queues.get(&id).and_then(|queue| queue.member) {
            self.fence(member.controller);
            self.lift_barrier(id);
        }
    }

    /// Reports that the queue starts nothing more, and closes it. What the drives hold is fenced.
    pub fn queue_stopped(&mut self, id: QueueId) {
        self.close_queue(id);
        if let Some(queue) = self.queues.get_mut(&id) {
            (queue.barriers.has_stopped, queue.barriers.next) = (true, None);
            self.lift_barrier(id);
        }
    }

    fn lift_barrier(&mut self, id: QueueId) {
        let queue = self.queue(id);
        let (Some(number), Some(member)) = (queue.barriers.running.take(), queue.member) else {
            return;
        };
        let (next, key) = (queue.barriers.next.take(), member.controller);
        let host = self.controllers[&key].host_index;
        (self.barriers.running).remove(&(host, key.subsystem, number, id));
        if let Some(next) = next {
            self.raise_barrier(id, key, next);
        }
        let is_freed = |key: &ControllerKey| {
            let controller = &self.controllers[key];
            !controller.waiting_connects.is_empty() && !self.barriers.hold(controller)
        };
        for key in self.siblings(key).filter(is_freed).collect::<Vec<_>>() {
            self.retry_connects(key, ..);
        }
    }
}
