//! Names a lease's bytes in work requests, with the driver answering for their pages.
#![allow(unsafe_code)]

use super::{Lease, Pool};
use crate::memory::Backing;
use crate::{DmaKey, Error, MAX_SGES, Machine, PAGE_SIZE, Result, Sge};
use alloc::sync::Arc;
use core::fmt;
use core::ops::RangeBounds;

/// A range of a [`Lease`], for a send, a write or
/// [`post_receive_leased`](crate::Qp::post_receive_leased). For the sink of a read, or for a peer,
/// use [`FastRegion::map_lease`](crate::FastRegion::map_lease).
///
/// The QP keeps the pages allocated until the work is retired, even if the pool shrinks or is
/// dropped. Detach the lease only then, or the work meets the bytes of the next.
///
/// ```
/// # use erdma::{Lease, Machine, Pool, Qp, Request};
/// fn send<M: Machine>(qp: &mut Qp<M>, pool: &Pool<M>, lease: &Lease) -> erdma::Result<()> {
///     let bytes = pool.bytes(lease, ..100, qp.dma_key())?;
///     qp.post(Request::send(&bytes).signalled())
/// }
/// ```
pub struct LeasedBytes<'a> {
    /// They never leave the crate, which posts them only with holds on `units`.
    sges: [Sge<'a>; MAX_SGES],
    /// The unit of each SGE.
    units: [Option<&'a Arc<Backing>>; MAX_SGES],
    count: usize,
}

impl<'a> LeasedBytes<'a> {
    #[inline]
    pub(crate) fn sges(&self) -> &[Sge<'a>] {
        &self.sges[..self.count]
    }

    pub(crate) fn units(&self) -> impl Iterator<Item = &'a Arc<Backing>> {
        self.units.into_iter().flatten()
    }

    /// Makes the last SGE `length` longer, if the bytes at `bus` in `unit` follow it.
    fn extend(&mut self, unit: &Arc<Backing>, bus: u64, length: u32) -> Option<()> {
        let last = self.count.checked_sub(1)?;
        let sge = &mut self.sges[last].raw;
        let follows =
            Arc::ptr_eq(self.units[last]?, unit) && sge.address + u64::from(sge.length) == bus;
        sge.length = sge.length.checked_add(length).filter(|_| follows)?;
        Some(())
    }
}

impl fmt::Debug for LeasedBytes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LeasedBytes").field(&self.sges()).finish()
    }
}

impl<M: Machine> Pool<M> {
    /// Names a range of a lease under `key`, which is [`Qp::dma_key`](crate::Qp::dma_key).
    ///
    /// The range may have up to [`MAX_SGES`] runs of adjacent pages. Post a longer one in parts.
    pub fn bytes(
        &self,
        lease: &Lease,
        range: impl RangeBounds<usize>,
        key: DmaKey,
    ) -> Result<LeasedBytes<'_>> {
        let mut bytes = LeasedBytes {
            sges: [Sge::EMPTY; _],
            units: [None; _],
            count: 0,
        };
        for piece in self.pieces(lease, range)? {
            let (memory, range) = piece?;
            let page = memory.pages()[range.start / PAGE_SIZE];
            let (bus, length) = (
                page.bus + (range.start % PAGE_SIZE) as u64,
                range.len() as u32,
            );
            if bytes.extend(memory.backing(), bus, length).is_none() {
                Error::check_limit("runs of adjacent pages", bytes.count + 1, MAX_SGES)?;
                // SAFETY: a QP holds the unit for as long as it has a request with this SGE, and
                // `Memory` lends no references. A key of another device names these same bytes, or
                // a region that the adapter checks, or nothing.
                bytes.sges[bytes.count] = unsafe { Sge::from_bus(bus, length, key) };
                bytes.units[bytes.count] = Some(memory.backing());
                bytes.count += 1;
            }
        }
        Ok(bytes)
    }
}
