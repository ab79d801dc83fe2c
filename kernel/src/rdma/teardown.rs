//! Destroys a connection's objects on the adapter, without blocking.

use alloc::vec::Vec;

use erdma::{Device, FastRegion, Machine, Pending, Qp, Region};

/// The regions go only once the QP has, since until then it may run work that names them.
pub(crate) struct Teardown {
    pending: Vec<Pending<()>>,
    inbox: Option<Region>,
    keys: Vec<FastRegion>,
}

impl Teardown {
    pub(super) fn start<M: Machine>(
        device: &Device<M>,
        qp: Qp<M>,
        (inbox, keys): (Region, Vec<FastRegion>),
    ) -> Self {
        Self {
            pending: alloc::vec![device.destroy(qp)],
            inbox: Some(inbox),
            keys,
        }
    }

    /// Returns whether the adapter touches none of the connection's buffers any more. After an
    /// error, keep this until the adapter has been reset.
    pub fn advance(&mut self, device: &Device<impl Machine>) -> erdma::Result<bool> {
        while let Some(outcome) = self.pending.last_mut().and_then(Pending::poll) {
            outcome?;
            self.pending.pop();
        }
        if self.pending.is_empty() {
            (self.pending).extend(self.inbox.take().map(|inbox| device.destroy(inbox)));
            (self.pending).extend(self.keys.drain(..).map(|key| device.destroy(key)));
        }
        Ok(self.pending.is_empty())
    }
}
