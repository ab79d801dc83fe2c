//! The outcome of a command that is still under way.

use super::Answer;
use crate::{Error, Result};
use alloc::{boxed::Box, sync::Arc};
use core::fmt;
use spin::Mutex;

/// Where a command's outcome is left.
#[derive(Clone, Default)]
pub(crate) struct Reply(Arc<Mutex<Option<Result<Answer>>>>);

impl Reply {
    /// The first outcome stands.
    pub fn send(&self, outcome: Result<Answer>) {
        self.0.lock().get_or_insert(outcome);
    }

    pub fn get(&self) -> Option<Result<Answer>> {
        *self.0.lock()
    }
}

type Finish<T> = Box<dyn FnOnce(Answer) -> Result<T> + Send>;

/// An operation that [`Device::step`](crate::Device::step) is carrying out.
///
/// It always ends, at worst with [`Error::Timeout`]. Dropping it does not stop the operation, but
/// whatever the operation creates is destroyed again.
///
/// ```
/// # use erdma::{CqOptions, Device, Machine};
/// # fn example(device: &mut Device<impl Machine>) -> erdma::Result<()> {
/// let mut pending = device.create_cq(CqOptions::new(256));
/// let cq = loop {
///     device.step();
///     if let Some(outcome) = pending.poll() {
///         break outcome?;
///     }
///     // Other work goes here.
/// };
/// # Ok(()) }
/// ```
#[must_use = "poll it, or pass it to `Device::wait`, to learn the outcome"]
pub struct Pending<T> {
    reply: Reply,
    finish: Option<Finish<T>>,
}

impl<T> Pending<T> {
    pub(crate) fn new(finish: impl FnOnce(Answer) -> Result<T> + Send + 'static) -> (Self, Reply) {
        let reply = Reply::default();
        let pending = Self {
            reply: reply.clone(),
            finish: Some(Box::new(finish)),
        };
        (pending, reply)
    }

    /// Runs `start`, and reports its failure through the same path as the adapter's.
    pub(crate) fn start(start: impl FnOnce() -> Result<Self>) -> Self {
        start().unwrap_or_else(|error| {
            let (pending, reply) = Self::new(move |_| Err(error));
            reply.send(Err(error));
            pending
        })
    }

    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U + Send + 'static) -> Pending<U>
    where
        T: 'static,
    {
        let then = |finish: Finish<T>| Box::new(|answer| finish(answer).map(change)) as Finish<U>;
        Pending {
            reply: self.reply,
            finish: self.finish.map(then),
        }
    }

    /// The outcome, or `None` while there is none yet. Once it has been taken, further calls
    /// give [`Error::Gone`].
    pub fn poll(&mut self) -> Option<Result<T>> {
        let outcome = self.reply.get()?;
        let finish = self.finish.take().ok_or(Error::Gone);
        Some(finish.and_then(|finish| finish(outcome?)))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
