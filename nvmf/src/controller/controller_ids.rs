//! Gives out controller ids (CNTLID), which are unique within a subsystem.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::RangeInclusive;

use super::Target;
use super::hosts::SHARE;
use super::state::ControllerKey;

const DISCOVERY_IDS: RangeInclusive<u16> = 1..=0xffef;
/// A host may take this many even of a narrow range: two paths, and a successor for each.
const IDS_FOR_ANY_HOST: usize = 4;

#[derive(Default)]
struct Taken {
    all: BTreeSet<u16>,
    unauthenticated: BTreeSet<u16>,
}

#[derive(Default)]
pub(super) struct ControllerIds {
    by_subsystem: BTreeMap<Option<usize>, Taken>,
    last: u16,
}

impl ControllerIds {
    /// The subsystem's controllers, with those that have ended but still have a queue.
    pub fn of(&self, subsystem: Option<usize>) -> impl Iterator<Item = ControllerKey> {
        let ids = (self.by_subsystem.get(&subsystem).into_iter()).flat_map(|it| &it.all);
        ids.map(move |&id| ControllerKey { id, subsystem })
    }

    /// Goes round the range, so that a late I/O Connect does not meet another host's controller.
    fn take(
        &mut self,
        subsystem: Option<usize>,
        ids: RangeInclusive<u16>,
    ) -> Option<ControllerKey> {
        let taken = self.by_subsystem.entry(subsystem).or_default();
        let next = self.last.saturating_add(1).max(*ids.start());
        let id = ((next..=*ids.end()).chain(ids)).find(|id| !taken.all.contains(id))?;
        taken.all.insert(id);
        taken.unauthenticated.extend(subsystem.map(|_| id));
        self.last = id;
        Some(ControllerKey { id, subsystem })
    }

    pub fn authenticated(&mut self, key: ControllerKey) {
        if let Some(taken) = self.by_subsystem.get_mut(&key.subsystem) {
            taken.unauthenticated.remove(&key.id);
        }
    }

    pub fn release(&mut self, key: ControllerKey) {
        if let Some(taken) = self.by_subsystem.get_mut(&key.subsystem) {
            taken.unauthenticated.remove(&key.id);
            taken.all.remove(&key.id);
            if taken.all.is_empty() {
                self.by_subsystem.remove(&key.subsystem);
            }
        }
    }
}

impl Target {
    pub(super) fn take_controller_id(
        &mut self,
        subsystem: Option<usize>,
        host_nqn: &str,
    ) -> Option<ControllerKey> {
        let Some(served) = subsystem.map(|key| &self.subsystems[&key]) else {
            return self.controller_ids.take(None, DISCOVERY_IDS);
        };
        let (ids, none) = (served.offer.controller_ids.clone(), Taken::default());
        let taken = (self.controller_ids.by_subsystem.get(&subsystem)).unwrap_or(&none);
        let in_use = taken.all.len() - taken.unauthenticated.len();
        let left = ids.len().checked_sub(in_use + 1)?;
        let held = self.hosts.controllers(host_nqn, subsystem).count();
        if held >= IDS_FOR_ANY_HOST && held > left * SHARE as usize {
            return None;
        }
        if taken.all.len() >= ids.len() {
            // Anyone who knows an allowed host's name can hold an id without its key.
            let admin = |&id| self.controllers[&ControllerKey { id, subsystem }].admin_queue;
            let unauthenticated = taken.unauthenticated.iter().filter_map(admin);
            let victim = self.strangers.first_to_go(unauthenticated)?;
            self.evict(victim, "another connection needs its controller id");
            let member = self.queue(victim).member.take()?;
            self.remove_controller(member.controller);
        }
        self.controller_ids.take(subsystem, ids)
    }
}
