//! `PUT /api/v1/config`: check the file, save it, apply it. Each step has a turn of its own,
//! and those that take long for a large file run [aside](Platform::run_aside).
//!
//! The save comes after all else that can fail, and before anything that is served is touched.
//! So a change that is refused is neither running nor saved.

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use smoltcp::wire::IpAddress;
use spin::mutex::SpinMutex;

use super::difference::Difference;
use super::http::{Problem, Status};
use super::json::{Json, object};
use super::lasting::Lasting;
use super::revision::Revision;
use super::{Appliance, Platform, volumes};
use crate::config::{self, Config, Host, Purpose};
use crate::gather::gather;
use crate::store::{STORE_SIZE, Unsaved};
use crate::{Refusal, RefusalKind};
use drivers::DriveQueue;

/// Beside what parsing takes: for the list of changes and the reply.
const WORKING_MEMORY: usize = 512 << 10;
/// For the metadata and the maps of a volume group with the most stripes.
const SURVEY_MEMORY: usize = 3 << 20;
/// How long a refusal waits for its failed save to be undone. The attempts go on afterwards.
const UNDO_PATIENCE: Duration = Duration::from_secs(10);

pub(super) const NO_MEMORY: Problem = Status::NoMemory.because(
    "too little memory is free to read a file of this size",
    "try again under less load, shorten the file, or give the machine more memory",
);

#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub dry_run: bool,
    pub force: bool,
    pub no_save: bool,
}

/// The reply to a change.
pub(super) struct Outcome {
    pub status: Status,
    pub body: String,
    /// That of the configuration that runs afterwards.
    pub etag: String,
}

/// A file that has been read.
struct Plan {
    config: Config,
    /// Its canonical form, which is what is saved.
    text: String,
}

enum Stage {
    Reading(Vec<u8>),
    /// The next stage is being worked out, perhaps on another core.
    Aside(Arc<SpinMutex<Option<Result<Stage, Failure>>>>),
    /// These two have the memory that it takes to parse their text.
    Parsing(String, usize),
    Rereading(Box<Plan>, usize),
    Compared(Box<Plan>, Difference),
    ReadingLabels(Box<Plan>),
    Checking(Box<Plan>),
    Preparing(Box<Plan>),
    Saving(Arc<Config>),
    /// The save has failed for this reason, and the refusal waits until this time at most.
    Undoing(Unsaved, Duration),
    Changing,
    /// A request for the volumes, with the group and the name of one to delete.
    Volumes(Option<(String, String)>),
    Listing,
}

struct Failure {
    status: Status,
    line: Option<usize>,
    cause: String,
    cure: String,
}

impl Failure {
    fn new(status: Status, cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self {
            status,
            line: None,
            cause: cause.into(),
            cure: cure.into(),
        }
    }
}

impl From<config::Error> for Failure {
    fn from(error: config::Error) -> Self {
        Self {
            line: error.line,
            ..Self::new(Status::Invalid, error.cause, error.cure)
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.kind {
            RefusalKind::Busy => Status::Busy,
            RefusalKind::NeedsForce => Status::NeedsForce,
            RefusalKind::Impossible => Status::Invalid,
        };
        Self::new(status, refusal.cause, refusal.cure)
    }
}

/// The change under way, if any. It runs to its end even if its client goes away.
pub(super) struct Changes<Q> {
    pub lasting: Lasting<Q>,
    pub revision: Revision,
    stage: Option<Stage>,
    options: Options,
    client: Option<IpAddress>,
    difference: Difference,
    awaiting_restart: Vec<&'static str>,
    outcome: Option<Outcome>,
}

impl<Q> Changes<Q> {
    pub fn new(booted: &Config, boot_id: u128) -> Self {
        let booted = Arc::new(booted.clone());
        Self {
            lasting: Lasting::new(booted.clone()),
            revision: Revision::new(booted, boot_id),
            stage: None,
            options: Options::default(),
            client: None,
            difference: Difference::default(),
            awaiting_restart: Vec::new(),
            outcome: None,
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.stage.is_some()
    }

    pub fn begin(&mut self, file: Vec<u8>, options: Options, client: Option<IpAddress>) {
        self.client = client;
        (self.stage, self.options, self.outcome) = (Some(Stage::Reading(file)), options, None);
    }

    pub fn begin_listing(&mut self, deleted: Option<(String, String)>, client: Option<IpAddress>) {
        (self.stage, self.client, self.outcome) = (Some(Stage::Volumes(deleted)), client, None);
    }

    /// The reply, once.
    pub fn take_outcome(&mut self) -> Option<Outcome> {
        self.outcome.take()
    }
}

impl<Q: DriveQueue> Changes<Q> {
    /// Returns whether there was anything to do.
    pub fn step(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        platform: &dyn Platform,
    ) -> bool {
        let Some(stage) = self.stage.take() else {
            // The firmware of before may yet have to read what is saved.
            if !appliance.slots().is_on_trial() {
                self.lasting.undo(now, platform);
            }
            return false;
        };
        let waited = matches!(
            stage,
            Stage::Aside(_)
                | Stage::Compared(..)
                | Stage::Volumes(_)
                | Stage::Listing
                | Stage::ReadingLabels(_)
                | Stage::Preparing(_)
                | Stage::Saving(_)
                | Stage::Undoing(..)
                | Stage::Changing
        );
        match self.advance(stage, now, appliance, platform) {
            Ok(Some(next)) => {
                self.stage = Some(next);
                return !waited;
            }
            Ok(None) if self.outcome.is_some() => {}
            Ok(None) => {
                if self.lasting.is(appliance.config()) {
                    appliance.note_saved();
                }
                self.end(None, appliance.config());
            }
            Err(failure) => self.end(Some(failure), appliance.config()),
        }
        platform.set_aside(0);
        true
    }

    fn advance(
        &mut self,
        stage: Stage,
        now: Duration,
        appliance: &mut dyn Appliance,
        platform: &dyn Platform,
    ) -> Result<Option<Stage>, Failure> {
        let Options { dry_run, force, .. } = self.options;
        Ok(Some(match stage {
            Stage::Reading(file) => {
                need(config::memory_to_decode(&file), platform)?;
                aside(platform, move || {
                    let text = config::decode(&file)?;
                    let parsing = config::memory_to_parse(&text);
                    Ok(Stage::Parsing(text, parsing))
                })
            }
            Stage::Aside(slot) => {
                let next = slot.lock().take();
                next.unwrap_or(Ok(Stage::Aside(slot)))?
            }
            Stage::Parsing(file, parsing) => {
                need(parsing, platform)?;
                let running = self.revision.follow(appliance.config()).config();
                aside(platform, move || {
                    let config = Config::parse_text(&file, Purpose::Replace(&running))?;
                    drop(file);
                    let text = config.to_string();
                    let parsing = config::memory_to_parse(&text);
                    Ok(Stage::Rereading(Plan { config, text }.into(), parsing))
                })
            }
            // The full form is longer, and what is saved or read back must be good too.
            Stage::Rereading(plan, parsing) => {
                if plan.text.len() > self.lasting.room() {
                    let cause = "written out in full, the configuration is too long to save";
                    return Err(Failure::new(Status::Invalid, cause, "list fewer hosts"));
                }
                let has_groups = !plan.config.volume_groups.is_empty();
                need(parsing + usize::from(has_groups) * SURVEY_MEMORY, platform)?;
                appliance.check_next_boot(&plan.config, parsing as u64)?;
                let running = self.revision.config();
                aside(platform, move || {
                    Config::parse_text(&plan.text, Purpose::Replace(&plan.config)).map_err(
                        |error| {
                            let cause = format!("written out in full, {}", error.cause);
                            Failure::new(Status::Invalid, cause, error.cure)
                        },
                    )?;
                    let difference = Difference::between(&running, &plan.config);
                    Ok(Stage::Compared(plan, difference))
                })
            }
            waiting @ (Stage::Compared(..) | Stage::Volumes(_)) if appliance.is_refreshing() => {
                waiting
            }
            Stage::Volumes(deleted) => {
                need(SURVEY_MEMORY, platform)?;
                if let Some((group, name)) = &deleted {
                    self.check_deletion(group, name, appliance.config())?;
                }
                appliance.list_volumes(deleted);
                Stage::Listing
            }
            Stage::Listing if appliance.is_reading_labels() => Stage::Listing,
            Stage::Listing => {
                let (report, config) = (appliance.labels(), appliance.config());
                (report.failure.clone()).map_or(Ok(()), |it| Err(Refusal::from(it)))?;
                let (mut body, etag) = (String::new(), self.revision.follow(config).etag());
                volumes::write(&mut body, &report.listings, config);
                let status = Status::Ok;
                self.outcome = Some(Outcome { status, body, etag });
                return Ok(None);
            }
            Stage::Compared(plan, difference) => {
                self.difference = difference;
                self.awaiting_restart = appliance.awaiting_restart(&plan.config);
                // First, so that no drive with secrets is read for labels.
                self.check_own_needs(&plan.config)?;
                appliance.read_labels(&plan.config);
                Stage::ReadingLabels(plan)
            }
            Stage::ReadingLabels(plan) if appliance.is_reading_labels() => {
                Stage::ReadingLabels(plan)
            }
            Stage::ReadingLabels(plan) => Stage::Checking(plan),
            Stage::Checking(plan) => {
                for (group, details) in appliance.labels().work.summary() {
                    self.difference.on_drives(group, details);
                }
                check_new_keys(appliance.config(), &plan.config, platform)?;
                check_new_state_drive(&plan.config, appliance)?;
                let lack = self
                    .lasting
                    .lack(&plan.config)
                    .filter(|_| self.must_save(&plan.config));
                if dry_run || lack.is_some() {
                    appliance.check_change(&plan.config, force)?;
                    return lack.map_or(Ok(None), |why| Err(self.cannot_save(why)));
                }
                if plan.config == *appliance.config() && !appliance.is_outdated() {
                    return Ok(self.begin_saving(*plan, now));
                }
                appliance.prepare_change(plan.config.clone(), force)?;
                // What was set aside for parsing stays so, for the copies that the change makes.
                Stage::Preparing(plan)
            }
            Stage::Preparing(plan) if appliance.is_change_prepared() => {
                let saving = self.begin_saving(*plan, now);
                return Ok(saving.or_else(|| release(appliance)));
            }
            Stage::Preparing(plan) => {
                appliance.change_outcome().transpose()?;
                Stage::Preparing(plan)
            }
            Stage::Saving(config) => match self.lasting.poll(&config, now) {
                None => Stage::Saving(config),
                Some(Ok(())) => return Ok(release(appliance)),
                Some(Err(why)) => {
                    appliance.abandon_change();
                    Stage::Undoing(why, now + UNDO_PATIENCE)
                }
            },
            Stage::Undoing(why, deadline) if now < deadline && self.lasting.is_undoing(now) => {
                self.lasting.undo(now, platform);
                Stage::Undoing(why, deadline)
            }
            Stage::Undoing(why, _) => return Err(failed_save(why, self.lasting.is_in_doubt())),
            Stage::Changing => match appliance.change_outcome().transpose()? {
                Some(()) => return Ok(None),
                None => Stage::Changing,
            },
        }))
    }

    fn check_own_needs(&self, config: &Config) -> Result<(), Failure> {
        if let Some(serial) =
            (self.lasting.saving.labelled.iter()).find(|it| config.names_drive(it))
        {
            return Err(Failure::new(
                Status::Invalid,
                format!(
                    "drive {serial:?} is the boot medium, a copy of it or the state drive, and holds secrets"
                ),
                "export another drive",
            ));
        }
        Ok(())
    }

    fn check_deletion(&self, group: &str, name: &str, running: &Config) -> Result<(), Failure> {
        let (cause, cure) = match volumes::exports(running).get(&(group, name)) {
            _ if running.volume_group(group).is_none() => (
                format!("the configuration has no volume group {group:?}"),
                "see `pollux volume`",
            ),
            Some((nqn, id)) => (
                format!("the volume is namespace {id} of {nqn}"),
                "take that out of the file, and apply it first",
            ),
            None if !self.lasting.is(running) => (
                "the configuration is not saved, so a restart may export the volume again".into(),
                "apply it without --no-save first",
            ),
            None => {
                (self.client)
                    .inspect(|it| log::info!("management: {it} asks to delete {group}/{name}"));
                return Ok(());
            }
        };
        Err(Failure::new(Status::Invalid, cause, cure))
    }

    fn cannot_save(&self, why: Unsaved) -> Failure {
        let cause = format!("the change cannot be saved: {why}");
        let cure = match self.lasting.saving.unopened {
            Some(_) => {
                format!("or remove or change [state], to save on the boot disk; {OR_NO_SAVE}")
            }
            None => OR_NO_SAVE.into(),
        };
        Failure::new(Status::CannotSave, cause, cure)
    }

    fn must_save(&self, config: &Config) -> bool {
        !self.options.no_save && self.lasting.needs_saving(config)
    }

    fn begin_saving(&mut self, plan: Plan, now: Duration) -> Option<Stage> {
        self.must_save(&plan.config).then(|| {
            self.lasting.begin_saving(plan.text, now);
            Stage::Saving(plan.config.into())
        })
    }

    fn end(&mut self, failure: Option<Failure>, running: &Config) {
        if let Some(client) = self
            .client
            .filter(|_| failure.is_none() && !self.options.dry_run)
        {
            self.difference.log(client);
        }
        let Difference {
            listed, unlisted, ..
        } = core::mem::take(&mut self.difference);
        let (mut body, etag) = (String::new(), self.revision.follow(running).etag());
        if let Some(failure) = &failure {
            object! {
                "error": failure.status.names().2,
                "line": failure.line,
                "cause": failure.cause,
                "cure": failure.cure,
                "changes": listed.as_slice(),
                "more_changes": unlisted,
            }
            .write(&mut body);
        } else {
            let (applied, unsaved) = (!self.options.dry_run, !self.lasting.is(running));
            if applied && unsaved {
                log::warn!("the configuration is not saved, so a restart undoes the change");
            }
            object! {
                "applied": applied,
                "changes": listed.as_slice(),
                "more_changes": unlisted,
                "awaiting_restart": self.awaiting_restart.as_slice(),
                "unsaved": unsaved,
                "cannot_save": self.lasting.obstacle(),
                "etag": etag,
            }
            .write(&mut body);
        }
        let status = failure.map_or(Status::Ok, |it| it.status);
        self.outcome = Some(Outcome { status, body, etag });
    }
}

/// Makes the change that is prepared. There is none if the file is the running configuration.
fn release(appliance: &mut dyn Appliance) -> Option<Stage> {
    appliance.is_change_prepared().then(|| {
        appliance.release_change();
        Stage::Changing
    })
}

const OR_NO_SAVE: &str = "or apply with --no-save, for a change that a restart undoes";

fn failed_save(why: Unsaved, is_in_doubt: bool) -> Failure {
    if is_in_doubt {
        let cause = format!(
            "the change is not made, but its failed save could not be undone yet, so a restart \
             may bring it for as long as the status says `unsaved`: {why}"
        );
        return Failure::new(Status::SaveInDoubt, cause, OR_NO_SAVE);
    }
    let cause = format!("the change could not be saved: {why}");
    Failure::new(Status::SaveFailed, cause, OR_NO_SAVE)
}

/// The next boot would serve nothing without its state drive. Only that boot can tell if it is blank.
fn check_new_state_drive(config: &Config, appliance: &dyn Appliance) -> Result<(), Failure> {
    let running = appliance.config();
    let Some(state) = config
        .state
        .as_ref()
        .filter(|_| config.state != running.state)
    else {
        return Ok(());
    };
    let mut named = (appliance.drives().iter()).filter(|it| it.serial == state.drive);
    let fault = match (named.next(), named.next()) {
        (None, _) => "is missing",
        (_, Some(_)) => "is the serial number of several drives",
        _ if running.names_drive(&state.drive) => "is exported",
        (Some(drive), None) => match drive.disks.first().map(|it| it.geometry) {
            _ if drive.channel.is_none() => "is the boot medium, or did not start",
            Some(it) if it.read_only => "is write-protected",
            Some(it) if it.blocks >= STORE_SIZE as u64 >> it.block_shift => return Ok(()),
            _ => "is smaller than 3MiB",
        },
    };
    let cause = format!("the state drive {:?} {fault}", state.drive);
    let cure = "name a blank drive from the list of drives";
    Err(Failure::new(Status::Invalid, cause, cure))
}

/// Without random numbers, TLS locks the operator out, and a key its host.
fn check_new_keys(old: &Config, new: &Config, platform: &dyn Platform) -> Result<(), Failure> {
    if platform.has_random_source() {
        return Ok(());
    }
    if (new.management.as_ref()).is_some_and(|it| it.scheme == config::Scheme::Https) {
        let Problem { cause, cure, .. } = super::api::NO_RANDOM_SOURCE;
        return Err(Failure::new(Status::Invalid, cause, cure));
    }
    let known: BTreeSet<_> = gather(old.hosts.iter().map(|host| &host.nqn));
    let added = new.hosts.iter().find(|host| !known.contains(&host.nqn));
    added.map_or(Ok(()), |Host { nqn, .. }| {
        let cause =
            format!("host {nqn} could not authenticate, because the CPU gives no random numbers");
        let cure = "use a CPU with RDRAND, or leave its [[host]] out";
        Err(Failure::new(Status::Invalid, cause, cure))
    })
}

/// A file is read only with the memory at hand, since an exhausted heap would restart the machine.
fn need(bytes: usize, platform: &dyn Platform) -> Result<(), Failure> {
    match platform.set_aside(bytes + WORKING_MEMORY) {
        true => Ok(()),
        false => Err(Failure::new(
            NO_MEMORY.status,
            NO_MEMORY.cause,
            NO_MEMORY.cure,
        )),
    }
}

fn aside(
    platform: &dyn Platform,
    work: impl FnOnce() -> Result<Stage, Failure> + Send + 'static,
) -> Stage {
    let slot = Arc::new(SpinMutex::new(None));
    let filled = slot.clone();
    platform.run_aside(Box::new(move || {
        let next = work();
        *filled.lock() = Some(next);
    }));
    Stage::Aside(slot)
}
