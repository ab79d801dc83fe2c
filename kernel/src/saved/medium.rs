//! Saves a configuration so that a power cut at any moment leaves the old one or the new.
//!
//! A save writes the slot that is not known to be the newest, flushes, and then does the same for
//! the other. So one slot is always whole, and afterwards damage to either brings nothing back.

use alloc::string::String;
use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use super::Unsaved;
use super::format::{Area, BLOCK, Record, slot_offset};
use super::port::Port;
use crate::drive::{Action, Disk, Drive, DriveError, DriveQueue};

const SAVE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Medium<Q> {
    pub serial: String,
    pub description: String,
    queues: Vec<Q>,
    disk: Disk,
    port: Port,
    start: u64,
    ancestor: [u8; 32],
    generation: u64,
    /// The slot that must not be written next.
    newest: usize,
    save: Option<Save>,
}

struct Save {
    /// A slot's contents, in whole blocks.
    record: Vec<u8>,
    /// The request that the drive has. `None` before the first.
    step: Option<Step>,
    copies: u8,
    deadline: Duration,
}

#[derive(Clone, Copy)]
enum Step {
    /// After a restart, the loader may have read the newest slot from the drive's cache.
    FirstFlush,
    /// As far as this byte of the record.
    Write(usize),
    Flush,
}

impl<Q: DriveQueue> Medium<Q> {
    pub(super) fn new(
        area: Area<'_>,
        ancestor: [u8; 32],
        port: Port,
        drive: &mut Drive<Q>,
        disk: Disk,
    ) -> Self {
        let newest = area.newest();
        Self {
            serial: drive.serial.clone(),
            description: drive.description.clone(),
            queues: mem::take(&mut drive.queues),
            disk,
            port,
            start: area.start,
            ancestor,
            generation: newest.map_or(0, |(_, record)| record.generation),
            newest: newest.map_or(1, |(slot, _)| slot),
            save: None,
        }
    }

    /// `text` has at most [`MAX_TEXT`](super::MAX_TEXT) bytes.
    pub fn begin_saving(&mut self, text: String, now: Duration) {
        assert!(text.len() <= super::MAX_TEXT, "a record fits its slot");
        self.generation = self.generation.saturating_add(1);
        let header = Record {
            generation: self.generation,
            ancestor: self.ancestor,
            text: text.as_bytes(),
        }
        .header();
        let mut record = text.into_bytes();
        record.reserve_exact(header.len() + BLOCK);
        record.splice(..0, header);
        record.resize(record.len().next_multiple_of(BLOCK), 0);
        self.save = Some(Save {
            record,
            step: None,
            copies: 0,
            deadline: now + SAVE_TIMEOUT,
        });
    }

    /// Takes the save's next step, and gives its outcome at the end.
    pub fn poll(&mut self, now: Duration) -> Option<Result<(), Unsaved>> {
        let mut save = self.save.take()?;
        let failed = self.advance(&mut save, now).is_err() || now >= save.deadline;
        match save.copies {
            2 => Some(Ok(())),
            _ if failed => Some(Err(Unsaved::DriveFailed)),
            _ => {
                self.save = Some(save);
                None
            }
        }
    }

    fn advance(&mut self, save: &mut Save, now: Duration) -> Result<(), DriveError> {
        let outcome = self.port.poll(&mut self.queues, now);
        if self.port.is_busy() {
            return Ok(());
        }
        // Before the first step, an outcome is that of a save that was given up.
        save.step.and(outcome).transpose()?;
        let step = match save.step {
            None => return self.flush(save, Step::FirstFlush),
            Some(Step::Write(end)) if end == save.record.len() => {
                return self.flush(save, Step::Flush);
            }
            Some(step) => step,
        };
        let from = match step {
            Step::FirstFlush => 0,
            Step::Write(end) => end,
            Step::Flush => {
                self.newest = 1 - self.newest;
                save.copies += 1;
                if save.copies == 2 {
                    return Ok(());
                }
                0
            }
        };
        let end = save.record.len().min(from + Port::reach(&self.disk));
        self.port.data().write(0, &save.record[from..end]);
        save.step = Some(Step::Write(end));
        let place = self.start + (slot_offset(1 - self.newest) + from) as u64;
        self.port.submit(
            &mut self.queues,
            &self.disk,
            Action::Write,
            place,
            end - from,
        )
    }

    fn flush(&mut self, save: &mut Save, step: Step) -> Result<(), DriveError> {
        save.step = Some(step);
        if !self.disk.geometry.write_cache {
            return Ok(());
        }
        self.port
            .submit(&mut self.queues, &self.disk, Action::Flush, 0, 0)
    }
}
