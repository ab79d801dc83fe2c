//! Whether hosts compete for the link, which all poll groups share.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// How long contention outlasts the last change of host, so that an occasional reader gains too.
const HOLD_MICROS: u64 = 2_000_000;
/// How soon the hold can be renewed.
const RENEWAL_MICROS: u64 = 100_000;

/// It is only a hint, so races do no harm. It is written at most ten times a second, and by a lone host
/// never, so it has a cache line to itself and that stays in every core's cache.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Contention {
    /// The name of a host that was served lately, or zero.
    last_host: AtomicU64,
    until_micros: AtomicU64,
}

impl Contention {
    /// Whether more than one host has been served lately.
    #[inline]
    pub fn is_on(&self, micros: u64) -> bool {
        micros < self.until_micros.load(Relaxed)
    }

    /// Notes that `host` is being served.
    #[inline]
    pub fn note(&self, host: u64, micros: u64) {
        let (last, until) = (
            self.last_host.load(Relaxed),
            self.until_micros.load(Relaxed),
        );
        if last == host || micros + (HOLD_MICROS - RENEWAL_MICROS) < until {
            return;
        }
        self.last_host.store(host, Relaxed);
        if last != 0 {
            self.until_micros.store(micros + HOLD_MICROS, Relaxed);
        }
    }
}

#[test]
fn contention_lasts_while_a_second_host_is_served_now_and_then() {
    use alloc::vec::Vec;

    for period in [1, 5, 12, 19] {
        let (contention, end) = (Contention::default(), 10 + 6 * period);
        let contended_ticks = Vec::from_iter((0..200).filter(|&tick| {
            let micros = tick * 100_000;
            if (10..=end).contains(&tick) && (tick - 10) % period == 0 {
                contention.note(2, micros);
            }
            contention.note(1, micros);
            contention.is_on(micros)
        }));
        let last = *contended_ticks.last().unwrap();
        assert!((end + 18..=end + 22).contains(&last), "{period}: {last}");
        assert_eq!(contended_ticks, Vec::from_iter(10..=last));
    }
}
