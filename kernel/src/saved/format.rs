//! The bytes of the configuration area. `docs/management.md` describes them.

use alloc::vec::Vec;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Everything is aligned to the largest block size, so no write touches two slots.
pub(super) const BLOCK: usize = 4096;
pub(super) const SLOT_SIZE: usize = 1 << 20;
/// The size of the configuration area: a label and two slots.
pub const AREA_SIZE: usize = BLOCK + 2 * SLOT_SIZE;
pub(crate) const MAX_TEXT: usize = SLOT_SIZE - size_of::<Header>();

const LABEL_MAGIC: [u8; 8] = *b"PolluxCA";
const SLOT_MAGIC: [u8; 8] = *b"PolluxCS";
const VERSION: u32 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
    magic: [u8; 8],
    version: U32,
    reserved: U32,
    medium: [u8; 16],
    start: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    /// Of all that follows, to the end of the text.
    checksum: U32,
    version: U32,
    generation: U64,
    length: U64,
    ancestor: [u8; 32],
}

const CHECKED_FROM: usize = core::mem::offset_of!(Header, version);

/// The start of a new area, whose other bytes are zero. `medium` is random, and `start` is the
/// area's place on the disk, in bytes.
pub fn label(medium: [u8; 16], start: u64) -> Vec<u8> {
    let label = Label {
        magic: LABEL_MAGIC,
        version: VERSION.into(),
        reserved: 0.into(),
        medium,
        start: start.into(),
    };
    label.as_bytes().into()
}

pub(super) const fn slot_offset(slot: usize) -> usize {
    BLOCK + slot * SLOT_SIZE
}

/// One saved configuration.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub generation: u64,
    /// The SHA-256 of the boot file that it descends from.
    pub ancestor: [u8; 32],
    pub text: &'a [u8],
}

impl<'a> Record<'a> {
    /// What goes before the text.
    pub fn header(&self) -> Vec<u8> {
        let mut header = Header {
            magic: SLOT_MAGIC,
            checksum: 0.into(),
            version: VERSION.into(),
            generation: self.generation.into(),
            length: (self.text.len() as u64).into(),
            ancestor: self.ancestor,
        };
        header.checksum = checksum(&header, self.text).into();
        header.as_bytes().into()
    }

    fn parse(slot: &'a [u8]) -> Option<Self> {
        let (header, rest) = Header::read_from_prefix(slot).ok()?;
        let text = rest.get(..header.length.get().try_into().ok()?)?;
        let is_whole = header.magic == SLOT_MAGIC && header.checksum == checksum(&header, text);
        (is_whole && header.version == VERSION).then_some(Self {
            generation: header.generation.get(),
            ancestor: header.ancestor,
            text,
        })
    }
}

fn checksum(header: &Header, text: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&header.as_bytes()[CHECKED_FROM..]);
    hasher.update(text);
    hasher.finalize()
}

/// An area as the loader read it.
#[derive(Clone, Copy)]
pub(super) struct Area<'a> {
    pub bytes: &'a [u8],
    pub start: u64,
}

impl<'a> Area<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let bytes = bytes.get(..AREA_SIZE)?;
        let (label, _) = Label::read_from_prefix(bytes).ok()?;
        let start = label.start.get();
        let is_placed = start.is_multiple_of(BLOCK as u64) && start < 1 << 62;
        (label.magic == LABEL_MAGIC && label.version == VERSION && is_placed)
            .then_some(Self { bytes, start })
    }

    /// The newest whole record, and its slot.
    pub fn newest(&self) -> Option<(usize, Record<'a>)> {
        let read = |slot| {
            Some((
                slot,
                Record::parse(&self.bytes[slot_offset(slot)..][..SLOT_SIZE])?,
            ))
        };
        (0..2)
            .filter_map(read)
            .max_by_key(|(_, record)| record.generation)
    }

    /// Slot 1 is first written once slot 0 is whole.
    pub fn has_ever_been_saved(&self) -> bool {
        self.bytes[slot_offset(1)..][..BLOCK]
            .iter()
            .any(|&byte| byte != 0)
    }
}
