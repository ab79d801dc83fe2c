//! InfiniBand's connection management messages, as the IP addressing annex uses them.
//!
//! Each is a management datagram of 256 bytes. Numbers are big-endian.

use crate::cm::ingress::Ends;
use crate::{Error, Result};
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::ops::Range;

pub(super) const SIZE: usize = 256;
pub(super) type Bytes = [u8; SIZE];

pub(super) const MAX_REQUEST_DATA: usize = REQUEST.private_data.end - REQUEST.private_data.start;

/// The base version, the class, the class's version, and the method "send".
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];
const TRANSACTION: Range<usize> = 8..16;
const ATTRIBUTE: Range<usize> = 16..18;
/// The offsets below count from here.
const HEADER_SIZE: usize = 24;
const SENDER: Range<usize> = 0..4;
const RECEIVER: Range<usize> = 4..8;

mod attribute {
    pub const REQUEST: u64 = 0x10;
    pub const WAIT: u64 = 0x11;
    pub const REJECT: u64 = 0x12;
    pub const REPLY: u64 = 0x13;
    pub const READY: u64 = 0x14;
    pub const DISCONNECT: u64 = 0x15;
    pub const DISCONNECTED: u64 = 0x16;
}

/// Where a request or a reply has the fields of an [`Offer`].
struct OfferLayout {
    guid: Range<usize>,
    qpn: Range<usize>,
    psn: Range<usize>,
    reads_served: usize,
    reads_issued: usize,
    private_data: Range<usize>,
}

const REQUEST: OfferLayout = OfferLayout {
    guid: 16..24,
    qpn: 32..35,
    psn: 44..47,
    reads_served: 35,
    reads_issued: 39,
    private_data: 176..232,
};
const REPLY: OfferLayout = OfferLayout {
    guid: 28..36,
    qpn: 12..15,
    psn: 20..23,
    reads_served: 24,
    reads_issued: 25,
    private_data: 36..232,
};

mod request {
    use core::ops::Range;

    /// The port space, and then the port.
    pub const SERVICE: Range<usize> = 8..16;
    pub const TCP_PORT_SPACE: u64 = 0x0106;
    /// A time-out in bits 7:3, and the kind of transport in bits 2:1, where 0 is reliable.
    pub const TRANSPORT: usize = 43;
    pub const RETRIES: usize = 47;
    pub const PARTITION: Range<usize> = 48..50;
    pub const MTU: usize = 50;
    pub const MESSAGE_RETRIES: usize = 51;
    pub const LIDS: Range<usize> = 52..56;
    pub const SENDER_GID: Range<usize> = 56..72;
    pub const RECEIVER_GID: Range<usize> = 72..88;
    pub const RATE: usize = 91;
    pub const TRAFFIC_CLASS: usize = 92;
    pub const HOP_LIMIT: usize = 93;
    pub const ACK_TIMEOUT: usize = 95;
    /// The annex's own version, and then IP's in the top four bits.
    pub const VERSIONS: Range<usize> = 140..142;
    pub const IPV4: u64 = 0x0040;
    pub const SENDER_PORT: Range<usize> = 142..144;
    pub const SENDER_IP: Range<usize> = 156..160;
    pub const RECEIVER_IP: Range<usize> = 172..176;
}

const REPLY_RETRIES: usize = 27;
/// In a wait or a rejection, bits 7:6 say what it is about.
const ABOUT: usize = 8;
const WAIT_TIME: usize = 9;
const REJECT_DETAIL_LENGTH: usize = 9;
const REJECT_REASON: Range<usize> = 10..12;
const REJECT_GUID: Range<usize> = 12..20;
const REJECT_DATA: Range<usize> = 84..232;
const DISCONNECT_QPN: Range<usize> = 8..11;

// Times are 4.096 µs times two to the power of these: about 4 s, 17 s and half a second.
const ANSWER_TIME: u8 = 20;
const CALLER_TIME: u8 = 22;
const ACK_TIME: u8 = 17;
/// The most that three bits hold. For a receiver that is not ready, it means for ever.
const PACKET_RETRIES: u8 = 7;
const MESSAGE_RETRIES: u8 = 15;
const MTU_1024: u8 = 3;
const RATE_10_GBIT: u8 = 3;

/// Why a connection is refused.
pub(super) mod reason {
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const UNSUPPORTED: u16 = 5;
    pub const UNKNOWN_CONNECTION: u16 = 6;
    pub const NO_LISTENER: u16 = 8;
    pub const WRONG_TRANSPORT: u16 = 9;
    pub const STALE: u16 = 10;
    pub const WRONG_ADDRESS: u16 = 12;
    /// The caller's choice.
    pub const CONSUMER: u16 = 28;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum About {
    Request = 0,
    Reply = 1,
    Other = 2,
}

/// One side's QP, as a request or a reply describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Offer {
    pub guid: u64,
    pub qpn: u32,
    /// The sequence number that the QP expects of the first packet that it receives.
    pub psn: u32,
    pub reads_served: u8,
    pub reads_issued: u8,
    /// On the wire it is padded with zeros, and its length is lost.
    pub private_data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Body {
    /// `ends` is as the sender sees them.
    Request {
        ends: Ends,
        traffic_class: u8,
        offer: Offer,
    },
    /// A request that cannot be served, and why.
    BadRequest(u16),
    /// The answer will take a while.
    Wait(About),
    Reject {
        about: About,
        reason: u16,
        guid: u64,
        private_data: Vec<u8>,
    },
    Reply(Offer),
    Ready,
    /// With the number of the receiver's QP.
    Disconnect(u32),
    Disconnected,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message {
    /// An answer repeats that of its question.
    pub transaction: u64,
    /// Each side's name for the connection, or zero if it is not known.
    pub sender: u32,
    pub receiver: u32,
    pub body: Body,
}

fn get(bytes: &[u8], field: Range<usize>) -> u64 {
    (bytes[field].iter()).fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn put(bytes: &mut [u8], field: Range<usize>, value: impl Into<u64>) {
    let value = value.into().to_be_bytes();
    let low = &value[value.len() - field.len()..];
    bytes[field].copy_from_slice(low);
}

fn put_data(bytes: &mut [u8], field: Range<usize>, data: &[u8]) -> Result<()> {
    Error::check_limit("bytes of private data", data.len(), field.len())?;
    bytes[field][..data.len()].copy_from_slice(data);
    Ok(())
}

impl Offer {
    fn parse(body: &[u8], layout: OfferLayout) -> Self {
        Self {
            guid: get(body, layout.guid),
            qpn: get(body, layout.qpn) as u32,
            psn: get(body, layout.psn) as u32,
            reads_served: body[layout.reads_served],
            reads_issued: body[layout.reads_issued],
            private_data: body[layout.private_data].into(),
        }
    }

    fn emit(&self, body: &mut [u8], layout: OfferLayout) -> Result<()> {
        put(body, layout.guid, self.guid);
        put(body, layout.qpn, self.qpn);
        put(body, layout.psn, self.psn);
        body[layout.reads_served] = self.reads_served;
        body[layout.reads_issued] = self.reads_issued;
        put_data(body, layout.private_data, &self.private_data)
    }
}

fn parse_request(body: &[u8]) -> Body {
    use request::*;
    let service = get(body, SERVICE);
    let address = |ip, port| SocketAddrV4::new(Ipv4Addr::from_bits(get(body, ip) as u32), port);
    match () {
        () if service >> 16 != TCP_PORT_SPACE => Body::BadRequest(reason::NO_LISTENER),
        () if body[TRANSPORT] & 0b110 != 0 => Body::BadRequest(reason::WRONG_TRANSPORT),
        () if get(body, VERSIONS) & !0xf != IPV4 => Body::BadRequest(reason::UNSUPPORTED),
        () => Body::Request {
            ends: Ends {
                local: address(SENDER_IP, get(body, SENDER_PORT) as u16),
                peer: address(RECEIVER_IP, service as u16),
            },
            traffic_class: body[TRAFFIC_CLASS],
            offer: Offer::parse(body, REQUEST),
        },
    }
}

fn emit_request(body: &mut [u8], Ends { local, peer }: Ends, traffic_class: u8) {
    use request::*;
    put(body, SERVICE, TCP_PORT_SPACE << 16 | u64::from(peer.port()));
    body[TRANSPORT] = ANSWER_TIME << 3;
    body[RETRIES] = ANSWER_TIME << 3 | PACKET_RETRIES;
    body[PARTITION].fill(0xff);
    body[MTU] = MTU_1024 << 4 | PACKET_RETRIES;
    body[request::MESSAGE_RETRIES] = self::MESSAGE_RETRIES << 4;
    body[LIDS].fill(0xff);
    body[SENDER_GID].copy_from_slice(&local.ip().to_ipv6_mapped().octets());
    body[RECEIVER_GID].copy_from_slice(&peer.ip().to_ipv6_mapped().octets());
    body[RATE] = RATE_10_GBIT;
    body[TRAFFIC_CLASS] = traffic_class;
    body[HOP_LIMIT] = 64;
    body[ACK_TIMEOUT] = ACK_TIME << 3;
    put(body, VERSIONS, IPV4);
    put(body, SENDER_PORT, local.port());
    put(body, SENDER_IP, local.ip().to_bits());
    put(body, RECEIVER_IP, peer.ip().to_bits());
}

impl Message {
    /// Gives `None` for a datagram that calls for no answer.
    pub fn parse(bytes: &Bytes) -> Option<Self> {
        let body = bytes
            .starts_with(&PREAMBLE)
            .then(|| &bytes[HEADER_SIZE..])?;
        let about = match body[ABOUT] >> 6 {
            0 => About::Request,
            1 => About::Reply,
            _ => About::Other,
        };
        let attribute = get(bytes, ATTRIBUTE);
        let is_first = attribute == attribute::REQUEST;
        Some(Self {
            transaction: get(bytes, TRANSACTION),
            sender: get(body, SENDER) as u32,
            receiver: if is_first {
                0
            } else {
                get(body, RECEIVER) as u32
            },
            body: match attribute {
                attribute::REQUEST => parse_request(body),
                attribute::WAIT => Body::Wait(about),
                attribute::REJECT => Body::Reject {
                    about,
                    reason: get(body, REJECT_REASON) as u16,
                    guid: get(body, REJECT_GUID),
                    private_data: body[REJECT_DATA].into(),
                },
                attribute::REPLY => Body::Reply(Offer::parse(body, REPLY)),
                attribute::READY => Body::Ready,
                attribute::DISCONNECT => Body::Disconnect(get(body, DISCONNECT_QPN) as u32),
                attribute::DISCONNECTED => Body::Disconnected,
                _ => return None,
            },
        })
    }

    /// Fails if the private data does not fit.
    pub fn emit(&self) -> Result<Bytes> {
        let mut bytes = [0; SIZE];
        let (header, body) = bytes.split_at_mut(HEADER_SIZE);
        put(body, SENDER, self.sender);
        put(body, RECEIVER, self.receiver);
        let attribute = match &self.body {
            Body::Request {
                ends,
                traffic_class,
                offer,
            } => {
                emit_request(body, *ends, *traffic_class);
                offer.emit(body, REQUEST)?;
                attribute::REQUEST
            }
            Body::BadRequest(_) => return Err(Error::Invalid("a bad request is never sent")),
            Body::Wait(about) => {
                (body[ABOUT], body[WAIT_TIME]) = ((*about as u8) << 6, CALLER_TIME << 3);
                attribute::WAIT
            }
            Body::Reject {
                about,
                reason,
                guid,
                private_data,
            } => {
                body[ABOUT] = (*about as u8) << 6;
                put(body, REJECT_REASON, *reason);
                // The receiver of this one finds the connection by the sender's GUID and name.
                if *reason == reason::TIMEOUT {
                    body[REJECT_DETAIL_LENGTH] = (REJECT_GUID.len() as u8) << 1;
                    put(body, REJECT_GUID, *guid);
                }
                put_data(body, REJECT_DATA, private_data)?;
                attribute::REJECT
            }
            Body::Reply(offer) => {
                body[REPLY_RETRIES] = PACKET_RETRIES << 5;
                offer.emit(body, REPLY)?;
                attribute::REPLY
            }
            Body::Ready => attribute::READY,
            Body::Disconnect(qpn) => {
                put(body, DISCONNECT_QPN, *qpn);
                attribute::DISCONNECT
            }
            Body::Disconnected => attribute::DISCONNECTED,
        };
        header[..PREAMBLE.len()].copy_from_slice(&PREAMBLE);
        put(header, TRANSACTION, self.transaction);
        put(header, ATTRIBUTE, attribute);
        Ok(bytes)
    }

    /// An answer from a side that has no such connection.
    pub fn answer(&self, body: Body) -> Self {
        Self {
            transaction: self.transaction,
            sender: self.receiver,
            receiver: self.sender,
            body,
        }
    }
}

impl Body {
    pub fn rejection(about: About, reason: u16) -> Self {
        Self::Reject {
            about,
            reason,
            guid: 0,
            private_data: Vec::new(),
        }
    }
}
