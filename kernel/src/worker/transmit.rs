//! Posts fetches and replies, and rings each queue's doorbells once for the whole batch.
#![allow(unsafe_code)]

use erdma::Machine;
use nvmf::wire::codes::FABRICS;
use nvmf::wire::{Data, Status};
use nvmf::{Failure, Namespace, QueueId};

use super::queue::{Command, Held, Payload, Queue, Reply, Work};
use super::{Core, Worker};
use crate::drive::DriveQueue;
use crate::link::Link;
use crate::message::Event;
use crate::rdma::Shortage;
use crate::storage::Volume;
use crate::tcp::Loan;
use crate::{Span, tcp};

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    #[inline]
    pub(super) fn touch(&mut self, queue: &mut Queue<M>) {
        if !queue.touched {
            queue.touched = true;
            self.touched.push(queue.id);
        }
    }

    /// Gives a stored command its reply.
    #[inline]
    pub(super) fn finish(&mut self, queue: &mut Queue<M>, slot: u16, reply: Reply) {
        if let Some(command) = queue.command(slot) {
            command.work = Work::Reply(reply);
            queue.awaiting_reply.push_back(slot);
            self.touch(queue);
        }
    }

    /// Takes back the oldest `leases` that replies were sent from.
    #[inline]
    pub(super) fn reclaim(&mut self, queue: &mut Queue<M>, leases: usize) {
        for held in queue.sending.drain(..leases.min(queue.sending.len())) {
            match held {
                Held::Lease(lease) => self.pool.detach(lease),
                Held::Reading(number) => self.readings.end(number),
            }
        }
    }

    #[inline(never)]
    fn pass_on(&mut self, id: QueueId, link: &mut tcp::Link) {
        link.ring()
            .for_each(|work| self.control.send(Event::Stream(id, work)));
    }

    fn post_fetches(&mut self, queue: &mut Queue<M>) {
        let Some(link) = &mut queue.link else { return };
        while let Some(&slot) = queue.awaiting_fetch.front() {
            if let Some(
                command @ Command {
                    data: Data::Keyed(source),
                    ..
                },
            ) = &queue.commands[usize::from(slot)]
            {
                let sink = command.buffers(slot, &queue.inbox, &mut self.pool).data;
                // SAFETY: the command keeps its lease until the fetch has completed or the link
                // has been destroyed.
                match unsafe { link.fetch(slot, *source, sink) } {
                    Ok(()) => {}
                    Err(Shortage::Wait) => return,
                    Err(Shortage::AskForKeys) => {
                        return self.control.send(Event::WantKeys(queue.id));
                    }
                }
            }
            queue.awaiting_fetch.pop_front();
        }
    }

    fn post_replies(&mut self, queue: &mut Queue<M>) {
        let Some(link) = &mut queue.link else { return };
        while let Some(&slot) = queue.awaiting_reply.front() {
            let stored = &mut queue.commands[usize::from(slot)];
            if let Some(
                command @ Command {
                    work: Work::Reply(reply),
                    ..
                },
            ) = &*stored
            {
                let Reply {
                    status,
                    result,
                    payload,
                } = *reply;
                let bytes = match payload {
                    Payload::None => Span::EMPTY,
                    Payload::Lease => command.buffers(slot, &queue.inbox, &mut self.pool).data,
                    Payload::Lent { volume, extent } => self.store.volumes[volume as usize]
                        .in_memory(extent)
                        .unwrap_or(Span::EMPTY),
                };
                if !link.has_room_to_reply(bytes.pages().len()) {
                    return;
                }
                if status != Status::SUCCESS {
                    let capsule = queue.inbox.command(slot);
                    let failure = Failure::of(&capsule, status, queue.namespaces.is_some());
                    self.control.offer(Event::Failed(queue.id, failure));
                    let namespaces = queue.namespaces.as_deref().unwrap_or_default();
                    if capsule.opcode != FABRICS
                        && let Some(it) = Namespace::find(namespaces, capsule.namespace.get())
                    {
                        self.store.volumes[it.volume as usize]
                            .counters
                            .count_error();
                    }
                }
                let is_read_from = matches!(payload, Payload::Lease);
                let response = queue.responder.respond(command.id, status, result);
                // SAFETY: the bytes are a RAM volume's, or a lease that stays in `sending` until
                // the reply has completed or the link has been destroyed.
                unsafe {
                    match link {
                        Link::Rdma(link) => {
                            if is_read_from {
                                link.count_lease();
                            }
                            link.reply(&queue.inbox, slot, (bytes, command.data), response);
                        }
                        Link::Tcp(link) => {
                            let loan = lend_blocks(&self.store.volumes, payload);
                            let loan = loan.unwrap_or_else(|| Loan::new(bytes));
                            link.reply(slot, loan, response, is_read_from);
                        }
                    }
                }
                match stored.take().and_then(|command| command.lease) {
                    Some(lease) if is_read_from => queue.sending.push_back(Held::Lease(lease)),
                    Some(lease) => self.pool.detach(lease),
                    None => {}
                }
            }
            queue.awaiting_reply.pop_front();
        }
    }
}

fn lend_blocks(volumes: &[Volume], payload: Payload) -> Option<Loan> {
    let Payload::Lent { volume, extent } = payload else {
        return None;
    };
    let volume = &volumes[volume as usize];
    let bytes = |blocks: u64| (blocks as usize) << volume.geometry.block_shift;
    Some(Loan::of(
        volume.memory()?,
        bytes(extent.start),
        bytes(extent.blocks.into()),
    ))
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    pub(super) fn transmit(&mut self) -> bool {
        let busy = !self.core.touched.is_empty();
        while let Some(id) = self.core.touched.pop() {
            let Some(queue) = self.queues.get(id) else {
                continue;
            };
            queue.touched = false;
            self.core.post_fetches(queue);
            self.core.post_replies(queue);
            match &mut queue.link {
                Some(Link::Rdma(link)) => {
                    let has_failed = !link.ring();
                    if has_failed {
                        self.stop(id);
                    }
                }
                Some(Link::Tcp(link)) => self.core.pass_on(id, link),
                None => {}
            }
        }
        busy
    }
}
