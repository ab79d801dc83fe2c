//! Gives one command a volume to itself: pause it on every core, wait until each has drained,
//! let the command run, then resume.

use alloc::collections::{BTreeMap, VecDeque};

use crate::message::Tag;

/// What the control core must tell the polling cores next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Nothing,
    PauseAll,
    /// Let this command of this worker run.
    Grant(usize, Tag),
}

struct Lock {
    /// The holder, or the next one, comes first.
    waiting: VecDeque<(usize, Tag)>,
    still_draining: usize,
}

pub(super) struct Locks {
    cores: usize,
    volumes: BTreeMap<u32, Lock>,
}

impl Locks {
    pub fn new(cores: usize) -> Self {
        Self {
            cores,
            volumes: BTreeMap::new(),
        }
    }

    pub fn request(&mut self, volume: u32, worker: usize, tag: Tag) -> Next {
        let idle = Lock {
            waiting: VecDeque::new(),
            still_draining: self.cores,
        };
        let lock = self.volumes.entry(volume).or_insert(idle);
        lock.waiting.push_back((worker, tag));
        if lock.waiting.len() == 1 {
            Next::PauseAll
        } else {
            Next::Nothing
        }
    }

    pub fn drained(&mut self, volume: u32) -> Next {
        let Some(lock) = self.volumes.get_mut(&volume) else {
            return Next::Nothing;
        };
        lock.still_draining -= 1;
        match lock.waiting.front() {
            Some(&(worker, tag)) if lock.still_draining == 0 => Next::Grant(worker, tag),
            _ => Next::Nothing,
        }
    }

    /// The caller resumes the volume first, so that other commands get a turn between holders.
    pub fn release(&mut self, volume: u32) -> Next {
        let Some(lock) = self.volumes.get_mut(&volume) else {
            return Next::Nothing;
        };
        lock.waiting.pop_front();
        lock.still_draining = self.cores;
        if lock.waiting.is_empty() {
            self.volumes.remove(&volume);
            return Next::Nothing;
        }
        Next::PauseAll
    }
}
