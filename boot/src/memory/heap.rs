//! The global allocator.
//!
//! `rlsf` manages a range that grows a page at a time, from any free frames. Its time for a call
//! does not depend on what else is allocated. Two kinds of request go around it: small blocks are
//! recycled by size, and large ones take a run of frames, which they give back when freed.
//!
//! Every block is whole cache lines, so two cores never write one line through two blocks.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use rlsf::Tlsf;
use spin::mutex::SpinMutex;

use super::paging::{self, HEAP};
use super::{FRAME_SIZE, frames};

/// Blocks are multiples of this size, and aligned to it.
const GRAIN: usize = 64;
const LARGEST_SMALL: usize = 512;
const SMALLEST_LARGE: usize = 4 * FRAME_SIZE;
/// Small blocks are cut from slabs, which spares each a header.
const SLAB: Layout = Layout::new::<[u8; FRAME_SIZE]>();

static STATE: SpinMutex<State> = SpinMutex::new(State {
    list: Tlsf::new(),
    size: 0,
    spare: [None; LARGEST_SMALL / GRAIN],
});

/// A free small block, which holds the link to the next.
type Spare = Option<NonNull<u8>>;

struct State {
    /// With fewer than 64 size classes, it would not join each new page to the last.
    list: Tlsf<'static, u64, u16, 64, 16>,
    /// The bytes of the range that are mapped.
    size: usize,
    spare: [Spare; LARGEST_SMALL / GRAIN],
}

// SAFETY: the spare blocks belong to the heap, and to no core.
unsafe impl Send for State {}

impl State {
    fn allocate_small(&mut self, class: usize) -> Option<NonNull<u8>> {
        if self.spare[class].is_none() {
            let (slab, size) = (self.allocate_listed(SLAB)?, (class + 1) * GRAIN);
            for index in 0..SLAB.size() / size {
                // SAFETY: the block lies in the new slab.
                unsafe { self.recycle(class, slab.add(index * size)) };
            }
        }
        let block = self.spare[class]?;
        // SAFETY: `recycle` stored the link there.
        self.spare[class] = unsafe { block.cast::<Spare>().read() };
        Some(block)
    }

    /// # Safety
    ///
    /// `block` is unused, and of this class's size.
    unsafe fn recycle(&mut self, class: usize, block: NonNull<u8>) {
        // SAFETY: the smallest block has the size and alignment for a link.
        unsafe { block.cast::<Spare>().write(self.spare[class]) };
        self.spare[class] = Some(block);
    }

    fn allocate_listed(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let layout = whole_lines(layout)?;
        loop {
            if let Some(block) = self.list.allocate(layout) {
                return Some(block);
            }
            // It looks only in size classes that are sure to fit, which are a sixteenth apart.
            let room = layout.size() + layout.size() / 16 + 2 * layout.align();
            self.grow(room.div_ceil(FRAME_SIZE))?;
        }
    }

    fn grow(&mut self, pages: usize) -> Option<()> {
        // The heap never shrinks, so a hopeless request must not take every frame first.
        let page_tables = pages.div_ceil(FRAME_SIZE / size_of::<u64>());
        if pages + page_tables > frames::free_frames() {
            return None;
        }
        for _ in 0..pages {
            let end = HEAP.start + self.size as u64;
            paging::map_new_page(end)?;
            let page = NonNull::slice_from_raw_parts(NonNull::new(end as *mut u8)?, FRAME_SIZE);
            // SAFETY: the page at the heap's end has just been mapped, for the heap alone.
            unsafe {
                match self.size {
                    0 => _ = self.list.insert_free_block_ptr(page),
                    _ => _ = self.list.append_free_block_ptr(page),
                }
            }
            self.size += FRAME_SIZE;
        }
        Some(())
    }
}

fn whole_lines(layout: Layout) -> Option<Layout> {
    Some(layout.align_to(GRAIN).ok()?.pad_to_align())
}

fn small_class(layout: Layout) -> Option<usize> {
    let small = layout.size() <= LARGEST_SMALL && layout.align() <= GRAIN;
    small.then(|| layout.size().saturating_sub(1) / GRAIN)
}

fn allocate_large(layout: Layout) -> Option<NonNull<u8>> {
    let large = layout.size() >= SMALLEST_LARGE && layout.align() <= FRAME_SIZE;
    large.then(|| frames::allocate(layout.size().div_ceil(FRAME_SIZE)))?
}

/// The allocator that `entry!` installs.
pub struct Allocator;

// SAFETY: each of the three sources hands out a block once, with the layout's size and
// alignment, and `dealloc` tells from the layout and the address which source it was.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = match small_class(layout) {
            Some(class) => STATE.lock().allocate_small(class),
            None => allocate_large(layout).or_else(|| STATE.lock().allocate_listed(layout)),
        };
        block.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let listed = HEAP.contains(&(block as u64));
        // SAFETY: `alloc` returned this block for this layout, and its user is done with it.
        unsafe {
            let block = NonNull::new_unchecked(block);
            match small_class(layout) {
                Some(class) => STATE.lock().recycle(class, block),
                None if listed => STATE
                    .lock()
                    .list
                    .deallocate(block, layout.align().max(GRAIN)),
                None => frames::release(block, layout.size().div_ceil(FRAME_SIZE)),
            }
        }
    }
}
