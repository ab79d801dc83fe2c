//! One connection, from its request until its end is acknowledged.
//!
//! The active side sends a request, gets a reply, and says that it is ready. Any message may be
//! lost or come twice. So a side repeats its question until it has the answer, and answers a
//! repeated question again.

use super::gids::Gids;
use super::message::{About, Body, Message, Offer, reason};
use super::post::Post;
use super::{Hosts, path};
use crate::cm::booking::Booking;
use crate::cm::ingress::Ends;
use crate::cm::{ConnectionId, Event};
use crate::qp::Kind;
use crate::{Error, MAX_OUTSTANDING_READS, Pending, QpHandle, QpState, QpStatus, Result};
use alloc::vec::Vec;
use core::time::Duration;

const REPEAT_INTERVAL: Duration = Duration::from_secs(1);
const MOST_READS: u8 = MAX_OUTSTANDING_READS as u8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Active: the request is on its way.
    Asking,
    /// Passive: the caller has the request, and has not answered.
    Offered,
    /// The adapter is joining the QP to the peer's.
    Joining,
    /// Passive: the reply is on its way.
    Replying,
    Established,
    /// The caller is done with the connection, and the peer has yet to say that it knows.
    Closing,
    Ended,
}

/// What this side picks for a connection.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub id: ConnectionId,
    /// What messages call the connection.
    pub name: u32,
    pub psn: u32,
    pub guid: u64,
}

pub(super) struct Link {
    pub own: Identity,
    pub ends: Ends,
    pub is_passive: bool,
    /// Zero and empty until the peer's request or reply has come.
    pub peer_name: u32,
    pub peer: Offer,
    /// Whether the QP has been joined to the peer's.
    pub was_joined: bool,
    traffic_class: u8,
    transaction: u64,
    stage: Stage,
    /// When the stage began. The next poll sets it.
    since: Option<Duration>,
    /// What the stage sends until it is answered, and when it last did.
    question: Option<Message>,
    asked: Option<Duration>,
    /// What goes out once, at the next poll.
    remark: Option<Message>,
    /// Whether the peer has had its one extension of the time-out.
    has_waited: bool,
    qp: Option<Booking>,
    joining: Option<Pending<()>>,
    /// Passive: asks whether the peer's packets have come, in case its "ready" was lost.
    query: Option<Pending<QpStatus>>,
    /// Active: the news that the connection is established, until the "ready" has gone out. The
    /// caller may turn to its QP on hearing it, and not poll again for long.
    announcement: Option<Event>,
}

impl Link {
    fn new(own: Identity, ends: Ends, stage: Stage) -> Self {
        Self {
            own,
            ends,
            is_passive: stage == Stage::Offered,
            peer_name: 0,
            peer: Offer::default(),
            was_joined: false,
            traffic_class: 0,
            transaction: own.name.into(),
            stage,
            since: None,
            question: None,
            asked: None,
            remark: None,
            has_waited: false,
            qp: None,
            joining: None,
            query: None,
            announcement: None,
        }
    }

    /// `private_data` must fit a request.
    pub fn asking(own: Identity, ends: Ends, qp: Booking, private_data: &[u8]) -> Self {
        let mut link = Self::new(own, ends, Stage::Asking);
        let offer = link.offer(&qp, (MOST_READS, MOST_READS), private_data);
        link.question = Some(link.message(Body::Request {
            ends,
            traffic_class: 0,
            offer,
        }));
        link.qp = Some(qp);
        link
    }

    pub fn offered(
        own: Identity,
        ends: Ends,
        request: &Message,
        traffic_class: u8,
        peer: Offer,
    ) -> Self {
        Self {
            peer_name: request.sender,
            peer,
            traffic_class,
            transaction: request.transaction,
            ..Self::new(own, ends, Stage::Offered)
        }
    }

    pub fn hosts(&self) -> Hosts {
        Hosts::of(self.ends)
    }

    pub fn is_unanswered(&self) -> bool {
        self.stage == Stage::Offered
    }

    /// Whether it is the peer that keeps the connection from being made or gone.
    pub fn awaits_peer(&self) -> bool {
        self.is_closing() || self.is_passive && self.stage != Stage::Established
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing | Stage::Ended)
    }

    pub fn has_ended(&self) -> bool {
        self.stage == Stage::Ended
    }

    pub fn qp(&self) -> Option<&QpHandle> {
        self.qp.as_deref()
    }

    fn has_lost_qp(&self) -> bool {
        self.qp.as_ref().is_some_and(|qp| qp.is_over())
    }

    fn offer(&self, qp: &Booking, (reads_served, reads_issued): (u8, u8), data: &[u8]) -> Offer {
        Offer {
            guid: self.own.guid,
            qpn: qp.number(),
            psn: self.own.psn,
            reads_served: reads_served.min(MOST_READS),
            reads_issued: reads_issued.min(MOST_READS),
            private_data: data.into(),
        }
    }

    fn message(&self, body: Body) -> Message {
        Message {
            transaction: self.transaction,
            sender: self.own.name,
            receiver: self.peer_name,
            body,
        }
    }

    fn enter(&mut self, stage: Stage, question: Option<Message>) {
        (self.stage, self.since) = (stage, None);
        (self.question, self.asked) = (question, None);
        (self.query, self.announcement) = (None, None);
    }

    pub fn accept(&mut self, qp: Booking, private_data: &[u8]) -> Result<()> {
        if self.stage != Stage::Offered {
            return Err(Error::WrongState);
        }
        let reads = (self.peer.reads_issued, self.peer.reads_served);
        let reply = self.message(Body::Reply(self.offer(&qp, reads, private_data)));
        reply.emit()?;
        self.qp = Some(qp);
        self.enter(Stage::Joining, Some(reply));
        Ok(())
    }

    /// Should the rejection be lost, the repeated request is offered anew.
    pub fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        if self.stage != Stage::Offered {
            return Err(Error::WrongState);
        }
        let rejection = self.rejection(About::Request, reason::CONSUMER, private_data.into());
        rejection.emit()?;
        self.remark = Some(rejection);
        self.end();
        Ok(())
    }

    fn rejection(&self, about: About, reason: u16, private_data: Vec<u8>) -> Message {
        let guid = self.own.guid;
        self.message(Body::Reject {
            about,
            reason,
            guid,
            private_data,
        })
    }

    /// Ends the connection from this side, and tells the peer in the way that its stage asks for.
    pub fn close(&mut self) {
        let (about, reason) = match self.stage {
            Stage::Closing | Stage::Ended => return,
            Stage::Replying | Stage::Established => {
                self.end();
                // A new question needs a new transaction.
                self.transaction = 1 << 32 | u64::from(self.own.name);
                let question = self.message(Body::Disconnect(self.peer.qpn));
                return self.enter(Stage::Closing, Some(question));
            }
            Stage::Asking => (About::Other, reason::TIMEOUT),
            Stage::Offered | Stage::Joining if self.is_passive => {
                (About::Request, reason::NO_RESOURCES)
            }
            Stage::Offered | Stage::Joining => (About::Reply, reason::NO_RESOURCES),
        };
        self.remark = Some(self.rejection(about, reason, Vec::new()));
        self.end();
    }

    fn end(&mut self) {
        // A QP that never got the connection stays idle, and can try again.
        if let Some(qp) = self.qp.take().filter(|_| self.was_joined) {
            qp.fail();
        }
        self.joining = None;
        self.enter(Stage::Ended, None);
    }

    /// Ends a connection that the peer seems to have forgotten, and tells the peer in case not.
    pub fn displace(&mut self) -> Option<Event> {
        self.lose(Self::close, Error::ConnectionClosed)
    }

    /// Ends a connection that the peer has ended.
    fn abandon(&mut self) -> Option<Event> {
        self.lose(Self::end, Error::ConnectionClosed)
    }

    fn lose(&mut self, ending: fn(&mut Self), cause: Error) -> Option<Event> {
        let is_news = !self.is_closing();
        ending(self);
        is_news.then(|| Event::disconnected(self.own.id, cause))
    }

    /// Takes a message that names this connection, from its peer's address.
    pub fn hear(&mut self, message: Message) -> Option<Event> {
        let id = self.own.id;
        let is_from_peer = self.stage == Stage::Asking || message.sender == self.peer_name;
        match (self.stage, message.body) {
            _ if !is_from_peer => {}
            (Stage::Asking, Body::Reply(offer)) => {
                (self.peer_name, self.peer) = (message.sender, offer);
                self.enter(Stage::Joining, None);
            }
            (
                Stage::Asking,
                Body::Reject {
                    reason: reason::CONSUMER,
                    private_data,
                    ..
                },
            ) => {
                self.end();
                return Some(Event::Rejected { id, private_data });
            }
            (
                Stage::Asking,
                Body::Reject {
                    reason: reason::NO_LISTENER,
                    ..
                },
            ) => {
                return self.lose(Self::end, Error::NoListener);
            }
            (_, Body::Reject { .. }) => return self.abandon(),
            (Stage::Asking | Stage::Replying, Body::Wait(_)) if !self.has_waited => {
                (self.has_waited, self.since) = (true, None);
            }
            (Stage::Offered | Stage::Joining, Body::Request { .. }) => {
                self.remark = Some(self.message(Body::Wait(About::Request)));
            }
            (Stage::Replying, Body::Request { .. }) => self.remark = self.question.clone(),
            (Stage::Replying, Body::Ready) => return Some(self.establish(Vec::new())),
            (Stage::Established, Body::Reply(_)) if !self.is_passive => {
                self.remark = Some(self.message(Body::Ready));
            }
            // The peer never got the reply, so it would not know a request to disconnect.
            (Stage::Closing, Body::Request { .. }) => {
                let mut rejection = self.rejection(About::Request, reason::STALE, Vec::new());
                rejection.transaction = message.transaction;
                self.remark = Some(rejection);
            }
            (Stage::Closing, Body::Disconnected) => self.end(),
            (stage, Body::Disconnect(qpn))
                if stage != Stage::Asking
                    && self.qp.as_ref().is_none_or(|qp| qp.number() == qpn) =>
            {
                self.transaction = message.transaction;
                self.remark = Some(self.message(Body::Disconnected));
                return self.abandon();
            }
            _ => {}
        }
        None
    }

    fn establish(&mut self, private_data: Vec<u8>) -> Event {
        self.enter(Stage::Established, None);
        let id = self.own.id;
        Event::Established { id, private_data }
    }

    /// The event that has waited for the link's messages to leave, once they have.
    pub fn announce(&mut self, post: &Post) -> Option<Event> {
        let hosts = self.hosts();
        self.announcement.take_if(|_| !post.has_messages_for(hosts))
    }

    /// When the link next needs a poll, if no message and no frame comes.
    pub fn due(&self, timeout: Duration) -> Option<Duration> {
        let has_command = self.joining.is_some() || self.query.is_some();
        let is_urgent = self.remark.is_some() || has_command || self.has_lost_qp();
        match (self.stage, self.since) {
            _ if is_urgent => Some(Duration::ZERO),
            (Stage::Established | Stage::Ended, _) => None,
            (_, None) => Some(Duration::ZERO),
            (_, Some(since)) => {
                let repeat = self.asked.map_or(Duration::MAX, |at| at + REPEAT_INTERVAL);
                Some(since.saturating_add(timeout).min(repeat))
            }
        }
    }

    /// Does whatever the adapter and the clock now allow.
    pub fn advance(
        &mut self,
        (post, gids): (&mut Post, Option<&Gids>),
        now: Duration,
        timeout: Duration,
    ) -> Option<Event> {
        let expired = now.saturating_sub(*self.since.get_or_insert(now)) >= timeout;
        let event = self
            .progress((post, gids), expired)
            .unwrap_or_else(|cause| {
                self.close();
                Some(Event::disconnected(self.own.id, cause))
            });
        self.since.get_or_insert(now);
        if let Some(remark) = self.remark.take() {
            post.send(self.hosts(), &remark);
        }
        if let Some(question) = self
            .question
            .as_ref()
            .filter(|_| self.stage != Stage::Joining)
            && self.asked.is_none_or(|at| now >= at + REPEAT_INTERVAL)
        {
            if self.asked.replace(now).is_some() {
                post.doubt(self.hosts());
                if self.stage == Stage::Replying && self.query.is_none() {
                    // Only RoCEv2's QPs can be asked.
                    self.query = gids.and(self.qp()).map(QpHandle::query);
                }
            }
            post.send(self.hosts(), question);
        }
        event
    }

    fn progress(&mut self, way: (&Post, Option<&Gids>), expired: bool) -> Result<Option<Event>> {
        match self.stage {
            Stage::Closing if expired => self.end(),
            Stage::Closing | Stage::Ended => {}
            _ if self.has_lost_qp() => return Err(Error::Gone),
            Stage::Established => {}
            _ if expired => return Err(Error::Timeout("the connection to be set up")),
            Stage::Joining => return self.join(way),
            Stage::Replying => return Ok(self.has_received().then(|| self.establish(Vec::new()))),
            Stage::Asking | Stage::Offered => {}
        }
        Ok(None)
    }

    /// A packet on the QP shows that the peer is ready, as well as its message would.
    fn has_received(&mut self) -> bool {
        let answer = self.query.as_mut().and_then(Pending::poll);
        let answer = answer.inspect(|_| self.query = None);
        matches!(answer, Some(Ok(status)) if status.receive_psn != self.own.psn)
    }

    fn join(&mut self, (post, gids): (&Post, Option<&Gids>)) -> Result<Option<Event>> {
        if let Some(pending) = &mut self.joining
            && pending.poll().transpose()?.is_none()
        {
            return Ok(None);
        }
        let qp = self.qp.as_ref().ok_or(Error::Gone)?;
        match qp.state() {
            _ if !self.was_joined && qp.kind == Kind::Iwarp => {
                QpHandle::check_peer_number(self.peer.qpn)?;
                let mut path = path::between(self.hosts(), qp.number(), self.peer.qpn);
                // The ends do not agree on one: each uses its own.
                path.congestion_control = qp.congestion_control;
                (self.joining, self.was_joined) = (Some(qp.connect(&path)), true);
            }
            _ if !self.was_joined => {
                if let Some(mut address) = gids.and_then(|it| post.address(self.hosts(), it)) {
                    address.traffic_class = self.traffic_class;
                    self.joining = Some(qp.start_receiving(&address, self.peer.qpn, self.own.psn));
                    self.was_joined = true;
                }
            }
            QpState::ReadyToReceive => self.joining = Some(qp.start_sending(self.peer.psn)),
            _ => {
                let private_data = core::mem::take(&mut self.peer.private_data);
                self.joining = None;
                if !self.is_passive {
                    self.remark = Some(self.message(Body::Ready));
                    self.announcement = Some(self.establish(private_data));
                    return Ok(None);
                }
                let reply = self.question.take();
                self.enter(Stage::Replying, reply);
            }
        }
        Ok(None)
    }
}
