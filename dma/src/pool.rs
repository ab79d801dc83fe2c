//! One core's free pages. It grows under load, shrinks when idle, and takes no lock.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Release;
use core::time::Duration;

use crate::buffer::{Origin, Spares};
use crate::epoch::Reader;
use crate::limbo::Limbo;
use crate::{Buffer, Domain, Grace, Mapping, PAGE_SIZE, Page, PageTable, Platform};

/// Pages are given back to the machine once they have been spare for this long.
const IDLE: Duration = Duration::from_secs(1);
/// The most that are given back at a time, which keeps the turn short.
const MOST_RELEASED: usize = 8192;
/// How long writers may wait for this core's pins, before those are listed page by page.
const PIN_PATIENCE: Duration = Duration::from_millis(2);

/// The sizes of a [`Pool`], in pages.
#[derive(Clone, Copy, Debug)]
pub struct PoolOptions {
    /// It grows by this many.
    pub unit: usize,
    /// It keeps this many for data, beside its reserve.
    pub min: usize,
    /// Writes to tables wait while this many replaced pages have yet to come back.
    pub max_retired: usize,
}

/// What pages are taken for. Each purpose leaves a reserve to those after it, so commands that
/// have their data can finish on a machine that has no memory left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Data that a host sends or takes, at a pace of its own choosing.
    Data,
    /// Room to work in, of up to [`Purpose::SCRATCH_PAGES`].
    Scratch,
    /// New pages for a table.
    Table,
}

impl Purpose {
    /// How many pages of scratch memory can always be had, in the end.
    pub const SCRATCH_PAGES: usize = 16;

    #[inline(always)]
    const fn reserve(self) -> usize {
        match self {
            Self::Data => 2 * Self::SCRATCH_PAGES,
            Self::Scratch => Self::SCRATCH_PAGES,
            Self::Table => 0,
        }
    }
}

/// Makes one core's [`Buffer`]s, and takes them back. Pages keep their contents between uses.
pub struct Pool<P: Platform> {
    pub(crate) domain: Arc<Domain<P>>,
    pub(crate) spares: Spares,
    pub(crate) reader: Reader,
    pub(crate) limbo: Limbo<P>,
    /// A stack, so that pages which go back together come out together.
    pub(crate) free: Vec<Page>,
    /// The pages that buffers own.
    pub(crate) in_use: usize,
    pub(crate) options: PoolOptions,
    /// The tables that this core may hold pages of, though their mappings are dropped.
    mapped: Vec<Option<Arc<PageTable<P>>>>,
    /// The least that `free` has held since `watched_since`.
    least_free: usize,
    watched_since: Duration,
    held_back_since: Option<Duration>,
}

impl<P: Platform> Pool<P> {
    pub(crate) fn new(domain: Arc<Domain<P>>, core: usize, options: PoolOptions) -> Option<Self> {
        let mut pool = Self {
            domain,
            spares: Spares::new(),
            reader: Reader::new(core),
            limbo: Limbo::new(),
            free: Vec::new(),
            in_use: 0,
            options,
            mapped: Vec::new(),
            least_free: 0,
            watched_since: Duration::ZERO,
            held_back_since: None,
        };
        pool.grow(pool.least_size());
        (pool.size() == pool.least_size()).then_some(pool)
    }

    /// The pages that it holds now, in use or not.
    pub fn size(&self) -> usize {
        self.free.len() + self.in_use + self.limbo.page_count()
    }

    fn least_size(&self) -> usize {
        self.options.min + Purpose::Data.reserve()
    }

    /// A writable buffer of `len` bytes with any contents, unless memory has run out for now.
    #[inline(always)]
    pub fn allocate(&mut self, len: u32, purpose: Purpose) -> Option<Buffer> {
        let count = (len as usize).div_ceil(PAGE_SIZE);
        let rest = self.make_room(count, purpose)?;
        self.in_use += count;
        let pages = &self.free[rest..];
        // SAFETY: the pages leave the stack for the buffer.
        let buffer = unsafe {
            self.spares
                .make(Origin::Pool, (0, len), pages.len(), |nth| pages[nth])
        };
        self.free.truncate(rest);
        Some(buffer)
    }

    /// Sees to it that `count` pages may be taken, and gives how many stay free then.
    #[inline(always)]
    pub(crate) fn make_room(&mut self, count: usize, purpose: Purpose) -> Option<usize> {
        let needed = count + purpose.reserve();
        if self.free.len() < needed && !self.grow_to(needed) {
            return None;
        }
        let rest = self.free.len() - count;
        self.least_free = self.least_free.min(rest);
        Some(rest)
    }

    #[cold]
    fn grow_to(&mut self, needed: usize) -> bool {
        self.limbo.hurry();
        self.grow((needed - self.free.len()).next_multiple_of(self.options.unit));
        self.free.len() >= needed
    }

    /// Adds as many of `count` pages as the machine has.
    fn grow(&mut self, count: usize) {
        // With room for all that is out, a release never needs the heap.
        let room = self.size() + count - self.free.len();
        if self.free.try_reserve(room).is_ok() {
            self.free
                .extend((0..count).map_while(|_| self.domain.allocate()));
        }
    }

    /// Takes back a buffer of any origin.
    ///
    /// # Panics
    ///
    /// If another pool made it.
    #[inline(always)]
    pub fn release(&mut self, buffer: Buffer) {
        self.spares.check(&buffer);
        let pages = &buffer.0.pages[..];
        match (buffer.0.origin, pages) {
            (Origin::Pinned(phase), _) => self.reader.unpin(phase),
            (Origin::Pool, &[page]) => {
                self.in_use -= 1;
                self.free.push(page);
            }
            // SAFETY: slots that are dropped while one is lent leak their flags.
            (Origin::Lent(flag), _) => unsafe { flag.as_ref() }.store(false, Release),
            _ => self.take_pages_back(&buffer),
        }
        self.spares.keep(buffer);
    }

    #[inline(never)]
    fn take_pages_back(&mut self, Buffer(parts): &Buffer) {
        if parts.origin == Origin::Listed {
            return self.domain.unlist(&parts.pages, &mut self.free);
        }
        self.in_use -= parts.pages.len();
        self.free.extend_from_slice(&parts.pages);
    }

    /// Frees the pages of `buffer`, if there is one.
    #[inline(always)]
    pub fn release_any(&mut self, buffer: Option<Buffer>) {
        if let Some(buffer) = buffer {
            self.release(buffer);
        }
    }

    /// Gives this core access to `table`.
    ///
    /// # Panics
    ///
    /// If the table is of another domain.
    pub fn map(&mut self, table: Arc<PageTable<P>>) -> Mapping<P> {
        assert!(table.is_in(&self.domain), "a table stays in its domain");
        let vacant = self.mapped.iter().rposition(Option::is_none);
        let index = vacant.unwrap_or_else(|| {
            self.mapped.push(None);
            self.mapped.len() - 1
        });
        self.mapped[index] = Some(table.clone());
        Mapping::new(table, self.spares.id(), index)
    }

    /// Ends that access. The table's memory goes back over the next turns, unless others keep it.
    pub fn unmap(&mut self, mapping: Mapping<P>) {
        let index = mapping.into_index(self);
        if let Some(table) = self.mapped[index].take() {
            self.limbo.retire_table(table);
        }
    }

    /// Whether memory of an unmapped table has yet to go back.
    pub fn is_unmapping(&self) -> bool {
        self.limbo.has_tables()
    }

    /// Says that this core is about to act on what it sees, so that a [`Grace`] waits for its turn.
    #[inline(always)]
    pub fn enter(&mut self) {
        self.reader.enter(&self.domain.epochs);
    }

    /// Starts to wait for the turns that cores have [entered](Self::enter) by now.
    pub fn start_grace(&self) -> Grace {
        Grace(self.domain.epochs.start())
    }

    /// Whether those turns have all ended.
    pub fn has_passed(&self, grace: Grace) -> bool {
        self.domain.epochs.all_have_reached(grace.0)
    }

    /// Ends one of the core's turns. After one that `is_idle`, the core may sleep.
    ///
    /// Returns true if writers have waited too long for buffers that this core has read from
    /// tables. The caller then passes each buffer that it holds to [`hold`](Self::hold).
    #[inline]
    pub fn end_turn(&mut self, now: Duration, is_idle: bool) -> bool {
        let is_held_back = self.reader.advance(&self.domain.epochs, is_idle);
        self.limbo.reclaim(&self.domain, &mut self.free);
        if !is_held_back {
            self.held_back_since = None;
            return false;
        }
        now >= *self.held_back_since.get_or_insert(now) + PIN_PATIENCE
    }

    /// Lets `buffer` be kept for long without holding up writers, if they wait for it now.
    pub fn hold(&mut self, buffer: &mut Buffer) {
        if matches!(buffer.0.origin, Origin::Pinned(phase) if self.reader.is_awaited(phase)) {
            self.hold_for_good(buffer);
        }
    }

    /// The same for a buffer that will be out of the caller's reach for a while.
    pub fn hold_for_good(&mut self, buffer: &mut Buffer) {
        self.spares.check(buffer);
        if let Origin::Pinned(phase) = buffer.0.origin {
            self.domain.list(&buffer.0.pages);
            buffer.0.origin = Origin::Listed;
            self.reader.unpin(phase);
        }
    }

    /// Gives pages that have long been spare back to the machine. Call it a few times a second.
    pub fn shrink(&mut self, now: Duration) {
        self.limbo.hurry();
        // Pages that a slow reader held have gone to that reader's pool.
        self.grow(self.least_size().saturating_sub(self.size()));
        if now < self.watched_since + IDLE {
            return;
        }
        let excess = self.size().saturating_sub(self.least_size());
        let spare = self.least_free.min(self.free.len());
        for page in self.free.drain(..excess.min(spare).min(MOST_RELEASED)) {
            // SAFETY: it was free.
            unsafe { self.domain.free(page) };
        }
        if excess > 0 && spare > 0 && self.size() == self.least_size() {
            self.spares.trim();
        }
        (self.watched_since, self.least_free) = (now, self.free.len());
    }
}

impl<P: Platform> Drop for Pool<P> {
    fn drop(&mut self) {
        for page in self.free.drain(..) {
            // SAFETY: it was free.
            unsafe { self.domain.free(page) };
        }
        self.domain.orphans.lock().extend(self.limbo.take_pages());
        match self.reader.has_pins() {
            true => self.domain.abandon(),
            false => self.reader.go_offline(&self.domain.epochs),
        }
    }
}
