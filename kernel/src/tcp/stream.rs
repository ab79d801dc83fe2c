//! One TCP connection's life: the handshake, its session, and the close.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::time::Duration;

use erdma::Machine;
use nvmf::QueueId;
use smoltcp::socket::tcp::State;

use super::session::{Halt, Session};
use super::socket::LoneSocket;
use super::{Ends, Event};

/// How long a host may take from its SYN to the end of its ICReq.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// And then to its first command. It opens all its connections before it sends any.
const FIRST_COMMAND: Duration = Duration::from_secs(60);
/// How long it gets to take our last bytes and close too, before a reset.
const LINGER: Duration = Duration::from_secs(2);
/// One acknowledgement answers up to this many segments: fewer than a sender's first window holds.
const MOST_UNANSWERED: usize = 8;
/// How long it may wait for them.
const HOLD: Duration = Duration::from_millis(1);

pub(super) struct Stream<M: Machine> {
    pub ends: Ends,
    pub socket: LoneSocket<M>,
    /// `None` once it is closing. It then touches no memory of a worker's.
    pub session: Option<Box<Session>>,
    /// When it began, or began to close.
    since: Duration,
    /// When its socket next has something to send.
    pub due: Option<Duration>,
    /// Whether it is on one of the server's lists for a turn.
    pub is_listed: bool,
    /// The segments that have come since its last turn.
    pub unanswered: usize,
    /// Whether it has an I/O queue.
    pub carries_io: bool,
}

impl<M: Machine> Stream<M> {
    pub fn new(ends: Ends, socket: LoneSocket<M>, now: Duration) -> Self {
        Self {
            ends,
            socket,
            session: Some(Box::default()),
            since: now,
            due: None,
            is_listed: false,
            unanswered: 0,
            carries_io: false,
        }
    }

    pub fn queue(&self) -> Option<QueueId> {
        self.session.as_ref()?.queue()
    }

    /// Once it has a queue, the target's timers watch it.
    pub fn deadline(&self) -> Option<Duration> {
        let allowed = match &self.session {
            None => LINGER,
            Some(session) if session.queue().is_some() => return None,
            Some(session) if session.is_initialised() => HANDSHAKE + FIRST_COMMAND,
            Some(_) => HANDSHAKE,
        };
        Some(self.since + allowed)
    }

    pub fn receive(&mut self, now: Duration, events: &mut VecDeque<Event>) {
        let Some(session) = &mut self.session else {
            return (self.socket).with(|socket| _ = socket.recv(|bytes| (bytes.len(), ())));
        };
        let (outcome, state) = self.socket.with(|socket| {
            let mut tell = |id, news| events.push_back(Event::News(id, news));
            (session.receive(socket, &mut tell), socket.state())
        });
        match outcome {
            Ok(()) => {}
            Err(Halt::Request(command)) => events.push_back(Event::Request(self.ends, command)),
            Err(Halt::Farewell) => self.end(now, events),
            Err(Halt::Fault(why)) => {
                events.push_back(Event::Fault(*self.ends.peer.ip(), why));
                self.end(now, events);
            }
        }
        if !matches!(state, State::SynReceived | State::Established) {
            self.end(now, events);
        }
    }

    /// Until when its next turn may wait for more segments, after one with `bulk` bytes.
    pub fn hold_answer(&mut self, now: Duration, bulk: usize) -> Option<Duration> {
        self.unanswered += 1;
        let window = self.socket.with(|socket| socket.recv_capacity());
        let may_wait = (1..window / 4 / self.unanswered).contains(&bulk)
            && self.unanswered < MOST_UNANSWERED
            && self.carries_io
            && self.session.is_some();
        may_wait.then(|| {
            let due = self.due.unwrap_or(Duration::MAX).min(now + HOLD);
            *self.due.insert(due)
        })
    }

    /// Gives the socket what it has room for.
    pub fn transmit(&mut self, now: Duration, events: &mut VecDeque<Event>) {
        if self.deadline().is_some_and(|deadline| now >= deadline) {
            self.session = None;
            self.socket.with(|socket| socket.abort());
        }
        if let Some(session) = &mut self.session {
            let mut tell = |id, news| events.push_back(Event::News(id, news));
            (self.socket).with(|socket| session.transmit(socket, &mut tell));
        }
    }

    /// Closes for a cause on the host's side.
    fn end(&mut self, now: Duration, events: &mut VecDeque<Event>) {
        events.extend(self.queue().map(Event::Ended));
        self.close(now);
    }

    pub fn close(&mut self, now: Duration) {
        if self.session.take().is_some() {
            self.since = now;
            self.socket.with(|socket| socket.close());
        }
    }
}
