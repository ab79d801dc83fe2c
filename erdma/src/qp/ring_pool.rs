//! Shared send rings that come as QPs need them, and go with their QPs.

use super::SharedSendRing;
use crate::{Device, Error, Machine, Result};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

/// Rings that come and go together. Each QP on one of them keeps them all.
pub(super) type Unit = Arc<Vec<SharedSendRing>>;

/// The shape of a [`SendRingPool`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendRingPoolOptions {
    /// The size of each ring, in WQEBBs.
    pub wqebbs: usize,
    /// How many QPs share each ring before the pool grows.
    pub qps_per_ring: usize,
    /// The pool grows and shrinks by this many rings. Default: 1.
    pub unit: usize,
    /// It never holds fewer rings. Rounded up to whole units. Default: 0.
    pub min: usize,
    /// It never holds more, and then puts more QPs on each. Rounded down to whole units.
    /// Default: no limit.
    pub max: usize,
}

impl SendRingPoolOptions {
    /// Rings of `wqebbs`, one for each `qps_per_ring` QPs.
    pub fn new(wqebbs: usize, qps_per_ring: usize) -> Self {
        Self {
            wqebbs,
            qps_per_ring,
            unit: 1,
            min: 0,
            max: usize::MAX,
        }
    }
}

/// [`SharedSendRing`]s on demand.
///
/// It grows by a unit when every ring has its share of QPs. A unit above the minimum is released
/// when the adapter has destroyed the last of its QPs. A QP cannot move to another ring, so the
/// oldest units are filled first, which lets the newest drain.
///
/// ```
/// # use erdma::{CqHandle, Device, Machine, Pd, QpOptions, SendRingPool, SendRingPoolOptions};
/// # fn example(device: &mut Device<impl Machine>, pd: &Pd, cq: &CqHandle) -> erdma::Result<()> {
/// let mut rings = SendRingPool::new(device, SendRingPoolOptions::new(512, 16))?;
/// let options = QpOptions::sharing(&rings.take(device)?, 16);
/// let qp = device.wait(device.create_qp(pd, cq, options))?;
/// # Ok(()) }
/// ```
pub struct SendRingPool {
    options: SendRingPoolOptions,
    /// Oldest first.
    units: Vec<Weak<Vec<SharedSendRing>>>,
    _minimum: Vec<Unit>,
}

impl SendRingPool {
    /// Makes a pool for the QPs of `device`, and allocates its minimum.
    pub fn new<M: Machine>(device: &Device<M>, mut options: SendRingPoolOptions) -> Result<Self> {
        options.max -= options.max.checked_rem(options.unit).unwrap_or(options.max);
        if options.max == 0 || options.min > options.max || options.qps_per_ring == 0 {
            return Err(Error::Invalid(
                "a ring must take a QP, and a pool's maximum must hold one unit and its minimum",
            ));
        }
        let units = (0..options.min.div_ceil(options.unit)).map(|_| new_unit(device, &options));
        let minimum = units.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            options,
            units: minimum.iter().map(Arc::downgrade).collect(),
            _minimum: minimum,
        })
    }

    /// The rings that the pool holds now.
    pub fn size(&self) -> usize {
        self.units.iter().filter(|it| it.strong_count() > 0).count() * self.options.unit
    }

    /// The ring for one more QP, growing if it must. The value counts as a QP until it is dropped.
    pub fn take<M: Machine>(&mut self, device: &Device<M>) -> Result<SharedSendRing> {
        self.units.retain(|unit| unit.strong_count() > 0);
        let mut emptiest: Option<(usize, SharedSendRing)> = None;
        for unit in self.units.iter().filter_map(Weak::upgrade) {
            let (users, ring) = emptiest_of(&unit);
            device.check_own(&ring.context)?;
            if users < self.options.qps_per_ring {
                return Ok(ring);
            }
            if emptiest.as_ref().is_none_or(|best| users < best.0) {
                emptiest = Some((users, ring));
            }
        }
        if let Some((_, ring)) = emptiest.filter(|_| self.size() >= self.options.max) {
            return Ok(ring);
        }
        let unit = new_unit(device, &self.options)?;
        self.units.push(Arc::downgrade(&unit));
        Ok(emptiest_of(&unit).1)
    }
}

fn new_unit<M: Machine>(device: &Device<M>, options: &SendRingPoolOptions) -> Result<Unit> {
    let rings = (0..options.unit).map(|_| device.create_shared_send_ring(options.wqebbs, None));
    rings.collect::<Result<_>>().map(Arc::new)
}

/// The ring with the fewest users, and their number. The value keeps the unit.
fn emptiest_of(unit: &Unit) -> (usize, SharedSendRing) {
    let emptiest = unit.iter().min_by_key(|ring| ring.users());
    let emptiest = emptiest.expect("`new` refuses a unit of no rings");
    let (users, mut ring) = (emptiest.users(), emptiest.clone());
    ring.unit = Some(unit.clone());
    (users, ring)
}
