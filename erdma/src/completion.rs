//! What the adapter reports when a work request ends.

use crate::abi::completion::{Cqe, CqeHeader, QueueType, Syndrome};
use crate::abi::work::Opcode;
use crate::cq::Position;
use core::fmt;

/// One of a QP's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Where every [`Request`](crate::Request) goes.
    Send,
    /// Where receive buffers go.
    Receive,
}

/// The kind of work that completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A send of any kind.
    Send,
    /// A write, with or without an immediate.
    Write,
    /// A read, with or without invalidation.
    Read,
    /// A compare-and-swap.
    CompareAndSwap,
    /// A fetch-and-add.
    FetchAndAdd,
    /// A fast registration.
    Register,
    /// A local invalidation.
    Invalidate,
    /// The peer's send filled a receive buffer.
    Receive,
    /// The peer's write with immediate used up a receive, and left its buffer alone.
    ReceiveWrite,
    /// An opcode that the driver does not know.
    Unknown,
}

/// Why a work request failed. After any of these the QP stops, and flushes the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The QP stopped before the request could run.
    Flushed,
    /// The peer did not answer.
    RetriesExceeded,
    /// The adapter found the request malformed.
    BadRequest,
    /// More than [`MAX_OUTSTANDING_READS`](crate::MAX_OUTSTANDING_READS) reads were outstanding.
    TooManyReads,
    /// A key names no valid region.
    BadKey,
    /// A range leaves its region.
    OutOfBounds,
    /// The region does not allow the access.
    NoRight,
    /// The region is in another protection domain.
    WrongPd,
    /// A range wraps around the address space.
    AddressWrap,
    /// Anything else, such as an access that the peer refused.
    General,
}

impl Fault {
    fn decode(syndrome: u8) -> Self {
        use Syndrome::*;
        match Syndrome::from_code(syndrome) {
            Some(Flushed) => Self::Flushed,
            Some(RetriesExceeded) => Self::RetriesExceeded,
            Some(SendBadWqe | ReceiveBadWqe) => Self::BadRequest,
            Some(SendOrdExceeded) => Self::TooManyReads,
            Some(SendBadStag | ReceiveBadStag) => Self::BadKey,
            Some(SendOutOfBounds | ReceiveOutOfBounds) => Self::OutOfBounds,
            Some(SendNoRight | ReceiveNoRight) => Self::NoRight,
            Some(SendWrongPd | ReceiveWrongPd) => Self::WrongPd,
            Some(SendAddressWrap | ReceiveAddressWrap) => Self::AddressWrap,
            Some(General | Success) | None => Self::General,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Flushed => "flushed",
            Self::RetriesExceeded => "the peer did not answer",
            Self::BadRequest => "malformed request",
            Self::TooManyReads => "too many reads outstanding",
            Self::BadKey => "bad key",
            Self::OutOfBounds => "outside its region",
            Self::NoRight => "the region does not allow it",
            Self::WrongPd => "wrong protection domain",
            Self::AddressWrap => "the address wraps",
            Self::General => "general error",
        })
    }
}

impl core::error::Error for Fault {}

/// Where a datagram came from. Its address is in the first 40 bytes of the receive buffer: an IPv6
/// header, or else an IPv4 header in the last 20 of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sender {
    /// The number of the QP that sent it.
    pub qp_number: u32,
    /// Which of the two headers it has.
    pub is_ipv6: bool,
}

/// An entry taken from a CQ.
///
/// It is the adapter's claim. [`Qp::complete`](crate::Qp::complete) checks it against the work
/// that is outstanding, so act on it only after that has passed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Completion {
    header: CqeHeader,
    pub(crate) index: u16,
    qp_number: u32,
    /// Where its CQ stood once it had been taken. Indexes and QP numbers repeat, and this does not.
    pub(crate) position: Position,
    immediate: [u8; 4],
    length: u32,
}

impl Completion {
    #[inline]
    pub(crate) fn decode(cqe: Cqe, position: Position) -> Self {
        Self {
            header: CqeHeader::from_bits(cqe.header.get()),
            index: cqe.index.get() as u16,
            qp_number: cqe.qpn.get(),
            position,
            immediate: cqe.immediate,
            length: cqe.length.get(),
        }
    }

    /// The number of the QP that the work was posted on.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.qp_number
    }

    /// The queue that the work was posted on.
    #[inline]
    pub fn queue(&self) -> Queue {
        match self.queue_type() {
            Some(QueueType::Receive) => Queue::Receive,
            _ => Queue::Send,
        }
    }

    #[inline]
    pub(crate) fn queue_type(&self) -> Option<QueueType> {
        QueueType::from_code(self.header.queue_type())
    }

    /// Whether the work succeeded. If not, only the QP and the queue mean anything.
    #[inline]
    pub fn status(&self) -> Result<(), Fault> {
        match self.header.syndrome() {
            0 => Ok(()),
            syndrome => Err(Fault::decode(syndrome)),
        }
    }

    /// The kind of work.
    #[inline]
    pub fn operation(&self) -> Operation {
        use Opcode::*;
        match self.opcode() {
            Some(Send | SendWithImmediate | SendWithInvalidate) => Operation::Send,
            Some(Write | WriteWithImmediate) => Operation::Write,
            Some(Read | ReadWithInvalidate) => Operation::Read,
            Some(CompareAndSwap) => Operation::CompareAndSwap,
            Some(FetchAndAdd) => Operation::FetchAndAdd,
            Some(RegisterMr) => Operation::Register,
            Some(LocalInvalidate) => Operation::Invalidate,
            Some(Receive | ReceiveWithImmediate | ReceiveWithInvalidate) => Operation::Receive,
            Some(ReceiveWriteWithImmediate) => Operation::ReceiveWrite,
            None => Operation::Unknown,
        }
    }

    /// The bytes that a receive took in.
    #[inline]
    pub fn length(&self) -> u32 {
        self.length
    }

    /// The immediate value that came with a receive.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        use Opcode::{ReceiveWithImmediate, ReceiveWriteWithImmediate};
        let present = matches!(
            self.opcode()?,
            ReceiveWithImmediate | ReceiveWriteWithImmediate
        );
        present.then(|| u32::from_le_bytes(self.immediate))
    }

    /// The key that the peer's send invalidated.
    #[inline]
    pub fn invalidated_key(&self) -> Option<u32> {
        let present = self.opcode()? == Opcode::ReceiveWithInvalidate;
        present.then(|| u32::from_be_bytes(self.immediate))
    }

    #[inline]
    fn opcode(&self) -> Option<Opcode> {
        Opcode::from_code(self.header.opcode())
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("qp_number", &self.qp_number())
            .field("queue", &self.queue())
            .field("status", &self.status())
            .field("operation", &self.operation())
            .field("length", &self.length)
            .finish_non_exhaustive()
    }
}
