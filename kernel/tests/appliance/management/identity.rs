//! Who can verify the appliance, and with what.

use std::net::Ipv4Addr;

use rustls::pki_types::{CertificateDer, pem::PemObject};
use sha2::{Digest, Sha256};

use super::client::authority;
use super::*;

const READER: &str = "s3cret-of-a-reader";
const NEXT: &str = "s3cret-token-that-is-next";
/// Made by `openssl req -x509`, for shelf.example and these tests alone.
const BROUGHT: &str = include_str!("shelf.pem");
const BROUGHT_KEY: &str = include_str!("shelf.key");

fn verifies(lab: &Lab, token: &str) -> bool {
    let client = Client::with_token(lab, 60, token);
    let outcome = client.verify();
    lab.turns(50);
    client.tcp.set_link(false);
    match outcome {
        Ok(_) => true,
        Err(rustls::Error::InvalidCertificate(_)) => false,
        Err(error) => panic!("{error}"),
    }
}

fn with_reader(token: &str) -> String {
    format!("[management]\ntoken = '{token}'\nread_token = '{READER}'\n")
}

#[test]
fn each_token_verifies_the_appliance_and_follows_a_change() {
    let (lab, _) = start(Setup::standard(3, &with_reader(TOKEN)));
    let known = || [TOKEN, READER, NEXT].map(|token| verifies(&lab, token));
    assert_eq!(known(), [true, true, false]);
    let next = file(&format!("{STANDARD}{}", with_reader(NEXT)));
    assert_eq!(Client::with_token(&lab, 50, TOKEN).put("", &next).0, 200);
    assert_eq!(known(), [false, true, true]);

    let alone = standard().replace(TOKEN, NEXT);
    let length = format!("Content-Length: {}\r\n", alone.len());
    let request = head("PUT /api/v1/config", NEXT, &length) + &alone;
    assert_eq!(Client::with_token(&lab, 51, NEXT).ask(&request).code, 200);
    assert_eq!(known(), [false, false, true]);
}

#[test]
fn a_reader_cannot_pose_as_the_appliance() {
    // A reader can run an appliance that has its token in either place.
    for config in [MANAGEMENT.replace(TOKEN, READER), with_reader(NEXT)] {
        let (impostor, _) = start(Setup::standard(3, &config));
        assert!(verifies(&impostor, READER) && !verifies(&impostor, TOKEN));
    }
}

#[test]
fn the_certificate_outlasts_a_restart_with_nowhere_to_save() {
    let mut setup = Setup::standard(3, &with_reader(TOKEN));
    setup.store = None;
    let (lab, _) = start(setup);
    let before = Client::new(&lab, 50).verify().unwrap();
    let lab = lab.power_cycle();
    lab.turns(10);
    assert_eq!(Client::new(&lab, 50).verify().unwrap(), before);
}

/// Exported certificates and older commands depend on it. Python and OpenSSL gave the values.
#[test]
fn the_derivation_never_changes() {
    let authority = authority(TOKEN);
    assert_eq!(
        authority.server_name(),
        "75b675a68ed558eaa8d38e1dc5e1d1a6.pollux.invalid"
    );
    let certificate = authority.certificate();
    let is_key =
        |bytes: &[u8]| Sha256::digest(bytes)[..8] == 0x0bc7_273a_b669_9827_u64.to_be_bytes();
    assert!(certificate.windows(65).any(is_key));
}

#[test]
fn the_certificate_names_the_address_that_dhcp_gives() {
    let mut setup = Setup::standard(3, MANAGEMENT);
    setup.address = "dhcp";
    let (lab, _) = start(setup);
    let mut server = DhcpServer::new(&lab, *TARGET.ip());
    let (other, root) = (Ipv4Addr::new(192, 0, 2, 77), authority(TOKEN).certificate());
    for (number, address, stale) in [(50, *TARGET.ip(), other), (51, other, *TARGET.ip())] {
        server.offer = address;
        server.serve(&lab, seconds(25));
        let mut client = Client::trusting(&lab, number, std::slice::from_ref(&root), "localhost");
        client.tcp.aim_at(address);
        assert!(client.verify().is_ok());
        for (name, is_right) in [(address, true), (Ipv4Addr::LOCALHOST, true), (stale, false)] {
            client.name = name.into();
            assert_eq!(client.verify().is_ok(), is_right, "{name} at {address}");
        }
    }
}

fn bringing(certificate: &str, key: &str) -> String {
    format!(
        "{}certificate = '''\n{certificate}'''\nprivate_key = '''\n{key}'''\n",
        standard()
    )
}

#[test]
fn a_certificate_that_is_brought_is_shown_to_all_but_pollux() {
    let lab = managed();
    let operator = Client::with_token(&lab, 50, TOKEN);
    let (code, reply) = operator.put("", &bringing(BROUGHT, BROUGHT_KEY));
    let details = reply["changes"][0]["details"].as_str();
    assert_eq!(
        (code, details),
        (200, Some("a new certificate, a new private_key"))
    );
    let shown = operator.get("/api/v1/config").body;
    assert!(shown.contains("BEGIN CERTIFICATE") && !shown.contains("PRIVATE KEY"));
    assert_eq!(operator.put("", &shown).1["changes"], serde_json::json!([]));
    drop(operator);

    let lab = lab.power_cycle();
    lab.turns(10);
    let own = [CertificateDer::from_pem_slice(BROUGHT.as_bytes()).unwrap()];
    let browser = Client::trusting(&lab, 51, &own, "shelf.example");
    assert_eq!(browser.verify().unwrap(), own);
    assert_eq!(
        Client::with_token(&lab, 50, TOKEN).put("", &standard()).0,
        200
    );
    assert!(browser.verify().is_err());
}

#[test]
fn a_certificate_that_cannot_serve_is_refused_and_its_key_not_repeated() {
    use base64ct::{Base64, Encoding};
    let lab = managed();
    let client = Client::new(&lab, 50);
    let other = Base64::encode_string(&authority(TOKEN).certificate());
    let other = format!("-----BEGIN CERTIFICATE-----\n{other}\n-----END CERTIFICATE-----\n");
    let secret = BROUGHT_KEY.lines().nth(2).unwrap();
    for (file, complaint) in [
        (bringing(&other, BROUGHT_KEY), "does not belong"),
        (
            bringing(&format!("{BROUGHT}{BROUGHT_KEY}"), BROUGHT_KEY),
            "and no key",
        ),
        (bringing(&BROUGHT.repeat(30), BROUGHT_KEY), "up to 12KiB"),
        (bringing("shelf.pem", BROUGHT_KEY), "PEM certificates"),
        (bringing(BROUGHT, BROUGHT), "no passphrase"),
        (
            bringing(BROUGHT, &BROUGHT_KEY.replace(secret, "AAAA")),
            "is not P-256",
        ),
        (bringing(BROUGHT, "<unchanged>"), "none to keep"),
        (
            standard() + &format!("certificate = '''{BROUGHT}'''"),
            "no `private_key`",
        ),
    ] {
        let (code, reply) = client.put("", &file);
        let reply = reply.to_string();
        assert!(
            code == 422 && reply.contains(complaint),
            "{complaint}: {reply}"
        );
        assert!(!reply.contains(secret));
    }
}
