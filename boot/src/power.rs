//! Restarting, powering off, the power button, and the end of a test run.
//!
//! ```no_run
//! use boot::power;
//!
//! let button = power::Button::enable();
//! while !button.was_pressed() {
//!     boot::cpu::sleep(core::time::Duration::from_millis(100));
//! }
//! power::off();
//! ```
#![allow(unsafe_code)]

use core::time::Duration;

use x86_64::VirtAddr;
use x86_64::instructions::port::{Port, PortWrite};
use x86_64::instructions::{interrupts, tables};
use x86_64::structures::DescriptorTablePointer;

use crate::{clock, console, cpu, platform};

/// QEMU's `isa-debug-exit` device, which ends QEMU with twice the value plus one.
const DEBUG_EXIT_PORT: u16 = 0xf4;
const EXIT_PASSED: u8 = 0x10;
const EXIT_FAILED: u8 = 0x11;

/// The chipset's reset register, and the keyboard controller's reset line.
const LEGACY_RESETS: [(u16, u8); 2] = [(0xcf9, 0x06), (0x64, 0xfe)];
/// How many pauses QEMU gets to exit in, which it does from another thread.
const EXIT_PAUSES: usize = 8;

const EVENT_POWER_BUTTON: u16 = 1 << 8;
const CONTROL_ACPI_MODE: u16 = 1;
const CONTROL_SLEEP_TYPE_SHIFT: u16 = 10;
const CONTROL_SLEEP_TYPE: u16 = 7 << CONTROL_SLEEP_TYPE_SHIFT;
const CONTROL_SLEEP: u16 = 1 << 13;
const FIRMWARE_LIMIT: Duration = Duration::from_secs(3);

/// Ends a test run: QEMU exits with status 33 if it passed, and 35 if not.
///
/// A machine without QEMU's exit device prints the verdict and halts, so that it can be read.
pub fn exit(passed: bool) -> ! {
    console::flush();
    let code = if passed { EXIT_PASSED } else { EXIT_FAILED };
    write(DEBUG_EXIT_PORT, code);
    (0..EXIT_PAUSES).for_each(|_| pause());
    let verdict = if passed { "passed" } else { "failed" };
    console::line(format_args!("the kernel {verdict}; halted"));
    crate::watchdog::release();
    cpu::halt()
}

/// Restarts the machine at once.
pub fn restart() -> ! {
    console::flush();
    let resets = platform::get().power.reset.into_iter().chain(LEGACY_RESETS);
    for (port, value) in resets {
        write(port, value);
        pause();
    }
    let no_handlers = DescriptorTablePointer {
        limit: 0,
        base: VirtAddr::zero(),
    };
    // SAFETY: an exception with no handler resets the CPU, which is the aim.
    unsafe { tables::lidt(&no_handlers) };
    interrupts::int3();
    cpu::halt()
}

/// Powers the machine off through ACPI. If that fails, it says so and halts.
pub fn off() -> ! {
    crate::watchdog::release();
    console::flush();
    enter_acpi_mode();
    let ports = &platform::get().power;
    for (port, sleep_type) in ports.controls.iter().zip(ports.off_types.iter().flatten()) {
        let Some(port) = *port else { continue };
        let sleep_type = (u16::from(*sleep_type) << CONTROL_SLEEP_TYPE_SHIFT) & CONTROL_SLEEP_TYPE;
        let control = read(port) & !CONTROL_SLEEP_TYPE | sleep_type;
        write(port, control);
        write(port, control | CONTROL_SLEEP);
    }
    clock::delay(FIRMWARE_LIMIT);
    crate::fatal("the firmware did not power off; it is safe to switch the machine off now")
}

/// ACPI's fixed power button, which a hypervisor presses to ask for a shutdown.
#[derive(Debug)]
pub struct Button(());

impl Button {
    /// Takes the button over from the firmware, and forgets earlier presses.
    pub fn enable() -> Self {
        enter_acpi_mode();
        for (status, enable) in event_ports() {
            write(status, EVENT_POWER_BUTTON);
            write(enable, EVENT_POWER_BUTTON);
        }
        Self(())
    }

    /// Whether it was pressed since the last call. A machine without the button never says so.
    ///
    /// It reads a port, so ask a few times a second and not in every turn of a loop.
    pub fn was_pressed(&self) -> bool {
        let pressed = event_ports().find(|&(status, _)| read(status) & EVENT_POWER_BUTTON != 0);
        pressed
            .inspect(|&(status, _)| write(status, EVENT_POWER_BUTTON))
            .is_some()
    }
}

fn event_ports() -> impl Iterator<Item = (u16, u16)> {
    platform::get().power.events.into_iter().flatten()
}

fn enter_acpi_mode() {
    let ports = &platform::get().power;
    let (Some(control), Some((port, command))) = (ports.controls[0], ports.enable) else {
        return;
    };
    let entered = || read(control) & CONTROL_ACPI_MODE != 0;
    if !entered() {
        write(port, command);
        if !clock::wait_until(FIRMWARE_LIMIT, entered) {
            log::warn!("the firmware did not enter ACPI mode, so the power button may not work");
        }
    }
}

fn pause() {
    clock::spin_until(|| false);
}

fn read(port: u16) -> u16 {
    // SAFETY: this module names only power-management ports, which touch no memory.
    unsafe { Port::new(port).read() }
}

fn write<T: PortWrite>(port: u16, value: T) {
    // SAFETY: as for `read`.
    unsafe { Port::new(port).write(value) }
}
