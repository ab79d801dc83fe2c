//! Carries frames between the control core and a poll group on another core, where the card does not.

use alloc::vec;
use alloc::vec::Vec;

use nvmf::QueueId;
use rtrb::{Consumer, Producer, RingBuffer};
use smoltcp::phy::{self, DeviceCapabilities, PacketMeta, TxToken};
use smoltcp::time::Instant;

use super::{FRAME_OVERHEAD, Segment, Taken};
use crate::config::MTUS;

/// How many frames may be on their way in each direction.
const FRAMES: usize = 32;
/// The largest buffer that is kept. A longer frame, which the card segments or has joined, takes one
/// place for each such part of it. That bounds the ring's bytes.
const KEPT: usize = *MTUS.end() as usize + FRAME_OVERHEAD;

/// The buffers go round: full to the receiver, and empty back to the sender.
struct Frame {
    bytes: Vec<u8>,
    len: usize,
    /// The queue that a frame from the card is for.
    queue: QueueId,
    /// How the card is to segment one for it.
    meta: PacketMeta,
}

impl Frame {
    fn new(size: usize) -> Self {
        Self {
            bytes: vec![0; size],
            len: 0,
            queue: QueueId(0),
            meta: PacketMeta::default(),
        }
    }

    /// Makes it `len` bytes long.
    #[inline]
    fn sized(&mut self, len: usize) -> &mut [u8] {
        if self.bytes.len() < len {
            self.bytes.reserve_exact(len - self.bytes.len());
            self.bytes.resize(len, 0);
        }
        self.len = len;
        &mut self.bytes[..len]
    }
}

/// One end of a direction.
struct Lane {
    to_other: Producer<Frame>,
    from_other: Consumer<Frame>,
}

impl Lane {
    /// The sender's end and the receiver's.
    fn pair(frame_size: usize) -> (Self, Self) {
        let ((to_receiver, full), (mut to_sender, empty)) =
            (RingBuffer::new(FRAMES), RingBuffer::new(FRAMES));
        while !to_sender.is_full() {
            to_sender.push(Frame::new(frame_size)).ok();
        }
        (
            Self {
                to_other: to_receiver,
                from_other: empty,
            },
            Self {
                to_other: to_sender,
                from_other: full,
            },
        )
    }

    /// For the sender: has `fill` make the next frame. Gives it back if there is no place.
    #[inline]
    fn send<R, F: FnOnce(&mut Frame) -> R>(&mut self, fill: F) -> Result<R, F> {
        let Ok(mut frame) = self.from_other.pop() else {
            return Err(fill);
        };
        let (result, places) = (fill(&mut frame), frame.len.div_ceil(KEPT));
        // Each ring has room for all the frames.
        self.to_other.push(frame).ok();
        for filler in (1..places).map_while(|_| self.from_other.pop().ok()) {
            self.to_other.push(Frame { len: 0, ..filler }).ok();
        }
        Ok(result)
    }

    /// For the receiver: gives the next frame to `visit`, unless it only fills a place.
    #[inline]
    fn take(&mut self, visit: impl FnOnce(&Frame, &[u8])) {
        let Ok(mut frame) = self.from_other.pop() else {
            return;
        };
        if frame.len > 0 {
            visit(&frame, &frame.bytes[..frame.len]);
        }
        if frame.len > KEPT {
            frame.bytes = Vec::new();
        }
        self.to_other.push(frame).ok();
    }

    fn room(&mut self) -> Option<Room<'_>> {
        (!self.from_other.is_empty()).then(|| Room(self, PacketMeta::default()))
    }
}

/// One core's end. To a poll group it is a network card.
pub(crate) struct FrameRing {
    outgoing: Lane,
    incoming: Lane,
}

impl FrameRing {
    pub fn pair(frame_size: usize) -> [Self; 2] {
        let ((there, from_us), (back, from_them)) =
            (Lane::pair(frame_size), Lane::pair(frame_size));
        [
            Self {
                outgoing: there,
                incoming: from_them,
            },
            Self {
                outgoing: back,
                incoming: from_us,
            },
        ]
    }

    #[inline]
    pub fn arrived(&self) -> usize {
        self.incoming.from_other.slots()
    }

    pub fn is_full(&self) -> bool {
        self.outgoing.from_other.is_empty()
    }

    /// Passes a frame from the card on, unless there is no place or no memory for it.
    pub fn forward(&mut self, queue: QueueId, bytes: &[u8]) {
        _ = self.outgoing.send(|frame| {
            (frame.queue, frame.len) = (queue, 0);
            let lack = bytes.len().saturating_sub(frame.bytes.len());
            if frame.bytes.try_reserve_exact(lack).is_ok() {
                frame.sized(bytes.len()).copy_from_slice(bytes);
            }
        });
    }

    /// Gives the next frame that has arrived to `visit`.
    pub fn take(&mut self, visit: impl FnOnce(&[u8])) {
        self.incoming.take(|_, bytes| visit(bytes));
    }

    /// Gives the card as many of the poll group's frames as it takes. Returns whether any waited.
    pub fn drain_into(&mut self, card: &mut impl phy::Device, now: Instant) -> bool {
        let count = self.arrived();
        for _ in 0..count {
            let Some(mut room) = card.transmit(now) else {
                break;
            };
            self.incoming.take(|frame, bytes| {
                room.set_meta(frame.meta);
                room.consume(bytes.len(), |place| place.copy_from_slice(bytes));
            });
        }
        count > 0
    }

    /// Hands `count` frames that have arrived to `take`, each with the means to answer it.
    pub fn receive(
        &mut self,
        count: usize,
        mut take: impl FnMut(QueueId, &Segment, &[u8], Room<'_>),
    ) {
        for _ in 0..count {
            self.incoming.take(|frame, bytes| {
                if let Some(segment) = Segment::of(bytes) {
                    take(
                        frame.queue,
                        &segment,
                        bytes,
                        Room(&mut self.outgoing, PacketMeta::default()),
                    );
                }
            });
        }
    }
}

/// Room for one frame. If the ring is full after all, the frame is lost, as on any link.
pub(crate) struct Room<'a>(&'a mut Lane, PacketMeta);

impl TxToken for Room<'_> {
    fn set_meta(&mut self, meta: PacketMeta) {
        self.1 = meta;
    }

    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let sent = self.0.send(|frame| {
            frame.meta = self.1;
            fill(frame.sized(len))
        });
        sent.unwrap_or_else(|fill| fill(&mut Frame::new(0)))
    }
}

impl phy::Device for FrameRing {
    type RxToken<'a> = Taken<[u8; 0]>;
    type TxToken<'a> = Room<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Room<'_>)> {
        None
    }

    fn transmit(&mut self, _: Instant) -> Option<Room<'_>> {
        self.outgoing.room()
    }

    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::default()
    }
}
