//! The cores: running work on them, letting them sleep, and waking them.
//!
//! Cores are numbered from 0 with no gaps, whatever their APIC ids. Core 0 runs the main function.
//!
//! A core takes interrupts only inside [`sleep`], which then calls their handlers as ordinary
//! functions. So nothing interrupts a polling loop, and a handler may lock, log and allocate.
//!
//! ```no_run
//! use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};
//! use core::time::Duration;
//! use boot::cpu;
//!
//! static DONE: AtomicUsize = AtomicUsize::new(1);
//!
//! # fn run(system: boot::System) {
//! for core in system.cores {
//!     core.run(|| {
//!         DONE.fetch_add(1, SeqCst);
//!         cpu::wake(0);
//!     });
//! }
//! while DONE.load(SeqCst) < cpu::count() {
//!     cpu::sleep(Duration::from_millis(100));
//! }
//! # }
//! ```
#![allow(unsafe_code)]

pub(crate) mod apic;
pub(crate) mod dump;
pub(crate) mod interrupts;
pub(crate) mod smp;
mod tables;
mod traps;

use core::arch::asm;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use x86_64::VirtAddr;
use x86_64::registers::model_specific::GsBase;

pub use interrupts::{sleep, wake};
pub use smp::Core;
pub(crate) use tables::{Stacks, install as install_tables};

/// The most cores that are started. Any others stay off.
pub const MAX_CORES: usize = 256;

/// What is kept for each core. The core's GS register points at it, and no other core
/// writes it once the core runs.
#[repr(C, align(64))]
pub(crate) struct Slot {
    index: AtomicUsize,
    /// The vector that ended the last halt, or 0.
    vector: AtomicU32,
    apic_id: AtomicU32,
    /// It changes whenever the core feeds the watchdog, and is odd while the core is watched.
    pub pulse: AtomicU32,
    stacks: spin::Once<Stacks>,
}

static SLOTS: [Slot; MAX_CORES] = [const {
    Slot {
        index: AtomicUsize::new(0),
        vector: AtomicU32::new(0),
        apic_id: AtomicU32::new(0),
        pulse: AtomicU32::new(0),
        stacks: spin::Once::new(),
    }
}; MAX_CORES];
static COUNT: AtomicUsize = AtomicUsize::new(1);

/// The number of running cores.
pub fn count() -> usize {
    COUNT.load(Ordering::Acquire)
}

/// The number of the core that calls this.
#[inline]
pub fn current() -> usize {
    let index;
    // SAFETY: GS points at this core's slot from its first line of Rust.
    unsafe {
        asm!(
            "mov {}, gs:[{offset}]",
            out(reg) index,
            offset = const offset_of!(Slot, index),
            options(nostack, readonly, preserves_flags),
        );
    }
    index
}

#[inline]
pub(crate) fn slot(core: usize) -> &'static Slot {
    &SLOTS[core]
}

/// The APIC id of a running core.
pub(crate) fn apic_id(core: usize) -> Option<u32> {
    (core < count()).then(|| slot(core).apic_id.load(Ordering::Relaxed))
}

/// Gives the calling core its number.
pub(crate) fn adopt_slot(core: usize) {
    slot(core).index.store(core, Ordering::Relaxed);
    GsBase::write(VirtAddr::from_ptr(slot(core)));
}

/// Sends a non-maskable interrupt to every other running core.
pub(crate) fn interrupt_others() {
    let others = (0..count()).filter(|&core| core != current());
    for id in others.filter_map(apic_id) {
        apic::send(id, apic::Message::NonMaskable);
    }
}

/// Stops the calling core for good.
pub(crate) fn halt() -> ! {
    x86_64::instructions::interrupts::disable();
    loop {
        x86_64::instructions::hlt();
    }
}
