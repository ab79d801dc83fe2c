//! The firmware image: finds the machine's devices, and runs the appliance's loops on its cores.
#![no_std]
#![no_main]

extern crate alloc;

mod adapter;
mod aside;
mod cards;
mod drives;
mod getrandom;
mod pace;
mod platform;
mod recent;
mod record;
mod unknown;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use boot::erdma::Bar0;
use boot::{Module, System, clock, fatal, memory, power, random, watchdog};
use drives::{AnyQueue, Bay};
use erdma::PAGE_SIZE;
use kernel::mgmt::Platform;
use kernel::store::{Boot, Cause};
use kernel::upgrade::{Slot, Slots, TRIAL_TIME};
use kernel::{Card, Control, Ending, Hardware, State};
use pace::Pace;
use platform::{BareMetal, HEAP_RESERVE};

boot::entry!(run, on_panic = power::restart);

/// How long a core may stay in one turn of its loop before the machine restarts.
const STUCK_AFTER: Duration = Duration::from_secs(20);
const BUTTON_PERIOD: Duration = Duration::from_millis(200);
/// How long the drives get to finish and flush, before the power goes or the machine restarts.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(60);

fn run(mut system: System) {
    boot::on_log(recent::record);
    boot::on_failure(record::on_failure);
    let is_on_trial = system.argument("trial") == Some("yes");
    record::IS_ON_TRIAL.store(is_on_trial, Relaxed);
    if is_on_trial {
        watchdog::start(TRIAL_TIME);
        watchdog::feed();
    }
    log::info!("Pollux {}", record::version());
    if is_on_trial {
        log::info!(
            "firmware: trying slot {}",
            system.argument("slot").unwrap_or_default()
        );
    }
    record::set_boot_time(
        clock::unix_time()
            .unwrap_or_default()
            .saturating_sub(clock::now()),
    );
    memory::set_heap_reserve(HEAP_RESERVE);
    let mut chosen = load_config(&system.modules);
    chosen.needs_boot_disk = is_on_trial;
    if let Some(serial) = system.argument("state") {
        chosen.default_to_state_drive(serial);
    }
    let cores = 1 + system.cores.len();
    // A state drive may hold the configuration that picks the adapter.
    let is_used =
        |serial: &str| kernel::may_export(&chosen.config, serial) || chosen.may_read(serial);
    let (bay, mut drives) = Bay::open(&mut system.pci, kernel::polling_cores(cores), is_used);
    let mut platform = BareMetal::new(&drives, cores);
    let store = chosen.open_store(&Bar0::ABSENT, &mut drives);
    if let Some((history, past)) = store.open_history(&clock::now) {
        record::keep(history);
        platform.past = Some(past);
    }
    let slot = system.argument("slot").and_then(Slot::named);
    let slots = slot.map(|it| Slots::open(&store, it, is_on_trial, &clock::now));
    let config = &chosen.config;
    if (config.named_drives()).any(|serial| drives.iter().all(|it| it.serial != serial)) {
        unknown::list_drive_controllers(&system.pci);
    }
    let (adapter, card, other_cards) = adapter::find(&mut system.pci, config);
    let (card, card_queues) = match config.network.offloads {
        Some(false) => (card, Vec::new()),
        _ => card.tune(cores),
    };
    let (has_adapter, adapter) = (adapter.is_some(), adapter.unwrap_or(Bar0::ABSENT));
    if !config.hosts.is_empty() && !platform.has_random_source() {
        log::error!(
            "no host with a key can connect: the CPU gives no random numbers; use one with RDRAND"
        );
    }
    let hardware = Hardware {
        adapter,
        has_adapter,
        card,
        other_cards,
        drives,
        cores,
        free_memory: (memory::free_frames().saturating_sub(HEAP_RESERVE) * PAGE_SIZE) as u64,
        boot_id: u128::from(random::u64()) << 64 | u128::from(random::u64()),
        random: |bytes| random::fill_secret(bytes).is_ok(),
    };
    let (mut control, groups) =
        Control::start(config, hardware).unwrap_or_else(|error| fatal(error));
    control.use_store(store);
    control.use_platform(platform);
    if let Some(slots) = slots {
        control.use_slots(slots);
    }
    boot::finish_booting();

    watchdog::start(STUCK_AFTER);
    let spin = config.polling.spin;
    drop(chosen);
    let mut card_queues = card_queues.into_iter();
    for ((core, mut group), number) in system.cores.into_iter().zip(groups).zip(2..) {
        let is_last = number == cores;
        let mut turn: aside::Turn = match card_queues.next().map(|it| control.add_card_queue(it)) {
            Some(mut card) => Box::new(move |now| group.step_with(now, &mut card)),
            None => Box::new(move |now| group.step(now)),
        };
        core.run(move || {
            let mut pace = Pace::new(spin);
            loop {
                pace.turn(&mut turn);
                if is_last {
                    turn = aside::work_if_any(turn);
                }
            }
        });
    }
    control_until_power_off(control, Pace::new(spin), bay);
}

/// The first module is the boot file, and the last of any others the configuration area. A loader
/// that cannot read the area adds another module, so that the boot file is not trusted in its place.
fn load_config(modules: &[Module]) -> Boot<'static> {
    let Some(file) = modules.first() else {
        fatal("no configuration: load the TOML file as a boot module (-initrd, or GRUB's module2)");
    };
    let chosen = Boot::choose(file.data, modules[1..].last().map(|area| area.data));
    chosen.unwrap_or_else(|error| fatal(format_args!("configuration: {error}")))
}

fn control_until_power_off(
    mut control: Control<impl erdma::Machine, impl Card, AnyQueue>,
    mut pace: Pace,
    mut bay: Bay,
) -> ! {
    let button = power::Button::enable();
    let mut next_look = Duration::ZERO;
    let mut deadline = None;
    loop {
        pace.turn(|now| control.step(now) | aside::stand_in(now));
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
        if let Some(drive) = bay.is_due(now).then(|| bay.step(now)).flatten() {
            control.add_drive(drive);
        }
        if deadline.is_none() && now >= next_look {
            next_look = now + BUTTON_PERIOD;
            record::IS_ON_TRIAL.store(control.slots().is_on_trial(), Relaxed);
            if button.was_pressed() {
                log::info!("power button: closing connections and flushing drives");
                control.shut_down();
            }
            deadline = (control.state() == State::Stopping).then_some(now + SHUTDOWN_TIMEOUT);
        }
    }
    let cause = match control.ending() {
        Ending::Shutdown => Cause::Shutdown,
        Ending::Reboot => Cause::Reboot,
        Ending::Upgrade => Cause::Upgrade,
        Ending::FailedTrial(why) => {
            fatal(format_args!("this firmware has failed its trial: {why}"))
        }
    };
    record::end(cause);
    bay.shut_down();
    if cause != Cause::Shutdown {
        log::info!("restarting");
        power::restart();
    }
    log::info!("powering off");
    power::off()
}
