//! TLS's numbers, and its vectors with a length in front (section 3.4).

use alloc::vec::Vec;

use crate::Error;

pub(crate) mod content {
    pub const CHANGE_CIPHER_SPEC: u8 = 20;
    pub const ALERT: u8 = 21;
    pub const HANDSHAKE: u8 = 22;
    pub const APPLICATION_DATA: u8 = 23;
}

pub(crate) mod message {
    pub const CLIENT_HELLO: u8 = 1;
    pub const SERVER_HELLO: u8 = 2;
    pub const ENCRYPTED_EXTENSIONS: u8 = 8;
    pub const FINISHED: u8 = 20;
    pub const KEY_UPDATE: u8 = 24;
    pub const MESSAGE_HASH: u8 = 254;
}

pub(crate) mod extension {
    pub const SUPPORTED_GROUPS: u16 = 10;
    pub const PRE_SHARED_KEY: u16 = 41;
    pub const SUPPORTED_VERSIONS: u16 = 43;
    pub const PSK_MODES: u16 = 45;
    pub const KEY_SHARE: u16 = 51;
}

pub(crate) const LEGACY_VERSION: [u8; 2] = [3, 3];
pub(crate) const TLS_1_3: [u8; 2] = [3, 4];
pub(crate) const PSK_WITH_KEY_EXCHANGE: u8 = 1;

/// The bytes of a message that have yet to be read.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Error> {
        self.0.split_off(..length).ok_or(Error::Malformed)
    }

    pub fn number(&mut self, width: usize) -> Result<usize, Error> {
        let bytes = self.take(width)?.iter();
        Ok(bytes.fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    /// A vector whose length takes `width` bytes.
    pub fn vector(&mut self, width: usize) -> Result<&'a [u8], Error> {
        let length = self.number(width)?;
        self.take(length)
    }

    /// The same, with nothing after it.
    pub fn last_vector(mut self, width: usize) -> Result<&'a [u8], Error> {
        let vector = self.vector(width)?;
        self.0.is_empty().then_some(vector).ok_or(Error::Malformed)
    }

    /// Reads items up to the end.
    pub fn all<T>(mut self, read: impl Fn(&mut Self) -> Result<T, Error>) -> Result<Vec<T>, Error> {
        core::iter::from_fn(|| (!self.0.is_empty()).then(|| read(&mut self))).collect()
    }
}

/// `bytes` after their length, which takes `width` bytes.
pub(crate) fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes()[4 - width..], bytes].concat()
}

pub(crate) fn handshake_message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &*vector(3, body)].concat()
}

/// An extension, or a key share.
pub(crate) fn tagged(tag: u16, body: &[u8]) -> Vec<u8> {
    [&tag.to_be_bytes(), &*vector(2, body)].concat()
}

/// Gathers a handshake message from its fragments.
#[derive(Default)]
pub(crate) struct Fragments(Vec<u8>);

impl Fragments {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives the message, of this `kind` and at most `limit` bytes, once it is whole. Keys change
    /// after each message of a client, so nothing may follow it in its record (section 5.1).
    pub fn add(&mut self, part: &[u8], kind: u8, limit: usize) -> Result<Option<Vec<u8>>, Error> {
        if part.is_empty() || self.0.first().or(part.first()) != Some(&kind) {
            return Err(Error::Unexpected);
        }
        self.0.extend_from_slice(part);
        let Ok(length) = Reader(&self.0[1..]).number(3) else {
            return Ok(None);
        };
        match 4 + length {
            whole if whole > limit => Err(Error::TooLong),
            whole if whole < self.0.len() => Err(Error::Unexpected),
            whole => Ok((whole == self.0.len()).then(|| core::mem::take(&mut self.0))),
        }
    }
}
