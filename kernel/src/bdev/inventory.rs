//! The machine's drives, as the control core knows them.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::{AtomicU32, Ordering};

use drivers::{Channel, Drive, DriveQueue, Geometry, Monitor};
use labels::Fault;

use super::{Disk, DriveChannel};
use crate::config::{Config, Size};

/// A drive without its queues.
pub(crate) struct KnownDrive {
    pub serial: String,
    pub description: String,
    pub disks: Vec<drivers::Disk>,
    /// Its place among each core's channels, if it has queues.
    pub channel: Option<usize>,
    pub monitor: Option<Arc<Monitor>>,
    pub cache_losses: Arc<AtomicU32>,
}

#[derive(Default)]
pub(crate) struct Inventory {
    pub drives: Vec<KnownDrive>,
    /// How many channels each core has. A drive that has left keeps its place.
    channels: usize,
}

/// Why a drive, a partition or a volume cannot back a namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Unusable {
    Missing,
    Ambiguous,
    NoSuchDisk,
    NoQueue,
    Taken,
    /// Another namespace has some of its blocks, until the change has been made.
    InUse,
    /// Another namespace has its UUID.
    Twin,
    Labels(Arc<Fault>),
}

impl From<Fault> for Unusable {
    fn from(fault: Fault) -> Self {
        Self::Labels(fault.into())
    }
}

impl Unusable {
    pub fn cure(&self) -> &'static str {
        match self {
            Self::Missing => "attach it, or use a serial number from the list of drives",
            Self::Ambiguous => "detach all but one",
            Self::NoSuchDisk => "set drive_namespace from the list of drives",
            Self::NoQueue => "see its warning on the console",
            Self::Taken => "name each partition, and each namespace of a drive, once",
            Self::InUse => {
                "remove the namespaces that are on it now in a change of their own first"
            }
            Self::Twin => "export only one of the two, or give one a new UUID in Linux",
            Self::Labels(fault) => fault.cure,
        }
    }
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "is missing",
            Self::Ambiguous => "is the serial number of several drives",
            Self::NoSuchDisk => "has no such namespace",
            Self::NoQueue => "did not start",
            Self::Taken => "is already exported",
            Self::InUse => "overlaps what is exported now",
            Self::Twin => "has the UUID of another namespace's storage",
            Self::Labels(fault) => return write!(f, "cannot be used, because {}", fault.cause),
        })
    }
}

/// Whether the drive with this serial number is exported, or may be by a later change.
pub fn may_export(config: &Config, serial: &str) -> bool {
    config.management.is_some() || config.names_drive(serial)
}

impl Inventory {
    /// Lists the drives on the console, and shares their queues out: one list for each core.
    pub fn new<Q: DriveQueue>(
        config: &Config,
        mut drives: Vec<Drive<Q>>,
        cores: usize,
    ) -> (Self, Vec<Vec<DriveChannel<Q>>>) {
        drives.iter().for_each(list);
        // A core polls its channels only as far as the last that is in use.
        drives.sort_by_cached_key(|drive| !config.names_drive(&drive.serial));
        let mut channels: Vec<Vec<_>> = (0..cores).map(|_| Vec::new()).collect();
        let mut inventory = Self {
            drives: Vec::new(),
            channels: 0,
        };
        for drive in drives {
            let shares = inventory.record(config, drive, cores);
            (channels.iter_mut().zip(shares)).for_each(|(core, share)| core.push(share));
        }
        (inventory, channels)
    }

    /// Takes a drive that has been plugged in, in the place of any that has left with its serial
    /// number. Gives each core's channel to it, if it may be exported.
    pub fn add<Q: DriveQueue>(
        &mut self,
        config: &Config,
        drive: Drive<Q>,
        cores: usize,
    ) -> Vec<DriveChannel<Q>> {
        list(&drive);
        let is_earlier = |it: &mut KnownDrive| it.serial == drive.serial && it.is_gone();
        for earlier in self.drives.extract_if(.., is_earlier) {
            // Hosts have yet to hear of the writes that went with its cache.
            let losses = earlier.cache_losses.load(Ordering::Acquire);
            (drive.queues.iter()).for_each(|it| it.cache_losses().store(losses, Ordering::Release));
        }
        self.record(config, drive, cores)
    }

    fn record<Q: DriveQueue>(
        &mut self,
        config: &Config,
        drive: Drive<Q>,
        cores: usize,
    ) -> Vec<DriveChannel<Q>> {
        let is_wanted = !drive.queues.is_empty() && may_export(config, &drive.serial);
        let known = self.drives.push_mut(KnownDrive {
            monitor: drive
                .monitor()
                .inspect(|it| it.set_timeout(config.drives.timeout)),
            cache_losses: (drive.queues.first()).map_or_else(Arc::default, Q::cache_losses),
            serial: drive.serial,
            description: drive.description,
            disks: drive.disks,
            channel: is_wanted.then_some(self.channels),
        });
        self.channels += usize::from(is_wanted);
        let shares =
            (known.channel).map(|place| Channel::share(&known.disks, drive.queues, cores, place));
        let idle = |channel| DriveChannel {
            channel,
            waiting: Default::default(),
        };
        shares.into_iter().flatten().map(idle).collect()
    }

    /// Forgets the drives that have left and that `config` does not name. Returns whether any that
    /// it names has grown.
    pub fn follow_drives(&mut self, config: &Config) -> bool {
        (self.drives).retain(|it| !it.is_gone() || config.names_drive(&it.serial));
        let mut has_grown = false;
        for KnownDrive {
            serial,
            disks,
            monitor,
            ..
        } in &mut self.drives
        {
            let sizes = monitor.iter().flat_map(|it| it.sizes());
            for (disk, blocks) in disks
                .iter_mut()
                .zip(sizes)
                .filter(|it| it.0.geometry.blocks < it.1)
            {
                disk.geometry.blocks = blocks;
                let size = Size(blocks << disk.geometry.block_shift);
                log::info!(
                    "namespace {} of drive {serial:?} has grown to {size}",
                    disk.id
                );
                has_grown |= config.names_drive(serial);
            }
        }
        has_grown
    }

    pub fn drive(&self, serial: &str) -> Result<&KnownDrive, Unusable> {
        let mut matching = self.drives.iter().filter(|drive| drive.serial == serial);
        let drive = matching.next().ok_or(Unusable::Missing)?;
        matching
            .next()
            .map_or(Ok(drive), |_| Err(Unusable::Ambiguous))
    }

    /// `None` if another drive has taken its place.
    pub fn drive_of(&self, disk: Disk) -> Option<&KnownDrive> {
        (self.drives.iter()).find(|it| it.channel == Some(disk.drive as usize))
    }

    pub fn has_replaced(&self, mut disks: impl Iterator<Item = Disk>) -> bool {
        disks.any(|it| self.drive_of(it).is_none())
    }
}

impl KnownDrive {
    pub fn is_gone(&self) -> bool {
        self.monitor.as_ref().is_some_and(|it| it.is_gone())
    }

    pub fn disk(&self, id: u32) -> Result<(Disk, Geometry), Unusable> {
        let index = self.disks.iter().position(|it| it.id == id);
        let index = index.ok_or(Unusable::NoSuchDisk)?;
        let geometry = self.disks[index].geometry;
        let disk = Disk {
            drive: self.channel.ok_or(Unusable::NoQueue)? as u32,
            index: index as u32,
            block_shift: geometry.block_shift,
        };
        Ok((disk, geometry))
    }
}

fn list<Q>(drive: &Drive<Q>) {
    log::info!("drive {:?}: {}", drive.serial, drive.description);
    for drivers::Disk { id, geometry } in &drive.disks {
        let block_size = 1 << geometry.block_shift;
        let size = Size(geometry.blocks.saturating_mul(block_size));
        log::info!("  namespace {id}: {size} in blocks of {block_size}");
    }
}
