//! TCP's checksum (RFC 1071), eight bytes at a time. smoltcp's own takes two at a time.

use core::ops::Range;

const TCP: u8 = 6;
const CHECKSUM_OFFSET: usize = 16;
const IPV6_HEADER_SIZE: usize = 40;

/// Whether an IP packet holds a TCP segment with the right checksum.
#[inline]
pub(super) fn is_right(packet: &[u8]) -> bool {
    sum_of(packet).is_some_and(|(sum, _)| sum == u16::MAX)
}

/// Sets the checksum of the segment in an IP packet. Its field must be zero.
#[inline]
pub(super) fn fill(packet: &mut [u8]) {
    if let Some((sum, segment)) = sum_of(packet) {
        packet[segment][CHECKSUM_OFFSET..][..2].copy_from_slice(&(!sum).to_ne_bytes());
    }
}

/// Where an IP packet has its TCP segment.
pub(super) fn segment_in(packet: &[u8]) -> Option<Range<usize>> {
    Some(parts_of(packet)?.1)
}

/// Where it has its two addresses, and the segment.
#[inline(always)]
fn parts_of(packet: &[u8]) -> Option<(Range<usize>, Range<usize>)> {
    let header: &[u8; IPV6_HEADER_SIZE] = packet.first_chunk()?;
    let number = |at: usize| usize::from(u16::from_be_bytes([header[at], header[at + 1]]));
    let (protocol, addresses, place) = match header[0] >> 4 {
        4 => (
            header[9],
            12..20,
            usize::from(header[0] & 0xf) * 4..number(2),
        ),
        _ => (
            header[6],
            8..40,
            IPV6_HEADER_SIZE..IPV6_HEADER_SIZE + number(4),
        ),
    };
    let is_whole = place.end <= packet.len() && place.len() >= CHECKSUM_OFFSET + 2;
    (protocol == TCP && is_whole).then_some((addresses, place))
}

/// The sum over the segment and its pseudo-header, in the CPU's byte order, and where the segment is.
fn sum_of(packet: &[u8]) -> Option<(u16, Range<usize>)> {
    let (addresses, place) = parts_of(packet)?;
    let segment = &packet[place.clone()];
    let start = u64::from(u16::from(TCP).to_be()) + u64::from((segment.len() as u16).to_be());
    let sum = add(add(start, &packet[addresses]), segment);
    let sum = (sum >> 32) + (sum & 0xffff_ffff);
    let sum = (0..3).fold(sum, |sum, _| (sum >> 16) + (sum & 0xffff));
    Some((sum as u16, place))
}

/// In ones' complement, where a carry comes round to the lowest bit.
fn add(mut sum: u64, bytes: &[u8]) -> u64 {
    let mut add_words = |words: &[[u8; 8]]| {
        let mut carry = false;
        for word in words {
            (sum, carry) = sum.carrying_add(u64::from_ne_bytes(*word), carry);
        }
        (sum, carry) = sum.carrying_add(0, carry);
        sum += u64::from(carry);
    };
    let (words, rest) = bytes.as_chunks();
    let (blocks, words) = words.as_chunks::<16>();
    blocks.iter().for_each(|block| add_words(block));
    add_words(words);
    let last = (rest.iter().rev()).fold(0, |word, &byte| word << 8 | u64::from(byte));
    add_words(&[last.to_le_bytes()]);
    sum
}

#[test]
fn it_agrees_with_smoltcp_and_notices_any_one_bit() {
    use core::net::{Ipv4Addr, Ipv6Addr};
    use smoltcp::wire::{IpAddress, IpProtocol, IpRepr, TcpPacket};

    let mut rng = fastrand::Rng::with_seed(1);
    for length in 20..1600 {
        let is_v4 = rng.bool();
        let [from, to] = [(); 2].map(|()| match is_v4 {
            true => IpAddress::from(Ipv4Addr::from_bits(rng.u32(..))),
            false => Ipv6Addr::from_bits(rng.u128(..)).into(),
        });
        let header = IpRepr::new(from, to, IpProtocol::Tcp, length, 64);
        // Ones make the most carries.
        let (mut packet, start) = (alloc::vec![0xff; header.buffer_len()], header.header_len());
        if rng.bool() {
            rng.fill(&mut packet);
        }
        header.emit(&mut packet[..], &Default::default());
        packet[start + CHECKSUM_OFFSET..][..2].fill(0);
        fill(&mut packet);
        assert!(TcpPacket::new_unchecked(&packet[start..]).verify_checksum(&from, &to));
        assert!(is_right(&packet) && !is_right(&packet[..start + length - 1]));
        packet[start + rng.usize(..length)] ^= 1 << rng.u8(..8);
        assert!(!is_right(&packet));
    }
}
