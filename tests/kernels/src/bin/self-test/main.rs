//! Tries what the driver assumes about the adapter, and prints a report. See `docs/internals/hardware.md`.
#![no_std]
#![no_main]

extern crate alloc;

mod alone;
mod link;
mod provoke;
mod report;
mod sharing;
mod together;

use boot::System;
use boot::log::info;
use core::time::Duration;
use erdma::{Device, DeviceOptions, Error, QpOptions, Result};
use link::Queues;
use report::Report;
use test_kernels::Station;

const SHARING_PORT: u16 = 7479;
const FIRST_PORT: u16 = 7480;

boot::entry!(run);

fn run(mut system: System) -> Result<()> {
    info!("erdma self-test {}", env!("CARGO_PKG_VERSION"));
    (system.pci.iter()).for_each(|function| info!("seen: PCI function {function}"));
    let mut pair = Station::find_pair(&mut system)?;
    let mut report = Report::default();
    alone::describe(&mut pair);

    let mut options = DeviceOptions::default();
    options.extended_doorbells = system.argument("doorbells") == Some("extended");
    // As the appliance drives it.
    (options.interrupts, options.flush_delay) = (true, Duration::from_micros(100));
    let machine = pair.adapter.into_machine();
    let mut device = Device::open(machine, options.clone())?;
    let mode = device.info().mode;
    alone::check(&mut device, &mut report);
    let live = device
        .create_pd()
        .and_then(|pd| Queues::new(&mut device, &pd, QpOptions::new(4, 1)));
    let closed = live.and_then(|_queues| device.close());
    let device = closed.and_then(|()| Device::open(machine, options));
    report.expect(
        "1, 3: an adapter with a live QP resets and starts again",
        device.as_ref().map(drop),
        Ok(()),
    );

    if system.argument("peer").is_some() && system.argument("alone") != Some("yes") {
        let mut station = Station::open(&system, device?, pair.card)?;
        let shared = sharing::take_turns(&mut station, SHARING_PORT);
        report.expect(
            "11, 33, 34: QPs can take turns on one send ring",
            shared,
            Ok(()),
        );
        let provokes = system.argument("provoke") == Some("yes");
        let provocations = provoke::TRIALS.iter().filter(|_| provokes);
        let trials = together::TRIALS.iter().chain(provocations);
        let trials = trials.filter(|trial| trial.mode.is_none_or(|only| only == mode));
        for (trial, port) in trials.zip(FIRST_PORT..) {
            trial.run(&mut station, port, &mut report);
        }
    }
    report
        .conclude()
        .ok_or(Error::Invalid("some assumptions do not hold"))
}
