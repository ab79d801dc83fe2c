//! A network card in use: its traffic, and the tags on the frames that it sends.

use smoltcp::phy::{self, DeviceCapabilities, PacketMeta, RxToken};
use smoltcp::time::Instant;

use super::frame::{MACS_SIZE, TAGGED};
use super::{Card, Taken};

const TAG_SIZE: usize = 4;

/// What has passed in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Flow {
    pub frames: u64,
    pub bytes: u64,
}

impl Flow {
    #[inline]
    fn count(&mut self, bytes: usize) {
        (self.frames, self.bytes) = (self.frames + 1, self.bytes + bytes as u64);
    }
}

impl core::ops::Add for Flow {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let (frames, bytes) = (self.frames + other.frames, self.bytes + other.bytes);
        Self { frames, bytes }
    }
}

pub(crate) struct Link<C> {
    pub card: C,
    pub is_up: bool,
    pub received: Flow,
    pub sent: Flow,
}

impl<C: Card> Link<C> {
    pub fn new(card: C) -> Self {
        Self {
            is_up: card.link_is_up(),
            card,
            received: Flow::default(),
            sent: Flow::default(),
        }
    }

    /// Gives the next frame to `take`, with the means to answer it on `vlan`. Returns whether there
    /// was one.
    #[inline]
    pub(super) fn receive(
        &mut self,
        now: Instant,
        vlan: u16,
        take: impl FnOnce(&[u8], Tagged<'_, C::TxToken<'_>>),
    ) -> bool {
        let Some((frame, room)) = self.card.receive(now) else {
            return false;
        };
        frame.consume(|frame| {
            self.received.count(frame.len());
            take(frame, Tagged(room, vlan, &mut self.sent));
        });
        true
    }
}

/// A link that only sends, and on this VLAN unless that is 0.
pub(crate) struct Sender<'a, C>(pub(super) &'a mut Link<C>, pub(super) u16);

impl<C: phy::Device> phy::Device for Sender<'_, C> {
    type RxToken<'b>
        = Taken<[u8; 0]>
    where
        Self: 'b;
    type TxToken<'b>
        = Tagged<'b, C::TxToken<'b>>
    where
        Self: 'b;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        None
    }

    #[inline]
    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        Some(Tagged(self.0.card.transmit(now)?, self.1, &mut self.0.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        self.0.card.capabilities()
    }
}

/// Room for a frame, which gets its VLAN's tag and is counted.
pub(crate) struct Tagged<'a, T>(T, u16, &'a mut Flow);

impl<T: phy::TxToken> phy::TxToken for Tagged<'_, T> {
    #[inline]
    fn set_meta(&mut self, meta: PacketMeta) {
        self.0.set_meta(meta);
    }

    #[inline]
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let Self(room, vlan, sent) = self;
        let tag_size = if vlan == 0 { 0 } else { TAG_SIZE };
        sent.count(tag_size + len);
        room.consume(tag_size + len, |frame| {
            let result = fill(&mut frame[tag_size..]);
            if vlan != 0 {
                frame.copy_within(TAG_SIZE..TAG_SIZE + MACS_SIZE, 0);
                let tag = [TAGGED, vlan.to_be_bytes()];
                frame[MACS_SIZE..][..TAG_SIZE].copy_from_slice(tag.as_flattened());
            }
            result
        })
    }
}
