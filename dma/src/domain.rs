//! What the pools of all cores share, so that pages can pass between them and the page tables.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use spin::mutex::SpinMutex;

use crate::epoch::{Epochs, OFFLINE};
use crate::{Page, Platform, Pool, PoolOptions};

/// A value on a cache line of its own.
#[repr(align(64))]
pub(crate) struct Line<T>(pub T);

/// The memory that a set of [`Pool`]s and their [`PageTable`](crate::PageTable)s draw on.
pub struct Domain<P: Platform> {
    platform: P,
    /// A page's bus address less its CPU address. It lets a table hold a page in one word.
    pub(crate) bus_offset: u64,
    pub(crate) epochs: Epochs,
    /// The pages that slow readers hold, by bus address.
    listed: Line<SpinMutex<BTreeMap<u64, Listing>>>,
    listed_count: AtomicUsize,
    /// Held while a table is shared with a new one, or trimmed.
    pub(crate) resizing: SpinMutex<()>,
    /// Replaced pages of pools that have gone, which the other pools' readers may hold.
    pub(crate) orphans: SpinMutex<Vec<Page>>,
    /// Set once a pool has gone while devices still read pages of tables.
    is_abandoned: AtomicBool,
}

#[derive(Default)]
struct Listing {
    readers: u32,
    /// No table has the page any more, so its last reader frees it.
    is_retired: bool,
}

impl<P: Platform> Domain<P> {
    /// Makes a domain, and one pool for each of `cores`. Gives `None` if memory runs out.
    pub fn new(
        platform: P,
        cores: usize,
        options: PoolOptions,
    ) -> Option<(Arc<Self>, Vec<Pool<P>>)> {
        let sample = Page::allocate(&platform)?;
        // SAFETY: it has just been allocated, and only its address is used.
        unsafe { sample.release(&platform) };
        let observed: Box<[_]> = (0..cores).map(|_| Line(AtomicU64::new(OFFLINE))).collect();
        let domain = Arc::new(Self {
            platform,
            bus_offset: offset_of(sample),
            epochs: Epochs::new(observed),
            listed: Line(SpinMutex::default()),
            listed_count: AtomicUsize::new(0),
            resizing: SpinMutex::new(()),
            orphans: SpinMutex::default(),
            is_abandoned: AtomicBool::new(false),
        });
        let pools = (0..cores).map(|core| Pool::new(domain.clone(), core, options));
        let pools = pools.collect::<Option<_>>()?;
        Some((domain, pools))
    }

    pub(crate) fn allocate(&self) -> Option<Page> {
        let page = Page::allocate(&self.platform)?;
        assert!(
            offset_of(page) == self.bus_offset,
            "frames are mapped in one line"
        );
        Some(page)
    }

    /// # Safety
    ///
    /// The page came from [`allocate`](Self::allocate), and nothing will touch it again.
    pub(crate) unsafe fn free(&self, page: Page) {
        if !self.is_abandoned.load(Acquire) {
            // SAFETY: the caller's promise.
            unsafe { page.release(&self.platform) }
        }
    }

    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Release);
    }

    /// Keeps `pages` from being used again until [`unlist`](Self::unlist).
    pub(crate) fn list(&self, pages: &[Page]) {
        let mut listed = self.listed.0.lock();
        for page in pages {
            listed.entry(page.bus).or_default().readers += 1;
        }
        self.listed_count.store(listed.len(), Release);
    }

    /// Adds those of `pages` to `free` that nobody needs any more.
    #[cold]
    pub(crate) fn unlist(&self, pages: &[Page], free: &mut Vec<Page>) {
        let mut listed = self.listed.0.lock();
        for page in pages {
            if let Some(listing) = listed.get_mut(&page.bus) {
                listing.readers -= 1;
                if listing.readers == 0 {
                    free.extend(listing.is_retired.then_some(*page));
                    listed.remove(&page.bus);
                }
            }
        }
        self.listed_count.store(listed.len(), Release);
    }

    /// Takes the listed pages out of `retired`, and leaves each to its last reader.
    pub(crate) fn withhold_listed(&self, retired: &mut Vec<Page>) {
        if self.listed_count.load(Acquire) > 0 {
            let mut listed = self.listed.0.lock();
            retired.retain(|page| {
                let listing = listed.get_mut(&page.bus);
                listing.map(|it| it.is_retired = true).is_none()
            });
        }
    }
}

impl<P: Platform> Drop for Domain<P> {
    fn drop(&mut self) {
        let mut pages = core::mem::take(self.orphans.get_mut());
        self.withhold_listed(&mut pages);
        for page in pages {
            // SAFETY: every pool has gone, and one that left pins has abandoned the domain.
            unsafe { self.free(page) };
        }
    }
}

fn offset_of(page: Page) -> u64 {
    page.bus.wrapping_sub(page.cpu.addr().get() as u64)
}

/// The page at `cpu`, in a domain with this `bus_offset`.
#[inline(always)]
pub(crate) fn page_at(cpu: NonNull<u8>, bus_offset: u64) -> Page {
    let bus = bus_offset.wrapping_add(cpu.addr().get() as u64);
    Page { cpu, bus }
}
