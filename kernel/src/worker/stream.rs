//! Takes the news of a TCP connection, which for RDMA the adapter's completions bring.

use erdma::Machine;
use nvmf::wire::{Data, Status};

use super::Core;
use super::queue::{Command, Queue};
use crate::drive::DriveQueue;
use crate::link::Link;
use crate::tcp::News;

/// For data that does not match its digest. The host sends the command again.
const DAMAGED: Status = Status::TRANSIENT_TRANSPORT_ERROR;

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    pub(super) fn take_news(&mut self, queue: &mut Queue<M>, news: News) {
        let Some(Link::Tcp(link)) = &mut queue.link else {
            return;
        };
        match news {
            News::Arrived {
                slot,
                data_bytes,
                is_intact: true,
            } => self.take_capsule(queue, slot, data_bytes),
            News::Arrived { slot, .. } => {
                self.fail_first_half(queue);
                let id = queue.inbox.command(slot).id.get();
                let command = Command::io(id, Data::None, Err(DAMAGED), self.pulse.stamp());
                self.admit(queue, slot, command);
            }
            News::Fetched { slot, is_intact } => {
                link.complete_fetch(slot);
                if let Some(command) = queue.command(slot).filter(|_| !is_intact) {
                    command.work.refuse(DAMAGED);
                }
                self.take_sent(queue, 0, Some(slot));
            }
            News::Sent(replies) => {
                let leases = link.complete_replies(replies);
                self.take_sent(queue, leases, None);
            }
        }
    }
}
