//! A polled driver for PCIe NVMe drives.

mod admin;
mod device;
mod function;
mod identify;
mod inspector;
mod queue;
mod quirks;
mod ring;

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use dma::Registers;
use log::warn;
use nvmf::wire::Status;

use self::admin::Admin;
use self::device::{NvmeDevice, Original};
use self::function::Function;
#[cfg(feature = "fuzz")]
pub use self::identify::fuzz_identify;
use self::inspector::Inspector;
pub use self::queue::NvmeQueue;
pub use self::quirks::Quirks;
use self::ring::Ring;
use super::watch::Watch;
use super::{Drive, Monitor, block_on};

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
    /// A namespace has more bytes than 64 bits can count.
    Capacity,
    /// After a reset it is another drive, or has other namespaces or limits.
    Changed,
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
            Self::Capacity => f.write_str("its size is impossible; check the drive"),
            Self::Changed => f.write_str(super::CHANGED),
        }
    }
}

impl core::error::Error for Error {}

/// Resets the drive behind `machine`, learns its disks and creates its queues. This blocks, and
/// changes nothing that the drive stores.
///
/// `queues` says how many queues to ask for, given the serial number. The drive may grant fewer.
/// It is stopped, and its memory released, when the last of them is dropped.
///
/// If it stops answering and will not reset either, it keeps its commands.
pub fn bring_up<M: Registers>(
    machine: M,
    location: impl fmt::Display,
    queues: impl FnOnce(&str) -> usize,
) -> Result<Drive<NvmeQueue<M>>, Error> {
    bring_up_with(machine, location, Quirks::default(), queues, |_| false)
}

/// As [`bring_up`], for a drive that can be cut off if it will not reset.
///
/// `bus_mastering` lets the drive reach memory or not, and tells whether that took effect. It
/// should be off at first: until its reset, the drive may have queues of an earlier kernel.
pub fn bring_up_with<M: Registers>(
    machine: M,
    location: impl fmt::Display,
    quirks: Quirks,
    queues: impl FnOnce(&str) -> usize,
    bus_mastering: impl FnMut(bool) -> bool + Send + 'static,
) -> Result<Drive<NvmeQueue<M>>, Error> {
    block_on(start(machine, location, quirks, queues, bus_mastering))
}

/// As [`bring_up_with`], a step in each poll.
pub async fn start<M: Registers>(
    machine: M,
    location: impl fmt::Display,
    quirks: Quirks,
    queues: impl FnOnce(&str) -> usize,
    mut bus_mastering: impl FnMut(bool) -> bool + Send + 'static,
) -> Result<Drive<NvmeQueue<M>>, Error> {
    let mut function = Function::reset(machine, quirks).await?;
    bus_mastering(true);
    let mut admin_ring = Admin::allocate_ring(&mut function)?;
    let mut admin = Admin::new(&function, &mut admin_ring);
    admin.start().await?;
    let controller = identify::Controller::read(&mut admin).await?;
    let description = format!("NVMe at {location}, {}", controller.model);

    let mut disks = Vec::new();
    for id in controller.namespaces(&mut admin).await? {
        match controller.disk(&mut admin, id).await {
            Ok(disk) => disks.extend(disk),
            Err(error @ (Error::BlockFormat | Error::Capacity | Error::Command(..))) => {
                warn!("{description}: skipping namespace {id}: {error}");
            }
            Err(error) => return Err(error),
        }
    }

    let smart = admin.smart().await?;
    let wanted = u16::try_from(queues(&controller.serial)).unwrap_or(u16::MAX);
    let rings = create_queues(&mut function, &mut admin_ring, wanted).await?;
    let function = Arc::new(function);
    let notice = Box::new(shutdown_notice(&function, &controller.serial));
    let monitor = Arc::new(Monitor::new(
        &controller.serial,
        &disks,
        rings.len(),
        notice,
    ));
    smart.inspect(|&it| monitor.report_smart(it));
    let mut device = Some(NvmeDevice {
        inspector: Inspector::new(admin_ring.clone()),
        function: Arc::clone(&function),
        original: Arc::new(Original {
            serial: controller.serial.clone(),
            model: controller.model.clone(),
            disks: disks.clone(),
            admin: admin_ring,
            rings: rings.clone(),
        }),
        bus_mastering: Box::new(bus_mastering),
        restart: None,
    });
    let queues = rings.into_iter().enumerate().map(|(index, ring)| {
        let slots = (ring.entries - 1) as u8;
        let mut watch = Watch::new(Arc::clone(&monitor), index, slots, device.take());
        watch.has_fua = controller.has_fua();
        NvmeQueue::new(Arc::clone(&function), ring, watch)
    });
    Ok(Drive {
        queues: queues.collect(),
        serial: controller.serial,
        description,
        disks,
    })
}

/// Creates `wanted` queue pairs, or as many as the drive and the memory allow if that is at least
/// one.
async fn create_queues<M: Registers>(
    function: &mut Function<M>,
    admin: &mut Ring,
    wanted: u16,
) -> Result<Vec<Ring>, Error> {
    let mut rings = Vec::new();
    if wanted == 0 {
        return Ok(rings);
    }
    let entries = function.max_entries().min(queue::MAX_ENTRIES);
    for id in 1..=Admin::new(function, admin).request_queues(wanted).await? {
        let ring = Ring::new(function, id, entries, queue::scratch_bytes(entries));
        let created = async {
            let ring = ring?;
            (Admin::new(function, admin).create_queue(id, &ring).await).map(|()| ring)
        };
        match created.await {
            Ok(ring) => rings.push(ring),
            Err(Error::Command(..) | Error::OutOfMemory) if !rings.is_empty() => break,
            Err(error) => return Err(error),
        }
    }
    Ok(rings)
}

/// It does not keep the drive running.
fn shutdown_notice<M: Registers>(function: &Arc<Function<M>>, serial: &str) -> impl Fn() + use<M> {
    let (function, serial) = (Arc::downgrade(function), String::from(serial));
    move || {
        if let Some(Err(error)) = function.upgrade().map(|function| function.shut_down()) {
            warn!("drive \"{serial}\": {error}");
        }
    }
}
