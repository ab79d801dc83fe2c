//! The clock against the battery-backed one, which played no part in its calibration.
#![allow(unsafe_code)]

use core::ops::Range;
use core::time::Duration;

use boot::{clock, cpu};
use x86_64::instructions::port::Port;

const TOLERANCE: f64 = 0.01;
const NAP: Duration = Duration::from_millis(2);

/// A busy workstation only widens the spans here and lengthens the naps, so it cannot fail this.
pub fn clock_and_timer_agree_with_the_calendar() {
    let ((first, start), (last, end)) = (next_second(), next_second());
    let seconds = f64::from((last + 60 - first) % 60);
    let least = end.start.saturating_sub(start.end).as_secs_f64() * (1.0 - TOLERANCE);
    let most = (end.end - start.start).as_secs_f64() * (1.0 + TOLERANCE);
    assert!(
        (least..most).contains(&seconds),
        "{seconds} s took {least} to {most} s"
    );

    let nap = |_| {
        cpu::sleep(Duration::ZERO);
        let start = clock::now();
        cpu::sleep(NAP);
        clock::now() - start
    };
    let shortest = (0..100).map(nap).min().unwrap();
    assert!(
        shortest > NAP.mul_f64(1.0 - TOLERANCE),
        "a nap took {shortest:?}"
    );
    boot::log::info!("the clock keeps time, and a nap of {NAP:?} takes {shortest:?}");
}

/// Waits for the calendar's second to change. Gives it, and the span in which it changed.
fn next_second() -> (u8, Range<Duration>) {
    let mut unchanged_at = clock::now();
    let old = second();
    loop {
        let asked_at = clock::now();
        match second() {
            new if new != old => return (new, unchanged_at..clock::now()),
            _ => unchanged_at = asked_at,
        }
        cpu::sleep(NAP);
    }
}

fn second() -> u8 {
    // SAFETY: this reads register 0 of the real-time clock, which changes nothing.
    let decimal_digits: u8 = unsafe {
        Port::new(0x70).write(0_u8);
        Port::new(0x71).read()
    };
    (decimal_digits >> 4) * 10 + (decimal_digits & 0xf)
}
