//! Frames taken from the machine.

use crate::{Error, Frames, Machine, Result};
use alloc::vec::Vec;
use core::ops::RangeInclusive;

/// Runs of frames that go back to the machine when dropped.
pub(super) struct Allocation<M: Machine> {
    machine: M,
    runs: Vec<Frames>,
}

impl<M: Machine> Allocation<M> {
    /// Takes `count` frames. It tries the longest of `run_lengths` first, and halves on failure.
    pub fn new(machine: &M, count: usize, run_lengths: RangeInclusive<usize>) -> Result<Self> {
        let mut allocation = Self {
            machine: machine.clone(),
            runs: Vec::new(),
        };
        let (shortest, mut longest) = run_lengths.into_inner();
        let mut missing = count;
        while missing > 0 {
            let reserved = allocation.runs.try_reserve(1);
            reserved.map_err(|_| Error::OutOfMemory)?;
            let length = longest.min(missing);
            match machine.allocate(length) {
                Some(run) => {
                    allocation.runs.push(run);
                    missing -= length;
                }
                None if length / 2 >= shortest => longest = length / 2,
                None => return Err(Error::OutOfMemory),
            }
        }
        allocation.runs.shrink_to_fit();
        Ok(allocation)
    }

    pub fn runs(&self) -> &[Frames] {
        &self.runs
    }
}

impl<M: Machine> Drop for Allocation<M> {
    fn drop(&mut self) {
        for &run in &self.runs {
            // SAFETY: the run came from `allocate`. A `Backing` owns this value, and every user of
            // the pages, the adapter's objects included, holds that `Backing`.
            unsafe { self.machine.release(run) }
        }
    }
}
