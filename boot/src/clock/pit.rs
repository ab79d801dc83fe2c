//! Channel 0 of the PC's interval timer.

use core::time::Duration;

use x86_64::instructions::port::Port;

pub(super) const HZ: u64 = 1_193_182;
/// The time between its interrupts.
pub(crate) const PERIOD: Duration = Duration::from_nanos((1_000_000_000 << u16::BITS) / HZ);

const COUNTER_PORT: u16 = 0x40;
const COMMAND_PORT: u16 = 0x43;
const LATCH: u8 = 0x00;
const RATE_GENERATOR: u8 = 0x34;

/// Makes it count through all 16 bits, again and again.
pub(crate) fn start() {
    // SAFETY: the timer touches no memory.
    unsafe {
        Port::new(COMMAND_PORT).write(RATE_GENERATOR);
        Port::new(COUNTER_PORT).write(0_u8);
        Port::new(COUNTER_PORT).write(0_u8);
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
