//! An NVMe drive's part in recovery.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::pin::Pin;
use core::task::Poll;
use core::time::Duration;

use dma::Registers;
use nvmf::wire::codes::nvm;

use super::Error;
use super::admin::Admin;
use super::function::Function;
use super::identify::Controller;
use super::inspector::Inspector;
use super::ring::{Command, Ring};
use crate::recovery::{Device, Fault};
use crate::{Disk, Monitor};

/// No slot has this id.
const PROBE_ID: u16 = 0xff;

/// The drive as it was brought up.
pub(super) struct Original {
    pub(super) serial: String,
    pub(super) model: String,
    pub(super) disks: Vec<Disk>,
    pub(super) admin: Ring,
    /// Copies of the queues' rings, for their addresses only.
    pub(super) rings: Vec<Ring>,
}

/// It gives the admin ring back.
type Restart = Pin<Box<dyn Future<Output = Result<Ring, Error>> + Send>>;

pub(super) struct NvmeDevice<M: Registers> {
    pub(super) function: Arc<Function<M>>,
    pub(super) original: Arc<Original>,
    pub(super) bus_mastering: Box<dyn FnMut(bool) -> bool + Send>,
    pub(super) restart: Option<Restart>,
    pub(super) inspector: Inspector,
}

impl<M: Registers> Device for NvmeDevice<M> {
    type Ring = Ring;
    type Error = Error;

    fn retract(ring: &mut Ring) {
        ring.retract();
    }

    unsafe fn clear(ring: &mut Ring) {
        // SAFETY: the caller's promise.
        unsafe { ring.clear() };
    }

    fn fault(&mut self) -> Option<Fault> {
        self.function.fault()
    }

    fn report(&mut self, now: Duration, monitor: &Monitor) {
        (self.inspector).poll(now, &self.function.machine, &self.original.disks, monitor);
    }

    fn begin_reset(&mut self) {
        self.function.begin_reset();
    }

    fn reset_times(&self) -> [Duration; 2] {
        let pause = self.function.quirks.pause_after_disabling;
        [pause, pause + self.function.state_timeout()]
    }

    fn is_reset(&mut self) -> bool {
        self.function.is_reset()
    }

    fn set_bus_mastering(&mut self, on: bool) -> bool {
        (self.bus_mastering)(on)
    }

    unsafe fn begin_restart(&mut self, _: &mut Ring) -> Result<(), Error> {
        let mut admin = self.original.admin.clone();
        // SAFETY: the drive is reset.
        unsafe { admin.clear() };
        let (function, original) = (Arc::clone(&self.function), Arc::clone(&self.original));
        self.restart = Some(Box::pin(async move {
            restart(Admin::new(&function, &mut admin), &original).await?;
            Ok(admin)
        }));
        Ok(())
    }

    fn poll_restart(&mut self, _: &mut Ring) -> Poll<Result<(), Error>> {
        let restart = self.restart.as_mut().ok_or(Error::Fatal)?;
        let outcome = crate::poll_once(restart.as_mut());
        self.restart.take_if(|_| outcome.is_ready());
        outcome.map_ok(|ring| self.inspector = Inspector::new(ring))
    }

    fn send_probe(&mut self, ring: &mut Ring) {
        let first_block = Command {
            opcode: nvm::READ,
            id: PROBE_ID,
            namespace: self.original.disks.first().map_or(1, |disk| disk.id),
            data: [self.original.admin.scratch.bus, 0],
            dwords: [0; 3],
        };
        // SAFETY: the ring is empty, and a block fits the page, which is the function's own.
        unsafe { ring.push(first_block) };
        ring.announce(&self.function.machine);
    }

    fn probe_answered(&mut self, ring: &mut Ring) -> bool {
        ring.pop().is_some_and(|completion| {
            ring.acknowledge(&self.function.machine);
            completion.id == PROBE_ID
        })
    }
}

async fn restart<M: Registers>(mut admin: Admin<'_, M>, original: &Original) -> Result<(), Error> {
    admin.start().await?;
    let controller = Controller::read(&mut admin).await?;
    if (&controller.serial, &controller.model) != (&original.serial, &original.model) {
        return Err(Error::Changed);
    }
    for disk in &original.disks {
        let mut found = controller.disk(&mut admin, disk.id).await?;
        if let Some(Disk { geometry, .. }) = &mut found {
            geometry.blocks = geometry.blocks.min(disk.geometry.blocks);
        }
        if found != Some(*disk) {
            return Err(Error::Changed);
        }
    }
    let count = original.rings.len() as u16;
    if admin.request_queues(count).await? < count {
        return Err(Error::Changed);
    }
    for (id, ring) in (1..=count).zip(&original.rings) {
        admin.create_queue(id, ring).await?;
    }
    Ok(())
}
