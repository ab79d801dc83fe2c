//! One core's TCP/IP, for the sockets of NVMe/TCP.
//!
//! A segment goes to the MAC address that its connection's last frame came from. So a core needs
//! no ARP and no routes, and a socket can move between cores with nothing else.

use alloc::vec::Vec;
use core::net::IpAddr;
use core::num::NonZeroUsize;
use core::time::Duration;

use dma::Platform;
use nvmf::Addresses;
use smoltcp::iface::{Config, Interface};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium, PacketMeta};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetProtocol, HardwareAddress, IpCidr, TcpPacket, TcpSeqNumber,
};

use super::checksum;
use super::stream::Stream;
use crate::net::{FRAME_OVERHEAD, Segment, Taken};

/// The most frames that one connection sends before the next has its turn.
const FRAMES_PER_STREAM: usize = 32;
/// RFC 5681, section 3.2.
const DUPLICATES_FOR_A_LOSS: usize = 3;

/// What makes a frame of a packet.
#[derive(Clone, Copy)]
struct Framing {
    header: [u8; ETHERNET_HEADER_LEN],
    /// Whether the card leaves TCP's checksum to us.
    needs_sum: bool,
}

pub(crate) struct Stack {
    interface: Interface,
    /// What the interface has.
    addresses: Addresses,
    card: DeviceCapabilities,
    mtu: u16,
    seed: u64,
    mac: [u8; 6],
}

/// `card` is what the network card can do.
fn interface(card: &DeviceCapabilities, mtu: u16, seed: u64) -> Interface {
    let mut capabilities = DeviceCapabilities::default();
    (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, mtu.into());
    capabilities.checksum.tcp = Checksum::None;
    let packet =
        |frame: NonZeroUsize| NonZeroUsize::new(frame.get().saturating_sub(FRAME_OVERHEAD));
    // IPv6 is left out, since smoltcp drops the long packets that it has made for it.
    capabilities.segmentation.tcpv4 = card.segmentation.tcpv4.and_then(packet);
    let mut config = Config::new(HardwareAddress::Ip);
    config.random_seed = seed;
    let mut device = Single::<Nowhere>(None, capabilities);
    Interface::new(config, &mut device, Instant::ZERO)
}

impl Stack {
    pub fn new(mac: [u8; 6], card: DeviceCapabilities, mtu: u16, seed: u64) -> Self {
        Self {
            interface: interface(&card, mtu, seed),
            addresses: Addresses::default(),
            card,
            mtu,
            seed,
            mac,
        }
    }

    #[cold]
    fn adopt(&mut self, own: IpAddr, mtu: u16) {
        if mtu != self.mtu {
            self.seed = self.seed.rotate_left(17) ^ u64::from(mtu);
            (self.interface, self.mtu) = (interface(&self.card, mtu, self.seed), mtu);
        }
        match own {
            IpAddr::V4(own) => self.addresses.v4 = Some(own),
            IpAddr::V6(own) => self.addresses.v6 = Some(own),
        }
        let alone = |ip: IpAddr| IpCidr::new(ip.into(), if ip.is_ipv4() { 32 } else { 128 });
        (self.interface).update_ip_addrs(|all| *all = self.addresses.iter().map(alone).collect());
    }

    /// Makes the stream's address and MTU the stack's own, and says how to frame its packets.
    #[inline]
    fn prepare(&mut self, stream: &Stream<impl Platform>) -> Framing {
        let own = stream.ends.local;
        if self.addresses.like(own) != Some(own) || self.mtu != stream.mtu {
            self.adopt(own, stream.mtu);
        }
        let protocol = match own {
            IpAddr::V4(_) => EthernetProtocol::Ipv4,
            IpAddr::V6(_) => EthernetProtocol::Ipv6,
        };
        let mut header = [0; ETHERNET_HEADER_LEN];
        header[..6].copy_from_slice(&stream.next_hop);
        header[6..12].copy_from_slice(&self.mac);
        header[12..].copy_from_slice(&u16::from(protocol).to_be_bytes());
        let needs_sum = self.card.checksum.tcp.tx();
        Framing { header, needs_sum }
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
        let packet = &frame[segment.packet_offset..];
        if self.card.checksum.tcp.rx() && !checksum::is_right(packet) {
            return;
        }
        stream.next_hop = segment.last_hop;
        let answer = Framed(answer, self.prepare(stream));
        let newer = stream.acknowledged.filter(|&it| it > segment.acknowledged);
        let renewed = newer.and_then(|it| with_acknowledgement(packet, it));
        let packet = renewed.as_deref().unwrap_or(packet);
        let mut device = Single(Some((packet, answer)), DeviceCapabilities::default());
        let unacknowledged = stream.socket.with(|it| it.send_queue());
        (stream.socket).take_packet(now, &mut self.interface, &mut device);
        if stream.socket.with(|it| it.send_queue()) < unacknowledged {
            stream.acknowledged = Some(segment.acknowledged);
        }
        if segment.shows_hole && stream.hole.replace(segment.acknowledged) != stream.hole {
            self.resend(now, stream, packet);
        }
    }

    /// smoltcp ignores selective acknowledgements, and resends only after three duplicate ones. So a
    /// second loss in a window, or one near its end, would wait for the timer. This repeats the first
    /// `acknowledgement` that shows a hole, which has the socket fill it at once.
    #[cold]
    fn resend(
        &mut self,
        now: Duration,
        stream: &mut Stream<impl Platform>,
        acknowledgement: &[u8],
    ) {
        for _ in 0..DUPLICATES_FOR_A_LOSS {
            let mut device = Single(
                Some((acknowledgement, Nowhere)),
                DeviceCapabilities::default(),
            );
            (stream.socket).take_packet(now, &mut self.interface, &mut device);
        }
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

/// A copy of a segment with data that another has overtaken, as when the card has moved its
/// connection to another queue. With its own, older acknowledgement, smoltcp would drop the data.
#[cold]
fn with_acknowledgement(packet: &[u8], number: TcpSeqNumber) -> Option<Vec<u8>> {
    let (place, mut copy) = (checksum::segment_in(packet)?, Vec::new());
    let segment = TcpPacket::new_checked(&packet[place.clone()]).ok()?;
    (!segment.payload().is_empty() || segment.fin()).then_some(())?;
    copy.try_reserve_exact(packet.len()).ok()?;
    copy.extend_from_slice(packet);
    TcpPacket::new_unchecked(&mut copy[place]).set_ack_number(number);
    Some(copy)
}

/// Room for a packet in a frame.
struct Framed<T>(T, Framing);

impl<T: phy::TxToken> phy::TxToken for Framed<T> {
    fn set_meta(&mut self, meta: PacketMeta) {
        self.0.set_meta(meta);
    }

    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.0.consume(ETHERNET_HEADER_LEN + len, |frame| {
            let (header, packet) = frame.split_at_mut(ETHERNET_HEADER_LEN);
            header.copy_from_slice(&self.1.header);
            let result = fill(packet);
            if self.1.needs_sum {
                checksum::fill(packet);
            }
            result
        })
    }
}

struct Nowhere;

impl phy::TxToken for Nowhere {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        fill(&mut alloc::vec![0; len])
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

/// A card that only sends, and always with this framing.
struct Through<'a, C>(&'a mut C, Framing);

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
