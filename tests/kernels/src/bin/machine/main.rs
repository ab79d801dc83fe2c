//! Tests `boot`. `do=a,b` on the command line names the steps to run, in order.
#![no_std]
#![no_main]

extern crate alloc;

mod cores;
mod devices;
mod faults;
mod memory;
mod time;

use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use core::time::Duration;

use boot::log::info;
use boot::{System, cpu, power, random};

boot::entry!(run, on_panic = after_panic);

static RESTART_AFTER_PANIC: AtomicBool = AtomicBool::new(false);
static LINES_HEARD: AtomicUsize = AtomicUsize::new(0);

fn after_panic() -> ! {
    if RESTART_AFTER_PANIC.load(Relaxed) {
        power::restart();
    }
    power::exit(false)
}

fn run(mut system: System) -> Result<(), &'static str> {
    boot::on_log(|_| _ = LINES_HEARD.fetch_add(1, Relaxed));
    for step in system.argument("do").ok_or("no steps")?.split(',') {
        match step {
            "describe" => describe(&system),
            "clock" => time::clock_and_timer_agree_with_the_calendar(),
            "cores" => cores::all_run(&mut system),
            "frames" => memory::every_frame_is_distinct(&mut system),
            "heap" => memory::heap_grows_from_scattered_frames(),
            "pci" => devices::drives_answer(&mut system),
            "net" => devices::cards_reach_each_other(&mut system),
            "msix" => devices::a_drive_interrupts(&mut system),
            "scroll" => (0..100).for_each(|line| info!("line {line}")),
            "booted" => boot::finish_booting(),
            "restart-after-panic" => RESTART_AFTER_PANIC.store(true, Relaxed),
            "button" => power_off_at_the_button(),
            fault => faults::cause(fault, &mut system)?,
        }
    }
    Ok(())
}

fn describe(system: &System) {
    let heard = LINES_HEARD.load(Relaxed);
    info!("command line: {}", system.command_line);
    assert_eq!(LINES_HEARD.load(Relaxed), heard + 1);
    for module in &system.modules {
        let text = core::str::from_utf8(module.data).unwrap_or("not text");
        info!("module: {text}");
    }
    let mebibytes = (boot::memory::total_frames() * boot::memory::FRAME_SIZE) >> 20;
    info!("memory: {mebibytes} MiB");
    info!("cores: {}", cpu::count());
    let source = if random::is_secure() { "cpu" } else { "timing" };
    info!("random from {source}: {:x}", random::u64());
    let mut secret = [0; 16];
    match random::fill_secret(&mut secret) {
        Ok(()) => info!("secret: {:x}", u128::from_le_bytes(secret)),
        Err(error) => info!("no secret: {error}"),
    }
    (system.pci.iter()).for_each(|function| info!("pci: {function}"));
}

fn power_off_at_the_button() {
    let button = power::Button::enable();
    assert!(!button.was_pressed());
    info!("waiting for the button");
    while !button.was_pressed() {
        cpu::sleep(Duration::from_millis(10));
    }
    info!("powering off");
    power::off();
}
