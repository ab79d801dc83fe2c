//! Another firmware on the boot disk: it is tried once, and kept only if it serves.

mod choice;
mod install;

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::pin::Pin;
use core::task::Poll;
use core::time::Duration;

use drivers::DriveQueue;

pub use choice::{CHOICE_SIZE, CHOICE_START, Choice, PARTITION_START, SLOT_SIZE, Slot};
pub(crate) use install::Fault;

use crate::store::{Direct, Store};
use install::PIECE;

/// How long a firmware on trial has to start serving.
pub const TRIAL_TIME: Duration = Duration::from_secs(120);
/// How long it must then serve.
const PROBATION: Duration = Duration::from_secs(3);
/// A sender that is silent for this long has gone.
const PATIENCE: Duration = Duration::from_secs(8);
/// The restart waits this long, so that the reply gets out.
const RESTART_DELAY: Duration = Duration::from_millis(500);

type Job = Pin<Box<dyn Future<Output = Result<Choice, Fault>>>>;

/// How well the appliance serves.
#[derive(Clone, Copy)]
pub(crate) struct Service {
    pub is_reachable: bool,
    pub unserved: usize,
    /// Whether there are namespaces, and all are unserved.
    pub serves_nothing: bool,
}

struct Trial {
    has_read_store: bool,
    began: Option<Duration>,
    serves_since: Option<Duration>,
}

/// The boot disk's slots, for [`Control::use_slots`](crate::Control::use_slots).
pub struct Slots {
    disk: Result<Direct, Fault>,
    running: Option<Slot>,
    choice: Choice,
    trial: Option<Trial>,
    job: Option<Job>,
    inbox: Rc<RefCell<Vec<u8>>>,
    /// The bytes that have yet to arrive, and when the job last had no room for them or got some.
    awaited: usize,
    heard: Duration,
    outcome: Option<Result<Slot, Fault>>,
    restart_at: Option<Duration>,
}

impl Slots {
    pub(crate) fn none() -> Self {
        Self {
            disk: Err(Fault::NoSlots),
            running: None,
            choice: Choice::default(),
            trial: None,
            job: None,
            inbox: Rc::default(),
            awaited: 0,
            heard: Duration::ZERO,
            outcome: None,
            restart_at: None,
        }
    }

    /// Reads the choice of a machine whose loader has booted `running`. It waits for the drive.
    pub fn open<Q: DriveQueue + 'static>(
        store: &Store<Q>,
        running: Slot,
        is_on_trial: bool,
        clock: &dyn Fn() -> Duration,
    ) -> Self {
        let mut slots = Self::none();
        slots.running = Some(running);
        slots.disk = store.boot_disk().ok_or(Fault::NoBootDisk).and_then(|disk| {
            let block = disk.finish(clock, disk.read(CHOICE_START, CHOICE_SIZE));
            slots.choice = Choice::parse(&block.ok_or(Fault::Drive)?).ok_or(Fault::NoSlots)?;
            Ok(disk)
        });
        if is_on_trial {
            slots.trial = Some(Trial {
                has_read_store: store.is_whole(),
                began: None,
                serves_since: None,
            });
        } else if slots.disk.is_ok() && running != slots.choice.kept {
            let kept = slots.choice.kept.name();
            log::error!("firmware: slot {kept} did not load: run `pollux upgrade`");
            slots.choice = slots.choice.fallen_to(running);
        } else if let Some(tried) = slots.choice.tried.map(Slot::name) {
            log::warn!("firmware: gave up slot {tried}, which failed its trial");
        }
        slots
    }

    pub(crate) fn running(&self) -> Option<Slot> {
        self.running
    }

    pub(crate) fn previous(&self) -> Option<Slot> {
        self.choice.previous
    }

    /// Whether the running firmware has yet to be kept.
    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// Whether the last upgrade or rollback gave way to this firmware.
    pub(crate) fn has_fallen_back(&self) -> bool {
        !self.is_on_trial() && self.choice.tried.is_some()
    }

    /// While it is, no change may be made: the other firmware might not read it.
    pub(crate) fn is_busy(&self) -> bool {
        self.is_on_trial() || self.job.is_some() || self.restart_at.is_some()
    }

    #[inline]
    pub(crate) fn has_job(&self) -> bool {
        self.job.is_some()
    }

    pub(crate) fn wants_restart(&self, now: Duration) -> bool {
        self.restart_at.is_some_and(|at| now >= at)
    }

    /// Starts to take a firmware of this length and SHA-256, which must leave no more `unserved`.
    pub(crate) fn begin_upgrade(
        &mut self,
        file: (usize, [u8; 32]),
        unserved: usize,
        now: Duration,
    ) -> Result<(), Fault> {
        let (disk, inbox) = (self.disk.clone()?, Rc::<RefCell<Vec<u8>>>::default());
        let (spare, start, meanwhile) = self.choice.vacate();
        (self.choice, self.inbox) = (meanwhile, inbox.clone());
        (self.awaited, self.heard, self.outcome) = (file.0, now, None);
        self.job = Some(Box::pin(async move {
            install::save(disk.clone(), meanwhile).await?;
            install::fill(&disk, start, &inbox, file).await?;
            install::save(disk, meanwhile.trying(spare, Some(unserved))).await
        }));
        Ok(())
    }

    pub(crate) fn begin_rollback(&mut self, unserved: usize) -> Result<(), Fault> {
        let (disk, previous) = (self.disk.clone()?, self.choice.previous);
        let choice = (self.choice).trying(previous.ok_or(Fault::NoPrevious)?, Some(unserved));
        self.job = Some(Box::pin(install::save(disk, choice)));
        self.outcome = None;
        Ok(())
    }

    /// How many bytes of the firmware it takes now.
    pub(crate) fn room(&self) -> usize {
        self.awaited.min(PIECE - self.inbox.borrow().len())
    }

    pub(crate) fn take(&mut self, bytes: &[u8], now: Duration) {
        self.inbox.borrow_mut().extend_from_slice(bytes);
        (self.awaited, self.heard) = (self.awaited - bytes.len(), now);
    }

    /// The slot that the next boot tries, once.
    pub(crate) fn take_outcome(&mut self) -> Option<Result<Slot, Fault>> {
        self.outcome.take()
    }

    /// Takes the job's next step.
    #[cold]
    pub(crate) fn step(&mut self, now: Duration) {
        if self.room() == 0 {
            self.heard = now;
        } else if now >= self.heard + PATIENCE {
            log::warn!("firmware: the upgrade is given up, since its sender has gone");
            (self.job, self.awaited) = (None, 0);
        }
        self.disk.iter().for_each(|it| it.tend(now));
        let Some(Poll::Ready(outcome)) =
            self.job.as_mut().map(|it| drivers::poll_once(it.as_mut()))
        else {
            return;
        };
        (self.job, self.awaited) = (None, 0);
        self.choice = outcome.unwrap_or(self.choice);
        match outcome.map(|it| it.trial) {
            Ok(Some(slot)) => {
                log::info!("firmware: trying slot {} at the next boot", slot.name());
                (self.outcome, self.restart_at) = (Some(Ok(slot)), Some(now + RESTART_DELAY));
            }
            Ok(None) => {
                log::info!("firmware: kept slot {}", self.choice.kept.name());
                self.trial = None;
            }
            Err(fault) => {
                log::error!("firmware: {}", fault.cause_and_cure().0);
                self.outcome = Some(Err(fault));
            }
        }
    }

    /// Keeps a firmware that has served for a while. An error says why it has failed its trial.
    pub(crate) fn judge(&mut self, service: Service, now: Duration) -> Result<(), &'static str> {
        let Ok(disk) = &self.disk else {
            let why = "it cannot write its boot disk, which must be on NVMe or virtio; \
                       for any other, run `pollux image --upgrade DISK --no-trial`";
            return self.trial.as_ref().map_or(Ok(()), |_| Err(why));
        };
        disk.tend(now);
        let (Some(trial), Some(running), None) = (&mut self.trial, self.running, &self.job) else {
            return Ok(());
        };
        let lack = match service {
            _ if !trial.has_read_store => return Err("it cannot read what is saved"),
            _ if !service.is_reachable => Some("its network has not come up"),
            _ if self.choice.unserved.is_some_and(|it| service.unserved > it) => {
                Some("it serves fewer namespaces")
            }
            _ if self.choice.unserved.is_none() && service.serves_nothing => {
                Some("it serves none of its namespaces")
            }
            _ => None,
        };
        trial.serves_since = lack.is_none().then(|| trial.serves_since.unwrap_or(now));
        if now >= *trial.began.get_or_insert(now) + TRIAL_TIME {
            return Err(lack.unwrap_or("the boot disk has not saved the choice of it"));
        } else if trial
            .serves_since
            .is_some_and(|since| now >= since + PROBATION)
        {
            trial.serves_since = None;
            self.job = Some(Box::pin(install::save(
                disk.clone(),
                self.choice.keeping(running),
            )));
        }
        Ok(())
    }
}
