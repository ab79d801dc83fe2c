//! What QEMU's cards cannot judge: they ignore a context's offsets, and never damage a frame.
#![allow(unsafe_code)]

use alloc::vec;
use alloc::vec::Vec;

use dma::Registers;
use fastrand::Rng;
use smoltcp::phy::{Device, PacketMeta, TxToken};
use smoltcp::time::Instant;
use smoltcp::wire::{IpAddress, IpProtocol, IpRepr, TcpPacket, checksum};

use super::fake::{Fake, fuzz_receive, take_all};
use super::models::Family;
use super::receive::{DONE, END_OF_PACKET, LENGTH_SHIFT, SUM_CHECKED, SUM_WRONG};
use super::registers::*;
use super::ring::{Descriptor, SLOT_SIZE};
use super::{Error, Model, Port};

const DEVICES: [u16; 2] = [0x10c9, 0x10d3];

/// A connection, which frames its payloads as a stack would.
struct Flow {
    tag: &'static [u8],
    addresses: [IpAddress; 2],
    header_size: usize,
}

impl Flow {
    fn new(rng: &mut Rng) -> Self {
        let is_v4 = rng.bool();
        Self {
            tag: &[0x81, 0, 0, 5][..4 * rng.usize(..2)],
            addresses: [(); 2].map(|()| match is_v4 {
                true => IpAddress::Ipv4(rng.u32(..).into()),
                false => IpAddress::Ipv6(rng.u128(..).into()),
            }),
            header_size: 4 * rng.usize(5..=15),
        }
    }

    fn frame(&self, payload: &[u8]) -> Vec<u8> {
        let [from, to] = self.addresses;
        let mut segment = [&vec![1; self.header_size], payload].concat();
        let mut tcp = TcpPacket::new_unchecked(&mut segment);
        tcp.set_header_len(self.header_size as u8);
        tcp.fill_checksum(&from, &to);
        let ip = IpRepr::new(from, to, IpProtocol::Tcp, segment.len(), 64);
        let mut header = vec![0; ip.header_len()];
        ip.emit(&mut header[..], &Default::default());
        let kind = match from {
            IpAddress::Ipv4(_) => [8, 0],
            IpAddress::Ipv6(_) => [0x86, 0xdd],
        };
        [&[2; 12], self.tag, &kind, &header, &segment].concat()
    }
}

fn payload(rng: &mut Rng, longest: usize) -> Vec<u8> {
    let mut bytes = vec![0; 1 + (rng.usize(..longest) >> rng.u8(..8))];
    rng.fill(&mut bytes);
    bytes
}

fn bits(word: u64, first: u32, count: u32) -> usize {
    (word >> first & ((1 << count) - 1)) as usize
}

/// Takes a frame's descriptors, and gives what goes on the wire. It knows only what they say, and
/// leaves sequence numbers and IP's ids alone.
fn transmit(fake: &Fake, family: Family, queue: usize) -> Option<Vec<Vec<u8>>> {
    let [offsets, context]: Descriptor = fake.with_next(queue, |it| *it)?;
    let (mut frame, mut data) = (Vec::new(), 0);
    while bits(data, 24, 1) == 0 {
        let next = fake.with_next(queue, |[address, word]| {
            let start = core::ptr::with_exposed_provenance(*address as usize);
            // SAFETY: the driver has lent these bytes.
            frame.extend(unsafe { core::slice::from_raw_parts::<u8>(start, bits(*word, 0, 16)) });
            data = *word;
            *word |= (bits(data, 27, 1) as u64) << 32;
        });
        next.expect("a frame is announced whole");
    }
    let (ip, tcp, headers, is_v4, is_cut, payload);
    if family == Family::Igb {
        assert_eq!([context, data].map(|it| bits(it, 20, 4)), [2, 3]);
        assert_eq!(bits(context, 11, 2), 1, "it is TCP");
        ip = bits(offsets, 9, 7);
        tcp = ip + bits(offsets, 0, 9);
        headers = tcp + bits(context, 40, 8);
        (is_v4, is_cut) = (bits(context, 10, 1) == 1, bits(data, 31, 1) == 1);
        payload = bits(data, 46, 18);
        assert!(is_cut || payload == frame.len());
    } else {
        assert_eq!([context, data].map(|it| bits(it, 20, 4)), [0, 1]);
        assert_eq!(bits(context, 24, 1), 1, "it is TCP");
        (ip, tcp, headers) = (
            bits(offsets, 0, 8),
            bits(offsets, 32, 8),
            bits(context, 40, 8),
        );
        (is_v4, is_cut) = (bits(context, 25, 1) == 1, bits(data, 26, 1) == 1);
        payload = bits(context, 0, 20);
        assert_eq!(bits(context, 26, 1), bits(data, 26, 1));
        assert_eq!(bits(offsets, 40, 24), tcp + 16);
        assert!(!is_v4 || bits(offsets, 8, 24) == (ip + 10) | (tcp - 1) << 8);
    }
    let put = |frame: &mut [u8], at: usize, value: u16| {
        frame[at..][..2].copy_from_slice(&value.to_be_bytes());
    };
    let finish = |mut frame: Vec<u8>| {
        let length = if is_cut { frame.len() - tcp } else { 0 };
        if is_cut {
            let (at, rest) = if is_v4 { (2, tcp - ip) } else { (4, 0) };
            assert_eq!(frame[ip + at..][..2], [0, 0]);
            put(&mut frame, ip + at, (length + rest) as u16);
        }
        let sums = [(ip + 10, ip..tcp, 0), (tcp + 16, tcp..frame.len(), length)];
        for (bit, (at, span, length)) in (40..).zip(sums) {
            let sum = checksum::combine(&[checksum::data(&frame[span]), length as u16]);
            if bits(data, bit, 1) == 1 {
                put(&mut frame, at, !sum);
            }
        }
        frame
    };
    if !is_cut {
        return Some(vec![finish(frame)]);
    }
    assert_eq!(headers + payload, frame.len());
    let pieces = frame[headers..].chunks(bits(context, 48, 16));
    Some(Vec::from_iter(
        pieces.map(|it| finish([&frame[..headers], it].concat())),
    ))
}

#[test]
fn what_is_left_to_the_card_comes_out_as_a_stack_would_send_it() {
    for device in DEVICES {
        let ((fake, mut card), mut rng) = (Fake::card(device), Rng::with_seed(1));
        let (family, queue) = (card.port().family(), card.transmit.ring.registers);
        let mut expected = alloc::collections::VecDeque::new();
        for _ in 0..2000 {
            let Some(mut room) = card.transmit(Instant::ZERO) else {
                // The ring is full, so the card catches up with some of it.
                card.flush();
                for frames in expected.drain(..rng.usize(1..=expected.len())) {
                    assert!(transmit(&fake, family, queue) == Some(frames));
                }
                continue;
            };
            let (flow, bytes) = (Flow::new(&mut rng), payload(&mut rng, 65_400));
            let (frame, mss) = (flow.frame(&bytes), rng.u16(536..9000));
            let mut meta = PacketMeta::default();
            if bytes.len() > mss.into() {
                meta.segmentation_offload_size = mss.try_into().ok();
            }
            room.set_meta(meta);
            room.consume(frame.len(), |room| room.copy_from_slice(&frame));
            expected.push_back(Vec::from_iter(
                bytes.chunks(mss.into()).map(|it| flow.frame(it)),
            ));
        }
    }
}

#[test]
fn frames_arrive_whole_round_the_ring_and_damaged_ones_empty() {
    const RECEIVE_ERROR: u64 = 1 << 31;
    for device in DEVICES {
        let ((fake, mut card), mut rng) = (Fake::card(device), Rng::with_seed(2));
        let queue = card.receive.ring.registers;
        for _ in 0..3000 {
            let mut frame = Flow::new(&mut rng).frame(&payload(&mut rng, 20_000));
            let verdicts = [0, SUM_CHECKED, SUM_CHECKED | SUM_WRONG, RECEIVE_ERROR];
            let verdict = rng.choice(verdicts).unwrap();
            let is_damaged = verdict != SUM_CHECKED && rng.bool();
            *frame.last_mut().unwrap() ^= u8::from(is_damaged);
            let mut arrived = Vec::new();
            for (index, piece) in frame.chunks(SLOT_SIZE).enumerate() {
                let is_last = (index + 1) * SLOT_SIZE >= frame.len();
                let end = if is_last { END_OF_PACKET | verdict } else { 0 };
                let status = DONE | end | (piece.len() as u64) << LENGTH_SHIFT;
                fake.fill(queue, piece, status).unwrap();
                arrived.extend(take_all(&mut card));
            }
            arrived.retain(|it| !it.is_empty());
            let is_sound = !is_damaged && verdict != RECEIVE_ERROR && frame.len() <= 16 << 10;
            assert!(arrived == Vec::from_iter(is_sound.then_some(frame)));
            assert!(!card.frame_waiting());
        }
    }
}

#[test]
fn no_descriptor_breaks_the_driver() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = Flow::new(&mut rng).frame(&payload(&mut rng, 4000));
        let status = [3, rng.u8(..), 0, 0, bytes.len() as u8, rng.u8(..8)];
        bytes[rng.usize(12..50)] = rng.u8(..);
        fuzz_receive(&[&status[..], &bytes].concat());
    }
}

#[test]
fn a_card_that_does_not_answer_is_refused_and_keeps_its_memory() {
    let model = Model::of((0x8086, DEVICES[0])).unwrap();
    assert_eq!(
        Port::reset(Fake::default(), model).err(),
        Some(Error::NoMac)
    );

    let (fake, card) = Fake::card(DEVICES[0]);
    let lent = fake.heap.frames_in_use();
    fake.set(STATUS.0, u32::MAX);
    assert!(!card.link_is_up());
    drop(card);
    assert_eq!(fake.heap.frames_in_use(), lent);
}

#[test]
fn a_phy_that_the_card_s_firmware_holds_is_left_alone() {
    let (fake, card) = Fake::card(DEVICES[0]);
    assert!(fake.read32(MDIC.0) & MDIC_WRITE != 0);
    assert_eq!(
        [igb::SW_FW_SYNC, igb::SWSM].map(|it| fake.read32(it.0)),
        [0, 0]
    );

    fake.set(MDIC.0, 0);
    fake.set(igb::SW_FW_SYNC.0, igb::SW_PHY[0] << 16);
    assert!(card.port().negotiate().is_err());
    assert_eq!([MDIC, igb::SWSM].map(|it| fake.read32(it.0)), [0, 0]);
}
