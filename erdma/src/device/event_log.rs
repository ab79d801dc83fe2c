//! Lets an endpoint and its caller each see every event of a device, whoever looks first.

use super::Event;
use super::events::EVENT_DEPTH;
use alloc::collections::VecDeque;

/// The events that one of the two has taken from the adapter, and the other has yet to see.
#[derive(Default)]
pub(super) struct EventLog {
    for_caller: VecDeque<Event>,
    /// Absent until an endpoint has asked for an event.
    for_endpoint: Option<VecDeque<Event>>,
}

impl EventLog {
    /// Adds an event that the adapter did not write. No endpoint acts on those.
    pub fn announce(&mut self, event: Event) {
        if self.for_caller.len() < EVENT_DEPTH {
            self.for_caller.push_back(event);
        }
    }

    pub fn next_for_caller(&mut self, poll: impl FnOnce() -> Option<Event>) -> Option<Event> {
        next(&mut self.for_caller, self.for_endpoint.as_mut(), poll)
    }

    pub fn next_for_endpoint(&mut self, poll: impl FnOnce() -> Option<Event>) -> Option<Event> {
        let own = self.for_endpoint.get_or_insert_default();
        next(own, Some(&mut self.for_caller), poll)
    }
}

fn next(
    own: &mut VecDeque<Event>,
    other: Option<&mut VecDeque<Event>>,
    poll: impl FnOnce() -> Option<Event>,
) -> Option<Event> {
    if let Some(event) = own.pop_front() {
        return Some(event);
    }
    let event = poll()?;
    // A reader that never looks must not fill the heap, nor miss the event that comes only once.
    if let Some(other) = other.filter(|it| it.len() < EVENT_DEPTH || event == Event::Unresponsive) {
        other.push_back(event);
    }
    Some(event)
}
