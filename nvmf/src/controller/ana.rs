//! The ANA log: each group's state and namespaces (NVMe 1.4, section 5.14.1.12).

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::Served;
use super::record::Record;
use crate::wire::Command;
use crate::{AnaState, Namespace, Subsystem};

const GROUPS_ONLY: u32 = 1 << 8;

/// How often the log, and each group in it, has changed.
#[derive(Default)]
pub(super) struct ChangeCounts {
    log: u64,
    groups: BTreeMap<u32, u64>,
}

/// The groups that have a state of their own or any of `namespaces`.
fn groups(subsystem: &Subsystem, namespaces: &[Namespace]) -> BTreeMap<u32, (AnaState, Vec<u32>)> {
    let empty = |id| (subsystem.ana_state(id), Vec::new());
    let mut groups: BTreeMap<_, _> =
        (subsystem.ana_states.keys().map(|&id| (id, empty(id)))).collect();
    for &Namespace { id, ana_group, .. } in namespaces {
        let (_, members) = groups.entry(ana_group).or_insert_with(|| empty(ana_group));
        members.push(id);
    }
    groups
}

impl ChangeCounts {
    /// Counts what differs. Returns whether that is more than namespaces that came or went, of
    /// which hosts hear by another notice.
    pub fn count(&mut self, old: &Subsystem, new: &Subsystem) -> bool {
        let [before, after] = [old, new].map(|it| groups(it, &it.namespaces));
        self.log += u64::from(before != after);
        for (&id, _) in (after.iter()).filter(|&(id, group)| before.get(id) != Some(group)) {
            *self.groups.entry(id).or_default() += 1;
        }
        let has_moved = |namespace: &Namespace| {
            Namespace::find(&old.namespaces, namespace.id)
                .is_some_and(|it| it.ana_group != namespace.ana_group)
        };
        let mut ids = before.keys().chain(after.keys());
        ids.any(|&id| old.ana_state(id) != new.ana_state(id))
            || new.namespaces.iter().any(has_moved)
    }
}

impl Served {
    pub(super) fn ana_log(&self, view: &[Namespace], command: &Command) -> Vec<u8> {
        let groups = groups(&self.offer, view);
        let mut log = Record::new(16)
            .u64(0, self.ana_changes.log)
            .u16(8, groups.len() as u16)
            .finish();
        for (id, (state, mut members)) in groups {
            if command.dword::<10>() & GROUPS_ONLY != 0 {
                members.clear();
            }
            let descriptor = Record::new(32)
                .u32(0, id)
                .u32(4, members.len() as u32)
                // Zero would say that changes are not counted.
                .u64(8, self.ana_changes.groups.get(&id).unwrap_or(&0) + 1)
                .u8(16, state as u8)
                .finish();
            log.extend(descriptor);
            log.extend(members.into_iter().flat_map(u32::to_le_bytes));
        }
        log
    }
}
