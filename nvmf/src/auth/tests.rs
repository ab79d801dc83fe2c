//! Known answers come from Python's `hmac` and `pow`, with the primes derived from the formula in
//! RFC 7919.

use alloc::format;
use alloc::vec;
use alloc::vec::Vec;

use base64ct::{Base64, Encoding};

use super::message::Refusal;
use super::*;

/// The bytes from 0 to 31, transformed with SHA-384.
const HOST_KEY: &str = "DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
/// The bytes from 100 to 147.
const CONTROLLER_KEY: &str =
    "DHHC-1:00:ZGVmZ2hpamtsbW5vcHFyc3R1dnd4eXp7fH1+f4CBgoOEhYaHiImKi4yNjo+QkZKTvGwQfg==:";

/// The host's response, and the CRC-32 of our Challenge and Success1 messages.
#[rustfmt::skip]
const KNOWN: [(Hash, Group, &str, [u32; 2]); 6] = [
    (Hash::Sha256, Group::None, "r7QaBV+yKR9rI7dcCyoOzfA7cOyCQ1Wwagu5kVHLqoo=", [0xa7d6be17, 0x93f79bb3]),
    (Hash::Sha384, Group::Ffdhe2048, "YKS2KkecO0/4ncBSV81gVmuY5AYZG4GH+hckw3X+4Lu+XruAwB/K+qFGQ5jg3T1C", [0xc1613f48, 0x1d04e136]),
    (Hash::Sha512, Group::Ffdhe3072, "RXDLN2LwIyD8Ik/E7ydYoC7VwLOU11oOOuTrz7QLVDcYTPLQZ6oIWKAMtH2eEMa+iePK4iS2lOsIwrqLKOSQxA==", [0x74637cd8, 0xa0eed57f]),
    (Hash::Sha256, Group::Ffdhe4096, "QL0YY+6VByU5xYNbGoEVp20sIyJt21Y2GeRsyeLrBQc=", [0x8319c619, 0xadb3638c]),
    (Hash::Sha384, Group::Ffdhe6144, "9hGlrXbME6rA1JP78lqSrEVXwRrtVGr9Ot1fDEw7cf2Ce18h13ayE/JF2s0g2JgI", [0xd0cbd464, 0x51c7a03a]),
    (Hash::Sha512, Group::Ffdhe8192, "h7/XHaqkQ1FxsPgHof7+HFdUAQqIMyDbSiLbWs0LWtHDy+n5r7836zvVpFC4eW8bAs9BFv8EBkRcnokUdjBbDw==", [0x82340ffd, 0x083f05c1]),
];

fn predictable(bytes: &mut [u8]) -> bool {
    let length = bytes.len();
    (bytes.iter_mut().enumerate()).for_each(|(index, byte)| *byte = (index * 37 + length) as u8);
    true
}

fn negotiate() -> Vec<u8> {
    let mut message = vec![0, 0, 0, 0, 0x34, 0x12, 0, 1, 1, 0, 3, 6, 1, 2, 3];
    message.resize(42, 0);
    message.extend(0..6);
    message.resize(72, 0);
    message
}

fn reply(response: &str, public_value: &[u8]) -> Vec<u8> {
    let response = Base64::decode_vec(response).unwrap();
    [
        &[1, 2, 0, 0, 0x34, 0x12, response.len() as u8, 0, 1, 0][..],
        &(public_value.len() as u16).to_le_bytes(),
        &[9, 0, 0, 0],
        &response,
        &vec![0xc2; response.len()],
        public_value,
    ]
    .concat()
}

fn start(hash: Hash, group: Group, message: &[u8], random: Random) -> Exchange {
    let parties = Parties {
        host: crate::KnownHost {
            nqn: "nqn.host".into(),
            keys: [Key::parse(HOST_KEY, KeyKind::Chap).unwrap()].into(),
            tls_keys: Vec::new(),
            controller_key: Key::parse(CONTROLLER_KEY, KeyKind::Chap).ok(),
            hash,
            dh_group: group,
        },
        subsystem_nqn: "nqn.subsystem".into(),
    };
    Exchange::start(parties, message, random)
}

fn answer(exchange: &mut Exchange) -> Vec<u8> {
    while exchange.is_computing() {
        exchange.work();
    }
    exchange.fetch(4096).unwrap()
}

fn challenged(hash: Hash, group: Group) -> Exchange {
    let mut exchange = start(hash, group, &negotiate(), predictable);
    answer(&mut exchange);
    exchange
}

#[test]
fn every_hash_and_group_gives_the_known_messages() {
    for (hash, group, response, checksums) in KNOWN {
        let mut exchange = start(hash, group, &negotiate(), predictable);
        let challenge = answer(&mut exchange);
        exchange.take(&reply(response, &vec![0x77; group.length()]));
        let success = answer(&mut exchange);
        let messages = [challenge, success];
        assert_eq!(
            messages.map(|m| crc32fast::hash(&m)),
            checksums,
            "{group:?}"
        );
        assert_eq!(exchange.verdict(), None);
        exchange.take(&[1, 4, 0, 0, 0x34, 0x12]);
        assert_eq!(exchange.verdict(), Some(Ok(())));
    }
}

#[test]
fn a_reply_that_is_cut_short_or_has_a_signed_bit_flipped_never_passes() {
    let (hash, group, response, _) = KNOWN[0];
    let good = reply(response, &[]);
    let cut = (0..good.len()).map(|length| good[..length].to_vec());
    let signed = [0, 1, 4, 5, 6, 10, 11].into_iter().chain(16..48);
    let flipped = signed.map(|index| {
        let mut message = good.clone();
        message[index] ^= 1 << (index % 8);
        message
    });
    for message in cut.chain(flipped) {
        let mut exchange = challenged(hash, group);
        exchange.take(&message);
        // Nor does a second try.
        exchange.take(&good);
        assert_eq!(answer(&mut exchange)[..2], [0, 0xf1], "{message:?}");
    }
}

#[test]
fn public_values_that_fix_the_shared_secret_are_refused() {
    let (hash, group, response, _) = KNOWN[1];
    let digits = group.parameters().0;
    let byte = |index: usize| u8::from_str_radix(&digits[2 * index..][..2], 16).unwrap();
    let prime: Vec<u8> = (0..256).map(byte).collect();
    let ending = |start: &[u8], last: u8| [&start[..255], &[last]].concat();
    let (zero, one) = (vec![0; 256], ending(&[0; 256], 1));
    for value in [zero, one, ending(&prime, 0xfe), prime, vec![0xff; 256]] {
        let mut exchange = challenged(hash, group);
        exchange.take(&reply(response, &value));
        assert_eq!(exchange.verdict(), Some(Err(Refusal::Payload)));
    }
}

#[test]
fn our_own_challenge_is_not_signed() {
    let (hash, group, response, _) = KNOWN[0];
    let mut message = reply(response, &[]);
    predictable(&mut message[48..80]);
    let mut exchange = challenged(hash, group);
    exchange.take(&message);
    assert_eq!(exchange.verdict(), Some(Err(Refusal::Payload)));
}

#[test]
fn each_unusable_offer_gets_its_reason() {
    for (index, value, reason) in [
        (8, 2, 2),
        (6, 1, 3),
        (10, 2, 4),
        (11, 1, 5),
        (7, 2, 6),
        (10, 31, 6),
        (1, 2, 7),
    ] {
        let mut message = negotiate();
        message[index] = value;
        let mut exchange = start(Hash::Sha512, Group::Ffdhe2048, &message, predictable);
        assert_eq!(
            answer(&mut exchange),
            [0, 0xf1, 0, 0, 0x34, 0x12, 1, reason]
        );
    }
}

#[test]
fn there_is_no_challenge_without_random_numbers() {
    let exchange = start(Hash::Sha256, Group::None, &negotiate(), |_| false);
    assert_eq!(exchange.verdict(), Some(Err(Refusal::NoRandomness)));
}

#[test]
fn a_key_prints_as_it_was_read_and_only_when_asked() {
    for text in [HOST_KEY, CONTROLLER_KEY] {
        let key = Key::parse(text, KeyKind::Chap).unwrap();
        assert_eq!((&*key.reveal(), &*format!("{key:?}")), (text, "Key(..)"));
    }
}

#[test]
fn each_damage_to_a_key_is_named() {
    for (from, to, error) in [
        ("DHHC-1", "DHHC-2", KeyFault::Form),
        (":02:", ":02", KeyFault::Form),
        (":02:", ":04:", KeyFault::Transformation),
        ("AAEC", "AA?C", KeyFault::Encoding),
        ("AAEC", "", KeyFault::Length),
        ("AAEC", "AAED", KeyFault::Checksum),
    ] {
        assert_eq!(
            Key::parse(&HOST_KEY.replace(from, to), KeyKind::Chap),
            Err(KeyError(KeyKind::Chap, error))
        );
    }
}
