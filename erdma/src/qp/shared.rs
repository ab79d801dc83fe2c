//! Send rings that several QPs hold in turn.
//!
//! Each QP keeps its own producer index, so each finds its WQEs wherever that index points. That
//! is sound as long as only one QP at a time has WQEs that the adapter has not consumed.

use super::ring_pool::Unit;
use super::send::Slots;
use crate::lifecycle::Context;
use crate::memory::mtt::RingPages;
use crate::memory::ring::Ring;
use crate::{Device, Error, Machine, Memory, Result};
use alloc::{collections::VecDeque, sync::Arc};
use core::{fmt, mem};
use spin::Mutex;

struct Turns {
    holder: Option<u32>,
    waiting: VecDeque<u32>,
    /// They go with the ring to its holder, which leaves a stand-in.
    slots: Slots,
}

/// A send ring that several QPs are created on, to save memory when few of them are active.
///
/// A QP takes the ring with its first post, and gives it up when all its work has completed. To
/// that end the last request before each doorbell is always signalled. Meanwhile the posts of
/// other QPs fail with [`Error::Busy`], which puts them in line. Once a QP is in line, the holder
/// can start no new batch. The ring is then kept for the first in line, so a QP that was refused
/// must post again, [`withdraw`](crate::Qp::withdraw) or be dropped.
///
/// Posts on such a QP take a lock. Whether a real adapter allows this sharing is unconfirmed.
///
/// ```
/// # use erdma::{CqHandle, Device, Machine, Pd, QpOptions};
/// # fn example(device: &mut Device<impl Machine>, pd: &Pd, cq: &CqHandle) -> erdma::Result<()> {
/// let ring = device.create_shared_send_ring(512, None)?;
/// let first = device.wait(device.create_qp(pd, cq, QpOptions::sharing(&ring, 16)))?;
/// let second = device.wait(device.create_qp(pd, cq, QpOptions::sharing(&ring, 16)))?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SharedSendRing {
    pub(super) context: Arc<Context>,
    pub(super) ring: Ring,
    pub(super) mtt: Arc<RingPages>,
    turns: Arc<Mutex<Turns>>,
    /// The unit of the pool that the ring was taken from.
    pub(super) unit: Option<Unit>,
}

impl SharedSendRing {
    /// The number of the QP that holds the ring.
    pub fn holder(&self) -> Option<u32> {
        self.turns.lock().holder
    }

    /// The number of the QP whose turn comes next.
    pub fn next_in_line(&self) -> Option<u32> {
        self.turns.lock().waiting.front().copied()
    }

    pub(super) fn seat(&self, qp_number: u32) -> Arc<Seat> {
        Arc::new(Seat {
            turns: self.turns.clone(),
            qp_number,
            _unit: self.unit.clone(),
        })
    }

    /// The QPs that are on the ring, and its clones, with which more may be on their way.
    pub(super) fn users(&self) -> usize {
        Arc::strong_count(&self.turns) - 1
    }
}

impl fmt::Debug for SharedSendRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedSendRing({} WQEBBs)", self.ring.depth())
    }
}

/// One QP's right to take turns. It is dropped once the adapter has destroyed the QP.
pub(super) struct Seat {
    turns: Arc<Mutex<Turns>>,
    qp_number: u32,
    _unit: Option<Unit>,
}

impl Seat {
    /// Lets the QP start a batch, with the ring's `slots`, or else puts it in line.
    pub fn take_turn(&self, slots: &mut Slots) -> Result<()> {
        let me = self.qp_number;
        let turns = &mut *self.turns.lock();
        let next = turns.waiting.front().copied();
        if turns.holder == Some(me) && next.is_none() {
            return Ok(());
        }
        if turns.holder.is_none() && next.is_none_or(|next| next == me) {
            turns.waiting.pop_front();
            turns.holder = Some(me);
            mem::swap(slots, &mut turns.slots);
            return Ok(());
        }
        if !turns.waiting.contains(&me) {
            turns.waiting.push_back(me);
        }
        Err(Error::Busy)
    }

    pub fn end_turn(&self, slots: &mut Slots) {
        let mut turns = self.turns.lock();
        if turns.holder.take_if(|it| *it == self.qp_number).is_some() {
            mem::swap(slots, &mut turns.slots);
        }
    }

    pub fn withdraw(&self) {
        let waiting = &mut self.turns.lock().waiting;
        waiting.retain(|&number| number != self.qp_number);
    }

    /// The QP was dropped. If it holds the ring, it goes on doing so until it is destroyed.
    pub fn leave(&self, slots: &mut Slots) {
        self.withdraw();
        let mut turns = self.turns.lock();
        if turns.holder == Some(self.qp_number) {
            mem::swap(slots, &mut turns.slots);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let holder = &mut self.turns.lock().holder;
        holder.take_if(|holder| *holder == self.qp_number);
    }
}

impl<M: Machine> Device<M> {
    /// Makes a send ring of at least `wqebbs` for [`QpOptions::sharing`], in `memory` if given.
    ///
    /// [`QpOptions::sharing`]: crate::QpOptions::sharing
    pub fn create_shared_send_ring(
        &self,
        wqebbs: usize,
        memory: Option<Memory>,
    ) -> Result<SharedSendRing> {
        let (ring, mtt, slots) = self.build_send_ring(wqebbs, memory)?;
        let turns = Turns {
            holder: None,
            waiting: VecDeque::new(),
            slots,
        };
        Ok(SharedSendRing {
            context: self.context().clone(),
            ring,
            mtt,
            turns: Arc::new(Mutex::new(turns)),
            unit: None,
        })
    }
}
