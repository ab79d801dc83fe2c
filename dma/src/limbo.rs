//! Pages and tables that one core has let go of, while readers on any core may still hold them.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;

use crate::table::{CHUNKS_PER_TURN, Chunk};
use crate::{Domain, Page, PageTable, Platform};

/// How many pages share the cost of an epoch.
const BATCH_PAGES: usize = 128;

/// A wait for every core to finish what it began before. See [`Pool::has_passed`].
///
/// [`Pool::has_passed`]: crate::Pool::has_passed
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grace(pub(crate) u64);

struct Batch<P: Platform> {
    pages: Vec<Page>,
    tables: Vec<Arc<PageTable<P>>>,
}

impl<P: Platform> Batch<P> {
    fn new() -> Self {
        let (pages, tables) = (Vec::with_capacity(2 * BATCH_PAGES), Vec::new());
        Self { pages, tables }
    }
}

pub(crate) struct Limbo<P: Platform> {
    open: Batch<P>,
    /// It is free once every core has reached `sealed_in`.
    sealed: Batch<P>,
    sealed_in: Option<u64>,
    dying: Vec<Arc<Chunk<P>>>,
    /// Whether the next turn has work here.
    is_due: bool,
}

impl<P: Platform> Limbo<P> {
    pub fn new() -> Self {
        Self {
            open: Batch::new(),
            sealed: Batch::new(),
            sealed_in: None,
            dying: Vec::new(),
            is_due: false,
        }
    }

    #[inline]
    pub fn page_count(&self) -> usize {
        self.open.pages.len() + self.sealed.pages.len()
    }

    /// Gives up the pages, for a pool that goes.
    pub fn take_pages(&mut self) -> impl Iterator<Item = Page> {
        self.open.pages.drain(..).chain(self.sealed.pages.drain(..))
    }

    pub fn has_tables(&self) -> bool {
        !(self.open.tables.is_empty() && self.sealed.tables.is_empty() && self.dying.is_empty())
    }

    #[inline(always)]
    pub fn retire(&mut self, page: Page) {
        self.open.pages.push(page);
    }

    pub fn retire_table(&mut self, table: Arc<PageTable<P>>) {
        self.open.tables.push(table);
        self.is_due = true;
    }

    /// Has the pages come back without waiting for a full batch.
    pub fn hurry(&mut self) {
        self.is_due |= !self.open.pages.is_empty();
    }

    /// Adds the pages that no reader holds any more to `free`.
    #[inline]
    pub fn reclaim(&mut self, domain: &Domain<P>, free: &mut Vec<Page>) {
        if self.is_due || self.open.pages.len() >= BATCH_PAGES {
            self.take_turn(domain, free);
        }
    }

    #[inline(never)]
    fn take_turn(&mut self, domain: &Domain<P>, free: &mut Vec<Page>) {
        match self.sealed_in {
            None if self.open.pages.is_empty() && self.open.tables.is_empty() => {}
            None => {
                mem::swap(&mut self.open, &mut self.sealed);
                self.sealed_in = Some(domain.epochs.start());
            }
            Some(epoch) if domain.epochs.all_have_reached(epoch) => {
                self.sealed_in = None;
                domain.withhold_listed(&mut self.sealed.pages);
                free.append(&mut self.sealed.pages);
                let last_holds = self.sealed.tables.drain(..).filter_map(Arc::into_inner);
                self.dying
                    .extend(last_holds.flat_map(PageTable::into_chunks));
            }
            Some(_) => {}
        }
        self.dying
            .truncate(self.dying.len().saturating_sub(CHUNKS_PER_TURN));
        self.is_due = self.sealed_in.is_some() || self.has_tables();
    }
}
