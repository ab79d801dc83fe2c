//! What the owner does for reservations: it restores them, saves them, and may end them.

use alloc::vec::Vec;

use crate::Target;
use crate::reservation::{Keeping, Offer, Reservations, SavedReservations};
use crate::wire::Status;

impl Target {
    /// Takes what the boot found. Until then, drives offer no reservations.
    pub fn restore_reservations(&mut self, keeping: Keeping, saved: SavedReservations) {
        self.ledger.restore(keeping, saved);
        self.refresh_all_views();
    }

    /// How the reservations of drives are kept.
    pub fn keeping(&self) -> &Keeping {
        &self.ledger.keeping
    }

    /// A volume's reservations, if it has registrants.
    pub fn reservations(&self, volume: u32) -> Option<&Reservations> {
        self.ledger.of(volume).filter(|it| !it.is_empty())
    }

    /// The reservations of each drive that has registrants, served or not, by the drive's name.
    pub fn reservations_of_drives(&self) -> impl Iterator<Item = (&str, &Reservations)> {
        self.ledger.of_drives()
    }

    /// Ends the reservations of these drives. They stay saved until
    /// [`forget_ended_reservations`](Self::forget_ended_reservations), since a restart before
    /// then brings back the catalog in which they were needed.
    pub fn end_reservations<'a>(&mut self, drives: impl IntoIterator<Item = &'a str>) {
        drives.into_iter().for_each(|drive| self.ledger.end(drive));
        self.refresh_all_views();
    }

    /// Reports that the present catalog will outlast a restart.
    pub fn forget_ended_reservations(&mut self) {
        self.ledger.forget_ended();
    }

    /// Opens the drives again, without the reservations that could not be read.
    pub fn give_up_lost_reservations(&mut self) {
        (self.ledger.keeping.are_lost, self.ledger.is_stale) = (false, true);
        self.refresh_all_views();
    }

    /// Asks for a save although nothing has changed, as when one copy is out of date.
    pub fn save_reservations_again(&mut self) {
        self.ledger.is_stale = true;
    }

    /// Whether a command waits for [`begin_saving_reservations`](Self::begin_saving_reservations).
    #[inline]
    pub fn commands_await_save(&self) -> bool {
        self.pending.awaits_save()
    }

    /// Whether what is saved may differ from what is enforced.
    #[inline]
    pub fn saved_reservations_are_stale(&self) -> bool {
        self.ledger.is_stale && !self.ledger.keeping.are_lost
    }

    /// Executes waiting commands on a draft, and gives the bytes that must replace those saved.
    /// Then call [`reservations_saved`](Self::reservations_saved), before calling this again.
    /// `None` if the commands have changed nothing: they are then on their way to completion.
    pub fn begin_saving_reservations(&mut self) -> Option<Vec<u8>> {
        self.ledger.begin_draft();
        self.drafted = self.execute_batch(Offer::Persistent);
        let bytes = self.ledger.draft_to_save();
        if bytes.is_none() {
            self.reservations_saved(true);
        }
        bytes
    }

    /// Reports whether the bytes are durable. If not, their commands fail and change nothing.
    pub fn reservations_saved(&mut self, is_durable: bool) {
        let mut drafted = core::mem::take(&mut self.drafted);
        for applied in &mut drafted {
            if !is_durable {
                // A refusal too may rest on a change that has not been made.
                applied.outcome = Err(Status::INTERNAL_ERROR);
            } else if !self.ledger.is_drafted(applied.request.volume) {
                applied.outcome = Err(Status::INVALID_NAMESPACE);
            }
        }
        self.ledger.end_draft(is_durable);
        self.conclude(drafted);
    }

    fn refresh_all_views(&mut self) {
        for key in self.controllers_where(|it| it.is_trusted) {
            self.refresh_view(key);
        }
    }
}
