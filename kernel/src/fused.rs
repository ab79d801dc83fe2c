//! Fused Compare and Write (NVMe 1.4, section 4.12).
//!
//! The Compare goes first, as far as having its data, and hands that to the Write. The Write's job
//! then compares and writes under one claim on the block, so the pair holds up nothing else.

use core::mem;
use core::time::Duration;

use drivers::DriveQueue;
use erdma::Machine;
use nvmf::io::{self, FusedHalf};
use nvmf::wire::{Fuse, Status};

use crate::qpair::Queue;
use crate::request::{self, Request, Stage, State};
use crate::resources::Resources;

/// Hosts send both halves together. A first half that is still alone after this stays alone.
const PARTNER_TIMEOUT: Duration = Duration::from_secs(1);

/// The first half of a pair, until the next command arrives.
pub(crate) struct FirstHalf {
    slot: u16,
    pub deadline: Duration,
}

/// What one half of a pair has come to.
pub(crate) enum Progress {
    /// The Compare has its data.
    HasComparand,
    /// It has its status, which was decided before it ran if it `was_refused`.
    Ended { was_refused: bool },
}

fn check(request: &mut Request, fuse: Fuse) -> FusedHalf {
    let status = request.status;
    let io = request
        .io()
        .filter(|_| status == Status::SUCCESS)
        .ok_or(status)?;
    io::check_fused_half(fuse, io.job.operation).map(|()| (io.volume, io.job.operation))
}

fn fail<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    status: Status,
    shared: &mut Resources<M, Q>,
) {
    let request = &mut queue.requests[usize::from(slot)];
    (request.status, request.partner) = (status, None);
    request::resume(queue, slot, Stage::Execute, shared);
}

fn fail_alone<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    fuse: Fuse,
    shared: &mut Resources<M, Q>,
) {
    let status = check(&mut queue.requests[usize::from(slot)], fuse).err();
    fail(queue, slot, status.unwrap_or(Status::MISSING_FUSED), shared);
}

/// Ends the queue's first half, if it has one, since its partner has not come.
pub(crate) fn fail_first_half<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    shared: &mut Resources<M, Q>,
) {
    if let Some(FirstHalf { slot, .. }) = queue.qpair.first_half.take() {
        fail_alone(queue, slot, Fuse::First, shared);
    }
}

/// Takes a new request that says that it is fused.
#[cold]
pub(crate) fn take_half<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    fuse: Fuse,
    shared: &mut Resources<M, Q>,
) {
    let (qpair, requests) = (&mut queue.qpair, &mut queue.requests);
    requests[usize::from(slot)].state = State::AwaitingPartner;
    if fuse == Fuse::First {
        let deadline = shared.now + PARTNER_TIMEOUT;
        qpair.first_half = Some(FirstHalf { slot, deadline });
        if !shared.half_fused.contains(&qpair.id) {
            shared.half_fused.push(qpair.id);
        }
        return;
    }
    let Some(FirstHalf { slot: first, .. }) = qpair.first_half.take() else {
        return fail_alone(queue, slot, fuse, shared);
    };
    let [compare, write] = halves(requests, first, slot);
    match io::check_fused_pair(check(compare, Fuse::First), check(write, fuse)) {
        Ok(()) => {
            (compare.partner, write.partner) = (Some(slot), Some(first));
            write.announce(qpair, shared);
            request::resume(queue, first, Stage::Limit, shared);
        }
        Err([of_compare, of_write]) => {
            fail(queue, first, of_compare, shared);
            fail(queue, slot, of_write, shared);
        }
    }
}

fn halves(requests: &mut [Request], one: u16, other: u16) -> [&mut Request; 2] {
    let both = requests.get_disjoint_mut([usize::from(one), usize::from(other)]);
    both.expect("each half has a slot of its own")
}

/// Gives the turn to the partner of the request in `slot`.
#[cold]
#[inline(never)]
pub(crate) fn continue_pair<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    slot: u16,
    progress: Progress,
    shared: &mut Resources<M, Q>,
) {
    let Some(other) = queue.requests[usize::from(slot)].partner else {
        return;
    };
    let [own, partner] = halves(&mut queue.requests, slot, other);
    let or_own = |status, of_partner| {
        if of_partner == Status::SUCCESS {
            status
        } else {
            of_partner
        }
    };
    match progress {
        Progress::HasComparand => {
            own.state = State::AwaitingPartner;
            partner.charge.pages = mem::take(&mut own.charge.pages);
            if let Some(write) = partner.io() {
                write.job.expect(own.buffer.take());
            }
            request::resume(queue, other, Stage::Allocate, shared);
        }
        Progress::Ended { .. } if queue.qpair.command(slot).fuse() == Fuse::First => {
            let of_write = or_own(Status::FAILED_FUSED, partner.status);
            request::resume(queue, slot, Stage::Reply, shared);
            fail(queue, other, of_write, shared);
        }
        Progress::Ended { was_refused } => {
            let of_compare = match own.io().is_some_and(|write| write.job.has_compared()) {
                true => Status::SUCCESS,
                false if was_refused => or_own(Status::FAILED_FUSED, partner.status),
                false => mem::replace(&mut own.status, Status::FAILED_FUSED),
            };
            (partner.status, partner.partner) = (of_compare, None);
            partner.conclude(Stage::Execute, &mut queue.qpair.moved, shared);
            request::resume(queue, other, Stage::Reply, shared);
            request::resume(queue, slot, Stage::Reply, shared);
        }
    }
}
