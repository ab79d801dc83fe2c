//! `PUT /api/v1/config`: check the file, apply it, save it. Each step has a turn of its own.

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use super::difference::Difference;
use super::http::{Problem, Status};
use super::json::{Json, object};
use super::{Appliance, Platform};
use crate::config::{self, Config, Host};
use crate::drive::DriveQueue;
use crate::saved::{self, Saving, Unsaved};
use crate::{Refusal, RefusalKind};

/// Beside what parsing takes: for the list of changes and the reply.
const WORKING_MEMORY: usize = 512 << 10;

pub(super) const NO_MEMORY: Problem = Status::NoMemory.because(
    "too little memory is free to read a file of this size",
    "try again under less load, shorten the file, or give the machine more memory",
);

#[derive(Clone, Copy, Default)]
pub(super) struct Options {
    pub dry_run: bool,
    pub force: bool,
}

/// A file that has been read.
struct Plan {
    config: Config,
    /// Its canonical form, which is what is saved.
    text: String,
}

enum Stage {
    Reading(Vec<u8>),
    Printing(Box<Config>),
    Rereading(Box<Plan>),
    Comparing(Box<Plan>),
    Checking(Box<Plan>),
    Changing(Box<Plan>),
    Saving(Box<Config>),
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
    pub saving: Saving<Q>,
    /// What the next boot would use. `None` after a save that may or may not have landed.
    lasting: Option<Arc<Config>>,
    failed_save: Option<Unsaved>,
    stage: Option<Stage>,
    options: Options,
    difference: Difference,
    awaiting_restart: Vec<&'static str>,
    outcome: Option<(Status, String)>,
}

impl<Q> Changes<Q> {
    pub fn new(booted: Arc<Config>) -> Self {
        Self {
            saving: Saving::nowhere(),
            lasting: Some(booted),
            failed_save: None,
            stage: None,
            options: Options::default(),
            difference: Difference::default(),
            awaiting_restart: Vec::new(),
            outcome: None,
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.stage.is_some()
    }

    pub fn is_unsaved(&self, running: &Config) -> bool {
        self.lasting.as_deref() != Some(running)
    }

    /// What keeps changes from being saved.
    pub fn obstacle(&self) -> Option<String> {
        let lack = self.saving.medium.as_ref().err();
        lack.or(self.failed_save.as_ref()).map(Unsaved::to_string)
    }

    pub fn begin(&mut self, file: Vec<u8>, options: Options) {
        (self.stage, self.options, self.outcome) = (Some(Stage::Reading(file)), options, None);
    }

    /// The reply's status and body, once.
    pub fn take_outcome(&mut self) -> Option<(Status, String)> {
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
            return false;
        };
        let waited = matches!(stage, Stage::Changing(_) | Stage::Saving(_));
        match self.advance(stage, now, appliance, platform) {
            Ok(Some(next)) => {
                self.stage = Some(next);
                return !waited;
            }
            Ok(None) => self.end(None, appliance.config()),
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
        let Options { dry_run, force } = self.options;
        Ok(Some(match stage {
            Stage::Reading(file) => {
                Stage::Printing(parse(&file, appliance.config(), platform)?.into())
            }
            Stage::Printing(config) => {
                let (text, config) = (config.to_string(), *config);
                Stage::Rereading(Plan { config, text }.into())
            }
            // The full form is longer, and what is saved or read back must be good too.
            Stage::Rereading(plan) => {
                if plan.text.len() > saved::MAX_TEXT {
                    let cause = "written out in full, the configuration is too long to save";
                    return Err(Failure::new(Status::Invalid, cause, "list fewer hosts"));
                }
                parse(plan.text.as_bytes(), &plan.config, platform).map_err(|failure| {
                    let cause = format!("written out in full, {}", failure.cause);
                    Failure::new(failure.status, cause, failure.cure)
                })?;
                let parsing = config::memory_to_parse(&plan.text);
                appliance.check_next_boot(&plan.config, parsing as u64)?;
                Stage::Comparing(plan)
            }
            Stage::Comparing(plan) => {
                self.difference = Difference::between(appliance.config(), &plan.config);
                self.awaiting_restart = appliance.awaiting_restart(&plan.config);
                Stage::Checking(plan)
            }
            Stage::Checking(plan) => {
                self.check_own_needs(&plan.config)?;
                check_new_keys(appliance.config(), &plan.config, platform)?;
                if dry_run {
                    appliance.check_change(&plan.config, force)?;
                    return Ok(None);
                }
                if plan.config == *appliance.config() {
                    return Ok(self.begin_saving(*plan, now));
                }
                appliance.begin_change(plan.config.clone(), force)?;
                // What was set aside for parsing stays so, for the copies that the change makes.
                Stage::Changing(plan)
            }
            Stage::Changing(plan) => match appliance.change_outcome().transpose()? {
                Some(()) => return Ok(self.begin_saving(*plan, now)),
                None => Stage::Changing(plan),
            },
            Stage::Saving(config) => {
                let medium = self.saving.medium.as_mut();
                let Some(result) = medium.map_or_else(|why| Some(Err(*why)), |it| it.poll(now))
                else {
                    return Ok(Some(Stage::Saving(config)));
                };
                self.lasting = result.is_ok().then(|| config.into());
                self.failed_save = result.err();
                if result.is_ok() {
                    log::info!("saved the configuration on the boot medium");
                }
                return Ok(None);
            }
        }))
    }

    fn check_own_needs(&self, config: &Config) -> Result<(), Failure> {
        if let Some(serial) = (self.saving.labelled.iter()).find(|it| config.names_drive(it)) {
            return Err(Failure::new(
                Status::Invalid,
                format!("drive {serial:?} is the boot medium or a copy, and holds secrets"),
                "export another drive",
            ));
        }
        if config.management.is_none() && !self.options.force {
            return Err(Failure::new(
                Status::NeedsForce,
                "the file has no [management], so no further change could be applied",
                "add the table, or apply with --force",
            ));
        }
        Ok(())
    }

    fn begin_saving(&mut self, plan: Plan, now: Duration) -> Option<Stage> {
        if !self.is_unsaved(&plan.config) {
            return None;
        }
        self.saving
            .medium
            .as_mut()
            .ok()?
            .begin_saving(plan.text, now);
        Some(Stage::Saving(plan.config.into()))
    }

    fn end(&mut self, failure: Option<Failure>, running: &Config) {
        let Difference {
            listed, unlisted, ..
        } = core::mem::take(&mut self.difference);
        let mut body = String::new();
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
            let (applied, unsaved) = (!self.options.dry_run, self.is_unsaved(running));
            if let Some(why) = self.obstacle().filter(|_| applied && unsaved) {
                log::warn!("the configuration is not saved, so a restart undoes the change: {why}");
            }
            object! {
                "applied": applied,
                "changes": listed.as_slice(),
                "more_changes": unlisted,
                "awaiting_restart": self.awaiting_restart.as_slice(),
                "unsaved": unsaved,
                "cannot_save": self.obstacle(),
            }
            .write(&mut body);
        }
        self.outcome = Some((failure.map_or(Status::Ok, |it| it.status), body));
    }
}

/// Without random numbers, a host that is given a key is locked out.
fn check_new_keys(old: &Config, new: &Config, platform: &dyn Platform) -> Result<(), Failure> {
    if platform.has_random_source() {
        return Ok(());
    }
    let known: BTreeSet<_> = old.hosts.iter().map(|host| &host.nqn).collect();
    let added = new.hosts.iter().find(|host| !known.contains(&host.nqn));
    added.map_or(Ok(()), |Host { nqn, .. }| {
        let cause =
            format!("host {nqn} could not authenticate, because the CPU gives no random numbers");
        let cure = "use a CPU with RDRAND, or leave its [[host]] out";
        Err(Failure::new(Status::Invalid, cause, cure))
    })
}

/// Parses only with the memory at hand, since an exhausted heap would restart the machine.
fn parse(file: &[u8], current: &Config, platform: &dyn Platform) -> Result<Config, Failure> {
    let need = |bytes: usize| match platform.set_aside(bytes + WORKING_MEMORY) {
        true => Ok(()),
        false => Err(Failure::new(
            NO_MEMORY.status,
            NO_MEMORY.cause,
            NO_MEMORY.cure,
        )),
    };
    need(config::memory_to_decode(file))?;
    let text = config::decode(file)?;
    need(config::memory_to_parse(&text))?;
    Ok(Config::read(&text, Some(current))?)
}
