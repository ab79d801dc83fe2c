//! Correct work does what it should, and breaks no rule.

use erdma::Machine;
use erdma::abi::command::*;
use erdma::abi::completion::{Cqe, Syndrome::*};
use erdma::abi::register::{RECEIVE_COUNTERS, SEND_COUNTERS};
use erdma::abi::work::{Opcode, Rights, Sge};
use erdma_model::LatePosts;

use crate::rig::*;

#[test]
fn a_send_gathers_its_sges_and_carries_its_immediate() {
    let (_, mut a, mut b) = pair();
    let ((source, from), (sink, to)) = (a.local(), b.region(Rights::LOCAL_WRITE));
    source.put(0, b"world hello ");
    b.receive(to);
    let send = wqe::send(&[part(from, 6, 6), part(from, 0, 0), part(from, 0, 5)]);
    assert_eq!(
        a.run(wqe::variant(send, Opcode::SendWithImmediate, [1, 2, 3, 4])),
        Success
    );
    assert_eq!(&sink.get::<[u8; 12]>(0), b"hello world\0");
    let [cqe] = b.completions()[..] else {
        panic!("one completion")
    };
    assert_eq!(header(&cqe).opcode(), Opcode::ReceiveWithImmediate as u8);
    assert_eq!(
        (cqe.length.get(), cqe.immediate, cqe.qpn.get()),
        (11, [4, 3, 2, 1], QPN)
    );
}

#[test]
fn wqes_straddle_the_rings_end_and_indexes_wrap_at_16_bits() {
    let (_, mut a, mut b) = pair();
    let (sink, to) = b.local();
    for round in 0..70_000u32 {
        b.receive(to);
        let first = a.sq.index;
        a.post(wqe::send_inline(&[round as u8; 70]));
        let index = |cqe: &Cqe| cqe.index.get();
        assert_eq!(
            a.completions().iter().map(index).collect::<Vec<_>>(),
            [u32::from(first)]
        );
        assert_eq!(
            b.completions().iter().map(index).collect::<Vec<_>>(),
            [round & 0xffff]
        );
        assert_eq!(sink.get::<[u8; 70]>(0), [round as u8; 70]);
    }
}

#[test]
fn writes_reads_and_atomics_reach_the_peers_region() {
    let (_, mut a, mut b) = pair();
    let ((ours, local), (theirs, remote)) = (a.region(Rights::all()), b.region(Rights::all()));
    let (local, remote) = (part(local, 0, 8), part(remote, 64, 8));
    ours.put(0, &40u64);
    assert_eq!(a.run(wqe::write(&[local], remote)), Success);
    for (operand, compare, old, new) in [
        (2, None, 40, 42),
        (7, Some(41), 42, 42),
        (7, Some(42), 42, 7),
    ] {
        assert_eq!(a.run(wqe::atomic(local, remote, operand, compare)), Success);
        assert_eq!((ours.get::<u64>(0), theirs.get::<u64>(64)), (old, new));
    }
    assert_eq!(a.run(wqe::read(local, remote)), Success);
    assert_eq!(ours.get::<u64>(0), 7);
    assert_eq!(b.completions(), []);

    let output = Buffer::new(&a.function, 1);
    let query = Query {
        output: output.bus(),
        output_length: 256,
        ..Default::default()
    };
    a.common(CommonOpcode::GetStats, query).unwrap();
    let Stats {
        header,
        send_requests,
        sent,
        received,
    } = output.get(0);
    assert_eq!(
        (header.magic, send_requests, sent.bytes, received.bytes),
        (0x5566, 5, 8, 32)
    );
    assert_eq!(a.function.read32(SEND_COUNTERS), 5);
    assert_eq!(a.function.read32(RECEIVE_COUNTERS + 8), 32);
}

#[test]
fn every_level_of_mtt_finds_the_same_bytes() {
    // Each table on the way to the chosen page uses a different entry.
    for (level, path) in [(1, &[9][..]), (2, &[3, 9]), (3, &[2, 3, 9])] {
        let (_, mut a, mut b) = pair();
        let (data, other) = (Buffer::new(&b.function, 1), Buffer::new(&b.function, 1));
        let (mut wanted, mut elsewhere) = (data.clone(), other.clone());
        for &entry in path.iter().rev() {
            let tables = [(); 2].map(|()| Buffer::new(&b.function, 1));
            tables
                .iter()
                .for_each(|table| table.put(0, &[elsewhere.bus(); 512]));
            tables[0].put(entry * 8, &wanted.bus());
            [wanted, elsewhere] = tables;
        }
        let page = path
            .iter()
            .fold(0, |page, entry| page * 512 + *entry as u32);
        let mut command = b.mr_command(&wanted, Rights::REMOTE_WRITE);
        command.identity.set_version((level > 1).into());
        command.mtt = command.mtt.with_level(level).with_page_count(page + 1);
        (command.start, command.length) = (START + 100, (page + 1) * PAGE as u32 - 100);
        let region = b.register(command);
        let (source, from) = a.local();
        source.put(0, b"leftright");
        let target = part(region, u64::from(page) * PAGE as u64 - 104, 9);
        assert_eq!(a.run(wqe::write(&[part(from, 0, 9)], target)), Success);
        assert_eq!(
            (&other.get::<[u8; 4]>(PAGE - 4), &data.get::<[u8; 5]>(0)),
            (b"left", b"right")
        );
    }
}

#[test]
fn a_dma_mr_works_though_its_valid_bit_is_clear() {
    let (_, mut a, mut b) = pair();
    let ((source, from), sink) = (a.local(), Buffer::new(&b.function, 1));
    let mut command = b.mr_command(&sink, Rights::REMOTE_WRITE);
    command.identity.set_valid(false);
    command.access.set_kind(MrType::Dma as u8);
    let remote = Sge {
        address: sink.bus(),
        ..b.register(command)
    };
    source.put(0, b"data");
    assert_eq!(a.run(wqe::write(&[from], remote)), Success);
    assert_eq!(&sink.get::<[u8; 4]>(0), b"data");
}

#[test]
fn a_fast_registration_copies_its_table_and_ends_in_three_ways() {
    let (_, mut a, mut b) = pair();
    let ((table, stag), sink) = (a.fast_mr(), Buffer::new(&a.function, 1));
    let (source, remote) = b.region(Rights::REMOTE_READ);
    source.put(0, b"data");
    table.put(0, &sink.bus());
    assert_eq!(a.run(wqe::register(stag + 1, 4, 1, &[])), Success);
    table.put(0, &0u64);
    let read = wqe::read(
        Sge {
            address: START,
            length: 4,
            stag: stag + 1,
        },
        part(remote, 0, 4),
    );
    assert_eq!(
        a.run(wqe::variant(
            read,
            Opcode::ReadWithInvalidate,
            stag.to_le_bytes()
        )),
        Success
    );
    assert_eq!(&sink.get::<[u8; 4]>(0), b"data");

    // A valid MR cannot be registered, so each success shows that the last one was ended.
    assert_eq!(a.run(wqe::register(stag, 4, 1, &[sink.bus()])), Success);
    a.receive(Sge::default());
    b.post(wqe::variant(
        wqe::send(&[]),
        Opcode::SendWithInvalidate,
        stag.to_le_bytes(),
    ));
    assert_eq!(a.completions()[0].immediate, stag.to_be_bytes());
    for _ in 0..2 {
        assert_eq!(a.run(wqe::register(stag, 4, 1, &[sink.bus()])), Success);
        assert_eq!([(); 2].map(|()| a.run(wqe::invalidate(stag))), [Success; 2]);
    }
}

#[test]
fn a_send_waits_for_the_peer_to_connect_and_then_for_a_receive() {
    let (_, mut a, mut b) = unconnected_pair();
    a.post(wqe::send(&[]));
    a.post(wqe::nothing());
    connect(&mut a, &mut b);
    b.rdma(RdmaOpcode::QueryDevice, ());
    assert_eq!(
        (a.syndromes(), a.function.counters().held_sends),
        (vec![], 1)
    );
    b.receive(Sge::default());
    assert_eq!(
        (a.syndromes(), b.syndromes()),
        (vec![Success; 2], vec![Success])
    );
}

#[test]
fn work_for_a_peer_that_has_gone_runs_out_of_retries() {
    let endings: [fn(&mut Node); 4] = [
        |peer| assert!(peer.move_to(IwarpState::Closing).is_some()),
        |peer| assert!(peer.rdma(RdmaOpcode::DestroyQp, QPN).is_some()),
        |peer| peer.function.break_qp(QPN),
        |peer| peer.function.power_off(),
    ];
    for end in endings {
        let (_, mut a, mut b) = pair();
        a.post(wqe::unsignalled(wqe::send(&[])));
        a.post(wqe::unsignalled(wqe::nothing()));
        end(&mut b);
        assert_eq!(a.syndromes(), [RetriesExceeded, Flushed]);
    }
}

#[test]
fn stopping_flushes_once_and_later_posts_wait_for_reflush() {
    let (fabric, mut a, _b) = pair();
    a.post(wqe::unsignalled(wqe::nothing()));
    a.post(wqe::unsignalled(wqe::send(&[])));
    a.receive(Sge::default());
    for (state, flushed) in [(IwarpState::Closing, 2), (IwarpState::Error, 0)] {
        a.move_to(state).unwrap();
        assert_eq!(a.syndromes(), vec![Flushed; flushed]);
    }
    a.post(wqe::nothing());
    a.post(wqe::nothing());
    a.receive(Sge::default());
    assert_eq!(a.syndromes(), []);
    for (sq_producer, rq_producer, flushed) in [(3, 1, 1), (4, 2, 2), (4, 2, 0), (1, 0, 0)] {
        a.rdma(
            RdmaOpcode::Reflush,
            Reflush {
                qpn: QPN,
                sq_producer,
                rq_producer,
            },
        )
        .unwrap();
        assert_eq!(a.syndromes(), vec![Flushed; flushed]);
    }
    fabric.configure(|settings| settings.late_posts = LatePosts::Flushed);
    assert_eq!(a.run(wqe::unsignalled(wqe::nothing())), Flushed);
}

#[test]
fn deferred_work_runs_a_step_at_a_time() {
    let (fabric, mut a, _b) = pair();
    fabric.configure(|settings| {
        (settings.defer_work_requests, settings.defer_commands) = (true, true)
    });
    a.post(wqe::nothing());
    a.post(wqe::nothing());
    a.submit(Module::Rdma, RdmaOpcode::QueryDevice as u8, &[]);
    assert_eq!(a.answer(), None);
    for (answered, completed) in [(true, 0), (false, 1), (false, 1)] {
        assert!(fabric.step());
        assert_eq!(
            (a.answer().is_some(), a.syndromes().len()),
            (answered, completed)
        );
    }
    assert!(!fabric.step());
}

#[test]
fn a_long_batch_ends_inside_its_doorbell() {
    let (_, mut a, mut b) = pair();
    let [local, remote] = [&mut a, &mut b].map(|node| {
        let mut command = node.mr_command(&Buffer::new(&node.function, 256), Rights::all());
        command.mtt.set_page_shift(20);
        node.register(RegisterMr {
            length: 1 << 20,
            ..command
        })
    });
    (1..40).for_each(|_| _ = a.stage(wqe::write(&[local], remote)));
    a.post(wqe::write(&[local], remote));
    assert_eq!(a.syndromes(), [Success; 40]);
}
