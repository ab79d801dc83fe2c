//! A connection after its handshake.

use alloc::vec::Vec;

use crate::Error;
use crate::record::Cipher;
use crate::schedule::Secret;
use crate::wire::{Fragments, content, message};

const KEY_UPDATE: [u8; 5] = [message::KEY_UPDATE, 0, 0, 1, 0];
/// After so many full records, an attacker's advantage against AES-GCM is still below 2^-32.
/// Section 5.5 suggests far fewer, but Linux 6.12 drops a connection at a KeyUpdate.
const RECORDS_PER_KEY: u64 = 1 << 38;

/// The keys of both directions.
pub struct Session {
    pub(crate) reader: Cipher,
    pub(crate) writer: Cipher,
    fragments: Fragments,
    owes_update: bool,
}

impl Session {
    pub(crate) fn new(theirs: Secret, ours: Secret) -> Self {
        Self {
            reader: Cipher::new(theirs),
            writer: Cipher::new(ours),
            fragments: Fragments::default(),
            owes_update: false,
        }
    }

    /// Decrypts a whole record in place. Gives the length of the data, which follows the header and
    /// may be empty.
    pub fn open(&mut self, record: &mut [u8]) -> Result<usize, Error> {
        match self.reader.open(record)? {
            (content::APPLICATION_DATA, data) if self.fragments.is_empty() => return Ok(data.len()),
            (content::ALERT, alert) => return Err(Error::of_alert(alert)),
            (content::HANDSHAKE, part) => self.take_key_update(part)?,
            _ => return Err(Error::Unexpected),
        }
        Ok(0)
    }

    /// Section 4.6.3.
    fn take_key_update(&mut self, part: &[u8]) -> Result<(), Error> {
        let whole = (self.fragments).add(part, message::KEY_UPDATE, KEY_UPDATE.len())?;
        match whole.as_deref() {
            None => return Ok(()),
            Some(&[_, _, _, _, asks @ (0 | 1)]) => self.owes_update |= asks == 1,
            Some(_) => return Err(Error::Illegal),
        }
        self.reader.update();
        Ok(())
    }

    /// A KeyUpdate record, if one must go before more data.
    #[inline]
    pub fn key_update(&mut self) -> Option<Vec<u8>> {
        (self.owes_update || self.writer.sequence >= RECORDS_PER_KEY).then(|| {
            let record = self.writer.sealed(content::HANDSHAKE, &KEY_UPDATE);
            self.writer.update();
            self.owes_update = false;
            record
        })
    }

    /// Encrypts data in place. It starts at [`HEADER_SIZE`](crate::HEADER_SIZE) in `record`, which
    /// is [`OVERHEAD`](crate::OVERHEAD) longer than it.
    pub fn seal(&mut self, record: &mut [u8]) {
        self.writer.seal(content::APPLICATION_DATA, record);
    }

    /// The record, if any, that tells the client of the `error`.
    pub fn alert(&mut self, error: Error) -> Vec<u8> {
        let level = if error == Error::Closed { 1 } else { 2 };
        let seal = |description| self.writer.sealed(content::ALERT, &[level, description]);
        error.alert().map(seal).unwrap_or_default()
    }
}
