//! The reference disk: what each block may hold, given what the hosts have sent and been told.
//!
//! Most blocks belong to one host, which has one command on each at a time. So a block's writes are
//! in a line, and all that can be in doubt is how far along that line the block is. A few blocks are
//! shared, and have a [`History`].

use std::ops::Range;
use std::time::Duration;

use crate::content::{Content, Stamp};
use crate::drive::{Change, Disk};
use crate::harness::Namespace;
use crate::reservation::{Access, Reservation};
use crate::scene::{Checked, Promise};
use crate::shared::History;
use crate::tally::{Count, Tally};

pub const MOST_HOSTS: u64 = 3;
pub const BLOCKS_PER_HOST: u64 = 24;
const OWNED_BLOCKS: u64 = MOST_HOSTS * BLOCKS_PER_HOST;
pub const SHARED: Range<u64> = OWNED_BLOCKS..BLOCKS;
/// Those after the shared blocks are never written.
pub const BLOCKS: u64 = OWNED_BLOCKS + 4;

/// Numbers the events of a run, of which many share one time on the clock.
pub type Tick = u64;
pub const NEVER: Tick = Tick::MAX;

#[derive(Clone, Copy, Debug)]
struct Write {
    stamp: Stamp,
    acknowledged: bool,
}

#[derive(Clone, Debug)]
struct Block {
    /// Oldest first.
    writes: Vec<Write>,
    /// The oldest of them that a read may give.
    visible: usize,
    /// The oldest that a power cut may leave.
    durable: usize,
}

impl Block {
    fn holding(stamp: Stamp) -> Self {
        let acknowledged = true;
        Self {
            writes: vec![Write {
                stamp,
                acknowledged,
            }],
            visible: 0,
            durable: 0,
        }
    }

    /// The promise that `content` breaks, if it must be that of write `oldest` or a later one.
    fn judge(&self, content: Content, oldest: usize) -> Option<Promise> {
        let find = |stamp| self.writes.iter().rposition(|write| write.stamp == stamp);
        let stamp = match content {
            Content::Whole(stamp) => stamp,
            Content::Mixed(first, second) if find(first).and(find(second)).is_some() => {
                return Some(Promise::NoTornBlock);
            }
            _ => return Some(Promise::NoForeignBytes),
        };
        match find(stamp) {
            None => Some(Promise::NoForeignBytes),
            Some(index) if index >= oldest => None,
            Some(index) if self.writes[index].acknowledged => Some(Promise::NoLostWrite),
            Some(_) => Some(Promise::NoLateWrite),
        }
    }
}

pub struct Volume {
    pub namespace: Namespace,
    /// `None` for RAM.
    pub disk: Option<Disk>,
    pub write_back: bool,
    /// When a change that turns the cache off was last under way.
    pub uncached_at: Option<Duration>,
    pub reservation: Reservation,
    /// By host, when it was last told that a reset may have emptied the cache.
    told_at: [Option<Duration>; MOST_HOSTS as usize],
    blocks: Vec<Block>,
    shared: Vec<History>,
}

/// For each block of a volume, the write that a flush makes durable.
pub struct Covered(Vec<usize>);

impl Volume {
    pub fn new(namespace: Namespace, disk: Option<Disk>, write_back: bool) -> Self {
        Self {
            namespace,
            disk,
            write_back,
            uncached_at: None,
            reservation: Reservation::new(),
            told_at: Default::default(),
            blocks: vec![Block::holding(Stamp::ZEROES); OWNED_BLOCKS as usize],
            shared: Vec::from_iter(SHARED.map(|block| History::new((namespace.id, block)))),
        }
    }

    pub fn shared(&mut self, number: u64) -> &mut History {
        &mut self.shared[(number - SHARED.start) as usize]
    }

    fn with_shared(
        &mut self,
        number: u64,
        check: impl FnOnce(&mut History, &Reservation) -> Checked,
    ) -> Checked {
        check(
            &mut self.shared[(number - SHARED.start) as usize],
            &self.reservation,
        )
    }

    pub fn end_shared_write(
        &mut self,
        blocks: Range<u64>,
        life: (Tick, Tick),
        has_failed: bool,
    ) -> Checked {
        for number in blocks {
            self.with_shared(number, |it, rules| it.write_ended(life, has_failed, rules))?;
            if let Some(disk) = &self.disk {
                self.see_shared(number, disk.current(number), (life.1, life.1))?;
            }
        }
        Ok(())
    }

    pub fn end_shared_compare(
        &mut self,
        number: u64,
        life: (Tick, Tick),
        matched: bool,
    ) -> Checked {
        self.with_shared(number, |it, rules| it.compare_ended(life, matched, rules))
    }

    fn see_shared(&mut self, number: u64, content: Content, span: (Tick, Tick)) -> Checked {
        let stamp = self.whole(number, content)?;
        self.with_shared(number, |it, rules| it.see(stamp, span, rules))
    }

    fn whole(&self, number: u64, content: Content) -> Checked<Stamp> {
        let place = (self.namespace.id, number);
        let is_ours = |stamp: Stamp| stamp == Stamp::ZEROES || stamp.place() == place;
        let promise = match content {
            Content::Whole(stamp) => return Ok(stamp),
            Content::Mixed(a, b) if is_ours(a) && is_ours(b) => Promise::NoTornBlock,
            _ => Promise::NoForeignBytes,
        };
        Err(promise.broken(format_args!("shared block {place:?} has {content:?}")))
    }

    /// What the block holds, if there is no doubt of it.
    pub fn known(&self, number: u64) -> Option<Stamp> {
        let block = &self.blocks[number as usize];
        let possible = &block.writes[block.visible..];
        let stamp = possible[0].stamp;
        possible.iter().all(|it| it.stamp == stamp).then_some(stamp)
    }

    /// From now on the block may hold `stamp`.
    pub fn send(&mut self, number: u64, stamp: Stamp) {
        let acknowledged = false;
        self.blocks[number as usize].writes.push(Write {
            stamp,
            acknowledged,
        });
    }

    /// The latest write of each block came from a fenced host, so it has not landed.
    pub fn rule_out(&mut self, blocks: Range<u64>) {
        for block in &mut self.blocks[blocks.start as usize..blocks.end as usize] {
            block
                .writes
                .truncate((block.writes.len() - 1).max(block.visible + 1));
        }
    }

    /// The latest write of each block has succeeded.
    pub fn acknowledge(&mut self, blocks: Range<u64>, durably: bool, tally: &mut Tally) -> Checked {
        for number in blocks {
            let block = &mut self.blocks[number as usize];
            block.visible = block.writes.len() - 1;
            block.writes[block.visible].acknowledged = true;
            let latest = block.visible;
            self.check_drive(number)?;
            if durably || !self.write_back {
                self.raise_durable(number, latest, tally)?;
            }
        }
        Ok(())
    }

    /// Ends the excuses of a change, for commands that are sent from `now` on.
    pub fn end_change(&mut self, now: Duration) {
        self.uncached_at = self.uncached_at.min(Some(now));
    }

    /// A change has ended. One that turns the cache off has flushed it, or was not applied.
    pub fn set_write_back(&mut self, on: bool, tally: &mut Tally) -> Checked {
        match (std::mem::replace(&mut self.write_back, on), on) {
            (true, false) => self.end_flush(&self.begin_flush(), tally),
            _ => Ok(()),
        }
    }

    /// Whether a reset may have emptied the cache, and the host had not been told when it `sent`.
    pub fn owes_report(&self, host: usize, sent: Duration) -> bool {
        let lost_at = (self.disk.as_ref()).and_then(|it| it.drive.state().mishaps.cache_lost_at);
        lost_at.is_some() && (self.told_at[host] <= lost_at || self.told_at[host] >= Some(sent))
    }

    pub fn report_lost_cache(&mut self, host: usize, now: Duration) {
        self.told_at[host] = Some(now);
    }

    /// Whether a flush that `began` then may have failed, for a host's shutdown or for a change.
    pub fn may_fail_flush(&self, host: Option<usize>, began: Duration) -> bool {
        let mut hosts = host.map_or(0..MOST_HOSTS as usize, |host| host..host + 1);
        let has_failed = |it: &Disk| it.drive.state().mishaps.allow_failed_flush(it.id, began);
        self.disk.as_ref().is_some_and(has_failed) || hosts.any(|it| self.owes_report(it, began))
    }

    pub fn begin_flush(&self) -> Covered {
        Covered(self.blocks.iter().map(|block| block.visible).collect())
    }

    pub fn end_flush(&mut self, covered: &Covered, tally: &mut Tally) -> Checked {
        let mut blocks = (0..).zip(&covered.0);
        blocks.try_for_each(|(number, &write)| self.raise_durable(number, write, tally))
    }

    /// Looks at the drive's medium, as a power cut at this very moment would.
    fn raise_durable(&mut self, number: u64, write: usize, tally: &mut Tally) -> Checked {
        let block = &mut self.blocks[number as usize];
        let Some(disk) = self.disk.as_ref().filter(|_| write > block.durable) else {
            return Ok(());
        };
        block.durable = write;
        tally[Count::BlockDurable] += 1;
        self.check_durable(number, disk.durable(number), "the drive's medium has")
    }

    fn check_durable(&self, number: u64, content: Content, place: &str) -> Checked {
        let oldest = self.blocks[number as usize].durable;
        self.check(number, content, oldest, place, |promise| match promise {
            Promise::NoLateWrite => Promise::NoLostWrite,
            other => other,
        })
    }

    /// Judges what a drive has just done. The change lies between `now` and the tick before.
    pub fn drive_changed(&mut self, change: &Change, now: Tick) -> Checked {
        let (id, number) = (self.namespace.id, change.address.1);
        let host = (number / BLOCKS_PER_HOST) as usize;
        if number >= BLOCKS {
            let how = format!("block {id}:{number} is no host's");
            Err(Promise::NoForeignBytes.broken(how))
        } else if SHARED.contains(&number) && change.is_reset {
            let left = self.whole(number, change.after)?;
            self.shared(number).restart(left, now)
        } else if SHARED.contains(&number) {
            self.see_shared(number, change.before, (now - 1, now - 1))?;
            self.see_shared(number, change.after, (now, now))
        } else if !change.is_reset && self.reservation.fences(host, Access::Write, (now, now)) {
            let how = format!(
                "block {id}:{number} got {:?} from a fenced host",
                change.after
            );
            Err(Promise::NoBrokenFence.broken(how))
        } else {
            self.check_drive(number)
        }
    }

    /// Looks at what the drive would give for a read.
    fn check_drive(&self, number: u64) -> Checked {
        let Some(disk) = &self.disk else {
            return Ok(());
        };
        let (content, oldest) = (disk.current(number), self.blocks[number as usize].visible);
        self.check(number, content, oldest, "the drive has", |it| it)
    }

    pub fn check_read(
        &mut self,
        number: u64,
        bytes: &[u8],
        host: usize,
        life: (Tick, Tick),
    ) -> Checked {
        if SHARED.contains(&number) {
            let stamp = self.whole(number, Content::of(bytes))?;
            self.see_shared(number, Content::Whole(stamp), life)?;
            let since_landing = (self.shared(number).landed_after(stamp), life.1);
            if self.reservation.fences(host, Access::Read, since_landing) {
                let how = format!("host {host} read {stamp:?}, which landed after it was fenced");
                return Err(Promise::NoBrokenFence.broken(how));
            }
            return Ok(());
        }
        let oldest = self.blocks[number as usize].visible;
        // What a drive holds is checked as it changes, so anything older came from a buffer.
        let blame = |promise| match self.disk {
            Some(_) => Promise::NoForeignBytes,
            None => promise,
        };
        self.check(number, Content::of(bytes), oldest, "a read gave", blame)
    }

    fn check(
        &self,
        number: u64,
        content: Content,
        oldest: usize,
        place: &str,
        blame: impl Fn(Promise) -> Promise,
    ) -> Checked {
        let block = &self.blocks[number as usize];
        let Some(promise) = block.judge(content, oldest) else {
            return Ok(());
        };
        let allowed = Vec::from_iter(block.writes[oldest..].iter().map(|write| write.stamp));
        Err(blame(promise).broken(format_args!(
            "for block {}:{number} {place} {content:?}, and not one of {allowed:?}",
            self.namespace.id
        )))
    }

    /// Checks what a power cut has left, and starts again from that.
    pub fn power_was_cut(&mut self, now: Tick, tally: &mut Tally) -> Checked {
        self.reservation.power_was_cut(self.disk.is_some(), now);
        for number in SHARED {
            let left = (self.disk.as_ref()).map_or(Content::ZEROES, |it| it.current(number));
            let left = self.whole(number, left)?;
            self.shared(number).forget_pending();
            self.shared(number).restart(left, now)?;
        }
        for number in 0..OWNED_BLOCKS {
            let mut left = Content::ZEROES;
            if let Some(disk) = &self.disk {
                left = disk.current(number);
                self.check_durable(number, left, "the power cut left")?;
            }
            let block = &mut self.blocks[number as usize];
            if let (Content::Whole(stamp), 2..) = (left, block.writes.len()) {
                tally[Count::BlockAfterCut] += u64::from(self.disk.is_some());
                *block = Block::holding(stamp);
            }
        }
        Ok(())
    }
}

pub struct Reference {
    pub volumes: Vec<Volume>,
    last_write: u32,
    last_tick: Tick,
}

impl Reference {
    pub fn new(volumes: Vec<Volume>) -> Self {
        Self {
            volumes,
            last_write: 0,
            last_tick: 0,
        }
    }

    /// A new moment. The one just before it is unused, to stand for the instant before an event.
    pub fn tick(&mut self) -> Tick {
        self.last_tick += 2;
        self.last_tick
    }

    pub fn new_stamps(&mut self, volume: usize, blocks: Range<u64>) -> Vec<Stamp> {
        self.last_write += 1;
        let id = self.volumes[volume].namespace.id;
        Vec::from_iter(blocks.map(|block| Stamp::new(id, block, self.last_write)))
    }
}
