//! Which commands a host sends on which blocks.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::commands::{Commands, Draft, Kind, Sent};
use crate::excuses::{Excuses, Transport};
use crate::harness::{Reply, SUCCESS, status_of};
use crate::path::FIN_GRACE;
use crate::reference::{BLOCKS_PER_HOST, SHARED, Tick, Volume};
use crate::scene::{Checked, Scene};
use crate::tally::Count;
use crate::verdict::{judge, judge_pair};

const LONGEST_BURST: usize = 12;
const FIRST_SHARED: Range<u64> = SHARED.start..SHARED.start + 1;

/// What the hosts of one run do.
#[derive(Clone, Copy)]
pub struct Mix {
    /// This volume gets half of the commands on the hosts' own blocks, and all others, so they meet.
    pub favourite: usize,
    /// How many of 16 commands are on shared blocks, and how many are reservation commands.
    shared: u8,
    reservations: u8,
}

impl Mix {
    pub fn new(volumes: usize, rng: &mut Rng) -> Self {
        let (shared, reservations) = [(0, 0), (0, 0), (8, 0), (6, 3), (2, 3)][rng.usize(..5)];
        Self {
            favourite: rng.usize(..volumes),
            shared,
            reservations,
        }
    }

    pub fn has_reservations(&self) -> bool {
        self.reservations > 0
    }
}

/// Names an I/O queue, to say which dead ones the appliance knows it to succeed.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    /// When the host began to connect its controller. No two of a host's are begun at once.
    pub controller: Duration,
    pub resets: u32,
    pub queue: usize,
}

/// A dead connection left a command unanswered.
#[derive(Clone, Copy)]
pub struct Doubt {
    pub left_by: Lineage,
    pub transport: Transport,
    pub died: Duration,
    /// Whether the host sent a close that needed no ARP.
    pub was_closed: bool,
    /// By this time its keep-alive has expired.
    pub expired: Duration,
}

impl Doubt {
    /// Whether the appliance must know of the death.
    pub fn is_noticed(&self, excuses: &Excuses, now: Duration) -> bool {
        let heard_by = self.died + FIN_GRACE;
        let is_heard = self.was_closed
            && now >= heard_by
            && !excuses.allow_missed_close(self.transport, self.died, heard_by);
        is_heard || now >= self.expired
    }

    /// Whether the appliance must put a command on `queue` after the unanswered write.
    fn is_settled_for(&self, queue: Lineage, scene: &Scene) -> bool {
        let old = self.left_by;
        self.is_noticed(&scene.excuses, scene.now)
            || queue.controller > self.died
            || queue.controller == old.controller
                && (queue.resets > old.resets || queue.queue == old.queue)
    }
}

#[derive(Clone, Copy, Default)]
struct Claim {
    /// How many commands are under way on it: two for a fused pair.
    commands: u8,
    doubt: Option<Doubt>,
    /// Whether the command in doubt is a Copy that reads the block.
    is_source: bool,
    /// One of the commands is a write on this controller, which other controllers need not wait for.
    given_up_on: Option<Duration>,
}

impl Claim {
    fn is_free(&self, on: Lineage, scene: &Scene) -> bool {
        // A write that has reached the appliance cannot land on its host's later one on any path.
        let is_overtaken = |doubt: &Doubt| {
            let has_arrived = scene.now >= doubt.died + FIN_GRACE;
            has_arrived && !self.is_source && on.controller != doubt.left_by.controller
        };
        self.commands == u8::from(self.given_up_on.is_some_and(|it| it != on.controller))
            && (self.doubt).is_none_or(|it| is_overtaken(&it) || it.is_settled_for(on, scene))
    }
}

/// One host's blocks.
pub struct Workload {
    pub host: usize,
    first: u64,
    /// By volume, then from `first`.
    claims: Vec<[Claim; BLOCKS_PER_HOST as usize]>,
    mix: Mix,
    /// It sends up to this many commands to get the reservation, and then to write a shared block.
    pub seizes: u8,
    /// How many commands it needs for the writes that it has just given up.
    pub extra_credit: u32,
    /// The shared blocks of each of its writes that is under way. It has one on a block at most.
    shared_writes: Vec<Range<u64>>,
    /// The fused pairs of which one half has ended, each with that half's status.
    half_ended: Vec<(Tick, u16)>,
    /// Where writes went unanswered. A real host would write there first.
    to_rewrite: Vec<(usize, Range<u64>)>,
    /// Whether the last pass has yet to send a Flush, which every type of reservation keeps out.
    tries_fence: bool,
    /// What is left of the last pass over the blocks.
    to_read: Vec<(usize, Range<u64>)>,
}

impl Workload {
    pub fn new(host: usize, mix: Mix, volumes: usize) -> Self {
        Self {
            host,
            first: host as u64 * BLOCKS_PER_HOST,
            claims: vec![[Claim::default(); _]; volumes],
            mix,
            seizes: 0,
            extra_credit: 0,
            shared_writes: Vec::new(),
            half_ended: Vec::new(),
            to_rewrite: Vec::new(),
            tries_fence: false,
            to_read: Vec::new(),
        }
    }

    fn claims(&mut self, volume: usize, blocks: &Range<u64>) -> impl Iterator<Item = &mut Claim> {
        let (claims, first) = (self.claims[volume].iter_mut(), self.first);
        let skipped = blocks.start.saturating_sub(first) as usize;
        claims.skip(skipped).take(blocks.clone().count())
    }

    fn is_free(&mut self, volume: usize, blocks: &Range<u64>, on: Lineage, scene: &Scene) -> bool {
        self.claims(volume, blocks).all(|it| it.is_free(on, scene))
    }

    fn any_blocks(&self, count: u64, scene: &mut Scene) -> Range<u64> {
        let start = self.first + scene.rng.u64(..=BLOCKS_PER_HOST - count);
        start..start + count
    }

    /// One command or a fused pair, unless the blocks that it picks are not free.
    pub fn any_command(&mut self, on: Lineage, scene: &mut Scene) -> Option<Commands> {
        let (
            Mix {
                favourite,
                shared,
                reservations,
            },
            choice,
        ) = (self.mix, scene.rng.u8(..16));
        let commands = if self.seizes > 0 {
            self.seizing_command(scene)?
        } else if choice < reservations {
            vec![Draft::new(self.host, favourite, 0..0, scene).reservation_command()?]
        } else if choice < reservations + shared {
            self.shared_command(scene)?
        } else {
            self.own_command(on, scene)?
        };
        commands.iter().for_each(|(_, sent)| self.mark(sent, true));
        Some(commands)
    }

    fn seizing_command(&mut self, scene: &mut Scene) -> Option<Commands> {
        let reservation = &scene.reference.volumes[self.mix.favourite].reservation;
        if reservation.is_busy() {
            return None;
        }
        let is_held = reservation.is_held_by(self.host);
        self.seizes = if is_held { 0 } else { self.seizes - 1 };
        let draft = Draft::new(self.host, self.mix.favourite, FIRST_SHARED, scene);
        match is_held {
            true => self.shared_writes.is_empty().then(|| vec![draft.write()]),
            false => Some(vec![draft.reservation_command()?]),
        }
    }

    pub fn shared_read(&self, scene: &mut Scene) -> Commands {
        vec![Draft::new(self.host, self.mix.favourite, FIRST_SHARED, scene).read()]
    }

    fn shared_command(&self, scene: &mut Scene) -> Option<Commands> {
        let start = SHARED.start + scene.pick(&[0, 0, 0, 1, 3]);
        let blocks = start..SHARED.end.min(start + scene.pick(&[1, 1, 2, 4]));
        let is_free =
            (self.shared_writes.iter()).all(|it| it.end <= blocks.start || blocks.end <= it.start);
        let choice = scene.rng.u8(..3);
        let draft = Draft::new(self.host, self.mix.favourite, blocks, scene);
        match choice {
            0 => Some(vec![draft.read()]),
            1 => is_free.then(|| vec![draft.write()]),
            _ => is_free.then(|| draft.contested_swap()),
        }
    }

    fn own_command(&mut self, on: Lineage, scene: &mut Scene) -> Option<Commands> {
        let mut volume = scene.rng.usize(..self.claims.len());
        if scene.rng.bool() {
            volume = self.mix.favourite;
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
        let draft = Draft::new(self.host, volume, blocks, scene);
        Some(match choice {
            0..8 => vec![draft.write()],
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
        })
    }

    /// Up to `room` small writes, which the appliance can run without their host.
    pub fn burst(
        &mut self,
        volume: usize,
        on: Lineage,
        room: usize,
        scene: &mut Scene,
    ) -> Commands {
        let mut commands = Vec::new();
        for _ in 0..room.min(LONGEST_BURST) {
            let blocks = self.any_blocks(1, scene);
            if self.is_free(volume, &blocks, on, scene) {
                let (request, sent) = Draft::new(self.host, volume, blocks, scene).write_at_once();
                self.mark(&sent, true);
                commands.push((request, sent));
            }
        }
        commands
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
        self.tries_fence = self.mix.has_reservations();
        if self.mix.shared > 0 {
            self.to_read.push((self.mix.favourite, SHARED));
        }
    }

    pub fn next_last_read(&mut self, on: Lineage, scene: &mut Scene) -> Option<Commands> {
        if std::mem::take(&mut self.tries_fence) {
            let draft = Draft::new(self.host, self.mix.favourite, 0..0, scene);
            return Some(vec![draft.flush()]);
        }
        let (volume, blocks) = self.to_read.last()?.clone();
        self.is_free(volume, &blocks, on, scene).then(|| {
            self.to_read.pop();
            let (request, sent) = Draft::new(self.host, volume, blocks, scene).read();
            self.mark(&sent, true);
            vec![(request, sent)]
        })
    }

    pub fn has_last_reads(&self) -> bool {
        !self.to_read.is_empty()
    }

    /// Stops waiting for a write that has reached the appliance, and whose data may yet follow.
    pub fn give_up_on(&mut self, sent: &mut Sent, controller: Duration, scene: &mut Scene) {
        let is_plain = matches!(sent.kind, Kind::Write { .. })
            && !(sent.is_fused || sent.is_shared())
            && sent.source.is_empty();
        if is_plain
            && self
                .claims(sent.volume, &sent.blocks)
                .all(|it| it.commands == 1)
        {
            scene.tally[Count::GivenUp] += 1;
            sent.kind = Kind::GivenUp;
            (self.claims(sent.volume, &sent.blocks))
                .for_each(|it| it.given_up_on = Some(controller));
            self.to_rewrite.push((sent.volume, sent.blocks.clone()));
            self.extra_credit += 1;
        }
    }

    fn mark(&mut self, sent: &Sent, busy: bool) {
        if matches!(sent.kind, Kind::GivenUp) {
            (self.claims(sent.volume, &sent.blocks)).for_each(|claim| claim.given_up_on = None);
        }
        if sent.is_shared() && matches!(sent.kind, Kind::Write { .. }) {
            self.shared_writes.retain(|it| *it != sent.blocks);
            self.shared_writes.extend(busy.then(|| sent.blocks.clone()));
        }
        for blocks in [&sent.blocks, &sent.source] {
            for claim in self.claims(sent.volume, blocks) {
                claim.commands = if busy {
                    claim.commands + 1
                } else {
                    claim.commands - 1
                };
            }
        }
    }

    pub fn unanswered(&mut self, sent: Sent, doubt: Doubt, scene: &mut Scene) {
        self.mark(&sent, false);
        match sent.kind {
            Kind::Write { .. } | Kind::Deallocate | Kind::Doomed | Kind::GivenUp
                if !sent.is_shared() =>
            {
                scene.tally[Count::Unanswered] += 1;
                for (blocks, is_source) in [(&sent.blocks, false), (&sent.source, true)] {
                    for claim in self.claims(sent.volume, blocks) {
                        (claim.doubt, claim.is_source) = (Some(doubt), is_source);
                    }
                }
                self.to_rewrite.push((sent.volume, sent.blocks));
            }
            Kind::Reservation => {
                (scene.reference.volumes[sent.volume].reservation).unanswered(sent.tick, doubt);
            }
            _ => {}
        }
    }

    pub fn answered(&mut self, sent: Sent, reply: &Reply, scene: &mut Scene) -> Checked {
        self.mark(&sent, false);
        let (status, is_write) = (status_of(reply), matches!(sent.kind, Kind::Write { .. }));
        if is_write && status == SUCCESS {
            let claims = self.claims(sent.volume, &sent.blocks);
            scene.tally[Count::Rewritten] += claims.filter_map(|it| it.doubt.take()).count() as u64;
        }
        judge(&sent, reply, scene)?;
        let other_half = self
            .half_ended
            .extract_if(.., |it| it.0 == sent.tick)
            .next();
        match (other_half, sent.kind) {
            (Some((_, write)), Kind::Compare { .. }) => judge_pair(status, write),
            (Some((_, compare)), _) => judge_pair(compare, status),
            (None, _) => {
                (self.half_ended).extend(sent.is_fused.then_some((sent.tick, status)));
                Ok(())
            }
        }
    }
}
