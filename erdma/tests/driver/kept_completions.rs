//! A completion that is kept never passes for that of later work.

use crate::rig::*;
use erdma::{Completion, Cq, Error, Payload, Qp, QpOptions, QpState, Remote, Request, Sge};
use erdma_model::Function;

const INDEXES: u32 = 1 << 16;

#[track_caller]
fn assert_refused(qp: &mut Qp<Function>, stale: &[Completion]) {
    let room = (qp.send_room(), qp.receive_room());
    for completion in stale {
        assert_eq!(completion.qp_number(), qp.number());
        assert!(matches!(qp.complete(completion), Err(Error::Garbage(_))));
    }
    assert_eq!((qp.send_room(), qp.receive_room()), room);
}

/// Has a new QP flush a request and a receive, both at index 0.
fn flush_both(node: &mut Node, qp: &mut Qp<Function>) {
    node.device.wait(qp.handle().stop(QpState::Error)).unwrap();
    qp.post_receive(Sge::EMPTY, 1).unwrap();
    qp.post_batch([Request::send(Payload::Inline(&[])).token(1)])
        .unwrap();
    node.settle();
}

fn poll_all(cq: &mut Cq<Function>) -> Vec<Completion> {
    std::iter::from_fn(|| cq.poll()).collect()
}

#[track_caller]
fn assert_takes_its_own(qp: &mut Qp<Function>, cq: &mut Cq<Function>) {
    let tokens: Vec<_> = poll_all(cq).iter().map(|it| qp.complete(it)).collect();
    assert_eq!(tokens, [Ok(1); 2]);
}

#[test]
fn one_from_before_a_wrap_of_the_index_is_refused() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    let send = |near: &mut End, far: &mut End| {
        far.qp.post_receive(Sge::EMPTY, 0).unwrap();
        far.qp.ring();
        let request = Request::send(Payload::Inline(&[])).signalled();
        near.qp.post_batch([request]).unwrap();
    };
    send(&mut near, &mut far);
    let kept = [near.one(), far.one()];
    for _ in 1..INDEXES {
        send(&mut near, &mut far);
        _ = (near.one(), far.one());
    }
    send(&mut near, &mut far);
    for (end, kept) in [near, far].iter_mut().zip(kept) {
        assert_refused(&mut end.qp, &[kept]);
        end.one();
    }
}

#[test]
fn one_from_before_a_restart_is_refused_whether_or_not_it_was_retired() {
    for (retires, has_two_cqs) in [(false, false), (false, true), (true, false), (true, true)] {
        let fabric = Strict::roce();
        let mut node = fabric.node(1);
        let (mut cq, mut second) = (node.cq(8), has_two_cqs.then(|| node.cq(8)));
        let options = QpOptions::new(4, 1).receive_cq(second.as_ref().unwrap_or(&cq).handle());
        let mut qp = node.qp(&cq, options).unwrap();
        let mut kept = Vec::new();
        for _ in 0..3 {
            flush_both(&mut node, &mut qp);
            assert_refused(&mut qp, &kept);
            let cqs = second.iter_mut().chain([&mut cq]);
            let new: Vec<_> = cqs.flat_map(poll_all).collect();
            assert_eq!(new.len(), 2);
            if retires {
                new.iter().for_each(|it| assert_eq!(qp.complete(it), Ok(1)));
            }
            kept.extend(new);
            let reset = node.device.wait(qp.reset()).unwrap();
            let restarted = reset.restart(&mut cq, second.as_mut());
            qp = node.device.wait(restarted).unwrap();
        }
    }
}

#[test]
fn one_of_an_earlier_qp_with_the_same_number_is_refused() {
    for (retires, same_cq) in [(false, false), (false, true), (true, false), (true, true)] {
        let fabric = Strict::new();
        let mut node = fabric.node(1);
        let mut cq = node.cq(32);
        let mut old = node.qp(&cq, QpOptions::new(4, 1)).unwrap();
        flush_both(&mut node, &mut old);
        let (number, kept) = (old.number(), poll_all(&mut cq));
        assert_eq!(kept.len(), 2);
        if retires {
            kept.iter()
                .for_each(|it| assert_eq!(old.complete(it), Ok(1)));
        }
        node.device.wait(node.device.destroy(old)).unwrap();
        assert_eq!(cq.poll(), None);
        if !same_cq {
            cq = node.cq(32);
        }
        let count = node.device.info().max_qps;
        let mut later = (0..count).map(|_| node.qp(&cq, QpOptions::new(4, 1)).unwrap());
        let mut heir = later.find(|qp| qp.number() == number).unwrap();
        flush_both(&mut node, &mut heir);
        assert_refused(&mut heir, &kept);
        assert_takes_its_own(&mut heir, &mut cq);
    }
}

#[test]
fn one_of_another_open_device_is_refused() {
    let fabric = Strict::new();
    let [mut ours, mut theirs] = [1, 2].map(|number| {
        let mut node = fabric.node(number);
        let mut end = node.end(QpOptions::new(4, 1));
        flush_both(&mut node, &mut end.qp);
        (end, node)
    });
    assert_refused(&mut ours.0.qp, &poll_all(&mut theirs.0.cq));
    assert_takes_its_own(&mut ours.0.qp, &mut ours.0.cq);
}

#[test]
fn one_that_is_only_put_aside_is_taken_however_many_follow_on_its_cq() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, mut far) = link(&mut a, &mut b);
    near.qp.post_receive(Sge::EMPTY, 7).unwrap();
    near.qp.ring();
    let send = Request::send(Payload::Inline(&[]));
    far.qp.post_batch([send]).unwrap();
    let aside = near.cq.poll().unwrap();
    let write = Request::write(Payload::Gather(&[]), Remote::default()).signalled();
    for _ in 0..=INDEXES {
        near.qp.post_batch([write]).unwrap();
        near.one();
    }
    assert_eq!(near.qp.complete(&aside), Ok(7));
}
