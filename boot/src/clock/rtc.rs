//! The battery-backed clock of a PC.
#![allow(unsafe_code)]

use core::time::Duration;

use time::{Date, Month};
use x86_64::instructions::port::Port;

const INDEX_PORT: u16 = 0x70;
const DATA_PORT: u16 = 0x71;
/// The second, minute, hour, day, month and year, and then status B.
const REGISTERS: [u8; 7] = [0, 2, 4, 7, 8, 9, 0x0b];
const STATUS_A: u8 = 0x0a;
const UPDATING: u8 = 0x80;
const HAS_24_HOURS: u8 = 0x02;
const IS_BINARY: u8 = 0x04;
const AFTERNOON: u8 = 0x80;

/// The time since 1970 by the machine's own clock, to the second, taken as UTC.
///
/// `None` if the machine has no such clock. It reads ports, so call it once and on one core.
pub fn unix_time() -> Option<Duration> {
    let mut last = None;
    // Two equal readings cannot straddle an update.
    let is_steady = super::wait_until(Duration::from_millis(20), || {
        let reading = (read(STATUS_A) & UPDATING == 0).then(|| REGISTERS.map(read));
        reading.is_some() && core::mem::replace(&mut last, reading) == reading
    });
    decode(last.filter(|_| is_steady)?)
}

fn read(register: u8) -> u8 {
    // SAFETY: these ports touch no memory. The index's top bit, which masks NMIs, stays clear.
    unsafe {
        Port::new(INDEX_PORT).write(register);
        Port::new(DATA_PORT).read()
    }
}

fn decode([second, minute, hour, day, month, year, status]: [u8; 7]) -> Option<Duration> {
    let number = |it: u8| match status & IS_BINARY {
        0 => (it >> 4) * 10 + (it & 0xf),
        _ => it,
    };
    let hour = match status & HAS_24_HOURS {
        0 => number(hour & !AFTERNOON) % 12 + 12 * (hour / AFTERNOON),
        _ => number(hour),
    };
    let month = Month::try_from(number(month)).ok()?;
    let date = Date::from_calendar_date(2000 + i32::from(number(year)), month, number(day)).ok()?;
    let moment = date.with_hms(hour, number(minute), number(second)).ok()?;
    moment
        .as_utc()
        .unix_timestamp()
        .try_into()
        .ok()
        .map(Duration::from_secs)
}

#[test]
fn every_notation_gives_the_same_time() {
    let expected = Some(Duration::from_secs(1_798_761_599));
    assert_eq!(decode([0x59, 0x59, 0x23, 0x31, 0x12, 0x26, 0x02]), expected);
    assert_eq!(decode([0x59, 0x59, 0x91, 0x31, 0x12, 0x26, 0x00]), expected);
    assert_eq!(decode([59, 59, 23, 31, 12, 26, 0x06]), expected);
    assert_eq!(decode([0xff; 7]), None);
}
