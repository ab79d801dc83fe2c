//! Connections in the compatibility mode of Alibaba's driver.

use crate::network::*;
use crate::rig::*;
use erdma::cm::{Compatibility, Event, Manager, Options};
use erdma::{Error, Fault, Path, Payload, QpOptions, QpState, Request, Sge};
use erdma_model::Rule;
use std::time::Duration;

fn gpu_host(fabric: &Strict, number: u8) -> Host {
    let mut host = host(fabric, number);
    (host.manager).enable_compatibility(Compatibility::AcceptAndConnect);
    host
}

fn dial(host: &mut Host, data: &[u8]) -> erdma::Result<End> {
    let end = new_end(host);
    (host.manager).connect(end.qp.handle(), address(1, PORT), data)?;
    Ok(end)
}

fn send(from: &mut End) {
    let request = Request::send(Payload::Inline(&[]));
    from.qp.post_batch([request.signalled()]).unwrap();
}

fn post_receive(end: &mut End) {
    end.qp.post_receive(Sge::EMPTY, 0).unwrap();
    end.qp.ring();
}

#[test]
fn a_server_takes_both_kinds_of_request_once_it_is_told_to() {
    let fabric = Strict::new();
    let (mut server, mut plain) = hosts(&fabric);
    let mut gpu = gpu_host(&fabric, 3);
    assert!(matches!(
        dial(&mut gpu, &[0; 57]),
        Err(Error::TooLarge { limit: 56, .. })
    ));
    let _unheard = dial(&mut gpu, &[]).unwrap();
    run_for(Duration::from_secs(11), &mut [&mut server, &mut gpu]);
    assert!(matches!(ending(&mut gpu).1, Error::Timeout(_)));

    server.manager.enable_compatibility(Compatibility::Accept);
    let pairs = [&mut plain, &mut gpu].map(|client| (establish(&mut server, client), client));
    for ([(id, mut served), (_, mut asking)], client) in pairs {
        post_receive(&mut served);
        send(&mut asking);
        _ = (served.one(), asking.one());
        server.manager.disconnect(id);
        run(&mut [&mut server, client]);
        assert_eq!(ending(client).1, Error::ConnectionClosed);
        assert_eq!(asking.qp.handle().state(), QpState::Error);
    }
    assert_eq!(gpu.manager.connections(), 0);
}

#[test]
fn both_kinds_count_against_the_same_limits() {
    for is_gpu_first in [false, true] {
        let fabric = Strict::new();
        let (mut server, mut first) = hosts(&fabric);
        let mut second = gpu_host(&fabric, 3);
        if is_gpu_first {
            std::mem::swap(&mut first, &mut second);
        }
        let mut options = Options::default();
        options.max_handshakes = 1;
        server.manager = Manager::new(options);
        server.manager.enable_compatibility(Compatibility::Accept);
        server.manager.listen(PORT).unwrap();
        let _ends = [&mut first, &mut second].map(|client| {
            let end = dial(client, &[]).unwrap();
            run_for(Duration::from_secs(2), &mut [&mut server, client]);
            end
        });
        assert!(matches!(event(&mut server), Event::Request { .. }));
        assert_eq!(ending(&mut second).1, Error::ConnectionClosed);
    }
}

#[test]
fn the_model_pairs_qps_by_number_only_with_the_ports_that_those_call_for() {
    let fabric = Strict::new();
    let (mut low, mut high) = fabric.pair();
    let [mut first, mut second] = [&mut low, &mut high].map(|it| it.end(QpOptions::new(4, 1)));
    let (qpn, owner) = (first.qp.number(), second.qp.number());
    let ends = [address(1, 30608), address(2, owner as u16)];
    let path = |[local, peer]: [std::net::SocketAddrV4; 2], peer_qpn| {
        let mut path = Path::new(local, peer, peer_qpn);
        [path.send_next, path.receive_next] =
            [local, peer].map(|end| 4 * u32::from(end.port().swap_bytes()));
        path
    };
    let wrong = path([address(1, qpn as u16), address(2, 30608)], owner);
    assert!(low.device.wait(first.qp.handle().connect(&wrong)).is_err());
    let [violation] = &fabric.0.take_violations()[..] else {
        panic!("one rule was broken");
    };
    assert_eq!(violation.rule, Rule::Connection);

    let connected = first.qp.handle().connect(&path(ends, owner));
    low.device.wait(connected).unwrap();
    post_receive(&mut second);
    send(&mut first);
    assert_eq!(first.statuses(), [], "it waits for the other end");
    let connected = second.qp.handle().connect(&path([ends[1], ends[0]], qpn));
    high.device.wait(connected).unwrap();
    _ = (first.one(), second.one());

    drop(second);
    high.settle();
    send(&mut first);
    assert_eq!(first.statuses(), [(0, Err(Fault::RetriesExceeded))]);
}
