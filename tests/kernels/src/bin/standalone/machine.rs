//! The driver's machine trait, in a kernel that sees memory through a window at a high address.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc, dealloc};
use core::ptr::NonNull;
use core::time::Duration;

use erdma::{DEVICE_ID, Frames, Machine, PAGE_SIZE, VENDOR_ID};
use x86_64::instructions::port::Port;

use crate::runtime::{self, WINDOW};

const PCI_IDS: u32 = 0x00;
const PCI_COMMAND: u32 = 0x04;
const PCI_BAR_0: u32 = 0x10;
const PCI_BAR_FLAGS: u32 = 0xf;
const MEMORY_AND_BUS_MASTER: u32 = 0b110;

#[derive(Clone, Copy)]
pub struct Board {
    /// Where the CPU finds BAR 0.
    registers: usize,
}

impl Board {
    /// Finds the adapter on bus 0. QEMU's BIOS has placed its BARs below 4 GiB.
    pub fn find() -> Option<Self> {
        let ids = u32::from(DEVICE_ID) << 16 | u32::from(VENDOR_ID);
        // SAFETY: nothing else uses configuration space, and only the adapter is changed.
        unsafe {
            let config = |slot: u32, offset: u32| {
                Port::new(0xcf8).write(1 << 31 | slot << 11 | offset);
                Port::<u32>::new(0xcfc)
            };
            let slot = (0..32).find(|&slot| config(slot, PCI_IDS).read() == ids)?;
            config(slot, PCI_COMMAND).write(MEMORY_AND_BUS_MASTER);
            let bar = config(slot, PCI_BAR_0).read() & !PCI_BAR_FLAGS;
            let registers = WINDOW + bar as usize;
            Some(Self { registers })
        }
    }

    fn register<T>(self, offset: usize) -> *mut T {
        (self.registers + offset) as *mut T
    }

    /// # Safety
    ///
    /// As for [`Machine::write32`].
    unsafe fn write<T>(self, offset: usize, value: T) {
        core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
        // SAFETY: the driver names only registers in BAR 0.
        unsafe { self.register::<T>(offset).write_volatile(value) }
    }
}

fn layout(count: usize) -> Option<Layout> {
    let size = count.checked_mul(PAGE_SIZE).filter(|&size| size > 0)?;
    Layout::from_size_align(size, PAGE_SIZE).ok()
}

// SAFETY: only the driver uses the adapter, and `write` orders stores. The heap lies in the
// window, so each block of it is contiguous for the adapter too.
unsafe impl Machine for Board {
    fn read32(&self, offset: usize) -> u32 {
        // SAFETY: the driver names only registers in BAR 0.
        unsafe { self.register::<u32>(offset).read_volatile() }
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller answers for the value.
        unsafe { self.write(offset, value) }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller answers for the value.
        unsafe { self.write(offset, value) }
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        // SAFETY: the layout is not empty.
        let cpu = NonNull::new(unsafe { alloc(layout(count)?) })?;
        let bus = (cpu.addr().get() - WINDOW) as u64;
        Some(Frames { cpu, bus, count })
    }

    unsafe fn release(&self, frames: Frames) {
        // SAFETY: `allocate` made these frames with this layout.
        unsafe { dealloc(frames.cpu.as_ptr(), layout(frames.count).unwrap()) }
    }

    fn now(&self) -> Duration {
        runtime::now()
    }
}
