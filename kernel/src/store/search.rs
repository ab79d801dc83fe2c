//! Finds the drive that the loader read the configuration area from.

use alloc::vec::Vec;

use erdma::Machine;

use super::Unsaved;
use super::format::{Area, CONFIGURATION};
use super::reader::Reader;
use drivers::{Disk, Drive, DriveQueue};

/// The smallest block. The label and a slot's header each lie within one.
const SECTOR: usize = 512;

/// Each disk that has the area's label, with its drive's place in `drives`.
pub(super) fn labelled<Q: DriveQueue>(
    area: Area<'_>,
    machine: &impl Machine,
    drives: &mut [Drive<Q>],
) -> Vec<(usize, Disk)> {
    let mut labelled = Vec::new();
    for (index, drive) in drives.iter_mut().enumerate() {
        for disk in drive.disks.clone() {
            let reader = Reader::new(machine, drive, disk, area.start);
            if reader.is_some_and(|mut it| holds(&mut it, area, 0)) {
                labelled.push((index, disk));
            }
        }
    }
    labelled
}

pub(super) fn find<'a, M: Machine, Q: DriveQueue>(
    area: Area<'_>,
    labelled: &[(usize, Disk)],
    machine: &'a M,
    drives: &'a mut [Drive<Q>],
) -> Result<Reader<'a, M, Q>, Unsaved> {
    let (drive, disk) = match *labelled {
        [] => return Err(Unsaved::NotFound),
        [(index, disk)] => (&mut drives[index], disk),
        _ => return Err(Unsaved::Several),
    };
    let mut reader = Reader::new(machine, drive, disk, area.start).ok_or(Unsaved::DriveFailed)?;
    // A copy of a medium that we have no driver for gives itself away by other slots.
    let is_same = (0..2).all(|slot| holds(&mut reader, area, CONFIGURATION.offset(slot)));
    is_same.then_some(reader).ok_or(Unsaved::NotFound)
}

/// Whether the disk has the same sector as `area` at this offset into it.
fn holds(
    reader: &mut Reader<'_, impl Machine, impl DriveQueue>,
    area: Area<'_>,
    offset: usize,
) -> bool {
    (reader.read_block(offset)).is_some_and(|it| it[..SECTOR] == area.bytes[offset..][..SECTOR])
}
