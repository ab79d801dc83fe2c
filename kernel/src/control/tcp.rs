//! Joins TCP connections to the target and to their workers.

use alloc::boxed::Box;

use erdma::Machine;
use nvmf::wire::Command;

use super::{Card, Control};
use crate::drive::DriveQueue;
use crate::inbox::Inbox;
use crate::link::Link;
use crate::message::{Order, QueueOrder};
use crate::tcp::{self, Ends, Event};

const FULL: &str = "no room for another connection: disconnect some, or add memory";

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    pub(super) fn hear_streams(&mut self) {
        while let Some(event) = self.network.streams().next_event() {
            match event {
                Event::Request(ends, first) => {
                    if self.network.streams().is_requesting(ends)
                        && self.admit_stream(ends, &first).is_none()
                    {
                        self.warn_of_refusal(*ends.peer.ip(), FULL);
                        self.network.streams().refuse(ends);
                    }
                }
                Event::News(id, news) => self.order_queue(id, QueueOrder::Stream(news)),
                Event::Fault(peer, why) => self.warn_of_drop(peer, why),
                Event::Full(peer) => self.warn_of_refusal(peer, FULL),
                Event::Ended(id) => self.target.close_queue(id),
            }
        }
    }

    fn admit_stream(&mut self, ends: Ends, first: &Command) -> Option<()> {
        let peer = *ends.peer.ip();
        let id = self.free_id()?;
        let plan = self.target.admit_stream(id, peer, first)?;
        let inboxes = Inbox::new(&self.adapter, &plan).and_then(|it| it.share(&self.adapter));
        let [ours, theirs] = inboxes.inspect_err(|_| self.target.queue_closed(id)).ok()?;
        let worker = self.enter(id, plan, None);
        let link = Link::Tcp(Box::new(tcp::Link::new(plan)));
        // The news of its first command follows on the same channel.
        (self.workers[worker].channel).send(Order::Open(id, Box::new((link, theirs))));
        self.network.streams().open(ends, id, &plan, ours);
        Some(())
    }
}
