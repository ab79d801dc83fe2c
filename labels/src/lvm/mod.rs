//! LVM2 volume groups: their linear and striped volumes.
//!
//! A physical volume is a whole disk, or a GPT partition of the type "Linux LVM". No label is looked
//! for anywhere else, and no extent may cover one, so what a volume holds is never interpreted.

mod document;
mod editor;
mod metadata;
mod outline;
pub(crate) mod physical;
mod plan;
mod syntax;

use alloc::collections::{BTreeMap, BTreeSet, btree_map::Entry};
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::{self, Display, Write};
use core::ops::Range;

use crate::{Disk, Fault, Map, gpt, read_bytes, size_of_disk};
use document::Document;
pub use editor::Editor;
use metadata::Metadata;
use physical::{LABEL_BYTES, Physical, SECTOR, Text};
pub use plan::Plan;

/// The most physical volumes in a group.
pub const MAX_PHYSICAL_VOLUMES: usize = 256;
/// The most stripes in all the segments of a group. A linear segment is one.
pub const MAX_STRIPES: usize = 16384;
const MAX_TEXT: u64 = 8 << 20;
/// The most text that is held whole, to list or change a group. A default area holds half of it.
const MAX_HELD_TEXT: u64 = 1 << 20;

const MEND: &str = "check the group in Linux with `pvck` and `vgck`, and mend it there";
const LIST_DRIVES: &str = "attach each of the group's drives, and list it in `drives`";

/// One of LVM's UUIDs. It prints as LVM prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id([u8; 32]);

impl Id {
    /// A new one.
    pub fn from_random(bytes: [u8; 32]) -> Self {
        const LETTERS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
        Self(bytes.map(|it| LETTERS[usize::from(it) % LETTERS.len()]))
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let letters = Vec::from_iter(text.iter().copied().filter(|&it| it != b'-'));
        let is_letter = |it: &u8| it.is_ascii_alphanumeric() || b"!#".contains(it);
        let id = Self(letters.try_into().ok()?);
        id.0.iter().all(is_letter).then_some(id)
    }
}

impl Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (place, &letter) in self.0.iter().enumerate() {
            if matches!(place, 6 | 10 | 14 | 18 | 22 | 26) {
                f.write_char('-')?;
            }
            f.write_char(letter.into())?;
        }
        Ok(())
    }
}

/// A volume that can be served. No other volume of its group has any of its blocks.
#[derive(Debug)]
pub struct Volume<D> {
    /// Its own UUID.
    pub id: Id,
    /// Whether LVM lets it be written.
    pub is_writable: bool,
    /// Its blocks. They have the same size on all its disks.
    pub map: Map<D>,
}

/// A group, as the newest copy of its metadata that is whole describes it.
pub struct Group<'a, D> {
    metadata: Metadata,
    found: Vec<Physical<'a, D>>,
    /// The first fault of each disk. The group is read without the labels that have one.
    pub warnings: Vec<Fault>,
}

/// What has been learnt from the disks so far.
struct Search<'a, D> {
    found: Vec<Physical<'a, D>>,
    /// With the index of the physical volume that has it, and its place there.
    newest: Option<(Metadata, usize, Text)>,
    /// The disks that have no physical volume.
    bare: Vec<&'a D>,
    /// The first fault of each of the others.
    damage: Vec<Fault>,
    /// The name of the group in each text that has been read, by its digest.
    seen: BTreeMap<(u64, u32), String>,
    conflict: Option<&'static str>,
}

/// Reads the group called `name` from those of its `disks` that are there. It can then give the
/// `wanted` volumes.
pub async fn read<'a, D: Disk>(
    name: &str,
    disks: &'a [D],
    wanted: &BTreeSet<&str>,
) -> Result<Group<'a, D>, Fault> {
    let search = Search::run(name, disks, wanted).await?;
    let warnings = search.warnings();
    let Some((metadata, ..)) = search.newest else {
        return Err(absent(warnings));
    };
    Ok(Group {
        metadata,
        found: search.found,
        warnings,
    })
}

fn absent(warnings: Vec<Fault>) -> Fault {
    let cause = "none of its group's drives that are there has the group's metadata";
    let first = warnings.into_iter().next();
    first.unwrap_or_else(|| Fault::new(cause, LIST_DRIVES))
}

fn incomplete() -> Fault {
    let cause = "its group has a physical volume that is missing, or there twice";
    Fault::new(cause, LIST_DRIVES)
}

/// What a group holds.
pub struct Listing {
    /// The bytes of all its extents.
    pub bytes: u64,
    /// Those that no volume has.
    pub free_bytes: u64,
    /// Each volume's name and bytes, and its kind if it cannot be served.
    pub volumes: Vec<(String, u64, Option<&'static str>)>,
    /// The first thing that is wrong with its drives.
    pub problem: Option<Fault>,
}

/// Lists the group called `name`.
pub async fn list(name: &str, disks: &[impl Disk]) -> Result<Listing, Fault> {
    let search = Search::run(name, disks, &BTreeSet::new()).await?;
    let text = search.newest_text().await?;
    let document = Document::parse(text.ok_or_else(|| absent(search.warnings()))?).await?;
    let bytes = |extents: u64| extents.saturating_mul(document.extent_bytes());
    let (group, free) = (&document.metadata, document.free());
    let visible = group.volumes.iter().filter(|(_, it)| it.is_visible);
    let entry = |(name, it): (&String, &metadata::Volume)| {
        (
            name.clone(),
            document.bytes_of(name).unwrap_or(0),
            it.other_kind,
        )
    };
    let is_found = |id| search.found.iter().any(|it| Some(it.id) == id);
    let is_whole = group.physical_volumes.iter().all(|it| is_found(it.id));
    let warning = search.warnings().into_iter().next();
    Ok(Listing {
        problem: warning.or_else(|| (!is_whole).then(incomplete)),
        bytes: bytes(
            group
                .physical_volumes
                .iter()
                .map(|it| u64::from(it.extents))
                .sum(),
        ),
        free_bytes: bytes(free.values().flatten().map(|it| it.len() as u64).sum()),
        volumes: visible.map(entry).collect(),
    })
}

impl<'a, D: Disk> Search<'a, D> {
    async fn run(name: &str, disks: &'a [D], wanted: &BTreeSet<&str>) -> Result<Self, Fault> {
        let mut search = Self {
            found: Vec::new(),
            newest: None,
            bare: Vec::new(),
            damage: Vec::new(),
            seen: BTreeMap::new(),
            conflict: None,
        };
        for disk in disks {
            let fault = search.add(disk, name, wanted).await.err();
            search.damage.extend(fault);
        }
        let cure = "list only the drives of one group, give no other partition of theirs the \
                    type \"Linux LVM\", and check the group in Linux with `vgck`";
        (search.conflict).map_or(Ok(search), |conflict| Err(Fault::new(conflict, cure)))
    }

    fn warnings(&self) -> Vec<Fault> {
        let bare = self.bare.iter().map(|disk| {
            let cause = format_args!("{disk} has no LVM physical volume");
            let cure = "list the drives that `pvs` shows in Linux; \
                        a partition must be in a GPT, and have the type \"Linux LVM\"";
            Fault::new(cause, cure)
        });
        self.damage.iter().cloned().chain(bare).collect()
    }

    async fn newest_text(&self) -> Result<Option<Vec<u8>>, Fault> {
        let Some((_, index, text)) = &self.newest else {
            return Ok(None);
        };
        if text.digest.0 > MAX_HELD_TEXT {
            let cause = "its group's metadata is longer than 1MiB";
            return Err(Fault::new(cause, "list and change the group in Linux"));
        }
        let mut bytes = Vec::with_capacity(text.digest.0 as usize);
        let take = |piece: &[u8]| bytes.extend(piece);
        self.found[*index].read_pieces(text, take).await?;
        Ok(Some(bytes))
    }

    /// Takes all that is whole from the disk, and gives its first fault.
    async fn add(&mut self, disk: &'a D, name: &str, wanted: &BTreeSet<&str>) -> Result<(), Fault> {
        let (mut places, mut fault) = (Vec::new(), None);
        if gpt::is_protective_mbr(&read_bytes(disk, 0, SECTOR).await?) {
            let table = gpt::read(disk).await?;
            let byte = |block: u64| block.saturating_mul(1 << disk.block_shift());
            let marked = (table.partitions.iter()).filter(|it| it.kind == gpt::LINUX_LVM);
            places.extend(marked.map(|it| byte(it.blocks.start)..byte(it.blocks.end)));
            fault = table.warning;
        } else {
            places.push(0..size_of_disk(disk));
        }
        let before = self.found.len();
        for bytes in places.into_iter().take(MAX_PHYSICAL_VOLUMES - before) {
            let found = Physical::find(disk, bytes).await;
            let Ok(Some(physical)) = found else {
                fault = fault.or(found.err());
                continue;
            };
            for area in &physical.areas {
                fault = fault.or(self.read_area(&physical, area, name, wanted).await.err());
            }
            self.found.push(physical);
        }
        if fault.is_none() && self.found.len() == before {
            self.bare.push(disk);
        }
        fault.map_or(Ok(()), Err)
    }

    async fn read_area(
        &mut self,
        physical: &Physical<'a, D>,
        area: &Range<u64>,
        name: &str,
        wanted: &BTreeSet<&str>,
    ) -> Result<(), Fault> {
        let Some(text) = physical.locate_text(area).await? else {
            return Ok(());
        };
        let digest = text.digest;
        if let Entry::Vacant(entry) = self.seen.entry(digest) {
            let copy = physical.read_text(&text, wanted).await?;
            entry.insert(copy.name.clone());
            if copy.name == name {
                self.weigh(copy, text);
            }
        }
        match &self.seen[&digest] {
            own if own == name => Ok(()),
            other => Err(Fault::new(
                format_args!("{} belongs to the group {other:?}", physical.disk),
                "correct `name` or `drives` of the [[volume_group]]",
            )),
        }
    }

    /// A change reaches the disks one by one, so the highest sequence number counts.
    fn weigh(&mut self, copy: Metadata, text: Text) {
        match self.newest.as_ref().map(|it| &it.0) {
            Some(newest) if newest.id != copy.id => {
                self.conflict = Some("its group's drives hold two groups of that name");
            }
            Some(newest) if newest.seqno == copy.seqno && *newest != copy => {
                self.conflict = Some("its group's drives disagree about the same change");
            }
            Some(newest) if newest.seqno >= copy.seqno => {}
            _ => self.newest = Some((copy, self.found.len(), text)),
        }
    }
}

impl<'a, D: Disk> Group<'a, D> {
    /// The disks that have one of its physical volumes.
    pub fn disks(&self) -> impl Iterator<Item = &'a D> {
        let listed = &self.metadata.physical_volumes;
        let own = (self.found.iter()).filter(|it| listed.iter().any(|own| own.id == Some(it.id)));
        own.map(|it| it.disk)
    }

    /// The bytes that one of the volumes that were wanted has in linear and striped segments.
    pub fn bytes_of(&self, name: &str) -> u64 {
        let extents = self.metadata.volumes.get(name).map_or(0, |it| it.extents);
        extents.saturating_mul(u64::from(self.metadata.extent_sectors) * SECTOR as u64)
    }

    /// One of the volumes that were wanted, if it is linear or striped, and whole.
    pub fn volume(&self, name: &str) -> Result<Volume<D::Id>, Fault> {
        let volume = self.metadata.volumes.get(name);
        let Some((volume, id)) = volume.and_then(|it| Some((it, it.id?))) else {
            let cure =
                "use a name that `pollux volume` lists, or give the namespace a `size` to make it";
            return Err(Fault::new("its group has no such volume", cure));
        };
        if let Some(kind) = volume.other_kind {
            let cure = "export only linear and striped volumes that have no snapshots";
            return Err(Fault::new(format_args!("it is {kind}"), cure));
        }
        let unfit = || {
            let cause = "its extents and stripes are not whole blocks of one size on its drives";
            Fault::new(cause, "make it anew in Linux, on drives of one block size")
        };
        let extent_bytes = u64::from(self.metadata.extent_sectors) * SECTOR as u64;
        let (mut map, mut stripes, mut shift) = (Map::default(), &volume.stripes[..], None);
        for segment in &volume.segments {
            let own = stripes.split_off(..segment.stripes).ok_or_else(unfit)?;
            let (mut starts, mut stripe_blocks, mut chunk_blocks) = (Vec::new(), 0, 0);
            for stripe in own {
                let (disk, first) = extents_of(
                    &self.metadata,
                    &self.found,
                    stripe.physical_volume,
                    extent_bytes,
                )?;
                let shift = *shift.get_or_insert(disk.block_shift());
                let blocks = |bytes: u64| {
                    let fits = shift == disk.block_shift() && bytes.is_multiple_of(1 << shift);
                    fits.then_some(bytes >> shift).ok_or_else(unfit)
                };
                let start = blocks(first + u64::from(stripe.first_extent) * extent_bytes)?;
                starts.push((disk.id(), start));
                stripe_blocks = blocks(u64::from(stripe.extents) * extent_bytes)?;
                chunk_blocks = blocks(u64::from(segment.chunk_sectors) * SECTOR as u64)?;
            }
            (map.push(&starts, stripe_blocks, chunk_blocks)).ok_or_else(unfit)?;
        }
        Ok(Volume {
            id,
            is_writable: volume.is_writable,
            map,
        })
    }
}

/// The disk of a physical volume, and the byte at which its extents start. They all fit.
fn extents_of<'a, D: Disk>(
    metadata: &Metadata,
    found: &[Physical<'a, D>],
    index: u16,
    extent_bytes: u64,
) -> Result<(&'a D, u64), Fault> {
    let listed = &metadata.physical_volumes[usize::from(index)];
    let mut found = found.iter().filter(|it| Some(it.id) == listed.id);
    let physical = match (found.next(), found.next()) {
        (Some(only), None) => only,
        (Some(one), Some(other)) => {
            let (one, other) = (one.disk, other.disk);
            let cause = format_args!("{one} and {other} hold copies of one physical volume");
            return Err(Fault::new(cause, "take the copy out of `drives`"));
        }
        (None, _) => {
            let id = fmt::from_fn(|f| listed.id.iter().try_for_each(|it| it.fmt(f)));
            let cause = format_args!("a part of it is on the missing physical volume {id}");
            return Err(Fault::new(cause, LIST_DRIVES));
        }
    };
    let (disk, bytes) = (physical.disk, &physical.bytes);
    if listed.is_marked_missing {
        let cause = format_args!("a part of it is on {disk}, which LVM has marked as missing");
        let cure = "bring it back in Linux, with `vgextend --restoremissing`";
        return Err(Fault::new(cause, cure));
    }
    let extents = || {
        let offset = listed.first_sector?.checked_mul(SECTOR as u64)?;
        let start = bytes.start.checked_add(offset)?;
        let end = start.checked_add(extent_bytes.checked_mul(listed.extents.into())?)?;
        let is_clear = (physical.areas.iter()).all(|it| it.end <= start || end <= it.start);
        (offset >= LABEL_BYTES as u64 && end <= bytes.end && is_clear).then_some(start)
    };
    let start = extents().ok_or_else(|| {
        let cause = format_args!("the extents on {disk} pass its end, or cover its labels");
        Fault::new(cause, MEND)
    })?;
    Ok((disk, start))
}
