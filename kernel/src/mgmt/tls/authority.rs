//! The certificate authority that a token stands for.
//!
//! Operators keep its certificate, and older commands derive it too. So the derivation must never
//! change.

use alloc::format;
use alloc::string::String;
use core::net::IpAddr;
use core::num::NonZeroU32;

use p256::ecdsa::SigningKey;
use ring::{hmac, pbkdf2};
use rustls::Error;
use rustls::crypto::ring::sign::any_ecdsa_type;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use subtle::ConstantTimeEq;

use super::NAME;
use super::x509::{self, Role};
use crate::config::Token;

const SALT: &[u8] = b"Pollux management 1";
/// It slows a stranger's guesses. More would hold up the control core when the token changes.
const ROUNDS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

/// The keys that follow from one token.
pub struct Authority {
    secret: hmac::Key,
    key: SigningKey,
    server_name: String,
}

impl Authority {
    /// Derives it, which takes a few milliseconds.
    pub fn of(token: &Token) -> Self {
        let (mut secret, token) = ([0; 32], token.reveal().as_bytes());
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, SALT, token, &mut secret);
        let secret = hmac::Key::new(hmac::HMAC_SHA256, &secret);
        let label = hmac::sign(&secret, b"name");
        let label = u128::from_be_bytes(core::array::from_fn(|index| label.as_ref()[index]));
        Self {
            key: derive_key(&secret, "authority"),
            server_name: format!("{label:032x}.{NAME}"),
            secret,
        }
    }

    /// What a client must trust, to verify an appliance that has the token.
    pub fn certificate(&self) -> CertificateDer<'static> {
        self.vouch_for(self)
    }

    /// The name for a client to ask for. It gets the derived certificate even if the operator has
    /// brought another, and sets the client apart from strangers. It opens nothing.
    pub fn server_name(&self) -> &str {
        &self.server_name
    }

    /// Whether a ClientHello has that name in it.
    pub(super) fn is_named_in(&self, hello: &[u8]) -> bool {
        let name = self.server_name.as_bytes();
        let found = (hello.windows(name.len())).find(|it| it.ends_with(NAME.as_bytes()));
        found.is_some_and(|it| it.ct_eq(name).into())
    }

    /// Lets those who trust this authority trust the `other` too.
    pub(super) fn vouch_for(&self, other: &Self) -> CertificateDer<'static> {
        x509::certificate(&other.key, Role::Authority, &self.key)
    }

    /// The certificate and key of an appliance at `address`.
    pub(super) fn issue(&self, address: IpAddr) -> Result<CertifiedKey, Error> {
        let key = derive_key(&self.secret, "server");
        let certificate = x509::certificate(&key, Role::Server(address), &self.key);
        let key = any_ecdsa_type(&x509::private_key(&key))?;
        Ok(CertifiedKey::new([certificate].into(), key))
    }
}

/// One value in 2^32 is no P-256 key, and the next is then tried.
fn derive_key(secret: &hmac::Key, purpose: &str) -> SigningKey {
    let mut attempt = 0_u64;
    loop {
        let bytes = hmac::sign(secret, format!("{purpose} {attempt}").as_bytes());
        if let Ok(key) = SigningKey::from_slice(bytes.as_ref()) {
            return key;
        }
        attempt += 1;
    }
}
