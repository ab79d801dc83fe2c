//! Queries, the command queue, events, interrupts and doorbells.

use crate::rig::*;
use erdma::abi::completion::AsyncType;
use erdma::{
    CqOptions, Device, DeviceOptions, Error, Event, MAX_SEND_WQEBBS, Notify, Payload, QpErrorKind,
    QpOptions, Request, Sge,
};

fn exchange(sender: &mut End, receiver: &mut End, request: Request) {
    receiver.qp.post_receive(Sge::EMPTY, 0).unwrap();
    receiver.qp.ring();
    sender.qp.post_batch([request.signalled()]).unwrap();
    sender.one();
}

fn empty() -> Request<'static> {
    Request::send(Payload::Gather(&[]))
}

#[test]
fn qp_numbers_go_round_from_the_first_and_then_leave_out_1() {
    let fabric = Strict::new();
    for (number, (first, expected)) in (1..).zip([
        (1, [1, 2, 3]),
        (2, [2, 3, 4]),
        (8190, [8190, 8191, 2]),
        (8193, [3, 4, 5]),
    ]) {
        let mut options = DeviceOptions::default();
        options.first_qp_number = first;
        let mut node = Node::open(fabric.function(number), options);
        let numbers = [(); 3].map(|()| node.end(QpOptions::new(4, 4)).qp.number());
        assert_eq!(numbers, expected);
    }
}

#[test]
fn queries_describe_the_adapter() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let info = a.device.info();
    assert_eq!(
        (info.mac, info.max_qps, info.max_cqs),
        (mac(1), 8191, 16_383)
    );
    assert_eq!((info.max_receives, info.max_cq_entries), (8192, 65_536));
    assert_eq!(info.firmware_version >> 8 & 0xffff, 2);

    assert_eq!(a.device.mtu(), None);
    a.run(|device, _| device.set_mtu(9000)).unwrap();
    assert!(matches!(
        a.run(|device, _| device.set_mtu(1)),
        Err(Error::Invalid(_))
    ));
    assert_eq!((a.device.mtu(), a.function.mtu()), (Some(9000), 9000));

    let (mut near, _far) = link(&mut a, &mut b);
    let (_, target) = b.buffer(64, ALL);
    near.qp
        .post_batch([Request::write(Payload::Inline(&[0; 50]), target.remote())])
        .unwrap();
    let [ours, theirs] = [a, b].map(|mut it| it.run(|device, _| device.counters()).unwrap());
    assert_eq!(
        (ours.send_requests, ours.sent.bytes, theirs.received.bytes),
        (1, 50, 50)
    );
}

#[test]
fn sizes_past_a_limit_are_refused_without_a_command() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let cq = node.cq(65_536);
    let before = (node.census(), node.function.counters());
    let errors = [
        node.qp(&cq, QpOptions::new(MAX_SEND_WQEBBS + 1, 1)).err(),
        node.qp(&cq, QpOptions::new(4, 8193)).err(),
        node.qp(&cq, QpOptions::new(usize::MAX, usize::MAX)).err(),
        node.run(|it, _| it.create_cq(CqOptions::new(65_537))).err(),
        node.run(|it, pd| it.create_fast_region(pd, 513)).err(),
    ];
    assert!(
        errors
            .iter()
            .all(|it| matches!(it, Some(Error::TooLarge { .. })))
    );
    let no_such_queue = node.run(|it, _| it.create_cq(CqOptions::new(1).event_queue(2)));
    assert!(matches!(no_such_queue, Err(Error::Invalid(_))));
    assert_eq!((node.census(), node.function.counters()), before);
}

#[test]
fn more_commands_than_the_ring_holds_queue_up_until_the_numbers_run_out() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let before = node.census();
    let memory = node.memory(1);
    let register = |_| node.device.register(&node.pd, &memory, .., ALL);
    let mut pending: Vec<_> = (0..=node.device.info().max_regions).map(register).collect();
    let last = pending.pop().unwrap().poll().unwrap();
    assert_eq!(last.err(), Some(Error::Exhausted("regions")));
    node.settle();
    let regions: Vec<_> = pending
        .iter_mut()
        .map(|it| it.poll().unwrap().unwrap())
        .collect();
    let first_key = regions[0].remote().key;
    drop(regions);
    node.settle();

    let (_, again) = node.buffer(1, ALL);
    assert_eq!(again.remote().key >> 8, first_key >> 8);
    assert_ne!(again.remote().key, first_key);
    drop((again, memory));
    node.settle();
    assert_eq!(node.census(), before);
}

#[test]
fn asynchronous_events_keep_coming_for_many_laps() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    for number in 0..5000 {
        node.function.inject_event(AsyncType::Cq, number);
        node.function.inject_event(AsyncType::QpAccess, number);
        let events: Vec<_> = std::iter::from_fn(|| node.device.poll_event()).collect();
        assert!(matches!(
            events[..],
            [
                Event::CqError { cq_number, .. },
                Event::QpError { qp_number, kind: QpErrorKind::Access, .. },
            ] if [cq_number, qp_number] == [number; 2]
        ));
    }
}

#[test]
fn armed_queues_interrupt_on_their_vectors() {
    let fabric = Strict::new();
    let mut options = DeviceOptions::default();
    (options.interrupts, options.event_queues) = (true, 3);
    let (mut a, mut b) = (Node::open(fabric.function(1), options), fabric.node(2));
    let mut events = a.device.take_event_queue(3).unwrap();
    assert!(
        [0, 3, 4]
            .iter()
            .all(|&it| a.device.take_event_queue(it).is_none())
    );
    let cq = a
        .run(|it, _| it.create_cq(CqOptions::new(8).event_queue(3)))
        .unwrap();
    let qp = a.qp(&cq, QpOptions::new(4, 4)).unwrap();
    let (mut near, mut far) = (End { qp, cq }, b.end(QpOptions::new(4, 1)));
    connect((&mut a, &near.qp), (&mut b, &far.qp));
    a.function.take_interrupts();

    for round in 0..300 {
        a.run(|device, _| device.set_mtu(1500)).unwrap();
        assert_eq!(a.function.take_interrupts(), 1 << 0);
        a.function.inject_event(AsyncType::Other, 1);
        assert_eq!(a.function.take_interrupts(), 1 << 0);
        assert!(a.device.poll_event().is_some());

        let notify = [Notify::Next, Notify::Solicited][round % 2];
        near.cq.arm(notify);
        exchange(&mut far, &mut near, empty());
        let after_plain = a.function.take_interrupts();
        exchange(&mut far, &mut near, empty().solicited());
        let expected = if notify == Notify::Next {
            [1 << 3, 0]
        } else {
            [0, 1 << 3]
        };
        assert_eq!([after_plain, a.function.take_interrupts()], expected);
        assert_eq!(
            [events.poll(), events.poll()],
            [Some(near.cq.number()), None]
        );
        near.cq.acknowledge_event();
        assert_eq!(near.reap().len(), 2);
    }
}

#[test]
fn a_polling_kernel_gets_no_interrupts() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    // An event queue starts armed, so the first answer raises the one interrupt that there is.
    a.function.take_interrupts();
    let (mut near, mut far) = link(&mut a, &mut b);
    exchange(&mut far, &mut near, empty());
    assert_eq!(a.function.take_interrupts(), 0);
}

#[test]
fn extended_doorbells_carry_all_three_kinds_of_queue() {
    let fabric = Strict::new();
    let mut options = DeviceOptions::default();
    options.extended_doorbells = true;
    let (mut a, mut b) = (
        Node::open(fabric.function(1), options.clone()),
        fabric.node(2),
    );
    let mut events = a.device.take_event_queue(1).unwrap();
    for _ in 0..40 {
        let (mut near, mut far) = link(&mut a, &mut b);
        exchange(&mut near, &mut far, empty());
        far.one();
        near.cq.arm(Notify::Next);
        exchange(&mut far, &mut near, empty());
        assert_eq!(events.poll(), Some(near.cq.number()));
    }
    fabric
        .0
        .configure(|settings| settings.extended_doorbells = false);
    let refused = Device::open(fabric.function(3), options).err();
    assert_eq!(refused, Some(Error::Unsupported("extended doorbells")));
}

#[test]
fn doorbell_pages_go_back_after_the_queues_that_use_them() {
    let fabric = Strict::new();
    let mut options = DeviceOptions::default();
    options.extended_doorbells = true;
    let (mut a, mut b) = (Node::open(fabric.function(1), options), fabric.node(2));
    let (mut old, mut old_peer) = link(&mut a, &mut b);
    let mut freed = a.device.free_doorbell_pages();
    let (mut new, mut new_peer) = link(&mut a, &mut b);
    exchange(&mut old, &mut old_peer, empty());
    assert_eq!(
        (freed.poll(), a.function.objects().doorbell_sets),
        (None, 1)
    );

    drop(old);
    assert_eq!(
        (a.device.wait(freed), a.function.objects().doorbell_sets),
        (Ok(()), 0)
    );
    exchange(&mut new, &mut new_peer, empty());
    let again = a.device.free_doorbell_pages();
    assert!(matches!(a.device.wait(again), Err(Error::Invalid(_))));
}

#[test]
fn the_port_follows_its_link_and_each_change_is_an_event() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    node.run(|device, _| device.set_mtu(8500)).unwrap();
    let port = node.device.port();
    assert_eq!(
        (port.is_active, port.mtu, port.mac, port.mode),
        (true, Some(8500), mac(1), erdma::Mode::Iwarp)
    );
    for is_up in [true, false, false, true] {
        node.device.set_link(is_up);
        assert_eq!(node.device.port().is_active, is_up);
    }
    node.function.crash(erdma_model::Crash::Reported);
    let events = Vec::from_iter(std::iter::from_fn(|| node.device.poll_event()));
    assert_eq!(
        events,
        [Event::LinkDown, Event::LinkUp, Event::Unresponsive]
    );
    assert!(!node.device.port().is_active);
}
