//! Flushes that the control core orders, for a shutdown or a change of the write cache.

use alloc::collections::BTreeMap;

use erdma::Machine;
use nvmf::wire::Status;

use super::{Core, Name};
use crate::Span;
use crate::drive::{DriveError, DriveQueue};
use crate::message::{Event, FlushFor};
use crate::storage::{Piece, Submitted, Turn};

#[derive(Default)]
pub(super) struct Flushes {
    last_number: u32,
    /// The volume and purpose of each flush under way.
    by_number: BTreeMap<u32, (u32, FlushFor)>,
}

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    pub(super) fn flush(&mut self, volume: u32, purpose: FlushFor) {
        let number = (self.flushes.last_number + 1) % Name::FLUSH;
        self.flushes.last_number = number;
        self.flushes.by_number.insert(number, (volume, purpose));
        self.submit_flush(number, Turn::New);
    }

    pub(super) fn submit_flush(&mut self, number: u32, turn: Turn) {
        let Some(&(volume, _)) = self.flushes.by_number.get(&number) else {
            return;
        };
        let name = Name::Flush(number).encode();
        #[expect(unsafe_code, reason = "lends nothing")]
        // SAFETY: there are no pages.
        let submitted = unsafe {
            self.store
                .submit(name, volume, (Piece::FLUSH, Span::EMPTY), turn)
        };
        if submitted == Submitted::Finished {
            self.flush_finished(number, Ok(()));
        }
    }

    pub(super) fn flush_finished(&mut self, number: u32, result: Result<(), DriveError>) {
        if let Some((_, purpose)) = self.flushes.by_number.remove(&number) {
            let status =
                result.map_or_else(|error| Piece::FLUSH.status_for(error), |()| Status::SUCCESS);
            self.control.send(Event::Flushed(purpose, status));
        }
    }
}
