//! Keeps drives' reservations in the store, and ends them only where a change has said so.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::Machine;
use nvmf::{Keeping, Target};

use crate::bdev::{Layout, identity};
use crate::config::{Backing, Config, Partition};
use crate::store::{Found, ReservationStore, Unsaved, Written};
use drivers::DriveQueue;

/// How soon a store that has failed is tried again, unless a command needs it first.
const RETRY_PERIOD: Duration = Duration::from_secs(1);
/// A serial console is slow. The status has the rest.
const MAX_LOGGED: usize = 32;

/// The drives, partitions and volumes of some subsystems, by the names that their reservations are
/// saved under, whether or not they are there.
#[derive(Default)]
struct Storage {
    names: BTreeSet<Arc<str>>,
    /// How the names start of those whose labels could not be read.
    unknown: BTreeSet<&'static str>,
}

impl Storage {
    /// That of the subsystems that are shared, or of those that can have reservations.
    fn of(config: &Config, layout: &Layout<impl Machine>, is_shared: bool) -> Self {
        let mut all = Self::default();
        for subsystem in config.subsystems.iter().filter(|it| it.shared == is_shared) {
            let nqn: Arc<str> = subsystem.nqn.as_str().into();
            for namespace in &subsystem.namespaces {
                match layout.named(&(nqn.clone(), namespace.id)) {
                    Some(export) => all.names.extend(export.storage.clone()),
                    None => all.add_absent(&namespace.backing),
                }
            }
        }
        all
    }

    fn add_absent(&mut self, backing: &Backing) {
        match backing {
            Backing::Drive { serial, namespace } => {
                (self.names).insert(identity::name_of_disk(serial, namespace.unwrap_or(1)))
            }
            &Backing::Partition {
                partition: Partition::Uuid(uuid),
                ..
            } => self.names.insert(identity::name_of_partition(uuid)),
            Backing::Partition { .. } => self.unknown.insert(identity::PARTITION),
            Backing::Volume { .. } => self.unknown.insert(identity::VOLUME),
            Backing::Ram { .. } => false,
        };
    }

    fn is_empty(&self) -> bool {
        self.names.is_empty() && self.unknown.is_empty()
    }

    /// A name that none of `layouts` serves may be that of a namespace which is left out.
    fn may_have<M: Machine>(&self, name: &str, layouts: &[&Layout<M>]) -> bool {
        self.names.contains(name)
            || self.unknown.iter().any(|start| name.starts_with(start))
                && !layouts.iter().any(|it| it.has_storage(name))
    }
}

const LOST: &str = "NO HOST CAN USE A DRIVE, because the saved reservations are damaged, missing \
    or of a later release: mend the store and restart, or give them up with apply --force";

/// Why hosts cannot use reservations on a namespace.
pub(super) fn problem(keeping: &Keeping, is_shared: bool, is_ram: bool) -> Option<String> {
    match &keeping.obstacle {
        _ if is_shared => Some("none are offered, because its subsystem is shared".into()),
        _ if is_ram => None,
        _ if keeping.are_lost => Some(LOST.into()),
        Some(why) => Some(format!(
            "none are offered, because none could be saved: {why}"
        )),
        None => None,
    }
}

/// What a change of the configuration does to reservations.
#[derive(Default)]
pub(super) struct Losses {
    /// The drives whose reservations it ends.
    drives: Vec<String>,
    /// The RAM namespaces whose reservations it ends, as the target does by itself.
    rams: Vec<String>,
    /// Whether it gives up those that could not be read.
    opens_drives: bool,
    /// Whether some may have been saved that cannot be read.
    pub are_unread: bool,
    /// Each loss in words.
    pub reasons: Vec<String>,
}

impl Losses {
    /// The `layouts` are what is served now, and what `config` would serve.
    pub fn of<M: Machine>(config: &Config, layouts: [&Layout<M>; 2], target: &Target) -> Self {
        let [layout, successor] = layouts;
        const SHARED: &str = "its subsystem is shared (one that lists an ANA group is, unless it has shared = false)";
        let mut losses = Self {
            are_unread: target.keeping().are_lost,
            ..Self::default()
        };
        let kept = Storage::of(config, successor, false);
        if losses.are_unread && !kept.is_empty() {
            losses.opens_drives = true;
            let cause = "the saved reservations cannot be read, and would be given up, \
                         so that a fenced host could write to any drive";
            losses.reasons.push(cause.into());
        }
        let shared = || config.subsystems.iter().filter(|it| it.shared);
        let shared_drives = Storage::of(config, successor, true).names;
        for (drive, state) in target.reservations_of_drives() {
            if !kept.may_have(drive, &layouts) {
                let why = match shared_drives.contains(drive) {
                    true => SHARED,
                    false => "no namespace is on it",
                };
                losses.reasons.push(format!(
                    "{drive} is {state}, and would lose its reservations, since {why}"
                ));
                losses.drives.push(drive.into());
            }
        }
        // RAM that leaves its subsystem loses its data too, which is reason enough.
        for subsystem in shared() {
            let nqn: Arc<str> = subsystem.nqn.as_str().into();
            for id in subsystem.namespaces.iter().map(|it| it.id) {
                let ram = layout.named(&(nqn.clone(), id)).filter(|it| it.is_ram());
                if let Some(state) = ram.and_then(|it| target.reservations(it.namespace.volume)) {
                    let cause = format!(
                        "namespace {id} of {nqn} is {state}, and would lose its reservations, \
                         since {SHARED}"
                    );
                    losses.reasons.push(cause);
                    losses.rams.push(format!("namespace {id} of {nqn}"));
                }
            }
        }
        losses
    }

    /// Call it once the target has the new catalog. A drive that has got its first registrant
    /// since the change was checked keeps it.
    pub fn inflict(self, target: &mut Target) {
        if self.opens_drives {
            log::warn!("the reservations that could not be read are given up");
            target.give_up_lost_reservations();
        }
        for name in self.drives.iter().chain(&self.rams).take(MAX_LOGGED) {
            log::warn!("{name}: its reservations have ended");
        }
        if !self.drives.is_empty() {
            target.end_reservations(self.drives.iter().map(String::as_str));
        }
    }
}

/// Carries the target's reservations to the store, one save at a time.
pub(super) struct ReservationSaver<Q> {
    store: Option<ReservationStore<Q>>,
    is_saving: bool,
    /// When to try again, if the last save did not fully succeed.
    retry_at: Option<Duration>,
}

impl<Q: DriveQueue> ReservationSaver<Q> {
    pub fn tend_store(&self, now: Duration) {
        self.store.iter().for_each(|it| it.tend(now));
    }

    pub fn without_store() -> Self {
        Self {
            store: None,
            is_saving: false,
            retry_at: None,
        }
    }

    /// Gives the target what the boot has found, and says on the console what hosts will meet.
    pub fn restore(
        store: Result<ReservationStore<Q>, Unsaved>,
        found: Found,
        (config, layout): (&Config, &Layout<impl Machine>),
        target: &mut Target,
    ) -> Self {
        let keeping = Keeping {
            obstacle: store.as_ref().err().map(ToString::to_string),
            are_lost: found.saved.is_none(),
        };
        let reservable = Storage::of(config, layout, false);
        if keeping.are_lost {
            log::error!("{LOST}");
        }
        if let Some(why) = keeping.obstacle.as_ref().filter(|_| !reservable.is_empty()) {
            log::warn!("drives offer no reservations, because none could be saved: {why}");
        }
        target.restore_reservations(keeping, found.saved.unwrap_or_default());
        if found.is_stale {
            target.save_reservations_again();
        }
        for (drive, state) in target.reservations_of_drives().take(MAX_LOGGED) {
            match reservable.may_have(drive, &[layout]) {
                true => log::info!("restored reservations: {drive} is {state}"),
                false => log::warn!(
                    "restored reservations: {drive} is {state}; that holds wherever it is served, \
                     but no host can change it until a subsystem that is not shared has the drive"
                ),
            }
        }
        Self {
            store: store.ok(),
            ..Self::without_store()
        }
    }

    pub fn is_saving(&self) -> bool {
        self.is_saving
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    #[inline]
    pub fn step(&mut self, target: &mut Target, now: Duration) -> bool {
        (self.is_saving || target.commands_await_save() || target.saved_reservations_are_stale())
            && self.work(target, now)
    }

    #[cold]
    fn work(&mut self, target: &mut Target, now: Duration) -> bool {
        let Some(store) = &mut self.store else {
            return false;
        };
        if !self.is_saving {
            if !target.commands_await_save() && self.retry_at.is_some_and(|it| now < it) {
                return false;
            }
            if let Some(bytes) = target.begin_saving_reservations() {
                store.begin_saving(bytes, now);
                self.is_saving = true;
            }
            return true;
        }
        let Some(written) = store.poll(now) else {
            return false;
        };
        self.is_saving = false;
        // With one copy a restart brings the change back, so its command must not be said to fail.
        target.reservations_saved(written != Written::Perhaps);
        match (written, self.retry_at) {
            (Written::Fully, None) => {}
            (Written::Fully, Some(_)) => target.warn(format_args!("reservations are saved again")),
            (_, None) => target.warn(format_args!(
                "the store failed a write or did not answer, so commands that change a drive's \
                 reservations may fail: check its drive"
            )),
            (_, Some(_)) => {}
        }
        self.retry_at = (written != Written::Fully).then(|| now + RETRY_PERIOD);
        if self.retry_at.is_some() {
            target.save_reservations_again();
        }
        true
    }
}
