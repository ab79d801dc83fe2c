//! Does an [`Errand`]'s I/O: by itself at the boot, and later through the first poll group.

use alloc::vec::Vec;
use core::time::Duration;

use drivers::DriveQueue;
use erdma::Machine;

use super::Dispatcher;
use super::broadcasts::Broadcasts;
use crate::bdev::{Devices, Errand, Report, Step};
use crate::message::Message;
use crate::tasks::Tasks;

/// The labels that the next change will go by.
#[derive(Default)]
pub(super) struct Labels {
    errand: Option<Errand<Report>>,
    /// That of the latest I/O. The answer to an earlier one has come too late.
    ticket: Option<u32>,
    pub report: Report,
}

impl Labels {
    pub fn begin(&mut self, errand: Errand<Report>) {
        *self = Self {
            errand: Some(errand),
            ..Self::default()
        };
    }

    #[inline]
    pub fn are_being_read(&self) -> bool {
        self.errand.is_some()
    }

    /// The bytes that have been zeroed and are to be, while that goes on.
    pub fn zeroing(&self) -> Option<(u64, u64)> {
        self.errand.as_ref()?.zeroing()
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step<M: Machine>(
        &mut self,
        now: Duration,
        dispatcher: &mut Dispatcher<M>,
        broadcasts: &mut Broadcasts,
    ) -> bool {
        let Some(errand) = &mut self.errand else {
            return false;
        };
        if !dispatcher.is_open {
            errand.cancel();
        }
        match errand.step(now) {
            Step::Waiting => return false,
            Step::Working => {}
            Step::Io(io) => {
                // Another group may own the drive's queue, and a reset needs them all.
                for group in 0..dispatcher.io_groups().len() {
                    dispatcher.send(group, Message::PollDrive(io.disk.drive));
                }
                let ticket = *self.ticket.insert(broadcasts.new_ticket());
                dispatcher.send(0, Message::LabelIo(ticket, io.into()));
            }
            Step::Done(report) => (self.errand, self.report) = (None, report),
        }
        true
    }

    pub fn hear(&mut self, ticket: u32, bytes: Option<Vec<u8>>) {
        if let Some(errand) = self.errand.as_mut().filter(|_| self.ticket == Some(ticket)) {
            errand.answer(bytes);
        }
    }
}

/// Runs a survey to its end, before any poll group has its `devices`.
pub(super) fn read_at_boot<M: Machine, Q: DriveQueue>(
    mut survey: Errand<Report>,
    machine: &M,
    devices: &mut [Devices<M, Q>],
) -> Report {
    let (mut unsent, mut completed) = (None, Vec::new());
    // These tickets count down, so a read that outlasts the boot meets no task with its own.
    let mut ticket = Tasks::TICKETS;
    loop {
        let now = machine.now();
        match survey.step(now) {
            Step::Done(report) => return report,
            Step::Io(read) => (unsent, ticket) = (Some(read), ticket - 1),
            Step::Working => continue,
            Step::Waiting => {}
        }
        unsent.take_if(|read| read.start(Tasks::tag(ticket), &mut devices[0]));
        for drive in devices.iter_mut().flat_map(|it| &mut it.drives) {
            drive.channel.poll(now, &mut completed);
        }
        for completion in completed.drain(..) {
            let is_awaited = completion.tag == Tasks::tag(ticket);
            let bytes = devices[0].take_bytes(completion);
            if is_awaited {
                survey.answer(bytes);
            }
        }
    }
}
