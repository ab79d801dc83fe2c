//! Ports that serve only some subsystems, and the one for discovery alone.

use std::net::SocketAddrV4;

use crate::ana::apply;
use crate::harness::*;

const OTHER: &str = "nqn.2026-12.example.pollux:other";

/// RDMA on 4420 serves both subsystems, and on 4422 only the other. TCP on 4421 serves `over_tcp`.
fn config(over_tcp: &str) -> String {
    format!(
        "{STANDARD}[[subsystem]]\nnqn = '{OTHER}'\nallow_any_host = true\n\
         {BOTH_PORTS}subsystems = ['{over_tcp}']\n\
         [[port]]\nservice = 4422\nsubsystems = ['{OTHER}']\n"
    )
}

fn options(service: u16, nqn: &str) -> ControllerOptions {
    let mut options = ControllerOptions::new(SocketAddrV4::new(*TARGET.ip(), service), nqn);
    options.tcp = (service % 2 == 1).then(Default::default);
    options.io_queues = u16::from(nqn != DISCOVERY);
    options
}

/// Each subsystem's entry, as its port number and name.
fn listing(lab: &Lab, service: u16) -> Vec<String> {
    let mut controller = lab.connect_with(options(service, DISCOVERY));
    let log = controller.admin.data(Request::log(0x70, 0, 16 << 10));
    let entries = log[1024..].chunks(1024).filter(|it| it[2] == 2);
    Vec::from_iter(entries.map(|it| format!("{} {}", it.text(32, 32), it.text(256, 256))))
}

#[test]
fn a_subsystem_is_listed_and_served_only_on_its_ports() {
    let lab = Setup::new(&config(SUBSYSTEM)).start();
    let served = [
        (4420, SUBSYSTEM),
        (4421, SUBSYSTEM),
        (4420, OTHER),
        (4422, OTHER),
    ];
    for service in [4420, 4421, 4422, 8009] {
        let expected = served.map(|(service, nqn)| format!("{service} {nqn}"));
        assert_eq!(listing(&lab, service), expected);
        for nqn in [SUBSYSTEM, OTHER] {
            let is_served = served.contains(&(service, nqn));
            let outcome = Controller::connect_admin(&lab.host(), options(service, nqn));
            assert_eq!(outcome.is_ok(), is_served, "{nqn} on {service}");
            assert_eq!(
                console().contains("this port does not serve it"),
                !is_served
            );
        }
    }

    // An I/O queue cannot come in by a port that its admin queue could not use.
    let mut controller = lab.connect_queues(2, 32);
    controller.io.pop();
    let (to, queue) = (
        options(4422, "").target,
        QueueOptions::new(2, 32, controller.id),
    );
    let joining = controller.options.connect_command(2, 32, controller.id);
    let status = Queue::open(&lab.host(), to, &queue)
        .unwrap()
        .status(joining);
    assert_eq!(status, 0x182 | DO_NOT_RETRY);
}

#[test]
fn taking_a_subsystem_off_a_port_ends_only_the_connections_to_it_there() {
    let lab = Setup::new(&config(SUBSYSTEM)).start();
    let (tcp, mut rdma) = (lab.connect_with(options(4421, SUBSYSTEM)), lab.connect());
    let mut watcher = lab.connect_with(options(8009, DISCOVERY));
    watcher.admin.ok(Request::set_feature(0x0b, 1 << 31));
    let notice = watcher.admin.submit(event_request()).unwrap();
    apply(&lab, &config(OTHER));
    assert_eq!(watcher.admin.wait(notice).unwrap().result(), 0x70_f002);
    lab.until(|| matches!(tcp.io[0].state(), State::Closed(_)));
    rdma.io[0].ok(RAM.read(0, 1));
    lab.connect_with(options(4421, OTHER));
}

#[test]
fn port_8009_comes_only_with_a_tcp_port_and_gives_way_to_the_file() {
    let lab = Lab::standard();
    assert!(TcpClient::new(&lab, 50).connect(8009).is_none());
    let own = "[[port]]\ntransport = 'tcp'\nservice = 8009\n";
    apply(&lab, &format!("{STANDARD}{own}"));
    lab.connect_with(options(8009, SUBSYSTEM)).io[0].ok(RAM.read(0, 1));
}

#[test]
fn rdma_and_tcp_share_a_number_only_in_roce_mode() {
    let file = format!("{STANDARD}[[port]]\n[[port]]\ntransport = 'tcp'\n");
    for is_roce in [false, true] {
        let lab = Setup {
            is_roce,
            ..Setup::new(&file)
        }
        .start();
        assert_eq!(console().contains("cannot share port 4420"), !is_roce);
        lab.connect().io[0].ok(RAM.read(0, 1));
        let mut options = lab.options();
        options.tcp = Some(Default::default());
        assert_eq!(Controller::connect(&lab.host(), options).is_ok(), is_roce);
        let config = lab.control().config().clone();
        assert_eq!(lab.control().check_change(&config, true).is_ok(), is_roce);
    }
}
