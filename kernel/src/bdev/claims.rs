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
//!
//! Each host has an index of its own, so claims that a host leaves waiting cost others nothing.

use alloc::vec::Vec;
use core::num::NonZeroU32;

use smallvec::SmallVec;

use super::ranges::{Blocks, Index, Node};

/// Any claim may be cut into this many ranges. More come from the volume's budget.
const FREE_RANGES: usize = 8;
const RANGE_BUDGET: usize = 8192;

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

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    /// It is next in line for its piece. No two such pieces overlap.
    Waiting,
    Running,
}

#[derive(Default)]
struct Claim {
    state: State,
    was_overtaken: bool,
    is_lost: bool,
    /// Its host's place in `hosts`.
    host: u32,
    next_vacant: Option<ClaimId>,
    sequence: u64,
    /// The blocks that it has yet to change, ascending.
    left: SmallVec<[Blocks; 1]>,
}

#[derive(Default)]
pub(crate) struct Claims {
    entries: Vec<Claim>,
    first_vacant: Option<ClaimId>,
    /// Each host's claims, by ranges that hold all that they have left. An empty one is reused.
    hosts: Vec<(u64, Index)>,
    hulls: Vec<Node>,
    /// The claims that are not idle, by their pieces. Most volumes of a large configuration never
    /// see one.
    active: Option<Index>,
    pieces: Vec<Node>,
    block_shift: u8,
    count: usize,
    last_sequence: u64,
    /// The ranges that claims hold beyond their first.
    extra_ranges: usize,
}

impl ClaimId {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Claims {
    pub fn new(block_shift: u8) -> Self {
        Self {
            block_shift,
            ..Self::default()
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    /// Claims `blocks` for a write of `host`. Gives `None` if the heap is full.
    #[inline(always)]
    pub fn add(&mut self, host: u64, blocks: Blocks) -> Option<ClaimId> {
        let place = self.hosts.iter().position(|it| it.0 == host);
        let place = place.unwrap_or_else(|| self.add_host(host));
        let id = self.first_vacant.or_else(|| self.add_entry())?;
        self.hosts[place]
            .1
            .insert(&mut self.hulls, id, blocks.clone());
        (self.count, self.last_sequence) = (self.count + 1, self.last_sequence + 1);
        let claim = &mut self.entries[id.index()];
        self.first_vacant = claim.next_vacant;
        (claim.was_overtaken, claim.is_lost) = (false, false);
        (claim.host, claim.sequence) = (place as u32, self.last_sequence);
        claim.left = SmallVec::from_buf([blocks]);
        Some(id)
    }

    #[cold]
    fn add_host(&mut self, host: u64) -> usize {
        let place = self.hosts.iter().position(|it| it.1.len() == 0);
        let place = place.unwrap_or_else(|| {
            self.hosts.push((host, Index::new(self.block_shift)));
            self.hosts.len() - 1
        });
        self.hosts[place].0 = host;
        place
    }

    #[cold]
    fn add_entry(&mut self) -> Option<ClaimId> {
        self.entries
            .try_reserve(1)
            .and(self.hulls.try_reserve(1))
            .and(self.pieces.try_reserve(1))
            .ok()?;
        self.entries.push(Claim::default());
        self.hulls.push(Node::default());
        self.pieces.push(Node::default());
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
        self.hulls[id.index()].blocks = left
            .first()
            .zip(left.last())
            .map_or(0..0, |(a, z)| a.start..z.end);
        claim.left = left;
    }

    /// Whether the claim still has all of `blocks`, and no later write of its host is changing any.
    pub fn is_untouched(&self, id: ClaimId, blocks: &Blocks) -> bool {
        let claim = &self.entries[id.index()];
        let common =
            |it: &Blocks| (it.end.min(blocks.end)).saturating_sub(it.start.max(blocks.start));
        let mut is_untouched =
            claim.left.iter().map(common).sum::<u64>() == blocks.end - blocks.start;
        if let Some(active) = &self.active {
            active.for_each_overlapping(&self.pieces, blocks, |other| {
                let other = &self.entries[other.index()];
                let is_later = other.host == claim.host && other.sequence > claim.sequence;
                is_untouched &= !(is_later && other.state == State::Running);
            });
        }
        is_untouched
    }

    /// Asks to change the claim's next blocks, up to `most` of them.
    #[inline(always)]
    pub fn begin(&mut self, id: ClaimId, most: u32) -> Turn {
        self.deactivate(id);
        let claim = &self.entries[id.index()];
        let piece = match claim.left.first() {
            None if claim.is_lost => return Turn::Lost,
            None => return Turn::Done,
            Some(next) => next.start..next.end.min(next.start + u64::from(most)),
        };
        let active = self
            .active
            .get_or_insert_with(|| Index::new(self.block_shift));
        let mut state = State::Running;
        active.for_each_overlapping(&self.pieces, &piece, |other| {
            state = match (state, self.entries[other.index()].state) {
                (State::Idle, _) | (_, State::Waiting) => State::Idle,
                _ => State::Waiting,
            };
        });
        if state != State::Idle {
            active.insert(&mut self.pieces, id, piece.clone());
        }
        self.entries[id.index()].state = state;
        match state {
            State::Running => Turn::Run(piece),
            _ => Turn::Wait,
        }
    }

    #[inline(always)]
    fn deactivate(&mut self, id: ClaimId) {
        let state = core::mem::take(&mut self.entries[id.index()].state);
        if let Some(active) = self.active.as_mut().filter(|_| state != State::Idle) {
            active.remove(&mut self.pieces, id);
        }
    }

    /// Reports that the first `blocks` of the running piece are done. They strike earlier writes
    /// if they `have_landed`, which a discard's have not. Returns whether none are left.
    #[inline(always)]
    pub fn end(&mut self, id: ClaimId, blocks: u32, have_landed: bool) -> bool {
        self.deactivate(id);
        let (claim, start) = (
            &mut self.entries[id.index()],
            self.pieces[id.index()].blocks.start,
        );
        let (done, sequence) = (start..start + u64::from(blocks), claim.sequence);
        let is_last = matches!(&claim.left[..], [only] if *only == done);
        if !is_last {
            claim.strike(&done, &mut self.extra_ranges);
        }
        if have_landed {
            let own = &self.hosts[claim.host as usize].1;
            own.for_each_overlapping(&self.hulls, &done, |other| {
                let other = &mut self.entries[other.index()];
                if other.sequence < sequence {
                    other.was_overtaken |= other.strike(&done, &mut self.extra_ranges);
                }
            });
        }
        is_last
    }

    /// Ends a claim in any state. Returns whether a later write took any of its blocks.
    #[inline(always)]
    pub fn remove(&mut self, id: ClaimId) -> bool {
        self.deactivate(id);
        let claim = &mut self.entries[id.index()];
        claim.next_vacant = self.first_vacant.replace(id);
        if claim.left.spilled() {
            self.extra_ranges -= core::mem::take(&mut claim.left).len().saturating_sub(1);
        }
        self.hosts[claim.host as usize]
            .1
            .remove(&mut self.hulls, id);
        self.count -= 1;
        claim.was_overtaken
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

    use super::super::ranges::overlap;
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
    fn only_its_hosts_later_write_touches_a_claim_that_never_runs() {
        let mut claims = Claims::new(9);
        let [earlier, source, other_host] = [1, 1, 2].map(|host| claims.add(host, 0..8).unwrap());
        for write in [earlier, other_host] {
            assert_eq!(claims.begin(write, 8), Turn::Run(0..8));
            assert!(claims.is_untouched(source, &(0..8)));
            claims.end(write, 8, true);
            claims.remove(write);
        }
        let later = claims.add(1, 4..6).unwrap();
        let untouched = |claims: &Claims| [0..4, 3..5].map(|it| claims.is_untouched(source, &it));
        assert_eq!(untouched(&claims), [true, true]);
        claims.begin(later, 8);
        assert_eq!(untouched(&claims), [true, false]);
        claims.end(later, 2, true);
        assert_eq!(untouched(&claims), [true, false]);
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
