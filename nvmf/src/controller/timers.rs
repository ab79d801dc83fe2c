//! Deadlines, kept in order so that finding those that are due looks at no other.

use alloc::collections::{BTreeMap, BTreeSet};
use core::time::Duration;

/// At most one deadline for each key.
pub(super) struct Timers<K> {
    by_key: BTreeMap<K, Duration>,
    by_time: BTreeSet<(Duration, K)>,
}

impl<K: Copy + Ord> Timers<K> {
    pub fn new() -> Self {
        Self {
            by_key: BTreeMap::new(),
            by_time: BTreeSet::new(),
        }
    }

    pub fn set(&mut self, key: K, deadline: Duration) {
        self.cancel(key);
        self.by_key.insert(key, deadline);
        self.by_time.insert((deadline, key));
    }

    pub fn cancel(&mut self, key: K) {
        if let Some(deadline) = self.by_key.remove(&key) {
            self.by_time.remove(&(deadline, key));
        }
    }

    pub fn pop_due(&mut self, now: Duration) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|&&(due, _)| due <= now)?;
        self.cancel(key);
        Some(key)
    }
}
