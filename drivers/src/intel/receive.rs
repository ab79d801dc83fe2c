//! A receive queue. The families' descriptors agree in all that is used here (82576, section 7.1.5;
//! 82574, section 7.1.4).

use dma::Registers;
use smoltcp::phy;

use super::ring::{Ring, SLOT_SIZE};
use super::segment::Segment;
use super::{Error, Port};

pub(super) const DONE: u64 = 1 << 0;
pub(super) const END_OF_PACKET: u64 = 1 << 1;
pub(super) const SUM_CHECKED: u64 = 1 << 5;
pub(super) const SUM_WRONG: u64 = 1 << 29;
const FRAME_ERRORS: u64 = 0x97 << 24;
pub(super) const LENGTH_SHIFT: u32 = 32;

/// The card takes no frame of more than 16 KiB.
const MOST_SLOTS: usize = (16 << 10) / SLOT_SIZE;
/// A frame starts after the slot that the ring keeps.
const KEPT: usize = 1;

pub(super) struct Receiver<M: Registers> {
    pub ring: Ring<M>,
    is_tuned: bool,
    /// Whether the next slots are the rest of a frame that was too long.
    is_skipping: bool,
}

impl<M: Registers> Receiver<M> {
    pub fn new(port: &Port<M>, registers: usize, is_tuned: bool) -> Result<Self, Error> {
        let mut receiver = Self {
            ring: Ring::new(port, registers, MOST_SLOTS)?,
            is_tuned,
            is_skipping: false,
        };
        receiver.offer_held();
        Ok(receiver)
    }

    #[expect(unsafe_code, reason = "lends buffers to the card")]
    fn offer_held(&mut self) {
        let ring = &mut self.ring;
        while ring.held() > KEPT {
            // SAFETY: the descriptor names the slot's own buffer, whose size the card knows.
            unsafe { ring.give([ring.address(ring.slot(0)), 0]) };
        }
    }

    #[inline]
    pub fn frame_waiting(&self) -> bool {
        self.ring.status(0) & DONE != 0
    }

    /// The next frame, once the card has written all of it.
    #[inline(never)]
    pub fn token(&mut self) -> Option<ReceiveToken<'_, M>> {
        // The card is not trusted to leave a status as it is.
        let (mut count, mut length, mut status) = (0, 0, 0);
        let mut is_sound = !self.is_skipping;
        while status & END_OF_PACKET == 0 && count < MOST_SLOTS {
            status = Some(self.ring.status(count)).filter(|it| it & DONE != 0)?;
            is_sound &= length == count * SLOT_SIZE;
            length += usize::from((status >> LENGTH_SHIFT) as u16);
            count += 1;
        }
        self.ring.take(count);
        self.is_skipping = status & END_OF_PACKET == 0;
        is_sound &= !self.is_skipping && status & FRAME_ERRORS == 0 && length <= count * SLOT_SIZE;
        Some(ReceiveToken {
            // The stack leaves TCP's checksum to a tuned card, which does not look at every frame.
            needs_check: self.is_tuned && status & (SUM_CHECKED | SUM_WRONG) != SUM_CHECKED,
            length: if is_sound { length } else { 0 },
            receiver: self,
        })
    }
}

/// A frame that a [`Card`](super::Card) has received. Its buffers go back to the card when it is
/// dropped. One that is damaged is empty.
pub struct ReceiveToken<'a, M: Registers> {
    receiver: &'a mut Receiver<M>,
    length: usize,
    needs_check: bool,
}

impl<M: Registers> ReceiveToken<'_, M> {
    #[inline(never)]
    fn frame(&mut self) -> &[u8] {
        let frame = self.receiver.ring.joined(KEPT, self.length);
        let is_wrong = || Segment::of(frame).is_some_and(|it| !it.has_right_checksum(frame));
        match self.needs_check && is_wrong() {
            true => &[],
            false => frame,
        }
    }
}

impl<M: Registers> phy::RxToken for ReceiveToken<'_, M> {
    #[inline]
    fn consume<R, F: FnOnce(&[u8]) -> R>(mut self, read: F) -> R {
        read(self.frame())
    }
}

impl<M: Registers> Drop for ReceiveToken<'_, M> {
    #[inline(never)]
    fn drop(&mut self) {
        self.receiver.offer_held();
        if !self.receiver.is_tuned {
            self.receiver.ring.announce();
        }
    }
}
