//! The reservation commands.
//!
//! A change is saved if the namespace is on a drive, then enforced, and its command completes once
//! no command that it shuts out can still touch the blocks.

mod pending;
mod saving;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use log::Level;

pub(super) use pending::Pending;

use super::events::Topic;
use super::record::Record;
use super::state::{Controller, ControllerKey};
use super::{Action, Handled, Outcome, Submission, Target};
use crate::reservation::{Change, HostIdentity, Kind, Notifications, Offer, Reservations};
use crate::wire::codes::nvm;
use crate::wire::{ConnectData, Status};
use crate::{Access, Namespace};
use pending::Request;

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
    // CPTPL changes nothing. Linux asks for persistence with every Register, on RAM too, and no
    // host may take it from another's fence on a drive. The report says which it is.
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

/// A command that has been executed, and whose effect may not be enforced yet.
pub(super) struct Applied {
    number: u64,
    request: Request,
    outcome: Result<Notifications, Status>,
}

impl Controller {
    fn acts_for(&self, host: &HostIdentity) -> bool {
        self.host.id == host.id && self.host.nqn == host.nqn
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
        let offer = self.ledger.offer(&namespace);
        if let (Offer::Nothing, Some(why)) = (offer, &self.ledger.keeping.obstacle) {
            let id = namespace.id;
            let line = format_args!("{controller}: namespace {id} offers no reservations: {why}");
            self.journal.write(self.now, Level::Warn, line);
            return Err(Status::INVALID_OPCODE);
        } else if self.ledger.is_lost(&namespace) {
            return Err(Status::INTERNAL_ERROR);
        } else if submission.command.opcode == nvm::RESERVATION_REPORT {
            let report = self.report(subsystem, &namespace, submission)?;
            return Ok(Some(Outcome::data(report)));
        }
        let (change, current_key) = parse(submission)?;
        let host = controller.host.identity();
        if host.id == [0; 16] {
            return Err(Status::HOST_ID_NOT_SET);
        } else if !self.pending.has_room_for(&host.nqn) {
            return Err(Status::NAMESPACE_NOT_READY);
        }
        let request = Request {
            queue: submission.queue,
            tag: submission.tag,
            controller: key,
            namespace: namespace.id,
            volume: namespace.volume,
            host,
            current_key,
            change,
        };
        let number = self.pending.add(request.clone());
        if offer == Offer::Persistent {
            self.pending.await_save(number);
        } else {
            let asker = (&request.host, current_key);
            let outcome = self.ledger.apply_volatile(namespace.volume, asker, change);
            self.conclude(alloc::vec![Applied {
                number,
                request,
                outcome
            }]);
        }
        Ok(None)
    }

    /// Enforces what the commands have changed, tells the other hosts, and starts to settle.
    fn conclude(&mut self, commands: Vec<Applied>) {
        let mut changed = BTreeMap::<u32, Notifications>::new();
        let mut settling = Vec::new();
        for Applied {
            number,
            request,
            outcome,
        } in commands
        {
            match outcome {
                Ok(told) => {
                    changed.entry(request.volume).or_default().extend(told);
                    settling.push((number, request.volume));
                }
                Err(status) => self.answer(number, status),
            }
        }
        for (volume, told) in changed {
            self.enforce(volume, &told);
        }
        for (number, volume) in settling {
            if self.pending.await_settle(number, volume) {
                (self.actions).push_back(Action::Settle(volume, volume.into()));
            }
        }
    }

    fn answer(&mut self, number: u64, status: Status) {
        if let Some(Request { queue, tag, .. }) = self.pending.remove(number) {
            (self.actions).push_back(Action::Respond(queue, tag, status.into()));
        }
    }

    /// Reports that an [`Action::Settle`] has ended.
    pub fn settled(&mut self, ticket: u64) {
        let volume = ticket as u32;
        let (completed, goes_on) = self.pending.settled(volume);
        for number in completed {
            self.answer(number, Status::SUCCESS);
        }
        if goes_on {
            self.actions.push_back(Action::Settle(volume, ticket));
        }
    }

    /// Gives new views to the hosts whose access to a volume has changed, and notifies hosts.
    fn enforce(&mut self, volume: u32, told: &Notifications) {
        let Some(&(subsystem, id)) = self.places.get(&volume) else {
            return;
        };
        let served = &self.subsystems[&subsystem];
        let (nqn, Some(&common)) = (&served.offer.nqn, Namespace::find(&served.view, id)) else {
            return;
        };
        if let Some(state) = self.ledger.of(volume) {
            let line = format_args!("namespace {id} of {nqn} is {state}");
            self.journal.write(self.now, Level::Info, line);
        }
        for key in self.controllers_of(subsystem) {
            let controller = &self.controllers[&key];
            let access = self.ledger.access(&common, &controller.host.identity());
            if (controller.namespace(id)).is_ok_and(|it| it.access != access) {
                self.refresh_view(key);
            }
            for (host, notification) in told {
                let controller = self.controller(key);
                if controller.acts_for(host) && controller.notifications.add(id, *notification) {
                    self.announce(key, Topic::Reservations);
                }
            }
        }
    }

    /// Notes where each volume is served, once the subsystems have followed a new catalog.
    pub(super) fn place_reservations(&mut self) {
        self.places.clear();
        for (&subsystem, served) in &self.subsystems {
            for namespace in &*served.view {
                (self.places).insert(namespace.volume, (subsystem, namespace.id));
                if !namespace.shared {
                    self.ledger.forget_ended_of(namespace);
                }
            }
        }
    }

    fn controllers_of(&self, subsystem: usize) -> Vec<ControllerKey> {
        self.controllers_in(Some(subsystem), |it| it.is_trusted)
    }

    fn report(
        &self,
        subsystem: usize,
        namespace: &Namespace,
        submission: &Submission,
    ) -> Result<Vec<u8>, Status> {
        let command = &submission.command;
        if (u64::from(command.dword::<10>()) + 1) * 4 != submission.length.into() {
            return Err(Status::SGL_LENGTH);
        } else if command.dword::<11>() & EXTENDED_REPORT == 0 {
            return Err(Status::HOST_ID_FORMAT);
        }
        let unused = Reservations::default();
        let reservations = self.ledger.of(namespace.volume).unwrap_or(&unused);
        let persists = self.ledger.offer(namespace) == Offer::Persistent;
        let mut report = Record::new(REPORT_RECORD)
            .u32(0, reservations.generation()) // GEN
            .u8(4, reservations.kind().map_or(0, Kind::number)) // RTYPE
            .u16(5, reservations.registrants().len() as u16) // REGCTL
            .u8(9, persists.into()) // PTPLS
            .finish();
        // In reverse, so that each host is left with its first controller.
        let controllers = self.controllers_of(subsystem).into_iter().rev();
        let controllers: BTreeMap<_, _> = controllers
            .map(|key| (&self.controllers[&key].host, key.id))
            .map(|(host, id)| ((host.id, &host.nqn), id))
            .collect();
        for registrant in reservations.registrants() {
            let controller = controllers.get(&(registrant.host.id, &registrant.host.nqn));
            let entry = Record::new(REPORT_RECORD)
                .u16(0, *controller.unwrap_or(&ConnectData::ANY_CONTROLLER))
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
