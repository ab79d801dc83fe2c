//! Finds the machine's drives, of every kind.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt::Display;
use core::time::Duration;

use boot::erdma::Bar0;
use boot::pci::Function;
use boot::virtio::{DeviceType, device_type};
use dma::Span;
use drivers::nvme::{self, NvmeQueue};
use drivers::virtio::{self, VirtioQueue};
use drivers::{self as drive, Drive, DriveError, DriveQueue, Monitor, QueueFull, Request};

/// The PCI class, subclass and programming interface of an NVMe drive.
const NVME_CLASS: (u8, u8, u8) = (0x01, 0x08, 0x02);

/// A queue on a drive of either kind.
pub enum AnyQueue {
    Nvme(NvmeQueue<Bar0>),
    Virtio(VirtioQueue),
}

#[expect(unsafe_code, reason = "`submit` passes its caller's promise on")]
// SAFETY: each kind of queue keeps the promise.
unsafe impl DriveQueue for AnyQueue {
    #[inline(always)]
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        // SAFETY: the caller keeps the data allocated.
        unsafe {
            match self {
                Self::Nvme(queue) => queue.submit(request, data),
                Self::Virtio(queue) => queue.submit(request, data),
            }
        }
    }

    #[inline]
    fn poll(&mut self, now: Duration, finished: impl FnMut(u64, Result<(), DriveError>)) {
        match self {
            Self::Nvme(queue) => queue.poll(now, finished),
            Self::Virtio(queue) => queue.poll(now, finished),
        }
    }

    fn monitor(&self) -> Option<Arc<Monitor>> {
        match self {
            Self::Nvme(queue) => queue.monitor(),
            Self::Virtio(queue) => queue.monitor(),
        }
    }
}

/// Takes every drive out of `pci`, and learns its serial number and disks. One whose serial
/// number is `exported` gets up to `queues` queues. One that fails is logged and left out.
pub fn find(
    pci: &mut Vec<Function>,
    queues: usize,
    exported: impl Fn(&str) -> bool,
) -> Vec<Drive<AnyQueue>> {
    let is_nvme = |function: &Function| function.class() == NVME_CLASS;
    let is_virtio = |function: &Function| device_type(function) == Some(DeviceType::Block);
    let bring_up = |mut function: Function| {
        let address = function.address();
        let warn = |error: &dyn Display| log::warn!("cannot use the drive at {address}: {error}");
        if is_nvme(&function) {
            #[expect(unsafe_code, reason = "vouches for the kind of the function")]
            // SAFETY: it is an NVMe function, and only the NVMe driver gets it.
            let machine = unsafe { Bar0::cut_off(&mut function) }
                .inspect_err(|error| warn(error))
                .ok()?;
            let wanted = |serial: &str| if exported(serial) { queues } else { 0 };
            let quirks = nvme::Quirks::of(function.ids());
            let bus_mastering = move |on| drive::set_bus_mastering(&mut function, on);
            let drive = nvme::bring_up_with(machine, address, quirks, wanted, bus_mastering)
                .inspect_err(|error| warn(error));
            Some(widen(drive.ok()?, AnyQueue::Nvme))
        } else {
            let drive = virtio::bring_up(function, queues, &exported);
            let drive = drive.inspect_err(|error| warn(error));
            Some(widen(drive.ok()?, AnyQueue::Virtio))
        }
    };
    pci.extract_if(.., |function| is_nvme(function) || is_virtio(function))
        .filter_map(bring_up)
        .collect()
}

fn widen<Q>(drive: Drive<Q>, wrap: fn(Q) -> AnyQueue) -> Drive<AnyQueue> {
    Drive {
        serial: drive.serial,
        description: drive.description,
        disks: drive.disks,
        queues: drive.queues.into_iter().map(wrap).collect(),
    }
}
