//! Secrets, in the forms that `nvme` prints (Base 2.0, section 8.13.5.8, and NVMe/TCP 1.1, section
//! 3.6.1).

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use base64ct::{Base64, Encoding};

use super::{Hash, Identity};

/// What a key is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// DH-HMAC-CHAP.
    Chap,
    /// TLS.
    Tls,
}

impl KeyKind {
    /// What its text starts with.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Chap => "DHHC-1:",
            Self::Tls => "NVMeTLSkey-1:",
        }
    }

    /// The command that makes one.
    pub fn maker(self) -> &'static str {
        match self {
            Self::Chap => "nvme gen-dhchap-key",
            Self::Tls => "nvme gen-tls-key",
        }
    }
}

/// The secret of a host or a controller. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    kind: KeyKind,
    secret: Vec<u8>,
    /// Ties the secret to its owner's NQN before use.
    transformation: Option<Hash>,
    /// Set if the secret is what TLS gets for this identity, as in Linux's keyring.
    identity: Option<String>,
}

/// Why a text is not a key of its kind. Its message holds no part of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyError(pub KeyKind, pub KeyFault);

/// What is wrong with a key's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFault {
    /// It is not the prefix, two digits, a colon, the secret and a colon.
    Form,
    /// What comes before it is not an identity that fits it.
    Identity,
    /// The two digits name no hash.
    Transformation,
    /// The secret is not base64.
    Encoding,
    /// The secret has a length that its kind or its hash does not allow.
    Length,
    /// The secret does not match its checksum.
    Checksum,
}

impl Key {
    /// Reads `PREFIX:0h:BASE64:`, which holds a secret and its CRC-32. A TLS key may follow its
    /// identity and a space, as `nvme tls-key --export` prints it.
    pub fn parse(text: &str, kind: KeyKind) -> Result<Self, KeyError> {
        Self::read(text, kind).map_err(|fault| KeyError(kind, fault))
    }

    fn read(text: &str, kind: KeyKind) -> Result<Self, KeyFault> {
        let (identity, text) = match (text.rsplit_once(' '), kind) {
            (Some((identity, text)), KeyKind::Tls) => (Some(identity), text),
            _ => (None, text),
        };
        let fields = (text.strip_prefix(kind.prefix())).and_then(|it| it.strip_suffix(':'));
        let (digits, encoded) = fields
            .and_then(|fields| fields.split_once(':'))
            .ok_or(KeyFault::Form)?;
        let transformation = match (digits, kind) {
            ("00", _) => None,
            ("01", _) => Some(Hash::Sha256),
            ("02", _) => Some(Hash::Sha384),
            ("03", KeyKind::Chap) => Some(Hash::Sha512),
            _ => return Err(KeyFault::Transformation),
        };
        let bytes = Base64::decode_vec(encoded).map_err(|_| KeyFault::Encoding)?;
        let (secret, checksum) = bytes.split_last_chunk().ok_or(KeyFault::Length)?;
        let hashes = match (kind, &transformation) {
            (KeyKind::Chap, _) => &Hash::ALL[..],
            (KeyKind::Tls, None) => &Hash::ALL[..2],
            (KeyKind::Tls, Some(_)) => transformation.as_slice(),
        };
        if !hashes.iter().any(|hash| hash.length() == secret.len()) {
            return Err(KeyFault::Length);
        }
        if crc32fast::hash(secret) != u32::from_le_bytes(*checksum) {
            return Err(KeyFault::Checksum);
        }
        // An identity is no secret, so it must not hold a key.
        let fits = |text: &str| {
            let identity = Identity::parse(text.as_bytes());
            identity.is_some_and(|it| it.hash.length() == secret.len())
                && !text.contains(kind.prefix())
        };
        if !identity.is_none_or(fits) {
            return Err(KeyFault::Identity);
        }
        Ok(Self {
            kind,
            secret: secret.into(),
            transformation,
            identity: identity.map(String::from),
        })
    }

    /// The only identity that it serves, if it was exported from a keyring.
    pub fn identity(&self) -> Option<Identity<'_>> {
        Identity::parse(self.identity.as_ref()?.as_bytes())
    }

    /// The secret and its transformation.
    pub(super) fn parts(&self) -> (&[u8], Option<Hash>) {
        (&self.secret, self.transformation)
    }

    /// The text that [`parse`](Self::parse) took, secret included: only for saving it.
    pub fn reveal(&self) -> String {
        let checksum = crc32fast::hash(&self.secret).to_le_bytes();
        let encoded = Base64::encode_string(&[&self.secret[..], &checksum].concat());
        let transformation = self.transformation.map_or(0, |hash| hash as u8);
        let key = format!("{}{transformation:02}:{encoded}:", self.kind.prefix());
        match &self.identity {
            Some(identity) => format!("{identity} {key}"),
            None => key,
        }
    }

    /// What keys the responses of the host or subsystem named `nqn` (Base 2.0, section 8.13.5.7).
    pub(super) fn for_owner(&self, nqn: &str) -> Vec<u8> {
        match self.transformation {
            None => self.secret.clone(),
            Some(hash) => hash.hmac(&self.secret, &[nqn.as_bytes(), b"NVMe-over-Fabrics"]),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

impl fmt::Display for KeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self(kind, fault) = self;
        let form = format!(
            "a key starts with `{}` and ends with a colon",
            kind.prefix()
        );
        let cause = match (fault, kind) {
            (KeyFault::Form, _) => &form,
            (KeyFault::Identity, _) => {
                return f.write_str(
                    "the text before the key is not its identity: copy a whole line of `nvme tls-key --export`",
                );
            }
            (KeyFault::Transformation, KeyKind::Chap) => {
                "the key's second field must be 00, 01, 02 or 03"
            }
            (KeyFault::Transformation, KeyKind::Tls) => {
                "the key's second field must be 00, 01 or 02"
            }
            (KeyFault::Encoding, _) => "the key's secret is not base64",
            (KeyFault::Length, KeyKind::Chap) => "the key's secret is not 32, 48 or 64 bytes long",
            (KeyFault::Length, KeyKind::Tls) => {
                "the key's secret is not 32 bytes long for 01, or 48 for 02"
            }
            (KeyFault::Checksum, _) => "the key does not match its checksum",
        };
        write!(f, "{cause}: copy all that `{}` prints", kind.maker())
    }
}

impl core::error::Error for KeyError {}
