//! The reservation commands.

use alloc::vec::Vec;
use core::mem;

use log::Level;

use super::controller::{Controller, ControllerKey};
use super::events::Topic;
use super::record::Record;
use super::{Action, Handled, Outcome, Submission, Target};
use crate::reservation::{Change, HostIdentity, Kind, Notifications, Reservations};
use crate::wire::codes::nvm;
use crate::wire::{ConnectData, Status};
use crate::{Access, Namespace};

const MAX_REGISTRANTS_PER_NAMESPACE: usize = 128;
/// Registrations outlive their controllers, so they need a limit of their own.
const MAX_REGISTRANTS: usize = 16_384;

const IGNORE_KEY: u32 = 1 << 3;
const EXTENDED_REPORT: u32 = 1;
/// The size of a report's header, and of each entry.
const REPORT_RECORD: usize = 64;

/// The change that a command asks for, and the key that it gives as its host's current one.
fn parse(submission: &Submission) -> Result<(Change, Option<u64>), Status> {
    let (opcode, control) = (submission.command.opcode, submission.command.dword::<10>());
    let (current_key, other_key) = match submission.data.as_chunks() {
        (&[current], []) if opcode == nvm::RESERVATION_RELEASE => (current, [0; 8]),
        // Linux sends both fields with every command.
        (&[current, other], []) => (current, other),
        _ => return Err(Status::SGL_LENGTH),
    };
    let (new_key, ignores_key) = (u64::from_le_bytes(other_key), control & IGNORE_KEY != 0);
    let kind = Kind::new((control >> 8) as u8);
    // Linux asks for persistence with every Register, so refusing that would refuse Linux. The
    // report says that there is none.
    let change = match (opcode, control & 7) {
        (nvm::RESERVATION_REGISTER, _) if control >> 30 == 1 => return Err(Status::INVALID_FIELD),
        (nvm::RESERVATION_REGISTER, 0) => Change::Register { new_key },
        (nvm::RESERVATION_REGISTER, 1) => Change::Unregister,
        (nvm::RESERVATION_REGISTER, 2) => Change::Replace { new_key },
        _ if ignores_key => return Err(Status::INVALID_FIELD),
        (nvm::RESERVATION_ACQUIRE, 0) => Change::Acquire(kind?),
        // Any preemption ends the commands that it shuts out, so aborting adds nothing.
        (nvm::RESERVATION_ACQUIRE, 1 | 2) => Change::Preempt {
            kind: kind?,
            victim_key: new_key,
        },
        (nvm::RESERVATION_RELEASE, 0) => Change::Release(kind?),
        (nvm::RESERVATION_RELEASE, 1) => Change::Clear,
        _ => return Err(Status::INVALID_FIELD),
    };
    let current_key = (!ignores_key).then_some(u64::from_le_bytes(current_key));
    Ok((change, current_key))
}

impl Controller {
    fn serves(&self, subsystem: usize, host: &HostIdentity) -> bool {
        let is_same_host = self.host.id == host.id && self.host.nqn == host.nqn;
        self.subsystem == Some(subsystem) && self.is_trusted && is_same_host
    }
}

impl Target {
    pub(super) fn reservation_command(
        &mut self,
        key: ControllerKey,
        submission: &Submission,
    ) -> Handled {
        let is_offered = |subsystem: &usize| !self.subsystems[subsystem].offer.shared;
        let subsystem = key
            .subsystem
            .filter(is_offered)
            .ok_or(Status::INVALID_OPCODE)?;
        let controller = &self.controllers[&key];
        let namespace = *controller.namespace(submission.command.namespace.get())?;
        namespace.access.allows(Access::Reserved)?;
        if submission.command.opcode == nvm::RESERVATION_REPORT {
            let report = self.report(subsystem, namespace.id, submission)?;
            return Ok(Some(Outcome::data(report)));
        }
        let (change, current_key) = parse(submission)?;
        let host = controller.host.identity();
        if host.id == [0; 16] {
            return Err(Status::HOST_ID_NOT_SET);
        }
        let all = self
            .subsystems
            .values()
            .flat_map(|it| it.reservations.values());
        let in_all: usize = all.map(|it| it.registrants().len()).sum();
        let reservations = (self.served(subsystem).reservations.entry(namespace.id)).or_default();
        let has_room = in_all < MAX_REGISTRANTS
            && reservations.registrants().len() < MAX_REGISTRANTS_PER_NAMESPACE;
        let told = reservations.apply((&host, current_key), change, has_room)?;
        self.enforce(subsystem, namespace.id);
        self.notify(subsystem, namespace.id, told);
        self.last_ticket += 1;
        (self.settling).insert(self.last_ticket, (submission.queue, submission.tag));
        (self.actions).push_back(Action::Settle(namespace.volume, self.last_ticket));
        Ok(None)
    }

    /// Reports that an [`Action::Settle`] has ended.
    pub fn settled(&mut self, ticket: u64) {
        if let Some((queue, tag)) = self.settling.remove(&ticket) {
            (self.actions).push_back(Action::Respond(queue, tag, Outcome::result(0)));
        }
    }

    /// Gives new views to the hosts whose access to a namespace has changed.
    fn enforce(&mut self, subsystem: usize, id: u32) {
        let served = &self.subsystems[&subsystem];
        let Some(common) = Namespace::find(&served.view, id) else {
            return;
        };
        let is_outdated = |controller: &Controller| {
            (controller.namespace(id))
                .is_ok_and(|it| it.access != served.access(common, &controller.host.identity()))
        };
        for key in self.controllers_where(|it| it.subsystem == Some(subsystem) && is_outdated(it)) {
            self.refresh_view(key);
        }
    }

    fn notify(&mut self, subsystem: usize, namespace: u32, told: Notifications) {
        for (host, notification) in told {
            for key in self.controllers_where(|it| it.serves(subsystem, &host)) {
                if (self.controller(key).notifications).add(namespace, notification) {
                    self.announce(key, Topic::Reservations);
                }
            }
        }
    }

    /// For a subsystem that has become shared. Its hosts hear of it as a change of the namespaces.
    pub(super) fn drop_reservations(&mut self, subsystem: usize) {
        let dropped = mem::take(&mut self.served(subsystem).reservations);
        if dropped.values().any(|it| !it.registrants().is_empty()) {
            let nqn = &self.subsystems[&subsystem].offer.nqn;
            let line = format_args!("{nqn} is now shared, so its reservations have ended");
            self.journal.write(self.now, Level::Warn, line);
        }
    }

    fn report(
        &self,
        subsystem: usize,
        id: u32,
        submission: &Submission,
    ) -> Result<Vec<u8>, Status> {
        let command = &submission.command;
        if (u64::from(command.dword::<10>()) + 1) * 4 != submission.length.into() {
            return Err(Status::SGL_LENGTH);
        } else if command.dword::<11>() & EXTENDED_REPORT == 0 {
            return Err(Status::HOST_ID_FORMAT);
        }
        let unused = Reservations::default();
        let reservations = (self.subsystems[&subsystem].reservations.get(&id)).unwrap_or(&unused);
        let mut report = Record::new(REPORT_RECORD)
            .u32(0, reservations.generation())
            .u8(4, reservations.kind().map_or(0, Kind::number))
            .u16(5, reservations.registrants().len() as u16)
            .finish();
        for registrant in reservations.registrants() {
            let controllers = self.controllers_where(|it| it.serves(subsystem, &registrant.host));
            let entry = Record::new(REPORT_RECORD)
                .u16(
                    0,
                    controllers
                        .first()
                        .map_or(ConnectData::ANY_CONTROLLER, |key| key.id),
                )
                .u8(2, reservations.is_held_by(&registrant.host).into())
                .u64(8, registrant.key)
                .bytes(16, &registrant.host.id)
                .finish();
            report.extend(entry);
        }
        report.truncate(submission.length as usize);
        Ok(report)
    }
}
