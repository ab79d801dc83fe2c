//! Physical frames, the heap and the address space.
//!
//! RAM is mapped at its physical address, which is also the address that devices use. The heap
//! and the stacks are mapped elsewhere, from frames that need not be adjacent, so only
//! [`Frames`] may be shown to a device.
//!
//! ```no_run
//! let before = boot::memory::free_frames();
//! let mut buffer = boot::memory::Frames::zeroed(4).expect("16 KiB are free");
//! buffer[0] = 1;
//! drop(buffer);
//! assert_eq!(boot::memory::free_frames(), before);
//! ```
#![allow(unsafe_code)]

mod bitmap;
pub(crate) mod frames;
pub(crate) mod heap;
pub(crate) mod image;
pub(crate) mod paging;
pub(crate) mod ranges;
pub(crate) mod stack;

pub use frames::{Frames, free_frames, set_heap_reserve, total_frames};

use crate::start::loader::Handover;

/// The size of a frame, in bytes.
pub const FRAME_SIZE: usize = 4096;

/// Stops the machine with one `fatal:` line, which says what the memory was for and the cure.
///
/// ```no_run
/// use boot::memory::{Frames, exhausted};
/// let table = Frames::zeroed(64).unwrap_or_else(|| exhausted("the routing table"));
/// ```
pub fn exhausted(purpose: impl core::fmt::Display) -> ! {
    let usable = (total_frames() * FRAME_SIZE) >> 20;
    crate::fatal(format_args!(
        "out of memory for {purpose} ({usable} MiB usable); give the machine more memory"
    ))
}

/// Starts the frame allocator and moves to the final page tables. The heap works afterwards.
///
/// # Safety
///
/// Called once, while the first 4 GiB are mapped at their own addresses.
pub(crate) unsafe fn init(handover: &Handover) {
    // SAFETY: nothing uses that RAM, and the caller vouches for the mapping.
    unsafe {
        frames::init(handover.unused_ram());
        paging::init(handover.ram.iter().chain(handover.lent.iter()));
    }
}
