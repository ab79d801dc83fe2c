//! The QP state machine, and flushing.

use crate::rig::*;
use erdma::{Error, Event, Fault, Payload, QpErrorKind, QpOptions, QpState, Request, Sge};
use erdma_model::{CommandFault, Commands};

const FLUSHED: Result<(), Fault> = Err(Fault::Flushed);
const EMPTY: Payload = Payload::Gather(&[]);

fn flushed_tokens(end: &mut End) -> Vec<u32> {
    let (mut tokens, statuses): (Vec<_>, Vec<_>) = end.statuses().into_iter().unzip();
    assert!(statuses.iter().all(|&status| status == FLUSHED));
    tokens.sort_unstable();
    tokens
}

#[test]
fn each_stopped_state_flushes_earlier_and_later_work_once() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    for state in [QpState::Closing, QpState::Terminate, QpState::Error] {
        let (mut near, _far) = link(&mut a, &mut b);
        let handle = near.qp.handle().clone();
        assert_eq!(handle.state(), QpState::ReadyToSend);
        // The peer has no receive, so the sends wait.
        near.qp.post_receive(Sge::EMPTY, 0).unwrap();
        near.qp
            .post_batch([1, 2].map(|it| Request::send(EMPTY).token(it)))
            .unwrap();
        near.qp.post(Request::send(EMPTY).token(3)).unwrap();
        a.device.wait(handle.stop(state)).unwrap();
        assert_eq!(flushed_tokens(&mut near), [0, 1, 2]);
        assert_eq!(handle.state(), state);

        near.qp.post_receive(Sge::EMPTY, 4).unwrap();
        near.qp.ring();
        a.settle();
        assert_eq!(flushed_tokens(&mut near), [3, 4]);
        assert_eq!(
            a.device.wait(handle.stop(QpState::Closing)),
            Err(Error::WrongState)
        );
        a.device.wait(handle.stop(QpState::Error)).unwrap();
        assert_eq!((handle.state(), near.statuses()), (QpState::Error, vec![]));
    }
}

#[test]
fn an_idle_qp_stops_only_in_error_and_a_refusal_leaves_it_idle() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let mut end = node.end(QpOptions::new(4, 4));
    let handle = end.qp.handle().clone();
    end.qp.post_receive(Sge::EMPTY, 9).unwrap();
    end.qp.ring();
    node.function
        .fail_commands(Commands::Nth(0), CommandFault::Refuse);
    let mut stop = |state| node.device.wait(handle.stop(state));
    assert_eq!(stop(QpState::Closing), Err(Error::WrongState));
    assert!(matches!(stop(QpState::Idle), Err(Error::Invalid(_))));
    assert!(matches!(
        stop(QpState::Error),
        Err(Error::Refused {
            command: "ModifyQp",
            ..
        })
    ));
    assert_eq!(handle.state(), QpState::Idle);
    assert_eq!(stop(QpState::Error), Ok(()));
    assert_eq!(flushed_tokens(&mut end), [9]);
    drop(end);
    assert_eq!(stop(QpState::Error), Err(Error::Gone));
}

#[test]
fn a_failed_completion_stops_the_qp_so_that_later_work_is_flushed() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link(&mut a, &mut b);
    b.function.power_off();
    near.qp.post_batch([Request::send(EMPTY).token(1)]).unwrap();
    near.qp.post_batch([Request::send(EMPTY).token(2)]).unwrap();
    assert_eq!(near.statuses(), [(1, Err(Fault::RetriesExceeded))]);
    assert_eq!(near.qp.handle().state(), QpState::Error);
    a.settle();
    assert_eq!(flushed_tokens(&mut near), [2]);
    b.function.power_on();
}

#[test]
fn a_full_flush_fills_the_cq_exactly() {
    let fabric = Strict::new();
    let (mut a, mut b) = fabric.pair();
    let (mut near, _far) = link_with(&mut a, &mut b, QpOptions::new(128, 128));
    assert_eq!(
        (near.cq.handle().entries(), near.cq.handle().room()),
        (256, 0)
    );
    assert_eq!(
        a.qp(&near.cq, QpOptions::new(4, 1)).err(),
        Some(Error::CqFull)
    );
    (0..128).for_each(|token| near.qp.post_receive(Sge::EMPTY, token).unwrap());
    near.qp
        .post_batch((128..256).map(|it| Request::send(EMPTY).token(it)))
        .unwrap();
    a.function.break_qp(near.qp.number());
    assert_eq!(flushed_tokens(&mut near), Vec::from_iter(0..256));
    assert!(matches!(
        a.device.poll_event(),
        Some(Event::QpError { qp_number, kind: QpErrorKind::Fatal, .. })
            if qp_number == near.qp.number()
    ));
}

#[test]
fn no_flush_is_asked_for_while_the_adapter_may_yet_refuse_to_stop() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    let mut end = node.end(QpOptions::new(4, 4));
    node.function
        .fail_commands(Commands::Nth(0), CommandFault::Refuse);
    let stop = end.qp.handle().stop(QpState::Error);
    end.qp.post_receive(Sge::EMPTY, 9).unwrap();
    end.qp.ring();
    assert!(matches!(node.device.wait(stop), Err(Error::Refused { .. })));
    node.settle();
    assert!(node.function.take_violations().is_empty());
}
