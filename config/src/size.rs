//! Sizes in bytes, as people write them.

use core::fmt::{self, Display};

/// Each unit's letter, with its power of two.
const UNITS: [(&str, u32); 4] = [("T", 40), ("G", 30), ("M", 20), ("K", 10)];

/// A number of bytes. It prints in the largest unit that divides it, as in `64MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Size {
    /// Reads `4096`, `64M`, `64 MiB`, `64mb` or `1.5G`. Every unit is a power of 1024.
    ///
    /// Gives `None` unless the text is a whole number of bytes that fits 64 bits.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let shift = unit_shift(&text[number.len()..])?;
        let number = number.trim_end();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        // In much of the world "1.000" is a thousand.
        if whole.is_empty() || (fraction.len() == 3 && whole != "0") {
            return None;
        }
        let mut digits = whole.chars().chain(fraction.chars());
        let scaled = digits.try_fold(0u128, |sum, digit| {
            sum.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())
        })?;
        let scaled = scaled.checked_mul(1 << shift)?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        let bytes = scaled.is_multiple_of(scale).then_some(scaled / scale)?;
        bytes.try_into().ok().map(Self)
    }
}

fn unit_shift(unit: &str) -> Option<u32> {
    let unit = unit.to_ascii_uppercase();
    if matches!(unit.as_str(), "" | "B") {
        return Some(0);
    }
    UNITS.iter().find_map(|&(letter, shift)| {
        matches!(unit.strip_prefix(letter)?, "" | "B" | "I" | "IB").then_some(shift)
    })
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(bytes) = *self;
        let divides = |shift| bytes != 0 && bytes.trailing_zeros() >= shift;
        match UNITS.iter().find(|&&(_, shift)| divides(shift)) {
            Some((letter, shift)) => write!(f, "{}{letter}iB", bytes >> shift),
            None => write!(f, "{bytes}"),
        }
    }
}
