//! The records of drives' reads of one page.
//!
//! A record keeps its page from one read to the next, which spares both the pool's bookkeeping.
//! It gives the page back when another command lacks one, and at each review.

use alloc::vec::Vec;

use erdma::{Machine, Page};
use nvmf::wire::Keyed;

use super::pulse::Stamp;
use crate::buffers::{BufferPool, Lease};
use crate::message::Tag;

/// Ends a list.
const NONE: u32 = u32::MAX;

/// What is needed to answer a read once the drive has ended it.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub tag: Tag,
    pub id: u16,
    pub target: Keyed,
    pub volume: u32,
    pub arrived: Stamp,
}

struct Record {
    reading: Reading,
    /// The page of `lease`.
    page: Page,
    lease: Option<Lease>,
    lane: u32,
    next: u32,
}

pub(super) struct Readings {
    records: Vec<Record>,
    /// For each lane, the list of the records that have a page and no read.
    first_spare: Vec<u32>,
    /// The list of those that have neither.
    first_bare: u32,
}

impl Readings {
    pub fn new(lanes: usize) -> Self {
        Self {
            records: Vec::new(),
            first_spare: alloc::vec![NONE; lanes],
            first_bare: NONE,
        }
    }

    /// Records `reading`, if a spare record is there and `submit` takes its number and page.
    #[inline(always)]
    pub fn begin(
        &mut self,
        lane: usize,
        reading: Reading,
        submit: impl FnOnce(u32, &Page) -> bool,
    ) -> bool {
        let first = &mut self.first_spare[lane];
        let Some(record) = self.records.get_mut(*first as usize) else {
            return false;
        };
        record.reading = reading;
        let submitted = submit(*first, &record.page);
        if submitted {
            *first = record.next;
        }
        submitted
    }

    /// Sees to it that the lane has a spare record, if the pool has a page for one.
    pub fn provide(&mut self, lane: usize, reading: Reading, pool: &mut BufferPool<impl Machine>) {
        if self.first_spare[lane] != NONE {
            return;
        }
        let Some((lease, page)) = pool.attach_page(lane) else {
            return;
        };
        let record = Record {
            reading,
            page,
            lease: Some(lease),
            lane: lane as u32,
            next: NONE,
        };
        self.first_spare[lane] = match self.records.get_mut(self.first_bare as usize) {
            Some(bare) => {
                let next = core::mem::replace(bare, record).next;
                core::mem::replace(&mut self.first_bare, next)
            }
            None => {
                self.records.push(record);
                self.records.len() as u32 - 1
            }
        };
    }

    /// A read that has begun, and the bus address of its page.
    #[inline(always)]
    pub fn get(&self, number: u32) -> (&Reading, u64) {
        let record = &self.records[number as usize];
        (&record.reading, record.page.bus)
    }

    /// No device touches the record's page any more.
    #[inline]
    pub fn end(&mut self, number: u32) {
        let record = &mut self.records[number as usize];
        record.next = core::mem::replace(&mut self.first_spare[record.lane as usize], number);
    }

    /// Ends the record's use, and takes its page.
    pub fn strip(&mut self, number: u32) -> Option<Lease> {
        let record = &mut self.records[number as usize];
        record.next = core::mem::replace(&mut self.first_bare, number);
        record.lease.take()
    }

    /// Gives the pages of all spare records back.
    #[cold]
    pub fn release_spares(&mut self, pool: &mut BufferPool<impl Machine>) {
        for lane in 0..self.first_spare.len() {
            while let Some(record) = self.records.get(self.first_spare[lane] as usize) {
                let number = core::mem::replace(&mut self.first_spare[lane], record.next);
                if let Some(lease) = self.strip(number) {
                    pool.detach(lease);
                }
            }
        }
    }
}
