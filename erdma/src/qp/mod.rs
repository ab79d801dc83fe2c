//! Queue pairs.

mod create;
mod cursor;
mod holds;
mod ids;
mod receive;
mod ring_pool;
mod roce;
mod send;
mod shared;
mod state;

pub use create::QpOptions;
pub use ring_pool::{SendRingPool, SendRingPoolOptions};
pub(crate) use roce::Kind;
pub use roce::{QpStatus, ResetQp};
pub use shared::SharedSendRing;
pub use state::{Path, QpHandle, QpState};

use crate::abi::completion::QueueType;
use crate::abi::doorbell::{RqDoorbell, SqDoorbell};
use crate::abi::work::WqeHeader;
use crate::cq::{Position, Reservation};
use crate::doorbell::Doorbell;
use crate::lifecycle::{Object, Sealed};
use crate::request::Needs;
use crate::{
    BatchError, Completion, DmaKey, Error, LeasedBytes, Machine, Queue, Request, Resource, Result,
    Sge,
};
use alloc::sync::Arc;
use core::sync::atomic::Ordering;
use cursor::Cursor;
use ids::WideIds;
use receive::ReceiveQueue;
use send::SendQueue;

/// What a QP's work can affect after the `Qp` is dropped, until the adapter has destroyed it.
struct Legacy {
    send_room: Reservation,
    receive_room: Reservation,
}

/// A queue pair: one end of a reliable connection, or a port for datagrams.
///
/// Posting only writes to the rings. [`ring`](Self::ring) then tells the adapter of everything
/// at once. While the QP runs, on a ring of its own, these calls and
/// [`complete`](Self::complete) take no lock, allocate nothing and read no register. The
/// exceptions are work for which the driver keeps memory alive: [`LeasedBytes`], and the
/// registration of a mapping made by the safe [`FastRegion::map`](crate::FastRegion::map).
///
/// ```
/// # use erdma::{Cq, Machine, Qp, Queue, Region, Request};
/// /// Sends each message back. A token is the index of a 4 KiB buffer.
/// fn echo<M: Machine>(qp: &mut Qp<M>, cq: &mut Cq<M>, buffers: &Region) -> erdma::Result<()> {
///     while let Some(completion) = cq.poll() {
///         let token = qp.complete(&completion)?;
///         completion.status().map_err(erdma::Error::Work)?;
///         let start = token as usize * 4096;
///         match completion.queue() {
///             Queue::Receive => {
///                 let message = buffers.sge(start..start + completion.length() as usize)?;
///                 qp.post(Request::send(&message).token(token).signalled())?;
///             }
///             Queue::Send => qp.post_receive(buffers.sge(start..start + 4096)?, token)?,
///         }
///     }
///     qp.ring();
///     Ok(())
/// }
/// ```
pub struct Qp<M> {
    sends: SendQueue,
    receives: ReceiveQueue,
    /// A header with only the QP's number, and the signal if every request gets one.
    identity: WqeHeader,
    /// Where each queue's last completion was, in its CQ.
    last_send: Position,
    last_receive: Position,
    has_atomics: bool,
    batches_receives: bool,
    /// Of the send ring, and of the receive ring.
    page_shifts: [u8; 2],
    ids: WideIds,
    dma_key: DmaKey,
    send_doorbell: Doorbell<M>,
    receive_doorbell: Doorbell<M>,
    handle: QpHandle,
    legacy: Arc<Legacy>,
    object: Arc<Object>,
}

impl<M: Machine> Qp<M> {
    /// The QP's number, as its completions carry it.
    #[inline]
    pub fn number(&self) -> u32 {
        self.handle.number
    }

    /// What connects and stops the QP, and tells its state.
    pub fn handle(&self) -> &QpHandle {
        &self.handle
    }

    /// The key for [`Sge::from_bus`].
    #[inline]
    pub fn dma_key(&self) -> DmaKey {
        self.dma_key
    }

    /// The size of the send ring, in WQEBBs.
    #[inline]
    pub fn send_capacity(&self) -> usize {
        self.sends.ring.depth()
    }

    /// The free WQEBBs. Compare with [`Request::wqebbs`].
    #[inline]
    pub fn send_room(&self) -> usize {
        self.sends.room()
    }

    /// The size of the receive ring.
    #[inline]
    pub fn receive_capacity(&self) -> usize {
        self.receives.ring.depth()
    }

    /// How many more receives can be posted.
    #[inline]
    pub fn receive_room(&self) -> usize {
        self.receives.room()
    }

    /// The size of the pages in which the adapter was given a ring: see
    /// [`QpOptions::send_memory`].
    pub fn page_size(&self, queue: Queue) -> usize {
        1 << self.page_shifts[usize::from(queue == Queue::Receive)]
    }

    /// Writes a request into the send ring. On failure nothing has changed.
    #[inline(always)]
    pub fn post(&mut self, request: Request<'_>) -> Result<()> {
        request.check(self.has_atomics)?;
        let hold = match request.needs {
            Needs::Mapping(region) => region.hold(),
            Needs::OwnRegion(region) => self.check_own(region.object()).map(|()| None)?,
            Needs::Datagrams(address) => self.check_own(address.object()).map(|()| None)?,
            _ => None,
        };
        hold.map_or(Ok(()), |region| self.check_own(region))?;
        let leased = request.leased_bytes();
        leased.map_or(Ok(()), |bytes| self.check_reach(bytes))?;
        let start = self.sends.cursor.posted;
        self.sends.push(&request, self.identity)?;
        if let Some(hold) = hold {
            self.sends.hold_until_retired(start, hold.clone());
        }
        if let Some(bytes) = leased {
            (bytes.units()).for_each(|unit| self.sends.hold_until_retired(start, unit.clone()));
        }
        Ok(())
    }

    fn check_reach(&self, bytes: &LeasedBytes<'_>) -> Result<()> {
        let bus_domain = self.send_doorbell.machine.bus_domain();
        bytes
            .units()
            .try_for_each(|unit| unit.check_domain(bus_domain))
    }

    fn check_own(&self, object: &Object) -> Result<()> {
        let own = Arc::ptr_eq(&object.context, &self.object.context).then_some(());
        own.ok_or(Error::Invalid("the object belongs to another device"))
    }

    /// Posts requests until one fails, then rings once for those that were posted.
    pub fn post_batch<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a>>,
    ) -> Result<(), BatchError> {
        let outcome = (0..).zip(requests).try_for_each(|(posted, request)| {
            let outcome = self.post(request);
            outcome.map_err(|error| BatchError { posted, error })
        });
        self.ring();
        outcome
    }

    /// Writes a receive buffer into the receive ring. Buffers are used in order.
    #[inline(always)]
    pub fn post_receive(&mut self, buffer: Sge<'_>, token: u32) -> Result<()> {
        self.receives.push(self.handle.number, buffer, token)
    }

    /// The same for bytes of a [`Pool`](crate::Pool), which must be adjacent, as those within one
    /// page are.
    ///
    /// Their unit of the pool stays allocated until this is next called after the receive is
    /// retired, or else until the QP is destroyed.
    pub fn post_receive_leased(&mut self, buffer: &LeasedBytes<'_>, token: u32) -> Result<()> {
        self.check_reach(buffer)?;
        Error::check_limit(
            "runs of adjacent pages in a receive",
            buffer.sges().len(),
            1,
        )?;
        let before = self.receives.cursor;
        self.receives.holds.release(before);
        self.post_receive(*buffer.sges().first().unwrap_or(&Sge::EMPTY), token)?;
        (buffer.units()).for_each(|unit| self.receives.holds.keep(before.posted, unit.clone()));
        Ok(())
    }

    /// Makes the newest request signalled. Returns false if there is none that is not yet rung.
    #[inline]
    pub fn signal_last(&mut self) -> bool {
        self.sends.signal_newest()
    }

    /// Whether anything has been posted that the adapter has not been told of.
    #[cfg(feature = "cm")]
    pub(crate) fn has_unrung(&self) -> bool {
        self.sends.cursor.has_unrung() || self.receives.cursor.has_unrung()
    }

    /// Rings for new receives, then for new requests, so that a reply finds its buffer.
    #[inline]
    pub fn ring(&mut self) {
        self.ring_receives();
        self.ring_sends();
    }

    /// Rings the send doorbell, if anything new was posted.
    #[inline]
    pub fn ring_sends(&mut self) {
        if !self.sends.cursor.has_unrung() {
            return;
        }
        if self.sends.seat.is_some() {
            self.sends.signal_newest();
        }
        let posted = self.sends.cursor.posted;
        self.sends.cursor.rung = posted;
        let value = SqDoorbell::new().with_qpn(self.identity.qpn());
        (self.send_doorbell).ring(value.with_producer(posted).into_bits());
        (self.handle.status.sends_rung).store(posted, Ordering::Release);
        self.flush_if_stopped();
    }

    /// Rings the receive doorbell, if anything new was posted.
    #[inline]
    pub fn ring_receives(&mut self) {
        if !self.receives.cursor.has_unrung() {
            return;
        }
        if !self.batches_receives {
            self.ring_all_receives_but_the_last();
        }
        let posted = self.receives.cursor.posted;
        self.ring_receives_to(posted);
        (self.handle.status.receives_rung).store(posted, Ordering::Release);
        self.flush_if_stopped();
    }

    #[cold]
    #[inline(never)]
    fn ring_all_receives_but_the_last(&mut self) {
        let Cursor { rung, posted, .. } = self.receives.cursor;
        for count in 1..posted.wrapping_sub(rung) {
            self.ring_receives_to(rung.wrapping_add(count));
        }
    }

    #[inline(always)]
    fn ring_receives_to(&mut self, producer: u16) {
        self.receives.cursor.rung = producer;
        let value = RqDoorbell::new().with_qpn(self.number());
        (self.receive_doorbell).ring(value.with_producer(producer).into_bits());
    }

    /// A stopped QP completes new work only when a command asks it to.
    #[inline]
    fn flush_if_stopped(&self) {
        if self.handle.is_stopped() {
            self.handle.flush_late_work();
        }
    }

    /// Retires the work that `completion` reports, and gives its token.
    ///
    /// A failed completion is retired too, and stops the QP. One that matches no outstanding work
    /// of this QP gives [`Error::Garbage`] and changes nothing. So does one whose work is retired
    /// already, or was forgotten in a reset, however long it has been kept.
    #[inline(always)]
    pub fn complete(&mut self, completion: &Completion) -> Result<u32> {
        let position = completion.position;
        let token = match completion.queue_type() {
            _ if completion.qp_number() != self.number() => None,
            Some(QueueType::Send) if position.is_past(self.last_send) => {
                let token = self.sends.retire(completion.index);
                token.inspect(|_| self.last_send.polled = position.polled)
            }
            Some(QueueType::Receive) if position.is_past(self.last_receive) => {
                let token = self.receives.retire(completion.index);
                token.inspect(|_| self.last_receive.polled = position.polled)
            }
            _ => None,
        };
        let token = token.ok_or(Error::Garbage("a completion for no outstanding work"))?;
        if completion.status().is_err() {
            self.handle.fail();
        }
        Ok(token)
    }

    /// Gives up the QP's place in the line for its [`SharedSendRing`], if it has one.
    pub fn withdraw(&mut self) {
        if let Some(seat) = &self.sends.seat {
            seat.withdraw();
        }
    }
}

impl<M> Drop for Qp<M> {
    fn drop(&mut self) {
        let legacy = &self.legacy;
        (legacy.send_room).give_up(self.last_send, self.sends.cursor.has_rung());
        (legacy.receive_room).give_up(self.last_receive, self.receives.cursor.has_rung());
    }
}

impl<M> Sealed for Qp<M> {
    fn object(&self) -> &Object {
        &self.object
    }
}

impl<M> Resource for Qp<M> {}
