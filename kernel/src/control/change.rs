//! What is served, and how it changes while hosts are connected: all of it, or nothing.
//!
//! Whatever can fail comes first, and changes nothing that hosts see: memory is allocated, volumes
//! are made, and caches that are to go are emptied. Management saves the file at this point, and abandons the
//! change if it cannot. Then the poll groups get the volumes that are new or larger, the queues get
//! their new views, and the drives finish what they hold. Only then does anything shrink or go.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::{fmt, mem};

use erdma::Machine;
use nvmf::wire::Status;

use super::Dispatcher;
use super::broadcasts::{Broadcasts, Waiter};
use super::force::Proposal;
use super::labels::Labels;
use super::machine::Booted;
use super::reservations::Losses;
use crate::bdev::{Export, Inventory, Layout, LeftOut, Opener, Work, survey};
use crate::config::Config;
use crate::gather::gather;
use crate::message::{Message, Task};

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
    pub(super) fn new(kind: RefusalKind, cause: impl Into<String>, cure: &str) -> Self {
        Self {
            kind,
            cause: cause.into(),
            cure: cure.into(),
        }
    }

    pub(super) fn too_little_memory(cause: impl Into<String>) -> Self {
        let cure = "make the RAM namespaces or pool.min smaller, or free memory in a change of its own first";
        Self::new(RefusalKind::Impossible, cause, cure)
    }
}

impl From<labels::Fault> for Refusal {
    fn from(fault: labels::Fault) -> Self {
        Self::new(RefusalKind::Impossible, fault.cause, fault.cure)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.cure)
    }
}

enum Change<M: Machine> {
    Allocating(Box<Plan<M>>),
    /// Volume groups are being changed.
    Provisioning(Box<Plan<M>>),
    /// The volumes that lose their cache write through it, and drives finish their older writes.
    Bypassing(Box<Plan<M>>),
    Flushing(Box<Plan<M>>),
    /// Nothing can fail any more.
    Prepared(Box<Plan<M>>),
    /// The target has the new catalog.
    Committed(Leftovers),
    /// Drives finish the commands of the old views.
    Quiescing(Leftovers),
    Zeroing(Leftovers),
    /// The poll groups are dropping what has gone.
    Releasing,
    Ended(Result<(), Refusal>),
}

struct Plan<M: Machine> {
    config: Config,
    layout: Layout<M>,
    losses: Losses,
    work: Work,
    /// The volumes that may hold writes in a cache, which no host will flush after the change.
    uncached: Vec<u32>,
}

/// What is left to do for the old layout's volumes.
#[derive(Default)]
struct Leftovers {
    quiesces: Vec<Task>,
    zeroes: Vec<Task>,
    /// Those that shrink or go.
    reduced: Vec<u32>,
}

/// What a change has done in one step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Waiting,
    Working,
    /// The configuration is the new one now, and the target has actions for it.
    Committed,
}

pub(super) struct Exports<M: Machine> {
    pub config: Config,
    pub machine: Booted,
    pub inventory: Inventory,
    pub layout: Layout<M>,
    pub labels: Labels,
    errands: u64,
    change: Option<Change<M>>,
    /// That of a change that has failed, while its memory goes back a piece at a time.
    discarded: Option<Layout<M>>,
    /// Whether the change may go on once it is prepared.
    is_released: bool,
    /// How the change's last broadcast has ended. `None` while it is under way.
    answer: Option<Status>,
}

impl<M: Machine> Exports<M> {
    pub fn new(config: Config, machine: Booted, inventory: Inventory, layout: Layout<M>) -> Self {
        Self {
            config,
            machine,
            inventory,
            layout,
            labels: Labels::default(),
            errands: 0,
            change: None,
            discarded: None,
            is_released: false,
            answer: None,
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_changing() || self.discarded.is_some() || self.labels.are_being_read()
    }

    #[inline]
    pub fn is_changing(&self) -> bool {
        !matches!(self.change, None | Some(Change::Ended(_)))
    }

    /// Starts to look for the partitions and volumes that `config` adds, unless a change is under way.
    pub fn read_labels(&mut self, config: &Config) {
        if !self.is_changing() {
            self.errands += 1;
            let opener = Opener::new(&self.layout, &self.inventory, self.errands);
            (self.labels).begin(survey([&self.config, config], opener, true));
        }
    }

    /// Starts to delete a volume, by its group and its name, and then to list the groups.
    pub fn list_volumes(&mut self, deleted: Option<(String, String)>) {
        let opener = Opener::new(&self.layout, &self.inventory, self.errands);
        self.labels.begin(opener.list(&self.config, deleted));
    }

    /// Whether the drives, or the labels that have just been read, would let it serve other blocks.
    pub fn has_news(&self) -> bool {
        let Self { layout, labels, .. } = self;
        let successor = layout.successor(&self.config, &self.inventory, &labels.report.findings);
        !labels.report.work.is_empty() || !successor.has_storage_of(layout)
    }

    /// Whether the running configuration, applied again, would change what hosts can do.
    pub fn is_outdated(&self, dispatcher: &Dispatcher<M>) -> bool {
        let losses = Losses::of(&self.config, [&self.layout; 2], &dispatcher.target);
        !losses.reasons.is_empty() || self.has_news()
    }

    /// Says whether [`prepare`](Self::prepare) would start, and changes nothing.
    pub fn check(
        &self,
        config: &Config,
        force: bool,
        dispatcher: &Dispatcher<M>,
    ) -> Result<(), Refusal> {
        self.plan(config, force, dispatcher).map(drop)
    }

    /// Starts on all of a change that can fail. It then waits to be released or abandoned.
    pub fn prepare(
        &mut self,
        config: Config,
        force: bool,
        dispatcher: &Dispatcher<M>,
    ) -> Result<(), Refusal> {
        let (layout, losses) = self.plan(&config, force, dispatcher)?;
        let work = mem::take(&mut self.labels).report.work;
        let cached = self
            .layout
            .exports()
            .map(|it| it.1.namespace)
            .filter(|it| it.write_back);
        let stays_cached = |&volume: &u32| {
            layout
                .volume(volume)
                .is_some_and(|it| it.namespace.write_back)
        };
        let uncached = cached
            .map(|it| it.volume)
            .filter(|it| !stays_cached(it))
            .collect();
        self.change = Some(Change::Allocating(Box::new(Plan {
            config,
            layout,
            losses,
            work,
            uncached,
        })));
        (self.is_released, self.answer) = (false, Some(Status::SUCCESS));
        Ok(())
    }

    pub fn is_prepared(&self) -> bool {
        matches!(self.change, Some(Change::Prepared(_)))
    }

    pub fn release(&mut self) {
        self.is_released = true;
    }

    pub fn abandon(&mut self, dispatcher: &mut Dispatcher<M>) {
        if let Some(Change::Prepared(plan)) =
            self.change.take_if(|it| matches!(it, Change::Prepared(_)))
        {
            self.discard(*plan, dispatcher);
        }
    }

    fn discard(&mut self, plan: Plan<M>, dispatcher: &mut Dispatcher<M>) {
        self.set_volumes(plan.uncached, false, dispatcher);
        self.discarded = Some(plan.layout);
    }

    /// How the change has ended, once.
    pub fn outcome(&mut self) -> Option<Result<(), Refusal>> {
        let has_ended = |it: &mut _| matches!(it, Change::Ended(_)) && self.discarded.is_none();
        match self.change.take_if(has_ended)? {
            Change::Ended(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// The broadcast for [`Waiter::Change`] has ended.
    pub fn hear(&mut self, status: Status) {
        self.answer = Some(status);
    }

    fn plan(
        &self,
        config: &Config,
        force: bool,
        dispatcher: &Dispatcher<M>,
    ) -> Result<(Layout<M>, Losses), Refusal> {
        if self.is_changing() || self.labels.are_being_read() || !dispatcher.is_open {
            let cause = "another change is under way, or the appliance is stopping";
            return Err(Refusal::new(RefusalKind::Busy, cause, "try again"));
        }
        self.machine.check_next_boot(config, 0)?;
        let layout = (self.layout).successor(config, &self.inventory, &self.labels.report.findings);
        // A drive that has been missing since the boot must not hold up other changes.
        let is_known = |new: &LeftOut| {
            let mut known = self.layout.left_out.iter();
            known.any(|old| {
                old.name == new.name && old.backing.to_string() == new.backing.to_string()
            })
        };
        if let Some(LeftOut { name, backing, why }) =
            layout.left_out.iter().find(|it| !is_known(it))
        {
            let cause = format!("namespace {} of {}: {backing} {why}", name.1, name.0);
            return Err(Refusal::new(RefusalKind::Impossible, cause, why.cure()));
        }
        (self.labels.report.failure.clone()).map_or(Ok(()), Err)?;
        check_sizes(config, &self.layout)?;
        let losses = Losses::of(config, [&self.layout, &layout], &dispatcher.target);
        let keeps_storage = |nqn: &str, id| {
            let name = (nqn.into(), id);
            let volumes = [&self.layout, &layout].map(|it| Some(it.named(&name)?.namespace.volume));
            volumes[0].zip(volumes[1]).map(|(old, new)| old == new)
        };
        let proposal = Proposal {
            old: &self.config,
            new: config,
            reservations: &losses,
            work: &self.labels.report.work,
            keeps_storage: &keeps_storage,
        };
        match proposal.refusal().filter(|_| !force) {
            Some(refusal) => Err(refusal),
            None => Ok((layout, losses)),
        }
    }

    /// Takes the change's next bounded step.
    pub fn step(
        &mut self,
        dispatcher: &mut Dispatcher<M>,
        broadcasts: &mut Broadcasts,
    ) -> Progress {
        if let Some(layout) = &mut self.discarded {
            if !layout.shed() {
                self.discarded = None;
                self.layout.trim();
            }
            return Progress::Working;
        }
        let may_go_on = self.answer.is_some() && (self.is_released || !self.is_prepared());
        let Some(change) = self.change.take_if(|_| may_go_on) else {
            return Progress::Waiting;
        };
        let (next, tasks) = match change {
            Change::Allocating(mut plan) => match plan.layout.allocate() {
                Some(false) => (Change::Allocating(plan), None),
                Some(true) => {
                    self.labels.begin(mem::take(&mut plan.work).start());
                    (Change::Provisioning(plan), None)
                }
                None => {
                    self.discard(*plan, dispatcher);
                    let cause = "too little memory is free for the RAM namespaces";
                    (Change::Ended(Err(Refusal::too_little_memory(cause))), None)
                }
            },
            Change::Provisioning(plan) => match self.labels.report.failure.take() {
                None => {
                    self.set_volumes(plan.uncached.iter().copied(), true, dispatcher);
                    let tasks = plan.uncached.iter().map(|&it| Task::Quiesce(it)).collect();
                    (Change::Bypassing(plan), Some(tasks))
                }
                Some(fault) => {
                    self.discard(*plan, dispatcher);
                    (Change::Ended(Err(fault.into())), None)
                }
            },
            Change::Bypassing(plan) => {
                let tasks = plan
                    .uncached
                    .iter()
                    .map(|&it| Task::Flush(it, None))
                    .collect();
                (Change::Flushing(plan), Some(tasks))
            }
            Change::Flushing(plan) if self.answer == Some(Status::SUCCESS) => {
                (Change::Prepared(plan), None)
            }
            Change::Flushing(plan) => {
                self.discard(*plan, dispatcher);
                (Change::Ended(Err(flush_refusal())), None)
            }
            Change::Prepared(plan) => (Change::Committed(self.commit(*plan, dispatcher)), None),
            Change::Committed(mut left) => {
                let tasks = mem::take(&mut left.quiesces);
                (Change::Quiescing(left), Some(tasks))
            }
            Change::Quiescing(mut left) => {
                let tasks = mem::take(&mut left.zeroes);
                (Change::Zeroing(left), Some(tasks))
            }
            Change::Zeroing(left) => {
                self.set_volumes(left.reduced, false, dispatcher);
                (Change::Releasing, Some([Task::Unmap].into()))
            }
            Change::Releasing => {
                self.layout.trim();
                log::info!("applied a new configuration");
                (Change::Ended(Ok(())), None)
            }
            ended @ Change::Ended(_) => (ended, None),
        };
        if let Some(tasks) = tasks {
            self.answer = None;
            broadcasts.start::<M>(Waiter::Change, tasks, dispatcher);
        }
        match self.change.insert(next) {
            Change::Committed(_) => Progress::Committed,
            _ => Progress::Working,
        }
    }

    fn commit(&mut self, plan: Plan<M>, dispatcher: &mut Dispatcher<M>) -> Leftovers {
        let old_layout = mem::replace(&mut self.layout, plan.layout);
        let [old_states, new_states] = [&old_layout, &self.layout].map(|layout| {
            gather::<_, BTreeMap<_, _>>(
                layout
                    .subsystems
                    .iter()
                    .map(|it| (it.nqn.as_str(), &it.ana_states)),
            )
        });
        let mut left = Leftovers::default();
        for (name, old) in old_layout.exports() {
            let (volume, new) = (
                old.namespace.volume,
                self.layout.volume(old.namespace.volume),
            );
            if new.is_none_or(|new| new.size() < old.size()) {
                left.reduced.push(volume);
            }
            if let Some(extent) = new.and_then(|new| new.remnant_of(old)) {
                left.zeroes.push(Task::Zero(volume, extent));
            }
            let has_new_rules = self.layout.named(name).map(|new| new.namespace)
                != Some(old.namespace)
                || old_states.get(&*name.0) != new_states.get(&*name.0);
            if has_new_rules && !old.is_ram() {
                left.quiesces.push(Task::Quiesce(volume));
            }
        }
        let is_changed = |new: &&Export<M>| {
            let old = old_layout.volume(new.namespace.volume);
            old.is_none_or(|old| {
                (old.config != new.config || !new.has_runs_of(old)) && old.size() <= new.size()
            })
        };
        let changed = self.layout.exports().map(|it| it.1).filter(is_changed);
        self.set_volumes(changed.map(|new| new.namespace.volume), false, dispatcher);

        self.config = plan.config;
        (dispatcher.target).replace_catalog(self.machine.catalog(&self.config, &self.layout));
        plan.losses.inflict(&mut dispatcher.target);
        left
    }

    /// Tells the poll groups what the layout has as each of `volumes`.
    fn set_volumes(
        &self,
        volumes: impl IntoIterator<Item = u32>,
        write_through: bool,
        dispatcher: &mut Dispatcher<M>,
    ) {
        for volume in volumes {
            for group in 0..dispatcher.io_groups().len() {
                let mut spec = self.layout.volume(volume).and_then(|it| it.spec(group));
                spec.iter_mut()
                    .for_each(|it| it.write_through |= write_through);
                dispatcher.send(group, Message::SetVolume(volume, spec.map(Box::new)));
            }
        }
    }
}

/// A lower `size` would be taken for a volume that shrinks.
fn check_sizes(config: &Config, layout: &Layout<impl Machine>) -> Result<(), Refusal> {
    let lowered = config.namespaces().find(|new| {
        let old = layout.serving(&new.backing).and_then(|it| it.config.size);
        new.size.zip(old).is_some_and(|(new, old)| new < old)
    });
    lowered.map_or(Ok(()), |it| {
        let cause = format!(
            "the `size` of {} is lower, but a volume never shrinks",
            it.backing
        );
        Err(Refusal::new(
            RefusalKind::Impossible,
            cause,
            "put it back, or remove `size`",
        ))
    })
}

fn flush_refusal() -> Refusal {
    Refusal::new(
        RefusalKind::Impossible,
        "a drive failed to flush the writes in its cache, which no host could flush after this change",
        "check the drive and apply again; if it is beyond repair, restart the appliance first, which gives those writes up",
    )
}
