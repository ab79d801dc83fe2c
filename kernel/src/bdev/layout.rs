//! Matches a configuration's namespaces with memory and drives, and with what is served already.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::Acquire;

use dma::{Domain, PageTable, Platform};
use drivers::{Geometry, Monitor, Smart};
use labels::Fault;
use nvmf::io::Extent;
use nvmf::{Namespace, Subsystem, Usage, UsageSource};

use super::writes::SharedWrites;
use super::{
    Backing, Counters, Disk, Findings, Inventory, Limit, Located, Mapped, Unusable, VolumeSpec,
    identity, ram,
};
use crate::config::{self, Config};
use crate::gather::gather;

/// How many pages of a RAM namespace one turn allocates and zeroes.
const PAGES_PER_TURN: usize = 128;

/// A subsystem's NQN and a namespace's id.
pub(crate) type Name = (Arc<str>, u32);

/// One namespace that is served.
pub(crate) struct Export<P: Platform> {
    pub config: config::Namespace,
    pub namespace: Namespace,
    /// The name of its drive, partition or volume, under which its reservations are saved.
    pub storage: Option<Arc<str>>,
    /// By polling core.
    pub counters: Vec<Arc<Counters>>,
    /// Those of its drives.
    monitors: Vec<Arc<Monitor>>,
    geometry: Geometry,
    /// Until a RAM namespace has its size, this is what it had before, if anything.
    backing: Option<Backing<P>>,
    /// Its pages, while they are being allocated.
    growing: Option<PageTable<P>>,
    writes: Option<Arc<SharedWrites>>,
    /// Its UUID unless the configuration pins one.
    own_uuid: [u8; 16],
    limit: Option<Arc<Limit>>,
}

impl<P: Platform> Export<P> {
    /// What the poll group on polling core `core` needs to know.
    pub fn spec(&self, core: usize) -> Option<VolumeSpec<P>> {
        Some(VolumeSpec {
            backing: self.backing.clone()?,
            geometry: self.geometry,
            deallocates_to_zero: self.namespace.deallocates_to_zero,
            write_through: !self.namespace.write_back,
            limit: self.limit.clone(),
            writes: self.writes.clone(),
            counters: self.counters[core].clone(),
        })
    }

    pub fn is_ram(&self) -> bool {
        matches!(self.config.backing, config::Backing::Ram { .. })
    }

    /// The blocks of `old` that a shrunken RAM namespace keeps in its last page, past its new end. They
    /// must be zeroed, or they would show if it grew again.
    pub fn remnant_of(&self, old: &Self) -> Option<Extent> {
        let Some(Backing::Ram(table)) = &self.backing else {
            return None;
        };
        let (start, held) = (
            self.geometry.blocks,
            table.size() >> self.geometry.block_shift,
        );
        let blocks = held.min(old.geometry.blocks).checked_sub(start)? as u32;
        (blocks > 0).then_some(Extent { start, blocks })
    }

    /// The blocks that it has on disks.
    fn runs(&self) -> impl Iterator<Item = (Disk, Range<u64>)> {
        let (whole, mapped) = match &self.backing {
            &Some(Backing::Disk(disk)) => (Some((disk, 0..self.geometry.blocks)), None),
            Some(Backing::Mapped(mapped)) => (None, Some(mapped.map().runs())),
            _ => (None, None),
        };
        whole.into_iter().chain(mapped.into_iter().flatten())
    }

    /// The disk of each of its runs.
    pub fn disks(&self) -> impl Iterator<Item = Disk> {
        self.runs().map(|(disk, _)| disk)
    }

    /// Whether it has just the blocks of `old`, on drives or else in RAM.
    pub fn has_runs_of(&self, old: &Self) -> bool {
        self.runs().eq(old.runs())
    }

    fn located(&self) -> Option<Located> {
        let Some(Backing::Mapped(device)) = self.backing.clone() else {
            return None;
        };
        let (name, uuid) = (self.storage.clone()?, self.own_uuid);
        Some(Located { device, name, uuid })
    }

    pub fn size(&self) -> u64 {
        (self.geometry.blocks).saturating_mul(1 << self.geometry.block_shift)
    }

    /// Takes one bounded step toward a RAM namespace's size. Returns whether it is there.
    fn allocate(&mut self, domain: &Arc<Domain<P>>) -> Option<bool> {
        let size = self.size();
        let mut table = match (self.growing.take(), &self.backing) {
            (Some(table), _) => table,
            (None, None) => PageTable::new(domain.clone()),
            (None, Some(Backing::Ram(old))) if !old.is_cut_to(size) => old.prefix(size)?,
            (None, Some(_)) => return Some(true),
        };
        for _ in 0..PAGES_PER_TURN {
            if table.size() >= size {
                self.backing = Some(Backing::Ram(Arc::new(table)));
                return Some(true);
            }
            if table.grow().is_none() {
                self.growing = Some(table);
                return None;
            }
        }
        self.growing = Some(table);
        Some(false)
    }
}

/// How a disk is exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Whole,
    Partitions,
    Volumes,
}

/// A namespace whose storage cannot be used.
pub(crate) struct LeftOut {
    pub name: Name,
    pub backing: config::Backing,
    pub why: Unusable,
}

impl LeftOut {
    pub fn log(&self) {
        let Self { name, backing, why } = self;
        let ((nqn, id), cure) = (name, why.cure());
        log::error!("namespace {id} of {nqn} is not served: {backing} {why}: {cure}");
    }
}

/// What one configuration serves, and from where.
pub(crate) struct Layout<P: Platform> {
    /// In the configuration's order.
    pub subsystems: Vec<Subsystem>,
    pub left_out: Vec<LeftOut>,
    /// By volume. A namespace that keeps its data keeps its volume from one layout to the next.
    volumes: Vec<Option<Export<P>>>,
    by_name: BTreeMap<Name, u32>,
    by_storage: BTreeMap<Arc<str>, u32>,
    /// Only those on partitions and volumes.
    by_backing: BTreeMap<config::Backing, u32>,
    disks: BTreeMap<Disk, Use>,
    /// The volumes before this one have their memory.
    allocated: usize,
    domain: Arc<Domain<P>>,
    cores: usize,
    boot_id: u128,
    /// How many RAM namespaces there have been since the boot.
    rams_made: u32,
}

impl<P: Platform> Layout<P> {
    pub fn empty(domain: Arc<Domain<P>>, cores: usize, boot_id: u128) -> Self {
        Self {
            subsystems: Vec::new(),
            left_out: Vec::new(),
            volumes: Vec::new(),
            by_name: BTreeMap::new(),
            by_storage: BTreeMap::new(),
            by_backing: BTreeMap::new(),
            disks: BTreeMap::new(),
            allocated: 0,
            domain,
            cores,
            boot_id,
            rams_made: 0,
        }
    }

    /// The layout that `config` asks for. It is ready once [`allocate`](Self::allocate) says so.
    ///
    /// A partition or a volume that is not among the `findings` stays where this layout has it.
    pub fn successor(&self, config: &Config, inventory: &Inventory, findings: &Findings) -> Self {
        let pinned = config.namespaces().flat_map(|it| [it.uuid, it.nguid]);
        let mut builder = Builder {
            old: self,
            new: Self {
                rams_made: self.rams_made,
                ..Self::empty(self.domain.clone(), self.cores, self.boot_id)
            },
            inventory,
            findings,
            pinned: pinned.flatten().collect(),
            old_runs: None,
            next_volume: 0,
        };
        for subsystem in &config.subsystems {
            builder.subsystem(subsystem);
        }
        builder.new
    }

    /// Takes one bounded step toward the memory that it needs. Returns whether it has all, or
    /// `None` if the machine has too little.
    pub fn allocate(&mut self) -> Option<bool> {
        if let Some(volume) = self.volumes.get_mut(self.allocated) {
            let has_all = volume
                .as_mut()
                .map_or(Some(true), |it| it.allocate(&self.domain));
            self.allocated += usize::from(has_all?);
        }
        Some(self.allocated == self.volumes.len())
    }

    pub fn volume(&self, volume: u32) -> Option<&Export<P>> {
        self.volumes.get(volume as usize)?.as_ref()
    }

    pub fn named(&self, name: &Name) -> Option<&Export<P>> {
        self.volume(*self.by_name.get(name)?)
    }

    /// Every namespace that is served, by subsystem and id.
    pub fn exports(&self) -> impl Iterator<Item = (&Name, &Export<P>)> {
        (self.by_name.iter()).filter_map(|(name, &volume)| Some((name, self.volume(volume)?)))
    }

    /// Frees a bounded part of a layout that was never served. Returns whether there was any.
    pub fn shed(&mut self) -> bool {
        let Some(last) = self.volumes.last_mut() else {
            return false;
        };
        let table = last
            .as_mut()
            .and_then(|it| match (&mut it.growing, &mut it.backing) {
                (Some(table), _) => Some(table),
                (None, Some(Backing::Ram(table))) => Arc::get_mut(table),
                _ => None,
            });
        if !table.is_some_and(PageTable::shed) {
            self.volumes.pop();
        }
        true
    }

    /// Frees what RAM namespaces shared with their larger selves. Call it once a change has ended.
    pub fn trim(&self) {
        for export in self.volumes.iter().flatten() {
            if let Some(Backing::Ram(table)) = &export.backing {
                table.trim();
            }
        }
    }

    pub fn use_of(&self, disk: Disk) -> Option<Use> {
        self.disks.get(&disk).copied()
    }

    /// The namespace on this partition or volume, named in just this way.
    pub fn serving(&self, backing: &config::Backing) -> Option<&Export<P>> {
        self.volume(*self.by_backing.get(backing)?)
    }

    /// Whether it serves just the blocks that `other` does.
    pub fn has_storage_of(&self, other: &Self) -> bool {
        let mut pairs = self.exports().zip(other.exports());
        self.by_name == other.by_name && pairs.all(|(own, other)| own.1.has_runs_of(other.1))
    }

    pub fn boot_id(&self) -> u128 {
        self.boot_id
    }

    /// Whether a namespace is served from the drive, partition or volume with this name.
    pub fn has_storage(&self, name: &str) -> bool {
        self.by_storage.contains_key(name)
    }

    /// The blocks that are exported. No two runs overlap.
    pub fn runs(&self) -> impl Iterator<Item = (Disk, Range<u64>)> {
        self.volumes.iter().flatten().flat_map(Export::runs)
    }
}

impl<P: Platform> UsageSource for Layout<P> {
    fn usage(&self, volume: u32) -> impl Iterator<Item = Usage> {
        let cores = self.volume(volume).into_iter().flat_map(|it| &it.counters);
        cores.map(|counters| counters.usage())
    }

    fn smart(&self, volume: u32) -> impl Iterator<Item = Smart> {
        let monitors = self.volume(volume).into_iter().flat_map(|it| &it.monitors);
        monitors.filter_map(|monitor| monitor.smart())
    }
}

struct Builder<'a, P: Platform> {
    old: &'a Layout<P>,
    new: Layout<P>,
    inventory: &'a Inventory,
    findings: &'a Findings,
    /// The UUIDs and NGUIDs that the configuration pins.
    pinned: BTreeSet<[u8; 16]>,
    /// The old layout's runs in order, once they have been needed.
    old_runs: Option<Vec<(Disk, Range<u64>)>>,
    next_volume: u32,
}

/// The storage that was found for a namespace.
struct Found<'a, P: Platform> {
    /// The export that has it now.
    kept: Option<&'a Export<P>>,
    geometry: Geometry,
    backing: Option<Backing<P>>,
    storage: Option<Arc<str>>,
    own_uuid: [u8; 16],
}

impl<'a, P: Platform> Builder<'a, P> {
    fn subsystem(&mut self, config: &config::Subsystem) {
        let nqn: Arc<str> = config.nqn.as_str().into();
        let namespaces = config.namespaces.iter().filter_map(|namespace| {
            let name = (nqn.clone(), namespace.id);
            let found = match &namespace.backing {
                &config::Backing::Ram { size, block_size } => Ok(self.ram(&name, size, block_size)),
                config::Backing::Drive { serial, namespace } => self.disk(serial, *namespace),
                config::Backing::Partition { .. } | config::Backing::Volume { .. } => {
                    self.mapped(namespace)
                }
            };
            let leave_out = |why| {
                self.new.left_out.push(LeftOut {
                    name: name.clone(),
                    backing: namespace.backing.clone(),
                    why,
                })
            };
            let found = found.map_err(leave_out).ok()?;
            Some(self.add(name, namespace, found))
        });
        let namespaces = namespaces.collect();
        self.new.subsystems.push(Subsystem {
            nqn: config.nqn.clone(),
            serial: config.serial.clone(),
            model: config.model.clone(),
            allowed_hosts: (!config.allow_any_host).then(|| config.allowed_hosts.clone()),
            controller_ids: config.controller_ids.clone(),
            ana_states: (config.ana_groups.iter())
                .map(|group| (group.id, group.state))
                .collect(),
            shared: config.shared,
            namespaces,
        });
    }

    fn add(&mut self, name: Name, config: &config::Namespace, found: Found<'a, P>) -> Namespace {
        let Found { kept, geometry, .. } = found;
        let volume = kept.map_or_else(|| self.unused_volume(), |it| it.namespace.volume);
        let uuid = config.uuid.unwrap_or(found.own_uuid);
        let namespace = Namespace {
            id: config.id,
            volume,
            blocks: geometry.blocks,
            block_shift: geometry.block_shift,
            shape: geometry.shape,
            read_only: config.read_only || geometry.read_only,
            write_back: config.write_back && geometry.write_cache,
            deallocates_to_zero: matches!(config.backing, config::Backing::Ram { .. }),
            ana_group: config.ana_group,
            uuid,
            nguid: config.nguid.unwrap_or(uuid),
            ..Namespace::default()
        };
        let limits = |of: &config::Namespace| (of.max_iops, of.max_bandwidth);
        let limit = match kept.filter(|old| limits(&old.config) == limits(config)) {
            Some(old) => old.limit.clone(),
            None => Limit::new(config.max_iops, config.max_bandwidth),
        };
        let new_counters = || (0..self.new.cores).map(|_| Arc::default()).collect();
        let new_writes = || (self.new.cores > 1).then(|| SharedWrites::new(geometry.block_shift));
        let mut export = Export {
            monitors: Vec::new(),
            config: config.clone(),
            namespace,
            storage: found.storage,
            counters: kept.map_or_else(new_counters, |old| old.counters.clone()),
            geometry,
            backing: found.backing,
            growing: None,
            writes: kept.map_or_else(new_writes, |old| old.writes.clone()),
            own_uuid: found.own_uuid,
            limit,
        };
        let channels: BTreeSet<_> = gather(export.runs().map(|(disk, _)| disk.drive as usize));
        let drives = self.inventory.drives.iter();
        let own = drives.filter(|it| it.channel.is_some_and(|it| channels.contains(&it)));
        export
            .monitors
            .extend(own.filter_map(|it| it.monitor.clone()));
        let usage = match config.backing {
            config::Backing::Partition { .. } => Use::Partitions,
            config::Backing::Volume { .. } => Use::Volumes,
            _ => Use::Whole,
        };
        (self.new.disks).extend(export.runs().map(|(disk, _)| (disk, usage)));
        (self.new.by_storage).extend(export.storage.clone().map(|it| (it, volume)));
        if usage != Use::Whole {
            self.new.by_backing.insert(config.backing.clone(), volume);
        }
        self.new.by_name.insert(name, volume);
        let volumes = &mut self.new.volumes;
        volumes.resize_with(volumes.len().max(volume as usize + 1), || None);
        volumes[volume as usize] = Some(export);
        namespace
    }

    /// Never one of the old layout's, on which commands run until the change has settled.
    fn unused_volume(&mut self) -> u32 {
        while self.old.volume(self.next_volume).is_some() {
            self.next_volume += 1;
        }
        self.next_volume += 1;
        self.next_volume - 1
    }

    fn ram(&mut self, name: &Name, size: u64, block_size: u32) -> Found<'a, P> {
        let geometry = ram::geometry(size, block_size);
        let kept = (self.old.named(name))
            .filter(|old| old.is_ram() && old.geometry.block_shift == geometry.block_shift);
        let new_uuid = || {
            self.new.rams_made += 1;
            identity::of_ram(self.old.boot_id, self.new.rams_made)
        };
        Found {
            kept,
            geometry,
            backing: kept.and_then(|old| old.backing.clone()),
            storage: None,
            own_uuid: kept.map_or_else(new_uuid, |old| old.own_uuid),
        }
    }

    fn disk(&self, serial: &str, id: Option<u32>) -> Result<Found<'a, P>, Unusable> {
        let drive = self.inventory.drive(serial)?;
        let (disk, geometry) = drive.disk(id.unwrap_or(1))?;
        if self.new.use_of(disk).is_some() {
            return Err(Unusable::Taken);
        } else if self.old.use_of(disk).is_some_and(|it| it != Use::Whole) {
            return Err(Unusable::InUse);
        }
        let storage = identity::name_of_disk(serial, id.unwrap_or(1));
        // A drive that returns may have been formatted anew.
        let kept = (self.old_export(&storage))
            .filter(|it| it.geometry.block_shift == geometry.block_shift);
        if kept.is_none() && drive.is_gone() {
            return Err(Unusable::Missing);
        }
        Ok(Found {
            kept,
            geometry,
            backing: Some(Backing::Disk(disk)),
            storage: Some(storage),
            own_uuid: identity::of_disk(serial, id.unwrap_or(1)),
        })
    }

    /// What one survey finds never overlaps. But labels may have changed since an earlier one, and
    /// commands of the old layout run until the change has settled.
    fn mapped(&mut self, config: &config::Namespace) -> Result<Found<'a, P>, Unusable> {
        let served = self.old.serving(&config.backing).and_then(Export::located);
        let inventory = self.inventory;
        let is_same = |new: Disk, old: Disk| {
            new == old || new.block_shift == old.block_shift && inventory.drive_of(old).is_none()
        };
        let extends = |new: &Mapped, old: &Mapped| new.map().extends(old.map(), is_same);
        let located = match (self.findings.get(&config.backing), served) {
            // It keeps its blocks although they have moved, or its group could gain no drive.
            (Some(Ok(found)), Some(served))
                if found.covers_disks_of(&served) && !extends(&found.device, &served.device) =>
            {
                Some(Ok(served))
            }
            (found, served) => found.cloned().or(served.map(Ok)),
        };
        let unread = || Err(Fault::new("its labels have not been read", "apply again").into());
        let Located { device, name, uuid } = located.unwrap_or_else(unread)?;
        let has_same_runs = |other: &&Export<P>| other.runs().eq(device.map().runs());
        if let Some(&volume) = self.new.by_storage.get(&name) {
            let same = self.new.volume(volume).filter(has_same_runs);
            return Err(same.map_or(Unusable::Twin, |_| Unusable::Taken));
        } else if config.uuid.is_none() && config.nguid != Some(uuid) && self.pinned.contains(&uuid)
        {
            return Err(Unusable::Twin);
        }
        let old = self
            .old_export(&name)
            .and_then(|it| Some((it, it.located()?.device)));
        let (kept, old) = old.filter(|(_, old)| extends(&device, old)).unzip();
        let mut had = old.iter().flat_map(|it| it.map().runs());
        for (disk, blocks) in device.map().runs() {
            let start = had.next().map_or(blocks.start, |(_, had)| had.end);
            if start < blocks.end && self.was_exported((disk, start..blocks.end)) {
                return Err(Unusable::InUse);
            }
        }
        drop(had);
        let losses_of =
            |disk| (self.inventory.drive_of(disk)).map_or(0, |it| it.cache_losses.load(Acquire));
        let device = match old {
            // The poll groups keep the device that they have.
            Some(old) if old.map() == device.map() => old,
            Some(old) => device.following(&old, losses_of),
            None => device,
        };
        Ok(Found {
            kept,
            geometry: device.geometry(),
            backing: Some(Backing::Mapped(device)),
            storage: Some(name),
            own_uuid: uuid,
        })
    }

    fn old_export(&self, storage: &str) -> Option<&'a Export<P>> {
        self.old.volume(*self.old.by_storage.get(storage)?)
    }

    fn was_exported(&mut self, (disk, blocks): (Disk, Range<u64>)) -> bool {
        let runs = self.old_runs.get_or_insert_with(|| {
            let mut runs = Vec::from_iter(self.old.runs());
            runs.sort_unstable_by_key(|(disk, blocks)| (*disk, blocks.start));
            runs
        });
        let next = runs.partition_point(|(on, run)| (*on, run.end) <= (disk, blocks.start));
        (runs.get(next)).is_some_and(|(on, run)| *on == disk && run.start < blocks.end)
    }
}
