//! Where each block of a partition or a volume lies.

use alloc::vec::Vec;
use core::ops::Range;

/// At least so many entries of the index for each segment, so that few straddle two.
const GRANULES_PER_SEGMENT: u64 = 8;

/// The blocks of a partition or a volume, as a row of segments. A segment deals its blocks out to
/// its stripes, a chunk at a time. A linear segment has one stripe, and is one chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Map<D> {
    segments: Vec<Segment>,
    /// Each stripe's disk, and its first block there.
    stripes: Vec<(D, u64)>,
    /// The segment in which each run of two to the power `granule_shift` blocks starts.
    index: Vec<u16>,
    granule_shift: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Segment {
    start: u64,
    end: u64,
    /// A power of two, unless it is linear.
    chunk_blocks: u64,
    chunk_shift: u32,
    first_stripe: u32,
    stripes: u32,
}

/// The share of an I/O that is one run of blocks on one disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part<D> {
    /// The disk.
    pub disk: D,
    /// The first block on that disk.
    pub start: u64,
    /// The number of blocks: at least one.
    pub blocks: u32,
    /// What to ask for the next part with, or 0 if this is the last.
    pub next: u32,
}

impl<D> Default for Map<D> {
    fn default() -> Self {
        Self {
            segments: Vec::new(),
            stripes: Vec::new(),
            index: Vec::new(),
            granule_shift: 0,
        }
    }
}

impl<D: Copy> Map<D> {
    /// Appends a segment that has `stripe_blocks` on each of `stripes`. `None` if it is empty, too
    /// large, or has several stripes that are not whole chunks of a power of two.
    pub fn push(
        &mut self,
        stripes: &[(D, u64)],
        stripe_blocks: u64,
        chunk_blocks: u64,
    ) -> Option<()> {
        let chunk_blocks = match stripes {
            [_] => stripe_blocks,
            _ => chunk_blocks.is_power_of_two().then_some(chunk_blocks)?,
        };
        let (start, count) = (self.blocks(), u32::try_from(stripes.len()).ok()?);
        let end = start.checked_add(stripe_blocks.checked_mul(count.into())?)?;
        let fits = |it: &(D, u64)| it.1.checked_add(stripe_blocks).is_some();
        if end == start || !stripe_blocks.is_multiple_of(chunk_blocks) || !stripes.iter().all(fits)
        {
            return None;
        }
        self.segments.push(Segment {
            start,
            end,
            chunk_blocks,
            chunk_shift: chunk_blocks.ilog2(),
            first_stripe: u32::try_from(self.stripes.len()).ok()?,
            stripes: count,
        });
        self.stripes.extend(stripes);
        Some(())
    }

    /// Lets [`locate`](Self::locate) find most blocks of a map with several segments.
    pub fn build_index(&mut self) {
        let granules = GRANULES_PER_SEGMENT * self.segments.len().max(1) as u64;
        let shift = (self.blocks() / granules).max(1).ilog2();
        let segment_of = |granule| {
            self.segments
                .partition_point(|it| it.end <= granule << shift)
        };
        let all = (0..self.blocks().div_ceil(1 << shift)).map(segment_of);
        self.index = all.map_while(|it| it.try_into().ok()).collect();
        self.granule_shift = shift;
    }

    /// The number of blocks.
    pub fn blocks(&self) -> u64 {
        self.segments.last().map_or(0, |it| it.end)
    }

    /// Whether it has each block of `old` where that has it. `is_same` compares a disk of its own
    /// with one of `old`.
    pub fn extends(&self, old: &Self, is_same: impl Fn(D, D) -> bool) -> bool {
        let has_shape = |(new, old): (&Segment, &Segment)| {
            (new.start, new.stripes) == (old.start, old.stripes)
                && new.end >= old.end
                && (new.stripes == 1 || new.chunk_blocks == old.chunk_blocks)
        };
        let is_in_place =
            |(new, old): (&(D, u64), &(D, u64))| is_same(new.0, old.0) && new.1 == old.1;
        self.segments.len() >= old.segments.len()
            && self.segments.iter().zip(&old.segments).all(has_shape)
            && self.stripes.iter().zip(&old.stripes).all(is_in_place)
    }

    /// The blocks that each stripe takes up on its disk.
    pub fn runs(&self) -> impl Iterator<Item = (D, Range<u64>)> {
        self.segments.iter().flat_map(|segment| {
            let blocks = (segment.end - segment.start) / u64::from(segment.stripes);
            let stripes = &self.stripes[segment.first_stripe as usize..];
            let stripes = stripes.iter().take(segment.stripes as usize);
            stripes.map(move |&(disk, start)| (disk, start..start + blocks))
        })
    }

    /// The disk and the first block of an I/O that has only one part, in constant time. It may be
    /// `None` even then, so ask for a [`part`](Self::part) next.
    #[inline(always)]
    pub fn locate(&self, start: u64, blocks: u32) -> Option<(D, u64)> {
        let segment = match &self.segments[..] {
            [only] => only,
            all => all.get(usize::from(
                *self.index.get((start >> self.granule_shift) as usize)?,
            ))?,
        };
        let left = segment.end.checked_sub(start)?;
        let (offset, first) = (start - segment.start, segment.first_stripe as usize);
        if u64::from(blocks) > left {
            return None;
        } else if segment.stripes <= 1 {
            let &(disk, first) = self.stripes.get(first)?;
            return Some((disk, first + offset));
        }
        let within = offset & (segment.chunk_blocks - 1);
        if within + u64::from(blocks) > segment.chunk_blocks {
            return None;
        }
        let (chunk, stripes) = (offset >> segment.chunk_shift, u64::from(segment.stripes));
        let &(disk, first) = self.stripes.get(first + (chunk % stripes) as usize)?;
        Some((
            disk,
            first + ((chunk / stripes) << segment.chunk_shift) + within,
        ))
    }

    /// A part of a read or write of `blocks` from `start`. Ask with a `cursor` of 0, and then with
    /// each part's [`next`](Part::next). The cursor is also the part's place in the data, in
    /// blocks. `None` unless the whole I/O lies within the map.
    pub fn part(&self, start: u64, blocks: u32, cursor: u32) -> Option<Part<D>> {
        let left = blocks.checked_sub(cursor).filter(|&it| it > 0)?;
        if start.checked_add(blocks.into())? > self.blocks() {
            return None;
        }
        let at = start + u64::from(cursor);
        let segment = self.segment_at(at)?;
        let (offset, stripes) = (at - segment.start, u64::from(segment.stripes));
        let chunk = offset / segment.chunk_blocks;
        let (within, row) = (offset % segment.chunk_blocks, chunk / stripes);
        let stripe = segment.first_stripe as usize + (chunk % stripes) as usize;
        let &(disk, first) = self.stripes.get(stripe)?;
        let count = (segment.chunk_blocks - within).min(left.into()) as u32;
        Some(Part {
            disk,
            start: first + row * segment.chunk_blocks + within,
            blocks: count,
            next: if count < left { cursor + count } else { 0 },
        })
    }

    /// The same for an I/O without data, such as a discard. Its chunks on one stripe adjoin, so it
    /// has at most one part for each stripe, however long it is.
    pub fn part_without_data(&self, start: u64, blocks: u32, cursor: u32) -> Option<Part<D>> {
        let part = self.part(start, blocks, cursor)?;
        let at = start + u64::from(cursor);
        let segment = self.segment_at(at)?;
        let (size, stripes) = (segment.chunk_blocks, u64::from(segment.stripes));
        let [first, at, end] = [start, at, start + u64::from(blocks)]
            .map(|it| it.clamp(segment.start, segment.end) - segment.start);
        // How many of the segment's blocks before `offset` are on this part's stripe.
        let before = |offset: u64| {
            let (row, lead) = (size * stripes, at / size % stripes * size);
            offset / row * size + (offset % row).saturating_sub(lead).min(size)
        };
        let is_last_stripe = at / size - first / size + 1 == stripes;
        let next = match is_last_stripe {
            true => (segment.start + end - start) as u32,
            false => part.next,
        };
        Some(Part {
            blocks: (before(end) - before(at)) as u32,
            next: if next < blocks { next } else { 0 },
            ..part
        })
    }

    fn segment_at(&self, block: u64) -> Option<&Segment> {
        (self.segments).get(self.segments.partition_point(|it| it.end <= block))
    }
}
