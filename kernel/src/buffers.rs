//! One worker's share of the data buffers.
//!
//! The share is split into equal lanes: one for each drive, and one for the RAM namespaces. A
//! drive that stalls can then hold only its own lane's pages, and the other namespaces go on.
#![allow(unsafe_code)]

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::{Machine, PAGE_SIZE, Page, Pool, PoolOptions};

use crate::drive::DriveQueue;
use crate::storage::{Gauges, MAX_SCRATCH, Store};
use crate::{Span, config};

/// The most pages that one command holds.
pub(crate) const MAX_COMMAND_PAGES: usize = (nvmf::MAX_TRANSFER as usize + MAX_SCRATCH) / PAGE_SIZE;

/// The pages of one command.
pub(crate) struct Lease {
    pages: erdma::Lease,
    lane: u32,
}

pub(crate) struct BufferPool<M> {
    pool: Pool<M>,
    /// The most pages that a lane may hold.
    share: isize,
    /// How many more pages each lane may take. It is below zero after the share has shrunk.
    allowance: Vec<isize>,
    /// The pages of the lease that was last looked at.
    pages: Vec<Page>,
}

impl<M: Machine> BufferPool<M> {
    /// Buffers for admin commands, apart from the rest so that I/O can never starve them.
    pub fn for_admin(machine: M) -> erdma::Result<Self> {
        let unit = MAX_COMMAND_PAGES;
        Self::new(machine, PoolOptions::new(unit, unit, 2 * unit), 1)
    }

    /// An equal share of the configured pool. Each lane is allowed the largest command, and the
    /// pool always holds that much, so commands go on even when the machine has no memory left.
    pub fn share(
        machine: M,
        config: &config::Pool,
        cores: usize,
        store: &Store<impl DriveQueue>,
        may_change: bool,
    ) -> erdma::Result<Self> {
        let pages = |bytes: u64| bytes as usize / PAGE_SIZE;
        let most_parts = if may_change {
            store.lanes() - 1
        } else {
            store.volume_lanes().max(1)
        };
        let least_max = most_parts * MAX_COMMAND_PAGES;
        let max = (pages(config.max) / cores).max(least_max);
        let min = (pages(config.min) / cores).clamp(MAX_COMMAND_PAGES, max);
        // The pool moves in whole units.
        let fits = |unit: &usize| max - max % unit >= min.max(least_max);
        let unit = Some(pages(config.unit).max(1))
            .filter(fits)
            .unwrap_or(MAX_COMMAND_PAGES);
        let options = PoolOptions::new(unit, min.min(max - max % unit), max);
        let mut pool = Self::new(machine, options, store.lanes())?;
        pool.divide(store.volume_lanes());
        Ok(pool)
    }

    fn new(machine: M, options: PoolOptions, lanes: usize) -> erdma::Result<Self> {
        let pool = Pool::new(machine, options)?;
        let share = pool.max_size() as isize;
        Ok(Self {
            pool,
            share,
            allowance: vec![share; lanes],
            pages: Vec::with_capacity(MAX_COMMAND_PAGES),
        })
    }

    /// Gives each lane one of so many equal parts.
    pub fn divide(&mut self, parts: usize) {
        let share = (self.pool.max_size() / parts.max(1)) as isize;
        for allowance in &mut self.allowance {
            *allowance += share - self.share;
        }
        self.share = share;
    }

    /// Pages for `size` bytes, unless the lane or the pool is short of them.
    #[inline(always)]
    pub fn attach(&mut self, lane: usize, size: usize) -> Option<Lease> {
        let count = size.div_ceil(PAGE_SIZE);
        let left = Some(self.allowance[lane] - count as isize).filter(|&left| left >= 0)?;
        let pages = self.pool.attach(count)?;
        self.allowance[lane] = left;
        Some(Lease {
            pages,
            lane: lane as u32,
        })
    }

    /// The same for one page, which it names.
    pub fn attach_page(&mut self, lane: usize) -> Option<(Lease, Page)> {
        let lease = self.attach(lane, PAGE_SIZE)?;
        let page = self.pool.pages(&lease.pages).next();
        Some((lease, page.expect("a page was asked for")))
    }

    #[inline]
    pub fn detach(&mut self, Lease { pages, lane }: Lease) {
        self.allowance[lane as usize] += pages.page_count() as isize;
        self.pool.detach(pages);
    }

    #[inline]
    pub fn span(&mut self, lease: &Lease) -> Span<'_> {
        self.pages.clear();
        self.pages.extend(self.pool.pages(&lease.pages));
        // SAFETY: the pool owns the pages and lends no references. It cannot free them while the
        // span borrows it.
        unsafe { Span::new(&self.pages) }
    }

    pub fn shrink(&mut self, now: Duration) {
        self.pool.shrink(now);
    }

    pub fn report(&self, gauges: &Gauges) {
        gauges.pool_pages.set(self.pool.size() as u64);
        gauges.pool_pages_in_use.set(self.pool.in_use() as u64);
        gauges.pool_pages_max.set(self.pool.max_size() as u64);
    }
}
