//! Compatibility mode's frames: a message in RoCEv2's headers, made and checked in software.

use super::Hosts;
use super::message::{self, Bytes};
use core::ops::Range;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol, EthernetRepr,
    IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr, UDP_HEADER_LEN, UdpPacket,
};

const PORT: u16 = 4791;
/// RoCEv2 takes source ports from here up.
const SOURCE_PORT: u16 = 0xc000;
const HOP_LIMIT: u8 = 64;

/// The base transport header (BTH) and the datagram's (DETH), word by word: each one's value,
/// and the bits that a receiver checks.
const TRANSPORT_WORDS: [(u32, u32); 5] = [
    // An unreliable datagram, with no padding, of version 0, in the default partition. The
    // sender may be a limited member of that.
    (0x6400_ffff, 0xff3f_7fff),
    // The receiver's QP.
    (crate::abi::roce::GSI_QPN, 0x00ff_ffff),
    // The sequence number, which nobody follows.
    (0, 0),
    (super::gsi::QKEY, u32::MAX),
    // The sender's QP.
    (crate::abi::roce::GSI_QPN, 0x00ff_ffff),
];

// Offsets count from the IP header.
const UDP: usize = IPV4_HEADER_LEN;
const TRANSPORT: usize = UDP + UDP_HEADER_LEN;
const MESSAGE: usize = TRANSPORT + 4 * TRANSPORT_WORDS.len();
const ICRC: usize = MESSAGE + message::SIZE;
const PACKET_SIZE: usize = ICRC + 4;
/// What routers may change: the type of service, the time to live, the two checksums, and the
/// BTH's congestion bits.
const VARIANT: [Range<usize>; 5] = [
    1..2,
    8..9,
    10..12,
    UDP + 6..UDP + 8,
    TRANSPORT + 4..TRANSPORT + 5,
];

pub(super) const FRAME_SIZE: usize = ETHERNET_HEADER_LEN + PACKET_SIZE;

/// The invariant CRC of a packet of [`PACKET_SIZE`].
fn icrc(packet: &[u8]) -> [u8; 4] {
    // Ones stand for InfiniBand's local route header.
    let mut covered = [0xff; 8 + ICRC];
    let own = &mut covered[8..];
    own.copy_from_slice(&packet[..ICRC]);
    for field in VARIANT {
        own[field].fill(0xff);
    }
    crc32fast::hash(&covered).to_le_bytes()
}

/// Gives `None` for a frame that is not an intact datagram between general services QPs.
pub(super) fn parse(frame: &[u8]) -> Option<(Hosts, &Bytes)> {
    let packet = crate::cm::ingress::ipv4_payload(frame)?.get(..PACKET_SIZE)?;
    let ip = Ipv4Packet::new_checked(packet).ok()?;
    let udp = UdpPacket::new_unchecked(&packet[UDP..]);
    let words = packet[TRANSPORT..MESSAGE].as_chunks().0.iter();
    // The ICRC covers all that UDP's checksum would, which hosts leave out.
    let is_intact = ip.next_header() == IpProtocol::Udp
        && udp.dst_port() == PORT
        && (ip.version(), ip.more_frags(), ip.frag_offset()) == (4, false, 0)
        && usize::from(ip.header_len()) == UDP
        && usize::from(ip.total_len()) == PACKET_SIZE
        && usize::from(udp.len()) == PACKET_SIZE - UDP
        && ip.verify_checksum()
        && (words.zip(TRANSPORT_WORDS))
            .all(|(word, (value, checked))| (u32::from_be_bytes(*word) ^ value) & checked == 0)
        && packet[ICRC..] == icrc(packet);
    let (local, peer) = (ip.dst_addr(), ip.src_addr());
    is_intact.then_some((Hosts { local, peer }, packet[MESSAGE..].first_chunk()?))
}

/// Fills a frame of [`FRAME_SIZE`], which goes `from` one MAC address `to` another.
pub(super) fn emit(frame: &mut [u8], [from, to]: [[u8; 6]; 2], hosts: Hosts, message: &Bytes) {
    let mut frame = EthernetFrame::new_unchecked(frame);
    let ethernet = EthernetRepr {
        src_addr: EthernetAddress(from),
        dst_addr: EthernetAddress(to),
        ethertype: EthernetProtocol::Ipv4,
    };
    ethernet.emit(&mut frame);
    let packet = frame.payload_mut();
    let ip = Ipv4Repr {
        src_addr: hosts.local,
        dst_addr: hosts.peer,
        next_header: IpProtocol::Udp,
        payload_len: PACKET_SIZE - UDP,
        hop_limit: HOP_LIMIT,
    };
    let checksums = ChecksumCapabilities::default();
    ip.emit(&mut Ipv4Packet::new_unchecked(&mut *packet), &checksums);
    let mut udp = UdpPacket::new_unchecked(&mut packet[UDP..]);
    udp.set_src_port(SOURCE_PORT);
    udp.set_dst_port(PORT);
    udp.set_len(ip.payload_len as u16);
    udp.set_checksum(0);
    let words = TRANSPORT_WORDS.map(|(value, _)| value.to_be_bytes());
    packet[TRANSPORT..MESSAGE].copy_from_slice(words.as_flattened());
    packet[MESSAGE..ICRC].copy_from_slice(message);
    let icrc = icrc(packet);
    packet[ICRC..].copy_from_slice(&icrc);
}

#[test]
fn a_flipped_bit_is_noticed_unless_a_router_may_flip_it() {
    let (local, peer) = ([192, 0, 2, 10].into(), [192, 0, 2, 1].into());
    let mut message = [0; message::SIZE];
    fastrand::Rng::with_seed(1).fill(&mut message);
    let mut frame = [0xaa; FRAME_SIZE];
    emit(
        &mut frame,
        [[2; 6], [4; 6]],
        Hosts { local, peer },
        &message,
    );
    let (local, peer) = (peer, local);
    assert_eq!(parse(&frame), Some((Hosts { local, peer }, &message)));
    assert!((0..FRAME_SIZE).all(|length| parse(&frame[..length]).is_none()));
    for bit in 0..8 * PACKET_SIZE {
        let (mut changed, at) = (frame, bit / 8);
        let packet = &mut changed[ETHERNET_HEADER_LEN..];
        packet[at] ^= 1 << (bit % 8);
        if !(10..12).contains(&at) {
            Ipv4Packet::new_unchecked(packet).fill_checksum();
        }
        let is_free = [1, 8, 26, 27, 32].contains(&at);
        assert_eq!(parse(&changed).is_some(), is_free, "byte {at}");
    }
}

#[test]
fn a_datagram_that_alibaba_s_driver_sent_is_taken() {
    // An RTU, from its IP header up to where only zeros follow.
    let start = [
        0x4500_0134,
        0x4ea8_4000,
        0x4011_6705,
        0xc000_0201,
        0xc000_020a,
        0xd872_12b7,
        0x0120_0000,
        0x6400_ffff,
        0x0000_0001,
        0x8000_0001,
        0x8001_0000,
        0x0000_0001,
        0x0107_0203,
        0x0000_0000,
        0x0000_0002,
        0x470b_2060,
        0x0014_0000,
        0x0000_0000,
        0x6020_0b47,
        0xc78e_4c85,
    ]
    .map(u32::to_be_bytes);
    let mut frame = [0; FRAME_SIZE];
    EthernetFrame::new_unchecked(&mut frame).set_ethertype(EthernetProtocol::Ipv4);
    let packet = &mut frame[ETHERNET_HEADER_LEN..];
    packet[..size_of_val(&start)].copy_from_slice(start.as_flattened());
    packet[ICRC..].copy_from_slice(&[0x81, 0x26, 0x67, 0xeb]);
    let (hosts, bytes) = parse(&frame).unwrap();
    assert_eq!(hosts.peer.octets(), [192, 0, 2, 1]);
    assert_eq!(
        message::Message::parse(bytes).unwrap().body,
        message::Body::Ready
    );
}
