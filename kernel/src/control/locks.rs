//! Pauses a volume on every core and waits until each has drained. Then one command has the
//! volume to itself, or, for a fence, the volume just resumes.

use alloc::collections::{BTreeMap, VecDeque};

use crate::message::Tag;

/// A command, and the worker that has it.
pub(super) type Holder = (usize, Tag);

/// What the control core must tell the workers next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Nothing,
    Pause,
    Grant(Holder),
    /// Other commands get a turn before the next holder does.
    Resume {
        then_pause: bool,
    },
}

struct Lock {
    waiting: VecDeque<Holder>,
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

    /// Without a holder this is a fence, which a pause that is already under way provides too.
    pub fn request(&mut self, volume: u32, holder: Option<Holder>) -> Next {
        let next = if self.volumes.contains_key(&volume) {
            Next::Nothing
        } else {
            Next::Pause
        };
        let new = Lock {
            waiting: VecDeque::new(),
            still_draining: self.cores,
        };
        self.volumes
            .entry(volume)
            .or_insert(new)
            .waiting
            .extend(holder);
        next
    }

    pub fn drained(&mut self, volume: u32) -> Next {
        let Some(lock) = self.volumes.get_mut(&volume) else {
            return Next::Nothing;
        };
        lock.still_draining -= 1;
        if lock.still_draining > 0 {
            return Next::Nothing;
        }
        lock.waiting
            .pop_front()
            .map_or_else(|| self.release(volume), Next::Grant)
    }

    pub fn release(&mut self, volume: u32) -> Next {
        let wanted = self
            .volumes
            .get_mut(&volume)
            .filter(|lock| !lock.waiting.is_empty());
        let then_pause = wanted
            .map(|lock| lock.still_draining = self.cores)
            .is_some();
        if !then_pause {
            self.volumes.remove(&volume);
        }
        Next::Resume { then_pause }
    }
}
