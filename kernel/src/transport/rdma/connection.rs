//! One connection's QP and keys. It owns each buffer for as long as the adapter may reach it.
#![allow(unsafe_code)]

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::Range;

use dma::{Buffer, BufferQueue, Slots};
use erdma::{
    Access, Completion, Device, Error, FastRegion, MAX_SGES, Machine, Operation, Payload, Qp,
    QpHandle, Region, Remote, Request, Sge,
};
use nvmf::QueuePlan;
use nvmf::wire::{Command, Data, Keyed, Response};
use zerocopy::IntoBytes;

use super::teardown::Teardown;
use super::window::{Direction, Window};
use crate::transport::Connection;

/// A registration and a read, of two WQEBBs each at most.
const FETCH_WQEBBS: usize = 4;
/// A write with a full list of SGEs.
const WRITE_WQEBBS: usize = 1 + MAX_SGES / 2;
/// A send with the response inline.
const RESPONSE_WQEBBS: usize = 1;
/// A send's token holds the count of payloads so far. This bit marks that of a fetch.
const FETCH_TOKEN: u32 = 1 << 16;

/// An RDMA READ under way.
struct Fetch {
    slot: u16,
    key: usize,
    sink: Buffer,
}

/// What is known of more keys than the connection has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MoreKeys {
    Unneeded,
    Needed,
    /// They have been asked for, or there are none.
    Pointless,
}

pub(crate) struct RdmaConnection<M> {
    qp: Qp<M>,
    /// The slots, as the adapter knows them. No peer can reach them but by sending.
    region: Region,
    in_capsule_bytes: u32,
    /// A key opens one command's buffer to the host's adapter, for as long as the fetch takes.
    keys: Vec<FastRegion>,
    idle_keys: Vec<usize>,
    more_keys: MoreKeys,
    /// These two are oldest first.
    fetches: VecDeque<Fetch>,
    payloads: BufferQueue,
    payloads_posted: u16,
    payloads_completed: u16,
    /// The WQEBBs of all sends that have completed.
    sent: u64,
    pub(super) window: Window,
    /// 1 if a response invalidates the host's key when asked, and else a value that no `bool` has.
    /// Each reply thus makes one comparison, not two.
    invalidates_when: u8,
    /// How many completions named no send.
    strays: u64,
    fault: Option<Error>,
}

impl<M: Machine> RdmaConnection<M> {
    /// Posts a receive for every slot.
    pub(super) fn new(
        qp: Qp<M>,
        plan: &QueuePlan,
        (slots, region): (&Slots<M>, Region),
        keys: Vec<FastRegion>,
        invalidates: bool,
    ) -> Self {
        let mut connection = Self {
            qp,
            region,
            in_capsule_bytes: plan.in_capsule_bytes,
            keys: Vec::new(),
            idle_keys: Vec::new(),
            more_keys: MoreKeys::Unneeded,
            fetches: VecDeque::new(),
            payloads: BufferQueue::default(),
            payloads_posted: 0,
            payloads_completed: 0,
            sent: 0,
            window: Window::default(),
            invalidates_when: if invalidates { 1 } else { u8::MAX },
            strays: 0,
            fault: None,
        };
        connection.add_keys(keys);
        (0..plan.depth).for_each(|slot| connection.forget(slots, slot));
        connection.flush(|| {});
        connection
    }

    pub(super) fn handle(&self) -> &QpHandle {
        self.qp.handle()
    }

    /// The first thing that went wrong, if anything has.
    pub(super) fn fault(&self) -> Option<Error> {
        self.fault
    }

    pub(super) fn add_keys(&mut self, keys: Vec<FastRegion>) {
        if !keys.is_empty() {
            self.more_keys = MoreKeys::Unneeded;
        }
        self.idle_keys
            .extend(self.keys.len()..self.keys.len() + keys.len());
        self.keys.extend(keys);
    }

    /// Without a `device`, only a reset of the adapter ends the teardown.
    pub(super) fn destroy(mut self, device: Option<&Device<M>>) -> Teardown {
        let sinks = self.fetches.into_iter().map(|fetch| fetch.sink);
        let buffers = sinks
            .chain(core::iter::from_fn(|| self.payloads.pop()))
            .collect();
        Teardown::start(device, self.qp, (self.region, self.keys), buffers)
    }

    #[inline(always)]
    fn note(&mut self, outcome: erdma::Result<()>) {
        if let Err(error) = outcome {
            self.fail(error);
        }
    }

    /// The next [`flush`](Self::flush) reports it.
    #[cold]
    #[inline(never)]
    fn fail(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    /// rdma-core passes over a send's completion that is repeated or out of range, so adapters
    /// may write them. A later completion retires whatever it should have.
    #[cold]
    #[inline(never)]
    fn skip_stray(&mut self, _: Error) {
        self.strays += 1;
        if self.strays.is_power_of_two() {
            let (number, strays) = (self.qp.number(), self.strays);
            log::warn!("QP {number} skipped a completion that names no send ({strays} so far)");
        }
    }

    /// Gives the token of the work that has completed, unless the connection has failed.
    #[inline(always)]
    fn retire(&mut self, completion: Completion, on_stray: fn(&mut Self, Error)) -> Option<u32> {
        let token = self.qp.complete(&completion);
        let token = token.map_err(|error| on_stray(self, error)).ok()?;
        self.note(completion.status().map_err(Error::Work));
        self.fault.is_none().then_some(token)
    }

    /// Gives the slot in which a command has arrived, and how many bytes followed the command.
    #[inline(always)]
    pub(super) fn complete_receive(&mut self, completion: Completion) -> Option<(u16, u32)> {
        let slot = self.retire(completion, Self::fail)? as u16;
        let data_bytes = completion.length().wrapping_sub(Command::SIZE as u32);
        if completion.operation() != Operation::Receive || data_bytes > self.in_capsule_bytes {
            self.fail(Error::Protocol("a message that is not a command capsule"));
            return None;
        }
        Some((slot, data_bytes))
    }

    /// Hands the payloads that have gone to `sent`, and gives the slot and sink of a fetch.
    #[inline(always)]
    pub(super) fn complete_sends(
        &mut self,
        completion: Completion,
        mut sent: impl FnMut(Buffer),
    ) -> Option<(u16, Buffer)> {
        let room = self.qp.send_room();
        let token = self.retire(completion, Self::skip_stray)?;
        self.sent += (self.qp.send_room() - room) as u64;
        let count = usize::from((token as u16).wrapping_sub(self.payloads_completed));
        self.payloads_completed = token as u16;
        for _ in 0..count {
            sent(self.payloads.pop()?);
        }
        let Fetch { slot, key, sink } = self.fetches.pop_front_if(|_| token & FETCH_TOKEN != 0)?;
        self.idle_keys.push(key);
        Some((slot, sink))
    }

    #[inline(always)]
    fn post(&mut self, request: Request<'_>) {
        let posted = self.qp.post(request);
        self.note(posted);
    }

    /// The WQEBBs of all sends that have been posted.
    fn posted(&self) -> u64 {
        self.sent + (self.qp.send_capacity() - self.qp.send_room()) as u64
    }

    /// While a burst is under way, a count that grows as the adapter works towards its end.
    pub(super) fn burst_progress(&self) -> Option<u64> {
        self.window.is_bursting(self.sent).then_some(self.sent)
    }

    /// Returns true if it must now get in line for its next burst.
    #[inline]
    pub fn close_window(&mut self) -> bool {
        let posted = self.posted();
        self.window.close(posted)
    }

    /// # Safety
    ///
    /// The pages stay allocated until the writes have completed, or the QP has been destroyed.
    #[inline(never)]
    unsafe fn write_scattered(&mut self, payload: &Buffer, mut target: Remote) {
        let key = self.qp.dma_key();
        // SAFETY: the caller's promise. The adapter only reads these bytes.
        let mut runs = payload
            .span()
            .runs()
            .map(|(bus, len)| unsafe { Sge::from_bus(bus, len as u32, key) });
        while let Some(first) = runs.next() {
            let (mut sges, mut count) = ([first; MAX_SGES], 1);
            for (sge, run) in sges[1..].iter_mut().zip(&mut runs) {
                *sge = run;
                count += 1;
            }
            self.post(Request::write(&sges[..count], target));
            let written: u32 = sges[..count].iter().map(Sge::length).sum();
            target = target.offset(written.into());
        }
    }

    /// Tells the adapter of all that was posted. Returns false if the connection has failed.
    #[inline]
    pub fn flush(&mut self, ask_for_keys: impl FnOnce()) -> bool {
        if self.more_keys == MoreKeys::Needed {
            self.more_keys = MoreKeys::Pointless;
            ask_for_keys();
        }
        if self.fault.is_none() {
            // One completion for the batch gives its ring space and its payloads back.
            self.qp.signal_last();
            self.qp.ring();
        }
        self.fault.is_none()
    }
}

impl<M: Machine> Connection<M> for RdmaConnection<M> {
    fn fetch(&mut self, slot: u16, source: Keyed, sink: Buffer) -> Result<(), Buffer> {
        assert!(sink.is_writable(), "a sink is the pool's");
        if self.qp.send_room() < FETCH_WQEBBS {
            return Err(sink);
        }
        let Some(&index) = self.idle_keys.last() else {
            if self.more_keys == MoreKeys::Unneeded {
                self.more_keys = MoreKeys::Needed;
            }
            return Err(sink);
        };
        let pages = sink.span().pages().len();
        if !self.window.admit(Direction::In, pages, self.sent) {
            return Err(sink);
        }
        self.idle_keys.pop();
        let (key, span) = (&mut self.keys[index], sink.span());
        let pages = span.pages().iter().map(|page| page.bus);
        // SAFETY: the sink stays in `fetches`, and the key off the idle list, until the read has
        // completed and so invalidated the key. Failing that, the teardown takes both.
        let mapped = unsafe { key.map_pages(pages, span.offset(), span.len(), Access::READ_SINK) };
        let posted = mapped.and_then(|()| {
            self.qp.post(Request::register(key))?;
            let read = Request::read_with_invalidate(key.sge(..)?, remote(source));
            let token = FETCH_TOKEN | u32::from(self.payloads_posted);
            self.qp.post(read.token(token).signalled())
        });
        self.note(posted);
        self.fetches.push_back(Fetch {
            slot,
            key: index,
            sink,
        });
        Ok(())
    }

    /// An RDMA READ cannot be called back, and needs nothing of the host's software to end.
    fn cancel_fetch(&mut self, _: u16) -> Option<Buffer> {
        None
    }

    #[inline(always)]
    fn admit_reply(&mut self, pages: usize) -> bool {
        // The first test spares most replies a division.
        let room = self.qp.send_room();
        pages <= 1 && room >= WRITE_WQEBBS + RESPONSE_WQEBBS
            || room >= pages.div_ceil(MAX_SGES) * WRITE_WQEBBS + RESPONSE_WQEBBS
                && self.window.admit(Direction::Out, pages, self.sent)
    }

    #[inline(always)]
    fn reply(
        &mut self,
        slots: &Slots<M>,
        slot: u16,
        data: Data,
        payload: Option<Buffer>,
        response: impl FnOnce() -> Response,
    ) {
        self.forget(slots, slot);
        if let Some(payload) = payload {
            if let Data::Keyed(target) = data {
                let span = payload.span();
                // SAFETY: the payload stays in `payloads` until a later send has completed.
                // Failing that, the teardown takes it. The adapter only reads these bytes.
                unsafe {
                    if let [page] = span.pages() {
                        let bus = page.bus + span.offset() as u64;
                        let bytes = Sge::from_bus(bus, span.len() as u32, self.qp.dma_key());
                        self.post(Request::write(&bytes, remote(target)));
                    } else {
                        self.write_scattered(&payload, remote(target));
                    }
                }
            }
            self.payloads.push(payload);
            self.payloads_posted = self.payloads_posted.wrapping_add(1);
        }
        // A response that follows a write which could not be posted would claim data never sent.
        if self.fault.is_some() {
            return core::hint::cold_path();
        }
        let (response, token) = (response(), self.payloads_posted.into());
        let bytes = Payload::Inline(response.as_bytes());
        match data {
            Data::Keyed(range) if u8::from(range.invalidate) == self.invalidates_when => {
                self.post(Request::send_with_invalidate(bytes, range.key).token(token));
            }
            _ => self.post(Request::send(bytes).token(token)),
        }
    }

    #[inline(always)]
    fn forget(&mut self, slots: &Slots<M>, slot: u16) {
        assert!(
            !slots.is_lent(slot),
            "the adapter never fills a slot that is being read"
        );
        let buffer = self.region.sge(slots.range(slot));
        let buffer = buffer.expect("slots come from the transport, never from a host");
        let posted = self.qp.post_receive(buffer, slot.into());
        self.note(posted);
    }

    fn transfers(&self) -> Range<u64> {
        let holds_nothing = self.fetches.is_empty() && self.payloads.is_empty();
        self.sent..if holds_nothing {
            self.sent
        } else {
            self.posted()
        }
    }

    fn for_each_payload(&mut self, visit: impl FnMut(&mut Buffer)) {
        self.payloads.for_each(visit);
    }
}

#[inline]
fn remote(range: Keyed) -> Remote {
    Remote {
        address: range.address,
        key: range.key,
    }
}
