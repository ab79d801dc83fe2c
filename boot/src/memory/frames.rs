//! The machine's frame allocator.

use core::ops::{Deref, DerefMut, Range};
use core::ptr::NonNull;
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering};

use spin::mutex::SpinMutex;

use super::bitmap::Bitmap;
use super::ranges::PageRanges;
use super::{FRAME_SIZE, exhausted};

/// Firmware keeps data here that not every memory map mentions, and cores start here.
const LOW_MEMORY: Range<u64> = 0..1 << 20;
/// What the entry code maps.
const EARLY_MEMORY: Range<u64> = 0..4 << 30;
const DEFAULT_HEAP_RESERVE: usize = (1 << 20) / FRAME_SIZE;

static BITMAP: SpinMutex<Option<Bitmap<'static>>> = SpinMutex::new(None);
static TOTAL: AtomicUsize = AtomicUsize::new(0);
static HEAP_RESERVE: AtomicUsize = AtomicUsize::new(DEFAULT_HEAP_RESERVE);

/// The number of frames that are free now.
pub fn free_frames() -> usize {
    BITMAP.lock().as_ref().map_or(0, Bitmap::free)
}

/// The number of frames that the allocator manages, free or not.
pub fn total_frames() -> usize {
    TOTAL.load(Ordering::Relaxed)
}

/// Sets how many free frames [`Frames`] and drivers must leave to the heap: 256 unless set.
///
/// They can report that memory has run out, whereas an exhausted heap is a panic.
pub fn set_heap_reserve(frames: usize) {
    HEAP_RESERVE.store(frames, Ordering::Relaxed);
}

/// Adjacent frames of RAM, which read as a byte slice and are freed when dropped.
#[derive(Debug)]
pub struct Frames {
    start: NonNull<u8>,
    count: usize,
}

// SAFETY: a `Frames` owns its memory, as a `Box<[u8]>` does.
unsafe impl Send for Frames {}
// SAFETY: as above.
unsafe impl Sync for Frames {}

impl Frames {
    /// Allocates `count` adjacent frames of zeros, or `None` if there is no such run or `count`
    /// is 0.
    pub fn zeroed(count: usize) -> Option<Self> {
        let start = allocate_above_reserve(count)?;
        // SAFETY: the frames are ours, and mapped.
        unsafe { start.write_bytes(0, count * FRAME_SIZE) };
        Some(Self { start, count })
    }

    /// The address of the first byte, for the CPU and for devices alike.
    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    /// The first byte. Use this, and not the slice, while a device may write to the frames.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Gives the frames up without freeing them, because a device may still use them.
    pub(crate) fn abandon(&mut self) {
        self.count = 0;
    }
}

impl Deref for Frames {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the frames are ours and initialised.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.count * FRAME_SIZE) }
    }
}

impl DerefMut for Frames {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the frames are ours and initialised.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.count * FRAME_SIZE) }
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated exactly these frames.
        unsafe { release(self.start, self.count) }
    }
}

/// Takes the lowest run of `count` frames, with whatever they hold.
pub(crate) fn allocate(count: usize) -> Option<NonNull<u8>> {
    allocate_leaving(count, 0)
}

/// As [`allocate`], for callers that must leave the heap its reserve.
pub(crate) fn allocate_above_reserve(count: usize) -> Option<NonNull<u8>> {
    allocate_leaving(count, HEAP_RESERVE.load(Ordering::Relaxed))
}

fn allocate_leaving(count: usize, reserve: usize) -> Option<NonNull<u8>> {
    let mut bitmap = BITMAP.lock();
    let bitmap = bitmap.as_mut()?;
    if count.saturating_add(reserve) > bitmap.free() {
        return None;
    }
    NonNull::new((bitmap.allocate(count)? * FRAME_SIZE) as *mut u8)
}

/// # Safety
///
/// The frames came from [`allocate`], and nothing will touch them again.
pub(crate) unsafe fn release(start: NonNull<u8>, count: usize) {
    let first = start.addr().get() / FRAME_SIZE;
    if let Some(bitmap) = BITMAP.lock().as_mut() {
        bitmap.release(first..first + count);
    }
}

/// # Safety
///
/// `unused` is RAM that nothing else will use, and the first 4 GiB are mapped.
pub(super) unsafe fn init(mut unused: PageRanges) {
    unused.remove(LOW_MEMORY);
    let frame = |address: u64| address as usize / FRAME_SIZE;
    let frames = unused.iter().last().map_or(0, |range| frame(range.end));
    let words = Bitmap::words_for(frames);
    let size = (words * size_of::<u64>()) as u64;
    let Some(home) = unused.find(size, EARLY_MEMORY) else {
        exhausted("the frame allocator")
    };
    unused.remove(home..home + size);

    // SAFETY: this RAM is mapped, and has just been set aside for good.
    let storage = unsafe { slice::from_raw_parts_mut(home as *mut u64, words) };
    let mut bitmap = Bitmap::new(storage, frames);
    for range in unused.iter() {
        bitmap.release(frame(range.start)..frame(range.end));
    }
    TOTAL.store(bitmap.free(), Ordering::Relaxed);
    *BITMAP.lock() = Some(bitmap);
}
