//! The console's lines, as the status and `GET /api/v1/log` give them.

use alloc::string::{String, ToString};
use core::time::Duration;

use super::Platform;
use super::json::{Json, Seconds, object};
use crate::wall_clock::Timestamp;

/// The most lines in a reply, which so ends although lines keep coming.
const MAX_LINES: usize = 200;

/// A line of the console.
#[derive(Clone, Debug)]
pub struct LogLine {
    /// How many lines came before it.
    pub number: u64,
    /// Since the boot.
    pub time: Duration,
    /// How grave it is.
    pub level: log::Level,
    /// What it says.
    pub text: String,
}

/// The items of a JSON list of lines.
pub(super) struct LogPage {
    next: u64,
    written: usize,
}

impl LogPage {
    pub fn from(number: u64) -> Self {
        Self {
            next: number,
            written: 0,
        }
    }

    /// `None` at the end of the page.
    pub fn write_line(&mut self, out: &mut String, platform: &dyn Platform) -> Option<()> {
        let line = platform.log_line(self.next);
        let line = line.filter(|_| self.written < MAX_LINES)?;
        (self.next, self.written) = (line.number + 1, self.written + 1);
        object! {
            "number": line.number,
            "seconds": Seconds::from(line.time),
            "time": platform.boot_time().map(|it| Timestamp(it + line.time).to_string()),
            "level": match line.level {
                log::Level::Error => "error",
                log::Level::Warn => "warning",
                _ => "info",
            },
            "text": line.text,
        }
        .write(out);
        Some(())
    }

    /// Writes the next piece of a reply that holds only this page. Returns whether there is more.
    pub fn write_next(&mut self, out: &mut String, boot: &str, platform: &dyn Platform) -> bool {
        match self.written {
            0 => out.extend(["{\"boot\":\"", boot, "\",\"log\":["]),
            _ => out.push(','),
        }
        let has_more = self.write_line(out, platform).is_some();
        if !has_more {
            out.truncate(out.trim_end_matches(',').len());
            out.push_str("]}\n");
        }
        has_more
    }
}
