//! Starting to serve: memory, the link and the address.

use std::net::{Ipv4Addr, SocketAddrV4};

use crate::harness::*;

#[test]
fn too_little_memory_is_refused_with_the_cure() {
    for memory in [1 << 20, 8 << 20] {
        let error = Setup {
            memory,
            ..Setup::new(STANDARD)
        }
        .try_start()
        .err()
        .unwrap();
        assert!(
            error
                .to_string()
                .starts_with("too little memory: give the machine"),
            "{error}"
        );
    }
}

#[test]
fn serving_starts_when_a_late_link_comes_up() {
    let lab = Setup {
        link_is_up: false,
        ..Setup::new(STANDARD)
    }
    .start();
    lab.pass(seconds(60));
    let waiting = console();
    assert!(waiting.contains("waiting for the network link") && !waiting.contains("serving"));

    lab.plug_in();
    lab.pass(seconds(1));
    assert!(console().contains("serving on 192.0.2.10:4420"));
    lab.connect().io[0].ok(RAM.read(0, 1));
}

#[test]
fn a_late_dhcp_server_is_found_and_its_lease_renewed() {
    let lab = Setup {
        address: "dhcp",
        ..Setup::new(STANDARD)
    }
    .start();
    lab.pass(seconds(60));
    assert!(console().contains("waiting for an address from a DHCP server"));

    let mut server = DhcpServer::new(&lab, *TARGET.ip());
    server.serve(&lab, seconds(5));
    let mut controller = lab.connect();
    console();
    server.serve(&lab, seconds(60));
    assert!(server.leases_granted > 3);
    assert_eq!(console(), "");
    controller.io[0].ok(RAM.read(0, 1));
}

#[test]
fn a_new_address_is_served_and_discovered() {
    let lab = Setup {
        address: "dhcp",
        ..Setup::new(STANDARD)
    }
    .start();
    let idle = lab.holdings();
    let mut server = DhcpServer::new(&lab, *TARGET.ip());
    let mut generations = Vec::new();
    let mut controllers = Vec::new();
    for address in [*TARGET.ip(), Ipv4Addr::new(192, 0, 2, 77)] {
        server.offer = address;
        server.serve(&lab, seconds(25));
        let mut discovery = lab.connect_with(ControllerOptions::new(
            SocketAddrV4::new(address, 4420),
            DISCOVERY,
        ));
        let log = discovery.admin.data(Request::log(0x70, 0, 2048));
        assert_eq!(log.text(1024 + 512, 256), address.to_string());
        generations.push(log.number(0, 8));
        controllers.push(discovery);
    }
    assert!(generations[1] > generations[0]);
    controllers.pop();
    server.serve(&lab, seconds(15));
    assert_eq!(
        lab.holdings(),
        idle,
        "the connection to the old address is gone too"
    );
}

#[test]
fn only_the_configured_ports_listen() {
    let lab = Setup::standard(2, "[[port]]\nservice = 5000\n[[port]]\nservice = 5001").start();
    for (port, listens) in [(5000, true), (5001, true), (4420, false)] {
        let options = ControllerOptions::new(SocketAddrV4::new(*TARGET.ip(), port), SUBSYSTEM);
        assert_eq!(
            Controller::connect(&lab.host(), options).is_ok(),
            listens,
            "{port}"
        );
    }
}
