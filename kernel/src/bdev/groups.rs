//! The drives of a volume group, and what a configuration or an operator asks to be done on them.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use dma::Platform;
use labels::Fault;
use labels::lvm::{self, Editor, Group, Id, Listing, Plan};
use sha2::{Digest, Sha256};

use super::errand::{Errand, Mailbox, Source};
use super::survey::Report;
use super::{Disk, Inventory, Layout, Unusable, Use};
use crate::config::{Backing, Config, VolumeGroup};

/// Opens disks for their labels.
pub(crate) struct Opener<'a, P: Platform> {
    pub layout: &'a Layout<P>,
    pub inventory: &'a Inventory,
    pub(super) mailbox: Rc<Mailbox>,
    /// Differs for each opener on every machine. New UUIDs follow from it.
    seed: [u8; 32],
}

impl<'a, P: Platform> Opener<'a, P> {
    /// `number` differs for each one since the boot.
    pub fn new(layout: &'a Layout<P>, inventory: &'a Inventory, number: u64) -> Self {
        let seed = format!("{:x} {number}", layout.boot_id());
        Self {
            layout,
            inventory,
            mailbox: Rc::default(),
            seed: Sha256::digest(seed).into(),
        }
    }

    /// No disk is opened on which a host could write a label.
    pub(super) fn disk(&self, serial: &str, id: u32, purpose: Use) -> Result<Source, Fault> {
        let unusable =
            |why: Unusable| Fault::new(format_args!("drive {serial:?} {why}"), why.cure());
        let drive = self.inventory.drive(serial).map_err(unusable)?;
        let found = drive.disk(id).map_err(unusable)?;
        if drive.is_gone() {
            return Err(unusable(Unusable::Missing));
        } else if self.layout.use_of(found.0).is_some_and(|it| it != purpose) {
            let cause = format_args!("drive {serial:?} is exported in another way now");
            return Err(Fault::new(cause, Unusable::InUse.cure()));
        }
        Ok(Source::new(
            serial,
            found,
            &drive.cache_losses,
            &self.mailbox,
        ))
    }

    /// The group is shared if it is so in any of the `configs`.
    pub(super) fn group(&self, group: &VolumeGroup, configs: &[&Config]) -> Drives {
        let shared = configs
            .iter()
            .flat_map(|it| &it.subsystems)
            .filter(|it| it.shared);
        let mut shared = shared.flat_map(|it| &it.namespaces).map(|it| &it.backing);
        let mut drives = Drives {
            is_shared: shared
                .any(|it| matches!(it, Backing::Volume { group: of, .. } if *of == group.name)),
            name: group.name.clone(),
            sources: Vec::new(),
            faults: Vec::new(),
            seed: self.seed,
        };
        for serial in &group.drives {
            match self.disk(serial, 1, Use::Volumes) {
                Ok(source) => drives.sources.push(source),
                Err(fault) => drives.faults.push(fault),
            }
        }
        drives
    }

    /// Deletes a volume if one is named, and then lists the groups of `config`.
    pub fn list(self, config: &Config, deleted: Option<(String, String)>) -> Errand<Report> {
        let groups = config.volume_groups.iter();
        let groups = Vec::from_iter(groups.map(|it| self.group(it, &[config])));
        Errand::new(self.mailbox, async move {
            let mut report = Report::default();
            for drives in groups {
                if let Some((_, name)) = deleted.as_ref().filter(|it| it.0 == drives.name) {
                    report.failure = drives.delete(name).await.err();
                }
                let listing = drives.list().await;
                report.listings.push((drives.name, listing));
            }
            report
        })
    }
}

/// What a configuration wants of a group.
pub(super) struct Wishes {
    /// The least bytes of each volume.
    pub sizes: BTreeMap<String, u64>,
    /// The drives that were not listed before. Only these are taken although they are not blank.
    pub new_drives: BTreeSet<String>,
    /// Whether a change that was interrupted, or that lacked a drive, is to be completed.
    pub completes: bool,
}

impl Wishes {
    pub fn are_none(&self) -> bool {
        self.sizes.is_empty() && self.new_drives.is_empty() && !self.completes
    }
}

/// The drives of one group.
pub(super) struct Drives {
    pub name: String,
    pub sources: Vec<Source>,
    /// Why each of the others cannot be opened.
    pub faults: Vec<Fault>,
    is_shared: bool,
    seed: [u8; 32],
}

impl Drives {
    fn new_ids(&self) -> impl FnMut() -> Id {
        let mut state = Sha256::new_with_prefix(self.seed)
            .chain_update(&self.name)
            .finalize();
        move || {
            state = Sha256::digest(state);
            Id::from_random(state.into())
        }
    }

    async fn editor(&self, id: Id) -> Result<Editor<'_, Source>, Fault> {
        if self.is_shared {
            let cause = "its group has a volume of a shared subsystem, so no appliance changes it";
            return Err(Fault::new(
                cause,
                "stop them all, and make the change in Linux",
            ));
        } else if let Some(fault) = self.faults.first() {
            return Err(fault.clone());
        }
        Editor::open(&self.name, &self.sources, id).await
    }

    /// The group as it would be, and the plan for that. `None` if it is as wished.
    pub async fn plan(
        &self,
        wishes: &Wishes,
    ) -> Result<Option<(Group<'_, Source>, Plan<Disk>)>, Fault> {
        let mut new_id = self.new_ids();
        let mut editor = self.editor(new_id()).await?;
        editor.complete_copies()?;
        let is_new = !editor.exists();
        let may_overwrite = |it: &Source| is_new || wishes.new_drives.contains(&it.serial);
        editor.add_disks(may_overwrite, &mut new_id).await?;
        let sizes = wishes
            .sizes
            .iter()
            .map(|(name, &size)| (name.as_str(), size));
        editor.provide(&sizes.collect(), &mut new_id).await?;
        Ok(editor.finish())
    }

    async fn delete(&self, volume: &str) -> Result<(), Fault> {
        let mut editor = self.editor(self.new_ids()()).await?;
        editor.delete(volume).await?;
        match editor.finish() {
            Some((_, plan)) => self.carry_out(&plan).await,
            None => Ok(()),
        }
    }

    async fn carry_out(&self, plan: &Plan<Disk>) -> Result<(), Fault> {
        plan.carry_out(&self.sources).await?;
        (plan.summary.iter()).for_each(|it| log::info!("volume group {}: {it}", self.name));
        Ok(())
    }

    async fn list(&self) -> Result<Listing, Fault> {
        let first = || self.faults.first().cloned();
        let listing = lvm::list(&self.name, &self.sources).await;
        let mut listing = listing.map_err(|fault| first().unwrap_or(fault))?;
        listing.problem = first().or(listing.problem);
        Ok(listing)
    }
}

/// The changes to groups that must be made before a layout can be served.
#[derive(Default)]
pub(crate) struct Work {
    pub(super) mailbox: Rc<Mailbox>,
    pub(super) plans: Vec<(Drives, Plan<Disk>)>,
}

impl Work {
    pub fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }

    /// Each group's name with one thing that happens to it.
    pub fn summary(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.plans.iter())
            .flat_map(|(drives, plan)| plan.summary.iter().map(|it| (&*drives.name, &**it)))
    }

    /// The drives that are not blank and would join a group, each with what it holds.
    pub fn overwritten(&self) -> impl Iterator<Item = &String> {
        self.plans.iter().flat_map(|(_, plan)| &plan.overwritten)
    }

    pub fn start(self) -> Errand<Report> {
        let bytes = self.plans.iter().map(|(_, plan)| plan.zeroed_bytes());
        self.mailbox.zeroing.set((0, bytes.sum()));
        Errand::new(self.mailbox, async move {
            let mut report = Report::default();
            for (drives, plan) in &self.plans {
                report.failure = drives.carry_out(plan).await.err();
                if report.failure.is_some() {
                    break;
                }
            }
            report
        })
    }
}
