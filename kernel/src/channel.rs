//! A two-way link between two cores, on bounded rings.

use alloc::collections::VecDeque;

use rtrb::{Consumer, Producer, PushError, RingBuffer};

/// One end of a link. It sends `S` and receives `R`, each in order.
pub(crate) struct Channel<S, R> {
    outgoing: Producer<S>,
    incoming: Consumer<R>,
    /// What found the ring full. Neither end may wait for the other, and no message may be lost.
    backlog: VecDeque<S>,
    /// How many messages have left the backlog.
    drained: u64,
}

impl<S, R> Channel<S, R> {
    const CAPACITY: usize = 64;

    pub fn pair() -> (Self, Channel<R, S>) {
        let (ours, to_them) = RingBuffer::new(Self::CAPACITY);
        let (theirs, to_us) = RingBuffer::new(Self::CAPACITY);
        (
            Channel {
                outgoing: ours,
                incoming: to_us,
                backlog: VecDeque::new(),
                drained: 0,
            },
            Channel {
                outgoing: theirs,
                incoming: to_them,
                backlog: VecDeque::new(),
                drained: 0,
            },
        )
    }

    pub fn send(&mut self, message: S) {
        if !self.backlog.is_empty() {
            self.backlog.push_back(message);
        } else if let Err(PushError::Full(message)) = self.outgoing.push(message) {
            self.backlog.push_back(message);
        }
    }

    /// The place of the message that was sent last, if it is in the backlog.
    pub fn last_place(&self) -> Option<u64> {
        let index = self.backlog.len().checked_sub(1)?;
        Some(self.drained + index as u64)
    }

    /// The message at `place`, for as long as the other end cannot have seen it.
    pub fn unsent(&mut self, place: u64) -> Option<&mut S> {
        self.backlog
            .get_mut(place.checked_sub(self.drained)? as usize)
    }

    /// Sends a message that hosts can cause without limit, unless the other end is far behind.
    pub fn offer(&mut self, message: S) {
        if self.backlog.len() < 16 * Self::CAPACITY {
            self.send(message);
        }
    }

    #[inline]
    pub fn receive(&mut self) -> Option<R> {
        if !self.backlog.is_empty() {
            self.drain_backlog();
        }
        self.incoming.pop().ok()
    }

    fn drain_backlog(&mut self) {
        while let Some(message) = self.backlog.pop_front() {
            if let Err(PushError::Full(message)) = self.outgoing.push(message) {
                return self.backlog.push_front(message);
            }
            self.drained += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_order_past_the_capacity_of_its_ring() {
        let (mut sender, mut receiver) = Channel::<u32, ()>::pair();
        let mut random = fastrand::Rng::with_seed(2);
        let (mut sent, mut received) = (0, 0);
        while received < 10_000 {
            for _ in 0..random.u32(..200) {
                sender.send(sent);
                sent += 1;
            }
            assert_eq!(sender.receive(), None);
            while let Some(number) = receiver.receive() {
                assert_eq!(number, received);
                received += 1;
            }
        }
    }
}
