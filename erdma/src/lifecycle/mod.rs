//! How objects come and go on the adapter, from any core, without anything being freed early.
//!
//! Every command is a [`Job`] in one queue, which [`Device::step`](crate::Device::step) feeds to
//! the adapter. A job holds whatever the adapter may touch until the adapter has answered.

mod command;
mod numbers;
mod object;
mod pending;

pub(crate) use command::{Answer, Command};
pub(crate) use numbers::{Number, Numbers};
pub use object::Resource;
pub(crate) use object::{Object, Sealed};
pub use pending::Pending;
pub(crate) use pending::Reply;

use crate::memory::record::Records;
use crate::{Error, Result};
use alloc::{boxed::Box, collections::VecDeque};
use core::mem;
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;
use spin::Mutex;

/// Anything that is held only so that it is not dropped yet.
pub(crate) type Held = Box<dyn Send + Sync>;

/// When a job may be sent. The jobs behind it wait too, since commands must keep their order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Due {
    Now,
    /// The core that submitted it has no clock, so the delay starts when the device sees it.
    AfterDelay,
    At(Duration),
}

/// A command, and what hangs on its outcome.
pub(crate) struct Job {
    pub command: Command,
    held: Held,
    /// Whether the adapter goes on using `held` unless the command succeeds.
    destroys: bool,
    due: Due,
    done: Box<dyn FnOnce(Result<Answer>) + Send>,
}

impl Job {
    pub fn new(
        command: Command,
        held: impl Send + Sync + 'static,
        done: impl FnOnce(Result<Answer>) + Send + 'static,
    ) -> Self {
        Self {
            command,
            held: Box::new(held),
            destroys: false,
            due: Due::Now,
            done: Box::new(done),
        }
    }

    /// Makes the job wait for the delay that [`Context::next_due_job`] is given.
    pub fn delayed(self) -> Self {
        let due = Due::AfterDelay;
        Self { due, ..self }
    }

    /// Ends a job that was answered or never sent. Returns what must wait for a reset.
    #[must_use]
    pub fn finish(self, outcome: Result<Answer>) -> Option<Held> {
        let in_use = (self.destroys && outcome.is_err()).then_some(self.held);
        (self.done)(outcome);
        in_use
    }

    /// Ends a job that the adapter may still be working on. Returns what must wait for a reset.
    #[must_use]
    pub fn abandon(self, error: Error) -> Held {
        (self.done)(Err(error));
        self.held
    }

    /// Ends a job whose device is closed.
    pub fn cancel(self, ending: Ending) {
        let outcome = match ending {
            Ending::Reset if self.destroys => Ok(Answer::default()),
            _ => Err(Error::Gone),
        };
        mem::forget(self.finish(outcome));
    }
}

/// How a device was closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The adapter has let go of everything.
    Reset,
    /// The reset failed, so what the adapter knew of can never be freed.
    Lost,
}

#[derive(Default)]
struct Backlog {
    jobs: VecDeque<Job>,
    ending: Option<Ending>,
}

/// What a device shares with its objects.
#[derive(Default)]
pub(crate) struct Context {
    backlog: Mutex<Backlog>,
    /// Whether the backlog has a job, so that a polling loop need not take the lock to see.
    has_jobs: AtomicBool,
    closed: AtomicBool,
    pub records: Records,
}

impl Context {
    #[inline]
    pub fn is_open(&self) -> bool {
        !self.closed.load(Ordering::Relaxed)
    }

    pub fn submit(&self, job: Job) {
        let mut backlog = self.backlog.lock();
        let Some(ending) = backlog.ending else {
            self.has_jobs.store(true, Ordering::Release);
            return backlog.jobs.push_back(job);
        };
        // Ending a job can drop objects, which submit jobs of their own.
        drop(backlog);
        job.cancel(ending);
    }

    /// Submits a command whose answer `finish` turns into a value.
    pub fn request<T>(
        &self,
        command: Command,
        held: impl Send + Sync + 'static,
        finish: impl FnOnce(Answer) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (pending, reply) = Pending::new(finish);
        self.submit(Job::new(command, held, move |outcome| reply.send(outcome)));
        pending
    }

    pub fn next_job(&self) -> Option<Job> {
        self.next_due_job(Duration::ZERO, &|| Duration::MAX)
    }

    /// The next job, unless it is [`delayed`](Job::delayed) and `delay` has yet to pass.
    pub fn next_due_job(&self, delay: Duration, clock: &dyn Fn() -> Duration) -> Option<Job> {
        let mut backlog = self.has_jobs().then(|| self.backlog.lock())?;
        if !delay.is_zero() && backlog.jobs.front()?.due != Due::Now {
            let now = clock();
            // All wait at once, or a thousand QPs that stop together would take a thousand delays.
            if backlog.jobs[0].due == Due::AfterDelay {
                let delayed = backlog
                    .jobs
                    .iter_mut()
                    .filter(|it| it.due == Due::AfterDelay);
                delayed.for_each(|job| job.due = Due::At(now.saturating_add(delay)));
            }
            if matches!(backlog.jobs[0].due, Due::At(time) if now < time) {
                return None;
            }
        }
        let job = backlog.jobs.pop_front();
        (self.has_jobs).store(!backlog.jobs.is_empty(), Ordering::Release);
        job
    }

    pub fn has_jobs(&self) -> bool {
        self.has_jobs.load(Ordering::Acquire)
    }

    /// Silences every doorbell, ahead of a reset.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
    }

    /// Cancels all jobs, now and from now on.
    pub fn end(&self, ending: Ending) {
        self.backlog.lock().ending = Some(ending);
        while let Some(job) = self.next_job() {
            job.cancel(ending);
        }
    }
}
