//! A transmit queue. A frame takes as many slots as its bytes fill, and one more for any context.

use alloc::collections::VecDeque;
use core::num::NonZeroU16;

use dma::Registers;
use smoltcp::phy::{self, PacketMeta};

use super::offload::{self, DONE, END_OF_PACKET, REPORT_STATUS};
use super::ring::{Ring, SLOT_SIZE, SLOTS};
use super::{Error, Port};

/// An IP packet of any size, with an Ethernet header and a VLAN's tag.
const MOST_DATA_SLOTS: usize = (u16::MAX as usize + 18).div_ceil(SLOT_SIZE);

pub(super) struct Transmitter<M: Registers> {
    pub ring: Ring<M>,
    is_tuned: bool,
    /// How many slots each frame has that is with the card, oldest first.
    lent: VecDeque<u8>,
}

impl<M: Registers> Transmitter<M> {
    pub fn new(port: &Port<M>, registers: usize, is_tuned: bool) -> Result<Self, Error> {
        Ok(Self {
            ring: Ring::new(port, registers, MOST_DATA_SLOTS)?,
            is_tuned,
            lent: VecDeque::with_capacity(SLOTS),
        })
    }

    /// Gives room for the longest frame, if there is that once the sent ones have been taken back.
    #[inline]
    pub fn token(&mut self) -> Option<TransmitToken<'_, M>> {
        (self.has_room() || self.take_back()).then_some(TransmitToken {
            transmitter: self,
            mss: None,
        })
    }

    /// Beside its data, a frame needs a slot for its context, and the ring keeps one.
    #[inline]
    fn has_room(&self) -> bool {
        self.ring.held() >= MOST_DATA_SLOTS + 2
    }

    #[inline(never)]
    fn take_back(&mut self) -> bool {
        let ring = &mut self.ring;
        while let Some(count) =
            (self.lent).pop_front_if(|count| ring.status(usize::from(*count) - 1) & DONE != 0)
        {
            ring.take(count.into());
        }
        self.has_room()
    }

    /// Room for a frame. It starts in our first slot, even if a context is to take that descriptor.
    #[inline(never)]
    fn frame(&mut self, length: usize) -> &mut [u8] {
        self.ring.bytes(0, length)
    }

    #[inline(never)]
    #[expect(unsafe_code, reason = "lends buffers to the card")]
    fn send(&mut self, length: usize, mss: Option<NonZeroU16>) {
        let (family, is_tuned) = (self.ring.port.family(), self.is_tuned);
        let offloaded = is_tuned.then(|| offload::offload(family, self.frame(length), mss));
        let (context, data) = offloaded.flatten().unzip();
        let data = data.unwrap_or(offload::plain(family, length));
        let ring = &mut self.ring;
        let (start, held) = (ring.address(ring.slot(0)), ring.held());
        let pieces = (0..length).step_by(SLOT_SIZE).map(|offset| {
            let last = match length - offset {
                rest @ ..=SLOT_SIZE => rest as u64 | END_OF_PACKET | REPORT_STATUS,
                _ => SLOT_SIZE as u64,
            };
            [start + offset as u64, data | last]
        });
        for descriptor in context.into_iter().chain(pieces) {
            // SAFETY: a context names no memory, and the pieces lie in the frame's slots.
            unsafe { ring.give(descriptor) };
        }
        if held > ring.held() {
            self.lent.push_back((held - ring.held()) as u8);
        }
        if !is_tuned {
            ring.announce();
        }
    }
}

/// Room for a [`Card`](super::Card) to send one frame, of at most the MTU, an Ethernet header and a
/// VLAN's tag. One that the card is to segment may be as long as its capabilities say.
pub struct TransmitToken<'a, M: Registers> {
    transmitter: &'a mut Transmitter<M>,
    mss: Option<NonZeroU16>,
}

impl<M: Registers> phy::TxToken for TransmitToken<'_, M> {
    #[inline]
    fn set_meta(&mut self, meta: PacketMeta) {
        self.mss = meta.segmentation_offload_size;
    }

    #[inline]
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let result = write(self.transmitter.frame(length));
        self.transmitter.send(length, self.mss);
        result
    }
}
