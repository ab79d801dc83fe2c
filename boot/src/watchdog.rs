//! Turns a stuck core into a panic that shows where it is stuck.
//!
//! The interval timer sends core 0 a non-maskable interrupt 18 times a second, so this works on
//! a machine with one core too. Time is counted in those ticks: a pause of the whole machine,
//! under a debugger or a hypervisor, does not count.
//!
//! Each tick sets the timer for the next. So a non-maskable interrupt that comes before the timer
//! has run out is from elsewhere, and is reported as a crash.
//!
//! ```no_run
//! use core::time::Duration;
//!
//! boot::watchdog::start(Duration::from_secs(10));
//! loop {
//!     boot::watchdog::feed();
//!     boot::cpu::sleep(Duration::from_millis(1));
//! }
//! ```
#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use crate::cpu::{self, apic};
use crate::memory::FRAME_SIZE;
use crate::pci::Registers;
use crate::{clock, failure, platform};

const TICK: Duration = clock::pit::PERIOD;
const FIRST_TICK_LIMIT: Duration = Duration::from_secs(1);
/// Among the first interrupts may be some that the timer's earlier setting caused.
const UNCHECKED_TICKS: u64 = 3;
/// How far the timer and the clock may disagree over a tick.
const TOLERANCE: Duration = Duration::from_micros(200);
const WATCHED: u32 = 1;
const IO_APIC_SELECT: usize = 0x00;
const IO_APIC_WINDOW: usize = 0x10;
const IO_APIC_FIRST_ENTRY: u32 = 0x10;

/// The limit in ticks, or 0 while the watchdog is off.
static LIMIT: AtomicU32 = AtomicU32::new(0);
static LEDGER: Ledger = Ledger {
    ticks: AtomicU64::new(0),
    due: AtomicU64::new(0),
    pulses: [const { AtomicU32::new(0) }; cpu::MAX_CORES],
    hunger: [const { AtomicU32::new(0) }; cpu::MAX_CORES],
};

/// What core 0 writes at each tick, on cache lines of its own.
#[repr(align(64))]
struct Ledger {
    ticks: AtomicU64,
    /// The time, in microseconds, from which any interrupt passes for the next tick.
    due: AtomicU64,
    /// Each core's pulse at the last tick.
    pulses: [AtomicU32; cpu::MAX_CORES],
    /// For how many ticks it has stood still.
    hunger: [AtomicU32; cpu::MAX_CORES],
}

/// Starts the watchdog, or changes its limit. It watches each core from its first [`feed`].
///
/// On a machine whose timer does not interrupt it logs a warning, and watches nothing.
pub fn start(limit: Duration) {
    let ticks = limit.as_nanos().div_ceil(TICK.as_nanos());
    let ticks = ticks.clamp(1, (u32::MAX / 2).into()) as u32;
    if LIMIT.swap(ticks, Relaxed) == 0 && route_timer().is_none() {
        log::warn!("no timer can interrupt core 0, so a stuck core will go unnoticed");
    }
}

/// Tells the watchdog that the calling core makes progress. It costs one store.
#[inline]
pub fn feed() {
    let pulse = &cpu::slot(cpu::current()).pulse;
    pulse.store(pulse.load(Relaxed).wrapping_add(2) | WATCHED, Relaxed);
}

/// Stops watching the calling core, until it calls [`feed`] again.
pub fn release() {
    cpu::slot(cpu::current()).pulse.fetch_and(!WATCHED, Relaxed);
}

fn route_timer() -> Option<()> {
    let (address, pin) = platform::get().timer_pin?;
    let core = cpu::apic_id(0).filter(|&id| id <= apic::LAST_SHORT_ID)?;
    let entry = IO_APIC_FIRST_ENTRY + 2 * pin;
    clock::pit::stop();
    // SAFETY: ACPI says that an I/O APIC is there, and it touches no memory.
    unsafe {
        let io_apic = Registers::map(address, FRAME_SIZE)?;
        for (register, value) in [(entry + 1, core << 24), (entry, apic::DELIVER_NMI)] {
            io_apic.write(IO_APIC_SELECT, register);
            io_apic.write(IO_APIC_WINDOW, value);
        }
    }
    // Some boards have the timer, but do not run it.
    clock::pit::fire_once();
    clock::wait_until(FIRST_TICK_LIMIT, || LEDGER.ticks.load(Relaxed) != 0).then_some(())
}

/// What a non-maskable interrupt means for the core that took it.
pub(crate) enum Finding {
    Healthy,
    Stuck(Duration),
    NotOurs,
}

pub(crate) fn on_interrupt() -> Finding {
    let (limit, this_core) = (LIMIT.load(Relaxed), cpu::current());
    if limit == 0 {
        return Finding::NotOurs;
    }
    if failure::anywhere() {
        return Finding::Healthy;
    }
    if this_core == 0 {
        if !is_tick() {
            return Finding::NotOurs;
        }
        tick(limit);
    }
    match LEDGER.hunger[this_core].load(Relaxed) {
        hunger if hunger > limit => Finding::Stuck(TICK * limit),
        _ if this_core == 0 => Finding::Healthy,
        _ => Finding::NotOurs,
    }
}

fn is_tick() -> bool {
    LEDGER.ticks.load(Relaxed) < UNCHECKED_TICKS
        || clock::pit::has_fired()
        || clock::now().as_micros() as u64 >= LEDGER.due.load(Relaxed)
}

/// Ages every watched core, and makes one that is past the limit report itself.
fn tick(limit: u32) {
    let due = clock::now() + TICK - TOLERANCE;
    LEDGER.due.store(due.as_micros() as u64, Relaxed);
    clock::pit::fire_after_period();
    LEDGER.ticks.fetch_add(1, Relaxed);
    for core in 0..cpu::count() {
        let pulse = cpu::slot(core).pulse.load(Relaxed);
        let still = LEDGER.pulses[core].swap(pulse, Relaxed) == pulse && pulse & WATCHED != 0;
        let hunger = match still {
            true => LEDGER.hunger[core].load(Relaxed).saturating_add(1),
            false => 0,
        };
        LEDGER.hunger[core].store(hunger, Relaxed);
        if let Some(id) = cpu::apic_id(core).filter(|_| hunger > limit && core != 0) {
            apic::send(id, apic::Message::NonMaskable);
        }
    }
}
