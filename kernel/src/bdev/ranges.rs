//! Finds the ranges of blocks that overlap a given one, among many.

use alloc::boxed::Box;
use core::ops::Range;

use super::claims::ClaimId;

/// Ranges are found by the 64 KiB region in which they start.
const REGION_SHIFT: u8 = 16;
const BUCKETS: usize = 256;
/// Those of more regions than this share one more bucket, which every search looks at.
const MOST_NARROW_REGIONS: u64 = 16;

pub(super) type Blocks = Range<u64>;

/// A claim's place in an index. The caller keeps them, so that several indexes can share a table.
#[derive(Default)]
pub(super) struct Node {
    /// They may shrink while it is in an index.
    pub blocks: Blocks,
    previous: Option<ClaimId>,
    next: Option<ClaimId>,
    bucket: u16,
}

pub(super) struct Index {
    buckets: Box<[Option<ClaimId>; BUCKETS + 1]>,
    region_shift: u8,
    /// No narrow range is longer.
    longest: u64,
    count: usize,
}

#[inline]
pub(super) fn overlap(a: &Blocks, b: &Blocks) -> bool {
    a.start < b.end && b.start < a.end
}

#[inline]
fn bucket_of(region: u64) -> usize {
    (region.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKETS.ilog2())) as usize
}

impl Index {
    pub fn new(block_shift: u8) -> Self {
        Self {
            buckets: Box::new([None; _]),
            region_shift: REGION_SHIFT - block_shift,
            longest: 0,
            count: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut [Node], id: ClaimId, blocks: Blocks) {
        let (length, mut bucket) = (blocks.end - blocks.start, BUCKETS);
        if length >> self.region_shift <= MOST_NARROW_REGIONS {
            bucket = bucket_of(blocks.start >> self.region_shift);
            self.longest = self.longest.max(length);
        }
        let next = self.buckets[bucket].replace(id);
        if let Some(next) = next {
            nodes[next.index()].previous = Some(id);
        }
        nodes[id.index()] = Node {
            blocks,
            previous: None,
            next,
            bucket: bucket as u16,
        };
        self.count += 1;
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut [Node], id: ClaimId) {
        let Node {
            previous,
            next,
            bucket,
            ..
        } = nodes[id.index()];
        match previous {
            Some(previous) => nodes[previous.index()].next = next,
            None => self.buckets[usize::from(bucket)] = next,
        }
        if let Some(next) = next {
            nodes[next.index()].previous = previous;
        }
        self.count -= 1;
        if self.count == 0 {
            self.longest = 0;
        }
    }

    /// Visits each claim whose range overlaps `blocks`, perhaps more than once.
    #[inline(always)]
    pub fn for_each_overlapping(
        &self,
        nodes: &[Node],
        blocks: &Blocks,
        mut visit: impl FnMut(ClaimId),
    ) {
        let first = (blocks.start + 1).saturating_sub(self.longest.max(1)) >> self.region_shift;
        let regions = ((blocks.end - 1) >> self.region_shift) - first + 1;
        if regions < BUCKETS as u64 {
            for region in first..first + regions {
                self.search(bucket_of(region), nodes, blocks, &mut visit);
            }
        } else {
            (0..BUCKETS).for_each(|it| self.search(it, nodes, blocks, &mut visit));
        }
        self.search(BUCKETS, nodes, blocks, &mut visit);
    }

    #[inline(always)]
    fn search(
        &self,
        bucket: usize,
        nodes: &[Node],
        blocks: &Blocks,
        visit: &mut impl FnMut(ClaimId),
    ) {
        let mut next = self.buckets[bucket];
        while let Some(id) = next {
            let node = &nodes[id.index()];
            if overlap(&node.blocks, blocks) {
                visit(id);
            }
            next = node.next;
        }
    }
}
