//! What is wrong with a file, and how to put it right.

use alloc::string::String;
use core::fmt::{self, Display, Write};

/// How many characters of a user's text a message repeats.
const MAX_EXCERPT: usize = 80;
/// How the keys that nvme-cli and OpenSSL make begin.
const KEY_STARTS: [&str; 3] = ["DHHC-", "NVMeTLSkey-", "-----BEGIN"];

/// Why a configuration was refused. Its text holds no control character.
///
/// It prints as `line 3: cause; cure`, to follow the file's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// The line at fault, counted from 1. `None` if it is the file as a whole.
    pub line: Option<usize>,
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    pub cure: String,
}

impl Error {
    pub(crate) fn in_file(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self {
            line: None,
            cause: cause.into(),
            cure: cure.into(),
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        write!(f, "{}; {}", self.cause, self.cure)
    }
}

impl core::error::Error for Error {}

/// A position in the file's text.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub text: &'a str,
    pub offset: usize,
}

impl<'a> Place<'a> {
    pub fn line(self) -> usize {
        let before = self.text.bytes().take(self.offset);
        1 + before.filter(|&byte| byte == b'\n').count()
    }

    pub fn line_text(self) -> &'a str {
        self.text.lines().nth(self.line() - 1).unwrap_or_default()
    }

    pub fn error(self, cause: impl Into<String>, cure: impl Into<String>) -> Error {
        Error {
            line: Some(self.line()),
            ..Error::in_file(cause, cure)
        }
    }
}

/// Prints a user's text for a message: quoted, escaped and cut short. A key that has strayed
/// into the wrong place is not repeated.
pub(crate) struct Excerpt<'a>(pub &'a str);

impl Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lower = self.0.to_ascii_lowercase();
        let is_within = |start: &&str| lower.contains(&start.to_ascii_lowercase());
        if let Some(start) = KEY_STARTS.into_iter().find(is_within) {
            return write!(f, "\"{start}...\"");
        }
        let mut characters = self.0.chars();
        f.write_char('"')?;
        for character in characters.by_ref().take(MAX_EXCERPT) {
            match character {
                '\'' => f.write_char(character)?,
                _ => character.escape_debug().fmt(f)?,
            }
        }
        f.write_str(characters.next().map_or("\"", |_| "...\""))
    }
}
