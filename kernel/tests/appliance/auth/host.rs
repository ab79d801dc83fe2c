//! The host's side of DH-HMAC-CHAP.

use base64ct::{Base64, Encoding};
use hmac::{Hmac, KeyInit, Mac};
use num_bigint::BigUint;
use sha2::{Digest, Sha256, Sha384, Sha512};

use crate::harness::*;

pub const CHALLENGE: [u8; 2] = [1, 1];
const REPLY: [u8; 2] = [1, 2];
const SUCCESS1: [u8; 2] = [1, 3];
pub const SUCCESS2: [u8; 2] = [1, 4];
const FAILURE1: [u8; 2] = [0, 0xf1];
const FAILURE2: [u8; 2] = [0, 0xf0];
/// No reason of the target's: its proof was wrong.
pub const REFUSED_BY_HOST: u8 = 0;

const TRANSACTION: [u8; 2] = [0x34, 0x12];
const SEQUENCE: [u8; 4] = [9, 8, 7, 6];
const SECURITY_PROTOCOL: u32 = 0xe901_0100;

/// By id, from 1: the bits of each group of RFC 7919, and the offset that makes its prime safe.
const GROUPS: [(u32, u32); 5] = [
    (2048, 560_316),
    (3072, 2_625_351),
    (4096, 5_736_041),
    (6144, 15_705_020),
    (8192, 10_965_728),
];

/// 2^b - 2^(b-64) + (floor(2^(b-130) e) + offset) 2^64 - 1
fn prime((bits, offset): (u32, u32)) -> BigUint {
    const GUARD: u32 = 64;
    let power = |exponent: u32| BigUint::from(1_u8) << exponent;
    let (mut e, mut term, mut index) = (BigUint::ZERO, power(bits - 130 + GUARD), 0_u32);
    while term != BigUint::ZERO {
        index += 1;
        e += &term;
        term /= index;
    }
    power(bits) - power(bits - 64) + (((e >> GUARD) + offset) << 64) - 1_u8
}

fn digest(hash: u8, bytes: &[u8]) -> Vec<u8> {
    match hash {
        1 => Sha256::digest(bytes).to_vec(),
        2 => Sha384::digest(bytes).to_vec(),
        _ => Sha512::digest(bytes).to_vec(),
    }
}

fn hmac(hash: u8, key: &[u8], message: &[u8]) -> Vec<u8> {
    fn with<M: Mac + KeyInit>(key: &[u8], message: &[u8]) -> Vec<u8> {
        let mac = M::new_from_slice(key).unwrap().chain_update(message);
        mac.finalize().into_bytes().to_vec()
    }
    match hash {
        1 => with::<Hmac<Sha256>>(key, message),
        2 => with::<Hmac<Sha384>>(key, message),
        _ => with::<Hmac<Sha512>>(key, message),
    }
}

pub fn message(kind: [u8; 2], body: &[u8]) -> Vec<u8> {
    [&kind[..], &[0, 0], &TRANSACTION, body].concat()
}

/// Offers every hash and group, as Linux does.
pub fn negotiate() -> Vec<u8> {
    let mut body = [0; 66];
    body[..9].copy_from_slice(&[0, 1, 1, 0, 3, 6, 1, 2, 3]);
    body[36..42].copy_from_slice(&[0, 1, 2, 3, 4, 5]);
    message([0, 0], &body)
}

pub fn send(message: &[u8]) -> Request {
    let request = Request::fabrics(0x05).dword::<10>(SECURITY_PROTOCOL);
    request.dword::<11>(message.len() as u32).send(message)
}

pub fn receive_into(length: usize) -> Request {
    let request = Request::fabrics(0x06).dword::<10>(SECURITY_PROTOCOL);
    request.dword::<11>(length as u32).receive(length)
}

pub fn receive() -> Request {
    receive_into(4096)
}

/// The reason, if it is a Failure1.
fn expect(kind: [u8; 2], received: &[u8]) -> Result<(), u8> {
    assert_eq!(received[4..6], TRANSACTION);
    if received[..2] == FAILURE1 {
        return Err(received[7]);
    }
    assert_eq!(received[..2], kind);
    Ok(())
}

#[derive(Clone)]
pub struct Key {
    pub secret: Vec<u8>,
    transformation: u8,
}

impl Key {
    /// Seeds go through every length and transformation.
    fn new(seed: u8) -> Self {
        Self {
            secret: pattern(seed.into(), 32 + 16 * usize::from(seed % 3)),
            transformation: seed % 4,
        }
    }

    pub fn text(&self) -> String {
        let checksum = crc32fast::hash(&self.secret).to_le_bytes();
        let encoded = Base64::encode_string(&[&self.secret[..], &checksum].concat());
        format!("DHHC-1:0{}:{encoded}:", self.transformation)
    }

    fn of(&self, nqn: &str) -> Vec<u8> {
        let label = format!("{nqn}NVMe-over-Fabrics");
        match self.transformation {
            0 => self.secret.clone(),
            hash => hmac(hash, &self.secret, label.as_bytes()),
        }
    }
}

/// A host, with the ids of the hash and the group that it is configured for.
#[derive(Clone)]
pub struct Identity {
    pub nqn: String,
    pub key: Key,
    pub controller_key: Option<Key>,
    pub hash: u8,
    pub group: u8,
}

/// A Reply message, and the proof that it asks for in return.
pub struct Answer {
    pub reply: Vec<u8>,
    expected: Option<Vec<u8>>,
}

impl Answer {
    pub fn judge(&self, received: &[u8]) -> Result<(), u8> {
        expect(SUCCESS1, received)?;
        let proof = (received[8] == 1).then(|| received[16..][..received[6].into()].to_vec());
        (proof == self.expected)
            .then_some(())
            .ok_or(REFUSED_BY_HOST)
    }
}

impl Identity {
    pub fn new(hash: u8, group: u8) -> Self {
        let seed = hash * 6 + group;
        Self {
            nqn: format!("nqn.2026-12.example.host:{hash}-{group}"),
            key: Key::new(seed),
            controller_key: Some(Key::new(seed + 101)),
            hash,
            group,
        }
    }

    pub fn one_way(&self) -> Self {
        Self {
            controller_key: None,
            ..self.clone()
        }
    }

    /// Its part of the configuration.
    pub fn table(&self) -> String {
        let hash = 128 + 128 * u32::from(self.hash);
        let group = self
            .parameters()
            .map_or("none".into(), |(bits, _)| format!("ffdhe{bits}"));
        let (nqn, key) = (&self.nqn, self.key.text());
        let controller_key = (self.controller_key.as_ref()).map_or(String::new(), |key| {
            format!("controller_key = '{}'\n", key.text())
        });
        format!(
            "[[host]]\nnqn = '{nqn}'\nkey = '{key}'\nhash = 'sha{hash}'\ndh_group = '{group}'\n\
             {controller_key}"
        )
    }

    pub fn options(&self) -> ControllerOptions {
        let mut options = ControllerOptions::new(TARGET, SUBSYSTEM);
        options.host = self.nqn.clone();
        options
    }

    fn parameters(&self) -> Option<(u32, u32)> {
        Some(GROUPS[usize::from(self.group).checked_sub(1)?])
    }

    /// Our public value and the shared secret.
    fn agree(&self, theirs: &[u8]) -> Option<[Vec<u8>; 2]> {
        let group = self.parameters()?;
        assert_eq!(theirs.len() as u32 * 8, group.0);
        let (prime, private) = (prime(group), BigUint::from(0x9e37_79b9_u32));
        Some([&[2], theirs].map(|base| {
            let power = BigUint::from_bytes_be(base).modpow(&private, &prime);
            let digits = power.to_bytes_be();
            [vec![0; theirs.len() - digits.len()], digits].concat()
        }))
    }

    pub fn answer(&self, challenge: &[u8]) -> Answer {
        let (hash, length) = (self.hash, digest(self.hash, &[]).len());
        assert_eq!(challenge[6..10], [length as u8, 0, hash, self.group]);
        let (value, rest) = challenge[16..].split_at(length);
        let agreed = self.agree(&rest[..challenge.number(10, 2) as usize]);
        let sign = |key: &Key, value: &[u8], sequence: &[u8], role: &str, names: [&str; 2]| {
            let value = agreed.as_ref().map_or(value.into(), |[_, secret]| {
                hmac(hash, &digest(hash, secret), value)
            });
            let text = format!("\0{role}{}\0{}", names[0], names[1]);
            let signed = [&value, sequence, &TRANSACTION, text.as_bytes()].concat();
            hmac(hash, &key.of(names[0]), &signed)
        };
        let (names, ours) = ([&self.nqn, SUBSYSTEM], pattern(77, length));
        let expected = (self.controller_key.as_ref())
            .map(|key| sign(key, &ours, &SEQUENCE, "Controller", [SUBSYSTEM, &self.nqn]));
        let body: [&[u8]; _] = [
            &[length as u8, 0, expected.is_some().into(), 0],
            &challenge[10..12],
            &SEQUENCE,
            &sign(&self.key, value, &challenge[12..16], "HostHost", names),
            &ours,
            agreed.as_ref().map_or(&[], |[public, _]| public),
        ];
        let reply = message(REPLY, &body.concat());
        Answer { reply, expected }
    }

    /// Runs a whole exchange. An error is the reason that the target gave.
    pub fn authenticate(&self, queue: &mut Queue) -> Result<(), u8> {
        queue.ok(send(&negotiate()));
        self.finish(queue)
    }

    /// Runs all that follows Negotiate.
    pub fn finish(&self, queue: &mut Queue) -> Result<(), u8> {
        let challenge = queue.data(receive());
        expect(CHALLENGE, &challenge)?;
        let answer = self.answer(&challenge);
        queue.ok(send(&answer.reply));
        let verdict = answer.judge(&queue.data(receive()));
        match verdict {
            Ok(()) if answer.expected.is_some() => queue.ok(send(&message(SUCCESS2, &[0; 10]))),
            Err(REFUSED_BY_HOST) => queue.ok(send(&message(FAILURE2, &[1, 1]))),
            _ => {}
        }
        verdict
    }
}
