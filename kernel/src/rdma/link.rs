//! One connection's QP and keys, as its worker uses them.
#![allow(unsafe_code)]

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use erdma::{
    Access, Completion, Device, Error, FastRegion, MAX_SGES, Machine, Operation, Payload, Qp,
    QpHandle, Region, Remote, Request, Sge,
};
use nvmf::QueuePlan;
use nvmf::wire::{Command, Data, Keyed, Response};
use zerocopy::IntoBytes;

use super::Teardown;
use crate::Span;
use crate::inbox::{Inbox, OWN_SLOTS};

/// A registration and a read, of two WQEBBs each at most.
const FETCH_WQEBBS: usize = 4;
/// A write with a full list of SGEs.
const WRITE_WQEBBS: usize = 1 + MAX_SGES / 2;
/// A send with the response inline.
const RESPONSE_WQEBBS: usize = 1;
/// A send's token holds the count of leases so far. This bit marks that of a fetch.
const FETCH_TOKEN: u32 = 1 << 16;

/// What the completion of a send means for the worker.
pub(crate) struct Sent {
    /// The adapter has finished with this many more leases.
    pub leases: usize,
    /// The slot whose data has been fetched.
    pub fetched: Option<u16>,
}

/// Why a fetch cannot be posted yet.
pub(crate) enum Shortage {
    /// Earlier work must complete.
    Wait,
    /// The same, but more keys would help.
    AskForKeys,
}

pub(crate) struct Link<M> {
    qp: Qp<M>,
    /// The inbox, as the adapter knows it. No peer can reach it but by sending.
    region: Region,
    plan: QueuePlan,
    /// A key opens one command's buffer to the host's adapter, for as long as the fetch takes.
    keys: Vec<FastRegion>,
    idle_keys: Vec<usize>,
    may_ask_for_keys: bool,
    /// The slot and key of each fetch under way, oldest first.
    fetching: VecDeque<(u16, usize)>,
    leases_posted: u16,
    leases_completed: u16,
    /// The WQEBBs of all sends that have completed.
    sent: u64,
    fault: Option<Error>,
}

impl<M: Machine> Link<M> {
    /// Posts a receive for every slot.
    pub(super) fn new(
        qp: Qp<M>,
        plan: QueuePlan,
        (inbox, region): (&Inbox, Region),
        keys: Vec<FastRegion>,
    ) -> Self {
        let mut link = Self {
            qp,
            region,
            plan,
            keys: Vec::new(),
            idle_keys: Vec::new(),
            may_ask_for_keys: false,
            fetching: VecDeque::new(),
            leases_posted: 0,
            leases_completed: 0,
            sent: 0,
            fault: None,
        };
        link.add_keys(keys);
        (0..plan.depth).for_each(|slot| link.expect_capsule(inbox, slot));
        link.ring();
        link
    }

    pub fn plan(&self) -> &QueuePlan {
        &self.plan
    }

    pub fn handle(&self) -> &QpHandle {
        self.qp.handle()
    }

    /// The first thing that went wrong, if anything has.
    pub fn fault(&self) -> Option<Error> {
        self.fault
    }

    /// An empty list means that there are no more to be had.
    pub fn add_keys(&mut self, keys: Vec<FastRegion>) {
        self.may_ask_for_keys = !keys.is_empty();
        self.idle_keys
            .extend(self.keys.len()..self.keys.len() + keys.len());
        self.keys.extend(keys);
        self.fetching.reserve(self.keys.len());
    }

    pub fn destroy(self, device: &Device<M>) -> Teardown {
        Teardown::start(device, self.qp, (self.region, self.keys))
    }

    #[inline(always)]
    fn note(&mut self, outcome: erdma::Result<()>) {
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    /// The next [`ring`](Self::ring) reports it.
    #[cold]
    #[inline(never)]
    pub fn fail(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    /// Gives the token of the work that has completed, unless the link has failed.
    #[inline(always)]
    fn retire(&mut self, completion: Completion) -> Option<u32> {
        let token = self.qp.complete(&completion);
        let token = token.map_err(|error| self.fail(error)).ok()?;
        self.note(completion.status().map_err(Error::Work));
        self.fault.is_none().then_some(token)
    }

    /// Gives the slot in which a command has arrived, and how many bytes followed the command.
    #[inline(always)]
    pub fn complete_receive(&mut self, completion: Completion) -> Option<(u16, u32)> {
        let slot = self.retire(completion)? as u16;
        let data_bytes = completion.length().wrapping_sub(Command::SIZE as u32);
        if completion.operation() != Operation::Receive || data_bytes > self.plan.in_capsule_bytes {
            self.fail(Error::Protocol("a message that is not a command capsule"));
            return None;
        }
        Some((slot, data_bytes))
    }

    #[inline(always)]
    pub fn complete_sends(&mut self, completion: Completion) -> Option<Sent> {
        let room = self.qp.send_room();
        let token = self.retire(completion)?;
        self.sent += (self.qp.send_room() - room) as u64;
        let leases = (token as u16).wrapping_sub(self.leases_completed).into();
        self.leases_completed = token as u16;
        let fetch = if token & FETCH_TOKEN != 0 {
            self.fetching.pop_front()
        } else {
            None
        };
        self.idle_keys.extend(fetch.map(|(_, key)| key));
        Some(Sent {
            leases,
            fetched: fetch.map(|(slot, _)| slot),
        })
    }

    /// The WQEBBs of all sends so far.
    pub fn posted(&self) -> u64 {
        self.sent + (self.qp.send_capacity() - self.qp.send_room()) as u64
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    #[inline(always)]
    pub fn expect_capsule(&mut self, inbox: &Inbox, slot: u16) {
        let buffer = self.region.sge(inbox.range(slot)).expect(OWN_SLOTS);
        let posted = self.qp.post_receive(buffer, slot.into());
        self.note(posted);
    }

    /// Reads the data of the command in `slot` from the host into `sink`.
    ///
    /// # Safety
    ///
    /// The pages of `sink` stay allocated until [`Sent`] reports the fetch,
    /// or the link has been destroyed.
    pub unsafe fn fetch(
        &mut self,
        slot: u16,
        source: Keyed,
        sink: Span<'_>,
    ) -> Result<(), Shortage> {
        if self.qp.send_room() < FETCH_WQEBBS {
            return Err(Shortage::Wait);
        }
        let Some(index) = self.idle_keys.pop() else {
            let ask = core::mem::take(&mut self.may_ask_for_keys);
            return Err(if ask {
                Shortage::AskForKeys
            } else {
                Shortage::Wait
            });
        };
        self.fetching.push_back((slot, index));
        let key = &mut self.keys[index];
        let pages = sink.pages().iter().map(|page| page.bus);
        // SAFETY: the caller's promise. The read invalidates the key, which stays off the idle
        // list until that has completed.
        let mapped = unsafe { key.map_pages(pages, sink.offset(), sink.len(), Access::READ_SINK) };
        let posted = mapped.and_then(|()| {
            self.qp.post(Request::register(key))?;
            let read = Request::read_with_invalidate(key.sge(..)?, remote(source));
            self.qp.post(
                read.token(FETCH_TOKEN | u32::from(self.leases_posted))
                    .signalled(),
            )
        });
        self.note(posted);
        Ok(())
    }

    /// Whether the send ring takes a reply whose payload lies in this many `pages`.
    #[inline]
    pub fn has_room_to_reply(&self, pages: usize) -> bool {
        self.qp.send_room() >= pages.div_ceil(MAX_SGES) * WRITE_WQEBBS + RESPONSE_WQEBBS
    }

    /// Says that the next reply is sent from a lease, to be counted in [`Sent::leases`].
    #[inline]
    pub fn count_lease(&mut self) {
        self.leases_posted = self.leases_posted.wrapping_add(1);
    }

    /// Writes `payload` to the command's `data`, then sends `response`. The slot is free again.
    ///
    /// # Safety
    ///
    /// The pages of `payload` stay allocated until [`Sent`] has counted the
    /// reply's lease, or the link has been destroyed.
    #[inline]
    pub unsafe fn reply(
        &mut self,
        inbox: &Inbox,
        slot: u16,
        (payload, data): (Span<'_>, Data),
        response: Response,
    ) {
        self.expect_capsule(inbox, slot);
        if let Data::Keyed(target) = data {
            // SAFETY: the caller's promise.
            let written = unsafe { self.write(payload, remote(target)) };
            self.note(written);
        }
        self.respond(data, response);
    }

    /// The same for a payload that starts at `bus` and is contiguous for the adapter.
    ///
    /// # Safety
    ///
    /// As for [`reply`](Self::reply), for as many bytes as `target` holds.
    #[inline(always)]
    pub unsafe fn reply_from(
        &mut self,
        inbox: &Inbox,
        slot: u16,
        (bus, target): (u64, Keyed),
        response: impl FnOnce() -> Response,
    ) {
        self.expect_capsule(inbox, slot);
        // SAFETY: the caller's promise. The adapter only reads these bytes.
        let bytes = unsafe { Sge::from_bus(bus, target.length, self.qp.dma_key()) };
        self.post(Request::write(&bytes, remote(target)));
        self.respond(Data::Keyed(target), response());
    }

    /// The same for a command whose data came in its capsule.
    #[inline(always)]
    pub fn confirm(&mut self, inbox: &Inbox, slot: u16, response: Response) {
        self.expect_capsule(inbox, slot);
        self.respond(Data::None, response);
    }

    #[inline(always)]
    fn respond(&mut self, data: Data, response: Response) {
        // A response that follows a write which could not be posted would claim data never sent.
        if self.fault.is_some() {
            core::hint::cold_path();
            return;
        }
        let bytes = Payload::Inline(response.as_bytes());
        let token = self.leases_posted.into();
        match data {
            Data::Keyed(Keyed {
                key,
                invalidate: true,
                ..
            }) => self.post(Request::send_with_invalidate(bytes, key).token(token)),
            _ => self.post(Request::send(bytes).token(token)),
        }
    }

    #[inline(always)]
    fn post(&mut self, request: Request<'_>) {
        let posted = self.qp.post(request);
        self.note(posted);
    }

    /// # Safety
    ///
    /// As for [`reply`](Self::reply).
    #[inline]
    unsafe fn write(&mut self, payload: Span<'_>, mut target: Remote) -> erdma::Result<()> {
        let key = self.qp.dma_key();
        // SAFETY: the caller's promise. The adapter only reads these bytes.
        let mut runs = payload
            .runs()
            .map(|(bus, len)| unsafe { Sge::from_bus(bus, len as u32, key) });
        let mut left = payload.len() as u32;
        while let Some(first) = runs.next() {
            if first.length() == left {
                return self.qp.post(Request::write(&first, target));
            }
            let mut sges = [first; MAX_SGES];
            let mut count = 1;
            for (sge, run) in sges[1..].iter_mut().zip(&mut runs) {
                *sge = run;
                count += 1;
            }
            self.qp.post(Request::write(&sges[..count], target))?;
            let written: u32 = sges[..count].iter().map(Sge::length).sum();
            (target, left) = (target.offset(written.into()), left - written);
        }
        Ok(())
    }

    /// Tells the adapter of all that was posted. Returns false if the link has failed.
    #[inline]
    pub fn ring(&mut self) -> bool {
        if self.fault.is_none() {
            // One completion for the batch gives its ring space and its leases back.
            self.qp.signal_last();
            self.qp.ring();
        }
        self.fault.is_none()
    }
}

#[inline]
fn remote(range: Keyed) -> Remote {
    Remote {
        address: range.address,
        key: range.key,
    }
}
