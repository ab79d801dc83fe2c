//! What the test kernels share.
#![no_std]

extern crate alloc;

mod channel;
mod station;

use alloc::vec::Vec;
use core::time::Duration;

use boot::memory::{FRAME_SIZE, Frames, free_frames, set_heap_reserve};
use boot::{clock, cpu};

pub use channel::{Channel, Message, Place};
pub use station::{Connection, Node, Station};

/// How long to wait for a peer, which may be an emulated Linux on a busy workstation.
pub const PATIENCE: Duration = Duration::from_secs(120);
const NAP: Duration = Duration::from_micros(200);

/// Takes every other frame of the machine, so that no two free frames are adjacent.
pub fn fragment_memory() -> Vec<Frames> {
    set_heap_reserve(0);
    let mut frames = Vec::with_capacity(free_frames());
    frames.extend(core::iter::from_fn(|| Frames::zeroed(1)));
    frames.retain(|frame| frame.address().is_multiple_of(2 * FRAME_SIZE as u64));
    assert!(Frames::zeroed(2).is_none());
    frames
}

/// Asks `ready` until it gives something or `limit` has passed, and sleeps in between.
pub fn within<T>(limit: Duration, mut ready: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = clock::now() + limit;
    loop {
        let late = clock::now() > deadline;
        match ready() {
            None if !late => cpu::sleep(NAP),
            outcome => return outcome,
        }
    }
}

/// Waits until `done` holds, and fails the kernel if it never does.
#[track_caller]
pub fn wait_until(mut done: impl FnMut() -> bool) {
    within(PATIENCE, || done().then_some(())).expect("waited in vain");
}

/// Bytes that differ with the seed and with their place, and that repeat at no power of two.
pub fn pattern(seed: u32, length: usize) -> Vec<u8> {
    let byte = |index: usize| ((index + 7 * seed as usize) % 251 + 1) as u8;
    (0..length).map(byte).collect()
}
