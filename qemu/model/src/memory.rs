//! The memory that one function can reach, by bus address.

use std::sync::atomic::Ordering;

use vm_memory::{Bytes, MmapRegion, VolatileMemory, VolatileSlice};

use crate::local::FramePool;
use crate::violation::{Breach, Checked, breach, require};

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

    fn slice(&self, bus: u64, len: usize) -> Checked<VolatileSlice<'_>> {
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

    pub fn read(&self, bus: u64, bytes: &mut [u8]) -> Checked {
        self.slice(bus, bytes.len())?.copy_to(bytes);
        Ok(())
    }

    pub fn write(&self, bus: u64, bytes: &[u8]) -> Checked {
        self.slice(bus, bytes.len())?.copy_from(bytes);
        Ok(())
    }

    /// Reads an aligned little-endian word in one access.
    pub fn load(&self, bus: u64) -> Checked<u64> {
        let word = self
            .slice(bus, size_of::<u64>())?
            .load(0, Ordering::Acquire);
        word.map(u64::from_le).map_err(|_| misaligned(bus))
    }

    /// Writes a ring entry. Its first word holds the owner bit, so that word lands last.
    pub fn publish(&self, bus: u64, entry: &[u8]) -> Checked {
        let (owner, rest) = entry
            .split_first_chunk()
            .expect("entries are 16 bytes or more");
        let slot = self.slice(bus, entry.len())?;
        slot.write_slice(rest, owner.len())
            .and_then(|()| slot.store(u64::from_ne_bytes(*owner), 0, Ordering::Release))
            .map_err(|_| misaligned(bus))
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
