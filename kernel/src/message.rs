//! What the control core and the poll groups say to each other.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::any::Any;

use dma::{Buffer, Slots};
use erdma::Machine;
use nvmf::io::Extent;
use nvmf::wire::{Command, Status};
use nvmf::{Binding, Failure, Outcome, QueueId, QueuePlan};

use crate::bdev::{LabelIo, VolumeSpec};
use crate::transport::{AnyConnection, TransportEvent, TransportMessage};

/// Names a request while it is in the appliance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag {
    pub queue: QueueId,
    /// The receive buffer that it arrived in, and holds until its response.
    pub slot: u16,
}

impl Tag {
    const SLOT_BITS: u32 = 8;

    /// As a drive hands it back. The top byte is zero.
    #[inline]
    pub fn encode(self) -> u32 {
        u32::from(self.queue.0) << Self::SLOT_BITS | u32::from(self.slot)
    }

    #[inline]
    pub fn decode(bits: u32) -> Self {
        let queue = QueueId((bits >> Self::SLOT_BITS) as u16);
        Self {
            queue,
            slot: u16::from(bits as u8),
        }
    }
}

const _: () = assert!(nvmf::MAX_QUEUE_DEPTH <= 1 << Tag::SLOT_BITS);

/// A connection that is ready for its first command.
pub(crate) struct NewQueue<M: Machine> {
    pub plan: QueuePlan,
    pub connection: AnyConnection<M>,
    pub slots: Slots<M>,
}

/// From the control core to a poll group, which takes them in order.
pub(crate) enum Message<M: Machine> {
    /// Answered by [`Event::Opened`].
    Open(QueueId, Box<NewQueue<M>>),
    Queue(QueueId, QueueMessage),
    /// Start nothing more on the queue. Answered by [`Event::Stopped`].
    Stop(QueueId),
    /// The transport has let go of the stopped queue, and of these buffers. Answered by
    /// [`Event::Closed`].
    Release(QueueId, Vec<Buffer>),
    /// Replace what backs the volume, or make it vacant.
    SetVolume(u32, Option<Box<VolumeSpec<M>>>),
    /// Poll the drive at this index from now on, even if no volume is on it.
    PollDrive(u32),
    /// Answered by [`Event::TaskDone`] with the same ticket.
    Task(u32, Task),
    /// Answered by [`Event::LabelIoDone`] with the same ticket.
    LabelIo(u32, Box<LabelIo>),
    /// The group's [`DriveChannel`](crate::bdev::DriveChannel) to a drive that has been plugged in.
    AddDrive(Box<dyn Any + Send>),
    Transport(TransportMessage<M>),
}

/// A message that lapses if its queue has stopped.
pub(crate) enum QueueMessage {
    Bind(Binding),
    /// Answer the command in this slot.
    Respond(u16, Outcome),
    /// Drop the command in this slot without a response.
    Forget(u16),
    /// Answered by [`Event::Aborted`].
    Abort {
        command_id: u16,
        ticket: u64,
    },
}

/// Something that the control core waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    /// Nothing. Its answer shows that earlier messages have taken effect.
    Sync,
    /// Take in every capsule that has arrived, and report every connection that has ended.
    CatchUp,
    /// Give back the memory of the volumes that have shrunk or gone.
    Unmap,
    /// Let the I/Os end that this volume's device holds now. Others go on meanwhile.
    Quiesce(u32),
    /// Make this volume's writes durable. It fails if the host has lost writes, or without one, if
    /// any host has.
    Flush(u32, Option<u64>),
    /// Make these blocks of the volume zero.
    Zero(u32, Extent),
}

/// From a poll group to the control core.
pub(crate) enum Event<M: Machine> {
    /// The group is ready for the queue's first command.
    Opened(QueueId),
    Command(TargetCommand),
    Failed(QueueId, Failure),
    /// Reads and writes of the host with this name.
    Moved(u64, [crate::qpair::Moved; 2]),
    /// Whether the command was aborted.
    Aborted(u64, bool),
    /// The queue has stopped, as ordered or after a fault, and its connection is to be closed.
    Stopped(QueueId, Box<AnyConnection<M>>),
    /// The queue is being stopped, because it sits on buffers that another host waits for.
    Stalled(QueueId),
    /// Neither the group nor any drive holds anything of the queue.
    Closed(QueueId),
    TaskDone(u32, Status),
    /// With the bytes, unless the drive has failed.
    LabelIoDone(u32, Option<Vec<u8>>),
    Transport(TransportEvent),
}

/// A command for [`nvmf::Target::submit`].
pub(crate) struct TargetCommand {
    pub tag: Tag,
    pub command: Command,
    pub length: u32,
    pub data: Vec<u8>,
}
