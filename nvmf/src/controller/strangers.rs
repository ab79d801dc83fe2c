//! Connections that no host is charged for. They give way to a newcomer, so they cannot keep one out.

use alloc::collections::{BTreeMap, BTreeSet};
use core::cmp::Reverse;

use super::QueueId;
use super::load::Load;
use crate::Origin;

struct Entry {
    address: Origin,
    load: Load,
    /// When it was last used, on the pool's own count. `None` once it is closing.
    last_use: Option<u64>,
}

#[derive(Default)]
struct Address {
    /// Its open connections, by when they were last used.
    open: BTreeMap<u64, QueueId>,
    /// With the closing ones.
    connections: usize,
}

/// The greatest belongs to the address with the most connections, and then with the longest idle.
type Rank = (usize, Reverse<u64>, QueueId);

impl Address {
    fn rank(&self) -> Option<Rank> {
        let (&last_use, &id) = self.open.first_key_value()?;
        Some((self.open.len(), Reverse(last_use), id))
    }
}

#[derive(Default)]
pub(super) struct StrangerPool {
    entries: BTreeMap<QueueId, Entry>,
    addresses: BTreeMap<Origin, Address>,
    ranks: BTreeSet<Rank>,
    open: Load,
    closing: Load,
    uses: u64,
}

impl StrangerPool {
    /// A connection that has given way needs a moment to close, so the pool may be over its
    /// capacity by half. The last part of that is kept for addresses that hold nothing.
    pub fn has_room(&self, address: Origin, load: Load, capacity: Load) -> bool {
        let quarters = 5 + u64::from(!self.addresses.contains_key(&address));
        self.closing.connections == 0
            || (self.open + self.closing + load).fits(capacity.scaled(quarters, 4))
    }

    /// The connection that must close, while the open ones are over the capacity.
    pub fn victim(&self, capacity: Load) -> Option<QueueId> {
        let is_over = self.open.connections > 1 && !self.open.fits(capacity);
        self.ranks.last().filter(|_| is_over).map(|&(.., id)| id)
    }

    /// Of these open connections, the one that would give way first.
    pub fn first_to_go(&self, ids: impl Iterator<Item = QueueId>) -> Option<QueueId> {
        let rank = |id| {
            let entry = self.entries.get(&id)?;
            let held = self.addresses.get(&entry.address)?.open.len();
            Some((held, Reverse(entry.last_use?), id))
        };
        ids.filter_map(rank).max().map(|(.., id)| id)
    }

    pub fn insert(&mut self, id: QueueId, address: Origin, load: Load) {
        self.uses += 1;
        let last_use = self.uses;
        let entry = Entry {
            address,
            load,
            last_use: Some(last_use),
        };
        self.entries.insert(id, entry);
        self.open += load;
        self.edit(address, |it| {
            it.connections += 1;
            it.open.insert(last_use, id);
        });
    }

    /// The connection has just been used.
    pub fn touch(&mut self, id: QueueId) {
        if let Some(&Entry {
            address,
            load,
            last_use: Some(_),
        }) = self.entries.get(&id)
        {
            self.remove(id);
            self.insert(id, address, load);
        }
    }

    pub fn start_closing(&mut self, id: QueueId) {
        if let Some(entry) = self.entries.get_mut(&id)
            && let Some(last_use) = entry.last_use.take()
        {
            self.open -= entry.load;
            self.closing += entry.load;
            let address = entry.address;
            self.edit(address, |it| _ = it.open.remove(&last_use));
        }
    }

    /// It has closed, or a host is now charged for it.
    pub fn remove(&mut self, id: QueueId) {
        self.start_closing(id);
        if let Some(entry) = self.entries.remove(&id) {
            self.closing -= entry.load;
            self.edit(entry.address, |it| it.connections -= 1);
        }
    }

    fn edit(&mut self, address: Origin, change: impl FnOnce(&mut Address)) {
        let held = self.addresses.entry(address).or_default();
        if let Some(rank) = held.rank() {
            self.ranks.remove(&rank);
        }
        change(held);
        self.ranks.extend(held.rank());
        if held.connections == 0 {
            self.addresses.remove(&address);
        }
    }
}
