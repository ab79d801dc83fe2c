//! The adapter fails as a whole, and is reset.

use crate::rig::*;
use erdma::{DeviceOptions, Error, Event, Fault, Payload, Request, Sge};
use erdma_model::{Crash, Function};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

fn watched(function: Function) -> Node {
    let mut options = DeviceOptions::default();
    (options.heartbeat, options.command_timeout) = (Some(SECOND), 3 * SECOND);
    Node::open(function, options)
}

/// Steps until the first event, for ten seconds at most.
fn next_event(node: &mut Node) -> Option<(Event, Duration)> {
    let fabric = node.function.fabric().clone();
    let start = fabric.time();
    (0..1000).find_map(|_| {
        node.device.step();
        let event = node.device.poll_event();
        let waited = fabric.time() - start;
        fabric.advance(Duration::from_millis(10));
        Some((event?, waited))
    })
}

fn greeting() -> Request<'static> {
    Request::send(Payload::Inline(b"")).signalled()
}

#[test]
fn a_healthy_adapter_is_watched_without_a_register_read() {
    let fabric = Strict::new();
    let mut node = watched(fabric.function(1));
    let before = node.function.counters();
    assert_eq!(next_event(&mut node), None);
    let after = node.function.counters();
    assert_eq!(after.register_reads, before.register_reads);
    assert!((9..=10).contains(&(after.commands - before.commands)));
}

#[test]
fn each_way_to_fail_is_reported_once_and_in_bounded_time_while_idle() {
    let ways: [(fn(&Function), _); _] = [
        (|function| function.crash(Crash::Reported), 0..1),
        (|function| function.power_off(), 1000..1200),
        (|function| function.crash(Crash::Silent), 3900..4100),
    ];
    for (fail, milliseconds) in ways {
        let fabric = Strict::new();
        let mut node = watched(fabric.function(1));
        fail(&node.function);
        let (event, waited) = next_event(&mut node).unwrap();
        assert_eq!(event, Event::Unresponsive);
        assert!(milliseconds.contains(&waited.as_millis()), "{waited:?}");
        assert_eq!(next_event(&mut node), None);
        assert_eq!(node.run(|it, _| it.set_mtu(1500)), Err(Error::Unresponsive));
    }
}

#[test]
fn a_reopened_device_serves_while_old_objects_live_and_nothing_leaks() {
    for crash in [Crash::Reported, Crash::Silent] {
        let fabric = Strict::new();
        let (mut node, mut peer) = (watched(fabric.function(1)), fabric.node(2));
        let function = node.function.clone();
        let fresh = node.census();
        let (mut old, mut old_peer) = link(&mut node, &mut peer);
        let regions = (node.buffer(8192, ALL), node.fast_region(8));
        old.qp.post_receive(Sge::EMPTY, 1).unwrap();
        old.qp.post(greeting()).unwrap();
        old.qp.ring();

        function.crash(crash);
        let mut unanswered = node.device.counters();
        old_peer.qp.post(greeting()).unwrap();
        old_peer.qp.ring();
        assert_eq!(old_peer.statuses(), [(0, Err(Fault::RetriesExceeded))]);
        assert_eq!(next_event(&mut node).unwrap().0, Event::Unresponsive);
        assert!(matches!(unanswered.poll(), Some(Err(_))));
        assert_eq!(old.statuses(), [], "a dead adapter flushes nothing");

        node.device.close().unwrap();
        let mut reopened = watched(function.clone());
        let (mut new, mut new_peer) = link(&mut reopened, &mut peer);
        assert_eq!(new.qp.number(), old.qp.number());
        // The old QP can neither ring for the new one nor destroy it.
        let before = function.counters();
        old.qp.post(greeting()).unwrap();
        old.qp.ring();
        drop((old, regions, unanswered, node.pd));
        assert!(!reopened.device.is_busy());
        assert_eq!(function.counters(), before);

        new.qp.post_receive(Sge::EMPTY, 7).unwrap();
        new.qp.ring();
        new_peer.qp.post(greeting()).unwrap();
        new_peer.qp.ring();
        assert_eq!(new.statuses(), [(7, Ok(()))]);
        drop(new);
        reopened.settle();
        assert_eq!(reopened.census(), fresh);
    }
}

#[test]
fn a_key_that_the_peer_refuses_fails_the_request_and_breaks_no_rule() {
    let fabric = Strict::with(|settings| settings.remote_fault_is_violation = false);
    let (mut node, mut peer) = fabric.pair();
    let (_memory, region) = peer.buffer(4096, ALL);
    let beyond = region.remote().offset(4096);
    let write = Request::write(Payload::Inline(b"x"), beyond);
    let not_fast = Request::send_with_invalidate(Payload::Inline(b""), beyond.key);
    for request in [write, not_fast] {
        let (mut ours, mut theirs) = link(&mut node, &mut peer);
        theirs.qp.post_receive(Sge::EMPTY, 0).unwrap();
        theirs.qp.ring();
        ours.qp.post(request).unwrap();
        ours.qp.ring();
        assert_eq!(ours.statuses(), [(0, Err(Fault::General))]);
        let event = peer.device.poll_event();
        assert!(matches!(event, Some(Event::QpError { .. })));
    }
    assert_eq!(node.function.counters().remote_faults, 2);
}
