//! The numbers of QPs, CQs, regions and PDs, which the driver picks.

use crate::{Error, Result};
use alloc::{collections::BTreeSet, sync::Arc};
use spin::Mutex;

#[derive(Default)]
struct State {
    used: BTreeSet<u32>,
    last: u32,
    lap: u8,
}

/// Hands out numbers from 1 in rotation, so that each rests as long as it can before reuse.
#[derive(Clone)]
pub(crate) struct Numbers {
    what: &'static str,
    /// The numbers up to this one are left out.
    skipped: u32,
    count: u32,
    state: Arc<Mutex<State>>,
}

impl Numbers {
    /// The numbers `1..=count`.
    pub fn new(what: &'static str, count: u32) -> Self {
        Self::above(0, what, count)
    }

    /// The numbers `skipped + 1..=skipped + count`.
    pub fn above(skipped: u32, what: &'static str, count: u32) -> Self {
        Self {
            what,
            skipped,
            count,
            state: Arc::default(),
        }
    }

    /// Starts the rotation at `first`, which goes round if it is past the last number.
    pub fn starting_at(self, first: u32) -> Self {
        self.state.lock().last = first.saturating_sub(self.skipped + 1) % self.count.max(1);
        self
    }

    pub fn take(&self) -> Result<Number> {
        let mut state = self.state.lock();
        if state.used.len() >= self.count as usize {
            return Err(Error::Exhausted(self.what));
        }
        loop {
            if state.last == self.count {
                (state.last, state.lap) = (0, state.lap.wrapping_add(1));
            }
            state.last += 1;
            let (value, lap) = (self.skipped + state.last, state.lap);
            if state.used.insert(value) {
                let state = self.state.clone();
                return Ok(Number { value, lap, state });
            }
        }
    }

    pub fn in_use(&self) -> usize {
        self.state.lock().used.len()
    }
}

/// A number that is in use until dropped.
pub(crate) struct Number {
    pub value: u32,
    /// Tells this use of the number from the ones before it.
    pub lap: u8,
    state: Arc<Mutex<State>>,
}

impl Drop for Number {
    fn drop(&mut self) {
        self.state.lock().used.remove(&self.value);
    }
}
