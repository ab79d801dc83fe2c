//! Every connection, and the way of each message to its own.

use super::gsi::RECEIVES;
use super::link::{Identity, Link};
use super::message::{About, Body, Bytes, Message, reason};
use super::post::Post;
use super::{Attachment, Hosts, datagram};
use crate::abi::roce::PSN_MASK;
use crate::cm::booking::Booking;
use crate::cm::desk::Load;
use crate::cm::ingress::Ends;
use crate::cm::{ConnectionId, Desk, Event};
use crate::{Error, QpHandle, Result};
use alloc::collections::{BTreeMap, VecDeque};
use core::net::Ipv4Addr;
use core::time::Duration;
use smoltcp::iface::Interface;
use smoltcp::phy;

/// How many ended connections are remembered, so that a late copy of a request is not taken for new.
const REMEMBERED: usize = 256;

/// What tells one request from every other.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Mark {
    peer: Ipv4Addr,
    name: u32,
    psn: u32,
}

/// A request that has been seen.
#[derive(Clone, Copy)]
struct Trace {
    mark: Mark,
    was_accepted: bool,
}

/// The manager's connections that TCP sets up, which count against the same limits.
type Others<'a> = &'a mut dyn Iterator<Item = Load>;

#[derive(Default)]
pub(in crate::cm) struct Table {
    /// That of the adapter and its card.
    pub mac: [u8; 6],
    post: Post,
    links: BTreeMap<ConnectionId, Link>,
    by_name: BTreeMap<u32, ConnectionId>,
    /// Each with the time until which it is remembered.
    ended: VecDeque<(Trace, Duration)>,
    random: u64,
}

impl Table {
    /// The connections stay, so that their peers still hear that they have ended.
    pub fn reattach(&mut self, mac: [u8; 6]) {
        self.mac = mac;
        self.post.forget_handles();
    }

    pub fn len(&self) -> usize {
        self.links.len()
    }

    /// Whether the connection, or perhaps its last message, is still here.
    pub fn is_winding_down(&self, id: ConnectionId) -> bool {
        self.contains(id) || self.post.has_messages()
    }

    pub fn qps(&self) -> impl Iterator<Item = &QpHandle> {
        self.links.values().filter_map(Link::qp)
    }

    pub fn loads(&self) -> impl Iterator<Item = Load> {
        (self.links.values()).map(|link| (link.ends, link.is_unanswered(), link.awaits_peer()))
    }

    pub fn contains(&self, id: ConnectionId) -> bool {
        self.links.contains_key(&id)
    }

    pub fn overhear(&mut self, frame: &[u8]) {
        self.post.overhear(frame);
    }

    pub fn accept(&mut self, id: ConnectionId, qp: Booking, private_data: &[u8]) -> Result<()> {
        self.open_link(id)?.accept(qp, private_data)
    }

    pub fn reject(&mut self, id: ConnectionId, private_data: &[u8]) -> Result<()> {
        self.open_link(id)?.reject(private_data)
    }

    pub fn close(&mut self, id: ConnectionId) {
        self.links.entry(id).and_modify(Link::close);
    }

    fn open_link(&mut self, id: ConnectionId) -> Result<&mut Link> {
        let open = self.links.get_mut(&id).filter(|link| !link.is_closing());
        open.ok_or(Error::Gone)
    }

    /// `private_data` must fit a request.
    pub fn dial(&mut self, id: ConnectionId, ends: Ends, qp: Booking, data: &[u8], now: Duration) {
        let own = self.identity(id, now);
        self.insert(Link::asking(own, ends, qp, data));
    }

    /// The clock makes names and sequence numbers differ from those before a restart, which
    /// keeps a peer's old QP from reaching a new one with the same number.
    fn identity(&mut self, id: ConnectionId, now: Duration) -> Identity {
        // The EUI-64 form of the MAC address.
        let [a, b, c, d, e, f] = self.mac;
        let guid = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        loop {
            // Knuth's multiplier. The high bits are the good ones.
            let stirred = self.random.rotate_right(29) ^ guid ^ now.as_nanos() as u64;
            self.random = stirred
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            let (name, psn) = (
                (self.random >> 32) as u32,
                (self.random >> 8) as u32 & PSN_MASK,
            );
            if name != 0 && !self.by_name.contains_key(&name) {
                return Identity {
                    id,
                    name,
                    psn,
                    guid,
                };
            }
        }
    }

    fn insert(&mut self, link: Link) {
        self.post.hold(link.hosts());
        self.by_name.insert(link.own.name, link.own.id);
        self.links.insert(link.own.id, link);
    }

    pub fn due(&self, timeout: Duration) -> Option<Duration> {
        let links = self.links.values().filter_map(|link| link.due(timeout));
        links.chain(self.post.due()).min()
    }

    /// Without an `attachment`, messages go by the `card`.
    pub fn poll(
        &mut self,
        now: Duration,
        desk: &mut Desk,
        mut attachment: Option<&mut Attachment>,
        interface: &mut Interface,
        card: &mut (impl phy::Device + ?Sized),
    ) {
        if let Some(attachment) = attachment.as_mut().filter(|it| it.failure.is_none()) {
            attachment.failure = self.receive(now, desk, attachment, interface).err();
        }
        self.post.expire(now);
        let gids = attachment.as_ref().map(|it| &it.gids);
        for link in self.links.values_mut() {
            desk.report(link.advance((&mut self.post, gids), now, desk.options.timeout));
        }
        self.post.resolve(now, (interface, self.mac), card);
        match attachment {
            Some(attachment) => self.post.deliver_by_adapter(attachment),
            None => self.post.deliver_by_card(now, self.mac, card),
        }
        for link in self.links.values_mut() {
            desk.report(link.announce(&self.post));
        }
        self.tidy(now, desk.options.timeout);
    }

    fn receive(
        &mut self,
        now: Duration,
        desk: &mut Desk,
        attachment: &mut Attachment,
        interface: &Interface,
    ) -> Result<()> {
        attachment.gids.follow(interface)?;
        for _ in 0..RECEIVES {
            let Some((hosts, bytes)) = attachment.mailbox.get_mut().receive()? else {
                break;
            };
            let limits = (&mut *desk, &mut core::iter::empty() as Others);
            self.take((hosts, &bytes), Way::Adapter, limits, interface, now);
        }
        attachment.check_sends(now, desk.options.timeout)
    }

    /// Returns whether the card's frame held a message of compatibility mode.
    pub fn take_frame(
        &mut self,
        frame: &[u8],
        limits: (&mut Desk, Others),
        interface: &Interface,
        now: Duration,
    ) -> bool {
        let datagram = datagram::parse(frame);
        (datagram.map(|datagram| self.take(datagram, Way::Card, limits, interface, now))).is_some()
    }

    fn find(&mut self, hosts: Hosts, message: &Message) -> Option<&mut Link> {
        let link = match message.receiver {
            // Until it has a reply, the active side knows only its own name.
            0 => self.links.values_mut().rfind(|link| {
                link.is_passive && (link.hosts(), link.peer_name) == (hosts, message.sender)
            }),
            name => self.links.get_mut(self.by_name.get(&name)?),
        };
        let is_its_own = |link: &&mut Link| match &message.body {
            // The same name with another QP is that of a peer that has restarted.
            Body::Request { offer, .. } => (offer.qpn, offer.psn) == (link.peer.qpn, link.peer.psn),
            _ => true,
        };
        link.filter(|link| link.hosts() == hosts && !link.has_ended())
            .filter(is_its_own)
    }

    fn take(
        &mut self,
        (hosts, bytes): (Hosts, &Bytes),
        way: Way,
        (desk, others): (&mut Desk, Others),
        interface: &Interface,
        now: Duration,
    ) {
        let peer = hosts.peer;
        let is_host = !(peer.is_unspecified() || peer.is_multicast() || peer.is_broadcast());
        let is_ours = is_host && interface.has_ip_addr(hosts.local);
        let Some(message) = Message::parse(bytes).filter(|_| is_ours) else {
            return;
        };
        if let Some(link) = self.find(hosts, &message) {
            return desk.report(link.hear(message));
        }
        let answer = match message.body {
            Body::Request { .. } => match self.admit(hosts, &message, way, (desk, others), now) {
                Ok(()) => return,
                Err(reason) => Body::rejection(About::Request, reason),
            },
            Body::BadRequest(reason) => Body::rejection(About::Request, reason),
            Body::Reply(_) => Body::rejection(About::Reply, reason::UNKNOWN_CONNECTION),
            Body::Disconnect(_) => Body::Disconnected,
            _ => return,
        };
        self.post.send(hosts, &message.answer(answer));
    }

    fn admit(
        &mut self,
        hosts: Hosts,
        request: &Message,
        way: Way,
        (desk, others): (&mut Desk, Others),
        now: Duration,
    ) -> Result<(), u16> {
        let Body::Request {
            ends,
            traffic_class,
            offer,
        } = request.body.clone()
        else {
            return Ok(());
        };
        let (local, peer) = (ends.peer, ends.local);
        let read_depth = usize::from(offer.reads_served).min(crate::MAX_OUTSTANDING_READS);
        let ends = Ends { local, peer };
        if Hosts::of(ends) != hosts {
            return Err(reason::WRONG_ADDRESS);
        }
        if !desk.ports.contains(&local.port()) {
            return Err(reason::NO_LISTENER);
        }
        let mark = Mark {
            peer: hosts.peer,
            name: request.sender,
            psn: offer.psn,
        };
        let past = self.ended.iter().filter(|it| now < it.1).map(|it| it.0);
        let earlier = past.chain(self.links.values().filter_map(Trace::of));
        let were_accepted = earlier
            .filter(|it| it.mark == mark)
            .map(|it| it.was_accepted)
            .max();
        // A QP has one connection, so the peer has forgotten any other that names this one.
        let is_rival = |link: &&mut Link| {
            (link.hosts(), link.peer.guid, link.peer.qpn) == (hosts, offer.guid, offer.qpn)
                && !link.is_closing()
        };
        match (were_accepted, self.links.values_mut().find(is_rival)) {
            (Some(true), _) | (Some(false), Some(_)) => return Err(reason::STALE),
            // Any machine can forge a datagram, so the old connection stays until it times out.
            (None, Some(_)) if way == Way::Card => return Err(reason::STALE),
            (None, Some(rival)) => desk.report(rival.displace()),
            // The rejection of a request that comes again may have been lost.
            (_, None) => {}
        }
        if !desk.admits(hosts.peer, self.loads().chain(others)) {
            return Err(reason::NO_RESOURCES);
        }
        let (id, private_data) = (desk.new_id(), offer.private_data.clone());
        let own = self.identity(id, now);
        self.insert(Link::offered(own, ends, request, traffic_class, offer));
        desk.report(Some(Event::Request {
            id,
            local,
            peer,
            private_data,
            read_depth,
        }));
        Ok(())
    }

    fn tidy(&mut self, now: Duration, timeout: Duration) {
        self.links.retain(|_, link| {
            if !link.has_ended() {
                return true;
            }
            self.post.release(link.hosts());
            self.by_name.remove(&link.own.name);
            self.ended
                .extend(Trace::of(link).map(|trace| (trace, now.saturating_add(timeout))));
            false
        });
        let forgotten = self.ended.len().saturating_sub(REMEMBERED);
        self.ended.drain(..forgotten);
    }
}

/// How a message has arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Adapter,
    Card,
}

impl Trace {
    fn of(link: &Link) -> Option<Self> {
        let mark = Mark {
            peer: *link.ends.peer.ip(),
            name: link.peer_name,
            psn: link.peer.psn,
        };
        let was_accepted = link.was_joined;
        link.is_passive.then_some(Self { mark, was_accepted })
    }
}
