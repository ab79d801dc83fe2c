//! A core's queue on a simulated drive.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use dma::Span;
use drive_model::NvmeModel;
use drivers::nvme::NvmeQueue;
use drivers::{DriveError, DriveQueue, Monitor, QueueFull, Request};

use crate::drive::Drive;
use crate::harness::SimulatedQueue;

pub enum Queue {
    /// No driver stands between, so the drive can have any shape. It has the queue's number.
    Direct(Drive, usize),
    Nvme(Box<NvmeQueue<NvmeModel>>),
    Store(SimulatedQueue),
}

// SAFETY: each kind of queue keeps the promise.
unsafe impl DriveQueue for Queue {
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        match self {
            Self::Direct(drive, number) => drive.state().submit(*number, request, data),
            // SAFETY: the caller's promise.
            Self::Nvme(queue) => unsafe { queue.submit(request, data) },
            // SAFETY: the same.
            Self::Store(queue) => unsafe { queue.submit(request, data) },
        }
    }

    fn poll(&mut self, now: Duration, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        match self {
            Self::Direct(drive, number) => drive.state().end_jobs(*number, &mut finished),
            Self::Nvme(queue) => queue.poll(now, finished),
            Self::Store(queue) => queue.poll(now, finished),
        }
    }

    fn monitor(&self) -> Option<Arc<Monitor>> {
        match self {
            Self::Direct(..) | Self::Store(_) => None,
            Self::Nvme(queue) => queue.monitor(),
        }
    }
}
