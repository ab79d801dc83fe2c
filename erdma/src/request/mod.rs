//! Work requests for the send queue, and their encoding.
//!
//! Everything here inlines, so a request of a known kind folds down to the stores of its WQEBBs.

mod payload;

pub use payload::Payload;

use crate::abi::work::{
    self, AtomicWqe, DatagramWqe, Opcode, ReadWqe, RegisterWqe, SendWqe, WqeHeader, WriteWqe,
};
use crate::memory::mtt::halves;
use crate::memory::ring::Block;
use crate::{AddressHandle, Error, FastRegion, LeasedBytes, Remote, Result, Sge};
use payload::Half;
use zerocopy::transmute;

const ATOMIC_SIZE: u32 = 8;

/// What follows the first WQEBB.
#[derive(Clone, Copy)]
enum Tail<'a> {
    /// The payload, less the `skip` halves that fitted in the first WQEBB.
    Payload {
        payload: Payload<'a>,
        skip: usize,
    },
    Block(Option<Block>),
}

/// What must hold for a request to be posted, beyond its payload.
#[derive(Clone, Copy)]
pub(crate) enum Needs<'a> {
    Nothing,
    Atomics { result_length: u32 },
    Mapping(&'a FastRegion),
    OwnRegion(&'a FastRegion),
    Datagrams(&'a AddressHandle),
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Recipient<'a> {
    /// The peer's machine.
    pub address: &'a AddressHandle,
    /// The number of its QP.
    pub qp_number: u32,
    /// That QP's key. With another, the datagram is dropped.
    pub qkey: u32,
}

impl<'a> Recipient<'a> {
    /// A recipient with these fields.
    pub const fn new(address: &'a AddressHandle, qp_number: u32, qkey: u32) -> Self {
        Self {
            address,
            qp_number,
            qkey,
        }
    }
}

/// A work request for a QP's send queue.
///
/// Requests run in order. One that succeeds completes only if it is [`signalled`], and that
/// completion also retires the requests before it. Signal at least one in each ringful.
///
/// ```
/// # use erdma::{Machine, Payload, Qp, Region, Remote, Request};
/// # fn example(qp: &mut Qp<impl Machine>, data: &Region, target: Remote) -> erdma::Result<()> {
/// qp.post(Request::write(&data.sge(..4096)?, target))?;
/// let reply = Request::send_with_invalidate(Payload::Inline(b"done"), target.key);
/// qp.post(reply.token(7).signalled())?;
/// qp.ring();
/// # Ok(()) }
/// ```
///
/// [`signalled`]: Self::signalled
#[derive(Clone, Copy)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    pub(crate) header: WqeHeader,
    /// The first WQEBB. Its first word is replaced by the header.
    first: Block,
    tail: Tail<'a>,
    pub(crate) needs: Needs<'a>,
    pub(crate) token: u32,
}

#[inline(always)]
fn header(opcode: Opcode) -> WqeHeader {
    WqeHeader::new().with_opcode(opcode as u8)
}

impl<'a> Request<'a> {
    #[inline(always)]
    fn new(header: WqeHeader, first: Block, tail: Tail<'a>) -> Self {
        Self {
            header,
            first,
            tail,
            needs: Needs::Nothing,
            token: 0,
        }
    }

    /// Sends a message into the peer's next receive buffer.
    #[inline(always)]
    pub fn send(payload: impl Into<Payload<'a>>) -> Self {
        Self::any_send(Opcode::Send, payload.into(), [0; 4])
    }

    /// Sends a message, and a value that appears in the peer's completion.
    #[inline(always)]
    pub fn send_with_immediate(payload: impl Into<Payload<'a>>, immediate: u32) -> Self {
        Self::any_send(
            Opcode::SendWithImmediate,
            payload.into(),
            immediate.to_be_bytes(),
        )
    }

    /// Sends a message that also invalidates the peer's fast region with `key`.
    #[inline(always)]
    pub fn send_with_invalidate(payload: impl Into<Payload<'a>>, key: u32) -> Self {
        Self::any_send(
            Opcode::SendWithInvalidate,
            payload.into(),
            key.to_le_bytes(),
        )
    }

    #[inline(always)]
    fn any_send(opcode: Opcode, payload: Payload<'a>, immediate: [u8; 4]) -> Self {
        let wqe = SendWqe {
            header: payload.header(opcode),
            immediate,
            length: payload.length() as u32,
        };
        let first: [Half; 2] = [transmute!(wqe), payload.half(0)];
        Self::new(
            wqe.header,
            transmute!(first),
            Tail::Payload { payload, skip: 1 },
        )
    }

    /// Sends a message of one packet, which may be lost. It is the one request that a datagram QP
    /// takes, and no other QP takes it.
    #[inline(always)]
    pub fn send_to(payload: impl Into<Payload<'a>>, recipient: Recipient<'a>) -> Self {
        let payload = payload.into();
        let wqe = DatagramWqe {
            header: payload.header(Opcode::Send),
            length: payload.length() as u32,
            qkey: recipient.qkey,
            qpn: recipient.qp_number,
            address_handle: recipient.address.number,
            ..DatagramWqe::default()
        };
        let tail = Tail::Payload { payload, skip: 0 };
        Self {
            needs: Needs::Datagrams(recipient.address),
            ..Self::new(wqe.header, transmute!(wqe), tail)
        }
    }

    /// Writes into the peer's memory.
    #[inline(always)]
    pub fn write(payload: impl Into<Payload<'a>>, target: Remote) -> Self {
        Self::any_write(Opcode::Write, payload.into(), target, 0)
    }

    /// Writes into the peer's memory, then completes its next receive with a value.
    #[inline(always)]
    pub fn write_with_immediate(
        payload: impl Into<Payload<'a>>,
        target: Remote,
        immediate: u32,
    ) -> Self {
        Self::any_write(
            Opcode::WriteWithImmediate,
            payload.into(),
            target,
            immediate,
        )
    }

    #[inline(always)]
    fn any_write(opcode: Opcode, payload: Payload<'a>, target: Remote, immediate: u32) -> Self {
        let (remote_low, remote_high) = halves(target.address);
        let wqe = WriteWqe {
            header: payload.header(opcode),
            immediate: immediate.into(),
            length: payload.length() as u32,
            remote_stag: target.key,
            remote_low,
            remote_high,
            reserved: 0,
        };
        Self::new(
            wqe.header,
            transmute!(wqe),
            Tail::Payload { payload, skip: 0 },
        )
    }

    /// Fills `sink`, whose region needs [`Access::READ_SINK`](crate::Access::READ_SINK), from the
    /// peer's memory.
    #[inline(always)]
    pub fn read(sink: Sge<'a>, source: Remote) -> Self {
        Self::any_read(Opcode::Read, sink, source, 0)
    }

    /// Reads into part of a [`FastRegion`], then invalidates that region.
    #[inline(always)]
    pub fn read_with_invalidate(sink: Sge<'a>, source: Remote) -> Self {
        Self::any_read(Opcode::ReadWithInvalidate, sink, source, sink.raw.stag)
    }

    #[inline(always)]
    fn any_read(opcode: Opcode, sink: Sge<'a>, source: Remote, invalidate_stag: u32) -> Self {
        let (local_low, local_high) = halves(sink.raw.address);
        let wqe = ReadWqe {
            header: header(opcode),
            invalidate_stag,
            length: sink.length(),
            local_stag: sink.raw.stag,
            local_low,
            local_high,
            reserved: 0,
            remote: remote_sge(source, sink.length()),
        };
        let [a, b, c]: [Half; 3] = transmute!(wqe);
        let [first, second]: [Block; 2] = transmute!([a, b, c, [0; 2]]);
        Self::new(wqe.header, first, Tail::Block(Some(second)))
    }

    /// Replaces the peer's aligned 8 bytes with `new` if they equal `expected`. The 8 bytes of
    /// `result` get the old value.
    #[inline(always)]
    pub fn compare_and_swap(result: Sge<'a>, target: Remote, expected: u64, new: u64) -> Self {
        Self::atomic(Opcode::CompareAndSwap, result, target, new, expected)
    }

    /// Adds to the peer's aligned 8 bytes. The 8 bytes of `result` get the old value.
    #[inline(always)]
    pub fn fetch_and_add(result: Sge<'a>, target: Remote, addend: u64) -> Self {
        Self::atomic(Opcode::FetchAndAdd, result, target, addend, 0)
    }

    #[inline(always)]
    fn atomic(opcode: Opcode, result: Sge<'a>, target: Remote, operand: u64, compare: u64) -> Self {
        let wqe = AtomicWqe {
            header: header(opcode),
            reserved: 0,
            swap_or_add: operand,
            compare,
            remote: remote_sge(target, ATOMIC_SIZE),
            local: result.raw,
        };
        let [first, second]: [Block; 2] = transmute!(wqe);
        let result_length = result.length();
        Self {
            needs: Needs::Atomics { result_length },
            ..Self::new(wqe.header, first, Tail::Block(Some(second)))
        }
    }

    /// Makes a fast region's current mapping valid.
    #[inline(always)]
    pub fn register(region: &'a FastRegion) -> Self {
        let (wqe, pages) = region.registration();
        Self {
            needs: Needs::Mapping(region),
            ..Self::new(
                header(Opcode::RegisterMr),
                transmute!(wqe),
                Tail::Block(pages),
            )
        }
    }

    /// Makes a fast region invalid.
    #[inline(always)]
    pub fn invalidate(region: &'a FastRegion) -> Self {
        let wqe = RegisterWqe {
            stag: region.key(),
            ..RegisterWqe::default()
        };
        Self {
            needs: Needs::OwnRegion(region),
            ..Self::new(
                header(Opcode::LocalInvalidate),
                transmute!(wqe),
                Tail::Block(None),
            )
        }
    }

    /// Sets the value that [`Qp::complete`](crate::Qp::complete) gives back. Default: 0.
    #[inline(always)]
    pub fn token(self, token: u32) -> Self {
        Self { token, ..self }
    }

    /// Asks for a completion even on success.
    #[inline(always)]
    pub fn signalled(mut self) -> Self {
        self.header.set_signalled(true);
        self
    }

    /// Holds the request until the reads before it have finished.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.header.set_fence(true);
        self
    }

    /// Wakes a peer that waits with [`Notify::Solicited`](crate::Notify::Solicited).
    #[inline(always)]
    pub fn solicited(mut self) -> Self {
        self.header.set_solicited(true);
        self
    }

    /// The WQEBBs that the request takes in the send ring.
    #[inline(always)]
    pub fn wqebbs(&self) -> usize {
        1 + match self.tail {
            Tail::Payload { payload, skip } => payload.halves().saturating_sub(skip).div_ceil(2),
            Tail::Block(block) => block.is_some().into(),
        }
    }

    /// The bytes of a pool that the request needs until it is retired.
    #[inline(always)]
    pub(crate) fn leased_bytes(&self) -> Option<&'a LeasedBytes<'a>> {
        match self.tail {
            Tail::Payload {
                payload: Payload::Leased(bytes),
                ..
            } => Some(bytes),
            _ => None,
        }
    }

    /// Checks the request against the adapter's limits.
    #[inline(always)]
    pub(crate) fn check(&self, has_atomics: bool) -> Result<()> {
        if let Tail::Payload { payload, .. } = self.tail {
            payload.check()?;
        }
        match self.needs {
            Needs::Atomics { .. } if !has_atomics => Err(Error::Unsupported("atomics")),
            Needs::Atomics { result_length } if result_length != ATOMIC_SIZE => {
                Err(Error::Invalid("the result of an atomic must be 8 bytes"))
            }
            Needs::Mapping(region) => region.check_mapped(),
            Needs::Atomics { .. } | Needs::OwnRegion(_) | Needs::Datagrams(_) | Needs::Nothing => {
                Ok(())
            }
        }
    }

    /// The first WQEBB, under the finished `header`.
    #[inline(always)]
    pub(crate) fn first_block(&self, header: WqeHeader) -> Block {
        let [_, a, b, c] = self.first;
        [header.into_bits(), a, b, c]
    }

    /// WQEBB `index`, from 1.
    #[inline(always)]
    pub(crate) fn later_block(&self, index: usize) -> Block {
        match self.tail {
            Tail::Payload { payload, skip } => {
                let half = skip + 2 * (index - 1);
                transmute!([payload.half(half), payload.half(half + 1)])
            }
            Tail::Block(block) => block.unwrap_or_default(),
        }
    }
}

#[inline(always)]
fn remote_sge(remote: Remote, length: u32) -> work::Sge {
    work::Sge {
        address: remote.address,
        length,
        stag: remote.key,
    }
}
