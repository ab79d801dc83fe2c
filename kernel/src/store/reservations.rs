//! The reservations in the store: what a boot finds, and the handle that saves them.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::time::Duration;

use erdma::Machine;
use nvmf::SavedReservations;

use super::format::{Position, RESERVATIONS};
use super::reader::Reader;
use super::writer::{Kind, Writer, Written};
use drivers::DriveQueue;

/// What a boot finds in the slots for reservations.
pub(crate) struct Found {
    /// `None` if some may have been saved that cannot be read.
    pub saved: Option<SavedReservations>,
    /// Whether a power cut or damage has left a copy or the mark out of date.
    pub is_stale: bool,
}

impl Found {
    /// For a store that cannot be opened.
    pub(super) fn unopened(may_hold_some: bool) -> Self {
        Self {
            saved: (!may_hold_some).then(SavedReservations::default),
            is_stale: false,
        }
    }

    /// Also gives where the next save goes on from.
    pub(super) fn read(
        reader: &mut Reader<'_, impl Machine, impl DriveQueue>,
        is_marked: bool,
    ) -> (Self, Position) {
        let [first, second] = reader.read_slots(RESERVATIONS);
        Self::in_slots([&first, &second], is_marked)
    }

    fn in_slots(contents: [&[u8]; 2], is_marked: bool) -> (Self, Position) {
        let copies = RESERVATIONS.parse(contents);
        let found = match copies.newest() {
            Some(record) => Self {
                saved: SavedReservations::parse(record.text),
                is_stale: !copies.agree() || is_marked == record.text.is_empty(),
            },
            None => Self::unopened(is_marked || copies.has_ever_been_saved),
        };
        (found, copies.position())
    }
}

pub(crate) struct ReservationStore<Q> {
    writer: Rc<RefCell<Writer<Q>>>,
    /// False while a configuration covers the mark's block.
    may_mark: bool,
    /// The mark as it is durable, if that is known.
    mark: Option<bool>,
    wanted_mark: bool,
}

impl<Q: DriveQueue> ReservationStore<Q> {
    pub(super) fn new(writer: Rc<RefCell<Writer<Q>>>, may_mark: bool) -> Self {
        Self {
            writer,
            may_mark,
            mark: None,
            wanted_mark: false,
        }
    }

    pub fn begin_saving(&mut self, bytes: Vec<u8>, now: Duration) {
        self.wanted_mark = !bytes.is_empty();
        let is_outdated = self.may_mark && self.mark.take() != Some(self.wanted_mark);
        let mark = is_outdated.then_some(self.wanted_mark);
        (self.writer.borrow_mut()).begin(Kind::Reservations, ([0; 32], bytes), mark, now);
    }

    pub fn tend(&self, now: Duration) {
        self.writer.borrow_mut().tend(now);
    }

    /// Takes the save's next step, and gives its outcome at the end.
    pub fn poll(&mut self, now: Duration) -> Option<Written> {
        let written = self.writer.borrow_mut().poll(Kind::Reservations, now)?;
        self.mark = (written == Written::Fully).then_some(self.wanted_mark);
        Some(written)
    }
}

/// What a boot takes from these two slots, in the saved form. For the fuzzer.
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub fn reservations_in(contents: [&[u8]; 2], is_marked: bool) -> Option<Vec<u8>> {
    let (found, _) = Found::in_slots(contents, is_marked);
    found.saved.map(|it| it.to_bytes())
}
