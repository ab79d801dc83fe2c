//! Looks into a frame just far enough to tell which connection it is for. smoltcp checks the rest.

use core::net::{IpAddr, Ipv4Addr};

use nvmf::Origin;
use smoltcp::phy;
use smoltcp::wire::{
    EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket, TcpSeqNumber,
};

/// The bytes of a frame's two MAC addresses.
pub(super) const MACS_SIZE: usize = 12;
/// The EtherType of an 802.1Q tag.
pub(super) const TAGGED: [u8; 2] = [0x81, 0];

/// What every host must take (RFC 9293). A card may choke on cutting a frame into smaller pieces.
const LEAST_MSS: u16 = 536;

/// A connection's 4-tuple. The peer comes first, so that one host's lie together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ends {
    pub peer: IpAddr,
    peer_port: u16,
    pub service: u16,
    pub local: IpAddr,
}

impl Ends {
    /// It sorts before all connections from `origin`.
    pub fn first_of(origin: Origin) -> Self {
        Self {
            peer: origin.first(),
            peer_port: 0,
            service: 0,
            local: Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    pub fn origin(&self) -> Origin {
        Origin::of(self.peer)
    }
}

/// A frame's VLAN, or 0 for none, and all of it from its EtherType on.
#[inline]
pub(super) fn untag(frame: &[u8]) -> Option<(u16, &[u8])> {
    Some(match frame.get(MACS_SIZE..)? {
        [a, b, high, low, rest @ ..] if [*a, *b] == TAGGED => {
            (u16::from_be_bytes([high & 0x0f, *low]), rest)
        }
        rest => (0, rest),
    })
}

/// What a frame with a TCP segment claims.
pub(crate) struct Segment {
    pub ends: Ends,
    /// The MAC address that it came from.
    pub last_hop: [u8; 6],
    /// Where in the frame the IP packet starts.
    pub packet_offset: usize,
    /// Whether it is a first SYN.
    pub opens: bool,
    /// Its bytes of data, if it hints that more follow at once, or else zero.
    pub bulk: usize,
    /// The first byte that the peer lacks.
    pub acknowledged: TcpSeqNumber,
    /// Whether it only acknowledges, and has later bytes than that one.
    pub shows_hole: bool,
    /// The poll group on whose queue of the card it has arrived, if it has been passed on from there.
    pub group: Option<usize>,
}

impl Segment {
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let (&kind, packet) = untag(frame)?.1.split_first_chunk()?;
        let last_hop: [u8; 6] = *frame[..MACS_SIZE].last_chunk()?;
        let (peer, local, protocol, payload) = match u16::from_be_bytes(kind).into() {
            EthernetProtocol::Ipv4 => {
                let it = Ipv4Packet::new_checked(packet).ok();
                let it = it.filter(|it| it.frag_offset() == 0)?;
                let (peer, local) = (it.src_addr().into(), it.dst_addr().into());
                (peer, local, it.next_header(), it.payload())
            }
            EthernetProtocol::Ipv6 => {
                let it = Ipv6Packet::new_checked(packet).ok()?;
                let (peer, local) = (it.src_addr().into(), it.dst_addr().into());
                (peer, local, it.next_header(), it.payload())
            }
            _ => return None,
        };
        if protocol != IpProtocol::Tcp || last_hop[0] & 1 != 0 {
            return None;
        }
        let segment = TcpPacket::new_checked(payload).ok()?;
        if segment.syn()
            && (segment.options_summary().ok()?.max_segment_size).is_some_and(|it| it < LEAST_MSS)
        {
            return None;
        }
        let is_urgent = segment.psh() || segment.syn() || segment.fin() || segment.rst();
        Some(Self {
            ends: Ends {
                peer,
                peer_port: segment.src_port(),
                service: segment.dst_port(),
                local,
            },
            last_hop,
            acknowledged: segment.ack_number(),
            shows_hole: segment.payload().is_empty() && !is_urgent && shows_hole(&segment),
            group: None,
            packet_offset: frame.len() - packet.len(),
            opens: segment.syn() && !segment.ack(),
            bulk: if is_urgent {
                0
            } else {
                segment.payload().len()
            },
        })
    }
}

#[inline]
fn shows_hole(segment: &TcpPacket<&[u8]>) -> bool {
    let first = segment.selective_ack_ranges().ok().and_then(|it| it[0]);
    // A block that lies before it reports a copy (RFC 2883).
    first.is_some_and(|(start, _)| TcpSeqNumber(start as i32) > segment.ack_number())
}

pub(crate) struct Taken<B>(pub B);

impl<B: AsRef<[u8]>> phy::RxToken for Taken<B> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0.as_ref())
    }
}

#[test]
fn a_syn_with_a_tiny_mss_is_for_no_connection() {
    let syn = |mss: u16| {
        let ip = [
            0x45, 0, 0, 44, 0, 0, 0, 0, 64, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 10,
        ];
        let tcp = [
            1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0x60, 0x02, 9, 9, 0, 0, 0, 0, 2, 4,
        ];
        Segment::of(&[&[2; 12][..], &[8, 0], &ip, &tcp, &mss.to_be_bytes()].concat())
    };
    assert!(syn(LEAST_MSS).is_some_and(|it| it.opens) && syn(LEAST_MSS - 1).is_none());
}
