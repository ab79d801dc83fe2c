//! Asynchronous event requests, and the notices that complete them (NVMe 1.4, section 5.2).

use alloc::collections::VecDeque;

use super::state::ControllerKey;
use super::{Action, Handled, Outcome, Submission, Target};
use crate::wire::Status;
use crate::wire::codes::log;

pub(super) const MAX_EVENT_REQUESTS: u8 = 4;
/// The bits of the event configuration feature, and of Identify's OAES.
pub(super) const NAMESPACE_NOTICES: u32 = 1 << 8;
pub(super) const ANA_NOTICES: u32 = 1 << 11;
pub(super) const DISCOVERY_NOTICES: u32 = 1 << 31;

/// What a notice is about. Each has a log, and the earlier ones are delivered first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    Ana,
    Namespaces,
    Discovery,
    Reservations,
}

impl Topic {
    const ALL: [Self; 4] = [
        Self::Ana,
        Self::Namespaces,
        Self::Discovery,
        Self::Reservations,
    ];

    pub fn of_log(id: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|topic| topic.result()[2] == id)
    }

    /// The event's type, its information and its log.
    fn result(self) -> [u8; 4] {
        match self {
            Self::Ana => [2, 3, log::ANA, 0],
            Self::Namespaces => [2, 0, log::CHANGED_NAMESPACES, 0],
            Self::Discovery => [2, 0xf0, log::DISCOVERY, 0],
            Self::Reservations => [6, 0, log::RESERVATION_NOTIFICATION, 0],
        }
    }

    /// Whether a host with this event configuration wants it.
    pub fn is_enabled(self, notices: u32) -> bool {
        match self {
            Self::Ana => notices & ANA_NOTICES != 0,
            Self::Namespaces => notices & NAMESPACE_NOTICES != 0,
            Self::Discovery => notices & DISCOVERY_NOTICES != 0,
            Self::Reservations => true,
        }
    }
}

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
    notices: [Notice; Topic::ALL.len()],
}

impl Events {
    pub fn into_requests(self) -> impl Iterator<Item = u16> {
        self.requests.into_iter().map(|(tag, _)| tag)
    }

    /// Takes back the request with this command id, and gives its tag.
    pub fn withdraw(&mut self, command_id: u16) -> Option<u16> {
        let index = self.requests.iter().position(|&(_, id)| id == command_id)?;
        self.requests.remove(index).map(|(tag, _)| tag)
    }

    pub fn acknowledge(&mut self, topic: Topic) {
        self.notices[topic as usize] = Notice::Quiet;
    }

    fn deliver(&mut self) -> Option<(u16, Outcome)> {
        let index = self.notices.iter().position(|&it| it == Notice::Raised)?;
        let (tag, _) = self.requests.pop_front()?;
        self.notices[index] = Notice::Delivered;
        let result = u32::from_le_bytes(Topic::ALL[index].result());
        Some((tag, Outcome::result(result.into())))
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

    /// Tells a controller's host that a log has changed, if it wants to know and does not yet.
    pub(super) fn announce(&mut self, key: ControllerKey, topic: Topic) {
        let controller = self.controller(key);
        let notice = &mut controller.events.notices[topic as usize];
        if topic.is_enabled(controller.features.notices) && *notice == Notice::Quiet {
            *notice = Notice::Raised;
        }
        if let Some(queue) = controller.admin_queue
            && let Some((tag, outcome)) = controller.events.deliver()
        {
            self.actions.push_back(Action::Respond(queue, tag, outcome));
        }
    }
}
