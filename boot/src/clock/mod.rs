//! The time since boot, from the CPU's time-stamp counter.
//!
//! The counter must run at one rate and agree between cores, as it does on CPUs since 2008.
//!
//! ```no_run
//! use core::time::Duration;
//!
//! let start = boot::clock::now();
//! boot::clock::delay(Duration::from_millis(2));
//! assert!(boot::clock::now() - start >= Duration::from_millis(2));
//! ```
#![allow(unsafe_code)]

pub(crate) mod pit;
mod rtc;

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

use x86_64::instructions::port::Port;

use crate::cpu::{self, apic};
pub use rtc::unix_time;

/// Rates are fixed-point numbers with this many bits after the point.
const FRACTION_BITS: u32 = 32;
const CALIBRATION_TIME: Duration = Duration::from_millis(5);
const CALIBRATION_TRIES: usize = 10;
/// A reference that has not moved after this many cycles, some seconds, never will.
const CALIBRATION_LIMIT: u64 = 1 << 34;
/// A hypervisor may pause the core at any moment, so each sample is the best of several.
const SAMPLE_TRIES: usize = 8;
const SPIN_CYCLES: u64 = 1 << 30;
const PM_TIMER_HZ: u64 = 3_579_545;
const PM_TIMER_MASK: u32 = 0xff_ffff;

static START_CYCLES: AtomicU64 = AtomicU64::new(0);
static NANOS_PER_CYCLE: AtomicU64 = AtomicU64::new(0);
static TIMER_TICKS_PER_NANO: AtomicU64 = AtomicU64::new(0);

/// The time since the loader started the kernel. It reads no device.
#[inline]
pub fn now() -> Duration {
    let elapsed = cycles().saturating_sub(START_CYCLES.load(Relaxed));
    Duration::from_nanos(scale(elapsed, &NANOS_PER_CYCLE) as u64)
}

/// [`now`], as smoltcp takes it.
pub fn instant() -> smoltcp::time::Instant {
    smoltcp::time::Instant::from_micros(now().as_micros() as i64)
}

/// Sleeps for at least `time`, whatever wakes the core meanwhile.
pub fn delay(time: Duration) {
    let deadline = now().saturating_add(time);
    while let Some(left) = deadline.checked_sub(now()) {
        cpu::sleep(left);
    }
}

/// Polls `done` until it holds or `limit` has passed, and tells which.
pub(crate) fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = now() + limit;
    while now() < deadline {
        if done() {
            return true;
        }
    }
    done()
}

/// As [`wait_until`], for some tenths of a second, and even before the clock is set.
pub(crate) fn spin_until(mut done: impl FnMut() -> bool) -> bool {
    let start = cycles();
    while cycles().wrapping_sub(start) < SPIN_CYCLES {
        if done() {
            return true;
        }
    }
    done()
}

#[inline]
pub(crate) fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// `time` in ticks of the APIC's timer: at least one, and at most all that it can count.
pub(crate) fn timer_ticks(time: Duration) -> u32 {
    let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    u32::try_from(scale(nanos, &TIMER_TICKS_PER_NANO) + 1).unwrap_or(u32::MAX)
}

#[inline]
fn scale(value: u64, rate: &AtomicU64) -> u128 {
    (u128::from(value) * u128::from(rate.load(Relaxed))) >> FRACTION_BITS
}

pub(crate) fn mark_start() {
    START_CYCLES.store(cycles(), Relaxed);
}

/// Measures the time-stamp counter and the APIC's timer against ACPI's timer at that port, or
/// else against the interval timer.
pub(crate) fn calibrate(pm_timer: Option<u16>) {
    let measured = pm_timer.and_then(|port| {
        // SAFETY: ACPI says that the timer is at this port, and reading it changes nothing.
        let read = || unsafe { Port::<u32>::new(port).read() };
        measure(read, PM_TIMER_MASK, PM_TIMER_HZ)
    });
    let measured = measured.or_else(|| {
        pit::start();
        measure(|| pit::ticks().into(), u16::MAX.into(), pit::HZ)
    });
    if measured.is_none() {
        crate::fatal("no timer runs to set the clock by; enable ACPI in the machine's firmware");
    }
}

/// Sets both rates by a reference that counts up at `hz` and wraps at `mask`.
fn measure(reference: impl Fn() -> u32, mask: u32, hz: u64) -> Option<()> {
    let time = |from: u32, to: u32| {
        Duration::from_secs(u64::from(to.wrapping_sub(from) & mask)) / hz as u32
    };
    // A pause of the machine could hide a wrap. A cycle takes a nanosecond at most, so a window
    // with fewer cycles than this has none.
    let cycles_in_a_wrap = time(0, mask).as_nanos() as u64;
    for _ in 0..CALIBRATION_TRIES {
        let (first, last) = window(&reference, time)?;
        let nanos = time(first.reference, last.reference).as_nanos();
        let rate = |amount: u128, per: u128| (amount << FRACTION_BITS) / per.max(1);
        let cycles = last.cycles - first.cycles;
        NANOS_PER_CYCLE.store(rate(nanos, cycles.into()) as u64, Relaxed);
        TIMER_TICKS_PER_NANO.store(
            rate((first.timer - last.timer).into(), nanos) as u64,
            Relaxed,
        );
        if cycles < cycles_in_a_wrap {
            break;
        }
    }
    Some(())
}

/// Two samples that are [`CALIBRATION_TIME`] apart by the reference, or `None` if it stands still.
fn window(
    reference: impl Fn() -> u32,
    time: impl Fn(u32, u32) -> Duration,
) -> Option<(Sample, Sample)> {
    apic::set_timer(u32::MAX);
    let first = Sample::best(&reference);
    let mut patient = true;
    while time(first.reference, reference()) < CALIBRATION_TIME {
        if !patient {
            return None;
        }
        patient = cycles() - first.cycles < CALIBRATION_LIMIT;
    }
    let last = Sample::best(&reference);
    apic::set_timer(0);
    Some((first, last))
}

/// The three counters at one moment.
struct Sample {
    reference: u32,
    timer: u32,
    cycles: u64,
    /// How many cycles it took to read them.
    spread: u64,
}

impl Sample {
    fn take(reference: impl Fn() -> u32) -> Self {
        let before = cycles();
        Self {
            reference: reference(),
            timer: apic::timer(),
            cycles: before,
            spread: cycles() - before,
        }
    }

    fn best(reference: impl Fn() -> u32) -> Self {
        let others = (1..SAMPLE_TRIES).map(|_| Self::take(&reference));
        others.fold(Self::take(&reference), |best, next| {
            core::cmp::min_by_key(best, next, |sample| sample.spread)
        })
    }
}
