//! The writes that change a group, in an order that a power cut may end anywhere.
//!
//! New extents are zeroed before any text names them. A text goes beside the one in force, and
//! counts once the header of one area points to it, since the highest sequence number wins. A drive
//! gets its label first, and its own text last.

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use super::physical::{Crc, SECTOR, Text, area_header};
use crate::{Fault, MOST_BYTES, WritableDisk, read_bytes};

pub(super) enum Step<D> {
    /// These bytes, which are whole blocks.
    Zero(D, Range<u64>),
    /// At this byte, this part of the data.
    Write(D, u64, Rc<[u8]>, Range<usize>),
    /// Makes the steps before it durable.
    Flush,
}

/// A change that has been worked out, and not yet made.
pub struct Plan<D> {
    pub(super) steps: Vec<Step<D>>,
    /// What it does, in sentences for the operator.
    pub summary: Vec<String>,
    /// Each disk that it takes although it is not blank, and what that holds.
    pub overwritten: Vec<String>,
}

/// A metadata area that is kept up to date.
pub(super) struct Area<D> {
    pub disk: D,
    /// Where its physical volume starts on the disk.
    pub base: u64,
    pub bytes: Range<u64>,
    /// The text in force.
    pub text: Option<Text>,
}

impl<D: Copy + PartialEq> Plan<D> {
    pub(super) fn new() -> Self {
        Self {
            steps: Vec::new(),
            summary: Vec::new(),
            overwritten: Vec::new(),
        }
    }

    pub(super) fn write(&mut self, disk: D, offset: u64, bytes: &[u8]) {
        (self.steps).push(Step::Write(disk, offset, bytes.into(), 0..bytes.len()));
    }

    /// Makes `text` the one in force in all the `areas`.
    pub(super) fn commit(&mut self, areas: &mut [Area<D>], text: &Rc<[u8]>) -> Result<(), Fault> {
        let digest = (text.len() as u64, Crc::of(text));
        for area in &mut *areas {
            let next = Text::after(area.text.as_ref(), &area.bytes, digest).ok_or_else(|| {
                let cure = "delete volumes that are not needed, or use another group";
                Fault::new("its group's metadata area is full", cure)
            })?;
            let mut written = 0;
            for piece in &area.text.insert(next).pieces {
                let part = written..written + (piece.end - piece.start) as usize;
                written = part.end;
                (self.steps).push(Step::Write(area.disk, piece.start, text.clone(), part));
            }
        }
        self.steps.push(Step::Flush);
        for area in areas {
            let header = area_header(area.base, &area.bytes, area.text.as_ref());
            self.write(area.disk, area.bytes.start, &header);
        }
        self.steps.push(Step::Flush);
        Ok(())
    }

    /// The bytes that it zeroes.
    pub fn zeroed_bytes(&self) -> u64 {
        let bytes = |step: &Step<D>| match step {
            Step::Zero(_, bytes) => bytes.end - bytes.start,
            _ => 0,
        };
        self.steps.iter().map(bytes).sum()
    }

    /// Makes the change, on the `disks` that it was worked out for.
    pub async fn carry_out(&self, disks: &[impl WritableDisk<Id = D>]) -> Result<(), Fault> {
        for step in &self.steps {
            for disk in disks {
                let outcome = match step {
                    Step::Zero(on, bytes) if *on == disk.id() => {
                        let shift = disk.block_shift();
                        disk.zero(bytes.start >> shift..bytes.end >> shift).await
                    }
                    Step::Write(on, offset, bytes, part) if *on == disk.id() => {
                        write_bytes(disk, *offset, &bytes[part.clone()]).await
                    }
                    Step::Flush => disk.flush().await,
                    _ => continue,
                };
                outcome.ok_or_else(|| {
                    let cause = format_args!("a write to {disk} failed, or was given up");
                    Fault::new(cause, "check the drive, and try again; no volume is harmed")
                })?;
            }
        }
        Ok(())
    }
}

/// The rest of each block is written back as it was.
async fn write_bytes(disk: &impl WritableDisk, mut offset: u64, mut bytes: &[u8]) -> Option<()> {
    let block = SECTOR.max(1 << disk.block_shift());
    while !bytes.is_empty() {
        let skipped = offset as usize % block;
        let part = bytes.split_off(..bytes.len().min(MOST_BYTES - skipped))?;
        let (start, end) = (offset - skipped as u64, skipped + part.len());
        let mut blocks = (read_bytes(disk, start, end.next_multiple_of(block)).await).ok()?;
        blocks[skipped..end].copy_from_slice(part);
        disk.write(start >> disk.block_shift(), blocks).await?;
        offset += part.len() as u64;
    }
    Some(())
}
