//! One run of the protocol on one queue, as the controller sees it (Base 2.0, section 8.13.5).

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;

use crypto_bigint::ctutils::CtEq;

use super::message::{self, Challenge, Refusal, Reply};
use super::power::Power;
use super::{Group, Hash, Key, Random};
use crate::KnownHost;

const GENERATOR: u8 = 2;

/// Who takes part.
pub(crate) struct Parties {
    pub host: KnownHost,
    pub subsystem_nqn: String,
}

enum Step {
    /// Computes our public value.
    Generating(Power),
    /// This Challenge message waits to be fetched.
    Challenging(Vec<u8>),
    AwaitingReply,
    /// Computes the shared secret.
    Agreeing(Power, Reply),
    /// This Success1 message waits to be fetched.
    Confirming {
        message: Vec<u8>,
        is_mutual: bool,
        key: Key,
    },
    AwaitingSuccess2,
    Ended(Result<(), Refusal>),
}

/// An authentication transaction. It starts with the host's Negotiate message.
pub(crate) struct Exchange {
    parties: Parties,
    transaction: u16,
    challenge: Challenge,
    exponent: Vec<u8>,
    step: Step,
    /// Which of its keys the host has shown that it has.
    pub proven_key: Option<Key>,
}

impl Exchange {
    /// Whether `message` starts an exchange.
    pub fn is_started_by(message: &[u8]) -> bool {
        message.starts_with(&message::NEGOTIATE)
    }

    pub fn start(parties: Parties, message: &[u8], random: Random) -> Self {
        let mut exchange = Self {
            transaction: message::header(message).map_or(0, |(_, transaction)| transaction),
            challenge: Challenge {
                sequence: 0,
                value: vec![0; parties.host.hash.length()],
            },
            exponent: vec![0; parties.host.dh_group.parameters().1],
            parties,
            step: Step::AwaitingReply,
            proven_key: None,
        };
        let step = exchange.negotiate(message, random);
        exchange.enter(step);
        exchange
    }

    fn algorithms(&self) -> (Hash, Group) {
        (self.parties.host.hash, self.parties.host.dh_group)
    }

    fn enter(&mut self, step: Result<Step, Refusal>) {
        self.step = step.unwrap_or_else(|refusal| Step::Ended(Err(refusal)));
        if let Step::Confirming { key, .. } = &self.step {
            self.proven_key = Some(key.clone());
        }
    }

    fn negotiate(&mut self, message: &[u8], random: Random) -> Result<Step, Refusal> {
        let (hash, group) = self.algorithms();
        if !Self::is_started_by(message) {
            return Err(Refusal::Order);
        }
        message::check_offer(message, hash, group)?;
        let mut sequence = [0; 4];
        if !(random(&mut sequence) && random(&mut self.challenge.value)) {
            return Err(Refusal::NoRandomness);
        }
        // Zero stands for no challenge.
        self.challenge.sequence = u32::from_le_bytes(sequence).max(1);
        if group == Group::None {
            Ok(self.challenge_with(&[]))
        } else if random(&mut self.exponent) {
            self.power(&[GENERATOR]).map(Step::Generating)
        } else {
            Err(Refusal::NoRandomness)
        }
    }

    fn power(&self, base: &[u8]) -> Result<Power, Refusal> {
        Power::new(self.parties.host.dh_group, base, &self.exponent).ok_or(Refusal::Payload)
    }

    fn challenge_with(&self, public_value: &[u8]) -> Step {
        let (hash, group) = self.algorithms();
        let (transaction, challenge) = (self.transaction, &self.challenge);
        Step::Challenging(message::challenge(
            transaction,
            (hash, group),
            challenge,
            public_value,
        ))
    }

    /// Takes a later message from the host.
    pub fn take(&mut self, message: &[u8]) {
        let step = match (&self.step, message::header(message)) {
            (Step::Ended(Err(refusal)), _) => Err(*refusal),
            (_, Some((message::FAILURE2, _))) => Err(Refusal::ByHost),
            (_, header) if header.is_none_or(|(_, id)| id != self.transaction) => {
                Err(Refusal::Payload)
            }
            (Step::AwaitingReply, Some((message::REPLY, _))) => self.take_reply(message),
            (Step::AwaitingSuccess2, Some((message::SUCCESS2, _))) => Ok(Step::Ended(Ok(()))),
            _ => Err(Refusal::Order),
        };
        self.enter(step);
    }

    fn take_reply(&self, message: &[u8]) -> Result<Step, Refusal> {
        let (hash, group) = self.algorithms();
        let reply = Reply::parse(message, hash, group).ok_or(Refusal::Payload)?;
        let reflected = |theirs: &Challenge| theirs.value == self.challenge.value;
        if reply.challenge.as_ref().is_some_and(reflected) {
            Err(Refusal::Payload)
        } else if group == Group::None {
            self.judge(&reply, None)
        } else {
            Ok(Step::Agreeing(self.power(&reply.public_value)?, reply))
        }
    }

    fn judge(&self, reply: &Reply, shared_secret: Option<&[u8]>) -> Result<Step, Refusal> {
        let known = &self.parties.host;
        let (host, subsystem) = (&*known.nqn, &*self.parties.subsystem_nqn);
        let hash = known.hash;
        let session_key = shared_secret.map(|secret| hash.digest(secret));
        let sign = |key: &Key, challenge: &Challenge, role: &[u8], [signer, other]: [&str; 2]| {
            let augmented = (session_key.as_ref()).map(|key| hash.hmac(key, &[&challenge.value]));
            let parts = [
                augmented.as_ref().unwrap_or(&challenge.value),
                &challenge.sequence.to_le_bytes()[..],
                &self.transaction.to_le_bytes(),
                &[0], // No secure channel follows.
                role,
                signer.as_bytes(),
                &[0],
                other.as_bytes(),
            ];
            hash.hmac(&key.for_owner(signer), &parts)
        };
        let names = [host, subsystem];
        let has_signed = |key: &&Key| {
            let expected = sign(key, &self.challenge, b"HostHost", names);
            expected[..].ct_eq(&reply.response[..]).to_bool()
        };
        let key = known
            .keys
            .iter()
            .find(has_signed)
            .ok_or(Refusal::WrongKey)?;
        let response = match (&reply.challenge, &known.controller_key) {
            (None, _) => None,
            (Some(_), None) => return Err(Refusal::NoControllerKey),
            (Some(theirs), Some(key)) => Some(sign(key, theirs, b"Controller", [subsystem, host])),
        };
        Ok(Step::Confirming {
            message: message::success(self.transaction, hash, response.as_deref()),
            is_mutual: response.is_some(),
            key: key.clone(),
        })
    }

    /// Whether [`work`](Self::work) must be called before the exchange can go on.
    pub fn is_computing(&self) -> bool {
        matches!(self.step, Step::Generating(_) | Step::Agreeing(..))
    }

    /// Does one slice of the arithmetic.
    pub fn work(&mut self) {
        let (Step::Generating(power) | Step::Agreeing(power, _)) = &mut self.step else {
            return;
        };
        let Some(value) = power.advance() else { return };
        let step = match &self.step {
            Step::Agreeing(_, reply) => self.judge(reply, Some(&value)),
            _ => Ok(self.challenge_with(&value)),
        };
        self.enter(step);
    }

    /// Our next message, unless it is longer than `room`.
    pub fn fetch(&mut self, room: usize) -> Option<Vec<u8>> {
        let failure = |refusal| {
            let message = message::failure(self.transaction, refusal);
            (message, Step::Ended(Err(refusal)))
        };
        let (message, next) = match &self.step {
            Step::Challenging(message) => (message.clone(), Step::AwaitingReply),
            Step::Confirming {
                message, is_mutual, ..
            } => match is_mutual {
                true => (message.clone(), Step::AwaitingSuccess2),
                false => (message.clone(), Step::Ended(Ok(()))),
            },
            Step::Ended(Err(refusal)) => failure(*refusal),
            _ => failure(Refusal::Order),
        };
        (message.len() <= room).then(|| {
            self.step = next;
            message
        })
    }

    /// How it has ended, if it has.
    pub fn verdict(&self) -> Option<Result<(), Refusal>> {
        match self.step {
            Step::Ended(verdict) => Some(verdict),
            _ => None,
        }
    }
}
