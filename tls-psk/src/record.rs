//! Records, and their protection (section 5).

use alloc::vec::Vec;

use ring::aead::{Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::Error;
use crate::schedule::Secret;
use crate::wire::{LEGACY_VERSION, content, vector};

/// The bytes before a record's content.
pub const HEADER_SIZE: usize = 5;
const TAG_SIZE: usize = 16;
/// What protection adds to the content: the header, the content's type and the tag.
pub const OVERHEAD: usize = HEADER_SIZE + 1 + TAG_SIZE;
/// The most content in a record.
pub const MAX_PLAINTEXT: usize = 1 << 14;
/// The most bytes in a record, with its header.
pub const MAX_RECORD: usize = HEADER_SIZE + MAX_PLAINTEXT + 256;

/// Gathers a stream's bytes into whole records, in a buffer that the caller keeps.
#[derive(Default)]
pub struct Framer {
    filled: usize,
}

impl Framer {
    /// Moves bytes from `input` to `buffer`, which has room for [`MAX_RECORD`] of them. Gives the
    /// record's length once it is whole, and starts on the next in the next call.
    pub fn gather(&mut self, input: &mut &[u8], buffer: &mut [u8]) -> Result<Option<usize>, Error> {
        if !self.fill(input, &mut buffer[..HEADER_SIZE]) {
            return Ok(None);
        }
        let kinds = content::CHANGE_CIPHER_SPEC..=content::APPLICATION_DATA;
        if !kinds.contains(&buffer[0]) || buffer[1] != LEGACY_VERSION[0] {
            return Err(Error::NotTls);
        }
        let length = HEADER_SIZE + usize::from(u16::from_be_bytes([buffer[3], buffer[4]]));
        let record = buffer[..MAX_RECORD].get_mut(..length);
        let is_whole = self.fill(input, record.ok_or(Error::TooLong)?);
        Ok(is_whole.then(|| core::mem::take(&mut self.filled)))
    }

    fn fill(&mut self, input: &mut &[u8], wanted: &mut [u8]) -> bool {
        let room = wanted.get_mut(self.filled..).unwrap_or_default();
        let (taken, rest) = input.split_at(room.len().min(input.len()));
        room[..taken.len()].copy_from_slice(taken);
        (*input, self.filled) = (rest, self.filled + taken.len());
        self.filled >= wanted.len()
    }
}

pub(crate) fn plain(kind: u8, content: &[u8]) -> Vec<u8> {
    [&[kind][..], &LEGACY_VERSION, &vector(2, content)].concat()
}

/// One direction's keys.
pub(crate) struct Cipher {
    secret: Secret,
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
    /// The records that it has had.
    pub sequence: u64,
}

impl Cipher {
    pub fn new(secret: Secret) -> Self {
        let cipher = secret.suite.cipher();
        let key = UnboundKey::new(cipher, &secret.material("key", cipher.key_len()));
        let iv = secret.material("iv", NONCE_LEN);
        Self {
            secret,
            key: LessSafeKey::new(key.expect("the key has the cipher's length")),
            iv: core::array::from_fn(|index| iv[index]),
            sequence: 0,
        }
    }

    pub fn secret(&self) -> &Secret {
        &self.secret
    }

    /// Section 7.2.
    pub fn update(&mut self) {
        *self = Self::new(self.secret.child("traffic upd"));
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        let counter = self.sequence.to_be_bytes();
        (nonce[4..].iter_mut().zip(counter)).for_each(|(byte, count)| *byte ^= count);
        self.sequence += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    /// `record` holds the content after room for the header, and has room for the rest after that.
    pub fn seal(&mut self, kind: u8, record: &mut [u8]) {
        let [high, low] = ((record.len() - HEADER_SIZE) as u16).to_be_bytes();
        let header = [content::APPLICATION_DATA, 3, 3, high, low];
        record[..HEADER_SIZE].copy_from_slice(&header);
        let (front, tag) = record.split_at_mut(record.len() - TAG_SIZE);
        front[front.len() - 1] = kind;
        let (nonce, inner) = (self.next_nonce(), &mut front[HEADER_SIZE..]);
        let sealed = (self.key).seal_in_place_separate_tag(nonce, Aad::from(header), inner);
        tag.copy_from_slice(sealed.expect("a record is far below GCM's limit").as_ref());
    }

    pub fn sealed(&mut self, kind: u8, content: &[u8]) -> Vec<u8> {
        let mut record = [&[0; HEADER_SIZE], content, &[0; 1 + TAG_SIZE]].concat();
        self.seal(kind, &mut record);
        record
    }

    /// Gives the content's type, and the content, which follows the header.
    pub fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<(u8, &'a [u8]), Error> {
        let (header, body) = match record.split_first_chunk_mut::<HEADER_SIZE>() {
            Some((header, body)) if header[0] == content::APPLICATION_DATA => (*header, body),
            _ => return Err(Error::Unexpected),
        };
        let nonce = self.next_nonce();
        let inner = self.key.open_in_place(nonce, Aad::from(header), body);
        let inner = inner.map_err(|_| Error::BadRecord)?;
        if inner.len() > MAX_PLAINTEXT + 1 {
            return Err(Error::TooLong);
        }
        let end = inner.iter().rposition(|&byte| byte != 0);
        let end = end.ok_or(Error::Unexpected)?;
        Ok((inner[end], &inner[..end]))
    }
}
