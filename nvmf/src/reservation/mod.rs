//! The rules of one namespace's registrations and reservation.

mod encoding;
mod ledger;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

pub use encoding::{MAX_SAVED_BYTES, SavedReservations};
pub use ledger::Keeping;
pub(crate) use ledger::{Ledger, Offer};

use crate::wire::Status;
use crate::{Access, Subsystem};

/// The most registrants of one namespace.
const MAX_REGISTRANTS: usize = 128;

/// Whom a registration belongs to. Any host can claim any identifier, but not an NQN that has a
/// key or is not allowed, so both must match.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HostIdentity {
    pub id: [u8; 16],
    pub nqn: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Registrant {
    pub host: HostIdentity,
    pub key: u64,
}

/// A reservation type, from 1 to 6. The odd ones exclude only writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(u8);

impl Kind {
    pub fn new(number: u8) -> Result<Self, Status> {
        let is_known = (1..=6).contains(&number);
        is_known
            .then_some(Self(number))
            .ok_or(Status::INVALID_FIELD)
    }

    pub fn number(self) -> u8 {
        self.0
    }

    fn name(self) -> &'static str {
        match self.0 {
            1 => "Write Exclusive",
            2 => "Exclusive Access",
            3 => "Write Exclusive, Registrants Only",
            4 => "Exclusive Access, Registrants Only",
            5 => "Write Exclusive, All Registrants",
            _ => "Exclusive Access, All Registrants",
        }
    }

    fn excludes_reads(self) -> bool {
        self.0.is_multiple_of(2)
    }

    fn admits_registrants(self) -> bool {
        self.0 >= 3
    }

    fn is_held_by_all(self) -> bool {
        self.0 >= 5
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Reservation {
    kind: Kind,
    /// `None` if every registrant holds it.
    holder: Option<HostIdentity>,
}

/// What a host is told of another's command. The value is the one in the notification log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notification {
    RegistrationPreempted = 1,
    ReservationReleased = 2,
    ReservationPreempted = 3,
}

/// Who asks for a change.
#[derive(Clone, Copy)]
pub(crate) struct Asker<'a> {
    pub host: &'a HostIdentity,
    /// `None` if it is to be ignored.
    pub current_key: Option<u64>,
    /// Where the namespace is served.
    pub subsystem: &'a Subsystem,
}

/// A change that a host asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    Register { new_key: u64 },
    Unregister,
    Replace { new_key: u64 },
    Acquire(Kind),
    Preempt { kind: Kind, victim_key: u64 },
    Release(Kind),
    Clear,
}

pub(crate) type Notifications = Vec<(HostIdentity, Notification)>;

/// Whom to tell of a command. `None` if it has changed no host's standing.
pub(crate) type Effect = Option<Notifications>;

/// What one namespace's registrants may take together, in number and in saved bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    registrants: usize,
    bytes: usize,
}

impl Room {
    /// A host can register under any number of identifiers, so one NQN gets only a quarter.
    fn admits(self, newcomer: &HostIdentity, present: &[Registrant]) -> bool {
        let hosts = present.iter().map(|it| &it.host).chain([newcomer]);
        let namesakes = hosts.clone().filter(|it| it.nqn == newcomer.nqn).count();
        let is_modest = namesakes <= self.registrants / 4
            && namesakes * encoding::registrant_size(newcomer) <= self.bytes / 4;
        present.len() < self.registrants
            && hosts.map(encoding::registrant_size).sum::<usize>() <= self.bytes
            && (namesakes == 1 || is_modest)
    }
}

/// One namespace's registrations and reservation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservations {
    generation: u32,
    registrants: Vec<Registrant>,
    reservation: Option<Reservation>,
}

impl fmt::Display for Reservations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.type_name(), self.holder()) {
            (Some(name), Some(holder)) => write!(f, "reserved ({name}) by host {holder:?}")?,
            (Some(name), None) => write!(f, "reserved ({name})")?,
            (None, _) => f.write_str("not reserved")?,
        }
        match self.registrants.len() {
            1 => f.write_str(", with 1 registrant"),
            count => write!(f, ", with {count} registrants"),
        }
    }
}

impl Reservations {
    /// The reservation's type, as the specification names it.
    pub fn type_name(&self) -> Option<&'static str> {
        self.kind().map(Kind::name)
    }

    /// The NQN of the host that holds the reservation, unless all registrants do.
    pub fn holder(&self) -> Option<&str> {
        Some(&self.reservation.as_ref()?.holder.as_ref()?.nqn)
    }

    /// How many hosts are registered.
    pub fn registrant_count(&self) -> usize {
        self.registrants.len()
    }

    /// Whether no host is registered. Then nothing is reserved either.
    pub fn is_empty(&self) -> bool {
        self.registrants.is_empty()
    }

    pub(crate) fn generation(&self) -> u32 {
        self.generation
    }

    pub(crate) fn registrants(&self) -> &[Registrant] {
        &self.registrants
    }

    pub(crate) fn kind(&self) -> Option<Kind> {
        self.reservation.as_ref().map(|it| it.kind)
    }

    fn key_of(&self, host: &HostIdentity) -> Option<u64> {
        let found = self.registrants.iter().find(|it| it.host == *host);
        found.map(|registrant| registrant.key)
    }

    pub(crate) fn is_held_by(&self, host: &HostIdentity) -> bool {
        self.reservation
            .as_ref()
            .is_some_and(|it| match &it.holder {
                Some(holder) => holder == host,
                None => self.key_of(host).is_some(),
            })
    }

    pub(crate) fn access_of(&self, host: &HostIdentity) -> Access {
        match self.kind() {
            None => Access::Full,
            Some(_) if self.is_held_by(host) => Access::Full,
            Some(kind) if kind.admits_registrants() && self.key_of(host).is_some() => Access::Full,
            Some(kind) if kind.excludes_reads() => Access::Reserved,
            Some(_) => Access::WriteReserved,
        }
    }

    /// Makes `change`, or nothing.
    pub(crate) fn apply(
        &mut self,
        asker: Asker<'_>,
        change: Change,
        room: Room,
    ) -> Result<Effect, Status> {
        let (host, current_key) = (asker.host, asker.current_key);
        let before = (self.registrants.len(), self.kind());
        let registered = self.key_of(host);
        let is_entitled = match (change, current_key) {
            (Change::Register { new_key }, _) => registered.is_none_or(|key| key == new_key),
            (Change::Replace { .. }, None) => true,
            (_, None) => registered.is_some(),
            (_, Some(_)) => registered == current_key,
        };
        if !is_entitled {
            return Err(Status::RESERVATION_CONFLICT);
        }
        let mut told = match change {
            Change::Register { new_key } | Change::Replace { new_key } => {
                self.register(asker, new_key, room)?
            }
            Change::Unregister => self.unregister(host),
            Change::Acquire(kind) => self.acquire(host, kind)?,
            Change::Preempt { kind, victim_key } => self.preempt(host, kind, victim_key)?,
            Change::Release(kind) => self.release(host, kind)?,
            Change::Clear => self.clear(),
        };
        if !matches!(change, Change::Acquire(_) | Change::Release(_)) {
            self.generation = self.generation.wrapping_add(1);
        }
        // The budget counts registrants, and no spare capacity.
        self.registrants.shrink_to_fit();
        // The holder changes only with one of these.
        let has_effect = !told.is_empty() || before != (self.registrants.len(), self.kind());
        told.retain(|(other, _)| other != host);
        Ok(has_effect.then_some(told))
    }

    fn register(
        &mut self,
        asker: Asker<'_>,
        key: u64,
        room: Room,
    ) -> Result<Notifications, Status> {
        if let Some(registrant) = self
            .registrants
            .iter_mut()
            .find(|it| it.host == *asker.host)
        {
            registrant.key = key;
            return Ok(Vec::new());
        }
        let told = self.make_room(asker, room)?;
        let host = asker.host.clone();
        self.registrants.push(Registrant { host, key });
        Ok(told)
    }

    /// Registrants that can no longer connect give way, oldest first. A sole holder stays until it
    /// is preempted, and a reservation of all registrants passes to the newcomer, so no fence ends.
    fn make_room(&mut self, newcomer: Asker<'_>, room: Room) -> Result<Notifications, Status> {
        let holder = self.reservation.as_ref().and_then(|it| it.holder.as_ref());
        let mut outsiders = (self.registrants.iter().map(|it| &it.host))
            .filter(|&it| Some(it) != holder && !newcomer.subsystem.admits(&it.nqn));
        let (mut kept, mut told) = (self.registrants.clone(), Vec::new());
        while !room.admits(newcomer.host, &kept) {
            let outsider = outsiders.next().ok_or(Status::INTERNAL_ERROR)?;
            kept.retain(|it| it.host != *outsider);
            told.push((outsider.clone(), Notification::RegistrationPreempted));
        }
        self.registrants = kept;
        Ok(told)
    }

    fn unregister(&mut self, host: &HostIdentity) -> Notifications {
        self.remove(|registrant| registrant.host == *host);
        self.drop_unheld_reservation()
    }

    fn acquire(&mut self, host: &HostIdentity, kind: Kind) -> Result<Notifications, Status> {
        match self.kind() {
            None => self.reserve(host, kind),
            Some(held) if held == kind && self.is_held_by(host) => {}
            Some(_) => return Err(Status::RESERVATION_CONFLICT),
        }
        Ok(Vec::new())
    }

    fn preempt(
        &mut self,
        host: &HostIdentity,
        kind: Kind,
        victim_key: u64,
    ) -> Result<Notifications, Status> {
        let is_victim = |registrant: &Registrant| registrant.key == victim_key;
        let old_kind = self.kind();
        let mut told = match self.reservation.as_ref().map(|it| &it.holder) {
            Some(None) if victim_key == 0 => self.remove(|other| other.host != *host),
            Some(Some(holder)) if self.key_of(holder) == Some(victim_key) => {
                self.remove(|other| is_victim(other) && other.host != *host)
            }
            Some(Some(_)) if victim_key == 0 => return Err(Status::INVALID_FIELD),
            _ if !self.registrants.iter().any(is_victim) => {
                return Err(Status::RESERVATION_CONFLICT);
            }
            // Only registrations are preempted.
            _ => {
                let mut told = self.remove(is_victim);
                told.extend(self.drop_unheld_reservation());
                return Ok(told);
            }
        };
        self.reserve(host, kind);
        if old_kind != Some(kind) {
            told.extend(self.tell_all(Notification::ReservationReleased));
        }
        Ok(told)
    }

    fn release(&mut self, host: &HostIdentity, kind: Kind) -> Result<Notifications, Status> {
        if !self.is_held_by(host) {
            Ok(Vec::new())
        } else if self.kind() == Some(kind) {
            Ok(self.end_reservation())
        } else {
            Err(Status::INVALID_FIELD)
        }
    }

    fn clear(&mut self) -> Notifications {
        let told = self.tell_all(Notification::ReservationPreempted);
        self.registrants = Vec::new();
        self.reservation = None;
        told
    }

    fn reserve(&mut self, host: &HostIdentity, kind: Kind) {
        let holder = (!kind.is_held_by_all()).then(|| host.clone());
        self.reservation = Some(Reservation { kind, holder });
    }

    fn remove(&mut self, condition: impl Fn(&Registrant) -> bool) -> Notifications {
        let removed = self.registrants.extract_if(.., |it| condition(it));
        removed
            .map(|it| (it.host, Notification::RegistrationPreempted))
            .collect()
    }

    fn drop_unheld_reservation(&mut self) -> Notifications {
        if self.registrants.iter().any(|it| self.is_held_by(&it.host)) {
            Vec::new()
        } else {
            self.end_reservation()
        }
    }

    /// Registrants hear of it only if the reservation was what let them in.
    fn end_reservation(&mut self) -> Notifications {
        match self.reservation.take() {
            Some(ended) if ended.kind.admits_registrants() => {
                self.tell_all(Notification::ReservationReleased)
            }
            _ => Vec::new(),
        }
    }

    fn tell_all(&self, notification: Notification) -> Notifications {
        let hosts = self.registrants.iter().map(|it| it.host.clone());
        hosts.map(|host| (host, notification)).collect()
    }
}
