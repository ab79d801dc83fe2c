//! The identities of NVMe/TCP's pre-shared keys, and the keys that TLS gets for them
//! (NVMe/TCP 1.1, section 3.6.1).

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use base64ct::{Base64, Encoding};

use super::{Hash, Key};

/// What a TLS handshake has shown: that the client has a host's key, and means to use a subsystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsProof {
    pub(crate) host: String,
    pub(crate) subsystem: String,
    pub(crate) key: Key,
}

/// `NVMe0Rhh HOST SUBSYSTEM`, or `NVMe1Rhh HOST SUBSYSTEM DIGEST`.
#[derive(PartialEq, Eq)]
pub struct Identity<'a> {
    text: &'a str,
    pub(super) hash: Hash,
    /// The host's NQN.
    pub host: &'a str,
    /// The subsystem's NQN.
    pub subsystem: &'a str,
    digest: Option<&'a str>,
}

/// How HKDF's `info` is laid out.
#[derive(Clone, Copy)]
enum Form {
    /// As in TLS.
    Standard,
    /// As libnvme had it up to 1.15: the output's length low byte first, and no other lengths.
    Old,
}

impl Form {
    /// HKDF-Extract, then HKDF-Expand-Label to the hash's length. `None` if `context` is too long.
    fn derive(self, hash: Hash, key: &[u8], label: &str, context: &str) -> Option<Vec<u8>> {
        let (label, length) = (format!("tls13 {label}"), hash.length() as u8);
        let (label, context) = (label.as_bytes(), context.as_bytes());
        let info = match self {
            Self::Standard => {
                let lengths = [label.len() as u8, context.len().try_into().ok()?];
                [&[0, length, lengths[0]], label, &lengths[1..], context].concat()
            }
            Self::Old => [&[length, 0], label, context].concat(),
        };
        Some(hash.hmac(&hash.hmac(&[], &[key]), &[&info, &[1]]))
    }
}

impl<'a> Identity<'a> {
    /// `None` if it is of neither version.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        // Some clients send a C string's last byte too.
        let text = str::from_utf8(bytes.strip_suffix(&[0]).unwrap_or(bytes)).ok()?;
        let mut words = text.split(' ');
        let (kind, hash) = words.next()?.split_at_checked(6)?;
        let (host, subsystem, digest) = (words.next()?, words.next()?, words.next());
        let expected = if digest.is_some() { "NVMe1R" } else { "NVMe0R" };
        (kind == expected && words.next().is_none()).then_some(Self {
            text,
            hash: match hash {
                "01" => Hash::Sha256,
                "02" => Hash::Sha384,
                _ => return None,
            },
            host,
            subsystem,
            digest,
        })
    }

    /// The TLS keys that it may stand for if its host has `key`: in the standard form, and then in the
    /// old one.
    pub fn tls_keys(&self, key: &Key) -> impl Iterator<Item = (Vec<u8>, TlsProof)> {
        let forms = [Form::Standard, Form::Old].into_iter();
        forms.filter_map(move |form| {
            let proof = TlsProof {
                host: self.host.into(),
                subsystem: self.subsystem.into(),
                key: key.clone(),
            };
            Some((self.tls_key(key, form)?, proof))
        })
    }

    fn tls_key(&self, key: &Key, form: Form) -> Option<Vec<u8>> {
        let (secret, transformation) = key.parts();
        if secret.len() != self.hash.length() {
            return None;
        }
        if let Some(own) = key.identity() {
            // It has been derived already, so it has one form.
            return (own == *self && matches!(form, Form::Standard)).then(|| secret.into());
        }
        let retained = match transformation {
            None => secret.into(),
            Some(hash) => form.derive(hash, secret, "HostNQN", self.host)?,
        };
        let context = match self.digest {
            None => self.text.into(),
            // The digest is worked out here, so a client with another key fails by its binder, and
            // learns nothing from a comparison.
            Some(_) => {
                let names = format!("{} {} NVMe-over-Fabrics", self.host, self.subsystem);
                let digest = self.hash.hmac(&retained, &[names.as_bytes()]);
                format!("{:02} {}", self.hash as u8, Base64::encode_string(&digest))
            }
        };
        form.derive(self.hash, &retained, "nvme-tls-psk", &context)
    }
}

/// The old form's values are those of nvme-cli 2.13.
#[test]
fn both_versions_give_the_known_keys_in_both_forms() {
    let text = "NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
    let key = Key::parse(text, super::KeyKind::Tls).unwrap();
    assert_eq!(key.reveal(), text);
    let starts = |text: &str| {
        let identity = Identity::parse(text.as_bytes()).unwrap();
        let start = |(key, _): (Vec<u8>, _)| u128::from_be_bytes(*key.first_chunk().unwrap());
        Vec::from_iter(identity.tls_keys(&key).map(start))
    };
    let names = "nqn.2026-12.example.pollux:host nqn.2026-12.example.pollux:demo";
    assert_eq!(
        starts(&format!("NVMe0R01 {names}")),
        [
            0x7d3d2512aea1891451b58aadd4df5a80,
            0x05dae31f81e5d78fe4c06acb1dd087ce
        ]
    );
    assert_eq!(
        starts(&format!("NVMe1R01 {names} digest")),
        [
            0xb09bfc8d73efc372c09dd6bb39646392,
            0x2bc88aefa8daf490733983798dced567
        ]
    );
    assert_eq!(starts(&format!("NVMe0R02 {names}")), []);
    for text in [
        "",
        "NVMe0R01 a",
        "NVMe0G01 a b",
        "NVMe1R01 a b",
        "NVMe0R03 a b",
        "NVMe0é a b",
    ] {
        assert!(Identity::parse(text.as_bytes()).is_none(), "{text}");
    }
}

#[test]
fn an_exported_key_serves_its_own_identity_as_it_is() {
    let text = "NVMe0R01 a b NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
    let key = Key::parse(text, super::KeyKind::Tls).unwrap();
    assert_eq!(key.reveal(), text);
    let keys = |text: &str| {
        let identity = Identity::parse(text.as_bytes()).unwrap();
        Vec::from_iter(identity.tls_keys(&key).map(|(key, _)| key))
    };
    assert_eq!(keys("NVMe0R01 a b"), [Vec::from_iter(0..32)]);
    for other in ["NVMe0R01 a c", "NVMe0R02 a b", "NVMe1R01 a b digest"] {
        assert!(keys(other).is_empty(), "{other}");
    }
    assert!(Key::parse(&text[1..], super::KeyKind::Tls).is_err());
}
