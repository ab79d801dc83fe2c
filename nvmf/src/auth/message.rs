//! The messages of DH-HMAC-CHAP, and the reasons for which an exchange fails
//! (Base 2.0, section 8.13.5).

use alloc::vec::Vec;
use core::fmt;

use super::{Group, Hash};

/// A message's type and id.
pub(super) type Kind = [u8; 2];

pub(super) const NEGOTIATE: Kind = [0, 0];
pub(super) const CHALLENGE: Kind = [1, 1];
pub(super) const REPLY: Kind = [1, 2];
pub(super) const SUCCESS1: Kind = [1, 3];
pub(super) const SUCCESS2: Kind = [1, 4];
pub(super) const FAILURE1: Kind = [0, 0xf1];
pub(super) const FAILURE2: Kind = [0, 0xf0];

/// Why an exchange failed (Base 2.0, "AUTH_Failure Messages").
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    WrongKey,
    NoControllerKey,
    /// The host sent Failure2.
    ByHost,
    NoRandomness,
    Protocol,
    SecureChannel,
    Hash,
    Group,
    Payload,
    Order,
}

impl Refusal {
    fn explanation(self) -> u8 {
        match self {
            Self::WrongKey | Self::NoControllerKey | Self::ByHost | Self::NoRandomness => 1,
            Self::Protocol => 2,
            Self::SecureChannel => 3,
            Self::Hash => 4,
            Self::Group => 5,
            Self::Payload => 6,
            Self::Order => 7,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WrongKey => "its secret differs from its `key`: give both sides the same",
            Self::NoControllerKey => "it asks for proof in return: give it a `controller_key`",
            Self::ByHost => "it refused our answer: check its `controller_key`",
            Self::NoRandomness => "the CPU gave no random numbers: use one with RDRAND",
            Self::Protocol => "it does not offer DH-HMAC-CHAP",
            Self::SecureChannel => "it asks for a secure channel: connect without one",
            Self::Hash => "it does not offer its `hash`: choose another",
            Self::Group => "it does not offer its `dh_group`: choose another",
            Self::Payload => "it sent a malformed message",
            Self::Order => "it sent a message out of turn",
        })
    }
}

/// The kind and the transaction id that start every message.
pub(super) fn header(message: &[u8]) -> Option<(Kind, u16)> {
    let &[kind, id, _, _, low, high] = message.first_chunk()?;
    Some(([kind, id], u16::from_le_bytes([low, high])))
}

/// Checks that a Negotiate message offers this hash and this group.
pub(super) fn check_offer(message: &[u8], hash: Hash, group: Group) -> Result<(), Refusal> {
    const DH_HMAC_CHAP: u8 = 1;
    const LIST: usize = 30;
    let (&[.., secure_channel, count], rest) =
        message.split_first_chunk::<8>().ok_or(Refusal::Payload)?;
    if secure_channel != 0 {
        return Err(Refusal::SecureChannel);
    }
    let descriptors = rest.as_chunks::<64>().0.get(..count.into());
    let [_, _, hashes, groups, lists @ ..] = descriptors
        .ok_or(Refusal::Payload)?
        .iter()
        .find(|descriptor| descriptor[0] == DH_HMAC_CHAP)
        .ok_or(Refusal::Protocol)?;
    let offers = |list: &[u8], length: u8, id: u8, otherwise| {
        let ids = list.get(..length.into()).ok_or(Refusal::Payload)?;
        ids.contains(&id).then_some(()).ok_or(otherwise)
    };
    offers(&lists[..LIST], *hashes, hash as u8, Refusal::Hash)?;
    offers(&lists[LIST..], *groups, group as u8, Refusal::Group)
}

/// What one side asks the other to sign.
#[derive(Clone)]
pub(super) struct Challenge {
    pub sequence: u32,
    pub value: Vec<u8>,
}

/// The host's answer to our challenge (Base 2.0, "DH-HMAC-CHAP_Reply Message").
pub(super) struct Reply {
    pub response: Vec<u8>,
    /// Present if the host wants proof in return.
    pub challenge: Option<Challenge>,
    pub public_value: Vec<u8>,
}

impl Reply {
    pub fn parse(message: &[u8], hash: Hash, group: Group) -> Option<Self> {
        let (fixed, rest) = message.split_first_chunk::<16>()?;
        let [.., length, _, challenges, _, low, high, s0, s1, s2, s3] = *fixed;
        let (response, rest) = rest.split_at_checked(hash.length())?;
        let (challenge, rest) = rest.split_at_checked(hash.length())?;
        let public_value = rest.get(..group.length())?;
        let fits = usize::from(length) == hash.length()
            && usize::from(u16::from_le_bytes([low, high])) == group.length()
            && challenges <= 1;
        fits.then(|| Self {
            response: response.into(),
            challenge: (challenges == 1).then(|| Challenge {
                sequence: u32::from_le_bytes([s0, s1, s2, s3]),
                value: challenge.into(),
            }),
            public_value: public_value.into(),
        })
    }
}

fn build(kind: Kind, transaction: u16, body: &[&[u8]]) -> Vec<u8> {
    [
        &kind,
        &[0, 0][..],
        &transaction.to_le_bytes(),
        &body.concat(),
    ]
    .concat()
}

pub(super) fn challenge(
    transaction: u16,
    (hash, group): (Hash, Group),
    challenge: &Challenge,
    public_value: &[u8],
) -> Vec<u8> {
    let body = [
        &[hash.length() as u8, 0, hash as u8, group as u8][..],
        &(public_value.len() as u16).to_le_bytes(),
        &challenge.sequence.to_le_bytes(),
        &challenge.value,
        public_value,
    ];
    build(CHALLENGE, transaction, &body)
}

pub(super) fn success(transaction: u16, hash: Hash, response: Option<&[u8]>) -> Vec<u8> {
    let fields = [hash.length() as u8, 0, response.is_some().into()];
    let body = [&fields[..], &[0; 7], response.unwrap_or_default()];
    build(SUCCESS1, transaction, &body)
}

pub(super) fn failure(transaction: u16, refusal: Refusal) -> Vec<u8> {
    const AUTHENTICATION_FAILED: u8 = 1;
    let body = [AUTHENTICATION_FAILED, refusal.explanation()];
    build(FAILURE1, transaction, &[&body])
}
