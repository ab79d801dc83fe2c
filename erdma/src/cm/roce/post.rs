//! Gets a message to its peer: the next hop's MAC address, and an address handle or a frame.
//!
//! smoltcp keeps its neighbours to itself, so this asks for them with ARP requests of its own.
//! A message that cannot go is dropped, as the network might have dropped it.

use super::gids::{Gids, ipv4};
use super::gsi::Mailbox;
use super::message::{Bytes, Message};
use super::{Attachment, Hosts, datagram};
use crate::cm::poll::instant;
use crate::{Address, AddressHandle, Pending};
use alloc::collections::{BTreeMap, VecDeque};
use core::net::Ipv4Addr;
use core::time::Duration;
use smoltcp::iface::Interface;
use smoltcp::phy::{self, TxToken};
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr,
};

/// The most peers that get answers without having a connection.
const MAX_STRANGERS: usize = 128;
/// The most messages that wait, beyond one for each connection to their peer.
const MAX_SPARE_MESSAGES: usize = 32;
/// How long an ARP request may go unanswered. The messages that wait for it are then dropped.
const ARP_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Neighbour {
    connections: usize,
    next_hop: Option<Ipv4Addr>,
    mac: Option<[u8; 6]>,
    asked: Option<Duration>,
    is_doubted: bool,
    waiting: VecDeque<Bytes>,
    /// Handles are few, so a neighbour has one only while it has messages.
    creating: Option<Pending<AddressHandle>>,
    handle: Option<AddressHandle>,
}

#[derive(Default)]
pub(super) struct Post {
    neighbours: BTreeMap<Hosts, Neighbour>,
}

impl Post {
    /// Keeps the neighbour known until as many calls of [`release`](Self::release).
    pub fn hold(&mut self, hosts: Hosts) {
        self.neighbours.entry(hosts).or_default().connections += 1;
    }

    pub fn release(&mut self, hosts: Hosts) {
        self.neighbours
            .entry(hosts)
            .and_modify(|it| it.connections -= 1);
    }

    pub fn send(&mut self, hosts: Hosts, message: &Message) {
        let strangers = || self.neighbours.values().filter(|it| it.connections == 0);
        if !self.neighbours.contains_key(&hosts) && strangers().count() >= MAX_STRANGERS {
            return;
        }
        let neighbour = self.neighbours.entry(hosts).or_default();
        if neighbour.waiting.len() < neighbour.connections + MAX_SPARE_MESSAGES {
            neighbour.waiting.extend(message.emit());
        }
    }

    /// Asks again for a neighbour that has not answered, in case it has moved.
    pub fn doubt(&mut self, hosts: Hosts) {
        self.neighbours
            .entry(hosts)
            .and_modify(|it| it.is_doubted = true);
    }

    pub fn address(&self, hosts: Hosts, gids: &Gids) -> Option<Address> {
        self.neighbours.get(&hosts)?.address(hosts, gids)
    }

    pub fn forget_handles(&mut self) {
        for neighbour in self.neighbours.values_mut() {
            (neighbour.creating, neighbour.handle) = (None, None);
        }
    }

    /// Learns from an ARP packet of either kind.
    pub fn overhear(&mut self, frame: &[u8]) {
        let Some((ip, mac)) = arp_sender(frame) else {
            return;
        };
        let all = self.neighbours.values_mut();
        for neighbour in all.filter(|it| it.next_hop == Some(ip)) {
            (neighbour.mac, neighbour.asked) = (Some(mac), None);
        }
    }

    pub fn due(&self) -> Option<Duration> {
        let busy = self
            .neighbours
            .values()
            .filter(|it| !it.waiting.is_empty() || it.mac.is_none());
        let due = |it: &Neighbour| match (it.mac, it.asked) {
            (None, Some(asked)) => asked + ARP_PATIENCE,
            _ => Duration::ZERO,
        };
        busy.map(due).min()
    }

    pub fn has_messages(&self) -> bool {
        self.neighbours.values().any(|it| !it.waiting.is_empty())
    }

    pub fn has_messages_for(&self, hosts: Hosts) -> bool {
        (self.neighbours.get(&hosts)).is_some_and(|it| !it.waiting.is_empty())
    }

    /// Gives up on the ARP requests that are late.
    pub fn expire(&mut self, now: Duration) {
        for neighbour in self.neighbours.values_mut() {
            let late = (neighbour.asked).take_if(|at| now >= *at + ARP_PATIENCE);
            if late.is_some() && neighbour.mac.is_none() {
                neighbour.waiting.clear();
            }
        }
    }

    /// Asks for each neighbour that is needed and not known.
    pub fn resolve(
        &mut self,
        now: Duration,
        (interface, own_mac): (&mut Interface, [u8; 6]),
        card: &mut (impl phy::Device + ?Sized),
    ) {
        for (&hosts, neighbour) in &mut self.neighbours {
            if !interface.has_ip_addr(hosts.local) {
                neighbour.waiting.clear();
            }
            let is_wanted = core::mem::take(&mut neighbour.is_doubted) || neighbour.mac.is_none();
            if !is_wanted || neighbour.asked.is_some() {
                continue;
            }
            if interface.has_ip_addr(hosts.peer) {
                neighbour.mac = Some(own_mac);
                continue;
            }
            neighbour.asked = Some(now);
            neighbour.next_hop = next_hop(interface, hosts.peer);
            if let Some(wanted) = neighbour.next_hop
                && let Some(token) = card.transmit(instant(now))
            {
                ask(token, (hosts.local, own_mac), wanted);
            }
        }
    }

    /// After a failure, every message is dropped.
    pub fn deliver_by_adapter(&mut self, attachment: &mut Attachment) {
        let mailbox = &mut **attachment.mailbox.get_mut();
        for (&hosts, neighbour) in &mut self.neighbours {
            match attachment.failure {
                None => neighbour.deliver(hosts, &attachment.gids, mailbox),
                Some(_) => neighbour.waiting.clear(),
            }
        }
        mailbox.ring();
        self.tidy();
    }

    pub fn deliver_by_card(
        &mut self,
        now: Duration,
        own_mac: [u8; 6],
        card: &mut (impl phy::Device + ?Sized),
    ) {
        for (&hosts, neighbour) in &mut self.neighbours {
            let Some(mac) = neighbour.mac else { continue };
            while let Some(bytes) = neighbour.waiting.pop_front() {
                if let Some(token) = card.transmit(instant(now)) {
                    token.consume(datagram::FRAME_SIZE, |frame| {
                        datagram::emit(frame, [own_mac, mac], hosts, &bytes);
                    });
                }
            }
        }
        self.tidy();
    }

    fn tidy(&mut self) {
        self.neighbours.retain(|_, neighbour| {
            if neighbour.waiting.is_empty() {
                (neighbour.creating, neighbour.handle) = (None, None);
            }
            neighbour.connections > 0 || !neighbour.waiting.is_empty()
        });
    }
}

impl Neighbour {
    fn address(&self, hosts: Hosts, gids: &Gids) -> Option<Address> {
        Some(Address::new(
            gids.index_of(hosts.local)?,
            hosts.peer.into(),
            self.mac?,
        ))
    }

    fn deliver(&mut self, hosts: Hosts, gids: &Gids, mailbox: &mut dyn Mailbox) {
        if self.waiting.is_empty() {
            return;
        }
        if let Some(outcome) = self.creating.as_mut().and_then(Pending::poll) {
            (self.creating, self.handle) = (None, outcome.ok());
            if self.handle.is_none() {
                return self.waiting.clear();
            }
        }
        match (&self.handle, self.address(hosts, gids)) {
            (Some(handle), _) => {
                while (self
                    .waiting
                    .pop_front_if(|bytes| mailbox.send(handle, bytes)))
                .is_some()
                {}
            }
            (None, Some(address)) if self.creating.is_none() => {
                self.creating = Some(gids.create_handle(&address));
            }
            (None, _) => {}
        }
    }
}

fn next_hop(interface: &mut Interface, peer: Ipv4Addr) -> Option<Ipv4Addr> {
    if (interface.ip_addrs().iter()).any(|cidr| cidr.contains_addr(&peer.into())) {
        return Some(peer);
    }
    let mut router = None;
    interface.routes_mut().update(|routes| {
        let fitting = (routes.iter()).filter(|route| route.cidr.contains_addr(&peer.into()));
        let best = fitting.max_by_key(|route| route.cidr.prefix_len());
        router = best.and_then(|route| ipv4(route.via_router));
    });
    router
}

fn ask(token: impl TxToken, (own_ip, own_mac): (Ipv4Addr, [u8; 6]), wanted: Ipv4Addr) {
    let ethernet = EthernetRepr {
        src_addr: EthernetAddress(own_mac),
        dst_addr: EthernetAddress::BROADCAST,
        ethertype: EthernetProtocol::Arp,
    };
    let arp = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr: ethernet.src_addr,
        source_protocol_addr: own_ip,
        target_hardware_addr: EthernetAddress([0; 6]),
        target_protocol_addr: wanted,
    };
    token.consume(ethernet.buffer_len() + arp.buffer_len(), |bytes| {
        let mut frame = EthernetFrame::new_unchecked(bytes);
        ethernet.emit(&mut frame);
        arp.emit(&mut ArpPacket::new_unchecked(frame.payload_mut()));
    });
}

fn arp_sender(frame: &[u8]) -> Option<(Ipv4Addr, [u8; 6])> {
    let frame = EthernetFrame::new_checked(frame).ok();
    let frame = frame.filter(|frame| frame.ethertype() == EthernetProtocol::Arp)?;
    match ArpRepr::parse(&ArpPacket::new_checked(frame.payload()).ok()?).ok()? {
        ArpRepr::EthernetIpv4 {
            source_protocol_addr: ip,
            source_hardware_addr: mac,
            ..
        } if mac.is_unicast() => Some((ip, mac.0)),
        _ => None,
    }
}
