//! The handle on a set of functions that can reach one another.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use crate::local::{Clock, Switch};
use crate::wire::Wire;
use crate::{Adapter, Function, Port, Settings, Violation, lock, vfio};

#[derive(Default)]
struct Shared {
    wire: Mutex<Wire>,
    clock: Clock,
    switch: Switch,
}

/// Functions that can connect to one another, a clock and an Ethernet switch.
///
/// Clones are the same fabric. Nothing happens in the background: a function acts only inside a
/// register write or [`step`](Self::step), so a test on one thread repeats exactly.
#[derive(Clone, Default)]
pub struct Fabric(Arc<Shared>);

impl Fabric {
    /// An empty fabric with the default [`Settings`], and its clock standing at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// Changes the settings. Work that is no longer deferred runs at once.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.wire().settings;
        change(&mut settings);
        self.act(|wire| wire.configure(settings));
    }

    /// Adds a function for a driver in this process, with `memory` bytes of frames.
    ///
    /// # Panics
    ///
    /// If the workstation cannot map that much, or it is less than a frame.
    pub fn add_function(&self, mac: [u8; 6], memory: usize) -> Function {
        Function::new(Adapter::new(self, mac), memory)
    }

    /// Adds a function for QEMU, and serves it at `socket` on a thread that lasts as long as the
    /// process. When a guest dies, the function resets and awaits the next.
    pub fn listen(&self, socket: &Path, mac: [u8; 6]) -> io::Result<Adapter> {
        let listener = vfio::bind(socket)?;
        let adapter = Adapter::new(self, mac);
        vfio::spawn(listener, adapter.clone())?;
        Ok(adapter)
    }

    /// Plugs a network card into the fabric's switch.
    pub fn port(&self, mac: [u8; 6]) -> Port {
        self.0.switch.port(mac)
    }

    /// Runs one deferred command, or else gives the next QP in turn one work request.
    /// Returns whether there was any to try.
    pub fn step(&self) -> bool {
        self.act(Wire::step)
    }

    /// Makes all that a QP's peer sends to it, or reads from it, wait until this is undone. The
    /// QP's own requests go on.
    pub fn stall_qp(&self, adapter: &Adapter, qpn: u32, is_stalled: bool) {
        adapter.disturb(|device| {
            if let Some(qp) = device.qps.find_mut(qpn) {
                qp.stalled = is_stalled;
            }
        });
    }

    /// Runs all deferred work.
    pub fn run(&self) {
        while self.step() {}
    }

    /// The time on the clock. Unlike a driver's look at it, this does not move it.
    pub fn time(&self) -> Duration {
        self.0.clock.peek()
    }

    /// Moves the clock forward.
    pub fn advance(&self, by: Duration) {
        self.0.clock.advance(by);
    }

    /// Makes the clock move by `tick` each time a driver reads it, so that a blocking wait reaches
    /// its deadline. Zero, the default, stops that.
    pub fn set_tick(&self, tick: Duration) {
        self.set_tick_after(0, tick);
    }

    /// As [`set_tick`](Self::set_tick), but the first `looks` after each
    /// [`advance`](Self::advance) cost nothing. So the clock moves only for a driver that blocks.
    pub fn set_tick_after(&self, looks: u64, tick: Duration) {
        self.0.clock.set_tick(tick, looks);
    }

    /// Removes and returns the violations so far, function by function.
    pub fn take_violations(&self) -> Vec<Violation> {
        let mut wire = self.wire();
        let devices = wire.devices.iter_mut();
        devices
            .flat_map(|device| device.violations.drain(..))
            .collect()
    }

    /// Panics, listing them, if there are violations that have not been taken.
    #[track_caller]
    pub fn assert_clean(&self) {
        let lines: Vec<_> = self
            .take_violations()
            .iter()
            .map(Violation::to_string)
            .collect();
        assert!(
            lines.is_empty(),
            "a driver broke the rules:\n{}",
            lines.join("\n")
        );
    }

    /// Does something to the wire, then runs the work that follows from it.
    ///
    /// QEMU gives up on a server that is silent for five seconds. So long work goes in slices,
    /// with the lock let go between them, and only one thread stays to see it through.
    pub(crate) fn act<T>(&self, action: impl FnOnce(&mut Wire) -> T) -> T {
        let mut wire = self.wire();
        let result = action(&mut wire);
        if wire.run_slice() && !wire.draining {
            wire.draining = true;
            while wire.draining {
                drop(wire);
                thread::yield_now();
                wire = self.wire();
                wire.draining = wire.run_slice();
            }
        }
        result
    }

    pub(crate) fn wire(&self) -> MutexGuard<'_, Wire> {
        lock(&self.0.wire)
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }
}
