//! The state that a queue's owner keeps, on whichever core that is.

use alloc::sync::Arc;

use crate::Namespace;
use crate::wire::{Response, Status};

/// What a successful Connect, and later feature changes, decide for one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The namespaces as an I/O queue's host may use them, by ascending id. While it is `None`,
    /// as on an admin queue, every command goes to the [`Target`](crate::Target).
    pub namespaces: Option<Arc<[Namespace]>>,
    /// Whom to charge for the queue: a small index that all I/O controllers of one host NQN share.
    /// It passes to another host only after all of this host's queues have closed.
    pub host: u32,
    /// Stands for the host's NQN on every path, and after it has connected again.
    pub host_name: u64,
    /// The number of entries that the host declared.
    pub entries: u16,
    /// Whether responses report the submission queue's head.
    pub flow_control: bool,
    /// Whether the host leaves the volatile write cache on.
    pub write_cache: bool,
    /// Whether the host understands a retry delay in a status.
    pub retry_delay: bool,
}

impl Binding {
    /// The [`host`](Self::host) of a queue that has yet to authenticate, and of every discovery
    /// controller: anyone can give any name there.
    pub const STRANGER: u32 = 0;
}

/// Builds the responses of one queue and tracks its head.
#[derive(Clone, Copy, Debug)]
pub struct Responder {
    queue_id: u16,
    head: u16,
    /// Zero while the head stands still: before Connect, and without flow control.
    entries: u16,
    retry_delay: bool,
}

impl Responder {
    const NO_FLOW_CONTROL: u16 = 0xffff;

    /// Starts on a queue that has not seen Connect.
    pub fn new(queue_id: u16) -> Self {
        Self {
            queue_id,
            head: 0,
            entries: 0,
            retry_delay: false,
        }
    }

    /// Applies `binding` to every later response.
    pub fn bind(&mut self, binding: &Binding) {
        self.retry_delay = binding.retry_delay;
        if binding.flow_control {
            self.entries = binding.entries;
        } else {
            self.head = Self::NO_FLOW_CONTROL;
        }
    }

    /// The next response to send.
    #[inline]
    pub fn respond(&mut self, command_id: u16, status: Status, result: u64) -> Response {
        if self.entries != 0 {
            self.head += 1;
            if self.head == self.entries {
                core::hint::cold_path();
                self.head = 0;
            }
        }
        let status = if self.retry_delay {
            status
        } else {
            status.without_delay()
        };
        Response {
            result: result.into(),
            sq_head: self.head.into(),
            sq_id: self.queue_id.into(),
            command_id: command_id.into(),
            status: (status.bits() << 1).into(),
        }
    }
}
