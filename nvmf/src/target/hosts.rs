//! The hosts that have a controller of a subsystem, each with a small index.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;

struct Account {
    index: u32,
    controllers: usize,
}

#[derive(Default)]
pub(super) struct Hosts {
    by_nqn: BTreeMap<Arc<str>, Account>,
    /// The indices that have been given back.
    unused: BTreeSet<u32>,
}

impl Hosts {
    /// Counts one more controller of the host, and gives the host's index.
    pub fn add(&mut self, nqn: &Arc<str>) -> u32 {
        let next = self.by_nqn.len() as u32 + 1;
        let account = self.by_nqn.entry(nqn.clone()).or_insert_with(|| Account {
            index: self.unused.pop_first().unwrap_or(next),
            controllers: 0,
        });
        account.controllers += 1;
        account.index
    }

    /// The last queue of one of the host's controllers has closed.
    pub fn remove(&mut self, nqn: &str) {
        let Some(account) = self.by_nqn.get_mut(nqn) else {
            return;
        };
        account.controllers -= 1;
        if account.controllers == 0 {
            self.unused.insert(account.index);
            self.by_nqn.remove(nqn);
        }
    }
}
