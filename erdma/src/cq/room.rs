//! Keeps a CQ from overflowing, and stale completions from meeting a new QP.
//!
//! The adapter is never told how far a CQ has been polled, so each QP reserves an entry for all
//! the work that it can hold. A destroyed QP may leave completions behind. Its entries and its
//! number stay taken until the CQ has been polled past them.

use super::{CqId, Position};
use crate::lifecycle::Number;
use crate::{Error, Result};
use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use spin::Mutex;

/// The share of a destroyed QP.
struct Leftover {
    entries: usize,
    /// Two lap starts enclose a whole lap, which passes every entry that was in the ring.
    seen_a_lap_start: bool,
    _qp_number: Arc<Number>,
}

pub(crate) struct Room {
    cq: CqId,
    /// Each completion of a QP whose number has been given back lies within this many. It is
    /// raised before the number returns, so the next QP to have that number starts past them all.
    horizon: AtomicU64,
    free: AtomicUsize,
    leftovers: Mutex<Vec<Leftover>>,
    /// Spares the poller the lock.
    has_leftovers: AtomicBool,
}

impl Room {
    pub fn new(cq: CqId, entries: usize) -> Arc<Self> {
        Arc::new(Self {
            cq,
            horizon: AtomicU64::new(0),
            free: AtomicUsize::new(entries),
            leftovers: Mutex::default(),
            has_leftovers: AtomicBool::new(false),
        })
    }

    pub fn free(&self) -> usize {
        self.free.load(Ordering::Acquire)
    }

    pub fn reserve(self: &Arc<Self>, entries: usize, qp: &Arc<Number>) -> Result<Reservation> {
        let take = |free: usize| free.checked_sub(entries);
        let taken = (self.free).fetch_update(Ordering::AcqRel, Ordering::Acquire, take);
        taken.map_err(|_| Error::CqFull)?;
        Ok(Reservation {
            room: self.clone(),
            entries,
            qp_number: qp.clone(),
            leaves_completions: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn has_leftovers(&self) -> bool {
        self.has_leftovers.load(Ordering::Relaxed)
    }

    /// Frees the leftovers if the ring is empty. That is asked once the list cannot grow.
    #[cold]
    pub fn release_if(&self, polled: u64, ring_is_empty: impl Fn() -> bool) {
        self.release(polled, |_| ring_is_empty());
    }

    /// Frees the leftovers of a CQ that is too busy ever to be empty.
    #[cold]
    pub fn start_lap(&self, polled: u64) {
        self.release(polled, |leftover| {
            core::mem::replace(&mut leftover.seen_a_lap_start, true)
        });
    }

    fn release(&self, polled: u64, passed: impl FnMut(&mut Leftover) -> bool) {
        self.horizon.fetch_max(polled, Ordering::AcqRel);
        let mut leftovers = self.leftovers.lock();
        for leftover in leftovers.extract_if(.., passed) {
            self.free.fetch_add(leftover.entries, Ordering::AcqRel);
        }
        let remain = !leftovers.is_empty();
        self.has_leftovers.store(remain, Ordering::Relaxed);
    }
}

/// The entries of one queue of a QP. It is dropped once the adapter has destroyed the QP.
pub(crate) struct Reservation {
    room: Arc<Room>,
    entries: usize,
    qp_number: Arc<Number>,
    leaves_completions: AtomicBool,
}

impl Reservation {
    pub fn is_in(&self, room: &Arc<Room>) -> bool {
        Arc::ptr_eq(&self.room, room)
    }

    /// Where the queue's completions begin.
    pub fn start(&self) -> Position {
        Position {
            cq: self.room.cq,
            polled: self.room.horizon.load(Ordering::Acquire),
        }
    }

    /// Notes the queue's last completion, and whether it was given up with work outstanding.
    pub fn give_up(&self, last: Position, leaves_completions: bool) {
        self.room.horizon.fetch_max(last.polled, Ordering::AcqRel);
        (self.leaves_completions).store(leaves_completions, Ordering::Release);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !*self.leaves_completions.get_mut() {
            self.room.free.fetch_add(self.entries, Ordering::AcqRel);
            return;
        }
        let mut leftovers = self.room.leftovers.lock();
        leftovers.push(Leftover {
            entries: self.entries,
            seen_a_lap_start: false,
            _qp_number: self.qp_number.clone(),
        });
        self.room.has_leftovers.store(true, Ordering::Relaxed);
    }
}
