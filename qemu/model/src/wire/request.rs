//! Decodes a WQE, and checks it against itself.

use erdma::abi::limits::{MAX_INLINE_BYTES, MAX_INLINE_PAGES, MAX_SEND_SGES, WQEBB_SIZE};
use erdma::abi::work::{
    AtomicWqe, DatagramWqe, Opcode, ReadWqe, RegisterWqe, SendWqe, Sge, WriteWqe,
};
use zerocopy::FromBytes;

use crate::Settings;
use crate::device::{Wqe, join};
use crate::violation::{Checked, breach, require};

pub(super) const ATOMIC_SIZE: u32 = 8;

/// The data of a send or a write.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Inline(&'a [u8]),
    /// The bytes of a list of SGEs.
    Gather(&'a [u8]),
}

pub(super) fn sges(list: &[u8]) -> impl Iterator<Item = Sge> {
    list.chunks(size_of::<Sge>()).flat_map(Sge::read_from_bytes)
}

/// What a send or a write tells the peer's driver, in a receive completion.
#[derive(Clone, Copy)]
pub(super) struct Notice {
    pub opcode: Opcode,
    /// An immediate or an STag, as it is in the WQE.
    pub word: [u8; 4],
    pub solicited: bool,
}

pub(super) struct Push<'a> {
    pub payload: Payload<'a>,
    pub length: u32,
    /// Where a write goes. A send goes to the peer's next receive buffer.
    pub remote: Option<Sge>,
    pub notice: Option<Notice>,
}

pub(super) struct Read {
    pub local: Sge,
    pub remote: Sge,
    pub invalidate: Option<u32>,
}

pub(super) struct Atomic {
    pub local: Sge,
    pub remote: Sge,
    pub operand: u64,
    /// Absent for fetch-and-add.
    pub compare: Option<u64>,
}

pub(super) struct Datagram<'a> {
    pub body: DatagramWqe,
    pub payload: Payload<'a>,
    pub has_immediate: bool,
}

/// A request that needs the peer.
pub(super) enum Transfer<'a> {
    Push(Push<'a>),
    Read(Read),
    Atomic(Atomic),
}

pub(super) enum Request<'a> {
    Transfer(Transfer<'a>),
    /// The pages follow the WQE, or else are in the MR's table.
    Register(RegisterWqe, Option<[u64; MAX_INLINE_PAGES]>),
    Invalidate(u32),
}

pub(super) fn decode<'a>(wqe: &'a Wqe, settings: &Settings) -> Checked<Request<'a>> {
    use Opcode::*;
    let header = wqe.header();
    require!(
        !header.direct(),
        WorkRequest,
        "the adapter does not offer direct WQEs"
    );
    let notice = |opcode| {
        let word = wqe.layout::<SendWqe>().immediate;
        Some(Notice {
            opcode,
            word,
            solicited: header.solicited(),
        })
    };
    let transfer = match Opcode::from_code(header.opcode()) {
        Some(Write) => write(wqe, None)?,
        Some(WriteWithImmediate) => write(wqe, notice(ReceiveWriteWithImmediate))?,
        Some(Send) => send(wqe, notice(Receive))?,
        Some(SendWithImmediate) => send(wqe, notice(ReceiveWithImmediate))?,
        Some(SendWithInvalidate) => send(wqe, notice(ReceiveWithInvalidate))?,
        Some(opcode @ (Read | ReadWithInvalidate)) => read(wqe, opcode == ReadWithInvalidate)?,
        Some(opcode @ (CompareAndSwap | FetchAndAdd)) if settings.atomics => {
            atomic(wqe, opcode == CompareAndSwap)?
        }
        Some(RegisterMr) => return register(wqe),
        Some(LocalInvalidate) => return Ok(Request::Invalidate(fixed::<RegisterWqe>(wqe)?.stag)),
        _ => {
            return Err(breach!(
                WorkRequest,
                "opcode {} is not on offer",
                header.opcode()
            ));
        }
    };
    Ok(Request::Transfer(transfer))
}

pub(super) fn decode_datagram(wqe: &Wqe) -> Checked<Datagram<'_>> {
    let body: DatagramWqe = wqe.layout();
    let opcode = Opcode::from_code(body.header.opcode());
    let has_immediate = opcode == Some(Opcode::SendWithImmediate);
    require!(
        (has_immediate || opcode == Some(Opcode::Send)) && !body.header.direct(),
        WorkRequest,
        "a datagram QP can only send"
    );
    Ok(Datagram {
        body,
        payload: payload(wqe, size_of::<DatagramWqe>(), body.length)?,
        has_immediate,
    })
}

fn check_size(wqe: &Wqe, size: usize) -> Checked {
    let (has, needs) = (wqe.bytes().len() / WQEBB_SIZE, size.div_ceil(WQEBB_SIZE));
    require!(
        has == needs,
        Header,
        "the WQE has {has} WQEBBs, and its body needs {needs}"
    );
    Ok(())
}

/// The body of a WQE that has nothing after it.
fn fixed<T: FromBytes>(wqe: &Wqe) -> Checked<T> {
    check_size(wqe, size_of::<T>()).map(|()| wqe.layout())
}

/// The inline bytes or the SGEs from `offset` on, which must come to `length`.
fn payload(wqe: &Wqe, offset: usize, length: u32) -> Checked<Payload<'_>> {
    let (inline, count) = (wqe.header().inline(), usize::from(wqe.header().count()));
    let (unit, most, what) = match inline {
        true => (1, MAX_INLINE_BYTES, "inline bytes"),
        false => (size_of::<Sge>(), MAX_SEND_SGES, "SGEs"),
    };
    require!(
        count <= most,
        WorkRequest,
        "{count} {what} are more than {most}"
    );
    check_size(wqe, offset + count * unit)?;
    let bytes = &wqe.bytes()[offset..][..count * unit];
    let (payload, total) = match inline {
        true => (Payload::Inline(bytes), count as u64),
        false => (
            Payload::Gather(bytes),
            sges(bytes).map(|sge| u64::from(sge.length)).sum(),
        ),
    };
    require!(
        total == u64::from(length),
        WorkRequest,
        "its {what} come to {total}, not {length}"
    );
    Ok(payload)
}

fn send(wqe: &Wqe, notice: Option<Notice>) -> Checked<Transfer<'_>> {
    let SendWqe { length, .. } = wqe.layout();
    let payload = payload(wqe, size_of::<SendWqe>(), length)?;
    Ok(Transfer::Push(Push {
        payload,
        length,
        remote: None,
        notice,
    }))
}

fn write(wqe: &Wqe, notice: Option<Notice>) -> Checked<Transfer<'_>> {
    let WriteWqe {
        length,
        remote_stag,
        remote_low,
        remote_high,
        ..
    } = wqe.layout();
    let payload = payload(wqe, size_of::<WriteWqe>(), length)?;
    let remote = Some(Sge {
        address: join(remote_low, remote_high),
        length,
        stag: remote_stag,
    });
    Ok(Transfer::Push(Push {
        payload,
        length,
        remote,
        notice,
    }))
}

fn read(wqe: &Wqe, invalidates: bool) -> Checked<Transfer<'_>> {
    let body: ReadWqe = fixed(wqe)?;
    let ReadWqe { length, remote, .. } = body;
    require!(
        remote.length == length,
        WorkRequest,
        "it reads {} into {length}",
        remote.length
    );
    let address = join(body.local_low, body.local_high);
    let local = Sge {
        address,
        length,
        stag: body.local_stag,
    };
    let invalidate = invalidates.then_some(body.invalidate_stag);
    Ok(Transfer::Read(Read {
        local,
        remote,
        invalidate,
    }))
}

fn atomic(wqe: &Wqe, compares: bool) -> Checked<Transfer<'_>> {
    let AtomicWqe {
        local,
        remote,
        swap_or_add,
        compare,
        ..
    } = fixed(wqe)?;
    require!(
        local.length >= ATOMIC_SIZE,
        WorkRequest,
        "{} bytes hold no result",
        local.length
    );
    Ok(Transfer::Atomic(Atomic {
        local: Sge {
            length: ATOMIC_SIZE,
            ..local
        },
        remote: Sge {
            length: ATOMIC_SIZE,
            ..remote
        },
        operand: swap_or_add,
        compare: compares.then_some(compare),
    }))
}

fn register(wqe: &Wqe) -> Checked<Request<'_>> {
    #[derive(FromBytes)]
    #[repr(C)]
    struct WithPages(RegisterWqe, [u64; MAX_INLINE_PAGES]);

    let WithPages(body, pages) = wqe.layout();
    let (level, count) = (
        body.attributes.mtt_level(),
        body.attributes.page_count() as usize,
    );
    let inline_count = match level {
        0 if count <= MAX_INLINE_PAGES => count,
        1 => 0,
        _ => {
            return Err(breach!(
                WorkRequest,
                "form {level} cannot list {count} pages"
            ));
        }
    };
    check_size(
        wqe,
        size_of::<RegisterWqe>() + size_of_val(&pages[..inline_count]),
    )?;
    Ok(Request::Register(body, (level == 0).then_some(pages)))
}
