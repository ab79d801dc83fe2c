//! A manager against a plain TCP socket, which shows the bytes on the wire.

use crate::network::*;
use crate::rig::*;
use erdma::Error;
use erdma::cm::Event;
use erdma::smoltcp::iface::SocketHandle;
use erdma::smoltcp::socket::tcp::{Socket, SocketBuffer};
use std::time::Duration;

const REQUEST: &[u8] = b"MPA ID Req Frame\x00\x81\x00\x02\x00\x00\x00\x00\x00\x00\x00\x03hi";

struct Rig {
    server: Host,
    client: Host,
    socket: SocketHandle,
    _fabric: Strict,
}

impl Rig {
    fn new() -> Self {
        let fabric = Strict::new();
        let (server, mut client) = hosts(&fabric);
        let buffer = || SocketBuffer::new(vec![0; 1024]);
        let mut socket = Socket::new(buffer(), buffer());
        socket
            .connect(client.interface.context(), address(1, PORT), 1000)
            .unwrap();
        let socket = client.sockets.add(socket);
        let mut rig = Self {
            server,
            client,
            socket,
            _fabric: fabric,
        };
        rig.run();
        rig
    }

    fn socket(&mut self) -> &mut Socket<'static> {
        self.client.sockets.get_mut(self.socket)
    }

    fn run(&mut self) {
        run(&mut [&mut self.server, &mut self.client]);
    }

    fn send(&mut self, bytes: &[u8]) {
        self.socket().send_slice(bytes).unwrap();
        self.run();
    }

    fn received(&mut self) -> Vec<u8> {
        self.run();
        self.socket().recv(|it| (it.len(), it.to_vec())).unwrap()
    }
}

#[test]
fn a_request_may_come_a_byte_at_a_time_and_the_reply_is_exact() {
    let mut rig = Rig::new();
    let asking = new_end(&mut rig.client);
    let mut request = REQUEST.to_vec();
    request[20..24].copy_from_slice(&asking.qp.handle().cookie().to_be_bytes());
    for byte in request.chunks(1) {
        assert_eq!(events(&mut rig.server), []);
        rig.send(byte);
    }
    let id = event(&mut rig.server).id();
    let end = new_end(&mut rig.server);
    rig.server
        .manager
        .accept(id, end.qp.handle(), b"abc")
        .unwrap();
    // The two sides' congestion controls differ, so the reply says CUBIC.
    let cookie = end.qp.handle().cookie().to_be_bytes();
    let reply = [
        &b"MPA ID Rep Frame\x00\x81\x00\x03"[..],
        &cookie,
        b"\x00\x00\x00\x01abc",
    ];
    assert_eq!(rig.received(), reply.concat());
    assert!(matches!(event(&mut rig.server), Event::Established { .. }));

    rig.send(b"!");
    let ended = event(&mut rig.server);
    assert!(matches!(
        ended,
        Event::Disconnected {
            cause: Error::Protocol(_),
            ..
        }
    ));
}

#[test]
fn a_reply_is_complete_only_after_the_peer_has_run_three_times() {
    let mut rig = Rig::new();
    rig.socket().set_ack_delay(None);
    rig.send(REQUEST);
    let id = event(&mut rig.server).id();
    rig.server.manager.reject(id, b"no").unwrap();
    for received in [27, 28, 29, 30] {
        run(&mut [&mut rig.server]);
        rig.client.step();
        assert_eq!(rig.socket().recv_queue(), received);
    }
}

#[test]
fn a_rejection_is_a_whole_reply_with_the_flag() {
    let mut rig = Rig::new();
    rig.send(REQUEST);
    let id = event(&mut rig.server).id();
    rig.server.manager.reject(id, b"no").unwrap();
    let reply = b"MPA ID Rep Frame\x20\x81\x00\x02\x00\x00\x00\x00\x00\x00\x00\x03no";
    assert_eq!(rig.received(), reply);
    assert!(!rig.socket().may_recv());
}

#[test]
fn a_malformed_request_is_closed_and_never_reported() {
    let changed = |offset: usize, byte| {
        let mut request = REQUEST.to_vec();
        request[offset] = byte;
        request
    };
    let cases = [
        ("another protocol", changed(0, b'G')),
        ("a reply", changed(9, b'p')),
        ("markers", changed(16, 0x80)),
        ("CRCs", changed(16, 0x40)),
        ("IETF iWARP", changed(17, 1)),
        ("too much private data", changed(18, 1)),
        ("a byte too many", changed(19, 1)),
    ];
    for (name, request) in cases {
        let mut rig = Rig::new();
        rig.send(&request);
        assert!(!rig.socket().may_recv(), "{name}");
        rig.socket().close();
        rig.run();
        assert_eq!(
            (events(&mut rig.server), rig.server.manager.connections()),
            (vec![], 0),
            "{name}"
        );
    }
}

#[test]
fn a_request_that_never_ends_times_out() {
    let mut rig = Rig::new();
    rig.send(&REQUEST[..20]);
    for (seconds, connections) in [(9, 1), (2, 0)] {
        run_for(
            Duration::from_secs(seconds),
            &mut [&mut rig.server, &mut rig.client],
        );
        assert_eq!(rig.server.manager.connections(), connections);
    }
    assert_eq!(
        (events(&mut rig.server), rig.socket().is_open()),
        (vec![], false)
    );
}
