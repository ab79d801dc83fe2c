//! The key schedule (section 7.1).

use alloc::vec::Vec;

use ring::{aead, digest, hmac};

use crate::wire::vector;

/// A cipher suite. The value is its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suite {
    Aes128Sha256 = 0x1301,
    Aes256Sha384 = 0x1302,
}

impl Suite {
    /// The one whose hash is as long as the key.
    pub fn for_key(key: &[u8]) -> Option<Self> {
        let mut all = [Self::Aes128Sha256, Self::Aes256Sha384].into_iter();
        all.find(|it| it.hash().output_len() == key.len())
    }

    pub fn id(self) -> [u8; 2] {
        (self as u16).to_be_bytes()
    }

    pub fn cipher(self) -> &'static aead::Algorithm {
        match self {
            Self::Aes128Sha256 => &aead::AES_128_GCM,
            Self::Aes256Sha384 => &aead::AES_256_GCM,
        }
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Self::Aes128Sha256 => hmac::HMAC_SHA256,
            Self::Aes256Sha384 => hmac::HMAC_SHA384,
        }
    }

    pub fn hash(self) -> &'static digest::Algorithm {
        self.hmac().digest_algorithm()
    }
}

/// No secret or key here is longer than the hash, so each step of HKDF is one HMAC (RFC 5869).
#[derive(Clone, Copy)]
pub(crate) struct Secret {
    pub suite: Suite,
    bytes: hmac::Tag,
}

impl Secret {
    pub fn early(suite: Suite, key: &[u8]) -> Self {
        let bytes = hmac::sign(&hmac::Key::new(suite.hmac(), &[]), key);
        Self { suite, bytes }
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.as_ref()
    }

    fn key(&self) -> hmac::Key {
        hmac::Key::new(self.suite.hmac(), self.bytes())
    }

    fn keyed(&self, input: &[u8]) -> Self {
        let bytes = hmac::sign(&self.key(), input);
        Self { bytes, ..*self }
    }

    /// HKDF-Expand-Label. The output is the result's first `length` bytes.
    fn expand(&self, label: &str, context: &[u8], length: usize) -> Self {
        let label = vector(1, &[b"tls13 ", label.as_bytes()].concat());
        self.keyed(&[&[0, length as u8], &*label, &vector(1, context), &[1]].concat())
    }

    /// A traffic key or its IV (section 7.3).
    pub fn material(&self, label: &str, length: usize) -> Vec<u8> {
        self.expand(label, &[], length).bytes()[..length].into()
    }

    /// The secret that follows from this alone.
    pub fn child(&self, label: &str) -> Self {
        self.expand(label, &[], self.bytes().len())
    }

    /// Derive-Secret.
    pub fn derive(&self, label: &str, transcript: &[u8]) -> Self {
        let hash = digest::digest(self.suite.hash(), transcript);
        self.expand(label, hash.as_ref(), self.bytes().len())
    }

    /// The handshake secret, from the early one.
    pub fn mixed_with(&self, input: &[u8]) -> Self {
        self.derive("derived", &[]).keyed(input)
    }

    /// The master secret, from the handshake's.
    pub fn master(&self) -> Self {
        self.mixed_with(&[0; digest::MAX_OUTPUT_LEN][..self.bytes().len()])
    }

    /// The body of a Finished, or a binder (section 4.4.4).
    pub fn finished(&self, transcript: &[u8]) -> hmac::Tag {
        let hash = digest::digest(self.suite.hash(), transcript);
        self.child("finished").keyed(hash.as_ref()).bytes
    }

    /// Compares `claim` with that, in constant time.
    pub fn is_finished_by(&self, transcript: &[u8], claim: &[u8]) -> bool {
        let hash = digest::digest(self.suite.hash(), transcript);
        hmac::verify(&self.child("finished").key(), hash.as_ref(), claim).is_ok()
    }
}

/// The values are those of RFC 8448, section 3.
#[test]
fn the_schedule_gives_the_published_secrets() {
    let hex = |text: &str| hex::decode(text).unwrap();
    let early = Secret::early(Suite::Aes128Sha256, &[0; 32]);
    let agreed = hex("8bd4054fb55b9d63fdfbacf9f04b9f0d35e6d63f537563efd46272900f89492d");
    let secret = early.mixed_with(&agreed);
    let hash = hex("860c06edc07858ee8e78f0e7428c58edd6b43f2ca3e6e95f02ed063cf0e1cad8");
    let server = secret.expand("s hs traffic", &hash, 32);
    let expected = [
        "33ad0a1c607ec03b09e6cd9893680ce210adf300aa1f2660e1b22e10f170f92a",
        "1dc826e93606aa6fdc0aadc12f741b01046aa6b99f691ed221a9f0ca043fbeac",
        "b67b7d690cc16c4e75e54213cb2d37b4e9c912bcded9105d42befd59d391ad38",
        "18df06843d13a08bf2a449844c5f8a478001bc4d4c627984d5a41da8d0402919",
    ];
    let secrets = [early, secret, server, secret.master()];
    assert_eq!(secrets.map(|it| it.bytes().to_vec()), expected.map(hex));
    let (key, iv) = (server.material("key", 16), server.material("iv", 12));
    assert_eq!(key, hex("3fce516009c21727d0f2e4e86ee403bc"));
    assert_eq!(iv, hex("5d313eb2671276ee13000b30"));
}
