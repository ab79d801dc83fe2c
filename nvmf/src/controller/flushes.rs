//! Flushes of a subsystem's drives. Requests that come while one runs share the next, so no host
//! can pile them up.

use alloc::collections::BTreeSet;

use super::state::ControllerKey;
use super::{Action, Target};
use crate::wire::Status;

/// One subsystem's flushes, which are numbered from 1.
#[derive(Debug, Default)]
pub(super) struct Flushes {
    finished: u64,
    /// At most two more than `finished`: the one that runs, and the next.
    wanted: u64,
    /// The controllers that wait, with the number of their flush.
    waiters: BTreeSet<(u64, ControllerKey)>,
}

impl Flushes {
    pub fn forget(&mut self, key: ControllerKey) {
        for number in self.finished..=self.wanted {
            self.waiters.remove(&(number, key));
        }
    }
}

impl Target {
    /// The number of a flush that starts no earlier than now.
    pub(super) fn request_flush(&mut self, subsystem: usize, waiter: ControllerKey) -> u64 {
        let flushes = &mut self.served(subsystem).flushes;
        let is_idle = flushes.wanted == flushes.finished;
        flushes.wanted = flushes.finished + if is_idle { 1 } else { 2 };
        let number = flushes.wanted;
        flushes.waiters.insert((number, waiter));
        if is_idle {
            self.start_flush(subsystem);
        }
        number
    }

    fn start_flush(&mut self, subsystem: usize) {
        let namespaces = self.served(subsystem).view.clone();
        self.actions.push_back(Action::Flush(subsystem, namespaces));
    }

    /// Reports how an [`Action::Flush`] ended.
    pub fn flushed(&mut self, subsystem: usize, status: Status) {
        let Some(served) = self.subsystems.get_mut(&subsystem) else {
            return;
        };
        let flushes = &mut served.flushes;
        flushes.finished += 1;
        while let Some(&(number, key)) = flushes.waiters.first()
            && number == flushes.finished
        {
            flushes.waiters.pop_first();
            if let Some(controller) = self.controllers.get_mut(&key) {
                controller.flushed(number, status, &mut self.actions);
            }
        }
        if flushes.wanted > flushes.finished {
            self.start_flush(subsystem);
        }
    }
}
