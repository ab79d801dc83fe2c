//! Hosts that use TLS under another name, in odd records, or only to keep the appliance busy.

use base64ct::{Base64, Encoding};
use nvmf::tcp::Settings;
use nvmf::tcp::pdu::kind;
use nvmf::wire::{Command, Sgl};
use tls_psk::testing::{Client, records, split};
use tls_psk::{HEADER_SIZE, Session};
use zerocopy::IntoBytes;

use crate::harness::*;
use crate::streams::request_with;

const HOST: &str = "nqn.2026-12.example.pollux:host";
const TLS_PORT: u16 = 4422;
const KEY: [u8; 32] = [5; 32];
const CONNECT_INVALID_HOST: u16 = 0x184 | DO_NOT_RETRY;

fn start() -> Lab {
    let key = Base64::encode_string(&[&KEY[..], &crc32fast::hash(&KEY).to_le_bytes()].concat());
    let more = format!(
        "{BOTH_PORTS}[[port]]\ntransport = 'tcp'\nservice = {TLS_PORT}\ntls = true\n\
         [[host]]\nnqn = '{HOST}'\ntls_key = 'NVMeTLSkey-1:00:{key}:'\n"
    );
    Setup::standard(2, &more).start()
}

fn client(subsystem: &str) -> Client {
    use ring::hkdf::{HKDF_SHA256, Salt};
    let identity = format!("NVMe0R01 {HOST} {subsystem}");
    let info = [
        b"\0\x20\x12tls13 nvme-tls-psk",
        &[identity.len() as u8][..],
        identity.as_bytes(),
    ];
    let (secret, mut key) = (Salt::new(HKDF_SHA256, &[]).extract(&KEY), [0; 32]);
    (secret.expand(&info, HKDF_SHA256).unwrap().fill(&mut key)).unwrap();
    Client::new(identity.as_bytes(), &key)
}

fn shake_hands(stream: &TcpStream, subsystem: &str, fragment: usize) -> Session {
    let client = client(subsystem);
    assert!(stream.send(&records(&client.hello, fragment)));
    let answer = stream.receive_until(|bytes| split(bytes).0.len() == 2);
    let (session, finished) = client.finish(&answer, fragment);
    assert!(stream.send(&finished));
    session
}

/// The status of an admin queue's Connect, sent with its ICReq in records of `fragment` bytes.
fn connect(stream: &TcpStream, session: &mut Session, names: [&str; 2], fragment: usize) -> u16 {
    let options = ControllerOptions::new(TCP_TARGET, SUBSYSTEM);
    let mut data = [0; 1024];
    data[16..18].fill(0xff);
    data[256..][..names[1].len()].copy_from_slice(names[1].as_bytes());
    data[512..][..names[0].len()].copy_from_slice(names[0].as_bytes());
    let command = Command {
        sgl: Sgl::in_capsule(0, 1024),
        ..options.connect_command(0, 32, 0xffff).command
    };
    let header = Settings::default().header(kind::COMMAND, 0, command.as_bytes(), data.len());
    assert!(
        stream.send(&session.protect(&[&request_with(0), &header[..], &data].concat(), fragment))
    );
    let (mut records, _) = split(&stream.receive_until(|bytes| split(bytes).0.len() == 2));
    let lengths = Vec::from_iter(records.iter_mut().map(|it| session.open(it).unwrap()));
    assert_eq!(lengths, [128, 24]);
    records[1].number(HEADER_SIZE + 22, 2) as u16 >> 1
}

#[test]
fn a_handshake_opens_only_the_names_in_its_identity() {
    let lab = start();
    let (machine, idle) = (TcpClient::new(&lab, 50), lab.holdings());
    for (identity, names, fragment, expected) in [
        (SUBSYSTEM, [HOST, SUBSYSTEM], 1, SUCCESS),
        (SUBSYSTEM, [HOST, SUBSYSTEM], 9999, SUCCESS),
        (DISCOVERY, [HOST, DISCOVERY], 77, SUCCESS),
        (DISCOVERY, [HOST, SUBSYSTEM], 77, CONNECT_INVALID_HOST),
        (
            SUBSYSTEM,
            ["nqn.2026-12.example:other", SUBSYSTEM],
            77,
            CONNECT_INVALID_HOST,
        ),
    ] {
        let stream = machine.connect(TLS_PORT).unwrap();
        let mut session = shake_hands(&stream, identity, fragment);
        assert_eq!(connect(&stream, &mut session, names, fragment), expected);
        let is_logged = console().contains("its TLS identity has other names");
        assert_eq!(is_logged, expected != SUCCESS);
    }
    lab.assert_returns_to(idle);
}

#[test]
fn a_host_with_a_tls_key_gets_only_discovery_without_it() {
    let lab = start();
    for mut options in [lab.options(), lab.options_over_tcp(Settings::default())] {
        options.host = HOST.into();
        assert!(Controller::connect_admin(&lab.host(), options.clone()).is_err());
        assert!(console().contains("it has a tls_key"));
        (options.subsystem, options.io_queues) = (DISCOVERY.into(), 0);
        let log = (lab.connect_with(options).admin).data(Request::log(0x70, 0, 8 << 10));
        let entries = log[1024..].chunks(1024).filter(|it| it[2] == 2);
        let needs = entries.map(|it| (it.text(32, 32), it[3] & 3, it[768]));
        assert!(needs.eq([("4420", 0, 1), ("4421", 0, 0), ("4422", 1, 2)]));
    }
}

#[test]
fn a_changed_record_ends_its_connection_with_an_alert() {
    let lab = start();
    let stream = TcpClient::new(&lab, 50).connect(TLS_PORT).unwrap();
    let mut session = shake_hands(&stream, SUBSYSTEM, 99);
    assert_eq!(
        connect(&stream, &mut session, [HOST, SUBSYSTEM], 99),
        SUCCESS
    );
    let mut record = session.protect(&[4], 1);
    record[HEADER_SIZE] ^= 1;
    stream.send(&record);
    let alert = session.open(&mut stream.receive_to_end());
    assert_eq!(alert, Err(tls_psk::Error::Alert(20)));
    assert!(console().contains("a TLS record was changed"));
}

#[test]
fn a_crowd_of_hellos_does_not_hold_up_another_address() {
    let lab = start();
    let (crowd, machine) = (TcpClient::new(&lab, 50), TcpClient::new(&lab, 51));
    let streams = Vec::from_iter((0..60).map(|_| crowd.connect(TLS_PORT).unwrap()));
    let (own, replayed) = (machine.connect(TLS_PORT).unwrap(), client(SUBSYSTEM).hello);
    (streams.iter()).for_each(|it| assert!(it.send(&records(&replayed, 999))));
    shake_hands(&own, SUBSYSTEM, 999);
    let answered = streams.iter().filter(|it| !it.receive().is_empty());
    assert!(answered.count() < 15);
}

#[test]
fn a_host_at_the_wrong_kind_of_port_is_told_of_in_the_log() {
    let lab = start();
    let machine = TcpClient::new(&lab, 50);
    for (service, bytes, cure) in [
        (TLS_PORT, request_with(0), "connect with --tls"),
        (
            4421,
            records(&client(SUBSYSTEM).hello, 999),
            "connect without --tls",
        ),
        (4420, request_with(0), "connect with -t rdma"),
    ] {
        let stream = machine.connect(service).unwrap();
        stream.send(&bytes);
        stream.receive_to_end();
        assert!(console().contains(cure), "{cure}");
    }
}
