//! A namespace's limits on commands and bytes for each second.

use alloc::sync::Arc;

/// One volume's limits, which all cores share.
#[expect(dead_code)]
pub(crate) struct Limit {
    iops: Option<u32>,
    bandwidth: Option<u64>,
}

impl Limit {
    pub fn new(iops: Option<u32>, bandwidth: Option<u64>) -> Option<Arc<Self>> {
        (iops.is_some() || bandwidth.is_some()).then(|| Arc::new(Self { iops, bandwidth }))
    }
}
