//! Writes the certificates that are derived from a token, after RFC 5280. Nothing here parses.
//!
//! Signatures are those of RFC 6979, so the same inputs give the same bytes after every restart.

use alloc::format;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr};

use p256::ecdsa::signature::Signer;
use p256::ecdsa::{Signature, SigningKey};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sha2::{Digest, Sha256};
use yasna::models::ObjectIdentifier;
use yasna::tags::{TAG_GENERALIZEDTIME, TAG_UTCTIME};
use yasna::{DERWriter, DERWriterSeq, Tag, construct_der};

use super::NAME;

const ECDSA_WITH_SHA256: &[u64] = &[1, 2, 840, 10045, 4, 3, 2];
const EC_PUBLIC_KEY: &[u64] = &[1, 2, 840, 10045, 2, 1];
const P256: &[u64] = &[1, 2, 840, 10045, 3, 1, 7];
const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const SERVER_AUTH: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 3, 1];

// The extensions, under 2.5.29.
const SUBJECT_KEY_ID: u64 = 14;
const KEY_USAGE: u64 = 15;
const SUBJECT_ALT_NAME: u64 = 17;
const BASIC_CONSTRAINTS: u64 = 19;
const NAME_CONSTRAINTS: u64 = 30;
const AUTHORITY_KEY_ID: u64 = 35;
const EXTENDED_KEY_USAGE: u64 = 37;

const DNS_NAMES: [&str; 2] = [NAME, "localhost"];

/// What a certificate's key may do.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Authority,
    /// At this address, and through a tunnel.
    Server(IpAddr),
}

pub(super) fn certificate(
    subject: &SigningKey,
    role: Role,
    issuer: &SigningKey,
) -> CertificateDer<'static> {
    let extensions = sequence(|all| extensions(all, subject, role, issuer));
    // Two certificates that differ at all differ in their extensions.
    let serial = Sha256::digest(&extensions);
    let algorithm = sequence(|it| oid(it.next(), ECDSA_WITH_SHA256));
    let body = sequence(|body| {
        (body.next()).write_tagged(Tag::context(0), |version| version.write_u8(2));
        body.next().write_bigint_bytes(&serial[..16], true);
        body.next().write_der(&algorithm);
        name(body.next(), issuer, Role::Authority);
        body.next().write_sequence(|validity| {
            tagged(validity.next(), TAG_UTCTIME, b"000101000000Z");
            // Section 4.1.2.5 gives this date to a certificate that does not expire.
            tagged(validity.next(), TAG_GENERALIZEDTIME, b"99991231235959Z");
        });
        name(body.next(), subject, role);
        body.next().write_sequence(|info| {
            info.next().write_sequence(|algorithm| {
                oid(algorithm.next(), EC_PUBLIC_KEY);
                oid(algorithm.next(), P256);
            });
            bits(info.next(), &public_key(subject));
        });
        (body.next()).write_tagged(Tag::context(3), |it| it.write_der(&extensions));
    });
    let signature: Signature = issuer.sign(&body);
    let (r, s) = signature.split_bytes();
    let signature = sequence(|it| {
        it.next().write_bigint_bytes(&r, true);
        it.next().write_bigint_bytes(&s, true);
    });
    CertificateDer::from(sequence(|it| {
        it.next().write_der(&body);
        it.next().write_der(&algorithm);
        bits(it.next(), &signature);
    }))
}

/// In the form of RFC 5915.
pub(super) fn private_key(key: &SigningKey) -> PrivateKeyDer<'static> {
    let der = sequence(|it| {
        it.next().write_u8(1);
        it.next().write_bytes(&key.to_bytes());
        (it.next()).write_tagged(Tag::context(1), |it| bits(it, &public_key(key)));
    });
    PrivateKeyDer::Sec1(der.into())
}

fn extensions(all: &mut DERWriterSeq<'_>, subject: &SigningKey, role: Role, issuer: &SigningKey) {
    let mut add = |id: u64, value: Vec<u8>| {
        all.next().write_sequence(|it| {
            oid(it.next(), &[2, 5, 29, id]);
            if [KEY_USAGE, BASIC_CONSTRAINTS, NAME_CONSTRAINTS].contains(&id) {
                it.next().write_bool(true);
            }
            it.next().write_bytes(&value);
        });
    };
    let (own_id, issuer_id) = (key_id(subject), key_id(issuer));
    add(SUBJECT_KEY_ID, construct_der(|it| it.write_bytes(&own_id)));
    add(
        AUTHORITY_KEY_ID,
        sequence(|it| tagged(it.next(), Tag::context(0), &issuer_id)),
    );
    add(
        EXTENDED_KEY_USAGE,
        sequence(|it| oid(it.next(), SERVER_AUTH)),
    );
    let usage = |bit: usize| construct_der(|it| it.write_bitvec_bytes(&[0x80 >> bit], bit + 1));
    match role {
        Role::Authority => {
            const KEY_CERT_SIGN: usize = 5;
            add(KEY_USAGE, usage(KEY_CERT_SIGN));
            add(BASIC_CONSTRAINTS, sequence(|it| it.next().write_bool(true)));
            // A browser that trusts it must not let the token's holders pose as other sites.
            let subtrees = |it: &mut DERWriterSeq<'_>| {
                for name in DNS_NAMES {
                    it.next().write_sequence(|it| dns_name(it.next(), name));
                }
            };
            let permitted = |it: DERWriter<'_>| {
                it.write_tagged_implicit(Tag::context(0), |it| it.write_sequence(subtrees));
            };
            add(NAME_CONSTRAINTS, sequence(|it| permitted(it.next())));
        }
        Role::Server(address) => {
            const DIGITAL_SIGNATURE: usize = 0;
            add(KEY_USAGE, usage(DIGITAL_SIGNATURE));
            let names = sequence(|it| {
                for address in [address, Ipv4Addr::LOCALHOST.into()] {
                    match address {
                        IpAddr::V4(ip) => tagged(it.next(), Tag::context(7), &ip.octets()),
                        IpAddr::V6(ip) => tagged(it.next(), Tag::context(7), &ip.octets()),
                    }
                }
                for name in DNS_NAMES {
                    dns_name(it.next(), name);
                }
                dns_name(it.next(), &format!("*.{NAME}"));
            });
            add(SUBJECT_ALT_NAME, names);
        }
    }
}

/// The key is part of it, so that one file can hold the authorities of many appliances.
fn name(writer: DERWriter<'_>, key: &SigningKey, role: Role) {
    let id = key_id(key);
    let id = u64::from_be_bytes(core::array::from_fn(|index| id[index]));
    let text = match role {
        Role::Authority => format!("Pollux authority {id:016x}"),
        Role::Server(_) => format!("Pollux appliance {id:016x}"),
    };
    let attribute = sequence(|it| {
        oid(it.next(), COMMON_NAME);
        it.next().write_utf8_string(&text);
    });
    writer.write_sequence(|it| it.next().write_set(|it| it.next().write_der(&attribute)));
}

fn public_key(key: &SigningKey) -> Vec<u8> {
    key.verifying_key().to_sec1_point(false).as_bytes().into()
}

/// The first method of RFC 7093.
fn key_id(key: &SigningKey) -> Vec<u8> {
    Sha256::digest(public_key(key))[..20].into()
}

fn sequence(fill: impl FnOnce(&mut DERWriterSeq<'_>)) -> Vec<u8> {
    construct_der(|it| it.write_sequence(fill))
}

fn oid(writer: DERWriter<'_>, arcs: &[u64]) {
    writer.write_oid(&ObjectIdentifier::from_slice(arcs));
}

fn bits(writer: DERWriter<'_>, bytes: &[u8]) {
    writer.write_bitvec_bytes(bytes, 8 * bytes.len());
}

fn tagged(writer: DERWriter<'_>, tag: Tag, bytes: &[u8]) {
    writer.write_tagged_implicit(tag, |it| it.write_bytes(bytes));
}

fn dns_name(writer: DERWriter<'_>, name: &str) {
    tagged(writer, Tag::context(2), name.as_bytes());
}
