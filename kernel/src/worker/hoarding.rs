//! Drops a connection that sits on buffers for which another host waits.
//!
//! A command holds its buffers until its data has moved, and a host decides when that is. One that
//! keeps nobody waiting is left alone, so a connection outlasts a brief outage.

use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use erdma::{Error, Machine};

use super::Worker;
use super::queue::Queue;
use crate::drive::DriveQueue;

/// How long a connection's sends may stand still while it keeps another host waiting.
const PATIENCE: Duration = Duration::from_secs(2);

/// Sends that were under way at a review, and have not moved since.
#[derive(Clone, Copy)]
pub(super) struct Standstill {
    sent: u64,
    since: Duration,
}

impl<M: Machine> Queue<M> {
    fn peer(&self) -> Option<Ipv4Addr> {
        Some(self.link.as_ref()?.plan().peer)
    }

    fn is_hoarding(&mut self, now: Duration) -> bool {
        let under_way = self.link.as_ref().filter(|it| it.mark_sends().is_some());
        self.standstill = under_way.map(|link| {
            let earlier = self.standstill.filter(|it| it.sent == link.sent());
            let (sent, since) = (link.sent(), now);
            earlier.unwrap_or(Standstill { sent, since })
        });
        let mut commands = self.commands.iter().flatten();
        self.standstill.is_some_and(|it| now >= it.since + PATIENCE)
            && (!self.sending.is_empty() || commands.any(|it| it.lease.is_some()))
    }
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    pub(super) fn drop_hoarders(&mut self) {
        if self.core.awaiting_buffers.iter().all(|it| it.is_empty()) {
            return;
        }
        let (now, queues) = (self.core.now, self.queues.by_id.iter_mut().flatten());
        let hoarders = queues.filter_map(|it| it.is_hoarding(now).then(|| (it.id, it.peer())));
        for (id, hoarder) in hoarders.collect::<Vec<_>>() {
            let mut waiting = self.core.awaiting_buffers.iter().flatten();
            if waiting
                .any(|tag| (self.queues.get(tag.queue)).is_some_and(|it| it.peer() != hoarder))
                && let Some(link) = self.queues.get(id).and_then(|it| it.link.as_mut())
            {
                link.fail(Error::Timeout("it to take data, while others lack buffers"));
                self.stop(id);
            }
        }
    }
}
