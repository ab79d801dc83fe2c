//! Event queues: asynchronous errors, and news of completions for kernels that take interrupts.

use crate::abi::command::{CommonOpcode, EqCommand, EqType};
use crate::abi::completion::{Aeqe, AsyncType, Ceqe};
use crate::abi::doorbell::{self, EqDoorbell};
use crate::doorbell::Doorbell;
use crate::lifecycle::{Command, Context, Held};
use crate::memory::mtt::halves;
use crate::memory::ring::{EqeInbox, Ring};
use crate::{Machine, Result};
use alloc::{boxed::Box, sync::Arc};

/// The entries in the asynchronous queue and in each completion event queue, as in Linux.
pub(crate) const EVENT_DEPTH: usize = 4096;

/// Something that happened on the adapter, outside any completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A QP has failed. Move it to [`QpState::Error`](crate::QpState::Error) to flush it.
    #[non_exhaustive]
    QpError {
        /// The QP's number. The QP may be gone by now.
        qp_number: u32,
        /// What kind of failure it was.
        kind: QpErrorKind,
    },
    /// A CQ has failed, and may have lost completions.
    #[non_exhaustive]
    CqError {
        /// The CQ's number.
        cq_number: u32,
    },
    /// The adapter has failed: a command was never answered, or its status says that it has
    /// stopped. It comes once. Only closing and reopening the device helps.
    Unresponsive,
    /// The link has come up, as [`Device::set_link`](crate::Device::set_link) was told.
    LinkUp,
    /// The link has gone down.
    LinkDown,
}

/// Why the adapter gave up on a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpErrorKind {
    /// The QP cannot go on.
    Fatal,
    /// A request was invalid.
    Request,
    /// The peer tried an access that it has no right to.
    Access,
    /// Anything else.
    Other,
}

impl Event {
    pub(super) fn decode(words: [u64; 2]) -> Self {
        let Aeqe { header, number, .. } = zerocopy::transmute!(words);
        let kind = match AsyncType::from_code(header.kind()) {
            Some(AsyncType::Cq) => return Self::CqError { cq_number: number },
            Some(AsyncType::QpFatal) => QpErrorKind::Fatal,
            Some(AsyncType::QpRequest) => QpErrorKind::Request,
            Some(AsyncType::QpAccess) => QpErrorKind::Access,
            Some(AsyncType::Other) | None => QpErrorKind::Other,
        };
        Self::QpError {
            qp_number: number,
            kind,
        }
    }
}

/// An event ring of any kind. It reports its index when drained, and once a lap.
pub(super) struct EventRing<M> {
    inbox: EqeInbox,
    doorbell: Doorbell<M>,
    rearm: bool,
}

impl<M: Machine> EventRing<M> {
    pub fn new(machine: &M, context: &Arc<Context>, offset: usize, depth: usize) -> Result<Self> {
        Ok(Self {
            inbox: EqeInbox::new(Ring::contiguous(machine, depth)?),
            doorbell: Doorbell::new(machine, context, offset)?,
            rearm: false,
        })
    }

    /// Sets whether each report also asks for the next interrupt.
    pub fn rearming(self, rearm: bool) -> Self {
        Self { rearm, ..self }
    }

    pub fn bus(&self) -> u64 {
        self.inbox.ring.bus()
    }

    pub fn depth(&self) -> usize {
        self.inbox.ring.depth()
    }

    pub fn record(&self) -> u64 {
        self.doorbell.record.bus()
    }

    /// All that the adapter touches for this ring.
    pub fn memory(&self) -> Held {
        Box::new((self.inbox.ring.backing(), self.doorbell.record.clone()))
    }

    pub fn pop(&mut self) -> Option<[u64; 2]> {
        let entry = self.inbox.pop()?;
        if self.inbox.is_empty() || self.inbox.at_lap_start() {
            let value = EqDoorbell::new().with_consumer(self.inbox.consumer());
            self.doorbell.ring(value.with_arm(self.rearm).into_bits());
        }
        Some(entry)
    }
}

/// Names the armed CQs that have a completion. Queue `n` interrupts on MSI-X vector `n`.
///
/// It takes no lock, so it can be polled in the interrupt handler.
///
/// ```
/// # use erdma::{Cq, EventQueue, Machine, Notify};
/// fn on_interrupt<M: Machine>(events: &mut EventQueue<M>, cq: &mut Cq<M>) {
///     while let Some(cq_number) = events.poll() {
///         if cq_number == cq.number() {
///             cq.acknowledge_event();
///             cq.arm(Notify::Next);
///         }
///     }
/// }
/// ```
pub struct EventQueue<M> {
    pub(super) ring: EventRing<M>,
    number: u8,
}

impl<M: Machine> EventQueue<M> {
    pub(super) fn new(machine: &M, context: &Arc<Context>, number: u8) -> Result<Self> {
        let offset = doorbell::EQ + usize::from(number) * doorbell::EQ_STRIDE;
        let ring = EventRing::new(machine, context, offset, EVENT_DEPTH)?.rearming(true);
        Ok(Self { ring, number })
    }

    pub(super) fn create_command(&self) -> Command {
        let (record_low, record_high) = halves(self.ring.record());
        let body = EqCommand {
            ring: self.ring.bus(),
            vector: self.number,
            eqn: self.number,
            log_depth: self.ring.inbox.ring.log_depth(),
            kind: EqType::Completion as u8,
            record_low,
            record_high,
            reserved: 0,
        };
        Command::common(CommonOpcode::CreateEq, body)
    }

    /// The queue's number, which is also its MSI-X vector.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// The number of the next CQ that fired. Taking the last one asks for the next interrupt.
    pub fn poll(&mut self) -> Option<u32> {
        let entry: Ceqe = zerocopy::transmute!(self.ring.pop()?);
        Some(entry.header.cqn())
    }
}
