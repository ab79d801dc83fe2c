//! A connection's receive buffers, one for each slot.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use erdma::{Frames, Machine, Memory};
use nvmf::QueuePlan;
use nvmf::wire::Command;

use crate::Span;

pub(crate) const OWN_SLOTS: &str = "slots come from the transport, never from a host";

/// The adapter allows one SGE for a receive. So the buffers lie in one range, in which each is
/// contiguous however its pages are scattered.
pub(crate) struct Inbox {
    memory: Memory,
    /// Narrow, so that no offset can overflow.
    capsule_size: u32,
}

impl Inbox {
    pub fn new(machine: &impl Machine, plan: &QueuePlan) -> erdma::Result<Self> {
        let capsule_size = Command::SIZE as u32 + plan.in_capsule_bytes;
        let size = usize::from(plan.depth) * capsule_size as usize;
        Ok(Self {
            memory: Memory::allocate(machine, size)?,
            capsule_size,
        })
    }

    /// Two views of the same buffers: for the core that fills them, and for their worker.
    pub fn share(self, machine: &impl Machine) -> erdma::Result<[Self; 2]> {
        let pages = self.memory.pages().iter();
        let frames = pages.map(|&erdma::Page { cpu, bus }| Frames { cpu, bus, count: 1 });
        let (frames, capsule_size) = (frames.collect::<Vec<_>>(), self.capsule_size);
        let owner = Arc::new(self.memory);
        #[expect(unsafe_code, reason = "makes a view of frames")]
        // SAFETY: each view holds the owner of the frames, and only copies bytes.
        let view = || unsafe { Memory::lend(machine, &frames, owner.clone()) };
        Ok([view()?, view()?].map(|memory| Self {
            memory,
            capsule_size,
        }))
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Where the buffer of `slot` lies in the [`memory`](Self::memory).
    #[inline]
    pub fn range(&self, slot: u16) -> Range<usize> {
        let start = usize::from(slot) * self.capsule_size as usize;
        start..start + self.capsule_size as usize
    }

    #[inline]
    pub fn capsule(&self, slot: u16) -> Span<'_> {
        Span::of(&self.memory).slice(self.range(slot).start, self.capsule_size as usize)
    }

    /// The command in `slot`. It stays there until the slot is answered.
    #[inline(always)]
    pub fn command(&self, slot: u16) -> Command {
        let command = self.memory.read_value(self.range(slot).start);
        command.expect(OWN_SLOTS)
    }

    /// Part of the data that followed the command in `slot`.
    #[inline]
    pub fn data(&self, slot: u16, offset: u32, length: u32) -> Span<'_> {
        let start = self.range(slot).start + Command::SIZE + offset as usize;
        Span::of(&self.memory).slice(start, length as usize)
    }
}
