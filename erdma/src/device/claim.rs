//! Keeps two devices from driving one function, and tells every device from every other.

use super::info::read_mac;
use crate::lifecycle::Context;
use crate::{Error, Machine, Result};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use spin::Mutex;

/// A function's bus domain and MAC address.
type Function = (usize, [u8; 6]);

struct Registry {
    open: Vec<Function>,
    /// The closed devices that objects have outlived.
    closed: Vec<(Function, Weak<Context>)>,
    last: DeviceId,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    open: Vec::new(),
    closed: Vec::new(),
    last: DeviceId(0),
});

/// One opening of one function. Keys and QP numbers repeat between devices, and this never does.
#[derive(Clone, Copy)]
pub(crate) struct DeviceId(u64);

impl DeviceId {
    /// 1 TiB, which is a multiple of the largest page.
    const STRIDE: u64 = 1 << 40;

    /// Where the first page of each of the device's regions appears. Peers learn no bus address
    /// from it, and the adapter finds another device's SGE out of bounds at no cost to a post.
    #[inline]
    pub fn region_base(self) -> u64 {
        self.0
    }
}

/// The sole right to drive a function.
pub(super) struct Claim {
    function: Function,
    pub device: DeviceId,
    /// What the objects that are made under this claim share.
    pub context: Arc<Context>,
    earlier: Vec<Weak<Context>>,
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
        let closed = registry.closed.iter().filter(|it| it.0 == function);
        Ok(Self {
            function,
            device,
            context: Arc::default(),
            earlier: closed.map(|it| it.1.clone()).collect(),
        })
    }

    /// Whether a core has yet to finish ringing a doorbell of an earlier device of the function.
    pub fn awaits_old_doorbell(&self) -> bool {
        let mut earlier = self.earlier.iter().filter_map(Weak::upgrade);
        earlier.any(|context| context.records.is_any_ringing())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock();
        registry.open.retain(|&open| open != self.function);
        registry.closed.retain(|it| it.1.strong_count() > 0);
        if Arc::strong_count(&self.context) > 1 {
            (registry.closed).push((self.function, Arc::downgrade(&self.context)));
        }
    }
}
