//! Connections that end in unusual ways, and what they may not hold on to.

use crate::network::*;
use crate::rig::*;
use erdma::cm::{Event, Manager, Options};
use erdma::smoltcp::socket::tcp::{Socket, SocketBuffer};
use erdma::{Error, QpState};

#[test]
fn a_peer_that_never_finishes_closing_uses_up_only_its_own_share() {
    let fabric = Strict::new();
    let (mut server, mut rude) = hosts(&fabric);
    let mut options = Options::default();
    (options.max_connections, options.max_handshakes_per_peer) = (4, 2);
    server.manager = Manager::new(options);
    server.manager.listen(PORT).unwrap();
    for port in 1000..1004 {
        let buffer = || SocketBuffer::new(vec![0; 64]);
        let mut socket = Socket::new(buffer(), buffer());
        socket
            .connect(rude.interface.context(), address(1, PORT), port)
            .unwrap();
        let socket = rude.sockets.add(socket);
        run(&mut [&mut server, &mut rude]);
        let sent = rude
            .sockets
            .get_mut::<Socket>(socket)
            .send_slice(&[b'?'; 28]);
        assert_eq!(sent.is_ok(), port < 1002);
        run(&mut [&mut server, &mut rude]);
    }
    assert_eq!(server.manager.connections(), 2);
    establish(&mut server, &mut host(&fabric, 3));
}

#[test]
fn a_qp_that_is_stopped_or_dropped_ends_its_connection() {
    let fabric = Strict::new();
    let (mut server, mut client) = hosts(&fabric);
    for dropped in [false, true] {
        let [(ours, served), (theirs, asking)] = establish(&mut server, &mut client);
        match dropped {
            true => drop(served),
            false => drop(served.qp.handle().stop(QpState::Closing)),
        }
        assert!(due(&mut server).is_some());
        run(&mut [&mut server, &mut client]);
        assert_eq!(ending(&mut server), (ours, Error::Gone));
        assert_eq!(ending(&mut client), (theirs, Error::ConnectionClosed));
        assert_eq!(asking.qp.handle().state(), QpState::Error);
        assert_eq!(server.manager.connections(), 0);
    }
}

#[test]
fn a_request_that_ends_before_it_is_taken_leaves_no_event() {
    let fabric = Strict::new();
    let (mut server, mut client) = hosts(&fabric);
    let end = new_end(&mut client);
    for leaves in [true, true, false] {
        let id = client
            .manager
            .connect(end.qp.handle(), address(1, PORT), &[leaves.into()]);
        run(&mut [&mut server, &mut client]);
        if leaves {
            client.manager.disconnect(id.unwrap());
            run(&mut [&mut server, &mut client]);
        }
    }
    let request = event(&mut server);
    assert!(matches!(request, Event::Request { private_data, .. } if private_data == [0]));
}

#[test]
fn a_qp_is_in_one_connection_at_a_time() {
    let fabric = Strict::new();
    let (mut server, mut client) = hosts(&fabric);
    let (served, asking) = (new_end(&mut server), new_end(&mut client));
    let dial = |host: &mut Host, end: &End, peer| {
        host.manager
            .connect(end.qp.handle(), address(peer, PORT), &[])
    };
    dial(&mut client, &asking, 1).unwrap();
    assert_eq!(dial(&mut client, &asking, 1), Err(Error::WrongState));
    run(&mut [&mut server, &mut client]);
    let request = event(&mut server).id();

    let elsewhere = dial(&mut server, &served, 9).unwrap();
    let accept = |host: &mut Host| host.manager.accept(request, served.qp.handle(), &[]);
    assert_eq!(accept(&mut server), Err(Error::WrongState));
    server.manager.disconnect(elsewhere);
    accept(&mut server).unwrap();
    run(&mut [&mut server, &mut client]);
    assert_eq!(acceptance(&mut client).1, b"");
}
