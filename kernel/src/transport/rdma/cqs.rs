//! The completion queues of one poll group, as the listener hands places in them out.

use alloc::boxed::Box;
use alloc::vec::Vec;

use erdma::{Cq, CqHandle, CqOptions, Device, Machine, Pending};

use super::ToPoller;

/// The first completion queue holds three of the deepest queues, and each further one twice as
/// many as the last, so that even a thousand queues leave few to poll.
const FIRST_CQ_ENTRIES: usize = 2048;
const MOST_CQ_DOUBLINGS: usize = 5;

struct SharedCq {
    handle: CqHandle,
    queues: usize,
    has_failed: bool,
}

/// Each method tells the group's poller what it must know through `tell`.
pub(super) struct CqSet<M> {
    cqs: Vec<SharedCq>,
    next_cq: Option<Pending<Cq<M>>>,
    /// The group's RDMA connections, whether they have a place yet or not.
    connections: usize,
}

impl<M: Machine> CqSet<M> {
    pub fn new() -> Self {
        Self {
            cqs: Vec::new(),
            next_cq: None,
            connections: 0,
        }
    }

    pub fn add_connection(&mut self) {
        self.connections += 1;
    }

    /// Takes a place with room for `entries`, or gives `None` while a new queue is being made.
    pub fn join(
        &mut self,
        device: &Device<M>,
        entries: usize,
        tell: impl FnOnce(ToPoller<M>),
    ) -> erdma::Result<Option<CqHandle>> {
        if let Some(outcome) = self.next_cq.as_mut().and_then(Pending::poll) {
            self.next_cq = None;
            let cq = outcome?;
            self.cqs.push(SharedCq {
                handle: cq.handle().clone(),
                queues: 0,
                has_failed: false,
            });
            tell(ToPoller::AddCq(Box::new(cq)));
        }
        let fits = |cq: &&mut SharedCq| !cq.has_failed && cq.handle.room() >= entries;
        if let Some(cq) = self.cqs.iter_mut().find(fits) {
            cq.queues += 1;
            return Ok(Some(cq.handle.clone()));
        }
        let size = FIRST_CQ_ENTRIES << self.cqs.len().min(MOST_CQ_DOUBLINGS);
        let size = size.min(device.info().max_cq_entries).max(entries);
        self.next_cq
            .get_or_insert_with(|| device.create_cq(CqOptions::new(size)));
        Ok(None)
    }

    /// Gives no more places in a completion queue that has failed. It goes with its last queue.
    pub fn retire(&mut self, number: u32) {
        // The one that is being made has no number yet, and may be it.
        self.next_cq = None;
        for cq in &mut self.cqs {
            cq.has_failed |= cq.handle.number() == number;
        }
    }

    /// Drops every completion queue, after the adapter's reset.
    pub fn clear(&mut self, mut tell: impl FnMut(ToPoller<M>)) {
        self.next_cq = None;
        self.cqs
            .drain(..)
            .for_each(|cq| tell(ToPoller::DropCq(cq.handle.number())));
    }

    /// Forgets one connection, which had a place in `cq` if it got that far.
    pub fn remove_connection(&mut self, cq: Option<u32>, mut tell: impl FnMut(ToPoller<M>)) {
        self.connections -= 1;
        if let Some(left) = self
            .cqs
            .iter_mut()
            .find(|it| Some(it.handle.number()) == cq)
        {
            left.queues -= 1;
        }
        for unused in self.cqs.extract_if(.., |it| it.queues == 0) {
            tell(ToPoller::DropCq(unused.handle.number()));
        }
        if self.connections == 0 {
            self.next_cq = None;
        }
    }
}
