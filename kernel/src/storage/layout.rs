//! Matches the configuration's namespaces with memory and drives.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use erdma::{Machine, Memory};
use nvmf::{MAX_TRANSFER, Namespace, Subsystem};

use super::route::Route;
use super::{Backing, Store, Volume, identity};
use crate::StartError;
use crate::config::{self, Config, Size};
use crate::drive::{Disk, Drive, DriveQueue, Geometry};

/// What is served, and from where.
pub(crate) struct Layout<Q> {
    pub subsystems: Vec<Subsystem>,
    /// One for each polling core.
    pub stores: Vec<Store<Q>>,
}

/// Why a namespace on a drive is left out.
enum Unusable {
    Missing,
    Ambiguous,
    NoSuchDisk,
    NoQueue,
    Taken,
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "is missing: attach it, or use a serial number from the list above",
            Self::Ambiguous => "is the serial number of several drives: detach all but one",
            Self::NoSuchDisk => "has no such namespace: set drive_namespace from the list above",
            Self::NoQueue => "did not start: see its warning above",
            Self::Taken => "is already exported: name each namespace of a drive once",
        })
    }
}

struct Builder<'a, M: Machine, Q> {
    machine: &'a M,
    boot_id: u128,
    drives: Vec<Drive<Q>>,
    /// The drives in use, as indexes into `drives`. A volume refers to an index into this.
    exported: Vec<usize>,
    volumes: Vec<Volume>,
}

impl<Q: DriveQueue> Layout<Q> {
    pub fn new(
        config: &Config,
        machine: &impl Machine,
        drives: Vec<Drive<Q>>,
        cores: usize,
        boot_id: u128,
    ) -> Result<Self, StartError> {
        drives.iter().for_each(list);
        let mut builder = Builder {
            machine,
            boot_id,
            drives,
            exported: Vec::new(),
            volumes: Vec::new(),
        };
        let subsystems = config
            .subsystems
            .iter()
            .map(|subsystem| builder.subsystem(subsystem));
        let subsystems = subsystems.collect::<Result<Vec<_>, _>>()?;

        let mut routes: Vec<Vec<_>> = (0..cores).map(|_| Vec::new()).collect();
        for (position, &index) in builder.exported.iter().enumerate() {
            let queues = core::mem::take(&mut builder.drives[index].queues);
            for (core, route) in routes.iter_mut().zip(Route::share(queues, cores, position)) {
                core.push(route);
            }
        }
        let stores = routes.into_iter().map(|routes| {
            let namespaces = subsystems
                .iter()
                .map(|s| Arc::from(s.namespaces.as_slice()));
            Store::new(namespaces.collect(), builder.volumes.clone(), routes)
        });
        let stores = stores.collect();
        Ok(Self { subsystems, stores })
    }
}

fn list<Q>(
    Drive {
        serial,
        description,
        disks,
        ..
    }: &Drive<Q>,
) {
    log::info!("drive {serial:?}: {description}");
    for Disk { id, geometry } in disks {
        let size = Size(geometry.blocks.saturating_mul(1 << geometry.block_shift));
        log::info!(
            "  namespace {id}: {size} in blocks of {}",
            1 << geometry.block_shift
        );
    }
}

impl<M: Machine, Q> Builder<'_, M, Q> {
    fn subsystem(&mut self, config: &config::Subsystem) -> Result<Subsystem, StartError> {
        let mut namespaces = Vec::new();
        for namespace in &config.namespaces {
            let (backing, geometry, uuid) = match namespace.backing {
                config::Backing::Ram { size, block_size } => self.ram(size, block_size)?,
                config::Backing::Drive {
                    ref serial,
                    namespace: disk,
                } => match self.disk(serial, disk) {
                    Ok(found) => found,
                    Err(why) => {
                        let (id, nqn) = (namespace.id, &config.nqn);
                        log::error!(
                            "namespace {id} of {nqn} is not served: drive {serial:?} {why}"
                        );
                        continue;
                    }
                },
            };
            namespaces.push(self.add(namespace, backing, geometry, uuid));
        }
        Ok(Subsystem {
            nqn: config.nqn.clone(),
            serial: config.serial.clone(),
            model: config.model.clone(),
            allowed_hosts: (!config.allow_any_host).then(|| config.allowed_hosts.clone()),
            controller_ids: config.controller_ids.clone(),
            namespaces,
        })
    }

    fn add(
        &mut self,
        config: &config::Namespace,
        backing: Backing,
        geometry: Geometry,
        own_uuid: [u8; 16],
    ) -> Namespace {
        let uuid = config.uuid.unwrap_or(own_uuid);
        let namespace = Namespace {
            id: config.id,
            volume: self.volumes.len() as u32,
            blocks: geometry.blocks,
            block_shift: geometry.block_shift,
            read_only: config.read_only || geometry.read_only,
            write_back: config.write_back && geometry.write_cache,
            deallocates_to_zero: matches!(backing, Backing::Ram(_)),
            uuid,
            nguid: config.nguid.unwrap_or(uuid),
        };
        let parked = Vec::new();
        self.volumes.push(Volume {
            namespace,
            geometry,
            backing,
            paused: false,
            parked,
            running: 0,
        });
        namespace
    }

    fn ram(&self, size: u64, block_size: u32) -> Result<(Backing, Geometry, [u8; 16]), StartError> {
        let ram =
            Memory::allocate_runs(self.machine, size as usize).map_err(|_| StartError::Memory)?;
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
        let uuid = identity::of_ram(self.boot_id, self.volumes.len() as u32);
        Ok((Backing::Ram(Arc::new(ram)), geometry, uuid))
    }

    fn disk(
        &mut self,
        serial: &str,
        id: Option<u32>,
    ) -> Result<(Backing, Geometry, [u8; 16]), Unusable> {
        let mut matching = self
            .drives
            .iter()
            .enumerate()
            .filter(|(_, d)| d.serial == serial);
        let (index, found) = matching.next().ok_or(Unusable::Missing)?;
        if matching.next().is_some() {
            return Err(Unusable::Ambiguous);
        }
        let disk = found.disks.iter().find(|disk| disk.id == id.unwrap_or(1));
        let &Disk { id, geometry } = disk.ok_or(Unusable::NoSuchDisk)?;
        if found.queues.is_empty() {
            return Err(Unusable::NoQueue);
        }
        let drive = self
            .exported
            .iter()
            .position(|&other| other == index)
            .unwrap_or_else(|| {
                self.exported.push(index);
                self.exported.len() - 1
            });
        let is_this = |volume: &Volume| matches!(volume.backing, Backing::Disk { drive: d, disk } if (d, disk) == (drive, id));
        if self.volumes.iter().any(is_this) {
            return Err(Unusable::Taken);
        }
        Ok((
            Backing::Disk { drive, disk: id },
            geometry,
            identity::of_disk(serial, id),
        ))
    }
}
