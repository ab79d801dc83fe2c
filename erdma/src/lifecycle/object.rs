//! An object on the adapter, destroyed when the last thing that needs it is dropped.

use super::{Answer, Command, Context, Held, Job, Pending, Reply};
use crate::Result;
use alloc::vec::{self, Vec};
use alloc::{boxed::Box, sync::Arc};
use core::sync::atomic::{AtomicBool, Ordering};
use spin::Mutex;

/// A QP, CQ, region or address handle: what [`Device::destroy`](crate::Device::destroy) takes.
pub trait Resource: Sealed {}

/// Keeps [`Resource`] to this crate's types.
pub trait Sealed {
    /// The adapter's side of the resource.
    fn object(&self) -> &Object;
}

/// The adapter's side of a resource.
///
/// It holds the pages, numbers and other objects that the adapter needs for it, and that puts
/// destruction in dependency order.
pub struct Object {
    pub(crate) context: Arc<Context>,
    destroy: Command,
    held: Option<Held>,
    exists: AtomicBool,
    watcher: Mutex<Option<Reply>>,
}

impl Object {
    pub(crate) fn new(
        context: &Arc<Context>,
        destroy: Command,
        held: impl Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            destroy,
            held: Some(Box::new(held)),
            exists: AtomicBool::new(false),
            watcher: Mutex::new(None),
        })
    }

    /// One that the adapter has already, and that needs nothing.
    pub(crate) fn existing(context: &Arc<Context>, destroy: Command) -> Arc<Self> {
        let object = Self::new(context, destroy, ());
        object.exists.store(true, Ordering::Release);
        object
    }

    /// Creates the object on the adapter. `finish` wraps it for the caller.
    pub(crate) fn create<T>(
        self: Arc<Self>,
        command: Command,
        finish: impl FnOnce(Arc<Self>, Answer) -> T + Send + 'static,
    ) -> Pending<T> {
        self.create_then(command, Vec::new(), finish)
    }

    /// The same, with more commands that must succeed before the caller gets the object.
    pub(crate) fn create_then<T>(
        self: Arc<Self>,
        command: Command,
        more: Vec<Command>,
        finish: impl FnOnce(Arc<Self>, Answer) -> T + Send + 'static,
    ) -> Pending<T> {
        let (for_caller, for_job) = (self.clone(), self.clone());
        let (pending, reply) = Pending::new(|answer| Ok(finish(for_caller, answer)));
        let job = Job::new(command, self.clone(), move |outcome| {
            for_job.exists.store(outcome.is_ok(), Ordering::Release);
            match outcome {
                Ok(answer) => {
                    let done = move |last: Result<()>| reply.send(last.map(|()| answer));
                    for_job.run_in_turn(more.into_iter(), done);
                }
                Err(_) => reply.send(outcome),
            }
        });
        self.context.submit(job);
        pending
    }

    /// Sends each command once the one before it has succeeded.
    pub(crate) fn run_in_turn(
        self: Arc<Self>,
        mut commands: vec::IntoIter<Command>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let Some(command) = commands.next() else {
            return done(Ok(()));
        };
        let (context, held) = (self.context.clone(), self.clone());
        context.submit(Job::new(command, held, move |outcome| match outcome {
            Ok(_) => self.run_in_turn(commands, done),
            Err(error) => done(Err(error)),
        }));
    }

    /// Sends the outcome of the eventual destroy command to `reply`.
    pub(crate) fn watch(&self, reply: Reply) {
        *self.watcher.lock() = Some(reply);
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if !*self.exists.get_mut() {
            return;
        }
        let watcher = self.watcher.get_mut().take();
        let job = Job::new(self.destroy, self.held.take(), |outcome| {
            if let Some(watcher) = watcher {
                watcher.send(outcome);
            }
        });
        self.context.submit(Job {
            destroys: true,
            ..job
        });
    }
}
