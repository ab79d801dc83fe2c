//! One connection's commands, as its worker holds them.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::{Machine, Memory};
use nvmf::io::{Extent, FusedHalf};
use nvmf::wire::{Data, Status};
use nvmf::{Namespace, QueueId, Responder};

use super::hoarding::Standstill;
use super::pulse::Stamp;
use crate::buffers::Lease;
use crate::inbox::Inbox;
use crate::link::Link;
use crate::message::Tag;
use crate::storage::Job;

/// A command that could not be answered the moment it arrived.
pub(super) struct Command {
    pub id: u16,
    pub data: Data,
    /// Pool pages: first those for keyed data, then those for scratch.
    pub lease: Option<Lease>,
    pub work: Work,
}

pub(super) enum Work {
    /// The control core executes it.
    Control,
    Io(Io),
    Reply(Reply),
}

pub(super) struct Io {
    pub volume: u32,
    pub job: Job,
    pub arrived: Stamp,
    pub pairing: Pairing,
    /// Set when a change has overtaken it. It then ends so, and touches no more blocks.
    pub refusal: Option<Status>,
    /// Whether a barrier waits for it.
    pub is_awaited: bool,
}

/// An I/O command's part in a fused pair, with the slot of the other half.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pairing {
    Alone,
    /// `lacking_data` counts the halves whose data has not arrived.
    Compare {
        write: u16,
        lacking_data: u8,
    },
    Write {
        compare: u16,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Reply {
    pub status: Status,
    pub result: u64,
    pub payload: Payload,
}

/// What goes to the host's memory ahead of the response.
#[derive(Clone, Copy)]
pub(super) enum Payload {
    None,
    /// The command's pool pages.
    Lease,
    /// Blocks that a RAM volume lends.
    Lent {
        volume: u32,
        extent: Extent,
    },
}

impl From<Status> for Reply {
    fn from(status: Status) -> Self {
        Self {
            status,
            result: 0,
            payload: Payload::None,
        }
    }
}

/// The pages that a reply is sent from.
pub(super) enum Held {
    Lease(Lease),
    /// That of the record with this number.
    Reading(u32),
}

/// The first half of a fused pair, until the next command arrives.
pub(super) struct FirstHalf {
    pub slot: u16,
    pub half: FusedHalf,
    pub deadline: Duration,
}

pub(super) struct Queue<M: Machine> {
    pub id: QueueId,
    /// `None` once the queue has stopped.
    pub link: Option<Link<M>>,
    pub inbox: Inbox,
    pub responder: Responder,
    /// `Some` on an I/O queue that has seen Connect.
    pub namespaces: Option<Arc<[Namespace]>>,
    pub write_cache: bool,
    /// By slot.
    pub commands: Box<[Option<Command>]>,
    pub first_half: Option<FirstHalf>,
    /// The slots that wait for a key or for ring space to fetch their data.
    pub awaiting_fetch: VecDeque<u16>,
    /// The slots whose data has been fetched, and that wait for their turn.
    pub fetched: VecDeque<u16>,
    /// The slots that wait for ring space to send their reply.
    pub awaiting_reply: VecDeque<u16>,
    /// The pages of answered commands that the transport may still be reading, oldest first.
    pub sending: VecDeque<Held>,
    /// Memory that RAM volumes have given up, until the sends before each mark have completed.
    pub lent: Vec<(u64, Arc<Memory>)>,
    pub standstill: Option<Standstill>,
    /// How many commands a volume is working on. Their memory must stay.
    pub running: u16,
    /// Whether the queue is on the worker's list of those to transmit for.
    pub touched: bool,
}

impl<M: Machine> Queue<M> {
    pub fn new(id: QueueId, link: Link<M>, inbox: Inbox) -> Self {
        let depth = usize::from(link.plan().depth);
        Self {
            id,
            responder: Responder::new(link.plan().queue_id),
            link: Some(link),
            inbox,
            namespaces: None,
            write_cache: true,
            commands: (0..depth).map(|_| None).collect(),
            first_half: None,
            awaiting_fetch: VecDeque::with_capacity(depth),
            fetched: VecDeque::with_capacity(depth),
            awaiting_reply: VecDeque::with_capacity(depth),
            sending: VecDeque::with_capacity(depth),
            lent: Vec::new(),
            standstill: None,
            running: 0,
            touched: false,
        }
    }

    #[inline]
    pub fn tag(&self, slot: u16) -> Tag {
        Tag {
            queue: self.id,
            slot,
        }
    }

    #[inline]
    pub fn command(&mut self, slot: u16) -> Option<&mut Command> {
        self.commands.get_mut(usize::from(slot))?.as_mut()
    }

    #[inline]
    pub fn io(&mut self, slot: u16) -> Option<&mut Io> {
        match &mut self.command(slot)?.work {
            Work::Io(io) => Some(io),
            _ => None,
        }
    }
}
