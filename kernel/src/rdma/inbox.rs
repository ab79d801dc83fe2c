//! A connection's receive buffers, one for each slot.

use erdma::{Memory, Region, Sge};
use nvmf::QueuePlan;
use nvmf::wire::Command;

use crate::Span;

const OWN_SLOTS: &str = "slots come from the driver's own tokens";

/// The adapter allows one SGE for a receive. So the buffers lie in one region, in which each is
/// contiguous however its pages are scattered. No peer can reach it but by sending.
pub(crate) struct Inbox {
    pub(super) memory: Memory,
    pub(super) region: Region,
    /// Narrow, so that no offset can overflow.
    pub(super) capsule_size: u32,
}

impl Inbox {
    pub(super) fn capsule_size(plan: &QueuePlan) -> u32 {
        Command::SIZE as u32 + plan.in_capsule_bytes
    }

    #[inline]
    fn start(&self, slot: u16) -> usize {
        usize::from(slot) * self.capsule_size as usize
    }

    #[inline]
    pub(super) fn buffer(&self, slot: u16) -> Sge<'_> {
        self.region
            .sge(self.start(slot)..self.start(slot) + self.capsule_size as usize)
            .expect(OWN_SLOTS)
    }

    /// The command in `slot`. It stays there until the slot is answered.
    #[inline(always)]
    pub fn command(&self, slot: u16) -> Command {
        self.memory.read_value(self.start(slot)).expect(OWN_SLOTS)
    }

    /// Part of the data that followed the command in `slot`.
    #[inline]
    pub fn data(&self, slot: u16, offset: u32, length: u32) -> Span<'_> {
        let start = self.start(slot) + Command::SIZE + offset as usize;
        Span::of(&self.memory).slice(start, length as usize)
    }
}
