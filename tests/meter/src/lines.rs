//! Finds the cache lines of the appliance's heap and frames that more than one core changes.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;

/// The firmware's heap starts each block on a line, and hands out whole lines.
pub(crate) const LINE: usize = 64;

type Blocks = BTreeMap<*const u8, usize>;

thread_local! {
    /// The size of each block that the appliance holds, once [`track`] has been called.
    static BLOCKS: ManuallyDrop<RefCell<Option<Blocks>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

unsafe extern "C" {
    /// Unlike Rust's comparisons, it may look at padding.
    fn memcmp(first: *const u8, second: *const u8, count: usize) -> c_int;
}

/// Does nothing when called from within itself, as the map's own allocations are.
fn with_blocks<T>(work: impl FnOnce(&mut Blocks) -> T) -> Option<T> {
    BLOCKS.with(|blocks| blocks.try_borrow_mut().ok()?.as_mut().map(work))
}

/// Starts to keep track of the appliance's blocks.
pub(crate) fn track() {
    BLOCKS.with(|blocks| blocks.replace(Some(Blocks::new())));
}

pub(crate) fn is_tracking() -> bool {
    with_blocks(|_| ()).is_some()
}

/// # Safety
///
/// The block stays allocated until it is given to [`forget`].
pub(crate) unsafe fn note(block: *const u8, size: usize) {
    with_blocks(|blocks| blocks.insert(block, size));
}

pub(crate) fn forget(block: *const u8) {
    with_blocks(|blocks| blocks.remove(&block));
}

/// A bit for each core that has changed a line.
#[derive(Default)]
pub(crate) struct Writers(HashMap<*const u8, u64>);

impl Writers {
    /// Runs `work`, and puts what it changes down to `core`.
    pub fn watch(&mut self, core: usize, work: impl FnOnce()) {
        let copy = |(&block, &size): (&*const u8, &usize)| {
            let mut copy = Box::<[u8]>::new_uninit_slice(size);
            // SAFETY: a block is allocated while it is in the map.
            unsafe { ptr::copy_nonoverlapping(block, copy.as_mut_ptr().cast(), size) };
            (block, copy)
        };
        let before: Option<Vec<_>> = with_blocks(|blocks| blocks.iter().map(copy).collect());
        work();
        with_blocks(|blocks| {
            for (block, copy) in before.iter().flatten() {
                if blocks.get(block) != Some(&copy.len()) {
                    continue;
                }
                for (start, old) in (0..).step_by(LINE).zip(copy.chunks(LINE)) {
                    let line = block.wrapping_add(start);
                    // SAFETY: the block is still allocated, and as long as its copy.
                    if unsafe { memcmp(line, old.as_ptr().cast(), old.len()) } != 0 {
                        *self.0.entry(line).or_default() |= 1 << core;
                    }
                }
            }
        });
    }

    pub fn shared_lines(&self) -> usize {
        self.0.values().filter(|it| it.count_ones() > 1).count()
    }
}
