//! Does a [`Survey`]'s reads: by itself at the boot, and later through the first poll group.

use alloc::vec::Vec;
use core::time::Duration;

use drivers::DriveQueue;
use erdma::Machine;

use super::Dispatcher;
use super::broadcasts::Broadcasts;
use crate::bdev::{Devices, Findings, Step, Survey};
use crate::message::{Message, Task};
use crate::tasks::Tasks;

/// The labels that the next change will go by.
#[derive(Default)]
pub(super) struct Labels {
    survey: Option<Survey>,
    /// That of the latest read. The answer to an earlier one has come too late.
    ticket: Option<u32>,
    pub findings: Findings,
}

impl Labels {
    pub fn begin(&mut self, survey: Survey) {
        *self = Self {
            survey: Some(survey),
            ..Self::default()
        };
    }

    #[inline]
    pub fn are_being_read(&self) -> bool {
        self.survey.is_some()
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step<M: Machine>(
        &mut self,
        now: Duration,
        dispatcher: &mut Dispatcher<M>,
        broadcasts: &mut Broadcasts,
    ) -> bool {
        match self
            .survey
            .as_mut()
            .map_or(Step::Waiting, |it| it.step(now))
        {
            Step::Waiting => return false,
            Step::Working => {}
            Step::Read(read) => {
                // Another group may own the drive's queue, and a reset needs them all.
                for group in 0..dispatcher.io_groups().len() {
                    dispatcher.send(group, Message::PollDrive(read.disk.drive));
                }
                let ticket = *self.ticket.insert(broadcasts.new_ticket());
                dispatcher.send(0, Message::Task(ticket, Task::ReadLabels(read)));
            }
            Step::Done(findings) => (self.survey, self.findings) = (None, findings),
        }
        true
    }

    pub fn hear(&mut self, ticket: u32, bytes: Option<Vec<u8>>) {
        if let Some(survey) = self.survey.as_mut().filter(|_| self.ticket == Some(ticket)) {
            survey.answer(bytes);
        }
    }
}

/// Runs a survey to its end, before any poll group has its `devices`.
pub(super) fn read_at_boot<M: Machine, Q: DriveQueue>(
    mut survey: Survey,
    machine: &M,
    devices: &mut [Devices<M, Q>],
) -> Findings {
    let (mut unsent, mut completed) = (None, Vec::new());
    // These tickets count down, so a read that outlasts the boot meets no task with its own.
    let mut ticket = Tasks::TICKETS;
    loop {
        let now = machine.now();
        match survey.step(now) {
            Step::Done(findings) => return findings,
            Step::Read(read) => (unsent, ticket) = (Some(read), ticket - 1),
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
