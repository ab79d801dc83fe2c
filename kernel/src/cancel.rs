//! Ends requests before their time: for an Abort, for a new view, and when their queue stops.

use alloc::vec::Vec;

use drivers::DriveQueue;
use erdma::Machine;
use nvmf::wire::{Fuse, Status};

use crate::message::Tag;
use crate::qpair::Queue;
use crate::request::{self, Request, Stage, State, Work};
use crate::resources::Resources;
use crate::transport::Connection;

/// A set of slots.
type Chosen = u128;
const _: () = assert!(nvmf::MAX_QUEUE_DEPTH as u32 <= Chosen::BITS);

/// Whether it is an I/O command that has yet to get its status.
fn is_under_way(request: &Request) -> bool {
    matches!(request.work, Work::Io(_))
        && !matches!(request.state, State::Free | State::AwaitingReply)
}

/// Whether it waits in a list, and so for nothing that is on its way to it.
fn is_listed(state: State) -> bool {
    use State::{
        AwaitingCapsule, AwaitingPartner, AwaitingReply, Fetching, Free, InDrive, InTarget,
    };
    !matches!(
        state,
        Free | AwaitingCapsule | AwaitingPartner | Fetching | InDrive | InTarget | AwaitingReply
    )
}

/// Refuses the I/O commands that the queue's new view no longer allows.
pub(crate) fn review<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    shared: &mut Resources<M, Q>,
) {
    let mut chosen: Chosen = 0;
    for (slot, request) in (0..)
        .zip(&mut queue.requests)
        .filter(|it| is_under_way(it.1))
    {
        let has_data = request.state.next_stage() > Stage::Check;
        if let Err(status) = request.review(slot, &queue.qpair, has_data)
            && !request.outlasts(status)
        {
            refuse(request, status, shared);
            chosen |= Chosen::from(is_listed(request.state)) << slot;
        }
    }
    end(queue, chosen, shared);
}

/// Keeps a command that has not reached its device from doing so. Returns whether it has ended:
/// one that awaits an RDMA READ, its capsule or its fused partner ends only after that.
pub(crate) fn abort<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    command_id: u16,
    shared: &mut Resources<M, Q>,
) -> bool {
    let mut requests = (0..).zip(&mut queue.requests);
    let Some((slot, request)) = requests.find(|(_, it)| it.id == command_id && is_under_way(it))
    else {
        return false;
    };
    let has_written = request.io().is_some_and(|io| io.job.has_written());
    // Such a Compare has handed its data over, and ends with its Write.
    let is_handed_over = request.state == State::AwaitingPartner
        && request.partner.is_some()
        && queue.qpair.command(slot).fuse() == Fuse::First;
    if has_written || is_handed_over || request.state == State::InDrive {
        return false;
    }
    refuse(request, Status::ABORT_REQUESTED, shared);
    if request.state == State::Fetching {
        request.buffer = queue.qpair.connection.cancel_fetch(slot);
    }
    let ends_now = is_listed(request.state) || request.buffer.is_some();
    if ends_now {
        end(queue, 1 << slot, shared);
    }
    ends_now
}

/// Drops every request of a queue whose connection has gone, but for those that drives hold.
pub(crate) fn drop_all<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    shared: &mut Resources<M, Q>,
) {
    let mut chosen: Chosen = 0;
    queue.qpair.first_half = None;
    for (slot, request) in (0..)
        .zip(&mut queue.requests)
        .filter(|it| it.1.state != State::Free)
    {
        request.partner = None;
        if request.state != State::AwaitingReply {
            refuse(request, Status::ABORT_REQUESTED, shared);
        }
        match request.state {
            State::InDrive => queue.qpair.draining += 1,
            _ => chosen |= 1 << slot,
        }
    }
    end(queue, chosen, shared);
}

/// Its claim goes now, so that nothing is left of it when its volume goes.
fn refuse<M: Machine, Q>(request: &mut Request, status: Status, shared: &mut Resources<M, Q>) {
    request.status = status;
    if let (Work::Io(io), false) = (&mut request.work, request.state == State::InDrive) {
        io.job.abandon(
            &mut shared.volumes[io.volume as usize],
            &mut shared.devices.pool,
        );
    }
}

/// Takes the chosen requests, which have been refused, out of their lists and answers them.
fn end<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    chosen: Chosen,
    shared: &mut Resources<M, Q>,
) {
    let (id, has) = (queue.qpair.id, |slot: u16| chosen >> slot & 1 == 1);
    let slots = || (0..Chosen::BITS as u16).filter(|&slot| has(slot));
    // One pass over a list removes them all.
    let mut lists = Vec::new();
    for slot in slots() {
        let request = &mut queue.requests[usize::from(slot)];
        let list = (
            request.state,
            request.charge.account,
            request.io().map(|io| io.volume),
        );
        if !lists.contains(&list) {
            lists.push(list);
            request.leave_list(|tag: Tag| tag.queue == id && has(tag.slot), shared);
        }
    }
    queue.qpair.awaiting_input.retain(|&slot| !has(slot));
    queue.qpair.awaiting_fetch.retain(|&slot| !has(slot));
    queue.qpair.awaiting_reply.retain(|&slot| !has(slot));
    for slot in slots() {
        let from = queue.requests[usize::from(slot)].state.next_stage();
        request::resume(queue, slot, from, shared);
    }
}
