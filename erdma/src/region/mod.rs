//! Memory regions: the keys under which the adapter reaches memory.

mod dma;
mod fast;
mod normal;
mod sge;

pub use dma::DmaRegion;
pub use fast::FastRegion;
pub use normal::Region;
pub use sge::{DmaKey, Remote, Sge};

use crate::abi::command::{MrAccess, MrIdentity, MrType, RdmaOpcode, RegisterMr};
use crate::abi::work::{Rights, Stag};
use crate::lifecycle::{Command, Number, Object};
use crate::{Device, Machine, Pd, Pending, Result};
use alloc::sync::Arc;

bitflags::bitflags! {
    /// What a region allows besides local reads, which it always does.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Receives, and the results of atomics, may land in it.
        const LOCAL_WRITE = Rights::LOCAL_WRITE.bits();
        /// The peer may read it.
        const REMOTE_READ = Rights::REMOTE_READ.bits();
        /// The peer may write it.
        const REMOTE_WRITE = Rights::REMOTE_WRITE.bits();
        /// The peer may run atomics on it.
        const REMOTE_ATOMIC = Rights::REMOTE_ATOMIC.bits();
        /// What the sink of a read needs. In iWARP the data arrives as a write by the peer.
        const READ_SINK = Self::LOCAL_WRITE.bits() | Self::REMOTE_WRITE.bits();
    }
}

impl Access {
    #[inline]
    fn rights(self) -> u8 {
        (self & Self::all()).bits() | Rights::LOCAL_READ.bits()
    }
}

/// A region of any kind that has its number, and is about to be created.
struct Draft {
    pd: Pd,
    number: Number,
    command: RegisterMr,
}

impl Draft {
    fn new<M: Machine>(device: &Device<M>, pd: &Pd, kind: MrType, access: Access) -> Result<Self> {
        device.check_own(&pd.context)?;
        let number = device.region_numbers.take()?;
        let command = RegisterMr {
            identity: MrIdentity::new()
                .with_index(number.value)
                .with_key(number.lap)
                .with_valid(kind == MrType::Normal),
            access: MrAccess::new()
                .with_pd(pd.number())
                .with_kind(kind as u8)
                .with_rights(access.rights()),
            ..RegisterMr::default()
        };
        Ok(Self {
            pd: pd.clone(),
            number,
            command,
        })
    }

    fn key(&self) -> u32 {
        let index = Stag::new().with_index(self.number.value);
        index.with_key(self.number.lap).into_bits()
    }

    /// Creates the region, which keeps `held` until it is destroyed.
    fn create<T>(
        self,
        held: impl Send + Sync + 'static,
        finish: impl FnOnce(Arc<Object>) -> T + Send + 'static,
    ) -> Pending<T> {
        let identity = self.command.identity.with_valid(false).with_version(0);
        let destroy = Command::rdma(RdmaOpcode::DeregisterMr, identity);
        let context = self.pd.context.clone();
        let object = Object::new(&context, destroy, (held, self.number, self.pd));
        let create = Command::rdma(RdmaOpcode::RegisterMr, self.command);
        object.create(create, |object, _| finish(object))
    }
}
