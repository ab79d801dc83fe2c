//! The machine's drives, as the control core knows them.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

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
}

pub(crate) struct Inventory(pub Vec<KnownDrive>);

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
        let record = |drive: Drive<Q>| {
            let is_wanted = !drive.queues.is_empty() && may_export(config, &drive.serial);
            let monitor = drive.queues.first().and_then(Q::monitor);
            if let Some(monitor) = &monitor {
                monitor.set_timeout(config.drives.timeout);
            }
            let channel = is_wanted.then(|| channels[0].len());
            if let Some(place) = channel {
                let shares = Channel::share(&drive.disks, drive.queues, cores, place);
                for (core, channel) in channels.iter_mut().zip(shares) {
                    core.push(DriveChannel {
                        channel,
                        waiting: Default::default(),
                    });
                }
            }
            KnownDrive {
                serial: drive.serial,
                description: drive.description,
                disks: drive.disks,
                channel,
                monitor,
            }
        };
        (Self(drives.into_iter().map(record).collect()), channels)
    }

    /// One of a drive's disks, by its id.
    pub fn find(&self, serial: &str, disk: Option<u32>) -> Result<(Disk, Geometry), Unusable> {
        let mut matching = self.0.iter().filter(|drive| drive.serial == serial);
        let drive = matching.next().ok_or(Unusable::Missing)?;
        if matching.next().is_some() {
            return Err(Unusable::Ambiguous);
        }
        drive.disk(disk.unwrap_or(1))
    }
}

impl KnownDrive {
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
