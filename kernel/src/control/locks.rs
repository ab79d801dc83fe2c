//! Pauses a volume on every core and waits until each has drained. Then one command has the
//! volume to itself, or those who only waited for the drain hear of it, and the volume resumes.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use crate::message::Tag;

/// Who waits for a volume to drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiter {
    /// A fused pair, and the worker that has it.
    Pair(usize, Tag),
    /// The target, with its ticket.
    Target(u64),
    Change,
}

struct Lock {
    waiting: VecDeque<Waiter>,
    /// How many of them came before the pause. For those, each core's answer also shows that it
    /// has carried out all that they had ordered.
    in_time: usize,
    still_draining: usize,
}

pub(super) struct Locks {
    cores: usize,
    /// The volumes that are paused.
    volumes: BTreeMap<u32, Lock>,
}

impl Locks {
    pub fn new(cores: usize) -> Self {
        Self {
            cores,
            volumes: BTreeMap::new(),
        }
    }

    /// Returns whether the workers must be told to pause. Without a waiter this is a fence, which
    /// a pause that is already under way provides too.
    pub fn request(&mut self, volume: u32, waiter: Option<Waiter>) -> bool {
        let is_new = !self.volumes.contains_key(&volume);
        let new = Lock {
            waiting: VecDeque::new(),
            in_time: waiter.iter().len(),
            still_draining: self.cores,
        };
        let lock = self.volumes.entry(volume).or_insert(new);
        lock.waiting.extend(waiter);
        is_new
    }

    /// Once the last core has drained, gives those whose turn it is: one pair at most.
    pub fn drained(&mut self, volume: u32) -> Option<Vec<Waiter>> {
        let lock = self.volumes.get_mut(&volume)?;
        lock.still_draining -= 1;
        if lock.still_draining > 0 {
            return None;
        }
        let (mut served, mut place, mut has_pair) = (Vec::new(), 0, false);
        lock.waiting.retain(|&waiter| {
            place += 1;
            let its_turn = match waiter {
                Waiter::Pair(..) => !core::mem::replace(&mut has_pair, true),
                _ => place <= lock.in_time,
            };
            served.extend(its_turn.then_some(waiter));
            !its_turn
        });
        Some(served)
    }

    /// Returns whether the workers must pause again, once other commands have had a turn.
    pub fn release(&mut self, volume: u32) -> bool {
        match self.volumes.get_mut(&volume) {
            Some(lock) if !lock.waiting.is_empty() => {
                (lock.still_draining, lock.in_time) = (self.cores, lock.waiting.len());
                true
            }
            _ => {
                self.volumes.remove(&volume);
                false
            }
        }
    }
}
