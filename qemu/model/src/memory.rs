//! The memory that one function can reach, by bus address.

use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::IntoBytes;

use crate::local::FramePool;
use crate::violation::{Breach, Checked, breach, require};

const WORD: usize = size_of::<u64>();

/// A run of bytes that is contiguous on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub bus: u64,
    pub len: usize,
}

struct Window {
    bus: u64,
    map: MmapRegion,
}

/// Every DMA goes through here. The driver may change any byte at any time, so all accesses copy.
#[derive(Default)]
pub(crate) struct Memory {
    windows: Vec<Window>,
    /// For an in-process function: which frames its driver holds.
    pub frames: Option<FramePool>,
}

impl Memory {
    pub fn map(&mut self, bus: u64, map: MmapRegion) {
        self.windows.push(Window { bus, map });
        // Nearly every access is to the largest window, so look there first.
        self.windows
            .sort_by_key(|window| std::cmp::Reverse(window.map.size()));
    }

    /// Drops every window that starts within `size` bytes of `bus`.
    pub fn unmap(&mut self, bus: u64, size: u64) {
        self.windows
            .retain(|window| window.bus.checked_sub(bus).is_none_or(|at| at >= size));
    }

    /// As much of `extent`, from its start, as lies in one window.
    fn prefix(&self, Extent { bus, len }: Extent) -> Checked<VolatileSlice<'_>> {
        if let Some(slice) = self.in_largest_window(bus, len) {
            return Ok(slice);
        }
        let slice = self.windows.iter().find_map(|window| {
            let offset = usize::try_from(bus.checked_sub(window.bus)?).ok()?;
            let room = window.map.size().checked_sub(offset).filter(|&n| n > 0)?;
            window.map.get_slice(offset, len.min(room)).ok()
        });
        let slice = slice.ok_or_else(|| breach!(Dma, "no memory at {bus:#x}"))?;
        if let Some(frames) = &self.frames {
            frames.check_held(bus, slice.len())?;
        }
        Ok(slice)
    }

    /// Nearly every access lies in the largest window. The benchmark's rates depend on this path.
    #[inline(always)]
    fn in_largest_window(&self, bus: u64, len: usize) -> Option<VolatileSlice<'_>> {
        let window = self.windows.first().filter(|_| len > 0)?;
        let offset = usize::try_from(bus.checked_sub(window.bus)?).ok()?;
        let is_held = |frames: &FramePool| frames.holds(bus, len);
        let slice = window.map.get_slice(offset, len).ok()?;
        self.frames.as_ref().is_none_or(is_held).then_some(slice)
    }

    #[inline(always)]
    fn slice(&self, bus: u64, len: usize) -> Checked<VolatileSlice<'_>> {
        (self.in_largest_window(bus, len)).map_or_else(|| self.search(bus, len), Ok)
    }

    #[cold]
    fn search(&self, bus: u64, len: usize) -> Checked<VolatileSlice<'_>> {
        let slice = self.prefix(Extent { bus, len })?;
        require!(
            slice.len() == len,
            Dma,
            "{len} bytes at {bus:#x} run past the end of memory"
        );
        Ok(slice)
    }

    /// Checks that the adapter could touch `len` bytes at `bus`.
    pub fn check(&self, bus: u64, len: usize) -> Checked {
        self.slice(bus, len).map(drop)
    }

    #[inline(always)]
    pub fn read(&self, bus: u64, bytes: &mut [u8]) -> Checked {
        let slice = self.slice(bus, bytes.len())?;
        // A work queue's entry is not worth a call.
        match slice.get_ref::<[u64; 4]>(0) {
            Ok(entry) if entry.len() == bytes.len() => {
                bytes.copy_from_slice(entry.load().as_bytes())
            }
            _ => _ = slice.copy_to(bytes),
        }
        Ok(())
    }

    pub fn write(&self, bus: u64, bytes: &[u8]) -> Checked {
        self.slice(bus, bytes.len())?.copy_from(bytes);
        Ok(())
    }

    /// Reads an aligned little-endian word in one access.
    #[inline]
    pub fn load(&self, bus: u64) -> Checked<u64> {
        let slice = self.slice(bus, WORD)?;
        let word = slice
            .get_atomic_ref::<AtomicU64>(0)
            .map_err(|_| misaligned(bus))?;
        Ok(u64::from_le(word.load(Ordering::Acquire)))
    }

    /// Writes a ring entry. Its first word holds the owner bit, so that word lands last.
    pub fn publish(&self, bus: u64, entry: &[u8]) -> Checked {
        let ([owner, rest @ ..], []) = entry.as_chunks() else {
            unreachable!("entries are 16 or 32 bytes");
        };
        let slot = self.slice(bus, entry.len())?;
        let store = |index: usize, word: &[u8; WORD], order| {
            let place = slot.get_atomic_ref::<AtomicU64>(index * WORD);
            let place = place.map_err(|_| misaligned(bus))?;
            place.store(u64::from_ne_bytes(*word), order);
            Ok(())
        };
        for (index, word) in (1..).zip(rest) {
            store(index, word, Ordering::Relaxed)?;
        }
        store(0, owner, Ordering::Release)
    }
}

fn misaligned(bus: u64) -> Breach {
    breach!(Dma, "{bus:#x} is not aligned to 8 bytes")
}

/// A position in a list of extents.
pub(crate) struct Cursor<'a> {
    memory: &'a Memory,
    extents: &'a [Extent],
    done: usize,
}

/// The end of a copy whose memory was out of reach.
pub(crate) enum CopyFault {
    Source(Breach),
    Sink(Breach),
}

impl<'a> Cursor<'a> {
    pub fn new(memory: &'a Memory, extents: &'a [Extent]) -> Self {
        Self {
            memory,
            extents,
            done: 0,
        }
    }

    /// Steps over the next contiguous run, of `limit` bytes at most.
    fn take(&mut self, limit: usize) -> Checked<Option<VolatileSlice<'a>>> {
        let Some((first, rest)) = self.extents.split_first().filter(|_| limit > 0) else {
            return Ok(None);
        };
        let run = self.memory.prefix(Extent {
            bus: first.bus.wrapping_add(self.done as u64),
            len: limit.min(first.len - self.done),
        })?;
        self.done += run.len();
        if self.done == first.len {
            (self.extents, self.done) = (rest, 0);
        }
        Ok(Some(run))
    }

    pub fn write(mut self, mut bytes: &[u8]) -> Checked {
        while let Some(run) = self.take(bytes.len())? {
            run.copy_from(bytes);
            bytes = &bytes[run.len()..];
        }
        Ok(())
    }

    pub fn copy_to(mut self, mut sink: Cursor<'_>) -> Result<(), CopyFault> {
        while let Some(mut from) = self.take(usize::MAX).map_err(CopyFault::Source)? {
            while let Some(to) = sink.take(from.len()).map_err(CopyFault::Sink)? {
                from.copy_to_volatile_slice(to);
                from = from.offset(to.len()).expect("the sink's run is no longer");
            }
        }
        Ok(())
    }
}
