//! Holds the commands that a worker already has to views and volumes that have changed since.

use erdma::Machine;
use nvmf::Binding;
use nvmf::io;
use nvmf::wire::Status;

use super::Worker;
use super::queue::{Payload, Queue, Work};
use crate::drive::DriveQueue;
use crate::storage::Setting;

/// The host sends the command again, and it is then judged afresh.
const OVERTAKEN: Status = Status::NAMESPACE_NOT_READY;

impl Work {
    /// The volume whose blocks it has yet to touch.
    fn volume(&self) -> Option<u32> {
        match self {
            Self::Io(io) => Some(io.volume),
            Self::Reply(reply) => match reply.payload {
                Payload::Lent { volume, .. } => Some(volume),
                _ => None,
            },
            _ => None,
        }
    }

    pub(super) fn refuse(&mut self, status: Status) {
        match self {
            Self::Io(io) => io.refusal = Some(status),
            _ => *self = Self::Reply(status.into()),
        }
    }
}

impl<M: Machine> Queue<M> {
    pub fn bind(&mut self, binding: Binding) {
        self.responder.bind(&binding);
        (self.namespaces, self.write_cache) = (binding.namespaces, binding.write_cache);
        let namespaces = self.namespaces.as_deref().unwrap_or_default();
        for (slot, command) in (0..).zip(&mut self.commands) {
            let Some(command) = command else { continue };
            let Some(volume) = command.work.volume() else {
                continue;
            };
            let (capsule, length) = (self.inbox.command(slot), command.data.length());
            match io::decode(&capsule, length, namespaces, self.write_cache) {
                Err(status) => command.work.refuse(status),
                Ok(request) if request.namespace.volume != volume => command.work.refuse(OVERTAKEN),
                Ok(request) => match &mut command.work {
                    // It would be acknowledged after the cache has been turned off.
                    Work::Io(io) if request.durable => io.job.make_durable(),
                    _ => {}
                },
            }
        }
    }
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    pub(super) fn set_volume(&mut self, volume: u32, setting: Setting) {
        let blocks = setting.geometry.blocks;
        let old = self.core.store.set_volume(volume, setting);
        self.core.pool.divide(self.core.store.volume_lanes());
        if old.geometry.blocks <= blocks {
            return;
        }
        for queue in self.queues.by_id.iter_mut().flatten() {
            for command in queue.commands.iter_mut().flatten() {
                if command.work.volume() == Some(volume) {
                    command.work.refuse(OVERTAKEN);
                }
            }
            // A stopped queue's sends never complete, so it holds the memory until it is freed.
            let mark = (queue.link.as_ref()).map_or(Some(u64::MAX), |link| link.mark_sends());
            queue.lent.extend(mark.zip(old.memory()));
        }
    }
}
