//! Carries frames between the control core, which has the card, and a poll group on another core.

use alloc::boxed::Box;
use alloc::vec;

use nvmf::QueueId;
use rtrb::{Consumer, Producer, RingBuffer};
use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::time::Instant;

use super::{Segment, Taken};

/// How many frames may be on their way in each direction.
const FRAMES: usize = 32;

/// The buffers go round: full to the receiver, and empty back to the sender.
struct Frame {
    bytes: Box<[u8]>,
    len: usize,
    /// The queue that a frame from the card is for.
    queue: QueueId,
}

impl Frame {
    /// Makes it `len` bytes long. The buffer grows only if DHCP has raised the MTU.
    #[inline]
    fn sized(&mut self, len: usize) -> &mut [u8] {
        if self.bytes.len() < len {
            self.bytes = vec![0; len].into();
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
            let bytes = vec![0; frame_size].into();
            to_sender
                .push(Frame {
                    bytes,
                    len: 0,
                    queue: QueueId(0),
                })
                .ok();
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

    /// Takes the next frame, if there is one, and passes it on once `visit` has had it.
    #[inline]
    fn pass<R>(&mut self, visit: impl FnOnce(&mut Frame) -> R) -> Option<R> {
        let mut frame = self.from_other.pop().ok()?;
        let result = visit(&mut frame);
        // Each ring has room for all the frames.
        self.to_other.push(frame).ok();
        Some(result)
    }

    fn room(&mut self) -> Option<Room<'_>> {
        (!self.from_other.is_empty()).then_some(Room(self))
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

    /// Sends a frame from the card to its poll group.
    pub fn forward(&mut self, queue: QueueId, bytes: &[u8]) {
        self.outgoing.pass(|frame| {
            frame.queue = queue;
            frame.sized(bytes.len()).copy_from_slice(bytes);
        });
    }

    /// Gives the card as many of the poll group's frames as it takes. Returns whether any waited.
    pub fn drain_into(&mut self, card: &mut impl phy::Device, now: Instant) -> bool {
        let count = self.arrived();
        for _ in 0..count {
            let Some(room) = card.transmit(now) else {
                break;
            };
            self.incoming.pass(|frame| {
                phy::TxToken::consume(room, frame.len, |bytes| {
                    bytes.copy_from_slice(&frame.bytes[..frame.len])
                });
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
            self.incoming.pass(|frame| {
                let bytes = &frame.bytes[..frame.len];
                if let Some(segment) = Segment::of(bytes) {
                    take(frame.queue, &segment, bytes, Room(&mut self.outgoing));
                }
            });
        }
    }
}

/// Room for one frame. If the ring is full after all, the frame is lost, as on any link.
pub(crate) struct Room<'a>(&'a mut Lane);

impl phy::TxToken for Room<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let Ok(mut frame) = self.0.from_other.pop() else {
            return fill(&mut vec![0; len]);
        };
        let result = fill(frame.sized(len));
        self.0.to_other.push(frame).ok();
        result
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
