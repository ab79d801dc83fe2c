//! Authentication Send and Receive, and the arithmetic that they wait for.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::net::Ipv4Addr;
use core::time::Duration;

use log::Level;

use super::controller::ControllerKey;
use super::{Action, Handled, Outcome, QueueId, Submission, Target};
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

/// Addresses take turns, so that one with many connections holds up only itself.
#[derive(Default)]
pub(super) struct Backlog(VecDeque<(Ipv4Addr, VecDeque<Waiter>)>);

impl Backlog {
    fn push(&mut self, address: Ipv4Addr, waiter: Waiter) {
        match self.0.iter_mut().find(|(it, _)| *it == address) {
            Some((_, waiters)) => waiters.push_back(waiter),
            None => self.0.push_back((address, [waiter].into())),
        }
    }

    fn next_turn(&mut self) -> Option<Waiter> {
        self.0.rotate_left(self.0.len().min(1));
        self.0.front()?.1.front().copied()
    }

    pub fn remove(&mut self, queue: QueueId) {
        self.0.retain_mut(|(_, waiters)| {
            waiters.retain(|waiter| waiter.queue != queue);
            !waiters.is_empty()
        });
    }
}

impl Target {
    fn check_authentication_command(
        &self,
        key: ControllerKey,
        submission: &Submission,
    ) -> Result<(), Status> {
        let (command, queue) = (&submission.command, &self.queues[&submission.queue]);
        if self.controllers[&key].key.is_none() {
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
        self.backlog.push(self.queues[&id].plan.peer, waiter);
        Ok(None)
    }

    fn parties(&self, key: ControllerKey) -> Option<Parties> {
        let host = self.catalog.known_host(&self.controllers[&key].host.nqn)?;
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
                queue.authentication = None;
                self.trust(id, key);
            }
            // A queue that was trusted stays so until it closes: its host takes a lost connection
            // for a failed path, but would take refused commands for a failed disk.
            Some(Err(refusal)) => {
                queue.deadline = Some(now + FAREWELL);
                let controller = &self.controllers[&key];
                let line = format_args!("{controller}: authentication failed: {refusal}");
                self.journal.write(now, Level::Warn, line);
            }
        }
        true
    }

    /// Does a bounded slice of slow arithmetic. Returns whether there was any.
    #[inline]
    pub fn work(&mut self) -> bool {
        let has_work = !self.backlog.0.is_empty();
        if has_work {
            self.compute();
        }
        has_work
    }

    #[cold]
    fn compute(&mut self) {
        let Some(waiter) = self.backlog.next_turn() else {
            return;
        };
        if let Some(exchange) = &mut self.queue(waiter.queue).authentication {
            exchange.work();
        }
        if self.follow_exchange(waiter.queue, waiter.controller) {
            self.backlog.remove(waiter.queue);
            let answer = Action::Respond(waiter.queue, waiter.tag, Outcome::result(0));
            self.actions.push_back(answer);
        }
    }
}
