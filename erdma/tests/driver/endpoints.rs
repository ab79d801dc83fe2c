//! An endpoint behaves alike in both modes, and passes on what goes wrong.

use crate::network::*;
use crate::rig::*;
use erdma::abi::completion::AsyncType;
use erdma::cm::Event;
use erdma::{Error, Fault, Payload, QpState, Request, Sge};
use erdma_model::Crash;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

fn both_modes() -> [Strict; 2] {
    [Strict::new(), Strict::roce()]
}

#[test]
fn a_side_that_only_polls_its_cq_once_connected_holds_nobody_up() {
    for fabric in both_modes() {
        // The clock stands still, so nothing may depend on a message being repeated.
        fabric.0.set_tick(Duration::ZERO);
        let (mut server, mut client) = hosts(&fabric);
        let (served, asking) = (new_end(&mut server), new_end(&mut client));
        let (qp, peer) = (asking.qp.handle(), address(1, PORT));
        client.manager.connect(qp, peer, &[]).unwrap();
        let mut waiting = vec![server, client];
        let mut connected = Vec::new();
        for _ in 0..100 {
            let is_connected = |host: &mut Host| {
                host.step();
                match host.manager.next_event() {
                    Some(Event::Request { id, .. }) => {
                        host.manager.accept(id, served.qp.handle(), &[]).unwrap();
                        false
                    }
                    event => matches!(event, Some(Event::Established { .. })),
                }
            };
            connected.extend(waiting.extract_if(.., is_connected));
        }
        assert_eq!(connected.len(), 2);
    }
}

#[test]
fn a_client_s_first_message_makes_up_for_a_lost_ready() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    client.device.machine().copy_datagrams([1, 0]);
    let (mut served, mut asking) = (new_end(&mut server), new_end(&mut client));
    served.qp.post_receive(Sge::EMPTY, 0).unwrap();
    served.qp.ring();
    let (qp, peer) = (asking.qp.handle(), address(1, PORT));
    client.manager.connect(qp, peer, &[]).unwrap();
    run(&mut [&mut server, &mut client]);
    let id = event(&mut server).id();
    server.manager.accept(id, served.qp.handle(), &[]).unwrap();
    run(&mut [&mut server, &mut client]);
    acceptance(&mut client);

    run_for(3 * SECOND, &mut [&mut server]);
    assert_eq!(events(&mut server), []);
    let request = Request::send(Payload::Inline(&[]));
    asking.qp.post_batch([request]).unwrap();
    run_for(2 * SECOND, &mut [&mut server]);
    assert_eq!(acceptance(&mut server).0, id);
}

#[test]
fn a_qp_s_error_ends_its_connection_whoever_sees_the_event_first() {
    for caller_looks_first in [false, true] {
        for fabric in both_modes() {
            let (mut server, mut client) = hosts(&fabric);
            let [(_, mut failed), _far] = establish(&mut server, &mut client);
            let [(_, other), _other_far] = establish(&mut server, &mut client);
            failed.qp.post_receive(Sge::EMPTY, 0).unwrap();
            failed.qp.ring();
            let number = failed.qp.number();
            (server.device.machine()).inject_event(AsyncType::QpAccess, number);
            let early = caller_looks_first.then(|| server.device.poll_event().unwrap());
            let outcome = server.complete(&mut failed.qp, &mut failed.cq, SECOND);
            assert_eq!(outcome, Err(Error::Work(Fault::Flushed)));
            assert!(matches!(
                early.or_else(|| server.device.poll_event()),
                Some(erdma::Event::QpError { qp_number, .. }) if qp_number == number
            ));
            assert_eq!(server.device.poll_event(), None);
            run(&mut [&mut server, &mut client]);
            _ = (ending(&mut server), ending(&mut client));
            assert_eq!(other.qp.handle().state(), QpState::ReadyToSend);
        }
    }
}

#[test]
fn each_call_that_waits_tells_of_a_failed_adapter() {
    for first in 0..3 {
        for fabric in both_modes() {
            let mut host = host(&fabric, 1);
            let End { mut qp, mut cq } = new_end(&mut host);
            assert_eq!(host.failure(), None);
            host.device.machine().crash(Crash::Reported);
            for call in first..first + 3 {
                let error = match call % 3 {
                    0 => host.connect(&qp, address(2, PORT), &[]).err(),
                    1 => host.accept(&qp, PORT, &[], SECOND).err(),
                    _ => host.complete(&mut qp, &mut cq, SECOND).err(),
                };
                assert_eq!(error, Some(Error::Unresponsive));
            }
            assert_eq!(host.failure(), Some(Error::Unresponsive));
            assert_eq!(host.device.poll_event(), Some(erdma::Event::Unresponsive));
        }
    }
}

#[test]
fn a_failed_cq_ends_the_wait_on_it_and_on_no_other() {
    for fabric in both_modes() {
        let mut host = host(&fabric, 1);
        let [mut failed, mut sound] = [(); 2].map(|()| new_end(&mut host));
        let number = failed.cq.number();
        host.device.machine().break_cq(number);
        let mut wait = |end: &mut End| host.complete(&mut end.qp, &mut end.cq, SECOND / 100);
        assert!(matches!(wait(&mut sound), Err(Error::Timeout(_))));
        assert!(matches!(wait(&mut failed), Err(Error::Garbage(_))));
        assert_eq!(host.failure(), None);

        // A CQ that gets the number only after the event is not the one that failed.
        (host.device.machine()).inject_event(AsyncType::Cq, number + 2);
        host.step();
        let End { mut qp, mut cq } = new_end(&mut host);
        assert_eq!(cq.number(), number + 2);
        let outcome = host.complete(&mut qp, &mut cq, SECOND / 100);
        assert!(matches!(outcome, Err(Error::Timeout(_))));
    }
}

#[test]
fn a_wait_for_work_that_was_never_rung_names_the_cure() {
    for is_send in [false, true] {
        let fabric = Strict::new();
        let (mut server, mut client) = hosts(&fabric);
        let [(_, mut end), _far] = establish(&mut server, &mut client);
        let mut blames_ring = |end: &mut End| {
            let outcome = server.complete(&mut end.qp, &mut end.cq, SECOND / 100);
            matches!(outcome, Err(Error::Timeout(what)) if what.contains("call `ring()`"))
        };
        assert!(!blames_ring(&mut end));
        match is_send {
            true => end.qp.post(Request::send(Payload::Inline(&[]))).unwrap(),
            false => end.qp.post_receive(Sge::EMPTY, 0).unwrap(),
        }
        assert!(blames_ring(&mut end));
        end.qp.ring_receives();
        assert_eq!(blames_ring(&mut end), is_send);
    }
}

#[test]
fn the_manager_hears_of_its_own_queues() {
    let fabric = Strict::roce();
    let (mut server, mut client) = hosts(&fabric);
    let function = server.device.machine().clone();
    let commands = function.counters().commands;
    function.inject_event(AsyncType::QpFatal, 1);
    server.step();
    run(&mut [&mut server]);
    assert!(function.counters().commands > commands, "it was not reset");
    establish(&mut server, &mut client);

    function.break_cq(function.cq_numbers()[0]);
    let end = new_end(&mut server);
    let error = server.accept(&end.qp, PORT, &[], SECOND).unwrap_err();
    assert!(matches!(error, Error::Garbage(_)));
    assert_eq!(server.failure(), Some(error));
}

#[test]
fn events_that_nobody_takes_are_kept_to_a_limit_and_never_hide_a_failure() {
    let fabric = Strict::new();
    let mut host = host(&fabric, 1);
    for number in 0..5000 {
        (host.device.machine()).inject_event(AsyncType::QpAccess, number);
        host.step();
    }
    host.device.machine().crash(Crash::Reported);
    host.step();
    let kept: Vec<_> = std::iter::from_fn(|| host.device.poll_event()).collect();
    assert_eq!(kept[4096..], [erdma::Event::Unresponsive]);
}
