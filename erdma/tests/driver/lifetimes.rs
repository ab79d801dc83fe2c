//! Objects are destroyed in order, and nothing is reused while the adapter can touch it.

use crate::rig::*;
use erdma::{
    Cq, CqHandle, CqOptions, Error, FastRegion, Fault, Memory, Payload, Pd, Pending, Pool, Qp,
    QpHandle, QpOptions, QpState, Region, Remote, Request, Sge,
};
use erdma_model::Function;

#[test]
fn objects_dropped_in_any_order_on_another_thread_all_return() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let before = node.census();
    for seed in 0..30 {
        let pd = node.device.create_pd().unwrap();
        let (cq, receive_cq, memory) = (node.cq(2048), node.cq(512), node.memory(40_000));
        let options = QpOptions::new(1024, 8).receive_cq(receive_cq.handle());
        let qp = node
            .run(|it, _| it.create_qp(&pd, cq.handle(), options))
            .unwrap();
        let region = node
            .run(|it, _| it.register(&pd, &memory, .., ALL))
            .unwrap();
        let mut fast = node.run(|it, _| it.create_fast_region(&pd, 16)).unwrap();
        fast.map(&memory, .., ALL).unwrap();
        let unclaimed = node
            .device
            .create_qp(&pd, cq.handle(), QpOptions::new(4, 1));
        let mut objects: Vec<Box<dyn Send>> = vec![
            Box::new(cq.handle().clone()),
            Box::new(cq),
            Box::new(receive_cq),
            Box::new(pd),
            Box::new(memory),
            Box::new(qp),
            Box::new(region),
            Box::new(fast),
            Box::new(unclaimed),
        ];
        let mut random = fastrand::Rng::with_seed(seed);
        random.shuffle(&mut objects);
        let dropper = std::thread::spawn(|| objects.into_iter().for_each(drop));
        while !dropper.is_finished() {
            node.device.step();
        }
        dropper.join().unwrap();
        node.settle();
        assert_eq!(node.census(), before, "seed {seed}");
    }
}

#[test]
fn what_a_polling_core_needs_can_be_sent_to_it() {
    fn sendable<T: Send>() {}
    fn shareable<T: Send + Sync>() {}
    sendable::<(
        Qp<Function>,
        Cq<Function>,
        Pool<Function>,
        FastRegion,
        Pending<Region>,
    )>();
    shareable::<(Memory, Region, Pd, CqHandle, QpHandle)>();
}

#[test]
fn pages_return_only_once_the_adapter_has_answered() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let before = node.function.frames_in_use();
    let (memory, region) = node.buffer(3 * 4096, ALL);
    fabric
        .0
        .configure(|settings| settings.defer_commands = true);
    drop(memory);
    let mut destroyed = node.device.destroy(region);
    node.device.step();
    assert_eq!(
        (destroyed.poll(), node.function.frames_in_use()),
        (None, before + 3)
    );
    fabric.0.run();
    node.device.step();
    assert_eq!(
        (destroyed.poll(), node.function.frames_in_use()),
        (Some(Ok(())), before)
    );
}

#[test]
fn destroying_a_cq_waits_for_its_qps_but_not_for_ever() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let End { qp, cq } = node.end(QpOptions::new(4, 1));
    let outcome = node.device.wait(node.device.destroy(cq));
    assert!(matches!(outcome, Err(Error::Timeout(_))));
    assert_eq!(node.device.objects().cqs, 1);
    node.device.wait(node.device.destroy(qp)).unwrap();
    node.settle();
    assert_eq!(node.device.objects().cqs, 0);
}

/// Destroys a QP on `cq` whose one flushed completion has not been polled.
fn leave_a_completion(node: &mut Node, cq: &Cq<Function>) -> u32 {
    let mut qp = node.qp(cq, QpOptions::new(4, 4)).unwrap();
    qp.post_receive(Sge::EMPTY, 0).unwrap();
    qp.ring();
    node.device.wait(qp.handle().stop(QpState::Error)).unwrap();
    let number = qp.number();
    node.device.wait(node.device.destroy(qp)).unwrap();
    number
}

#[test]
fn a_qp_number_is_not_reused_while_a_stale_completion_bears_it() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let (mut cq, other_cq) = (node.cq(8), node.cq(16));
    let stale = leave_a_completion(&mut node, &cq);
    for _ in 0..=node.device.info().max_qps {
        assert_ne!(
            node.qp(&other_cq, QpOptions::new(4, 1)).unwrap().number(),
            stale
        );
    }
    node.settle();
    assert_eq!((node.device.objects().qps, cq.handle().room()), (1, 4));
    assert_eq!(cq.poll().map(|it| it.qp_number()), Some(stale));
    assert_eq!(cq.poll(), None);
    assert_eq!((node.device.objects().qps, cq.handle().room()), (0, 8));
}

#[test]
fn a_cq_that_is_never_empty_still_gets_its_room_back() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let mut cq = a.cq(32);
    let mut qp = a.qp(&cq, QpOptions::new(8, 1)).unwrap();
    let far = b.end(QpOptions::new(4, 1));
    connect((&mut a, &qp), (&mut b, &far.qp));
    let room = cq.handle().room();
    let stale = leave_a_completion(&mut a, &cq);
    let write = Request::write(Payload::Gather(&[]), Remote::default()).signalled();
    for _ in 0..64 {
        qp.post_batch([write]).unwrap();
        let completion = cq.poll().unwrap();
        assert_eq!(
            qp.complete(&completion).is_err(),
            completion.qp_number() == stale
        );
    }
    assert_eq!(cq.handle().room(), room);
}

#[test]
fn work_whose_region_has_gone_fails_and_touches_nothing() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link(&mut a, &mut b);
    let (_, target) = b.buffer(64, ALL);
    let (memory, source) = a.buffer(64, ALL);
    near.qp
        .post(Request::write(&source.sge(..).unwrap(), target.remote()))
        .unwrap();
    drop((memory, source));
    a.settle();
    let _successor = a.buffer(64, ALL);
    near.qp.ring();
    assert_eq!(near.statuses(), [(0, Err(Fault::BadKey))]);
    let rules: Vec<_> = fabric
        .0
        .take_violations()
        .iter()
        .map(|it| it.rule)
        .collect();
    assert_eq!(rules, [erdma_model::Rule::LocalAccess]);
}

#[test]
fn a_posted_registration_keeps_its_region_until_it_is_retired_or_its_qp_is_destroyed() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let idle = a.census();
    for runs in [true, false] {
        let (mut near, _far) = link(&mut a, &mut b);
        let linked = a.census();
        let mut fast = a.fast_region(8);
        fast.map(&a.memory(8 * 4096), .., ALL).unwrap();
        near.qp.post(Request::register(&fast).signalled()).unwrap();
        let posted = a.census();
        drop(fast);
        a.settle();
        assert_eq!(a.census(), posted);
        if runs {
            near.qp.ring();
            near.one();
            a.settle();
            assert_eq!(a.census(), linked);
        }
        drop(near);
        assert_eq!(a.device.objects().regions, usize::from(!runs));
        a.settle();
        assert_eq!(a.census(), idle);
    }
}

#[test]
fn a_fast_region_is_not_mapped_again_under_a_posted_registration() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link_with(&mut a, &mut b, QpOptions::new(4, 1));
    let (mut fast, memory) = (a.fast_region(8), a.memory(8 * 4096));
    let write = Request::write(Payload::Gather(&[]), Remote::default()).signalled();
    fast.map(&memory, .., ALL).unwrap();
    let key = fast.key();
    let batch = [
        write,
        Request::register(&fast),
        Request::invalidate(&fast),
        write,
    ];
    near.qp.post_batch(batch).unwrap();
    assert_eq!(
        near.qp.post(Request::register(&fast)),
        Err(Error::QueueFull)
    );
    for _ in 0..2 {
        assert!(matches!(fast.map(&memory, .., ALL), Err(Error::Invalid(_))));
        assert_eq!(fast.key(), key);
        near.qp.complete(&near.cq.poll().unwrap()).unwrap();
    }
    fast.map(&memory, .., ALL).unwrap();
}

#[test]
fn objects_that_outlive_their_device_do_nothing_and_free_their_memory() {
    let fabric = Strict::new();
    let mut old = fabric.node(1);
    let function = old.function.clone();
    let mut end = old.end(QpOptions::new(4, 1));
    let mut unfinished = old.device.create_cq(CqOptions::new(1));
    old.device.close().unwrap();
    assert_eq!(unfinished.poll().unwrap().err(), Some(Error::Gone));

    let mut new = Node::open(function.clone(), Default::default());
    let twin = new.end(QpOptions::new(4, 1));
    assert_eq!(twin.qp.number(), end.qp.number());
    let before = function.counters();
    end.qp.post_receive(Sge::EMPTY, 0).unwrap();
    end.qp.ring();
    assert_eq!(function.counters(), before);
    assert_eq!(
        new.device.wait(end.qp.handle().stop(QpState::Error)),
        Err(Error::Gone)
    );
    assert!(matches!(
        new.qp(&end.cq, QpOptions::new(4, 1)),
        Err(Error::Invalid(_))
    ));
    drop((new, twin, end, old.pd));
    assert_eq!(function.frames_in_use(), 0);
}
