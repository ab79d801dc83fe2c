//! The header before each frame, and the checksums that it speaks of (section 5.1.6).

use core::num::NonZeroU16;
use core::ops::Range;

use super::super::{Buffer, Transport};
use super::Features;

const SHORT_SIZE: usize = 10;
/// With `num_buffers` at its end.
pub(super) const SIZE: usize = 12;

const NEEDS_CSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;

const TCP: u8 = 6;
const TCP_HEADER_SIZE: usize = 20;
const TCP_CHECKSUM: usize = 16;

/// How a queue's requests hold the header.
#[derive(Clone, Copy, Debug)]
pub(super) struct Framing {
    pub size: usize,
    /// Whether it needs a descriptor of its own.
    is_split: bool,
}

impl Framing {
    pub fn of(transport: &Transport, merges: bool) -> Self {
        let has = |it| Features::of(transport).contains(it);
        let is_short = transport.is_legacy() && !has(Features::MRG_RXBUF);
        Self {
            size: if is_short { SHORT_SIZE } else { SIZE },
            is_split: transport.is_legacy() && !merges && !has(Features::ANY_LAYOUT),
        }
    }

    pub fn descriptors(self) -> u16 {
        1 + u16::from(self.is_split)
    }

    /// The chain for `length` bytes at `address`, which start with the header.
    #[inline]
    pub fn chain(
        self,
        address: u64,
        length: usize,
        buffer: impl Fn(u64, u32) -> Buffer,
    ) -> impl Iterator<Item = Buffer> {
        let first = if self.is_split { self.size } else { length };
        let rest = (self.is_split).then(|| buffer(address + first as u64, (length - first) as u32));
        [buffer(address, first as u32)].into_iter().chain(rest)
    }
}

/// Where a frame has a TCP segment.
struct Segment {
    place: Range<usize>,
    addresses: Range<usize>,
    gso_type: u8,
}

impl Segment {
    #[inline]
    fn of(frame: &[u8]) -> Option<Self> {
        let ip = if *frame.get(12..14)? == [0x81, 0] {
            18
        } else {
            14
        };
        let (kind, header) = frame.get(ip - 2..)?.split_first_chunk::<2>()?;
        let header: &[u8; 40] = header.first_chunk()?;
        let number = |at: usize| usize::from(u16::from_be_bytes([header[at], header[at + 1]]));
        let (place, addresses, gso_type) = match kind {
            [0x08, 0] if header[9] == TCP && number(6) & 0x3fff == 0 => (
                usize::from(header[0] & 0xf) * 4..number(2),
                12..20,
                GSO_TCPV4,
            ),
            [0x86, 0xdd] if header[6] == TCP => (40..40 + number(4), 8..40, GSO_TCPV6),
            _ => return None,
        };
        let [place, addresses] = [place, addresses].map(|it| ip + it.start..ip + it.end);
        (place.len() >= TCP_HEADER_SIZE && place.end <= frame.len()).then_some(Self {
            place,
            addresses,
            gso_type,
        })
    }

    #[inline]
    fn pseudo_header_sum(&self, frame: &[u8]) -> u16 {
        let start = u32::from(TCP) + self.place.len() as u32;
        sum(start, &frame[self.addresses.clone()])
    }
}

/// RFC 1071, for a frame's bytes at most.
#[inline]
fn sum(start: u32, bytes: &[u8]) -> u16 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|it| u32::from(u16::from_be_bytes(*it)));
    let last = rest.first().map_or(0, |&it| u32::from(it) << 8);
    let sum = start + last + words.sum::<u32>();
    (0..2).fold(sum, |sum, _| (sum >> 16) + (sum & 0xffff)) as u16
}

/// The header that leaves a frame's TCP checksum to the card, and its cutting into pieces of `mss`.
#[inline]
pub(super) fn offload(frame: &mut [u8], mss: Option<NonZeroU16>) -> [u8; SIZE] {
    let mut header = [0; SIZE];
    let Some(segment) = Segment::of(frame) else {
        return header;
    };
    let (start, sum) = (segment.place.start, segment.pseudo_header_sum(frame));
    frame[start + TCP_CHECKSUM..][..2].copy_from_slice(&sum.to_be_bytes());
    let mut put =
        |at: usize, value: usize| header[at..][..2].copy_from_slice(&(value as u16).to_le_bytes());
    put(6, start);
    put(8, TCP_CHECKSUM);
    if let Some(mss) = mss {
        put(2, start + usize::from(frame[start + 12] >> 4) * 4);
        put(4, mss.get().into());
        header[1] = segment.gso_type;
    }
    header[0] = NEEDS_CSUM;
    header
}

/// For a card that may check sums: whether the frame is fit for a stack that checks all but TCP's.
#[inline]
pub(super) fn accept(header: &[u8; SIZE], frame: &mut [u8]) -> bool {
    if header[0] & (NEEDS_CSUM | DATA_VALID) == DATA_VALID {
        return true;
    }
    match (header[0] & NEEDS_CSUM != 0, Segment::of(frame)) {
        // It has crossed no wire, or the card has checked each of its parts.
        (true, Some(_)) | (false, None) => true,
        (false, Some(it)) => sum(it.pseudo_header_sum(frame).into(), &frame[it.place]) == u16::MAX,
        (true, None) => complete(header, frame).is_some(),
    }
}

#[cold]
fn complete(header: &[u8; SIZE], frame: &mut [u8]) -> Option<()> {
    let [start, offset] =
        [6, 8].map(|at| usize::from(u16::from_le_bytes([header[at], header[at + 1]])));
    let covered = frame.get_mut(start..)?;
    // To UDP, zero means that there is none.
    let checksum = NonZeroU16::new(!sum(0, covered)).map_or(u16::MAX, NonZeroU16::get);
    *covered.get_mut(offset..)?.first_chunk_mut()? = checksum.to_be_bytes();
    Some(())
}

/// How many buffers the frame has, if the card merges them.
pub(super) fn buffers(header: &[u8; SIZE]) -> usize {
    u16::from_le_bytes([header[SIZE - 2], header[SIZE - 1]]).into()
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use smoltcp::wire::{IpAddress, IpProtocol, IpRepr, TcpPacket};

    use super::*;

    #[test]
    fn a_sum_that_is_left_to_the_card_completes_to_the_right_one() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in 20..300 {
            let is_v4 = rng.bool();
            let [from, to] = [(); 2].map(|()| match is_v4 {
                true => IpAddress::Ipv4(rng.u32(..).into()),
                false => IpAddress::Ipv6(rng.u128(..).into()),
            });
            let ip = IpRepr::new(from, to, IpProtocol::Tcp, length, 64);
            let mut packet = Vec::from_iter((0..ip.buffer_len()).map(|_| rng.u8(..)));
            ip.emit(&mut packet[..], &Default::default());
            let tag = &[0x81, 0, 0, 5][..4 * rng.usize(..2)];
            let kind = if is_v4 { [8, 0] } else { [0x86, 0xdd] };
            let mut frame = [&[0; 12], tag, &kind, &packet].concat();
            let start = frame.len() - length;

            let header = offload(&mut frame, None);
            complete(&header, &mut frame).unwrap();
            assert!(TcpPacket::new_unchecked(&frame[start..]).verify_checksum(&from, &to));
            assert!(accept(&[0; SIZE], &mut frame));
            frame[start + rng.usize(..length)] ^= 1 << rng.u8(..8);
            assert!(!accept(&[0; SIZE], &mut frame));

            // Nothing that a card or a host sends can panic it.
            frame[rng.usize(12..start)] = rng.u8(..);
            frame.truncate(rng.usize(..=frame.len()));
            accept(
                &core::array::from_fn(|it| rng.u8(..) >> (it % 2 * 7)),
                &mut frame,
            );
        }
    }
}
