//! A scatter list: a view of bytes in pages that need not be adjacent.

use core::ptr::NonNull;

use crate::{PAGE_SIZE, Page};

/// Bytes that start somewhere in one page and run on through whole pages.
///
/// Safe code can read them and take their addresses. Only their owner can write them.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pages: &'a [Page],
    offset: usize,
    len: usize,
}

/// A part of a [`Span`] that lies within one page.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    cpu: NonNull<u8>,
    /// The devices' address of its first byte.
    pub bus: u64,
    /// Its size in bytes.
    pub len: usize,
}

impl<'a> Span<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self {
        pages: &[],
        offset: 0,
        len: 0,
    };

    /// All of `pages`.
    ///
    /// # Safety
    ///
    /// For `'a`, the pages stay allocated, no reference points into them, and no other core
    /// writes the bytes that are read through the span.
    #[inline]
    pub unsafe fn new(pages: &'a [Page]) -> Self {
        Self {
            pages,
            offset: 0,
            len: pages.len() * PAGE_SIZE,
        }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new), and `pages` are exactly those that the bytes touch.
    #[inline(always)]
    pub(crate) unsafe fn within(pages: &'a [Page], offset: usize, len: usize) -> Self {
        Self { pages, offset, len }
    }

    /// `len` bytes from `start`.
    ///
    /// # Panics
    ///
    /// If they are not all within the span.
    #[inline]
    pub fn slice(self, start: usize, len: usize) -> Self {
        assert!(
            start <= self.len && len <= self.len - start,
            "a slice lies within its span"
        );
        let start = self.offset + start;
        // Cheaper than `div_ceil`, which guards against an overflow that cannot happen here.
        let end = start + len + (PAGE_SIZE - 1);
        let pages = &self.pages[start / PAGE_SIZE..end / PAGE_SIZE];
        Self {
            pages,
            offset: start % PAGE_SIZE,
            len,
        }
    }

    /// The pages that hold the bytes.
    #[inline]
    pub fn pages(self) -> &'a [Page] {
        self.pages
    }

    /// Where in the first page the bytes start.
    #[inline]
    pub fn offset(self) -> usize {
        self.offset
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The bytes, page by page.
    #[inline]
    pub fn segments(self) -> impl ExactSizeIterator<Item = Segment> + 'a {
        let (mut offset, mut left) = (self.offset, self.len);
        self.pages.iter().map(move |page| {
            let len = left.min(PAGE_SIZE - offset);
            // SAFETY: `offset` is below the size of the page.
            let cpu = unsafe { page.cpu.add(offset) };
            let segment = Segment {
                cpu,
                bus: page.bus + offset as u64,
                len,
            };
            (offset, left) = (0, left - len);
            segment
        })
    }

    /// The bus address and size of each stretch that is contiguous for devices.
    #[inline]
    pub fn runs(self) -> impl Iterator<Item = (u64, usize)> + 'a {
        let (mut pages, mut offset, mut left) = (self.pages, self.offset, self.len);
        core::iter::from_fn(move || {
            let first = pages.first().filter(|_| left > 0)?;
            let follows = |pair: &&[Page]| pair[1].bus == pair[0].bus + PAGE_SIZE as u64;
            let count = 1 + pages.windows(2).take_while(follows).count();
            let run = (
                first.bus + offset as u64,
                left.min(count * PAGE_SIZE - offset),
            );
            (pages, offset, left) = (&pages[count..], 0, left - run.1);
            Some(run)
        })
    }

    /// Copies the bytes from `start` into `bytes`. Panics like [`slice`](Self::slice).
    pub fn read(self, start: usize, mut bytes: &mut [u8]) {
        for segment in self.slice(start, bytes.len()).segments() {
            let (part, rest) = bytes.split_at_mut(segment.len);
            // SAFETY: the segment is live memory that no reference, such as `part`, points into.
            unsafe {
                segment
                    .cpu
                    .as_ptr()
                    .copy_to_nonoverlapping(part.as_mut_ptr(), part.len())
            };
            bytes = rest;
        }
    }

    /// Copies `bytes` to `start`. Panics like [`slice`](Self::slice).
    ///
    /// # Safety
    ///
    /// The caller owns those bytes, or stands in for the device that does.
    pub unsafe fn write(self, start: usize, mut bytes: &[u8]) {
        for segment in self.slice(start, bytes.len()).segments() {
            let (part, rest) = bytes.split_at(segment.len);
            // SAFETY: as in `read`, and the caller's promise.
            unsafe {
                segment
                    .cpu
                    .as_ptr()
                    .copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            bytes = rest;
        }
    }

    /// Sets every byte to zero.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    pub(crate) unsafe fn zero(self) {
        for segment in self.segments() {
            // SAFETY: the segment is live memory that the caller owns.
            unsafe { segment.cpu.write_bytes(0, segment.len) };
        }
    }

    /// Copies `len` bytes from `start` to `target`. Panics like [`slice`](Self::slice).
    ///
    /// # Safety
    ///
    /// `target` is valid for writes of `len` bytes, and lies outside the span.
    #[inline(always)]
    pub(crate) unsafe fn copy_to(self, start: usize, len: usize, mut target: NonNull<u8>) {
        assert!(
            start <= self.len && len <= self.len - start,
            "a copy lies within its span"
        );
        let (mut from, end) = (self.offset + start, self.offset + start + len);
        while from < end {
            let offset = from % PAGE_SIZE;
            let part = (end - from).min(PAGE_SIZE - offset);
            // SAFETY: the part lies within one page of the span, and within the target.
            unsafe {
                let source = self.pages[from / PAGE_SIZE].cpu.add(offset);
                target.copy_from_nonoverlapping(source, part);
                target = target.add(part);
            }
            from += part;
        }
    }

    /// Whether the span starts with the bytes of `other`. Panics like [`slice`](Self::slice).
    pub fn starts_with(self, other: Span<'_>) -> bool {
        const STEP: usize = 512;
        let (mut ours, mut theirs) = ([0; STEP], [0; STEP]);
        (0..other.len).step_by(STEP).all(|start| {
            let len = STEP.min(other.len - start);
            self.read(start, &mut ours[..len]);
            other.read(start, &mut theirs[..len]);
            ours[..len] == theirs[..len]
        })
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn behaves_like_a_flat_buffer_over_shuffled_pages() {
        const SIZE: usize = 8 * PAGE_SIZE;
        let mut random = fastrand::Rng::with_seed(1);
        let mut arena = vec![0u8; SIZE];
        let base = NonNull::new(arena.as_mut_ptr()).unwrap();
        let mut pages: Vec<_> = (0..SIZE)
            .step_by(PAGE_SIZE)
            .map(|at| Page {
                // SAFETY: within the arena.
                cpu: unsafe { base.add(at) },
                bus: at as u64,
            })
            .collect();
        random.shuffle(&mut pages);
        // SAFETY: the arena outlives the span, and is reached through it alone.
        let span = unsafe { Span::new(&pages) };
        let mut flat = vec![0u8; SIZE];

        for _ in 0..500 {
            let len = random.usize(..=SIZE / 2);
            let low = random.usize(..=SIZE / 2 - len);
            let high = SIZE / 2 + random.usize(..=SIZE / 2 - len);
            match random.u8(..4) {
                0 => {
                    // SAFETY: the test owns the arena.
                    unsafe { span.slice(high, len).zero() };
                    flat[high..][..len].fill(0);
                }
                1 => {
                    let mut copy = vec![0; len];
                    // SAFETY: the copy has room, and the test owns the arena.
                    unsafe {
                        span.copy_to(low, len, NonNull::from(&mut copy[..]).cast());
                        span.write(high, &copy);
                    }
                    flat.copy_within(low..low + len, high);
                }
                _ => {
                    random.fill(&mut flat[low..][..len]);
                    // SAFETY: the test owns the arena.
                    unsafe { span.write(low, &flat[low..][..len]) };
                }
            }
            let part = span.slice(low, len);
            let by_run = part.runs().flat_map(|(bus, len)| bus..bus + len as u64);
            assert!(by_run.eq(part.segments().flat_map(|s| s.bus..s.bus + s.len as u64)));
            let equal = span.slice(high, len).starts_with(span.slice(low, len));
            assert_eq!(equal, flat[high..][..len] == flat[low..][..len]);
            let mut seen = vec![0; SIZE];
            span.read(0, &mut seen);
            assert!(seen == flat);
        }
    }
}
