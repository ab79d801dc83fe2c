//! The frame allocator of an in-process function.

use erdma::PAGE_SIZE;

use crate::violation::{Checked, require};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Frame {
    Free,
    /// Kept from the driver, to keep free frames apart.
    Reserved,
    /// The first frame of an allocation of this many.
    Head(u32),
    Tail,
}

pub(crate) struct FramePool {
    base: u64,
    frames: Vec<Frame>,
    /// Searches go round the arena, so a freed frame stays free long enough to catch a late DMA.
    next: usize,
    pub in_use: usize,
    pub allocations: u64,
    /// The value of `allocations` at which one request fails.
    pub fail_at: Option<u64>,
}

impl FramePool {
    pub fn new(base: u64, count: usize) -> Self {
        Self {
            base,
            frames: vec![Frame::Free; count],
            next: 0,
            in_use: 0,
            allocations: 0,
            fail_at: None,
        }
    }

    /// Returns the bus address of the first frame.
    pub fn allocate(&mut self, count: usize) -> Option<u64> {
        let doomed = self.fail_at == Some(self.allocations);
        self.allocations += 1;
        if doomed || count == 0 {
            return None;
        }
        let first = self
            .find(self.next, count)
            .or_else(|| self.find(0, count))?;
        self.frames[first..first + count].fill(Frame::Tail);
        self.frames[first] = Frame::Head(count as u32);
        self.next = first + count;
        self.in_use += count;
        Some(self.base + (first * PAGE_SIZE) as u64)
    }

    fn find(&self, from: usize, count: usize) -> Option<usize> {
        let mut run = 0;
        let last = self.frames[from..].iter().position(|&frame| {
            run = if frame == Frame::Free { run + 1 } else { 0 };
            run == count
        })?;
        Some(from + last + 1 - count)
    }

    pub fn release(&mut self, bus: u64, count: usize) -> Checked {
        let first = self.index(bus);
        let allocated = self.frames.get(first) == Some(&Frame::Head(count as u32));
        require!(
            allocated,
            Dma,
            "released {count} frames at {bus:#x}, which is not an allocation"
        );
        self.frames[first..first + count].fill(Frame::Free);
        self.in_use -= count;
        Ok(())
    }

    pub fn release_all(&mut self) {
        self.frames.fill(Frame::Free);
        self.in_use = 0;
    }

    pub fn fragment(&mut self) {
        for index in 1..self.frames.len() {
            if self.frames[index - 1..=index] == [Frame::Free; 2] {
                self.frames[index] = Frame::Reserved;
            }
        }
    }

    /// Whether the driver holds every frame of a range.
    #[inline(always)]
    pub fn holds(&self, bus: u64, len: usize) -> bool {
        let last = self.index(bus.saturating_add(len.saturating_sub(1) as u64));
        let is_held = |frame: &Frame| matches!(frame, Frame::Head(_) | Frame::Tail);
        (self.frames.get(self.index(bus)..=last))
            .is_some_and(|frames| !frames.is_empty() && frames.iter().all(is_held))
    }

    pub fn check_held(&self, bus: u64, len: usize) -> Checked {
        require!(
            self.holds(bus, len),
            Dma,
            "{len} bytes at {bus:#x} touch a frame that is not allocated"
        );
        Ok(())
    }

    fn index(&self, bus: u64) -> usize {
        bus.wrapping_sub(self.base) as usize / PAGE_SIZE
    }
}
