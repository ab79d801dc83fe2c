//! One core's TCP/IP, for the sockets of NVMe/TCP.
//!
//! A segment goes to the MAC address that its connection's last frame came from. So a core needs
//! no ARP and no routes, and a socket can move between cores with nothing else.

use core::time::Duration;

use dma::Platform;
use smoltcp::iface::{Config, Interface};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetProtocol, HardwareAddress, Ipv4Cidr};

use super::stream::Stream;
use crate::net::{Segment, Taken};

/// The most frames that one connection sends before the next has its turn.
const FRAMES_PER_STREAM: usize = 32;

type Header = [u8; ETHERNET_HEADER_LEN];

pub(crate) struct Stack {
    interface: Interface,
    mac: [u8; 6],
}

impl Stack {
    pub fn new(mac: [u8; 6], card: &DeviceCapabilities, seed: u64) -> Self {
        let mut capabilities = card.clone();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, card.ip_mtu());
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = seed;
        let mut device = Single::<Nowhere>(None, capabilities);
        let interface = Interface::new(config, &mut device, Instant::ZERO);
        Self { interface, mac }
    }

    /// Makes the stream's address the stack's own, and gives the header of its frames.
    #[inline]
    fn prepare(&mut self, stream: &Stream<impl Platform>) -> Header {
        let own = *stream.ends.local.ip();
        if self.interface.ipv4_addr() != Some(own) {
            self.interface.update_ip_addrs(|addresses| {
                addresses.clear();
                addresses.extend([Ipv4Cidr::new(own, 32).into()]);
            });
        }
        let mut header = Header::default();
        header[..6].copy_from_slice(&stream.next_hop);
        header[6..12].copy_from_slice(&self.mac);
        header[12..].copy_from_slice(&u16::from(EthernetProtocol::Ipv4).to_be_bytes());
        header
    }

    /// Gives the stream a `frame` that holds one of its segments.
    pub(super) fn receive(
        &mut self,
        now: Duration,
        stream: &mut Stream<impl Platform>,
        (segment, frame): (&Segment, &[u8]),
        answer: impl phy::TxToken,
    ) {
        // The host has reset the connection and dials from the same port. A closed socket would
        // refuse that, so the SYN is dropped, and its next copy finds the socket gone.
        if segment.opens && !stream.socket.with(|socket| socket.is_open()) {
            return;
        }
        stream.next_hop = segment.last_hop;
        let answer = Framed(answer, self.prepare(stream));
        let mut device = Single(
            Some((&frame[ETHERNET_HEADER_LEN..], answer)),
            DeviceCapabilities::default(),
        );
        stream
            .socket
            .take_packet(now, &mut self.interface, &mut device);
    }

    /// Sends the stream's share of frames, and notes when it has more. Gives their number.
    pub(super) fn send(
        &mut self,
        now: Duration,
        stream: &mut Stream<impl Platform>,
        card: &mut impl phy::Device,
    ) -> usize {
        let mut device = Through(card, self.prepare(stream));
        let sends = |_: &usize| {
            stream
                .socket
                .send_packet(now, &mut self.interface, &mut device)
        };
        let frames = (0..FRAMES_PER_STREAM).take_while(sends).count();
        stream.due = stream.socket.due(now, &mut self.interface);
        frames
    }
}

/// Room for a packet in a frame with this header.
struct Framed<T>(T, Header);

impl<T: phy::TxToken> phy::TxToken for Framed<T> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.0.consume(ETHERNET_HEADER_LEN + len, |frame| {
            let (header, packet) = frame.split_at_mut(ETHERNET_HEADER_LEN);
            header.copy_from_slice(&self.1);
            fill(packet)
        })
    }
}

enum Nowhere {}

impl phy::TxToken for Nowhere {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, _: usize, _: F) -> R {
        match self {}
    }
}

/// A device that holds one packet, still in the card's buffer, and the means to answer it.
struct Single<'a, T>(Option<(&'a [u8], T)>, DeviceCapabilities);

impl<'a, T: phy::TxToken> phy::Device for Single<'a, T> {
    type RxToken<'b>
        = Taken<&'a [u8]>
    where
        Self: 'b;
    type TxToken<'b>
        = T
    where
        Self: 'b;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, T)> {
        self.0
            .take()
            .map(|(packet, answer)| (Taken(packet), answer))
    }

    fn transmit(&mut self, _: Instant) -> Option<T> {
        None
    }

    fn capabilities(&self) -> DeviceCapabilities {
        self.1.clone()
    }
}

/// A card that only sends, and always with this header.
struct Through<'a, C>(&'a mut C, Header);

impl<C: phy::Device> phy::Device for Through<'_, C> {
    type RxToken<'b>
        = Taken<[u8; 0]>
    where
        Self: 'b;
    type TxToken<'b>
        = Framed<C::TxToken<'b>>
    where
        Self: 'b;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        None
    }

    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        Some(Framed(self.0.transmit(now)?, self.1))
    }

    /// The interface has kept the card's, and does not look at these.
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::default()
    }
}
