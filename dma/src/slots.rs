//! Equal receive buffers, laid end to end in scattered pages.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, fence};

use crate::buffer::Origin;
use crate::{Buffer, PAGE_SIZE, Page, Platform, Pool, Span};

/// The size of what starts each slot. Slots are multiples of it, so none crosses a page.
pub const HEADER_SIZE: usize = 64;

/// The frames, which the slots share with an adapter that receives into them.
struct Owner<P: Platform> {
    platform: P,
    pages: Vec<Page>,
    is_abandoned: AtomicBool,
}

impl<P: Platform> Drop for Owner<P> {
    fn drop(&mut self) {
        if !*self.is_abandoned.get_mut() {
            // SAFETY: the pages are its own, and no slot is lent.
            self.pages
                .iter()
                .for_each(|page| unsafe { page.release(&self.platform) });
        }
    }
}

/// Each method panics if it is given a slot, or a range of one, that does not exist.
pub struct Slots<P: Platform> {
    owner: Arc<Owner<P>>,
    /// Where each slot starts, and whether a buffer is on loan from it.
    slots: Box<[(NonNull<u8>, AtomicBool)]>,
    slot_size: u32,
}

// SAFETY: the pointers lead into the pages, which `&mut self` guards.
unsafe impl<P: Platform> Send for Slots<P> {}

impl<P: Platform> Slots<P> {
    /// `count` zeroed slots of at least `size` bytes each. Gives `None` if memory runs out.
    pub fn new(platform: &P, count: u16, size: u32) -> Option<Self> {
        let slot_size = (size as usize).max(1).next_multiple_of(HEADER_SIZE);
        let mut owner = Owner {
            platform: platform.clone(),
            pages: Vec::new(),
            is_abandoned: AtomicBool::new(false),
        };
        let page_count = (usize::from(count) * slot_size).div_ceil(PAGE_SIZE);
        owner.pages.try_reserve_exact(page_count).ok()?;
        for _ in 0..page_count {
            let page = owner.pages.push_mut(Page::allocate(platform)?);
            // SAFETY: the page has just been allocated.
            unsafe { page.cpu.write_bytes(0, PAGE_SIZE) };
        }
        let slots = (0..usize::from(count)).map(|slot| {
            let start = slot * slot_size;
            // SAFETY: the offset lies within the page.
            let cpu = unsafe { owner.pages[start / PAGE_SIZE].cpu.add(start % PAGE_SIZE) };
            (cpu, AtomicBool::new(false))
        });
        Some(Self {
            slots: slots.collect(),
            owner: Arc::new(owner),
            slot_size: slot_size.try_into().ok()?,
        })
    }

    /// The pages, and what keeps them allocated, for an adapter that is to receive into them.
    pub fn share(&self) -> (&[Page], impl Send + Sync + use<P>) {
        (&self.owner.pages, self.owner.clone())
    }

    /// Where `slot` lies, as bytes from the start of the first page.
    #[inline]
    pub fn range(&self, slot: u16) -> Range<usize> {
        let start = usize::from(slot) * self.slot_size as usize;
        start..start + self.slot_size as usize
    }

    /// A copy of the start of `slot`.
    #[inline(always)]
    pub fn header(&self, slot: u16) -> [u8; HEADER_SIZE] {
        // An adapter may have written it since the last look.
        fence(Acquire);
        // SAFETY: the header lies within one of the pages.
        unsafe { self.slots[usize::from(slot)].0.cast().read() }
    }

    /// Whether a buffer is on loan from `slot`.
    #[inline(always)]
    pub fn is_lent(&self, slot: u16) -> bool {
        self.slots[usize::from(slot)].1.load(Acquire)
    }

    /// How many bytes follow the header in each slot.
    pub fn data_size(&self) -> usize {
        self.slot_size as usize - HEADER_SIZE
    }

    /// Copies `bytes` to `offset` in `slot`, which must not be lent.
    pub fn write(&mut self, slot: u16, offset: usize, bytes: &[u8]) {
        let span = self.unlent(slot, offset, bytes.len());
        // SAFETY: nothing else can reach a slot that is not lent.
        unsafe { span.write(0, bytes) }
    }

    #[inline(always)]
    fn unlent(&self, slot: u16, offset: usize, len: usize) -> Span<'_> {
        let (size, is_lent) = (self.slot_size as usize, &self.slots[usize::from(slot)].1);
        assert!(offset <= size && len <= size - offset && !is_lent.load(Acquire));
        let start = self.range(slot).start + offset;
        let pages = &self.owner.pages[start / PAGE_SIZE..(start + len).div_ceil(PAGE_SIZE)];
        // SAFETY: the owner keeps the pages, and these are the ones that the bytes touch.
        unsafe { Span::within(pages, start % PAGE_SIZE, len) }
    }

    /// Lends `len` bytes at `offset` after the header of `slot`, until the buffer is released.
    #[inline(always)]
    pub fn lend(&mut self, pool: &mut Pool<P>, slot: u16, offset: u32, len: u32) -> Buffer {
        let span = self.unlent(slot, HEADER_SIZE + offset as usize, len as usize);
        let is_lent = &self.slots[usize::from(slot)].1;
        is_lent.store(true, Relaxed);
        let (origin, pages) = (Origin::Lent(is_lent.into()), span.pages());
        // SAFETY: while the flag is set, the slot is neither written nor freed.
        unsafe {
            pool.spares
                .make(origin, (span.offset(), len), pages.len(), |nth| pages[nth])
        }
    }
}

impl<P: Platform> Drop for Slots<P> {
    fn drop(&mut self) {
        if self.slots.iter().any(|(_, is_lent)| is_lent.load(Acquire)) {
            self.owner.is_abandoned.store(true, Relaxed);
            // A vector moves without touching the flags, which buffers still point to.
            mem::forget(mem::take(&mut self.slots).into_vec());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Heap;
    use crate::{Domain, PoolOptions};

    #[test]
    fn a_lent_slot_outlives_its_owner_and_a_returned_one_does_not() {
        for is_returned in [true, false] {
            let heap = Heap::default();
            let options = PoolOptions {
                unit: 1,
                min: 0,
                max_retired: 0,
            };
            let pool = &mut Domain::new(heap.clone(), 1, options).unwrap().1[0];
            let before = heap.frames_in_use();
            let mut slots = Slots::new(&heap, 2, 4160).unwrap();
            slots.write(1, HEADER_SIZE + 3960, b"across the pages");
            let lent = slots.lend(pool, 1, 3960, 16);
            let mut seen = [0; 16];
            lent.span().read(0, &mut seen);
            assert_eq!((&seen, lent.span().pages().len()), (b"across the pages", 2));
            if is_returned {
                pool.release(lent);
            }
            drop(slots);
            assert_eq!(
                heap.frames_in_use() - before,
                if is_returned { 0 } else { 3 }
            );
        }
    }
}
