//! Each core's local APIC, in x2APIC mode where the CPU has it.

use core::arch::asm;
use core::arch::x86_64::__cpuid;
use core::sync::atomic::Ordering;

use x86_64::instructions::port::Port;
use x86_64::registers::model_specific::Msr;

use crate::memory::{FRAME_SIZE, exhausted};
use crate::pci::Registers;

pub(super) const TIMER_VECTOR: u8 = 0xf0;
pub(super) const WAKE_VECTOR: u8 = 0xf1;
pub(super) const SPURIOUS_VECTOR: u8 = 0xff;
/// The highest id that fits an xAPIC message, an MSI address or an I/O APIC entry.
pub(crate) const LAST_SHORT_ID: u32 = 0xfe;

const BASE_MSR: u32 = 0x1b;
const BASE_X2APIC: u64 = 1 << 10;
const BASE_ENABLE: u64 = 1 << 11;
const BASE_ADDRESS: u64 = 0x000f_ffff_ffff_f000;
const FIRST_X2APIC_MSR: u32 = 0x800;
const CPUID_X2APIC: u32 = 1 << 21;

// Offsets in the xAPIC page. The x2APIC has one MSR for each 16 bytes.
const ID: usize = 0x20;
const TASK_PRIORITY: usize = 0x80;
const END_OF_INTERRUPT: usize = 0xb0;
const SPURIOUS: usize = 0xf0;
const COMMAND: usize = 0x300;
const COMMAND_DESTINATION: usize = 0x310;
const TIMER: usize = 0x320;
const LINT0: usize = 0x350;
const TIMER_INITIAL: usize = 0x380;
const TIMER_CURRENT: usize = 0x390;
const TIMER_DIVIDE: usize = 0x3e0;

const SOFTWARE_ENABLE: u32 = 1 << 8;
const MASKED: u32 = 1 << 16;
const DIVIDE_BY_16: u32 = 0b0011;
const COMMAND_PENDING: u32 = 1 << 12;
const COMMAND_ASSERT: u32 = 1 << 14;
pub(crate) const DELIVER_NMI: u32 = 4 << 8;
const DELIVER_INIT: u32 = 5 << 8;
const DELIVER_STARTUP: u32 = 6 << 8;
const PIC_MASK_PORTS: [u16; 2] = [0x21, 0xa1];

/// The xAPIC's page. It is never set in x2APIC mode.
static PAGE: spin::Once<Registers> = spin::Once::new();

/// What one core can send another.
#[derive(Clone, Copy)]
pub(crate) enum Message {
    Wake,
    NonMaskable,
    Init,
    /// Starts the core in real mode, at the start of this page.
    Startup {
        page: u8,
    },
}

/// Chooses the mode for all cores, and enables the boot core's APIC.
pub(crate) fn init() {
    for port in PIC_MASK_PORTS {
        // SAFETY: this masks the legacy interrupt controllers, which nothing uses.
        unsafe { Port::new(port).write(u8::MAX) };
    }
    if __cpuid(1).ecx & CPUID_X2APIC == 0 {
        // SAFETY: every x86-64 CPU has this register, and it names the APIC's page.
        let page = unsafe { Registers::map(Msr::new(BASE_MSR).read() & BASE_ADDRESS, FRAME_SIZE) };
        PAGE.call_once(|| page.unwrap_or_else(|| exhausted("page tables")));
    }
    enable();
}

/// Enables the calling core's APIC, and records its id.
pub(super) fn enable() {
    let mut base = Msr::new(BASE_MSR);
    // SAFETY: the page stays where it is, and x2APIC mode is entered from the enabled state.
    unsafe {
        base.write(base.read() | BASE_ENABLE);
        if PAGE.get().is_none() {
            base.write(base.read() | BASE_X2APIC);
        }
    }
    write(SPURIOUS, SOFTWARE_ENABLE | u32::from(SPURIOUS_VECTOR));
    write(TASK_PRIORITY, 0);
    write(LINT0, MASKED);
    write(TIMER_DIVIDE, DIVIDE_BY_16);
    write(TIMER_INITIAL, 0);
    write(TIMER, TIMER_VECTOR.into());

    let id = read(ID) >> if PAGE.get().is_some() { 24 } else { 0 };
    let slot = super::slot(super::current());
    slot.apic_id.store(id, Ordering::Relaxed);
}

/// Whether this mode can address the core with that id.
pub(super) fn reaches(id: u32) -> bool {
    PAGE.get().is_none() || id <= LAST_SHORT_ID
}

pub(crate) fn send(id: u32, message: Message) {
    let command = COMMAND_ASSERT
        | match message {
            Message::Wake => WAKE_VECTOR.into(),
            Message::NonMaskable => DELIVER_NMI,
            Message::Init => DELIVER_INIT,
            Message::Startup { page } => DELIVER_STARTUP | u32::from(page),
        };
    if PAGE.get().is_some() {
        crate::clock::spin_until(|| read(COMMAND) & COMMAND_PENDING == 0);
        write(COMMAND_DESTINATION, id << 24);
        write(COMMAND, command);
    } else {
        // SAFETY: the fences keep the message behind earlier stores, as this MSR does not.
        unsafe {
            asm!("mfence", "lfence", options(nostack, preserves_flags));
            msr(COMMAND).write(u64::from(id) << 32 | u64::from(command));
        }
    }
}

/// Interrupts the calling core after that many ticks. 0 stops the timer.
pub(crate) fn set_timer(ticks: u32) {
    write(TIMER_INITIAL, ticks);
}

/// The ticks that the calling core's timer has left.
pub(crate) fn timer() -> u32 {
    read(TIMER_CURRENT)
}

pub(super) fn end_interrupt() {
    write(END_OF_INTERRUPT, 0);
}

fn msr(offset: usize) -> Msr {
    Msr::new(FIRST_X2APIC_MSR + offset as u32 / 16)
}

fn read(offset: usize) -> u32 {
    match PAGE.get() {
        Some(page) => page.read(offset),
        // SAFETY: without a page the APIC is in x2APIC mode, so the MSR exists.
        None => unsafe { msr(offset).read() as u32 },
    }
}

fn write(offset: usize, value: u32) {
    // SAFETY: the APIC touches no memory, and without a page the MSR exists.
    unsafe {
        match PAGE.get() {
            Some(page) => page.write(offset, value),
            None => msr(offset).write(value.into()),
        }
    }
}
