//! Bounded windows onto a device's registers, in memory space and in I/O space.

use core::ptr::NonNull;
use core::sync::atomic::{Ordering, compiler_fence};

use volatile::VolatilePtr;
use x86_64::instructions::port::{Port, PortRead, PortWrite};

use crate::memory::paging;

/// The type of a register: `u8`, `u16`, `u32` or `u64`.
pub trait Word: sealed::Word {}

mod sealed {
    pub trait Word: Copy {
        const ONES: Self;
    }
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {}
        impl sealed::Word for $word {
            const ONES: Self = Self::MAX;
        }
    )*};
}
words!(u8, u16, u32, u64);

/// Whether a `T` at `offset` lies in a window of `size` bytes at `start`, and is aligned.
#[inline]
fn fits<T>(start: usize, size: usize, offset: usize) -> bool {
    let inside = offset < size && size - offset >= size_of::<T>();
    inside && (start + offset).is_multiple_of(size_of::<T>())
}

/// Memory-mapped registers.
///
/// Offsets often come from the device, so a bad one is no panic. An access that is outside the
/// window, or is not aligned, ends as one does that nothing on the bus claims: a read gives all
/// ones, and a write is dropped.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: the window is mapped on every core for good, and each access is one bus transaction.
unsafe impl Send for Registers {}
// SAFETY: as above.
unsafe impl Sync for Registers {}

impl Registers {
    pub(crate) const EMPTY: Self = Self {
        start: NonNull::dangling(),
        size: 0,
    };

    /// # Safety
    ///
    /// The range belongs to a device, and is not RAM.
    pub(crate) unsafe fn map(address: u64, size: usize) -> Option<Self> {
        paging::map_registers(address, size as u64)?;
        let start = NonNull::new(address as *mut u8)?;
        Some(Self { start, size })
    }

    /// The window's size, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The `size` bytes at `offset`, or `None` if they do not all lie in this window.
    pub fn narrow(&self, offset: usize, size: usize) -> Option<Self> {
        (offset.checked_add(size)? <= self.size).then(|| Self {
            start: self.start.map_addr(|start| start.saturating_add(offset)),
            size,
        })
    }

    /// Reads the register at `offset`, before any later load from memory.
    #[inline]
    pub fn read<T: Word>(&self, offset: usize) -> T {
        let value = self.register(offset).map_or(T::ONES, VolatilePtr::read);
        compiler_fence(Ordering::Acquire);
        value
    }

    /// Writes the register at `offset` in one access, after all earlier stores to memory.
    ///
    /// # Safety
    ///
    /// The write must not point the device at memory that the caller does not own.
    #[inline]
    pub unsafe fn write<T: Word>(&self, offset: usize, value: T) {
        // The CPU keeps stores in order, so only the compiler must be held back.
        compiler_fence(Ordering::Release);
        if let Some(register) = self.register(offset) {
            register.write(value);
        }
    }

    #[inline]
    fn register<T: Word>(&self, offset: usize) -> Option<VolatilePtr<'_, T>> {
        fits::<T>(self.start.addr().get(), self.size, offset)
            // SAFETY: the register is aligned and in the window, and any bits are a valid `T`.
            .then(|| unsafe { VolatilePtr::new(self.start.add(offset).cast()) })
    }
}

/// Registers in I/O space, of up to 32 bits. A bad offset ends as it does for [`Registers`].
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    start: u16,
    size: usize,
}

impl Ports {
    /// # Safety
    ///
    /// The ports belong to one device, unless `start` is 0 or the range is out of reach.
    pub(super) unsafe fn new(start: u32, size: u32) -> Option<Self> {
        let reachable = start != 0 && start.checked_add(size)? <= 1 << u16::BITS;
        reachable.then_some(Self {
            start: start as u16,
            size: size as usize,
        })
    }

    /// The window's size, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Reads the register at `offset`.
    pub fn read<T: Word + PortRead>(&self, offset: usize) -> T {
        // SAFETY: the port is in the device's window.
        (self.port(offset)).map_or(T::ONES, |mut port| unsafe { port.read() })
    }

    /// Writes the register at `offset`, after all earlier stores to memory.
    ///
    /// # Safety
    ///
    /// As for [`Registers::write`].
    pub unsafe fn write<T: Word + PortWrite>(&self, offset: usize, value: T) {
        compiler_fence(Ordering::Release);
        if let Some(mut port) = self.port(offset) {
            // SAFETY: the port is in the device's window, and the caller answers for the value.
            unsafe { port.write(value) };
        }
    }

    fn port<T>(&self, offset: usize) -> Option<Port<T>> {
        fits::<T>(self.start.into(), self.size, offset)
            .then(|| Port::new(self.start + offset as u16))
    }
}

#[cfg(test)]
impl Registers {
    /// RAM in a device's place.
    pub(crate) fn over(memory: &'static mut [u64]) -> Self {
        Self {
            size: size_of_val(memory),
            start: NonNull::from(memory).cast(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_access_leaves_its_window() {
        let mut memory = [0_u64; 4];
        let whole = Registers {
            start: NonNull::from(&mut memory).cast(),
            size: 32,
        };
        assert!(whole.narrow(8, 25).is_none() && whole.narrow(usize::MAX, 2).is_none());
        let window = whole.narrow(8, 12).unwrap();
        for offset in [0, 1, 4, 8, 12, 16, usize::MAX - 7] {
            // SAFETY: there is no device.
            unsafe { window.write(offset, 7_u64) };
            let expected = if offset == 0 { 7 } else { u64::MAX };
            assert_eq!(window.read::<u64>(offset), expected);
        }
        assert_eq!(window.read::<u32>(8), 0);
        assert_eq!(memory, [0, 7, 0, 0]);
    }
}
