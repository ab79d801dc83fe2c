//! The last crash, with the names of its functions.

use runner::{FIRMWARE, Trace, VERSION};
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
    let mut traces = (last.iter().rev().take(2).rev()).filter_map(|it| Trace::parse(it));
    if version == VERSION {
        lines.extend(traces.flat_map(|it| it.named(FIRMWARE)));
    } else if traces.next().is_some() {
        lines.push(format!(
            "  The command of version {version} names these functions."
        ));
    }
    lines
}
