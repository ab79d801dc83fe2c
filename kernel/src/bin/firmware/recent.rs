//! The last lines of the console, for the management service.

use alloc::collections::VecDeque;
use alloc::string::ToString;

use kernel::mgmt::LogLine;
use spin::mutex::SpinMutex;

const LINES: usize = 2048;
const LINE_LENGTH: usize = 640;
/// Hosts choose their names, so they could otherwise fill the heap with long lines.
const BYTES: usize = 512 << 10;

struct Recent {
    lines: VecDeque<LogLine>,
    bytes: usize,
}

static RECENT: SpinMutex<Recent> = SpinMutex::new(Recent {
    lines: VecDeque::new(),
    bytes: 0,
});

impl Recent {
    fn length(&self) -> u64 {
        self.lines.back().map_or(0, |last| last.number + 1)
    }
}

pub fn record(record: &log::Record<'_>) {
    let text = record.args().to_string();
    let text = text[..text.floor_char_boundary(LINE_LENGTH)].to_string();
    let mut recent = RECENT.lock();
    let number = recent.length();
    if number == 0 {
        recent.lines.reserve_exact(LINES);
    }
    recent.bytes += text.len();
    while recent.lines.len() == LINES || recent.bytes > BYTES {
        recent.bytes -= recent.lines.pop_front().map_or(0, |it| it.text.len());
    }
    recent.lines.push_back(LogLine {
        number,
        time: boot::clock::now(),
        level: record.level(),
        text,
    });
}

/// The oldest line that is kept and has at least the number `from`.
pub fn line(from: u64) -> Option<LogLine> {
    let lines = &RECENT.lock().lines;
    lines
        .get(lines.partition_point(|it| it.number < from))
        .cloned()
}

/// How many lines there have been.
pub fn length() -> u64 {
    RECENT.lock().length()
}
