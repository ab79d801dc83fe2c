//! What the control core does to volumes on all workers at once: pauses and flushes.

use alloc::vec::Vec;

use erdma::Machine;
use nvmf::Subsystem;
use nvmf::wire::Status;

use super::locks::Next;
use super::{Card, Control};
use crate::drive::DriveQueue;
use crate::message::{FlushFor, Order};

/// The volumes of one subsystem that need more care than RAM does.
pub(super) struct Volumes {
    /// Those on drives, which may hold a write for long.
    on_drives: Vec<u32>,
    /// Those that may hold writes that are not durable.
    cached: Vec<u32>,
}

impl Volumes {
    pub fn of(subsystem: &Subsystem, is_ram: impl Fn(u32) -> bool) -> Self {
        let all = subsystem.namespaces.iter();
        Self {
            on_drives: all
                .clone()
                .map(|n| n.volume)
                .filter(|&volume| !is_ram(volume))
                .collect(),
            cached: all.filter(|n| n.write_back).map(|n| n.volume).collect(),
        }
    }
}

/// A flush that the workers are carrying out.
pub(super) struct Flush {
    unanswered: usize,
    status: Status,
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    fn order_io_workers(&mut self, order: impl Fn() -> Order<M>) {
        for worker in &mut self.workers[..self.admin_worker] {
            worker.channel.send(order());
        }
    }

    pub(super) fn continue_lock(&mut self, volume: u32, next: Next) {
        if let Next::Resume { .. } = next {
            self.order_io_workers(|| Order::Resume(volume));
        }
        match next {
            Next::Nothing | Next::Resume { then_pause: false } => {}
            Next::Pause | Next::Resume { then_pause: true } => {
                self.order_io_workers(|| Order::Pause(volume))
            }
            Next::Grant((worker, tag)) => {
                self.workers[worker].channel.send(Order::Grant(volume, tag))
            }
        }
    }

    /// Lets no new command start on a volume until those that drives hold now have ended.
    pub(super) fn fence(&mut self, subsystem: usize) {
        for volume in self.volumes[subsystem].on_drives.clone() {
            let next = self.locks.request(volume, None);
            self.continue_lock(volume, next);
        }
    }

    /// Every worker flushes, so the answers also show that each has seen the orders before.
    pub(super) fn flush(&mut self, purpose: FlushFor) {
        let volumes: Vec<u32> = match purpose {
            FlushFor::Subsystem(index) => self.volumes[index].cached.clone(),
            FlushFor::PowerOff => self
                .volumes
                .iter()
                .flat_map(|of| &of.cached)
                .copied()
                .collect(),
        };
        for &volume in &volumes {
            self.order_io_workers(|| Order::Flush(volume, purpose));
        }
        // One more answer is our own, which ends a flush of no volumes.
        let unanswered = volumes.len() * self.io_queues().count() + 1;
        self.flushes.insert(
            purpose,
            Flush {
                unanswered,
                status: Status::SUCCESS,
            },
        );
        self.on_flushed(purpose, Status::SUCCESS);
    }

    pub(super) fn on_flushed(&mut self, purpose: FlushFor, status: Status) {
        let Some(flush) = self.flushes.get_mut(&purpose) else {
            return;
        };
        flush.unanswered -= 1;
        if status != Status::SUCCESS {
            flush.status = status;
        }
        let Flush {
            unanswered: 0,
            status,
        } = *flush
        else {
            return;
        };
        self.flushes.remove(&purpose);
        if status != Status::SUCCESS {
            self.target.warn(format_args!(
                "a drive failed to flush: recent writes to it may be lost"
            ));
        }
        if let FlushFor::Subsystem(index) = purpose {
            self.target.flushed(index, status);
        }
    }
}
