//! A register-level model of a PCIe NVMe drive, for running its driver on the workstation.
//!
//! The model shares no definition with the driver, and panics at any rule that the driver breaks.

mod admin;
mod controller;
mod io;
mod memory;
mod spec;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use erdma::{Frames, Machine};

pub use controller::{Controller, Counters, Garble};
pub use io::{Io, Operation};
pub use memory::{Heap, Memory};
pub use spec::{Namespace, Spec};

/// The drive's PCI function. Clones are the same drive.
#[derive(Clone)]
pub struct NvmeModel {
    controller: Arc<Mutex<Controller>>,
    memory: Arc<dyn Memory>,
}

impl NvmeModel {
    /// A drive that reaches `memory`, and is running, as boot firmware leaves one.
    pub fn new(spec: Spec, memory: Arc<dyn Memory>) -> Self {
        Self {
            controller: Arc::new(Mutex::new(Controller::new(spec, Arc::clone(&memory)))),
            memory,
        }
    }

    /// The drive's insides, to look at or to upset.
    pub fn controller(&self) -> MutexGuard<'_, Controller> {
        self.controller
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

#[expect(unsafe_code, reason = "the trait is about DMA")]
// SAFETY: clones share one controller, its lock orders register writes after earlier stores, and
// `Memory` makes the same promises about frames.
unsafe impl Machine for NvmeModel {
    fn read32(&self, offset: usize) -> u32 {
        self.controller().read(offset)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        self.controller().write(offset, value);
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        let mut controller = self.controller();
        controller.write(offset, value as u32);
        controller.write(offset + 4, (value >> 32) as u32);
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        self.memory.allocate(count)
    }

    unsafe fn release(&self, frames: Frames) {
        self.controller().check_unused(frames);
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory.release(frames) };
    }

    /// Time passes only by being asked for, so that long waits are quick.
    fn now(&self) -> Duration {
        self.controller().tick()
    }
}
