//! Tests the driver against a peer: `with=linux` running `linux-peer.sh`, or `with=kernel`,
//! a second copy of itself.
#![no_std]
#![no_main]

extern crate alloc;

mod crossing;
mod deep;
mod interrupts;
mod keys;
mod rping;

use boot::System;
use erdma::{Device, DeviceOptions, Error, Result};
use test_kernels::{Channel, Station};

/// Linux's `rping` server listens on the first. A kernel listens on the others.
const LINUX_RPING_PORT: u16 = 7001;
const RPING_PORT: u16 = 7002;
const VERBS_PORT: u16 = 7003;
const DEEP_PORT: u16 = 7004;

boot::entry!(run);

fn run(mut system: System) -> Result<()> {
    match system.argument("with") {
        Some("linux") => with_linux(&mut system),
        Some("kernel") => with_kernel(&mut system),
        _ => Err(Error::Invalid("give with=linux or with=kernel")),
    }
}

fn with_linux(system: &mut System) -> Result<()> {
    let pair = Station::find_pair(system)?;
    let device = Device::open(pair.adapter.into_machine(), DeviceOptions::default())?;
    let station = &mut Station::open(system, device, pair.card)?;
    station.node.manager.listen(RPING_PORT)?;
    station.node.manager.listen(VERBS_PORT)?;

    rping::client(Channel::open(station, Station::dial, LINUX_RPING_PORT)?)?;
    rping::server(Channel::open(station, Station::answer, RPING_PORT)?)?;
    let mut channel = Channel::open(station, Station::answer, VERBS_PORT)?;
    crossing::lead(&mut channel)?;
    channel.await_close()
}

fn with_kernel(system: &mut System) -> Result<()> {
    let mut pair = Station::find_pair(system)?;
    let _routes = interrupts::route(&mut pair.adapter);
    let mut options = DeviceOptions::default();
    options.interrupts = true;
    let device = Device::open(pair.adapter.into_machine(), options)?;
    let station = &mut Station::open(system, device, pair.card)?;
    let leads = station.leads();
    interrupts::a_command_interrupts(&mut station.node.device)?;

    let mut channel = Channel::open(station, Station::meet, VERBS_PORT)?;
    if leads {
        crossing::lead(&mut channel)?;
        keys::lend(&mut channel)?;
        interrupts::sleep_on_completions(&mut channel)?;
        channel.close();
    } else {
        crossing::follow(&mut channel)?;
        keys::borrow(&mut channel)?;
        interrupts::wake_the_peer(&mut channel)?;
        channel.await_close()?;
    }
    deep::exchange_in_fragmented_memory(station, DEEP_PORT)
}
