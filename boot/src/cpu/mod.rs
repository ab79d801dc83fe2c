//! The cores: running work on them, letting them sleep, and waking them.
//!
//! Cores are numbered from 0 with no gaps, whatever their APIC ids. Core 0 runs the main function.
//!
//! A core takes interrupts only inside [`sleep`], which then calls their handlers as ordinary
//! functions. So nothing interrupts a polling loop, and a handler may lock, log and allocate.
//!
//! ```no_run
//! # fn run(system: boot::System) {
//! let cores = system.cores.into_iter();
//! let workers: Vec<_> = cores.map(|core| core.spawn(boot::clock::now)).collect();
//! for worker in workers {
//!     let (core, time) = worker.join();
//!     boot::log::info!("core {} ran at {time:?}", core.index());
//! }
//! # }
//! ```
#![allow(unsafe_code)]

pub(crate) mod apic;
pub(crate) mod dump;
pub(crate) mod interrupts;
mod join;
pub(crate) mod smp;
mod tables;
mod traps;

use core::arch::asm;
use core::arch::x86_64::__cpuid;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use x86_64::VirtAddr;
use x86_64::registers::control::{Cr4, Cr4Flags};
use x86_64::registers::model_specific::GsBase;
use x86_64::registers::xcontrol::{XCr0, XCr0Flags};

pub use interrupts::{sleep, wake};
pub use join::JoinHandle;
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

/// Gives the calling core its number, and all its registers.
pub(crate) fn adopt_slot(core: usize) {
    enable_avx();
    slot(core).index.store(core, Ordering::Relaxed);
    GsBase::write(VirtAddr::from_ptr(slot(core)));
}

/// Lets the calling core run AVX, which libraries such as ciphers then find and use. The only trap
/// that returns into such code is the watchdog's, and that leaves the wide registers alone.
fn enable_avx() {
    const XSAVE_AND_AVX: u32 = 1 << 26 | 1 << 28;
    if __cpuid(1).ecx & XSAVE_AND_AVX == XSAVE_AND_AVX {
        // SAFETY: the core has both features, and no code depends on their being off.
        unsafe {
            Cr4::update(|it| it.insert(Cr4Flags::OSXSAVE));
            XCr0::write(XCr0Flags::X87 | XCr0Flags::SSE | XCr0Flags::AVX);
        }
    }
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
