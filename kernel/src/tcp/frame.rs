//! Sorts frames before smoltcp sees them, so that each goes straight to its own socket.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpPacket, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket,
};

/// The two ends of a connection. The peer comes first, so that one host's lie together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ends {
    pub peer: SocketAddrV4,
    pub local: SocketAddrV4,
}

/// What a frame claims to be. smoltcp checks it.
pub(super) enum Claim {
    Segment {
        ends: Ends,
        opens: bool,
        /// Its bytes of data, if it hints that more follow at once, or else zero.
        bulk: usize,
    },
    Arp {
        target: Ipv4Addr,
    },
}

impl Claim {
    pub fn of(frame: &[u8]) -> Option<Self> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let packet = match frame.ethertype() {
            EthernetProtocol::Arp => {
                let packet = ArpPacket::new_checked(frame.payload()).ok()?;
                let target = <[u8; 4]>::try_from(packet.target_protocol_addr())
                    .ok()?
                    .into();
                return Some(Self::Arp { target });
            }
            EthernetProtocol::Ipv4 => Ipv4Packet::new_checked(frame.payload()).ok()?,
            _ => return None,
        };
        let is_tcp = packet.next_header() == IpProtocol::Tcp && packet.frag_offset() == 0;
        let segment = TcpPacket::new_checked(packet.payload()).ok();
        segment.filter(|_| is_tcp).map(|segment| Self::Segment {
            ends: Ends {
                peer: SocketAddrV4::new(packet.src_addr(), segment.src_port()),
                local: SocketAddrV4::new(packet.dst_addr(), segment.dst_port()),
            },
            opens: segment.syn() && !segment.ack(),
            bulk: match segment.psh() || segment.syn() || segment.fin() || segment.rst() {
                true => 0,
                false => segment.payload().len(),
            },
        })
    }
}

pub(crate) struct Taken<B>(B);

impl<B: AsRef<[u8]>> phy::RxToken for Taken<B> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0.as_ref())
    }
}

/// A card that holds one frame, still in the real card's buffer, and the means to answer it.
pub(super) struct Single<'a, T>(Option<(&'a [u8], T)>);

impl<'a, T> Single<'a, T> {
    pub fn new(frame: &'a [u8], answer: T) -> Self {
        Self(Some((frame, answer)))
    }
}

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
        self.0.take().map(|(frame, answer)| (Taken(frame), answer))
    }

    fn transmit(&mut self, _: Instant) -> Option<T> {
        None
    }

    /// The interface has kept the real card's, and does not ask again.
    fn capabilities(&self) -> DeviceCapabilities {
        DeviceCapabilities::default()
    }
}

/// The card as the rest of the appliance sees it: without the frames of NVMe/TCP.
pub(crate) struct Rest<'a, C> {
    pub(super) frames: &'a mut VecDeque<Vec<u8>>,
    pub(super) card: &'a mut C,
}

impl<C: phy::Device> phy::Device for Rest<'_, C> {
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
