//! Polled virtio devices on PCI, modern and legacy-only alike.
//!
//! [`Net`] is a whole driver. [`Transport`] and [`Queue`] are the parts for another:
//!
//! ```no_run
//! use boot::virtio::{self, DeviceType, Transport};
//!
//! const FLUSH: u64 = 1 << 9;
//!
//! # fn run(mut system: boot::System) -> Result<(), virtio::Error> {
//! let is_disk = |function: &mut _| virtio::device_type(function) == Some(DeviceType::Block);
//! for function in system.pci.extract_if(.., is_disk) {
//!     let mut transport = Transport::new(function, FLUSH)?;
//!     let sectors = u64::from_le_bytes(transport.config(0));
//!     let queue = transport.queue(0, 256)?;
//!     transport.start();
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Device types and status bits are those of `virtio-drivers`. Its PCI transport and its queue
//! are not used: they lack legacy devices, fix the queue's size at compile time, and read a
//! register for each notification, under a borrow that cores cannot share.
#![allow(unsafe_code)]

mod interface;
mod net;
mod queue;
pub(crate) mod ring;
mod transport;

pub use net::{Net, ReceiveToken, TransmitToken};
pub use queue::Queue;
pub use ring::{Buffer, Used};
pub use transport::Transport;
pub use virtio_drivers::transport::DeviceType;

use crate::pci::{self, Function};

const VENDOR: u16 = 0x1af4;
const FIRST_LEGACY_ID: u16 = 0x1000;
const FIRST_MODERN_ID: u16 = 0x1040;
const SUBSYSTEM_IDS: u16 = 0x2c;

/// Why a virtio device cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The function is not a virtio device of the type that the driver is for.
    #[error("the function is not the right kind of virtio device")]
    WrongDevice,
    /// Its registers cannot be reached.
    #[error(transparent)]
    Pci(#[from] pci::Error),
    /// It did not finish its reset.
    #[error("the device did not finish its reset in time")]
    ResetTimedOut,
    /// It refused the features, or lacks one that the driver needs.
    #[error("the device and its driver cannot agree on features")]
    Features,
    /// The queue with this index is missing, is in use, or has an unusable size or doorbell.
    #[error("the device offers no usable queue {0}")]
    NoQueue(u16),
    /// There are no frames for a ring or for buffers.
    #[error("out of memory for the device's queues; give the machine more memory")]
    OutOfMemory,
    /// It completed a request that it did not hold.
    #[error("the device completed a request that it was never given")]
    BadCompletion,
}

/// What kind of virtio device a function is, if it is one.
pub fn device_type(function: &Function) -> Option<DeviceType> {
    let number = match function.ids() {
        (VENDOR, FIRST_LEGACY_ID..FIRST_MODERN_ID) => {
            (function.read_config(SUBSYSTEM_IDS) >> 16) as u16
        }
        (VENDOR, id) => id.checked_sub(FIRST_MODERN_ID)?,
        _ => return None,
    };
    DeviceType::try_from(number).ok()
}
