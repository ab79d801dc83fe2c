//! The syntax of LVM2's text: `name { ... }`, `key = value` and `key = [value, ...]`.
//!
//! The text comes in pieces that may end anywhere, and none of it is kept but one key and one token.

use alloc::vec::Vec;
use core::ops::Range;

/// A longer token is cut to this. Names have at most 127 bytes, so a cut one matches none.
const MAX_TOKEN: usize = 256;

/// What is wrong with a text, to follow the word "it".
pub(super) type Flaw = &'static str;

const MALFORMED: Flaw = "is malformed";

/// Where in the text the parser is.
#[derive(Clone, Default)]
pub(super) struct Place {
    /// Where the last key, or section's name, starts.
    pub key: usize,
    /// From the start of the last token to the byte that is being read.
    pub token: Range<usize>,
}

/// What the text says, in order.
pub(super) trait Listener {
    /// Comes before each of the others.
    fn is_at(&mut self, _: &Place) {}
    fn open(&mut self, section: &[u8]) -> Result<(), Flaw>;
    fn close(&mut self) -> Result<(), Flaw>;
    /// A list gives each of its items under its key.
    fn value(&mut self, key: &[u8], value: &[u8]) -> Result<(), Flaw>;
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Within {
    #[default]
    Space,
    Comment,
    Word,
    String,
    Escape,
    /// A zero byte ends the text.
    End,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expected {
    #[default]
    Key,
    EqualsOrBrace,
    Value,
    Item,
}

#[derive(Default)]
pub(super) struct Parser {
    within: Within,
    expected: Expected,
    key: Vec<u8>,
    token: Vec<u8>,
    depth: u32,
    place: Place,
}

impl Parser {
    pub fn feed(&mut self, text: &[u8], listener: &mut impl Listener) -> Result<(), Flaw> {
        text.iter().try_for_each(|&byte| self.take(byte, listener))
    }

    pub fn finish(mut self, listener: &mut impl Listener) -> Result<(), Flaw> {
        self.take(b'\n', listener)?;
        let is_between = matches!(self.within, Within::Space | Within::End);
        match is_between && self.expected == Expected::Key && self.depth == 0 {
            true => Ok(()),
            false => Err("ends too soon"),
        }
    }

    fn take(&mut self, byte: u8, listener: &mut impl Listener) -> Result<(), Flaw> {
        let is_of_a_word = || !byte.is_ascii_whitespace() && !b"\0#\"{}=[],".contains(&byte);
        self.within = match (self.within, byte) {
            (Within::End, _) => Within::End,
            (Within::Comment, b'\n') => Within::Space,
            (Within::Comment, _) => Within::Comment,
            (Within::String, b'\\') => Within::Escape,
            (Within::String, b'"') => self.end_token(listener).map(|()| Within::Space)?,
            (Within::String | Within::Escape, _) => self.keep(byte, Within::String),
            _ if is_of_a_word() => self.keep(byte, Within::Word),
            (Within::Word, _) => {
                self.end_token(listener)?;
                self.punctuate(byte, listener)?
            }
            (Within::Space, _) => self.punctuate(byte, listener)?,
        };
        self.place.token.end += 1;
        Ok(())
    }

    fn keep(&mut self, byte: u8, within: Within) -> Within {
        if self.token.is_empty() {
            self.place.token.start = self.place.token.end;
        }
        if self.token.len() < MAX_TOKEN {
            self.token.push(byte);
        }
        within
    }

    fn end_token(&mut self, listener: &mut impl Listener) -> Result<(), Flaw> {
        listener.is_at(&self.place);
        match self.expected {
            Expected::Key => {
                self.place.key = self.place.token.start;
                core::mem::swap(&mut self.key, &mut self.token);
                self.expected = Expected::EqualsOrBrace;
            }
            Expected::EqualsOrBrace => return Err(MALFORMED),
            Expected::Value => {
                listener.value(&self.key, &self.token)?;
                self.expected = Expected::Key;
            }
            Expected::Item => listener.value(&self.key, &self.token)?,
        }
        self.token.clear();
        Ok(())
    }

    fn punctuate(&mut self, byte: u8, listener: &mut impl Listener) -> Result<Within, Flaw> {
        listener.is_at(&self.place);
        self.expected = match (self.expected, byte) {
            (_, 0) => return Ok(Within::End),
            (_, b'#') => return Ok(Within::Comment),
            (_, b'"') => return Ok(Within::String),
            (same, _) if byte.is_ascii_whitespace() => same,
            (Expected::EqualsOrBrace, b'=') => Expected::Value,
            (Expected::EqualsOrBrace, b'{') => {
                self.depth += 1;
                listener.open(&self.key).map(|()| Expected::Key)?
            }
            (Expected::Key, b'}') if self.depth > 0 => {
                self.depth -= 1;
                listener.close().map(|()| Expected::Key)?
            }
            (Expected::Value, b'[') | (Expected::Item, b',') => Expected::Item,
            (Expected::Item, b']') => Expected::Key,
            _ => return Err(MALFORMED),
        };
        Ok(Within::Space)
    }
}
