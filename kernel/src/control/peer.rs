//! The control core's record of one worker: its channel, its load and its completion queues.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use erdma::{Cq, CqHandle, CqOptions, Device, Machine, Pending};

use crate::channel::Channel;
use crate::message::{Event, Order};
use crate::storage::Gauges;

/// The first completion queue holds three of the deepest queues, and each further one twice as
/// many as the last, so that even a thousand queues leave few to poll.
const FIRST_CQ_ENTRIES: usize = 2048;
const MOST_CQ_DOUBLINGS: usize = 5;

struct SharedCq {
    handle: CqHandle,
    queues: usize,
    has_failed: bool,
}

pub(super) struct Peer<M: Machine> {
    pub channel: Channel<Order<M>, Event<M>>,
    /// The queues that it has been given, or is about to be.
    pub load: usize,
    pub gauges: Arc<Gauges>,
    cqs: Vec<SharedCq>,
    next_cq: Option<Pending<Cq<M>>>,
}

impl<M: Machine> Peer<M> {
    pub fn new(channel: Channel<Order<M>, Event<M>>) -> Self {
        Self {
            channel,
            load: 0,
            gauges: Arc::default(),
            cqs: Vec::new(),
            next_cq: None,
        }
    }

    /// Takes a place in a completion queue with room for `entries`, or gives `None` while a new
    /// one is being made.
    pub fn join_cq(
        &mut self,
        device: &Device<M>,
        entries: usize,
    ) -> erdma::Result<Option<CqHandle>> {
        if let Some(outcome) = self.next_cq.as_mut().and_then(Pending::poll) {
            self.next_cq = None;
            let cq = outcome?;
            self.cqs.push(SharedCq {
                handle: cq.handle().clone(),
                queues: 0,
                has_failed: false,
            });
            self.channel.send(Order::AddCq(Box::new(cq)));
        }
        let fits = |cq: &&mut SharedCq| !cq.has_failed && cq.handle.room() >= entries;
        if let Some(cq) = self.cqs.iter_mut().find(fits) {
            cq.queues += 1;
            return Ok(Some(cq.handle.clone()));
        }
        let size = (FIRST_CQ_ENTRIES << self.cqs.len().min(MOST_CQ_DOUBLINGS))
            .min(device.info().max_cq_entries);
        self.next_cq
            .get_or_insert_with(|| device.create_cq(CqOptions::new(size.max(entries))));
        Ok(None)
    }

    /// Gives no more places in a completion queue that has failed. It goes with its last queue.
    pub fn retire_cq(&mut self, number: u32) {
        // The one that is being made has no number yet, and may be it.
        self.next_cq = None;
        for cq in &mut self.cqs {
            cq.has_failed |= cq.handle.number() == number;
        }
    }

    /// Drops every completion queue, after the adapter's reset.
    pub fn drop_cqs(&mut self) {
        self.next_cq = None;
        for cq in self.cqs.drain(..) {
            self.channel.send(Order::DropCq(cq.handle.number()));
        }
    }

    /// Forgets one queue, which had a place in `cq` if it got that far.
    pub fn remove_queue(&mut self, cq: Option<u32>) {
        self.load -= 1;
        if let Some(left) = self
            .cqs
            .iter_mut()
            .find(|shared| Some(shared.handle.number()) == cq)
        {
            left.queues -= 1;
        }
        for unused in self.cqs.extract_if(.., |shared| shared.queues == 0) {
            self.channel.send(Order::DropCq(unused.handle.number()));
        }
        if self.load == 0 {
            self.next_cq = None;
        }
    }
}
