//! Carries one I/O command out on its volume, a piece at a time.
//!
//! A read or a write is one piece. Compare, Verify and Copy go through scratch memory, and so do
//! zeroes where the device has no command for them. Each piece takes the same [`Step`]s in order,
//! and leaves out those that it does not need.

use alloc::vec::Vec;
use core::ops::Range;

use dma::{Buffer, Grace, PAGE_SIZE, Platform, Purpose};
use drivers::{Action, DriveError, DriveQueue, Io};
use nvmf::MAX_TRANSFER;
use nvmf::io::{Extent, ExtentList, MAX_COPY_BLOCKS, Operation};
use nvmf::wire::Status;

use super::claims::{ClaimId, Turn};
use super::writes::Writes;
use super::{BlockDevice, Cost, Devices, Submission, Submitted, Volume};

const SCRATCH_BYTES: u32 = (Purpose::SCRATCH_PAGES * PAGE_SIZE) as u32;
/// How many requests of a discard, or of a device's own zeroing, run at once.
const CHILDREN: u32 = 16;

/// What a job acts on, and for whom.
pub(crate) struct Context<'a, P: Platform, Q> {
    pub volume: &'a mut Volume<P>,
    pub devices: &'a mut Devices<P, Q>,
    /// Comes back with each completion.
    pub tag: u32,
    /// By [`nvmf::Binding::host_name`], unless the job is for the whole appliance.
    pub host: Option<u64>,
    /// Whether the job is first in line for a drive that was full.
    pub has_turn: bool,
}

/// Why a job has stopped running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pause {
    Ended(Status),
    /// Pass the completion to [`Job::complete`].
    InDevice,
    /// The drive at this index has no room.
    DriveFull(usize),
    /// It waits for another write or for memory, and nothing will say when they are there.
    Blocked,
    /// It has had its share of this turn.
    Yielded,
    /// The volume's limits must be charged for the last piece.
    Owes(Cost),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Chooses the next piece, and claims it if it changes blocks.
    Pick,
    /// A fused pair waits for the writes that other cores began without a claim.
    Settle(Grace),
    Read,
    Write,
    Flush,
    End(Status),
}

const SUCCEEDED: Step = Step::End(Status::SUCCESS);

pub(crate) struct Job {
    pub operation: Operation,
    /// Whether its changes must be durable before it ends.
    pub durable: bool,
    step: Step,
    piece: Extent,
    /// Where the step goes on, if the device takes the piece in several parts. Otherwise 0.
    cursor: u32,
    claim: Option<ClaimId>,
    /// A Copy's claim on its sources. It never runs, and only shows the host's later writes.
    watch: Option<ClaimId>,
    /// What a fused pair expects to find, what a Copy has read, or scratch memory between the
    /// parts of a piece.
    spare: Option<Buffer>,
    /// Set for the write of a fused pair, until its comparison has succeeded.
    must_compare: bool,
    has_written: bool,
    /// The device's count of cache losses, if any of the job's writes may be only in its cache.
    cached_at: Option<u32>,
    /// How an earlier part of the flush under way has failed.
    flush_error: Option<DriveError>,
    /// Whether the limits have yet to be charged for `piece`.
    owes: bool,
    generation: bool,
}

type Flow = Result<(), Pause>;

impl Job {
    /// For a command that was under way when things changed. The host sends it again.
    pub const OVERTAKEN: Status = Status::NAMESPACE_NOT_READY;

    #[inline(always)]
    pub fn new(operation: Operation, durable: bool) -> Self {
        let (step, piece) = match operation {
            Operation::Read(extent) => (Step::Read, extent),
            Operation::Compare(Extent { start, .. }) | Operation::Verify(Extent { start, .. }) => {
                (Step::Pick, Extent { start, blocks: 0 })
            }
            _ => (Step::Pick, Extent::default()),
        };
        Self {
            operation,
            durable,
            step,
            piece,
            cursor: 0,
            claim: None,
            watch: None,
            spare: None,
            must_compare: false,
            has_written: false,
            cached_at: None,
            flush_error: None,
            owes: false,
            generation: false,
        }
    }

    /// Makes a write the second half of a fused pair.
    pub fn expect(&mut self, comparand: Option<Buffer>) {
        (self.spare, self.must_compare) = (comparand, true);
    }

    /// Whether a fused pair has got past its comparison.
    pub fn has_compared(&self) -> bool {
        !self.must_compare
    }

    pub fn has_written(&self) -> bool {
        self.has_written
    }

    /// Whether the part that is in the device, if any, is the last of its piece.
    #[inline(always)]
    pub fn is_at_last_part(&self) -> bool {
        self.cursor == 0
    }

    #[inline(always)]
    pub fn lacks_only_a_flush(&self) -> bool {
        self.has_written && self.step == Step::Flush
    }

    /// The most pages that it uses beside its command's data.
    #[inline(always)]
    pub fn scratch_pages(&self) -> u32 {
        match self.operation {
            Operation::Read(_) | Operation::Write(_) | Operation::Flush | Operation::Hint => 0,
            _ => Purpose::SCRATCH_PAGES as u32,
        }
    }

    /// The blocks that it may change, as far as that is known without its data.
    #[inline(always)]
    fn target(&self, volume_blocks: u64) -> Option<Range<u64>> {
        match self.operation {
            Operation::Write(extent) | Operation::WriteZeroes { extent, .. } => {
                Some(extent.range())
            }
            Operation::Copy {
                destination: start, ..
            } => Some(start..start.saturating_add(MAX_COPY_BLOCKS.into())),
            Operation::Deallocate(_) => Some(0..volume_blocks),
            _ => None,
        }
    }

    /// Takes the job's place among the volume's writes. Returns false if the heap is full.
    #[inline]
    pub fn announce(&mut self, volume: &mut Volume<impl Platform>, host: Option<u64>) -> bool {
        let is_new = self.claim.is_none() && self.step == Step::Pick;
        let Some(target) = self.target(volume.geometry.blocks).filter(|_| is_new) else {
            return true;
        };
        let (host, all) = (host.unwrap_or(0), 0..volume.geometry.blocks);
        self.claim = volume.writes.with(|it| it.claims.add(host, target));
        if matches!(self.operation, Operation::Copy { .. }) && self.watch.is_none() {
            self.watch = volume.writes.with(|it| it.claims.add(host, all));
            return self.claim.and(self.watch).is_some();
        }
        self.claim.is_some()
    }

    /// Gives up its claim and its memory, unless it has already. No piece may be in the device.
    #[inline(always)]
    pub fn abandon<P: Platform>(&mut self, volume: &mut Volume<P>, pool: &mut dma::Pool<P>) {
        if let Some(claim) = self.claim.take() {
            volume.writes.remove_claim(claim);
        }
        if let Some(watch) = self.watch.take() {
            volume.writes.remove_claim(watch);
        }
        pool.release_any(self.spare.take());
    }

    /// How the job ends if its command is refused with `status` now. Once it has changed blocks,
    /// it must not claim that it was kept from them.
    #[inline(always)]
    pub fn refused(&self, status: Status) -> Status {
        match (self.has_written, self.step) {
            (false, _) => status,
            (true, Step::End(own)) => own,
            (true, _) => Self::OVERTAKEN,
        }
    }

    pub fn spare_mut(&mut self) -> Option<&mut Buffer> {
        self.spare.as_mut()
    }

    /// Goes as far as it can. `data` is what the host has sent, or is to get.
    #[inline(always)]
    pub fn run<P: Platform>(
        &mut self,
        data: &mut Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Pause {
        match (self.take_steps(data, cx), self.step) {
            (Err(pause), _) => pause,
            (Ok(()), Step::End(status)) => Pause::Ended(status),
            (Ok(()), _) => Pause::Yielded,
        }
    }

    #[inline(always)]
    fn take_steps<P: Platform>(
        &mut self,
        data: &mut Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Flow {
        if let Operation::Read(_) = self.operation {
            if self.step == Step::Read {
                self.submit(Action::Read, false, 0, data, cx)?;
                self.step = SUCCEEDED;
            }
            return Ok(());
        }
        self.pay(cx)?;
        if self.step == Step::Pick {
            self.pick(data, cx)?;
        }
        if matches!(self.step, Step::Settle(_) | Step::Read) {
            self.apart(data, cx, |job, data, cx| job.read_piece(data, cx))?;
        }
        if self.step == Step::Write {
            self.write_piece(data, cx)?;
        }
        self.pay(cx)?;
        match self.step {
            Step::Flush => self.flush(cx),
            _ => Ok(()),
        }
    }

    /// Lends copies to a step that is not inlined, so that the originals can live in registers.
    #[inline(always)]
    fn apart<P: Platform, Q, T>(
        &mut self,
        data: &mut Option<Buffer>,
        cx: &mut Context<'_, P, Q>,
        step: impl FnOnce(&mut Self, &Option<Buffer>, &mut Context<'_, P, Q>) -> T,
    ) -> T {
        let (mut job, lent) = (
            Self {
                spare: self.spare.take(),
                ..*self
            },
            data.take(),
        );
        let mut cx = Context {
            volume: cx.volume,
            devices: cx.devices,
            ..*cx
        };
        let result = step(&mut job, &lent, &mut cx);
        (*self, *data) = (job, lent);
        result
    }

    /// Data is charged when its command arrives, and all other work once it is done.
    #[inline(always)]
    fn pay(&mut self, cx: &Context<'_, impl Platform, impl DriveQueue>) -> Flow {
        if !core::mem::take(&mut self.owes) {
            return Ok(());
        }
        let bytes = self.piece.blocks << cx.volume.geometry.block_shift;
        let (commands, bytes) = match (self.operation, self.change(cx.volume)) {
            (Operation::Deallocate(_), Action::Discard) => (1, 0),
            // Its blocks are both read and written.
            (Operation::Copy { .. }, _) => (0, 2 * bytes),
            _ => (0, bytes),
        };
        Err(Pause::Owes(Cost { commands, bytes }))
    }

    /// How the device changes the job's blocks.
    #[inline(always)]
    fn change(&self, volume: &Volume<impl Platform>) -> Action {
        match self.operation {
            Operation::WriteZeroes { deallocate, .. } if volume.geometry.max_zero_blocks > 0 => {
                Action::WriteZeroes { deallocate }
            }
            Operation::Deallocate(_) if !volume.deallocates_to_zero => Action::Discard,
            _ => Action::Write,
        }
    }

    /// The most blocks in a piece. It is zero for a discard that the device would not take.
    #[inline(always)]
    fn piece_limit(&self, volume: &Volume<impl Platform>) -> u32 {
        let (shift, action) = (volume.geometry.block_shift, self.change(volume));
        let at_once = volume.geometry.most_blocks(action).saturating_mul(CHILDREN);
        match (self.operation, action) {
            (Operation::Write(_), _) => u32::MAX,
            (_, Action::WriteZeroes { .. }) if volume.throttle.is_limited() => {
                MAX_TRANSFER >> shift
            }
            (_, Action::WriteZeroes { .. } | Action::Discard) => at_once,
            _ => SCRATCH_BYTES >> shift,
        }
    }

    #[inline(always)]
    fn pick<P: Platform>(
        &mut self,
        data: &mut Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Flow {
        match self.operation {
            // A write that ends within this call can overtake only writes that have a claim.
            Operation::Write(extent)
                if self.claim.is_none() && cx.volume.device.is_immediate() && {
                    cx.devices.pool.enter();
                    !cx.volume.writes.has_claims()
                } =>
            {
                (self.piece, self.step) = (extent, Step::Write);
                Ok(())
            }
            Operation::Write(_) => self.claim_piece(cx),
            _ => self.apart(data, cx, |job, data, cx| job.pick_for_compound(data, cx)),
        }
    }

    #[inline(never)]
    fn pick_for_compound<P: Platform>(
        &mut self,
        data: &Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Flow {
        let limit = self.piece_limit(cx.volume);
        match self.operation {
            Operation::Compare(whole) | Operation::Verify(whole) => {
                let start = self.piece.range().end;
                let blocks = ((whole.range().end - start) as u32).min(limit);
                (self.piece, self.step) = (Extent { start, blocks }, Step::Read);
            }
            Operation::Flush if cx.volume.geometry.write_cache => self.step = Step::Flush,
            Operation::Flush | Operation::Hint => self.step = SUCCEEDED,
            _ if limit == 0 => self.step = SUCCEEDED,
            _ => {
                if self.piece.blocks == 0 {
                    self.narrow_claim(data, cx)?;
                }
                return self.claim_piece(cx);
            }
        }
        Ok(())
    }

    /// Only the data of a Copy or a Dataset Management tells which blocks it changes.
    fn narrow_claim<P: Platform>(
        &mut self,
        data: &Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Flow {
        let ranges = |list| Vec::from_iter(entries(list, data).map(Extent::range));
        let (mut changed, mut read) = match self.operation {
            Operation::Deallocate(list) => (ranges(list), Vec::new()),
            Operation::Copy {
                sources,
                destination,
            } => {
                let read = ranges(sources);
                let blocks: u64 = read.iter().map(|it| it.end - it.start).sum();
                (
                    core::iter::once(destination..destination + blocks).collect(),
                    read,
                )
            }
            _ => return Ok(()),
        };
        self.announce(cx.volume, cx.host);
        let claim = self.claim.ok_or(Pause::Ended(Self::OVERTAKEN))?;
        cx.volume.writes.with(|Writes { claims, .. }| {
            claims.narrow(claim, &mut changed);
            if let Some(watch) = self.watch {
                claims.narrow(watch, &mut read);
            }
        });
        // An empty piece would have this done again.
        self.piece.blocks = 1;
        Ok(())
    }

    #[inline(always)]
    fn claim_piece<P: Platform>(&mut self, cx: &mut Context<'_, P, impl DriveQueue>) -> Flow {
        let (limit, host) = (self.piece_limit(cx.volume), cx.host.unwrap_or(0));
        let target = self.target(cx.volume.geometry.blocks);
        let turn;
        (self.claim, turn) = cx
            .volume
            .writes
            .take_turn(self.claim, (host, target), limit);
        match turn {
            Turn::Run(Range { start, end }) => {
                self.piece = Extent {
                    start,
                    blocks: (end - start) as u32,
                };
                self.step = match self.operation {
                    Operation::Copy { .. } => Step::Read,
                    _ if !self.must_compare => Step::Write,
                    _ if cx.volume.device.is_immediate() => {
                        Step::Settle(cx.devices.pool.start_grace())
                    }
                    _ => Step::Read,
                };
            }
            Turn::Wait => return Err(Pause::Blocked),
            Turn::Lost => return Err(Pause::Ended(Self::OVERTAKEN)),
            // A later write has taken the pair's block. The pair can still fail its comparison.
            Turn::Done if self.must_compare => {
                self.abandon_claim(cx);
                (self.piece, self.step) = (self.operation.extent(), Step::Read);
            }
            Turn::Done => {
                let was_overtaken = self.abandon_claim(cx);
                self.finish(was_overtaken, cx);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn abandon_claim(&mut self, cx: &mut Context<'_, impl Platform, impl DriveQueue>) -> bool {
        let claim = self.claim.take();
        claim.is_some_and(|claim| cx.volume.writes.remove_claim(claim))
    }

    /// The write that took a job's blocks may be only in the cache, so it needs the flush too.
    #[inline(always)]
    fn finish(&mut self, was_overtaken: bool, cx: &Context<'_, impl Platform, impl DriveQueue>) {
        let is_cached = self.cached_at.is_some() || was_overtaken && cx.volume.geometry.write_cache;
        let must_flush = is_cached && (self.durable || cx.volume.write_through);
        self.step = if must_flush { Step::Flush } else { SUCCEEDED };
    }

    #[inline(never)]
    fn read_piece<P: Platform>(
        &mut self,
        data: &Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Flow {
        if matches!(self.step, Step::Settle(grace) if !cx.devices.pool.has_passed(grace)) {
            return Err(Pause::Yielded);
        }
        self.step = Step::Read;
        let is_resumed = self.cursor != 0;
        let (mut read, target) = (self.spare.take_if(|_| is_resumed), self.piece.start);
        if let Operation::Copy {
            sources,
            destination,
        } = self.operation
        {
            let source = source_at(entries(sources, data), target - destination);
            self.piece = Extent {
                blocks: source.blocks.min(self.piece.blocks),
                ..source
            };
        }
        let submitted = self.submit(Action::Read, false, 0, &mut read, cx);
        self.piece.start = target;
        if submitted.is_err() && is_resumed {
            self.spare = read.take();
        }
        submitted.map(|_| self.has_read(read, data, cx))
    }

    #[inline(never)]
    fn has_read<P: Platform>(
        &mut self,
        read: Option<Buffer>,
        data: &Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) {
        let Some(read) = read else { return };
        let (whole, pool) = (self.operation.extent(), &mut cx.devices.pool);
        let offset =
            (self.piece.start.wrapping_sub(whole.start) as usize) << cx.volume.geometry.block_shift;
        let expected = match self.operation {
            // A Copy that its host has given up must not carry that host's newer data off.
            Operation::Copy {
                sources,
                destination,
            } => {
                let start = source_at(entries(sources, data), self.piece.start - destination).start;
                let source = Extent {
                    start,
                    ..self.piece
                }
                .range();
                let is_untouched =
                    |watch| (cx.volume.writes).with(|it| it.claims.is_untouched(watch, &source));
                self.step = match self.watch.is_some_and(is_untouched) {
                    true => Step::Write,
                    false => Step::End(Self::OVERTAKEN),
                };
                self.spare = Some(read);
                return;
            }
            Operation::Write(_) => self.spare.as_ref(),
            _ => data.as_ref(),
        };
        let is_equal =
            expected.is_none_or(|it| it.span().slice(offset, read.len()).starts_with(read.span()));
        pool.release(read);
        self.owes = expected.is_none() && cx.volume.throttle.is_limited();
        self.step = match self.operation {
            _ if !is_equal => Step::End(Status::COMPARE_FAILURE),
            Operation::Write(_) if self.claim.is_none() => Step::End(Self::OVERTAKEN),
            Operation::Write(_) => Step::Write,
            _ if self.piece.range().end == whole.range().end => SUCCEEDED,
            _ => Step::Pick,
        };
        self.must_compare &= self.step != Step::Write;
    }

    #[inline(always)]
    fn write_piece<P: Platform>(
        &mut self,
        data: &mut Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Flow {
        let (action, geometry) = (self.change(cx.volume), &cx.volume.geometry);
        let may_cache = geometry.write_cache && action != Action::Discard;
        let is_forced =
            may_cache && geometry.force_unit_access && (self.durable || cx.volume.write_through);
        let submitted = match self.operation {
            Operation::Write(whole) => {
                let offset = ((self.piece.start - whole.start) as u32) << geometry.block_shift;
                self.submit(action, is_forced, offset, data, cx)
            }
            _ => self.apart(data, cx, |job, _, cx| {
                job.write_spare(action, is_forced, cx)
            }),
        };
        if matches!(submitted, Ok(_) | Err(Pause::InDevice)) {
            self.has_written = true;
            if may_cache && !is_forced {
                let losses = cx.volume.device.cache_losses(cx.devices);
                self.cached_at = self.cached_at.or(Some(losses));
            }
        } else if self.claim.is_none() {
            self.step = Step::Pick;
        }
        self.has_changed(submitted?, cx);
        Ok(())
    }

    #[inline(never)]
    fn write_spare<P: Platform>(
        &mut self,
        action: Action,
        is_forced: bool,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Result<u32, Pause> {
        let mut buffer = self.spare.take();
        if buffer.is_none() && action == Action::Write {
            let len = self.piece.blocks << cx.volume.geometry.block_shift;
            let zeroes = cx.devices.pool.allocate(len, Purpose::Scratch);
            buffer.insert(zeroes.ok_or(Pause::Blocked)?).zero_from(0);
        }
        let submitted = self.submit(action, is_forced, 0, &mut buffer, cx);
        match submitted {
            Ok(_) => cx.devices.pool.release_any(buffer),
            Err(_) => self.spare = buffer,
        }
        submitted
    }

    /// The first `blocks` of the piece are in the device for good.
    #[inline(always)]
    fn has_changed(&mut self, blocks: u32, cx: &mut Context<'_, impl Platform, impl DriveQueue>) {
        let Some(claim) = self.claim else {
            debug_assert_eq!(
                blocks, self.piece.blocks,
                "a capsule's data is stored whole"
            );
            return self.finish(false, cx);
        };
        let have_landed = self.change(cx.volume) != Action::Discard;
        let cached = cx.host.zip(self.cached_at).filter(|_| !self.durable);
        let last = cx
            .volume
            .writes
            .end_piece(claim, blocks, have_landed, cached);
        self.piece.blocks = blocks;
        self.owes =
            !matches!(self.operation, Operation::Write(_)) && cx.volume.throttle.is_limited();
        self.step = Step::Pick;
        if let Some(was_overtaken) = last {
            self.claim = None;
            self.finish(was_overtaken, cx);
        }
    }

    #[inline(always)]
    fn flush<P: Platform>(&mut self, cx: &mut Context<'_, P, impl DriveQueue>) -> Flow {
        let mark = match self.cursor {
            0 => cx.volume.writes.with(|it| it.unflushed.mark()),
            _ => self.piece.start,
        };
        self.piece = Extent::default();
        let submitted = self.submit(Action::Flush, false, 0, &mut None, cx);
        // A flush has no blocks, so its piece can keep the mark.
        self.piece.start = mark;
        submitted.map(drop)
    }

    /// A lost cache is counted, and each host that it concerns is told after the last part.
    #[inline(always)]
    fn note_flush(&mut self, result: Result<(), DriveError>) {
        let error = result.err().filter(|&it| it != DriveError::CacheLost);
        self.flush_error = self.flush_error.or(error);
    }

    #[inline(never)]
    fn has_flushed(
        &mut self,
        result: Result<(), DriveError>,
        cx: &mut Context<'_, impl Platform, impl DriveQueue>,
    ) -> Result<(), DriveError> {
        self.note_flush(result);
        if let Some(error) = self.flush_error.take() {
            return Err(error);
        }
        let losses = cx.volume.device.cache_losses(cx.devices);
        let has_lost = cx.volume.writes.with(|Writes { unflushed, .. }| {
            let has_lost =
                self.operation == Operation::Flush && unflushed.report_loss(cx.host, losses);
            unflushed.flushed(self.piece.start, losses);
            has_lost
        });
        match self.cached_at {
            _ if has_lost => Err(DriveError::CacheLost),
            Some(before) if before != losses => Err(DriveError::Failed),
            _ => Ok(()),
        }
    }

    /// Gives the number of blocks that are done, if the device has done them at once.
    #[inline(always)]
    fn submit<P: Platform>(
        &mut self,
        action: Action,
        force_unit_access: bool,
        offset: u32,
        buffer: &mut Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) -> Result<u32, Pause> {
        let submission = Submission {
            io: Io {
                tag: cx.tag,
                action,
                extent: self.piece,
                force_unit_access,
                offset,
            },
            purpose: match self.operation {
                Operation::Read(_) => Purpose::Data,
                _ => Purpose::Scratch,
            },
            has_turn: cx.has_turn,
            cursor: self.cursor,
        };
        match cx.volume.device.submit(cx.devices, submission, buffer) {
            Submitted::Done(blocks) => Ok(blocks),
            Submitted::Pending(cursor) => {
                self.cursor = cursor;
                self.generation = cx.volume.in_flight.enter();
                Err(Pause::InDevice)
            }
            Submitted::Full(drive) => Err(Pause::DriveFull(drive)),
            Submitted::NoMemory => Err(Pause::Blocked),
            Submitted::OutOfRange => Err(Pause::Ended(Status::LBA_OUT_OF_RANGE)),
        }
    }

    /// Takes the end of the piece that was in the device. The job must then run again.
    #[inline(always)]
    pub fn complete<P: Platform>(
        &mut self,
        (mut result, buffer): (Result<(), DriveError>, Option<Buffer>),
        data: &mut Option<Buffer>,
        cx: &mut Context<'_, P, impl DriveQueue>,
    ) {
        cx.volume.in_flight.leave(self.generation);
        // One drive's failure must not keep a flush from the others.
        if self.cursor != 0 && (result.is_ok() || self.step == Step::Flush) {
            core::hint::cold_path();
            match (self.operation, self.step) {
                (_, Step::Flush) => self.note_flush(result),
                (Operation::Read(_) | Operation::Write(_), _) => *data = buffer,
                _ => self.spare = buffer,
            }
            return;
        }
        let step = core::mem::replace(&mut self.step, SUCCEEDED);
        match (self.operation, step) {
            (Operation::Read(_), _) | (Operation::Write(_), Step::Write) => *data = buffer,
            (_, Step::Read) if result.is_ok() => self.has_read(buffer, data, cx),
            (_, Step::Flush) => result = self.has_flushed(result, cx),
            _ => cx.devices.pool.release_any(buffer),
        }
        if let Err(error) = result {
            cx.volume.counters.count_failure(error);
            self.step = Step::End(status_for(error, step == Step::Read));
        } else if step == Step::Write {
            self.has_changed(self.piece.blocks, cx);
        }
    }
}

fn entries(list: ExtentList, data: &Option<Buffer>) -> impl Iterator<Item = Extent> {
    let span = data.as_ref().map(Buffer::span);
    (0..)
        .map_while(move |index| span.and_then(|it| list.get(index, |at, bytes| it.read(at, bytes))))
}

/// What is left of the source range that holds the Copy's block number `index`.
fn source_at(sources: impl Iterator<Item = Extent>, mut index: u64) -> Extent {
    for source in sources {
        if index < source.blocks.into() {
            return Extent {
                start: source.start + index,
                blocks: source.blocks - index as u32,
            };
        }
        index -= u64::from(source.blocks);
    }
    unreachable!("a Copy's claim is as long as its sources")
}

#[cold]
fn status_for(error: DriveError, is_read: bool) -> Status {
    let media = if is_read {
        Status::UNRECOVERED_READ
    } else {
        Status::WRITE_FAULT
    };
    match error {
        DriveError::Failed => media.retry_later(),
        // A host would retry an error that may pass, and the next success would hide the loss.
        DriveError::Medium | DriveError::CacheLost => media,
        DriveError::Refused => Status::INTERNAL_ERROR,
        DriveError::Full => Status::CAPACITY_EXCEEDED,
        DriveError::WriteProtected => Status::WRITE_PROTECTED,
    }
}
