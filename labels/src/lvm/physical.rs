//! A physical volume: its label, its metadata areas, and the text in each.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::metadata::{Builder, Metadata};
use super::syntax::Parser;
use super::{Id, MAX_TEXT, MEND};
use crate::{Disk, Fault, MOST_BYTES, read_bytes, size_of_disk};

pub(crate) const SECTOR: usize = 512;
/// The label is in one of the first four sectors.
pub(super) const LABEL_BYTES: usize = 4 * SECTOR;
pub(crate) const LABEL_ID: [u8; 8] = *b"LABELONE";
pub(crate) const LABEL_TYPE: [u8; 8] = *b"LVM2 001";
pub(crate) const AREA_MAGIC: [u8; 16] = *b" LVM2 x[5A%r0N*>";
const MOST_AREAS: usize = 2;
/// `pvchange --metadataignore` has stopped this area from being kept up to date.
const IGNORED: u32 = 1;
/// In a `pv_header_extension` of this version, the flag for a physical volume that is in a group.
const EXTENSION_VERSION: u32 = 2;
const IS_USED: u32 = 1;
/// The one metadata area of a physical volume that we make.
pub(super) const NEW_AREA: Range<u64> = 4096..super::document::FIRST_EXTENT;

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
    /// Whether its label says that it is in no group.
    pub is_unused: bool,
}

/// Where an area has its text. An area is a ring, so that may be in two pieces.
#[derive(Clone)]
pub(super) struct Text {
    pub pieces: [Range<u64>; 2],
    /// Its length and checksum, by which equal copies are told.
    pub digest: (u64, u32),
}

impl Text {
    /// It starts `offset` bytes into the `area`.
    fn at(area: &Range<u64>, offset: u64, digest @ (length, _): (u64, u32)) -> Self {
        let (start, ring) = (area.start + offset, area.start + SECTOR as u64);
        let first = length.min(area.end - start);
        Self {
            pieces: [start..start + first, ring..ring + length - first],
            digest,
        }
    }

    /// The place for the text that follows `current`. `None` unless the area has room for two of
    /// the longer, without which no later change could be made.
    pub fn after(current: Option<&Self>, area: &Range<u64>, digest: (u64, u32)) -> Option<Self> {
        let sector = SECTOR as u64;
        let (ring, offset) = (area.end - area.start - sector, |byte| {
            byte - area.start - sector
        });
        let (start, length) =
            current.map_or((0, 0), |it| (offset(it.pieces[0].start), it.digest.0));
        let fits = 2 * (length.max(digest.0) + sector) <= ring && ring.is_multiple_of(sector);
        fits.then(|| {
            Self::at(
                area,
                sector + (start + length).next_multiple_of(sector) % ring,
                digest,
            )
        })
    }
}

/// A sector that has LVM's checksum of what follows it at byte `crc_at`.
pub(crate) fn checked_sector(mut sector: Vec<u8>, crc_at: usize) -> Vec<u8> {
    sector.resize(SECTOR, 0);
    let crc = Crc::of(&sector[crc_at + 4..]);
    sector[crc_at..][..4].copy_from_slice(&crc.to_le_bytes());
    sector
}

/// The first sector of an area, in a physical volume that starts at byte `base`.
pub(super) fn area_header(base: u64, area: &Range<u64>, text: Option<&Text>) -> Vec<u8> {
    let (offset, (length, crc)) = text.map_or((0, (0, 0)), |it| {
        (it.pieces[0].start - area.start, it.digest)
    });
    let header = AreaHeader {
        crc: 0.into(),
        magic: AREA_MAGIC,
        version: 1.into(),
        start: (area.start - base).into(),
        size: (area.end - area.start).into(),
        text_offset: offset.into(),
        text_size: length.into(),
        text_crc: crc.into(),
        flags: 0.into(),
    };
    checked_sector(header.as_bytes().into(), 0)
}

/// The second sector of a whole disk of so many `bytes` that is in a group.
pub(super) fn label(id: Id, bytes: u64) -> Vec<u8> {
    let header = LabelHeader {
        id: LABEL_ID,
        sector: 1.into(),
        crc: 0.into(),
        offset: (size_of::<LabelHeader>() as u32).into(),
        kind: LABEL_TYPE,
    };
    let (data, area) = (
        [NEW_AREA.end, 0],
        [NEW_AREA.start, NEW_AREA.end - NEW_AREA.start],
    );
    let places = [data, [0, 0], area, [0, 0]].map(|it| it.map(U64::new));
    let extension = [EXTENSION_VERSION, IS_USED].map(U32::new);
    let parts = [
        header.as_bytes(),
        &id.0,
        &bytes.to_le_bytes(),
        places.as_bytes(),
        extension.as_bytes(),
    ];
    checked_sector(parts.concat(), core::mem::offset_of!(LabelHeader, crc))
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
        let Some((id, areas, is_unused)) = parse_label(sector, number, &bytes) else {
            let cause = format_args!("the LVM label of {disk} is damaged");
            return Err(Fault::new(cause, MEND));
        };
        Ok(Some(Self {
            disk,
            bytes,
            id,
            areas,
            is_unused,
        }))
    }

    /// The whole disk, as it is once it has a new [`label`].
    pub fn new(disk: &'a D, id: Id) -> Self {
        Self {
            disk,
            bytes: 0..size_of_disk(disk),
            id,
            areas: [NEW_AREA].into(),
            is_unused: false,
        }
    }

    /// Whether it is a whole disk without a group's text, as `pvcreate` or an interrupted change
    /// leaves one. A group's member has a text in each area that is kept up to date.
    pub async fn is_orphan(&self) -> Result<bool, Fault> {
        let mut may_be = self.is_unused;
        for area in &self.areas {
            if self.locate_text(area).await?.is_some() {
                return Ok(false);
            }
            may_be |= !self.ignores(area).await?;
        }
        Ok(may_be && self.bytes.start == 0)
    }

    pub async fn ignores(&self, area: &Range<u64>) -> Result<bool, Fault> {
        Ok(self.header_of(area).await?.flags.get() & IGNORED != 0)
    }

    async fn header_of(&self, area: &Range<u64>) -> Result<AreaHeader, Fault> {
        let sector = read_bytes(self.disk, area.start, SECTOR).await?;
        let size = area.end - area.start;
        let header = AreaHeader::read_from_prefix(&sector).map(|it| it.0).ok();
        let header = header.filter(|it| {
            (it.magic, it.version.get(), it.crc.get()) == (AREA_MAGIC, 1, Crc::of(&sector[4..]))
                && (it.start.get(), it.size.get()) == (area.start - self.bytes.start, size)
        });
        header.ok_or_else(|| self.damaged("has a damaged header"))
    }

    /// `None` if the area is not in use.
    pub async fn locate_text(&self, area: &Range<u64>) -> Result<Option<Text>, Fault> {
        let (header, size) = (self.header_of(area).await?, area.end - area.start);
        let (offset, length) = (header.text_offset.get(), header.text_size.get());
        let ring = SECTOR as u64..size;
        if offset == 0 || header.flags.get() & IGNORED != 0 {
            return Ok(None);
        } else if !ring.contains(&offset) || length > ring.end - ring.start {
            return Err(self.damaged("lies outside its area"));
        } else if length > MAX_TEXT {
            return Err(self.damaged("is longer than 8MiB"));
        }
        Ok(Some(Text::at(
            area,
            offset,
            (length, header.text_crc.get()),
        )))
    }

    pub async fn read_text(&self, text: &Text, wanted: &BTreeSet<&str>) -> Result<Metadata, Fault> {
        let (mut parser, mut builder) = (Parser::default(), Builder::new(wanted));
        let mut parsed = Ok(());
        let feed = |bytes: &[u8]| parsed = parsed.and_then(|()| parser.feed(bytes, &mut builder));
        // A wrong checksum explains any other flaw, so it is told first.
        self.read_pieces(text, feed).await?;
        let parsed = parsed.and_then(|()| parser.finish(&mut builder));
        (parsed.and_then(|()| builder.finish())).map_err(|flaw| self.damaged(flaw))
    }

    pub async fn read_pieces(&self, text: &Text, mut take: impl FnMut(&[u8])) -> Result<(), Fault> {
        let mut crc = Crc::new();
        for piece in &text.pieces {
            for offset in piece.clone().step_by(MOST_BYTES) {
                let length = (piece.end - offset).min(MOST_BYTES as u64) as usize;
                let bytes = read_bytes(self.disk, offset, length).await?;
                crc.0.update(&bytes);
                take(&bytes);
            }
        }
        let is_whole = crc.finish() == text.digest.1;
        is_whole
            .then_some(())
            .ok_or_else(|| self.damaged("has a wrong checksum"))
    }

    fn damaged(&self, what: &str) -> Fault {
        let cause = format_args!("the LVM metadata on {} {what}", self.disk);
        Fault::new(cause, MEND)
    }
}

/// The label leads to a `pv_header`: the UUID, the size, and two lists that each end with zeroes.
fn parse_label(
    sector: &[u8],
    number: u64,
    bytes: &Range<u64>,
) -> Option<(Id, Vec<Range<u64>>, bool)> {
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
            let extension = places
                .next()
                .map(|[it, _]| (it.get() as u32, (it.get() >> 32) as u32));
            return Some((id, areas, extension == Some((EXTENSION_VERSION, 0))));
        }
        let start = bytes.start.checked_add(offset)?;
        let end = start.checked_add(size).filter(|&end| end <= bytes.end)?;
        if areas.len() == MOST_AREAS || size < SECTOR as u64 {
            return None;
        }
        areas.push(start..end);
    }
}
