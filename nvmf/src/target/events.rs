//! Asynchronous event requests, the notices that complete them, and Abort.

use alloc::collections::VecDeque;

use super::controller::ControllerKey;
use super::{Action, Handled, Outcome, Submission, Target};
use crate::wire::Status;

pub(super) const MAX_EVENT_REQUESTS: u8 = 4;
/// The bits of the event configuration feature, and of Identify's OAES.
pub(super) const NAMESPACE_NOTICES: u32 = 1 << 8;
pub(super) const DISCOVERY_NOTICES: u32 = 1 << 31;

const DISCOVERY_LOG_CHANGED: u64 = 0x0070_f002;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Notice {
    #[default]
    Quiet,
    /// Waits for a request to complete.
    Raised,
    /// Further changes are not announced until the host has read the log.
    Delivered,
}

#[derive(Debug, Default)]
pub(super) struct Events {
    /// The tag and command id of each outstanding request.
    requests: VecDeque<(u16, u16)>,
    discovery: Notice,
}

impl Events {
    pub fn into_requests(self) -> impl Iterator<Item = u16> {
        self.requests.into_iter().map(|(tag, _)| tag)
    }

    pub fn acknowledge_discovery(&mut self) {
        self.discovery = Notice::Quiet;
    }

    fn deliver(&mut self) -> Option<(u16, Outcome)> {
        if self.discovery != Notice::Raised {
            return None;
        }
        let (tag, _) = self.requests.pop_front()?;
        self.discovery = Notice::Delivered;
        Some((tag, Outcome::result(DISCOVERY_LOG_CHANGED)))
    }
}

impl Target {
    pub(super) fn request_event(&mut self, key: ControllerKey, submission: &Submission) -> Handled {
        let events = &mut self.controller(key).events;
        if submission.length != 0 {
            // It would hold a buffer for as long as it waits.
            return Err(Status::SGL_LENGTH);
        } else if events.requests.len() == usize::from(MAX_EVENT_REQUESTS) {
            return Err(Status::ASYNC_EVENT_LIMIT);
        }
        events
            .requests
            .push_back((submission.tag, submission.command.id.get()));
        if let Some((tag, outcome)) = events.deliver() {
            self.actions
                .push_back(Action::Respond(submission.queue, tag, outcome));
        }
        Ok(None)
    }

    pub(super) fn announce_discovery_change(&mut self) {
        for controller in self.controllers.values_mut() {
            let wanted = controller.features.notices & DISCOVERY_NOTICES != 0;
            if wanted && controller.events.discovery == Notice::Quiet {
                controller.events.discovery = Notice::Raised;
            }
            if let Some(queue) = controller.admin_queue
                && let Some((tag, outcome)) = controller.events.deliver()
            {
                self.actions.push_back(Action::Respond(queue, tag, outcome));
            }
        }
    }

    /// Only an event request can be aborted: any other command is already under way.
    pub(super) fn abort(&mut self, key: ControllerKey, submission: &Submission) -> Outcome {
        const NOT_ABORTED: u64 = 1;
        let victim = submission.command.dword::<10>();
        let (queue_id, command_id) = (victim as u16, (victim >> 16) as u16);
        let requests = &mut self.controller(key).events.requests;
        let index = requests
            .iter()
            .position(|&(_, id)| queue_id == 0 && id == command_id);
        let Some((tag, _)) = index.and_then(|index| requests.remove(index)) else {
            return Outcome::result(NOT_ABORTED);
        };
        let aborted = Status::ABORT_REQUESTED.into();
        self.actions
            .push_back(Action::Respond(submission.queue, tag, aborted));
        Outcome::result(0)
    }
}
