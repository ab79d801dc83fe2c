//! A socket with its place on the network, and the order in which sockets get to send.

use alloc::collections::VecDeque;
use core::time::Duration;

use dma::Platform;
use smoltcp::phy;
use smoltcp::socket::tcp::State;

use super::socket::LoneSocket;
use crate::net::{Ends, Segment, instant};

/// About the most frames that one [`Schedule`] sends in a turn.
const FRAMES_PER_TURN: usize = 64;

pub(super) struct Stream<P: Platform> {
    pub ends: Ends,
    pub next_hop: [u8; 6],
    pub socket: LoneSocket<P>,
    /// When it next has something to send.
    pub due: Option<Duration>,
    is_listed: bool,
}

impl<P: Platform> Stream<P> {
    pub fn new(segment: &Segment, socket: LoneSocket<P>) -> Self {
        Self {
            ends: segment.ends,
            next_hop: segment.last_hop,
            socket,
            due: None,
            is_listed: false,
        }
    }

    /// Whether the host may send more.
    pub fn is_established(&mut self) -> bool {
        matches!(
            self.socket.with(|it| it.state()),
            State::SynReceived | State::Established
        )
    }

    /// Adds bytes for which there is room. On a connection that has ended, they are dropped.
    pub fn send(&mut self, bytes: &[u8]) {
        self.socket.with(|socket| socket.send_slice(bytes).ok());
    }

    /// Takes it off its schedule's books, as when it has its turn or moves to another core.
    pub fn unlist(&mut self) {
        self.is_listed = false;
    }
}

/// Shares the card between streams, each of which is known by a `K`.
pub(super) struct Schedule<K> {
    /// The streams that may have something to send.
    ready: VecDeque<K>,
    /// No stream that is off that list has a timer before this.
    next_timer: Duration,
}

impl<K> Schedule<K> {
    pub fn new() -> Self {
        Self {
            ready: VecDeque::new(),
            next_timer: Duration::MAX,
        }
    }

    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        !self.ready.is_empty() || now >= self.next_timer
    }

    /// Returns true if a timer has run out. Each stream must then go through [`watch`](Self::watch).
    pub fn take_timer(&mut self, now: Duration) -> bool {
        let has_run_out = now >= self.next_timer;
        if has_run_out {
            self.next_timer = Duration::MAX;
        }
        has_run_out
    }

    pub fn list(&mut self, key: K, stream: &mut Stream<impl Platform>) {
        if !core::mem::replace(&mut stream.is_listed, true) {
            self.ready.push_back(key);
        }
    }

    /// Gives the stream a turn when it is due.
    pub fn watch(&mut self, now: Duration, key: K, stream: &mut Stream<impl Platform>) {
        match stream.due {
            Some(due) if now >= due => self.list(key, stream),
            Some(due) => self.next_timer = self.next_timer.min(due),
            None => {}
        }
    }

    /// Gives listed streams to `serve`, which says how many frames it sent.
    pub fn take_turn<C: phy::Device>(
        &mut self,
        now: Duration,
        card: &mut C,
        mut serve: impl FnMut(&mut Self, K, &mut C) -> usize,
    ) {
        let mut frames = 0;
        for _ in 0..self.ready.len() {
            // With the card full, those that are first in line must stay so.
            if frames >= FRAMES_PER_TURN || card.transmit(instant(now)).is_none() {
                break;
            }
            if let Some(key) = self.ready.pop_front() {
                frames += serve(self, key, card).max(1);
            }
        }
    }
}
