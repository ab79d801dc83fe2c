//! Disks in memory, and labels for them. The end-to-end tests have Linux's own tools write theirs.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::fmt;
use core::ops::Range;
use core::task::{Context, Poll, Waker};

use uuid::Uuid;
use zerocopy::IntoBytes;

use crate::gpt::{self, Entry, Header};
use crate::lvm::physical::{
    AREA_MAGIC, AreaHeader, Crc, LABEL_ID, LABEL_TYPE, LabelHeader, checked_sector,
};
use crate::{Disk, MOST_BYTES};

/// The bytes of an extent in [`group`]'s text. A physical volume's first starts at this byte too.
pub const EXTENT: u64 = 1 << 20;
/// The metadata area of [`Image::write_physical_volume`].
pub const AREA: Range<u64> = 4096..EXTENT;
/// The type "Linux filesystem".
pub const LINUX_DATA: Uuid = Uuid::from_u128(0x0fc6_3daf_8483_4772_8e79_3d69_d847_7de4);

/// Runs a reader whose disks answer at once.
pub fn finish<T>(reader: impl Future<Output = T>) -> T {
    let mut reader = core::pin::pin!(reader);
    loop {
        if let Poll::Ready(result) = reader
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            return result;
        }
    }
}

/// A sparse disk.
#[derive(Clone, Debug)]
pub struct Image {
    /// Its id in a map, and its name.
    pub number: u8,
    /// The number of blocks.
    pub blocks: u64,
    /// The block size is two to this power.
    pub block_shift: u8,
    /// The blocks that have been written.
    pub written: BTreeMap<u64, Vec<u8>>,
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "disk {}", self.number)
    }
}

impl Disk for Image {
    type Id = u8;

    fn id(&self) -> u8 {
        self.number
    }

    fn blocks(&self) -> u64 {
        self.blocks
    }

    fn block_shift(&self) -> u8 {
        self.block_shift
    }

    async fn read(&self, first: u64, blocks: u32) -> Option<Vec<u8>> {
        let (end, length) = (
            first + u64::from(blocks),
            (blocks as usize) << self.block_shift,
        );
        assert!(blocks > 0 && end <= self.blocks && length <= MOST_BYTES + 4096);
        let mut bytes = vec![0; length];
        for (block, data) in self.written.range(first..end) {
            let offset = ((block - first) as usize) << self.block_shift;
            bytes[offset..][..data.len()].copy_from_slice(data);
        }
        Some(bytes)
    }
}

impl Image {
    /// A blank disk.
    pub fn new(number: u8, bytes: u64, block_shift: u8) -> Self {
        Self {
            number,
            blocks: bytes >> block_shift,
            block_shift,
            written: BTreeMap::new(),
        }
    }

    /// The byte at `offset`.
    pub fn byte(&mut self, offset: u64) -> &mut u8 {
        let (size, block) = (1 << self.block_shift, offset >> self.block_shift);
        let block = self.written.entry(block).or_insert_with(|| vec![0; size]);
        &mut block[offset as usize % size]
    }

    /// Writes bytes anywhere.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        (offset..)
            .zip(bytes)
            .for_each(|(at, &byte)| *self.byte(at) = byte);
    }

    /// Writes both tables, with 128 entries. Each partition is its type, its UUID and its blocks.
    pub fn write_gpt(&mut self, partitions: &[(Uuid, Uuid, Range<u64>)]) {
        let mut entries = vec![0; 128 * gpt::ENTRY_SIZE];
        for (room, (kind, uuid, blocks)) in entries.chunks_mut(gpt::ENTRY_SIZE).zip(partitions) {
            let entry = Entry {
                type_guid: kind.to_bytes_le(),
                unique_guid: uuid.to_bytes_le(),
                starting_lba: blocks.start.into(),
                ending_lba: blocks.end.wrapping_sub(1).into(),
            };
            room[..size_of::<Entry>()].copy_from_slice(entry.as_bytes());
        }
        self.write(gpt::MBR_RECORDS as u64 + 4, &[gpt::PROTECTIVE]);
        self.write(510, &gpt::MBR_SIGNATURE);
        let (last, length) = (self.blocks - 1, entries.len() as u64 >> self.block_shift);
        for (own, other, table) in [(1, last, 2), (last, 1, last - length)] {
            let mut header = Header {
                signature: gpt::SIGNATURE,
                revision: 0x1_0000.into(),
                header_size: (size_of::<Header>() as u32).into(),
                header_crc: 0.into(),
                reserved: 0.into(),
                my_lba: own.into(),
                alternate_lba: other.into(),
                first_usable_lba: (2 + length).into(),
                last_usable_lba: (last - length - 1).into(),
                disk_guid: [self.number; 16],
                entries_lba: table.into(),
                entry_count: 128.into(),
                entry_size: (gpt::ENTRY_SIZE as u32).into(),
                entries_crc: crc32fast::hash(&entries).into(),
            };
            header.header_crc = crc32fast::hash(header.as_bytes()).into();
            self.write(own << self.block_shift, header.as_bytes());
            self.write(table << self.block_shift, &entries);
        }
    }

    /// Makes [`group`]'s `pvN` at byte `start`, where `N` is the disk's number. The `text` begins
    /// `offset` bytes into the metadata area, and wraps around if it must.
    pub fn write_physical_volume(&mut self, start: u64, text: &[u8], offset: u64) {
        let size = AREA.end - AREA.start;
        let label = LabelHeader {
            id: LABEL_ID,
            sector: 1.into(),
            crc: 0.into(),
            offset: 32.into(),
            kind: LABEL_TYPE,
        };
        let places = [0, EXTENT, 0, 0, 0, AREA.start, size].map(u64::to_le_bytes);
        let id = id(&format!("pv{}", self.number));
        let label = [label.as_bytes(), id.as_bytes(), places.as_flattened()].concat();
        self.write_checked(start + 512, label, 16);
        let header = AreaHeader {
            crc: 0.into(),
            magic: AREA_MAGIC,
            version: 1.into(),
            start: AREA.start.into(),
            size: size.into(),
            text_offset: offset.into(),
            text_size: (text.len() as u64).into(),
            text_crc: Crc::of(text).into(),
            flags: 0.into(),
        };
        self.write_checked(start + AREA.start, header.as_bytes().into(), 0);
        let (first, rest) = text.split_at(text.len().min((size - offset) as usize));
        self.write(start + AREA.start + offset, first);
        self.write(start + AREA.start + 512, rest);
    }

    /// Writes a sector that has LVM's checksum of what follows it at byte `crc_at`.
    pub fn write_checked(&mut self, offset: u64, sector: Vec<u8>, crc_at: usize) {
        self.write(offset, &checked_sector(sector, crc_at));
    }
}

/// The UUID of whatever has this name, which has only letters and digits.
pub fn id(name: &str) -> String {
    format!("{name:Z<32}")
}

/// The text of the group `vg0`, whose `physical_volumes` each have 60 extents.
pub fn group(seqno: u64, physical_volumes: u8, volumes: &[String]) -> String {
    let physical = String::from_iter((0..physical_volumes).map(|number| {
        let id = id(&format!("pv{number}"));
        format!("pv{number} {{\nid = \"{id}\"\nstatus = [\"ALLOCATABLE\"]\nflags = []\npe_start = 2048\npe_count = 60\n}}\n")
    }));
    format!(
        "vg0 {{\nid = \"{}\"\nseqno = {seqno}\nstatus = [\"RESIZEABLE\", \"READ\", \"WRITE\"]\nextent_size = 2048\n\
         physical_volumes {{\n{physical}}}\nlogical_volumes {{\n{}}}\n}}\n\
         # A comment {{\nversion = 1\ndescription = \"a \\\" and a }}\"\n\0",
        id("vg0"),
        volumes.concat(),
    )
}

/// A volume's section. Each segment is its extents on each stripe, and the physical volume and
/// first extent of each stripe. A chunk has 16 KiB.
pub fn volume(name: &str, segments: &[(u32, &[(u8, u32)])]) -> String {
    let mut text = format!(
        "{name} {{\nid = \"{}\"\nstatus = [\"READ\", \"WRITE\", \"VISIBLE\"]\nsegment_count = {}\n",
        id(name),
        segments.len()
    );
    let mut start = 0;
    for (number, (extents, stripes)) in (1..).zip(segments) {
        let (count, list) = (stripes.len() as u32, stripes.iter());
        let list = Vec::from_iter(list.map(|(disk, first)| format!("\"pv{disk}\", {first}")));
        text += &format!(
            "segment{number} {{\nstart_extent = {start}\nextent_count = {}\ntype = \"striped\"\n\
             stripe_count = {count}\nstripe_size = 32\nstripes = [\n{}\n]\n}}\n",
            extents * count,
            list.join(",\n"),
        );
        start += extents * count;
    }
    text + "}\n"
}
