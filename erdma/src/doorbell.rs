//! Telling the adapter about a queue's index.
#![allow(unsafe_code)]

use crate::Machine;
use crate::abi::command::{CommonOpcode, DoorbellCommand, DoorbellKinds, DoorbellPages};
use crate::abi::doorbell;
use crate::lifecycle::{Command, Context, Object};
use crate::memory::record::Record;
use crate::{Error, PAGE_SIZE, Result};
use alloc::sync::Arc;
use core::sync::atomic::{Ordering, compiler_fence, fence};

/// One queue's doorbell register and its record.
pub(crate) struct Doorbell<M> {
    pub machine: M,
    offset: usize,
    pub record: Arc<Record>,
    context: Arc<Context>,
}

impl<M: Machine> Doorbell<M> {
    pub fn new(machine: &M, context: &Arc<Context>, offset: usize) -> Result<Self> {
        Ok(Self {
            machine: machine.clone(),
            offset,
            record: context.records.allocate(machine)?,
            context: context.clone(),
        })
    }

    /// Does nothing once the device is closed, since the queue's number may come to mean another.
    ///
    /// A core can stall between seeing the device open and ringing. So it raises a flag first, and
    /// the adapter is not started again while one is up. No fence follows the flag, for that would
    /// lock the bus on every doorbell. The flag may thus show a moment late, but it is looked at
    /// again at each step of the next start, the last time after two resets and several commands.
    #[inline]
    pub fn ring(&mut self, value: u64) {
        let ringing = self.record.ringing();
        ringing.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        if self.context.is_open() {
            // The adapter may act on the record alone, so the entries must precede it.
            fence(Ordering::Release);
            self.record.store(value);
            // SAFETY: a doorbell holds no address. It announces entries that this crate wrote, and
            // those name only memory that an object on the adapter keeps alive.
            unsafe { self.machine.write64(self.offset, value) }
        }
        ringing.store(false, Ordering::Release);
    }
}

/// Where queues are rung: at the common addresses, or in pages that the adapter set aside.
///
/// Each queue holds a clone, and the pages go back to the adapter with the last.
#[derive(Clone, Default)]
pub(crate) struct DoorbellMap {
    extended: Option<DoorbellPages>,
    pub object: Option<Arc<Object>>,
}

impl DoorbellMap {
    const SQ_STRIDE: usize = 128;
    const RQ_STRIDE: usize = 32;
    const CQ_STRIDE: usize = 8;

    pub fn extended(context: &Arc<Context>, pages: DoorbellPages, bar_size: usize) -> Result<Self> {
        let usable = 1..bar_size / PAGE_SIZE;
        let numbers = [pages.sq(), pages.rq(), pages.cq()];
        if !numbers.iter().all(|&page| usable.contains(&page.into())) {
            return Err(Error::Garbage("a doorbell page outside the mapped BAR"));
        }
        let body = DoorbellCommand {
            kinds: DoorbellKinds::all().bits(),
            rq: pages.rq(),
            sq: pages.sq(),
            reserved: 0,
            cq: pages.cq(),
        };
        let free = Command::common(CommonOpcode::FreeDoorbells, body);
        Ok(Self {
            extended: Some(pages),
            object: Some(Object::existing(context, free)),
        })
    }

    pub fn is_extended(&self) -> bool {
        self.extended.is_some()
    }

    /// The page numbers for commands: zero unless extended.
    pub fn pages(&self) -> DoorbellPages {
        self.extended.unwrap_or_default()
    }

    pub fn sq(&self, qpn: u32) -> usize {
        let place = |pages: DoorbellPages| within(pages.sq(), qpn, Self::SQ_STRIDE);
        self.extended.map_or(doorbell::SQ, place)
    }

    // Linux crosses the RQ and CQ pages in this way, and it is known to work.
    pub fn rq(&self, qpn: u32) -> usize {
        let place = |pages: DoorbellPages| within(pages.cq(), qpn, Self::RQ_STRIDE);
        self.extended.map_or(doorbell::RQ, place)
    }

    pub fn cq(&self, cqn: u32) -> usize {
        let place = |pages: DoorbellPages| within(pages.rq(), cqn, Self::CQ_STRIDE);
        self.extended.map_or(doorbell::CQ, place)
    }
}

fn within(page: u16, number: u32, stride: usize) -> usize {
    usize::from(page) * PAGE_SIZE + number as usize * stride % PAGE_SIZE
}
