//! An adapter that talks nonsense. The `adapter` fuzz target goes further.

use crate::rig::*;
use erdma::{Error, Payload, QpOptions, Request, Sge};
use erdma_model::{Crash, Inbox};

const SEND: u8 = 0;
const RECEIVE: u8 = 1;

/// Has the adapter write a completion, and retires it.
fn claim(node: &Node, end: &mut End, qp: u32, queue: u8, index: u32) -> Result<u32, Error> {
    let mut entry = [0; 32];
    entry[2] = queue;
    entry[4..8].copy_from_slice(&index.to_be_bytes());
    entry[8..12].copy_from_slice(&qp.to_be_bytes());
    let inbox = Inbox::Completions(end.cq.number());
    assert!(node.function.inject_entry(inbox, entry));
    end.qp.complete(&end.cq.poll().unwrap())
}

fn send(end: &mut End, bytes: usize, token: u32) {
    let request = Request::send(Payload::Inline(&[0; 96][..bytes]));
    end.qp.post(request.token(token)).unwrap();
    end.qp.ring();
}

#[test]
fn a_completion_with_a_bad_qp_queue_or_index_is_an_error_and_changes_nothing() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let mut end = node.end(QpOptions::new(16, 4));
    node.function.crash(Crash::Silent);
    let own = end.qp.number();
    end.qp.post_receive(Sge::EMPTY, 7).unwrap();
    send(&mut end, 96, 8);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut near = |value: u32| value ^ rng.u32(..) >> rng.u32(..32) >> 1;
    for _ in 0..20_000 {
        let (qp, queue, index) = (own ^ (near(0) & near(0)), near(0) as u8, near(0));
        if qp != own || queue > RECEIVE || index as u16 != 0 {
            let outcome = claim(&node, &mut end, qp, queue, index);
            assert!(
                matches!(outcome, Err(Error::Garbage(_))),
                "{qp} {queue} {index}"
            );
        }
    }
    for (queue, token) in [(RECEIVE, 7), (SEND, 8)] {
        assert_eq!(claim(&node, &mut end, own, queue, 0), Ok(token));
        assert!(claim(&node, &mut end, own, queue, 0).is_err(), "twice");
    }
}

#[test]
fn an_index_inside_a_request_is_refused_even_if_one_started_there_a_wrap_ago() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let mut end = node.end(QpOptions::new(4, 1));
    node.function.crash(Crash::Silent);
    let own = end.qp.number();
    for index in (0..4).chain((4..1 << 16).step_by(4)) {
        send(&mut end, if index < 4 { 0 } else { 96 }, index);
        assert_eq!(claim(&node, &mut end, own, SEND, index), Ok(index));
    }
    send(&mut end, 96, 99);
    for inside in 1..4 {
        assert!(claim(&node, &mut end, own, SEND, inside).is_err());
    }
    assert_eq!(claim(&node, &mut end, own, SEND, 0), Ok(99));
}

#[test]
fn stray_answers_and_events_leave_the_device_working() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let before = node.census();
    for seed in 0..5000 {
        let entry = noise(seed, 32).try_into().unwrap();
        for inbox in [Inbox::Answers, Inbox::Events, Inbox::CompletionEvents(0)] {
            assert!(node.function.inject_entry(inbox, entry));
        }
        node.device.step();
        let event = node.device.poll_event().unwrap();
        assert_ne!(event, erdma::Event::Unresponsive);
    }
    drop(node.end(QpOptions::new(4, 1)));
    node.settle();
    assert_eq!(node.census(), before);
}
