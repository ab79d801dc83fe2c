//! The right answer to a challenge, which no fuzzer would guess.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::catalog::{KEYED_HOSTS, OPEN_NQN, SECRET};

pub const CHALLENGE: [u8; 2] = [1, 1];
/// Where a Reply has the proof.
pub const RESPONSE: std::ops::Range<usize> = 16..48;

fn hmac(key: &[u8], message: &[u8]) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("any key will do");
    mac.chain_update(message).finalize().into_bytes().to_vec()
}

/// The Reply to a Challenge message. The host's private value is 1, so the shared secret is the
/// target's public value.
pub fn reply(challenge: &[u8]) -> Vec<u8> {
    let (transaction, sequence) = (&challenge[4..6], &challenge[12..16]);
    let (mut value, theirs) = (challenge[16..48].to_vec(), &challenge[48..]);
    let mut ours = vec![0; theirs.len()];
    if let Some(last) = ours.last_mut() {
        *last = 2;
        value = hmac(&Sha256::digest(theirs), &value);
    }
    let names = [KEYED_HOSTS[usize::from(!ours.is_empty())], OPEN_NQN].join("\0");
    let signed = [
        &value,
        sequence,
        transaction,
        b"\0HostHost",
        names.as_bytes(),
    ];
    let parts: [&[u8]; _] = [
        &[1, 2, 0, 0],
        transaction,
        &[32, 0, 0, 0],
        &challenge[10..12],
        &[1, 0, 0, 0],
        &hmac(&SECRET, &signed.concat()),
        &[0; 32],
        &ours,
    ];
    parts.concat()
}
