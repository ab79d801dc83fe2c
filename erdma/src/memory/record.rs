//! Doorbell records: the copy of each doorbell that the adapter may read from memory.

use super::Memory;
use crate::{Machine, PAGE_SIZE, Result};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering};
use spin::Mutex;
use volatile::VolatilePtr;

/// A cache line each, since neighbours may belong to other cores.
const RECORD_STRIDE: usize = PAGE_SIZE / u64::BITS as usize;

struct RecordPage {
    memory: Memory,
    /// A bit for each record in use.
    used: AtomicU64,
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
}

pub(crate) struct Record {
    page: Arc<RecordPage>,
    slot: usize,
}

impl Record {
    pub fn bus(&self) -> u64 {
        self.page.memory.bus() + (self.slot * RECORD_STRIDE) as u64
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
        let others = !(1 << self.slot);
        self.page.used.fetch_and(others, Ordering::AcqRel);
    }
}
