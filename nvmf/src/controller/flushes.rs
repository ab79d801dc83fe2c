//! Flushes of a subsystem's drives. A host's requests that come while one of its flushes runs share
//! the next, so no host can pile them up.

use alloc::collections::{BTreeMap, BTreeSet};

use super::state::ControllerKey;
use super::{Action, FlushId, Target};
use crate::wire::Status;

/// One subsystem's flushes.
#[derive(Debug, Default)]
pub(super) struct Flushes {
    last_number: u64,
    /// By host name, the flush that runs and the next.
    by_host: BTreeMap<u64, (Flush, Option<Flush>)>,
}

#[derive(Debug)]
struct Flush {
    number: u64,
    waiters: BTreeSet<ControllerKey>,
}

impl Flushes {
    pub fn forget(&mut self, key: ControllerKey) {
        for (running, next) in self.by_host.values_mut() {
            running.waiters.remove(&key);
            next.iter_mut().for_each(|it| _ = it.waiters.remove(&key));
        }
    }
}

impl Target {
    /// The number of a flush that starts no earlier than now.
    pub(super) fn request_flush(&mut self, subsystem: usize, waiter: ControllerKey) -> u64 {
        let host_name = self.controller(waiter).host_name;
        let flushes = &mut self.served(subsystem).flushes;
        flushes.last_number += 1;
        let (number, waiters) = (flushes.last_number, BTreeSet::from([waiter]));
        let flush = Flush { number, waiters };
        if let Some((_, next)) = flushes.by_host.get_mut(&host_name) {
            let next = next.get_or_insert(flush);
            next.waiters.insert(waiter);
            return next.number;
        }
        self.start_flush(
            FlushId {
                subsystem,
                host_name,
            },
            flush,
        );
        number
    }

    fn start_flush(&mut self, id: FlushId, flush: Flush) {
        let served = self.served(id.subsystem);
        served.flushes.by_host.insert(id.host_name, (flush, None));
        let action = Action::Flush(id, served.view.clone());
        self.actions.push_back(action);
    }

    /// Reports how an [`Action::Flush`] ended.
    pub fn flushed(&mut self, id: FlushId, status: Status) {
        let served = self.subsystems.get_mut(&id.subsystem);
        let Some((ended, next)) = served.and_then(|it| it.flushes.by_host.remove(&id.host_name))
        else {
            return;
        };
        for key in ended.waiters {
            if let Some(controller) = self.controllers.get_mut(&key) {
                controller.flushed(ended.number, status, &mut self.actions);
            }
        }
        if let Some(next) = next {
            self.start_flush(id, next);
        }
    }
}
