//! The store: where the configuration and the reservations of drives are saved. It is on Pollux's
//! own boot disk, or on a state drive.
//!
//! The loader reads the boot file, and a boot disk's configuration area. [`Boot::choose`] picks the
//! configuration from those, and [`Boot::open_store`] finds the drive to save to.

mod direct;
mod edited;
mod format;
mod history;
mod medium;
mod port;
mod reader;
mod reservations;
mod search;
mod state_drive;
#[cfg(test)]
mod tests;
mod writer;

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::time::Duration;
use core::{fmt, mem};

use erdma::Machine;
use sha2::{Digest, Sha256};

pub(crate) use direct::Direct;
pub(crate) use format::MAX_TEXT;
pub use format::{AREA_SIZE, STORE_SIZE, label};
pub use history::{Cause, History, Past};
#[cfg(feature = "fuzz")]
pub use reservations::reservations_in;
pub(crate) use reservations::{Found, ReservationStore};
pub(crate) use writer::Written;

use crate::config::{self, Config};
use drivers::{Drive, DriveQueue};
use format::{Area, CONFIGURATION, Copies, MARK, MARK_OFFSET, Position};
use medium::Medium;
use reader::Reader;
use writer::Writer;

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

/// When a configuration that was saved without a lineage is saved again, with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resave {
    /// It has a lineage, or cannot be given one.
    Never,
    /// The boot file is the one that it descends from.
    AtOnce,
    /// Only a part of it may be running, so the operator must confirm that.
    AtApply,
}

/// Why nothing can be saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unsaved {
    NoArea,
    NotFound,
    Several,
    ReadOnly,
    DriveFailed,
    StateMissing,
    StateTooSmall,
    StateForeign,
    StateUnreadable,
}

impl fmt::Display for Unsaved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoArea => "the appliance booted without a configuration area; boot it from a raw disk that `pollux image` wrote, or name a blank drive as [state] drive in its boot file",
            Self::NotFound => "the boot medium is none of the machine's NVMe or virtio drives; attach it as one, or name a blank drive as [state] drive in its boot file",
            Self::Several => "several drives are copies of the boot medium; detach all but one, and restart",
            Self::ReadOnly => "the boot medium or state drive is write-protected; make it writable, and restart",
            Self::DriveFailed => "the boot medium or state drive failed a write or did not answer; try again, or replace it",
            Self::StateMissing => "no drive has the state drive's serial number, or several have; attach just that one, and restart",
            Self::StateTooSmall => "the state drive is smaller than 3MiB; name another",
            Self::StateForeign => "the state drive is neither blank nor Pollux's own, so it is left alone; name a blank one, or fill it with zeroes",
            Self::StateUnreadable => "the state drive cannot be read, or its label is damaged or of a later release; mend it, or replace it with a blank one",
        })
    }
}

/// Where changes of the configuration are saved, or why they are not.
pub(crate) struct Saving<Q> {
    pub source: Source,
    pub medium: Result<Medium<Q>, Unsaved>,
    /// The serial numbers of the state drive, the boot medium and its copies. They hold secrets.
    pub labelled: Vec<String>,
    /// The comment that ends a saved text, by which a later boot tells what has been edited.
    pub lineage: String,
    pub resave: Resave,
    /// A state drive that did not open, and why. `medium` is then the boot disk, which takes only
    /// a configuration without that drive, since the drive would overrule it if it came back.
    pub unopened: Option<(String, Unsaved)>,
}

impl<Q> Saving<Q> {
    pub fn nowhere() -> Self {
        Self {
            source: Source::File,
            medium: Err(Unsaved::NoArea),
            labelled: Vec::new(),
            lineage: String::new(),
            resave: Resave::Never,
            unopened: None,
        }
    }
}

/// The store as a boot has found it, for [`Control::use_store`](crate::Control::use_store).
pub struct Store<Q> {
    pub(crate) saving: Saving<Q>,
    pub(crate) reservations: Result<ReservationStore<Q>, Unsaved>,
    pub(crate) found: Found,
    pub(crate) is_on_state_drive: bool,
    /// Even if the store in use is on a state drive.
    boot_disk: Option<Rc<RefCell<Writer<Q>>>>,
}

impl<Q: DriveQueue + 'static> Store<Q> {
    /// Counts this boot, and gives what is known of the earlier ones. It waits for the drive.
    pub fn open_history(&self, clock: &dyn Fn() -> Duration) -> Option<(History, Past)> {
        let medium = self.saving.medium.as_ref().ok()?;
        History::open(Direct(medium.writer.clone()), medium.start, clock)
    }

    pub(crate) fn boot_disk(&self) -> Option<Direct> {
        self.boot_disk.clone().map(|it| Direct(it))
    }

    /// Whether all that was saved could be read.
    pub(crate) fn is_whole(&self) -> bool {
        self.saving.source != Source::Rescue && self.found.saved.is_some()
    }
}

/// The configuration to boot with.
pub struct Boot<'a> {
    /// The saved one, with any edits that the boot file has had since, or else the boot file.
    /// [`open_store`](Self::open_store) may replace it with the one on a state drive.
    pub config: Config,
    source: Source,
    file: &'a [u8],
    ancestor: [u8; 32],
    lineage: String,
    resave: Resave,
    /// Nothing descends from a file that allows no changes.
    is_managed: bool,
    area: Option<Area<'a>>,
    /// Whether the loader's area is marked as having reservations, or cannot be read.
    area_may_have_reservations: bool,
    state_drive: Option<String>,
    /// Whether the boot disk must be found even if nothing is ever saved.
    pub needs_boot_disk: bool,
}

impl<'a> Boot<'a> {
    /// Picks between the boot file and what `area` holds, and says which on the console.
    pub fn choose(file: &'a [u8], area: Option<&'a [u8]>) -> Result<Self, config::Error> {
        let (config, parsed) = (Config::parse(file)?, area.and_then(Area::parse));
        let mut boot = Self {
            is_managed: config.management.is_some(),
            lineage: edited::lineage(&config),
            resave: Resave::Never,
            config,
            source: Source::File,
            file,
            ancestor: Sha256::digest(file).into(),
            area: parsed,
            area_may_have_reservations: area.is_some() && parsed.is_none_or(|it| it.is_marked()),
            state_drive: None,
            needs_boot_disk: false,
        };
        match parsed {
            Some(area) => boot.pick(area.copies),
            None if area.is_some() && boot.is_managed => boot.rescue("the configuration area cannot be read, or its label is damaged or of a later release: write a new image"),
            None => {}
        }
        boot.state_drive = boot.config.state.as_ref().map(|it| it.drive.clone());
        Ok(boot)
    }

    /// Names the state drive, unless the machine has a configuration area or `[state]`.
    pub fn default_to_state_drive(&mut self, serial: &str) {
        if self.area.is_none() {
            self.state_drive.get_or_insert_with(|| serial.into());
        }
    }

    /// Whether [`open_store`](Self::open_store) may read this drive, which then needs a queue.
    pub fn may_read(&self, serial: &str) -> bool {
        self.state_drive.as_deref() == Some(serial) || self.searched_area().is_some()
    }

    /// No drive is touched for an appliance that will never save.
    fn searched_area(&self) -> Option<Area<'a>> {
        let has_drives = (self.config.namespaces()).any(|it| it.backing.ram_size().is_none());
        (self.area)
            .filter(|_| has_drives || self.needs_boot_disk || self.config.management.is_some())
    }

    fn pick(&mut self, found: Copies<'_>) {
        match found.newest() {
            Some(record) if record.ancestor == self.ancestor => match Config::parse(record.text) {
                Ok(config) => {
                    log::info!(
                        "configuration: the saved one, number {}, in place of pollux.toml",
                        record.generation
                    );
                    (self.config, self.source) = (config, Source::Saved);
                }
                Err(error) => self.rescue(format_args!(
                    "the saved one is refused ({error}): apply it again"
                )),
            },
            Some(record) if self.is_managed => match self.with_edits(record.text) {
                Ok(config) => (self.config, self.source) = (config, Source::Saved),
                Err(error) => self.rescue(format_args!(
                    "the saved one is refused with this file's edits ({error}): apply it again"
                )),
            },
            Some(_) => log::warn!(
                "configuration: pollux.toml, and not the saved one, because the file has no [management] any more"
            ),
            None if self.is_managed && found.has_ever_been_saved => {
                self.rescue("the saved one is damaged or of a later release: apply it again")
            }
            None => log::info!("configuration: pollux.toml, since none has been saved"),
        }
        let booted = found.newest().filter(|_| self.source == Source::Saved);
        self.resave = match booted.filter(|it| edited::lineage_of(it.text).is_none()) {
            Some(it) if it.text.len() + self.lineage.len() > MAX_TEXT => Resave::Never,
            Some(it) if it.ancestor == self.ancestor => Resave::AtOnce,
            Some(_) => Resave::AtApply,
            None => Resave::Never,
        };
    }

    fn with_edits(&self, saved: &[u8]) -> Result<Config, config::Error> {
        match self.source {
            Source::File => edited::merge(saved, &self.config),
            // The boot disk's saved configuration has led to a state drive.
            _ => edited::merge(saved, &Config::parse(self.file)?),
        }
    }

    /// The boot file might admit a host that has been shut out since, so it serves nothing.
    fn rescue(&mut self, why: impl fmt::Display) {
        log::error!("configuration: pollux.toml WITHOUT ITS SUBSYSTEMS, because {why}");
        self.config.subsystems.clear();
        let lists = self
            .config
            .ports
            .iter_mut()
            .flat_map(|it| &mut it.subsystems);
        lists.for_each(|it| it.clear());
        self.source = Source::Rescue;
    }

    /// Finds the drive that holds the store, reads it, and takes its queues. It waits for the
    /// drives, so it must come before [`Control::start`](crate::Control::start).
    pub fn open_store<Q: DriveQueue>(
        &mut self,
        machine: &impl Machine,
        drives: &mut [Drive<Q>],
    ) -> Store<Q> {
        let area = self.searched_area();
        let places = area.map_or_else(Vec::new, |it| search::labelled(it, machine, drives));
        let serials = places.iter().map(|&(index, _)| &drives[index].serial);
        let labelled: Vec<_> = serials.chain(&self.state_drive).cloned().collect();
        let mut found = Found::unopened(self.area_may_have_reservations);
        let on_boot_disk = area.ok_or(Unsaved::NoArea).and_then(|area| {
            let mut reader = search::find(area, &places, machine, drives)?;
            let position;
            (found, position) = Found::read(&mut reader, area.is_marked());
            self.take(reader, area.copies, position)
        });
        let boot_disk = on_boot_disk.as_ref().ok().map(|it| it.0.writer.clone());
        let (mut way_back, mut unopened) = (None, None);
        let opened = match self.state_drive.clone() {
            None => on_boot_disk,
            Some(serial) => match state_drive::open(&serial, machine, drives) {
                Ok(reader) => self.read_state_drive(reader, &mut found),
                Err(why) => {
                    self.do_without_state_drive(why, &mut found);
                    way_back = on_boot_disk.ok().map(|(medium, _)| medium);
                    unopened = way_back.is_some().then(|| (serial.clone(), why));
                    Err(why)
                }
            },
        };
        // Even one that is of no use is never exported.
        for drive in drives.iter_mut().filter(|it| labelled.contains(&it.serial)) {
            drive.queues.clear();
            if self.config.names_drive(&drive.serial) {
                log::warn!(
                    "drive {:?} is the boot medium, a copy of it or the state drive, and holds \
                     secrets: export another drive",
                    drive.serial
                );
            }
        }
        match &opened {
            Ok((medium, _)) => log::info!("changes are saved on drive {:?}", medium.serial),
            Err(Unsaved::NoArea) => {}
            Err(why) if way_back.is_some() => {
                log::warn!("changes cannot be saved: {why}; or apply a file without this [state]");
            }
            Err(why) => log::warn!("changes cannot be saved: {why}"),
        }
        let (medium, reservations) = match opened {
            Ok((medium, reservations)) => (Ok(medium), Ok(reservations)),
            Err(why) => (way_back.ok_or(why), Err(why)),
        };
        Store {
            is_on_state_drive: self.state_drive.is_some() && unopened.is_none(),
            saving: Saving {
                source: self.source,
                resave: match reservations {
                    Ok(_) => self.resave,
                    Err(_) => Resave::Never,
                },
                medium,
                labelled,
                lineage: self.lineage.clone(),
                unopened,
            },
            reservations,
            found,
            boot_disk,
        }
    }

    /// A drive that is out of reach may hold fences, and a configuration that shuts a host out.
    fn do_without_state_drive(&mut self, why: Unsaved, found: &mut Found) {
        if let Unsaved::StateMissing | Unsaved::StateUnreadable = why {
            *found = Found::unopened(true);
            if self.is_managed {
                self.rescue(why);
            }
        }
    }

    /// Replaces the configuration and `found` with what the drive has saved. Until it has saved
    /// its own, it inherits the boot disk's.
    fn read_state_drive<Q: DriveQueue>(
        &mut self,
        mut reader: Reader<'_, impl Machine, Q>,
        found: &mut Found,
    ) -> Result<(Medium<Q>, ReservationStore<Q>), Unsaved> {
        let slots = reader.read_slots(CONFIGURATION);
        let copies = CONFIGURATION.parse([&slots[0], &slots[1]]);
        if copies.has_ever_been_saved || copies.newest().is_some() || self.area.is_none() {
            self.pick(copies);
        }
        let is_marked = (reader.read_block(MARK_OFFSET)).is_none_or(|it| it.starts_with(&MARK));
        let (own, position) = Found::read(&mut reader, is_marked);
        if position.generation == 0 && own.saved.is_some() && self.area_may_have_reservations {
            found.is_stale = true;
        } else {
            *found = own;
        }
        self.take(reader, copies, position)
    }

    /// Makes the reader's drive the one to save to.
    fn take<Q: DriveQueue>(
        &self,
        reader: Reader<'_, impl Machine, Q>,
        configurations: Copies<'_>,
        reservations: Position,
    ) -> Result<(Medium<Q>, ReservationStore<Q>), Unsaved> {
        let Reader {
            drive,
            disk,
            start,
            port,
            ..
        } = reader;
        if disk.geometry.read_only {
            return Err(Unsaved::ReadOnly);
        }
        let (queues, positions) = (
            mem::take(&mut drive.queues),
            [configurations.position(), reservations],
        );
        let writer = Rc::new(RefCell::new(Writer::new(
            queues, disk, port, start, positions,
        )));
        let medium = Medium {
            serial: drive.serial.clone(),
            description: drive.description.clone(),
            writer: writer.clone(),
            ancestor: self.ancestor,
            start,
        };
        let may_mark = !configurations.covers_mark();
        Ok((medium, ReservationStore::new(writer, may_mark)))
    }
}
