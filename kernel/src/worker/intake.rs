//! From a capsule's arrival until its command has its buffers and its data.

use erdma::{Completion, Machine, PAGE_SIZE};
use nvmf::io::{self, Operation};
use nvmf::wire::{self, Data, Direction, Fuse, Status};

use super::Core;
use super::batch::Batch;
use super::pulse::Stamp;
use super::queue::{Command, Io, Pairing, Queue, Work};
use crate::buffers::Lease;
use crate::drive::DriveQueue;
use crate::link::Link;
use crate::storage::Job;

/// No command that the control core executes takes more from the host. Longer data is left
/// unread, and the command is refused for its opcode or its length.
const MAX_CONTROL_INPUT: u32 = 4096;

/// An I/O command that has been checked.
#[derive(Clone, Copy)]
pub(super) struct Decoded {
    pub volume: u32,
    pub operation: Operation,
    pub durable: bool,
}

/// The bytes that a command needs from the pool, and from which lane.
#[derive(Clone, Copy, Default)]
pub(super) struct Need {
    lane: usize,
    size: usize,
}

impl Command {
    /// A command that does what `decoded` says, or else fails with its error.
    #[inline]
    pub(super) fn io(
        id: u16,
        data: Data,
        decoded: Result<Decoded, Status>,
        arrived: Stamp,
    ) -> Self {
        let work = match decoded {
            Ok(Decoded {
                volume,
                operation,
                durable,
            }) => Work::Io(Io {
                volume,
                job: Job::new(operation, durable),
                arrived,
                pairing: Pairing::Alone,
                refusal: None,
                is_awaited: false,
            }),
            Err(status) => Work::Reply(status.into()),
        };
        Self {
            id,
            data,
            lease: None,
            work,
        }
    }

    /// Where scratch memory starts in the command's lease.
    #[inline]
    pub(super) fn scratch_offset(&self) -> usize {
        match self.data {
            Data::Keyed(range) => (range.length as usize).next_multiple_of(PAGE_SIZE),
            _ => 0,
        }
    }
}

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    /// Takes the run of completions that `batch` has come to, which are all for `queue`.
    #[inline(never)]
    pub(super) fn take_run(&mut self, queue: &mut Queue<M>, batch: &mut Batch<'_, M>) {
        self.touch(queue);
        batch.for_run(
            #[inline(always)]
            |completion| self.take_completion(queue, completion),
        );
    }

    /// Returns whether data came in a capsule.
    #[inline(always)]
    fn take_completion(&mut self, queue: &mut Queue<M>, completion: Completion) -> bool {
        let Some(Link::Rdma(link)) = &mut queue.link else {
            return false;
        };
        if completion.queue() == erdma::Queue::Send {
            core::hint::cold_path();
            if let Some(sent) = link.complete_sends(completion) {
                self.take_sent(queue, sent.leases, sent.fetched);
            }
        } else if let Some((slot, data_bytes)) = link.complete_receive(completion) {
            match queue.plain_read(slot) {
                Some(read) if self.read_at_once(queue, read) => {}
                _ => {
                    core::hint::cold_path();
                    if data_bytes == 0 || !self.write_at_once(queue, slot, data_bytes) {
                        self.take_capsule(queue, slot, data_bytes);
                    }
                    return data_bytes > 0;
                }
            }
        }
        false
    }

    /// The transport has finished with more `leases`, and may have `fetched` a slot's data.
    #[inline(never)]
    pub(super) fn take_sent(&mut self, queue: &mut Queue<M>, leases: usize, fetched: Option<u16>) {
        self.reclaim(queue, leases);
        if !queue.lent.is_empty()
            && let Some(link) = &queue.link
        {
            queue.lent.retain(|&(mark, _)| link.sent() < mark);
        }
        if let Some(slot) = fetched {
            self.take_fetched(queue, slot);
        }
    }

    /// Takes the capsule in `slot`, in which `data_bytes` followed the command.
    #[inline(never)]
    pub(super) fn take_capsule(&mut self, queue: &mut Queue<M>, slot: u16, data_bytes: u32) {
        let capsule = queue.inbox.command(slot);
        let (id, checked) = (
            capsule.id.get(),
            capsule.sgl.check(capsule.direction(), data_bytes),
        );
        let data = checked.unwrap_or(Data::None);
        let is_for_target = io::is_for_target(&capsule);
        if is_for_target {
            self.fail_first_half(queue);
        }
        let Some(namespaces) = queue.namespaces.as_deref().filter(|_| !is_for_target) else {
            let work = checked.map_or_else(|status| Work::Reply(status.into()), |_| Work::Control);
            return self.admit(
                queue,
                slot,
                Command {
                    id,
                    data,
                    lease: None,
                    work,
                },
            );
        };
        let decoded = checked
            .and_then(|data| io::decode(&capsule, data.length(), namespaces, queue.write_cache))
            .map(
                |io::Request {
                     namespace,
                     operation,
                     durable,
                 }| {
                    Decoded {
                        volume: namespace.volume,
                        operation,
                        durable,
                    }
                },
            );
        if capsule.fuse() != Fuse::None || queue.first_half.is_some() {
            return self.take_fused(queue, slot, &capsule, data, decoded);
        }
        if let (Ok(it), Some(Link::Rdma(_))) = (decoded, &queue.link)
            && let Operation::Read(extent) = it.operation
            && (self.read_from_memory(queue, (slot, id), data, (it.volume, extent))
                || data.length() as usize <= PAGE_SIZE && self.read_on_new_page(queue, slot))
        {
            return;
        }
        self.admit(
            queue,
            slot,
            Command::io(id, data, decoded, self.pulse.stamp()),
        );
    }

    pub(super) fn admit(&mut self, queue: &mut Queue<M>, slot: u16, command: Command) {
        queue.commands[usize::from(slot)] = Some(command);
        self.seek_allowance(queue, slot);
    }

    /// Moves a stored command on, unless it needs buffers that earlier ones are waiting for.
    #[inline]
    pub(super) fn seek_buffers(&mut self, queue: &mut Queue<M>, slot: u16) {
        let need = self.need(queue, slot);
        let its_turn = need.size == 0 || self.awaiting_buffers[need.lane].is_empty();
        if !(its_turn && self.attach_and_continue(queue, slot, need)) {
            self.awaiting_buffers[need.lane].push_back(queue.tag(slot));
        }
    }

    #[inline]
    pub(super) fn need(&self, queue: &Queue<M>, slot: u16) -> Need {
        let Some(command) = &queue.commands[usize::from(slot)] else {
            return Need::default();
        };
        match &command.work {
            Work::Reply(_) => Need::default(),
            Work::Control => Need {
                size: command.scratch_offset(),
                ..Need::default()
            },
            Work::Io(Io { volume, job, .. }) => {
                let volume = &self.store.volumes[*volume as usize];
                let size = match job.operation {
                    Operation::Read(_) if volume.is_ram() => 0,
                    _ => command.scratch_offset() + job.scratch_size(&volume.geometry),
                };
                Need {
                    lane: volume.lane(),
                    size,
                }
            }
        }
    }

    #[inline]
    fn attach(&mut self, lane: usize, size: usize) -> Option<Lease> {
        self.pool.attach(lane, size).or_else(|| {
            self.readings.release_spares(&mut self.pool);
            self.pool.attach(lane, size)
        })
    }

    /// Returns false, with nothing changed, if the pool is short of pages.
    #[inline]
    pub(super) fn attach_and_continue(
        &mut self,
        queue: &mut Queue<M>,
        slot: u16,
        need: Need,
    ) -> bool {
        let lease = match need.size {
            0 => None,
            size => match self.attach(need.lane, size) {
                None => return false,
                lease => lease,
            },
        };
        let Some(command) = &mut queue.commands[usize::from(slot)] else {
            return true;
        };
        command.lease = lease;
        let takes_data = match &command.work {
            Work::Reply(_) => false,
            Work::Control => takes_control_input(&queue.inbox.command(slot), command.data),
            Work::Io(io) => !matches!(io.job.operation, Operation::Read(_)),
        };
        if takes_data && matches!(command.data, Data::Keyed(_)) {
            queue.awaiting_fetch.push_back(slot);
            self.touch(queue);
        } else {
            self.start(queue, slot);
        }
        true
    }
}

pub(super) fn takes_control_input(capsule: &wire::Command, data: Data) -> bool {
    capsule.direction() == Direction::FromHost && data.length() <= MAX_CONTROL_INPUT
}
