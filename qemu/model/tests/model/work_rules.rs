//! Each bad work request fails with its own syndrome, stops the QP, and blames the right driver.

use erdma::abi::command::RdmaOpcode;
use erdma::abi::completion::{AsyncType, Syndrome, Syndrome::*};
use erdma::abi::work::{Opcode, Rights, SendWqe, Sge, WqeHeader};
use erdma_model::Rule;

use crate::rig::*;

/// Runs the WQE that `build` makes on a fresh connection. Returns the peer, which is not to blame.
#[track_caller]
fn fails(
    rule: Rule,
    syndrome: Syndrome,
    build: impl FnOnce(&mut Node, &mut Node) -> Vec<u8>,
) -> Node {
    let (_, mut a, mut b) = pair();
    let wqe = build(&mut a, &mut b);
    a.receive(Sge::default());
    a.post(wqe::unsignalled(wqe));
    assert_eq!(a.syndromes(), [syndrome, Flushed]);
    a.broke(rule);
    b
}

/// An SGE that may not be used, and the syndromes that it earns a send and a receive.
type BadSge = (fn(&mut Node) -> Sge, Syndrome, Syndrome);

fn whole(node: &mut Node) -> Sge {
    node.region(Rights::all()).1
}

const BAD_SGES: [BadSge; 9] = [
    (
        |node| Sge {
            stag: 0x9900,
            ..whole(node)
        },
        SendBadStag,
        ReceiveBadStag,
    ),
    (stale_key, SendBadStag, ReceiveBadStag),
    (deregistered, SendBadStag, ReceiveBadStag),
    (
        |node| Sge {
            stag: node.fast_mr().1,
            ..whole(node)
        },
        SendBadStag,
        ReceiveBadStag,
    ),
    (
        |node| part(whole(node), 1, PAGE as u32),
        SendOutOfBounds,
        ReceiveOutOfBounds,
    ),
    (
        |node| Sge {
            address: START - 1,
            ..whole(node)
        },
        SendOutOfBounds,
        ReceiveOutOfBounds,
    ),
    (
        |node| Sge {
            address: !0,
            ..whole(node)
        },
        SendAddressWrap,
        ReceiveAddressWrap,
    ),
    (
        |node| node.region(Rights::empty()).1,
        SendNoRight,
        ReceiveNoRight,
    ),
    (other_pd, SendWrongPd, ReceiveWrongPd),
];

fn stale_key(node: &mut Node) -> Sge {
    let sge = whole(node);
    Sge {
        stag: sge.stag + 1,
        ..sge
    }
}

fn deregistered(node: &mut Node) -> Sge {
    let sge = whole(node);
    node.rdma(RdmaOpcode::DeregisterMr, sge.stag >> 8).unwrap();
    sge
}

fn other_pd(node: &mut Node) -> Sge {
    let mut command = node.mr_command(&Buffer::new(&node.function, 1), Rights::all());
    command.access.set_pd(PD + 1);
    node.register(command)
}

#[test]
fn a_bad_source_fails_the_sender_alone() {
    for (bad, syndrome, _) in BAD_SGES {
        let mut b = fails(Rule::LocalAccess, syndrome, |a, b| {
            wqe::write(&[bad(a)], whole(b))
        });
        assert_eq!(b.async_events(), []);
    }
}

#[test]
fn a_bad_receive_buffer_is_the_receivers_fault() {
    for (bad, _, syndrome) in BAD_SGES {
        let (_, mut a, mut b) = pair();
        let buffer = bad(&mut b);
        (0..2).for_each(|_| b.receive(buffer));
        assert_eq!(a.run(wqe::send(&[a.local().1])), General);
        assert_eq!(b.syndromes(), [syndrome, Flushed]);
        b.broke(Rule::LocalAccess);
    }
}

#[test]
fn a_bad_remote_key_is_the_requesters_fault() {
    let local_dma_key: fn(&mut Node) -> Sge = |node| node.local().1;
    for bad in BAD_SGES.map(|row| row.0).into_iter().chain([local_dma_key]) {
        let requests = [
            |local, remote| wqe::write(&[local], remote),
            wqe::read,
            |local, remote| wqe::atomic(local, remote, 1, None),
        ];
        for request in requests {
            let mut b = fails(Rule::RemoteAccess, General, |a, b| {
                request(whole(a), bad(b))
            });
            assert_eq!(b.async_events(), [(AsyncType::QpAccess, QPN)]);
        }
    }
}

#[test]
fn each_remote_access_needs_its_own_right() {
    let all_but = |node: &mut Node, right| node.region(Rights::all() - right).1;
    let refused = |build: &dyn Fn(Sge, &mut Node) -> Vec<u8>| {
        fails(Rule::RemoteAccess, General, |a, b| build(whole(a), b));
    };
    refused(&|local, b| wqe::write(&[local], all_but(b, Rights::REMOTE_WRITE)));
    refused(&|local, b| wqe::read(local, all_but(b, Rights::REMOTE_READ)));
    refused(&|local, b| wqe::atomic(local, all_but(b, Rights::REMOTE_ATOMIC), 1, None));
    fails(Rule::ReadSink, SendNoRight, |a, b| {
        wqe::read(all_but(a, Rights::REMOTE_WRITE), whole(b))
    });
    fails(Rule::ReadSink, SendNoRight, |a, b| {
        wqe::read(a.local().1, whole(b))
    });
}

#[test]
fn a_wqe_must_keep_to_the_limits_and_add_up() {
    let empty = Sge::default();
    for (rule, wqe) in [
        (Rule::WorkRequest, wqe::send(&[empty; 7])),
        (Rule::WorkRequest, wqe::send_inline(&[0; 97])),
        (
            Rule::WorkRequest,
            wqe::edited(wqe::send(&[empty]), |it: &mut SendWqe| it.length = 1),
        ),
        (Rule::WorkRequest, wqe::read(empty, part(empty, 0, 1))),
        (
            Rule::WorkRequest,
            wqe::variant(wqe::send(&[]), Opcode::Receive, [0; 4]),
        ),
        (Rule::WorkRequest, wqe::register(0, 0, 5, &[0; 5])),
        (
            Rule::WorkRequest,
            wqe::edited(wqe::nothing(), |it: &mut WqeHeader| it.set_direct(true)),
        ),
        (
            Rule::Header,
            wqe::edited(wqe::nothing(), |it: &mut WqeHeader| it.set_count(1)),
        ),
        (Rule::Header, [wqe::invalidate(0), vec![0; 32]].concat()),
    ] {
        fails(rule, SendBadWqe, |_, _| wqe);
    }
}

#[test]
fn only_a_fast_register_mr_that_is_invalid_and_large_enough_is_registered() {
    let builds: [fn(&mut Node) -> Vec<u8>; 5] = [
        |a| wqe::register(whole(a).stag, 1, 1, &[0]),
        |a| wqe::invalidate(whole(a).stag),
        |a| wqe::register(a.fast_mr().1, 1, 9, &[]),
        |a| wqe::register(a.fast_mr().1, PAGE as u32 + 1, 1, &[]),
        |a| wqe::register(registered(a), 1, 1, &[]),
    ];
    for build in builds {
        fails(Rule::FastRegistration, SendBadStag, |a, _| build(a));
    }
}

fn registered(node: &mut Node) -> u32 {
    let stag = node.fast_mr().1;
    assert_eq!(node.run(wqe::register(stag, 1, 1, &[])), Success);
    stag
}

#[test]
fn an_invalidation_needs_the_current_key() {
    fails(Rule::LocalAccess, SendBadStag, |a, _| {
        wqe::invalidate(registered(a) + 1)
    });
    fails(Rule::RemoteAccess, General, |_, b| {
        let stale = registered(b) + 1;
        b.receive(Sge::default());
        wqe::variant(
            wqe::send(&[]),
            Opcode::SendWithInvalidate,
            stale.to_le_bytes(),
        )
    });
}

#[test]
fn a_send_must_fit_its_receive() {
    let mut b = fails(Rule::ReceiveTooShort, General, |_, b| {
        b.receive(part(b.local().1, 0, 3));
        wqe::send_inline(b"four")
    });
    assert_eq!(b.syndromes(), [ReceiveOutOfBounds]);
}

#[test]
fn a_missing_receive_can_be_made_fatal() {
    let (fabric, mut a, b) = pair();
    fabric.configure(|settings| settings.missing_receive_is_fatal = true);
    assert_eq!(a.run(wqe::send(&[])), General);
    b.broke(Rule::NoReceive);
}

#[test]
fn dma_to_a_freed_frame_is_the_fault_of_whoever_freed_it() {
    fails(Rule::Dma, SendBadStag, |a, b| {
        let (page, source) = a.local();
        let wqe = wqe::write(&[source], whole(b));
        page.release();
        wqe
    });
    let (_, mut a, mut b) = pair();
    let (page, target) = b.region(Rights::all());
    page.release();
    assert_eq!(a.run(wqe::write(&[a.local().1], target)), General);
    b.broke(Rule::Dma);
}

#[test]
fn an_mrs_pages_must_be_aligned_to_4_kib() {
    fails(Rule::Dma, SendBadStag, |a, b| {
        let mut command = a.mr_command(&Buffer::new(&a.function, 2), Rights::all());
        command.pages[0] += 512;
        wqe::write(&[a.register(command)], whole(b))
    });
}
