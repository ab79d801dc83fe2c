//! Looks at each frame on its way into smoltcp.
//!
//! That gives the manager two things that smoltcp lacks: a socket for every SYN, however many
//! come at once, and the sequence numbers, which the adapter must be told.

use core::net::SocketAddrV4;
use smoltcp::phy::{self, DeviceCapabilities, Medium, PacketMeta};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket};

/// The two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ends {
    pub local: SocketAddrV4,
    pub peer: SocketAddrV4,
}

/// What an incoming TCP segment claims. It counts only once smoltcp has acted on it.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub ends: Ends,
    /// Whether it asks for a new connection.
    pub opens: bool,
    pub sequence: u32,
    pub acknowledged: u32,
}

impl Segment {
    pub fn parse(medium: Medium, frame: &[u8]) -> Option<Self> {
        let packet = match medium == Medium::Ethernet {
            true => ipv4_payload(frame)?,
            false => frame,
        };
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        if ip.version() != 4 || ip.next_header() != IpProtocol::Tcp || ip.frag_offset() != 0 {
            return None;
        }
        let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
        Some(Self {
            ends: Ends {
                local: SocketAddrV4::new(ip.dst_addr(), tcp.dst_port()),
                peer: SocketAddrV4::new(ip.src_addr(), tcp.src_port()),
            },
            opens: tcp.syn() && !tcp.ack(),
            sequence: tcp.seq_number().0 as u32,
            acknowledged: tcp.ack_number().0 as u32,
        })
    }
}

pub(super) fn ipv4_payload(frame: &[u8]) -> Option<&[u8]> {
    let ethernet = EthernetFrame::new_checked(frame).ok()?;
    (ethernet.ethertype() == EthernetProtocol::Ipv4).then(|| ethernet.payload())
}

/// A network card that holds one frame, already received, and the means to answer it.
pub(super) struct OneFrame<'f, T> {
    pub tokens: Option<(Received<'f>, T)>,
    pub capabilities: &'f DeviceCapabilities,
}

pub(super) struct Received<'f>(pub &'f [u8], pub PacketMeta);

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, consume: F) -> R {
        consume(self.0)
    }

    fn meta(&self) -> PacketMeta {
        self.1
    }
}

impl<'f, T: phy::TxToken> phy::Device for OneFrame<'f, T> {
    type RxToken<'a>
        = Received<'f>
    where
        Self: 'a;
    type TxToken<'a>
        = T
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Received<'f>, T)> {
        self.tokens.take()
    }

    fn transmit(&mut self, _: Instant) -> Option<T> {
        None
    }

    fn capabilities(&self) -> DeviceCapabilities {
        self.capabilities.clone()
    }
}
