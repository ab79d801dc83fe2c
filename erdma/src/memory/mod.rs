//! Memory that the adapter can reach: the one owned type, and the rings and tables built on it.
#![allow(unsafe_code)]

mod allocation;
pub(crate) mod mtt;
pub(crate) mod record;
pub(crate) mod records;
pub(crate) mod ring;

use crate::{Error, Frames, Machine, PAGE_SIZE, Result};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use allocation::Allocation;
use core::ops::{Bound, Range, RangeBounds};
use core::ptr::{self, NonNull};
use core::sync::atomic::{Ordering, fence};
use core::{fmt, iter};
use zerocopy::{FromBytes, IntoBytes};

/// Where one 4 KiB page is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    /// Where the CPU finds it.
    pub cpu: NonNull<u8>,
    /// Where the adapter finds it.
    pub bus: u64,
}

// SAFETY: a `Page` only describes memory. Every access through it needs `unsafe`.
unsafe impl Send for Page {}
// SAFETY: as above.
unsafe impl Sync for Page {}

/// Keeps pages alive. The adapter's objects hold one until they are destroyed.
pub(crate) struct Backing {
    pages: Box<[Page]>,
    bus_domain: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Backing {
    /// Checks that a device in `bus_domain` finds these pages at their bus addresses.
    pub fn check_domain(&self, bus_domain: usize) -> Result<()> {
        let same = (self.bus_domain == bus_domain).then_some(());
        same.ok_or(Error::Invalid("the memory belongs to another bus domain"))
    }
}

/// Whole pages that need not be adjacent, seen as one range of bytes. It backs rings and regions.
///
/// The adapter may change the bytes at any time, so they are copied and never borrowed. The
/// pages are released once this value is dropped and the adapter has let go of them.
///
/// ```
/// # fn example(machine: impl erdma::Machine) -> erdma::Result<()> {
/// let mut memory = erdma::Memory::allocate(&machine, 8192)?;
/// memory.write(4094, b"across")?;
/// assert_eq!(&memory.read_value::<[u8; 6]>(4094)?, b"across");
/// # Ok(()) }
/// ```
pub struct Memory {
    backing: Arc<Backing>,
}

impl Memory {
    /// Allocates at least `size` zeroed bytes, a frame at a time.
    pub fn allocate(machine: &impl Machine, size: usize) -> Result<Self> {
        Self::from_allocator(machine, size, 1..=1)
    }

    /// As [`allocate`](Self::allocate), but in the longest runs that the machine can spare.
    pub fn allocate_runs(machine: &impl Machine, size: usize) -> Result<Self> {
        Self::from_allocator(machine, size, 1..=size.div_ceil(PAGE_SIZE))
    }

    /// As [`allocate`](Self::allocate), but in one run.
    pub(crate) fn allocate_contiguous(machine: &impl Machine, size: usize) -> Result<Self> {
        let count = size.div_ceil(PAGE_SIZE);
        Self::from_allocator(machine, size, count..=count)
    }

    fn from_allocator(
        machine: &impl Machine,
        size: usize,
        run_lengths: core::ops::RangeInclusive<usize>,
    ) -> Result<Self> {
        let allocation = Allocation::new(machine, size.div_ceil(PAGE_SIZE), run_lengths)?;
        let pages = list_pages(allocation.runs())?;
        let mut memory = Self::new(machine, pages, allocation);
        memory.zero();
        Ok(memory)
    }

    /// Wraps the caller's own frames, in order, with their contents.
    ///
    /// `owner` is dropped when neither the driver nor the adapter will touch them again, so its
    /// `Drop` is the place to free them. Regions over large aligned runs use huge pages.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the runs are all that [`Machine::allocate`] promises of its own:
    /// in particular, nothing else uses them.
    pub unsafe fn lend(
        machine: &impl Machine,
        runs: &[Frames],
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let aligned = |run: &Frames| {
            run.cpu.addr().get().is_multiple_of(PAGE_SIZE)
                && run.bus.is_multiple_of(PAGE_SIZE as u64)
        };
        if !runs.iter().all(aligned) {
            return Err(Error::Invalid("lent frames must be aligned to 4 KiB"));
        }
        Ok(Self::new(machine, list_pages(runs)?, owner))
    }

    fn new(machine: &impl Machine, pages: Box<[Page]>, owner: impl Send + Sync + 'static) -> Self {
        let backing = Arc::new(Backing {
            pages,
            bus_domain: machine.bus_domain(),
            _owner: Box::new(owner),
        });
        Self { backing }
    }

    /// The size in bytes: a whole number of pages, and at least one.
    #[inline]
    pub fn size(&self) -> usize {
        self.pages().len() * PAGE_SIZE
    }

    /// The pages, in order.
    #[inline]
    pub fn pages(&self) -> &[Page] {
        &self.backing.pages
    }

    /// Copies the bytes at `offset` into `buffer`.
    ///
    /// Every call looks afresh, and after the calls before it, so a loop can wait for a peer's
    /// write. Bytes that the adapter is writing just then may be a mix of old and new.
    #[inline]
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        forget_earlier_loads();
        self.for_each_piece(offset, buffer.len(), |source, part| {
            let target = &mut buffer[part];
            // SAFETY: the piece lies in a page that `self` keeps alive and never lends out.
            unsafe { ptr::copy_nonoverlapping(source, target.as_mut_ptr(), target.len()) }
        })
    }

    /// Copies a value out from `offset`, which need not be aligned, as [`read`](Self::read) does.
    #[inline]
    pub fn read_value<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        if let Some(source) = self.within_one_page(offset, size_of::<T>()) {
            forget_earlier_loads();
            // SAFETY: the bytes lie in a page that `self` keeps alive, and any bytes make a `T`.
            return Ok(unsafe { source.cast::<T>().read_unaligned() });
        }
        core::hint::cold_path();
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Copies `bytes` in at `offset`.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.for_each_piece(offset, bytes.len(), |target, part| {
            let source = &bytes[part];
            // SAFETY: as in `read`, and `&mut self` keeps other cores away.
            unsafe { ptr::copy_nonoverlapping(source.as_ptr(), target, source.len()) }
        })
    }

    /// Sets every byte to zero.
    pub fn zero(&mut self) {
        for page in self.pages() {
            // SAFETY: `self` keeps the page alive, and `&mut self` keeps other cores away.
            unsafe { page.cpu.write_bytes(0, PAGE_SIZE) }
        }
    }

    #[inline]
    fn within_one_page(&self, offset: usize, length: usize) -> Option<*mut u8> {
        let page = self.pages().get(offset / PAGE_SIZE)?;
        let start = offset % PAGE_SIZE;
        (length <= PAGE_SIZE - start).then(|| page.cpu.as_ptr().wrapping_add(start))
    }

    /// Calls `copy` with each piece's address and its place among the `length` bytes.
    #[inline]
    fn for_each_piece(
        &self,
        offset: usize,
        length: usize,
        mut copy: impl FnMut(*mut u8, Range<usize>),
    ) -> Result<()> {
        if let Some(address) = self.within_one_page(offset, length) {
            copy(address, 0..length);
            return Ok(());
        }
        for (page, start, part) in pieces(offset, length, self.size())? {
            copy(self.pages()[page].cpu.as_ptr().wrapping_add(start), part);
        }
        Ok(())
    }

    /// The bus address of the first byte.
    pub(crate) fn bus(&self) -> u64 {
        self.pages()[0].bus
    }

    /// A hold on the pages, for an object of a device in `bus_domain`.
    pub(crate) fn share(&self, bus_domain: usize) -> Result<Arc<Backing>> {
        self.backing.check_domain(bus_domain)?;
        Ok(self.backing.clone())
    }

    pub(crate) fn backing(&self) -> &Arc<Backing> {
        &self.backing
    }

    /// The pages that hold a range of bytes, and the offset of the range in the first.
    pub(crate) fn span(&self, range: &Range<usize>) -> Result<(&[Page], usize)> {
        if range.is_empty() {
            return Err(Error::Invalid("a region needs at least one byte"));
        }
        let pages = range.start / PAGE_SIZE..range.end.div_ceil(PAGE_SIZE);
        let pages = self.pages().get(pages).ok_or(Error::OutOfBounds)?;
        Ok((pages, range.start % PAGE_SIZE))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} pages)", self.pages().len())
    }
}

/// Keeps later loads from being merged with earlier ones, or moved before them. It is no
/// instruction on x86, whereas volatile copies would go a byte at a time.
#[inline(always)]
fn forget_earlier_loads() {
    fence(Ordering::Acquire);
}

fn list_pages(runs: &[Frames]) -> Result<Box<[Page]>> {
    let count = runs.iter().map(|run| run.count).sum();
    if count == 0 {
        return Err(Error::Invalid("memory needs at least one page"));
    }
    let mut pages = try_vec(count)?;
    for run in runs {
        pages.extend((0..run.count).map(|index| Page {
            // SAFETY: the page lies within its run.
            cpu: unsafe { run.cpu.add(index * PAGE_SIZE) },
            bus: run.bus + (index * PAGE_SIZE) as u64,
        }));
    }
    Ok(pages.into())
}

/// Cuts `length` bytes at `offset`, out of `size`, at page boundaries. Each piece is a page's
/// index, an offset in that page, and a place among the `length` bytes.
pub(crate) fn pieces(
    offset: usize,
    length: usize,
    size: usize,
) -> Result<impl Iterator<Item = (usize, usize, Range<usize>)>> {
    if offset > size || length > size - offset {
        return Err(Error::OutOfBounds);
    }
    let mut done = 0;
    Ok(iter::from_fn(move || {
        let (page, start) = ((offset + done) / PAGE_SIZE, (offset + done) % PAGE_SIZE);
        let part = done..length.min(done + PAGE_SIZE - start);
        done = part.end;
        (!part.is_empty()).then_some((page, start, part))
    }))
}

/// Resolves `range` within `size` bytes.
#[inline]
pub(crate) fn resolve(range: impl RangeBounds<usize>, size: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(size),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= size => Ok(start..end),
        _ => Err(Error::OutOfBounds),
    }
}

/// An empty vector with room for `capacity` items, whose size a caller chose.
pub(crate) fn try_vec<T>(capacity: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let reserved = items.try_reserve_exact(capacity);
    reserved.map_err(|_| Error::OutOfMemory)?;
    Ok(items)
}

/// `count` default values.
pub(crate) fn try_defaults<T: Default>(count: usize) -> Result<Box<[T]>> {
    let mut items = try_vec(count)?;
    items.resize_with(count, T::default);
    Ok(items.into())
}
