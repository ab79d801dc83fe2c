//! Keeps a QP to one connection at a time.

use crate::{Error, QpHandle, QpState, Result};
use core::ops::Deref;
use core::sync::atomic::Ordering;

/// A QP that no other connection can have until this is dropped.
pub(super) struct Booking(QpHandle);

impl Booking {
    /// Books a QP that is idle and not booked.
    pub fn new(qp: &QpHandle) -> Result<Self> {
        if qp.state() != QpState::Idle || qp.status.booked.swap(true, Ordering::Acquire) {
            return Err(Error::WrongState);
        }
        Ok(Self(qp.clone()))
    }
}

impl Deref for Booking {
    type Target = QpHandle;

    fn deref(&self) -> &QpHandle {
        &self.0
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        self.0.status.booked.store(false, Ordering::Release);
    }
}
