//! Makes each kind of command, and tells the reference disk what it may do.

use std::ops::Range;

use crate::content::Stamp;
use crate::harness::{Carriage, FUA, Request};
use crate::reference::{Covered, Volume};
use crate::scene::Scene;

pub enum Kind {
    Read,
    Write {
        durable: bool,
        fused: bool,
    },
    /// It may leave zeroes, or what was there.
    Deallocate,
    Flush(Covered),
    Compare {
        matches: bool,
    },
    /// The write of a fused pair whose compare fails.
    Doomed,
    Verify,
}

/// A command that has not been answered.
pub struct Sent {
    pub kind: Kind,
    pub volume: usize,
    pub blocks: Range<u64>,
    /// The blocks that it copies from.
    pub source: Range<u64>,
}

pub type Commands = Vec<(Request, Sent)>;

impl Sent {
    pub fn new(kind: Kind, volume: usize, blocks: Range<u64>) -> Self {
        Self {
            kind,
            volume,
            blocks,
            source: 0..0,
        }
    }
}

/// Blocks that are free, and the commands that can be made for them.
pub struct Draft<'a> {
    pub volume: usize,
    pub blocks: Range<u64>,
    pub scene: &'a mut Scene,
}

impl Draft<'_> {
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

    fn may_leave(&mut self, stamps: &[Stamp]) {
        for (block, &stamp) in self.blocks.clone().zip(stamps) {
            self.scene.reference.volumes[self.volume].send(block, stamp);
        }
    }

    fn change(mut self, request: Request, stamps: &[Stamp], fused: bool) -> (Request, Sent) {
        self.may_leave(stamps);
        let durable = self.scene.one_in(4);
        let sent = Sent::new(Kind::Write { durable, fused }, self.volume, self.blocks);
        (request.dword::<12>(FUA * u32::from(durable)), sent)
    }

    pub fn read(self) -> (Request, Sent) {
        let (first, count) = self.extent();
        let request = self.target().namespace.read(first, count);
        (request, Sent::new(Kind::Read, self.volume, self.blocks))
    }

    pub fn write(mut self, fused: bool) -> (Request, Sent) {
        let stamps = self.new_stamps();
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
        self.change(request.carried(carriage), &stamps, fused)
    }

    pub fn write_zeroes(self) -> (Request, Sent) {
        let (first, count) = self.extent();
        let request = self.target().namespace.write_zeroes(first, count);
        self.change(request, &vec![Stamp::ZEROES; count as usize], false)
    }

    pub fn deallocate(mut self) -> (Request, Sent) {
        let request = self.target().namespace.deallocate(&[self.extent()]);
        self.may_leave(&vec![Stamp::ZEROES; self.extent().1 as usize]);
        (
            request,
            Sent::new(Kind::Deallocate, self.volume, self.blocks),
        )
    }

    pub fn flush(self) -> (Request, Sent) {
        let kind = Kind::Flush(self.target().begin_flush());
        (
            self.target().namespace.flush(),
            Sent::new(kind, self.volume, 0..0),
        )
    }

    pub fn copy(self, source: Range<u64>) -> Option<(Request, Sent)> {
        let stamps = self.known(&source)?;
        let (first, count) = self.extent();
        let request = self
            .target()
            .namespace
            .copy(&[(source.start, count)], first);
        let (request, sent) = self.change(request, &stamps, false);
        Some((request, Sent { source, ..sent }))
    }

    pub fn compare(&mut self) -> Option<(Request, Sent)> {
        let mut bytes = self.bytes(&self.known(&self.blocks)?);
        let matches = !self.scene.one_in(4);
        let last = bytes.len() - 1;
        bytes[last] ^= u8::from(!matches);
        let request = self.target().namespace.compare(self.blocks.start, &bytes);
        let kind = Kind::Compare { matches };
        Some((request, Sent::new(kind, self.volume, self.blocks.clone())))
    }

    /// A fused pair on the first block. Its write holds the claim, as it ends last.
    pub fn swap(mut self) -> Option<Commands> {
        self.blocks.end = self.blocks.start + 1;
        let (compare, mut first) = self.compare()?;
        first.blocks = 0..0;
        let (write, second) = match first.kind {
            Kind::Compare { matches: true } => self.write(true),
            _ => {
                let stamps = self.new_stamps();
                let request = self
                    .target()
                    .namespace
                    .write(self.blocks.start, &self.bytes(&stamps));
                (request, Sent::new(Kind::Doomed, self.volume, self.blocks))
            }
        };
        Some(vec![
            (compare.flags(0x41), first),
            (write.flags(0x42), second),
        ])
    }
}
