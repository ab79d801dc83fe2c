//! The poll groups as the network card sees them: those that the control core runs itself, and
//! rings to the others.

use alloc::vec::Vec;
use core::time::Duration;

use drivers::DriveQueue;
use erdma::Machine;
use smoltcp::phy;

use super::Dispatcher;
use crate::PollGroup;
use crate::net::{FrameRing, Segment, SegmentSink, instant};
use crate::transport::tcp::{Destination, Listener};

/// How long the card waits for a full ring. After that, its group loses frames and the rest go on.
const RING_PATIENCE: Duration = Duration::from_millis(10);

/// The groups are numbered through `rings` and then through `local`.
pub(super) struct Groups<M: Machine, Q> {
    /// With the time at which each filled up, if it is full.
    rings: Vec<(FrameRing, Option<Duration>)>,
    /// The group for I/O if there is no other core, and last the one for admin queues.
    local: Vec<PollGroup<M, Q>>,
    /// The ring that the card waits for.
    awaited: Option<usize>,
    /// The ring that gets the card first in the next turn.
    next_ring: usize,
}

impl<M: Machine, Q: DriveQueue> Groups<M, Q> {
    pub fn new(rings: Vec<FrameRing>, local: Vec<PollGroup<M, Q>>) -> Self {
        let rings = rings.into_iter().map(|ring| (ring, None)).collect();
        Self {
            rings,
            local,
            awaited: None,
            next_ring: 0,
        }
    }

    /// Gives each local group a turn, but not the admin group while it `is_held`.
    #[inline]
    pub fn step(&mut self, now: Duration, is_held: bool) -> bool {
        let running = self.local.len() - usize::from(is_held);
        self.local[..running]
            .iter_mut()
            .fold(false, |busy, group| busy | group.step(now))
    }

    /// Admin queues come first, so a keep-alive waits only for the frames that the card has already.
    #[inline]
    pub fn send_frames(
        &mut self,
        now: Duration,
        card: &mut impl phy::Device,
        is_held: bool,
    ) -> bool {
        let local = self.local.iter_mut().rev().skip(is_held.into());
        let mut busy = local.fold(false, |busy, group| busy | group.send_frames(card));
        let count = self.rings.len();
        for step in 0..count {
            let ring = &mut self.rings[(self.next_ring + step) % count].0;
            busy |= ring.arrived() > 0 && ring.drain_into(card, instant(now));
        }
        self.next_ring += usize::from(busy);
        busy
    }
}

/// Takes each segment to its connection.
pub(super) struct Steering<'a, M: Machine, Q> {
    pub now: Duration,
    pub listener: &'a mut Listener<M>,
    pub dispatcher: &'a mut Dispatcher<M>,
    pub groups: &'a mut Groups<M, Q>,
}

impl<M: Machine, Q: DriveQueue> SegmentSink for Steering<'_, M, Q> {
    #[inline]
    fn has_room(&mut self) -> bool {
        let Groups { rings, awaited, .. } = &mut *self.groups;
        awaited.take_if(|&mut index| {
            let (ring, full_since) = &rings[index];
            !ring.is_full() || full_since.is_none_or(|since| self.now >= since + RING_PATIENCE)
        });
        awaited.is_none()
    }

    #[inline]
    fn take(&mut self, segment: &Segment, frame: &[u8], answer: impl phy::TxToken) -> bool {
        let Groups {
            rings,
            local,
            awaited,
            ..
        } = &mut *self.groups;
        match self
            .listener
            .receive(self.now, segment, frame, answer, self.dispatcher)
        {
            Destination::Other => return false,
            Destination::Listener => {}
            // The next frame may be for the new queue.
            Destination::NewQueue(group) => {
                if let Some(index) = group.checked_sub(rings.len()) {
                    local[index].take_messages();
                }
            }
            Destination::Queue(group, id, answer) => match rings.get_mut(group) {
                None => {
                    local[group - rings.len()].receive_frame(self.now, id, segment, frame, answer)
                }
                Some((ring, _)) if ring.is_full() => {}
                Some((ring, full_since)) => {
                    ring.forward(id, frame);
                    *full_since = ring.is_full().then_some(self.now);
                    *awaited = full_since.map(|_| group);
                }
            },
        }
        true
    }
}
