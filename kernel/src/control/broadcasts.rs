//! Tasks that the control core gives to every poll group for I/O, and the count of their answers.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use erdma::Machine;
use nvmf::wire::Status;

use super::Dispatcher;
use crate::message::{Message, Task};
use crate::tasks::Tasks;

/// Who waits for a broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiter {
    TargetFlush(nvmf::FlushId),
    /// [`nvmf::Action::Settle`], with its ticket.
    TargetSettle(u64),
    /// The Connects of I/O queues.
    Connects,
    /// The admin queues, which must not tell a host of a change before its I/O queues have it.
    AdminQueues,
    Change,
    PowerOff,
}

struct Broadcast {
    waiter: Waiter,
    unanswered: usize,
    status: Status,
}

#[derive(Default)]
pub(super) struct Broadcasts {
    /// Each task has a ticket of its own, which leads to the first of its broadcast.
    tasks: BTreeMap<u32, (u32, usize)>,
    by_first_ticket: BTreeMap<u32, Broadcast>,
    last_ticket: u32,
    /// How many are for [`Waiter::AdminQueues`].
    admin_holds: usize,
}

impl Broadcasts {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    #[inline]
    pub fn holds_admin_queues(&self) -> bool {
        self.admin_holds > 0
    }

    /// A ticket that no task under way has.
    pub fn new_ticket(&mut self) -> u32 {
        self.last_ticket = (self.last_ticket + 1) % Tasks::TICKETS;
        self.last_ticket
    }

    /// Every group takes its earlier messages first, so even a broadcast of no tasks shows that.
    pub fn start<M: Machine>(
        &mut self,
        waiter: Waiter,
        tasks: impl IntoIterator<Item = Task>,
        dispatcher: &mut Dispatcher<M>,
    ) {
        let (mut tasks, groups) = (Vec::from_iter(tasks), dispatcher.io_groups().len());
        if tasks.is_empty() {
            tasks.push(Task::Sync);
        }
        self.admin_holds += usize::from(waiter == Waiter::AdminQueues);
        let first = (self.last_ticket + 1) % Tasks::TICKETS;
        let (unanswered, status) = (tasks.len(), Status::SUCCESS);
        self.by_first_ticket.insert(
            first,
            Broadcast {
                waiter,
                unanswered,
                status,
            },
        );
        for task in tasks {
            let ticket = self.new_ticket();
            self.tasks.insert(ticket, (first, groups));
            (0..groups).for_each(|group| dispatcher.send(group, Message::Task(ticket, task)));
        }
    }

    /// Takes one group's answer. After a broadcast's last, gives its waiter and any failure.
    pub fn answer(&mut self, ticket: u32, status: Status) -> Option<(Waiter, Status)> {
        let (first, groups) = self.tasks.get_mut(&ticket)?;
        let (first, broadcast) = (*first, self.by_first_ticket.get_mut(first)?);
        if status != Status::SUCCESS {
            broadcast.status = status;
        }
        *groups -= 1;
        if *groups == 0 {
            self.tasks.remove(&ticket);
            broadcast.unanswered -= 1;
        }
        let has_ended = broadcast.unanswered == 0;
        let ended = has_ended.then(|| self.by_first_ticket.remove(&first))??;
        self.admin_holds -= usize::from(ended.waiter == Waiter::AdminQueues);
        Some((ended.waiter, ended.status))
    }
}
