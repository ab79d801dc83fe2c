//! The Diffie-Hellman groups (Base 2.0, section 8.13.5).

use super::primes;

/// A finite-field group of RFC 7919, or none. The value is its id on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "the names are those of the specification")]
pub enum Group {
    /// No exchange: whoever records the messages can try out keys against them.
    None = 0,
    #[default]
    Ffdhe2048 = 1,
    Ffdhe3072 = 2,
    Ffdhe4096 = 3,
    Ffdhe6144 = 4,
    Ffdhe8192 = 5,
}

impl Group {
    /// Every group, from the weakest.
    pub const ALL: [Self; 6] = [
        Self::None,
        Self::Ffdhe2048,
        Self::Ffdhe3072,
        Self::Ffdhe4096,
        Self::Ffdhe6144,
        Self::Ffdhe8192,
    ];

    /// Its name in a configuration.
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Ffdhe2048 => "ffdhe2048",
            Self::Ffdhe3072 => "ffdhe3072",
            Self::Ffdhe4096 => "ffdhe4096",
            Self::Ffdhe6144 => "ffdhe6144",
            Self::Ffdhe8192 => "ffdhe8192",
        }
    }

    /// The prime in hexadecimal, and the bytes of a private exponent: twice the group's strength,
    /// as RFC 7919 advises.
    pub(super) const fn parameters(self) -> (&'static str, usize) {
        match self {
            Self::None => ("", 0),
            Self::Ffdhe2048 => (primes::FFDHE2048, 29),
            Self::Ffdhe3072 => (primes::FFDHE3072, 35),
            Self::Ffdhe4096 => (primes::FFDHE4096, 41),
            Self::Ffdhe6144 => (primes::FFDHE6144, 47),
            Self::Ffdhe8192 => (primes::FFDHE8192, 50),
        }
    }

    /// The bytes in a value of the group.
    pub(super) const fn length(self) -> usize {
        self.parameters().0.len() / 2
    }
}
