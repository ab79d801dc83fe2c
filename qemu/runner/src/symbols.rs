//! What a kernel's ELF file tells: the names of its functions, and of its tests.

use elf::ElfBytes;
use elf::endian::LittleEndian;

/// Where `boot::tests!` lists the names, each ending in a zero byte.
const TEST_NAMES: &str = ".boot.test_names";
/// The functions that lead from a panic to its report begin and end with these.
const PANICKING: &str = "core::panicking::";

/// The addresses of code in one line of a crash's report.
pub struct Trace {
    addresses: Vec<u64>,
    /// A call returns to the byte after it, which may be past its function's end.
    are_return_addresses: bool,
}

impl Trace {
    /// Reads a line of the console. Most have no trace.
    pub fn parse(line: &str) -> Option<Self> {
        let (_, text) = line.split_once("] ")?;
        let callers = ["  callers:", "  likely callers:"].map(|label| text.strip_prefix(label));
        let callers = callers.into_iter().flatten().next();
        let place = || Some(text.strip_prefix("panic: ")?.rsplit_once(", at ")?.1);
        let words = callers.or_else(place)?.split_whitespace();
        let addresses = Vec::from_iter(
            words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()),
        );
        (!addresses.is_empty()).then_some(Self {
            addresses,
            are_return_addresses: callers.is_some(),
        })
    }

    /// An indented line for each address that is in a function of `elf`, from the panic's cause on.
    pub fn named(&self, elf: &[u8]) -> Vec<String> {
        let name = |&address: &u64| {
            let inside = address.checked_sub(self.are_return_addresses.into())?;
            Some((address, function_at(elf, inside)?))
        };
        let frames = Vec::from_iter(self.addresses.iter().filter_map(name));
        let is_panicking = |(_, name): &&(u64, String)| name.starts_with(PANICKING);
        let first = frames.iter().position(|frame| is_panicking(&frame));
        let causes = frames[first.unwrap_or(0)..].iter().skip_while(is_panicking);
        causes
            .map(|(address, name)| format!("    {address:#x} {name}"))
            .collect()
    }
}

fn function_at(elf: &[u8], address: u64) -> Option<String> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(elf).ok()?;
    let (symbols, names) = elf.symbol_table().ok()??;
    let symbol = symbols.iter().find(|symbol| {
        (address.checked_sub(symbol.st_value)).is_some_and(|offset| offset < symbol.st_size)
    })?;
    let name = rustc_demangle::demangle(names.get(symbol.st_name as usize).ok()?);
    Some(format!("{name:#}").replace(char::is_control, "?"))
}

/// The kernel's tests, in the order of their names.
pub(crate) fn test_names(elf: &[u8]) -> Vec<&str> {
    let list = || {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(elf).ok()?;
        let section = elf.section_header_by_name(TEST_NAMES).ok()??;
        str::from_utf8(elf.section_data(&section).ok()?.0).ok()
    };
    let mut names = Vec::from_iter(list().unwrap_or_default().split_terminator('\0'));
    names.sort_unstable();
    names
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FIRMWARE;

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
}
