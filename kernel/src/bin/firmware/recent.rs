//! The last lines of the console, for the management service.

use alloc::collections::VecDeque;
use alloc::string::ToString;

use kernel::mgmt::LogLine;
use spin::mutex::SpinMutex;

const LINES: usize = 100;
const LINE_LENGTH: usize = 640;

static RECENT: SpinMutex<VecDeque<LogLine>> = SpinMutex::new(VecDeque::new());

pub fn record(record: &log::Record<'_>) {
    let mut text = record.args().to_string();
    text.truncate(text.floor_char_boundary(LINE_LENGTH));
    let mut lines = RECENT.lock();
    if lines.len() == LINES {
        lines.pop_front();
    }
    let number = lines.back().map_or(0, |last| last.number + 1);
    lines.push_back(LogLine {
        number,
        time: boot::clock::now(),
        level: record.level(),
        text,
    });
}

/// The oldest line that is kept and has at least the number `from`.
pub fn line(from: u64) -> Option<LogLine> {
    let lines = RECENT.lock();
    lines.iter().find(|line| line.number >= from).cloned()
}
