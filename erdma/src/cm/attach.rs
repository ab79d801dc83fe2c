//! Readies a manager for a device.

use super::Manager;
use super::roce::NewAttachment;
use crate::{Device, Error, Machine, Mode, Result};
use alloc::boxed::Box;
use core::fmt;

const MODE_CHANGED: Error = Error::Invalid("the device's mode has changed: use a new manager");

/// [`Manager::attach`] without blocking.
///
/// ```
/// # use erdma::cm::{Attaching, Manager};
/// # fn example(device: &mut erdma::Device<impl erdma::Machine>, manager: &mut Manager) -> erdma::Result<()> {
/// let mut attaching = Attaching::new();
/// while attaching.poll(manager, device).transpose()?.is_none() {
///     device.step();
///     // Other work goes here.
/// }
/// # Ok(()) }
/// ```
#[must_use = "nothing happens unless it is polled"]
pub struct Attaching<M>(Option<Box<NewAttachment<M>>>);

impl<M: Machine> Attaching<M> {
    /// One that has not begun.
    pub const fn new() -> Self {
        Self(None)
    }

    /// Goes on as far as it can without waiting for the adapter. Gives the outcome, or `None`
    /// while there is none yet. Step the device between calls.
    pub fn poll(&mut self, manager: &mut Manager, device: &Device<M>) -> Option<Result<()>> {
        let outcome = self.advance(manager, device).transpose();
        outcome.inspect(|_| self.0 = None)
    }

    fn advance(&mut self, manager: &mut Manager, device: &Device<M>) -> Result<Option<()>> {
        match (device.info().mode, &manager.attachment) {
            (Mode::Iwarp, None) => return Ok(Some(())),
            (Mode::RoceV2, _) if manager.links.is_empty() => {}
            _ => return Err(MODE_CHANGED),
        }
        let new = match &mut self.0 {
            Some(new) => new,
            None => self.0.insert(Box::new(NewAttachment::start(device)?)),
        };
        Ok(new.advance(device)?.map(|attachment| {
            manager.attachment = Some(Box::new(attachment));
            manager.table.reattach(device.info().mac);
        }))
    }
}

impl<M: Machine> Default for Attaching<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M> fmt::Debug for Attaching<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attaching").finish_non_exhaustive()
    }
}

impl Manager {
    /// Readies the manager for `device`, in whichever mode that is. Call it each time that the
    /// device has been opened. It blocks as [`Device::wait`] does, and [`Attaching`] does not.
    ///
    /// In iWARP mode it does nothing. In RoCEv2 mode the manager takes the general services QP and
    /// the GID table, and the caller has three more duties: to poll when
    /// [`has_messages`](Self::has_messages), to pass the device's events to
    /// [`notice`](Self::notice), and to reopen the device after a [`failure`](Self::failure).
    pub fn attach<M: Machine>(&mut self, device: &mut Device<M>) -> Result<()> {
        let mut attaching = Attaching::new();
        loop {
            if let Some(outcome) = attaching.poll(self, device) {
                return outcome;
            }
            device.step();
        }
    }
}
