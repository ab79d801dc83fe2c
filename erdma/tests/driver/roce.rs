//! The verbs of RoCEv2 mode, without a connection manager.

use crate::rig::*;
use erdma::{
    Access, Address, Error, Fault, Mode, Payload, QpOptions, QpState, Recipient, Request, Sge,
};
use std::net::{IpAddr, Ipv6Addr};

const QKEY: u32 = 0x1234;
const PSN: u32 = 0xff_fffe;

fn ip(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

fn address(number: u8) -> Address {
    Address::new(0, ip(number), mac(number))
}

fn nodes(fabric: &Strict) -> [Node; 2] {
    [1, 2].map(|number| {
        let mut node = fabric.node(number);
        assert_eq!(node.device.info().mode, Mode::RoceV2);
        node.run(|device, _| device.set_gid(0, Some(ip(number))))
            .unwrap();
        node
    })
}

fn join(node: &mut Node, end: &End, (peer, theirs): (u8, &End), psn: u32) {
    let qp = end.qp.handle();
    (node
        .device
        .wait(qp.start_receiving(&address(peer), theirs.qp.number(), psn)))
    .unwrap();
    node.device.wait(qp.start_sending(PSN)).unwrap();
}

fn joined(a: &mut Node, b: &mut Node) -> (End, End) {
    let (ours, theirs) = (a.end(QpOptions::new(16, 8)), b.end(QpOptions::new(16, 8)));
    join(a, &ours, (2, &theirs), PSN);
    join(b, &theirs, (1, &ours), PSN);
    (ours, theirs)
}

fn ping(from: &mut End, to: &mut End, token: u32) {
    to.qp.post_receive(Sge::EMPTY, token).unwrap();
    to.qp.ring();
    let request = Request::send(Payload::Inline(&[])).token(token);
    from.qp.post_batch([request.signalled()]).unwrap();
}

#[test]
fn a_qp_goes_through_its_states_and_the_adapter_agrees() {
    let fabric = Strict::roce();
    let [mut a, mut b] = nodes(&fabric);
    let idle = a.end(QpOptions::new(4, 4));
    let qp = idle.qp.handle();
    assert_eq!(a.device.wait(qp.query()).unwrap().state, QpState::Idle);
    for early in [qp.start_sending(0), qp.pause(), qp.resume()] {
        assert_eq!(a.device.wait(early), Err(Error::WrongState));
    }

    let (mut ours, mut theirs) = joined(&mut a, &mut b);
    let qp = ours.qp.handle().clone();
    a.device.wait(qp.pause()).unwrap();
    assert_eq!(a.device.wait(qp.query()).unwrap().state, QpState::Paused);
    (0..3).for_each(|token| ping(&mut ours, &mut theirs, token));
    assert_eq!(theirs.statuses(), []);
    a.device.wait(qp.resume()).unwrap();
    assert_eq!(theirs.statuses(), [(0, Ok(())), (1, Ok(())), (2, Ok(()))]);
    let status = a.device.wait(qp.query()).unwrap();
    assert_eq!((status.send_psn, status.receive_psn), (1, PSN));

    a.function.break_qp(qp.number());
    assert_eq!(a.device.wait(qp.query()).unwrap().state, QpState::Error);
}

#[test]
fn a_qp_that_expects_another_packet_or_peer_is_not_reached() {
    for (named, psn) in [(1, PSN - 1), (3, PSN)] {
        let fabric = Strict::roce();
        let [mut a, mut b] = nodes(&fabric);
        let (mut ours, mut theirs) = (a.end(QpOptions::new(4, 4)), b.end(QpOptions::new(4, 4)));
        join(&mut a, &ours, (2, &theirs), PSN);
        join(&mut b, &theirs, (named, &ours), psn);
        ping(&mut ours, &mut theirs, 7);
        assert_eq!(ours.statuses(), [(7, Err(Fault::RetriesExceeded))]);
        assert_eq!(theirs.statuses(), []);
    }
}

#[test]
fn a_reset_removes_the_qp_s_completions_and_no_others_wherever_the_cq_stands() {
    let mut rng = fastrand::Rng::with_seed(1);
    let fabric = Strict::roce();
    let [mut a, _] = nodes(&fabric);
    let handle = a
        .run(|device, pd| device.create_address_handle(pd, &address(9)))
        .unwrap();
    let mut cq = a.cq(64);
    let options = || QpOptions::new(16, 4).datagram(QKEY);
    let [mut kept, mut reset] = [(); 2].map(|()| a.qp(&cq, options()).unwrap());
    let send = Request::send_to(Payload::Inline(&[]), Recipient::new(&handle, 5, QKEY)).signalled();
    for _ in 0..100 {
        let mut expected = Vec::new();
        for token in 0..rng.u32(..16) {
            let is_kept = rng.bool();
            let qp = if is_kept { &mut kept } else { &mut reset };
            qp.post_batch([send.token(token)]).unwrap();
            expected.extend(is_kept.then_some(token));
        }
        reset.post_receive(Sge::EMPTY, 0).unwrap();
        reset.ring();
        if rng.bool() {
            drop(reset.handle().stop(QpState::Error));
        }
        let emptied = a.device.wait(reset.reset()).unwrap();
        reset = a.device.wait(emptied.restart(&mut cq, None)).unwrap();
        assert_eq!((reset.send_room(), reset.receive_room()), (16, 4));
        let left = std::iter::from_fn(|| cq.poll()).map(|it| kept.complete(&it).unwrap());
        assert_eq!(left.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_reset_qp_serves_another_connection() {
    let fabric = Strict::roce();
    let [mut a, mut b] = nodes(&fabric);
    let (mut ours, mut theirs) = joined(&mut a, &mut b);
    ping(&mut ours, &mut theirs, 1);
    let emptied = a.device.wait(ours.qp.reset()).unwrap();
    ours.qp = a.device.wait(emptied.restart(&mut ours.cq, None)).unwrap();
    let mut next = b.end(QpOptions::new(4, 4));
    join(&mut a, &ours, (2, &next), PSN);
    join(&mut b, &next, (1, &ours), PSN);
    ping(&mut ours, &mut next, 2);
    assert_eq!([ours.statuses(), next.statuses()], [[(2, Ok(()))]; 2]);

    let emptied = a.device.wait(ours.qp.reset()).unwrap();
    let mut other = a.cq(4);
    let outcome = a.device.wait(emptied.restart(&mut other, None));
    assert!(matches!(outcome, Err(Error::Invalid(_))));
}

#[test]
fn a_datagram_arrives_behind_its_ip_header_or_is_dropped() {
    let fabric = Strict::roce();
    let [mut a, mut b] = nodes(&fabric);
    let before = a.census();
    let ipv6 = |number| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number);
    for (node, number) in [(&mut a, 1), (&mut b, 2)] {
        node.run(|device, _| device.set_gid(1, Some(ipv6(number).into())))
            .unwrap();
    }
    let mut ours = a.end(QpOptions::new(16, 4).datagram(0));
    let mut theirs = b.end(QpOptions::new(4, 4).general_services(QKEY));
    assert_eq!((ours.qp.number(), theirs.qp.number()), (2, 1));
    let (memory, region) = b.buffer(100, Access::LOCAL_WRITE);
    for (to, sender_at, sender) in [
        (address(2), 32, &[192, 0, 2, 1][..]),
        (
            Address::new(1, ipv6(2).into(), mac(2)),
            8,
            &ipv6(1).octets(),
        ),
    ] {
        let handle = a
            .run(|device, pd| device.create_address_handle(pd, &to))
            .unwrap();
        let mut send = |qp, qkey| {
            let request =
                Request::send_to(Payload::Inline(b"hello"), Recipient::new(&handle, qp, qkey));
            ours.qp.post_batch([request.signalled()]).unwrap();
            ours.one();
        };
        send(1, QKEY);
        theirs.qp.post_receive(region.sge(..).unwrap(), 0).unwrap();
        theirs.qp.ring();
        send(1, QKEY + 1);
        send(2, QKEY);
        assert_eq!(theirs.statuses(), []);
        send(1, QKEY);
        let (completion, from) = theirs.cq.poll_datagram().unwrap();
        theirs.qp.complete(&completion).unwrap();
        assert_eq!((completion.length(), from.qp_number), (45, 2));
        assert_eq!(from.is_ipv6, to.ip.is_ipv6());
        assert_eq!(bytes(&memory, sender_at, sender.len()), sender);
        assert_eq!(bytes(&memory, 40, 5), b"hello");
    }
    drop(ours);
    a.settle();
    assert_eq!(a.census(), before);
}

#[test]
fn each_mode_refuses_what_belongs_to_the_other() {
    let is_unsupported = |error| matches!(error, Some(Error::Unsupported(_)));
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let End { qp, cq } = node.end(QpOptions::new(4, 4));
    assert!(is_unsupported(
        node.run(|device, _| device.set_gid(0, None)).err()
    ));
    assert!(is_unsupported(
        node.qp(&cq, QpOptions::new(4, 4).datagram(0)).err()
    ));
    assert!(is_unsupported(node.device.wait(qp.handle().query()).err()));
    assert!(is_unsupported(node.device.wait(qp.reset()).err()));

    let fabric = Strict::roce();
    let mut node = fabric.node(1);
    let (end, socket) = (
        node.end(QpOptions::new(4, 4)),
        "192.0.2.1:1".parse().unwrap(),
    );
    let connecting = end
        .qp
        .handle()
        .connect(&erdma::Path::new(socket, socket, 0));
    assert!(is_unsupported(node.device.wait(connecting).err()));
}

#[test]
fn a_request_for_the_other_kind_of_qp_or_another_device_never_reaches_the_adapter() {
    let fabric = Strict::roce();
    let [mut a, mut b] = nodes(&fabric);
    let (mut reliable, _far) = joined(&mut a, &mut b);
    let mut datagram = a.end(QpOptions::new(16, 4).datagram(QKEY));
    let [own, foreign] = [&mut a, &mut b].map(|node| {
        node.run(|device, pd| device.create_address_handle(pd, &address(9)))
            .unwrap()
    });
    let (_memory, region) = a.buffer(64, ALL);
    // With two SGEs both kinds take two WQEBBs, so the adapter could not tell by the size.
    let sges = [region.sge(..).unwrap(); 2];
    let send_to = |handle| Request::send_to(&sges, Recipient::new(handle, 5, QKEY));
    let before = a.function.counters();
    for outcome in [
        reliable.qp.post_batch([send_to(&own)]),
        datagram.qp.post_batch([Request::send(&sges)]),
        datagram.qp.post_batch([send_to(&foreign)]),
    ] {
        assert!(matches!(outcome.unwrap_err().error, Error::Invalid(_)));
    }
    assert_eq!(a.function.counters(), before);
    datagram.qp.post_batch([send_to(&own).signalled()]).unwrap();
    datagram.one();
}
