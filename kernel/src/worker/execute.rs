//! Runs a command that has its data, until it has a reply.

use alloc::vec;

use erdma::Machine;
use nvmf::Outcome;
use nvmf::io::Operation;
use nvmf::wire::{Data, Status};

use super::intake::takes_control_input;
use super::queue::{Command, Pairing, Payload, Queue, Reply, Work};
use super::{Core, Name};
use crate::Span;
use crate::buffers::BufferPool;
use crate::drive::{DriveError, DriveQueue};
use crate::inbox::Inbox;
use crate::message::Event;
use crate::storage::{Buffers, Submitted, Turn};

impl Command {
    #[inline]
    pub(super) fn buffers<'a, M: Machine>(
        &self,
        slot: u16,
        inbox: &'a Inbox,
        pool: &'a mut BufferPool<M>,
    ) -> Buffers<'a> {
        let leased = self
            .lease
            .as_ref()
            .map_or(Span::EMPTY, |lease| pool.span(lease));
        let scratch_offset = self.scratch_offset().min(leased.len());
        let data = match self.data {
            Data::InCapsule { offset, length } => inbox.data(slot, offset, length),
            data => leased.slice(0, scratch_offset.min(data.length() as usize)),
        };
        Buffers {
            data,
            scratch: leased.slice(scratch_offset, leased.len() - scratch_offset),
        }
    }
}

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    /// The command's data, if it takes any, has all arrived.
    #[inline]
    pub(super) fn start(&mut self, queue: &mut Queue<M>, slot: u16) {
        let tag = queue.tag(slot);
        let Some(command) = queue.command(slot) else {
            return;
        };
        match &command.work {
            &Work::Reply(reply) => self.finish(queue, slot, reply),
            Work::Control => self.pass_to_control(queue, slot),
            Work::Io(io) => match (io.pairing, &mut self.store.volumes[io.volume as usize]) {
                (Pairing::Compare { .. }, _) => self.half_has_data(queue, slot),
                (Pairing::Write { compare }, _) => self.half_has_data(queue, compare),
                (Pairing::Alone, volume) if volume.is_paused() => volume.parked.push(tag),
                (Pairing::Alone, _) => self.execute(queue, slot),
            },
        }
    }

    fn pass_to_control(&mut self, queue: &mut Queue<M>, slot: u16) {
        let Some(command) = &queue.commands[usize::from(slot)] else {
            return;
        };
        let capsule = queue.inbox.command(slot);
        let length = command.data.length();
        // The copy is on the heap, so while the control core is behind, a queue gets only one.
        let has_data = |it: &&Command| matches!(it.work, Work::Control) && it.data.length() > 0;
        if self.control.is_congested()
            && length > 0
            && takes_control_input(&capsule, command.data)
            && queue.commands.iter().flatten().filter(has_data).count() > 1
        {
            return self.finish(queue, slot, Status::INTERNAL_ERROR.retry_later().into());
        }
        let mut data = vec![
            0;
            if takes_control_input(&capsule, command.data) {
                length as usize
            } else {
                0
            }
        ];
        command
            .buffers(slot, &queue.inbox, &mut self.pool)
            .data
            .read(0, &mut data);
        self.control.send(Event::Command {
            tag: queue.tag(slot),
            command: capsule,
            length,
            data,
        });
    }

    pub(super) fn take_outcome(&mut self, queue: &mut Queue<M>, slot: u16, outcome: Outcome) {
        let Some(command) = &queue.commands[usize::from(slot)] else {
            return;
        };
        let Outcome {
            status,
            result,
            data,
        } = outcome;
        let payload = if data.is_empty() {
            Payload::None
        } else {
            let room = command.buffers(slot, &queue.inbox, &mut self.pool).data;
            room.write(0, &data);
            room.slice(data.len(), room.len() - data.len()).zero();
            Payload::Lease
        };
        self.finish(
            queue,
            slot,
            Reply {
                status,
                result,
                payload,
            },
        );
    }

    /// Runs an I/O command now, whether or not its volume is paused.
    #[inline]
    pub(super) fn execute(&mut self, queue: &mut Queue<M>, slot: u16) {
        let Some(
            command @ Command {
                work: Work::Io(io), ..
            },
        ) = &queue.commands[usize::from(slot)]
        else {
            return;
        };
        let volume = &mut self.store.volumes[io.volume as usize];
        volume.running += 1;
        queue.running += 1;
        let (inbox, pool) = (&queue.inbox, &mut self.pool);
        let early_end = match io.job.operation {
            _ if io.refusal.is_some() => io.refusal,
            Operation::Read(_) if volume.is_ram() => Some(Status::SUCCESS),
            Operation::Read(_) => None,
            Operation::Write(extent) => volume.in_memory(extent).map(|blocks| {
                blocks.copy_from(command.buffers(slot, inbox, pool).data);
                Status::SUCCESS
            }),
            operation => {
                let data = command.buffers(slot, inbox, pool).data;
                operation
                    .check_data(&volume.namespace, |at, bytes| data.read(at, bytes))
                    .err()
            }
        };
        match early_end {
            Some(status) => self.end(queue, slot, status),
            None => self.drive_job(queue, slot, Turn::New),
        }
    }

    #[inline(never)]
    pub(super) fn request_finished(
        &mut self,
        queue: &mut Queue<M>,
        slot: u16,
        result: Result<(), DriveError>,
    ) {
        let Err(error) = result else {
            return self.drive_job(queue, slot, Turn::New);
        };
        if let Some(io) = queue.io(slot) {
            self.store.volumes[io.volume as usize]
                .counters
                .count_failure(error);
            let status = io.job.status_for(error);
            self.end(queue, slot, status);
        }
    }

    /// Submits the job's next request, or on a due turn the one that had to wait.
    #[inline(never)]
    pub(super) fn drive_job(&mut self, queue: &mut Queue<M>, slot: u16, mut turn: Turn) {
        if queue.link.is_none() {
            return self.end(queue, slot, Status::ABORT_REQUESTED);
        }
        let name = Name::Command(queue.tag(slot)).encode();
        let Some(command) = &mut queue.commands[usize::from(slot)] else {
            return;
        };
        let buffers = command.buffers(slot, &queue.inbox, &mut self.pool);
        let Work::Io(io) = &mut command.work else {
            return;
        };
        if let Some(status) = io.refusal {
            return self.end(queue, slot, status);
        }
        let geometry = self.store.volumes[io.volume as usize].geometry;
        let status = loop {
            if turn == Turn::New
                && let Err(status) = io.job.advance(&geometry, buffers)
            {
                break status;
            }
            let Some(request) = io.job.current(geometry.block_shift, buffers) else {
                break Status::SUCCESS;
            };
            #[expect(unsafe_code, reason = "lends the command's pages to a drive")]
            // SAFETY: the pages are the command's lease or its receive buffer. The command keeps
            // both until it has ended, and its queue is not closed while any command is running.
            match unsafe { self.store.submit(name, io.volume, request, turn) } {
                Submitted::Pending => return,
                Submitted::Finished => turn = Turn::New,
            }
        };
        self.end(queue, slot, status);
    }

    /// Counts a command out. A pause waits for those that run `alone`, and not for a fused pair.
    #[inline]
    pub(super) fn leave_volume(&mut self, queue: &mut Queue<M>, index: u32, alone: bool) {
        let volume = &mut self.store.volumes[index as usize];
        queue.running -= 1;
        volume.running -= 1;
        if volume.is_paused() && volume.running == 0 && alone {
            self.control.send(Event::Drained(index));
        }
    }

    /// Ends a command that [`execute`](Self::execute) began.
    #[inline]
    fn end(&mut self, queue: &mut Queue<M>, slot: u16, status: Status) {
        let Some(Command {
            data,
            work: Work::Io(io),
            ..
        }) = &queue.commands[usize::from(slot)]
        else {
            return;
        };
        let (index, pairing) = (io.volume, io.pairing);
        let volume = &self.store.volumes[index as usize];
        let (counters, micros) = (&volume.counters, self.pulse.micros_since(io.arrived));
        let mut payload = Payload::None;
        match io.job.operation {
            _ if status != Status::SUCCESS => {}
            Operation::Read(extent) => {
                counters.count_timed_read(data.length(), micros);
                payload = if volume.is_ram() {
                    Payload::Lent {
                        volume: index,
                        extent,
                    }
                } else {
                    Payload::Lease
                };
            }
            Operation::Compare(_) => counters.count_timed_read(data.length(), micros),
            Operation::Write(_) => counters.count_timed_write(data.length(), micros),
            _ => {}
        }
        self.leave_volume(queue, index, pairing == Pairing::Alone);
        self.finish(
            queue,
            slot,
            Reply {
                status,
                result: 0,
                payload,
            },
        );
        if pairing != Pairing::Alone {
            self.half_ended(queue, index, pairing, status);
        }
    }
}
