//! Memory that all cores read and write, in pages that are replaced and never overwritten.
//!
//! So a reader sees each page whole, old or new, and what it has read stays as it was for as long
//! as a device takes to send it. A write of whole pages needs no copy.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, fence};

use crate::buffer::{Origin, Parts};
use crate::domain::page_at;
use crate::{Buffer, Domain, PAGE_SIZE, Page, Platform, Pool, Purpose, Span};

/// Tables of different sizes share their chunks, so that a resize loses no write.
const CHUNK_PAGES: usize = 64;

/// How many chunks of a table that has gone are freed in one turn.
pub(crate) const CHUNKS_PER_TURN: usize = 8;

fn pages_for(size: u64) -> usize {
    size.div_ceil(PAGE_SIZE as u64) as usize
}

fn chunks_for(size: u64) -> usize {
    size.div_ceil((CHUNK_PAGES * PAGE_SIZE) as u64) as usize
}

/// An entry has a page for as long as any table's size takes it in.
pub(crate) struct Chunk<P: Platform> {
    entries: [AtomicPtr<u8>; CHUNK_PAGES],
    domain: Arc<Domain<P>>,
}

impl<P: Platform> Drop for Chunk<P> {
    fn drop(&mut self) {
        // SAFETY: every pool that mapped the chunk has kept it until its pins had ended.
        unsafe { self.free_from(0) }
    }
}

impl<P: Platform> Chunk<P> {
    /// # Safety
    ///
    /// No core reaches the entries from `first` on, or has one of their pages pinned.
    unsafe fn free_from(&self, first: usize) {
        let entries = self.entries[first..].iter();
        let pages = entries.filter_map(|entry| NonNull::new(entry.swap(ptr::null_mut(), AcqRel)));
        let mut pages = pages
            .map(|cpu| page_at(cpu, self.domain.bus_offset))
            .collect();
        self.domain.withhold_listed(&mut pages);
        for page in pages {
            // SAFETY: the caller's promise.
            unsafe { self.domain.free(page) };
        }
    }
}

/// A range of bytes that start as zeroes. A core reaches them through a [`Mapping`].
pub struct PageTable<P: Platform> {
    chunks: Vec<Arc<Chunk<P>>>,
    /// The entries before this one all have a page.
    pages: usize,
    domain: Arc<Domain<P>>,
}

impl<P: Platform> PageTable<P> {
    /// A table of no bytes.
    pub fn new(domain: Arc<Domain<P>>) -> Self {
        let (chunks, pages) = Default::default();
        Self {
            chunks,
            pages,
            domain,
        }
    }

    /// The number of bytes.
    pub fn size(&self) -> u64 {
        (self.pages * PAGE_SIZE) as u64
    }

    /// Whether it has just the pages that `size` bytes take.
    pub fn is_cut_to(&self, size: u64) -> bool {
        self.pages == pages_for(size)
    }

    /// A table that shares the pages of the first `size` bytes with this one, or all that it has.
    /// Gives `None` if memory runs out.
    pub fn prefix(&self, size: u64) -> Option<Self> {
        let _resizing = self.domain.resizing.lock();
        let shared = &self.chunks[..chunks_for(size).min(self.chunks.len())];
        let mut chunks = Vec::new();
        chunks.try_reserve_exact(shared.len()).ok()?;
        chunks.extend_from_slice(shared);
        Some(Self {
            pages: self.pages.min(pages_for(size)),
            chunks,
            domain: self.domain.clone(),
        })
    }

    /// Gives up a bounded part of its end. Returns whether there was any.
    pub fn shed(&mut self) -> bool {
        let had_chunks = !self.chunks.is_empty();
        self.chunks
            .truncate(self.chunks.len().saturating_sub(CHUNKS_PER_TURN));
        self.pages = self.pages.min(self.chunks.len() * CHUNK_PAGES);
        had_chunks
    }

    /// Frees the pages past its end that it shared with a larger table, if that has gone.
    pub fn trim(&self) {
        let _resizing = self.domain.resizing.lock();
        if let (Some(last), first @ 1..) = (self.chunks.last(), self.pages % CHUNK_PAGES)
            && Arc::strong_count(last) == 1
        {
            fence(Acquire);
            // SAFETY: pools keep a table until their pins have ended, so no other table's reader
            // is left. The lock keeps a new one from being made meanwhile.
            unsafe { last.free_from(first) };
        }
    }

    /// Adds one page. It holds zeroes, unless a larger table had it and [`trim`](Self::trim) has
    /// not freed it since. Gives `None` if memory runs out.
    pub fn grow(&mut self) -> Option<()> {
        if self.pages == self.chunks.len() * CHUNK_PAGES {
            self.chunks.try_reserve(1).ok()?;
            self.chunks.push(Arc::new(Chunk {
                entries: [const { AtomicPtr::new(ptr::null_mut()) }; _],
                domain: self.domain.clone(),
            }));
        }
        let page = self.domain.allocate()?;
        // SAFETY: the page has just been allocated.
        unsafe { page.cpu.write_bytes(0, PAGE_SIZE) };
        let entry = &self.chunks[self.pages / CHUNK_PAGES].entries[self.pages % CHUNK_PAGES];
        if entry
            .compare_exchange(ptr::null_mut(), page.cpu.as_ptr(), Release, Relaxed)
            .is_err()
        {
            // SAFETY: a table that shares the chunk was first, so nothing has seen the page.
            unsafe { self.domain.free(page) };
        }
        self.pages += 1;
        Some(())
    }

    pub(crate) fn is_in(&self, domain: &Arc<Domain<P>>) -> bool {
        Arc::ptr_eq(&self.domain, domain)
    }

    pub(crate) fn into_chunks(self) -> Vec<Arc<Chunk<P>>> {
        self.chunks
    }
}

/// One core's access to a [`PageTable`], from [`Pool::map`].
///
/// Each method panics if it is given another pool, or a range that is not within the table.
pub struct Mapping<P: Platform> {
    table: Arc<PageTable<P>>,
    // These are copies, which spare each read two pointers to follow.
    chunks: NonNull<Arc<Chunk<P>>>,
    size: usize,
    bus_offset: u64,
    pool_id: usize,
    /// Its place in the pool's list.
    index: usize,
}

// SAFETY: `chunks` points into the table, which never changes once it is shared.
unsafe impl<P: Platform> Send for Mapping<P> {}

impl<P: Platform> Mapping<P> {
    pub(crate) fn new(table: Arc<PageTable<P>>, pool_id: usize, index: usize) -> Self {
        Self {
            chunks: NonNull::from(&table.chunks[..]).cast(),
            size: table.pages * PAGE_SIZE,
            bus_offset: table.domain.bus_offset,
            table,
            pool_id,
            index,
        }
    }

    pub(crate) fn into_index(self, pool: &Pool<P>) -> usize {
        self.pages(pool, 0, 0);
        self.index
    }

    /// The indexes of the pages that the bytes touch.
    #[inline(always)]
    fn pages(&self, pool: &Pool<P>, start: usize, len: usize) -> Range<usize> {
        let end = start.wrapping_add(len);
        assert!(
            start <= end && end <= self.size,
            "the bytes lie in the table"
        );
        assert!(self.pool_id == pool.spares.id(), "this pool has mapped it");
        // The size is whole pages, so the sum cannot overflow.
        start / PAGE_SIZE..(end + (PAGE_SIZE - 1)) >> PAGE_SIZE.ilog2()
    }

    /// # Safety
    ///
    /// `index` is from [`pages`](Self::pages).
    #[inline(always)]
    unsafe fn entry(&self, index: usize) -> &AtomicPtr<u8> {
        // SAFETY: the table has a chunk for each of its pages.
        &unsafe { self.chunks.add(index / CHUNK_PAGES).as_ref() }.entries[index % CHUNK_PAGES]
    }

    #[inline(always)]
    fn page(&self, entry: *mut u8) -> Page {
        // SAFETY: every entry within the table's size has a page.
        page_at(unsafe { NonNull::new_unchecked(entry) }, self.bus_offset)
    }

    /// The `len` bytes from `start`, as they are now. Later writes do not change the buffer.
    #[inline(always)]
    pub fn read(&self, pool: &mut Pool<P>, start: usize, len: u32) -> Buffer {
        let indexes = self.pages(pool, start, len as usize);
        pool.enter();
        let origin = Origin::Pinned(pool.reader.pin());
        // SAFETY: the indexes are the table's, and the pin keeps the pages that they have now.
        unsafe {
            let page = |nth| self.page(self.entry(indexes.start + nth).load(Acquire));
            pool.spares
                .make(origin, (start, len), indexes.end - indexes.start, page)
        }
    }

    /// Stores `range` of `data` at `start`, and gives how many of its bytes it has stored. That is
    /// zero while the pool lacks pages, and otherwise all that lie in the first 16 pages.
    ///
    /// If `range` is all of a writable buffer and fills whole pages, the table takes those pages
    /// over instead, and leaves `data` empty.
    #[inline(always)]
    pub fn write(
        &self,
        pool: &mut Pool<P>,
        start: usize,
        data: &mut Buffer,
        range: Range<usize>,
    ) -> usize {
        let indexes = self.pages(pool, start, range.len());
        if pool.limbo.page_count() >= pool.options.max_retired {
            pool.limbo.hurry();
            return 0;
        }
        pool.enter();
        if data.is_writable()
            && range == (0..data.len())
            && (start | range.end).is_multiple_of(PAGE_SIZE)
        {
            pool.spares.check(data);
            self.adopt(pool, indexes, &mut data.0);
            return range.end;
        }
        let count = indexes.len().min(Purpose::SCRATCH_PAGES);
        let Some(rest) = pool.make_room(count, Purpose::Table) else {
            return 0;
        };
        let (mut done, mut offset) = (0, start % PAGE_SIZE);
        for (index, fresh) in indexes.zip(&pool.free[rest..]) {
            let len = (range.len() - done).min(PAGE_SIZE - offset);
            // SAFETY: the index is the table's, the page was free, and the bytes fit into it.
            let old = unsafe {
                Span::copy_to(data.span(), range.start + done, len, fresh.cpu.add(offset));
                self.replace(self.entry(index), *fresh, offset..offset + len)
            };
            pool.limbo.retire(old);
            (done, offset) = (done + len, 0);
        }
        pool.free.truncate(rest);
        done
    }

    #[inline(never)]
    fn adopt(&self, pool: &mut Pool<P>, indexes: Range<usize>, data: &mut Parts) {
        pool.in_use -= data.pages.len();
        data.len = 0;
        for (index, page) in indexes.zip(data.pages.drain(..)) {
            // SAFETY: the index is the table's, and the buffer gives its page up.
            pool.limbo
                .retire(unsafe { self.replace(self.entry(index), page, 0..PAGE_SIZE) });
        }
    }

    /// Puts `fresh` in `entry`, with the old page's bytes outside `written`. Gives the old page.
    ///
    /// # Safety
    ///
    /// The caller owns `fresh`, and its pool has been entered.
    #[inline(always)]
    unsafe fn replace(&self, entry: &AtomicPtr<u8>, fresh: Page, written: Range<usize>) -> Page {
        let (mut old, new) = (entry.load(Acquire), fresh.cpu.as_ptr());
        loop {
            if written.len() < PAGE_SIZE {
                // SAFETY: the old page never changes, and outlives this turn.
                unsafe {
                    new.copy_from_nonoverlapping(old, written.start);
                    let (tail, len) = (written.end, PAGE_SIZE - written.end);
                    new.add(tail).copy_from_nonoverlapping(old.add(tail), len);
                }
            }
            if self.table.domain.epochs.has_one_core() {
                entry.store(new, Release);
                return self.page(old);
            }
            match entry.compare_exchange(old, new, AcqRel, Acquire) {
                Ok(_) => return self.page(old),
                // Another core has written other blocks of the page, which must not be lost.
                Err(newer) => old = newer,
            }
        }
    }
}

#[cfg(test)]
mod tests;
