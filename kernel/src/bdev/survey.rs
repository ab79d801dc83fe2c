//! Finds a configuration's partitions and volumes, by the labels on its drives.
//!
//! Only the disks that the file names for it are read. A survey writes nothing: where the file wants
//! a group changed, it finds the volumes as they will be, and leaves the work for later.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use dma::Platform;
use labels::lvm::{self, Group, Listing};
use labels::{Fault, Map, end_turn, gpt};

use super::errand::{Errand, Source};
use super::groups::{Drives, Wishes};
use super::{Disk, Mapped, Opener, Unusable, Use, Work, identity};
use crate::config::{Backing, Config, Partition};
use crate::gather::gather;

/// The most stripes that all volumes together keep in the heap.
const MOST_STRIPES: usize = lvm::MAX_STRIPES;

/// A partition or a volume that has been found.
#[derive(Clone)]
pub(crate) struct Located {
    pub device: Mapped,
    /// What its reservations are saved under.
    pub name: Arc<str>,
    pub uuid: [u8; 16],
}

impl Located {
    /// Whether it is the same partition or volume, and still on each of the other's disks.
    pub fn covers_disks_of(&self, other: &Self) -> bool {
        let disks =
            |it: &Self| gather::<_, BTreeSet<_>>(it.device.map().runs().map(|(disk, _)| disk));
        self.name == other.name && disks(self).is_superset(&disks(other))
    }
}

/// What a survey has found for each backing that it looked for.
pub(crate) type Findings = BTreeMap<Backing, Result<Located, Unusable>>;

/// What an errand among the labels ends with.
#[derive(Default)]
pub(crate) struct Report {
    pub findings: Findings,
    /// What must be done before the findings are true.
    pub work: Work,
    /// By group.
    pub listings: Vec<(String, Result<Listing, Fault>)>,
    /// Why a change to a group was not made.
    pub failure: Option<Fault>,
}

/// What is looked for in one group.
#[derive(Default)]
struct Search {
    wanted: Vec<Backing>,
    sizes: BTreeMap<String, u64>,
    completes: bool,
}

/// Looks for what `new` has, but for what the opener's layout of `old` serves already. It plans
/// changes to groups only if it `may_change` them. If both files are the same, it also completes
/// the changes to groups in which the file sizes a volume.
pub(crate) fn survey(
    [old, new]: [&Config; 2],
    opener: Opener<'_, impl Platform>,
    may_change: bool,
) -> Errand<Report> {
    let (mut tables, mut searches) = (BTreeMap::new(), BTreeMap::<_, Search>::new());
    let is_changed = |group: &str| old.volume_group(group) != new.volume_group(group);
    let changed = new.volume_groups.iter().filter(|it| is_changed(&it.name));
    searches.extend(changed.map(|it| (&it.name, Search::default())));
    let mut finder = Finder {
        report: Report::default(),
        optional: BTreeSet::new(),
        spare_stripes: MOST_STRIPES.saturating_sub(opener.layout.runs().count()),
    };
    let completes = may_change && old == new;
    for namespace in new.namespaces().filter(|it| completes && it.size.is_some()) {
        if let Backing::Volume { group, .. } = &namespace.backing {
            searches.entry(group).or_default().completes = true;
        }
    }
    for namespace in new.namespaces() {
        let (backing, served) = (
            &namespace.backing,
            opener.layout.serving(&namespace.backing),
        );
        let size =
            (namespace.size).filter(|&size| may_change && served.is_none_or(|it| it.size() < size));
        let is_stale = served.is_none_or(|it| opener.inventory.has_replaced(it.disks()));
        let mut is_asked_for = served.is_none_or(|it| it.config.size != namespace.size);
        match (backing, backing.disk()) {
            (Backing::Partition { .. }, Some(disk)) if is_stale => {
                tables
                    .entry(disk)
                    .or_insert_with(Vec::new)
                    .push(backing.clone());
            }
            (Backing::Volume { group, name }, _)
                if is_stale || size.is_some() || is_changed(group) =>
            {
                let search = searches.entry(group).or_default();
                search.wanted.push(backing.clone());
                search.sizes.extend(size.map(|it| (name.clone(), it)));
                is_asked_for |= is_changed(group);
            }
            _ => continue,
        }
        // The new map takes the place of the one that is served.
        finder.spare_stripes += served.map_or(0, |it| it.disks().count());
        (finder.optional).extend((!is_asked_for).then(|| backing.clone()));
    }
    let tables = tables.into_iter();
    let tables = Vec::from_iter(
        tables.map(|((serial, id), it)| (opener.disk(serial, id, Use::Partitions), it)),
    );
    let groups = Vec::from_iter(searches.into_iter().filter_map(
        |(
            name,
            Search {
                wanted,
                sizes,
                completes,
            },
        )| {
            let (group, before) = (new.volume_group(name)?, old.volume_group(name));
            let mut new_drives = group.drives.clone();
            new_drives.retain(|it| before.is_none_or(|before| !before.drives.contains(it)));
            let wishes = Wishes {
                sizes,
                new_drives,
                completes,
            };
            Some((opener.group(group, &[old, new]), wishes, wanted))
        },
    ));
    finder.report.work.mailbox = opener.mailbox.clone();
    Errand::new(opener.mailbox, async move {
        for (source, wanted) in tables {
            finder.find_partitions(source, wanted).await;
        }
        for (drives, wishes, wanted) in groups {
            finder.find_in_group(drives, wishes, wanted).await;
        }
        finder.report
    })
}

struct Finder {
    report: Report,
    /// Those that stay as they are served, if they are not found as the file has them.
    optional: BTreeSet<Backing>,
    spare_stripes: usize,
}

impl Finder {
    async fn find_partitions(&mut self, source: Result<Source, Fault>, wanted: Vec<Backing>) {
        let read = async {
            let source = source?;
            Ok((gpt::read(&source).await?, source))
        };
        let (table, source) = match read.await {
            Ok(read) => read,
            Err(fault) => return self.fail(wanted, fault),
        };
        if let Some(warning) = &table.warning {
            log::warn!("the primary table is used alone: {warning}");
        }
        for backing in wanted {
            let Backing::Partition { partition, .. } = backing else {
                continue;
            };
            let entry = table.partitions.iter().find(|it| match partition {
                Partition::Number(number) => it.number == number,
                Partition::Uuid(uuid) => it.uuid.into_bytes() == uuid,
            });
            let found = entry.ok_or_else(|| {
                let cure = "use a number or a UUID that `sfdisk --dump` shows in Linux";
                Fault::new("the drive's GPT has no such partition", cure)
            });
            let sources = core::slice::from_ref(&source);
            let found = found.and_then(|it| {
                let (map, uuid) = (it.map(source.disk), it.uuid.into_bytes());
                let device = self.device(map, false, sources)?;
                let name = identity::name_of_partition(uuid);
                Ok(Located { device, name, uuid })
            });
            self.record(backing, found);
            end_turn().await;
        }
    }

    async fn find_in_group(&mut self, drives: Drives, wishes: Wishes, mut wanted: Vec<Backing>) {
        let Drives { name, sources, .. } = &drives;
        if !wishes.are_none() {
            match drives.plan(&wishes).await {
                Ok(None) => {}
                Ok(Some((group, plan))) => {
                    self.find_volumes(&group, sources, None, wanted).await;
                    drop(group);
                    return self.report.work.plans.push((drives, plan));
                }
                Err(fault) => {
                    self.refuse_unmet(&drives, &wishes, &mut wanted, fault)
                        .await;
                }
            }
        }
        let names: BTreeSet<_> = gather(wanted.iter().filter_map(volume_name));
        let read = lvm::read(name, sources, &names).await;
        let warnings = read.iter().flat_map(|it| &it.warnings);
        let faults = Vec::from_iter(drives.faults.iter().chain(warnings));
        match (&read, faults.first().copied()) {
            (Ok(group), first) => {
                (faults.iter()).for_each(|fault| log::warn!("volume group {name:?}: {fault}"));
                self.find_volumes(group, sources, first, wanted).await;
            }
            (Err(_), Some(first)) if sources.is_empty() => self.fail(wanted, first.clone()),
            (Err(fault), first) => self.fail(wanted, with_context(fault.clone(), first)),
        }
    }

    /// For a group that stays as it is because of `fault`. Fails the volumes that are missing or too
    /// small, and takes them out of `wanted`. A new drive that is no member fails the whole change.
    async fn refuse_unmet(
        &mut self,
        drives: &Drives,
        wishes: &Wishes,
        wanted: &mut Vec<Backing>,
        fault: Fault,
    ) {
        let names = wishes.sizes.keys().map(String::as_str).collect();
        let group = lvm::read(&drives.name, &drives.sources, &names).await.ok();
        let is_unmet = |backing: &mut Backing| {
            let name = volume_name(backing).unwrap_or_default();
            let had = group.as_ref().map_or(0, |it| it.bytes_of(name));
            wishes.sizes.get(name).is_some_and(|&size| had < size)
        };
        self.fail(wanted.extract_if(.., is_unmet).collect(), fault.clone());
        let members = Vec::from_iter(group.iter().flat_map(Group::disks).map(|it| &it.serial));
        if let Some(serial) = wishes.new_drives.iter().find(|it| !members.contains(it)) {
            let (name, Fault { cause, cure }) = (&drives.name, fault);
            let cause = format_args!("drive {serial:?} cannot join volume group {name:?}: {cause}");
            self.report.failure = Some(Fault::new(cause, cure));
        }
    }

    async fn find_volumes(
        &mut self,
        group: &Group<'_, Source>,
        sources: &[Source],
        of_drive: Option<&Fault>,
        wanted: Vec<Backing>,
    ) {
        for backing in wanted {
            let found = group.volume(volume_name(&backing).unwrap_or_default());
            let found = found.and_then(|volume| {
                let (name, uuid) = identity::of_volume(volume.id);
                let device = self.device(volume.map, !volume.is_writable, sources)?;
                Ok(Located { device, name, uuid })
            });
            self.record(
                backing,
                found.map_err(|fault| with_context(fault, of_drive)),
            );
            end_turn().await;
        }
    }

    fn record(&mut self, backing: Backing, found: Result<Located, Fault>) {
        match found {
            Err(fault) if self.optional.contains(&backing) => {
                log::warn!("{backing} stays as it is: {fault}");
            }
            found => _ = (self.report.findings).insert(backing, found.map_err(Unusable::from)),
        }
    }

    fn device(
        &mut self,
        map: Map<Disk>,
        read_only: bool,
        sources: &[Source],
    ) -> Result<Mapped, Fault> {
        let geometry_of = |disk| Some(sources.iter().find(|it| it.disk == disk)?.geometry);
        let left = self.spare_stripes.checked_sub(map.runs().count());
        let Some((left, device)) = left.zip(Mapped::new(map, read_only, geometry_of)) else {
            let cause = format_args!("all namespaces would have more than {MOST_STRIPES} stripes");
            return Err(Fault::new(cause, "export fewer volumes"));
        };
        self.spare_stripes = left;
        Ok(device)
    }

    fn fail(&mut self, wanted: Vec<Backing>, fault: Fault) {
        (wanted.into_iter()).for_each(|it| self.record(it, Err(fault.clone())));
    }
}

fn volume_name(backing: &Backing) -> Option<&str> {
    match backing {
        Backing::Volume { name, .. } => Some(name),
        _ => None,
    }
}

/// What is wrong with one of a group's drives is often why a volume cannot be used.
fn with_context(mut fault: Fault, of_drive: Option<&Fault>) -> Fault {
    if let Some(Fault { cause, .. }) = of_drive {
        fault.cause += &format!(" (and {cause})");
    }
    fault
}
