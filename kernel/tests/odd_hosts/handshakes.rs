//! Connections that are malformed, or never finish.

use erdma::smoltcp::socket::tcp::State as Tcp;

use crate::bystander::Bystander;
use crate::harness::*;

const MOST_HANDSHAKES: usize = 1024;
const MOST_HANDSHAKES_PER_HOST: usize = 512;
const STEP_TIMEOUT: Duration = seconds(10);

/// The frame that asks for an admin queue: key, flags, revision, length, cookie, congestion control.
fn request() -> Vec<u8> {
    let header = b"MPA ID Req Frame\x00\x81\x00\x20\x00\x01\x00\x00\x00\x00\x00\x01";
    [&header[..], &QueueOptions::new(0, 32, 0).private_data].concat()
}

fn edited(offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut frame = request();
    frame[offset..][..bytes.len()].copy_from_slice(bytes);
    frame
}

/// Moves the clock in one step, as a turn with many sockets is dear.
fn skip(lab: &Lab, time: Duration) {
    lab.fabric.advance(time);
    lab.turns(30);
}

#[test]
fn a_malformed_request_loses_its_connection_at_once() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let before = lab.holdings();
    let client = TcpClient::new(&lab, 50);
    for frame in [
        b"GET / HTTP/1.1\r\nHost: appliance\r\n\r\n".to_vec(),
        pattern(1, 4000),
        edited(7, b"Rep"),
        edited(16, &[0x80]),
        edited(16, &[0x40]),
        edited(17, &[1]),
        edited(18, &[0x01, 0x01]),
        edited(18, &[0xff, 0xff]),
        edited(18, &[0, 31]),
    ] {
        let (stream, sent) = (client.connect(TARGET.port()).unwrap(), lab.fabric.time());
        stream.send(&frame);
        assert_eq!(stream.receive_to_end(), b"", "{frame:02x?}");
        assert!(lab.fabric.time() - sent < Duration::from_millis(50));
        assert_eq!(lab.holdings(), before);
    }
    bystander.assert_undisturbed(&lab);
}

#[test]
fn a_request_that_comes_byte_by_byte_is_judged_whole() {
    let lab = Lab::standard();
    let stream = TcpClient::new(&lab, 50).connect(TARGET.port()).unwrap();
    for byte in edited(28, &[1]) {
        assert!(stream.send(&[byte]));
        lab.turns(5);
    }
    let reply = stream.receive_to_end();
    assert_eq!((&reply[..16], reply[16]), (&b"MPA ID Rep Frame"[..], 0x20));
    assert_eq!(reply[28..], [0, 0, 2, 0], "an unknown record format");
}

#[test]
fn a_request_that_stops_at_any_byte_holds_nothing_and_is_dropped_in_time() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let before = lab.holdings();
    let client = TcpClient::new(&lab, 50);
    let streams = Vec::from_iter((0..request().len()).map(|length| {
        let stream = client.connect(TARGET.port()).unwrap();
        stream.send(&request()[..length]);
        stream
    }));
    skip(&lab, STEP_TIMEOUT - seconds(1));
    assert!(!streams.iter().any(TcpStream::has_ended));
    // A byte now and then wins no more time.
    streams[1].send(&request()[1..2]);
    assert_eq!(lab.holdings(), before);
    bystander.assert_undisturbed(&lab);
    skip(&lab, seconds(1));
    assert!(streams.iter().all(TcpStream::has_ended));
    skip(&lab, STEP_TIMEOUT);
    assert!(streams.iter().all(|it| it.state() == Tcp::Closed));
}

#[test]
fn handshakes_are_limited_for_each_host_and_in_all() {
    let lab = Lab::standard();
    let mut bystander = Bystander::new(&lab);
    let assert_refused = |client: &TcpClient<'_>| {
        let asked = lab.fabric.time();
        assert!(client.connect(TARGET.port()).is_none());
        assert!(lab.fabric.time() - asked < Duration::from_millis(50));
    };
    let mut streams = Vec::new();
    for number in (50..).take(MOST_HANDSHAKES / MOST_HANDSHAKES_PER_HOST) {
        lab.connect().io[0].ok(RAM.read(0, 1));
        lab.turns(50);
        let client = TcpClient::new(&lab, number);
        streams.push(client.connect(TARGET.port()).unwrap());
        streams.extend((1..MOST_HANDSHAKES_PER_HOST).map(|_| client.dial(TARGET.port())));
        lab.until(|| streams.iter().all(|it| it.state() == Tcp::Established));
        assert_refused(&client);
    }
    assert_refused(&TcpClient::new(&lab, 60));
    bystander.assert_undisturbed(&lab);

    skip(&lab, STEP_TIMEOUT);
    lab.connect().io[0].ok(RAM.read(0, 1));
}
