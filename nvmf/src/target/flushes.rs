//! Flushes of a subsystem's drives. Requests that come while one runs share the next, so no host
//! can pile them up.

use super::{Action, Target};
use crate::wire::Status;

/// One subsystem's flushes, which are numbered from 1.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Flushes {
    finished: u64,
    /// At most two more than `finished`: the one that runs, and the next.
    wanted: u64,
}

impl Target {
    /// The number of a flush that starts no earlier than now.
    pub(super) fn request_flush(&mut self, subsystem: usize) -> u64 {
        let flushes = &mut self.flushes[subsystem];
        let is_idle = flushes.wanted == flushes.finished;
        flushes.wanted = flushes.finished + if is_idle { 1 } else { 2 };
        if is_idle {
            self.actions
                .push_back(Action::Flush(subsystem, self.namespaces(subsystem)));
        }
        self.flushes[subsystem].wanted
    }

    /// Reports how an [`Action::Flush`] ended.
    pub fn flushed(&mut self, subsystem: usize, status: Status) {
        let flushes = &mut self.flushes[subsystem];
        flushes.finished += 1;
        for controller in self
            .controllers
            .values_mut()
            .filter(|c| c.subsystem == Some(subsystem))
        {
            controller.flushed(flushes.finished, status, &mut self.actions);
        }
        if flushes.wanted > flushes.finished {
            self.actions
                .push_back(Action::Flush(subsystem, self.namespaces(subsystem)));
        }
    }
}
