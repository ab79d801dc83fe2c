//! Drives that need more care than the specification asks for.
//!
//! They are those that Linux 6.12 gives the same care. None has been tried.

use core::time::Duration;

/// PCI vendor and device ids of drives whose Write Zeroes fails, hangs or damages data.
const BAD_WRITE_ZEROES: [(u16, &[u16]); 8] = [
    (0x144d, &[0xa809, 0xa80b, 0xa822]),
    (0x15b7, &[0x2001]),
    (0x1987, &[0x5019, 0x5021]),
    (0x1c5c, &[0x1504, 0x1d59]),
    (0x1cc4, &[0x6302, 0x6303]),
    (0x1d97, &[0x2263]),
    (0x2646, &[0x5016, 0x5018, 0x501a, 0x501b, 0x501e, 0x502f]),
    (0x8086, &[0x5845, 0xf1a5]),
];

/// Those whose status must not be read for a while after they are disabled.
const SLOW_TO_DISABLE: [(u16, &[u16]); 4] = [
    (0x144d, &[0xa821, 0xa822]),
    (0x1bb1, &[0x0100]),
    (0x1c58, &[0x0003, 0x0023]),
    (0x1c5f, &[0x0540]),
];
const PAUSE: Duration = Duration::from_millis(2300);

/// The care that one drive needs. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    pub(super) avoids_write_zeroes: bool,
    pub(super) pause_after_disabling: Duration,
}

impl Quirks {
    /// For the drive with these PCI vendor and device ids.
    pub fn of((vendor, device): (u16, u16)) -> Self {
        let is_among = |list: &[(u16, &[u16])]| {
            (list.iter()).any(|(maker, devices)| *maker == vendor && devices.contains(&device))
        };
        Self {
            avoids_write_zeroes: is_among(&BAD_WRITE_ZEROES),
            pause_after_disabling: PAUSE * is_among(&SLOW_TO_DISABLE).into(),
        }
    }
}
