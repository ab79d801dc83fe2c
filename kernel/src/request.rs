//! A command from its arrival to its response, and the one function that moves it on.
//!
//! [`advance`] takes a request through the [`Stage`]s in order, as far as it can. Where a stage
//! lacks something, the request parks in a [`State`] that names it. The fast path is this same
//! path when nothing had to wait. `docs/internals/requests.md` has a diagram.

use alloc::vec;
use core::mem;

use dma::{Buffer, PAGE_SIZE, Purpose};
use drivers::{Completion, DriveQueue};
use erdma::Machine;
use nvmf::io::{self, Operation};
use nvmf::wire::codes::FABRICS;
use nvmf::wire::{Data, Direction, Status};
use nvmf::{Failure, Namespace, Outcome};

use crate::accounts::Charge;
use crate::bdev::{Context, Cost, Job, Pause};
use crate::fused;
use crate::message::{Event, Tag, TargetCommand};
use crate::qpair::{Moved, Queue, QueuePair};
use crate::resources::Resources;
use crate::transport::Connection;

/// No command that the target executes takes more from the host. Longer data is left unread, and
/// the command is refused for its opcode or its length.
const MAX_TARGET_INPUT: u32 = 4096;

/// What is done to a request, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// Charge the namespace's limits.
    Limit,
    /// Charge the host's account for the pages that the command needs.
    Admit,
    /// Get a buffer for the host's data.
    Allocate,
    /// Have the transport fill it.
    Fetch,
    /// Check what only the data tells.
    Check,
    Execute,
    Reply,
}

/// What a request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Its slot has no command.
    Free,
    /// Nothing: it is in its first [`advance`].
    Arrived,
    /// The rest of its capsule.
    AwaitingCapsule,
    /// The other half of its fused pair.
    AwaitingPartner,
    /// Its namespace's limits, before it starts.
    Throttled,
    /// The end of its queue's other command with data for the control core.
    AwaitingInput,
    /// Room in its host's share of the pool.
    AwaitingShare,
    /// Pages, on a machine that has run out.
    AwaitingMemory,
    /// Room in the transport to ask for its data.
    AwaitingFetch,
    /// Its data.
    Fetching,
    /// An overlapping write, or scratch memory.
    Blocked,
    /// Its next turn, between the pieces of a long command.
    Yielded,
    /// Its namespace's limits, between those pieces.
    Pacing,
    /// Room in a drive's queue.
    AwaitingDrive,
    InDrive,
    /// The control core, which executes all but I/O commands.
    InTarget,
    /// Room in the transport for its reply.
    AwaitingReply,
}

impl State {
    /// Where a request goes on once its wait is over.
    pub fn next_stage(self) -> Stage {
        match self {
            Self::Free | Self::Arrived | Self::AwaitingCapsule | Self::AwaitingPartner => {
                Stage::Limit
            }
            Self::Throttled | Self::AwaitingInput => Stage::Admit,
            Self::AwaitingShare | Self::AwaitingMemory => Stage::Allocate,
            Self::AwaitingFetch => Stage::Fetch,
            Self::Fetching => Stage::Check,
            Self::AwaitingReply => Stage::Reply,
            _ => Stage::Execute,
        }
    }
}

/// Why a request has stopped short of its response.
enum Stop {
    /// It waits in a state that has no list of the group's.
    In(State),
    Throttled(State, Cost),
    AwaitingShare(u32),
    AwaitingDrive(usize),
    /// It tries again in each turn.
    Retry(State),
    NoRoomToReply,
    Fused(fused::Progress),
}

pub(crate) struct Request {
    pub state: State,
    /// The command identifier (CID).
    pub id: u16,
    /// Once it is not Success, the request touches no more blocks, and ends so.
    pub status: Status,
    pub data: Data,
    /// The host's data, or what the host is to get.
    pub buffer: Option<Buffer>,
    pub charge: Charge,
    /// The slot of the other half of its fused pair.
    pub partner: Option<u16>,
    pub work: Work,
}

pub(crate) enum Work {
    Io(Io),
    /// The target executes it, unless it has failed already.
    Target {
        result: u64,
    },
}

pub(crate) struct Io {
    pub volume: u32,
    pub job: Job,
    /// In the microseconds of [`Resources::micros`].
    pub arrived: u32,
}

/// Moves the request in `slot` on from the stage `from`, until it is answered or must wait.
#[inline(always)]
pub(crate) fn advance<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    from: Stage,
    shared: &mut Resources<M, Q>,
) {
    let request = &mut queue.requests[usize::from(slot)];
    if let Err(stop) = request.run(from, slot, &mut queue.qpair, shared) {
        halt(queue, slot, stop, shared);
    }
}

/// The same for a new request. It moves into its slot only if it has to wait, so the compiler can
/// keep it in registers. See [`Request::apart`].
#[inline(always)]
pub(crate) fn start<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    mut request: Request,
    shared: &mut Resources<M, Q>,
) {
    let Err(stop) = request.run(Stage::Limit, slot, &mut queue.qpair, shared) else {
        // A request that has been answered owns nothing, and nor does a free slot.
        return mem::forget(request);
    };
    mem::forget(mem::replace(
        &mut queue.requests[usize::from(slot)],
        request,
    ));
    halt(queue, slot, stop, shared);
}

#[inline(always)]
fn halt<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    stop: Stop,
    shared: &mut Resources<M, Q>,
) {
    let request = &mut queue.requests[usize::from(slot)];
    match stop {
        Stop::In(State::InDrive) => request.state = State::InDrive,
        Stop::Fused(progress) => fused::continue_pair(queue, slot, progress, shared),
        stop => request.park(stop, slot, &mut queue.qpair, shared),
    }
}

/// The same, for callers that need no copy of the path that is compiled for their case.
#[inline(never)]
pub(crate) fn resume<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    from: Stage,
    shared: &mut Resources<M, Q>,
) {
    shared.touch(&mut queue.qpair);
    advance(queue, slot, from, shared);
}

/// Takes the end of an I/O that the request in `slot` had in a drive.
#[inline(always)]
pub(crate) fn complete<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    completion: Completion,
    shared: &mut Resources<M, Q>,
) {
    shared.touch(&mut queue.qpair);
    let request = &mut queue.requests[usize::from(slot)];
    if let Err(stop) = request.complete(completion, slot, &mut queue.qpair, shared) {
        halt(queue, slot, stop, shared);
    }
}

/// Takes the target's answer to the request in `slot`.
pub(crate) fn answer<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    outcome: Outcome,
    shared: &mut Resources<M, Q>,
) {
    let request = &mut queue.requests[usize::from(slot)];
    let room = request
        .buffer
        .as_mut()
        .filter(|it| (1..=it.len()).contains(&outcome.data.len()));
    let has_payload = room.is_some();
    if let Some(room) = room {
        room.write(0, &outcome.data);
        room.zero_from(outcome.data.len());
    }
    (request.status, request.work) = (
        outcome.status,
        Work::Target {
            result: outcome.result,
        },
    );
    request.settle(has_payload, shared);
    resume(queue, slot, Stage::Reply, shared);
}

#[inline(always)]
fn context<'a, M: Machine, Q>(
    shared: &'a mut Resources<M, Q>,
    volume: u32,
    qpair: &QueuePair<M>,
    tag: u32,
    has_turn: bool,
) -> Context<'a, M, Q> {
    Context {
        volume: &mut shared.volumes[volume as usize],
        devices: &mut shared.devices,
        tag,
        host: Some(qpair.host_name),
        has_turn,
    }
}

impl Request {
    #[inline(always)]
    pub fn free() -> Self {
        let mut request = Self::new(0, Data::None, 0, Work::Target { result: 0 });
        request.state = State::Free;
        request
    }

    #[inline(always)]
    pub fn new(id: u16, data: Data, account: u32, work: Work) -> Self {
        Self {
            state: State::Arrived,
            id,
            status: Status::SUCCESS,
            data,
            buffer: None,
            charge: Charge { account, pages: 0 },
            partner: None,
            work,
        }
    }

    #[inline(always)]
    pub fn io(&mut self) -> Option<&mut Io> {
        match &mut self.work {
            Work::Io(io) => Some(io),
            Work::Target { .. } => None,
        }
    }

    #[inline(always)]
    fn run<M: Machine, Q: DriveQueue>(
        &mut self,
        from: Stage,
        slot: u16,
        qpair: &mut QueuePair<M>,
        shared: &mut Resources<M, Q>,
    ) -> Result<(), Stop> {
        if from < Stage::Reply {
            let refusal = match (self.status, &self.work) {
                (Status::SUCCESS, _) => None,
                (status, _) if self.outlasts(status) => None,
                (status, Work::Io(io)) => Some(io.job.refused(status)),
                (status, Work::Target { .. }) => Some(status),
            };
            self.status = match refusal {
                Some(status) => status,
                None => {
                    self.gather(from, slot, qpair, shared)?;
                    self.execute(from, slot, qpair, shared)?
                }
            };
            self.conclude(from, &mut qpair.moved, shared);
            if self.partner.is_some() {
                return Err(Stop::Fused(fused::Progress::Ended {
                    was_refused: refusal.is_some(),
                }));
            }
        }
        self.reply(from, slot, qpair, shared)
    }

    /// It is not forced inline, so that the compiler learns that its arguments do not alias.
    #[inline]
    fn complete<M: Machine, Q: DriveQueue>(
        &mut self,
        Completion {
            result,
            buffer,
            tag,
        }: Completion,
        slot: u16,
        qpair: &mut QueuePair<M>,
        shared: &mut Resources<M, Q>,
    ) -> Result<(), Stop> {
        let is_plain = result.is_ok() && self.status == Status::SUCCESS && self.partner.is_none();
        let Work::Io(Io { volume, job, .. }) = &mut self.work else {
            unreachable!("only I/O commands reach a drive");
        };
        let mut context = context(shared, *volume, qpair, tag, false);
        // The compiler makes one copy of the path for reads, and one for the rest.
        match job.operation {
            Operation::Read(_) if is_plain && job.is_at_last_part() => {
                job.complete((Ok(()), buffer), &mut self.buffer, &mut context);
                self.run(Stage::Execute, slot, qpair, shared)
            }
            _ => {
                job.complete((result, buffer), &mut self.buffer, &mut context);
                self.run(Stage::Execute, slot, qpair, shared)
            }
        }
    }

    /// A write whose blocks were all written before a fence came still gets its flush.
    #[inline(always)]
    pub fn outlasts(&self, refusal: Status) -> bool {
        refusal == Status::RESERVATION_CONFLICT
            && matches!(&self.work, Work::Io(io) if io.job.lacks_only_a_flush())
    }

    /// Lends the request to a function that is not inlined. That gets it at another address,
    /// because a request whose own address is taken anywhere cannot live in registers.
    #[inline(always)]
    fn apart<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        let mut moved = mem::replace(self, Self::free());
        let result = action(&mut moved);
        mem::forget(mem::replace(self, moved));
        result
    }

    /// The stages that get the command its resources and its data.
    #[inline(always)]
    fn gather<M: Machine, Q: DriveQueue>(
        &mut self,
        from: Stage,
        slot: u16,
        qpair: &mut QueuePair<M>,
        shared: &mut Resources<M, Q>,
    ) -> Result<(), Stop> {
        if from > Stage::Fetch {
            return Ok(());
        }
        // The first half of a pair pays for both.
        let halves = 1 + u32::from(self.partner.is_some());
        let (takes_data, needs_buffer, scratch_pages) = match &self.work {
            Work::Io(Io { volume, job, .. }) => {
                if from <= Stage::Limit && shared.volumes[*volume as usize].throttle.is_limited() {
                    let cost = Cost {
                        commands: halves,
                        bytes: halves * self.data.length(),
                    };
                    return Err(Stop::Throttled(State::Throttled, cost));
                }
                // A read gets its buffer from its device.
                let is_read = matches!(job.operation, Operation::Read(_));
                (!is_read, !is_read, job.scratch_pages())
            }
            Work::Target { .. } => match qpair.command(slot).direction() {
                Direction::FromHost if self.data.length() > MAX_TARGET_INPUT => return Ok(()),
                Direction::FromHost => (true, true, 0),
                _ => (false, true, 0),
            },
        };
        if from <= Stage::Admit {
            let pages = match (self.data, &self.work) {
                (Data::None, _) => scratch_pages,
                (_, Work::Target { .. }) if takes_data => {
                    if *qpair.input.get_or_insert(slot) != slot {
                        return Err(Stop::In(State::AwaitingInput));
                    }
                    0
                }
                (Data::InCapsule { .. }, Work::Io(_)) if halves == 1 => scratch_pages,
                // In 64 bits the rounding cannot overflow, and so needs no test of the remainder.
                (data, _) => {
                    let pages = (data.length() as usize + (PAGE_SIZE - 1)) >> PAGE_SIZE.ilog2();
                    halves * pages as u32 + scratch_pages
                }
            };
            if pages > 0
                && !shared.accounts.charge(Charge {
                    pages,
                    ..self.charge
                })
            {
                return Err(Stop::AwaitingShare(pages));
            }
            self.charge.pages = pages;
        }
        let pool = &mut shared.devices.pool;
        match self.data {
            Data::InCapsule { offset, length } if takes_data => {
                self.buffer = Some(qpair.slots.lend(pool, slot, offset, length));
            }
            Data::Keyed(source) if needs_buffer => {
                let buffer = self
                    .buffer
                    .take()
                    .or_else(|| pool.allocate(source.length, Purpose::Data));
                let mut buffer = buffer.ok_or(Stop::Retry(State::AwaitingMemory))?;
                if takes_data {
                    buffer.set_tag(Charge::default().into_tag());
                    let its_turn = from == Stage::Fetch || qpair.awaiting_fetch.is_empty();
                    let refused = match its_turn {
                        true => qpair.connection.fetch(slot, source, buffer).err(),
                        false => Some(buffer),
                    };
                    let state = if refused.is_some() {
                        State::AwaitingFetch
                    } else {
                        State::Fetching
                    };
                    self.buffer = refused;
                    return Err(Stop::In(state));
                }
                self.buffer = Some(buffer);
            }
            _ => {}
        }
        Ok(())
    }

    /// Runs the command, which has its data. Gives the status that it ends with.
    #[inline(always)]
    fn execute<M: Machine, Q: DriveQueue>(
        &mut self,
        from: Stage,
        slot: u16,
        qpair: &mut QueuePair<M>,
        shared: &mut Resources<M, Q>,
    ) -> Result<Status, Stop> {
        let Work::Io(Io { job, .. }) = &self.work else {
            self.apart(|it| it.pass_to_target(slot, qpair, shared));
            return Err(Stop::In(State::InTarget));
        };
        match job.operation {
            _ if from > Stage::Check => {}
            Operation::Compare(_) if self.partner.is_some() => {
                return Err(Stop::Fused(fused::Progress::HasComparand));
            }
            Operation::Copy { .. } | Operation::Deallocate(_) => {
                if let Err(status) = self.apart(|it| it.review(slot, qpair, true)) {
                    return Ok(status);
                }
            }
            _ => {}
        }
        let Work::Io(Io { volume, job, .. }) = &mut self.work else {
            unreachable!("it was I/O a moment ago");
        };
        let (tag, has_turn) = (qpair.tag(slot).encode(), self.state == State::AwaitingDrive);
        Err(
            match job.run(
                &mut self.buffer,
                &mut context(shared, *volume, qpair, tag, has_turn),
            ) {
                Pause::Ended(status) => return Ok(status),
                Pause::InDevice => Stop::In(State::InDrive),
                Pause::DriveFull(drive) => Stop::AwaitingDrive(drive),
                Pause::Blocked => Stop::Retry(State::Blocked),
                Pause::Yielded => Stop::Retry(State::Yielded),
                Pause::Owes(cost) => Stop::Throttled(State::Pacing, cost),
            },
        )
    }

    #[inline(never)]
    fn pass_to_target<M: Machine, Q>(
        &mut self,
        slot: u16,
        qpair: &QueuePair<M>,
        shared: &mut Resources<M, Q>,
    ) {
        let command = qpair.command(slot);
        let mut data = vec![];
        if let Some(input) = self
            .buffer
            .take_if(|_| command.direction() == Direction::FromHost)
        {
            data.resize(input.len(), 0);
            input.span().read(0, &mut data);
            shared.devices.pool.release(input);
        }
        let (tag, length) = (qpair.tag(slot), self.data.length());
        shared.control.send(Event::Command(TargetCommand {
            tag,
            command,
            length,
            data,
        }));
    }

    /// Holds an I/O command to its queue's view as that is now, and its list too if it `has_data`.
    #[inline(never)]
    pub fn review<M: Machine>(
        &mut self,
        slot: u16,
        qpair: &QueuePair<M>,
        has_data: bool,
    ) -> Result<(), Status> {
        let (command, view) = (
            qpair.command(slot),
            qpair.view.as_deref().unwrap_or_default(),
        );
        let Work::Io(Io { volume, job, .. }) = &mut self.work else {
            return Ok(());
        };
        if Namespace::find(view, command.namespace.get()).is_some_and(|it| it.volume != *volume) {
            return Err(Job::OVERTAKEN);
        }
        let decoded = io::decode(&command, self.data.length(), view, qpair.write_cache)?;
        // It would otherwise be acknowledged after the cache has been turned off.
        job.durable |= decoded.durable;
        let Some(list) = self.buffer.as_ref().filter(|_| has_data).map(Buffer::span) else {
            return Ok(());
        };
        (job.operation).check_data(decoded.namespace, |at, bytes| list.read(at, bytes))
    }

    /// Counts a request that has its status, and gives back all that its reply does not need.
    #[inline(always)]
    pub fn conclude<M: Machine, Q>(
        &mut self,
        from: Stage,
        moved: &mut [Moved; 2],
        shared: &mut Resources<M, Q>,
    ) {
        let mut has_payload = false;
        if let Work::Io(Io {
            volume,
            job,
            arrived,
        }) = &mut self.work
        {
            let volume = &mut shared.volumes[*volume as usize];
            let waited = (from > Stage::Limit).then(|| shared.micros.wrapping_sub(*arrived));
            match job.operation {
                _ if self.status != Status::SUCCESS => {}
                Operation::Read(_) | Operation::Compare(_) => {
                    has_payload = matches!(job.operation, Operation::Read(_));
                    volume.counters.count_read(self.data.length(), waited);
                    moved[0].add(self.data.length());
                }
                Operation::Write(_) => {
                    volume.counters.count_write(self.data.length(), waited);
                    moved[1].add(self.data.length());
                }
                _ => {}
            }
            if !has_payload {
                job.abandon(volume, &mut shared.devices.pool);
            }
        }
        self.settle(has_payload, shared);
    }

    /// A payload takes the request's charge along, until the transport has sent it.
    #[inline(always)]
    pub fn settle<M: Machine, Q>(&mut self, has_payload: bool, shared: &mut Resources<M, Q>) {
        match &mut self.buffer {
            Some(payload) if has_payload => payload.set_tag(self.charge.into_tag()),
            buffer => {
                shared.devices.pool.release_any(buffer.take());
                if self.charge.pages > 0 {
                    shared.accounts.refund(self.charge);
                }
            }
        }
    }

    #[inline(always)]
    fn reply<M: Machine, Q>(
        &mut self,
        from: Stage,
        slot: u16,
        qpair: &mut QueuePair<M>,
        shared: &mut Resources<M, Q>,
    ) -> Result<(), Stop> {
        let its_turn = from == Stage::Reply && self.state == State::AwaitingReply
            || qpair.awaiting_reply.is_empty();
        let pages = self.buffer.as_ref().map_or(0, |it| it.span().pages().len());
        if !(its_turn && qpair.connection.admit_reply(pages)) {
            core::hint::cold_path();
            return Err(Stop::NoRoomToReply);
        }
        if self.status != Status::SUCCESS {
            report_failure(self.status, slot, qpair, shared);
        }
        let result = match self.work {
            Work::Io(_) => 0,
            Work::Target { result } => {
                qpair.input.take_if(|it| *it == slot);
                result
            }
        };
        let (id, status, responder) = (self.id, self.status, &mut qpair.responder);
        let (data, payload) = (self.data, self.buffer.take());
        self.state = State::Free;
        qpair.connection.reply(
            &qpair.slots,
            slot,
            data,
            payload,
            #[inline(always)]
            || responder.respond(id, status, result),
        );
        Ok(())
    }

    /// Puts the request in line for what it lacks, unless it is there already.
    #[inline(never)]
    fn park<M: Machine, Q>(
        &mut self,
        stop: Stop,
        slot: u16,
        qpair: &mut QueuePair<M>,
        shared: &mut Resources<M, Q>,
    ) {
        let (tag, account, before) = (qpair.tag(slot), self.charge.account, self.state);
        self.state = match stop {
            Stop::In(state) => {
                match state {
                    _ if state == before => {}
                    State::AwaitingInput => qpair.awaiting_input.push_back(slot),
                    State::AwaitingFetch => qpair.awaiting_fetch.push_back(slot),
                    _ => {}
                }
                state
            }
            Stop::Throttled(state, cost) => {
                let volume = self.io().map_or(0, |io| io.volume);
                if !shared.throttled.contains(&volume) {
                    shared.throttled.push(volume);
                }
                shared.volumes[volume as usize]
                    .throttle
                    .wait(account, tag, cost);
                state
            }
            Stop::AwaitingShare(pages) => {
                shared.accounts.wait(tag, Charge { account, pages });
                State::AwaitingShare
            }
            Stop::AwaitingDrive(drive) => {
                if before != State::AwaitingDrive {
                    shared.devices.drives[drive].waiting.push(account, tag);
                }
                State::AwaitingDrive
            }
            Stop::Retry(state) => {
                shared.retries.push(account, tag);
                state
            }
            Stop::NoRoomToReply if qpair.connection.is_open() => {
                if before != State::AwaitingReply {
                    qpair.awaiting_reply.push_back(slot);
                }
                State::AwaitingReply
            }
            // The queue has stopped, so the reply is dropped.
            Stop::NoRoomToReply => {
                self.buffer
                    .take()
                    .into_iter()
                    .for_each(|it| shared.reclaim(it));
                qpair.draining -= usize::from(before == State::InDrive);
                State::Free
            }
            Stop::Fused(_) => State::AwaitingPartner,
        };
        if before == State::Arrived && !matches!(self.state, State::AwaitingReply | State::Free) {
            self.announce(qpair, shared);
        }
    }

    /// A write that has to wait takes its place in the order of writes first.
    pub fn announce<M: Machine, Q>(&mut self, qpair: &QueuePair<M>, shared: &mut Resources<M, Q>) {
        if let Work::Io(Io { volume, job, .. }) = &mut self.work
            && !job.announce(&mut shared.volumes[*volume as usize], Some(qpair.host_name))
        {
            self.status = Job::OVERTAKEN;
        }
    }

    /// Takes the chosen requests out of the list that this one waits in.
    pub fn leave_list<M: Machine, Q>(
        &mut self,
        is_chosen: impl Fn(Tag) -> bool,
        shared: &mut Resources<M, Q>,
    ) {
        let account = self.charge.account;
        match (self.state, &self.work) {
            (State::Throttled | State::Pacing, Work::Io(io)) => {
                shared.volumes[io.volume as usize]
                    .throttle
                    .withdraw(account, is_chosen);
            }
            (State::AwaitingShare, _) => shared.accounts.withdraw(account, is_chosen),
            (State::AwaitingMemory | State::Blocked | State::Yielded, _) => {
                shared.retries.remove(account, |&tag| is_chosen(tag));
            }
            (State::AwaitingDrive, _) => {
                for drive in &mut shared.devices.drives {
                    drive.waiting.remove(account, |&tag| is_chosen(tag));
                }
            }
            _ => {}
        }
    }
}

#[cold]
#[inline(never)]
fn report_failure<M: Machine, Q>(
    status: Status,
    slot: u16,
    qpair: &QueuePair<M>,
    shared: &mut Resources<M, Q>,
) {
    let command = qpair.command(slot);
    let failure = Failure::of(&command, status, qpair.view.is_some());
    shared.control.offer(Event::Failed(qpair.id, failure));
    let view = qpair.view.as_deref().filter(|_| command.opcode != FABRICS);
    if let Some(namespace) = Namespace::find(view.unwrap_or_default(), command.namespace.get()) {
        shared.volumes[namespace.volume as usize]
            .counters
            .count_error();
    }
}
