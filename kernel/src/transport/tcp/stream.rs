//! A socket with its place on the network, and the order in which sockets get to send.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::time::Duration;

use dma::Platform;
use smoltcp::phy;
use smoltcp::socket::tcp::{Socket, State};
use smoltcp::wire::TcpSeqNumber;

use super::socket::LoneSocket;
use super::tls::{Sealer, Tls};
use crate::net::{Ends, Segment, instant};

/// About the most frames that one [`Schedule`] sends in a turn.
const FRAMES_PER_TURN: usize = 64;

pub(super) struct Stream<P: Platform> {
    pub ends: Ends,
    pub next_hop: [u8; 6],
    pub mtu: u16,
    /// With TLS, its spare frames hold the record that is arriving.
    pub socket: LoneSocket<P>,
    pub tls: Option<Box<Tls>>,
    /// When it next has something to send.
    pub due: Option<Duration>,
    /// The last hole that the host has reported.
    pub hole: Option<TcpSeqNumber>,
    /// The newest acknowledgement that has freed any of its bytes.
    pub acknowledged: Option<TcpSeqNumber>,
    is_listed: bool,
}

impl<P: Platform> Stream<P> {
    pub fn new(segment: &Segment, mtu: u16, socket: LoneSocket<P>, has_tls: bool) -> Self {
        Self {
            ends: segment.ends,
            next_hop: segment.last_hop,
            mtu,
            socket,
            tls: has_tls.then(|| Box::new(Tls::new())),
            due: None,
            hole: None,
            acknowledged: None,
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
        self.write(&mut Vec::new(), |outlet| outlet.put(bytes));
    }

    /// Lets `fill` add bytes. TLS puts its records together in `scratch`.
    #[inline]
    pub fn write(&mut self, scratch: &mut Vec<u8>, fill: impl FnOnce(&mut Outlet<'_, '_>)) {
        let sealer = match self.tls.as_mut().map(|tls| tls.sealer(scratch)) {
            Some(None) => return,
            sealer => sealer.flatten(),
        };
        self.socket.with(|socket| {
            let mut outlet = Outlet { socket, sealer };
            fill(&mut outlet);
            if let Some(sealer) = &mut outlet.sealer {
                sealer.flush(outlet.socket);
            }
        });
    }

    /// Lets `take` have some of the host's bytes, and leave those that it does not want. Says too
    /// whether there may be more.
    #[inline]
    pub fn read<R: Default>(
        &mut self,
        take: impl FnOnce(&mut &[u8]) -> R,
    ) -> Result<(R, bool), tls_psk::Error> {
        if let Some(tls) = &mut self.tls {
            return (self.socket).with_spare(|socket, buffer| tls.read(socket, buffer, take));
        }
        self.socket.with(|socket| {
            let result = socket.recv(|bytes| {
                let mut rest = &*bytes;
                let result = take(&mut rest);
                (bytes.len() - rest.len(), result)
            });
            Ok((result.unwrap_or_default(), socket.can_recv()))
        })
    }

    /// Sends what is in the socket, and then ends the connection.
    pub fn close(&mut self) {
        self.socket.with(|socket| {
            if let Some(tls) = &mut self.tls {
                tls.end(socket, tls_psk::Error::Closed);
            }
            socket.close();
        });
    }

    /// Takes it off its schedule's books, as when it has its turn or moves to another core.
    pub fn unlist(&mut self) {
        self.is_listed = false;
    }
}

/// Where a stream's bytes go.
pub(super) struct Outlet<'a, 'b> {
    socket: &'a mut Socket<'b>,
    sealer: Option<Sealer<'a>>,
}

impl Outlet<'_, '_> {
    /// How many more bytes it takes.
    #[inline]
    pub fn room(&self) -> usize {
        let free = self.socket.send_capacity() - self.socket.send_queue();
        self.sealer.as_ref().map_or(free, |it| it.room(free))
    }

    /// Lets `fill` write the first of `length` more bytes, as many as lie together. Gives their number.
    #[inline]
    pub fn put_some(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) -> usize {
        let write = |place: &mut [u8]| {
            let length = length.min(place.len());
            fill(&mut place[..length]);
            length
        };
        match &mut self.sealer {
            Some(sealer) => write(sealer.extend(self.socket, length)),
            None => {
                let sent = self.socket.send(|place| {
                    let length = write(place);
                    (length, length)
                });
                sent.unwrap_or(0)
            }
        }
    }

    #[inline]
    pub fn put(&mut self, mut bytes: &[u8]) {
        let Some(sealer) = &mut self.sealer else {
            self.socket.send_slice(bytes).ok();
            return;
        };
        while !bytes.is_empty() {
            let place = sealer.extend(self.socket, bytes.len());
            place.copy_from_slice(&bytes[..place.len()]);
            bytes = &bytes[place.len()..];
        }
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
