//! The end of connections and controllers.

use alloc::sync::Arc;
use alloc::vec::Vec;

use log::Level;

use super::controller::ControllerKey;
use super::{Action, Queue, QueueId, Target};
use crate::Transport;

impl Target {
    /// Closes the connections whose time is up. Call it a few times a second.
    pub fn expire(&mut self) {
        let now = self.now;
        for controller in self.controllers.values().filter(|c| c.has_expired(now)) {
            let line = format_args!("{controller}: no keep-alive in time; closing its connections");
            self.journal.write(now, Level::Warn, line);
        }
        let is_overdue =
            |queue: &Queue| !queue.closing && queue.deadline.is_some_and(|it| now >= it);
        self.journal.catch_up(now);
        self.close_where(|target, queue| {
            is_overdue(queue)
                || (queue.member)
                    .is_some_and(|it| target.controllers[&it.controller].has_expired(now))
        });
    }

    /// Closes every connection.
    pub fn close_all(&mut self) {
        self.close_where(|_, _| true);
    }

    /// Closes every connection of one transport.
    pub fn close_all_of(&mut self, transport: Transport) {
        self.close_where(|_, queue| queue.plan.transport == transport);
    }

    pub(super) fn close_where(&mut self, condition: impl Fn(&Self, &Queue) -> bool) {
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
        let has_failed = (queue.authentication.take()).is_some_and(|it| it.verdict().is_some());
        self.actions.push_back(Action::Close(id));
        self.waiting_connects.retain(|it| it.queue != id);
        self.settling.retain(|_, (waiter, _)| *waiter != id);
        self.backlog.remove(id);
        let Some(key) = queue.member.map(|member| member.controller) else {
            return;
        };
        // A host without a key gives up at once, and one that has failed has had its line.
        let controller = &self.controllers[&key];
        if !queue.is_trusted && !has_failed && controller.key.is_some() && !controller.has_ended() {
            let line = format_args!("{controller}: did not authenticate; give it its key");
            self.journal.write(self.now, Level::Warn, line);
        }
        if queue.plan.queue_id == 0 {
            self.controller(key).end();
            self.close_io_queues(key);
        } else if queue.is_trusted {
            self.give_up_aborts(key, id);
            self.fence(key);
        }
    }

    /// Only the queue's worker knows whether it was idle, and by the time that it has said so the
    /// host may have sent its writes again on another path.
    pub(super) fn fence(&mut self, key: ControllerKey) {
        let Some(served) = key.subsystem.and_then(|it| self.subsystems.get(&it)) else {
            return;
        };
        // One fence after the last of several closures serves them all.
        (self.actions)
            .retain(|it| !matches!(it, Action::Fence(view) if Arc::ptr_eq(view, &served.view)));
        self.actions.push_back(Action::Fence(served.view.clone()));
    }

    pub(super) fn close_io_queues(&mut self, key: ControllerKey) {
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
            if let Some(controller) = gone.filter(|it| it.is_trusted && it.subsystem.is_some()) {
                self.hosts.remove(&controller.host.nqn);
                let line = format_args!("{controller}: disconnected");
                self.journal.write(self.now, Level::Info, line);
            }
        } else {
            self.continue_shutdown(member.controller);
        }
        self.lift_barriers(id, u64::MAX);
    }
}
