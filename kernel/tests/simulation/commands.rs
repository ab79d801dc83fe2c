//! Makes each kind of command, and tells the reference disk what it may do.

use std::ops::Range;
use std::time::Duration;

use crate::content::Stamp;
use crate::harness::{Carriage, FUA, Request};
use crate::reference::{BLOCKS, Covered, SHARED, Tick, Volume};
use crate::reservation::Access;
use crate::scene::Scene;

pub enum Kind {
    Read,
    Write {
        durable: bool,
    },
    /// It may leave zeroes, or what was there.
    Deallocate,
    Flush(Covered),
    Compare {
        /// `None` on a shared block, where that depends on the other hosts.
        matches: Option<bool>,
    },
    /// The write of a fused pair whose compare fails.
    Doomed,
    /// A write that its host has stopped waiting for, and may send again on another path.
    GivenUp,
    Verify,
    Reservation,
}

impl Kind {
    /// What a reservation must allow for it.
    pub fn access(&self) -> Option<Access> {
        match self {
            Self::Read | Self::Compare { .. } | Self::Verify => Some(Access::Read),
            Self::Reservation => None,
            _ => Some(Access::Write),
        }
    }
}

/// A command that has not been answered.
pub struct Sent {
    pub kind: Kind,
    pub volume: usize,
    pub blocks: Range<u64>,
    /// The blocks that it copies from.
    pub source: Range<u64>,
    pub host: usize,
    pub at: Duration,
    /// The halves of a fused pair have the same one.
    pub tick: Tick,
    pub is_fused: bool,
    /// Whether an Abort has named it.
    pub is_aborted: bool,
}

pub type Commands = Vec<(Request, Sent)>;

impl Sent {
    pub fn is_shared(&self) -> bool {
        SHARED.contains(&self.blocks.start)
    }
}

/// Blocks that are free, and the commands that can be made for them.
pub struct Draft<'a> {
    pub volume: usize,
    pub blocks: Range<u64>,
    pub scene: &'a mut Scene,
    host: usize,
    tick: Tick,
}

impl<'a> Draft<'a> {
    pub fn new(host: usize, volume: usize, blocks: Range<u64>, scene: &'a mut Scene) -> Self {
        Self {
            volume,
            blocks,
            host,
            tick: scene.reference.tick(),
            scene,
        }
    }

    fn sent(&self, kind: Kind) -> Sent {
        Sent {
            kind,
            volume: self.volume,
            blocks: self.blocks.clone(),
            source: 0..0,
            host: self.host,
            at: self.scene.now,
            tick: self.tick,
            is_fused: false,
            is_aborted: false,
        }
    }

    fn target(&self) -> &Volume {
        &self.scene.reference.volumes[self.volume]
    }

    fn extent(&self) -> (u64, u32) {
        (self.blocks.start, self.blocks.clone().count() as u32)
    }

    fn bytes(&self, stamps: &[Stamp]) -> Vec<u8> {
        let size = self.target().namespace.block;
        let mut bytes = vec![0; stamps.len() * size];
        for (block, stamp) in bytes.chunks_mut(size).zip(stamps) {
            stamp.fill(block);
        }
        bytes
    }

    fn new_stamps(&mut self) -> Vec<Stamp> {
        self.scene
            .reference
            .new_stamps(self.volume, self.blocks.clone())
    }

    fn known(&self, blocks: &Range<u64>) -> Option<Vec<Stamp>> {
        blocks.clone().map(|it| self.target().known(it)).collect()
    }

    /// On a shared block, a fused write `replaces` what its Compare expects.
    fn may_leave(&mut self, stamps: &[Stamp], replaces: Option<Stamp>) {
        let volume = &mut self.scene.reference.volumes[self.volume];
        for (block, &stamp) in self.blocks.clone().zip(stamps) {
            match SHARED.contains(&block) {
                true => (volume.shared(block)).send(stamp, replaces, self.host, self.tick),
                false => volume.send(block, stamp),
            }
        }
    }

    fn change(&mut self, request: Request) -> (Request, Sent) {
        let durable = self.scene.one_in(4);
        let sent = self.sent(Kind::Write { durable });
        (request.dword::<12>(FUA * u32::from(durable)), sent)
    }

    pub fn read(self) -> (Request, Sent) {
        let (first, count) = self.extent();
        let request = self.target().namespace.read(first, count);
        (request, self.sent(Kind::Read))
    }

    pub fn write(mut self) -> (Request, Sent) {
        self.write_over(None)
    }

    /// A write of one block that has no data to fetch.
    pub fn write_at_once(self) -> (Request, Sent) {
        if self.scene.one_in(3) {
            return self.write_zeroes();
        }
        let (request, sent) = self.write();
        (request.carried(Carriage::InCapsule), sent)
    }

    fn write_over(&mut self, replaces: Option<Stamp>) -> (Request, Sent) {
        let stamps = self.new_stamps();
        self.may_leave(&stamps, replaces);
        let request = self
            .target()
            .namespace
            .write(self.blocks.start, &self.bytes(&stamps));
        let fits = stamps.len() * self.target().namespace.block <= 4096;
        let carriages = [
            Carriage::Keyed,
            Carriage::KeyedInvalidate,
            Carriage::InCapsule,
        ];
        let carriage = self.scene.pick(&carriages[..2 + usize::from(fits)]);
        self.change(request.carried(carriage))
    }

    pub fn write_zeroes(mut self) -> (Request, Sent) {
        let (first, count) = self.extent();
        self.may_leave(&vec![Stamp::ZEROES; count as usize], None);
        self.change(self.target().namespace.write_zeroes(first, count))
    }

    pub fn deallocate(mut self) -> (Request, Sent) {
        let request = self.target().namespace.deallocate(&[self.extent()]);
        self.may_leave(&vec![Stamp::ZEROES; self.extent().1 as usize], None);
        (request, self.sent(Kind::Deallocate))
    }

    pub fn flush(mut self) -> (Request, Sent) {
        self.blocks = 0..0;
        let kind = Kind::Flush(self.target().begin_flush());
        (self.target().namespace.flush(), self.sent(kind))
    }

    /// A command that changes nothing, and takes 64 KiB of a drive's lane of the pool.
    pub fn large_verify(mut self) -> (Request, Sent) {
        let namespace = self.target().namespace;
        let count = (64 << 10) / namespace.block as u32;
        self.blocks = BLOCKS..BLOCKS + u64::from(count);
        (namespace.verify(BLOCKS, count), self.sent(Kind::Verify))
    }

    pub fn copy(mut self, source: Range<u64>) -> Option<(Request, Sent)> {
        let stamps = self.known(&source)?;
        self.may_leave(&stamps, None);
        let (first, count) = self.extent();
        let namespace = self.target().namespace;
        let (request, sent) = self.change(namespace.copy(&[(source.start, count)], first));
        Some((request, Sent { source, ..sent }))
    }

    pub fn compare(&mut self) -> Option<(Request, Sent)> {
        let mut bytes = self.bytes(&self.known(&self.blocks)?);
        let matches = !self.scene.one_in(4);
        let last = bytes.len() - 1;
        bytes[last] ^= u8::from(!matches);
        let request = self.target().namespace.compare(self.blocks.start, &bytes);
        let matches = Some(matches);
        Some((request, self.sent(Kind::Compare { matches })))
    }

    /// A fused pair on the first block.
    pub fn swap(mut self) -> Option<Commands> {
        self.blocks.end = self.blocks.start + 1;
        let compare = self.compare()?;
        let write = match compare.1.kind {
            Kind::Compare {
                matches: Some(true),
            } => self.write_over(None),
            _ => {
                let stamps = self.new_stamps();
                let request = self
                    .target()
                    .namespace
                    .write(self.blocks.start, &self.bytes(&stamps));
                (request, self.sent(Kind::Doomed))
            }
        };
        Some(fuse(compare, write))
    }

    /// The same on a shared block, which another host may change first.
    pub fn contested_swap(mut self) -> Commands {
        let first = self.blocks.start;
        self.blocks.end = first + 1;
        let expected = self.scene.reference.volumes[self.volume]
            .shared(first)
            .latest;
        let request = (self.target().namespace).compare(first, &self.bytes(&[expected]));
        let compare = (request, self.sent(Kind::Compare { matches: None }));
        fuse(compare, self.write_over(Some(expected)))
    }

    /// A reservation command. Most wait for the last one's answer, so that theirs proves something.
    pub fn reservation_command(mut self) -> Option<(Request, Sent)> {
        if self.target().reservation.is_busy() && !self.scene.one_in(8) {
            return None;
        }
        self.blocks = 0..0;
        let Scene {
            reference,
            excuses,
            rng,
            now,
            ..
        } = self.scene;
        let reservation = &mut reference.volumes[self.volume].reservation;
        reservation.retire(|doubt| doubt.is_noticed(excuses, *now));
        let order = reservation.any_order(self.host, rng);
        reservation.send(self.host, order, self.tick);
        let request = order
            .request(self.host)
            .namespace(self.target().namespace.id);
        Some((request, self.sent(Kind::Reservation)))
    }
}

fn fuse(compare: (Request, Sent), write: (Request, Sent)) -> Commands {
    let is_fused = true;
    let halves = [(compare, 0x41), (write, 0x42)];
    Vec::from(
        halves.map(|((request, sent), flags)| (request.flags(flags), Sent { is_fused, ..sent })),
    )
}
