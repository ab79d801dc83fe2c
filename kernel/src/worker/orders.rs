//! Carries out the control core's orders, and takes queues down.

use alloc::boxed::Box;
use alloc::vec::Vec;

use erdma::Machine;
use nvmf::QueueId;

use super::Worker;
use super::queue::Queue;
use crate::drive::DriveQueue;
use crate::link::Link;
use crate::message::{Event, Order, QueueOrder};

/// Sets one entry of a table that grows as needed.
fn put<T>(table: &mut Vec<Option<T>>, index: usize, value: T) {
    if table.len() <= index {
        table.resize_with(index + 1, || None);
    }
    table[index] = Some(value);
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    #[inline]
    pub(super) fn obey(&mut self) -> bool {
        let mut busy = false;
        while let Some(order) = self.core.control.receive() {
            self.carry_out(order);
            busy = true;
        }
        busy
    }

    fn carry_out(&mut self, order: Order<M>) {
        match order {
            Order::AddCq(cq) => self.cqs.push(*cq),
            Order::DropCq(number) => self.cqs.retain(|cq| cq.number() != number),
            Order::Open(id, parts) => {
                let (link, inbox) = *parts;
                if let Some(number) = link.qp_number() {
                    put(&mut self.queues.by_qp, number as usize, id);
                }
                put(
                    &mut self.queues.by_id,
                    id.0.into(),
                    Box::new(Queue::new(id, link, inbox)),
                );
                self.core.control.send(Event::Opened(id));
            }
            Order::Queue(id, order) => self.carry_out_on_queue(id, order),
            Order::Stop(id) => self.stop(id),
            Order::Release(id) => self.released.push(id),
            Order::SetVolume(volume, setting) => self.set_volume(volume, *setting),
            Order::Synchronise => self.core.control.send(Event::Synchronised),
            Order::Pause(volume) => {
                let paused = &mut self.core.store.volumes[volume as usize];
                paused.set_paused(true);
                if paused.running == 0 {
                    self.core.control.send(Event::Drained(volume));
                }
            }
            Order::Grant(volume, tag) => self.run_pair(volume, tag),
            Order::Resume(volume) => self.resume(volume),
            Order::Flush(volume, purpose) => self.core.flush(volume, purpose),
        }
    }

    fn carry_out_on_queue(&mut self, id: QueueId, order: QueueOrder) {
        let Some(queue) = self.queues.get(id) else {
            return;
        };
        let Some(link) = &mut queue.link else { return };
        match order {
            QueueOrder::AddKeys(keys) => {
                if let Link::Rdma(link) = link {
                    link.add_keys(keys);
                }
            }
            QueueOrder::Stream(news) => self.core.take_news(queue, news),
            QueueOrder::Barrier => return self.raise_barrier(id),
            QueueOrder::Bind(binding) => queue.bind(binding),
            QueueOrder::Respond(slot, outcome) => self.core.take_outcome(queue, slot, outcome),
            // Only an event request is forgotten, and that holds no buffer.
            QueueOrder::Forget(slot) => {
                queue.commands[usize::from(slot)] = None;
                match link {
                    Link::Rdma(link) => link.expect_capsule(&queue.inbox, slot),
                    Link::Tcp(link) => link.forget(slot),
                }
            }
        }
        self.core.touch(queue);
    }

    fn resume(&mut self, volume: u32) {
        let volume = &mut self.core.store.volumes[volume as usize];
        volume.set_paused(false);
        for tag in core::mem::take(&mut volume.parked) {
            if let Some(queue) = self.queues.get(tag.queue) {
                self.core.execute(queue, tag.slot);
            }
        }
    }

    /// Starts nothing more for the queue, and hands its link to the control core.
    pub(super) fn stop(&mut self, id: QueueId) {
        let Some(link) = self.queues.get(id).and_then(|queue| queue.link.take()) else {
            return;
        };
        if let Some(number) = link.qp_number() {
            self.queues.by_qp[number as usize] = None;
        }
        self.core.with_fetched.retain(|&it| it != id);
        for lane in &mut self.core.awaiting_buffers {
            lane.retain(|tag| tag.queue != id);
        }
        for volume in &mut self.core.store.volumes {
            volume.forget_queue(id);
        }
        self.core.control.send(Event::Stopped(id, Box::new(link)));
    }

    /// Frees each released queue on whose commands no volume is working any more.
    pub(super) fn close_drained(&mut self) {
        self.released.retain(|&id| {
            let entry = &mut self.queues.by_id[usize::from(id.0)];
            let Some(mut queue) = entry.take_if(|queue| queue.running == 0) else {
                return true;
            };
            self.core.reclaim(&mut queue, usize::MAX);
            let held = queue
                .commands
                .into_iter()
                .filter_map(|command| command?.lease);
            held.for_each(|lease| self.core.pool.detach(lease));
            self.core.control.send(Event::Closed(id));
            false
        });
    }
}
