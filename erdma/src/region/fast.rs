//! Regions that a work request points at new pages, with no command.
#![allow(unsafe_code)]

use super::sge::Window;
use super::{Access, Draft, Remote, Sge};
use crate::abi::command::{MrMtt, MrType};
use crate::abi::limits::{MAX_FAST_REGISTER_PAGES, MAX_INLINE_PAGES, MIN_PAGE_SHIFT};
use crate::abi::work::{RegisterAttributes, RegisterWqe, Stag};
use crate::device::DeviceId;
use crate::lifecycle::{Object, Sealed};
use crate::memory::ring::Block;
use crate::memory::{Backing, resolve};
use crate::{
    Device, Error, Lease, Machine, Memory, PAGE_SIZE, Pd, Pending, Pool, Resource, Result,
};
use alloc::{sync::Arc, vec::Vec};
use core::ops::{Range, RangeBounds};
use spin::Mutex;

/// What Linux creates a fast region with, in case the adapter allows a mapping no more. The region
/// starts invalid, so this exposes nothing.
const ACCESS_AT_CREATION: Access = Access::READ_SINK.union(Access::REMOTE_READ);

/// Keeps a fast region on the adapter, with its number, table and pages, and keeps it from being
/// mapped again. A QP has one for each registration that the adapter may not have run yet.
pub(crate) type Hold = Arc<Arc<Object>>;

/// A region that is pointed at pages, used, invalidated and used again, all by work requests.
///
/// [`map`](Self::map) picks the pages and a fresh key, and [`Request::register`] makes them
/// valid. Before it is mapped again the region must have been invalidated: by
/// [`Request::invalidate`], by [`Request::read_with_invalidate`] or by the peer. Wait for the
/// completion that says so: the adapter may read the list of pages until then.
///
/// ```
/// # use erdma::{Access, FastRegion, Machine, Memory, Qp, Remote, Request};
/// fn fetch(
///     qp: &mut Qp<impl Machine>,
///     sink: &mut FastRegion,
///     memory: &Memory,
///     source: Remote,
/// ) -> erdma::Result<()> {
///     sink.map(memory, 512..8192, Access::READ_SINK)?;
///     let read = Request::read_with_invalidate(sink.sge(..)?, source);
///     Ok(qp.post_batch([Request::register(sink), read.signalled()])?)
/// }
/// ```
///
/// An SGE cannot outlive the key that it was made with:
///
/// ```compile_fail,E0502
/// # use erdma::{Access, FastRegion, Machine, Memory, Qp};
/// # fn example(qp: &mut Qp<impl Machine>, region: &mut FastRegion, memory: &Memory) -> erdma::Result<()> {
/// let stale = region.sge(..)?;
/// region.map(memory, .., Access::LOCAL_WRITE)?;
/// qp.post_receive(stale, 0)
/// # }
/// ```
///
/// [`Request::register`]: crate::Request::register
/// [`Request::invalidate`]: crate::Request::invalidate
/// [`Request::read_with_invalidate`]: crate::Request::read_with_invalidate
pub struct FastRegion {
    window: Window,
    attributes: RegisterAttributes,
    inline_pages: Block,
    table: Memory,
    max_pages: usize,
    /// Whether the driver, not the caller, answers for the mapped pages.
    guarded: bool,
    mapped_memory: Arc<Mutex<Vec<Arc<Backing>>>>,
    bus_domain: usize,
    device: DeviceId,
    object: Hold,
}

impl FastRegion {
    /// Points the region at a range of `memory`, under a fresh key.
    ///
    /// The driver cannot see every invalidation. So the region keeps each [`Memory`] that it has
    /// ever mapped alive until it is destroyed: map ranges of a few long-lived ones.
    ///
    /// This fails while a registration of the last mapping is posted and not retired.
    pub fn map(
        &mut self,
        memory: &Memory,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<()> {
        self.map_pieces(&[(memory, resolve(range, memory.size())?)], access)
    }

    /// As [`map`](Self::map), with a range of a [`Lease`]. The units that it touches stay
    /// allocated until the region is destroyed, even if the pool shrinks.
    pub fn map_lease<M: Machine>(
        &mut self,
        pool: &Pool<M>,
        lease: &Lease,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<()> {
        let pieces = pool.pieces(lease, range)?.collect::<Result<Vec<_>>>()?;
        self.map_pieces(&pieces, access)
    }

    /// As [`map`](Self::map), with several ranges that appear as one.
    ///
    /// The adapter maps whole pages, so they must meet at page boundaries: only the first may start
    /// within a page, and only the last may end within one.
    pub fn map_pieces(&mut self, pieces: &[(&Memory, Range<usize>)], access: Access) -> Result<()> {
        if Arc::get_mut(&mut self.object).is_none() {
            return Err(Error::Invalid(
                "the region's last registration is outstanding: retire it before mapping again",
            ));
        }
        let offset = pieces.first().map_or(0, |first| first.1.start % PAGE_SIZE);
        let mut length = 0;
        for (memory, range) in pieces {
            memory.span(range)?;
            memory.backing().check_domain(self.bus_domain)?;
            if length > 0 && !(range.start | (offset + length)).is_multiple_of(PAGE_SIZE) {
                return Err(Error::Invalid(
                    "the pieces of a mapping must meet at page boundaries",
                ));
            }
            length += range.len();
        }
        let mut mapped = self.mapped_memory.lock();
        for backing in pieces.iter().map(|piece| piece.0.backing()) {
            if !mapped.iter().any(|held| Arc::ptr_eq(held, backing)) {
                mapped.push(backing.clone());
            }
        }
        drop(mapped);
        let spans = pieces.iter().flat_map(|(memory, range)| memory.span(range));
        let pages = spans.flat_map(|(pages, _)| pages).map(|page| page.bus);
        // SAFETY: the adapter's object now holds the pages, and `Memory` lends no references.
        unsafe { self.map_pages(pages, offset, length, access) }?;
        self.guarded = true;
        Ok(())
    }

    /// Points the region at `length` bytes, under a fresh key. They start `offset` bytes into the
    /// first of `pages`, which are the bus addresses of 4 KiB pages. Spare pages are ignored.
    ///
    /// # Safety
    ///
    /// From when the registration is posted, the pages stay allocated and no reference covers
    /// them. That lasts until the region's invalidation has completed, or until both the region
    /// and the QP have been destroyed on the adapter. The region is not mapped again before then.
    /// No registration of an earlier mapping is outstanding, and this one is posted only on a QP
    /// of the region's own device.
    #[inline]
    pub unsafe fn map_pages(
        &mut self,
        pages: impl IntoIterator<Item = u64>,
        offset: usize,
        length: usize,
        access: Access,
    ) -> Result<()> {
        if offset >= PAGE_SIZE || length == 0 {
            return Err(Error::Invalid(
                "a mapping must have a byte in its first page",
            ));
        }
        let count = offset.saturating_add(length).div_ceil(PAGE_SIZE);
        Error::check_limit("pages in this fast region", count, self.max_pages)?;
        // A failure from here on leaves nothing that can be registered.
        self.window.size = 0;
        let in_table = count > MAX_INLINE_PAGES;
        let mut pages = pages.into_iter();
        for index in 0..count {
            let page = pages.next();
            let page = page.ok_or(Error::Invalid("too few pages for the mapping"))?;
            if in_table {
                (self.table).write(index * size_of::<u64>(), &page.to_le_bytes())?;
            } else {
                self.inline_pages[index] = page;
            }
        }
        let stag = Stag::from_bits(self.key());
        let stag = stag.with_key(stag.key().wrapping_add(1));
        self.window = Window::new(self.device, stag.into_bits(), offset as u64, length);
        self.attributes = RegisterAttributes::new()
            .with_rights(access.rights())
            .with_mtt_level(in_table.into())
            .with_page_count(count as u32);
        self.guarded = false;
        Ok(())
    }

    /// Names part of the mapped bytes in a work request.
    #[inline]
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Result<Sge<'_>> {
        self.window.sge(range)
    }

    /// What a peer needs to reach the first mapped byte.
    #[inline]
    pub fn remote(&self) -> Remote {
        self.window.start
    }

    /// The current key.
    #[inline]
    pub fn key(&self) -> u32 {
        self.window.start.key
    }

    /// The most pages that a mapping can touch.
    #[inline]
    pub fn max_pages(&self) -> usize {
        self.max_pages
    }

    /// The WQE that makes the mapping valid, and the pages if they go with it.
    #[inline]
    pub(crate) fn registration(&self) -> (RegisterWqe, Option<Block>) {
        let wqe = RegisterWqe {
            start: self.window.start.address,
            length: self.window.size as u32,
            stag: self.key(),
            attributes: self.attributes,
            ..RegisterWqe::default()
        };
        let inline = self.attributes.mtt_level() == 0;
        (wqe, inline.then_some(self.inline_pages))
    }

    /// Checks that there is a mapping to register.
    #[inline]
    pub(crate) fn check_mapped(&self) -> Result<()> {
        let mapped = (self.window.size != 0).then_some(());
        mapped.ok_or(Error::Invalid("map a fast region before registering it"))
    }

    /// What a registration must hold, if the driver answers for the mapped pages.
    #[inline]
    pub(crate) fn hold(&self) -> Option<&Hold> {
        self.guarded.then_some(&self.object)
    }
}

impl Sealed for FastRegion {
    fn object(&self) -> &Object {
        &self.object
    }
}

impl Resource for FastRegion {}

impl<M: Machine> Device<M> {
    /// Creates a fast region for mappings that touch up to `max_pages`. It takes one frame.
    pub fn create_fast_region(&self, pd: &Pd, max_pages: usize) -> Pending<FastRegion> {
        Pending::start(|| {
            Error::check_limit("pages in a fast region", max_pages, MAX_FAST_REGISTER_PAGES)?;
            if max_pages == 0 {
                return Err(Error::Invalid("a fast region needs at least one page"));
            }
            let bus_domain = self.machine().bus_domain();
            let table = Memory::allocate(self.machine(), max_pages * size_of::<u64>())?;
            let mut draft = Draft::new(self, pd, MrType::FastRegister, ACCESS_AT_CREATION)?;
            draft.command.pages[0] = table.bus();
            draft.command.mtt = MrMtt::new()
                .with_page_shift(MIN_PAGE_SHIFT)
                .with_level(1)
                .with_page_count(max_pages as u32);
            let mapped_memory = Arc::<Mutex<_>>::default();
            let held = (table.share(bus_domain)?, mapped_memory.clone());
            let device = self.id();
            let window = Window::new(device, draft.key(), 0, 0);
            Ok(draft.create(held, move |object| FastRegion {
                window,
                attributes: RegisterAttributes::new(),
                inline_pages: Block::default(),
                table,
                max_pages,
                guarded: false,
                mapped_memory,
                bus_domain,
                device,
                object: Hold::new(object),
            }))
        })
    }
}
