//! Regions that cover all of memory.
#![allow(unsafe_code)]

use super::{Access, DmaKey, Draft, Remote};
use crate::abi::command::MrType;
use crate::lifecycle::{Object, Sealed};
use crate::{Device, Machine, Pd, Pending, Resource};
use alloc::sync::Arc;

/// A key for every bus address, within one protection domain.
///
/// For local access [`Info::dma_key`](crate::Info::dma_key) does the same with no set-up.
pub struct DmaRegion {
    key: DmaKey,
    object: Arc<Object>,
}

impl DmaRegion {
    /// The key for [`Sge::from_bus`](crate::Sge::from_bus).
    pub fn key(&self) -> DmaKey {
        self.key
    }

    /// What a peer needs to reach `bus_address`.
    pub fn remote(&self, bus_address: u64) -> Remote {
        Remote {
            address: bus_address,
            key: self.key.0,
        }
    }
}

impl Sealed for DmaRegion {
    fn object(&self) -> &Object {
        &self.object
    }
}

impl Resource for DmaRegion {}

impl<M: Machine> Device<M> {
    /// Creates a region over all bus addresses.
    ///
    /// # Safety
    ///
    /// With any remote right in `access`, every peer of a QP in `pd` can reach all memory. Each
    /// must then be trusted as the kernel itself is. No QP in `pd` may have a request whose
    /// SGE is of another device's region, or of one that has been dropped since, because that key
    /// could equal this one.
    pub unsafe fn create_dma_region(&self, pd: &Pd, access: Access) -> Pending<DmaRegion> {
        Pending::start(|| {
            let draft = Draft::new(self, pd, MrType::Dma, access)?;
            let key = DmaKey(draft.key());
            Ok(draft.create((), move |object| DmaRegion { key, object }))
        })
    }
}
