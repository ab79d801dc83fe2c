//! A line of a crash's report, and the ELF file that names its addresses.

use symbols::{Trace, test_names};

/// The line ends at the first line feed, and the rest is the file. Each name is one printable line.
pub fn run(bytes: &[u8]) -> bool {
    let end = bytes.iter().position(|&byte| byte == b'\n');
    let (line, elf) = bytes.split_at(end.map_or(bytes.len(), |end| end + 1));
    let line = String::from_utf8_lossy(line);
    assert!(test_names(elf).is_sorted());
    let names = Trace::parse(&line).map_or_else(Vec::new, |trace| trace.named(elf));
    assert!(names.len() <= line.matches("0x").count());
    assert!(!names.concat().contains(char::is_control));
    !names.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let lines = [
        "[ 1.0]   callers: 0x1010 0x2f\n",
        "[ 1.0]   likely callers: 0x1001\n",
        "[ 1.0] panic: core 0: breakpoint, at 0x1000\n",
    ];
    Vec::from(lines.map(|line| [line.as_bytes(), &elf()].concat()))
}

/// A file with one function, of 16 bytes at 0x1000.
fn elf() -> Vec<u8> {
    const NAMES: &[u8] = b"\0_ZN4boot5start17h0123456789abcdefE\0";
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    let section = |kind: u64, offset, size, link, entry_size| {
        words(&[kind << 32, 0, 0, offset, size, link, 0, entry_size])
    };
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0".to_vec(),
        words(&[0, 0, 64]),
        // It has no segments, and three sections of which the last holds the names.
        b"\0\0\0\0\x40\0\x38\0\0\0\x40\0\x03\0\x02\0".to_vec(),
        section(0, 0, 0, 0, 0),
        section(2, 256, 24, 2, 24),
        section(3, 280, NAMES.len() as u64, 0, 0),
        words(&[1, 0x1000, 16]),
        NAMES.to_vec(),
    ]
    .concat()
}
