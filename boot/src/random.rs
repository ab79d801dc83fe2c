//! Random numbers, from the CPU's generator where it has one.
//!
//! Without one they come from the date and from timing. Those differ between boots, which is
//! enough for identifiers and TCP sequence numbers, but not for secrets.
//!
//! [`fill_secret`] never falls back to them.
//!
//! ```no_run
//! let mut challenge = [0; 32];
//! boot::random::fill_secret(&mut challenge)?;
//! # Ok::<(), boot::random::NoSource>(())
//! ```
#![allow(unsafe_code)]

use core::arch::x86_64::{__cpuid, __cpuid_count, _rdseed64_step};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use x86_64::instructions::port::Port;
use x86_64::instructions::random::RdRand;

use crate::clock;

/// Intel's advice for how often to ask a generator that is busy.
const TRIES: usize = 10;
const TRIES_ONCE_TRUSTED: usize = 1 << 24;
/// RDSEED runs dry under load, and RDRAND, which it seeds, then stands in.
const SEED_TRIES: usize = 128;
const SECRET_TRIES: usize = 1 << 16;
const CPUID_EXTENDED_FEATURES: u32 = 7;
const CPUID_RDSEED: u32 = 1 << 18;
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

/// The CPU has no random number generator, or one that does not work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the CPU has no working random number generator; use one with RDRAND")]
#[non_exhaustive]
pub struct NoSource;

/// Fills `bytes` with ones that are fit for keys, from RDSEED or else RDRAND.
///
/// After an error they are all zero.
pub fn fill_secret(bytes: &mut [u8]) -> Result<(), NoSource> {
    let generator = generator();
    fill_checked(bytes, || {
        let generator = generator?;
        seed().or_else(|| (0..SECRET_TRIES).find_map(|_| generator.get_u64()))
    })
}

/// Faulty generators have reported success while they gave zeroes, ones or one number for ever.
fn fill_checked(bytes: &mut [u8], mut draw: impl FnMut() -> Option<u64>) -> Result<(), NoSource> {
    let filled = draw().and_then(|first| {
        (bytes.chunks_mut(size_of::<u64>())).try_fold(first, |last, chunk| {
            let number = draw().filter(|number| ![0, u64::MAX, last].contains(number))?;
            chunk.copy_from_slice(&number.to_le_bytes()[..chunk.len()]);
            Some(number)
        })
    });
    if filled.is_none() {
        bytes.fill(0);
        return Err(NoSource);
    }
    Ok(())
}

fn seed() -> Option<u64> {
    static OFFERED: spin::Once<bool> = spin::Once::new();
    let offered = *OFFERED.call_once(|| {
        __cpuid(0).eax >= CPUID_EXTENDED_FEATURES
            && __cpuid_count(CPUID_EXTENDED_FEATURES, 0).ebx & CPUID_RDSEED != 0
    });
    let mut number = 0;
    // SAFETY: the CPU has the instruction.
    let drawn = offered && (0..SEED_TRIES).any(|_| unsafe { _rdseed64_step(&mut number) } == 1);
    drawn.then_some(number)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_faulty_generator_gives_no_secret() {
        let fill = |numbers: &[u64]| {
            let (mut bytes, mut numbers) = ([9; 9], numbers.iter().copied());
            (fill_checked(&mut bytes, || numbers.next()), bytes)
        };
        assert_eq!(fill(&[1, 2, 3]), (Ok(()), [2, 0, 0, 0, 0, 0, 0, 0, 3]));
        for faulty in [
            &[][..],
            &[1, 2],
            &[1, 1, 2],
            &[1, 2, 2],
            &[1, 2, 0],
            &[1, !0, 2],
        ] {
            assert_eq!(fill(faulty), (Err(NoSource), [0; 9]), "{faulty:?}");
        }
    }
}
