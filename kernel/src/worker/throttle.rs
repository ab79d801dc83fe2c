//! Holds commands back to their namespace's limits, before they take any buffer.
//!
//! A core books only its oldest command on a volume. So cores take turns, and a host that leaves
//! with a full queue leaves no debt.

use erdma::Machine;

use super::queue::{Command, Pairing, Queue, Work};
use super::{Core, Worker};
use crate::drive::DriveQueue;

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    /// Moves a stored command on, once its volume's limits allow.
    #[inline]
    pub(super) fn seek_allowance(&mut self, queue: &mut Queue<M>, slot: u16) {
        let limited = queue.io(slot).map(|io| io.volume);
        let limited = limited.filter(|&index| self.store.volumes[index as usize].limit.is_some());
        let Some(index) = limited else {
            return self.seek_buffers(queue, slot);
        };
        let volume = &mut self.store.volumes[index as usize];
        if volume.throttled.is_empty() && !self.throttling.contains(&index) {
            self.throttling.push(index);
        }
        volume.throttled.push_back(queue.tag(slot));
    }
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    #[inline(never)]
    pub(super) fn release_throttled(&mut self) {
        for place in (0..self.core.throttling.len()).rev() {
            if self.release_due(self.core.throttling[place]) {
                self.core.throttling.swap_remove(place);
            }
        }
    }

    /// Returns whether none is left.
    fn release_due(&mut self, index: u32) -> bool {
        let now = self.core.now;
        loop {
            let volume = &mut self.core.store.volumes[index as usize];
            let Some(&tag) = volume.throttled.front() else {
                return true;
            };
            let Some(queue) = self.queues.get(tag.queue) else {
                volume.throttled.pop_front();
                continue;
            };
            if let Some(Command {
                data,
                work: Work::Io(io),
                ..
            }) = queue.command(tag.slot)
                && io.refusal.is_none()
            {
                // The halves of a pair must queue for buffers together.
                let is_second_half = matches!(io.pairing, Pairing::Write { .. });
                if now < volume.book_oldest(data.length(), now) && !is_second_half {
                    return false;
                }
            }
            volume.pop_oldest();
            self.core.seek_buffers(queue, tag.slot);
        }
    }
}
