//! The GUID Partition Table, of chapter 5 of the UEFI specification.
//!
//! As in Linux, the primary table must be whole, and a damaged backup is only a warning. The backup
//! alone is never believed: it may be left from a table that was wiped, or be a host's data.

use alloc::vec::Vec;
use core::fmt::Display;
use core::ops::Range;

use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Disk, Fault, MOST_BYTES, Map, read_bytes};

/// The most entries in a table. Tools make 128.
pub const MAX_PARTITIONS: u32 = 1024;
/// The type of a partition that holds an LVM2 physical volume.
pub const LINUX_LVM: Uuid = Uuid::from_u128(0xe6d6_d379_f507_44c2_a23c_238f_2a3d_f928);

pub(crate) const SIGNATURE: [u8; 8] = *b"EFI PART";
/// Linux takes no other size.
pub(crate) const ENTRY_SIZE: usize = 128;
pub(crate) const MBR_RECORDS: usize = 446;
pub(crate) const MBR_SIGNATURE: [u8; 2] = [0x55, 0xaa];
pub(crate) const PROTECTIVE: u8 = 0xee;

const MEND: &str = "check it in Linux with `sfdisk --verify`, and mend it there";

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub signature: [u8; 8],
    pub revision: U32,
    pub header_size: U32,
    pub header_crc: U32,
    pub reserved: U32,
    pub my_lba: U64,
    pub alternate_lba: U64,
    pub first_usable_lba: U64,
    pub last_usable_lba: U64,
    pub disk_guid: [u8; 16],
    pub entries_lba: U64,
    pub entry_count: U32,
    pub entry_size: U32,
    pub entries_crc: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Entry {
    pub type_guid: [u8; 16],
    pub unique_guid: [u8; 16],
    pub starting_lba: U64,
    pub ending_lba: U64,
}

/// A table whose partitions overlap neither each other nor the table, and have distinct UUIDs.
#[derive(Debug)]
pub struct Table {
    /// In the order in which they lie on the disk.
    pub partitions: Vec<Partition>,
    /// What is wrong with the backup.
    pub warning: Option<Fault>,
}

/// An entry that is in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    /// As Linux counts: its place in the table, from 1.
    pub number: u32,
    /// Its own UUID, which Linux calls PARTUUID.
    pub uuid: Uuid,
    /// Its type.
    pub kind: Uuid,
    /// Its blocks on the disk.
    pub blocks: Range<u64>,
}

impl Partition {
    /// Its blocks, given the `disk` that it is on.
    pub fn map<D: Copy>(&self, disk: D) -> Map<D> {
        let (Range { start, end }, mut map) = (&self.blocks, Map::default());
        map.push(&[(disk, *start)], end - start, 0);
        map
    }
}

/// Whether a disk that starts with these 512 bytes says that it has a GPT.
pub(crate) fn is_protective_mbr(sector: &[u8]) -> bool {
    let mut records = sector[MBR_RECORDS..510].chunks_exact(16);
    has_mbr_signature(sector) && records.any(|record| record[4] == PROTECTIVE)
}

pub(crate) fn has_mbr_signature(sector: &[u8]) -> bool {
    sector[510..512] == MBR_SIGNATURE
}

/// Reads and checks both of a disk's tables.
pub async fn read(disk: &impl Disk) -> Result<Table, Fault> {
    if !is_protective_mbr(&read_bytes(disk, 0, 512).await?) {
        let cure = "partition it in Linux with `sfdisk --label gpt`, or export the whole drive";
        return Err(Fault::new(format_args!("{disk} has no GPT"), cure));
    }
    let (primary, mut partitions) = read_copy(disk, 1, "primary").await?;
    let backup = read_copy(disk, primary.alternate_lba.get(), "backup").await;
    let shared = |it: &Header| {
        let usable = (it.first_usable_lba, it.last_usable_lba);
        (usable, it.disk_guid, it.entry_count, it.entries_crc)
    };
    if let Ok((header, listed)) = &backup
        && (shared(header) != shared(&primary) || *listed != partitions)
    {
        let cause = format_args!("the primary and the backup GPT of {disk} differ");
        return Err(Fault::new(cause, MEND));
    }
    let usable = primary.first_usable_lba.get()..primary.last_usable_lba.get() + 1;
    check(disk, &mut partitions, usable)?;
    Ok(Table {
        partitions,
        warning: backup.err(),
    })
}

async fn read_copy(
    disk: &impl Disk,
    lba: u64,
    which: &str,
) -> Result<(Header, Vec<Partition>), Fault> {
    let damaged = |what: &str| Fault::new(format_args!("the {which} GPT of {disk} {what}"), MEND);
    let shift = disk.block_shift();
    let mut block = read_bytes(disk, lba.saturating_mul(1 << shift), 1 << shift).await?;
    let header = parse_header(&mut block).map_err(damaged)?;
    check_places(&header, lba, disk).map_err(damaged)?;

    let start = header.entries_lba.get().saturating_mul(1 << shift);
    let length = header.entry_count.get() as usize * ENTRY_SIZE;
    let (mut crc, mut partitions) = (crc32fast::Hasher::new(), Vec::new());
    for done in (0..length).step_by(MOST_BYTES) {
        let offset = start.saturating_add(done as u64);
        let bytes = read_bytes(disk, offset, (length - done).min(MOST_BYTES)).await?;
        crc.update(&bytes);
        let numbered = bytes
            .chunks(ENTRY_SIZE)
            .zip(1 + (done / ENTRY_SIZE) as u32..);
        partitions.extend(numbered.filter_map(|(bytes, number)| parse_entry(bytes, number)));
    }
    if crc.finalize() != header.entries_crc.get() {
        return Err(damaged("has a wrong checksum of its entries"));
    }
    Ok((header, partitions))
}

fn parse_header(block: &mut [u8]) -> Result<Header, &'static str> {
    let header = Header::read_from_prefix(block).map(|it| it.0).ok();
    let header = header.filter(|it| it.signature == SIGNATURE);
    let header = header.ok_or("has no header")?;
    let covered = block.get_mut(..header.header_size.get() as usize);
    let covered = covered.filter(|it| it.len() >= size_of::<Header>());
    let covered = covered.ok_or("has a header of an impossible size")?;
    covered[core::mem::offset_of!(Header, header_crc)..][..4].fill(0);
    if crc32fast::hash(covered) != header.header_crc.get() {
        return Err("has a wrong checksum of its header");
    }
    if header.entry_size.get() as usize != ENTRY_SIZE || header.entry_count.get() > MAX_PARTITIONS {
        return Err("has more than 1024 entries, or entries of an unusual size");
    }
    Ok(header)
}

/// No usable block may be one of either table, or a host could write the labels.
fn check_places(header: &Header, lba: u64, disk: &impl Disk) -> Result<(), &'static str> {
    let bytes = u64::from(header.entry_count.get()) * ENTRY_SIZE as u64;
    let blocks = bytes.div_ceil(1 << disk.block_shift());
    let (first, last) = (header.first_usable_lba.get(), header.last_usable_lba.get());
    let (entries, other) = (header.entries_lba.get(), header.alternate_lba.get());
    if last >= disk.blocks() {
        return Err("is for a larger drive");
    }
    let entries_end = entries.saturating_add(blocks);
    let is_apart = match lba {
        1 => entries > 1 && entries_end <= first && last.saturating_add(blocks) < other,
        _ => other == 1 && last < entries && entries_end <= lba,
    };
    match is_apart && header.my_lba.get() == lba && first <= last {
        true => Ok(()),
        false => Err("places its parts where they cannot be"),
    }
}

fn parse_entry(bytes: &[u8], number: u32) -> Option<Partition> {
    let (entry, _) = Entry::read_from_prefix(bytes).ok()?;
    (entry.type_guid != [0; 16]).then(|| Partition {
        number,
        uuid: Uuid::from_bytes_le(entry.unique_guid),
        kind: Uuid::from_bytes_le(entry.type_guid),
        blocks: entry.starting_lba.get()..entry.ending_lba.get().saturating_add(1),
    })
}

fn check(disk: &impl Disk, all: &mut [Partition], usable: Range<u64>) -> Result<(), Fault> {
    let fault = |what: &dyn Display, cure| {
        Err(Fault::new(
            format_args!("in the GPT of {disk}, {what}"),
            cure,
        ))
    };
    const RENAME: &str = "give it a new one in Linux, with `sfdisk --part-uuid`";
    for it in &*all {
        let (number, blocks) = (it.number, &it.blocks);
        if blocks.is_empty() || blocks.start < usable.start || blocks.end > usable.end {
            let what = format_args!("partition {number} lies outside the usable blocks");
            return fault(&what, MEND);
        } else if it.uuid.is_nil() {
            return fault(&format_args!("partition {number} has no UUID"), RENAME);
        }
    }
    all.sort_unstable_by_key(|it| (it.uuid, it.number));
    if let Some([a, b]) = all.array_windows().find(|[a, b]| a.uuid == b.uuid) {
        let what = format_args!("partition {} has the UUID of {}", b.number, a.number);
        return fault(&what, RENAME);
    }
    all.sort_unstable_by_key(|it| (it.blocks.start, it.number));
    if let Some([a, b]) = (all.array_windows()).find(|[a, b]| a.blocks.end > b.blocks.start) {
        let what = format_args!("partitions {} and {} overlap", a.number, b.number);
        return fault(&what, MEND);
    }
    Ok(())
}
