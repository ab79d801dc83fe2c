//! Starts the commands whose data has been fetched, a share of each queue's in a turn.
//!
//! A write to a RAM volume is a copy. Were all of a deep queue's made at once, other queues would
//! wait for them, and the host would get no reply to send more for.

use erdma::Machine;

use super::queue::{Command, Queue, Work};
use super::{Core, Worker};
use crate::drive::DriveQueue;

/// A queue's share ends with the command that reaches this.
const COPY_BYTES_PER_TURN: u32 = 64 << 10;

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    pub(super) fn take_fetched(&mut self, queue: &mut Queue<M>, slot: u16) {
        if queue.fetched.is_empty() {
            self.with_fetched.push(queue.id);
        }
        queue.fetched.push_back(slot);
    }

    fn start_share(&mut self, queue: &mut Queue<M>) {
        let mut copied = 0;
        while copied < COPY_BYTES_PER_TURN
            && let Some(slot) = queue.fetched.pop_front()
        {
            if let Some(Command {
                data,
                work: Work::Io(io),
                ..
            }) = queue.command(slot)
                && self.store.volumes[io.volume as usize].is_ram()
            {
                copied += data.length();
            }
            self.start(queue, slot);
        }
    }
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    #[inline(never)]
    pub(super) fn start_fetched(&mut self) {
        for place in (0..self.core.with_fetched.len()).rev() {
            if let Some(queue) = self.queues.get(self.core.with_fetched[place]) {
                self.core.start_share(queue);
                if !queue.fetched.is_empty() {
                    continue;
                }
            }
            self.core.with_fetched.swap_remove(place);
        }
    }
}
