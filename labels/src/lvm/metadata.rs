//! What one copy of a group's text says. Only the volumes that are wanted are kept.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::vec::Vec;
use core::mem;
use core::str::FromStr;

use super::syntax::{Flaw, Listener};
use super::{Id, MAX_PHYSICAL_VOLUMES, MAX_STRIPES};

#[derive(Default, PartialEq, Eq)]
pub(super) struct Metadata {
    pub name: String,
    pub id: Option<Id>,
    pub seqno: Option<u64>,
    pub extent_sectors: u32,
    pub physical_volumes: Vec<PhysicalVolume>,
    pub volumes: BTreeMap<String, Volume>,
}

#[derive(Default, PartialEq, Eq)]
pub(super) struct PhysicalVolume {
    /// What segments call it, such as `pv0`.
    pub name: Vec<u8>,
    pub id: Option<Id>,
    pub first_sector: Option<u64>,
    pub extents: u32,
    /// The group has been changed without it, so its data may be stale.
    pub is_marked_missing: bool,
}

#[derive(Default, PartialEq, Eq)]
pub(super) struct Volume {
    pub id: Option<Id>,
    pub is_writable: bool,
    pub is_visible: bool,
    /// What it is, if not a linear or striped volume.
    pub other_kind: Option<&'static str>,
    /// In order, and without gaps.
    pub segments: Vec<Segment>,
    /// Those of all its segments, in a row.
    pub stripes: Vec<Stripe>,
    pub extents: u64,
    stated_segments: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Segment {
    pub stripes: usize,
    pub chunk_sectors: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stripe {
    pub physical_volume: u16,
    pub first_extent: u32,
    pub extents: u32,
}

/// A segment whose section is open.
#[derive(Default)]
struct Draft {
    segment: Segment,
    start: Option<u64>,
    extents: u32,
    is_striped: bool,
    stripes: Vec<Stripe>,
    /// Between the two items of a stripe: its physical volume, unless it is on another volume.
    named: Option<Option<u16>>,
    is_stacked: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Section {
    #[default]
    Top,
    Group,
    PhysicalVolumes,
    PhysicalVolume,
    Volumes,
    Volume,
    Segment,
}

pub(super) struct Builder<'a> {
    wanted: &'a BTreeSet<&'a str>,
    metadata: Metadata,
    section: Section,
    /// How many sections are open within one that means nothing to us.
    skipped: u32,
    name: Option<&'a str>,
    volume: Volume,
    draft: Draft,
    /// The stripes of every volume, to see that none overlap.
    stripes: Vec<Stripe>,
    /// The wanted volumes that another one's segment depends on, with what that makes them.
    claimed: BTreeMap<&'a str, &'static str>,
}

const INCOMPLETE: Flaw = "lacks a field, or has one that cannot be";
const TOO_LARGE: Flaw = "has more than 256 physical volumes, or 16384 stripes";
const SNAPSHOT: &str = "a snapshot";

impl<'a> Builder<'a> {
    pub fn new(wanted: &'a BTreeSet<&'a str>) -> Self {
        Self {
            wanted,
            metadata: Metadata::default(),
            section: Section::Top,
            skipped: 0,
            name: None,
            volume: Volume::default(),
            draft: Draft::default(),
            stripes: Vec::new(),
            claimed: BTreeMap::new(),
        }
    }

    pub fn finish(mut self) -> Result<Metadata, Flaw> {
        let group = &mut self.metadata;
        if group.id.is_none() || group.seqno.is_none() || group.extent_sectors == 0 {
            return Err(INCOMPLETE);
        }
        let ids: BTreeSet<_> = group.physical_volumes.iter().map(|it| it.id).collect();
        if ids.len() < group.physical_volumes.len() {
            return Err("lists a physical volume twice");
        }
        self.stripes.sort_unstable();
        let overlap = |[a, b]: &[Stripe; 2]| {
            a.physical_volume == b.physical_volume && a.first_extent + a.extents > b.first_extent
        };
        if self.stripes.array_windows().any(overlap) {
            return Err("gives the same extents to two segments");
        }
        for (name, kind) in self.claimed {
            // A snapshot is hidden on the disk, although `lvs` lists it.
            let volume = group.volumes.get_mut(name);
            if let Some(volume) = volume.filter(|it| it.other_kind.is_none() || kind == SNAPSHOT) {
                volume.other_kind = Some(kind);
            }
        }
        Ok(self.metadata)
    }

    fn wanted(&self, name: &[u8]) -> Option<&'a str> {
        self.wanted.get(str::from_utf8(name).ok()?).copied()
    }

    fn claim(&mut self, name: &[u8], kind: &'static str) {
        self.claimed.extend(self.wanted(name).zip(Some(kind)));
    }

    fn take_stripe_item(&mut self, item: &[u8]) -> Result<(), Flaw> {
        let draft = &mut self.draft;
        match draft.named.take() {
            None => {
                let mut known = self.metadata.physical_volumes.iter();
                draft.named = Some(known.position(|it| it.name == item).map(|it| it as u16));
            }
            Some(None) => draft.is_stacked = true,
            Some(_) if self.stripes.len() + draft.stripes.len() >= MAX_STRIPES => {
                return Err(TOO_LARGE);
            }
            Some(Some(physical_volume)) => draft.stripes.push(Stripe {
                physical_volume,
                first_extent: number(item)?,
                extents: 0,
            }),
        }
        Ok(())
    }

    fn end_segment(&mut self) -> Result<(), Flaw> {
        let (mut draft, volume) = (mem::take(&mut self.draft), &mut self.volume);
        if draft.is_stacked {
            (volume.other_kind).get_or_insert("being moved, or built on another volume");
        }
        if !draft.is_striped || draft.is_stacked {
            volume.other_kind.get_or_insert("of an unknown kind");
            return Ok(());
        }
        let count = draft.stripes.len() as u32;
        let is_next = draft.start == Some(volume.extents) || volume.other_kind.is_some();
        let is_even = draft.extents > 0 && draft.extents.is_multiple_of(count);
        if !is_next || !is_even || draft.named.is_some() || draft.segment.stripes != count as usize
        {
            return Err("has a segment that does not add up");
        }
        for stripe in &mut draft.stripes {
            stripe.extents = draft.extents / count;
            let room = self.metadata.physical_volumes[usize::from(stripe.physical_volume)].extents;
            if (stripe.first_extent.checked_add(stripe.extents)).is_none_or(|end| end > room) {
                return Err("has a segment that passes the end of its physical volume");
            }
        }
        volume.extents += u64::from(draft.extents);
        volume.segments.push(draft.segment);
        volume.stripes.extend(&draft.stripes);
        self.stripes.extend(draft.stripes);
        Ok(())
    }

    fn end_volume(&mut self) -> Result<(), Flaw> {
        let mut volume = mem::take(&mut self.volume);
        let Some(name) = self.name.take() else {
            return Ok(());
        };
        if !volume.is_visible {
            (volume.other_kind).get_or_insert("a hidden part of another volume");
        }
        let is_whole = volume.extents > 0 && volume.segments.len() == volume.stated_segments;
        if volume.id.is_none() || !is_whole && volume.other_kind.is_none() {
            return Err(INCOMPLETE);
        }
        match self.metadata.volumes.insert(name.into(), volume) {
            Some(_) => Err("lists a volume twice"),
            None => Ok(()),
        }
    }
}

impl Listener for Builder<'_> {
    fn open(&mut self, name: &[u8]) -> Result<(), Flaw> {
        let group = &mut self.metadata;
        self.section = match (self.section, name) {
            (Section::Top, _) if group.name.is_empty() => {
                group.name = String::from_utf8_lossy(name).into();
                Section::Group
            }
            (Section::Top, _) => return Err("describes two groups"),
            (Section::Group, b"physical_volumes") if self.skipped == 0 => Section::PhysicalVolumes,
            (Section::Group, b"logical_volumes") if self.skipped == 0 => Section::Volumes,
            (Section::PhysicalVolumes, _) => {
                if group.physical_volumes.len() == MAX_PHYSICAL_VOLUMES {
                    return Err(TOO_LARGE);
                }
                group.physical_volumes.push(PhysicalVolume {
                    name: name.into(),
                    ..PhysicalVolume::default()
                });
                Section::PhysicalVolume
            }
            (Section::Volumes, _) => {
                self.name = self.wanted(name);
                Section::Volume
            }
            (Section::Volume, _) => Section::Segment,
            (same, _) => {
                self.skipped += 1;
                same
            }
        };
        Ok(())
    }

    fn close(&mut self) -> Result<(), Flaw> {
        self.section = match self.section {
            same if self.skipped > 0 => {
                self.skipped -= 1;
                same
            }
            Section::Top | Section::Group => Section::Top,
            Section::PhysicalVolumes | Section::Volumes => Section::Group,
            Section::PhysicalVolume => {
                let last = self.metadata.physical_volumes.last();
                let last = last.filter(|it| it.id.is_some() && it.first_sector.is_some());
                last.map(|_| Section::PhysicalVolumes).ok_or(INCOMPLETE)?
            }
            Section::Volume => self.end_volume().map(|()| Section::Volumes)?,
            Section::Segment => self.end_segment().map(|()| Section::Volume)?,
        };
        Ok(())
    }

    fn value(&mut self, key: &[u8], value: &[u8]) -> Result<(), Flaw> {
        let (group, volume, draft) = (&mut self.metadata, &mut self.volume, &mut self.draft);
        match (self.section, key) {
            _ if self.skipped > 0 => {}
            (Section::Top, b"version") if value != b"1" => return Err("is of a later format"),
            (Section::Group, b"id") => group.id = Id::parse(value),
            (Section::Group, b"seqno") => group.seqno = Some(number(value)?),
            (Section::Group, b"extent_size") => group.extent_sectors = number(value)?,
            (Section::PhysicalVolume, _) => {
                let it = group.physical_volumes.last_mut().ok_or(INCOMPLETE)?;
                match key {
                    b"id" => it.id = Id::parse(value),
                    b"pe_start" => it.first_sector = Some(number(value)?),
                    b"pe_count" => it.extents = number(value)?,
                    b"status" | b"flags" => it.is_marked_missing |= value == b"MISSING",
                    _ => {}
                }
            }
            (Section::Volume, b"id") => volume.id = Id::parse(value),
            (Section::Volume, b"segment_count") => volume.stated_segments = number(value)?,
            // LVM may ignore an unknown word in `flags`, but not one in `status`.
            (Section::Volume, b"status" | b"flags") => match value {
                b"WRITE" | b"WRITE_LOCKED" => volume.is_writable = true,
                b"VISIBLE" => volume.is_visible = true,
                b"READ" | b"FIXED_MINOR" => {}
                _ if key == b"flags" => {}
                _ => volume.other_kind = Some("being moved, converted or merged"),
            },
            (Section::Segment, b"start_extent") => draft.start = Some(number(value)?),
            (Section::Segment, b"extent_count") => draft.extents = number(value)?,
            (Section::Segment, b"type") if value == b"striped" => draft.is_striped = true,
            (Section::Segment, b"type") => volume.other_kind = Some(kind_of(value)),
            (Section::Segment, b"stripe_count") => draft.segment.stripes = number(value)?,
            (Section::Segment, b"stripe_size") => draft.segment.chunk_sectors = number(value)?,
            (Section::Segment, b"stripes") => self.take_stripe_item(value)?,
            // A write to an origin would change its snapshots too.
            (Section::Segment, b"origin" | b"external_origin") => {
                self.claim(value, "the origin of a snapshot");
            }
            (Section::Segment, b"cow_store" | b"merging_store") => self.claim(value, SNAPSHOT),
            _ => {}
        }
        Ok(())
    }
}

pub(super) fn number<T: FromStr>(value: &[u8]) -> Result<T, Flaw> {
    let parsed = str::from_utf8(value).ok().and_then(|it| it.parse().ok());
    parsed.ok_or(INCOMPLETE)
}

fn kind_of(segment_type: &[u8]) -> &'static str {
    const KINDS: [(&str, &str); 10] = [
        ("thin-pool", "a thin pool"),
        ("thin", "a thin volume"),
        ("raid", "a RAID volume"),
        ("mirror", "a mirror"),
        ("cache-pool", "a cache pool"),
        ("cache", "a cached volume"),
        ("writecache", "a cached volume"),
        ("snapshot", SNAPSHOT),
        ("vdo", "a VDO volume"),
        ("integrity", "an integrity volume"),
    ];
    let known = (KINDS.iter()).find(|(start, _)| segment_type.starts_with(start.as_bytes()));
    known.map_or("of an unknown kind", |it| it.1)
}
