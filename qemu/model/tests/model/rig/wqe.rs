//! Signalled WQEs, all but the parts of the header that depend on their place.

use erdma::abi::work::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{START, halves};

fn header(opcode: Opcode, count: usize) -> WqeHeader {
    WqeHeader::new()
        .with_opcode(opcode as u8)
        .with_signalled(true)
        .with_count(count as u8)
}

fn total(sges: &[Sge]) -> u32 {
    sges.iter().map(|sge| sge.length).sum()
}

pub fn edit<T: FromBytes + IntoBytes + Immutable>(wqe: &mut [u8], change: impl FnOnce(&mut T)) {
    let mut start = T::read_from_prefix(wqe).unwrap().0;
    change(&mut start);
    wqe[..size_of::<T>()].copy_from_slice(start.as_bytes());
}

pub fn edited<T>(mut wqe: Vec<u8>, change: impl FnOnce(&mut T)) -> Vec<u8>
where
    T: FromBytes + IntoBytes + Immutable,
{
    edit(&mut wqe, change);
    wqe
}

pub fn unsignalled(wqe: Vec<u8>) -> Vec<u8> {
    edited(wqe, |header: &mut WqeHeader| header.set_signalled(false))
}

/// Changes the opcode, and sets the immediate or the STag to invalidate.
pub fn variant(wqe: Vec<u8>, opcode: Opcode, word: [u8; 4]) -> Vec<u8> {
    edited(wqe, |start: &mut SendWqe| {
        start.header.set_opcode(opcode as u8);
        start.immediate = word;
    })
}

pub fn send(sges: &[Sge]) -> Vec<u8> {
    let header = header(Opcode::Send, sges.len());
    [
        SendWqe {
            header,
            immediate: [0xee; 4],
            length: total(sges),
        }
        .as_bytes(),
        sges.as_bytes(),
    ]
    .concat()
}

pub fn send_inline(data: &[u8]) -> Vec<u8> {
    let header = header(Opcode::Send, data.len()).with_inline(true);
    [
        SendWqe {
            header,
            immediate: [0xee; 4],
            length: data.len() as u32,
        }
        .as_bytes(),
        data,
    ]
    .concat()
}

pub fn write(sges: &[Sge], remote: Sge) -> Vec<u8> {
    let [remote_low, remote_high] = halves(remote.address);
    let start = WriteWqe {
        header: header(Opcode::Write, sges.len()),
        length: total(sges),
        remote_stag: remote.stag,
        remote_low,
        remote_high,
        ..Default::default()
    };
    [start.as_bytes(), sges.as_bytes()].concat()
}

/// A write of nothing, which needs nothing of the peer but that it is connected.
pub fn nothing() -> Vec<u8> {
    write(&[], Sge::default())
}

pub fn read(local: Sge, remote: Sge) -> Vec<u8> {
    let [local_low, local_high] = halves(local.address);
    let (header, length, local_stag) = (header(Opcode::Read, 0), local.length, local.stag);
    let wqe = ReadWqe {
        header,
        length,
        local_stag,
        local_low,
        local_high,
        remote,
        ..Default::default()
    };
    wqe.as_bytes().to_vec()
}

pub fn atomic(local: Sge, remote: Sge, swap_or_add: u64, compare: Option<u64>) -> Vec<u8> {
    let header = header(
        compare.map_or(Opcode::FetchAndAdd, |_| Opcode::CompareAndSwap),
        0,
    );
    let compare = compare.unwrap_or(!0);
    AtomicWqe {
        header,
        reserved: !0,
        swap_or_add,
        compare,
        remote,
        local,
    }
    .as_bytes()
    .to_vec()
}

/// Registers `length` bytes at `START` with every right. `inline` is empty to use the MR's table.
pub fn register(stag: u32, length: u32, page_count: u32, inline: &[u64]) -> Vec<u8> {
    let attributes = RegisterAttributes::new()
        .with_rights(Rights::all().bits())
        .with_page_count(page_count)
        .with_mtt_level(inline.is_empty().into());
    let header = header(Opcode::RegisterMr, 0);
    let start = RegisterWqe {
        header,
        start: START,
        length,
        stag,
        attributes,
        page_shift: !0,
    };
    [start.as_bytes(), inline.as_bytes()].concat()
}

pub fn invalidate(stag: u32) -> Vec<u8> {
    let header = header(Opcode::LocalInvalidate, 0);
    RegisterWqe {
        header,
        stag,
        ..Default::default()
    }
    .as_bytes()
    .to_vec()
}
