//! The console's last bytes, for the record of a failure.

use spin::mutex::SpinMutex;

const SIZE: usize = 4096;

struct Ring {
    bytes: [u8; SIZE],
    written: usize,
}

/// Nobody waits for it, since a core that was stopped may hold it.
static RING: SpinMutex<Ring> = SpinMutex::new(Ring {
    bytes: [0; SIZE],
    written: 0,
});

pub(super) fn add(text: &str) {
    if let Some(mut ring) = RING.try_lock() {
        for byte in text.bytes().filter(|&it| it != b'\r') {
            let at = ring.written % SIZE;
            ring.bytes[at] = byte;
            ring.written += 1;
        }
    }
}

/// Lends the whole lines that are kept. It allocates nothing.
pub(crate) fn lend(to: impl FnOnce(&str)) {
    let Some(mut ring) = RING.try_lock() else {
        return to("");
    };
    let mut kept = 0..ring.written;
    if ring.written > SIZE {
        let oldest = ring.written % SIZE;
        ring.bytes.rotate_left(oldest);
        ring.written = 2 * SIZE;
        kept = (ring.bytes.iter().position(|&it| it == b'\n')).map_or(SIZE, |it| it + 1)..SIZE;
    }
    to(str::from_utf8(&ring.bytes[kept]).unwrap_or_default());
}
