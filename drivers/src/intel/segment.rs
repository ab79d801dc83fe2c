//! Finds the TCP segment in a frame, for its checksum.

use core::ops::Range;

use smoltcp::wire::{IpAddress, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket, checksum};

pub(super) const TCP_CHECKSUM: usize = 16;

pub(super) struct Segment {
    /// Where in the frame the IP header starts.
    pub ip: usize,
    pub place: Range<usize>,
    /// The bytes of the TCP header.
    pub header_size: usize,
    addresses: [IpAddress; 2],
}

impl Segment {
    pub fn of(frame: &[u8]) -> Option<Self> {
        let (ip, kind) = match frame.get(12..18)? {
            [0x81, 0, _, _, kind @ ..] => (18, kind),
            kind => (14, &kind[..2]),
        };
        let (addresses, protocol, header_size, payload): ([IpAddress; 2], _, _, _) = match kind {
            [0x08, 0] => {
                let it = Ipv4Packet::new_checked(&frame[ip..]).ok();
                let it = it.filter(|it| it.frag_offset() == 0)?;
                let addresses = [it.src_addr(), it.dst_addr()].map(Into::into);
                let header_size = it.header_len().into();
                (addresses, it.next_header(), header_size, it.payload())
            }
            [0x86, 0xdd] => {
                let it = Ipv6Packet::new_checked(&frame[ip..]).ok()?;
                let addresses = [it.src_addr(), it.dst_addr()].map(Into::into);
                (addresses, it.next_header(), it.header_len(), it.payload())
            }
            _ => return None,
        };
        let tcp = TcpPacket::new_checked(payload).ok();
        let start = ip + header_size;
        Some(Self {
            ip,
            place: start..start + payload.len(),
            header_size: (tcp.filter(|_| protocol == IpProtocol::Tcp)?.header_len()).into(),
            addresses,
        })
    }

    pub fn is_ipv4(&self) -> bool {
        matches!(self.addresses[0], IpAddress::Ipv4(_))
    }

    /// The sum of the pseudo-header, if that gave this `length`.
    pub fn pseudo_header_sum(&self, length: usize) -> u16 {
        let [from, to] = &self.addresses;
        checksum::pseudo_header(from, to, IpProtocol::Tcp, length as u32)
    }

    pub fn has_right_checksum(&self, frame: &[u8]) -> bool {
        let [from, to] = &self.addresses;
        TcpPacket::new_unchecked(&frame[self.place.clone()]).verify_checksum(from, to)
    }
}
