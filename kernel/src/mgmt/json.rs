//! Writes JSON a piece at a time, which the usual serializers cannot.

use alloc::string::String;
use core::fmt::{Display, Write};

pub(super) trait Json {
    fn write(&self, out: &mut String);
}

/// An object with these fields, as a value that can be written.
macro_rules! object {
    ($($key:literal: $value:expr),* $(,)?) => {
        $crate::mgmt::json::Object(&[$(($key, &$value)),*])
    };
}
pub(super) use object;

pub(super) struct Object<'a>(pub &'a [(&'static str, &'a dyn Json)]);

impl Object<'_> {
    /// Writes all but the closing brace, so that more fields can follow.
    pub fn open(&self, out: &mut String) {
        out.push('{');
        for (index, (key, value)) in self.0.iter().enumerate() {
            out.extend([if index == 0 { "\"" } else { ",\"" }, key, "\":"]);
            value.write(out);
        }
    }
}

impl Json for Object<'_> {
    fn write(&self, out: &mut String) {
        self.open(out);
        out.push('}');
    }
}

/// Appends to a string, which cannot fail.
pub(super) fn append(out: &mut String, text: impl Display) {
    let _ = write!(out, "{text}");
}

/// A number of seconds: so many units, of which ten to the given power make one.
#[derive(Clone, Copy)]
pub(super) struct Seconds(pub u64, pub u32);

impl Display for Seconds {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let (scale, digits) = (10u64.pow(self.1), self.1 as usize);
        write!(f, "{}.{:0digits$}", self.0 / scale, self.0 % scale)
    }
}

impl From<core::time::Duration> for Seconds {
    fn from(time: core::time::Duration) -> Self {
        Self(time.as_micros() as u64, 6)
    }
}

macro_rules! as_printed {
    ($($kind:ty),*) => {$(
        impl Json for $kind {
            fn write(&self, out: &mut String) {
                append(out, self);
            }
        }
    )*};
}
as_printed!(bool, u16, u32, u64, usize, Seconds);

impl Json for str {
    /// Also escapes what steers a terminal, since replies are often printed on one.
    fn write(&self, out: &mut String) {
        out.push('"');
        for character in self.chars() {
            match character {
                '"' | '\\' => out.extend(['\\', character]),
                _ if steers_terminal(character) => {
                    append(out, format_args!("\\u{:04x}", u32::from(character)));
                }
                _ => out.push(character),
            }
        }
        out.push('"');
    }
}

fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

impl Json for String {
    fn write(&self, out: &mut String) {
        self.as_str().write(out);
    }
}

impl<T: Json + ?Sized> Json for &T {
    fn write(&self, out: &mut String) {
        (**self).write(out);
    }
}

impl<T: Json> Json for Option<T> {
    fn write(&self, out: &mut String) {
        match self {
            Some(value) => value.write(out),
            None => out.push_str("null"),
        }
    }
}

impl<T: Json> Json for [T] {
    fn write(&self, out: &mut String) {
        out.push('[');
        for (index, item) in self.iter().enumerate() {
            out.extend((index > 0).then_some(','));
            item.write(out);
        }
        out.push(']');
    }
}
