//! The network cards, and the control core's TCP/IP stacks for all but NVMe/TCP.

mod endpoint;
mod frame;
mod lease;
mod link;
mod queue;
mod ring;
pub(crate) mod servers;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::cm::Manager;
use nvmf::Addresses;
use smoltcp::iface::SocketSet;
use smoltcp::phy;
use smoltcp::time::Instant;

use crate::config;
use endpoint::Endpoint;
use frame::untag;
pub(crate) use frame::{Ends, Segment, Taken};
pub(crate) use link::Flow;
use link::{Link, Sender};
pub use queue::CardQueue;
use queue::Strays;
pub(crate) use ring::FrameRing;
pub(crate) use servers::Servers;

/// An Ethernet header with a VLAN's tag.
pub(crate) const FRAME_OVERHEAD: usize = 18;

/// The network card. If there is an adapter, it is the one with that MAC address.
pub trait Card: phy::Device {
    /// Its MAC address.
    fn mac(&self) -> [u8; 6];
    /// Whether the link is up. It is asked a few times a second.
    fn link_is_up(&self) -> bool;
    /// Whether a frame has arrived. It is asked on every turn, so it must be cheap.
    fn frame_waiting(&self) -> bool;
    /// The largest IP packet, unless the file or DHCP gives another size.
    fn default_mtu(&self) -> u16 {
        self.capabilities().ip_mtu() as u16
    }
    /// Makes ready for IP packets of this size. Gives that, or the smaller one that is its most.
    fn allow_mtu(&mut self, mtu: u16) -> u16 {
        mtu.min(self.default_mtu())
    }
    /// Ends a turn. A card may wait for this to send its frames, and so be told once for all.
    fn flush(&mut self) {}
}

/// Takes the segments of NVMe/TCP.
pub(crate) trait SegmentSink {
    /// Whether the card's next frame should be taken now.
    fn has_room(&mut self) -> bool;

    /// Returns false if the segment is for none of its connections.
    fn take(&mut self, segment: &Segment, frame: &[u8], answer: impl phy::TxToken) -> bool;
}

#[inline]
pub(crate) fn instant(now: Duration) -> Instant {
    Instant::from_micros(now.as_micros() as i64)
}

/// How far the network has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    NoLink,
    NoAddress,
    Up(Addresses),
}

impl Standing {
    fn of(link: &Link<impl Card>, endpoint: &Endpoint) -> Self {
        match endpoint.addresses {
            _ if !link.is_up => Self::NoLink,
            Addresses { v4: None, v6: None } => Self::NoAddress,
            addresses => Self::Up(addresses),
        }
    }

    pub fn addresses(self) -> Addresses {
        match self {
            Self::Up(addresses) => addresses,
            Self::NoLink | Self::NoAddress => Addresses::default(),
        }
    }
}

/// The network that management has to itself.
struct Apart<C> {
    /// `None` if it is a VLAN on the data network's card.
    link: Option<Link<C>>,
    endpoint: Endpoint,
}

pub(crate) struct Network<C> {
    link: Link<C>,
    data: Endpoint,
    apart: Option<Box<Apart<C>>>,
    /// By poll group, for those with a queue of the card.
    strays: Vec<Strays>,
    first_strays: usize,
}

impl<C: Card> Network<C> {
    pub fn new(card: C, config: &config::Network, seed: u64) -> Self {
        let mut link = Link::new(card);
        let data = Endpoint::new(config, &mut link, seed);
        Self {
            link,
            data,
            apart: None,
            strays: Vec::new(),
            first_strays: 0,
        }
    }

    /// Gives management a network of its own, on one of the `other_cards` or on a VLAN of this one.
    pub fn set_apart(
        &mut self,
        other_cards: Vec<C>,
        config: &config::Network,
        seed: u64,
    ) -> Result<(), &'static str> {
        let mut link = match config.mac.filter(|&mac| mac != self.link.card.mac()) {
            None if config.vlan.unwrap_or(0) == self.data.vlan() => {
                return Err("its card and VLAN are those of [network]: change one of them");
            }
            None => None,
            Some(mac) => {
                let card = other_cards.into_iter().find(|it| it.mac() == mac);
                let absent = "no card has the address in management.network.mac: attach it";
                Some(Link::new(card.ok_or(absent)?))
            }
        };
        let endpoint = Endpoint::new(config, link.as_mut().unwrap_or(&mut self.link), seed);
        self.apart = Some(Box::new(Apart { link, endpoint }));
        Ok(())
    }

    /// Makes ready one more of the card's queue pairs, for the next poll group.
    pub fn add_queue(&mut self, card: C) -> CardQueue<C> {
        let (queue, strays) = CardQueue::new(card, self.data.vlan());
        self.strays.push(strays);
        queue
    }

    fn management(&mut self) -> &mut Endpoint {
        (self.apart.as_mut()).map_or(&mut self.data, |it| &mut it.endpoint)
    }

    /// The sockets of management's network. After a change to one, call [`wake`](Self::wake).
    pub fn sockets(&mut self) -> &mut SocketSet<'static> {
        &mut self.management().sockets
    }

    /// Has the next turn poll the stack.
    pub fn wake(&mut self) {
        self.management().due = Some(Duration::ZERO);
    }

    /// The largest IP packet on the data network.
    pub fn mtu(&self) -> u16 {
        self.data.mtu
    }

    /// That of the data network.
    pub fn standing(&self) -> Standing {
        Standing::of(&self.link, &self.data)
    }

    /// That of management's network, if it has its own.
    pub fn standing_apart(&self) -> Option<Standing> {
        let Apart { link, endpoint } = self.apart.as_deref()?;
        Some(Standing::of(link.as_ref().unwrap_or(&self.link), endpoint))
    }

    /// What the data network's card has received, and what it has sent.
    pub fn traffic(&self) -> [Flow; 2] {
        let own = [self.link.received, self.link.sent];
        let others = self.strays.iter().map(Strays::traffic);
        others.fold(own, |all, it| [all[0] + it[0], all[1] + it[1]])
    }

    /// The means to send on the data network.
    #[inline]
    pub fn sender(&mut self) -> Sender<'_, C> {
        Sender(&mut self.link, self.data.vlan())
    }

    #[inline]
    pub fn flush(&mut self) {
        self.link.card.flush();
    }

    pub fn check_link(&mut self) {
        let second = self.apart.as_mut().and_then(|it| it.link.as_mut());
        for link in second.into_iter().chain([&mut self.link]) {
            link.is_up = link.card.link_is_up();
        }
    }

    /// Takes a turn's frames from the cards. Returns whether any waited.
    #[inline]
    pub fn receive(&mut self, now: Duration, sink: &mut impl SegmentSink) -> bool {
        let has_frame = self.link.card.frame_waiting();
        if has_frame {
            self.sort_frames(now, sink);
        }
        let has_stray = self.strays.iter().any(|it| it.ring.arrived() > 0);
        if has_stray {
            self.sort_strays(now, sink);
        }
        has_frame | has_stray | self.apart.as_mut().is_some_and(|it| it.receive(now))
    }

    #[inline(never)]
    fn sort_frames(&mut self, now: Duration, sink: &mut impl SegmentSink) {
        let mut sorter = Sorter::new(&mut self.data, &mut self.apart);
        for _ in 0..sorter.data.room() {
            let has_taken = sink.has_room()
                && (self.link).receive(instant(now), sorter.data.vlan(), |frame, answer| {
                    sorter.sort(frame, None, answer, sink);
                });
            if !has_taken {
                break;
            }
        }
    }

    /// Takes a turn's frames from those that have arrived on other cores' queues.
    #[inline(never)]
    fn sort_strays(&mut self, now: Duration, sink: &mut impl SegmentSink) {
        let mut card = Sender(&mut self.link, self.data.vlan());
        let mut sorter = Sorter::new(&mut self.data, &mut self.apart);
        // Each comes first in turn, since one's frames may use up all the room.
        self.first_strays = (self.first_strays + 1) % self.strays.len();
        for group in (self.first_strays..self.strays.len()).chain(0..self.first_strays) {
            let ring = &mut self.strays[group].ring;
            for _ in 0..ring.arrived() {
                let has_room = sorter.data.room() > 0 && sink.has_room();
                let Some(answer) = has_room
                    .then(|| phy::Device::transmit(&mut card, instant(now)))
                    .flatten()
                else {
                    return;
                };
                ring.take(|frame| sorter.sort(frame, Some(group), answer, sink));
            }
        }
    }

    /// Whether [`poll`](Self::poll) has a frame or a timer to see to.
    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        self.data.is_due(now) || (self.apart.as_ref()).is_some_and(|it| it.endpoint.is_due(now))
    }

    /// Runs the stacks, and with them RDMA's connection `manager`.
    pub fn poll(&mut self, now: Duration, manager: &mut Manager) {
        self.data.poll(now, &mut self.link, Some(manager));
        if let Some(Apart { link, endpoint }) = self.apart.as_deref_mut() {
            endpoint.poll(now, link.as_mut().unwrap_or(&mut self.link), None);
        }
    }
}

/// Takes a frame of the data network's card to its place.
struct Sorter<'a> {
    data: &'a mut Endpoint,
    /// Management's, if that is a VLAN of this card.
    apart: Option<&'a mut Endpoint>,
}

impl<'a> Sorter<'a> {
    fn new<C>(data: &'a mut Endpoint, apart: &'a mut Option<Box<Apart<C>>>) -> Self {
        let apart = apart.as_mut().filter(|it| it.link.is_none());
        Self {
            data,
            apart: apart.map(|it| &mut it.endpoint),
        }
    }

    /// It has arrived on the queue of that poll `group`, or else on the control core's.
    #[inline(never)]
    fn sort(
        &mut self,
        frame: &[u8],
        group: Option<usize>,
        answer: impl phy::TxToken,
        sink: &mut impl SegmentSink,
    ) {
        let data = &mut *self.data;
        match untag(frame) {
            Some((vlan, rest)) if vlan == data.vlan() => {
                let is_ours =
                    |it: &Segment| data.addresses.like(it.ends.local) == Some(it.ends.local);
                let segment = Segment::of(frame)
                    .filter(is_ours)
                    .map(|it| Segment { group, ..it });
                if !segment.is_some_and(|segment| sink.take(&segment, frame, answer)) {
                    data.push(frame, rest);
                }
            }
            _ => self.apart.iter_mut().for_each(|it| keep_if_own(it, frame)),
        }
    }
}

impl<C: Card> Apart<C> {
    #[inline(never)]
    fn receive(&mut self, now: Duration) -> bool {
        let Some(link) = self.link.as_mut().filter(|it| it.card.frame_waiting()) else {
            return false;
        };
        for _ in 0..self.endpoint.room() {
            if !link.receive(instant(now), 0, |frame, _| {
                keep_if_own(&mut self.endpoint, frame)
            }) {
                break;
            }
        }
        true
    }
}

fn keep_if_own(endpoint: &mut Endpoint, frame: &[u8]) {
    if let Some((_, rest)) = untag(frame).filter(|&(vlan, _)| vlan == endpoint.vlan()) {
        endpoint.push(frame, rest);
    }
}
