//! The one seam to the machine: frames, a clock, and a PCI function's registers.

use core::ptr::NonNull;
use core::time::Duration;

/// The size of a frame, in bytes.
pub const PAGE_SIZE: usize = 4096;

/// A run of frames that is contiguous for both the CPU and devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frames {
    /// Where the CPU finds the first byte.
    pub cpu: NonNull<u8>,
    /// Where devices find it.
    pub bus: u64,
    /// The number of frames.
    pub count: usize,
}

/// Where one frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    /// Where the CPU finds it.
    pub cpu: NonNull<u8>,
    /// Where devices find it.
    pub bus: u64,
}

// SAFETY: these types only describe memory. Every access through them needs `unsafe`.
unsafe impl Send for Frames {}
// SAFETY: as above.
unsafe impl Sync for Frames {}
// SAFETY: as above.
unsafe impl Send for Page {}
// SAFETY: as above.
unsafe impl Sync for Page {}

/// A cheap handle to DMA memory and a clock.
///
/// # Safety
///
/// [`allocate`](Self::allocate) returns exactly the frames asked for. They are page-aligned,
/// coherent with every device, and used by nothing else until any clone releases them.
pub unsafe trait Platform: Clone + Send + Sync + 'static {
    /// Allocates `count` adjacent frames with any contents, or `None` if there is no such run.
    fn allocate(&self, count: usize) -> Option<Frames>;

    /// Takes frames back.
    ///
    /// # Safety
    ///
    /// `frames` is exactly what one call of [`allocate`](Self::allocate) returned, and neither
    /// the CPU nor a device will touch it again.
    unsafe fn release(&self, frames: Frames);

    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;
}

/// A platform together with BAR 0 of one PCI function.
///
/// # Safety
///
/// Every clone reaches the same function, which nothing else drives. A write reaches it after all
/// earlier stores to DMA memory.
pub unsafe trait Registers: Platform {
    /// Reads the 32-bit register at `offset`.
    fn read32(&self, offset: usize) -> u32;

    /// Writes the 32-bit register at `offset`.
    ///
    /// # Safety
    ///
    /// The write must not point the device at memory that the caller does not own.
    unsafe fn write32(&self, offset: usize, value: u32);
}

// SAFETY: a `Machine` promises the same.
#[cfg(feature = "erdma")]
unsafe impl<M: erdma::Machine> Platform for M {
    fn allocate(&self, count: usize) -> Option<Frames> {
        let erdma::Frames { cpu, bus, count } = erdma::Machine::allocate(self, count)?;
        Some(Frames { cpu, bus, count })
    }

    unsafe fn release(&self, Frames { cpu, bus, count }: Frames) {
        // SAFETY: the caller's promise.
        unsafe { erdma::Machine::release(self, erdma::Frames { cpu, bus, count }) }
    }

    #[inline]
    fn now(&self) -> Duration {
        erdma::Machine::now(self)
    }
}

// SAFETY: a `Machine` promises the same.
#[cfg(feature = "erdma")]
unsafe impl<M: erdma::Machine> Registers for M {
    #[inline]
    fn read32(&self, offset: usize) -> u32 {
        erdma::Machine::read32(self, offset)
    }

    #[inline]
    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { erdma::Machine::write32(self, offset, value) }
    }
}

impl Page {
    pub(crate) fn allocate(platform: &impl Platform) -> Option<Self> {
        let Frames { cpu, bus, .. } = platform.allocate(1)?;
        Some(Self { cpu, bus })
    }

    /// # Safety
    ///
    /// The page came from [`allocate`](Self::allocate), and nothing will touch it again.
    pub(crate) unsafe fn release(self, platform: &impl Platform) {
        let Self { cpu, bus } = self;
        // SAFETY: the caller's promise.
        unsafe { platform.release(Frames { cpu, bus, count: 1 }) }
    }
}
