//! Orders the writes to one volume by their ranges, so that only those that overlap ever wait.
//!
//! A write that cannot end at once *claims* its blocks as soon as it arrives, even without its
//! data. Two rules then hold:
//!
//! - Writes that overlap are never in the device together, since it may reorder them.
//! - When a write lands, its blocks are struck from the same host's earlier claims. The earlier
//!   write then succeeds without them, just as if it had landed first.
//!
//! So an old write that a host has given up cannot land on the host's newer data, on any path, and
//! the newer write never waits for the old one's data.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::num::NonZeroU32;
use core::ops::Range;

use smallvec::{SmallVec, smallvec};

/// Claims are found by the 64 KiB region in which they start.
const REGION_SHIFT: u8 = 16;
const BUCKETS: usize = 256;
/// Those of more regions than this share one more bucket, which every search looks at.
const MOST_NARROW_REGIONS: u64 = 16;
/// Any claim may be cut into this many ranges. More come from the volume's budget.
const FREE_RANGES: usize = 8;
const RANGE_BUDGET: usize = 8192;

type Blocks = Range<u64>;

/// Names a claim until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClaimId(NonZeroU32);

/// What a claim's write may do now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// Change these blocks, and then call [`Claims::end`].
    Run(Blocks),
    /// Ask again later.
    Wait,
    /// No blocks are left.
    Done,
    /// Later writes have cut it up too finely to keep track. It must fail.
    Lost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    /// It is next in line for `piece`.
    Waiting,
    Running,
}

struct Claim {
    /// Its neighbours in its bucket, or the next vacant entry.
    previous: Option<ClaimId>,
    next: Option<ClaimId>,
    bucket: u16,
    state: State,
    /// Whether an earlier claim of its host overlaps `piece`.
    overtakes: bool,
    was_overtaken: bool,
    is_lost: bool,
    host: u64,
    sequence: u64,
    /// It holds all of `left`.
    hull: Blocks,
    /// The blocks that it has yet to change, ascending.
    left: SmallVec<[Blocks; 1]>,
    piece: Blocks,
}

#[derive(Default)]
pub(crate) struct Claims {
    entries: Vec<Claim>,
    first_vacant: Option<ClaimId>,
    /// Empty until the first claim, since most volumes of a large configuration see none.
    buckets: Box<[Option<ClaimId>]>,
    region_shift: u8,
    /// No narrow claim is longer.
    longest: u64,
    count: usize,
    last_sequence: u64,
    /// The ranges that claims hold beyond their first.
    extra_ranges: usize,
}

#[inline]
fn overlap(a: &Blocks, b: &Blocks) -> bool {
    a.start < b.end && b.start < a.end
}

#[inline]
fn bucket_of(region: u64) -> usize {
    (region.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKETS.ilog2())) as usize
}

impl ClaimId {
    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Claims {
    pub fn new(block_shift: u8) -> Self {
        let region_shift = REGION_SHIFT - block_shift;
        Self {
            region_shift,
            ..Self::default()
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    /// Claims `blocks` for a write of `host`. Gives `None` if the heap is full.
    #[inline]
    pub fn add(&mut self, host: u64, blocks: Blocks) -> Option<ClaimId> {
        let id = self.first_vacant.or_else(|| self.add_entry())?;
        let length = blocks.end - blocks.start;
        let mut bucket = BUCKETS;
        if length >> self.region_shift <= MOST_NARROW_REGIONS {
            bucket = bucket_of(blocks.start >> self.region_shift);
            self.longest = self.longest.max(length);
        }
        let next = self.buckets[bucket].replace(id);
        if let Some(next) = next {
            self.entries[next.index()].previous = Some(id);
        }
        (self.count, self.last_sequence) = (self.count + 1, self.last_sequence + 1);
        let claim = &mut self.entries[id.index()];
        self.first_vacant = claim.next;
        (claim.previous, claim.next, claim.bucket) = (None, next, bucket as u16);
        (claim.state, claim.was_overtaken, claim.is_lost) = (State::Idle, false, false);
        (claim.host, claim.sequence) = (host, self.last_sequence);
        (claim.hull, claim.left) = (blocks.clone(), smallvec![blocks]);
        Some(id)
    }

    #[cold]
    fn add_entry(&mut self) -> Option<ClaimId> {
        if self.buckets.is_empty() {
            self.buckets = [None; BUCKETS + 1].into();
        }
        self.entries.try_reserve(1).ok()?;
        self.entries.push(Claim {
            previous: None,
            next: None,
            bucket: 0,
            state: State::Idle,
            overtakes: false,
            was_overtaken: false,
            is_lost: false,
            host: 0,
            sequence: 0,
            hull: 0..0,
            left: SmallVec::new(),
            piece: 0..0,
        });
        NonZeroU32::new(self.entries.len() as u32).map(ClaimId)
    }

    /// Cuts a claim that has not run down to `wanted`, once the command's data has told that.
    pub fn narrow(&mut self, id: ClaimId, wanted: &mut [Blocks]) {
        wanted.sort_unstable_by_key(|it| it.start);
        let claim = &mut self.entries[id.index()];
        let mut left = SmallVec::<[Blocks; 1]>::new();
        let mut covered = 0;
        for range in wanted {
            let first = claim
                .left
                .partition_point(|it| it.end <= range.start.max(covered));
            let parts = claim.left[first..]
                .iter()
                .take_while(|it| it.start < range.end);
            let parts =
                parts.map(|it| it.start.max(range.start).max(covered)..it.end.min(range.end));
            left.extend(parts.filter(|it| !it.is_empty()));
            covered = covered.max(range.end);
        }
        self.extra_ranges -= claim.left.len().saturating_sub(1);
        self.extra_ranges += left.len().saturating_sub(1);
        claim.hull = left
            .first()
            .zip(left.last())
            .map_or(0..0, |(a, z)| a.start..z.end);
        claim.left = left;
    }

    /// Asks to change the claim's next blocks, up to `most` of them.
    #[inline]
    pub fn begin(&mut self, id: ClaimId, most: u32) -> Turn {
        let claim = &self.entries[id.index()];
        let piece = match claim.left.first() {
            None if claim.is_lost => return Turn::Lost,
            None => return Turn::Done,
            Some(next) => next.start..next.end.min(next.start + u64::from(most)),
        };
        let (host, sequence) = (claim.host, claim.sequence);
        let (mut overtakes, mut must_wait) = (false, false);
        self.for_each_overlapping(id, &piece, |other, _| {
            let is_earlier = other.sequence < sequence;
            let is_ahead =
                other.state == State::Running || other.state == State::Waiting && is_earlier;
            overtakes |= is_earlier && other.host == host;
            must_wait = is_ahead && overlap(&other.piece, &piece);
            !must_wait
        });
        let claim = &mut self.entries[id.index()];
        (claim.overtakes, claim.piece) = (overtakes, piece.clone());
        if must_wait {
            claim.state = State::Waiting;
            return Turn::Wait;
        }
        claim.state = State::Running;
        Turn::Run(piece)
    }

    /// Reports that the first `blocks` of the running piece are done. They strike earlier writes
    /// if they `have_landed`, which a discard's have not. Returns whether none are left.
    #[inline]
    pub fn end(&mut self, id: ClaimId, blocks: u32, have_landed: bool) -> bool {
        let claim = &mut self.entries[id.index()];
        let done = claim.piece.start..claim.piece.start + u64::from(blocks);
        let (host, sequence, overtakes) = (claim.host, claim.sequence, claim.overtakes);
        claim.state = State::Idle;
        let is_last = matches!(&claim.left[..], [only] if *only == done);
        if !is_last {
            claim.strike(&done, &mut self.extra_ranges);
        }
        if overtakes && have_landed {
            self.for_each_overlapping(id, &done, |other, extra_ranges| {
                if other.host == host && other.sequence < sequence {
                    other.was_overtaken |= other.strike(&done, extra_ranges);
                }
                true
            });
        }
        is_last
    }

    /// Ends a claim in any state. Returns whether a later write took any of its blocks.
    #[inline]
    pub fn remove(&mut self, id: ClaimId) -> bool {
        let claim = &mut self.entries[id.index()];
        let (previous, next, was_overtaken) = (claim.previous, claim.next, claim.was_overtaken);
        let bucket = usize::from(claim.bucket);
        claim.next = self.first_vacant.replace(id);
        if claim.left.spilled() {
            self.extra_ranges -= core::mem::take(&mut claim.left).len().saturating_sub(1);
        }
        match previous {
            Some(previous) => self.entries[previous.index()].next = next,
            None => self.buckets[bucket] = next,
        }
        if let Some(next) = next {
            self.entries[next.index()].previous = previous;
        }
        self.count -= 1;
        if self.count == 0 {
            self.longest = 0;
        }
        was_overtaken
    }

    /// Visits the other claims whose hulls overlap `blocks`, until `visit` returns false.
    #[inline(always)]
    fn for_each_overlapping(
        &mut self,
        id: ClaimId,
        blocks: &Blocks,
        mut visit: impl FnMut(&mut Claim, &mut usize) -> bool,
    ) {
        let first = (blocks.start + 1).saturating_sub(self.longest.max(1)) >> self.region_shift;
        let regions = ((blocks.end - 1) >> self.region_shift) - first + 1;
        let narrow = regions.min(BUCKETS as u64);
        for step in 0..=narrow {
            let bucket = match step {
                _ if step == narrow => BUCKETS,
                _ if regions > narrow => step as usize,
                _ => bucket_of(first + step),
            };
            let mut next = self.buckets[bucket];
            while let Some(other_id) = next {
                let other = &mut self.entries[other_id.index()];
                next = other.next;
                if overlap(&other.hull, blocks)
                    && other_id != id
                    && !visit(other, &mut self.extra_ranges)
                {
                    return;
                }
            }
        }
    }
}

impl Claim {
    /// Takes `blocks` out of what is left. Returns whether there were any.
    #[inline(never)]
    fn strike(&mut self, blocks: &Blocks, extra_ranges: &mut usize) -> bool {
        let first = self.left.partition_point(|it| it.end <= blocks.start);
        let end = self.left.partition_point(|it| it.start < blocks.end);
        if first >= end {
            return false;
        }
        let remnants = [
            self.left[first].start..blocks.start,
            blocks.end..self.left[end - 1].end,
        ];
        let grows = end - first == 1 && remnants.iter().all(|it| !it.is_empty());
        let has_room = self.left.len() < FREE_RANGES || *extra_ranges < RANGE_BUDGET;
        *extra_ranges -= self.left.len() - 1;
        self.left.drain(first..end);
        if grows && !(has_room && self.left.try_reserve(2).is_ok()) {
            self.left = SmallVec::new();
            self.is_lost = true;
        } else {
            self.left
                .insert_many(first, remnants.into_iter().filter(|it| !it.is_empty()));
        }
        *extra_ranges += self.left.len().saturating_sub(1);
        true
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;

    #[test]
    fn a_later_write_passes_one_without_data_and_is_never_overwritten_by_it() {
        let mut claims = Claims::new(9);
        let [old, other_host] = [1, 2].map(|host| claims.add(host, 0..16).unwrap());
        let new = claims.add(1, 4..8).unwrap();
        assert_eq!(claims.begin(new, 100), Turn::Run(4..8));
        assert_eq!(claims.begin(old, 100), Turn::Wait);
        assert!(claims.end(new, 4, true) && !claims.remove(new));
        for piece in [0..4, 8..16] {
            assert_eq!(claims.begin(old, 100), Turn::Run(piece.clone()));
            let is_last = piece.end == 16;
            assert_eq!(claims.end(old, piece.count() as u32, true), is_last);
        }
        assert!(claims.remove(old));
        assert_eq!(claims.begin(other_host, 100), Turn::Run(0..16));
    }

    #[test]
    fn a_write_that_failed_strikes_nothing() {
        let mut claims = Claims::new(9);
        let [old, new] = [0, 1].map(|_| claims.add(1, 0..8).unwrap());
        assert_eq!(claims.begin(new, 8), Turn::Run(0..8));
        claims.remove(new);
        assert_eq!(claims.begin(old, 8), Turn::Run(0..8));
    }

    #[test]
    fn a_claim_that_is_cut_up_without_end_is_lost_and_gives_its_memory_back() {
        let mut claims = Claims::new(9);
        let old = claims.add(1, 0..1 << 30).unwrap();
        for block in (1..).step_by(2).take(RANGE_BUDGET + 1) {
            let new = claims.add(1, block..block + 1).unwrap();
            assert_eq!(claims.begin(new, 1), Turn::Run(block..block + 1));
            claims.end(new, 1, true);
            claims.remove(new);
        }
        assert_eq!((claims.begin(old, 1), claims.extra_ranges), (Turn::Lost, 0));
    }

    /// Each block ends with the last write of some host, whatever the order of the steps.
    #[test]
    fn pieces_never_overlap_and_no_hosts_write_lands_on_its_later_one() {
        const BLOCKS: u64 = 6000;
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut claims = Claims::new([9, 12][seed as usize % 2]);
            // By host and block, the number of the last write that was issued, and that landed.
            let mut issued = vec![[0; 2]; BLOCKS as usize];
            let mut landed = issued.clone();
            let mut open: Vec<(ClaimId, usize, u32, Option<Blocks>)> = Vec::new();
            for number in (1..).take_while(|&it| it < 100_000) {
                if number < 300 && random.bool() {
                    let (host, length) = (random.usize(..2), 1 << random.u8(..12));
                    let mut parts = Vec::from_iter((0..random.u8(1..4)).map(|_| {
                        let start = random.u64(..BLOCKS - length);
                        start..start + random.u64(1..=length)
                    }));
                    parts
                        .iter()
                        .cloned()
                        .flatten()
                        .for_each(|it| issued[it as usize][host] = number);
                    let hull = if parts.len() == 1 {
                        parts[0].clone()
                    } else {
                        0..BLOCKS
                    };
                    let id = claims.add(host as u64, hull).unwrap();
                    claims.narrow(id, &mut parts);
                    open.push((id, host, number, None));
                }
                if open.is_empty() {
                    if number < 300 { continue } else { break }
                }
                let index = random.usize(..open.len());
                let (id, host, write, running) = open[index].clone();
                let is_done = match running {
                    Some(piece) => {
                        for block in piece.clone() {
                            let last = &mut landed[block as usize][host];
                            assert!(*last < write, "seed {seed}");
                            *last = write;
                        }
                        open[index].3 = None;
                        claims.end(id, piece.count() as u32, true)
                    }
                    None => match claims.begin(id, 1 << random.u8(6..12)) {
                        Turn::Run(piece) => {
                            let mut others = open.iter().filter_map(|it| it.3.as_ref());
                            assert!(!others.any(|it| overlap(it, &piece)), "seed {seed}");
                            open[index].3 = Some(piece);
                            false
                        }
                        turn => turn == Turn::Done,
                    },
                };
                if is_done {
                    claims.remove(open.swap_remove(index).0);
                }
            }
            assert!(
                issued == landed && (claims.len(), claims.extra_ranges) == (0, 0),
                "seed {seed}"
            );
        }
    }
}
