//! Two managers talking. The model checks that both describe each connection alike.

use crate::network::*;
use crate::rig::*;
use erdma::cm::{Event, MAX_PRIVATE_DATA, Manager, Options};
use erdma::{Access, Error, Fault, Payload, QpState, Request, Sge};
use erdma_model::{CommandFault, Commands};
use std::time::Duration;

const CLOSED: Error = Error::ConnectionClosed;
const SECOND: Duration = Duration::from_secs(1);

fn ping(from: &mut End, to: &mut End) {
    to.qp.post_receive(Sge::EMPTY, 0).unwrap();
    to.qp.ring();
    let send = Request::send_with_immediate(Payload::Gather(&[]), 77);
    from.qp.post_batch([send.signalled()]).unwrap();
    from.one();
    assert_eq!(to.one().immediate(), Some(77));
}

fn assert_forgotten(host: &mut Host) {
    assert_eq!(
        (host.manager.connections(), host.sockets.iter().count()),
        (0, 0)
    );
    assert_eq!((due(host), events(host)), (None, vec![]));
}

#[test]
fn private_data_crosses_and_a_disconnect_flushes_both_sides() {
    let fabric = Strict::new();
    let (mut server, mut client) = hosts(&fabric);
    for (asked, answered) in [(0, 0), (32, 1), (MAX_PRIVATE_DATA, MAX_PRIVATE_DATA)] {
        let (question, answer) = (noise(1, asked), noise(2, answered));
        let (mut served, mut asking) = (new_end(&mut server), new_end(&mut client));
        let ours = client
            .manager
            .connect(asking.qp.handle(), address(1, PORT), &question)
            .unwrap();
        run(&mut [&mut server, &mut client]);
        let Event::Request {
            id,
            local,
            peer,
            private_data,
            ..
        } = event(&mut server)
        else {
            panic!("no request");
        };
        assert_eq!(
            (local, peer.ip().octets()[3], private_data),
            (address(1, PORT), 2, question)
        );
        server
            .manager
            .accept(id, served.qp.handle(), &answer)
            .unwrap();
        run(&mut [&mut server, &mut client]);
        assert_eq!(acceptance(&mut server), (id, vec![]));
        assert_eq!(acceptance(&mut client), (ours, answer));
        run_for(100 * SECOND, &mut [&mut server, &mut client]);
        assert_eq!(due(&mut server), None);
        ping(&mut served, &mut asking);
        ping(&mut asking, &mut served);

        for end in [&mut served, &mut asking] {
            end.qp.post_receive(Sge::EMPTY, 5).unwrap();
            end.qp.ring();
        }
        client.manager.disconnect(ours);
        run(&mut [&mut server, &mut client]);
        assert_eq!(ending(&mut server), (id, CLOSED));
        for (host, end) in [(&mut server, &mut served), (&mut client, &mut asking)] {
            assert_eq!(end.statuses(), [(5, Err(Fault::Flushed))]);
            assert_forgotten(host);
        }
    }
}

#[test]
fn a_refused_qp_stays_idle_and_can_try_again() {
    let fabric = Strict::new();
    let (mut server, mut client) = hosts(&fabric);
    let end = new_end(&mut client);
    let qp = end.qp.handle();
    let too_long = client
        .manager
        .connect(qp, address(1, PORT), &[0; MAX_PRIVATE_DATA + 1]);
    assert!(matches!(too_long, Err(Error::TooLarge { .. })));

    let id = client.manager.connect(qp, address(1, PORT), &[]).unwrap();
    run(&mut [&mut server, &mut client]);
    let request = event(&mut server).id();
    server.manager.reject(request, b"busy").unwrap();
    assert_eq!(server.manager.reject(request, &[]), Err(Error::Gone));
    run(&mut [&mut server, &mut client]);
    let rejection = event(&mut client);
    assert_eq!(rejection.id(), id);
    assert!(matches!(rejection, Event::Rejected { private_data, .. } if private_data == b"busy"));

    server.manager.stop_listening(PORT);
    let timeout = Error::Timeout("the connection to be set up");
    for (peer, cause) in [(address(1, PORT), CLOSED), (address(9, PORT), timeout)] {
        let id = client.manager.connect(qp, peer, &[]).unwrap();
        run_for(11 * SECOND, &mut [&mut server, &mut client]);
        assert_eq!(ending(&mut client), (id, cause));
    }
    assert_eq!(qp.state(), QpState::Idle);
    [server, client].iter_mut().for_each(assert_forgotten);
}

#[test]
fn a_thousand_connections_open_at_once_on_two_ports() {
    let fabric = Strict::new();
    fabric.0.set_tick(Duration::from_micros(1));
    let (mut server, first) = hosts(&fabric);
    server.manager.listen(8009).unwrap();
    let mut clients = [first, host(&fabric, 3)];
    let mut asking = Vec::new();
    for index in 0..1000usize {
        let (client, peer) = (
            &mut clients[index % 2],
            address(1, [PORT, 8009][index / 500]),
        );
        let end = asking.push_mut(new_end(client));
        client
            .manager
            .connect(end.qp.handle(), peer, &index.to_le_bytes())
            .unwrap();
    }
    let [first, second] = &mut clients;
    run(&mut [&mut server, first, second]);
    let mut served = Vec::new();
    for event in events(&mut server) {
        let Event::Request {
            id, private_data, ..
        } = event
        else {
            panic!("{event:?}");
        };
        let end = new_end(&mut server);
        server.manager.accept(id, end.qp.handle(), &[]).unwrap();
        served.push((usize::from_le_bytes(private_data.try_into().unwrap()), end));
    }
    run(&mut [&mut server, first, second]);
    assert_eq!(
        (served.len(), events(first).len(), events(second).len()),
        (1000, 500, 500)
    );
    for (index, end) in &mut served {
        ping(&mut asking[*index], end);
    }
}

#[test]
fn requests_past_each_limit_are_refused_at_once() {
    let limits: [fn(&mut Options); 3] = [
        |options| options.max_connections = 3,
        |options| options.max_handshakes = 3,
        |options| options.max_handshakes_per_peer = 3,
    ];
    for limit in limits {
        let fabric = Strict::new();
        let (mut server, mut client) = hosts(&fabric);
        let mut options = Options::default();
        limit(&mut options);
        server.manager = Manager::new(options);
        server.manager.listen(PORT).unwrap();
        let ends: Vec<_> = (0..5).map(|_| new_end(&mut client)).collect();
        for end in &ends {
            client
                .manager
                .connect(end.qp.handle(), address(1, PORT), &[])
                .unwrap();
        }
        run(&mut [&mut server, &mut client]);
        assert_eq!(
            (events(&mut server).len(), events(&mut client).len()),
            (3, 2)
        );

        // Requests that nobody answers do not stay.
        run_for(11 * SECOND, &mut [&mut server, &mut client]);
        assert_eq!(
            (events(&mut server).len(), events(&mut client).len()),
            (3, 3)
        );
        assert_forgotten(&mut server);
    }
}

#[test]
fn a_rebooted_peer_that_reuses_its_port_gets_through() {
    let fabric = Strict::new();
    let (mut server, mut client) = hosts(&fabric);
    let [(_, old), _lost] = establish(&mut server, &mut client);
    client.device.machine().power_off();
    let mut rebooted = host(&fabric, 2);
    let [(_, mut served), (_, mut asking)] = establish(&mut server, &mut rebooted);
    assert_eq!(old.qp.handle().state(), QpState::Error);
    assert_eq!(server.manager.connections(), 1);
    ping(&mut asking, &mut served);
}

#[test]
fn set_up_survives_a_cable_that_is_pulled_at_any_step() {
    for outage in 0..12 {
        let fabric = Strict::new();
        let (mut server, mut client) = hosts(&fabric);
        let (mut served, mut asking) = (new_end(&mut server), new_end(&mut client));
        client
            .manager
            .connect(asking.qp.handle(), address(1, PORT), b"x")
            .unwrap();
        for step in 0..40 {
            server.card.set_link(step != outage);
            client.step();
            server.step();
            if let Some(Event::Request { id, .. }) = server.manager.next_event() {
                server
                    .manager
                    .accept(id, served.qp.handle(), b"yz")
                    .unwrap();
            }
            fabric.0.advance(SECOND / 4);
        }
        assert!(
            matches!(event(&mut client), Event::Established { .. }),
            "step {outage}"
        );
        ping(&mut asking, &mut served);
    }
}

#[test]
fn a_hand_over_that_the_adapter_refuses_ends_the_connection() {
    let fabric = Strict::new();
    let (mut server, mut client) = hosts(&fabric);
    let (served, asking) = (new_end(&mut server), new_end(&mut client));
    client
        .manager
        .connect(asking.qp.handle(), address(1, PORT), &[])
        .unwrap();
    run(&mut [&mut server, &mut client]);
    let id = event(&mut server).id();
    server
        .device
        .machine()
        .fail_commands(Commands::Nth(0), CommandFault::Refuse);
    server.manager.accept(id, served.qp.handle(), &[]).unwrap();
    run(&mut [&mut server, &mut client]);
    assert!(matches!(
        event(&mut server),
        Event::Disconnected {
            cause: Error::Refused { .. },
            ..
        }
    ));
    assert!(matches!(
        event(&mut client),
        Event::Disconnected { cause: CLOSED, .. }
    ));
}

#[test]
fn two_blocking_endpoints_exchange_a_message() {
    // The clock stands still, so no time-out depends on how the threads are scheduled.
    let fabric = Strict::new();
    fabric.0.set_tick(Duration::ZERO);
    let (mut server, mut client) = hosts(&fabric);
    let sender = std::thread::spawn(move || {
        let (mut qp, mut cq) = client.create_queues(4)?;
        let (id, welcome) = client.connect(&qp, address(1, PORT), b"knock")?;
        qp.post_batch([Request::send(Payload::Inline(b"hello")).signalled()])?;
        client.complete(&mut qp, &mut cq, SECOND)?;
        client.disconnect(id);
        Ok::<_, Error>(welcome)
    });
    let (mut qp, mut cq) = server.create_queues(4).unwrap();
    let (memory, region) = server.create_buffer(64, Access::LOCAL_WRITE).unwrap();
    (0..2).for_each(|token| qp.post_receive(region.sge(..).unwrap(), token).unwrap());
    qp.ring();
    let (_, knock) = server.accept(&qp, PORT, b"enter", SECOND).unwrap();
    let (token, completion) = server.complete(&mut qp, &mut cq, SECOND).unwrap();
    assert_eq!(
        (token, bytes(&memory, 0, completion.length() as usize)),
        (0, b"hello".into())
    );
    let end = server.complete(&mut qp, &mut cq, SECOND);
    assert_eq!(end, Err(Error::Work(Fault::Flushed)));
    assert_eq!(
        (knock, sender.join().unwrap()),
        (b"knock".into(), Ok(b"enter".into()))
    );
}
