//! The send ring, with the driver's own record of what is in it.

use super::Kind;
use super::cursor::Cursor;
use super::holds::{Holds, Kept};
use super::shared::Seat;
use crate::abi::work::WqeHeader;
use crate::memory::records::Records;
use crate::memory::ring::Ring;
use crate::request::Needs;
use crate::{Error, Request, Result};
use alloc::sync::Arc;

/// What is known of the WQE that starts at a WQEBB. The ring is never read back.
#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    token: u32,
    start: u16,
    end: u16,
}

pub(super) type Slots = Records<Slot>;

pub(super) struct SendQueue {
    pub ring: Ring,
    pub cursor: Cursor,
    /// How far the cursor may post: a ringful past what is retired.
    limit: u16,
    /// A stand-in while a shared ring is not held.
    slots: Slots,
    /// The header of the newest WQE.
    newest: WqeHeader,
    pub seat: Option<Arc<Seat>>,
    pub holds: Arc<Holds>,
    /// Whether there is a seat or a hold, so that retiring tests only one thing.
    holds_anything: bool,
    is_for_datagrams: bool,
    /// Whether the ring is shared or for datagrams, so that most posts test only one thing.
    is_special: bool,
}

impl SendQueue {
    pub fn new(ring: Ring, slots: Slots, seat: Option<Arc<Seat>>, kind: Kind) -> Self {
        let is_for_datagrams = matches!(kind, Kind::Datagram { .. });
        Self {
            limit: ring.depth() as u16,
            ring,
            cursor: Cursor::default(),
            slots,
            newest: WqeHeader::new(),
            holds: Arc::default(),
            holds_anything: seat.is_some(),
            is_for_datagrams,
            is_special: is_for_datagrams || seat.is_some(),
            seat,
        }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.limit.wrapping_sub(self.cursor.posted).into()
    }

    /// Writes a checked request. `identity` is a header with only the QP's number.
    #[inline(always)]
    pub fn push(&mut self, request: &Request<'_>, identity: WqeHeader) -> Result<()> {
        let wqebbs = request.wqebbs();
        if wqebbs > self.room() {
            core::hint::cold_path();
            return Err(Error::QueueFull);
        }
        let is_datagram = matches!(request.needs, Needs::Datagrams(_));
        if self.is_special || is_datagram {
            core::hint::cold_path();
            self.check_kind(is_datagram)?;
            self.take_turn()?;
        }
        let start = self.cursor.posted;
        let end = start.wrapping_add(wqebbs as u16);
        let header = (request.header)
            .with_extra_wqebbs((wqebbs - 1) as u8 & 0b11)
            .with_producer(end);
        let header = WqeHeader::from_bits(header.into_bits() | identity.into_bits());
        let first = u32::from(start);
        let token = request.token;
        self.slots[first] = Slot { token, start, end };
        self.newest = header;
        self.cursor.posted = end;
        self.ring.store(first, request.first_block(header));
        for index in 1..wqebbs {
            let block = request.later_block(index);
            let at = first + index as u32;
            self.ring.store(at, block);
            // What an older WQE left here would pass for a start once its index came round again.
            self.slots[at].start = start;
        }
        Ok(())
    }

    /// Signals the newest WQE, unless the adapter may already have read it.
    #[inline]
    pub fn signal_newest(&mut self) -> bool {
        if !self.cursor.has_unrung() {
            return false;
        }
        let wqebbs = u16::from(self.newest.extra_wqebbs()) + 1;
        let start = self.cursor.posted.wrapping_sub(wqebbs);
        let header = self.newest.with_signalled(true);
        self.ring.store_first_word(start.into(), header.into_bits());
        true
    }

    /// Retires the WQE that starts at `index`, and those before it. Gives its token.
    #[inline]
    pub fn retire(&mut self, index: u16) -> Option<u32> {
        let slot = self.slots[index.into()];
        let last = slot.end.wrapping_sub(1);
        if slot.start != index || !self.cursor.is_rung(index) || !self.cursor.is_rung(last) {
            return None;
        }
        self.cursor.retired = slot.end;
        self.limit = slot.end.wrapping_add(self.ring.depth() as u16);
        if self.holds_anything {
            self.release_retired();
        }
        Some(slot.token)
    }

    /// Forgets all work, as the adapter has.
    pub fn clear(&mut self) {
        (self.cursor, self.limit) = (Cursor::default(), self.ring.depth() as u16);
        match &self.seat {
            Some(seat) => seat.withdraw(),
            None => self.ring.zero(),
        }
        self.release_retired();
    }

    /// The adapter reads a WQE by the kind of its QP. In one of the other kind it would take
    /// other fields for an SGE, whose key and address no region has vouched for.
    #[cold]
    fn check_kind(&self, is_datagram: bool) -> Result<()> {
        match (self.is_for_datagrams, is_datagram) {
            (true, false) => Err(Error::Invalid("a datagram QP takes only `send_to`")),
            (false, true) => Err(Error::Invalid("`send_to` needs a datagram QP")),
            _ => Ok(()),
        }
    }

    /// Asks for the shared ring at the start of each batch.
    #[cold]
    fn take_turn(&mut self) -> Result<()> {
        match &self.seat {
            Some(seat) if !self.cursor.has_unrung() => seat.take_turn(&mut self.slots),
            _ => Ok(()),
        }
    }

    /// Keeps `hold` until the WQE that starts at `index` is retired.
    #[cold]
    pub fn hold_until_retired(&mut self, index: u16, hold: Kept) {
        self.holds.keep(index, hold);
        self.holds_anything = true;
    }

    /// Lets go of what retired requests held, and of a shared ring that is drained.
    #[cold]
    fn release_retired(&mut self) {
        self.holds_anything = self.holds.release(self.cursor) || self.seat.is_some();
        if let Some(seat) = &self.seat
            && self.cursor.used() == 0
        {
            seat.end_turn(&mut self.slots);
        }
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        if let Some(seat) = &self.seat {
            seat.leave(&mut self.slots);
        }
    }
}
