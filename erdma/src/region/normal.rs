//! Regions that cover one range of a [`Memory`] for their whole life.

use super::sge::Window;
use super::{Access, Draft, Remote, Sge};
use crate::abi::command::{MrHighBits, MrMtt, MrType, RegisterMr};
use crate::abi::limits::{
    MAX_INLINE_PAGES, MAX_MR_PAGE_SHIFT, MIN_PAGE_SHIFT, MTT_ENTRIES_PER_PAGE,
};
use crate::lifecycle::{Object, Sealed};
use crate::memory::mtt::{Layout, Mtt, halves};
use crate::memory::resolve;
use crate::{Device, Error, Machine, Memory, Pd, Pending, Resource, Result};
use alloc::sync::Arc;
use core::ops::{Range, RangeBounds};

/// The width of the page count in the first format of REG_MR.
const PAGE_COUNT_BITS: u32 = 20;

/// A registered range of a [`Memory`], whose pages it keeps alive.
///
/// ```
/// # use erdma::{Access, Device, Machine, Memory, Pd, Qp};
/// # fn example<M: Machine>(device: &mut Device<M>, pd: &Pd, qp: &mut Qp<M>) -> erdma::Result<()> {
/// let memory = Memory::allocate(device.machine(), 8192)?;
/// let region = device.wait(device.register(pd, &memory, .., Access::LOCAL_WRITE))?;
/// qp.post_receive(region.sge(..4096)?, 0)?;
/// qp.post_receive(region.sge(4096..)?, 1)?;
/// qp.ring();
/// # Ok(()) }
/// ```
pub struct Region {
    window: Window,
    page_shift: u8,
    object: Arc<Object>,
}

impl Region {
    /// Names part of the region in a work request. Offsets count from the region's first byte.
    #[inline]
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Result<Sge<'_>> {
        self.window.sge(range)
    }

    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        self.window.start
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.window.size
    }

    /// The size of the pages that the adapter was given: the largest that fit the memory.
    pub fn page_size(&self) -> usize {
        1 << self.page_shift
    }
}

impl Sealed for Region {
    fn object(&self) -> &Object {
        &self.object
    }
}

impl Resource for Region {}

impl<M: Machine> Device<M> {
    /// Registers a range of `memory`, which may start and end anywhere.
    ///
    /// Without [`Info::multi_level_mtt`](crate::Info::multi_level_mtt), more than 512 scattered
    /// pages need adjacent frames for their table.
    pub fn register(
        &self,
        pd: &Pd,
        memory: &Memory,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Pending<Region> {
        Pending::start(|| {
            self.start_region(pd, memory, resolve(range, memory.size())?, access, None)
        })
    }

    /// As [`register`](Self::register), with the first byte at `address` for requests and peers.
    ///
    /// The address must lie as far into a 4 KiB page as the range starts. The driver's own
    /// addresses differ between devices, and this one need not. So an SGE of another device is not
    /// sure to fail: it may name this region, if their keys are equal.
    pub fn register_at(
        &self,
        pd: &Pd,
        memory: &Memory,
        range: impl RangeBounds<usize>,
        access: Access,
        address: u64,
    ) -> Pending<Region> {
        Pending::start(|| {
            self.start_region(
                pd,
                memory,
                resolve(range, memory.size())?,
                access,
                Some(address),
            )
        })
    }

    fn start_region(
        &self,
        pd: &Pd,
        memory: &Memory,
        range: Range<usize>,
        access: Access,
        address: Option<u64>,
    ) -> Result<Pending<Region>> {
        let size = range.len();
        Error::check_limit("bytes in a region", size, self.info().max_region_size)?;
        let backing = memory.share(self.machine().bus_domain())?;
        let (pages, offset) = memory.span(&range)?;
        let max_shift = match address {
            Some(address) => max_shift_at(address, pages[0].bus + offset as u64, size)?,
            None => MAX_MR_PAGE_SHIFT,
        };
        let layout = Layout::best(pages, offset, size, max_shift)?;
        let mut draft = Draft::new(self, pd, MrType::Normal, access)?;
        let mut window = Window::new(self.id(), draft.key(), layout.offset, size);
        window.start.address = address.unwrap_or(window.start.address);
        let page_shift = layout.page_shift;
        let mtt = self.describe(&mut draft.command, window, layout)?;
        Ok(draft.create((backing, mtt), move |object| Region {
            window,
            page_shift,
            object,
        }))
    }

    /// Builds the tables, and fills in where the region and its pages are.
    fn describe(&self, command: &mut RegisterMr, window: Window, layout: Layout) -> Result<Mtt> {
        let count = layout.entries.len();
        let (length, length_high) = halves(window.size as u64);
        let count_high = (count >> PAGE_COUNT_BITS) as u32;
        let needs_high_bits = length_high != 0 || count_high != 0;
        let multi_level = self.info().multi_level_mtt;
        if needs_high_bits && !multi_level {
            return Err(Error::Unsupported("regions of 4 GiB or more"));
        }
        let as_tree = needs_high_bits || (multi_level && count > MTT_ENTRIES_PER_PAGE);
        let mtt = match as_tree {
            true => Mtt::tree(self.machine(), layout.entries)?,
            false => Mtt::flat(self.machine(), &layout.entries, MAX_INLINE_PAGES)?,
        };
        command.start = window.start.address;
        command.length = length;
        command.pages = mtt.addresses;
        command.mtt = MrMtt::new()
            .with_page_shift(layout.page_shift)
            .with_level(mtt.level())
            .with_page_count(count as u32 % (1 << PAGE_COUNT_BITS));
        if as_tree {
            command.identity.set_version(1);
            let high_bits = MrHighBits::new().with_length(length_high);
            command.pages[1] = high_bits.with_page_count(count_high).into_bits();
        }
        Ok(mtt)
    }
}

/// The adapter takes a region's offset in its first page from its address. So pages can be only as
/// large as that address agrees with the first byte's on the `bus`.
fn max_shift_at(address: u64, bus: u64, size: usize) -> Result<u8> {
    if address.checked_add(size as u64 - 1).is_none() {
        return Err(Error::Invalid("the region's addresses wrap around"));
    }
    match (address ^ bus).trailing_zeros() as u8 {
        ..MIN_PAGE_SHIFT => Err(Error::Invalid(
            "a region's address must lie as far into a 4 KiB page as its range starts",
        )),
        shift => Ok(shift.min(MAX_MR_PAGE_SHIFT)),
    }
}
