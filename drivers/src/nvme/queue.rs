//! The I/O path.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::ptr::NonNull;
use core::time::Duration;

use dma::{PAGE_SIZE, Registers};
use nvmf::wire::Status;
use nvmf::wire::codes::nvm;

use super::device::NvmeDevice;
use super::function::Function;
use super::ring::{Command, Completion, Ring};
use crate::slots::Slots;
use crate::watch::{Settled, Watch};
use crate::{Action, DriveError, DriveQueue, Extent, Monitor, QueueFull, Request};
use dma::Span;

/// The most entries in a ring: one more than there can be slots.
pub(super) const MAX_ENTRIES: u16 = 256;
/// The most bytes in a read or write. A slot's list then holds all pages but the first.
pub(super) const MAX_TRANSFER: usize = LIST_ENTRIES * PAGE_SIZE;

/// Each slot has a list of its own, so no command ever waits for one.
const LIST_ENTRIES: usize = 128;
type List = [u64; LIST_ENTRIES];
const _: () = assert!(PAGE_SIZE.is_multiple_of(size_of::<List>()));

const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const ZEROES_DEALLOCATE: u32 = 1 << 25;
const DATASET_DEALLOCATE: u32 = 1 << 2;

/// The status of a write to a range that is read-only.
const READ_ONLY_RANGE: u16 = 0x182;
/// The type, in the upper bits of a status code, of media and integrity errors.
const MEDIA_ERRORS: u16 = 2;

/// The room for the lists of a ring of `entries` entries.
pub(super) fn scratch_bytes(entries: u16) -> usize {
    usize::from(entries) * size_of::<List>()
}

/// One queue pair on an NVMe drive.
pub struct NvmeQueue<M: Registers> {
    ring: Ring,
    watch: Watch<NvmeDevice<M>>,
    function: Arc<Function<M>>,
}

impl<M: Registers> NvmeQueue<M> {
    pub(super) fn new(function: Arc<Function<M>>, ring: Ring, watch: Watch<NvmeDevice<M>>) -> Self {
        Self {
            watch,
            ring,
            function,
        }
    }

    /// Fills the list of the command `id`, and returns its address.
    #[inline(never)]
    fn fill_list(&mut self, id: u16, entries: impl Iterator<Item = u64>) -> u64 {
        let offset = Slots::index(id) * size_of::<List>();
        // SAFETY: the scratch area has a list for each slot.
        let list: NonNull<u64> = unsafe { self.ring.scratch.cpu.add(offset) }.cast();
        for (index, entry) in (0..LIST_ENTRIES).zip(entries) {
            // SAFETY: within the list, which the drive does not read before it has the command.
            unsafe { list.add(index).write(entry) };
        }
        self.ring.scratch.bus + offset as u64
    }

    /// The PRP entries for `data`.
    #[inline(always)]
    fn describe(&mut self, id: u16, data: Span<'_>) -> [u64; 2] {
        let Some((first, rest)) = data.pages().split_first() else {
            return [0; 2];
        };
        let second = match rest {
            [] => 0,
            [page] => page.bus,
            _ => {
                assert!(rest.len() <= LIST_ENTRIES, "a request fits its geometry");
                self.fill_list(id, rest.iter().map(|page| page.bus))
            }
        };
        [first.bus + data.offset() as u64, second]
    }

    #[inline(always)]
    fn encode(&mut self, id: u16, request: &Request, data: Span<'_>) -> Command {
        let Extent { start, blocks } = request.extent;
        let forced = u32::from(request.force_unit_access) * FORCE_UNIT_ACCESS;
        let on_blocks = |flags| [start as u32, (start >> 32) as u32, (blocks - 1) | flags];
        let (opcode, data, dwords) = match request.action {
            Action::Read => (nvm::READ, self.describe(id, data), on_blocks(0)),
            Action::Write => (nvm::WRITE, self.describe(id, data), on_blocks(forced)),
            Action::Flush => (nvm::FLUSH, [0; 2], [0; 3]),
            Action::WriteZeroes { deallocate } => {
                let flags = forced | (u32::from(deallocate) * ZEROES_DEALLOCATE);
                (nvm::WRITE_ZEROES, [0; 2], on_blocks(flags))
            }
            Action::Discard => {
                let range = self.fill_list(id, [u64::from(blocks) << 32, start].into_iter());
                let one_range = [0, DATASET_DEALLOCATE, 0];
                (nvm::DATASET_MANAGEMENT, [range, 0], one_range)
            }
        };
        Command {
            opcode,
            id,
            namespace: request.disk,
            data,
            dwords,
        }
    }

    #[inline(always)]
    fn exchange(&mut self, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        self.ring.announce(&self.function.machine);
        let Some(mut completion) = self.ring.pop() else {
            return;
        };
        // The bound holds the loop even against a drive that overruns the ring.
        let mut budget = self.ring.entries - 1;
        loop {
            let plain = match completion.status.code() {
                0 => self.watch.slots.release_plain(completion.id),
                _ => None,
            };
            if let Some(tag) = plain {
                finished(tag, Ok(()));
            } else if let Some((tag, result)) = self.settle(completion) {
                finished(tag, result);
            }
            budget -= 1;
            if budget == 0 {
                break;
            }
            let Some(next) = self.ring.pop() else { break };
            completion = next;
        }
        self.watch.completions += u32::from(self.ring.entries - 1 - budget);
        self.ring.acknowledge(&self.function.machine);
        self.ring.announce(&self.function.machine);
    }

    #[cold]
    #[inline(never)]
    fn settle(&mut self, completion: Completion) -> Option<(u64, Result<(), DriveError>)> {
        match self.watch.settle(completion.id, outcome(completion.status)) {
            Settled::Nothing => None,
            Settled::Finished(tag, result) => Some((tag, result)),
            Settled::Flush { id, disk } => {
                let flush = Command {
                    opcode: nvm::FLUSH,
                    id,
                    namespace: disk,
                    ..Command::default()
                };
                // SAFETY: it has the slot of a command that has ended, and names no memory.
                unsafe { self.ring.push(flush) };
                None
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn look(&mut self, now: Duration, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        if self.watch.is_serving() {
            self.exchange(&mut finished);
        }
        self.watch.look(now, &mut self.ring, finished);
    }
}

// SAFETY: a request is reported once it has completed, or the drive has been stopped.
unsafe impl<M: Registers> DriveQueue for NvmeQueue<M> {
    #[inline(always)]
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        let id = self.watch.admit(request).ok_or(QueueFull)?;
        let command = self.encode(id, request, data);
        // While the drive does not serve, `look` takes the command back before it is announced.
        // SAFETY: there are fewer slots than entries, and the caller keeps the data allocated.
        unsafe { self.ring.push(command) };
        Ok(())
    }

    #[inline]
    fn poll(&mut self, now: Duration, finished: impl FnMut(u64, Result<(), DriveError>)) {
        if self.watch.is_due(now) {
            self.look(now, finished);
        } else {
            self.exchange(finished);
        }
    }

    fn monitor(&self) -> Option<Arc<Monitor>> {
        Some(Arc::clone(&self.watch.monitor))
    }
}

#[inline]
fn outcome(status: Status) -> Result<(), DriveError> {
    match status.code() {
        0 => Ok(()),
        _ => Err(classify(status)),
    }
}

/// An error may pass, unless the drive says otherwise or its nature does.
#[cold]
fn classify(status: Status) -> DriveError {
    let code = status.code();
    let bad_commands = [
        Status::INVALID_OPCODE,
        Status::INVALID_FIELD,
        Status::INVALID_NAMESPACE,
        Status::LBA_OUT_OF_RANGE,
    ];
    if code == Status::CAPACITY_EXCEEDED.code() {
        DriveError::Full
    } else if code == Status::WRITE_PROTECTED.code() || code == READ_ONLY_RANGE {
        DriveError::WriteProtected
    } else if status.do_not_retry() && code >> 8 == MEDIA_ERRORS {
        DriveError::Medium
    } else if status.do_not_retry() || bad_commands.map(Status::code).contains(&code) {
        DriveError::Refused
    } else {
        DriveError::Failed
    }
}
