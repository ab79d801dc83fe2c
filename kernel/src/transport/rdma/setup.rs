//! Creates a connection's objects on the adapter, without blocking.

use alloc::vec::Vec;

use dma::{Page, Slots};
use erdma::{
    Access, CqHandle, Device, FastRegion, Frames, Machine, Memory, PAGE_SIZE, Pd, Pending, Qp,
    QpOptions, Region,
};
use nvmf::{MAX_TRANSFER, QueuePlan};

use super::RdmaConnection;
use crate::transport::allocate_slots;

/// An object on its way, and then the outcome.
struct Awaited<T> {
    pending: Pending<T>,
    outcome: Option<erdma::Result<T>>,
}

impl<T> Awaited<T> {
    fn new(pending: Pending<T>) -> Self {
        Self {
            pending,
            outcome: None,
        }
    }

    fn has_ended(&mut self) -> bool {
        if self.outcome.is_none() {
            self.outcome = self.pending.poll();
        }
        self.outcome.is_some()
    }

    fn into_result(self) -> erdma::Result<T> {
        self.outcome.unwrap_or(Err(erdma::Error::Gone))
    }
}

/// Keys that are being made for a connection.
pub(super) struct NewKeys(Vec<Awaited<FastRegion>>);

impl NewKeys {
    /// How many a connection starts with. It gets as many again each time that it runs short.
    pub const FIRST: usize = 2;
    /// The most that a connection gets.
    pub const MOST: usize = 64;

    pub fn start<M: Machine>(device: &Device<M>, pd: &Pd, count: usize) -> Self {
        let pages = MAX_TRANSFER as usize / PAGE_SIZE;
        Self(
            (0..count)
                .map(|_| Awaited::new(device.create_fast_region(pd, pages)))
                .collect(),
        )
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.iter_mut().all(Awaited::has_ended)
    }

    pub fn into_keys(self) -> impl Iterator<Item = erdma::Result<FastRegion>> {
        self.0.into_iter().map(Awaited::into_result)
    }
}

const _: () = assert!(NewKeys::MOST <= erdma::MAX_OUTSTANDING_READS);

/// A connection's objects, while the adapter makes them.
pub(super) struct Setup<M: Machine> {
    plan: QueuePlan,
    slots: Slots<M>,
    qp: Awaited<Qp<M>>,
    region: Awaited<Region>,
    keys: NewKeys,
}

impl<M: Machine> Setup<M> {
    /// Four WQEBBs for each slot, and always room for the largest reply from scattered pages.
    fn qp_options(plan: &QueuePlan) -> QpOptions {
        let depth = usize::from(plan.depth);
        QpOptions::new((4 * depth).max(256), depth)
    }

    /// The room that the connection needs in its completion queue.
    pub fn cq_entries(plan: &QueuePlan) -> usize {
        Self::qp_options(plan).cq_entries()
    }

    pub fn start(
        device: &Device<M>,
        pd: &Pd,
        cq: &CqHandle,
        plan: QueuePlan,
        keys: usize,
    ) -> erdma::Result<Self> {
        let slots = allocate_slots(device.machine(), &plan).ok_or(erdma::Error::OutOfMemory)?;
        let (size, (pages, owner)) = (slots.range(plan.depth).start, slots.share());
        let frames =
            Vec::from_iter(
                pages
                    .iter()
                    .map(|&Page { cpu, bus }| Frames { cpu, bus, count: 1 }),
            );
        #[expect(unsafe_code, reason = "lets the adapter receive into the slots")]
        // SAFETY: `owner` keeps the frames. This `Memory` only registers them and is dropped
        // below, so the CPU reaches them through the slots alone.
        let memory = unsafe { Memory::lend(device.machine(), &frames, owner) }?;
        Ok(Self {
            plan,
            qp: Awaited::new(device.create_qp(pd, cq, Self::qp_options(&plan))),
            region: Awaited::new(device.register(pd, &memory, ..size, Access::LOCAL_WRITE)),
            keys: NewKeys::start(device, pd, keys),
            slots,
        })
    }

    pub fn has_ended(&mut self) -> bool {
        self.qp.has_ended() && self.region.has_ended() && self.keys.has_ended()
    }

    /// The connection, with its receives posted. On failure, what was made is destroyed again.
    pub fn finish(self, invalidates: bool) -> erdma::Result<(RdmaConnection<M>, Slots<M>)> {
        let Self {
            plan,
            slots,
            qp,
            region,
            keys,
        } = self;
        let (qp, region) = (qp.into_result()?, region.into_result()?);
        let keys = keys.into_keys().collect::<erdma::Result<_>>()?;
        Ok((
            RdmaConnection::new(qp, &plan, (&slots, region), keys, invalidates),
            slots,
        ))
    }
}
