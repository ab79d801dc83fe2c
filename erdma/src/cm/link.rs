//! One connection, from its first SYN until its socket is closed.

use super::booking::Booking;
use super::desk::Load;
use super::ingress::{Ends, Segment};
use super::mpa::{Frame, Kind, MAX_FRAME_SIZE};
use super::outbox::Outbox;
use super::{ConnectionId, Event, timestamp};
use crate::{Error, Path, Pending, QpHandle, Result};
use alloc::{vec, vec::Vec};
use core::time::Duration;
use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};

/// More than any frame, so that a byte too many shows.
const BUFFER_SIZE: usize = 2 * MAX_FRAME_SIZE;
/// A probe is sent at once, and one more time after this long.
const PROBE_INTERVAL: smoltcp::time::Duration = smoltcp::time::Duration::from_millis(500);

pub(super) fn new_socket() -> Socket<'static> {
    let buffer = |size| SocketBuffer::new(vec![0; size]);
    let mut socket = Socket::new(buffer(BUFFER_SIZE), buffer(MAX_FRAME_SIZE));
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket.set_tsval_generator(Some(timestamp::read));
    socket
}

enum Stage {
    /// Passive: the caller knows nothing of the connection yet.
    AwaitingRequest,
    /// Passive: the caller has the request, and has not answered.
    Offered {
        request: Frame,
    },
    /// Active: the request is, or will be, on its way.
    AwaitingReply {
        request_size: u32,
    },
    /// The adapter is taking the connection. The passive side's reply waits for that.
    HandingOver {
        pending: Pending<()>,
        reply: Option<Frame>,
        private_data: Vec<u8>,
    },
    /// Passive: the QP is ready, and the acceptance is going out.
    Replying,
    Established,
    /// The caller is done with the connection, and the socket is winding down.
    Closing,
}

pub(super) struct Link {
    id: ConnectionId,
    pub socket: SocketHandle,
    pub ends: Ends,
    stage: Stage,
    /// When the stage began. The next poll sets it.
    since: Option<Duration>,
    qp: Option<Booking>,
    outbox: Outbox,
    /// The sequence numbers of each side's first byte.
    our_first: u32,
    peer_first: u32,
    /// Whether the peer has answered the SYN with a reset.
    was_refused: bool,
}

impl Link {
    /// A link that waits for the peer's request.
    pub fn new(id: ConnectionId, socket: SocketHandle, ends: Ends) -> Self {
        Self {
            id,
            socket,
            ends,
            stage: Stage::AwaitingRequest,
            since: None,
            qp: None,
            outbox: Outbox::default(),
            our_first: 0,
            peer_first: 0,
            was_refused: false,
        }
    }

    /// Turns a new link into the side that asks.
    pub fn dialling(self, qp: Booking, request: &Frame) -> Self {
        let request_size = request.size();
        Self {
            stage: Stage::AwaitingReply { request_size },
            qp: Some(qp),
            outbox: Outbox::new(request),
            ..self
        }
    }

    pub fn load(&self) -> Load {
        let is_unanswered = matches!(self.stage, Stage::AwaitingRequest | Stage::Offered { .. });
        (self.ends, is_unanswered, self.is_closing())
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing)
    }

    pub fn qp(&self) -> Option<&QpHandle> {
        self.qp.as_deref()
    }

    fn has_lost_qp(&self) -> bool {
        self.qp.as_ref().is_some_and(|qp| qp.is_over())
    }

    /// When the link next needs a poll, if no frame comes.
    pub fn due(&self, timeout: Duration) -> Option<Duration> {
        match (&self.stage, self.since) {
            (Stage::Established, _) => self.has_lost_qp().then_some(Duration::ZERO),
            (Stage::HandingOver { .. }, _) | (_, None) => Some(Duration::ZERO),
            (_, Some(since)) => Some(since.saturating_add(timeout)),
        }
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.since) = (stage, None);
    }

    /// Learns the sequence numbers from a segment that took the socket from `before` to `after`.
    pub fn learn(&mut self, segment: &Segment, before: State, after: State) {
        self.was_refused |= (before, after) == (State::SynSent, State::Closed);
        if before != after && matches!(before, State::Listen | State::SynSent) {
            self.peer_first = segment.sequence.wrapping_add(1);
        }
        if matches!(before, State::SynSent | State::SynReceived) && before != after {
            self.our_first = segment.acknowledged;
        }
    }

    /// Makes the peer prove that it still knows the connection. One that has restarted answers
    /// with a reset, and then its next SYN gets through. A forged SYN achieves nothing.
    pub fn probe(socket: &mut Socket<'_>) {
        socket.set_keep_alive(Some(PROBE_INTERVAL));
    }

    pub fn accept(&mut self, qp: Booking, private_data: &[u8]) -> Result<()> {
        let Stage::Offered { request } = &self.stage else {
            return Err(Error::WrongState);
        };
        let agreed = request.agree(qp.congestion_control);
        let reply = Frame::new(Kind::Accept, qp.cookie(), agreed, private_data)?;
        let pending = qp.connect(&self.path(&qp, request, reply.size()));
        self.qp = Some(qp);
        self.enter(Stage::HandingOver {
            pending,
            reply: Some(reply),
            private_data: Vec::new(),
        });
        Ok(())
    }

    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        let Stage::Offered { request } = &self.stage else {
            return Err(Error::WrongState);
        };
        let reply = Frame::new(Kind::Reject, 0, request.congestion_control, private_data)?;
        self.outbox = Outbox::new(&reply);
        self.enter(Stage::Closing);
        Ok(())
    }

    pub fn close(&mut self) {
        // A QP that never got the connection stays idle, and can try again.
        if let Some(qp) = self.qp.take()
            && matches!(
                self.stage,
                Stage::HandingOver { .. } | Stage::Replying | Stage::Established
            )
        {
            qp.fail();
        }
        self.outbox = Outbox::default();
        self.enter(Stage::Closing);
    }

    fn path(&self, qp: &QpHandle, peer_frame: &Frame, our_frame_size: u32) -> Path {
        Path {
            local: self.ends.local,
            peer: self.ends.peer,
            peer_cookie: peer_frame.cookie,
            send_next: self.our_first.wrapping_add(our_frame_size),
            receive_next: self.peer_first.wrapping_add(peer_frame.size()),
            congestion_control: peer_frame.agree(qp.congestion_control),
        }
    }

    /// Does whatever the socket, the adapter and the clock now allow.
    pub fn advance(
        &mut self,
        socket: &mut Socket<'_>,
        now: Duration,
        timeout: Duration,
    ) -> Option<Event> {
        let expired = now.saturating_sub(*self.since.get_or_insert(now)) >= timeout;
        let event = self.progress(socket, expired).unwrap_or_else(|cause| {
            let known = !matches!(self.stage, Stage::AwaitingRequest);
            self.close();
            known.then(|| Event::disconnected(self.id, cause))
        });
        self.since.get_or_insert(now);
        if self.is_closing() {
            self.wind_down(socket, expired);
        }
        event
    }

    fn progress(&mut self, socket: &mut Socket<'_>, expired: bool) -> Result<Option<Event>> {
        let event = match self.stage {
            Stage::Closing => return Ok(None),
            Stage::AwaitingRequest | Stage::AwaitingReply { .. } => {
                self.outbox.feed(socket);
                match read_frame(socket)? {
                    Some(frame) => return self.take_frame(frame),
                    None => None,
                }
            }
            _ if socket.can_recv() => return Err(Error::Protocol("bytes after its MPA frame")),
            // This ends by the command's own deadline. A peer that has already sent its messages
            // and left is noticed afterwards, so that the QP still gets them.
            Stage::HandingOver { .. } => return self.finish_hand_over(socket),
            Stage::Replying => self.send_acceptance(socket),
            Stage::Offered { .. } | Stage::Established => None,
        };
        let open = matches!(
            socket.state(),
            State::SynSent | State::SynReceived | State::Established
        );
        match self.stage {
            _ if event.is_some() => Ok(event),
            _ if self.was_refused => Err(Error::NoListener),
            _ if !open => Err(Error::ConnectionClosed),
            // The peer's adapter tells it nothing, so it must see the socket close.
            Stage::Established if self.has_lost_qp() => Err(Error::Gone),
            Stage::Established => Ok(None),
            _ if expired => Err(Error::Timeout("the connection to be set up")),
            _ => Ok(None),
        }
    }

    fn take_frame(&mut self, frame: Frame) -> Result<Option<Event>> {
        let (id, private_data) = (self.id, frame.private_data.clone());
        match (&self.stage, &self.qp, frame.kind) {
            (Stage::AwaitingRequest, _, Kind::Request) => {
                self.enter(Stage::Offered { request: frame });
                Ok(Some(Event::Request {
                    id,
                    local: self.ends.local,
                    peer: self.ends.peer,
                    private_data,
                    read_depth: crate::MAX_OUTSTANDING_READS,
                }))
            }
            (Stage::AwaitingReply { .. }, _, Kind::Reject) => {
                self.close();
                Ok(Some(Event::Rejected { id, private_data }))
            }
            (&Stage::AwaitingReply { request_size }, Some(qp), Kind::Accept) => {
                let pending = qp.connect(&self.path(qp, &frame, request_size));
                self.enter(Stage::HandingOver {
                    pending,
                    reply: None,
                    private_data,
                });
                Ok(None)
            }
            _ => Err(Error::Protocol("the wrong kind of MPA frame")),
        }
    }

    fn finish_hand_over(&mut self, socket: &mut Socket<'_>) -> Result<Option<Event>> {
        let Stage::HandingOver {
            pending,
            reply,
            private_data,
        } = &mut self.stage
        else {
            return Ok(None);
        };
        if pending.poll().transpose()?.is_none() {
            return Ok(None);
        }
        let Some(reply) = reply else {
            let private_data = core::mem::take(private_data);
            return Ok(Some(self.establish(private_data)));
        };
        self.outbox = Outbox::new(reply);
        self.enter(Stage::Replying);
        self.progress(socket, false)
    }

    fn send_acceptance(&mut self, socket: &mut Socket<'_>) -> Option<Event> {
        self.outbox.feed(socket);
        self.outbox.is_empty().then(|| self.establish(Vec::new()))
    }

    fn establish(&mut self, private_data: Vec<u8>) -> Event {
        self.enter(Stage::Established);
        let id = self.id;
        Event::Established { id, private_data }
    }

    fn wind_down(&mut self, socket: &mut Socket<'_>, expired: bool) {
        self.outbox.feed(socket);
        if expired || socket.state() == State::SynReceived {
            socket.abort();
        } else if self.outbox.is_empty() && socket.send_queue() == 0 {
            // Linux would see a FIN in a rejection's last segment before the rejection itself.
            socket.close();
        }
    }
}

/// Takes the peer's frame once all of it has come.
fn read_frame(socket: &mut Socket<'_>) -> Result<Option<Frame>> {
    // Nothing has been taken from the buffer yet, so all of it is in one piece.
    let received = socket.recv(|bytes| {
        let frame = Frame::decode(bytes);
        let whole = matches!(frame, Ok(Some(_)));
        (if whole { bytes.len() } else { 0 }, frame)
    });
    received.unwrap_or(Ok(None))
}
