//! From a file's bytes to a TOML tree of bounded size.

use alloc::{format, string::String, vec::Vec};
use toml::de::DeTable;
use toml_parser::{
    ErrorSink, Source, Span, decoder::Encoding, lexer::TokenKind, parser::EventReceiver,
};

use crate::{Error, MAX_FILE_SIZE, Size, error::Place};

/// Bounds recursion, for the firmware's stacks are small.
const MAX_DEPTH: usize = 8;
/// These two bound the tree's memory.
const MAX_TABLES: usize = 8192;
const MAX_VALUES: usize = 65_536;

const BYTE_ORDER_MARK: char = '\u{feff}';
/// Ctrl-Z, with which DOS tools end a file.
const END_OF_FILE_MARK: char = '\u{1a}';

/// Gives the file's text, whatever its encoding and line ends.
///
/// Bytes that do not decode become U+FFFD, which passes in a comment and in no value.
pub fn decode(file: &[u8]) -> Result<String, Error> {
    if file.len() > MAX_FILE_SIZE {
        return Err(Error::in_file(
            format!("the file is larger than {}", Size(MAX_FILE_SIZE as u64)),
            "check that it is the right file, or shorten it",
        ));
    }
    let text = match file {
        [0xff, 0xfe, ..] | [(1..), 0, ..] => decode_utf16(file, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, (1..), ..] => decode_utf16(file, u16::from_be_bytes),
        _ => String::from_utf8_lossy(file).into_owned(),
    };
    let text = text
        .trim_start_matches(BYTE_ORDER_MARK)
        .trim_end_matches(['\0', END_OF_FILE_MARK]);
    // A file of zeros alone is what a crash leaves behind, not an empty configuration.
    if text.contains('\0') || (text.is_empty() && file.contains(&0)) {
        return Err(Error::in_file(
            "the file is not UTF-8 or UTF-16 text",
            "check that it is the right file, and save it as UTF-8",
        ));
    }
    let mut plain = String::with_capacity(text.len());
    for (index, piece) in text.split('\r').enumerate() {
        if index > 0 && !piece.starts_with('\n') {
            plain.push('\n');
        }
        plain.push_str(piece);
    }
    Ok(plain)
}

/// The most heap that [`decode`] takes. A byte that is not UTF-8 becomes three, in a growing string.
pub fn memory_to_decode(file: &[u8]) -> usize {
    file.len() * if str::from_utf8(file).is_ok() { 4 } else { 9 }
}

/// The most heap that it takes to parse and check the text. A test holds the parser to it.
pub fn memory_to_parse(text: &str) -> usize {
    const FOR_A_BYTE: usize = 10;
    const FOR_A_TOKEN: usize = 128;
    /// A node of a B-tree.
    const FOR_A_TABLE: usize = 1280;
    let (mut tokens, mut tables, mut previous) = (0, 0, TokenKind::Newline);
    for token in Source::new(text).lex() {
        use TokenKind::{Dot, LeftCurlyBracket, LeftSquareBracket};
        tokens += 1;
        tables += match (previous, token.kind()) {
            (LeftSquareBracket, LeftSquareBracket) => 0,
            (_, Dot | LeftCurlyBracket | LeftSquareBracket) => 1,
            _ => 0,
        };
        previous = token.kind();
    }
    text.len() * FOR_A_BYTE + tokens * FOR_A_TOKEN + MAX_TABLES.min(tables) * FOR_A_TABLE
}

fn decode_utf16(file: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, odd_byte) = file.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let mut text = String::from_utf16_lossy(&units);
    if !matches!(odd_byte, [] | [0]) {
        text.push(char::REPLACEMENT_CHARACTER);
    }
    text
}

/// Parses the text as TOML, once it is known to be within the limits.
pub(crate) fn parse(text: &str) -> Result<DeTable<'_>, Error> {
    check_limits(text)?;
    match DeTable::parse(text) {
        Ok(root) => Ok(root.into_inner()),
        Err(error) => {
            let offset = error.span().map_or(0, |span| span.start);
            Err(syntax_error(Place { text, offset }, error.message()))
        }
    }
}

/// The line itself is not repeated, because it may hold a secret.
fn syntax_error(place: Place<'_>, message: &str) -> Error {
    let line = place.line_text();
    let cure = if message.contains("duplicate key") {
        "give each key and each [table] once; tables that repeat have double brackets"
    } else if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "replace the non-breaking spaces with plain ones"
    } else if line.starts_with("```") {
        "remove the lines of backticks"
    } else if line.trim_start().starts_with('{') {
        "write TOML; `pollux import` converts nvmetcli's JSON"
    } else {
        "write [table], [[table]] or key = value, with text, sizes and addresses in quotes"
    };
    let message = message.replace(char::is_control, " ");
    place.error(format!("this is not valid TOML: {message}"), cure)
}

fn check_limits(text: &str) -> Result<(), Error> {
    let mut meter = Meter {
        text,
        depth: 0,
        dots_in_key: 0,
        tables: 0,
        values: 0,
        verdict: Ok(()),
    };
    let tokens = Source::new(text).lex().into_vec();
    toml_parser::parser::parse_document(&tokens, &mut meter, &mut ());
    meter.verdict
}

/// Measures a document without building it, and keeps the first limit that it passes.
struct Meter<'a> {
    text: &'a str,
    depth: usize,
    dots_in_key: usize,
    tables: usize,
    values: usize,
    verdict: Result<(), Error>,
}

impl Meter<'_> {
    /// Returns whether the parser may go deeper.
    fn check(&mut self, span: Span) -> bool {
        let measures = [
            (self.depth, MAX_DEPTH, "levels of nesting"),
            (self.dots_in_key, MAX_DEPTH, "dots in one key"),
            (self.tables, MAX_TABLES, "tables and lists"),
            (self.values, MAX_VALUES, "values"),
        ];
        let passed = measures.iter().find(|(count, limit, _)| count > limit);
        if let (Some((_, limit, what)), Ok(())) = (passed, &self.verdict) {
            let (text, offset) = (self.text, span.start());
            self.verdict = Err(Place { text, offset }.error(
                format!("the file has more than {limit} {what}"),
                "check that it is the right file, or simplify it",
            ));
        }
        self.verdict.is_ok()
    }

    fn add_table(&mut self, span: Span) -> bool {
        self.tables += 1;
        self.check(span)
    }

    fn descend(&mut self, span: Span) -> bool {
        self.depth += 1;
        self.add_table(span)
    }

    fn ascend(&mut self) {
        self.depth = self.depth.saturating_sub(1);
    }
}

impl EventReceiver for Meter<'_> {
    fn std_table_open(&mut self, span: Span, _: &mut dyn ErrorSink) {
        self.add_table(span);
    }

    fn array_table_open(&mut self, span: Span, _: &mut dyn ErrorSink) {
        self.add_table(span);
    }

    fn inline_table_open(&mut self, span: Span, _: &mut dyn ErrorSink) -> bool {
        self.descend(span)
    }

    fn inline_table_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.ascend();
    }

    fn array_open(&mut self, span: Span, _: &mut dyn ErrorSink) -> bool {
        self.descend(span)
    }

    fn array_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.ascend();
    }

    fn key_sep(&mut self, span: Span, _: &mut dyn ErrorSink) {
        self.dots_in_key += 1;
        self.add_table(span);
    }

    fn key_val_sep(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.dots_in_key = 0;
    }

    fn newline(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.dots_in_key = 0;
    }

    fn scalar(&mut self, span: Span, _: Option<Encoding>, _: &mut dyn ErrorSink) {
        self.values += 1;
        self.check(span);
    }
}
