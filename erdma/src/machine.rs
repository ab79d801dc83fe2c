//! The one seam between the driver and the kernel that hosts it.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::time::Duration;

/// The size of a frame, in bytes.
pub const PAGE_SIZE: usize = 4096;

/// A run of 4 KiB frames that is contiguous for both the CPU and the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frames {
    /// Where the CPU finds the first byte.
    pub cpu: NonNull<u8>,
    /// Where the device finds the first byte.
    pub bus: u64,
    /// The number of frames.
    pub count: usize,
}

// SAFETY: a `Frames` only describes memory. Every access through it needs `unsafe`.
unsafe impl Send for Frames {}
// SAFETY: as above.
unsafe impl Sync for Frames {}

/// One PCI function's BAR 0, DMA memory that the function can reach, and a clock.
///
/// The driver clones the value into each queue, so it should be a cheap handle.
///
/// # Safety
///
/// - Every clone reaches the same function, which nothing else drives, and has the same
///   [`bus_domain`](Self::bus_domain) for good.
/// - A register write reaches the device after all earlier stores to DMA memory.
/// - [`allocate`](Self::allocate) returns exactly the frames asked for, page-aligned on both
///   sides, readable and writable, coherent with the device, and used by nothing else until
///   they are released.
/// - A bus address means the same memory to all machines of one
///   [`bus_domain`](Self::bus_domain).
pub unsafe trait Machine: Clone + Send + Sync + 'static {
    /// Reads the 32-bit register at `offset` in BAR 0.
    fn read32(&self, offset: usize) -> u32;

    /// Writes the 32-bit register at `offset` in BAR 0.
    ///
    /// # Safety
    ///
    /// The write must not point the device at memory that the caller does not own.
    unsafe fn write32(&self, offset: usize, value: u32);

    /// Writes the 64-bit register at `offset` in BAR 0, as a single access.
    ///
    /// # Safety
    ///
    /// As for [`write32`](Self::write32).
    unsafe fn write64(&self, offset: usize, value: u64);

    /// Allocates `count` adjacent frames with any contents, or `None` if there is no such run.
    fn allocate(&self, count: usize) -> Option<Frames>;

    /// Takes frames back.
    ///
    /// # Safety
    ///
    /// `frames` is exactly what one call of [`allocate`](Self::allocate) returned, and neither
    /// the CPU nor the device will touch it again.
    unsafe fn release(&self, frames: Frames);

    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// The bytes of BAR 0 that are mapped. Only extended doorbells can lie past the default.
    fn bar_size(&self) -> usize {
        crate::abi::register::BAR0_SIZE
    }

    /// Tells apart functions whose bus addresses differ, as they may behind an IOMMU.
    ///
    /// A device refuses [`Memory`](crate::Memory) from another domain. The domain and the MAC
    /// address also tell [`Device::open`](crate::Device::open) which function it has.
    fn bus_domain(&self) -> usize {
        0
    }
}
