//! Keeps two devices from driving one function, and tells every device from every other.

use super::info::read_mac;
use crate::{Error, Machine, Result};
use alloc::vec::Vec;
use spin::Mutex;

/// A function's bus domain and MAC address.
type Function = (usize, [u8; 6]);

struct Registry {
    open: Vec<Function>,
    last: DeviceId,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    open: Vec::new(),
    last: DeviceId(0),
});

/// One opening of one function. Keys and QP numbers repeat between devices, and this never does.
#[derive(Clone, Copy)]
pub(crate) struct DeviceId(u64);

impl DeviceId {
    /// 1 TiB: a multiple of the largest page, and above every QP number.
    const STRIDE: u64 = 1 << 40;

    /// Where the first page of each of the device's regions appears. Peers learn no bus address
    /// from it, and the adapter finds another device's SGE out of bounds at no cost to a post.
    #[inline]
    pub fn region_base(self) -> u64 {
        self.0
    }

    /// A QP's number in the low half, made unique among all devices.
    #[inline]
    pub fn qualify(self, qp_number: u32) -> u64 {
        self.0 | u64::from(qp_number)
    }
}

/// The sole right to drive a function.
pub(super) struct Claim {
    function: Function,
    pub device: DeviceId,
}

impl Claim {
    pub fn new(machine: &impl Machine) -> Result<Self> {
        let function = (machine.bus_domain(), read_mac(machine));
        let mut registry = REGISTRY.lock();
        if registry.open.contains(&function) {
            return Err(Error::Invalid(
                "the adapter is open already: close its device first",
            ));
        }
        let next = registry.last.0.checked_add(DeviceId::STRIDE);
        let device = DeviceId(next.ok_or(Error::Exhausted("device ids"))?);
        registry.last = device;
        registry.open.push(function);
        Ok(Self { function, device })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        REGISTRY.lock().open.retain(|&open| open != self.function);
    }
}
