//! What may matter to a real adapter, and does not to the model.

use crate::rig::*;
use erdma::abi::command::{CommandHeader, RdmaOpcode, RegisterMr};
use erdma::abi::register::{STATUS, STATUS_RESET_DONE, VERSION};
use erdma::abi::work::Rights;
use erdma::{Device, Error, Frames, Machine, PAGE_SIZE};
use erdma_model::Function;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use zerocopy::FromBytes;

/// An adapter of version 1 that never reports a reset. It remembers its first frames.
#[derive(Clone)]
struct Older(Function, Arc<Mutex<Option<Frames>>>);

impl Older {
    /// The slots in the first page of the command ring, which is the first thing allocated.
    fn commands(&self) -> Vec<[u8; 128]> {
        let ring = self.1.lock().unwrap().unwrap().cpu;
        // SAFETY: the ring is allocated, and only this thread writes it.
        unsafe { ring.cast::<[[u8; 128]; PAGE_SIZE / 128]>().read() }.to_vec()
    }
}

// SAFETY: every call goes to the function.
unsafe impl Machine for Older {
    fn read32(&self, offset: usize) -> u32 {
        match offset {
            VERSION => 1u32.swap_bytes(),
            STATUS => self.0.read32(offset) & !STATUS_RESET_DONE,
            _ => self.0.read32(offset),
        }
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.0.write32(offset, value) }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's promise.
        unsafe { self.0.write64(offset, value) }
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        let frames = self.0.allocate(count)?;
        self.1.lock().unwrap().get_or_insert(frames);
        Some(frames)
    }

    unsafe fn release(&self, frames: Frames) {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(frames) }
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn bus_domain(&self) -> usize {
        self.0.bus_domain()
    }
}

fn open_older(fabric: &Strict) -> Device<Older> {
    let machine = Older(fabric.function(1), Arc::default());
    Device::open(machine, Default::default()).unwrap()
}

#[test]
fn an_older_adapter_starts_without_reporting_its_reset() {
    let fabric = Strict::new();
    let device = open_older(&fabric);
    assert_eq!(device.info().mac, mac(1));
    assert!(matches!(device.close(), Err(Error::Timeout(_))));
}

#[test]
fn an_older_adapter_is_reset_only_if_it_is_running() {
    let fabric = Strict::new();
    let machine = Older(fabric.function(1), Arc::default());
    erdma::reset(&machine).unwrap();
    assert_eq!(machine.0.read32(STATUS), 0);

    // A close that is not heard leaves it running, as a kernel that crashes does.
    let device = Device::open(machine.clone(), Default::default()).unwrap();
    machine.0.ignore_control();
    device.close().unwrap_err();
    machine.0.clear_faults();
    erdma::reset(&machine).unwrap();
    assert_eq!(machine.0.read32(STATUS), STATUS_RESET_DONE);
}

#[test]
fn a_status_of_all_ones_is_no_reset() {
    let fabric = Strict::new();
    let node = fabric.node(1);
    let frames = node.function.frames_in_use();
    node.function.power_off();
    assert!(matches!(node.device.close(), Err(Error::Timeout(_))));
    drop(node.pd);
    assert_eq!(node.function.frames_in_use(), frames);
}

#[test]
fn a_fast_region_is_created_invalid_with_the_rights_that_linux_gives_it() {
    let fabric = Strict::new();
    let mut device = open_older(&fabric);
    let pd = device.create_pd().unwrap();
    let _fast = device.wait(device.create_fast_region(&pd, 1)).unwrap();
    let registration = |slot: [u8; 128]| {
        let (header, body) = CommandHeader::read_from_prefix(&slot).unwrap();
        let is_registration = header.opcode() == RdmaOpcode::RegisterMr as u8;
        is_registration.then(|| RegisterMr::read_from_prefix(body).unwrap().0)
    };
    let mut commands = device.machine().commands().into_iter();
    let command = commands.find_map(registration).unwrap();
    let rights = Rights::all() - Rights::REMOTE_ATOMIC;
    assert_eq!(
        (command.access.rights(), command.identity.valid()),
        (rights.bits(), false)
    );
}
