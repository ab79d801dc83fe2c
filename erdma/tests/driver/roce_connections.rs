//! The connection manager in RoCEv2 mode, on a link that loses and repeats its messages.

use crate::network::*;
use crate::rig::*;
use erdma::cm::Event;
use erdma::smoltcp::wire::IpCidr;
use erdma::{Address, Error, Payload, QpOptions, QpState, Recipient, Request, Sge};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

fn padded(data: &[u8], length: usize) -> Vec<u8> {
    [data, &vec![0; length - data.len()]].concat()
}

fn dial(client: &mut Host, end: &End, port: u16) -> erdma::cm::ConnectionId {
    (client
        .manager
        .connect(end.qp.handle(), address(1, port), b"hello"))
    .unwrap()
}

#[track_caller]
fn assert_carries(from: &mut End, to: &mut End) {
    to.qp.post_receive(Sge::EMPTY, 0).unwrap();
    to.qp.ring();
    from.qp
        .post_batch([Request::send(Payload::Inline(&[])).signalled()])
        .unwrap();
    from.one();
    to.one();
}

#[test]
fn a_connection_is_made_and_ended_once_whatever_is_lost_or_repeated() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let fabric = Strict::roce();
        let (mut server, mut client) = hosts(&fabric);
        for host in [&server, &client] {
            let mut copies = [0, 0, 1, 1, 2, 3];
            rng.shuffle(&mut copies);
            host.device.machine().copy_datagrams(copies);
        }
        let (mut served, mut asking) = (new_end(&mut server), new_end(&mut client));
        let dialled = dial(&mut client, &asking, PORT);
        run_for(3 * SECOND, &mut [&mut server, &mut client]);
        let Event::Request {
            id,
            local,
            peer,
            private_data,
            ..
        } = event(&mut server)
        else {
            panic!("seed {seed}");
        };
        assert_eq!((local, peer.ip()), (address(1, PORT), address(2, 0).ip()));
        assert_eq!(private_data, padded(b"hello", 56));
        server
            .manager
            .accept(id, served.qp.handle(), b"welcome")
            .unwrap();
        run_for(6 * SECOND, &mut [&mut server, &mut client]);
        assert_eq!(acceptance(&mut client), (dialled, padded(b"welcome", 196)));
        assert_eq!(acceptance(&mut server), (id, vec![]));
        assert_carries(&mut asking, &mut served);
        assert_carries(&mut served, &mut asking);

        let mut sides = [(&mut server, id), (&mut client, dialled)];
        rng.shuffle(&mut sides);
        let [(leaver, left), (other, ended)] = sides;
        leaver.manager.disconnect(left);
        run_for(6 * SECOND, &mut [leaver, other]);
        assert_eq!(ending(other), (ended, Error::ConnectionClosed));
        for (host, end) in [(&mut server, &served), (&mut client, &asking)] {
            assert_eq!(
                (events(host), end.qp.handle().state()),
                (vec![], QpState::Error)
            );
            assert_eq!(
                (host.manager.connections(), due(host)),
                (0, None),
                "seed {seed}"
            );
            assert_eq!(host.device.machine().objects().address_handles, 0);
        }
    }
}

#[test]
fn a_refusal_leaves_the_qp_idle_for_another_try() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    let asking = new_end(&mut client);
    let too_much = client
        .manager
        .connect(asking.qp.handle(), address(1, PORT), &[0; 57]);
    assert!(matches!(too_much, Err(Error::TooLarge { limit: 56, .. })));

    let dialled = dial(&mut client, &asking, PORT + 1);
    run(&mut [&mut server, &mut client]);
    assert_eq!(ending(&mut client), (dialled, Error::ConnectionClosed));

    dial(&mut client, &asking, PORT);
    run(&mut [&mut server, &mut client]);
    let id = event(&mut server).id();
    assert!(matches!(
        server.manager.reject(id, &[0; 149]),
        Err(Error::TooLarge { .. })
    ));
    server.manager.reject(id, b"who?").unwrap();
    run(&mut [&mut server, &mut client]);
    let Event::Rejected { private_data, .. } = event(&mut client) else {
        panic!();
    };
    assert_eq!(private_data, padded(b"who?", 148));

    let withdrawn = dial(&mut client, &asking, PORT);
    run(&mut [&mut server, &mut client]);
    let id = event(&mut server).id();
    client.manager.disconnect(withdrawn);
    run(&mut [&mut server, &mut client]);
    assert_eq!(ending(&mut server), (id, Error::ConnectionClosed));

    dial(&mut client, &asking, PORT);
    run_for(11 * SECOND, &mut [&mut client]);
    assert!(matches!(ending(&mut client).1, Error::Timeout(_)));
    assert_eq!(asking.qp.handle().state(), QpState::Idle);
}

#[test]
fn requests_past_a_limit_are_refused_at_once() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    let ends = Vec::from_iter((0..513).map(|_| new_end(&mut client)));
    for batch in ends.chunks(64) {
        batch
            .iter()
            .for_each(|end| _ = dial(&mut client, end, PORT));
        run_for(SECOND / 100, &mut [&mut server, &mut client]);
    }
    assert_eq!(events(&mut server).len(), 512);
    assert_eq!(ending(&mut client).1, Error::ConnectionClosed);
}

#[test]
fn a_restarted_peer_s_new_request_ends_the_connection_that_it_forgot() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    let [(old, _served), (_, _asking)] = establish(&mut server, &mut client);
    client.device.machine().power_off();
    client.card.set_link(false);

    let mut client = host(&fabric, 2);
    let asking = new_end(&mut client);
    dial(&mut client, &asking, PORT);
    run(&mut [&mut server, &mut client]);
    let [Event::Disconnected { id, .. }, Event::Request { .. }] = events(&mut server)[..] else {
        panic!();
    };
    assert_eq!(id, old);
}

#[test]
fn a_datagram_past_the_mtu_stops_the_manager_s_qp_only_for_a_moment() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    let [(_, mut served), (_, mut asking)] = establish(&mut server, &mut client);
    let mut stranger = fabric.node(3);
    stranger
        .run(|device, _| device.set_gid(0, Some([192, 0, 2, 3].into())))
        .unwrap();
    let to = Address::new(0, [192, 0, 2, 1].into(), mac(1));
    let handle = stranger
        .run(|device, pd| device.create_address_handle(pd, &to))
        .unwrap();
    let mut end = stranger.end(QpOptions::new(4, 1).datagram(0));
    let (_memory, region) = stranger.buffer(2000, ALL);
    stranger.run(|device, _| device.set_mtu(9000)).unwrap();
    let bytes = region.sge(..).unwrap();
    let request = Request::send_to(&bytes, Recipient::new(&handle, 1, 0x8001_0000));
    end.qp.post_batch([request]).unwrap();
    assert!(server.manager.has_messages());

    establish(&mut server, &mut client);
    assert_eq!(server.manager.failure(), None);
    assert_carries(&mut asking, &mut served);
}

#[test]
fn the_gid_table_follows_the_interface_s_address() {
    let fabric = Strict::roce();
    let (mut server, mut client) = (host(&fabric, 7), host(&fabric, 2));
    server.manager.listen(PORT).unwrap();
    run(&mut [&mut server]);
    let moved = IpCidr::new((*address(1, 0).ip()).into(), 24);
    server
        .interface
        .update_ip_addrs(|addresses| addresses[0] = moved);
    let [(_, mut served), (_, mut asking)] = establish(&mut server, &mut client);
    assert_carries(&mut asking, &mut served);
}

#[test]
fn leaving_a_dead_peer_ends_though_another_connection_to_it_stays() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    let [first, _second] = [(); 2].map(|()| establish(&mut server, &mut client));
    server.card.set_link(false);
    client.disconnect(first[1].0);
    assert_eq!(client.manager.connections(), 1);
    run_for(2 * SECOND, &mut [&mut client]);
    assert_eq!(due(&mut client), None);
}

#[test]
fn a_second_manager_can_follow_the_first_on_an_open_device() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    run(&mut [&mut server]);
    server.manager = Default::default();
    run(&mut [&mut server]);
    server.manager.attach(&mut server.device).unwrap();
    server.manager.listen(PORT).unwrap();
    establish(&mut server, &mut client);
}

/// Linux reads it so. Two managers would agree with each other either way round.
#[test]
fn the_sequence_number_in_a_request_is_the_one_that_its_sender_expects() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    server.manager = Default::default();
    run(&mut [&mut server]);
    let (_, mut cq) = server.create_queues(1).unwrap();
    let (memory, region) = server.create_buffer(296, ALL).unwrap();
    let device = &mut server.device;
    device
        .wait(device.set_gid(0, Some([192, 0, 2, 1].into())))
        .unwrap();
    let options = QpOptions::new(4, 1).general_services(0x8001_0000);
    device.step();
    let mut qp = device
        .wait(device.create_qp(&server.pd, cq.handle(), options))
        .unwrap();
    qp.post_receive(region.sge(..).unwrap(), 0).unwrap();
    qp.ring();
    let asking = new_end(&mut client);
    dial(&mut client, &asking, PORT);
    run(&mut [&mut server, &mut client]);
    qp.complete(&cq.poll().unwrap()).unwrap();

    let request = bytes(&memory, 40, 256);
    let mut reply = [&request[..24], &[0; 232]].concat();
    reply[17] = 0x13;
    reply[28..32].copy_from_slice(&request[24..28]);
    reply[44..47].copy_from_slice(&[1, 2, 3]);
    let (mut memory, region) = server.create_buffer(256, ALL).unwrap();
    memory.write(0, &reply).unwrap();
    let to = Address::new(0, [192, 0, 2, 2].into(), mac(2));
    let device = &mut server.device;
    let handle = device
        .wait(device.create_address_handle(&server.pd, &to))
        .unwrap();
    let recipient = Recipient::new(&handle, 1, 0x8001_0000);
    qp.post_batch([Request::send_to(&region.sge(..).unwrap(), recipient)])
        .unwrap();
    run(&mut [&mut server, &mut client]);
    let status = client.device.wait(asking.qp.handle().query()).unwrap();
    assert_eq!(status.send_psn, 0x01_0203);
    assert_eq!(status.receive_psn.to_be_bytes()[1..], request[68..71]);
}
