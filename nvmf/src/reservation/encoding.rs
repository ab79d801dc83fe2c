//! The saved form of every drive's reservations. `docs/internals/store.md` describes it. The owner adds
//! the version and the checksum.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{HostIdentity, Kind, MAX_REGISTRANTS, Registrant, Reservation, Reservations};

/// The most bytes in the saved form.
pub const MAX_SAVED_BYTES: usize = 500 << 10;

/// In place of the holder's index, where there is no reservation or all registrants hold it.
const NO_HOLDER: u8 = 0xff;

/// What an entry takes apart from its registrants.
pub(super) fn header_size(drive: &str) -> usize {
    1 + drive.len() + 4 + 3
}

pub(super) fn registrant_size(host: &HostIdentity) -> usize {
    8 + 16 + 1 + host.nqn.len()
}

pub(super) fn entry_size(drive: &str, reservations: &Reservations) -> usize {
    let hosts = reservations.registrants.iter().map(|it| &it.host);
    match hosts.map(registrant_size).sum() {
        0 => 0,
        registrants => header_size(drive) + registrants,
    }
}

pub(super) fn encode<'a>(entries: impl Iterator<Item = (&'a str, &'a Reservations)>) -> Vec<u8> {
    fn put_text(bytes: &mut Vec<u8>, text: &str) {
        bytes.push(text.len() as u8);
        bytes.extend(text.as_bytes());
    }
    let mut bytes = Vec::new();
    for (drive, entry) in entries.filter(|(_, it)| !it.is_empty()) {
        let holder = entry.reservation.as_ref().and_then(|it| it.holder.as_ref());
        let holder = (entry.registrants.iter()).position(|it| Some(&it.host) == holder);
        put_text(&mut bytes, drive);
        bytes.extend(entry.generation.to_le_bytes());
        bytes.extend([
            entry.kind().map_or(0, Kind::number),
            holder.map_or(NO_HOLDER, |index| index as u8),
            entry.registrants.len() as u8,
        ]);
        for Registrant { host, key } in &entry.registrants {
            bytes.extend(key.to_le_bytes());
            bytes.extend(host.id);
            put_text(&mut bytes, &host.nqn);
        }
    }
    bytes
}

/// The reservations that were saved, by the name of their drive.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SavedReservations(pub(super) BTreeMap<Arc<str>, Reservations>);

impl SavedReservations {
    /// `None` unless the bytes describe a state that commands could have led to.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut reader = (bytes.len() <= MAX_SAVED_BYTES).then_some(Reader(bytes))?;
        let mut entries = BTreeMap::new();
        while !reader.0.is_empty() {
            if entries.insert(reader.text()?, reader.entry()?).is_some() {
                return None;
            }
        }
        Some(Self(entries))
    }

    /// The saved form.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(self.0.iter().map(|(drive, entry)| (&**drive, entry)))
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn text(&mut self) -> Option<Arc<str>> {
        let [length] = self.take()?;
        let text = str::from_utf8(self.0.split_off(..length.into())?).ok()?;
        Some(text.into())
    }

    fn entry(&mut self) -> Option<Reservations> {
        let mut entry = Reservations {
            generation: u32::from_le_bytes(self.take()?),
            ..Reservations::default()
        };
        let [kind, holder, count] = self.take()?;
        if !(1..=MAX_REGISTRANTS).contains(&count.into()) {
            return None;
        }
        for _ in 0..count {
            let (key, id, nqn) = (u64::from_le_bytes(self.take()?), self.take()?, self.text()?);
            let host = HostIdentity { id, nqn };
            if entry.key_of(&host).is_some() {
                return None;
            }
            entry.registrants.push(Registrant { host, key });
        }
        let holder = match holder {
            NO_HOLDER => None,
            index => Some(entry.registrants.get(usize::from(index))?.host.clone()),
        };
        if kind != 0 || holder.is_some() {
            let kind = Kind::new(kind).ok()?;
            if kind.is_held_by_all() == holder.is_some() {
                return None;
            }
            entry.reservation = Some(Reservation { kind, holder });
        }
        Some(entry)
    }
}
