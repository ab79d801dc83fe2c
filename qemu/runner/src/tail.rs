//! Reading files that other processes are still writing.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};

/// How much of a log goes into an error message.
const EXCERPT_LINES: usize = 40;
/// Text without a line break counts as a line at this length.
const LONGEST_LINE: usize = 64 << 10;

/// Follows a file as it grows.
pub(crate) struct Tail {
    file: File,
    unfinished_line: Vec<u8>,
}

impl Tail {
    /// Creates an empty file, and follows it.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).and_then(|_| File::open(path));
        Ok(Self {
            file: file.with_context(|| format!("cannot create {}", path.display()))?,
            unfinished_line: Vec::new(),
        })
    }

    /// Passes on the new bytes as they are.
    pub(crate) fn copy_to(&mut self, output: &mut impl Write) -> io::Result<()> {
        io::copy(&mut self.file, output)?;
        output.flush()
    }

    /// The lines that were finished since the last call.
    pub(crate) fn lines(&mut self) -> io::Result<Vec<String>> {
        let pending = &mut self.unfinished_line;
        self.file.read_to_end(pending)?;
        let finished = match pending.iter().rposition(|&byte| byte == b'\n') {
            _ if pending.len() > LONGEST_LINE && !pending.contains(&b'\n') => pending.len(),
            Some(last_break) => last_break + 1,
            None => 0,
        };
        let rest = pending.split_off(finished);
        Ok(printable_lines(&std::mem::replace(pending, rest)))
    }

    /// Like [`Self::lines`] once the writer has gone, when the last line needs no line break.
    pub(crate) fn last_lines(&mut self) -> io::Result<Vec<String>> {
        self.file.read_to_end(&mut self.unfinished_line)?;
        Ok(printable_lines(&std::mem::take(&mut self.unfinished_line)))
    }
}

/// The end of a log, indented to follow a message.
pub(crate) fn excerpt(path: &Path) -> String {
    let lines = printable_lines(&fs::read(path).unwrap_or_default());
    let last = &lines[lines.len().saturating_sub(EXCERPT_LINES)..];
    last.iter().flat_map(|line| ["\n    ", line]).collect()
}

/// Splits text into lines that cannot steer the user's terminal.
fn printable_lines(bytes: &[u8]) -> Vec<String> {
    let printable = |c: char| match c {
        '\r' => String::new(),
        c if c.is_control() && c != '\t' => c.escape_default().collect(),
        c => c.into(),
    };
    let text = String::from_utf8_lossy(bytes);
    let lines = text.lines();
    lines
        .map(|line| line.chars().map(printable).collect())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_come_whole_once_and_printable() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let mut tail = Tail::create(file.path()).unwrap();
        file.write_all(b"one\r\ntw").unwrap();
        assert_eq!(tail.lines().unwrap(), ["one"]);
        assert!(tail.lines().unwrap().is_empty());
        file.write_all(b"o\x1b[2J\nthree").unwrap();
        assert_eq!(tail.lines().unwrap(), ["two\\u{1b}[2J"]);
        assert_eq!(tail.last_lines().unwrap(), ["three"]);
    }
}
