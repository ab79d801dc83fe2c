//! A polling core's own queue pair of the network card.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::time::Duration;

use nvmf::QueueId;
use smoltcp::phy::Device;

use super::frame::untag;
use super::link::{Flow, Link, Sender, Tagged};
use super::{Card, FrameRing, Segment, instant};
use crate::bdev::Counter;

/// The most frames that it takes in a turn.
const FRAMES_PER_TURN: usize = 64;

/// The frames and the bytes that a queue has received, and then sent.
#[derive(Default)]
#[repr(align(64))]
struct Traffic([[Counter; 2]; 2]);

/// For [`PollGroup::step_with`](crate::PollGroup::step_with). The card may put any frame on any
/// queue, so those that are not for the group's connections go on to the control core.
pub struct CardQueue<C> {
    link: Link<C>,
    vlan: u16,
    strays: FrameRing,
    /// The group's, on which the control core passes on what has arrived elsewhere.
    pub(crate) ring: Option<Box<FrameRing>>,
    traffic: Arc<Traffic>,
}

/// The control core's end of a [`CardQueue`].
pub(super) struct Strays {
    pub(super) ring: FrameRing,
    traffic: Arc<Traffic>,
}

impl Strays {
    pub fn traffic(&self) -> [Flow; 2] {
        (self.traffic.0.each_ref()).map(|[frames, bytes]| Flow {
            frames: frames.get(),
            bytes: bytes.get(),
        })
    }
}

impl<C: Card> CardQueue<C> {
    pub(super) fn new(card: C, vlan: u16) -> (Self, Strays) {
        let ([strays, ring], traffic) = (FrameRing::pair(0), Arc::<Traffic>::default());
        let queue = Self {
            link: Link::new(card),
            vlan,
            strays,
            ring: None,
            traffic: traffic.clone(),
        };
        (queue, Strays { ring, traffic })
    }

    #[inline]
    pub(crate) fn frame_waiting(&self) -> bool {
        self.link.card.frame_waiting()
    }

    /// Offers a turn's segments to `take`, which returns false if one is for none of its connections.
    /// So many that have been `passed_on` come first, since they are the older.
    pub(crate) fn receive(
        &mut self,
        now: Duration,
        passed_on: usize,
        mut take: impl FnMut(&Segment, &[u8], Tagged<'_, C::TxToken<'_>>) -> bool,
    ) {
        let mut card = Sender(&mut self.link, self.vlan);
        for _ in 0..passed_on {
            let Some((ring, answer)) = self.ring.as_mut().zip(card.transmit(instant(now))) else {
                return;
            };
            ring.take(|frame| _ = Segment::of(frame).map(|it| take(&it, frame, answer)));
        }
        for _ in 0..FRAMES_PER_TURN {
            let has_taken = !self.strays.is_full()
                && self.link.receive(instant(now), self.vlan, |frame, answer| {
                    let is_ours = untag(frame).is_some_and(|it| it.0 == self.vlan);
                    let segment = Segment::of(frame).filter(|_| is_ours);
                    if !segment.is_some_and(|it| take(&it, frame, answer)) {
                        self.strays.forward(QueueId(0), frame);
                    }
                });
            if !has_taken {
                break;
            }
        }
    }

    #[inline]
    pub(crate) fn sender(&mut self) -> Sender<'_, C> {
        Sender(&mut self.link, self.vlan)
    }

    /// Ends a turn in which frames may have moved.
    pub(crate) fn flush(&mut self) {
        self.link.card.flush();
        let flows = [self.link.received, self.link.sent];
        for ([frames, bytes], flow) in self.traffic.0.iter().zip(flows) {
            frames.set(flow.frames);
            bytes.set(flow.bytes);
        }
    }
}
