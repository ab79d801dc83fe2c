//! One TCP connection, as its worker uses it.
#![allow(unsafe_code)]

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use erdma::{Error, PAGE_SIZE};
use nvmf::wire::Response;
use nvmf::{MAX_TRANSFER, QueuePlan};

use super::{Loan, Work};
use crate::Span;

/// The most pages in replies that have yet to be sent. Later ones wait where a change can stop them.
const MAX_REPLY_PAGES: usize = 2 * MAX_TRANSFER as usize / PAGE_SIZE;

struct Replying {
    number: u64,
    pages: usize,
    is_leased: bool,
}

pub(crate) struct Link {
    plan: QueuePlan,
    /// What has been posted since the last [`ring`](Self::ring).
    outbox: Vec<Work>,
    /// How many fetches and replies have been posted. It gives each its number.
    posted: u64,
    /// The number and slot of each fetch under way, oldest first.
    fetching: VecDeque<(u64, u16)>,
    replying: VecDeque<Replying>,
    reply_pages: usize,
    fault: Option<Error>,
}

impl Link {
    pub fn new(plan: QueuePlan) -> Self {
        let depth = plan.depth.into();
        Self {
            plan,
            outbox: Vec::with_capacity(depth),
            posted: 0,
            fetching: VecDeque::with_capacity(depth),
            replying: VecDeque::with_capacity(depth),
            reply_pages: 0,
            fault: None,
        }
    }

    pub fn plan(&self) -> &QueuePlan {
        &self.plan
    }

    pub fn fault(&self) -> Option<Error> {
        self.fault
    }

    pub fn fail(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    pub fn posted(&self) -> u64 {
        self.posted
    }

    /// The number of the oldest work that is under way. A host may answer fetches in any order,
    /// and one that it sits on holds this back.
    pub fn sent(&self) -> u64 {
        let fetch = self.fetching.front().map(|&(number, _)| number);
        let reply = self.replying.front().map(|it| it.number);
        fetch.into_iter().chain(reply).fold(self.posted, u64::min)
    }

    fn post(&mut self, work: Work) -> u64 {
        self.outbox.push(work);
        self.posted += 1;
        self.posted - 1
    }

    pub fn forget(&mut self, slot: u16) {
        self.outbox.push(Work::Forget(slot));
    }

    /// # Safety
    ///
    /// The pages of `sink` stay allocated until the fetch has been reported, or the server has
    /// closed the connection.
    pub unsafe fn fetch(&mut self, slot: u16, sink: Span<'_>) {
        // SAFETY: the caller's promise. The server drops the loan at either point.
        let number = self.post(Work::Fetch(slot, unsafe { Loan::new(sink) }));
        self.fetching.push_back((number, slot));
    }

    pub fn complete_fetch(&mut self, slot: u16) {
        self.fetching.retain(|&(_, awaited)| awaited != slot);
    }

    pub fn has_room_to_reply(&self, pages: usize) -> bool {
        self.reply_pages + pages <= MAX_REPLY_PAGES
    }

    pub fn reply(&mut self, slot: u16, payload: Loan, response: Response, is_leased: bool) {
        let pages = payload.bytes().pages().len();
        let number = self.post(Work::Reply(slot, payload, response));
        self.reply_pages += pages;
        self.replying.push_back(Replying {
            number,
            pages,
            is_leased,
        });
    }

    /// Gives how many of the oldest `count` replies were sent from a lease.
    pub fn complete_replies(&mut self, count: usize) -> usize {
        let mut leases = 0;
        for reply in self.replying.drain(..count) {
            self.reply_pages -= reply.pages;
            leases += usize::from(reply.is_leased);
        }
        leases
    }

    /// Takes all that was posted, for the server.
    pub fn ring(&mut self) -> impl Iterator<Item = Work> {
        self.outbox.drain(..)
    }
}
