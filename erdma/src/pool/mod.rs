//! A pool of pages that grows under load and shrinks when idle.

mod bytes;

pub use bytes::LeasedBytes;

use crate::memory::{pieces, resolve};
use crate::{Error, Machine, Memory, PAGE_SIZE, Page, Result};
use alloc::vec::Vec;
use core::ops::{Range, RangeBounds};
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

const WORD_BITS: usize = u64::BITS as usize;

/// The id of the newest pool. The default lease has 0, which no pool has.
static LAST_ID: AtomicU32 = AtomicU32::new(0);

/// The sizes of a [`Pool`], in pages.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolOptions {
    /// The pool grows and shrinks by this many.
    pub unit: usize,
    /// It never holds fewer. Rounded up to whole units.
    pub min: usize,
    /// It never holds more. Rounded down to whole units.
    pub max: usize,
    /// A unit is released once it has been spare for this long. Default: one second.
    pub idle: Duration,
}

impl PoolOptions {
    /// A pool of `min` to `max` pages, in steps of `unit`.
    pub fn new(unit: usize, min: usize, max: usize) -> Self {
        let idle = Duration::from_secs(1);
        Self {
            unit,
            min,
            max,
            idle,
        }
    }
}

/// Pages that are attached to one piece of work. Every pool but the one that gave it refuses it.
#[derive(Debug, Default, PartialEq, Eq)]
#[must_use = "its pages are lost unless it is detached"]
pub struct Lease {
    pool: u32,
    first: u32,
    count: u32,
}

impl Lease {
    /// The number of pages. The default lease has none.
    #[inline]
    pub fn page_count(&self) -> usize {
        self.count as usize
    }
}

#[derive(Clone, Copy)]
struct Entry {
    page: Page,
    /// The next page of the same lease.
    next: u32,
}

impl Entry {
    /// Stands where the pool has no unit.
    const ABSENT: Self = Self {
        page: Page {
            cpu: NonNull::dangling(),
            bus: 0,
        },
        next: 0,
    };
}

/// Pages for work that needs them only while it runs. It belongs to one core and takes no lock.
///
/// The lowest free pages go out first. That keeps a lease's pages adjacent where it can, and
/// leaves the last units free to be released. Pages keep their contents from lease to lease.
///
/// ```
/// # use erdma::{Machine, Pool, PoolOptions};
/// # fn example(machine: impl Machine) -> erdma::Result<()> {
/// let mut pool = Pool::new(machine.clone(), PoolOptions::new(512, 1024, 65_536))?;
/// if let Some(lease) = pool.attach(3) {
///     pool.write(&lease, 0, b"data")?;
///     let addresses: Vec<u64> = pool.pages(&lease).map(|page| page.bus).collect();
///     pool.detach(lease);
/// }
/// pool.shrink(machine.now());
/// # Ok(()) }
/// ```
pub struct Pool<M> {
    id: u32,
    /// One for each page of each place in `units`.
    entries: Vec<Entry>,
    /// A bit for each free entry.
    free_bits: Vec<u64>,
    /// No word before this one has a free bit.
    first_free_word: usize,
    free: usize,
    /// The least that `free` has been since `watched_since`.
    least_free: usize,
    watched_since: Option<Duration>,
    size: usize,
    units: Vec<Option<Memory>>,
    options: PoolOptions,
    machine: M,
}

impl<M: Machine> Pool<M> {
    /// Makes a pool and allocates its minimum.
    pub fn new(machine: M, mut options: PoolOptions) -> Result<Self> {
        Error::check_limit("pages in a pool", options.max, u32::MAX as usize)?;
        options.max -= options.max.checked_rem(options.unit).unwrap_or(options.max);
        if options.max == 0 || options.min > options.max {
            return Err(Error::Invalid(
                "a pool's maximum must hold one unit, and its minimum in whole units",
            ));
        }
        let next = |last: u32| last.checked_add(1);
        let last = LAST_ID.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        let mut pool = Self {
            id: last.map_err(|_| Error::Exhausted("pool ids"))? + 1,
            entries: Vec::new(),
            free_bits: Vec::new(),
            first_free_word: 0,
            free: 0,
            least_free: 0,
            watched_since: None,
            size: 0,
            units: Vec::new(),
            options,
            machine,
        };
        pool.grow_to_free(options.min)?;
        Ok(pool)
    }

    /// The pages that the pool holds now, attached or free.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The most pages that it can hold, and so the largest lease.
    pub fn max_size(&self) -> usize {
        self.options.max
    }

    /// The pages that are attached.
    pub fn in_use(&self) -> usize {
        self.size - self.free
    }

    /// Takes `count` pages, growing if it must. Gives `None` if they cannot be had now.
    #[inline(always)]
    pub fn attach(&mut self, count: usize) -> Option<Lease> {
        if count > self.free {
            core::hint::cold_path();
            self.grow_to_free(count).ok()?;
        }
        if count == 0 {
            return Some(Lease::default());
        }
        self.free -= count;
        self.least_free = self.least_free.min(self.free);
        let (first, count) = (self.take_lowest(), count as u32);
        if count > 1 {
            self.take_after(first, count - 1);
        }
        let pool = self.id;
        Some(Lease { pool, first, count })
    }

    /// Out of line, to keep the path of one page short.
    #[inline(never)]
    fn take_after(&mut self, mut last: u32, count: u32) {
        for _ in 0..count {
            let next = self.take_lowest();
            self.entries[last as usize].next = next;
            last = next;
        }
    }

    #[inline]
    fn take_lowest(&mut self) -> u32 {
        if self.free_bits[self.first_free_word] == 0 {
            self.skip_empty_words();
        }
        let word = &mut self.free_bits[self.first_free_word];
        let index = self.first_free_word * WORD_BITS + word.trailing_zeros() as usize;
        *word &= *word - 1;
        index as u32
    }

    #[cold]
    #[inline(never)]
    fn skip_empty_words(&mut self) {
        let later = self.free_bits[self.first_free_word..].iter();
        self.first_free_word += later.take_while(|&&word| word == 0).count();
    }

    /// Gives a lease's pages back. Another pool's lease changes nothing here, and its pages are
    /// lost: use [`try_detach`](Self::try_detach) if it could be one.
    #[inline]
    pub fn detach(&mut self, lease: Lease) {
        _ = self.try_detach(lease);
    }

    /// Gives a lease's pages back, or returns the lease if it is another pool's.
    #[inline]
    pub fn try_detach(&mut self, lease: Lease) -> Result<(), Lease> {
        if self.check_own(&lease).is_err() {
            return Err(lease);
        }
        self.free += lease.page_count();
        match lease.count {
            1 => self.mark_free(lease.first as usize),
            _ => self.mark_all_free(lease),
        }
        Ok(())
    }

    /// An empty lease is at home in any pool.
    #[inline]
    fn check_own(&self, lease: &Lease) -> Result<()> {
        if lease.pool != self.id {
            core::hint::cold_path();
            if lease.count != 0 {
                return Err(Error::Invalid("the lease belongs to another pool"));
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn mark_all_free(&mut self, lease: Lease) {
        let mut index = lease.first as usize;
        for _ in 0..lease.count {
            self.mark_free(index);
            index = self.entries[index].next as usize;
        }
    }

    #[inline]
    fn mark_free(&mut self, index: usize) {
        self.free_bits[index / WORD_BITS] |= 1 << (index % WORD_BITS);
        self.first_free_word = self.first_free_word.min(index / WORD_BITS);
    }

    /// The pages of a lease, in order. Another pool's lease has none here.
    #[inline]
    pub fn pages(&self, lease: &Lease) -> LeasePages<'_> {
        LeasePages {
            entries: &self.entries,
            next: lease.first,
            remaining: self.check_own(lease).map_or(0, |()| lease.count),
        }
    }

    /// Copies the bytes at `offset` in a lease into `buffer`.
    pub fn read(&self, lease: &Lease, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.check_own(lease)?;
        for (unit, start, part) in
            locate(&self.entries, &self.options, lease, offset, buffer.len())?
        {
            let memory = self.units[unit].as_ref().ok_or(Error::OutOfBounds)?;
            memory.read(start, &mut buffer[part])?;
        }
        Ok(())
    }

    /// Copies `bytes` in at `offset` in a lease.
    pub fn write(&mut self, lease: &Lease, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_own(lease)?;
        for (unit, start, part) in locate(&self.entries, &self.options, lease, offset, bytes.len())?
        {
            let memory = self.units[unit].as_mut().ok_or(Error::OutOfBounds)?;
            memory.write(start, &bytes[part])?;
        }
        Ok(())
    }

    /// A range of a lease, as a range of a unit for each page that it touches.
    pub(crate) fn pieces(
        &self,
        lease: &Lease,
        range: impl RangeBounds<usize>,
    ) -> Result<impl Iterator<Item = Result<(&Memory, Range<usize>)>>> {
        self.check_own(lease)?;
        let range = resolve(range, lease.page_count() * PAGE_SIZE)?;
        let located = locate(
            &self.entries,
            &self.options,
            lease,
            range.start,
            range.len(),
        )?;
        Ok(located.map(|(unit, start, part)| {
            let memory = self.units[unit].as_ref().ok_or(Error::OutOfBounds)?;
            Ok((memory, start..start + part.len()))
        }))
    }

    /// Releases the units that have been spare for the idle time.
    ///
    /// Returns when to call again, or `None` while the pool is at its minimum.
    pub fn shrink(&mut self, now: Duration) -> Option<Duration> {
        let due = |since: Duration| since.saturating_add(self.options.idle);
        if self.watched_since.is_none_or(|since| now >= due(since)) {
            if self.watched_since.is_some() {
                self.release_spare_units();
            }
            (self.watched_since, self.least_free) = (Some(now), self.free);
        }
        let since = self.watched_since.filter(|_| self.can_shrink())?;
        Some(since.saturating_add(self.options.idle))
    }

    fn can_shrink(&self) -> bool {
        self.size >= self.options.min + self.options.unit
    }

    fn release_spare_units(&mut self) {
        let unit_pages = self.options.unit;
        for unit in (0..self.units.len()).rev() {
            if self.least_free < unit_pages || !self.can_shrink() {
                break;
            }
            let is_free = |index| self.free_bits[index / WORD_BITS] >> (index % WORD_BITS) & 1 != 0;
            if !self.entries_of(unit).all(is_free) {
                continue;
            }
            for index in self.entries_of(unit) {
                self.free_bits[index / WORD_BITS] &= !(1 << (index % WORD_BITS));
                self.entries[index] = Entry::ABSENT;
            }
            self.units[unit] = None;
            self.size -= unit_pages;
            self.free -= unit_pages;
            self.least_free -= unit_pages;
        }
    }

    fn entries_of(&self, unit: usize) -> Range<usize> {
        unit * self.options.unit..(unit + 1) * self.options.unit
    }

    #[cold]
    fn grow_to_free(&mut self, count: usize) -> Result<()> {
        if count > self.options.max - self.in_use() {
            return Err(Error::Exhausted("pages of the pool"));
        }
        while self.free < count {
            self.add_unit()?;
        }
        Ok(())
    }

    fn add_unit(&mut self) -> Result<()> {
        let unit = match self.units.iter().position(Option::is_none) {
            Some(vacant) => vacant,
            None => self.add_place()?,
        };
        let memory = Memory::allocate_runs(&self.machine, self.options.unit * PAGE_SIZE)?;
        for (index, &page) in self.entries_of(unit).zip(memory.pages()) {
            self.entries[index].page = page;
            self.mark_free(index);
        }
        self.units[unit] = Some(memory);
        self.size += self.options.unit;
        self.free += self.options.unit;
        Ok(())
    }

    /// Extends the tables for one more unit, and returns its place.
    fn add_place(&mut self) -> Result<usize> {
        let reserved = self.entries.try_reserve(self.options.unit);
        reserved.map_err(|_| Error::OutOfMemory)?;
        let entries = self.entries.len() + self.options.unit;
        self.entries.resize(entries, Entry::ABSENT);
        self.free_bits.resize(entries.div_ceil(WORD_BITS), 0);
        self.units.push(None);
        Ok(self.units.len() - 1)
    }
}

/// Finds `length` bytes at `offset` in a lease. Each piece is a unit, an offset in that unit,
/// and a place among the bytes.
fn locate<'a>(
    entries: &'a [Entry],
    options: &PoolOptions,
    lease: &Lease,
    offset: usize,
    length: usize,
) -> Result<impl Iterator<Item = (usize, usize, Range<usize>)> + use<'a>> {
    let unit_pages = options.unit;
    let next = |&index: &usize| Some(entries.get(index)?.next as usize);
    let indexes = core::iter::successors(Some(lease.first as usize), next);
    let pieces = pieces(offset, length, lease.page_count() * PAGE_SIZE)?;
    let located = pieces.zip(indexes.skip(offset / PAGE_SIZE));
    Ok(located.map(move |((_, start, part), index)| {
        (
            index / unit_pages,
            index % unit_pages * PAGE_SIZE + start,
            part,
        )
    }))
}

/// The pages of a [`Lease`], from [`Pool::pages`].
#[derive(Clone)]
pub struct LeasePages<'a> {
    entries: &'a [Entry],
    next: u32,
    remaining: u32,
}

impl Iterator for LeasePages<'_> {
    type Item = Page;

    #[inline]
    fn next(&mut self) -> Option<Page> {
        self.remaining = self.remaining.checked_sub(1)?;
        let entry = self.entries.get(self.next as usize)?;
        self.next = entry.next;
        Some(entry.page)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining as usize, Some(self.remaining as usize))
    }
}

impl ExactSizeIterator for LeasePages<'_> {}
