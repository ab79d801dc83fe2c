//! Tells the control core when every write that had reached a queue has ended, or gone to its drive.
//!
//! A host that connects again may have given its old queues up, and sends their writes once more.
//! Its new queues wait for this, and a fence covers what the drives hold. So an old copy cannot
//! land after what follows, and a drive that stalls need not keep the host from other namespaces.

use erdma::Machine;
use nvmf::QueueId;
use nvmf::io::Operation;

use super::queue::{Io, Work};
use super::{Worker, batch};
use crate::drive::DriveQueue;
use crate::message::Event;
use crate::storage::Store;

pub(super) struct Barrier {
    queue: QueueId,
    /// How many more turns may find completions from before it. `None` once none can.
    turns_behind: Option<usize>,
}

impl Io {
    fn holds_barrier(&self, store: &Store<impl DriveQueue>) -> bool {
        let is_fenced = self.job.has_begun() && !store.volumes[self.volume as usize].is_ram();
        self.is_awaited && !is_fenced && !matches!(self.job.operation, Operation::Read(_))
    }
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    pub(super) fn raise_barrier(&mut self, queue: QueueId) {
        let entries = self
            .cqs
            .iter()
            .map(|cq| cq.handle().entries())
            .max()
            .unwrap_or(0);
        let turns_behind = Some(entries / batch::FEWEST);
        self.barriers.push(Barrier {
            queue,
            turns_behind,
        });
    }

    /// `is_caught_up` says that this turn found no completion.
    #[cold]
    pub(super) fn watch_barriers(&mut self, is_caught_up: bool) {
        self.barriers.retain_mut(|barrier| {
            // The control core has heard that it stopped.
            let Some(queue) = self
                .queues
                .get(barrier.queue)
                .filter(|it| it.link.is_some())
            else {
                return false;
            };
            let mut ios = queue
                .commands
                .iter_mut()
                .flatten()
                .filter_map(|it| match &mut it.work {
                    Work::Io(io) => Some(io),
                    _ => None,
                });
            match barrier.turns_behind {
                Some(turns @ 1..) if !is_caught_up => barrier.turns_behind = Some(turns - 1),
                Some(_) => {
                    barrier.turns_behind = None;
                    ios.for_each(|io| io.is_awaited = true);
                }
                None if ios.any(|io| io.holds_barrier(&self.core.store)) => {}
                None => {
                    self.core.control.send(Event::Passed(barrier.queue));
                    return false;
                }
            }
            true
        });
    }
}
