//! The bytes of the store. `docs/internals/store.md` describes them.

use alloc::vec::Vec;

use nvmf::MAX_SAVED_BYTES;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Everything is aligned to the largest block size, so no write touches two slots.
pub(super) const BLOCK: usize = 4096;
/// The size of the configuration area, which a loader reads: a label and two slots.
pub const AREA_SIZE: usize = CONFIGURATION.end();
/// The size of the whole store: that area, and the reservations after it.
pub const STORE_SIZE: usize = 3 << 20;
pub(crate) const MAX_TEXT: usize = CONFIGURATION.size - BLOCK - size_of::<Header>();

pub(super) const CONFIGURATION: Slots = Slots {
    magic: *b"PolluxCS",
    first: BLOCK,
    size: 1 << 20,
};
pub(super) const RESERVATIONS: Slots = Slots {
    magic: *b"PolluxRS",
    first: AREA_SIZE,
    size: 504 << 10,
};
/// Two blocks, each for a copy of the history.
pub(super) const HISTORY_OFFSET: usize = RESERVATIONS.end();
const _: () = assert!(HISTORY_OFFSET + 2 * BLOCK <= STORE_SIZE);
const _: () = assert!(size_of::<Header>() + MAX_SAVED_BYTES <= RESERVATIONS.size);

/// The area's last block starts with [`MARK`] while reservations are saved. So even a boot that
/// has only the loader's copy of the area, or finds their slots wiped, knows that there were some.
pub(super) const MARK_OFFSET: usize = AREA_SIZE - BLOCK;
pub(super) const MARK: [u8; 8] = *b"PolluxRM";

const LABEL_MAGIC: [u8; 8] = *b"PolluxCA";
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

/// The start of a new store, whose other bytes are zero. `medium` is random, and `start` is the
/// store's place on the disk, in bytes.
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

/// The place on the disk that a label gives.
pub(super) fn labelled_start(bytes: &[u8]) -> Option<u64> {
    let (label, _) = Label::read_from_prefix(bytes).ok()?;
    let start = label.start.get();
    let is_placed = start.is_multiple_of(BLOCK as u64) && start < 1 << 62;
    (label.magic == LABEL_MAGIC && label.version == VERSION && is_placed).then_some(start)
}

/// The offsets at which a store has a magic number, with each number.
pub(super) const MAGICS: [(usize, [u8; 8]); 6] = [
    (0, LABEL_MAGIC),
    (CONFIGURATION.offset(0), CONFIGURATION.magic),
    (CONFIGURATION.offset(1), CONFIGURATION.magic),
    (MARK_OFFSET, MARK),
    (RESERVATIONS.offset(0), RESERVATIONS.magic),
    (RESERVATIONS.offset(1), RESERVATIONS.magic),
];

/// Two slots, each for a copy of one kind of record.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    magic: [u8; 8],
    first: usize,
    size: usize,
}

impl Slots {
    pub const fn offset(self, slot: usize) -> usize {
        self.first + slot * self.size
    }

    const fn end(self) -> usize {
        self.offset(2)
    }

    /// How much of a slot to read, given its first block.
    pub fn length_in_use(self, first_block: &[u8]) -> usize {
        let header = Header::read_from_prefix(first_block).ok().map(|it| it.0);
        let length = header
            .filter(|it| it.magic == self.magic)
            .map(|it| it.length.get());
        let length = length.unwrap_or(0).min(self.size as u64) as usize;
        ((size_of::<Header>() + length).next_multiple_of(BLOCK)).min(self.size)
    }

    /// A slot's contents, in whole blocks.
    pub fn fill(self, generation: u64, ancestor: [u8; 32], mut text: Vec<u8>) -> Vec<u8> {
        let mut header = Header {
            magic: self.magic,
            checksum: 0.into(),
            version: VERSION.into(),
            generation: generation.into(),
            length: (text.len() as u64).into(),
            ancestor,
        };
        header.checksum = checksum(&header, &text).into();
        text.reserve_exact(size_of::<Header>() + BLOCK);
        text.splice(..0, header.as_bytes().iter().copied());
        text.resize(text.len().next_multiple_of(BLOCK), 0);
        assert!(text.len() <= self.size, "a record fits its slot");
        text
    }

    /// `contents` are the slots as they were read: at least a block of each.
    pub fn parse(self, contents: [&[u8]; 2]) -> Copies<'_> {
        Copies {
            records: contents.map(|slot| self.record(slot)),
            // Slot 1 is first written once slot 0 is whole.
            has_ever_been_saved: contents[1].iter().take(BLOCK).any(|&byte| byte != 0),
        }
    }

    fn record(self, slot: &[u8]) -> Option<Record<'_>> {
        let (header, rest) = Header::read_from_prefix(slot).ok()?;
        let text = rest.get(..header.length.get().try_into().ok()?)?;
        let is_whole = header.magic == self.magic && header.checksum == checksum(&header, text);
        (is_whole && header.version == VERSION).then_some(Record {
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

/// What one save wrote.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub generation: u64,
    /// For a configuration, the SHA-256 of the boot file that it descends from.
    pub ancestor: [u8; 32],
    pub text: &'a [u8],
}

/// What two slots hold.
#[derive(Clone, Copy)]
pub(super) struct Copies<'a> {
    /// Those that are whole.
    records: [Option<Record<'a>>; 2],
    pub has_ever_been_saved: bool,
}

/// Where the next save goes on from.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub generation: u64,
    /// The slot that must not be written next.
    pub newest: usize,
}

impl<'a> Copies<'a> {
    pub fn newest(&self) -> Option<Record<'a>> {
        self.records[self.position().newest]
    }

    pub fn position(&self) -> Position {
        let [first, second] = self.generations();
        Position {
            generation: first.max(second).unwrap_or(0),
            newest: usize::from(second >= first),
        }
    }

    pub fn agree(&self) -> bool {
        let [first, second] = self.generations();
        first == second
    }

    /// Whether the block at [`MARK_OFFSET`] is part of a configuration. Only an earlier release
    /// saved one so long.
    pub fn covers_mark(&self) -> bool {
        self.records[1].is_some_and(|it| it.text.len() > MAX_TEXT)
    }

    fn generations(&self) -> [Option<u64>; 2] {
        self.records.map(|it| Some(it?.generation))
    }
}

/// A configuration area as the loader read it.
#[derive(Clone, Copy)]
pub(super) struct Area<'a> {
    pub bytes: &'a [u8],
    pub start: u64,
    pub copies: Copies<'a>,
}

impl<'a> Area<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let bytes = bytes.get(..AREA_SIZE)?;
        let slot = |slot| &bytes[CONFIGURATION.offset(slot)..][..CONFIGURATION.size];
        Some(Self {
            bytes,
            start: labelled_start(bytes)?,
            copies: CONFIGURATION.parse([0, 1].map(slot)),
        })
    }

    pub fn is_marked(&self) -> bool {
        self.bytes[MARK_OFFSET..].starts_with(&MARK)
    }
}
