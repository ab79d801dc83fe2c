//! Bringing a virtio device up (virtio 1.2, section 3.1.1).

use alloc::vec::Vec;

use virtio_drivers::transport::DeviceStatus;

use super::interface::Interface;
use super::ring::Layout;
use super::{Error, Queue};
use crate::pci::{Address, Function};

const VERSION_1: u64 = 1 << 32;
/// There is no IOMMU to program, so bus addresses are physical ones either way.
const ACCESS_PLATFORM: u64 = 1 << 33;
const ORDER_PLATFORM: u64 = 1 << 36;
/// The bits that each device type defines. The others change how rings work.
const DEVICE_FEATURES: u64 = ((1 << 24) - 1) | (u64::MAX << 50);
/// How often to read a configuration that keeps changing.
const CONFIG_TRIES: usize = 4;

const FOUND: DeviceStatus = DeviceStatus::ACKNOWLEDGE.union(DeviceStatus::DRIVER);

/// One virtio device: make it, take its [`queue`](Self::queue)s, then [`start`](Self::start) it.
///
/// It raises no interrupts. The queues work on after it is dropped.
#[derive(Debug)]
pub struct Transport {
    function: Function,
    interface: Interface,
    features: u64,
    /// The index, address and size of each queue that has been set up.
    queues: Vec<(u16, u64, u16)>,
}

impl Transport {
    /// Resets the device, and accepts those of the `wanted` feature bits that it offers.
    ///
    /// Only the bits that the device's type defines count. The transport chooses the rest.
    pub fn new(mut function: Function, wanted: u64) -> Result<Self, Error> {
        super::device_type(&function).ok_or(Error::WrongDevice)?;
        let interface = Interface::find(&mut function)?;
        interface.reset()?;
        function.enable_bus_mastering();
        Ok(Self {
            function,
            interface,
            features: agree(interface, with_transport(wanted))?,
            queues: Vec::new(),
        })
    }

    /// As [`new`](Self::new), once every queue has been dropped.
    pub(super) fn renegotiate(&mut self, wanted: u64) -> Result<(), Error> {
        self.interface.reset()?;
        self.queues.clear();
        self.features = agree(self.interface, with_transport(wanted))?;
        Ok(())
    }

    /// The function's address.
    pub fn address(&self) -> Address {
        self.function.address()
    }

    /// The feature bits that were agreed.
    pub fn features(&self) -> u64 {
        self.features
    }

    /// Whether the device has only the interface from before virtio 1.0.
    pub fn is_legacy(&self) -> bool {
        matches!(self.interface, Interface::Legacy(_))
    }

    /// Reads one field of `N` bytes, at `offset` in the device's own configuration. Numbers are
    /// little-endian, and bytes past its end are all ones.
    pub fn config<const N: usize>(&self, offset: usize) -> [u8; N] {
        let read = || self.interface.config(offset);
        // A field that changes between two accesses could be torn, so read until two agree.
        let mut value = read();
        for _ in 0..CONFIG_TRIES {
            if core::mem::replace(&mut value, read()) == value {
                break;
            }
        }
        value
    }

    /// Sets up the queue with that index, with at most `limit` descriptors on a modern device.
    /// A legacy device dictates the size.
    pub fn queue(&mut self, index: u16, limit: u16) -> Result<Queue, Error> {
        let queue = Queue::new(self.interface, index, limit)?;
        self.queues.push((index, queue.address(), queue.size()));
        Ok(queue)
    }

    /// Tells the device that its queues are set up. Notify none of them before this.
    pub fn start(&mut self) {
        let status = self.interface.status();
        self.interface.set_status(status | DeviceStatus::DRIVER_OK);
    }

    /// Whether the device has reported an error that only a reset clears. It reads a register.
    pub fn needs_reset(&self) -> bool {
        (self.interface.status()).contains(DeviceStatus::DEVICE_NEEDS_RESET)
    }

    /// Stops the device. If this succeeds, it has let go of every buffer, and its queues are dead.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.interface.reset()
    }

    /// As [`reset`](Self::reset), without the wait: it has succeeded once
    /// [`is_reset`](Self::is_reset) says so.
    pub fn begin_reset(&mut self) {
        self.interface.set_status(DeviceStatus::empty());
    }

    /// Whether the device has finished a reset. It reads a register.
    pub fn is_reset(&self) -> bool {
        self.interface.status().is_empty()
    }

    /// Starts a device that has been reset, with the features and the queues that it had.
    ///
    /// # Safety
    ///
    /// Every queue that it ever had has been [`clear`](Queue::clear)ed, and none is dropped before
    /// this returns.
    pub unsafe fn restart(&mut self) -> Result<(), Error> {
        if agree(self.interface, self.features)? != self.features {
            return Err(Error::Features);
        }
        for &(index, address, size) in &self.queues {
            let selected = self.interface.select_queue(index, size);
            (selected.filter(|&(offered, _)| offered == size)).ok_or(Error::NoQueue(index))?;
            // SAFETY: the ring is as new, and its queue resets the device before it frees it.
            unsafe { self.interface.enable_queue(address, Layout::new(size)) };
        }
        self.start();
        Ok(())
    }

    /// The PCI function, for its bus mastering.
    pub fn function(&mut self) -> &mut Function {
        &mut self.function
    }
}

fn with_transport(wanted: u64) -> u64 {
    wanted & DEVICE_FEATURES | VERSION_1 | ACCESS_PLATFORM | ORDER_PLATFORM
}

/// Greets a device that has been reset, and returns those of `wanted` that it offers.
fn agree(interface: Interface, wanted: u64) -> Result<u64, Error> {
    interface.set_status(DeviceStatus::ACKNOWLEDGE);
    interface.set_status(FOUND);
    let features = interface.negotiate(wanted);
    if let Interface::Modern { .. } = interface {
        interface.set_status(FOUND | DeviceStatus::FEATURES_OK);
        if !interface.status().contains(DeviceStatus::FEATURES_OK) || features & VERSION_1 == 0 {
            interface.set_status(FOUND | DeviceStatus::FAILED);
            return Err(Error::Features);
        }
    }
    Ok(features)
}
