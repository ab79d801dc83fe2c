//! A transmit queue. Its frames follow one another round its memory, each as long as it needs.

use alloc::collections::VecDeque;
use core::num::NonZeroU16;
use core::ops::Range;

use smoltcp::phy::{self, PacketMeta};

use super::super::{Buffer, Error, Transport};
use super::header::{self, Framing};
use super::{CACHE_LINE, Features, LONGEST_FRAME, Shared, frame_size};

const MEMORY: usize = 256 << 10;
const DESCRIPTORS: u16 = 256;

#[derive(Debug)]
pub(super) struct Transmitter {
    pub shared: Shared,
    framing: Framing,
    offloads: bool,
    is_batched: bool,
    /// The most bytes of a frame, without the card's header.
    longest: usize,
    /// The memory of each request that is open or behind one, oldest first, and its id while it is open.
    lent: VecDeque<(Range<usize>, Option<u16>)>,
}

impl Transmitter {
    pub fn new(
        transport: &mut Transport,
        index: u16,
        mtu: u16,
        is_tuned: bool,
    ) -> Result<Self, Error> {
        let framing = Framing::of(transport, false);
        let queue = transport.queue(index, DESCRIPTORS)?;
        if queue.size() < framing.descriptors() {
            return Err(Error::NoQueue(index));
        }
        Ok(Self {
            lent: VecDeque::with_capacity(queue.size().into()),
            shared: Shared::new(queue, MEMORY)?,
            framing,
            offloads: Features::of(transport).contains(Features::CSUM),
            is_batched: is_tuned,
            longest: if is_tuned {
                LONGEST_FRAME
            } else {
                frame_size(mtu)
            },
        })
    }

    pub fn allow(&mut self, frame_size: usize) {
        self.longest = self.longest.max(frame_size);
    }

    /// # Safety
    ///
    /// The device has been reset.
    pub unsafe fn clear(&mut self) {
        // SAFETY: the caller's promise.
        unsafe { self.shared.queue.clear() };
        self.lent.clear();
    }

    /// Takes back what has been sent, and gives room for the longest frame if there is that.
    #[inline]
    pub fn token(&mut self) -> Option<TransmitToken<'_>> {
        if self.shared.queue.has_used() {
            self.take_back();
        }
        let has_descriptors = self.shared.queue.free_descriptors() >= self.framing.descriptors();
        let taken = self.lent.front().zip(self.lent.back());
        let taken = taken.map(|(oldest, newest)| (oldest.0.start, newest.0.end));
        let start = place(taken, header::SIZE + self.longest).filter(|_| has_descriptors)?;
        Some(TransmitToken {
            transmitter: self,
            start,
            mss: None,
        })
    }

    fn take_back(&mut self) {
        while let Ok(Some(used)) = self.shared.queue.pop() {
            let request = self.lent.iter_mut().find(|it| it.1 == Some(used.id));
            request.into_iter().for_each(|it| it.1 = None);
            while self.lent.pop_front_if(|it| it.1.is_none()).is_some() {}
        }
    }
}

/// Where `length` bytes fit, if the memory is `taken` from one offset round to another.
#[inline]
fn place(taken: Option<(usize, usize)>, length: usize) -> Option<usize> {
    let Some((from, to)) = taken else {
        return Some(0);
    };
    let next = to.next_multiple_of(CACHE_LINE);
    match from < to {
        true if next + length <= MEMORY => Some(next),
        true => (length <= from).then_some(0),
        false => (next + length <= from).then_some(next),
    }
}

/// Room for [`Net`](super::Net) to send one frame, of at most the MTU, an Ethernet header and a
/// VLAN's tag. One that the card is to segment may be as long as its capabilities say.
#[derive(Debug)]
pub struct TransmitToken<'a> {
    transmitter: &'a mut Transmitter,
    start: usize,
    mss: Option<NonZeroU16>,
}

impl phy::TxToken for TransmitToken<'_> {
    fn set_meta(&mut self, meta: PacketMeta) {
        self.mss = meta.segmentation_offload_size;
    }

    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let Self {
            transmitter: own,
            start,
            mss,
        } = self;
        assert!(length <= own.longest, "a frame fits the card");
        let length = own.framing.size + length;
        // SAFETY: `place` has found room for the longest frame beside all that the device holds.
        let bytes = unsafe { own.shared.bytes(start, length) };
        let (room, frame) = bytes.split_at_mut(own.framing.size);
        let result = write(frame);
        let header = if own.offloads {
            header::offload(frame, mss)
        } else {
            [0; header::SIZE]
        };
        room.copy_from_slice(&header[..room.len()]);

        let address = own.shared.memory.address() + start as u64;
        let chain = own.framing.chain(address, length, Buffer::readable);
        // SAFETY: the bytes are not touched until `take_back` has seen them used, nor freed before a reset.
        let id = unsafe { own.shared.queue.push(chain) }.expect("a token has its descriptors");
        own.lent.push_back((start..start + length, Some(id)));
        if !own.is_batched {
            own.shared.queue.notify();
        }
        result
    }
}

#[test]
fn frames_never_overlap_and_an_empty_memory_has_room() {
    let (mut rng, mut lent) = (fastrand::Rng::with_seed(1), VecDeque::<Range<usize>>::new());
    for _ in 0..20_000 {
        let taken = lent
            .front()
            .zip(lent.back())
            .map(|(oldest, newest)| (oldest.start, newest.end));
        match place(taken, LONGEST_FRAME) {
            Some(start) => {
                let end = start + LONGEST_FRAME;
                assert!(end <= MEMORY && lent.iter().all(|it| it.end <= start || end <= it.start));
                lent.push_back(start..start + (rng.usize(..=LONGEST_FRAME) >> rng.u8(..4)).max(1));
            }
            None => drop(lent.drain(..rng.usize(1..=lent.len()))),
        }
    }
}
