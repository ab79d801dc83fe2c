//! What the control core does to volumes on all workers at once: pauses and flushes.

use alloc::vec::Vec;

use erdma::Machine;
use nvmf::Namespace;
use nvmf::wire::Status;

use super::locks::Waiter;
use super::{Card, Control};
use crate::drive::DriveQueue;
use crate::message::{FlushFor, Order};

/// A flush that the workers are carrying out.
pub(super) struct Flush {
    unanswered: usize,
    status: Status,
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    fn order_io_workers(&mut self, order: impl Fn() -> Order<M>) {
        let count = self.admin_worker();
        for worker in &mut self.workers[..count] {
            worker.channel.send(order());
        }
    }

    /// Holds admin queues until every worker has carried out its orders, so that no host hears of
    /// a change before each of its queues has.
    pub(super) fn synchronise(&mut self) {
        self.order_io_workers(|| Order::Synchronise);
        self.unsynchronised += self.admin_worker();
    }

    /// Lets no new command start on the volume until those under way have ended.
    pub(super) fn pause(&mut self, volume: u32, waiter: Option<Waiter>) {
        if self.locks.request(volume, waiter) {
            self.order_io_workers(|| Order::Pause(volume));
        }
    }

    pub(super) fn on_drained(&mut self, volume: u32) {
        let Some(waiters) = self.locks.drained(volume) else {
            return;
        };
        let mut is_granted = false;
        for waiter in waiters {
            match waiter {
                Waiter::Pair(worker, tag) => {
                    is_granted = true;
                    self.workers[worker].channel.send(Order::Grant(volume, tag));
                }
                Waiter::Target(ticket) => self.target.settled(ticket),
                Waiter::Change => self.on_drained_for_change(),
            }
        }
        if !is_granted {
            self.resume(volume);
        }
    }

    pub(super) fn resume(&mut self, volume: u32) {
        self.order_io_workers(|| Order::Resume(volume));
        if self.locks.release(volume) {
            self.order_io_workers(|| Order::Pause(volume));
        }
    }

    /// Only a drive can hold a write for long.
    pub(super) fn fence(&mut self, namespaces: &[Namespace]) {
        for &Namespace { volume, .. } in namespaces {
            if self.layout.volume(volume).is_some_and(|it| !it.is_ram()) {
                self.pause(volume, None);
            }
        }
    }

    pub(super) fn flush_for_power_off(&mut self) {
        let namespaces = self.layout.exports().map(|(_, export)| &export.namespace);
        self.flush(FlushFor::PowerOff, self.cached(namespaces));
    }

    /// The volumes that may hold writes that are not durable.
    pub(super) fn cached<'a>(&self, all: impl IntoIterator<Item = &'a Namespace>) -> Vec<u32> {
        let is_cached = |it: &&Namespace| it.write_back || self.awaits_last_flush(it.volume);
        let cached = all.into_iter().filter(is_cached);
        cached.map(|it| it.volume).collect()
    }

    /// Every worker flushes, so the answers also show that each has seen the orders before.
    pub(super) fn flush(&mut self, purpose: FlushFor, volumes: impl IntoIterator<Item = u32>) {
        let mut unanswered = 0;
        for volume in volumes {
            self.order_io_workers(|| Order::Flush(volume, purpose));
            unanswered += self.admin_worker();
        }
        // One more answer is our own, which ends a flush of no volumes.
        unanswered += 1;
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
        if let FlushFor::Target(number) = purpose {
            self.target.flushed(number, status);
        }
    }
}
