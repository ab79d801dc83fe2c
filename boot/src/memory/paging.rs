//! The one address space that all cores share.
//!
//! Pages are only ever added, so no core's TLB needs flushing. No page is both writable and
//! executable, and page 0 stays unmapped.

use core::ops::Range;

use spin::mutex::SpinMutex;
use x86_64::registers::control::{Cr3, Cr3Flags};
use x86_64::structures::paging::mapper::MapToError;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageSize, PageTable, PageTableFlags as Flags,
    PhysFrame, Size2MiB, Size4KiB,
};
use x86_64::{PhysAddr, VirtAddr};

use super::ranges::pages_around;
use super::{exhausted, frames, image};

/// The addresses that can be mapped at their own value.
const IDENTITY: Range<u64> = Size4KiB::SIZE..1 << 47;
pub(crate) const HEAP: Range<u64> = 0xffff_8000_0000_0000..0xffff_9000_0000_0000;
pub(crate) const STACKS: Range<u64> = 0xffff_9000_0000_0000..0xffff_a000_0000_0000;

const CODE: Flags = Flags::PRESENT;
const CONSTANTS: Flags = CODE.union(Flags::NO_EXECUTE);
const DATA: Flags = CONSTANTS.union(Flags::WRITABLE);
const REGISTERS: Flags = DATA.union(Flags::NO_CACHE).union(Flags::WRITE_THROUGH);

static TABLES: SpinMutex<Option<OffsetPageTable<'static>>> = SpinMutex::new(None);

struct Allocator;

// SAFETY: the frame allocator hands out each frame once.
unsafe impl FrameAllocator<Size4KiB> for Allocator {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        let address = PhysAddr::new(frames::allocate(1)?.as_ptr() as u64);
        Some(PhysFrame::containing_address(address))
    }
}

/// Builds the final page tables and moves to them.
///
/// # Safety
///
/// Called once, with the lowest free frames mapped. `ram` covers all that is in use outside
/// the image.
pub(super) unsafe fn init(ram: impl Iterator<Item = Range<u64>>) {
    let built = Allocator.allocate_frame().and_then(|root| {
        let table = root.start_address().as_u64() as *mut PageTable;
        // SAFETY: the frame is ours for good, and every table is mapped at its own address.
        *TABLES.lock() = Some(unsafe {
            table.write(PageTable::new());
            OffsetPageTable::new(&mut *table, VirtAddr::zero())
        });
        // The image comes first, because a page keeps the rights that it was first given.
        map_identity(image::code(), CODE)?;
        map_identity(image::constants(), CONSTANTS)?;
        map_identity(image::variables(), DATA)?;
        for range in ram {
            map_identity(range.start.max(IDENTITY.start)..range.end, DATA)?;
        }
        Some(root)
    });
    let root = built.unwrap_or_else(|| exhausted("page tables"));
    // SAFETY: all that is in use keeps its address.
    unsafe { Cr3::write(root, Cr3Flags::empty()) };
}

/// Maps device registers, uncached, at their own address.
pub(crate) fn map_registers(start: u64, size: u64) -> Option<()> {
    map_identity(start..start.checked_add(size)?, REGISTERS)
}

/// Maps memory that is not in the RAM map, such as ACPI tables, at its own address.
pub(crate) fn map_firmware(start: u64, size: u64) -> Option<()> {
    map_identity(start..start.checked_add(size)?, DATA)
}

/// Backs the page at `address`, in [`HEAP`] or [`STACKS`], with a new frame.
pub(super) fn map_new_page(address: u64) -> Option<()> {
    let frame = frames::allocate(1)?;
    let mapped = map::<Size4KiB>(address, frame.as_ptr() as u64, DATA);
    if mapped != Some(true) {
        // SAFETY: the frame was never mapped or used.
        unsafe { frames::release(frame, 1) };
        return None;
    }
    Some(())
}

/// Maps what is not yet mapped of `bytes`, in large pages where they fit.
fn map_identity(bytes: Range<u64>, flags: Flags) -> Option<()> {
    let Range { mut start, end } = pages_around(bytes);
    if start < end && (start < IDENTITY.start || end > IDENTITY.end) {
        return None;
    }
    while start < end {
        let large = start.is_multiple_of(Size2MiB::SIZE) && end - start >= Size2MiB::SIZE;
        if large && map::<Size2MiB>(start, start, flags)? {
            start += Size2MiB::SIZE;
        } else {
            map::<Size4KiB>(start, start, flags)?;
            start += Size4KiB::SIZE;
        }
    }
    Some(())
}

/// Returns whether the place was vacant, or `None` if there is no frame for a table.
fn map<S: PageSize>(page: u64, frame: u64, flags: Flags) -> Option<bool>
where
    OffsetPageTable<'static>: Mapper<S>,
{
    let page = Page::<S>::containing_address(VirtAddr::new(page));
    let frame = PhysFrame::containing_address(PhysAddr::new(frame));
    let parents = Flags::PRESENT | Flags::WRITABLE;
    let mut tables = TABLES.lock();
    let tables = tables.as_mut()?;
    // SAFETY: a new mapping changes no existing one, and makes no reference to its memory.
    match unsafe { tables.map_to_with_table_flags(page, frame, flags, parents, &mut Allocator) } {
        Ok(flush) => {
            flush.ignore();
            Some(true)
        }
        Err(MapToError::FrameAllocationFailed) => None,
        Err(MapToError::PageAlreadyMapped(_) | MapToError::ParentEntryHugePage) => Some(false),
    }
}
