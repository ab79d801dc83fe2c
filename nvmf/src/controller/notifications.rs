//! A controller's Reservation Notification log, and the masks that keep entries out of it.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use super::record::Record;
use crate::Namespace;
use crate::reservation::Notification;
use crate::wire::Status;

const MOST_ENTRIES: usize = 64;
/// Each notification is masked by the bit of its number.
const MASKABLE: u32 = 0b1110;

#[derive(Debug)]
struct Entry {
    count: u64,
    notification: Notification,
    namespace: u32,
}

#[derive(Debug, Default)]
pub(super) struct NotificationLog {
    count: u64,
    /// Oldest first.
    entries: VecDeque<Entry>,
    /// By namespace id.
    masks: BTreeMap<u32, u32>,
}

impl NotificationLog {
    pub fn mask(&self, namespace: u32) -> u32 {
        self.masks.get(&namespace).copied().unwrap_or(0)
    }

    pub fn set_mask(&mut self, namespaces: &[Namespace], mask: u32) -> Result<(), Status> {
        if mask & !MASKABLE != 0 {
            return Err(Status::INVALID_FIELD);
        }
        self.masks.extend(namespaces.iter().map(|it| (it.id, mask)));
        Ok(())
    }

    pub fn retain_masks(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.masks.retain(|&namespace, _| is_kept(namespace));
    }

    /// Returns false if it is masked.
    pub fn add(&mut self, namespace: u32, notification: Notification) -> bool {
        if self.mask(namespace) & 1 << notification as u32 != 0 {
            return false;
        }
        self.count += 1;
        if self.entries.len() < MOST_ENTRIES {
            self.entries.push_back(Entry {
                count: self.count,
                notification,
                namespace,
            });
        } else if let Some(last) = self.entries.back_mut() {
            // The gap in the counts tells the host that it has missed some.
            last.count = self.count;
        }
        true
    }

    /// Removes the oldest entry. Without any, the page is empty.
    pub fn take_page(&mut self) -> Vec<u8> {
        self.entries.pop_front().map_or_else(Vec::new, |entry| {
            Record::new(64)
                .u64(0, entry.count)
                .u8(8, entry.notification as u8)
                .u8(9, self.entries.len() as u8)
                .u32(12, entry.namespace)
                .finish()
        })
    }
}
