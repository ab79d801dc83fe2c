//! A submission ring, its completion ring, and a scratch area for the commands on them.
#![allow(unsafe_code)]

use core::sync::atomic::{Ordering, fence};

use dma::{Frames, PAGE_SIZE, Registers};
use nvmf::wire::Status;

use super::Error;
use super::function::Function;

const PHASE: u32 = 1 << 16;

/// The fields of a command that the driver uses.
#[derive(Clone, Copy, Default)]
pub(super) struct Command {
    pub(super) opcode: u8,
    pub(super) id: u16,
    pub(super) namespace: u32,
    /// PRP entries 1 and 2.
    pub(super) data: [u64; 2],
    /// Dwords 10 to 12.
    pub(super) dwords: [u32; 3],
}

/// Like the rest of the driver, it assumes a little-endian CPU. Unused fields stay zero.
#[repr(C)]
struct SubmissionEntry {
    opcode_and_id: u32,
    namespace: u32,
    unused: [u64; 2],
    data: [u64; 2],
    dwords: [u32; 3],
    unused_dwords: [u32; 3],
}

#[repr(C)]
struct CompletionEntry {
    result: u32,
    unused: [u32; 2],
    /// The command's id, the phase and the status.
    outcome: u32,
}

const _: () = assert!(size_of::<SubmissionEntry>() == 64 && size_of::<CompletionEntry>() == 16);

/// What the drive says about a command. Nothing in it has been checked.
#[derive(Clone, Copy)]
pub(super) struct Completion {
    pub(super) id: u16,
    pub(super) status: Status,
}

/// One queue pair. Its memory belongs to its [`Function`], which whoever uses the ring holds.
///
/// It holds one command fewer than it has entries. Its user keeps to that by counting
/// completions, so the head that the drive reports is never trusted.
#[derive(Clone)]
pub(super) struct Ring {
    submissions: Frames,
    completions: Frames,
    pub(super) scratch: Frames,
    pub(super) entries: u16,
    doorbells: [usize; 2],
    tail: u16,
    announced_tail: u16,
    head: u16,
    phase: u32,
}

impl Ring {
    pub(super) fn new<M: Registers>(
        function: &mut Function<M>,
        id: u16,
        entries: u16,
        scratch_bytes: usize,
    ) -> Result<Self, Error> {
        Ok(Self {
            submissions: function.allocate(usize::from(entries) * size_of::<SubmissionEntry>())?,
            completions: function.allocate(usize::from(entries) * size_of::<CompletionEntry>())?,
            scratch: function.allocate(scratch_bytes)?,
            entries,
            doorbells: function.doorbells(id),
            tail: 0,
            announced_tail: 0,
            head: 0,
            phase: PHASE,
        })
    }

    /// Where the drive finds the submission ring and the completion ring.
    pub(super) fn addresses(&self) -> [u64; 2] {
        [self.submissions.bus, self.completions.bus]
    }

    /// Adds `command`, unannounced.
    ///
    /// # Safety
    ///
    /// The ring has room, and the memory that `command` names stays allocated until it completes
    /// or the drive is stopped.
    #[inline]
    pub(super) unsafe fn push(&mut self, command: Command) {
        let ring = self.submissions.cpu.cast::<SubmissionEntry>();
        // SAFETY: `tail` is below `entries`, and the drive reads the entry only once announced.
        unsafe {
            let entry = ring.add(self.tail.into()).as_ptr();
            (*entry).opcode_and_id = u32::from(command.id) << 16 | u32::from(command.opcode);
            (*entry).namespace = command.namespace;
            (*entry).data = command.data;
            (*entry).dwords = command.dwords;
        }
        self.tail += 1;
        if self.tail == self.entries {
            core::hint::cold_path();
            self.tail = 0;
        }
    }

    /// Tells the drive of the commands that are new, if any.
    #[inline]
    pub(super) fn announce(&mut self, machine: &impl Registers) {
        if self.announced_tail != self.tail {
            self.announced_tail = self.tail;
            // SAFETY: `push` vouches for every command up to the tail.
            unsafe { machine.write32(self.doorbells[0], self.tail.into()) };
        }
    }

    /// Takes the next completion, unacknowledged.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<Completion> {
        let ring = self.completions.cpu.cast::<CompletionEntry>().as_ptr();
        let entry = ring.wrapping_add(self.head.into());
        // SAFETY: `head` is below `entries`, and any bits are valid.
        let outcome = unsafe { (&raw const (*entry).outcome).read_volatile() };
        if outcome & PHASE != self.phase {
            return None;
        }
        fence(Ordering::Acquire);
        self.head += 1;
        if self.head == self.entries {
            core::hint::cold_path();
            (self.head, self.phase) = (0, self.phase ^ PHASE);
        }
        Some(Completion {
            id: outcome as u16,
            status: Status::from_bits((outcome >> 17) as u16),
        })
    }

    /// The result in the completion that was popped last, until it is acknowledged.
    pub(super) fn last_result(&self) -> u32 {
        let index = self.head.checked_sub(1).unwrap_or(self.entries - 1);
        let ring = self.completions.cpu.cast::<CompletionEntry>().as_ptr();
        // SAFETY: `index` is below `entries`, and any bits are valid.
        unsafe { (&raw const (*ring.add(index.into())).result).read_volatile() }
    }

    /// A number that differs between one command and the next.
    pub(super) fn position(&self) -> u16 {
        self.tail
    }

    /// Takes back the commands that are unannounced.
    pub(super) fn retract(&mut self) {
        self.tail = self.announced_tail;
    }

    /// Makes it as new.
    ///
    /// # Safety
    ///
    /// The drive is reset, or cannot reach memory until it is.
    pub(super) unsafe fn clear(&mut self) {
        for frames in [self.submissions, self.completions] {
            // SAFETY: the frames are the ring's, and the drive has let go of them.
            unsafe { frames.cpu.write_bytes(0, frames.count * PAGE_SIZE) };
        }
        (self.tail, self.announced_tail, self.head, self.phase) = (0, 0, 0, PHASE);
    }

    /// Gives the entries that were popped back to the drive.
    #[inline]
    pub(super) fn acknowledge(&self, machine: &impl Registers) {
        // SAFETY: this names no memory but the ring's.
        unsafe { machine.write32(self.doorbells[1], self.head.into()) };
    }
}
