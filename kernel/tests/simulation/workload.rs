//! Which commands a host sends on which blocks, and what their replies must be.

use std::ops::Range;
use std::time::Duration;

use crate::commands::{Commands, Draft, Kind, Sent};
use crate::harness::{COMPARE_FAILURE, Reply, Request, SUCCESS, status_of};
use crate::reference::{BLOCKS, BLOCKS_PER_HOST, Volume};
use crate::scene::{Checked, Promise, Scene};
use crate::tally::Count;

const FAILED_FUSED: u16 = 0x009 | crate::harness::DO_NOT_RETRY;
const NAMESPACE_NOT_READY: u16 = 0x082;

/// Names an I/O queue, to say which dead ones the appliance knows it to succeed.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    /// When the host began to connect its controller. No two of a host's are begun at once.
    pub controller: Duration,
    pub resets: u32,
    pub queue: usize,
}

/// A dead connection left a write of the block unanswered.
#[derive(Clone, Copy)]
pub struct Doubt {
    pub left_by: Lineage,
    pub died: Duration,
    /// By this time the appliance must know of the death, unless it has missed a datagram.
    pub noticed: Duration,
    /// And by this time in any case.
    pub surely_noticed: Duration,
}

impl Doubt {
    /// Whether the appliance must put a command on `queue` after the unanswered write.
    fn is_settled_for(&self, queue: Lineage, scene: &Scene) -> bool {
        let old = self.left_by;
        scene.now >= self.surely_noticed
            || scene.now >= self.noticed && !scene.may_miss_datagrams
            || queue.controller > self.died
            || queue.controller == old.controller
                && (queue.resets > old.resets || queue.queue == old.queue)
    }
}

#[derive(Clone, Copy, Default)]
struct Claim {
    busy: bool,
    doubt: Option<Doubt>,
}

/// One host's blocks.
pub struct Workload {
    first: u64,
    /// By volume, then from `first`.
    claims: Vec<[Claim; BLOCKS_PER_HOST as usize]>,
    /// It gets half of the commands, so that they meet.
    favourite: usize,
    /// Where writes went unanswered. A real host would write there first.
    to_rewrite: Vec<(usize, Range<u64>)>,
    /// What is left of the last pass over the blocks.
    to_read: Vec<(usize, Range<u64>)>,
}

impl Workload {
    pub fn new(host: u64, favourite: usize, volumes: usize) -> Self {
        Self {
            first: host * BLOCKS_PER_HOST,
            claims: vec![[Claim::default(); _]; volumes],
            favourite,
            to_rewrite: Vec::new(),
            to_read: Vec::new(),
        }
    }

    fn claims(&mut self, volume: usize, blocks: &Range<u64>) -> impl Iterator<Item = &mut Claim> {
        let (claims, first) = (self.claims[volume].iter_mut(), self.first);
        let skipped = blocks.start.saturating_sub(first) as usize;
        claims.skip(skipped).take(blocks.clone().count())
    }

    fn is_free(&mut self, volume: usize, blocks: &Range<u64>, on: Lineage, scene: &Scene) -> bool {
        let mut claims = self.claims(volume, blocks);
        claims.all(|it| !it.busy && it.doubt.is_none_or(|doubt| doubt.is_settled_for(on, scene)))
    }

    fn any_blocks(&self, count: u64, scene: &mut Scene) -> Range<u64> {
        let start = self.first + scene.rng.u64(..=BLOCKS_PER_HOST - count);
        start..start + count
    }

    /// One command or a fused pair, unless the blocks that it picks are not free.
    pub fn any_command(&mut self, on: Lineage, scene: &mut Scene) -> Option<Commands> {
        let mut volume = scene.rng.usize(..self.claims.len());
        if scene.rng.bool() {
            volume = self.favourite;
        }
        let count = scene.pick(&[1, 1, 1, 1, 2, 2, 3, 4, 7, 9, 17]);
        let mut blocks = self.any_blocks(count, scene);
        let mut choice = scene.rng.u8(..20);
        let rewrite = scene.rng.usize(..=self.to_rewrite.len());
        if let Some(unanswered) = self.to_rewrite.get(rewrite) {
            ((volume, blocks), choice) = (unanswered.clone(), 0);
        }
        if !self.is_free(volume, &blocks, on, scene) {
            return None;
        }
        if rewrite < self.to_rewrite.len() {
            self.to_rewrite.swap_remove(rewrite);
        }
        let draft = Draft {
            volume,
            blocks,
            scene,
        };
        let commands = match choice {
            0..8 => vec![draft.write(false)],
            8..13 => vec![draft.read()],
            13..15 => vec![draft.flush()],
            15 => vec![draft.write_zeroes()],
            16 => vec![draft.deallocate()],
            17 => vec![{ draft }.compare()?],
            18 => draft.swap()?,
            _ => {
                let source = self.any_blocks(count, draft.scene);
                let apart = source.end <= draft.blocks.start || draft.blocks.end <= source.start;
                let is_free = apart && self.is_free(volume, &source, on, draft.scene);
                vec![draft.copy(is_free.then_some(source)?)?]
            }
        };
        commands.iter().for_each(|(_, sent)| self.mark(sent, true));
        Some(commands)
    }

    /// A command that changes nothing, and takes 64 KiB of a drive's lane of the pool.
    pub fn large_verify(volume: usize, scene: &Scene) -> (Request, Sent) {
        let namespace = scene.reference.volumes[volume].namespace;
        let request = namespace.verify(BLOCKS, ((64 << 10) / namespace.block) as u32);
        (request, Sent::new(Kind::Verify, volume, 0..0))
    }

    /// Plans to read all of RAM, which the checker cannot see into, and a little of each drive.
    pub fn plan_last_reads(&mut self, volumes: &[Volume]) {
        for (index, volume) in volumes.iter().enumerate() {
            let blocks = if volume.disk.is_some() {
                1
            } else {
                BLOCKS_PER_HOST
            };
            let end = self.first + blocks;
            let pieces = (self.first..end).step_by(4);
            (self.to_read).extend(pieces.map(|start| (index, start..end.min(start + 4))));
        }
    }

    pub fn next_last_read(&mut self, on: Lineage, scene: &mut Scene) -> Option<Commands> {
        let (volume, blocks) = self.to_read.last()?.clone();
        self.is_free(volume, &blocks, on, scene).then(|| {
            self.to_read.pop();
            let (request, sent) = Draft {
                volume,
                blocks,
                scene,
            }
            .read();
            self.mark(&sent, true);
            vec![(request, sent)]
        })
    }

    pub fn has_last_reads(&self) -> bool {
        !self.to_read.is_empty()
    }

    fn mark(&mut self, sent: &Sent, busy: bool) {
        for blocks in [&sent.blocks, &sent.source] {
            self.claims(sent.volume, blocks)
                .for_each(|claim| claim.busy = busy);
        }
    }

    pub fn unanswered(&mut self, sent: Sent, doubt: Doubt, scene: &mut Scene) {
        self.mark(&sent, false);
        if let Kind::Write { .. } | Kind::Deallocate | Kind::Doomed = sent.kind {
            scene.tally[Count::Unanswered] += 1;
            for blocks in [&sent.blocks, &sent.source] {
                self.claims(sent.volume, blocks)
                    .for_each(|claim| claim.doubt = Some(doubt));
            }
            self.to_rewrite.push((sent.volume, sent.blocks));
        }
    }

    pub fn answered(&mut self, sent: Sent, reply: &Reply, scene: &mut Scene) -> Checked {
        self.mark(&sent, false);
        let Scene {
            reference, tally, ..
        } = scene;
        let (volume, status) = (&mut reference.volumes[sent.volume], status_of(reply));
        let id = volume.namespace.id;
        for (number, bytes) in sent
            .blocks
            .clone()
            .zip(reply.data.chunks(volume.namespace.block))
        {
            if status == SUCCESS || bytes.iter().any(|&byte| byte != Reply::UNTOUCHED) {
                volume.check_read(number, bytes)?;
                tally[Count::BlockRead] += 1;
            }
        }
        match (&sent.kind, status) {
            (&Kind::Write { durable, fused }, SUCCESS) => {
                tally[Count::Write] += 1;
                tally[Count::FusedWrite] += u64::from(fused);
                let claims = self.claims(sent.volume, &sent.blocks);
                tally[Count::Rewritten] += claims.filter_map(|it| it.doubt.take()).count() as u64;
                volume.acknowledge(sent.blocks, durable, tally)
            }
            (Kind::Flush(covered), SUCCESS) => {
                tally[Count::Flush] += 1;
                volume.end_flush(covered, tally)
            }
            (Kind::Compare { matches: true }, COMPARE_FAILURE)
            | (Kind::Compare { matches: false } | Kind::Doomed, SUCCESS) => {
                Err(Promise::NoLostWrite.broken(format_args!(
                    "a compare in namespace {id} ended with {status:#x}"
                )))
            }
            (_, SUCCESS) | (Kind::Compare { .. }, COMPARE_FAILURE) | (Kind::Doomed, _) => Ok(()),
            (_, NAMESPACE_NOT_READY) if volume.has_shrunk => Ok(()),
            (Kind::Write { fused: true, .. }, FAILED_FUSED) if volume.has_shrunk => Ok(()),
            _ if volume.may_fail() => {
                tally[Count::FailedCommand] += 1;
                Ok(())
            }
            _ => Err(Promise::NoDisturbance.broken(format_args!(
                "a command on namespace {id} ended with {status:#x}"
            ))),
        }
    }
}
