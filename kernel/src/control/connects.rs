//! Holds the Connect of each I/O queue until every poll group has caught up with its arrivals.
//!
//! A host that connects again may have given its old queues up, and will send their writes once
//! more. An old copy can be passed only once it has its claim, which it takes when it is polled.

use alloc::vec::Vec;
use core::mem;

use nvmf::QueueId;

use crate::message::TargetCommand;

/// One catch-up is under way at most. The Connects that come meanwhile share the next.
#[derive(Default)]
pub(super) struct HeldConnects {
    current: Option<Vec<TargetCommand>>,
    next: Vec<TargetCommand>,
}

impl HeldConnects {
    pub fn hold(&mut self, connect: TargetCommand) {
        self.next.push(connect);
    }

    /// Returns true if a catch-up must start now.
    #[inline]
    pub fn start(&mut self) -> bool {
        let is_due = !self.next.is_empty() && self.current.is_none();
        if is_due {
            self.current = Some(mem::take(&mut self.next));
        }
        is_due
    }

    /// The catch-up has ended, and these may go to the target.
    pub fn release(&mut self) -> Vec<TargetCommand> {
        self.current.take().unwrap_or_default()
    }

    pub fn forget(&mut self, id: QueueId) {
        for held in self.current.iter_mut().chain([&mut self.next]) {
            held.retain(|it| it.tag.queue != id);
        }
    }
}
