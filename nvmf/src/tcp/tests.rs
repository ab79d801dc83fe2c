extern crate std;

use std::vec::Vec;
use std::{format, vec};

use super::*;

const HEADER: u8 = 1;
const DATA: u8 = 2;

/// Laid out by hand, apart from the builders in `pdu`.
fn pdu(kind: u8, digests: u8, fields: &[u8], data: &[u8], padding: usize) -> Vec<u8> {
    let digests = digests
        & if data.is_empty() {
            HEADER
        } else {
            HEADER | DATA
        };
    let size = |bit| if digests & bit != 0 { 4 } else { 0 };
    let start = 8 + fields.len() + size(HEADER) + padding;
    let offset = if data.is_empty() { 0 } else { start };
    let mut bytes = vec![kind, digests, 8 + fields.len() as u8, offset as u8];
    bytes.extend(((start + data.len() + size(DATA)) as u32).to_le_bytes());
    bytes.extend(fields);
    bytes.extend(&Digest::of(&bytes)[..size(HEADER)]);
    bytes.resize(start, 0);
    [&bytes, data, &Digest::of(data)[..size(DATA)]].concat()
}

fn request(digests: u8) -> Vec<u8> {
    let mut fields = [0; 120];
    fields[3] = digests;
    pdu(0, 0, &fields, &[], 0)
}

fn capsule(digests: u8, id: u8, data: &[u8], padding: usize) -> Vec<u8> {
    let mut command = [0; 64];
    command[2] = id;
    pdu(4, digests, &command, data, padding)
}

fn data(digests: u8, (id, tag): (u8, u8), offset: u32, bytes: &[u8]) -> Vec<u8> {
    let length = (bytes.len() as u32).to_le_bytes();
    let fields = [[id, 0, tag, 0], offset.to_le_bytes(), length, [0; 4]];
    pdu(6, digests, fields.as_flattened(), bytes, 0)
}

/// What a queue of two slots makes of a stream, in which each command is asked for 12 bytes.
#[derive(Debug, Default, PartialEq)]
struct Reading {
    steps: Vec<std::string::String>,
    bytes: Vec<(u16, u32, u8)>,
    termination: Option<Vec<u8>>,
}

fn read<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Reading {
    let (mut receiver, mut reading) = (Receiver::default(), Reading::default());
    receiver.deepen(2);
    for mut piece in pieces {
        loop {
            match receiver.next(&mut piece) {
                Ok(None) => break,
                Err(why) => {
                    reading.termination = Some(receiver.termination(why).to_vec());
                    return reading;
                }
                Ok(Some(
                    Received::CapsuleData {
                        slot,
                        offset,
                        bytes,
                    }
                    | Received::Data {
                        slot,
                        offset,
                        bytes,
                    },
                )) => (reading.bytes).extend((offset..).zip(bytes).map(|(at, &it)| (slot, at, it))),
                Ok(Some(Received::Command { .. })) => {}
                Ok(Some(step)) => {
                    reading.steps.push(format!("{step:?}"));
                    match step {
                        Received::Capsule { slot, .. } => _ = receiver.ask_for_data(slot, 12),
                        Received::Transfer { slot, .. } => receiver.release(slot),
                        Received::Farewell => return reading,
                        _ => {}
                    }
                }
            }
        }
    }
    reading
}

fn conversation(digests: u8) -> Vec<u8> {
    [
        request(digests),
        capsule(digests, 7, b"in capsule", 8),
        capsule(digests, 8, &[], 0),
        data(digests, (8, 1), 0, b"abcd"),
        data(digests, (7, 0), 0, b"twelve bytes"),
        data(digests, (8, 1), 4, b"efghijkl"),
    ]
    .concat()
}

#[test]
fn the_digest_is_crc32c() {
    // RFC 3720, B.4.
    assert_eq!(Digest::of(&[0; 32]), [0xaa, 0x36, 0x91, 0x8a]);
}

#[test]
fn a_stream_means_the_same_wherever_it_is_cut() {
    for digests in 0..4 {
        let stream = conversation(digests);
        let whole = read([&*stream]);
        let expected = [
            "Initialised",
            "Capsule { slot: 0, data_bytes: 10, is_intact: true }",
            "Capsule { slot: 1, data_bytes: 0, is_intact: true }",
            "Transfer { slot: 0, is_intact: true }",
            "Transfer { slot: 1, is_intact: true }",
        ];
        assert_eq!(whole.steps, expected);
        let bytes: Vec<u8> = whole.bytes.iter().map(|it| it.2).collect();
        assert_eq!(bytes, b"in capsuleabcdtwelve bytesefghijkl");
        assert_eq!(whole.bytes.last(), Some(&(1, 11, b'l')));
        for cut in 1..stream.len() {
            assert_eq!(read(stream.chunks(cut)), whole, "pieces of {cut}");
            assert_eq!(read([&stream[..cut], &stream[cut..]]), whole, "{cut}");
        }
    }
}

#[test]
fn with_digests_no_damage_goes_unseen() {
    let stream = conversation(HEADER | DATA);
    let whole = read([&*stream]);
    let padding = 128 + 76..128 + 84;
    for at in (128..stream.len()).filter(|at| !padding.contains(at)) {
        let mut damaged = stream.clone();
        damaged[at] ^= 0x10;
        let reading = read([&*damaged]);
        let is_seen = reading.termination.is_some() || reading.steps != whole.steps;
        assert!(is_seen, "byte {at}");
    }
}

#[test]
fn each_bad_pdu_gets_its_termination() {
    let with = |mut pdu: Vec<u8>, at: usize, value| {
        pdu[at] = value;
        pdu
    };
    let (plain, four) = (capsule(0, 7, &[], 0), capsule(0, 7, b"four", 0));
    let asked = [request(0), plain.clone()].concat();
    let full = [asked.clone(), plain.clone()].concat();
    let piece = |name, offset, size| data(0, name, offset, &vec![0; size]);
    let bad_digest = with(capsule(HEADER, 7, &[], 0), 20, 1);
    let sent_digest = u32::from_le_bytes(*bad_digest.last_chunk().unwrap());
    let cases = [
        (vec![], b"MPA ID Req Frame".to_vec(), 1, 0),
        (vec![], plain.clone(), 2, 0),
        (vec![], with(request(0), 2, 127), 1, 2),
        (vec![], with(request(0), 4, 129), 1, 4),
        (vec![], with(request(0), 8, 1), 6, 8),
        (vec![], with(request(0), 10, 32), 1, 10),
        (request(0), request(0), 2, 0),
        (request(0), with(plain.clone(), 0, 5), 1, 0),
        (request(0), with(plain.clone(), 2, 73), 1, 2),
        (request(0), with(plain.clone(), 4, 71), 1, 4),
        (request(0), with(four.clone(), 3, 68), 1, 3),
        (request(0), with(four.clone(), 3, 73), 1, 3),
        (request(0), capsule(HEADER, 7, &[], 0), 1, 1),
        (request(0), capsule(0, 7, &[0; 8196], 0), 5, 0),
        (request(HEADER), plain.clone(), 1, 1),
        (request(HEADER), bad_digest, 3, sent_digest),
        (request(DATA), capsule(0, 7, b"eight...", 0), 1, 1),
        (full, plain, 2, 0),
        (asked.clone(), piece((7, 1), 0, 4), 1, 10),
        (asked.clone(), piece((7, 9), 0, 4), 1, 10),
        (asked.clone(), piece((8, 0), 0, 4), 1, 8),
        (asked.clone(), piece((7, 0), 0, 0), 1, 16),
        (asked.clone(), with(piece((7, 0), 0, 4), 16, 8), 1, 16),
        (asked.clone(), piece((7, 0), 4, 4), 4, 0),
        (asked.clone(), piece((7, 0), 0, 16), 4, 0),
        (asked, piece((7, 0), 0, (1 << 20) + 4), 5, 0),
    ];
    for (case, (before, culprit, status, detail)) in cases.into_iter().enumerate() {
        let sent = read([&*before, &*culprit]).termination;
        let sent = sent.unwrap_or_else(|| panic!("case {case} passed"));
        assert_eq!(sent[..8], [3, 0, 24, 0, sent.len() as u8, 0, 0, 0]);
        assert_eq!(sent[8..10], [status, 0], "case {case}");
        assert_eq!(sent[10..14], u32::to_le_bytes(detail), "case {case}");
        assert!(sent.len() >= 32 && culprit.starts_with(&sent[24..]));
    }
}

#[test]
fn data_is_padded_as_the_host_asks() {
    for (alignment, start) in [(0, 28), (3, 32), (4, 40), (31, 128)] {
        let settings = Settings {
            header_digest: true,
            data_digest: true,
            alignment,
        };
        let fields = [7, 0, 0, 0, 0, 2, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0];
        let expected = pdu(7, HEADER | DATA, &fields, b"four", start - 28);
        assert_eq!(*settings.data(7, 512, 4, false), expected[..start]);
    }
}
