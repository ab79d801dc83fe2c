//! Matches a configuration's namespaces with memory and drives, and with what is served already.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use erdma::Machine;
use nvmf::{MAX_TRANSFER, Namespace, Subsystem, Usage, UsageSource};

use super::ram::Ram;
use super::{Backing, Counters, Limit, Setting, Shelf, Unusable, identity};
use crate::config::{self, Config};
use crate::drive::Geometry;

/// A subsystem's NQN and a namespace's id.
pub(crate) type Name = (Arc<str>, u32);

/// One namespace that is served.
#[derive(Clone)]
pub(crate) struct Export<M: Machine> {
    pub config: config::Namespace,
    pub namespace: Namespace,
    /// By polling core.
    pub counters: Vec<Arc<Counters>>,
    geometry: Geometry,
    /// [`Backing::Vacant`] until a RAM namespace has all its frames.
    backing: Backing,
    ram: Option<Ram<M>>,
    /// Its UUID unless the configuration pins one.
    own_uuid: [u8; 16],
    limit: Option<Arc<Limit>>,
}

impl<M: Machine> Export<M> {
    /// What the worker on polling core `core` needs to know.
    pub fn setting(&self, core: usize) -> Setting {
        Setting {
            namespace: self.namespace,
            geometry: self.geometry,
            backing: self.backing.clone(),
            limit: self.limit.clone(),
            counters: self.counters[core].clone(),
        }
    }

    pub fn is_ram(&self) -> bool {
        self.ram.is_some()
    }

    pub fn size(&self) -> u64 {
        (self.geometry.blocks).saturating_mul(1 << self.geometry.block_shift)
    }

    /// Takes one bounded step toward a RAM namespace's size. Returns whether it is there.
    fn allocate(&mut self, machine: &M) -> erdma::Result<bool> {
        let size = self.size();
        if let (Some(ram), Backing::Vacant) = (&mut self.ram, &self.backing) {
            if !ram.approach(machine, size)? {
                return Ok(false);
            }
            self.backing = Backing::Ram(Arc::new(ram.memory(machine)?));
        }
        Ok(true)
    }
}

/// A namespace whose drive cannot be used.
pub(crate) struct LeftOut {
    pub name: Name,
    pub serial: String,
    pub why: Unusable,
}

/// What one configuration serves, and from where.
pub(crate) struct Layout<M: Machine> {
    /// In the configuration's order.
    pub subsystems: Vec<Subsystem>,
    pub left_out: Vec<LeftOut>,
    /// By volume. A namespace that keeps its data keeps its volume from one layout to the next.
    volumes: Vec<Option<Export<M>>>,
    by_name: BTreeMap<Name, u32>,
    /// By route and disk.
    by_disk: BTreeMap<(usize, u32), u32>,
    /// The volumes before this one have their memory.
    allocated: usize,
    cores: usize,
    boot_id: u128,
    /// How many RAM namespaces there have been since the boot.
    rams_made: u32,
}

impl<M: Machine> Layout<M> {
    pub fn empty(cores: usize, boot_id: u128) -> Self {
        Self {
            subsystems: Vec::new(),
            left_out: Vec::new(),
            volumes: Vec::new(),
            by_name: BTreeMap::new(),
            by_disk: BTreeMap::new(),
            allocated: 0,
            cores,
            boot_id,
            rams_made: 0,
        }
    }

    /// The layout that `config` asks for. It is ready once [`allocate`](Self::allocate) says so.
    pub fn successor(&self, config: &Config, shelf: &Shelf) -> Self {
        let mut builder = Builder {
            old: self,
            new: Self {
                rams_made: self.rams_made,
                ..Self::empty(self.cores, self.boot_id)
            },
            shelf,
            next_volume: 0,
        };
        for subsystem in &config.subsystems {
            builder.subsystem(subsystem);
        }
        builder.new
    }

    /// Takes one bounded step toward the memory that it needs. Returns whether it has all.
    pub fn allocate(&mut self, machine: &M) -> erdma::Result<bool> {
        if let Some(volume) = self.volumes.get_mut(self.allocated) {
            let has_all = volume.as_mut().map_or(Ok(true), |it| it.allocate(machine));
            self.allocated += usize::from(has_all?);
        }
        Ok(self.allocated == self.volumes.len())
    }

    pub fn volume(&self, volume: u32) -> Option<&Export<M>> {
        self.volumes.get(volume as usize)?.as_ref()
    }

    pub fn named(&self, name: &Name) -> Option<&Export<M>> {
        self.volume(*self.by_name.get(name)?)
    }

    /// Every namespace that is served, by subsystem and id.
    pub fn exports(&self) -> impl Iterator<Item = (&Name, &Export<M>)> {
        (self.by_name.iter()).filter_map(|(name, &volume)| Some((name, self.volume(volume)?)))
    }

    /// Whether a disk of the drive at this route backs a namespace.
    pub fn exports_disk(&self, route: usize, disk: u32) -> bool {
        self.by_disk.contains_key(&(route, disk))
    }
}

impl<M: Machine> UsageSource for Layout<M> {
    fn usage(&self, volume: u32) -> impl Iterator<Item = Usage> {
        let cores = self.volume(volume).into_iter().flat_map(|it| &it.counters);
        cores.map(|counters| counters.usage())
    }
}

struct Builder<'a, M: Machine> {
    old: &'a Layout<M>,
    new: Layout<M>,
    shelf: &'a Shelf,
    next_volume: u32,
}

/// The storage that was found for a namespace.
struct Found<'a, M: Machine> {
    /// The export that has it now.
    kept: Option<&'a Export<M>>,
    geometry: Geometry,
    backing: Backing,
    ram: Option<Ram<M>>,
    own_uuid: [u8; 16],
}

impl<'a, M: Machine> Builder<'a, M> {
    fn subsystem(&mut self, config: &config::Subsystem) {
        let nqn: Arc<str> = config.nqn.as_str().into();
        let namespaces = config.namespaces.iter().filter_map(|namespace| {
            let name = (nqn.clone(), namespace.id);
            let found = match &namespace.backing {
                &config::Backing::Ram { size, block_size } => self.ram(&name, size, block_size),
                config::Backing::Drive { serial, namespace } => {
                    let leave_out = |why| LeftOut {
                        name: name.clone(),
                        serial: serial.clone(),
                        why,
                    };
                    let found = self.disk(serial, *namespace);
                    found
                        .map_err(|why| self.new.left_out.push(leave_out(why)))
                        .ok()?
                }
            };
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

    fn add(&mut self, name: Name, config: &config::Namespace, found: Found<'a, M>) -> Namespace {
        let Found { kept, geometry, .. } = found;
        let volume = kept.map_or_else(|| self.unused_volume(), |it| it.namespace.volume);
        let uuid = config.uuid.unwrap_or(found.own_uuid);
        let namespace = Namespace {
            id: config.id,
            volume,
            blocks: geometry.blocks,
            block_shift: geometry.block_shift,
            read_only: config.read_only || geometry.read_only,
            write_back: config.write_back && geometry.write_cache,
            deallocates_to_zero: found.ram.is_some(),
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
        let export = Export {
            config: config.clone(),
            namespace,
            counters: kept.map_or_else(new_counters, |old| old.counters.clone()),
            geometry,
            backing: found.backing,
            ram: found.ram,
            own_uuid: found.own_uuid,
            limit,
        };
        if let Backing::Disk { drive, disk } = export.backing {
            self.new.by_disk.insert((drive, disk), volume);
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

    fn ram(&mut self, name: &Name, size: u64, block_size: u32) -> Found<'a, M> {
        let at_once = MAX_TRANSFER / block_size;
        let geometry = Geometry {
            blocks: size / u64::from(block_size),
            block_shift: block_size.ilog2() as u8,
            max_transfer_blocks: at_once,
            max_zero_blocks: at_once,
            max_discard_blocks: at_once,
            write_cache: false,
            force_unit_access: false,
            read_only: false,
        };
        let kept = (self.old.named(name))
            .filter(|old| old.is_ram() && old.geometry.block_shift == geometry.block_shift);
        let new_uuid = || {
            self.new.rams_made += 1;
            identity::of_ram(self.old.boot_id, self.new.rams_made)
        };
        Found {
            kept,
            geometry,
            backing: kept
                .filter(|old| old.geometry == geometry)
                .map_or(Backing::Vacant, |old| old.backing.clone()),
            ram: kept.map_or(Some(Ram::empty()), |old| old.ram.clone()),
            own_uuid: kept.map_or_else(new_uuid, |old| old.own_uuid),
        }
    }

    fn disk(&self, serial: &str, id: Option<u32>) -> Result<Found<'a, M>, Unusable> {
        let (drive, disk) = self.shelf.find(serial, id)?;
        if self.new.exports_disk(drive, disk.id) {
            return Err(Unusable::Taken);
        }
        let volume = self.old.by_disk.get(&(drive, disk.id));
        Ok(Found {
            kept: volume.and_then(|&volume| self.old.volume(volume)),
            geometry: disk.geometry,
            backing: Backing::Disk {
                drive,
                disk: disk.id,
            },
            ram: None,
            own_uuid: identity::of_disk(serial, disk.id),
        })
    }
}
