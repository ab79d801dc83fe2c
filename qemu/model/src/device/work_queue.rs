//! Send and receive rings. Each entry is copied at its doorbell, and must then stay as it is in
//! the ring until a completion tells the driver that it may be reused.

use std::collections::VecDeque;

use erdma::abi::doorbell::SqDoorbell;
use erdma::abi::limits::{MAX_WQEBBS_PER_WQE, WQEBB_SIZE};
use erdma::abi::work::{Rqe, WqeHeader};
use zerocopy::{FromBytes, IntoBytes};

use super::ring::Ring;
use crate::memory::Memory;
use crate::violation::{Checked, require};

const MAX_WQE_SIZE: usize = MAX_WQEBBS_PER_WQE * WQEBB_SIZE;

/// Checks a move of the producer index, when everything from `oldest` on is still in use.
pub(super) fn check_advance(ring: &Ring, oldest: u16, from: u16, to: u16) -> Checked {
    let in_use = u32::from(from.wrapping_sub(oldest)) + u32::from(to.wrapping_sub(from));
    require!(
        in_use <= ring.depth,
        ProducerIndex,
        "{from} to {to} goes back, or overruns a ring of {} that is in use from {oldest}",
        ring.depth
    );
    Ok(())
}

/// Doorbells take time to arrive, so the record may be ahead of one, but never behind.
pub(super) fn check_record(memory: &Memory, ring: &Ring, qpn: u32, producer: u16) -> Checked {
    // An RQ's doorbell has these two fields in the same places.
    let record = SqDoorbell::from(memory.load(ring.record)?);
    let lead = record.producer().wrapping_sub(producer);
    require!(
        record.qpn() == qpn && u32::from(lead) <= ring.depth,
        Record,
        "index {producer} was rung, but the record holds {record:?}"
    );
    Ok(())
}

/// Checks that the ring still holds `posted` at `index`.
fn check_unchanged(memory: &Memory, ring: &Ring, index: u16, posted: &[u8]) -> Checked {
    const { assert!(size_of::<Rqe>() == WQEBB_SIZE) };
    // Blocks of a fixed size are compared in registers.
    for (at, block) in (u32::from(index)..).zip(posted.as_chunks().0) {
        let mut current = [0; WQEBB_SIZE];
        memory.read(ring.slot(memory, at)?, &mut current)?;
        require!(
            current == *block,
            Overwritten,
            "entry {index} changed before its completion"
        );
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub(crate) struct Wqe {
    /// Of its first WQEBB.
    pub index: u16,
    bytes: [u8; MAX_WQE_SIZE],
}

impl Wqe {
    pub fn header(&self) -> WqeHeader {
        self.layout()
    }

    /// Views the WQE's start as `T`. Bytes past its end are zero.
    pub fn layout<T: FromBytes>(&self) -> T {
        T::read_from_prefix(&self.bytes)
            .expect("every layout fits the largest WQE")
            .0
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.wqebbs()) * WQEBB_SIZE]
    }

    fn wqebbs(&self) -> u16 {
        u16::from(self.header().extra_wqebbs()) + 1
    }
}

pub(super) struct SendQueue {
    pub ring: Ring,
    pub cqn: u32,
    pub posted: u16,
    /// Rung in, and not yet run.
    pub waiting: VecDeque<Wqe>,
    /// Run, but unsignalled, so the driver cannot know it yet.
    pub unreported: Vec<Wqe>,
}

impl SendQueue {
    pub fn new(ring: Ring, cqn: u32) -> Self {
        Self {
            ring,
            cqn,
            posted: 0,
            waiting: VecDeque::new(),
            unreported: Vec::new(),
        }
    }

    pub fn check_advance(&self, producer: u16) -> Checked {
        let oldest = self.unreported.first().or(self.waiting.front());
        let oldest = oldest.map_or(self.posted, |wqe| wqe.index);
        check_advance(&self.ring, oldest, self.posted, producer)
    }

    /// Copies in the WQEs up to `producer`, and counts them in `count`.
    pub fn fetch(&mut self, memory: &Memory, qpn: u32, producer: u16, count: &mut u64) -> Checked {
        while self.posted != producer {
            let index = self.posted;
            let mut wqe = Wqe {
                index,
                bytes: [0; _],
            };
            self.ring
                .read(memory, index, &mut wqe.bytes[..WQEBB_SIZE])?;
            let (header, wqebbs) = (wqe.header(), wqe.wqebbs());
            let end = index.wrapping_add(wqebbs);
            require!(
                header.qpn() == qpn
                    && header.producer() == end
                    && usize::from(wqebbs) <= MAX_WQEBBS_PER_WQE,
                Header,
                "the WQE at index {index} has {header:?}"
            );
            let whole = wqebbs <= producer.wrapping_sub(index);
            require!(
                whole,
                ProducerIndex,
                "{producer} is inside the WQE at index {index}"
            );
            let rest = &mut wqe.bytes[WQEBB_SIZE..usize::from(wqebbs) * WQEBB_SIZE];
            self.ring.read(memory, index.wrapping_add(1), rest)?;
            self.waiting.push_back(wqe);
            self.posted = end;
            *count += 1;
        }
        Ok(())
    }

    pub fn check_unchanged(&self, memory: &Memory, wqe: &Wqe) -> Checked {
        check_unchanged(memory, &self.ring, wqe.index, wqe.bytes())
    }

    /// Lets go of the unsignalled WQEs that have run.
    pub fn retire(&mut self, memory: &Memory) -> Checked {
        let intact = self
            .unreported
            .iter()
            .try_for_each(|wqe| self.check_unchanged(memory, wqe));
        self.unreported.clear();
        intact
    }
}

pub(super) struct ReceiveQueue {
    pub ring: Ring,
    pub cqn: u32,
    pub posted: u16,
    pub waiting: VecDeque<Rqe>,
}

impl ReceiveQueue {
    pub fn new(ring: Ring, cqn: u32) -> Self {
        Self {
            ring,
            cqn,
            posted: 0,
            waiting: VecDeque::new(),
        }
    }

    /// The index of the next RQE to be used.
    pub fn oldest(&self) -> u16 {
        self.posted.wrapping_sub(self.waiting.len() as u16)
    }

    pub fn check_advance(&self, producer: u16) -> Checked {
        check_advance(&self.ring, self.oldest(), self.posted, producer)
    }

    /// Copies in the RQEs up to `producer`, and counts them in `count`.
    pub fn fetch(&mut self, memory: &Memory, qpn: u32, producer: u16, count: &mut u64) -> Checked {
        while self.posted != producer {
            let (index, mut rqe) = (self.posted, Rqe::default());
            self.ring.read(memory, index, rqe.as_mut_bytes())?;
            let (header, end) = (rqe.header, index.wrapping_add(1));
            let in_place = header.qpn() == qpn && header.producer() == end;
            require!(in_place, Header, "the RQE at index {index} has {header:?}");
            self.waiting.push_back(rqe);
            self.posted = end;
            *count += 1;
        }
        Ok(())
    }

    /// Uses up the oldest RQE. Returns its index, and whether it was left alone until now.
    pub fn consume(&mut self, memory: &Memory) -> Option<(u16, Checked)> {
        let index = self.oldest();
        let rqe = self.waiting.pop_front()?;
        Some((
            index,
            check_unchanged(memory, &self.ring, index, rqe.as_bytes()),
        ))
    }
}
