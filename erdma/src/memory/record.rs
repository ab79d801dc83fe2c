//! Doorbell records: the copy of each doorbell that the adapter may read from memory.

use super::Memory;
use crate::{Machine, PAGE_SIZE, Result};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use spin::Mutex;
use volatile::VolatilePtr;

/// A cache line each, since neighbours may belong to other cores.
const RECORD_STRIDE: usize = PAGE_SIZE / RECORDS_PER_PAGE;
const RECORDS_PER_PAGE: usize = u64::BITS as usize;

/// Whether a core is ringing a doorbell just now. It too has a cache line to itself.
#[repr(align(64))]
struct Ringing(AtomicBool);

struct RecordPage {
    memory: Memory,
    /// A bit for each record in use.
    used: AtomicU64,
    ringing: [Ringing; RECORDS_PER_PAGE],
}

/// Packs records into pages. A page is released with its last record.
#[derive(Default)]
pub(crate) struct Records {
    pages: Mutex<Vec<Weak<RecordPage>>>,
}

impl Records {
    /// A record that holds zero.
    pub fn allocate(&self, machine: &impl Machine) -> Result<Arc<Record>> {
        let mut pages = self.pages.lock();
        pages.retain(|page| page.strong_count() > 0);
        let has_room = |page: &Arc<RecordPage>| page.used.load(Ordering::Acquire) != u64::MAX;
        let page = match pages.iter().filter_map(Weak::upgrade).find(has_room) {
            Some(page) => page,
            None => {
                let page = Arc::new(RecordPage {
                    memory: Memory::allocate(machine, PAGE_SIZE)?,
                    used: AtomicU64::new(0),
                    ringing: [const { Ringing(AtomicBool::new(false)) }; _],
                });
                pages.push(Arc::downgrade(&page));
                page
            }
        };
        // Bits are set under the lock only, so the one found here stays clear.
        let slot = page.used.load(Ordering::Acquire).trailing_ones() as usize;
        page.used.fetch_or(1 << slot, Ordering::AcqRel);
        let record = Record { page, slot };
        record.store(0);
        Ok(Arc::new(record))
    }

    /// Whether any core is ringing the doorbell of one of these records.
    pub fn is_any_ringing(&self) -> bool {
        let is_set = |flag: &Ringing| flag.0.load(Ordering::Acquire);
        let pages = self.pages.lock();
        (pages.iter().filter_map(Weak::upgrade)).any(|page| page.ringing.iter().any(is_set))
    }
}

pub(crate) struct Record {
    page: Arc<RecordPage>,
    slot: usize,
}

impl Record {
    pub fn bus(&self) -> u64 {
        self.page.memory.bus() + (self.slot * RECORD_STRIDE) as u64
    }

    /// Set while a core rings the record's doorbell.
    #[inline]
    pub fn ringing(&self) -> &AtomicBool {
        &self.page.ringing[self.slot % RECORDS_PER_PAGE].0
    }

    /// Only the queue's one doorbell stores here.
    #[inline]
    pub fn store(&self, value: u64) {
        let page = self.page.memory.pages()[0].cpu;
        // SAFETY: the slot lies in the page, which `self` keeps alive, and is this record's alone.
        unsafe {
            let word: NonNull<u64> = page.add(self.slot * RECORD_STRIDE).cast();
            VolatilePtr::new(word).write(value);
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.ringing().store(false, Ordering::Release);
        let others = !(1 << self.slot);
        self.page.used.fetch_and(others, Ordering::AcqRel);
    }
}
