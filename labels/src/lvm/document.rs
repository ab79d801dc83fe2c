//! A group's whole text, and the changes that are made to it.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::ops::Range;

use super::metadata::{Builder, Metadata, Stripe};
use super::outline::Outline;
use super::physical::SECTOR;
use super::syntax::{Flaw, Listener, Parser};
use super::{Id, MEND};
use crate::{Fault, MOST_BYTES, end_turn};

/// A new group's extents, and where a new physical volume's start. Both are as in Linux.
const EXTENT_BYTES: u64 = 4 << 20;
pub(super) const FIRST_EXTENT: u64 = 1 << 20;

/// A stretch of the text, and what takes its place.
pub(super) type Edit = (Range<usize>, String);

pub(super) struct Document {
    pub text: Vec<u8>,
    pub outline: Outline,
    /// With every volume.
    pub metadata: Metadata,
}

async fn parse(text: &[u8], listener: &mut impl Listener) -> Result<(), Flaw> {
    let mut parser = Parser::default();
    for piece in text.chunks(MOST_BYTES) {
        parser.feed(piece, listener)?;
        end_turn().await;
    }
    parser.finish(listener)
}

impl Document {
    pub async fn parse(text: Vec<u8>) -> Result<Self, Fault> {
        let read = async {
            let mut outline = Outline::default();
            parse(&text, &mut outline).await?;
            let names = BTreeSet::from_iter(outline.volumes.keys().map(String::as_str));
            let mut builder = Builder::new(&names);
            parse(&text, &mut builder).await?;
            Ok((builder.finish()?, outline))
        };
        let damaged = |flaw: Flaw| Fault::new(format_args!("its group's metadata {flaw}"), MEND);
        let (metadata, outline) = read.await.map_err(damaged)?;
        Ok(Self {
            text,
            outline,
            metadata,
        })
    }

    /// A group that has yet to get a physical volume.
    pub async fn empty(name: &str, id: Id) -> Result<Self, Fault> {
        let extent = EXTENT_BYTES / SECTOR as u64;
        let text = format!(
            "{name} {{\nid = \"{id}\"\nseqno = 0\nformat = \"lvm2\"\n\
             status = [\"RESIZEABLE\", \"READ\", \"WRITE\"]\nflags = []\nextent_size = {extent}\n\
             max_lv = 0\nmax_pv = 0\nmetadata_copies = 0\n\nphysical_volumes {{\n}}\n}}\n\n\
             contents = \"Text Format Volume Group\"\nversion = 1\n\ndescription = \"\"\n\n\
             creation_host = \"pollux\"\ncreation_time = 0\n\n\0"
        );
        Self::parse(text.into()).await
    }

    /// The next version. It is read as any other, so a mistake in an edit reaches no disk.
    pub async fn edited(self, mut edits: Vec<Edit>) -> Result<Self, Fault> {
        // LVM counts in 32 bits.
        let seqno = (self.metadata.seqno).and_then(|it| u32::try_from(it).ok()?.checked_add(1));
        let seqno = seqno.ok_or_else(|| Fault::new("its group's seqno is too high", MEND))?;
        edits.push((self.outline.seqno.clone(), seqno.to_string()));
        edits.sort_by_key(|(range, _)| range.start);
        let (mut text, mut copied) = (Vec::with_capacity(self.text.len()), 0);
        for (range, replacement) in edits {
            text.extend(self.text.get(copied..range.start).unwrap_or_default());
            text.extend(replacement.as_bytes());
            copied = range.end;
        }
        text.extend(&self.text[copied..]);
        drop(self);
        Self::parse(text).await
    }

    pub fn extent_bytes(&self) -> u64 {
        u64::from(self.metadata.extent_sectors) * SECTOR as u64
    }

    pub fn bytes_of(&self, volume: &str) -> Option<u64> {
        let section = self.outline.volumes.get(volume)?;
        Some(section.extents.saturating_mul(self.extent_bytes()))
    }

    /// The runs of extents that no volume has, by physical volume and in order.
    pub fn free(&self) -> BTreeMap<u16, Vec<Range<u32>>> {
        let mut used = Vec::from_iter(self.metadata.volumes.values().flat_map(|it| &it.stripes));
        used.sort_unstable();
        let mut free = BTreeMap::new();
        for (physical, index) in self.metadata.physical_volumes.iter().zip(0..) {
            let (mut runs, mut start) = (Vec::new(), 0);
            let own = &used[used.partition_point(|it| it.physical_volume < index)..];
            for stripe in own.iter().take_while(|it| it.physical_volume == index) {
                runs.push(start..stripe.first_extent);
                start = stripe.first_extent + stripe.extents;
            }
            runs.push(start..physical.extents);
            runs.retain(|it| !it.is_empty());
            free.insert(index, runs);
        }
        free
    }

    /// `None` if a disk of so many `bytes` holds no extent.
    pub fn add_physical_volume(&self, id: Id, bytes: u64) -> Option<Edit> {
        let extents = bytes.checked_sub(FIRST_EXTENT)? / self.extent_bytes();
        let extents = u32::try_from(extents).unwrap_or(u32::MAX);
        let all = &self.metadata.physical_volumes;
        let mut names = (all.len()..).map(|number| format!("pv{number}"));
        let name = names.find(|name| all.iter().all(|it| it.name != name.as_bytes()))?;
        let [sectors, start] = [bytes, FIRST_EXTENT].map(|it| it / SECTOR as u64);
        let section = format!(
            "\n{name} {{\nid = \"{id}\"\ndevice = \"[unknown]\"\n\nstatus = [\"ALLOCATABLE\"]\n\
             flags = []\ndev_size = {sectors}\npe_start = {start}\npe_count = {extents}\n}}\n"
        );
        (extents > 0).then(|| before(self.outline.physical_end, section))
    }

    /// Appends a linear segment for each of `runs` to a volume, which gets `id` if it is new.
    pub fn extend_volume(&self, name: &str, id: Id, runs: &[Stripe]) -> Vec<Edit> {
        let section = self.outline.volumes.get(name);
        let mut count = (self.metadata.volumes.get(name)).map_or(0, |it| it.segments.len());
        let (mut start, mut segments) = (section.map_or(0, |it| it.extents), String::new());
        for run in runs {
            let physical = &self.metadata.physical_volumes[usize::from(run.physical_volume)];
            let (on, first) = (String::from_utf8_lossy(&physical.name), run.first_extent);
            count += 1;
            segments += &format!(
                "segment{count} {{\nstart_extent = {start}\nextent_count = {}\n\n\
                 type = \"striped\"\nstripe_count = 1\n\nstripes = [\n\"{on}\", {first}\n]\n}}\n",
                run.extents
            );
            start += u64::from(run.extents);
        }
        if let Some(section) = section {
            let count = (section.segment_count.clone(), count.to_string());
            return [count, before(section.bytes.end, segments)].into();
        }
        let section = format!(
            "\n{name} {{\nid = \"{id}\"\nstatus = [\"READ\", \"WRITE\", \"VISIBLE\"]\nflags = []\n\
             segment_count = {count}\n\n{segments}}}\n"
        );
        let end = self.outline.volumes_end.unwrap_or(self.outline.group_end);
        [before(end, section)].into()
    }

    /// Puts the volumes that `edits` make in a section, if the group has none for them.
    pub fn enclose(&self, edits: &mut Vec<Edit>) {
        if self.outline.volumes_end.is_none() {
            let end = self.outline.group_end;
            edits.insert(0, before(end, "\nlogical_volumes {\n".into()));
            edits.push(before(end, "}\n".into()));
        }
    }

    pub fn remove_volume(&self, name: &str) -> Option<Edit> {
        let Range { start, end } = self.outline.volumes.get(name)?.bytes;
        let rest = &self.text[end + 1..];
        let blank = rest.len() - rest.trim_ascii_start().len();
        Some((start..end + 1 + blank, String::new()))
    }
}

fn before(place: usize, text: String) -> Edit {
    (place..place, text)
}
