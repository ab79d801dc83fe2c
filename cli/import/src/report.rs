//! What the user is told about the result.

use std::fmt::{self, Display};

use anyhow::Result;

use crate::json::Notes;

/// So that a list of comments cannot take the file past its largest size.
const MAX_COMMENTS: usize = 200;

/// What differs from the original. Each entry is one line, without secrets or control characters.
#[derive(Debug, Default)]
pub struct Report {
    /// What hosts could use before and cannot now, with the reason.
    pub left_out: Vec<String>,
    /// Minor differences in what was carried over.
    pub notes: Vec<String>,
}

impl Report {
    pub(crate) fn leave_out(&mut self, what: impl Display) {
        self.left_out.push(what.to_string());
    }

    /// One part's error leaves that part out, and does not stop the rest.
    pub(crate) fn or_leave_out<T>(&mut self, part: Result<T>) -> Option<T> {
        part.map_err(|error| self.leave_out(error)).ok()
    }

    /// Takes the notes of a part that is carried over.
    pub(crate) fn keep(&mut self, notes: &Notes) {
        self.notes.append(&mut notes.take());
    }

    pub(crate) fn comments(&self) -> impl Display {
        let lists = [
            ("LEFT OUT of this file", &self.left_out),
            ("Minor notes", &self.notes),
        ];
        fmt::from_fn(move |f| {
            for (title, lines) in lists.iter().filter(|(_, lines)| !lines.is_empty()) {
                writeln!(f, "# {title}:")?;
                for line in lines.iter().take(MAX_COMMENTS) {
                    writeln!(f, "# - {line}")?;
                }
                if let more @ 1.. = lines.len().saturating_sub(MAX_COMMENTS) {
                    writeln!(f, "# - and {more} more, which `pollux import` printed")?;
                }
                writeln!(f)?;
            }
            Ok(())
        })
    }
}
