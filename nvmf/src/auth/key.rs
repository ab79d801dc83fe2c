//! Secrets, in the form that `nvme gen-dhchap-key` prints (Base 2.0, section 8.13.5.8).

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use base64ct::{Base64, Encoding};

use super::Hash;

const PREFIX: &str = "DHHC-1:";

/// The secret of a host or a controller. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    secret: Vec<u8>,
    /// Ties the secret to its owner's NQN before use.
    transformation: Option<Hash>,
}

/// Why a text is not a key. Its message holds no part of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyError {
    /// It is not `DHHC-1:`, two digits, a colon, the secret and a colon.
    Form,
    /// The two digits name no hash.
    Transformation,
    /// The secret is not base64.
    Encoding,
    /// The secret has none of the three lengths.
    Length,
    /// The secret does not match its checksum.
    Checksum,
}

impl Key {
    /// Reads `DHHC-1:0h:BASE64:`, which holds a secret and its CRC-32.
    pub fn parse(text: &str) -> Result<Self, KeyError> {
        let fields = text.strip_prefix(PREFIX).and_then(|r| r.strip_suffix(':'));
        let (digits, encoded) = fields
            .and_then(|fields| fields.split_once(':'))
            .ok_or(KeyError::Form)?;
        let transformation = match digits {
            "00" => None,
            "01" => Some(Hash::Sha256),
            "02" => Some(Hash::Sha384),
            "03" => Some(Hash::Sha512),
            _ => return Err(KeyError::Transformation),
        };
        let bytes = Base64::decode_vec(encoded).map_err(|_| KeyError::Encoding)?;
        let (secret, checksum) = bytes.split_last_chunk().ok_or(KeyError::Length)?;
        if !Hash::ALL.iter().any(|hash| hash.length() == secret.len()) {
            return Err(KeyError::Length);
        }
        if crc32fast::hash(secret) != u32::from_le_bytes(*checksum) {
            return Err(KeyError::Checksum);
        }
        Ok(Self {
            secret: secret.into(),
            transformation,
        })
    }

    /// The text that [`parse`](Self::parse) took, secret included: only for saving it.
    pub fn reveal(&self) -> String {
        let checksum = crc32fast::hash(&self.secret).to_le_bytes();
        let encoded = Base64::encode_string(&[&self.secret[..], &checksum].concat());
        let transformation = self.transformation.map_or(0, |hash| hash as u8);
        format!("{PREFIX}{transformation:02}:{encoded}:")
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
        let cause = match self {
            Self::Form => "a key starts with `DHHC-1:` and ends with a colon",
            Self::Transformation => "the key's second field must be 00, 01, 02 or 03",
            Self::Encoding => "the key's secret is not base64",
            Self::Length => "the key's secret is not 32, 48 or 64 bytes long",
            Self::Checksum => "the key does not match its checksum",
        };
        write!(f, "{cause}: copy all that `nvme gen-dhchap-key` prints")
    }
}

impl core::error::Error for KeyError {}
