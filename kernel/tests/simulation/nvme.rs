//! An NVMe drive's registers and rings in front of a simulated drive. Behind them the shipped
//! driver runs, with its time-outs and resets.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use dma::Page;
use drive_model::{Io, Memory, Namespace, NvmeModel, Operation, Spec};
use drivers::nvme::{NvmeQueue, bring_up_with};
use drivers::{Action, Drive, DriveError, Extent, Geometry, Health, Monitor, Request};
use erdma::{Frames, Machine, PAGE_SIZE};
use erdma_model::Function;

use crate::drive::DISKS;

/// The appliance's frames, which its adapter reaches too.
struct Bus(Function);

// SAFETY: `Function` makes the same promises.
unsafe impl Memory for Bus {
    fn allocate(&self, count: usize) -> Option<Frames> {
        self.0.allocate(count)
    }

    unsafe fn release(&self, frames: Frames) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.release(frames) };
    }

    fn locate(&self, bus: u64, len: usize) -> Option<NonNull<u8>> {
        self.0.locate(bus, len)
    }
}

/// A way for the drive's controller to fail. Each lasts until the driver has reset it.
#[derive(Clone, Copy)]
pub enum Ailment {
    Fatal,
    /// It also ignores resets for a time.
    Stuck,
    /// It is off the bus for a time.
    Absent,
}

/// A request that the driver has sent, with the pages of its data and the offset in the first.
pub struct Fetched {
    pub queue: usize,
    pub request: Request,
    pub pages: Vec<Page>,
    pub offset: usize,
}

/// The controller, from a boot of the appliance until its power cut.
pub struct Front {
    model: NvmeModel,
    memory: Function,
    monitor: Arc<Monitor>,
    resets: u64,
    ails_until: Duration,
}

impl Front {
    /// A drive as near to `geometry` as Identify can say, with `depth` commands in each queue.
    pub fn bring_up(
        serial: &'static str,
        geometry: &Geometry,
        (queues, depth): (usize, usize),
        memory: &Function,
    ) -> (Self, Drive<NvmeQueue<NvmeModel>>) {
        let namespace = |id| Namespace::new(id, geometry.blocks, geometry.block_shift);
        let ignores_fua = !geometry.force_unit_access;
        let spec = Spec {
            serial,
            model: if ignores_fua { "QEMU NVMe Ctrl" } else { "" },
            namespaces: DISKS.map(namespace).into(),
            entries: depth as u16 + 1,
            max_transfer: u8::from(geometry.max_transfer_blocks < 256),
            optional_commands: geometry.max_zero_blocks > 0,
            ignores_fua,
            start_delay: Duration::ZERO,
            ..Spec::default()
        };
        let model = NvmeModel::new(spec, Arc::new(Bus(memory.clone())));
        model.controller().hold = true;
        let function = model.clone();
        let bus_mastering = move |on| {
            function.controller().bus_mastering = on;
            true
        };
        let drive = bring_up_with(
            model.clone(),
            serial,
            Default::default(),
            |_| queues,
            bus_mastering,
        )
        .unwrap();
        let resets = model.controller().counters.resets;
        let front = Self {
            model,
            memory: memory.clone(),
            monitor: drivers::DriveQueue::monitor(&drive.queues[0]).unwrap(),
            resets,
            ails_until: Duration::ZERO,
        };
        (front, drive)
    }

    pub fn afflict(&mut self, ailment: Ailment, until: Duration) {
        let mut controller = self.model.controller();
        controller.fatal = true;
        match ailment {
            Ailment::Fatal => return,
            Ailment::Stuck => controller.ignores_reset = true,
            Ailment::Absent => controller.absent = true,
        }
        self.ails_until = until;
    }

    /// Ends the ailments whose time is up.
    pub fn heal(&self, now: Duration) {
        if now >= self.ails_until {
            let mut controller = self.model.controller();
            (controller.ignores_reset, controller.absent) = (false, false);
        }
    }

    /// Whether the driver has reset the drive since the last call.
    pub fn was_reset(&mut self) -> bool {
        let resets = self.model.controller().counters.resets;
        std::mem::replace(&mut self.resets, resets) != resets
    }

    pub fn is_cut_off(&self) -> bool {
        !self.model.controller().bus_mastering
    }

    pub fn is_fatal(&self) -> bool {
        self.model.controller().fatal
    }

    /// As the driver sees it.
    /// A drive that has failed its last commands still takes the next, so it has no excuse.
    pub fn serves(&self) -> bool {
        !matches!(self.monitor.health(), Health::Resetting | Health::Failed)
    }

    pub fn fetch(&self) -> Option<Fetched> {
        let mut controller = self.model.controller();
        let works = controller.bus_mastering && !controller.fatal;
        let io: Io = works.then(|| controller.take())??;
        let page = |&address: &u64| {
            let bus = address - address % PAGE_SIZE as u64;
            let cpu = self.memory.locate(bus, PAGE_SIZE);
            let cpu = cpu.expect("a drive was given a page that is not allocated");
            Page { cpu, bus }
        };
        let action = match io.operation {
            Operation::Flush => Action::Flush,
            Operation::Write => Action::Write,
            Operation::Read => Action::Read,
            Operation::WriteZeroes => Action::WriteZeroes { deallocate: false },
            Operation::Deallocate => Action::Discard,
        };
        Some(Fetched {
            queue: io.queue.into(),
            pages: io.data.iter().map(page).collect(),
            offset: io.data.first().map_or(0, |&bus| bus as usize % PAGE_SIZE),
            request: Request {
                tag: io.id.into(),
                disk: io.namespace,
                action,
                extent: Extent {
                    start: io.blocks.start,
                    blocks: io.blocks.count() as u32,
                },
                force_unit_access: io.forced,
            },
        })
    }

    pub fn complete(&self, queue: usize, tag: u64, result: Result<(), DriveError>) {
        let status = match result {
            Ok(()) => 0,
            Err(DriveError::Failed) => 0x0006,
            Err(DriveError::Medium | DriveError::CacheLost) => 0x4281,
            Err(DriveError::Refused) => 0x4006,
            Err(DriveError::Full) => 0x4081,
            Err(DriveError::WriteProtected) => 0x4020,
        };
        (self.model.controller()).complete(queue as u16, tag as u16, status, 0);
    }
}
