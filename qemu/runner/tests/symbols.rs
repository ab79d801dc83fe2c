//! Naming the callers of a crash, in the firmware's own ELF file.

use elf::ElfBytes;
use elf::endian::LittleEndian;
use runner::FIRMWARE;
use symbols::{Trace, test_names};

fn addresses(line: &str) -> Vec<u64> {
    Trace::parse(line).map_or_else(Vec::new, |trace| trace.addresses)
}

/// The first byte of the firmware's function with this name, and the byte after its last.
fn bounds(name: &str) -> (u64, u64) {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(FIRMWARE).unwrap();
    let (symbols, names) = elf.symbol_table().unwrap().unwrap();
    let symbol = symbols.iter().find(|it| {
        let mangled = names.get(it.st_name as usize).unwrap();
        format!("{:#}", rustc_demangle::demangle(mangled)) == name
    });
    let symbol = symbol.unwrap();
    (symbol.st_value, symbol.st_value + symbol.st_size)
}

#[test]
fn only_a_crash_s_own_lines_have_a_trace() {
    assert_eq!(addresses("[ 1.0]   callers: 0x10 0x2f"), [0x10, 0x2f]);
    assert_eq!(addresses("[ 1.0]   likely callers: 0x10"), [0x10]);
    assert_eq!(addresses("[ 1.0] panic: core 0: at 0x1, at 0x2"), [2]);
    assert!(addresses("[ 1.0] panic: core 0: 0x1, at a.rs:1:2").is_empty());
    assert!(addresses("[ 1.0] host \"]   callers: 0x10 \"").is_empty());
}

#[test]
fn a_caller_is_named_even_if_its_call_came_last() {
    const START: &str = "boot::start::start";
    let ((first, end), (_, panic)) = (bounds(START), bounds("core::panicking::panic_fmt"));
    let named = |text: String| Trace::parse(&text).unwrap().named(FIRMWARE);
    assert_eq!(
        named(format!("]   callers: {end:#x} {panic:#x} 0x0 {end:#x}")),
        [format!("    {end:#x} {START}")]
    );
    assert_eq!(
        named(format!("] panic: core 0: breakpoint, at {first:#x}")),
        [format!("    {first:#x} {START}")]
    );
}

#[test]
fn a_damaged_file_gives_at_most_one_printable_line_for_an_address() {
    let mut random = fastrand::Rng::with_seed(1);
    let (_, end) = bounds("boot::start::start");
    let trace = Trace::parse(&format!("]   callers: {end:#x}")).unwrap();
    for _ in 0..50 {
        let mut elf = FIRMWARE.to_vec();
        // The tables are at the file's end.
        for reach in [2 << 10, 1 << 20].repeat(20) {
            elf[FIRMWARE.len() - random.usize(1..reach)] = random.u8(..);
        }
        let lines = trace.named(&elf);
        assert!(lines.len() <= 1 && !lines.concat().contains(char::is_control));
        assert!(test_names(&elf).is_empty());
    }
}
