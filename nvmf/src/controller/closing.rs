//! The end of connections and controllers.

use alloc::vec::Vec;
use core::fmt::Display;
use core::time::Duration;

use log::Level;

use super::state::ControllerKey;
use super::{Action, Member, Queue, QueueId, Target};
use crate::Transport;

/// Frees the discovery connections of hosts that asked for no timer and went away.
const IDLE_DISCOVERY: Duration = Duration::from_secs(120);

impl Target {
    /// Closes the connections whose time is up, and passes changed features on to I/O queues.
    /// Call it a few times a second.
    pub fn expire(&mut self) {
        self.journal.catch_up(self.now);
        self.stranger_journal.catch_up(self.now);
        while let Some(key) = self.keep_alives.pop_due(self.now) {
            let controller = &self.controllers[&key];
            let line = format_args!("{controller}: no keep-alive in time; closing its connections");
            match key.subsystem {
                Some(_) => self.journal.write(self.now, Level::Warn, line),
                None => self.stranger_journal.write(self.now, Level::Warn, line),
            }
            if let Some(admin) = controller.admin_queue {
                self.close_queue(admin);
            }
        }
        while let Some(id) = self.deadlines.pop_due(self.now) {
            let queue = self.queue(id);
            if queue.member.is_none() && queue.last_refusal.is_none() {
                self.evict(id, "it did not complete a Connect in time");
            } else {
                self.close_queue(id);
            }
        }
        self.apply_features();
    }

    /// Restarts the Keep Alive Timer (NVMe 1.4, section 7.12).
    pub(super) fn restart_keep_alive(&mut self, key: ControllerKey) {
        let allowed = match (self.controller(key).keep_alive_timeout, key.subsystem) {
            (Duration::ZERO, Some(_)) => return self.keep_alives.cancel(key),
            (Duration::ZERO, None) => IDLE_DISCOVERY,
            // Some hosts send at the very end of the period.
            (timeout, _) => timeout + timeout / 4,
        };
        self.keep_alives.set(key, self.now + allowed);
    }

    /// Closes every connection.
    pub fn close_all(&mut self) {
        self.close_where(|_| true);
    }

    /// Closes every connection of one transport.
    pub fn close_all_of(&mut self, transport: Transport) {
        self.close_where(|queue| queue.plan.transport == transport);
    }

    fn close_where(&mut self, condition: impl Fn(&Queue) -> bool) {
        let chosen = self.queues.iter().filter(|(_, queue)| condition(queue));
        for id in chosen.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.close_queue(id);
        }
    }

    /// Closes a connection that no host is charged for, and says why.
    pub(super) fn evict(&mut self, id: QueueId, why: impl Display) {
        let peer = self.queue(id).plan.peer;
        self.warn_of_connection(format_args!("dropped a connection from {peer}: {why}"));
        self.start_closing(id);
    }

    /// Starts to close a connection that has failed or that its host has ended.
    pub fn close_queue(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get(&id).filter(|queue| !queue.closing) else {
            return;
        };
        // A host without a key gives up at once, and one that has failed has had its line.
        let has_failed = (queue.authentication.as_ref()).is_some_and(|it| it.verdict().is_some());
        if let Some(member) = queue.member.filter(|_| !queue.is_trusted && !has_failed)
            && let controller = &self.controllers[&member.controller]
            && controller.must_authenticate
            && !controller.has_ended()
        {
            let line = format_args!("{controller}: did not authenticate; give it its key");
            self.stranger_journal.write(self.now, Level::Warn, line);
        }
        self.start_closing(id);
    }

    fn start_closing(&mut self, id: QueueId) {
        let queue = self.queue(id);
        (queue.closing, queue.authentication) = (true, None);
        let (plan, member, is_trusted) = (queue.plan, queue.member, queue.is_trusted);
        let (waits_for, number) = (queue.waits_for.take(), queue.number);
        self.actions.push_back(Action::Close(id));
        self.deadlines.cancel(id);
        self.strangers.start_closing(id);
        self.joining.start_closing(id);
        self.backlog.remove(plan.origin(), number);
        if let Some(key) = waits_for {
            self.controller(key).waiting_connects.remove(&plan.queue_id);
        }
        let Some(key) = member.map(|member| member.controller) else {
            return;
        };
        if plan.queue_id == 0 {
            self.keep_alives.cancel(key);
            self.joinable.remove(&self.controllers[&key]);
            self.controller(key).end();
            self.close_io_queues(key);
            self.retry_connects(key, ..);
        } else if is_trusted {
            (self.pending).close_queue(&self.controllers[&key].host.nqn, id);
            self.give_up_aborts(key, id);
        }
    }

    pub(super) fn close_io_queues(&mut self, key: ControllerKey) {
        for id in self.controller(key).io_queues.clone().into_values() {
            self.close_queue(id);
        }
    }

    /// Reports that a connection is gone, and that no drive holds any command of it.
    pub fn queue_closed(&mut self, id: QueueId) {
        self.close_queue(id);
        // The id may name another connection before the owner takes its next action.
        self.actions
            .retain(|action| !matches!(action, Action::Close(queue) if *queue == id));
        self.strangers.remove(id);
        self.joining.remove(id);
        let Some(Queue {
            member: Some(Member {
                controller: key, ..
            }),
            plan,
            charge,
            ..
        }) = self.queues.remove(&id)
        else {
            return;
        };
        if let Some(charge) = charge {
            self.hosts.refund(&self.controllers[&key].host.nqn, charge);
        }
        let controller = self.controller(key);
        if plan.queue_id == 0 {
            controller.admin_queue = None;
        } else {
            controller.io_queues.remove(&plan.queue_id);
        }
        if controller.admin_queue.is_none() && controller.io_queues.is_empty() {
            self.remove_controller(key);
        } else {
            self.continue_shutdown(key);
            self.retry_connects(key, plan.queue_id..=plan.queue_id);
        }
    }

    /// Forgets a controller that has ended, and that no queue refers to any more.
    pub(super) fn remove_controller(&mut self, key: ControllerKey) {
        let Some(controller) = self.controllers.remove(&key) else {
            return;
        };
        self.controller_ids.release(key);
        self.hosts.remove_controller(&controller.host.nqn, key);
        self.with_new_features.remove(&key);
        if let Some(served) = key.subsystem.and_then(|it| self.subsystems.get_mut(&it)) {
            served.flushes.forget(key);
        }
        if controller.is_trusted && key.subsystem.is_some() {
            let line = format_args!("{controller}: disconnected");
            self.journal.write(self.now, Level::Info, line);
        }
    }
}
