//! Every namespace's reservations, and which of them are saved.
//!
//! A reservation belongs to the storage, whatever subsystem, id or UUID that is served under. A
//! change to a drive's is made on a draft, which is enforced only once it has been saved.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;

use super::encoding::{self, MAX_SAVED_BYTES, SavedReservations};
use super::{Asker, Change, Effect, HostIdentity, MAX_REGISTRANTS, Reservations, Room};
use crate::wire::Status;
use crate::{Access, Catalog, Namespace};

/// Registrations outlive their controllers, so RAM namespaces and drives each have a limit in all.
const MAX_IN_ALL: usize = 16_384;
/// What a registrant takes on the heap, with the longest NQN.
const VOLATILE_REGISTRANT_BYTES: u64 = 320;
/// The same on a drive, with its copies in a draft and in a save.
const SAVED_REGISTRANT_BYTES: u64 = 1024;
/// It takes a holder and its heir to fence, however many namespaces share the memory.
const LEAST_SHARE: usize = 2;
/// The saved bytes are shared out as if there were this many more drives, so that a drive which
/// is added finds room.
const SPARE_SHARES: usize = 15;

/// How the reservations of drives are kept, as the boot found it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keeping {
    /// Why they cannot be saved, with the cure. Drives then offer none.
    pub obstacle: Option<String>,
    /// Some may have been saved that cannot be read. No host may then use a drive.
    pub are_lost: bool,
}

/// What a namespace offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Offer {
    Nothing,
    /// They end at a restart, as the namespace's data does.
    Volatile,
    Persistent,
}

/// Changed copies of drives' reservations, on their way to being saved.
#[derive(Default)]
struct Draft {
    by_volume: BTreeMap<u32, Reservations>,
    /// The size of the saved form.
    bytes: usize,
    /// Those of the drives that are served.
    registrants: usize,
}

/// The registrants that RAM namespaces, or drives, have memory for.
#[derive(Clone, Copy, Default)]
struct Budget {
    total: usize,
    /// For each volume.
    share: usize,
    bytes: u64,
}

impl Budget {
    fn new(memory: u64, each: u64, volumes: usize) -> Self {
        let total = (memory / each).min(MAX_IN_ALL.min(volumes * MAX_REGISTRANTS) as u64);
        Self {
            total: total as usize,
            share: (total as usize / volumes.max(1)).clamp(LEAST_SHARE, MAX_REGISTRANTS),
            bytes: total * each,
        }
    }

    /// Other volumes may have more than their share, from when there were fewer.
    fn beside(self, others: usize) -> usize {
        self.share.min(self.total.saturating_sub(others))
    }
}

pub(crate) struct Ledger {
    pub keeping: Keeping,
    /// What is enforced.
    by_volume: BTreeMap<u32, Reservations>,
    /// The names of the volumes that are on drives.
    drives: BTreeMap<u32, Arc<str>>,
    volatile_budget: Budget,
    volatile_registrants: usize,
    drive_budget: Budget,
    /// Those of drives that are not served now, by name.
    unserved: BTreeMap<Arc<str>, Reservations>,
    /// Those that a change of the catalog has ended. They stay saved while a restart could undo it.
    ended: BTreeMap<Arc<str>, Reservations>,
    draft: Draft,
    /// Whether what is saved may differ from the above.
    pub is_stale: bool,
}

impl Ledger {
    pub fn new() -> Self {
        Self {
            keeping: Keeping {
                obstacle: Some("the appliance has nowhere to save them".into()),
                are_lost: false,
            },
            by_volume: BTreeMap::new(),
            drives: BTreeMap::new(),
            volatile_budget: Budget::default(),
            volatile_registrants: 0,
            drive_budget: Budget::default(),
            unserved: BTreeMap::new(),
            ended: BTreeMap::new(),
            draft: Draft::default(),
            is_stale: false,
        }
    }

    pub fn of(&self, volume: u32) -> Option<&Reservations> {
        self.by_volume.get(&volume)
    }

    /// Those of every drive that has registrants, served or not.
    pub fn of_drives(&self) -> impl Iterator<Item = (&str, &Reservations)> {
        let served = (self.by_volume.iter())
            .filter_map(|(volume, entry)| Some((self.drives.get(volume)?, entry)));
        let all = served.chain(&self.unserved);
        all.filter(|(_, entry)| !entry.is_empty())
            .map(|(drive, entry)| (&**drive, entry))
    }

    pub fn offer(&self, namespace: &Namespace) -> Offer {
        match self.drives.contains_key(&namespace.volume) {
            _ if namespace.shared => Offer::Nothing,
            false => Offer::Volatile,
            true if self.keeping.obstacle.is_some() => Offer::Nothing,
            true => Offer::Persistent,
        }
    }

    /// Whether nobody knows which hosts are fenced off the namespace.
    pub fn is_lost(&self, namespace: &Namespace) -> bool {
        self.keeping.are_lost && !namespace.shared && self.drives.contains_key(&namespace.volume)
    }

    /// What `host` may do with a `namespace` of the common view.
    pub fn access(&self, namespace: &Namespace, host: &HostIdentity) -> Access {
        let reserved = match self.of(namespace.volume) {
            _ if self.is_lost(namespace) => Access::Reserved,
            Some(entry) => entry.access_of(host),
            None => Access::Full,
        };
        namespace.access.max(reserved)
    }

    pub fn restore(&mut self, keeping: Keeping, saved: SavedReservations) {
        (self.keeping, self.unserved) = (keeping, saved.0);
        self.serve_drives();
    }

    /// A drive's reservations outlast any catalog. Those of other volumes end with the volume, or
    /// when it becomes shared.
    pub fn follow(&mut self, catalog: &Catalog) {
        let mut volatile = BTreeMap::new();
        let mut volatile_volumes = 0;
        for subsystem in catalog.subsystems.iter().filter(|it| !it.shared) {
            for Namespace { volume, .. } in &*subsystem.namespaces {
                if !catalog.drives.contains_key(volume) {
                    volatile_volumes += 1;
                    if !self.drives.contains_key(volume) {
                        volatile.extend(self.by_volume.remove_entry(volume));
                    }
                }
            }
        }
        let memory = catalog.connection_memory;
        self.volatile_budget =
            Budget::new(memory / 16, VOLATILE_REGISTRANT_BYTES, volatile_volumes);
        self.drive_budget = Budget::new(memory / 32, SAVED_REGISTRANT_BYTES, catalog.drives.len());
        self.volatile_registrants = volatile.values().map(Reservations::registrant_count).sum();
        let old_drives = mem::replace(&mut self.drives, catalog.drives.clone());
        for (volume, entry) in mem::replace(&mut self.by_volume, volatile) {
            self.unserved
                .extend(old_drives.get(&volume).map(|it| (it.clone(), entry)));
        }
        let has_moved = |volume: &u32, _: &mut _| old_drives.get(volume) != self.drives.get(volume);
        self.is_stale |= self.draft.by_volume.extract_if(.., has_moved).count() > 0;
        self.serve_drives();
    }

    /// The part of the catalog's connection memory that registrations may take.
    pub fn memory(&self) -> u64 {
        self.volatile_budget.bytes + self.drive_budget.bytes
    }

    fn serve_drives(&mut self) {
        for (&volume, drive) in &self.drives {
            (self.by_volume).extend(self.unserved.remove(drive).map(|entry| (volume, entry)));
        }
        self.unserved.retain(|_, entry| !entry.is_empty());
    }

    /// Stops enforcing a drive's reservations. They stay saved until
    /// [`forget_ended`](Self::forget_ended), or until the drive offers reservations again.
    pub fn end(&mut self, drive: &str) {
        let volume = self.drives.iter().find(|(_, name)| ***name == *drive);
        let entry = match volume {
            Some((volume, _)) => {
                self.is_stale |= self.draft.by_volume.remove(volume).is_some();
                self.by_volume.remove(volume)
            }
            None => self.unserved.remove(drive),
        };
        self.ended.extend(entry.map(|it| (drive.into(), it)));
    }

    pub fn forget_ended(&mut self) {
        self.is_stale |= !mem::take(&mut self.ended).is_empty();
    }

    /// A drive that offers reservations again starts with none, after a restart too.
    pub fn forget_ended_of(&mut self, namespace: &Namespace) {
        if let Some(drive) = self.drives.get(&namespace.volume) {
            self.is_stale |= self.ended.remove(drive).is_some();
        }
    }

    /// Changes the reservations of a volume that is not on a drive, at once.
    pub fn apply_volatile(
        &mut self,
        volume: u32,
        asker: Asker<'_>,
        change: Change,
    ) -> Result<Effect, Status> {
        let entry = self.by_volume.entry(volume).or_default();
        let others = self.volatile_registrants - entry.registrant_count();
        let room = Room {
            registrants: self.volatile_budget.beside(others),
            bytes: usize::MAX,
        };
        let outcome = entry.apply(asker, change, room);
        self.volatile_registrants = others + entry.registrant_count();
        outcome
    }

    pub fn begin_draft(&mut self) {
        self.draft.by_volume.clear();
        let sizes = (self.entries()).map(|(drive, entry)| encoding::entry_size(drive, entry));
        self.draft.bytes = sizes.sum();
        let served = self.drives.keys().filter_map(|&volume| self.of(volume));
        self.draft.registrants = served.map(Reservations::registrant_count).sum();
    }

    /// Changes the draft of a drive's reservations.
    pub fn apply_to_draft(
        &mut self,
        volume: u32,
        asker: Asker<'_>,
        change: Change,
    ) -> Result<Effect, Status> {
        let drive = self.drives.get(&volume).ok_or(Status::INVALID_NAMESPACE)?;
        let enforced = || self.by_volume.get(&volume).cloned().unwrap_or_default();
        let entry = self.draft.by_volume.entry(volume).or_insert_with(enforced);
        let others = self.draft.bytes - encoding::entry_size(drive, entry);
        let share = MAX_SAVED_BYTES / (self.drives.len() + self.unserved.len() + SPARE_SHARES);
        let bytes = share.min(MAX_SAVED_BYTES - others);
        let other_registrants = self.draft.registrants - entry.registrant_count();
        let room = Room {
            registrants: self.drive_budget.beside(other_registrants),
            bytes: bytes.saturating_sub(encoding::header_size(drive)),
        };
        let outcome = entry.apply(asker, change, room);
        self.draft.bytes = others + encoding::entry_size(drive, entry);
        self.draft.registrants = other_registrants + entry.registrant_count();
        outcome
    }

    /// The saved form with the draft in it, or `None` if that is what is saved already.
    pub fn draft_to_save(&mut self) -> Option<Vec<u8>> {
        let unused = Reservations::default();
        let differs = |(&volume, entry)| entry != self.of(volume).unwrap_or(&unused);
        let has_changes = self.draft.by_volume.iter().any(differs);
        (mem::take(&mut self.is_stale) || has_changes).then(|| encoding::encode(self.entries()))
    }

    /// False if the drive has left the catalog since its draft was made.
    pub fn is_drafted(&self, volume: u32) -> bool {
        self.draft.by_volume.contains_key(&volume)
    }

    /// Enforces the draft if it has been saved, and otherwise drops it.
    pub fn end_draft(&mut self, is_saved: bool) {
        let draft = mem::take(&mut self.draft).by_volume;
        if is_saved {
            self.by_volume.extend(draft);
        } else {
            // A write that fails may still have landed.
            self.is_stale = true;
        }
    }

    /// All that is to be saved.
    fn entries(&self) -> impl Iterator<Item = (&str, &Reservations)> {
        let served = self.drives.iter().filter_map(|(volume, drive)| {
            let drafted = self.draft.by_volume.get(volume);
            Some((drive, drafted.or(self.by_volume.get(volume))?))
        });
        let all = served.chain(&self.unserved).chain(&self.ended);
        all.map(|(drive, entry)| (&**drive, entry))
    }
}
