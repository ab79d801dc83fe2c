//! What a target gives back to its owner.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::QueueId;
use crate::wire::Status;
use crate::{Binding, Namespace};

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The status of the response.
    pub status: Status,
    /// The result of the response.
    pub result: u64,
    /// What to send first. Unless it is empty, zeroes follow it to the length that the SGL
    /// describes.
    pub data: Vec<u8>,
}

impl Outcome {
    pub(super) fn result(result: u64) -> Self {
        Self {
            status: Status::SUCCESS,
            result,
            data: Vec::new(),
        }
    }

    pub(super) fn data(data: Vec<u8>) -> Self {
        Self {
            data,
            ..Self::result(0)
        }
    }
}

impl From<Status> for Outcome {
    fn from(status: Status) -> Self {
        Self {
            status,
            ..Self::result(0)
        }
    }
}

/// Names a flush. Each host has its own, since it must fail only if that host has lost writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlushId {
    pub(super) subsystem: usize,
    /// See [`Binding::host_name`].
    pub host_name: u64,
}

/// What a [`Target`](crate::Target) asks of its owner. Actions on one queue must take effect in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Complete the command that was submitted with this tag.
    Respond(QueueId, u16, Outcome),
    /// Drop the command that was submitted with this tag, without a response.
    Forget(QueueId, u16),
    /// Apply these settings to the queue's later commands.
    Bind(QueueId, Binding),
    /// End a command of an I/O queue with Command Abort Requested, if that is still possible. Then
    /// call [`aborted`](crate::Target::aborted) with the ticket, unless the queue closes first.
    Abort {
        /// The queue that the host sent the command on.
        queue: QueueId,
        /// The host's identifier for the command (CID).
        command_id: u16,
        /// Names this request.
        ticket: u64,
    },
    /// End the connection, then call [`queue_closed`](crate::Target::queue_closed).
    Close(QueueId),
    /// Once earlier actions have taken effect on every queue, make the acknowledged writes of
    /// these namespaces durable, then call [`flushed`](crate::Target::flushed). No other flush
    /// with that id is under way.
    Flush(FlushId, Arc<[Namespace]>),
    /// Once earlier actions have taken effect on every queue, and every command that had started
    /// on this volume by then has ended, call [`settled`](crate::Target::settled) with the ticket.
    Settle(u32, u64),
}
