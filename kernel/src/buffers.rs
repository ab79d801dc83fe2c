//! One worker's share of the data buffers.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::time::Duration;

use erdma::{Lease, Machine, PAGE_SIZE, Page, Pool, PoolOptions};

use crate::storage::MAX_SCRATCH;
use crate::{Span, config};

/// The most pages that one command holds.
pub(crate) const MAX_COMMAND_PAGES: usize = (nvmf::MAX_TRANSFER as usize + MAX_SCRATCH) / PAGE_SIZE;

pub(crate) struct BufferPool<M> {
    pool: Pool<M>,
    /// The most bytes that it grows to.
    pub max_size: usize,
    /// The pages of the lease that was last looked at.
    pages: Vec<Page>,
}

impl<M: Machine> BufferPool<M> {
    /// Buffers for admin commands, apart from the rest so that I/O can never starve them.
    pub fn for_admin(machine: M) -> erdma::Result<Self> {
        const UNIT: usize = 32;
        Self::new(machine, PoolOptions::new(UNIT, UNIT, 2 * MAX_COMMAND_PAGES))
    }

    /// An equal share of the configured pool. It always holds enough for the largest command, so
    /// every command gets its turn even when the machine has no memory left.
    pub fn share(machine: M, config: &config::Pool, cores: usize) -> erdma::Result<Self> {
        let pages = |bytes: u64| bytes as usize / PAGE_SIZE;
        let share = |bytes| (pages(bytes) / cores).max(MAX_COMMAND_PAGES);
        let max = share(config.max);
        let (unit, min) = (pages(config.unit).max(1), share(config.min).min(max));
        let options = if min.next_multiple_of(unit) <= max {
            PoolOptions::new(unit, min, max)
        } else {
            PoolOptions::new(max, max, max)
        };
        Self::new(machine, options)
    }

    fn new(machine: M, options: PoolOptions) -> erdma::Result<Self> {
        Ok(Self {
            max_size: options.max * PAGE_SIZE,
            pool: Pool::new(machine, options)?,
            pages: Vec::with_capacity(MAX_COMMAND_PAGES),
        })
    }

    /// Pages for `size` bytes, unless the pool is short of them.
    #[inline]
    pub fn attach(&mut self, size: usize) -> Option<Lease> {
        self.pool.attach(size.div_ceil(PAGE_SIZE))
    }

    #[inline]
    pub fn detach(&mut self, lease: Lease) {
        self.pool.detach(lease);
    }

    #[inline]
    pub fn span(&mut self, lease: &Lease) -> Span<'_> {
        self.pages.clear();
        self.pages.extend(self.pool.pages(lease));
        // SAFETY: the pool owns the pages and lends no references. It cannot free them while the
        // span borrows it.
        unsafe { Span::new(&self.pages) }
    }

    #[inline]
    pub fn shrink(&mut self, now: Duration) {
        self.pool.shrink(now);
    }
}
