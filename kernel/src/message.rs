//! What the control core and the workers say to each other.

use alloc::boxed::Box;
use alloc::vec::Vec;

use erdma::{Cq, FastRegion, Machine};
use nvmf::wire::{Command, Status};
use nvmf::{Binding, Failure, Outcome, QueueId};

use crate::inbox::Inbox;
use crate::link::Link;
use crate::storage::Setting;
use crate::tcp;

/// Names a command while it is in the appliance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag {
    pub queue: QueueId,
    /// The receive buffer that it arrived in, and holds until its response.
    pub slot: u16,
}

/// Who waits for a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FlushFor {
    /// The target, which knows it by this number.
    Target(usize),
    Change,
    PowerOff,
}

/// From the control core to a worker.
pub(crate) enum Order<M: Machine> {
    AddCq(Box<Cq<M>>),
    /// No queue uses the completion queue with this number any more.
    DropCq(u32),
    /// Answered by [`Event::Opened`].
    Open(QueueId, Box<(Link<M>, Inbox)>),
    Queue(QueueId, QueueOrder),
    /// Post nothing more on the queue. Answered by [`Event::Stopped`].
    Stop(QueueId),
    /// The transport has let go of the stopped queue. Answered by [`Event::Closed`].
    Release(QueueId),
    /// Replace what backs the volume. If that has fewer blocks, its waiting commands fail.
    SetVolume(u32, Box<Setting>),
    /// Answered by [`Event::Synchronised`], which shows that earlier orders have taken effect.
    Synchronise,
    /// Start no command on the volume. Answered by [`Event::Drained`].
    Pause(u32),
    /// Run this fused pair on its paused volume. Answered by [`Event::Unlock`].
    Grant(u32, Tag),
    Resume(u32),
    /// Flush the volume. Answered by [`Event::Flushed`].
    Flush(u32, FlushFor),
}

/// An order that lapses if its queue has stopped.
pub(crate) enum QueueOrder {
    AddKeys(Vec<FastRegion>),
    Bind(Binding),
    /// Answer the command in this slot.
    Respond(u16, Outcome),
    /// Drop the command in this slot without a response.
    Forget(u16),
    /// Answered by [`Event::Passed`].
    Barrier,
    Stream(tcp::News),
}

/// From a worker to the control core.
pub(crate) enum Event<M: Machine> {
    /// The worker is ready for the queue's first command.
    Opened(QueueId),
    /// A command for [`nvmf::Target::submit`].
    Command {
        tag: Tag,
        command: Command,
        length: u32,
        data: Vec<u8>,
    },
    Failed(QueueId, Failure),
    Stream(QueueId, tcp::Work),
    /// A command waits for a key.
    WantKeys(QueueId),
    /// The queue has stopped, as ordered or after a fault, and its link is to be destroyed.
    Stopped(QueueId, Box<Link<M>>),
    /// Neither the worker nor any drive holds anything of the queue.
    Closed(QueueId),
    /// A fused pair has its data, and needs the volume to itself.
    WantLock(u32, Tag),
    /// Every write that had reached the queue before its barrier has ended.
    Passed(QueueId),
    Synchronised,
    Drained(u32),
    Unlock(u32),
    Flushed(FlushFor, Status),
}
