//! A certificate that the operator brings for management, and its private key.

use alloc::{format, string::String, vec::Vec};
use core::fmt;

use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::CertifiedKey;

use crate::access::keep;
use crate::table::Key;
use crate::{Error, Purpose, UNCHANGED};

/// Each connection holds a copy of the chain while it is sent.
const MAX_PEM: usize = 12 << 10;

/// A chain of certificates and the first one's private key, both as PEM. `Debug` shows neither.
#[derive(Clone, PartialEq, Eq)]
pub struct Certificate {
    pub(crate) chain: String,
    pub(crate) private_key: String,
}

impl Certificate {
    /// Readies it for handshakes. An error says what is wrong with the key.
    pub fn load(&self) -> Result<CertifiedKey, &'static str> {
        let key = PrivateKeyDer::from_pem_slice(self.private_key.as_bytes()).ok();
        let key = key.and_then(|key| any_supported_type(&key).ok());
        let key = key.ok_or("is not P-256, P-384, Ed25519, or RSA of 2048 to 4096 bits")?;
        let loaded = CertifiedKey::new(decode_chain(&self.chain).unwrap_or_default(), key);
        match loaded.keys_match() {
            Ok(()) => Ok(loaded),
            Err(_) => Err("does not belong to the first certificate, or that is not X.509 v3"),
        }
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Certificate(..)")
    }
}

fn decode_chain(text: &str) -> Option<Vec<CertificateDer<'static>>> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    chain.ok().filter(|chain| !chain.is_empty())
}

pub(crate) fn read(key: Key<'_>, purpose: Purpose<'_>) -> Result<Option<Certificate>, Error> {
    let private_key = key.sibling("private_key");
    if key.get().is_none() && private_key.get().is_none() {
        return Ok(None);
    }
    let chain = key.required("'''-----BEGIN CERTIFICATE-----...'''")?;
    let private_key = private_key.required("'''-----BEGIN PRIVATE KEY-----...'''")?;
    // The chain is printed unmasked, so a key must not come along in it.
    let is_chain = |text: &str| !text.contains("PRIVATE KEY") && decode_chain(text).is_some();
    let is_key = |text: &str| PrivateKeyDer::from_pem_slice(text.as_bytes()).is_ok();
    let pem = |text: &str, is_right: &dyn Fn(&str) -> bool| {
        (text.len() <= MAX_PEM && is_right(text)).then(|| text.into())
    };
    let current = purpose.current().and_then(|it| it.management.as_ref());
    let current = current.and_then(|it| it.certificate.as_ref());
    let certificate = Certificate {
        chain: chain.parsed(
            "write up to 12KiB of PEM certificates, and no key, between ''' and '''",
            |text| pem(text, &is_chain),
        )?,
        private_key: match private_key.as_text() {
            Some(UNCHANGED) => keep(private_key, current.map(|it| &it.private_key))?,
            _ => private_key.parsed(
                "write a PEM key that has no passphrase, between ''' and '''",
                |text| pem(text, &is_key),
            )?,
        },
    };
    // Loading takes random numbers, and a machine that has none must still start.
    if !matches!(purpose, Purpose::Boot) && current != Some(&certificate) {
        certificate.load().map_err(|fault| {
            let cure = "give the server's certificate first, and its own key";
            (private_key.place).error(format!("`private_key` {fault}"), cure)
        })?;
    }
    Ok(Some(certificate))
}
