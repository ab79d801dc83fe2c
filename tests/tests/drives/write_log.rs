//! Reads what QEMU's `blklogwrites` driver records, which is Linux's dm-log-writes format.

use std::fs;
use std::path::Path;

const SECTOR: usize = 512;
const FLUSH: u64 = 1;
const DISCARD: u64 = 4;

/// What reached the medium, in order: the first sector of each write, and `flush` for each flush.
pub fn summary(log: &Path) -> String {
    let log = fs::read(log).unwrap();
    let word = |sector: usize, index: usize| {
        u64::from_le_bytes(log[sector * SECTOR..].as_chunks().0[index])
    };
    let mut events = Vec::new();
    let mut entry = 1;
    for _ in 0..word(0, 2) {
        let [start, sectors, flags] = [0, 1, 2].map(|index| word(entry, index));
        entry += 1;
        if flags & FLUSH != 0 {
            events.push("flush".into());
        } else if flags & DISCARD == 0 {
            events.push(start.to_string());
            entry += sectors as usize;
        }
    }
    events.join(" ")
}
