//! What each host that uses a subsystem holds, and whether it may take more.
//!
//! A host may take more only while it holds at most twice what would be left. So one host gets two
//! thirds at most, the next two thirds of the rest, and a newcomer finds room after them. The rule
//! holds for each NQN and for each address, since a host can make up more of either.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;

use super::load::Load;
use super::state::ControllerKey;
use crate::Origin;

/// How many times what is left a host may hold.
pub(super) const SHARE: u64 = 2;

/// What one connection is charged, and to which address.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub address: Origin,
    pub load: Load,
    /// The part of the load's bytes that is for in-capsule data.
    pub in_capsule: u64,
}

#[derive(Default)]
struct Account {
    index: u32,
    load: Load,
    in_capsule: u64,
    /// By subsystem, then by id.
    controllers: BTreeSet<(Option<usize>, u16)>,
}

#[derive(Default)]
pub(super) struct Hosts {
    pub capacity: Load,
    total: Load,
    by_nqn: BTreeMap<Arc<str>, Account>,
    by_address: BTreeMap<Origin, Load>,
    /// The indices that have been given back.
    unused: BTreeSet<u32>,
}

impl Hosts {
    pub fn free(&self) -> Load {
        self.capacity - self.total
    }

    pub fn has(&self, nqn: &str) -> bool {
        self.by_nqn.contains_key(nqn)
    }

    pub fn affords(&self, nqn: &str, address: Origin, load: Load) -> bool {
        let most = (self.free() - load).scaled(SHARE, 1);
        let held = [
            self.by_nqn.get(nqn).map(|it| &it.load),
            self.by_address.get(&address),
        ];
        load.fits(self.free())
            && held.into_iter().flatten().all(|&held| {
                // A host that has its fill of controllers can still give them queues.
                let controllers = held.controllers * load.controllers;
                Load {
                    controllers,
                    ..held
                }
                .fits(most)
            })
    }

    /// Gives the host's index.
    pub fn charge(&mut self, nqn: &Arc<str>, charge: Charge) -> u32 {
        let next = self.by_nqn.len() as u32 + 1;
        let account = self.by_nqn.entry(nqn.clone()).or_insert_with(|| Account {
            index: self.unused.pop_first().unwrap_or(next),
            ..Account::default()
        });
        account.load += charge.load;
        account.in_capsule += charge.in_capsule;
        *self.by_address.entry(charge.address).or_default() += charge.load;
        self.total += charge.load;
        account.index
    }

    /// The host's index is free again once its last connection has been refunded.
    pub fn refund(&mut self, nqn: &str, charge: Charge) {
        self.total -= charge.load;
        if let Some(held) = self.by_address.get_mut(&charge.address) {
            *held -= charge.load;
            if held.connections == 0 {
                self.by_address.remove(&charge.address);
            }
        }
        if let Some(account) = self.by_nqn.get_mut(nqn) {
            account.load -= charge.load;
            account.in_capsule -= charge.in_capsule;
            if account.load.connections == 0 {
                self.unused.insert(account.index);
                self.by_nqn.remove(nqn);
            }
        }
    }

    /// The bytes that the host's queues have for in-capsule data.
    pub fn in_capsule(&self, nqn: &str) -> u64 {
        self.by_nqn.get(nqn).map_or(0, |it| it.in_capsule)
    }

    pub fn add_controller(&mut self, nqn: &str, key: ControllerKey) {
        if let Some(account) = self.by_nqn.get_mut(nqn) {
            account.controllers.insert((key.subsystem, key.id));
        }
    }

    pub fn remove_controller(&mut self, nqn: &str, key: ControllerKey) {
        if let Some(account) = self.by_nqn.get_mut(nqn) {
            account.controllers.remove(&(key.subsystem, key.id));
        }
    }

    /// The host's trusted controllers of one subsystem by ascending id, with those that have ended
    /// but still have a queue.
    pub fn controllers(
        &self,
        nqn: &str,
        subsystem: Option<usize>,
    ) -> impl Iterator<Item = ControllerKey> + use<'_> {
        (self.by_nqn.get(nqn).into_iter())
            .flat_map(move |it| it.controllers.range((subsystem, 0)..=(subsystem, u16::MAX)))
            .map(|&(subsystem, id)| ControllerKey { id, subsystem })
    }
}
