//! The manager's turn on the network.

use super::ingress::{Ends, OneFrame, Received, Segment};
use super::link::{Link, new_socket};
use super::mpa::{Frame, Kind};
use super::{ConnectionId, Dial, Event, Manager, timestamp};
use crate::{Error, Result};
use core::net::SocketAddrV4;
use core::ops::RangeInclusive;
use core::time::Duration;
use smoltcp::iface::{Interface, PollResult, SocketSet};
use smoltcp::phy::{self, RxToken};
use smoltcp::socket::tcp::{Socket, State};
use smoltcp::time::Instant;

/// The most frames that one poll takes in, so that a flood cannot hold the core.
const FRAMES_PER_POLL: usize = 256;
const EPHEMERAL_PORTS: RangeInclusive<u16> = 49_152..=65_535;

pub(super) fn instant(now: Duration) -> Instant {
    Instant::from_micros(now.as_micros() as i64)
}

impl Manager {
    /// Polls the interface, for the caller's sockets too, and advances every connection.
    ///
    /// Call it when a frame has arrived, and when [`poll_at`](Self::poll_at) says.
    pub fn poll(
        &mut self,
        now: Duration,
        interface: &mut Interface,
        card: &mut (impl phy::Device + ?Sized),
        sockets: &mut SocketSet<'_>,
    ) {
        let time = instant(now);
        timestamp::advance(now);
        interface.poll_maintenance(time);
        if self.compatibility().is_some()
            && let Ok(mac) = interface.hardware_addr().as_bytes().try_into()
        {
            self.table.mac = mac;
        }
        self.behind = (0..FRAMES_PER_POLL).all(|_| self.receive(now, interface, card, sockets));
        while let Some(dial) = self.desk.dials.pop_front() {
            let id = dial.id;
            if let Err(cause) = self.dial(dial, now, interface, sockets) {
                self.desk.events.push_back(Event::disconnected(id, cause));
            }
        }
        for link in self.links.values_mut() {
            let event = link.advance(sockets.get_mut(link.socket), now, self.desk.options.timeout);
            // The socket may hold more news than one event tells.
            self.behind |= event.is_some();
            self.desk.report(event);
        }
        let attachment = self.attachment.as_deref_mut();
        (self.table).poll(now, &mut self.desk, attachment, interface, card);
        while interface.poll_egress(time, card, sockets) != PollResult::None {}
        self.tidy(sockets);
    }

    /// When the next poll is due if no frame arrives, on the clock of `now`. It covers the
    /// caller's sockets too, and changes with every call to the manager.
    pub fn poll_at(
        &self,
        now: Duration,
        interface: &mut Interface,
        sockets: &SocketSet<'_>,
    ) -> Option<Duration> {
        let is_adapter_due = (self.attachment.as_ref()).is_some_and(|it| it.is_due(interface));
        if self.behind || !self.desk.dials.is_empty() || is_adapter_due {
            return Some(now);
        }
        let network = interface.poll_delay(instant(now), sockets);
        let network = network.map(|delay| now + Duration::from(delay));
        let links = self.links.values();
        let links = links.filter_map(|link| link.due(self.desk.options.timeout));
        links
            .chain(network)
            .chain(self.table.due(self.desk.options.timeout))
            .min()
            .map(|due| due.max(now))
    }

    /// Passes one frame to the interface. Returns false if there was none.
    fn receive(
        &mut self,
        now: Duration,
        interface: &mut Interface,
        card: &mut (impl phy::Device + ?Sized),
        sockets: &mut SocketSet<'_>,
    ) -> bool {
        let (time, capabilities) = (instant(now), &card.capabilities());
        let Some((received, answer)) = card.receive(time) else {
            return false;
        };
        let meta = received.meta();
        received.consume(|frame| {
            self.table.overhear(frame);
            if self.compatibility().is_some() {
                let others = &mut self.links.values().map(Link::load);
                if (self.table).take_frame(frame, (&mut self.desk, others), interface, now) {
                    return;
                }
            }
            let segment = Segment::parse(capabilities.medium, frame);
            let watched = segment.and_then(|segment| self.before_segment(&segment, sockets));
            let mut card = OneFrame {
                tokens: Some((Received(frame, meta), answer)),
                capabilities,
            };
            interface.poll_ingress_single(time, &mut card, sockets);
            if let (Some(segment), Some((id, before))) = (segment, watched) {
                self.after_segment(&segment, id, before, sockets);
            }
        });
        true
    }

    /// Finds or makes the segment's link, and notes the state of its socket.
    fn before_segment(
        &mut self,
        segment: &Segment,
        sockets: &mut SocketSet<'_>,
    ) -> Option<(ConnectionId, State)> {
        if let Some(&id) = self.by_ends.get(&segment.ends) {
            let link = self.links.get(&id)?;
            let socket: &mut Socket = sockets.get_mut(link.socket);
            let over = link.is_closing() || !socket.is_open();
            if !(segment.opens && over) {
                if segment.opens && socket.state() == State::Established {
                    Link::probe(socket);
                }
                return Some((id, socket.state()));
            }
            // The old link makes way, and lives on without its socket until it has been reported.
            *socket = new_socket();
            self.by_ends.remove(&segment.ends);
        }
        if !segment.opens || !self.admits(segment.ends) {
            return None;
        }
        let mut socket = new_socket();
        socket.listen(segment.ends.local).ok()?;
        let id = self.desk.new_id();
        self.insert(id, Link::new(id, sockets.add(socket), segment.ends));
        Some((id, State::Listen))
    }

    fn after_segment(
        &mut self,
        segment: &Segment,
        id: ConnectionId,
        before: State,
        sockets: &mut SocketSet<'_>,
    ) {
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        let socket: &mut Socket = sockets.get_mut(link.socket);
        link.learn(segment, before, socket.state());
        // The SYN was bad or has been withdrawn. The socket must not take another peer's.
        if socket.state() == State::Listen {
            socket.close();
        }
    }

    fn admits(&self, ends: Ends) -> bool {
        let loads = self
            .links
            .values()
            .map(Link::load)
            .chain(self.table.loads());
        self.attachment.is_none()
            && self.desk.ports.contains(&ends.local.port())
            && self.desk.admits(*ends.peer.ip(), loads)
    }

    fn dial(
        &mut self,
        dial: Dial,
        now: Duration,
        interface: &mut Interface,
        sockets: &mut SocketSet<'_>,
    ) -> Result<()> {
        let address = interface.get_source_address_ipv4(dial.peer.ip());
        let address = address.ok_or(Error::Invalid("the interface has no IPv4 address yet"))?;
        let mut candidates = EPHEMERAL_PORTS.map(|_| {
            let next = self.last_port.wrapping_add(1);
            self.last_port = next.max(*EPHEMERAL_PORTS.start());
            let local = SocketAddrV4::new(address, self.last_port);
            let peer = dial.peer;
            Ends { local, peer }
        });
        let ends = candidates.find(|ends| !self.by_ends.contains_key(ends));
        let ends = ends.ok_or(Error::Exhausted("local ports"))?;
        let nowhere = Error::Invalid("the peer's address and port must not be zero");
        let Dial {
            id,
            peer,
            qp,
            private_data,
            is_tcp,
        } = dial;
        if peer.ip().is_unspecified() || peer.port() == 0 {
            return Err(nowhere);
        }
        if !is_tcp {
            self.table.dial(id, ends, qp, &private_data, now);
            return Ok(());
        }
        let request = Frame::new(
            Kind::Request,
            qp.cookie(),
            qp.congestion_control,
            &private_data,
        )?;
        let mut socket = new_socket();
        let opened = socket.connect(interface.context(), ends.peer, ends.local);
        opened.map_err(|_| nowhere)?;
        let link = Link::new(id, sockets.add(socket), ends);
        self.insert(id, link.dialling(qp, &request));
        Ok(())
    }

    fn insert(&mut self, id: ConnectionId, link: Link) {
        self.by_ends.insert(link.ends, id);
        self.links.insert(id, link);
    }

    /// Ends probes, and drops the links whose sockets have sent their last segment.
    fn tidy(&mut self, sockets: &mut SocketSet<'_>) {
        self.links.retain(|id, link| {
            let socket: &mut Socket = sockets.get_mut(link.socket);
            socket.set_keep_alive(None);
            let finished = link.is_closing() && !socket.is_open();
            if finished {
                sockets.remove(link.socket);
                if self.by_ends.get(&link.ends) == Some(id) {
                    self.by_ends.remove(&link.ends);
                }
            }
            !finished
        });
    }
}
