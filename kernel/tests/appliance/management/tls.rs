//! TLS on the wire: what it hides, how it may be cut up, and what strangers can do with it.

use erdma::smoltcp::phy::{Device, RxToken};
use erdma::smoltcp::time::Instant;
use rustls::AlertDescription::{BadRecordMac, InternalError};
use rustls::Error::AlertReceived;

use super::*;

const NO_TLS: &str = "tls = false\n";

fn ask_plainly(client: &Client, request: &str) -> Answer {
    let stream = client.tcp.connect(PORT).unwrap();
    stream.send(request.as_bytes());
    let answer = Answer::parse(stream.receive_to_end());
    openapi::check_reply(request, &answer);
    answer
}

fn put(query: &str, file: &str) -> String {
    put_head(query, file.len()) + file
}

fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind, 3, 3][..], &(body.len() as u16).to_be_bytes(), body].concat()
}

#[test]
fn a_capture_holds_no_secret_unless_tls_is_off() {
    for more in ["", NO_TLS] {
        let (lab, _) = start(Setup::standard(3, &format!("{MANAGEMENT}{more}")));
        // A second card with the same MAC address gets a copy of each frame.
        let taps = [10, 50].map(|number| lab.fabric.port(mac(number)));
        let client = Client::new(&lab, 50);
        let new = format!("{}{more}[[host]]\nnqn = 'db1'\nkey = '{KEY}'", standard());
        let answer = match more {
            NO_TLS => ask_plainly(&client, &put("", &new)),
            _ => client.ask(&put("", &new)),
        };
        assert_eq!(answer.code, 200);
        let mut capture = Vec::new();
        for mut tap in taps {
            while let Some((frame, _)) = tap.receive(Instant::ZERO) {
                frame.consume(|frame| capture.extend_from_slice(frame));
            }
        }
        let capture = String::from_utf8_lossy(&capture);
        for text in [TOKEN, KEY, "applied"] {
            assert_eq!(capture.contains(text), more == NO_TLS, "{text}");
        }
    }
}

#[test]
fn tls_can_be_turned_off_and_on_and_each_port_names_the_cure() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let request = head("GET /metrics", TOKEN, "");
    let refusal = ask_plainly(&client, &request).json();
    assert_eq!(refusal["error"], "needs_tls");
    assert!(refusal["cure"].as_str().unwrap().contains("https://"));
    assert!(!client.get("/api/v1/config").body.contains("tls"));

    let (_, reply) = client.put("", &(standard() + NO_TLS));
    assert_eq!(reply["changes"][0]["details"], "tls = false (was true)");
    assert_eq!(ask_plainly(&client, &request).code, 200);
    let stream = client.open(PORT).unwrap();
    stream.send(b"");
    let answer = Answer::parse(stream.tcp.receive_to_end());
    assert!(answer.code == 400 && answer.body.contains("tls = false"));

    let large = standard() + "tls = true\n" + &"# A comment.\n".repeat(10_000);
    let reply = ask_plainly(&client, &put("", &large)).json();
    assert_eq!(reply["changes"][0]["details"], "tls = true (was false)");
    client.get("/metrics");
}

#[test]
fn records_and_messages_may_be_cut_anywhere() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    for (per_record, per_segment) in [(1, 1000), (3, 1), (50, 7), (1000, 1)] {
        let stream = client.open(PORT).unwrap();
        let drip = |bytes: &[u8]| {
            for segment in bytes.chunks(per_segment) {
                stream.tcp.send(segment);
                lab.turns(2);
            }
        };
        let hello = stream.seal(b"");
        let pieces = hello[5..].chunks(per_record);
        drip(&Vec::from_iter(pieces.flat_map(|piece| record(22, piece))));
        stream.shake_hands().unwrap();
        let request = put("?dry_run", &standard());
        let pieces = request.as_bytes().chunks(per_record);
        drip(&Vec::from_iter(pieces.flat_map(|piece| stream.seal(piece))));
        assert_eq!(Answer::parse(stream.receive_to_end()).code, 200);
    }
}

#[test]
fn a_client_whose_first_key_share_is_no_use_is_asked_for_another() {
    use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1};
    let lab = managed();
    let mut client = Client::new(&lab, 50);
    let mut provider = (**client.config.crypto_provider()).clone();
    provider.kx_groups = vec![SECP384R1, SECP256R1];
    let mut roots = rustls::RootCertStore::empty();
    roots.add(client::authority(TOKEN).certificate()).unwrap();
    let builder = rustls::ClientConfig::builder_with_provider(provider.into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    client.config = builder.with_root_certificates(roots).with_no_client_auth();
    client.get("/metrics");
}

#[test]
fn the_largest_file_arrives_whole_in_the_largest_records() {
    let lab = managed();
    let last = "[[referral]]\naddress = '192.0.2.11'\n";
    let padding = "#".repeat((1 << 20) - standard().len() - last.len() - 1);
    let new = format!("{}{padding}\n{last}", standard());
    assert_eq!(Client::new(&lab, 50).put("", &new).0, 200);
    assert_eq!(lab.control().config().referrals.len(), 1);
}

#[test]
fn a_record_that_is_tampered_with_ends_the_connection_and_changes_nothing() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let new = standard() + "[[referral]]\naddress = '192.0.2.11'\n";
    let stream = client.connect(PORT).unwrap();
    stream.send(put_head("", new.len()).as_bytes());
    let mut body = stream.seal(new.as_bytes());
    body[20] ^= 1;
    stream.tcp.send(&body);
    let alert = stream.tcp.receive_to_end();
    assert_eq!(stream.open(&alert), Err(AlertReceived(BadRecordMac)));
    assert_eq!(lab.control().config().referrals, []);
    assert_eq!(client.put("", &new).0, 200);
}

#[test]
fn garbage_ends_its_own_connection_and_no_other() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let stream = client.open(PORT).unwrap();
        if round % 2 == 0 {
            stream.shake_hands().unwrap();
        }
        let mut bytes = stream.seal(b"GET / HTTP/1.1\r\n");
        let place = rng.usize(..bytes.len());
        match rng.u8(..5) {
            0 => bytes[place] ^= rng.u8(1..),
            1 => bytes.truncate(place),
            2 => bytes = record(rng.u8(20..25), &pattern(round, rng.usize(..300))),
            3 => bytes = record(22, &[1; 40_000]),
            // One message that never ends.
            _ => {
                bytes = [
                    record(22, &[1, 0, 0xff, 0]),
                    record(22, &[0; 999]).repeat(40),
                ]
                .concat()
            }
        }
        let start = lab.fabric.time();
        stream.tcp.send(&bytes);
        stream.tcp.close();
        stream.tcp.receive_to_end();
        assert!(lab.fabric.time() - start < seconds(1), "{round}");
    }
    client.get("/metrics");
}

#[test]
fn a_handshake_that_stops_loses_its_socket() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let [silent, partial, unfinished] = [(); 3].map(|()| client.open(PORT).unwrap());
    partial.tcp.send(&partial.seal(b"")[..50]);
    unfinished.send(b"");
    let streams = [silent, partial, unfinished];
    lab.pass(seconds(4));
    assert!(!streams.iter().any(Stream::has_ended));
    lab.pass(Duration::from_millis(1300));
    assert!(streams.iter().all(Stream::has_ended));
}

/// Sends a ClientHello, and never reads the answer.
fn pester<'a>(client: &Client<'a>, hello: &[u8]) -> TcpStream<'a> {
    let stream = client.tcp.dial(PORT);
    stream.send(hello);
    stream
}

#[test]
fn handshakes_are_rationed_and_hosts_are_served_between_them() {
    let (lab, _) = start(Setup::standard(1, MANAGEMENT));
    let (crowd, mut controller) = (Client::new(&lab, 51), lab.connect());
    crowd.get("/metrics");
    let streams = Vec::from_iter((0..12).map(|_| crowd.open(PORT).unwrap()));
    streams.iter().for_each(|it| _ = it.send(b""));
    let mut times = Vec::new();
    let mut answered = [false; 12];
    lab.until(|| {
        for (stream, is_answered) in streams.iter().zip(&mut answered) {
            if !stream.tcp.receive().is_empty() && !std::mem::replace(is_answered, true) {
                times.push(lab.fabric.time());
            }
        }
        times.len() == 6
    });
    assert!(
        times
            .windows(2)
            .all(|it| it[1] - it[0] >= Duration::from_millis(1))
    );
    let start = lab.fabric.time();
    controller.io[0].ok(RAM.read(0, 1));
    controller.admin.ok(keep_alive());
    let taken = lab.fabric.time() - start;
    assert!(
        taken < Duration::from_millis(6),
        "{taken:?}: it waited for the other six"
    );
}

/// Makes a request while the `crowd` sends ClientHellos faster than they are answered.
fn ask_in_a_flood(lab: &Lab, operator: &Client, crowd: &[&Client]) {
    let hello = crowd[0].open(PORT).unwrap().seal(b"");
    let (mut next, mut streams) = (crowd.iter().cycle(), Vec::new());
    let mut flood = |count| {
        for client in next.by_ref().take(count) {
            streams.push(pester(client, &hello));
            lab.turns(3);
        }
    };
    flood(40);
    let stream = operator.open(PORT).unwrap();
    stream.send(head("GET /api/v1/config", TOKEN, "").as_bytes());
    let mut reply = Vec::new();
    for _ in 0..10 {
        // It is far away, so many more come before each of its flights than there are sockets.
        flood(40);
        reply.extend(stream.receive());
        if stream.has_ended() {
            break;
        }
        stream.send(b"");
    }
    assert_eq!(Answer::parse(reply).code, 200);
}

#[test]
fn a_flood_of_handshakes_from_elsewhere_keeps_no_client_out() {
    let lab = managed();
    ask_in_a_flood(&lab, &Client::new(&lab, 50), &[&Client::new(&lab, 51)]);
}

#[test]
fn a_flood_from_its_own_address_or_from_many_does_not_keep_pollux_out() {
    let lab = managed();
    let operator = Client::with_token(&lab, 50, TOKEN);
    let crowd = Vec::from_iter((100..130).map(|number| Client::new(&lab, number)));
    ask_in_a_flood(&lab, &operator, &Vec::from_iter(&crowd));

    let stranger = Client {
        tcp: operator.tcp.clone(),
        config: operator.config.clone(),
        name: crowd[0].name.clone(),
    };
    lab.pass(seconds(10));
    ask_in_a_flood(&lab, &operator, &[&stranger]);
}

/// A CPU without RDRAND.
struct Predictable;

impl Platform for Predictable {
    fn free_memory(&self) -> u64 {
        64 << 20
    }

    fn set_aside(&self, _: usize) -> bool {
        true
    }

    fn log_line(&self, _: u64) -> Option<LogLine> {
        None
    }

    fn has_random_source(&self) -> bool {
        false
    }
}

#[test]
fn without_random_numbers_there_is_no_handshake_and_no_falling_back() {
    let lab = Setup::standard(3, MANAGEMENT).start();
    lab.control().use_platform(Predictable);
    lab.connect().io[0].ok(RAM.read(0, 1));
    assert!(console().contains("cannot speak HTTPS"));
    let client = Client::new(&lab, 50);
    assert_eq!(client.verify(), Err(AlertReceived(InternalError)));
    let answer = ask_plainly(&client, &head("GET /metrics", TOKEN, ""));
    assert!(answer.code == 400 && answer.body.contains("RDRAND"));
}

#[test]
fn without_random_numbers_tls_cannot_be_turned_on() {
    let lab = Setup::standard(3, &format!("{MANAGEMENT}{NO_TLS}")).start();
    lab.control().use_platform(Predictable);
    lab.turns(10);
    let answer = ask_plainly(&Client::new(&lab, 50), &put("?force", &standard()));
    assert!(answer.code == 422 && answer.body.contains("RDRAND"));
}
