//! A physical volume: its label, its metadata areas, and the text in each.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::metadata::{Builder, Metadata};
use super::syntax::Parser;
use super::{Id, MAX_TEXT, MEND};
use crate::{Disk, Fault, MOST_BYTES, read_bytes};

pub(crate) const SECTOR: usize = 512;
/// The label is in one of the first four sectors.
pub(super) const LABEL_BYTES: usize = 4 * SECTOR;
pub(crate) const LABEL_ID: [u8; 8] = *b"LABELONE";
pub(crate) const LABEL_TYPE: [u8; 8] = *b"LVM2 001";
pub(crate) const AREA_MAGIC: [u8; 16] = *b" LVM2 x[5A%r0N*>";
const MOST_AREAS: usize = 2;
/// `pvchange --metadataignore` has stopped this area from being kept up to date.
const IGNORED: u32 = 1;

/// LVM's `label_header`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LabelHeader {
    pub id: [u8; 8],
    pub sector: U64,
    /// Of the rest of the sector.
    pub crc: U32,
    pub offset: U32,
    pub kind: [u8; 8],
}

/// LVM's `mda_header`, with its first `raw_locn`. The second is for a change under way.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AreaHeader {
    /// Of the rest of the sector.
    pub crc: U32,
    pub magic: [u8; 16],
    pub version: U32,
    pub start: U64,
    pub size: U64,
    pub text_offset: U64,
    pub text_size: U64,
    pub text_crc: U32,
    pub flags: U32,
}

/// CRC-32 with another first value, and no inversion at the end.
pub(crate) struct Crc(crc32fast::Hasher);

impl Crc {
    fn new() -> Self {
        Self(crc32fast::Hasher::new_with_initial(!0xf597_a6cf))
    }

    fn finish(self) -> u32 {
        !self.0.finalize()
    }

    pub fn of(bytes: &[u8]) -> u32 {
        let mut crc = Self::new();
        crc.0.update(bytes);
        crc.finish()
    }
}

pub(super) struct Physical<'a, D> {
    pub disk: &'a D,
    /// Its bytes on the disk: all, or a partition's.
    pub bytes: Range<u64>,
    pub id: Id,
    /// Its metadata areas, as bytes of the disk. They lie within `bytes`.
    pub areas: Vec<Range<u64>>,
}

/// Where an area has its text. An area is a ring, so that may be in two pieces.
pub(super) struct Text {
    pieces: [Range<u64>; 2],
    /// Its length and checksum, by which equal copies are told.
    pub digest: (u64, u32),
}

impl<'a, D: Disk> Physical<'a, D> {
    /// `None` if these bytes of the disk do not start with a label.
    pub async fn find(disk: &'a D, bytes: Range<u64>) -> Result<Option<Self>, Fault> {
        if bytes.end - bytes.start < LABEL_BYTES as u64 {
            return Ok(None);
        }
        let start = read_bytes(disk, bytes.start, LABEL_BYTES).await?;
        let mut sectors = start.chunks(SECTOR).zip(0..);
        let Some((sector, number)) = sectors.find(|it| it.0.starts_with(&LABEL_ID)) else {
            return Ok(None);
        };
        let Some((id, areas)) = parse_label(sector, number, &bytes) else {
            let cause = format_args!("the LVM label of {disk} is damaged");
            return Err(Fault::new(cause, MEND));
        };
        Ok(Some(Self {
            disk,
            bytes,
            id,
            areas,
        }))
    }

    /// `None` if the area is not in use.
    pub async fn locate_text(&self, area: &Range<u64>) -> Result<Option<Text>, Fault> {
        let sector = read_bytes(self.disk, area.start, SECTOR).await?;
        let size = area.end - area.start;
        let header = AreaHeader::read_from_prefix(&sector).map(|it| it.0).ok();
        let header = header.filter(|it| {
            (it.magic, it.version.get(), it.crc.get()) == (AREA_MAGIC, 1, Crc::of(&sector[4..]))
                && (it.start.get(), it.size.get()) == (area.start - self.bytes.start, size)
        });
        let header = header.ok_or_else(|| self.damaged("has a damaged header"))?;
        let (offset, length) = (header.text_offset.get(), header.text_size.get());
        let ring = SECTOR as u64..size;
        if offset == 0 || header.flags.get() & IGNORED != 0 {
            return Ok(None);
        } else if !ring.contains(&offset) || length > ring.end - ring.start {
            return Err(self.damaged("lies outside its area"));
        } else if length > MAX_TEXT {
            return Err(self.damaged("is longer than 8MiB"));
        }
        let first = length.min(size - offset);
        let piece = |offset, length| area.start + offset..area.start + offset + length;
        Ok(Some(Text {
            pieces: [piece(offset, first), piece(ring.start, length - first)],
            digest: (length, header.text_crc.get()),
        }))
    }

    pub async fn read_text(&self, text: Text, wanted: &BTreeSet<&str>) -> Result<Metadata, Fault> {
        let (mut parser, mut builder) = (Parser::default(), Builder::new(wanted));
        let (mut crc, mut parsed) = (Crc::new(), Ok(()));
        for piece in text.pieces {
            for offset in piece.clone().step_by(MOST_BYTES) {
                let length = (piece.end - offset).min(MOST_BYTES as u64) as usize;
                let bytes = read_bytes(self.disk, offset, length).await?;
                crc.0.update(&bytes);
                parsed = parsed.and_then(|()| parser.feed(&bytes, &mut builder));
            }
        }
        // A wrong checksum explains any other flaw, so it is told first.
        if crc.finish() != text.digest.1 {
            return Err(self.damaged("has a wrong checksum"));
        }
        let parsed = parsed.and_then(|()| parser.finish(&mut builder));
        (parsed.and_then(|()| builder.finish())).map_err(|flaw| self.damaged(flaw))
    }

    fn damaged(&self, what: &str) -> Fault {
        let cause = format_args!("the LVM metadata on {} {what}", self.disk);
        Fault::new(cause, MEND)
    }
}

/// The label leads to a `pv_header`: the UUID, the size, and two lists that each end with zeroes.
fn parse_label(sector: &[u8], number: u64, bytes: &Range<u64>) -> Option<(Id, Vec<Range<u64>>)> {
    let (label, _) = LabelHeader::read_from_prefix(sector).ok()?;
    let crc = Crc::of(&sector[core::mem::offset_of!(LabelHeader, offset)..]);
    if (label.kind, label.sector.get(), label.crc.get()) != (LABEL_TYPE, number, crc) {
        return None;
    }
    let header = sector.get(label.offset.get() as usize..)?;
    let (id, lists) = (Id::parse(header.get(..32)?)?, header.get(40..)?);
    let places = lists.chunks_exact(16);
    let mut places = places.filter_map(|it| <[U64; 2]>::read_from_bytes(it).ok());
    places.find(|[offset, _]| offset.get() == 0)?;
    let mut areas = Vec::new();
    loop {
        let [offset, size] = places.next()?.map(U64::get);
        if offset == 0 {
            return Some((id, areas));
        }
        let start = bytes.start.checked_add(offset)?;
        let end = start.checked_add(size).filter(|&end| end <= bytes.end)?;
        if areas.len() == MOST_AREAS || size < SECTOR as u64 {
            return None;
        }
        areas.push(start..end);
    }
}
