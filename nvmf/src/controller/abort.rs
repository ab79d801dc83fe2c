//! The Abort command (NVMe 1.4, section 5.1).

use super::state::ControllerKey;
use super::{Action, Handled, Outcome, QueueId, Submission, Target};
use crate::wire::Status;

/// How many Aborts a controller may have outstanding: Identify's ACL, plus one.
pub(super) const MAX_ABORTS: u8 = 4;

/// An Abort that waits for the owner of an I/O queue.
pub(super) struct PendingAbort {
    ticket: u64,
    tag: u16,
    victim: QueueId,
}

fn outcome(was_aborted: bool) -> Outcome {
    Outcome::result((!was_aborted).into())
}

impl Target {
    pub(super) fn abort(&mut self, key: ControllerKey, submission: &Submission) -> Handled {
        let named = submission.command.dword::<10>();
        let (queue_id, command_id) = (named as u16, (named >> 16) as u16);
        if queue_id == 0 {
            // Any admin command but an event request is already under way.
            let tag = self.controller(key).events.withdraw(command_id);
            let aborted =
                |tag| Action::Respond(submission.queue, tag, Status::ABORT_REQUESTED.into());
            self.actions.extend(tag.map(aborted));
            return Ok(Some(outcome(tag.is_some())));
        }
        let controller = &self.controllers[&key];
        let is_open = |id: &&QueueId| self.queues[id].is_trusted && !self.queues[id].closing;
        let Some(&victim) = controller.io_queues.get(&queue_id).filter(is_open) else {
            return Ok(Some(outcome(false)));
        };
        if submission.length != 0 {
            // It would hold a buffer for as long as it waits.
            return Err(Status::SGL_LENGTH);
        } else if controller.aborts.len() == usize::from(MAX_ABORTS) {
            return Err(Status::ABORT_LIMIT);
        }
        self.last_ticket += 1;
        let (ticket, tag) = (self.last_ticket, submission.tag);
        self.controller(key).aborts.push(PendingAbort {
            ticket,
            tag,
            victim,
        });
        self.aborting.insert(ticket, key);
        self.actions.push_back(Action::Abort {
            queue: victim,
            command_id,
            ticket,
        });
        Ok(None)
    }

    /// Reports how an [`Action::Abort`] ended. A ticket whose queue has begun to close is ignored.
    pub fn aborted(&mut self, ticket: u64, was_aborted: bool) {
        if let Some(&key) = self.aborting.get(&ticket) {
            self.complete_aborts(key, was_aborted, |it| it.ticket == ticket);
        }
    }

    /// An I/O queue is closing, so nothing more is known of its commands.
    pub(super) fn give_up_aborts(&mut self, key: ControllerKey, victim: QueueId) {
        self.complete_aborts(key, false, |it| it.victim == victim);
    }

    fn complete_aborts(
        &mut self,
        key: ControllerKey,
        was_aborted: bool,
        is_chosen: impl Fn(&PendingAbort) -> bool,
    ) {
        let Some(controller) = self.controllers.get_mut(&key) else {
            return;
        };
        let admin = controller.admin_queue.filter(|_| !controller.has_ended());
        for abort in controller.aborts.extract_if(.., |it| is_chosen(it)) {
            self.aborting.remove(&abort.ticket);
            let answer = |queue| Action::Respond(queue, abort.tag, outcome(was_aborted));
            self.actions.extend(admin.map(answer));
        }
    }
}
