//! Finds the machine's drives, of every kind, at the boot and later.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt::Display;
use core::pin::Pin;
use core::task::Poll;
use core::time::Duration;

use boot::erdma::Bar0;
use boot::pci::{Address, Function, Watcher};
use boot::virtio::{DeviceType, device_type};
use boot::watchdog;
use dma::Span;
use drivers::nvme::{self, NvmeQueue};
use drivers::virtio::{self, VirtioQueue};
use drivers::{Drive, DriveError, DriveQueue, Monitor, QueueFull, Request};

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

/// How often every bus is looked at.
const SCAN_PERIOD: Duration = Duration::from_secs(1);
/// A drive whose queues have been dropped has no driver to say that it has let go.
const LETTING_GO: Duration = Duration::from_secs(30);

type Starting = Pin<Box<dyn Future<Output = Option<Drive<AnyQueue>>>>>;

/// The machine's drives, as they come and go.
pub struct Bay {
    watcher: Watcher,
    queues: usize,
    monitors: BTreeMap<Address, Arc<Monitor>>,
    /// With the time at which each left.
    leaving: Vec<(Arc<Monitor>, Duration)>,
    starting: Option<(Address, Starting)>,
    next_look: Duration,
}

impl Bay {
    /// Takes every drive out of `pci`, and learns its serial number and disks. One whose serial
    /// number is `exported` gets up to `queues` queues. One that fails is logged and left out.
    pub fn open(
        pci: &mut Vec<Function>,
        queues: usize,
        exported: impl Fn(&str) -> bool,
    ) -> (Self, Vec<Drive<AnyQueue>>) {
        let mut bay = Self {
            watcher: Watcher::new(pci),
            queues,
            monitors: BTreeMap::new(),
            leaving: Vec::new(),
            starting: None,
            next_look: Duration::ZERO,
        };
        let drives = pci
            .extract_if(.., |it| is_drive(it))
            .filter_map(|function| {
                watchdog::feed();
                let address = function.address();
                let drive = drivers::block_on(start(function, queues, &exported))?;
                bay.monitors.extend(drive.monitor().map(|it| (address, it)));
                Some(drive)
            });
        let drives = drives.collect();
        (bay, drives)
    }

    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.next_look
    }

    /// Takes one bounded turn. Gives a drive that has been plugged in, once it is ready.
    #[cold]
    #[inline(never)]
    pub fn step(&mut self, now: Duration) -> Option<Drive<AnyQueue>> {
        if let Some((address, starting)) = &mut self.starting {
            let Poll::Ready(drive) = drivers::poll_once(starting.as_mut()) else {
                return None;
            };
            let monitor = drive.as_ref().and_then(Drive::monitor);
            self.monitors.extend(monitor.map(|it| (*address, it)));
            self.starting = None;
            return drive;
        }
        self.leaving
            .retain(|(it, since)| !it.is_gone() && now < *since + LETTING_GO);
        let left = self.watcher.look().into_iter();
        let left = left.filter_map(|address| self.monitors.remove(&address));
        self.leaving
            .extend(left.inspect(|it| it.unplug()).map(|it| (it, now)));
        match self
            .leaving
            .is_empty()
            .then(|| self.watcher.admit())
            .flatten()
        {
            Some((address, Ok(function))) if is_drive(&function) => {
                self.starting = Some((address, Box::pin(start(function, self.queues, |_| true))));
            }
            Some((address, Err(error))) => {
                log::warn!("cannot use the device at {address}: {error}")
            }
            _ => self.next_look = now + SCAN_PERIOD / self.watcher.bus_count().max(1) as u32,
        }
        None
    }

    /// Tells the drives that the power is about to go.
    pub fn shut_down(&self) {
        for monitor in self.monitors.values() {
            watchdog::feed();
            monitor.shut_down();
        }
    }
}

fn is_drive(function: &Function) -> bool {
    function.class() == NVME_CLASS || device_type(function) == Some(DeviceType::Block)
}

async fn start(
    mut function: Function,
    queues: usize,
    exported: impl Fn(&str) -> bool,
) -> Option<Drive<AnyQueue>> {
    let address = function.address();
    let warn = |error: &dyn Display| log::warn!("cannot use the drive at {address}: {error}");
    if function.class() != NVME_CLASS {
        let drive = virtio::start(function, queues, exported).await;
        return Some(widen(
            drive.inspect_err(|error| warn(error)).ok()?,
            AnyQueue::Virtio,
        ));
    }
    #[expect(unsafe_code, reason = "vouches for the kind of the function")]
    // SAFETY: it is an NVMe function, and only the NVMe driver gets it.
    let machine = unsafe { Bar0::cut_off(&mut function) };
    let machine = machine.inspect_err(|error| warn(error)).ok()?;
    let wanted = |serial: &str| if exported(serial) { queues } else { 0 };
    let quirks = nvme::Quirks::of(function.ids());
    let bus_mastering = move |on| drivers::set_bus_mastering(&mut function, on);
    let drive = nvme::start(machine, address, quirks, wanted, bus_mastering).await;
    Some(widen(
        drive.inspect_err(|error| warn(error)).ok()?,
        AnyQueue::Nvme,
    ))
}

fn widen<Q>(drive: Drive<Q>, wrap: fn(Q) -> AnyQueue) -> Drive<AnyQueue> {
    Drive {
        serial: drive.serial,
        description: drive.description,
        disks: drive.disks,
        queues: drive.queues.into_iter().map(wrap).collect(),
    }
}
