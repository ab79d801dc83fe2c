//! Authentication Send and Receive, and the arithmetic that they wait for
//! (NVMe over Fabrics 1.1, sections 3.1 and 3.2).

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use core::time::Duration;

use log::Level;

use super::state::{Controller, ControllerKey};
use super::{Action, Handled, Outcome, QueueId, Submission, Target};
use crate::Origin;
use crate::auth::{Exchange, Parties};
use crate::wire::Status;

/// The security protocol and its two specific bytes.
const NVME_AUTHENTICATION: u32 = 0xe9_01_01;
/// How long a connection outlives a failure, so that its host can fetch the reason.
const FAREWELL: Duration = Duration::from_secs(5);

/// A Send that is answered when its exchange has done its arithmetic.
#[derive(Clone, Copy)]
struct Waiter {
    queue: QueueId,
    tag: u16,
    controller: ControllerKey,
}

/// Addresses take turns, so that one with many connections holds up only itself. Of an address's
/// connections the oldest goes first, so that some finish however many come.
#[derive(Default)]
pub(super) struct Backlog {
    /// By address, and by the connection's number.
    waiters: BTreeMap<(Origin, u64), Waiter>,
    last_served: Option<Origin>,
}

impl Backlog {
    fn next_turn(&mut self) -> Option<((Origin, u64), Waiter)> {
        let later = (self.last_served).and_then(|it| self.waiters.range((it, u64::MAX)..).next());
        let (&place, &waiter) = later.or(self.waiters.first_key_value())?;
        self.last_served = Some(place.0);
        Some((place, waiter))
    }

    pub fn remove(&mut self, address: Origin, number: u64) {
        self.waiters.remove(&(address, number));
    }
}

impl Target {
    fn check_authentication_command(
        &self,
        key: ControllerKey,
        submission: &Submission,
    ) -> Result<(), Status> {
        let (command, queue) = (&submission.command, &self.queues[&submission.queue]);
        if !self.controllers[&key].must_authenticate {
            Err(Status::INVALID_OPCODE)
        } else if command.dword::<10>() >> 8 != NVME_AUTHENTICATION || command.dword::<11>() == 0 {
            Err(Status::INVALID_FIELD)
        } else if command.dword::<11>() != submission.length {
            Err(Status::SGL_LENGTH)
        } else if (queue.authentication.as_ref()).is_some_and(|it| it.is_computing()) {
            Err(Status::SEQUENCE_ERROR)
        } else {
            Ok(())
        }
    }

    /// Authentication Send.
    pub(super) fn take_message(&mut self, key: ControllerKey, submission: &Submission) -> Handled {
        self.check_authentication_command(key, submission)?;
        let (id, message) = (submission.queue, &submission.data);
        if message.len() != submission.length as usize {
            return Err(Status::SGL_LENGTH);
        }
        match &mut self.queue(id).authentication {
            // A connection gets no second try.
            Some(failed) if failed.verdict().is_some() => return Ok(Some(Outcome::result(0))),
            Some(exchange) if !Exchange::is_started_by(message) => exchange.take(message),
            _ => {
                let parties = self.parties(key).ok_or(Status::INVALID_OPCODE)?;
                let exchange = Exchange::start(parties, message, self.random);
                self.queue(id).authentication = Some(Box::new(exchange));
            }
        }
        if self.follow_exchange(id, key) {
            return Ok(Some(Outcome::result(0)));
        }
        let waiter = Waiter {
            queue: id,
            tag: submission.tag,
            controller: key,
        };
        let queue = &self.queues[&id];
        (self.backlog.waiters).insert((queue.plan.origin(), queue.number), waiter);
        Ok(None)
    }

    fn parties(&self, key: ControllerKey) -> Option<Parties> {
        let host = self.catalog.chap_host(&self.controllers[&key].host.nqn)?;
        Some(Parties {
            host: host.clone(),
            subsystem_nqn: self.subsystems[&key.subsystem?].offer.nqn.clone(),
        })
    }

    /// Authentication Receive.
    pub(super) fn give_message(&mut self, key: ControllerKey, submission: &Submission) -> Handled {
        self.check_authentication_command(key, submission)?;
        let (id, room) = (submission.queue, submission.length as usize);
        let exchange = (self.queue(id).authentication.as_mut()).ok_or(Status::SEQUENCE_ERROR)?;
        let had_failed = exchange.verdict().is_some();
        let message = exchange.fetch(room).ok_or(Status::INVALID_FIELD)?;
        if !had_failed {
            self.follow_exchange(id, key);
        }
        Ok(Some(Outcome::data(message)))
    }

    /// Acts on the step that a queue's exchange has taken. Returns false while it is computing.
    fn follow_exchange(&mut self, id: QueueId, key: ControllerKey) -> bool {
        let now = self.now;
        let queue = self.queue(id);
        let Some(exchange) = &queue.authentication else {
            return true;
        };
        match exchange.verdict() {
            None => return !exchange.is_computing(),
            Some(Ok(())) => {
                queue.proven_key = queue.authentication.take().and_then(|it| it.proven_key);
                // The key may have been removed since the exchange began.
                match self.has_lost_its_key(id, &self.controllers[&key]) {
                    true => self.close_queue(id),
                    false => self.trust(id, key),
                }
            }
            // A queue that was trusted stays so until it closes: its host takes a lost connection
            // for a failed path, but would take refused commands for a failed disk.
            Some(Err(refusal)) => {
                self.deadlines.set(id, now + FAREWELL);
                let controller = &self.controllers[&key];
                self.totals
                    .claimed(&controller.host.nqn)
                    .failed_authentications += 1;
                let line = format_args!("{controller}: authentication failed: {refusal}");
                self.stranger_journal.write(now, Level::Warn, line);
            }
        }
        true
    }

    /// Whether the queue's host still needs a key, and no longer has the one that it used there.
    pub(super) fn has_lost_its_key(&self, id: QueueId, controller: &Controller) -> bool {
        let known = self.catalog.chap_host(&controller.host.nqn);
        let proven = self.queues[&id].proven_key.as_ref();
        known
            .zip(proven)
            .is_some_and(|(it, key)| !it.keys.contains(key))
    }

    /// Does a bounded slice of slow arithmetic. Returns whether there was any.
    #[inline]
    pub fn work(&mut self) -> bool {
        let has_work = !self.backlog.waiters.is_empty();
        if has_work {
            self.compute();
        }
        has_work
    }

    #[cold]
    fn compute(&mut self) {
        let Some(((address, number), waiter)) = self.backlog.next_turn() else {
            return;
        };
        self.touch(waiter.queue);
        if let Some(exchange) = &mut self.queue(waiter.queue).authentication {
            exchange.work();
        }
        if self.follow_exchange(waiter.queue, waiter.controller) {
            self.backlog.remove(address, number);
            let answer = Action::Respond(waiter.queue, waiter.tag, Outcome::result(0));
            self.actions.push_back(answer);
        }
    }
}
