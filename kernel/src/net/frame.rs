//! Looks into a frame just far enough to tell which connection it is for. smoltcp checks the rest.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket};

/// A connection's 4-tuple. The peer comes first, so that one host's lie together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ends {
    pub peer: SocketAddrV4,
    pub local: SocketAddrV4,
}

impl Ends {
    /// It sorts before all connections from `peer`.
    pub fn first_of(peer: Ipv4Addr) -> Self {
        let local = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0);
        Self {
            peer: SocketAddrV4::new(peer, 0),
            local,
        }
    }
}

/// What a frame with a TCP segment claims.
pub(crate) struct Segment {
    pub ends: Ends,
    /// The MAC address that it came from.
    pub last_hop: [u8; 6],
    /// Whether it is a first SYN.
    pub opens: bool,
    /// Its bytes of data, if it hints that more follow at once, or else zero.
    pub bulk: usize,
}

impl Segment {
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        if frame.ethertype() != EthernetProtocol::Ipv4 || !frame.src_addr().is_unicast() {
            return None;
        }
        let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
        if packet.next_header() != IpProtocol::Tcp || packet.frag_offset() != 0 {
            return None;
        }
        let segment = TcpPacket::new_checked(packet.payload()).ok()?;
        let is_urgent = segment.psh() || segment.syn() || segment.fin() || segment.rst();
        Some(Self {
            ends: Ends {
                peer: SocketAddrV4::new(packet.src_addr(), segment.src_port()),
                local: SocketAddrV4::new(packet.dst_addr(), segment.dst_port()),
            },
            last_hop: frame.src_addr().0,
            opens: segment.syn() && !segment.ack(),
            bulk: if is_urgent {
                0
            } else {
                segment.payload().len()
            },
        })
    }
}

pub(crate) struct Taken<B>(pub B);

impl<B: AsRef<[u8]>> phy::RxToken for Taken<B> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0.as_ref())
    }
}

/// The card as the control core's own stack sees it: without the frames of NVMe/TCP.
pub(super) struct Filtered<'a, C> {
    pub frames: &'a mut VecDeque<Vec<u8>>,
    pub card: &'a mut C,
}

impl<C: phy::Device> phy::Device for Filtered<'_, C> {
    type RxToken<'b>
        = Taken<Vec<u8>>
    where
        Self: 'b;
    type TxToken<'b>
        = C::TxToken<'b>
    where
        Self: 'b;

    fn receive(&mut self, now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        self.frames.front()?;
        let answer = self.card.transmit(now)?;
        Some((Taken(self.frames.pop_front()?), answer))
    }

    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        self.card.transmit(now)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        self.card.capabilities()
    }
}
