//! Opening and closing without blocking, and what may race with them.

use crate::rig::*;
use erdma::cm::{Attaching, Manager};
use erdma::{CqOptions, Device, Error, Frames, Machine, QpOptions, Sge};
use erdma_model::{CommandFault, Commands, Function};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

/// Polls to the end, and lets the adapter do one thing each time that two polls have found it slow.
/// Gives the outcome, and the number of those waits.
fn drive<T>(function: &Function, mut poll: impl FnMut() -> Option<T>) -> (T, usize) {
    for waits in 0.. {
        if let Some(outcome) = poll().or_else(&mut poll) {
            return (outcome, waits);
        }
        assert!(function.let_one_pass());
    }
    unreachable!()
}

/// A function that does nothing by itself, so that a call that waited for it would time out.
fn slow(fabric: &Strict) -> Function {
    let function = fabric.function(1);
    function.hold();
    function
}

#[test]
fn no_call_waits_while_a_device_is_opened_attached_and_closed() {
    for (fabric, commands_to_attach) in [(Strict::new(), 0), (Strict::roce(), 6)] {
        let (function, mut manager) = (slow(&fabric), Manager::default());
        for _ in 0..2 {
            let mut opening = Device::begin_open(function.clone(), Default::default());
            let (device, waits) = drive(&function, || opening.poll());
            // A reset, a start and five commands.
            assert_eq!(waits, 7);
            assert_eq!(opening.poll().unwrap().err(), Some(Error::Gone));

            let (mut device, mut attaching) = (device.unwrap(), Attaching::new());
            let attach = || {
                device.step();
                attaching.poll(&mut manager, &device)
            };
            assert_eq!(drive(&function, attach), (Ok(()), commands_to_attach));

            let mut closing = device.begin_close();
            assert_eq!(drive(&function, || closing.poll()), (Ok(()), 1));
            assert_eq!(closing.poll(), Some(Err(Error::Gone)));
        }
        drop(manager);
        assert_eq!(function.frames_in_use(), 0);
    }
}

#[test]
fn an_opening_that_fails_resets_the_adapter_without_waiting() {
    let fabric = Strict::new();
    let function = slow(&fabric);
    for nth in 0..3 {
        function.hold();
        function.fail_commands(Commands::Nth(nth), CommandFault::Refuse);
        let mut opening = Device::begin_open(function.clone(), Default::default());
        let (outcome, _) = drive(&function, || opening.poll());
        assert!(matches!(outcome, Err(Error::Refused { .. })));
        assert_eq!(function.frames_in_use(), 0);
        function.clear_faults();
    }
}

#[test]
fn an_opening_or_closing_that_is_dropped_leaves_the_adapter_reset() {
    let fabric = Strict::new();
    let function = slow(&fabric);
    for waits in 0..7 {
        function.hold();
        let mut opening = Device::begin_open(function.clone(), Default::default());
        for _ in 0..waits {
            assert!(opening.poll().is_none());
            assert!(function.let_one_pass());
        }
        assert!(opening.poll().is_none());
        function.clear_faults();
        drop(opening);
        assert_eq!(function.frames_in_use(), 0);
        assert_eq!(function.objects(), Default::default());
    }
    let device = Device::open(function.clone(), Default::default()).unwrap();
    drop(device.begin_close());
    assert_eq!(function.frames_in_use(), 0);
    assert_eq!(function.objects(), Default::default());
}

#[test]
fn nothing_is_freed_or_opened_while_a_reset_is_under_way_or_forgotten() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let objects = (node.end(QpOptions::new(4, 1)), node.buffer(4096, ALL));
    let (function, frames) = (node.function.clone(), node.function.frames_in_use());
    function.hold();
    let mut closing = node.device.begin_close();
    assert_eq!(closing.poll(), None);
    drop((objects, node.pd));
    assert_eq!(closing.poll(), None);
    std::mem::forget(closing);
    assert_eq!(function.frames_in_use(), frames);
    let second = Device::open(function, Default::default());
    assert!(matches!(second, Err(Error::Invalid(_))));
}

#[test]
fn a_bare_reset_stops_what_an_earlier_kernel_left_but_no_open_device() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let _end = node.end(QpOptions::new(4, 1));
    assert!(matches!(
        erdma::reset(&node.function),
        Err(Error::Invalid(_))
    ));
    assert_eq!(node.function.objects().qps, 1);

    // In another bus domain, the driver takes it for a function that it has never seen.
    let mut found = Stalling::new(&node.function);
    found.bus_domain += 1;
    let allocations = node.function.allocations();
    assert_eq!(erdma::reset(&found), Ok(()));
    assert_eq!(node.function.objects(), Default::default());
    assert_eq!(node.function.allocations(), allocations);
}

/// A machine whose core can be stopped just before a doorbell.
#[derive(Clone)]
struct Stalling {
    function: Function,
    bus_domain: usize,
    /// The next doorbell meets it twice: on stopping, and to go on.
    stall: Arc<Mutex<Option<Arc<Barrier>>>>,
}

impl Stalling {
    fn new(function: &Function) -> Self {
        Self {
            function: function.clone(),
            bus_domain: function.bus_domain(),
            stall: Arc::default(),
        }
    }

    /// Opens a device, and stops another core as it rings a QP of it. The closure lets it finish.
    fn open_and_stall(&self) -> (Device<Self>, impl FnOnce() + use<>) {
        let mut device = Device::open(self.clone(), Default::default()).unwrap();
        let pd = device.create_pd().unwrap();
        let cq = device.wait(device.create_cq(CqOptions::new(8))).unwrap();
        let qp = device.create_qp(&pd, cq.handle(), QpOptions::new(4, 1));
        let mut qp = device.wait(qp).unwrap();
        let barrier = Arc::new(Barrier::new(2));
        *self.stall.lock().unwrap() = Some(barrier.clone());
        let core = thread::spawn(move || {
            qp.post_receive(Sge::EMPTY, 0).unwrap();
            qp.ring();
            qp
        });
        barrier.wait();
        (device, move || {
            barrier.wait();
            // The QP lives on, so only the end of its doorbell can let the device go on.
            std::mem::forget(core.join().unwrap());
        })
    }
}

// SAFETY: every call goes to the function.
unsafe impl Machine for Stalling {
    fn read32(&self, offset: usize) -> u32 {
        self.function.read32(offset)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.function.write32(offset, value) }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        let stall = self.stall.lock().unwrap().take();
        if let Some(barrier) = stall {
            barrier.wait();
            barrier.wait();
        }
        // SAFETY: the caller's promise.
        unsafe { self.function.write64(offset, value) }
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        self.function.allocate(count)
    }

    unsafe fn release(&self, frames: Frames) {
        // SAFETY: the caller's promise.
        unsafe { self.function.release(frames) }
    }

    fn now(&self) -> Duration {
        self.function.now()
    }

    fn bus_domain(&self) -> usize {
        self.bus_domain
    }
}

#[test]
fn a_reset_waits_for_a_doorbell_that_another_core_is_ringing() {
    let fabric = Strict::new();
    let machine = Stalling::new(&fabric.function(1));
    let (device, finish_ringing) = machine.open_and_stall();
    let mut closing = device.begin_close();
    assert_eq!((closing.poll(), closing.poll()), (None, None));
    finish_ringing();
    assert_eq!(closing.poll(), Some(Ok(())));
}

#[test]
fn a_doorbell_that_outlasts_its_device_never_reaches_the_next() {
    let fabric = Strict::new();
    let machine = Stalling::new(&fabric.function(1));
    let (device, finish_ringing) = machine.open_and_stall();
    device.close().unwrap();
    for _ in 0..2 {
        let early = Device::open(machine.clone(), Default::default());
        assert!(matches!(early, Err(Error::Timeout(_))));
    }
    let mut opening = Device::begin_open(machine.clone(), Default::default());
    assert!(opening.poll().is_none());
    finish_ringing();
    let [late] = fabric.0.take_violations().try_into().unwrap();
    assert!(late.detail.contains("before start-up"), "{late}");
    std::iter::repeat_with(|| opening.poll())
        .flatten()
        .next()
        .unwrap()
        .unwrap();
}
