//! Works out changes to a group: new drives, and volumes that are made, grown or deleted.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use super::document::{Document, FIRST_EXTENT};
use super::metadata::Stripe;
use super::physical::{AREA_MAGIC, Crc, LABEL_ID, NEW_AREA, Physical, SECTOR, area_header, label};
use super::plan::{Area, Plan, Step};
use super::{Group, Id, Search, incomplete};
use crate::{
    Disk, Fault, MOST_BYTES, end_turn, gpt, places_of_blankness, read_bytes, size_of_disk,
};

const MIB: u64 = 1 << 20;
/// The most bytes of text that one plan holds.
const MAX_PLANNED: usize = 2 << 20;
/// LVM keeps names that start so, or that have such a part, for volumes of its own.
const RESERVED_STARTS: &str = "- . snapshot pvmove";
const RESERVED_PARTS: &str = "_cdata _cmeta _corig _cpool _cvol _imeta _iorig _mimage _mlog \
                              _pmspare _rimage _rmeta _tdata _tmeta _vdata _vorigin _wcorig";
/// The two names together, as device-mapper has room for them.
const MAX_NAMES: usize = 120;

/// A group that may be changed, as it will be after its [`Plan`].
pub struct Editor<'a, D: Disk> {
    /// `None` only after a failure.
    document: Option<Document>,
    found: Vec<Physical<'a, D>>,
    areas: Vec<Area<D::Id>>,
    /// The disks that are not in the group and could be, and whether each is known to be unused.
    outsiders: Vec<(&'a D, bool)>,
    plan: Plan<D::Id>,
    planned_bytes: usize,
}

impl<'a, D: Disk<Id: PartialEq>> Editor<'a, D> {
    /// Reads the group, or begins it with `id` if none of its `disks` has it.
    pub async fn open(name: &str, disks: &'a [D], id: Id) -> Result<Self, Fault> {
        let search = Search::run(name, disks, &BTreeSet::new()).await?;
        if let Some(fault) = search.damage.first() {
            return Err(fault.clone());
        }
        let document = match search.newest_text().await? {
            Some(text) => Document::parse(text).await?,
            None => {
                check_name(name, "")
                    .map(|()| Document::empty(name, id))?
                    .await?
            }
        };
        if let Some(what) = document.outline.obstacle() {
            let cause = format_args!("Pollux changes no group that has {what}");
            return Err(Fault::new(cause, "make the change in Linux"));
        }
        let (mut found, mut areas) = (search.found, Vec::new());
        let listed = &document.metadata.physical_volumes;
        let mut outsiders = Vec::from_iter(search.bare.into_iter().map(|disk| (disk, false)));
        for other in found.extract_if(.., |it| listed.iter().all(|own| own.id != Some(it.id))) {
            outsiders.extend(
                other
                    .is_orphan()
                    .await?
                    .then_some((other.disk, other.is_unused)),
            );
        }
        if found.len() != listed.len() {
            return Err(incomplete());
        }
        for physical in &found {
            for bytes in &physical.areas {
                if !physical.ignores(bytes).await? {
                    areas.push(Area {
                        disk: physical.disk.id(),
                        base: physical.bytes.start,
                        bytes: bytes.clone(),
                        text: physical.locate_text(bytes).await?,
                    });
                }
            }
        }
        Ok(Self {
            document: Some(document),
            found,
            areas,
            outsiders,
            plan: Plan::new(),
            planned_bytes: 0,
        })
    }

    fn document(&self) -> Result<&Document, Fault> {
        let gone = || Fault::new("an earlier change failed", "try again");
        self.document.as_ref().ok_or_else(gone)
    }

    /// Makes the edited document the current one, and gives its text.
    async fn edit(&mut self, edits: Vec<super::document::Edit>) -> Result<Rc<[u8]>, Fault> {
        self.planned_bytes += self.document()?.text.len();
        let document = (self.document.take()).filter(|_| self.planned_bytes <= MAX_PLANNED);
        let too_much = || Fault::new("the change is too large", "add fewer drives at a time");
        let next = document.ok_or_else(too_much)?.edited(edits).await?;
        Ok(self.document.insert(next).text[..].into())
    }

    /// Whether the group is on any disk.
    pub fn exists(&self) -> bool {
        !self.found.is_empty()
    }

    /// Brings the copies of the metadata up to date that an interrupted change has not reached.
    pub fn complete_copies(&mut self) -> Result<(), Fault> {
        let text: Rc<[u8]> = self.document()?.text[..].into();
        let digest = Some((text.len() as u64, Crc::of(&text)));
        let is_old = |it: &mut Area<_>| it.text.as_ref().map(|it| it.digest) != digest;
        let mut old = Vec::from_iter(self.areas.extract_if(.., is_old));
        if !old.is_empty() {
            self.plan.commit(&mut old, &text)?;
            let summary = "older copies of its metadata are brought up to date";
            self.plan.summary.push(summary.into());
        }
        self.areas.extend(old);
        Ok(())
    }

    /// Adds the disks that are blank, and those others that `may_overwrite` picks.
    pub async fn add_disks(
        &mut self,
        may_overwrite: impl Fn(&D) -> bool,
        new_id: &mut impl FnMut() -> Id,
    ) -> Result<(), Fault> {
        for (disk, is_unused) in core::mem::take(&mut self.outsiders) {
            match if is_unused {
                None
            } else {
                contents(disk).await?
            } {
                None => {}
                Some(what) if may_overwrite(disk) => {
                    self.plan.overwritten.push(format!("{disk} {what}"));
                }
                Some(_) => continue,
            }
            self.add_disk(disk, new_id()).await?;
        }
        Ok(())
    }

    async fn add_disk(&mut self, disk: &'a D, id: Id) -> Result<(), Fault> {
        let (bytes, on) = (size_of_disk(disk), disk.id());
        if (self.found.iter()).any(|it| it.disk.block_shift() != disk.block_shift()) {
            let cause = format_args!("{disk} has another block size than its group's drives");
            return Err(Fault::new(cause, "put it in a group of its own"));
        }
        let edit = self.document()?.add_physical_volume(id, bytes);
        let too_small = || Fault::new(format_args!("{disk} holds no extent"), "use a larger one");
        let text = self.edit([edit.ok_or_else(too_small)?].into()).await?;

        // Other labels have their copies at the end of a disk.
        let wiped = [0..FIRST_EXTENT, bytes - MIB..bytes];
        self.plan.steps.extend(wiped.map(|it| Step::Zero(on, it)));
        self.plan.steps.push(Step::Flush);
        // With a header first, what a power cut leaves still counts as blank.
        (self.plan).write(on, NEW_AREA.start, &area_header(0, &NEW_AREA, None));
        self.plan.steps.push(Step::Flush);
        let mut own = [Area {
            disk: on,
            base: 0,
            bytes: NEW_AREA,
            text: None,
        }];
        self.plan.write(on, SECTOR as u64, &label(id, bytes));
        self.plan.steps.push(Step::Flush);
        // The new drive comes last, so that it never has a text that the others lack.
        self.plan.commit(&mut self.areas, &text)?;
        self.plan.commit(&mut own, &text)?;
        self.areas.extend(own);
        self.found.push(Physical::new(disk, id));
        self.plan.summary.push(format!("{disk} joins"));
        Ok(())
    }

    /// Makes each volume, or grows it, so that it has at least so many bytes.
    pub async fn provide(
        &mut self,
        sizes: &BTreeMap<&str, u64>,
        new_id: &mut impl FnMut() -> Id,
    ) -> Result<(), Fault> {
        let document = self.document()?;
        let (extent_bytes, mut free) = (document.extent_bytes(), document.free());
        free.retain(|index, _| document.outline.allocatable.contains(index));
        let places = free.keys().map(|&index| {
            let place = super::extents_of(&document.metadata, &self.found, index, extent_bytes);
            Ok((index, place?))
        });
        let places = places.collect::<Result<BTreeMap<_, _>, Fault>>()?;
        let (mut edits, mut steps, mut summary) = (Vec::new(), Vec::new(), Vec::new());
        for (&name, &size) in sizes {
            let had = document.bytes_of(name);
            let lacking = size.saturating_sub(had.unwrap_or(0)).div_ceil(extent_bytes);
            if lacking == 0 {
                continue;
            } else if had.is_none() {
                check_name(&document.metadata.name, name)?;
            }
            let volume = document.metadata.volumes.get(name);
            if let Some(kind) = volume.and_then(|it| it.other_kind) {
                return Err(Fault::new(
                    format_args!("the volume {name:?} is {kind}"),
                    "remove its `size`",
                ));
            }
            let last = volume.and_then(|it| it.stripes.last());
            let runs = allocate(&mut free, lacking, last).map_err(|short| {
                let short = (short * extent_bytes).div_ceil(MIB);
                let cause = format_args!("its group lacks {short}MiB for the volume {name:?}");
                Fault::new(cause, "lower `size`, add a blank drive, or delete a volume")
            })?;
            for run in &runs {
                let (disk, first) = places[&run.physical_volume];
                let start = first + u64::from(run.first_extent) * extent_bytes;
                let bytes = start..start + u64::from(run.extents) * extent_bytes;
                if (bytes.start | bytes.end).trailing_zeros() < disk.block_shift().into() {
                    let cause = format_args!("the extents on {disk} are not whole blocks");
                    return Err(Fault::new(cause, "make the change in Linux"));
                }
                steps.push(Step::Zero(disk.id(), bytes));
            }
            edits.extend(document.extend_volume(name, new_id(), &runs));
            let (verb, gained) = (
                had.map_or("is made with", |_| "grows by"),
                lacking * extent_bytes,
            );
            summary.push(format!("volume {name} {verb} {}MiB", gained.div_ceil(MIB)));
            end_turn().await;
        }
        if edits.is_empty() {
            return Ok(());
        }
        document.enclose(&mut edits);
        self.plan.summary.extend(summary);
        self.plan.steps.extend(steps);
        let text = self.edit(edits).await?;
        self.plan.commit(&mut self.areas, &text)
    }

    /// Deletes a volume. Its data stays until its extents are given to another.
    pub async fn delete(&mut self, name: &str) -> Result<(), Fault> {
        let edit = self.document()?.remove_volume(name);
        let missing = || Fault::new("its group has no such volume", "see `pollux volume`");
        let text = self.edit([edit.ok_or_else(missing)?].into()).await?;
        self.plan.summary.push(format!("volume {name} is deleted"));
        self.plan.commit(&mut self.areas, &text)
    }

    /// The group as it will be, and how it gets there. `None` if nothing changes.
    pub fn finish(self) -> Option<(Group<'a, D>, Plan<D::Id>)> {
        let group = Group {
            metadata: self.document?.metadata,
            found: self.found,
            warnings: Vec::new(),
        };
        (!self.plan.steps.is_empty()).then_some((group, self.plan))
    }
}

/// Takes `extents` from the physical volume that has the `last` ones, or else from the emptiest, so
/// that volumes spread over the drives. An error gives the extents that are lacking.
fn allocate(
    free: &mut BTreeMap<u16, Vec<Range<u32>>>,
    mut extents: u64,
    last: Option<&Stripe>,
) -> Result<Vec<Stripe>, u64> {
    let (mut taken, preferred) = (Vec::new(), last.map(|it| it.physical_volume));
    while extents > 0 {
        let usable = free.iter_mut().filter(|(_, runs)| !runs.is_empty());
        let best = usable.rev().max_by_key(|(index, runs)| {
            let room: usize = runs.iter().map(Range::len).sum();
            (Some(**index) == preferred, room)
        });
        let (&physical_volume, runs) = best.ok_or(extents)?;
        for run in runs.iter_mut() {
            let count = extents.min(run.len() as u64) as u32;
            taken.extend((count > 0).then_some(Stripe {
                physical_volume,
                first_extent: run.start,
                extents: count,
            }));
            (run.start, extents) = (run.start + count, extents - u64::from(count));
        }
        runs.retain(|it| !it.is_empty());
    }
    Ok(taken)
}

fn check_name(group: &str, volume: &str) -> Result<(), Fault> {
    let name = String::from(format!("{group}/{volume}").trim_end_matches('/'));
    let group_start = ["-", "."].into_iter().find(|it| group.starts_with(it));
    let start =
        group_start.or_else(|| RESERVED_STARTS.split(' ').find(|it| volume.starts_with(it)));
    let part = RESERVED_PARTS.split(' ').find(|it| volume.contains(it));
    let length = group.len() + volume.len() + name.matches('-').count();
    let rule = match (start, part) {
        (Some(start), _) => format!("starts with {start:?}"),
        (_, Some(part)) => format!("has {part:?} in it"),
        _ if length > MAX_NAMES => {
            format!("has over {MAX_NAMES} characters with its group's, where a hyphen counts twice")
        }
        _ => return Ok(()),
    };
    let cause = format_args!("LVM allows no name that {rule}, such as {name:?}");
    Err(Fault::new(cause, "choose another"))
}

/// What it holds, unless it is blank. An interrupted change may leave an empty metadata area and a label.
async fn contents(disk: &impl Disk) -> Result<Option<&'static str>, Fault> {
    let header = NEW_AREA.start as usize..NEW_AREA.start as usize + SECTOR;
    let mut what = "is not blank";
    for place in places_of_blankness(size_of_disk(disk), MOST_BYTES) {
        let mut bytes = read_bytes(disk, place.start, (place.end - place.start) as usize).await?;
        if place.start == 0 && bytes.len() >= header.end {
            if gpt::has_mbr_signature(&bytes) {
                what = "is not blank: it has a partition table or a boot sector";
            } else if bytes[header.start + 4..].starts_with(&AREA_MAGIC) {
                bytes[header.clone()].fill(0);
                what = "is not blank: it has LVM metadata whose label is gone";
                if bytes[SECTOR..].starts_with(&LABEL_ID) {
                    bytes[SECTOR..2 * SECTOR].fill(0);
                    what = "is not blank: its LVM label says that it is in a group";
                }
            }
        }
        if bytes.iter().any(|&it| it != 0) {
            return Ok(Some(what));
        }
    }
    Ok(None)
}
