//! Short ways for the commonest RDMA commands, when nothing holds them up. Each leaves a command that
//! it cannot take just as it was, for the general way.
#![allow(unsafe_code)]

use core::hint::cold_path;

use erdma::{Machine, Memory, PAGE_SIZE};
use nvmf::Responder;
use nvmf::io::{self, Extent, Operation};
use nvmf::wire::codes::nvm;
use nvmf::wire::{self, Data, Direction, Keyed, Status};

use super::queue::{Command, Held, Payload, Queue, Reply, Work};
use super::readings::Reading;
use super::{Core, Name, Queues};
use crate::Span;
use crate::drive::{DriveError, DriveQueue};
use crate::inbox::Inbox;
use crate::link::Link;
use crate::rdma;
use crate::storage::{DiskAddress, Piece, Shortcut, Volume};

/// A read that has been checked.
#[derive(Clone, Copy)]
pub(super) struct Read {
    slot: u16,
    id: u16,
    target: Keyed,
    volume: u32,
    extent: Extent,
}

impl Read {
    /// Whether it fits one page, and one request to the volume's drive.
    #[inline(always)]
    fn is_one_request(&self, volume: &Volume) -> bool {
        self.target.length as usize <= PAGE_SIZE
            && self.extent.blocks <= volume.geometry.max_transfer_blocks
    }
}

impl<M: Machine> Queue<M> {
    /// The command in `slot`, if it is a valid read that has no part in a fused pair.
    #[inline(always)]
    pub(super) fn plain_read(&self, slot: u16) -> Option<Read> {
        let capsule = self.inbox.command(slot);
        if !self.is_plain(&capsule, nvm::READ) {
            return None;
        }
        let Ok(Data::Keyed(target)) = capsule.sgl.check(Direction::ToHost, 0) else {
            return None;
        };
        let (volume, Operation::Read(extent)) = self.decode(&capsule, target.length)? else {
            return None;
        };
        Some(Read {
            slot,
            id: capsule.id.get(),
            target,
            volume,
            extent,
        })
    }

    #[inline(always)]
    fn is_plain(&self, capsule: &wire::Command, opcode: u8) -> bool {
        capsule.opcode == opcode
            && capsule.flags == wire::Command::USES_SGL
            && self.first_half.is_none()
    }

    /// The volume and the operation of a valid command with `length` bytes of data.
    #[inline(always)]
    fn decode(&self, capsule: &wire::Command, length: u32) -> Option<(u32, Operation)> {
        let namespaces = self.namespaces.as_deref()?;
        let request = io::decode(capsule, length, namespaces, self.write_cache).ok()?;
        Some((request.namespace.volume, request.operation))
    }

    /// The way to the host, if a reply from this many `pages` fits and would overtake no other.
    #[inline(always)]
    fn outlet(&mut self, pages: usize) -> Option<Outlet<'_, M>> {
        let Some(Link::Rdma(link)) = &mut self.link else {
            cold_path();
            return None;
        };
        if !self.awaiting_reply.is_empty() || !link.has_room_to_reply(pages) {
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
    link: &'a mut rdma::Link<M>,
    inbox: &'a Inbox,
    responder: &'a mut Responder,
}

impl<M: Machine> Outlet<'_, M> {
    /// Answers a read with the bytes at `bus`.
    ///
    /// # Safety
    ///
    /// As for [`rdma::Link::reply_from`].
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
        let memory = match source.shortcut() {
            Shortcut::Ram(memory) => memory,
            &Shortcut::Disk(disk) if read.is_one_request(source) => {
                return self.submit_read(queue, read, disk);
            }
            _ => return false,
        };
        let start = (read.extent.start as usize) << source.geometry.block_shift;
        let Some(bus) = within_page(memory, start, read.target.length) else {
            return false;
        };
        let Some(outlet) = queue.outlet(1) else {
            return false;
        };
        source.counters.count_read(read.target.length);
        // SAFETY: when a RAM volume gives pages up, the queue holds them in `lent`.
        unsafe { outlet.reply_from(bus, read.slot, read.id, read.target) };
        true
    }

    /// Answers any read of a RAM volume.
    #[inline]
    pub(super) fn read_from_memory(
        &mut self,
        queue: &mut Queue<M>,
        (slot, id): (u16, u16),
        data: Data,
        (volume, extent): (u32, Extent),
    ) -> bool {
        let volume = &self.store.volumes[volume as usize];
        let Some(blocks) = open_blocks(volume, extent) else {
            return false;
        };
        let Some(outlet) = queue.outlet(blocks.pages().len()) else {
            return false;
        };
        volume.counters.count_read(data.length());
        let response = outlet.responder.respond(id, Status::SUCCESS, 0);
        // SAFETY: when a RAM volume gives pages up, the queue holds them in `lent`.
        unsafe { (outlet.link).reply(outlet.inbox, slot, (blocks, data), response) };
        true
    }

    /// Takes a write to a RAM volume whose data came in the capsule. Returns whether it did.
    #[inline(never)]
    pub(super) fn write_at_once(
        &mut self,
        queue: &mut Queue<M>,
        slot: u16,
        data_bytes: u32,
    ) -> bool {
        let capsule = queue.inbox.command(slot);
        if !queue.is_plain(&capsule, nvm::WRITE) {
            return false;
        }
        let Ok(Data::InCapsule { offset, length }) =
            capsule.sgl.check(Direction::FromHost, data_bytes)
        else {
            return false;
        };
        let Some((volume, Operation::Write(extent))) = queue.decode(&capsule, length) else {
            return false;
        };
        let volume = &self.store.volumes[volume as usize];
        let Some((blocks, outlet)) = open_blocks(volume, extent).zip(queue.outlet(0)) else {
            return false;
        };
        blocks.copy_from(outlet.inbox.data(slot, offset, length));
        volume.counters.count_write(length);
        let response = (outlet.responder).respond(capsule.id.get(), Status::SUCCESS, 0);
        outlet.link.confirm(outlet.inbox, slot, response);
        true
    }

    /// Takes a drive's read that found no spare record, if that was all that it lacked.
    #[inline(never)]
    pub(super) fn read_on_new_page(&mut self, queue: &mut Queue<M>, slot: u16) -> bool {
        let Some(read) = queue.plain_read(slot) else {
            return false;
        };
        let source = &self.store.volumes[read.volume as usize];
        match *source.shortcut() {
            Shortcut::Disk(disk) if read.is_one_request(source) && self.is_clear(disk) => {
                let reading = self.reading(queue, read);
                self.readings.provide(disk.lane(), reading, &mut self.pool);
                self.submit_read(queue, read, disk)
            }
            _ => false,
        }
    }

    /// Whether taking a page would overtake no command.
    #[inline(always)]
    fn is_clear(&self, disk: DiskAddress) -> bool {
        self.awaiting_buffers[disk.lane()].is_empty()
    }

    #[inline(always)]
    fn reading(&self, queue: &Queue<M>, read: Read) -> Reading {
        Reading {
            tag: queue.tag(read.slot),
            id: read.id,
            target: read.target,
            volume: read.volume,
            arrived: self.pulse.stamp(),
        }
    }

    /// Gives a read of one page to its drive, unless it would overtake a command that waits.
    #[inline(always)]
    fn submit_read(&mut self, queue: &mut Queue<M>, read: Read, disk: DiskAddress) -> bool {
        if !self.is_clear(disk) {
            return false;
        }
        let reading = self.reading(queue, read);
        let submitted = self.readings.begin(
            disk.lane(),
            reading,
            #[inline(always)]
            |number, page| {
                let name = Name::Reading(number).encode();
                // SAFETY: the read fits the page, which its record keeps until the drive has
                // reported it.
                unsafe {
                    let buffer = Span::in_page(page, read.target.length as usize);
                    (self.store).submit_at_once(name, disk, (Piece::read(read.extent), buffer))
                }
            },
        );
        if submitted {
            self.store.volumes[read.volume as usize].running += 1;
            queue.running += 1;
        }
        submitted
    }

    /// Ends a read that [`submit_read`](Self::submit_read) began.
    #[inline(always)]
    pub(super) fn end_read(
        &mut self,
        queues: &mut Queues<M>,
        number: u32,
        result: Result<(), DriveError>,
    ) {
        let (reading, bus) = self.readings.get(number);
        // A queue is not closed while any of its commands is running.
        let Some(queue) = queues.get(reading.tag.queue) else {
            return;
        };
        let volume = &mut self.store.volumes[reading.volume as usize];
        let is_plain = result.is_ok() && !volume.is_paused();
        let Some(outlet) = queue.outlet(1).filter(|_| is_plain) else {
            return self.end_read_in_turn(queue, number, result);
        };
        volume.running -= 1;
        let micros = self.pulse.micros_since(reading.arrived);
        (volume.counters).count_timed_read(reading.target.length, micros);
        outlet.link.count_lease();
        // SAFETY: the page is the record's, which stays in `sending` until the reply has
        // completed or the link has been destroyed.
        unsafe { outlet.reply_from(bus, reading.tag.slot, reading.id, reading.target) };
        queue.running -= 1;
        queue.sending.push_back(Held::Reading(number));
        self.touch(queue);
    }

    /// Hands the read's reply to the general way.
    #[cold]
    #[inline(never)]
    fn end_read_in_turn(
        &mut self,
        queue: &mut Queue<M>,
        number: u32,
        result: Result<(), DriveError>,
    ) {
        let reading = *self.readings.get(number).0;
        self.leave_volume(queue, reading.volume, true);
        let counters = &self.store.volumes[reading.volume as usize].counters;
        let mut reply = Reply::from(Status::SUCCESS);
        if let Err(error) = result {
            counters.count_failure(error);
            reply.status = Piece::read(Extent::default()).status_for(error);
        } else {
            let micros = self.pulse.micros_since(reading.arrived);
            counters.count_timed_read(reading.target.length, micros);
            reply.payload = Payload::Lease;
        }
        queue.commands[usize::from(reading.tag.slot)] = Some(Command {
            id: reading.id,
            data: Data::Keyed(reading.target),
            lease: self.readings.strip(number),
            work: Work::Reply(reply),
        });
        self.finish(queue, reading.tag.slot, reply);
    }
}

/// The blocks of a RAM volume that nothing holds up.
#[inline(always)]
fn open_blocks(volume: &Volume, extent: Extent) -> Option<Span<'_>> {
    let is_open = matches!(volume.shortcut(), Shortcut::Ram(_));
    volume.in_memory(extent).filter(|_| is_open)
}

/// The bus address of `length` bytes from `start`, if they lie in one page.
#[inline(always)]
fn within_page(memory: &Memory, start: usize, length: u32) -> Option<u64> {
    let (page, offset) = (memory.pages().get(start / PAGE_SIZE)?, start % PAGE_SIZE);
    (offset + length as usize <= PAGE_SIZE).then_some(page.bus + offset as u64)
}
