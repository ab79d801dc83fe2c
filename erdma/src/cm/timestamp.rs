//! The clock of TCP's timestamp option.
//!
//! Linux picks an RDMA connection's port without regard to its sockets in TIME-WAIT, and can take
//! one of those over only if it had timestamps. Without them a connect that follows a disconnect
//! now and then fails with "Cannot assign requested address".

use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;

/// smoltcp takes a plain function, so all managers share the latest time that any has seen.
static MILLISECONDS: AtomicU64 = AtomicU64::new(1);

pub(super) fn advance(now: Duration) {
    MILLISECONDS.fetch_max(now.as_millis() as u64, Ordering::Relaxed);
}

pub(super) fn read() -> u32 {
    MILLISECONDS.load(Ordering::Relaxed) as u32
}
