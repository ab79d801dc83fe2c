//! One core's state for the storage behind one namespace.

use alloc::sync::Arc;

use dma::{Platform, Pool};
use drivers::Geometry;

use super::limit::Throttle;
use super::writes::{SharedWrites, Writes, WritesHandle};
use super::{Backing, BlockDevice, Counters, Device, Limit, ram};

/// What the control core decides about a volume.
pub(crate) struct VolumeSpec<P: Platform> {
    pub backing: Backing<P>,
    pub geometry: Geometry,
    /// Whether deallocated blocks must read as zeroes.
    pub deallocates_to_zero: bool,
    /// Whether every write is made durable, whatever its queue's view says.
    pub write_through: bool,
    pub limit: Option<Arc<Limit>>,
    /// `None` if there is one polling core.
    pub(super) writes: Option<Arc<SharedWrites>>,
    /// This core's own.
    pub counters: Arc<Counters>,
}

pub(crate) struct Volume<P: Platform> {
    pub(super) device: Device<P>,
    pub(super) geometry: Geometry,
    pub(super) deallocates_to_zero: bool,
    pub(super) write_through: bool,
    pub(super) writes: WritesHandle,
    pub lane: u32,
    pub throttle: Throttle,
    pub counters: Arc<Counters>,
    pub in_flight: InFlight,
}

impl<P: Platform> Volume<P> {
    pub fn vacant() -> Self {
        let geometry = ram::geometry(0, 512);
        Self {
            device: Device::Vacant,
            geometry,
            deallocates_to_zero: false,
            write_through: false,
            writes: WritesHandle::Own(Writes::new(geometry.block_shift)),
            lane: 0,
            throttle: Throttle::default(),
            counters: Arc::default(),
            in_flight: InFlight::default(),
        }
    }

    /// Its drives are among so many of each core's channels.
    pub fn reach(&self) -> usize {
        self.device.reach()
    }

    pub fn has_unflushed(&mut self) -> bool {
        self.writes.with(|it| !it.unflushed.is_empty())
    }

    /// A volume is vacant between two uses, so its claims are kept for as long as it has a spec.
    pub fn set(&mut self, spec: Option<VolumeSpec<P>>, pool: &mut Pool<P>) {
        let old = core::mem::replace(&mut self.device, Device::Vacant);
        let was_vacant = matches!(old, Device::Vacant);
        old.close(pool);
        self.throttle
            .set_limit(spec.as_ref().and_then(|it| it.limit.clone()));
        let Some(spec) = spec else { return };
        let block_shift = spec.geometry.block_shift;
        if was_vacant {
            let own = || WritesHandle::Own(Writes::new(block_shift));
            self.writes = spec.writes.map_or_else(own, WritesHandle::Shared);
        }
        self.device = Device::open(spec.backing, pool, block_shift);
        (self.geometry, self.counters) = (spec.geometry, spec.counters);
        (self.deallocates_to_zero, self.write_through) =
            (spec.deallocates_to_zero, spec.write_through);
        self.lane = self.device.lane();
    }
}

/// Counts a core's I/Os in the device, in two generations. So a quiesce can wait for the older
/// ones while new ones start.
#[derive(Default)]
pub(crate) struct InFlight {
    generation: u64,
    counts: [u32; 2],
}

impl InFlight {
    /// Gives what to [`leave`](Self::leave) with.
    #[inline(always)]
    pub(super) fn enter(&mut self) -> bool {
        let is_odd = self.generation % 2 == 1;
        self.counts[usize::from(is_odd)] += 1;
        is_odd
    }

    #[inline(always)]
    pub(super) fn leave(&mut self, is_odd: bool) {
        self.counts[usize::from(is_odd)] -= 1;
    }

    /// Names the I/Os that are in the device now.
    pub fn mark(&self) -> u64 {
        self.generation
    }

    /// Whether all those have ended.
    pub fn has_drained(&mut self, mark: u64) -> bool {
        while self.generation < mark + 2 && self.counts[(self.generation as usize + 1) % 2] == 0 {
            self.generation += 1;
        }
        self.generation >= mark + 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiesce_waits_for_older_ios_alone() {
        let mut in_flight = InFlight::default();
        let old = in_flight.enter();
        let first = in_flight.mark();
        assert!(!in_flight.has_drained(first));
        let new = in_flight.enter();
        let second = in_flight.mark();
        in_flight.leave(old);
        assert!(in_flight.has_drained(first) && !in_flight.has_drained(second));
        in_flight.enter();
        in_flight.leave(new);
        assert!(in_flight.has_drained(second));
    }
}
