//! Where a ring's entries are.

use erdma::abi::limits::MIN_PAGE_SHIFT;

use crate::memory::Memory;
use crate::violation::{Checked, require};

pub(super) const MTT_ENTRY_SIZE: u64 = 8;
/// A contiguous ring is described as part of one page this large.
const CONTIGUOUS_PAGE_SHIFT: u8 = 40;

pub(crate) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Linux's large pages are not aligned to their size, but every page is aligned to 4 KiB.
pub(super) fn is_page(address: u64) -> bool {
    address != 0 && address.is_multiple_of(1 << MIN_PAGE_SHIFT)
}

#[inline(always)]
pub(super) fn table_entry(memory: &Memory, table: u64, index: u64) -> Checked<u64> {
    memory.load(table.wrapping_add(index * MTT_ENTRY_SIZE))
}

/// Where a command says that a ring's pages are listed.
pub(super) enum PageList<'a> {
    Inline(&'a [u64]),
    Table(u64),
}

/// A ring as a command describes it.
pub(super) struct RingLayout<'a> {
    pub depth: u32,
    pub entry_size: usize,
    /// As sent: the shift minus 12.
    pub page_shift: u8,
    pub first_page_offset: u64,
    pub page_count: usize,
    pub pages: PageList<'a>,
    pub record: u64,
}

pub(super) struct Ring {
    pub depth: u32,
    /// The address of the doorbell record.
    pub record: u64,
    entry_size: usize,
    page_shift: u8,
    first_page_offset: u64,
    /// A copy, made when the ring was created.
    pages: Vec<u64>,
    table: Option<u64>,
}

impl Ring {
    pub fn contiguous(
        memory: &Memory,
        address: u64,
        depth: u32,
        entry_size: usize,
        record: u64,
    ) -> Checked<Self> {
        let layout = RingLayout {
            depth,
            entry_size,
            page_shift: CONTIGUOUS_PAGE_SHIFT - MIN_PAGE_SHIFT,
            first_page_offset: 0,
            page_count: 1,
            pages: PageList::Inline(&[address]),
            record,
        };
        Self::new(memory, layout)
    }

    pub fn new(memory: &Memory, layout: RingLayout) -> Checked<Self> {
        let RingLayout {
            depth,
            entry_size,
            first_page_offset,
            page_count,
            record,
            ..
        } = layout;
        let page_shift = layout.page_shift + MIN_PAGE_SHIFT;
        let page_size = 1 << page_shift;
        require!(
            depth.is_power_of_two(),
            Command,
            "depth {depth} is not a power of two"
        );
        require!(
            first_page_offset < page_size && first_page_offset.is_multiple_of(entry_size as u64),
            Command,
            "a ring cannot start {first_page_offset} bytes into a page of {page_size}"
        );
        let needed = (first_page_offset + u64::from(depth) * entry_size as u64).div_ceil(page_size);
        require!(
            needed <= page_count as u64,
            Command,
            "the ring needs {needed} pages, and has {page_count}"
        );
        let (pages, table) = match layout.pages {
            PageList::Inline(pages) => {
                require!(
                    page_count <= pages.len(),
                    Command,
                    "{page_count} pages cannot be inline"
                );
                (pages[..needed as usize].to_vec(), None)
            }
            PageList::Table(table) => {
                require!(table != 0, Command, "the ring's page table is at address 0");
                let pages = (0..needed).map(|index| table_entry(memory, table, index));
                (pages.collect::<Checked<_>>()?, Some(table))
            }
        };
        for &page in &pages {
            require!(is_page(page), Command, "a ring page cannot be at {page:#x}");
        }
        require!(record != 0, Command, "the doorbell record is at address 0");
        let ring = Self {
            depth,
            record,
            entry_size,
            page_shift,
            first_page_offset,
            pages,
            table,
        };
        ring.check_intact(memory)?;
        Ok(ring)
    }

    /// Checks that the ring, its table and its record are all still there for the adapter.
    pub fn check_intact(&self, memory: &Memory) -> Checked {
        let end = self.first_page_offset + u64::from(self.depth) * self.entry_size as u64;
        for index in 0..self.pages.len() as u64 {
            let from = self.first_page_offset.max(index << self.page_shift);
            let to = end.min((index + 1) << self.page_shift);
            memory.check(self.locate(memory, from)?, (to - from) as usize)?;
        }
        memory.load(self.record).map(drop)
    }

    /// The address of the entry that a free-running index stands for.
    #[inline(always)]
    pub fn slot(&self, memory: &Memory, index: u32) -> Checked<u64> {
        let slot = u64::from(index & (self.depth - 1));
        self.locate(
            memory,
            self.first_page_offset + slot * self.entry_size as u64,
        )
    }

    #[inline(always)]
    fn locate(&self, memory: &Memory, offset: u64) -> Checked<u64> {
        let index = offset >> self.page_shift;
        let page = self.pages[index as usize];
        if let Some(table) = self.table {
            let listed = table_entry(memory, table, index)?;
            require!(
                listed == page,
                RingTable,
                "entry {index} of the table at {table:#x} changed from {page:#x} to {listed:#x}"
            );
        }
        // Added, not merged: Linux's "large pages" are not aligned to their size.
        Ok(page.wrapping_add(offset & ((1 << self.page_shift) - 1)))
    }

    /// Reads consecutive entries, each from its own slot.
    pub fn read(&self, memory: &Memory, first: u16, bytes: &mut [u8]) -> Checked {
        let mut entries = (u32::from(first)..).zip(bytes.chunks_mut(self.entry_size));
        entries.try_for_each(|(index, entry)| memory.read(self.slot(memory, index)?, entry))
    }
}

/// A ring that the adapter fills, marking each lap with the owner bit.
pub(super) struct OwnerRing {
    pub ring: Ring,
    pub producer: u32,
}

impl OwnerRing {
    pub fn new(ring: Ring) -> Self {
        Self { ring, producer: 0 }
    }

    /// The owner bit of the next entry.
    pub fn owner(&self) -> bool {
        self.producer & self.ring.depth == 0
    }

    /// A driver that polls never says how far it has read, so there is no holding back.
    pub fn push(&mut self, memory: &Memory, entry: &[u8]) -> Checked {
        memory.publish(self.ring.slot(memory, self.producer)?, entry)?;
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }
}
