//! What the test kernels share.
#![no_std]

extern crate alloc;

use alloc::vec::Vec;

use boot::memory::{FRAME_SIZE, Frames, free_frames};

/// Takes every other frame of the machine, so that no two free frames are adjacent.
pub fn fragment_memory() -> Vec<Frames> {
    let mut frames = Vec::with_capacity(free_frames());
    frames.extend(core::iter::from_fn(|| Frames::zeroed(1)));
    frames.retain(|frame| frame.address().is_multiple_of(2 * FRAME_SIZE as u64));
    frames
}
