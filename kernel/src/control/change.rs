//! Changes the configuration while hosts are served: all of it, or nothing.
//!
//! Whatever can fail comes first, and touches nothing that is served. Management saves the
//! file at this point, and abandons the change if it cannot. Then the workers get the volumes that
//! are new or larger, the hosts' queues get their new views, and the volumes that changed are
//! drained and flushed. Only then does anything shrink or go.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::{fmt, mem};

use erdma::Machine;

use super::force::Proposal;
use super::locks::Waiter;
use super::reservations::Losses;
use super::{Card, Control, State, ports, start};
use crate::config::{Config, Size};
use crate::drive::DriveQueue;
use crate::message::{FlushFor, Order};
use crate::storage::{Export, Layout, LeftOut, Setting};

/// Why a change was not made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// What kind of obstacle it met.
    pub kind: RefusalKind,
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    pub cure: String,
}

/// What stands in the way of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// Another change is under way, or the appliance is stopping.
    Busy,
    /// It would lose data or stop serving some, and was not forced.
    NeedsForce,
    /// This machine cannot serve the configuration.
    Impossible,
}

impl Refusal {
    fn new(kind: RefusalKind, cause: impl Into<String>, cure: &str) -> Self {
        Self {
            kind,
            cause: cause.into(),
            cure: cure.into(),
        }
    }

    fn too_little_memory(cause: impl Into<String>) -> Self {
        let cure = "make the RAM namespaces or pool.min smaller, or free memory in a change of its own first";
        Self::new(RefusalKind::Impossible, cause, cure)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.cure)
    }
}

pub(super) enum Change<M: Machine> {
    Allocating(Box<Plan<M>>),
    /// Nothing can fail any more, and nothing that is served has been touched.
    Prepared(Box<Plan<M>>),
    /// The new views are out, and this many volumes may still run commands of the old ones.
    Draining(Leftovers, usize),
    Flushing(Leftovers),
    /// The workers are dropping what has gone.
    Releasing,
    Ended(Result<(), Refusal>),
}

pub(super) struct Plan<M: Machine> {
    config: Config,
    layout: Layout<M>,
    losses: Losses,
    /// Whether it waits, once it is prepared, to be released or abandoned.
    is_held: bool,
}

/// What is left to do for the old layout's volumes.
pub(super) struct Leftovers {
    /// Those that held writes in a cache, which no host may flush any more.
    uncached: Vec<u32>,
    /// Those that shrink or go.
    reduced: Vec<u32>,
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// The configuration that was applied last.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Says whether [`begin_change`](Self::begin_change) would start, and changes nothing.
    pub fn check_change(&self, config: &Config, force: bool) -> Result<(), Refusal> {
        self.plan_change(config, force).map(drop)
    }

    /// Starts to apply `config`. [`change_outcome`](Self::change_outcome) tells how that ends.
    pub fn begin_change(&mut self, config: Config, force: bool) -> Result<(), Refusal> {
        self.start_change(config, force, false)
    }

    /// Starts a change that stops short of touching what is served, so that it can be saved first.
    pub(super) fn prepare_change(&mut self, config: Config, force: bool) -> Result<(), Refusal> {
        self.start_change(config, force, true)
    }

    pub(super) fn is_change_prepared(&self) -> bool {
        matches!(self.change, Some(Change::Prepared(_)))
    }

    /// Lets a prepared change go on. It cannot fail.
    pub(super) fn release_change(&mut self) {
        if let Some(Change::Prepared(plan)) = &mut self.change {
            plan.is_held = false;
        }
    }

    pub(super) fn abandon_change(&mut self) {
        self.change.take_if(|it| matches!(it, Change::Prepared(_)));
    }

    fn start_change(&mut self, config: Config, force: bool, is_held: bool) -> Result<(), Refusal> {
        let (layout, losses) = self.plan_change(&config, force)?;
        self.change = Some(Change::Allocating(Box::new(Plan {
            config,
            layout,
            losses,
            is_held,
        })));
        Ok(())
    }

    /// How the change has ended, once. After success, no command runs under the old rules.
    pub fn change_outcome(&mut self) -> Option<Result<(), Refusal>> {
        match self.change.take_if(|it| matches!(it, Change::Ended(_)))? {
            Change::Ended(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// The parts of `config` that differ from those at boot, and take effect only at the next.
    pub fn awaiting_restart(&self, config: &Config) -> Vec<&'static str> {
        let (then, now) = (&self.booted.settings, start::BootSettings::of(config));
        let parts = [
            ("network", then.network != now.network),
            ("pool", then.pool != now.pool),
            ("polling", then.polling != now.polling),
            ("state", then.state != now.state),
        ];
        let differing = parts.into_iter().filter(|&(_, differs)| differs);
        differing.map(|(name, _)| name).collect()
    }

    fn plan_change(&self, config: &Config, force: bool) -> Result<(Layout<M>, Losses), Refusal> {
        let is_idle = matches!(self.change, None | Some(Change::Ended(_)));
        if !is_idle || self.state != State::Running {
            let cause = "another change is under way, or the appliance is stopping";
            return Err(Refusal::new(RefusalKind::Busy, cause, "try again"));
        }
        self.check_next_boot(config, 0)?;
        let layout = self.layout.successor(config, &self.shelf);
        // A drive that has been missing since the boot must not hold up other changes.
        let is_known = |new: &LeftOut| {
            let mut known = self.layout.left_out.iter();
            known.any(|old| (&old.name, &old.serial) == (&new.name, &new.serial))
        };
        if let Some(LeftOut { name, serial, why }) = layout.left_out.iter().find(|it| !is_known(it))
        {
            let cause = format!("namespace {} of {}: drive {serial:?} {why}", name.1, name.0);
            return Err(Refusal::new(RefusalKind::Impossible, cause, why.cure()));
        }
        let losses = Losses::of(config, &self.layout, &self.target);
        let proposal = Proposal {
            old: &self.config,
            new: config,
            reservations: &losses,
        };
        if let Some(refusal) = proposal.refusal().filter(|_| !force) {
            return Err(refusal);
        }
        Ok((layout, losses))
    }

    /// The file is saved, so one that cannot boot would leave the appliance out of reach.
    /// The heap keeps the `parsing_bytes` that it takes to read it then.
    pub(super) fn check_next_boot(
        &self,
        config: &Config,
        parsing_bytes: u64,
    ) -> Result<(), Refusal> {
        if self.booted.has_state_drive && config.state != self.booted.settings.state {
            return Err(Refusal::new(
                RefusalKind::Impossible,
                "[state] differs, but the next boot needs it to find what is saved",
                "keep it as it is, or change it in the boot file",
            ));
        }
        let mac = config.network.mac;
        if mac.is_some_and(|mac| mac != self.network.mac()) {
            return Err(Refusal::new(
                RefusalKind::Impossible,
                "network.mac is not the address of the card in use",
                "to use another card, change it in the boot medium's own file",
            ));
        }
        if ports::served(config, self.booted.has_adapter)
            .next()
            .is_none()
        {
            let cause = "the machine has no erdma adapter, and the file has no TCP port";
            let cure = "add a [[port]] with transport = \"tcp\"";
            return Err(Refusal::new(RefusalKind::Impossible, cause, cure));
        }
        let free_memory = self.booted.free_memory.saturating_sub(parsing_bytes);
        let fitted = start::fit_pool(config, free_memory, self.admin_worker());
        fitted.map(drop).map_err(|lack: Size| {
            Refusal::too_little_memory(format!("the machine is at least {lack} too small"))
        })
    }

    /// Takes the change's next bounded step. Returns whether there was one.
    #[cold]
    pub(super) fn continue_change(&mut self) -> bool {
        let Some(change) = self.change.take() else {
            return false;
        };
        let before = mem::discriminant(&change);
        let next = match change {
            Change::Allocating(mut plan) => match plan.layout.allocate(&self.adapter) {
                Ok(true) if plan.is_held => Change::Prepared(plan),
                Ok(true) => self.commit(plan.config, plan.layout, plan.losses),
                Ok(false) => Change::Allocating(plan),
                Err(_) => Change::Ended(Err(Refusal::too_little_memory(
                    "too little memory is free for the RAM namespaces",
                ))),
            },
            Change::Prepared(plan) if !plan.is_held => {
                self.commit(plan.config, plan.layout, plan.losses)
            }
            Change::Draining(leftovers, 0) => {
                self.flush(FlushFor::Change, leftovers.uncached.iter().copied());
                Change::Flushing(leftovers)
            }
            Change::Flushing(leftovers) if !self.flushes.contains_key(&FlushFor::Change) => {
                for volume in leftovers.reduced {
                    self.set_volume(volume);
                }
                self.synchronise();
                Change::Releasing
            }
            Change::Releasing if self.unsynchronised == 0 => {
                log::info!("applied a new configuration");
                Change::Ended(Ok(()))
            }
            waiting => waiting,
        };
        let busy = matches!(next, Change::Allocating(_)) || mem::discriminant(&next) != before;
        self.change = Some(next);
        busy
    }

    fn commit(&mut self, config: Config, layout: Layout<M>, losses: Losses) -> Change<M> {
        let old_layout = mem::replace(&mut self.layout, layout);
        let mut leftovers = Leftovers {
            uncached: Vec::new(),
            reduced: Vec::new(),
        };
        let mut draining = Vec::new();
        for (name, old) in old_layout.exports() {
            let volume = old.namespace.volume;
            let new = self.layout.volume(volume).map(|new| new.namespace);
            if old.namespace.write_back && !new.is_some_and(|new| new.write_back) {
                leftovers.uncached.push(volume);
            }
            if new.is_none_or(|new| new.blocks < old.namespace.blocks) {
                leftovers.reduced.push(volume);
            }
            if self.layout.named(name).map(|new| new.namespace) != Some(old.namespace)
                || has_new_rules(&old_layout, &self.layout, &name.0)
            {
                draining.push(volume);
            }
        }
        let is_changed = |new: &&Export<M>| {
            let old = old_layout.volume(new.namespace.volume);
            old.is_none_or(|old| old.config != new.config && old.size() <= new.size())
        };
        let exports = self.layout.exports().map(|(_, export)| export);
        let changed = exports.filter(is_changed).map(|new| new.namespace.volume);
        for volume in changed.collect::<Vec<_>>() {
            self.set_volume(volume);
        }

        self.config = config;
        self.follow_ports();
        let catalog = self.booted.catalog(&self.config, &self.layout);
        self.target.replace_catalog(catalog);
        losses.inflict(&mut self.target);
        self.carry_out_actions();
        self.synchronise();
        for &volume in &draining {
            self.pause(volume, Some(Waiter::Change));
        }
        Change::Draining(leftovers, draining.len())
    }

    /// Whether a change has turned the volume's cache off, and has yet to flush it.
    pub(super) fn awaits_last_flush(&self, volume: u32) -> bool {
        match &self.change {
            Some(Change::Draining(leftovers, _) | Change::Flushing(leftovers)) => {
                leftovers.uncached.contains(&volume)
            }
            _ => false,
        }
    }

    pub(super) fn on_drained_for_change(&mut self) {
        if let Some(Change::Draining(_, volumes)) = &mut self.change {
            *volumes -= 1;
        }
    }

    /// Tells the workers what the layout now has as `volume`.
    fn set_volume(&mut self, volume: u32) {
        let (export, cores) = (self.layout.volume(volume), self.admin_worker());
        for (core, worker) in self.workers[..cores].iter_mut().enumerate() {
            let setting = export.map_or_else(Setting::vacant, |it| it.setting(core));
            (worker.channel).send(Order::SetVolume(volume, Box::new(setting)));
        }
    }
}

/// Whether a subsystem's paths have changed their states, so that writes of before must end.
fn has_new_rules<M: Machine>(old: &Layout<M>, new: &Layout<M>, nqn: &str) -> bool {
    let [old, new] = [old, new].map(|layout| {
        let subsystem = layout.subsystems.iter().find(|it| it.nqn == nqn);
        subsystem.map(|it| &it.ana_states)
    });
    old != new
}
