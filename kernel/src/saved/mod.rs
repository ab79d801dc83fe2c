//! The configuration area of Pollux's own boot medium, where `apply` saves the file.
//!
//! The loader reads the area and the boot file. [`Boot::choose`] picks the configuration to run,
//! and [`Boot::find_medium`] the drive to save to.

mod edited;
mod format;
mod medium;
mod port;
mod search;
#[cfg(test)]
mod tests;

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use erdma::Machine;
use sha2::{Digest, Sha256};

pub(crate) use format::MAX_TEXT;
pub use format::{AREA_SIZE, label};

use crate::config::{self, Config};
use crate::drive::{Drive, DriveQueue};
use format::Area;
use medium::Medium;

/// Where the configuration came from at the boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    File,
    Saved,
    /// The boot file without its subsystems, because the saved one cannot be read.
    Rescue,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Saved => "saved",
            Self::Rescue => "rescue",
        }
    }
}

/// Why the configuration is not saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unsaved {
    NoArea,
    NotFound,
    Several,
    Exported,
    ReadOnly,
    DriveFailed,
}

impl fmt::Display for Unsaved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoArea => "the appliance booted without a configuration area; boot it from a raw disk that `pollux image` wrote",
            Self::NotFound => "the boot medium is none of the machine's NVMe or virtio drives; attach it as one",
            Self::Several => "several drives are copies of the boot medium; detach all but one, and restart",
            Self::Exported => "the boot medium is exported; take it out of its pollux.toml, and restart",
            Self::ReadOnly => "the boot medium is write-protected; make it writable, and restart",
            Self::DriveFailed => "the boot medium failed a write or did not answer; apply the file again, or replace the medium",
        })
    }
}

/// Where changes are saved, or why they are not.
pub struct Saving<Q> {
    pub(crate) source: Source,
    pub(crate) medium: Result<Medium<Q>, Unsaved>,
    /// The serial numbers of the boot medium and its copies. They hold secrets.
    pub(crate) labelled: Vec<String>,
    /// The comment that ends a saved text, by which a later boot tells what has been edited.
    pub(crate) lineage: String,
}

impl<Q> Saving<Q> {
    /// For an appliance that has no configuration area.
    pub fn nowhere() -> Self {
        Self {
            source: Source::File,
            medium: Err(Unsaved::NoArea),
            labelled: Vec::new(),
            lineage: String::new(),
        }
    }
}

/// The configuration to boot with.
pub struct Boot<'a> {
    /// The saved one, with any edits that the boot file has had since, or else the boot file.
    pub config: Config,
    source: Source,
    ancestor: [u8; 32],
    lineage: String,
    area: Option<Area<'a>>,
}

impl<'a> Boot<'a> {
    /// Picks between the boot file and what `area` holds, and says which on the console.
    pub fn choose(file: &[u8], area: Option<&'a [u8]>) -> Result<Self, config::Error> {
        let config = Config::parse(file)?;
        let mut boot = Self {
            lineage: edited::lineage(&config),
            config,
            source: Source::File,
            ancestor: Sha256::digest(file).into(),
            area: area.and_then(Area::parse),
        };
        // Nothing descends from a file that allows no changes.
        let is_managed = boot.config.management.is_some();
        let Some(found) = boot.area else {
            if area.is_some() && is_managed {
                boot.rescue("the configuration area cannot be read, or its label is damaged or of a later release: write a new image");
            }
            return Ok(boot);
        };
        match found.newest() {
            Some((_, record)) if record.ancestor == boot.ancestor => {
                match Config::parse(record.text) {
                    Ok(config) => {
                        log::info!(
                            "configuration: the saved one, number {}, in place of pollux.toml",
                            record.generation
                        );
                        (boot.config, boot.source) = (config, Source::Saved);
                    }
                    Err(error) => boot.rescue(format_args!(
                        "the saved one is refused ({error}): apply it again"
                    )),
                }
            }
            Some((_, record)) if is_managed => match edited::merge(record.text, &boot.config) {
                Ok(config) => (boot.config, boot.source) = (config, Source::Saved),
                Err(error) => boot.rescue(format_args!(
                    "the saved one is refused with this file's edits ({error}): apply it again"
                )),
            },
            Some(_) => log::warn!(
                "configuration: pollux.toml, and not the saved one, because the file has no [management] any more"
            ),
            None if is_managed && found.has_ever_been_saved() => {
                boot.rescue("the saved one is damaged or of a later release: apply it again")
            }
            None => log::info!("configuration: pollux.toml, since none has been saved"),
        }
        Ok(boot)
    }

    /// The boot file might admit a host that has been shut out since, so it serves nothing.
    fn rescue(&mut self, why: impl fmt::Display) {
        log::error!("configuration: pollux.toml WITHOUT ITS SUBSYSTEMS, because {why}");
        self.config.subsystems.clear();
        self.source = Source::Rescue;
    }

    /// Finds the one drive that holds the area, and takes its queues. It only reads, and it
    /// waits for the drives, so it must come before [`Control::start`](crate::Control::start).
    pub fn find_medium<Q: DriveQueue>(
        &self,
        machine: &impl Machine,
        drives: &mut [Drive<Q>],
    ) -> Saving<Q> {
        let area = self.area.filter(|_| self.config.management.is_some());
        let places = area.map_or_else(Vec::new, |it| search::labelled(it, machine, drives));
        let serials = places
            .iter()
            .map(|&(index, _)| drives[index].serial.clone());
        let labelled = serials.collect();
        let medium = area.ok_or(Unsaved::NoArea).and_then(|area| {
            let medium = search::find(area, &places, self.ancestor, &self.config, machine, drives);
            match &medium {
                Ok(medium) => log::info!("changes are saved on drive {:?}", medium.serial),
                Err(why) => log::warn!("changes cannot be saved: {why}"),
            }
            medium
        });
        Saving {
            source: self.source,
            medium,
            labelled,
            lineage: self.lineage.clone(),
        }
    }
}
