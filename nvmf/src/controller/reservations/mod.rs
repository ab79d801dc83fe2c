//! The reservation commands.
//!
//! Changes are made in batches. A change is saved if the namespace is on a drive, then enforced, and
//! its command completes once no command that it shuts out can still touch the blocks.

mod pending;
mod saving;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use log::Level;

pub(super) use pending::Pending;

use super::events::Topic;
use super::record::Record;
use super::state::ControllerKey;
use super::{Action, Handled, Outcome, Submission, Target};
use crate::reservation::{
    Asker, Change, Effect, HostIdentity, Kind, Notification, Notifications, Offer, Reservations,
};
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
    outcome: Result<Effect, Status>,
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
        let number = self.pending.add(request);
        match offer {
            Offer::Persistent => self.pending.await_save(number),
            _ => self.pending.await_batch(number),
        }
        Ok(None)
    }

    #[cold]
    pub(super) fn execute_volatile_batch(&mut self) {
        let batch = self.execute_batch(Offer::Volatile);
        let volumes = Vec::from_iter(batch.iter().map(|it| it.request.volume));
        self.conclude(batch);
        self.pending.hold_batch_for(volumes);
    }

    /// Executes the next commands for RAM, or those for drives on the draft.
    fn execute_batch(&mut self, offer: Offer) -> Vec<Applied> {
        let mut batch = Vec::new();
        for (number, request) in self.pending.take_batch(offer) {
            let subsystem = match self.check_again(&request, offer) {
                Ok(subsystem) => &self.subsystems[&subsystem].offer,
                Err(status) => {
                    self.answer(number, status);
                    continue;
                }
            };
            let asker = Asker {
                host: &request.host,
                current_key: request.current_key,
                subsystem,
            };
            let outcome = match offer {
                Offer::Persistent => {
                    (self.ledger).apply_to_draft(request.volume, asker, request.change)
                }
                _ => (self.ledger).apply_volatile(request.volume, asker, request.change),
            };
            batch.push(Applied {
                number,
                request,
                outcome,
            });
        }
        batch
    }

    /// The catalog may have changed while the command waited. Gives its subsystem.
    fn check_again(&self, request: &Request, offer: Offer) -> Result<usize, Status> {
        let namespace = self.controllers[&request.controller].namespace(request.namespace)?;
        namespace.access.allows(Access::Reserved)?;
        let is_same = namespace.volume == request.volume && self.ledger.offer(namespace) == offer;
        (request.controller.subsystem.filter(|_| is_same)).ok_or(Status::INVALID_NAMESPACE)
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
                Ok(effect) => {
                    if let Some(told) = effect {
                        changed.entry(request.volume).or_default().extend(told);
                    }
                    // Even without an effect, it may repeat a command that has yet to settle.
                    settling.push((number, request.volume));
                }
                Err(status) => self.answer(number, status),
            }
        }
        self.enforce(changed);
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

    /// Gives one new view to each controller whose access has changed, and notifies hosts.
    fn enforce(&mut self, changed: BTreeMap<u32, Notifications>) {
        let mut by_subsystem = BTreeMap::<usize, Vec<Namespace>>::new();
        for (volume, told) in changed {
            let Some(&(subsystem, id)) = self.places.get(&volume) else {
                continue;
            };
            let served = &self.subsystems[&subsystem];
            let namespaces = by_subsystem.entry(subsystem).or_default();
            namespaces.extend(Namespace::find(&served.view, id));
            if let Some(state) = self.ledger.of(volume) {
                let line = format_args!("namespace {id} of {} is {state}", served.offer.nqn);
                self.journal.write(self.now, Level::Info, line);
            }
            // No notification reaches such a host.
            for (HostIdentity { nqn, .. }, notification) in &told {
                if *notification == Notification::RegistrationPreempted && !served.offer.admits(nqn)
                {
                    let line = format_args!(
                        "host {nqn:?}, which is no longer allowed, has lost its registration on \
                         namespace {id} of {}",
                        served.offer.nqn
                    );
                    self.journal.write(self.now, Level::Warn, line);
                }
            }
            self.notify(subsystem, id, &told);
        }
        for (subsystem, namespaces) in by_subsystem {
            self.refresh_access(subsystem, &namespaces);
        }
    }

    fn notify(&mut self, subsystem: usize, id: u32, told: &Notifications) {
        let controllers = self.controllers_by_host(subsystem, told.iter().map(|(host, _)| host));
        for (host, notification) in told {
            for &key in controllers.get(host).into_iter().flatten() {
                if self.controller(key).notifications.add(id, *notification) {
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

    /// The live controllers of these hosts' NQNs, by ascending id. It looks at no others.
    fn controllers_by_host<'a>(
        &self,
        subsystem: usize,
        hosts: impl Iterator<Item = &'a HostIdentity>,
    ) -> BTreeMap<HostIdentity, Vec<ControllerKey>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for nqn in BTreeSet::from_iter(hosts.map(|it| &it.nqn)) {
            for key in self.hosts.controllers(nqn, Some(subsystem)) {
                let controller = &self.controllers[&key];
                if !controller.has_ended() {
                    found
                        .entry(controller.host.identity())
                        .or_default()
                        .push(key);
                }
            }
        }
        found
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
        let hosts = reservations.registrants().iter().map(|it| &it.host);
        let controllers = self.controllers_by_host(subsystem, hosts);
        for registrant in reservations.registrants() {
            let first = controllers.get(&registrant.host).and_then(|it| it.first());
            let entry = Record::new(REPORT_RECORD)
                .u16(0, first.map_or(ConnectData::ANY_CONTROLLER, |key| key.id))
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
