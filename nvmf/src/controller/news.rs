//! What a controller's host has yet to learn about its namespaces.
//!
//! When an id passes to other storage, the host still has a disk for the old, and would write that
//! disk's data to the new. So the id stays absent until the host has listed the namespaces without
//! it, and has then read the log of changes. Linux does that at the start of its next scan, when
//! it has removed the disk.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use super::Target;
use super::events::Topic;
use super::state::ControllerKey;
use crate::Namespace;
use crate::wire::codes::ALL_NAMESPACES;

const LOG_ENTRIES: usize = 1024;

/// A namespace that has gone, but that the host may still believe in.
#[derive(Debug)]
struct Departed {
    identity: [[u8; 16]; 2],
    /// Whether the host has seen a list without it.
    is_missed: bool,
}

#[derive(Debug, Default)]
pub(super) struct News {
    /// One more than the log holds stands for any number more.
    changed: BTreeSet<u32>,
    departed: BTreeMap<u32, Departed>,
}

impl News {
    pub fn record_change(&mut self, id: u32) {
        if self.changed.len() <= LOG_ENTRIES {
            self.changed.insert(id);
        }
    }

    pub fn record_departure(&mut self, namespace: &Namespace) {
        let departed = Departed {
            identity: namespace.identity(),
            is_missed: false,
        };
        self.departed.insert(namespace.id, departed);
    }

    pub fn withholds(&self, namespace: &Namespace) -> bool {
        (self.departed.get(&namespace.id)).is_some_and(|it| it.identity != namespace.identity())
    }

    /// The Changed Namespace List log.
    pub fn page(&self) -> Vec<u8> {
        if self.changed.len() > LOG_ENTRIES {
            ALL_NAMESPACES.to_le_bytes().into()
        } else {
            self.changed
                .iter()
                .flat_map(|id| id.to_le_bytes())
                .collect()
        }
    }

    /// The host has read the log. Returns whether that frees any id.
    pub fn acknowledge(&mut self) -> bool {
        self.changed.clear();
        self.departed.extract_if(.., |_, it| it.is_missed).count() > 0
    }
}

impl Target {
    /// The host has listed the namespaces above `after`.
    pub(super) fn note_listing(&mut self, key: ControllerKey, after: u32) {
        let Some(subsystem) = key.subsystem else {
            return;
        };
        let offered = self.served(subsystem).view.clone();
        let news = &mut self.controller(key).news;
        let mut successors: Vec<&Namespace> = Vec::new();
        for (&id, departed) in news.departed.range_mut(after + 1..) {
            departed.is_missed = true;
            let successor = Namespace::find(&offered, id);
            successors.extend(successor.filter(|it| it.identity() != departed.identity));
        }
        for namespace in successors {
            self.controller(key).news.record_change(namespace.id);
            self.announce(key, Topic::Namespaces);
        }
    }
}
