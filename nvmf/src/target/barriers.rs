//! A host that makes another controller may have given its earlier connections up without our
//! hearing of it, and will send their writes again. The new controller gets no I/O queue until the
//! old copies have landed, or are behind a fence.

use alloc::vec::Vec;

use super::controller::ControllerKey;
use super::{Action, QueueId, Target};

/// One queue's barriers, which are numbered from 1 and pass in order.
#[derive(Default)]
pub(super) struct Barriers {
    raised: u64,
    passed: u64,
    has_stopped: bool,
}

impl Target {
    pub(super) fn await_earlier_controllers(&mut self, key: ControllerKey) {
        let host = &self.controllers[&key].host.nqn;
        let earlier: Vec<QueueId> = (self.controllers.values())
            .filter(|it| it.subsystem == key.subsystem && it.host.nqn == *host)
            .flat_map(|it| it.io_queues.values().copied())
            .filter(|id| self.queues[id].is_trusted && !self.queues[id].barriers.has_stopped)
            .collect();
        for id in earlier {
            let queue = self.queue(id);
            queue.barriers.raised += 1;
            let number = queue.barriers.raised;
            if !queue.closing {
                self.actions.push_back(Action::Barrier(id));
            }
            self.controller(key).awaited_barriers.push((id, number));
        }
    }

    /// Reports that the queue's oldest [`Action::Barrier`] has ended.
    pub fn passed(&mut self, id: QueueId) {
        if let Some(queue) = self.queues.get_mut(&id) {
            queue.barriers.passed += 1;
            let number = queue.barriers.passed;
            if let Some(member) = queue.member {
                self.fence(member.controller);
            }
            self.lift_barriers(id, number);
        }
    }

    /// Reports that the queue starts nothing more, and closes it. What the drives hold is fenced.
    pub fn queue_stopped(&mut self, id: QueueId) {
        self.close_queue(id);
        if let Some(queue) = self.queues.get_mut(&id) {
            queue.barriers.has_stopped = true;
            self.lift_barriers(id, u64::MAX);
        }
    }

    /// Lets the Connects go on that wait for nothing but the queue's barriers up to `last`.
    pub(super) fn lift_barriers(&mut self, id: QueueId, last: u64) {
        for controller in self.controllers.values_mut() {
            (controller.awaited_barriers).retain(|&(queue, number)| queue != id || number > last);
        }
        self.retry_connects();
    }
}
