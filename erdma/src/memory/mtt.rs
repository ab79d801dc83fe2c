//! Memory translation tables: how the adapter is told where pages are.
#![deny(unsafe_code)]

use super::ring::Ring;
use super::{Memory, Page, try_vec};
use crate::abi::limits::{MAX_INLINE_PAGES, MAX_MTT_LEVEL, MIN_PAGE_SHIFT, MTT_ENTRIES_PER_PAGE};
use crate::{Error, Machine, PAGE_SIZE, Result};
use alloc::vec::Vec;
use zerocopy::IntoBytes;

/// A range of bytes in the largest pages that can describe it.
pub(crate) struct Layout {
    pub page_shift: u8,
    /// Of the first byte, in the first entry's page.
    pub offset: u64,
    pub entries: Vec<u64>,
}

impl Layout {
    /// Lays out `length` bytes, which start `offset` into the first of `pages` and end in the last.
    /// The page shift is at most `max_shift`, which is at least that of a frame.
    pub fn best(pages: &[Page], offset: usize, length: usize, max_shift: u8) -> Result<Self> {
        let first = pages[0].bus + offset as u64;
        let last = first.wrapping_add(length as u64 - 1);
        // A page may end only where the range jumps, and need be no larger than the range.
        let jumps = pages.windows(2).fold(0, |bits, pair| {
            let (end, next) = (pair[0].bus.wrapping_add(PAGE_SIZE as u64), pair[1].bus);
            if end == next { bits } else { bits | end | next }
        });
        let covering = u64::BITS - (first ^ last).leading_zeros();
        // A larger page would start at bus address 0, which an adapter may take for no page at all.
        let above_zero = first.checked_ilog2().unwrap_or(0);
        let page_shift = jumps.trailing_zeros().min(covering).min(above_zero) as u8;
        let page_shift = page_shift.min(max_shift).max(MIN_PAGE_SHIFT);

        let within = (1 << page_shift) - 1;
        let offset = first & within;
        let mut entries = try_vec((offset + length as u64).div_ceil(within + 1) as usize)?;
        entries.push(first - offset);
        let later = pages[1..].iter().map(|page| page.bus);
        entries.extend(later.filter(|bus| bus & within == 0));
        Ok(Self {
            page_shift,
            offset,
            entries,
        })
    }
}

/// A page list as a command carries it. The tables must outlive the adapter's object.
#[derive(Default)]
pub(crate) struct Mtt {
    /// The pages at level 0. Otherwise the first is the top table.
    pub addresses: [u64; MAX_INLINE_PAGES],
    /// From the lowest level up.
    tables: Vec<Memory>,
}

impl Mtt {
    /// Inline up to `max_inline` entries, else one contiguous table.
    pub fn flat(machine: &impl Machine, entries: &[u64], max_inline: usize) -> Result<Self> {
        let mut mtt = Self::default();
        if entries.len() <= max_inline {
            mtt.addresses[..entries.len()].copy_from_slice(entries);
        } else {
            let table = Memory::allocate_contiguous(machine, size_of_val(entries))?;
            mtt.add_level(table, entries)?;
        }
        Ok(mtt)
    }

    /// Two or three levels of scattered tables.
    pub fn tree(machine: &impl Machine, mut entries: Vec<u64>) -> Result<Self> {
        let limit = MTT_ENTRIES_PER_PAGE.pow(MAX_MTT_LEVEL.into());
        Error::check_limit("pages in a region", entries.len(), limit)?;
        let mut mtt = Self::default();
        while mtt.level() < 2 || entries.len() > 1 {
            let table = Memory::allocate(machine, size_of_val(&*entries))?;
            let table = mtt.add_level(table, &entries)?;
            entries.clear();
            entries.extend(table.pages().iter().map(|page| page.bus));
        }
        Ok(mtt)
    }

    fn add_level(&mut self, mut table: Memory, entries: &[u64]) -> Result<&Memory> {
        table.write(0, entries.as_bytes())?;
        self.addresses[0] = table.bus();
        Ok(self.tables.push_mut(table))
    }

    pub fn level(&self) -> u8 {
        self.tables.len() as u8
    }
}

/// A ring's pages, as the command that creates its queue describes them.
pub(crate) struct RingPages {
    pub mtt: Mtt,
    pub page_shift: u8,
    /// Of the ring in its first page, in bytes.
    pub offset: u32,
    pub count: u16,
}

impl RingPages {
    /// Inline up to `max_inline` pages, else one table. Only a ring in the caller's memory gets
    /// large pages, so that no queue depends on which frames happened to be adjacent.
    pub fn new(
        machine: &impl Machine,
        ring: &Ring,
        max_inline: usize,
        max_shift: u8,
    ) -> Result<Self> {
        let max_shift = if ring.is_callers {
            max_shift
        } else {
            MIN_PAGE_SHIFT
        };
        let pages = ring.pages();
        let layout = Layout::best(pages, 0, pages.len() * PAGE_SIZE, max_shift)?;
        Ok(Self {
            mtt: Mtt::flat(machine, &layout.entries, max_inline)?,
            page_shift: layout.page_shift,
            offset: layout.offset as u32,
            count: layout.entries.len() as u16,
        })
    }
}

/// An address as the low and high words that the adapter takes.
#[inline]
pub(crate) fn halves(address: u64) -> (u32, u32) {
    (address as u32, (address >> 32) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::limits::MAX_MR_PAGE_SHIFT;
    use core::ptr::NonNull;

    #[test]
    fn a_run_across_a_power_of_two_gets_no_page_at_address_zero() {
        for shift in 20..=32 {
            let boundary = 1u64 << shift;
            let start = boundary - 16 * PAGE_SIZE as u64;
            let page = |index: u64| Page {
                cpu: NonNull::dangling(),
                bus: start + index * PAGE_SIZE as u64,
            };
            let pages: Vec<Page> = (0..130).map(page).collect();
            let layout =
                Layout::best(&pages, 0, pages.len() * PAGE_SIZE, MAX_MR_PAGE_SHIFT).unwrap();
            let page_size = 1 << layout.page_shift;
            assert_eq!(layout.page_shift, (shift - 1).min(MAX_MR_PAGE_SHIFT));
            assert_eq!(layout.entries[..2], [boundary - page_size, boundary]);
            assert_eq!(layout.entries[0] + layout.offset, start);
        }
    }
}
