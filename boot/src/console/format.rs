//! The form of a console line.

use core::fmt::{self, Display, Write};
use core::time::Duration;

pub(super) const LINE_END: &str = "\r\n";

/// Writes `[    1.234567] text`. Whatever `text` holds, it stays one line of plain text.
pub(super) fn line(out: &mut impl Write, time: Duration, text: impl Display) -> fmt::Result {
    write!(out, "[{:5}.{:06}] ", time.as_secs(), time.subsec_micros())?;
    write!(Escaped(out), "{text}")?;
    out.write_str(LINE_END)
}

struct Escaped<'a, W>(&'a mut W);

impl<W: Write> Write for Escaped<'_, W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for piece in text.split_inclusive(steers_terminal) {
            let plain = piece.trim_end_matches(steers_terminal);
            self.0.write_str(plain)?;
            write!(self.0, "{}", piece[plain.len()..].escape_default())?;
        }
        Ok(())
    }
}

/// Control characters, and Unicode's own line breaks and changes of writing direction.
fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(text: &str) -> String {
        let mut out = String::new();
        line(&mut out, Duration::from_micros(12_000_345), text).unwrap();
        out
    }

    #[test]
    fn plain_text_follows_the_time() {
        assert_eq!(
            printed("größe \"a\\b\""),
            "[   12.000345] größe \"a\\b\"\r\n"
        );
    }

    #[test]
    fn text_cannot_forge_a_line_or_steer_the_terminal() {
        assert_eq!(
            printed("a\r\n\x1b[2J\u{9b}\u{202e}\0"),
            "[   12.000345] a\\r\\n\\u{1b}[2J\\u{9b}\\u{202e}\\u{0}\r\n"
        );
    }
}
