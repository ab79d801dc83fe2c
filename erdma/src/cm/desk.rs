//! The caller's side of the manager, which is the same in both modes.

use super::ingress::Ends;
use super::{ConnectionId, Event, Options};
use alloc::collections::{BTreeSet, VecDeque};
use core::net::Ipv4Addr;

/// A connection's ends, whether it is unanswered, and whether it waits for its peer to finish
/// setting up or closing.
pub(super) type Load = (Ends, bool, bool);

#[derive(Default)]
pub(super) struct Desk {
    pub options: Options,
    pub ports: BTreeSet<u16>,
    pub events: VecDeque<Event>,
    /// The connections that the next poll will open.
    pub dials: VecDeque<super::Dial>,
    last_id: u64,
}

impl Desk {
    pub fn new_id(&mut self) -> ConnectionId {
        self.last_id += 1;
        ConnectionId(self.last_id)
    }

    /// Queues an event, but a request that ends unseen just vanishes. So no peer can make events
    /// pile up, and the caller is not offered a connection that is known to be over.
    pub fn report(&mut self, event: Option<Event>) {
        let Some(event) = event else { return };
        let is_its_request =
            |queued: &Event| matches!(queued, Event::Request { id, .. } if *id == event.id());
        if matches!(event, Event::Disconnected { .. })
            && let Some(index) = self.events.iter().position(is_its_request)
        {
            self.events.remove(index);
        } else {
            self.events.push_back(event);
        }
    }

    /// Whether the limits leave room for `peer` beside `links`.
    pub fn admits(&self, peer: Ipv4Addr, links: impl Iterator<Item = Load>) -> bool {
        let (mut all, mut unanswered, mut from_peer) = (self.dials.len(), 0, 0);
        for (ends, is_unanswered, awaits_peer) in links {
            all += 1;
            unanswered += usize::from(is_unanswered);
            // A peer that never finishes must not take the other peers' room.
            from_peer += usize::from(*ends.peer.ip() == peer && (is_unanswered || awaits_peer));
        }
        all < self.options.max_connections
            && unanswered < self.options.max_handshakes
            && from_peer < self.options.max_handshakes_per_peer
    }
}
