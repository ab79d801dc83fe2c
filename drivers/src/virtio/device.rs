//! A virtio drive's part in recovery.
#![allow(unsafe_code)]

use core::mem::ManuallyDrop;
use core::task::Poll;
use core::time::Duration;

use boot::virtio::{Queue, Transport};

use super::Error;
use super::envelope::{Inquiry, Serial};
use super::geometry::Limits;
use crate::Monitor;
use crate::recovery::{Device, Fault, SIZE_PERIOD};

/// Never freed, since the first queue may be giving it to the drive again on another core.
pub(super) type Ring = ManuallyDrop<Queue>;

/// Dropping it stops the drive.
pub(super) struct VirtioDevice {
    pub(super) transport: Transport,
    pub(super) inquiry: Inquiry,
    pub(super) limits: Limits,
    pub(super) serial: Serial,
    pub(super) next_report: Duration,
}

impl Device for VirtioDevice {
    type Ring = Ring;
    type Error = Error;

    /// A queue that does not serve puts nothing on its ring.
    fn retract(_: &mut Ring) {}

    unsafe fn clear(ring: &mut Ring) {
        // SAFETY: the caller's promise.
        unsafe { ring.clear() };
    }

    fn fault(&mut self) -> Option<Fault> {
        match self.transport.function().read_config(0) {
            u32::MAX => Some(Fault::Removed),
            _ => self.transport.needs_reset().then_some(Fault::Fatal),
        }
    }

    fn report(&mut self, now: Duration, monitor: &Monitor) {
        if now >= self.next_report {
            self.next_report = now + SIZE_PERIOD;
            let blocks = self.limits.blocks_now(&self.transport);
            blocks.inspect(|&it| monitor.report_size(1, it));
        }
    }

    fn begin_reset(&mut self) {
        self.transport.begin_reset();
    }

    fn is_reset(&mut self) -> bool {
        self.transport.is_reset()
    }

    fn set_bus_mastering(&mut self, on: bool) -> bool {
        crate::set_bus_mastering(self.transport.function(), on)
    }

    unsafe fn begin_restart(&mut self, ring: &mut Ring) -> Result<(), Error> {
        // SAFETY: the rings are as new, and are never dropped.
        unsafe { self.transport.restart() }?;
        if !Limits::read(&self.transport).continues(&self.limits) {
            return Err(Error::Changed);
        }
        self.inquiry.ask_serial(ring)
    }

    fn poll_restart(&mut self, ring: &mut Ring) -> Poll<Result<(), Error>> {
        let same = |serial| (serial == self.serial).then_some(()).ok_or(Error::Changed);
        self.inquiry.serial(ring).map(|serial| same(serial?))
    }

    fn send_probe(&mut self, ring: &mut Ring) {
        self.inquiry.read_first_block(ring, self.limits.block_size);
    }

    fn probe_answered(&mut self, ring: &mut Ring) -> bool {
        matches!(ring.pop(), Ok(Some(_)))
    }
}

impl Drop for VirtioDevice {
    fn drop(&mut self) {
        if self.transport.reset().is_err() {
            self.set_bus_mastering(false);
        }
    }
}
