//! Finds the drive that the loader read the area from.

use alloc::vec;
use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use erdma::Machine;

use super::Unsaved;
use super::format::{AREA_SIZE, Area, BLOCK, slot_offset};
use super::medium::Medium;
use super::port::Port;
use crate::config::Config;
use crate::drive::{Action, Disk, Drive, DriveQueue};

/// The smallest block. The label and a slot's header each lie within one.
const SECTOR: usize = 512;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Each disk that has the area's label, with its drive's place in `drives`.
pub(super) fn labelled<Q: DriveQueue>(
    area: Area<'_>,
    machine: &impl Machine,
    drives: &mut [Drive<Q>],
) -> Vec<(usize, Disk)> {
    let mut labelled = Vec::new();
    for (index, drive) in drives.iter_mut().enumerate() {
        for disk in drive.disks.clone() {
            if holds(area, 0, machine, drive, &disk) {
                labelled.push((index, disk));
            }
        }
    }
    labelled
}

pub(super) fn find<Q: DriveQueue>(
    area: Area<'_>,
    labelled: &[(usize, Disk)],
    ancestor: [u8; 32],
    config: &Config,
    machine: &impl Machine,
    drives: &mut [Drive<Q>],
) -> Result<Medium<Q>, Unsaved> {
    let (drive, disk) = match *labelled {
        [] => return Err(Unsaved::NotFound),
        [(index, disk)] => (&mut drives[index], disk),
        _ => return Err(Unsaved::Several),
    };
    // A copy of a medium that we have no driver for gives itself away by other slots.
    if !(0..2).all(|slot| holds(area, slot_offset(slot), machine, drive, &disk)) {
        return Err(Unsaved::NotFound);
    }
    if config.names_drive(&drive.serial) {
        return Err(Unsaved::Exported);
    }
    if disk.geometry.read_only {
        return Err(Unsaved::ReadOnly);
    }
    let port = Port::new(machine).ok_or(Unsaved::DriveFailed)?;
    Ok(Medium::new(area, ancestor, port, drive, disk))
}

/// Whether the disk has the same sector as `area` at this offset into it.
fn holds<Q: DriveQueue>(
    area: Area<'_>,
    offset: usize,
    machine: &impl Machine,
    drive: &mut Drive<Q>,
    disk: &Disk,
) -> bool {
    let block_size = 1 << disk.geometry.block_shift;
    let fits = (area.start + AREA_SIZE as u64).div_ceil(block_size as u64) <= disk.geometry.blocks;
    let Some(mut port) = (fits && block_size <= BLOCK)
        .then(|| Port::new(machine))
        .flatten()
    else {
        return false;
    };
    let place = area.start + offset as u64;
    if port
        .submit(&mut drive.queues, disk, Action::Read, place, block_size)
        .is_err()
    {
        return false;
    }
    let deadline = machine.now() + READ_TIMEOUT;
    while machine.now() < deadline {
        if let Some(outcome) = port.poll(&mut drive.queues, machine.now()) {
            let mut sector = vec![0; SECTOR];
            port.data().read(0, &mut sector);
            return outcome.is_ok() && sector == area.bytes[offset..][..SECTOR];
        }
    }
    log::warn!(
        "cannot use drive {:?}: it does not answer a read",
        drive.serial
    );
    // The read may yet complete, so the queues can be neither freed nor given to a worker.
    mem::forget(mem::take(&mut drive.queues));
    false
}
