//! Sets of physical pages, for use before there is a heap.

use core::ops::Range;

use super::FRAME_SIZE;

const PAGE: u64 = FRAME_SIZE as u64;
/// Several times what a large server's firmware reports.
const CAPACITY: usize = 256;

/// Sorted, page-aligned ranges that neither overlap nor touch. A full set forgets what does not
/// fit, which for a set of usable memory errs on the safe side.
#[derive(Clone, Debug, Default)]
pub(crate) struct PageRanges(heapless::Vec<Range<u64>, CAPACITY>);

impl PageRanges {
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> + Clone {
        self.0.iter().cloned()
    }

    /// Adds the pages that lie wholly in `bytes`.
    pub fn add_within(&mut self, bytes: Range<u64>) {
        self.add(page_above(bytes.start)..page_below(bytes.end));
    }

    /// Adds every page that `bytes` touches.
    pub fn add_around(&mut self, bytes: Range<u64>) {
        self.add(pages_around(bytes));
    }

    /// Removes every page that `bytes` touches.
    pub fn remove(&mut self, bytes: Range<u64>) {
        let hole = pages_around(bytes);
        if hole.is_empty() {
            return;
        }
        for range in core::mem::take(&mut self.0) {
            self.add(range.start..range.end.min(hole.start));
            self.add(range.start.max(hole.end)..range.end);
        }
    }

    /// The lowest address in `window` at which the set has `size` adjacent bytes.
    pub fn find(&self, size: u64, window: Range<u64>) -> Option<u64> {
        self.iter().find_map(|range| {
            let start = range.start.max(window.start);
            (start + size <= range.end.min(window.end)).then_some(start)
        })
    }

    fn add(&mut self, mut new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        self.0.retain(|old| {
            let apart = old.end < new.start || new.end < old.start;
            if !apart {
                new = new.start.min(old.start)..new.end.max(old.end);
            }
            apart
        });
        let place = self.0.partition_point(|old| old.start < new.start);
        let _forgotten = self.0.insert(place, new);
    }
}

/// The pages that `bytes` touches.
pub(crate) fn pages_around(bytes: Range<u64>) -> Range<u64> {
    if bytes.is_empty() {
        return 0..0;
    }
    page_below(bytes.start)..page_above(bytes.end)
}

fn page_below(address: u64) -> u64 {
    address & !(PAGE - 1)
}

fn page_above(address: u64) -> u64 {
    page_below(address.saturating_add(PAGE - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_flag_for_each_page() {
        const PAGES: u64 = 64;
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut set, mut flags) = (PageRanges::default(), [false; PAGES as usize]);
            for _ in 0..30 {
                let start = random.u64(..(PAGES - 8) * 4) * PAGE / 4;
                let bytes = start..start + random.u64(..32) * PAGE / 4;
                let operation = random.u8(..3);
                match operation {
                    0 => set.add_within(bytes.clone()),
                    1 => set.add_around(bytes.clone()),
                    _ => set.remove(bytes.clone()),
                }
                for (page, flag) in (0..).step_by(FRAME_SIZE).zip(&mut flags) {
                    let shared = bytes.start.max(page)..bytes.end.min(page + PAGE);
                    match (operation, shared.count()) {
                        (0, FRAME_SIZE) | (1, 1..) => *flag = true,
                        (2, 1..) => *flag = false,
                        _ => {}
                    }
                    assert_eq!(set.iter().any(|r| r.contains(&page)), *flag, "seed {seed}");
                }
                assert!(set.0.windows(2).all(|pair| pair[0].end < pair[1].start));
            }
        }
    }

    #[test]
    fn find_keeps_to_its_window() {
        let mut set = PageRanges::default();
        set.add_within(0..2 * PAGE);
        set.add_within(4 * PAGE..8 * PAGE);
        assert_eq!(set.find(PAGE, PAGE..u64::MAX), Some(PAGE));
        assert_eq!(set.find(2 * PAGE, PAGE..u64::MAX), Some(4 * PAGE));
        assert_eq!(set.find(2 * PAGE, PAGE..5 * PAGE), None);
    }
}
