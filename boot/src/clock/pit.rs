//! Channel 0 of the PC's interval timer.

use core::time::Duration;

use x86_64::instructions::port::Port;

pub(super) const HZ: u64 = 1_193_182;
/// The time between its interrupts.
pub(crate) const PERIOD: Duration = Duration::from_nanos((1_000_000_000 << u16::BITS) / HZ);

const COUNTER_PORT: u16 = 0x40;
const COMMAND_PORT: u16 = 0x43;
const LATCH: u8 = 0x00;
const ONE_SHOT: u8 = 0x30;
const READ_STATUS: u8 = 0xe2;
const STATUS_OUTPUT: u8 = 0x80;
const SOON: u16 = 100;
const RATE_GENERATOR: u8 = 0x34;

/// Makes it count through all 16 bits, again and again.
pub(super) fn start() {
    program(RATE_GENERATOR, 0);
}

/// Makes it interrupt once, within a tenth of a millisecond.
pub(crate) fn fire_once() {
    program(ONE_SHOT, SOON);
}

/// Makes it interrupt once, after [`PERIOD`].
pub(crate) fn fire_after_period() {
    program(ONE_SHOT, 0);
}

/// Makes it wait for a count.
pub(crate) fn stop() {
    // SAFETY: the timer touches no memory.
    unsafe { Port::new(COMMAND_PORT).write(ONE_SHOT) };
}

/// Whether the one interrupt that it was last set for is past.
pub(crate) fn has_fired() -> bool {
    // SAFETY: the timer touches no memory.
    unsafe {
        Port::new(COMMAND_PORT).write(READ_STATUS);
        Port::<u8>::new(COUNTER_PORT).read() & STATUS_OUTPUT != 0
    }
}

fn program(mode: u8, count: u16) {
    // SAFETY: the timer touches no memory.
    unsafe {
        Port::new(COMMAND_PORT).write(mode);
        (count.to_le_bytes().into_iter()).for_each(|byte| Port::new(COUNTER_PORT).write(byte));
    }
}

/// A count that rises and wraps.
pub(super) fn ticks() -> u16 {
    let mut counter = Port::<u8>::new(COUNTER_PORT);
    // SAFETY: the timer touches no memory.
    unsafe {
        Port::new(COMMAND_PORT).write(LATCH);
        u16::from_le_bytes([counter.read(), counter.read()]).wrapping_neg()
    }
}
