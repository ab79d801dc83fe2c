//! A polled driver for PCIe NVMe drives.

mod admin;
mod function;
mod identify;
mod queue;
mod ring;

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use erdma::Machine;
use log::warn;
use nvmf::wire::Status;

use self::admin::Admin;
use self::function::Function;
pub use self::queue::NvmeQueue;
use super::Drive;

/// Why a drive could not be brought up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The drive lacks this.
    Unsupported(&'static str),
    /// A namespace has metadata, or blocks of a size that cannot be served.
    BlockFormat,
    /// The drive did not do this in the time that it is allowed.
    Timeout(&'static str),
    /// The drive reports a fatal state, or has left the bus.
    Fatal,
    /// The drive refused to do this.
    Command(&'static str, Status),
    /// There are no frames for a queue.
    OutOfMemory,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsupported(feature) => write!(f, "it does not support {feature}"),
            Self::BlockFormat => f.write_str(
                "its format cannot be served; give it blocks of 512 to 4096 bytes and no metadata",
            ),
            Self::Timeout(step) => write!(f, "it did not {step} in time; check the drive"),
            Self::Fatal => f.write_str("it reports a fatal error; check the drive"),
            Self::Command(step, status) => {
                write!(f, "it would not {step} (status {:#05x})", status.code())
            }
            Self::OutOfMemory => f.write_str("its queues do not fit; add memory"),
        }
    }
}

impl core::error::Error for Error {}

/// Resets the drive behind `machine`, learns its disks and creates its queues. This blocks, and
/// changes nothing that the drive stores.
///
/// `queues` says how many queues to ask for, given the serial number. The drive may grant fewer.
/// It is stopped, and its memory released, when the last of them is dropped.
pub fn bring_up<M: Machine>(
    machine: M,
    location: impl fmt::Display,
    queues: impl FnOnce(&str) -> usize,
) -> Result<Drive<NvmeQueue<M>>, Error> {
    let mut function = Function::reset(machine)?;
    let mut admin = Admin::start(&mut function)?;
    let controller = identify::Controller::read(&mut admin)?;
    let description = format!("NVMe at {location}, {}", controller.model);

    let mut disks = Vec::new();
    for id in controller.namespaces(&mut admin)? {
        match controller.disk(&mut admin, id) {
            Ok(disk) => disks.extend(disk),
            Err(error @ (Error::BlockFormat | Error::Command(..))) => {
                warn!("{description}: skipping namespace {id}: {error}");
            }
            Err(error) => return Err(error),
        }
    }

    let rings = admin.create_queues(queues(&controller.serial))?;
    let function = Arc::new(function);
    let queues = rings
        .into_iter()
        .map(|ring| NvmeQueue::new(Arc::clone(&function), ring))
        .collect();
    Ok(Drive {
        serial: controller.serial,
        description,
        disks,
        queues,
    })
}
