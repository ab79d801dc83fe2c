//! The machine's drives, as the control core knows them.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::route::Route;
use crate::config::{Config, Size};
use crate::drive::{Disk, Drive, DriveQueue};

/// A drive without its queues.
pub(crate) struct Shelved {
    pub serial: String,
    pub description: String,
    pub disks: Vec<Disk>,
    /// Its place among each core's routes, if it has queues.
    pub route: Option<usize>,
}

pub(crate) struct Shelf(pub Vec<Shelved>);

/// Why a drive cannot back a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unusable {
    Missing,
    Ambiguous,
    NoSuchDisk,
    NoQueue,
    Taken,
}

impl Unusable {
    pub fn cure(self) -> &'static str {
        match self {
            Self::Missing => "attach it, or use a serial number from the list of drives",
            Self::Ambiguous => "detach all but one",
            Self::NoSuchDisk => "set drive_namespace from the list of drives",
            Self::NoQueue => "see its warning on the console",
            Self::Taken => "name each namespace of a drive once",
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
        })
    }
}

/// Whether the drive with this serial number is exported, or may be by a later change.
pub fn may_export(config: &Config, serial: &str) -> bool {
    config.management.is_some() || names(config, serial)
}

fn names(config: &Config, wanted: &str) -> bool {
    let mut namespaces = config.subsystems.iter().flat_map(|it| &it.namespaces);
    namespaces.any(|namespace| {
        matches!(&namespace.backing, crate::config::Backing::Drive { serial, .. } if serial == wanted)
    })
}

impl Shelf {
    /// Lists the drives on the console, and shares their queues out: one list for each core.
    pub fn new<Q: DriveQueue>(
        config: &Config,
        mut drives: Vec<Drive<Q>>,
        cores: usize,
    ) -> (Self, Vec<Vec<Route<Q>>>) {
        drives.iter().for_each(list);
        // A core polls its routes only as far as the last that is in use.
        drives.sort_by_cached_key(|drive| !names(config, &drive.serial));
        let mut routes: Vec<Vec<_>> = (0..cores).map(|_| Vec::new()).collect();
        let shelve = |drive: Drive<Q>| {
            let is_wanted = !drive.queues.is_empty() && may_export(config, &drive.serial);
            let route = is_wanted.then(|| routes[0].len());
            if let Some(place) = route {
                let shares = Route::share(drive.queues, cores, place);
                for (core, share) in routes.iter_mut().zip(shares) {
                    core.push(share);
                }
            }
            Shelved {
                serial: drive.serial,
                description: drive.description,
                disks: drive.disks,
                route,
            }
        };
        (Self(drives.into_iter().map(shelve).collect()), routes)
    }

    /// The route to a drive, and one of its disks.
    pub fn find(&self, serial: &str, disk: Option<u32>) -> Result<(usize, Disk), Unusable> {
        let mut matching = self.0.iter().filter(|drive| drive.serial == serial);
        let drive = matching.next().ok_or(Unusable::Missing)?;
        if matching.next().is_some() {
            return Err(Unusable::Ambiguous);
        }
        let disk = drive.disks.iter().find(|it| it.id == disk.unwrap_or(1));
        let &disk = disk.ok_or(Unusable::NoSuchDisk)?;
        Ok((drive.route.ok_or(Unusable::NoQueue)?, disk))
    }
}

fn list<Q>(drive: &Drive<Q>) {
    log::info!("drive {:?}: {}", drive.serial, drive.description);
    for Disk { id, geometry } in &drive.disks {
        let block_size = 1 << geometry.block_shift;
        let size = Size(geometry.blocks.saturating_mul(block_size));
        log::info!("  namespace {id}: {size} in blocks of {block_size}");
    }
}
