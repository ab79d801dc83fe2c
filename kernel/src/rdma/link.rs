//! One connection's QP and keys, as its worker uses them.
#![allow(unsafe_code)]

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::iter::once;

use erdma::{
    Access, Completion, Device, Error, FastRegion, MAX_SGES, Machine, Operation, Payload, Pending,
    Qp, QpHandle, Queue, Remote, Request, Sge,
};
use nvmf::QueuePlan;
use nvmf::wire::{Command, Data, Keyed, Response};
use zerocopy::IntoBytes;

use super::Inbox;
use crate::Span;

/// A registration and a read, of two WQEBBs each at most.
const FETCH_WQEBBS: usize = 4;
/// A write with a full list of SGEs.
const WRITE_WQEBBS: usize = 1 + MAX_SGES / 2;
/// A send with the response inline.
const RESPONSE_WQEBBS: usize = 1;
/// A send's token holds the count of leases so far. This bit marks that of a fetch.
const FETCH_TOKEN: u32 = 1 << 16;

/// What a completion means for the worker.
pub(crate) enum Completed {
    /// A command has arrived in `slot`, followed by `data_bytes`.
    Capsule { slot: u16, data_bytes: u32 },
    /// The adapter has finished with this many more leases, and perhaps fetched a slot's data.
    Sends { leases: usize, fetched: Option<u16> },
    /// The link has failed. The next [`Link::ring`] says so.
    Nothing,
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
    plan: QueuePlan,
    /// A key opens one command's buffer to the host's adapter, for as long as the fetch takes.
    keys: Vec<FastRegion>,
    idle_keys: Vec<usize>,
    may_ask_for_keys: bool,
    /// The slot and key of each fetch under way, oldest first.
    fetching: VecDeque<(u16, usize)>,
    leases_posted: u16,
    leases_completed: u16,
    fault: Option<Error>,
}

impl<M: Machine> Link<M> {
    /// Posts a receive for every slot.
    pub(super) fn new(qp: Qp<M>, plan: QueuePlan, inbox: &Inbox, keys: Vec<FastRegion>) -> Self {
        let mut link = Self {
            qp,
            plan,
            keys: Vec::new(),
            idle_keys: Vec::new(),
            may_ask_for_keys: false,
            fetching: VecDeque::new(),
            leases_posted: 0,
            leases_completed: 0,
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

    /// Once all of these have succeeded, the adapter touches none of the link's buffers.
    pub fn destroy(self, device: &Device<M>) -> Vec<Pending<()>> {
        let qp = device.destroy(self.qp);
        once(qp)
            .chain(self.keys.into_iter().map(|key| device.destroy(key)))
            .collect()
    }

    #[inline]
    fn note(&mut self, outcome: erdma::Result<()>) {
        if let Err(error) = outcome {
            self.fault.get_or_insert(error);
        }
    }

    #[inline]
    pub fn complete(&mut self, completion: &Completion) -> Completed {
        self.try_complete(completion).unwrap_or_else(|error| {
            self.note(Err(error));
            Completed::Nothing
        })
    }

    #[inline]
    fn try_complete(&mut self, completion: &Completion) -> erdma::Result<Completed> {
        let token = self.qp.complete(completion)?;
        completion.status().map_err(Error::Work)?;
        if let Some(earlier) = self.fault {
            return Err(earlier);
        }
        if completion.queue() == Queue::Receive {
            let data_bytes = completion.length().wrapping_sub(Command::SIZE as u32);
            if completion.operation() != Operation::Receive
                || data_bytes > self.plan.in_capsule_bytes
            {
                return Err(Error::Protocol("a message that is not a command capsule"));
            }
            return Ok(Completed::Capsule {
                slot: token as u16,
                data_bytes,
            });
        }
        let leases = (token as u16).wrapping_sub(self.leases_completed).into();
        self.leases_completed = token as u16;
        let fetch = if token & FETCH_TOKEN != 0 {
            self.fetching.pop_front()
        } else {
            None
        };
        self.idle_keys.extend(fetch.map(|(_, key)| key));
        Ok(Completed::Sends {
            leases,
            fetched: fetch.map(|(slot, _)| slot),
        })
    }

    #[inline]
    pub fn expect_capsule(&mut self, inbox: &Inbox, slot: u16) {
        let posted = inbox
            .buffer(slot)
            .and_then(|buffer| self.qp.post_receive(buffer, slot.into()));
        self.note(posted);
    }

    /// Reads the data of the command in `slot` from the host into `sink`.
    ///
    /// # Safety
    ///
    /// The pages of `sink` stay allocated until [`complete`](Self::complete) reports the fetch,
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

    #[inline]
    pub fn has_room_to_reply(&self, payload: Span<'_>) -> bool {
        let writes = payload.pages().len().div_ceil(MAX_SGES);
        self.qp.send_room() >= writes * WRITE_WQEBBS + RESPONSE_WQEBBS
    }

    /// Says that the next reply is sent from a lease, to be counted in [`Completed::Sends`].
    #[inline]
    pub fn count_lease(&mut self) {
        self.leases_posted = self.leases_posted.wrapping_add(1);
    }

    /// Writes `payload` to the command's `data`, then sends `response`. The slot is free again.
    ///
    /// # Safety
    ///
    /// The pages of `payload` stay allocated until [`complete`](Self::complete) has counted the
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
        // A response that follows a write which could not be posted would claim data never sent.
        if self.fault.is_some() {
            return;
        }
        let bytes = Payload::Inline(response.as_bytes());
        let token = self.leases_posted.into();
        let posted = match data {
            Data::Keyed(Keyed {
                key,
                invalidate: true,
                ..
            }) => self
                .qp
                .post(Request::send_with_invalidate(bytes, key).token(token)),
            _ => self.qp.post(Request::send(bytes).token(token)),
        };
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
