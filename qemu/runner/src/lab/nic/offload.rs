//! What a card does between a guest's frames and the wire's (virtio 1.2, section 5.1.6).

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use erdma::smoltcp::wire::{IpAddress, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket, checksum};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const CSUM: u64 = 1;
const GUEST_CSUM: u64 = 1 << 1;
const GUEST_TSO: u64 = 0b11 << 7;
const HOST_TSO: u64 = 0b11 << 11;
pub(super) const FEATURES: u64 = CSUM | GUEST_CSUM | GUEST_TSO | HOST_TSO;

const NEEDS_CSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const TCP_CHECKSUM: u16 = 16;

/// `virtio_net_hdr`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub flags: u8,
    pub gso_type: u8,
    pub header_length: u16,
    pub gso_size: u16,
    pub checksum_start: u16,
    pub checksum_offset: u16,
    pub buffers: u16,
}

/// One direction of a TCP connection: where it comes from, and where it goes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Flow([(IpAddress, u16); 2]);

impl Flow {
    pub fn of(frame: &[u8]) -> Option<Self> {
        Some(Segment::of(frame)?.flow)
    }

    pub fn reversed(self) -> Self {
        Self([self.0[1], self.0[0]])
    }
}

/// Where a frame has the parts of a TCP segment.
struct Segment {
    flow: Flow,
    ip: usize,
    tcp: usize,
    payload: Range<usize>,
}

impl Segment {
    fn of(frame: &[u8]) -> Option<Self> {
        let ip = if *frame.get(12..14)? == [0x81, 0] {
            18
        } else {
            14
        };
        let (protocol, from, to, start, length) = match frame.get(ip - 2..ip)? {
            [0x08, 0] => {
                let it = Ipv4Packet::new_checked(&frame[ip..]).ok();
                let it = it.filter(|it| !it.more_frags() && it.frag_offset() == 0)?;
                let (from, to) = (it.src_addr().into(), it.dst_addr().into());
                (
                    it.next_header(),
                    from,
                    to,
                    it.header_len().into(),
                    it.payload().len(),
                )
            }
            [0x86, 0xdd] => {
                let it = Ipv6Packet::new_checked(&frame[ip..]).ok()?;
                let (from, to) = (it.src_addr().into(), it.dst_addr().into());
                (
                    it.next_header(),
                    from,
                    to,
                    it.header_len(),
                    it.payload().len(),
                )
            }
            _ => return None,
        };
        let tcp = ip + start;
        let packet = TcpPacket::new_checked(&frame[tcp..][..length]).ok();
        let packet = packet.filter(|_| protocol == IpProtocol::Tcp)?;
        Some(Self {
            flow: Flow([(from, packet.src_port()), (to, packet.dst_port())]),
            ip,
            tcp,
            payload: tcp + usize::from(packet.header_len())..tcp + length,
        })
    }

    fn packet<'a>(&self, frame: &'a [u8]) -> TcpPacket<&'a [u8]> {
        TcpPacket::new_unchecked(&frame[self.tcp..self.payload.end])
    }

    fn addresses(&self) -> [IpAddress; 2] {
        self.flow.0.map(|it| it.0)
    }

    fn is_sound(&self, frame: &[u8]) -> bool {
        let [from, to] = self.addresses();
        self.packet(frame).verify_checksum(&from, &to)
    }

    fn gso_type(&self) -> u8 {
        match self.addresses()[0] {
            IpAddress::Ipv4(_) => GSO_TCPV4,
            IpAddress::Ipv6(_) => GSO_TCPV6,
        }
    }

    /// Makes the IP header of a `frame` with these headers agree with its length.
    fn resize<'a>(&self, frame: &'a mut [u8]) -> TcpPacket<&'a mut [u8]> {
        let length = frame.len();
        if self.gso_type() == GSO_TCPV4 {
            let mut packet = Ipv4Packet::new_unchecked(&mut frame[self.ip..]);
            packet.set_total_len((length - self.ip) as u16);
            packet.fill_checksum();
        } else {
            Ipv6Packet::new_unchecked(&mut frame[self.ip..])
                .set_payload_len((length - self.tcp) as u16);
        }
        TcpPacket::new_unchecked(&mut frame[self.tcp..])
    }
}

/// The frames that one of the guest's becomes. It fails on what a real card would garble.
pub(super) fn to_wire(header: Header, mut frame: Vec<u8>) -> Result<Vec<Vec<u8>>> {
    if header.flags & NEEDS_CSUM != 0 {
        let covered = frame
            .get_mut(header.checksum_start.into()..)
            .unwrap_or_default();
        let sum = !checksum::data(covered);
        let field = covered
            .get_mut(header.checksum_offset.into()..)
            .and_then(|it| it.first_chunk_mut());
        *field.context("a checksum is outside its frame")? = if sum == 0 {
            [0xff; 2]
        } else {
            sum.to_be_bytes()
        };
    }
    if header.gso_type == 0 {
        return Ok(vec![frame]);
    }
    let whole = Segment::of(&frame).context("a frame to segment holds no TCP")?;
    ensure!(
        header.gso_type == whole.gso_type() && header.gso_size > 0 && whole.is_sound(&frame),
        "a frame to segment has a wrong type, size or sum of its pseudo-header"
    );
    let (size, [from, to]) = (usize::from(header.gso_size), whole.addresses());
    let payload = &frame[whole.payload.clone()];
    let pieces = payload
        .chunks(size)
        .zip((0..).step_by(size))
        .map(|(piece, offset)| {
            let mut frame = [&frame[..whole.payload.start], piece].concat();
            let mut packet = whole.resize(&mut frame);
            packet.set_seq_number(packet.seq_number() + offset);
            if offset + piece.len() < payload.len() {
                packet.set_psh(false);
                packet.set_fin(false);
            }
            packet.fill_checksum(&from, &to);
            frame
        });
    Ok(pieces.collect())
}

/// What a guest with these `features` gets of some frames: each run of a connection's segments as one.
pub(super) fn from_wire<'a>(
    frames: impl Iterator<Item = &'a [u8]>,
    features: u64,
) -> Vec<(Header, Vec<u8>)> {
    let checked =
        |frame| Segment::of(frame).filter(|it| features & GUEST_CSUM != 0 && it.is_sound(frame));
    let mut frames = frames.map(|frame| (frame, checked(frame))).peekable();
    let mut all = Vec::new();
    while let Some((frame, segment)) = frames.next() {
        let (mut header, mut joined) = (Header::default(), frame.to_vec());
        if let Some(first) = segment {
            header.flags = DATA_VALID;
            while let Some((next, Some(part))) = frames.next_if(|(next, part)| {
                features & GUEST_TSO == GUEST_TSO
                    && part
                        .as_ref()
                        .is_some_and(|it| follows((&joined, &first), (next, it)))
            }) {
                joined.extend(&next[part.payload.clone()]);
                header = join(&mut joined, &first, part.packet(next).psh());
            }
        }
        all.push((header, joined));
    }
    all
}

/// Whether the `next` segment only continues the data of the `joined` ones, which began with `first`.
fn follows((joined, first): (&[u8], &Segment), (next, part): (&[u8], &Segment)) -> bool {
    const ACK: u8 = 0x10;
    const PSH: u8 = 0x08;
    const FLAGS: usize = 13;
    let (ours, theirs) = (
        TcpPacket::new_unchecked(&joined[first.tcp..]),
        part.packet(next),
    );
    let (size, length) = (first.payload.len(), ours.payload().len());
    (first.flow, first.payload.start) == (part.flow, part.payload.start)
        && joined[..first.ip] == next[..part.ip]
        && (1..=size).contains(&part.payload.len())
        && length.is_multiple_of(size)
        && joined.len() - first.ip + part.payload.len() <= u16::MAX.into()
        && (joined[first.tcp + FLAGS], next[part.tcp + FLAGS] & !PSH) == (ACK, ACK)
        && ours.seq_number() + length == theirs.seq_number()
        && (ours.ack_number(), ours.window_len(), ours.options())
            == (theirs.ack_number(), theirs.window_len(), theirs.options())
}

/// Mends the headers of a frame that has grown, and gives the card's.
fn join(joined: &mut [u8], first: &Segment, is_pushed: bool) -> Header {
    let ([from, to], length) = (first.addresses(), (joined.len() - first.tcp) as u32);
    let mut packet = first.resize(joined);
    packet.set_psh(is_pushed);
    packet.set_checksum(checksum::pseudo_header(&from, &to, IpProtocol::Tcp, length));
    Header {
        flags: NEEDS_CSUM,
        gso_type: first.gso_type(),
        header_length: first.payload.start as u16,
        gso_size: first.payload.len() as u16,
        checksum_start: first.tcp as u16,
        checksum_offset: TCP_CHECKSUM,
        buffers: 0,
    }
}

#[cfg(test)]
mod tests {
    use erdma::smoltcp::wire::IpRepr;

    use super::*;

    #[test]
    fn joining_undoes_segmenting_but_not_across_a_gap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (address, kind) in [("192.0.2.1", [8, 0]), ("2001:db8::1", [0x86, 0xdd])] {
            let address: IpAddress = address.parse().unwrap();
            let ip = IpRepr::new(address, address, IpProtocol::Tcp, 5020, 64);
            let mut packet = Vec::from_iter((0..ip.buffer_len()).map(|_| rng.u8(..)));
            ip.emit(&mut packet[..], &Default::default());
            packet[ip.header_len() + 12..][..2].copy_from_slice(&[0x50, 0x18]);
            let mut whole = [&[2; 12][..], &kind, &packet].concat();
            let mut first = Segment::of(&whole).unwrap();
            first.payload.end = first.payload.start + 1000;
            let header = join(&mut whole, &first, true);

            let mut pieces = to_wire(header, whole.clone()).unwrap();
            assert_eq!(pieces.len(), 5);
            let arrive = |pieces: &[Vec<u8>], features| {
                from_wire(pieces.iter().map(Vec::as_slice), features)
            };
            let [(again, joined)] = &arrive(&pieces, FEATURES)[..] else {
                panic!("not joined")
            };
            assert_eq!((again.as_bytes(), joined), (header.as_bytes(), &whole));
            assert_eq!(arrive(&pieces, GUEST_CSUM).len(), 5);
            pieces[2][99] ^= 1;
            let flags = Vec::from_iter(arrive(&pieces, FEATURES).iter().map(|it| it.0.flags));
            assert_eq!(flags, [NEEDS_CSUM, 0, NEEDS_CSUM]);

            whole[first.tcp + 16] ^= 1;
            assert!(to_wire(header, whole).is_err());
        }
    }
}
