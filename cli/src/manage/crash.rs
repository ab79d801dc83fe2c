//! The last crash, with the names of its functions.

use elf::ElfBytes;
use elf::endian::LittleEndian;
use runner::{FIRMWARE, VERSION};
use serde_json::Value;

use super::report::text;

const CONSOLE_LINES: usize = 8;

pub(super) fn lines(crash: &Value) -> Vec<String> {
    let Some(console) = crash["console"].as_str() else {
        return Vec::new();
    };
    let [cause, time, version] = ["cause", "time", "version"].map(|key| text(&crash[key]));
    let mut lines = vec![format!("\nLast crash: {cause} at {time}, in {version}")];
    let console = Vec::from_iter(console.lines());
    let last = &console[console.len().saturating_sub(CONSOLE_LINES)..];
    lines.extend(
        last.iter()
            .map(|it| format!("  {}", text(&Value::from(*it)))),
    );
    let report = (last.iter().rev().take(2).rev())
        .filter(|it| it.contains("] panic: ") || it.contains("]   likely callers:"));
    let words = report.flat_map(|it| it.rsplit([',', ':']).next().unwrap_or_default().split(' '));
    let addresses =
        Vec::from_iter(words.filter_map(|it| u64::from_str_radix(it.strip_prefix("0x")?, 16).ok()));
    if version == VERSION {
        lines.extend(
            addresses
                .into_iter()
                .filter_map(|it| Some(format!("    {it:#x} {}", function_at(it)?))),
        );
    } else if !addresses.is_empty() {
        lines.push(format!(
            "  The command of version {version} names these functions."
        ));
    }
    lines
}

fn function_at(address: u64) -> Option<String> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(FIRMWARE).ok()?;
    let (symbols, names) = elf.symbol_table().ok()??;
    let symbol =
        (symbols.iter()).find(|it| (it.st_value..it.st_value + it.st_size).contains(&address))?;
    Some(format!(
        "{:#}",
        rustc_demangle::demangle(names.get(symbol.st_name as usize).ok()?)
    ))
}
