//! Saves a record so that a power cut at any moment leaves the old one or the new.
//!
//! A save writes the slot that is not known to be the newest, flushes, and then does the same for
//! the other. So one slot is always whole, and afterwards damage to either brings nothing back.
//!
//! The configuration and the reservations take turns, a whole save each.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::mem;
use core::time::Duration;

use super::direct::Transfers;
use super::format::{CONFIGURATION, MARK, MARK_OFFSET, Position, RESERVATIONS, Slots};
use super::port::Port;
use drivers::{Action, Disk, DriveError, DriveQueue};

/// What is saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Configuration,
    Reservations,
}

impl Kind {
    fn slots(self) -> Slots {
        match self {
            Self::Configuration => CONFIGURATION,
            Self::Reservations => RESERVATIONS,
        }
    }

    /// A host gives a command 30 s, and should hear of a failure before it gives up.
    fn timeout(self) -> Duration {
        match self {
            Self::Configuration => Duration::from_secs(30),
            Self::Reservations => Duration::from_secs(15),
        }
    }
}

/// How a save ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Written {
    /// A boot may find the old record or the new.
    Perhaps,
    /// A boot finds the new record, unless its one copy is damaged.
    Once,
    Fully,
}

#[derive(Clone, Copy)]
enum Step {
    Flush,
    /// Writes the record from this byte on to the slot that is not the newest.
    Write(usize),
    /// That slot is now durable.
    Whole,
    Mark(bool),
}

struct Save {
    kind: Kind,
    record: Vec<u8>,
    steps: VecDeque<Step>,
    has_started: bool,
    progress: Written,
    deadline: Duration,
}

/// A request that is no part of a save.
enum Transfer {
    /// With the bytes that it reads.
    UnderWay(usize),
    Ended(Option<Result<Vec<u8>, DriveError>>),
}

pub(super) struct Writer<Q> {
    queues: Vec<Q>,
    disk: Disk,
    port: Port,
    /// The store's place on the disk.
    start: u64,
    /// By kind.
    positions: [Position; 2],
    outcomes: [Option<Written>; 2],
    /// At most one of each kind. Only the first is under way.
    saves: VecDeque<Save>,
    transfer: Transfer,
}

impl<Q: DriveQueue> Writer<Q> {
    pub fn new(
        queues: Vec<Q>,
        disk: Disk,
        port: Port,
        start: u64,
        positions: [Position; 2],
    ) -> Self {
        Self {
            queues,
            disk,
            port,
            start,
            positions,
            outcomes: [None; 2],
            saves: VecDeque::new(),
            transfer: Transfer::Ended(None),
        }
    }

    /// Starts a save, which ends by setting or clearing the mark if `mark` says so.
    pub fn begin(
        &mut self,
        kind: Kind,
        (ancestor, text): ([u8; 32], Vec<u8>),
        mark: Option<bool>,
        now: Duration,
    ) {
        let generation = &mut self.positions[kind as usize].generation;
        *generation = generation.saturating_add(1);
        let copy = [Step::Write(0), Step::Flush, Step::Whole];
        // After a restart, the boot may have read the newest slot from the drive's cache.
        let mut steps = VecDeque::from([Step::Flush]);
        steps.extend(copy.into_iter().chain(copy));
        steps.extend(
            mark.into_iter()
                .flat_map(|it| [Step::Mark(it), Step::Flush]),
        );
        self.saves.retain(|it| it.kind != kind);
        self.outcomes[kind as usize] = None;
        self.saves.push_back(Save {
            kind,
            record: kind.slots().fill(*generation, ancestor, text),
            steps,
            has_started: false,
            progress: Written::Perhaps,
            deadline: now + kind.timeout(),
        });
    }

    /// Takes the next step of whichever save has its turn. Gives this kind's outcome, once.
    pub fn poll(&mut self, kind: Kind, now: Duration) -> Option<Written> {
        if let Some(mut save) = self.saves.pop_front() {
            match self.advance(&mut save, now) {
                Ok(false) => self.saves.push_front(save),
                Ok(true) => self.outcomes[save.kind as usize] = Some(Written::Fully),
                Err(_) => self.outcomes[save.kind as usize] = Some(save.progress),
            }
        }
        self.saves.retain(|save| {
            let is_late = now >= save.deadline;
            self.outcomes[save.kind as usize] = is_late.then_some(save.progress);
            !is_late
        });
        self.outcomes[kind as usize].take()
    }

    /// Lets the driver look after its drive between saves.
    pub fn tend(&mut self, now: Duration) {
        if self.saves.is_empty() {
            self.poll_port(now);
        }
    }

    /// Gives the outcome of a save's request, and keeps that of a transfer.
    fn poll_port(&mut self, now: Duration) -> Option<Result<(), DriveError>> {
        let outcome = self.port.poll(&mut self.queues, now)?;
        let Transfer::UnderWay(length) = self.transfer else {
            return Some(outcome);
        };
        let mut bytes = vec![0; length];
        self.port.read(&mut bytes);
        self.transfer = Transfer::Ended(Some(outcome.map(|()| bytes)));
        None
    }

    /// Returns whether the save is complete.
    fn advance(&mut self, save: &mut Save, now: Duration) -> Result<bool, DriveError> {
        let outcome = self.poll_port(now);
        if self.port.is_busy() {
            return Ok(false);
        }
        // Before the first step, an outcome is that of a save that was given up.
        if mem::replace(&mut save.has_started, true) {
            outcome.transpose()?;
        }
        while !self.port.is_busy() {
            let Some(step) = save.steps.pop_front() else {
                return Ok(true);
            };
            self.start_step(save, step)?;
        }
        Ok(false)
    }

    fn start_step(&mut self, save: &mut Save, step: Step) -> Result<(), DriveError> {
        let newest = &mut self.positions[save.kind as usize].newest;
        match step {
            Step::Flush if !self.disk.geometry.write_cache => Ok(()),
            Step::Flush => (self.port).submit(&mut self.queues, &self.disk, Action::Flush, 0, 0),
            Step::Whole => {
                (*newest, save.progress) = (1 - *newest, Written::Once);
                Ok(())
            }
            Step::Write(from) => {
                let end = save.record.len().min(from + Port::reach(&self.disk));
                if end < save.record.len() {
                    save.steps.push_front(Step::Write(end));
                }
                let slot = save.kind.slots().offset(1 - *newest);
                self.write(slot + from, &save.record[from..end])
            }
            Step::Mark(is_set) => {
                let mut block = vec![0; 1 << self.disk.geometry.block_shift];
                if is_set {
                    block[..MARK.len()].copy_from_slice(&MARK);
                }
                self.write(MARK_OFFSET, &block)
            }
        }
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), DriveError> {
        self.port.write(bytes);
        let place = self.start + offset as u64;
        (self.port).submit(
            &mut self.queues,
            &self.disk,
            Action::Write,
            place,
            bytes.len(),
        )
    }
}

impl<Q: DriveQueue> Transfers for RefCell<Writer<Q>> {
    fn reach(&self) -> usize {
        Port::reach(&self.borrow().disk)
    }

    fn begin(&self, action: Action, place: u64, length: usize, data: &[u8]) -> bool {
        let it = &mut *self.borrow_mut();
        if !it.saves.is_empty() || it.port.is_busy() {
            return false;
        }
        it.port.write(data);
        let begun = match action {
            Action::Flush if !it.disk.geometry.write_cache => Err(Ok(Vec::new())),
            _ => (it
                .port
                .submit(&mut it.queues, &it.disk, action, place, length))
            .map_err(Err),
        };
        let read = if action == Action::Read { length } else { 0 };
        it.transfer = begun.map_or_else(
            |end| Transfer::Ended(Some(end)),
            |()| Transfer::UnderWay(read),
        );
        true
    }

    fn outcome(&self) -> Option<Result<Vec<u8>, DriveError>> {
        match &mut self.borrow_mut().transfer {
            Transfer::Ended(outcome) => outcome.take(),
            Transfer::UnderWay(_) => None,
        }
    }

    fn tend(&self, now: Duration) {
        self.borrow_mut().tend(now);
    }

    fn seize(&self) -> bool {
        self.try_borrow_mut().is_ok_and(|mut it| {
            mem::forget(mem::take(&mut it.saves));
            mem::forget(mem::replace(&mut it.transfer, Transfer::Ended(None)));
            true
        })
    }
}
