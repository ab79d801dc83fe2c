//! Rings of fixed-size entries over pages that need not be adjacent.

use super::{Backing, Memory, Page};
use crate::{Error, Machine, PAGE_SIZE, Result};
use alloc::sync::Arc;
use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};
use volatile::VolatilePtr;

/// The words in a WQEBB, an RQE or a CQE.
pub(crate) const BLOCK_WORDS: usize = 4;
pub(crate) type Block = [u64; BLOCK_WORDS];

/// A power-of-two ring of entries of `WORDS` words. Indexes run freely, and are masked here.
///
/// A clone reaches the same entries. Its holders take turns by their own means.
#[derive(Clone)]
pub(crate) struct Ring<const WORDS: usize = BLOCK_WORDS> {
    /// `backing.pages`, one load nearer.
    pages: NonNull<Page>,
    mask: u32,
    /// Whether its memory was given to [`new`](Self::new).
    pub is_callers: bool,
    backing: Arc<Backing>,
}

// SAFETY: `pages` points into `backing`, which is immutable and may be shared.
unsafe impl<const WORDS: usize> Send for Ring<WORDS> {}
// SAFETY: as above. Entries are written through `&mut self` only.
unsafe impl<const WORDS: usize> Sync for Ring<WORDS> {}

impl<const WORDS: usize> Ring<WORDS> {
    const ENTRY_SIZE: usize = WORDS * size_of::<u64>();
    const ENTRIES_PER_PAGE: usize = PAGE_SIZE / Self::ENTRY_SIZE;

    /// A zeroed ring over `memory`, or else over scattered frames.
    pub fn new(machine: &impl Machine, depth: usize, memory: Option<Memory>) -> Result<Self> {
        assert!(depth.is_power_of_two());
        let size = depth * Self::ENTRY_SIZE;
        let is_callers = memory.is_some();
        let memory = match memory {
            Some(memory) => claim(memory, size)?,
            None => Memory::allocate(machine, size)?,
        };
        let backing = memory.share(machine.bus_domain())?;
        Ok(Self {
            pages: NonNull::from_ref(&*backing.pages).cast(),
            mask: depth as u32 - 1,
            is_callers,
            backing,
        })
    }

    /// A zeroed ring in one run of frames.
    pub fn contiguous(machine: &impl Machine, depth: usize) -> Result<Self> {
        let memory = Memory::allocate_contiguous(machine, depth * Self::ENTRY_SIZE)?;
        Self::new(machine, depth, Some(memory))
    }

    #[inline]
    pub fn depth(&self) -> usize {
        self.mask as usize + 1
    }

    pub fn log_depth(&self) -> u8 {
        self.depth().ilog2() as u8
    }

    /// The pages that the entries occupy.
    pub fn pages(&self) -> &[Page] {
        &self.backing.pages[..self.depth().div_ceil(Self::ENTRIES_PER_PAGE)]
    }

    /// The bus address of the first entry.
    pub fn bus(&self) -> u64 {
        self.pages()[0].bus
    }

    pub fn backing(&self) -> Arc<Backing> {
        self.backing.clone()
    }

    #[inline]
    pub fn slot(&self, index: u32) -> usize {
        (index & self.mask) as usize
    }

    #[inline]
    fn entry(&self, index: u32) -> [VolatilePtr<'_, u64>; WORDS] {
        let slot = self.slot(index);
        // SAFETY: `new` saw to it that the pages cover every slot, and `backing` keeps them alive.
        // Entries are aligned and never cross a page.
        unsafe {
            let page = self.pages.add(slot / Self::ENTRIES_PER_PAGE).read().cpu;
            let first = page
                .cast::<u64>()
                .add(slot % Self::ENTRIES_PER_PAGE * WORDS);
            core::array::from_fn(|word| VolatilePtr::new(first.add(word)))
        }
    }

    #[inline]
    pub fn store(&mut self, index: u32, words: [u64; WORDS]) {
        let entry = self.entry(index);
        for word in 0..WORDS {
            entry[word].write(words[word]);
        }
    }

    pub fn zero(&mut self) {
        (0..=self.mask).for_each(|index| self.store(index, [0; WORDS]));
    }

    #[inline]
    pub fn store_first_word(&mut self, index: u32, word: u64) {
        self.entry(index)[0].write(word);
    }
}

/// Readies the caller's memory to hold a ring of `size` bytes.
fn claim(mut memory: Memory, size: usize) -> Result<Memory> {
    if memory.size() < size {
        return Err(Error::Invalid("the memory is smaller than the ring"));
    }
    // Through a region, a peer could forge work requests.
    if Arc::get_mut(&mut memory.backing).is_none() {
        return Err(Error::Invalid("memory in a region cannot hold a ring"));
    }
    memory.zero();
    Ok(memory)
}

/// A ring that the adapter fills. `OWNER` is the owner bit in the first word of an entry.
pub(crate) struct Inbox<const WORDS: usize, const OWNER: u64> {
    pub ring: Ring<WORDS>,
    /// How many entries have been taken. It is too wide to wrap.
    taken: u64,
    /// The owner bit of the entries of this lap.
    owner: u64,
}

pub(crate) type CqeInbox = Inbox<BLOCK_WORDS, { 1 << 7 }>;
pub(crate) type EqeInbox = Inbox<2, { 1 << 31 }>;

impl<const WORDS: usize, const OWNER: u64> Inbox<WORDS, OWNER> {
    pub fn new(ring: Ring<WORDS>) -> Self {
        Self {
            ring,
            taken: 0,
            owner: OWNER,
        }
    }

    /// The consumer index, as the 24 bits of a doorbell hold it.
    pub fn consumer(&self) -> u32 {
        self.index() & 0x00ff_ffff
    }

    #[inline]
    pub fn taken(&self) -> u64 {
        self.taken
    }

    #[inline]
    fn index(&self) -> u32 {
        self.taken as u32
    }

    #[inline]
    pub fn at_lap_start(&self) -> bool {
        self.ring.slot(self.index()) == 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ring.entry(self.index())[0].read() & OWNER != self.owner
    }

    #[inline]
    pub fn pop(&mut self) -> Option<[u64; WORDS]> {
        let entry = self.ring.entry(self.index());
        if entry[0].read() & OWNER != self.owner {
            return None;
        }
        // The owner bit vouches for the rest of the entry, and for the data that it announces.
        fence(Ordering::Acquire);
        let words = core::array::from_fn(|word| entry[word].read());
        self.taken = self.taken.wrapping_add(1);
        if self.at_lap_start() {
            self.owner ^= OWNER;
        }
        Some(words)
    }

    /// Drops the waiting entries that `is_unwanted` picks, and keeps the others in order.
    ///
    /// The adapter goes on appending, so the others move towards the newest entry.
    pub fn remove(&mut self, is_unwanted: impl Fn([u64; WORDS]) -> bool) {
        let mut ahead = Self {
            ring: self.ring.clone(),
            ..*self
        };
        let waiting = (0..self.ring.depth()).map_while(|_| ahead.pop()).count() as u32;
        let (first, mut dropped) = (self.index(), 0);
        for index in (0..waiting).rev().map(|offset| first.wrapping_add(offset)) {
            let mut words = self.ring.entry(index).map(|word| word.read());
            if is_unwanted(words) {
                dropped += 1;
            } else if dropped > 0 {
                let to = index.wrapping_add(dropped);
                // The owner bit belongs to the place, whose lap may be another.
                words[0] = words[0] & !OWNER | self.ring.entry(to)[0].read() & OWNER;
                self.ring.store(to, words);
            }
        }
        for _ in 0..dropped {
            self.pop();
        }
    }
}
