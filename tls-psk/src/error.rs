//! Why a connection ends, and the alert that tells the client (section 6).

use core::fmt;

/// Why a connection cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The client has sent `close_notify`.
    Closed,
    /// The client has sent this other alert.
    Alert(u8),
    /// The bytes are not TLS records.
    NotTls,
    /// A message is out of its place.
    Unexpected,
    /// A message is malformed.
    Malformed,
    /// A field breaks a rule.
    Illegal,
    /// A record or a message is too long.
    TooLong,
    /// A record has been changed, repeated or reordered.
    BadRecord,
    /// The client does not offer TLS 1.3.
    Version,
    /// The client offers no pre-shared key with a key exchange.
    NoKeyOffered,
    /// No cipher suite of the client's goes with its key.
    NoSuite,
    /// The client has none of our groups.
    NoGroup,
    /// The server has no key for any of the client's identities.
    UnknownIdentity,
    /// The client's key is not the server's.
    WrongKey,
    /// The server has no random numbers.
    NoRandom,
}

impl Error {
    /// The description for our alert, unless the client is past hearing one.
    pub(crate) fn alert(self) -> Option<u8> {
        Some(match self {
            Self::Alert(_) | Self::NotTls => return None,
            Self::Closed => 0,
            Self::Unexpected => 10,
            Self::BadRecord => 20,
            Self::TooLong => 22,
            Self::NoKeyOffered | Self::NoSuite | Self::NoGroup => 40,
            Self::Illegal => 47,
            Self::Malformed => 50,
            // One alert for both, so that it does not tell a stranger which identities exist.
            Self::UnknownIdentity | Self::WrongKey => 51,
            Self::Version => 70,
            Self::NoRandom => 80,
        })
    }

    /// What an alert's two bytes mean.
    pub(crate) fn of_alert(content: &[u8]) -> Self {
        match *content {
            [_, 0] => Self::Closed,
            [_, description] => Self::Alert(description),
            _ => Self::Malformed,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "the client has closed the connection",
            Self::Alert(number) => return write!(f, "the client sent TLS alert {number}"),
            Self::NotTls => "the client does not speak TLS",
            Self::Unexpected => "a TLS message came out of order",
            Self::Malformed => "a TLS message is malformed",
            Self::Illegal => "a TLS message has an illegal field",
            Self::TooLong => "a TLS record or message is too long",
            Self::BadRecord => "a TLS record was changed on its way",
            Self::Version => "the client does not offer TLS 1.3",
            Self::NoKeyOffered => "the client offers no pre-shared key with a key exchange",
            Self::NoSuite => "the client offers no AES-GCM suite with its key's hash",
            Self::NoGroup => "the client offers none of X25519, P-256 and P-384",
            Self::UnknownIdentity => "no key has the client's identity",
            Self::WrongKey => "the client has another key",
            Self::NoRandom => "there are no random numbers for TLS",
        })
    }
}

impl core::error::Error for Error {}
