//! Endpoints on the fabric's switch.

use crate::rig::*;
use erdma::Error;
use erdma::cm::{ConnectionId, Endpoint, Event};
use erdma_model::{Function, Port};
use std::net::SocketAddrV4;
use std::time::Duration;

pub const PORT: u16 = 4420;

pub type Host = Endpoint<Function, Port>;

pub fn address(number: u8, port: u16) -> SocketAddrV4 {
    SocketAddrV4::new([192, 0, 2, number].into(), port)
}

pub fn host(fabric: &Strict, number: u8) -> Host {
    let (function, card) = (fabric.function(number), fabric.0.port(mac(number)));
    Endpoint::open(function, card, *address(number, 0).ip(), 24).unwrap()
}

/// A server, number 1, that listens, and a client, number 2.
pub fn hosts(fabric: &Strict) -> (Host, Host) {
    let mut server = host(fabric, 1);
    server.manager.listen(PORT).unwrap();
    (server, host(fabric, 2))
}

pub fn new_end(host: &mut Host) -> End {
    let (qp, cq) = host.create_queues(1).unwrap();
    End { qp, cq }
}

pub fn due(host: &mut Host) -> Option<Duration> {
    let now = host.device.machine().fabric().time();
    host.manager
        .poll_at(now, &mut host.interface, &host.sockets)
}

/// Runs for `span`, giving each host a turn only when it has a frame or asks for one.
pub fn run_for(span: Duration, hosts: &mut [&mut Host]) {
    let fabric = hosts[0].device.machine().fabric().clone();
    let end = fabric.time() + span;
    loop {
        let next = |host: &mut Host| match host.card.has_frame() || host.device.is_busy() {
            true => Duration::ZERO,
            false => due(host).unwrap_or(Duration::MAX),
        };
        let turns = hosts.iter_mut().map(|host| (next(host), host));
        let (when, host) = turns.min_by_key(|turn| turn.0).unwrap();
        fabric.advance(when.min(end).saturating_sub(fabric.time()));
        if when > end {
            return;
        }
        host.step();
    }
}

/// Runs until only timers are left.
pub fn run(hosts: &mut [&mut Host]) {
    run_for(Duration::from_millis(100), hosts);
}

pub fn events(host: &mut Host) -> Vec<Event> {
    std::iter::from_fn(|| host.manager.next_event()).collect()
}

#[track_caller]
pub fn event(host: &mut Host) -> Event {
    let [event] = events(host).try_into().unwrap();
    event
}

/// The only event, which must be `Established`.
#[track_caller]
pub fn acceptance(host: &mut Host) -> (ConnectionId, Vec<u8>) {
    match event(host) {
        Event::Established {
            id, private_data, ..
        } => (id, private_data),
        other => panic!("{other:?}"),
    }
}

/// The only event, which must be `Disconnected`.
#[track_caller]
pub fn ending(host: &mut Host) -> (ConnectionId, Error) {
    match event(host) {
        Event::Disconnected { id, cause, .. } => (id, cause),
        other => panic!("{other:?}"),
    }
}

/// Connects the two, and returns the server's side, then the client's.
pub fn establish(server: &mut Host, client: &mut Host) -> [(ConnectionId, End); 2] {
    let (served, asking) = (new_end(server), new_end(client));
    let dialled = client
        .manager
        .connect(asking.qp.handle(), address(1, PORT), &[]);
    run_for(Duration::from_secs(3), &mut [server, client]);
    let offered = events(server).last().unwrap().id();
    server
        .manager
        .accept(offered, served.qp.handle(), &[])
        .unwrap();
    run(&mut [server, client]);
    for host in [server, client] {
        assert!(matches!(event(host), Event::Established { .. }));
    }
    [(offered, served), (dialled.unwrap(), asking)]
}
