//! The drive that `[state] drive` names. It holds a store from its first byte on.

use erdma::Machine;

use super::Unsaved;
use super::format::{self, MAGICS};
use super::port::BUFFER_SIZE;
use super::reader::Reader;
use drivers::{Drive, DriveQueue};

/// Opens the store on the drive with this serial number. A blank drive gets one.
pub(super) fn open<'a, M: Machine, Q: DriveQueue>(
    serial: &str,
    machine: &'a M,
    drives: &'a mut [Drive<Q>],
) -> Result<Reader<'a, M, Q>, Unsaved> {
    let mut named = drives.iter_mut().filter(|it| it.serial == serial);
    let (Some(drive), None) = (named.next(), named.next()) else {
        return Err(Unsaved::StateMissing);
    };
    let &disk = drive.disks.first().ok_or(Unsaved::StateMissing)?;
    if !Reader::<M, Q>::has_room(&disk, 0) {
        return Err(Unsaved::StateTooSmall);
    }
    let mut reader = Reader::new(machine, drive, disk, 0).ok_or(Unsaved::StateUnreadable)?;
    let label = reader.read_block(0).ok_or(Unsaved::StateUnreadable)?;
    if format::labelled_start(&label) == Some(0) {
        return Ok(reader);
    }
    for (offset, magic) in MAGICS {
        if (reader.read_block(offset)).is_none_or(|block| block.starts_with(&magic)) {
            return Err(Unsaved::StateUnreadable);
        }
    }
    if !is_blank(&mut reader).ok_or(Unsaved::StateUnreadable)? {
        return Err(Unsaved::StateForeign);
    } else if disk.geometry.read_only {
        return Err(Unsaved::ReadOnly);
    }
    // Nothing looks for a state drive by its label, so that needs no id.
    (reader.write_label(format::label([0; 16], 0))).ok_or(Unsaved::DriveFailed)?;
    log::info!("drive {serial:?} was blank, and is now the state drive");
    Ok(reader)
}

/// `None` if the drive cannot be read.
fn is_blank(reader: &mut Reader<'_, impl Machine, impl DriveQueue>) -> Option<bool> {
    let geometry = reader.disk.geometry;
    let size = geometry.blocks.saturating_mul(1 << geometry.block_shift);
    for place in labels::places_of_blankness(size, BUFFER_SIZE) {
        let bytes = reader.read(place.start, (place.end - place.start) as usize)?;
        if bytes.iter().any(|&byte| byte != 0) {
            return Some(false);
        }
    }
    Some(true)
}
