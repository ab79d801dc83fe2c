//! What a kernel's ELF file tells: the names of its functions, and of its tests.

use elf::ElfBytes;
use elf::endian::LittleEndian;

/// Where `boot::tests!` lists the names, each ending in a zero byte.
const TEST_NAMES: &str = ".boot.test_names";
/// The functions that lead from a panic to its report begin and end with these.
const PANICKING: &str = "core::panicking::";

/// The addresses of code in one line of a crash's report.
pub struct Trace {
    /// From the innermost call on.
    pub addresses: Vec<u64>,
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
pub fn test_names(elf: &[u8]) -> Vec<&str> {
    let list = || {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(elf).ok()?;
        let section = elf.section_header_by_name(TEST_NAMES).ok()??;
        str::from_utf8(elf.section_data(&section).ok()?.0).ok()
    };
    let mut names = Vec::from_iter(list().unwrap_or_default().split_terminator('\0'));
    names.sort_unstable();
    names
}
