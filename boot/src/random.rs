//! Random numbers, from the CPU's generator where it has one.
//!
//! Without one they come from the date and from timing. Those differ between boots, which is
//! enough for identifiers and TCP sequence numbers, but not for secrets.
//!
//! ```no_run
//! let mut challenge = [0; 32];
//! if boot::random::is_secure() {
//!     boot::random::fill(&mut challenge);
//! }
//! ```
#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use x86_64::instructions::port::Port;
use x86_64::instructions::random::RdRand;

use crate::clock;

/// Intel's advice for how often to ask a generator that is busy.
const TRIES: usize = 10;
const TRIES_ONCE_TRUSTED: usize = 1 << 24;
const CMOS_INDEX_PORT: u16 = 0x70;
const CMOS_DATA_PORT: u16 = 0x71;
/// The real-time clock's second, minute, hour, day, month and year.
const CMOS_DATE: [u8; 6] = [0, 2, 4, 7, 8, 9];
/// SplitMix64's increment.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// A random number.
///
/// # Panics
///
/// If the CPU's generator worked at first, and has stopped for good.
pub fn u64() -> u64 {
    let Some(generator) = generator() else {
        return fallback();
    };
    // A generator that worked is only ever busy, and a secret must not come from the fallback.
    let number = (0..TRIES_ONCE_TRUSTED).find_map(|_| generator.get_u64());
    number.expect("the CPU's random number generator has stopped")
}

/// Fills `bytes` with random ones.
pub fn fill(bytes: &mut [u8]) {
    for chunk in bytes.chunks_mut(size_of::<u64>()) {
        chunk.copy_from_slice(&u64().to_le_bytes()[..chunk.len()]);
    }
}

/// Whether the numbers come from the CPU's generator, and so are fit for secrets.
pub fn is_secure() -> bool {
    generator().is_some()
}

/// The CPU's generator, unless it gives nothing or, as some faulty ones do, always the same.
fn generator() -> Option<RdRand> {
    static GENERATOR: spin::Once<Option<RdRand>> = spin::Once::new();
    *GENERATOR.call_once(|| {
        RdRand::new().filter(|generator| {
            let mut numbers = (0..TRIES).filter_map(|_| generator.get_u64());
            let first = numbers.next();
            numbers.any(|number| Some(number) != first)
        })
    })
}

fn fallback() -> u64 {
    static SEED: spin::Once<u64> = spin::Once::new();
    static COUNTER: AtomicU64 = AtomicU64::new(0);
    let seed = SEED.call_once(|| {
        let stir = |seed, field| mix(mix(seed ^ u64::from(cmos(field))) ^ clock::cycles());
        CMOS_DATE.into_iter().fold(0, stir)
    });
    mix(seed.wrapping_add(COUNTER.fetch_add(GOLDEN_GAMMA, Relaxed)))
}

fn cmos(index: u8) -> u8 {
    // SAFETY: reading the real-time clock changes nothing.
    unsafe {
        Port::new(CMOS_INDEX_PORT).write(index);
        Port::new(CMOS_DATA_PORT).read()
    }
}

/// SplitMix64's output function.
fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
