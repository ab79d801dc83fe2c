//! The rate of the workstation's time-stamp counter, which emulated guests share.
//!
//! Left to measure it on a busy workstation, Linux can be wrong several times
//! over, and then all its time-outs are too.
#![allow(unsafe_code)] // For one instruction.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

const SPAN: Duration = Duration::from_millis(20);
const READINGS: usize = 16;

/// The counter's rate.
pub(super) static KILOHERTZ: LazyLock<u128> = LazyLock::new(|| {
    let (start, first) = reading();
    thread::sleep(SPAN);
    let (end, last) = reading();
    u128::from(last - first) * 1_000_000 / (end - start).as_nanos()
});

/// The time and the counter, from the attempt that was disturbed least.
fn reading() -> (Instant, u64) {
    let attempts = [(); READINGS].map(|()| {
        let time = Instant::now();
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        (time.elapsed(), time, count)
    });
    let (_, time, count) = attempts.into_iter().fold(attempts[0], Ord::min);
    (time, count)
}
