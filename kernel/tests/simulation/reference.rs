//! The reference disk: what each block may hold, given what the hosts have sent and been told.
//!
//! A block belongs to one host, which has one command on it at a time. So its writes are in a
//! line, and all that can be in doubt is how far along that line the block is.

use std::ops::Range;

use crate::content::{Content, Stamp};
use crate::drive::Disk;
use crate::harness::Namespace;
use crate::scene::{Checked, Promise};
use crate::tally::{Count, Tally};

pub const MOST_HOSTS: u64 = 3;
pub const BLOCKS_PER_HOST: u64 = 24;
/// Those after the hosts' blocks are never written.
pub const BLOCKS: u64 = MOST_HOSTS * BLOCKS_PER_HOST;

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
    /// The cache was turned off while its drive may have failed the flush.
    pub may_be_stranded: bool,
    /// A change has made it smaller, which tells the hosts to send its waiting commands again.
    pub has_shrunk: bool,
    blocks: Vec<Block>,
}

/// For each block of a volume, the write that a flush makes durable.
pub struct Covered(Vec<usize>);

impl Volume {
    pub fn new(namespace: Namespace, disk: Option<Disk>, write_back: bool) -> Self {
        Self {
            namespace,
            disk,
            write_back,
            may_be_stranded: false,
            has_shrunk: false,
            blocks: vec![Block::holding(Stamp::ZEROES); BLOCKS as usize],
        }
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

    /// A change has ended. One that turns the cache off flushes it.
    pub fn set_write_back(&mut self, on: bool, tally: &mut Tally) -> Checked {
        if on || !self.write_back {
            return Ok(());
        }
        if self.may_fail() {
            self.may_be_stranded = true;
            return Ok(());
        }
        self.write_back = false;
        self.end_flush(&self.begin_flush(), tally)
    }

    pub fn may_fail(&self) -> bool {
        self.disk
            .as_ref()
            .is_some_and(|it| it.drive.state().may_fail)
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

    /// Looks at what the drive would give for a read.
    pub fn check_drive(&self, number: u64) -> Checked {
        let Some(disk) = &self.disk else {
            return Ok(());
        };
        let Some(block) = self.blocks.get(number as usize) else {
            let how = format!("block {}:{number} is no host's", self.namespace.id);
            return Err(Promise::NoForeignBytes.broken(how));
        };
        let content = disk.current(number);
        self.check(number, content, block.visible, "the drive has", |it| it)
    }

    pub fn check_read(&self, number: u64, bytes: &[u8]) -> Checked {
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
    pub fn power_was_cut(&mut self, tally: &mut Tally) -> Checked {
        for number in 0..BLOCKS {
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
}

impl Reference {
    pub fn new(volumes: Vec<Volume>) -> Self {
        Self {
            volumes,
            last_write: 0,
        }
    }

    pub fn new_stamps(&mut self, volume: usize, blocks: Range<u64>) -> Vec<Stamp> {
        self.last_write += 1;
        let id = self.volumes[volume].namespace.id;
        Vec::from_iter(blocks.map(|block| Stamp::new(id, block, self.last_write)))
    }
}
