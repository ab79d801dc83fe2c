//! Short ways for the commonest commands, when nothing holds them up. Each leaves a command that
//! it cannot take just as it was, for the general way.
#![allow(unsafe_code)]

use core::hint::cold_path;
use core::slice;

use erdma::{Machine, PAGE_SIZE};
use nvmf::Responder;
use nvmf::io::{self, Extent, Operation};
use nvmf::wire::codes::nvm;
use nvmf::wire::{self, Data, Direction, Keyed, Status};

use super::intake::Decoded;
use super::queue::{Command, Payload, Queue, Reply, Work};
use super::{Core, Name};
use crate::Span;
use crate::drive::{DriveError, DriveQueue};
use crate::rdma::{Inbox, Link};
use crate::storage::Piece;

/// A read that has been checked.
#[derive(Clone, Copy)]
pub(super) struct Read {
    slot: u16,
    id: u16,
    target: Keyed,
    volume: u32,
    extent: Extent,
}

impl<M: Machine> Queue<M> {
    /// The command in `slot`, if it is a valid read that has no part in a fused pair.
    #[inline(always)]
    pub(super) fn plain_read(&self, slot: u16) -> Option<Read> {
        let capsule = self.inbox.command(slot);
        if capsule.opcode != nvm::READ
            || capsule.flags != wire::Command::USES_SGL
            || self.first_half.is_some()
        {
            return None;
        }
        let Ok(Data::Keyed(target)) = capsule.sgl.check(Direction::ToHost, 0) else {
            return None;
        };
        let namespaces = self.namespaces.as_deref()?;
        let request = io::decode(&capsule, target.length, namespaces, self.write_cache).ok()?;
        let Operation::Read(extent) = request.operation else {
            return None;
        };
        Some(Read {
            slot,
            id: capsule.id.get(),
            target,
            volume: request.namespace.volume,
            extent,
        })
    }

    /// The way to the host, if a reply from this many `pages` fits and would overtake no other.
    #[inline(always)]
    fn outlet(&mut self, pages: usize) -> Option<Outlet<'_, M>> {
        let may_go = self.awaiting_reply.is_empty();
        let link = self.link.as_mut().filter(|_| may_go)?;
        if !link.has_room_to_reply(pages) {
            cold_path();
            return None;
        }
        Some(Outlet {
            link,
            inbox: &self.inbox,
            responder: &mut self.responder,
        })
    }
}

/// The parts of a queue that can answer one command now.
struct Outlet<'a, M> {
    link: &'a mut Link<M>,
    inbox: &'a Inbox,
    responder: &'a mut Responder,
}

impl<M: Machine> Outlet<'_, M> {
    /// Answers a read with the bytes at `bus`.
    ///
    /// # Safety
    ///
    /// As for [`Link::reply_from`].
    #[inline(always)]
    unsafe fn reply_from(self, bus: u64, slot: u16, id: u16, target: Keyed) {
        let respond = || self.responder.respond(id, Status::SUCCESS, 0);
        // SAFETY: the caller's promise.
        unsafe {
            self.link
                .reply_from(self.inbox, slot, (bus, target), respond)
        };
    }
}

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    /// Takes a read of up to one page. Returns whether it did.
    #[inline(always)]
    pub(super) fn read_at_once(&mut self, queue: &mut Queue<M>, read: Read) -> bool {
        let source = &self.store.volumes[read.volume as usize];
        if !source.is_open() {
            return false;
        }
        if !source.is_ram() {
            return self.submit_read(queue, read);
        }
        let Some(bus) = source.within_page(read.extent.start, read.target.length) else {
            return false;
        };
        let Some(outlet) = queue.outlet(1) else {
            return false;
        };
        self.store.volumes[read.volume as usize]
            .counters
            .count_read(read.target.length);
        // SAFETY: when a RAM volume gives pages up, the queue holds them in `lent`.
        unsafe { outlet.reply_from(bus, read.slot, read.id, read.target) };
        true
    }

    /// Answers any read of a RAM volume, or a write to one whose data came in the capsule.
    #[inline]
    pub(super) fn serve_from_memory(
        &mut self,
        queue: &mut Queue<M>,
        (slot, id): (u16, u16),
        data: Data,
        decoded: Decoded,
    ) -> bool {
        let (Operation::Read(extent) | Operation::Write(extent)) = decoded.operation else {
            return false;
        };
        let volume = &self.store.volumes[decoded.volume as usize];
        let Some(blocks) = volume.in_memory(extent).filter(|_| volume.is_open()) else {
            return false;
        };
        let Some(outlet) = queue.outlet(blocks.pages().len()) else {
            return false;
        };
        let counters = &self.store.volumes[decoded.volume as usize].counters;
        let payload = match (decoded.operation, data) {
            (Operation::Read(_), _) => {
                counters.count_read(data.length());
                blocks
            }
            (_, Data::InCapsule { offset, length }) => {
                blocks.copy_from(outlet.inbox.data(slot, offset, length));
                counters.count_write(length);
                Span::EMPTY
            }
            _ => return false,
        };
        let response = outlet.responder.respond(id, Status::SUCCESS, 0);
        // SAFETY: when a RAM volume gives pages up, the queue holds them in `lent`.
        unsafe {
            outlet
                .link
                .reply(outlet.inbox, slot, (payload, data), response)
        };
        true
    }

    /// Gives a read of one page to its drive, unless it would overtake a command that waits.
    #[inline(always)]
    fn submit_read(&mut self, queue: &mut Queue<M>, read: Read) -> bool {
        let Read {
            slot,
            id,
            target,
            volume,
            extent,
        } = read;
        let source = &self.store.volumes[volume as usize];
        let (lane, size) = (source.lane(), target.length as usize);
        if size > PAGE_SIZE
            || extent.blocks > source.geometry.max_transfer_blocks
            || !self.awaiting_buffers[lane].is_empty()
        {
            return false;
        }
        let Some((lease, page)) = self.pool.attach_page(lane) else {
            return false;
        };
        let name = Name::Command(queue.tag(slot)).encode();
        // SAFETY: the page is the lease's. The command keeps that until the drive has reported it,
        // and its queue is not closed while any command is running.
        let submitted = unsafe {
            let buffer = Span::new(slice::from_ref(&page)).slice(0, size);
            (self.store).submit_at_once(name, volume, (Piece::read(extent), buffer))
        };
        if !submitted {
            self.pool.detach(lease);
            return false;
        }
        self.store.volumes[volume as usize].running += 1;
        queue.running += 1;
        queue.commands[usize::from(slot)] = Some(Command {
            id,
            data: Data::Keyed(target),
            lease: Some(lease),
            work: Work::Reading {
                volume,
                bus: page.bus,
                arrived: self.pulse.stamp(),
            },
        });
        true
    }

    /// Ends the command in `slot`, if [`submit_read`](Self::submit_read) began it.
    #[inline(always)]
    pub(super) fn end_read(
        &mut self,
        queue: &mut Queue<M>,
        slot: u16,
        result: Result<(), DriveError>,
    ) -> bool {
        let Some(&mut Command {
            id,
            data: Data::Keyed(target),
            work:
                Work::Reading {
                    volume,
                    bus,
                    arrived,
                },
            ..
        }) = queue.command(slot)
        else {
            return false;
        };
        self.leave_volume(queue, volume, true);
        let counters = &self.store.volumes[volume as usize].counters;
        if let Err(error) = result {
            cold_path();
            counters.count_failure(error);
            let status = Piece::read(Extent::default()).status_for(error);
            self.finish(queue, slot, status.into());
            return true;
        }
        counters.count_timed_read(target.length, self.pulse.micros_since(arrived));
        if let Some(outlet) = queue.outlet(1) {
            outlet.link.count_lease();
            // SAFETY: the page is the lease's, which stays in `sending` until the reply has
            // completed or the link has been destroyed.
            unsafe { outlet.reply_from(bus, slot, id, target) };
            let command = queue.commands[usize::from(slot)].take();
            if let Some(lease) = command.and_then(|command| command.lease) {
                queue.sending.push_back(lease);
            }
            self.touch(queue);
        } else {
            cold_path();
            let reply = Reply {
                payload: Payload::Lease,
                ..Status::SUCCESS.into()
            };
            self.finish(queue, slot, reply);
        }
        true
    }
}
