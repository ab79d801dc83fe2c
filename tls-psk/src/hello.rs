//! The ClientHello, and the server's two answers to it (sections 4.1.2 to 4.1.4).

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::Error;
use crate::schedule::Suite;
use crate::wire::{
    LEGACY_VERSION, PSK_WITH_KEY_EXCHANGE, Reader, TLS_1_3, extension, handshake_message, message,
    tagged, vector,
};

const RANDOM_SIZE: usize = 32;
const MAX_SESSION_ID: usize = 32;

pub(crate) struct ClientHello<'a> {
    pub session_id: &'a [u8],
    suites: &'a [u8],
    groups: &'a [u8],
    shares: Vec<(u16, &'a [u8])>,
    /// Each identity with its binder.
    pub offers: Vec<(&'a [u8], &'a [u8])>,
    /// The part of the message that the binders cover.
    pub bound: &'a [u8],
}

impl<'a> ClientHello<'a> {
    /// `message` has its header.
    pub fn parse(message: &'a [u8]) -> Result<Self, Error> {
        let mut body = Reader(message);
        body.take(4 + LEGACY_VERSION.len() + RANDOM_SIZE)?;
        let (session_id, suites, compression) = (body.vector(1)?, body.vector(2)?, body.vector(1)?);
        if body.0.is_empty() {
            return Err(Error::Version);
        }
        let listed = Reader(body.last_vector(2)?).all(read_tagged)?;
        let extensions = BTreeMap::from_iter(listed.iter().copied());
        let list = |kind, width, if_absent| {
            Reader(extensions.get(&kind).ok_or(if_absent)?).last_vector(width)
        };
        if !has(
            list(extension::SUPPORTED_VERSIONS, 1, Error::Version)?,
            TLS_1_3,
        ) {
            return Err(Error::Version);
        }
        let modes = list(extension::PSK_MODES, 1, Error::NoKeyOffered)?;
        if !modes.contains(&PSK_WITH_KEY_EXCHANGE)
            || !extensions.contains_key(&extension::PRE_SHARED_KEY)
        {
            return Err(Error::NoKeyOffered);
        }
        let Some(&(extension::PRE_SHARED_KEY, keys)) = listed.last() else {
            return Err(Error::Illegal);
        };
        let mut keys = Reader(keys);
        let identities = Reader(keys.vector(2)?).all(|it| {
            let identity = it.vector(2)?;
            // Only a ticket has an age.
            it.take(4).map(|_| identity)
        })?;
        let binders = Reader(keys.last_vector(2)?).all(|it| it.vector(1))?;
        if extensions.len() != listed.len()
            || binders.len() != identities.len()
            || compression != [0]
            || session_id.len() > MAX_SESSION_ID
        {
            return Err(Error::Illegal);
        }
        Ok(Self {
            session_id,
            suites,
            groups: list(extension::SUPPORTED_GROUPS, 2, Error::NoGroup)?,
            shares: Reader(list(extension::KEY_SHARE, 2, Error::NoGroup)?).all(read_tagged)?,
            offers: identities.into_iter().zip(binders).collect(),
            bound: &message[..message.len() - keys.0.len()],
        })
    }

    pub fn offers_suite(&self, suite: Suite) -> bool {
        has(self.suites, suite.id())
    }

    pub fn offers_group(&self, group: u16) -> bool {
        has(self.groups, group.to_be_bytes())
    }

    pub fn share(&self, group: u16) -> Option<&'a [u8]> {
        let found = self.shares.iter().find(|(of, _)| *of == group);
        found.map(|&(_, share)| share)
    }

    /// A ServerHello, or a HelloRetryRequest, with these extensions after the version.
    pub fn answer(&self, random: &[u8], suite: Suite, extensions: &[u8]) -> Vec<u8> {
        let version = tagged(extension::SUPPORTED_VERSIONS, &TLS_1_3);
        let extensions = vector(2, &[&version, extensions].concat());
        let session_id = vector(1, self.session_id);
        let body: [&[u8]; _] = [
            &LEGACY_VERSION,
            random,
            &session_id,
            &suite.id(),
            &[0],
            &extensions,
        ];
        handshake_message(message::SERVER_HELLO, &body.concat())
    }
}

pub(crate) fn read_tagged<'a>(from: &mut Reader<'a>) -> Result<(u16, &'a [u8]), Error> {
    Ok((from.number(2)? as u16, from.vector(2)?))
}

fn has(list: &[u8], wanted: [u8; 2]) -> bool {
    list.as_chunks().0.contains(&wanted)
}
