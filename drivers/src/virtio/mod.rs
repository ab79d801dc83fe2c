//! A polled driver for virtio drives, modern and legacy-only (virtio 1.2, section 5.2).

mod device;
mod envelope;
mod geometry;
mod queue;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::fmt;
use core::future::poll_fn;

use boot::pci::Function;
use boot::virtio::{self, Queue, Transport};

use self::device::VirtioDevice;
use self::envelope::Inquiry;
#[cfg(feature = "fuzz")]
pub use self::geometry::fuzz_configuration;
use self::geometry::{Features, Limits};
pub use self::queue::VirtioQueue;
use super::watch::Watch;
use super::{Disk, Drive, Monitor, printable};

/// The most descriptors to ask for in a queue. A small read or write takes three.
const MAX_DESCRIPTORS: u16 = 1024;

/// Why a drive could not be brought up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The device or one of its queues could not be set up.
    Transport(virtio::Error),
    /// Its blocks have this size, which cannot be served.
    BlockSize(u32),
    /// It cannot take two pages in one request.
    TinyRequests,
    /// It did not answer the request for its serial number.
    Timeout,
    /// It has more bytes than 64 bits can count.
    Capacity,
    /// After a reset it is another drive, or has another shape.
    Changed,
}

impl From<virtio::Error> for Error {
    fn from(error: virtio::Error) -> Self {
        Self::Transport(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(error) => error.fmt(f),
            Self::BlockSize(size) => {
                write!(
                    f,
                    "its blocks have {size} bytes; give it blocks of 512 to 4096"
                )
            }
            Self::TinyRequests => f.write_str(
                "it cannot take two pages in a request; raise its queue and segment sizes",
            ),
            Self::Timeout => f.write_str("it did not give its serial number in time; check it"),
            Self::Capacity => f.write_str("its size is impossible; check it"),
            Self::Changed => f.write_str(super::CHANGED),
        }
    }
}

impl core::error::Error for Error {}

/// Resets the drive and learns its serial number and shape. This changes nothing that the drive
/// stores.
///
/// If `exported` is true of the serial number, the drive gets `queues` queues or as many as it
/// has. Otherwise it is stopped again.
pub async fn start(
    function: Function,
    queues: usize,
    exported: impl FnOnce(&str) -> bool,
) -> Result<Drive<VirtioQueue>, Error> {
    let mut transport = Transport::new(function, Features::all().bits())?;
    let limits = Limits::read(&transport);
    // Only a running drive tells its serial number, and no queue can be added to one.
    let mut rings = create_rings(&mut transport, queues.min(limits.queues.into()) as u16)?;
    let smallest = rings.iter().map(Queue::size).fold(u16::MAX, u16::min);
    let geometry = limits.geometry(smallest)?;
    transport.start();

    let mut inquiry = Inquiry::new()?;
    inquiry.ask_serial(&mut rings[0])?;
    let serial = poll_fn(|_| inquiry.serial(&mut rings[0])).await?;
    let kind = if transport.is_legacy() {
        "legacy virtio"
    } else {
        "virtio"
    };
    let mut drive = Drive {
        serial: printable(&serial),
        description: format!("{kind} at {}", transport.address()),
        disks: vec![Disk { id: 1, geometry }],
        queues: Vec::new(),
    };
    if !exported(&drive.serial) {
        #[expect(unsafe_code, reason = "knows that the drive has answered")]
        // SAFETY: the request for the serial number has been popped.
        unsafe {
            inquiry.free();
        }
        return Ok(drive);
    }

    // virtio has no notice of a shutdown.
    let monitor = Monitor::new(&drive.serial, &drive.disks, rings.len(), Box::new(|| {}));
    let monitor = Arc::new(monitor);
    let mut device = Some(VirtioDevice {
        transport,
        inquiry,
        limits,
        serial,
        next_report: Default::default(),
    });
    for (index, ring) in rings.into_iter().enumerate() {
        let watch = |slots| Watch::new(Arc::clone(&monitor), index, slots, device.take());
        let queue = VirtioQueue::new(ring, geometry.block_shift, limits.segment_bytes, watch)?;
        drive.queues.push(queue);
    }
    Ok(drive)
}

/// At least one ring, and up to `count`.
fn create_rings(transport: &mut Transport, count: u16) -> Result<Vec<Queue>, Error> {
    let mut rings = vec![transport.queue(0, MAX_DESCRIPTORS)?];
    rings.extend((1..count).map_while(|index| transport.queue(index, MAX_DESCRIPTORS).ok()));
    Ok(rings)
}
