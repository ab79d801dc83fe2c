//! Raw access to a function's registers and frames.
//!
//! The model touches only its arena, which stays mapped while the function lives, and does so
//! only inside these calls. So no register write or release can harm this process.
#![allow(unsafe_code)]

use erdma::{Frames, Machine, PAGE_SIZE};
use erdma_model::Function;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub fn write32(function: &Function, offset: usize, value: u32) {
    // SAFETY: see the module's comment.
    unsafe { function.write32(offset, value) }
}

pub fn write64(function: &Function, offset: usize, value: u64) {
    // SAFETY: see the module's comment.
    unsafe { function.write64(offset, value) }
}

/// Zeroed frames. They stay allocated until `release`.
#[derive(Clone)]
pub struct Buffer {
    function: Function,
    frames: Frames,
}

impl Buffer {
    pub fn dirty(function: &Function, count: usize) -> Self {
        Self {
            function: function.clone(),
            frames: function.allocate(count).unwrap(),
        }
    }

    pub fn new(function: &Function, count: usize) -> Self {
        let buffer = Self::dirty(function, count);
        buffer.put(0, &vec![0u8; count * PAGE_SIZE][..]);
        buffer
    }

    pub fn bus(&self) -> u64 {
        self.frames.bus
    }

    fn with<T>(&self, action: impl FnOnce(&mut [u8]) -> T) -> T {
        let Frames { cpu, count, .. } = self.frames;
        // SAFETY: the frames are mapped, and nothing else touches them during the call.
        action(unsafe { std::slice::from_raw_parts_mut(cpu.as_ptr(), count * PAGE_SIZE) })
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, offset: usize, value: &T) {
        self.with(|bytes| value.write_to_prefix(&mut bytes[offset..]).ok())
            .unwrap();
    }

    pub fn get<T: FromBytes>(&self, offset: usize) -> T {
        self.with(|bytes| T::read_from_prefix(&bytes[offset..]).unwrap().0)
    }

    pub fn release(&self) {
        // SAFETY: see the module's comment.
        unsafe { self.function.release(self.frames) }
    }
}
