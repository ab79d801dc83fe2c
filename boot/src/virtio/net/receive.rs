//! A receive queue and its buffers. A buffer is known by its slot, and is with the device or with us.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use smoltcp::phy;

use super::super::{Buffer, Error, Transport};
use super::header::{self, Framing};
use super::{CACHE_LINE, Features, LONGEST_FRAME, Shared, frame_size};
use crate::memory::{FRAME_SIZE, Frames};

const SLOTS: u16 = 128;
/// Enough for several of the longest frames.
const TUNED_SLOTS: u16 = 256;
/// For a card that spreads a longer frame over several.
const MERGED_SLOT_SIZE: usize = 2048;

#[derive(Debug)]
pub(super) struct Receiver {
    pub shared: Shared,
    framing: Framing,
    merges: bool,
    checks_sums: bool,
    is_batched: bool,
    slots: u16,
    slot_size: usize,
    /// The slot of each open request, by the request's id.
    lent: Vec<u16>,
    /// The slots that are with us, each with the bytes that the device wrote there.
    held: Vec<(u16, usize)>,
    /// How many slots of the last frame the device has yet to return, which it should not do.
    owed: usize,
    /// Where a frame is put together whose slots do not lie side by side.
    gathered: Vec<u8>,
}

impl Receiver {
    pub fn new(
        transport: &mut Transport,
        index: u16,
        mtu: u16,
        is_tuned: bool,
    ) -> Result<Self, Error> {
        let features = Features::of(transport);
        let merges = features.contains(Features::MRG_RXBUF);
        let framing = Framing::of(transport, merges);
        let most = if is_tuned && merges {
            TUNED_SLOTS
        } else {
            SLOTS
        };
        let queue = transport.queue(index, most * framing.descriptors())?;
        let slots = most.min(queue.size() / framing.descriptors());
        let slot_size = if merges {
            MERGED_SLOT_SIZE
        } else {
            whole_slot_size(mtu)
        };
        if slots == 0 {
            return Err(Error::NoQueue(index));
        }
        Ok(Self {
            lent: vec![0; queue.size().into()],
            shared: Shared::new(queue, usize::from(slots) * slot_size)?,
            framing,
            merges,
            checks_sums: features.contains(Features::GUEST_CSUM),
            is_batched: is_tuned,
            slots,
            slot_size,
            held: (0..slots).map(|it| (it, 0)).collect(),
            owed: 0,
            gathered: Vec::new(),
        })
    }

    /// Memory whose slots each hold a whole frame, and the size of those.
    pub fn buffers_for(&self, mtu: u16) -> Option<(Frames, usize)> {
        let bytes = usize::from(self.slots) * whole_slot_size(mtu);
        Some((
            Frames::zeroed(bytes.div_ceil(FRAME_SIZE))?,
            whole_slot_size(mtu),
        ))
    }

    /// # Safety
    ///
    /// The device has been reset, and `buffers` are from [`buffers_for`](Self::buffers_for).
    pub unsafe fn replace(&mut self, buffers: (Frames, usize)) {
        // SAFETY: the caller's promise.
        unsafe { self.shared.queue.clear() };
        (self.shared.memory, self.slot_size) = buffers;
        self.held = (0..self.slots).map(|it| (it, 0)).collect();
    }

    pub fn offer_all(&mut self) {
        self.offer_held();
        self.shared.queue.notify();
    }

    /// In the order in which they came, so that the slots of later frames lie side by side too.
    #[inline]
    fn offer_held(&mut self) {
        let Shared { queue, memory } = &mut self.shared;
        for &(slot, _) in &self.held {
            let address = memory.address() + (usize::from(slot) * self.slot_size) as u64;
            let chain = self
                .framing
                .chain(address, self.slot_size, Buffer::writable);
            // SAFETY: the slot is not touched until `take_used` returns it, nor freed before a reset.
            let id = unsafe { queue.push(chain) }.expect("every slot has its descriptors");
            self.lent[usize::from(id)] = slot;
        }
        self.held.clear();
    }

    /// Holds the next slot that the device has filled, and gives the bytes of the memory that it wrote.
    #[inline]
    fn take_used(&mut self) -> Option<Range<usize>> {
        let used = self.shared.queue.pop().ok()??;
        let (slot, length) = (
            self.lent[usize::from(used.id)],
            self.slot_size.min(used.length as usize),
        );
        self.held.push((slot, length));
        let start = usize::from(slot) * self.slot_size;
        Some(start..start + length)
    }

    #[inline]
    pub fn token(&mut self) -> Option<ReceiveToken<'_>> {
        let first = self.take_used()?;
        let mut header = [0; header::SIZE];
        // SAFETY: we hold the slot, which is longer than a header.
        header.copy_from_slice(unsafe { self.shared.bytes(first.start, header::SIZE) });
        let is_start = self.owed == 0;
        self.owed = match (is_start, self.merges) {
            (true, true) => header::buffers(&header).clamp(1, self.slots.into()) - 1,
            (true, false) => 0,
            (false, _) => self.owed - 1,
        };
        let mut place = Some(first);
        while self.owed > 0
            && let Some(next) = self.take_used()
        {
            self.owed -= 1;
            place = place
                .filter(|it| it.end == next.start)
                .map(|it| it.start..next.end);
        }
        let is_whole = is_start && self.owed == 0;
        Some(ReceiveToken {
            receiver: self,
            header,
            place: if is_whole { place } else { Some(0..0) },
        })
    }

    #[inline(never)]
    fn gather(&mut self) -> &mut [u8] {
        self.gathered.clear();
        let length = self.held.iter().map(|it| it.1).sum();
        if length <= header::SIZE + LONGEST_FRAME && self.gathered.try_reserve(length).is_ok() {
            for &(slot, length) in &self.held {
                // SAFETY: we hold the slot, and the length lies within it.
                let bytes = unsafe {
                    self.shared
                        .bytes(usize::from(slot) * self.slot_size, length)
                };
                self.gathered.extend_from_slice(bytes);
            }
        }
        &mut self.gathered
    }
}

fn whole_slot_size(mtu: u16) -> usize {
    (header::SIZE + frame_size(mtu)).next_multiple_of(CACHE_LINE)
}

/// A frame that [`Net`](super::Net) has received. Its buffers go back to the card when it is dropped.
/// One that is damaged is empty.
#[derive(Debug)]
pub struct ReceiveToken<'a> {
    receiver: &'a mut Receiver,
    header: [u8; header::SIZE],
    /// Where the memory has it with its header, if that is in one piece.
    place: Option<Range<usize>>,
}

impl phy::RxToken for ReceiveToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        let (skipped, checks_sums) = (self.receiver.framing.size, self.receiver.checks_sums);
        let bytes = match &self.place {
            // SAFETY: the place is empty, or lies in slots that we hold.
            Some(place) => unsafe { self.receiver.shared.bytes(place.start, place.len()) },
            None => self.receiver.gather(),
        };
        let frame = bytes.get_mut(skipped..).unwrap_or_default();
        let is_fit =
            frame.len() <= LONGEST_FRAME && (!checks_sums || header::accept(&self.header, frame));
        read(if is_fit { frame } else { &[] })
    }
}

impl Drop for ReceiveToken<'_> {
    #[inline]
    fn drop(&mut self) {
        self.receiver.offer_held();
        if !self.receiver.is_batched {
            self.receiver.shared.queue.notify();
        }
    }
}
