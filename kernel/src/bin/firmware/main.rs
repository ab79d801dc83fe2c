//! The firmware image: finds the machine's devices, and runs the appliance's loops on its cores.
#![no_std]
#![no_main]

extern crate alloc;

mod adapter;
mod drives;
mod pace;

use core::time::Duration;

use boot::{System, clock, fatal, memory, power, random, watchdog};
use erdma::PAGE_SIZE;
use kernel::config::Config;
use kernel::drive::DriveQueue;
use kernel::{Card, Control, Hardware, State};
use pace::Pace;

boot::entry!(run, on_panic = power::restart);

/// The frames that queues and buffers leave to the heap. A connection that finds no frames is
/// refused, whereas an exhausted heap would restart the machine.
const HEAP_RESERVE: usize = (4 << 20) / PAGE_SIZE;
/// How long a core may stay in one turn of its loop before the machine restarts.
const STUCK_AFTER: Duration = Duration::from_secs(20);
const BUTTON_PERIOD: Duration = Duration::from_millis(200);
/// How long the drives get to finish and flush after the power button is pressed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(60);

fn run(mut system: System) {
    log::info!("Pollux {}", env!("CARGO_PKG_VERSION"));
    memory::set_heap_reserve(HEAP_RESERVE);
    let config = load_config(&system);
    let cores = 1 + system.cores.len();
    let (adapter, card) = adapter::find(&mut system.pci, config.network.mac);
    let is_exported = |serial: &str| kernel::may_export(&config, serial);
    let hardware = Hardware {
        adapter,
        card,
        drives: drives::find(&mut system.pci, kernel::polling_cores(cores), is_exported),
        cores,
        free_memory: (memory::free_frames().saturating_sub(HEAP_RESERVE) * PAGE_SIZE) as u64,
        boot_id: u128::from(random::u64()) << 64 | u128::from(random::u64()),
        random: |_| false,
    };
    let (control, workers) = Control::start(&config, hardware).unwrap_or_else(|error| fatal(error));
    boot::finish_booting();

    watchdog::start(STUCK_AFTER);
    let spin = config.polling.spin;
    for (core, mut worker) in system.cores.into_iter().zip(workers) {
        core.run(move || {
            let mut pace = Pace::new(spin);
            loop {
                pace.turn(|now| worker.step(now));
            }
        });
    }
    control_until_power_off(control, Pace::new(spin));
}

fn load_config(system: &System) -> Config {
    let Some(file) = system.modules.first() else {
        fatal("no configuration: load the TOML file as a boot module (-initrd, or GRUB's module2)");
    };
    Config::parse(file.data).unwrap_or_else(|error| fatal(format_args!("configuration: {error}")))
}

fn control_until_power_off(
    mut control: Control<impl erdma::Machine, impl Card, impl DriveQueue>,
    mut pace: Pace,
) -> ! {
    let button = power::Button::enable();
    let mut next_look = Duration::ZERO;
    let mut deadline = None;
    loop {
        pace.turn(|now| control.step(now));
        match control.state() {
            State::Down => break,
            State::Failed(error) => panic!("the erdma adapter failed: {error}"),
            State::Running | State::Stopping => {}
        }
        let now = clock::now();
        if deadline.is_some_and(|deadline| now >= deadline) {
            log::error!("a drive did not finish in time: recent writes to its cache may be lost");
            break;
        }
        if deadline.is_none() && now >= next_look {
            next_look = now + BUTTON_PERIOD;
            if button.was_pressed() {
                log::info!("power button: closing connections and flushing drives");
                control.shut_down();
                deadline = Some(now + SHUTDOWN_TIMEOUT);
            }
        }
    }
    log::info!("powering off");
    power::off()
}
