//! The descriptors of a frame that is sent, and what they leave to the card (82576, sections 7.2.2.2,
//! 7.2.2.3 and 7.2.4; 82574, sections 7.2.10, 7.2.11 and 7.3).

use core::num::NonZeroU16;

use super::models::Family;
use super::ring::Descriptor;
use super::segment::{Segment, TCP_CHECKSUM};

// All of these are in a descriptor's second word.
pub(super) const END_OF_PACKET: u64 = 1 << 24;
const INSERT_FCS: u64 = 1 << 25;
pub(super) const REPORT_STATUS: u64 = 1 << 27;
const EXTENDED: u64 = 1 << 29;
pub(super) const DONE: u64 = 1 << 32;
const INSERT_IP_SUM: u64 = 1 << 40;
const INSERT_TCP_SUM: u64 = 1 << 41;
const MSS_SHIFT: u32 = 48;
const HEADER_SIZE_SHIFT: u32 = 40;

mod igb {
    pub const CONTEXT: u64 = 2 << 20;
    pub const CONTEXT_IPV4: u64 = 1 << 10;
    pub const CONTEXT_TCP: u64 = 1 << 11;
    pub const MAC_SIZE_SHIFT: u32 = 9;
    pub const DATA: u64 = 3 << 20;
    pub const SEGMENT: u64 = 1 << 31;
    pub const PAYLOAD_SHIFT: u32 = 46;
}

mod e1000e {
    pub const CONTEXT_TCP: u64 = 1 << 24;
    pub const CONTEXT_IPV4: u64 = 1 << 25;
    pub const DATA: u64 = 1 << 20;
    pub const SEGMENT: u64 = 1 << 26;
}

const IPV4_LENGTH: usize = 2;
const IPV4_CHECKSUM: usize = 10;
const IPV6_LENGTH: usize = 4;

/// What the data descriptors of a frame of `length` bytes have in common, if it is sent as it is.
pub(super) fn plain(family: Family, length: usize) -> u64 {
    match family {
        Family::Igb => EXTENDED | INSERT_FCS | igb::DATA | (length as u64) << igb::PAYLOAD_SHIFT,
        Family::E1000e => EXTENDED | INSERT_FCS | e1000e::DATA,
    }
}

/// Leaves a frame's TCP checksum to the card, and its cutting into pieces of `mss`. Gives its
/// context descriptor, and what its data descriptors have in common.
///
/// Each frame has a context of its own, since the 82574's queues share one (section 7.2.6).
pub(super) fn offload(
    family: Family,
    frame: &mut [u8],
    mss: Option<NonZeroU16>,
) -> Option<(Descriptor, u64)> {
    let segment = Segment::of(frame)?;
    let (ip, tcp, is_ipv4) = (segment.ip, segment.place.start, segment.is_ipv4());
    let (is_cut, headers) = (mss.is_some(), tcp + segment.header_size);
    let payload = if is_cut {
        frame.len() - headers
    } else {
        frame.len()
    };

    // A card that cuts a frame adds each piece's length to these fields.
    let mut put = |at: usize, value: u16| frame[at..][..2].copy_from_slice(&value.to_be_bytes());
    let length = if is_cut { 0 } else { segment.place.len() };
    put(tcp + TCP_CHECKSUM, segment.pseudo_header_sum(length));
    match is_ipv4 {
        _ if !is_cut => {}
        true => [IPV4_LENGTH, IPV4_CHECKSUM]
            .into_iter()
            .for_each(|it| put(ip + it, 0)),
        false => put(ip + IPV6_LENGTH, 0),
    }

    let only = |condition: bool, bits: u64| if condition { bits } else { 0 };
    let sums = INSERT_TCP_SUM | only(is_cut && is_ipv4, INSERT_IP_SUM);
    let mss = u64::from(mss.map_or(0, NonZeroU16::get)) << MSS_SHIFT;
    Some(match family {
        Family::Igb => {
            let sizes = ((tcp - ip) | ip << igb::MAC_SIZE_SHIFT) as u64;
            let kind = igb::CONTEXT | igb::CONTEXT_TCP | only(is_ipv4, igb::CONTEXT_IPV4);
            let cutting = mss | (segment.header_size as u64) << HEADER_SIZE_SHIFT;
            let data = plain(family, payload) | sums | only(is_cut, igb::SEGMENT);
            ([sizes, EXTENDED | kind | only(is_cut, cutting)], data)
        }
        Family::E1000e => {
            // Where each sum starts, where it is put, and where it ends. Zero is the frame's end.
            let span = |start: usize, at: usize, last: usize| (start | at << 8 | last << 16) as u64;
            let ip_span = span(ip, ip + IPV4_CHECKSUM, if is_ipv4 { tcp - 1 } else { 0 });
            let spans = ip_span | span(tcp, tcp + TCP_CHECKSUM, 0) << 32;
            let kind = e1000e::CONTEXT_TCP | only(is_ipv4, e1000e::CONTEXT_IPV4);
            let sizes = mss | (headers as u64) << HEADER_SIZE_SHIFT | payload as u64;
            let context = EXTENDED | kind | only(is_cut, e1000e::SEGMENT | sizes);
            let data = plain(family, payload) | sums | only(is_cut, e1000e::SEGMENT);
            ([spans, context], data)
        }
    })
}
