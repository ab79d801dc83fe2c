//! The frames of a RAM namespace, which can grow and shrink and keep its data.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;

use erdma::{Error, Frames, Machine, Memory, PAGE_SIZE};

/// The most frames in a run: what one turn zeroes, and the step in which memory goes back.
const RUN_FRAMES: usize = 512;

struct Run<M: Machine> {
    machine: M,
    frames: Frames,
}

impl<M: Machine> Run<M> {
    fn size(&self) -> u64 {
        (self.frames.count * PAGE_SIZE) as u64
    }

    /// Zeroes the last `count` bytes, which no namespace covers.
    fn zero_tail(&self, count: u64) {
        let (start, count) = ((self.size() - count) as usize, count as usize);
        // SAFETY: the bytes lie in the run, and no reference points into it.
        unsafe { self.frames.cpu.add(start).write_bytes(0, count) }
    }
}

impl<M: Machine> Drop for Run<M> {
    fn drop(&mut self) {
        // SAFETY: the frames came from `allocate`. Each `Memory` over them holds the run, and a
        // queue holds that for as long as the adapter may read it.
        unsafe { self.machine.release(self.frames) }
    }
}

#[derive(Clone)]
pub(super) struct Ram<M: Machine> {
    runs: Vec<Arc<Run<M>>>,
    /// The bytes in `runs`.
    held: u64,
    /// The bytes that hold data or zeroes. Past them may lie data of a larger past.
    size: u64,
}

impl<M: Machine> Ram<M> {
    pub fn empty() -> Self {
        Self {
            runs: Vec::new(),
            held: 0,
            size: 0,
        }
    }

    /// Takes one bounded step toward `size`. Returns whether it is there.
    pub fn approach(&mut self, machine: &M, size: u64) -> erdma::Result<bool> {
        while let Some(spare) = self.runs.pop_if(|last| self.held - last.size() >= size) {
            self.held -= spare.size();
        }
        if self.size < size {
            if self.size == self.held {
                self.add_run(machine, size - self.held)?;
            }
            if let Some(last) = self.runs.last() {
                last.zero_tail(self.held - self.size);
            }
        }
        self.size = size.min(self.held);
        Ok(self.size == size)
    }

    fn add_run(&mut self, machine: &M, missing: u64) -> erdma::Result<()> {
        self.runs.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        let most = missing.div_ceil(PAGE_SIZE as u64).min(RUN_FRAMES as u64) as usize;
        let mut counts = (0..=most.ilog2()).map(|halvings| most >> halvings);
        let frames = counts.find_map(|count| machine.allocate(count));
        let run = Run {
            machine: machine.clone(),
            frames: frames.ok_or(Error::OutOfMemory)?,
        };
        self.held += run.size();
        self.runs.push(Arc::new(run));
        Ok(())
    }

    /// The frames as they are now, for the workers.
    pub fn memory(&self, machine: &M) -> erdma::Result<Memory> {
        let frames: Vec<_> = self.runs.iter().map(|run| run.frames).collect();
        // SAFETY: the runs own the frames. Other views of them only copy bytes, as this one does.
        unsafe { Memory::lend(machine, &frames, self.runs.clone()) }
    }
}
