//! Turns what a transport delivers into requests, and moves them on.

use core::time::Duration;

use dma::Buffer;
use drivers::DriveQueue;
use erdma::Machine;
use nvmf::io;
use nvmf::wire::codes::nvm;
use nvmf::wire::{Command, Data, Fuse, Status};

use crate::bdev::Job;
use crate::fused;
use crate::qpair::{Queue, QueuePair};
use crate::request::{self, Io, Request, Stage, State, Work};
use crate::resources::Resources;
use crate::transport::Handler;

/// For data that does not match its digest. The host sends the command again.
const DAMAGED: Status = Status::TRANSIENT_TRANSPORT_ERROR;

impl<M: Machine, Q: DriveQueue> Handler<M> for Resources<M, Q> {
    #[inline(always)]
    fn capsule(&mut self, queue: &mut Queue<M>, slot: u16, data_bytes: u32) {
        if !take_plain::<{ nvm::READ }, M, Q>(queue, slot, data_bytes, self) {
            core::hint::cold_path();
            take_write_or_other(queue, slot, data_bytes, self);
        }
    }

    fn capsule_begun(&mut self, queue: &mut Queue<M>, slot: u16, data_bytes: u32) {
        let request = &mut queue.requests[usize::from(slot)];
        *request = new_request(&queue.qpair, slot, data_bytes, self);
        request.state = State::AwaitingCapsule;
        request.announce(&queue.qpair, self);
    }

    fn capsule_ended(&mut self, queue: &mut Queue<M>, slot: u16, is_intact: bool) {
        let request = &mut queue.requests[usize::from(slot)];
        request.state = State::Arrived;
        if !is_intact {
            request.status = DAMAGED;
        }
        dispatch(queue, slot, self);
    }

    fn data(&mut self, queue: &mut Queue<M>, slot: u16, buffer: Buffer, is_intact: bool) {
        let request = &mut queue.requests[usize::from(slot)];
        request.buffer = Some(buffer);
        if !is_intact {
            request.status = DAMAGED;
        }
        request::resume(queue, slot, Stage::Check, self);
    }

    #[inline(always)]
    fn sent(&mut self, payload: Buffer) {
        self.reclaim(payload);
    }

    #[inline(always)]
    fn now(&self) -> Duration {
        self.now
    }

    #[inline(always)]
    fn touch(&mut self, qpair: &mut QueuePair<M>) {
        Self::touch(self, qpair);
    }
}

/// Takes a valid command with this opcode that has no part in a fused pair, and leaves any other.
///
/// It does nothing that [`dispatch`] would not. With the opcode known, the compiler makes a copy
/// of the one path without the branches that this command never takes.
#[inline(always)]
fn take_plain<const OPCODE: u8, M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    data_bytes: u32,
    shared: &mut Resources<M, Q>,
) -> bool {
    let command = queue.qpair.command(slot);
    if (command.opcode, command.flags) == (OPCODE, Command::USES_SGL)
        && queue.qpair.first_half.is_none()
        && let Ok(data @ (Data::Keyed(_) | Data::InCapsule { .. })) =
            command.sgl.check(command.direction(), data_bytes)
        && let Ok(request) = decode(&queue.qpair, &command, data, shared)
    {
        request::start(queue, slot, request, shared);
        return true;
    }
    false
}

#[inline(never)]
fn take_write_or_other<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    data_bytes: u32,
    shared: &mut Resources<M, Q>,
) {
    if !take_plain::<{ nvm::WRITE }, M, Q>(queue, slot, data_bytes, shared) {
        queue.requests[usize::from(slot)] = new_request(&queue.qpair, slot, data_bytes, shared);
        dispatch(queue, slot, shared);
    }
}

fn is_io<M: Machine>(qpair: &QueuePair<M>, command: &Command) -> bool {
    qpair.view.is_some() && !io::is_for_target(command)
}

#[inline(never)]
fn new_request<M: Machine, Q>(
    qpair: &QueuePair<M>,
    slot: u16,
    data_bytes: u32,
    shared: &Resources<M, Q>,
) -> Request {
    let command = qpair.command(slot);
    let checked = command.sgl.check(command.direction(), data_bytes);
    let (data, work) = (checked.unwrap_or(Data::None), Work::Target { result: 0 });
    let mut request = Request::new(command.id.get(), data, qpair.account, work);
    match checked.map(|data| is_io(qpair, &command).then(|| decode(qpair, &command, data, shared)))
    {
        Ok(None) => {}
        Ok(Some(Ok(decoded))) => request = decoded,
        Ok(Some(Err(status))) | Err(status) => request.status = status,
    }
    request
}

/// Starts the request in `slot`, alone or as half of a fused pair.
#[inline(never)]
fn dispatch<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    shared: &mut Resources<M, Q>,
) {
    let command = queue.qpair.command(slot);
    let fuse = if is_io(&queue.qpair, &command) {
        command.fuse()
    } else {
        Fuse::None
    };
    if fuse != Fuse::Second {
        fused::fail_first_half(queue, shared);
    }
    match fuse {
        Fuse::None => request::resume(queue, slot, Stage::Limit, shared),
        _ => fused::take_half(queue, slot, fuse, shared),
    }
}

#[inline(always)]
fn decode<M: Machine, Q>(
    qpair: &QueuePair<M>,
    command: &Command,
    data: Data,
    shared: &Resources<M, Q>,
) -> Result<Request, Status> {
    let view = qpair.view.as_deref().ok_or(Status::INVALID_NAMESPACE)?;
    let decoded = io::decode(command, data.length(), view, qpair.write_cache)?;
    let (volume, job) = (
        decoded.namespace.volume,
        Job::new(decoded.operation, decoded.durable),
    );
    let account = qpair.account + shared.volumes[volume as usize].lane;
    let work = Work::Io(Io {
        volume,
        job,
        arrived: shared.micros,
    });
    Ok(Request::new(command.id.get(), data, account, work))
}
