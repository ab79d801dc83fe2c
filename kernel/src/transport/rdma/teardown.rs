//! Destroys a connection's objects on the adapter, without blocking, and holds its buffers until then.

use alloc::vec::Vec;

use dma::Buffer;
use erdma::{Device, FastRegion, Machine, Pending, Qp, Region};

use super::adapter::WasReset;

/// The regions go only once the QP has, since until then it may run work that names them.
pub(super) struct Teardown {
    pending: Vec<Pending<()>>,
    slots: Option<Region>,
    keys: Vec<FastRegion>,
    buffers: Vec<Buffer>,
    /// Set if the adapter may use the buffers until it has been reset.
    is_stuck: bool,
}

impl Teardown {
    pub fn start<M: Machine>(
        device: Option<&Device<M>>,
        qp: Qp<M>,
        (slots, keys): (Region, Vec<FastRegion>),
        buffers: Vec<Buffer>,
    ) -> Self {
        Self {
            pending: Vec::from_iter(device.map(|it| it.destroy(qp))),
            slots: Some(slots),
            keys,
            buffers,
            is_stuck: device.is_none(),
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    /// Gives the buffers once the adapter touches none of them any more.
    pub fn advance(&mut self, device: &Device<impl Machine>) -> erdma::Result<Option<Vec<Buffer>>> {
        while let Some(outcome) = self.pending.last_mut().and_then(Pending::poll) {
            outcome.inspect_err(|_| self.is_stuck = true)?;
            self.pending.pop();
        }
        if self.pending.is_empty() && !self.is_stuck {
            (self.pending).extend(self.slots.take().map(|slots| device.destroy(slots)));
            (self.pending).extend(self.keys.drain(..).map(|key| device.destroy(key)));
        }
        let has_ended = self.pending.is_empty() && !self.is_stuck;
        Ok(has_ended.then(|| core::mem::take(&mut self.buffers)))
    }

    pub fn end_by_reset(self, _: &WasReset) -> Vec<Buffer> {
        self.buffers
    }
}
