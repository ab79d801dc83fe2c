//! What a TLS client sends to the management service. A real client makes the records, since no
//! fuzzer finds a key. The input cuts them, damages them and puts other bytes between them.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use kernel::config::Config;
use kernel::mgmt::{Authority, testing::TlsServer, tls_provider};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::input::{Input, chunk};

/// A record and its plaintext, with room for an answer to the handshake.
const MOST_BUFFERED: usize = 36 << 10;

static ENDS: LazyLock<(Arc<ClientConfig>, TlsServer)> = LazyLock::new(|| {
    let config = Config::parse(b"management.token = 'the-token-of-the-fuzzer'").expect("valid");
    let management = config.management.expect("it is there");
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates([Authority::of(&management.token).certificate()]);
    let builder = ClientConfig::builder_with_provider(tls_provider());
    let builder = builder.with_safe_default_protocol_versions();
    let builder = builder
        .expect("it has TLS 1.3")
        .with_root_certificates(roots);
    let server = TlsServer::new(&management);
    (builder.with_no_client_auth().into(), server)
});

const SEND: u8 = 0;
const SAY: u8 = 1;
const INJECT: u8 = 2;
const DAMAGE: u8 = 3;
const UPDATE_KEYS: u8 = 4;
const CLOSE: u8 = 5;

pub fn run(bytes: &[u8]) -> bool {
    let (config, server) = &*ENDS;
    let name = "localhost".try_into().expect("valid");
    let mut client = ClientConnection::new(config.clone(), name).expect("valid");
    client.set_buffer_limit(None);
    let (mut input, mut said, mut records) = (Input(bytes), Vec::new(), Vec::new());
    let mut is_sound = true;
    let (heard, buffered) = server.converse(|mut answer| {
        // A client that has failed or closed must not be given more.
        while is_sound && !answer.is_empty() {
            is_sound = client.read_tls(&mut answer).is_ok_and(|count| count > 0)
                && client.process_new_packets().is_ok();
        }
        while let Ok(1..) = client.write_tls(&mut records) {}
        input.0.first()?;
        match input.byte() % 6 {
            SEND => {
                let count = records.len().min(usize::from(input.byte()).pow(2));
                return Some(records.drain(..count).collect());
            }
            SAY => {
                let words = input.chunk();
                said.extend_from_slice(words);
                let _ = client.writer().write_all(words);
            }
            INJECT => return Some(input.chunk().into()),
            DAMAGE => {
                let (place, bits) = (usize::from(input.byte()), input.byte());
                records
                    .get_mut(place)
                    .into_iter()
                    .for_each(|it| *it ^= bits);
            }
            UPDATE_KEYS => _ = client.refresh_traffic_keys(),
            _ => {
                client.send_close_notify();
                is_sound = false;
            }
        }
        Some(Vec::new())
    });
    assert!(said.starts_with(&heard));
    assert!(buffered <= MOST_BUFFERED, "{buffered}");
    !heard.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (all, some) = (vec![SEND, 255], vec![SEND, 7]);
    let say = [vec![SAY], chunk(b"GET / HTTP/1.1\r\n\r\n")].concat();
    let change_cipher_spec = [vec![INJECT], chunk(&[20, 3, 3, 0, 1, 1])].concat();
    let (update, close) = (vec![UPDATE_KEYS], vec![CLOSE]);
    let seeds: [&[&[u8]]; 3] = [
        &[&all, &all, &say, &all],
        &[&some, &some, &all, &change_cipher_spec, &say, &some, &all],
        &[&all, &all, &update, &say, &close, &all, &[DAMAGE, 9, 1]],
    ];
    seeds.map(<[_]>::concat).into()
}
