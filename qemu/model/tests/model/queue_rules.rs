//! Each misuse of a register, a doorbell or a ring is reported.

use erdma::Machine;
use erdma::abi::command::*;
use erdma::abi::completion::{AsyncType, Syndrome::*};
use erdma::abi::doorbell::{self, CqDoorbell, SqDoorbell};
use erdma::abi::register::*;
use erdma::abi::work::Sge;
use erdma_model::{Fabric, Rule};

use crate::rig::*;

fn sq_doorbell(qpn: u32, producer: u16) -> u64 {
    SqDoorbell::new()
        .with_qpn(qpn)
        .with_producer(producer)
        .into_bits()
}

#[test]
fn registers_take_only_their_own_width_direction_and_order() {
    let node = Node::cold(&Fabric::new(), 1);
    let function = &node.function;
    assert_eq!(
        [MAC_HIGH, MAC_LOW].map(|it| function.read32(it)),
        [0x0200, 1]
    );
    let mistakes: [&dyn Fn(); 8] = [
        &|| assert_eq!(function.read32(CONTROL), !0),
        &|| write32(function, STATUS, 0),
        &|| write64(function, AEQ_LOW, 0),
        &|| write32(function, AEQ_RECORD, 0),
        &|| write32(function, CONTROL, CONTROL_INIT | CONTROL_RESET),
        &|| write32(function, CONTROL, CONTROL_INIT),
        &|| {
            node.program();
            (0..2).for_each(|_| write32(function, CONTROL, CONTROL_INIT));
        },
        &|| write32(function, AEQ_DEPTH, 1),
    ];
    for mistake in mistakes {
        mistake();
        node.broke(Rule::Register);
    }
}

#[test]
fn a_doorbell_needs_start_up_a_whole_write_and_a_queue() {
    let (fabric, a, _b) = pair();
    let cold = Node::cold(&fabric, 3);
    write64(&cold.function, doorbell::AEQ, 0);
    cold.broke(Rule::Doorbell);
    write32(&a.function, doorbell::SQ, 0);
    a.broke(Rule::Doorbell);
    for (offset, value) in [
        (doorbell::SQ + 4, sq_doorbell(QPN, 0)),
        (doorbell::SQ, sq_doorbell(9, 0)),
        (doorbell::RQ, sq_doorbell(9, 0)),
        (doorbell::CQ, CqDoorbell::new().with_cqn(9).into_bits()),
        (doorbell::EQ + 9 * doorbell::EQ_STRIDE, 0),
        (BAR0_SIZE, 0),
    ] {
        write64(&a.function, offset, value);
        a.broke(Rule::Doorbell);
    }
}

#[test]
fn a_reset_forgets_everything_and_excuses_only_a_late_interrupt_handler() {
    let (_, mut a, _b) = pair();
    a.receive(Sge::default());
    write32(&a.function, CONTROL, CONTROL_RESET);
    assert_eq!(a.function.read32(STATUS), STATUS_RESET_DONE);
    assert_eq!(
        (a.function.objects(), a.completions()),
        (Default::default(), vec![])
    );
    write64(&a.function, doorbell::AEQ, 0);
    a.post(wqe::nothing());
    a.broke(Rule::Doorbell);
}

#[test]
fn a_producer_index_may_not_go_back_overrun_or_split_an_entry() {
    let (_, mut a, _b) = pair();
    a.run(wqe::nothing());
    for (ring, offset, value) in [
        (&a.sq, doorbell::SQ, sq_doorbell(QPN, 0)),
        (&a.sq, doorbell::SQ, sq_doorbell(QPN, DEPTH + 2)),
        (&a.rq, doorbell::RQ, sq_doorbell(QPN, DEPTH + 1)),
        (
            &a.command_sq,
            doorbell::COMMAND_SQ,
            sq_doorbell(0, a.command_sq.index + 1),
        ),
    ] {
        a.ring(ring, offset, value);
        a.broke(Rule::ProducerIndex);
    }
    a.stage(wqe::send_inline(&[0; 40]));
    a.ring(&a.sq, doorbell::SQ, sq_doorbell(QPN, 2));
    a.broke(Rule::ProducerIndex);
    assert_eq!(a.async_events(), [(AsyncType::QpFatal, QPN)]);
}

#[test]
fn nor_may_one_in_a_reflush() {
    let (_, mut a, _b) = pair();
    a.move_to(IwarpState::Error);
    let command = Reflush {
        qpn: QPN,
        sq_producer: 0,
        rq_producer: u32::from(DEPTH) + 1,
    };
    assert_eq!(a.rdma(RdmaOpcode::Reflush, command), None);
    a.broke(Rule::ProducerIndex);
}

#[test]
fn unsignalled_wqes_keep_their_room_in_the_ring() {
    let (_, mut a, _b) = pair();
    (0..DEPTH).for_each(|_| a.post(wqe::unsignalled(wqe::nothing())));
    a.ring(&a.sq, doorbell::SQ, sq_doorbell(QPN, DEPTH + 1));
    a.broke(Rule::ProducerIndex);
}

#[test]
fn a_header_must_agree_with_its_place() {
    // A WQE and an RQE both have their index in the first half-word, and the QPN in the third.
    for (offset, doorbell) in [0, 4]
        .into_iter()
        .flat_map(|it| [(it, doorbell::SQ), (it, doorbell::RQ)])
    {
        let (_, mut a, _b) = pair();
        let value = a.stage(wqe::nothing());
        a.rq.page.put(0, &value);
        let ring = if doorbell == doorbell::SQ {
            &a.sq
        } else {
            &a.rq
        };
        ring.page.put(offset, &9u16);
        a.ring(ring, doorbell, value);
        a.broke(Rule::Header);
    }
    let (_, mut a, _b) = pair();
    a.command_sq.append(&[0; 128]);
    a.ring(
        &a.command_sq,
        doorbell::COMMAND_SQ,
        a.command_sq.index.into(),
    );
    assert_eq!(a.answer(), Some(None));
    a.broke(Rule::Header);
}

#[test]
fn a_record_may_be_newer_than_its_doorbell_but_not_older() {
    let (_, mut a, _b) = pair();
    let [first, second, third] = [(); 3].map(|()| a.stage(wqe::nothing()));
    a.sq.record.put(0, &second);
    write64(&a.function, doorbell::SQ, first);
    write64(&a.function, doorbell::SQ, third);
    a.broke(Rule::Record);
    a.rq.page.put(0, &first);
    write64(&a.function, doorbell::RQ, first);
    a.broke(Rule::Record);
}

#[test]
fn a_rings_table_may_not_change() {
    let (_, mut a, _b) = pair();
    let table = Buffer::new(&a.function, 1);
    table.put(0, &a.sq.page.bus());
    let mut command = a.qp_command(2);
    command.address[0] = table.bus();
    command.mtt[0].set_level(1);
    a.create_qp(command);
    a.post(wqe::nothing());
    table.put(0, &a.rq.page.bus());
    a.post(wqe::nothing());
    assert_eq!(a.function.take_violations()[0].rule, Rule::RingTable);
}

/// Moves both nodes on to a second pair of QPs, on the same ring pages as the first.
fn share_rings(a: &mut Node, b: &mut Node) {
    a.sq.record = Buffer::new(&a.function, 1);
    a.create_qp(a.qp_command(2));
    b.create_qp(b.qp_command(2));
    connect(a, b);
}

#[test]
fn qps_may_hold_one_send_ring_in_turn() {
    let (_, mut a, mut b) = pair();
    a.post(wqe::unsignalled(wqe::nothing()));
    assert_eq!(a.run(wqe::nothing()), Success);
    let first = a.sq.clone();
    share_rings(&mut a, &mut b);
    assert_eq!([(); 3].map(|()| a.run(wqe::nothing())), [Success; 3]);
    (a.qpn, a.sq) = (QPN, first);
    assert_eq!(a.run(wqe::nothing()), Success);
}

#[test]
fn a_wqe_overwritten_before_it_ran_is_reported() {
    let (_, mut a, mut b) = pair();
    a.post(wqe::send(&[]));
    share_rings(&mut a, &mut b);
    assert_eq!(a.run(wqe::nothing()), Success);
    b.qpn = QPN;
    b.receive(Sge::default());
    assert_eq!(a.syndromes(), [SendBadWqe]);
    a.broke(Rule::Overwritten);
}

#[test]
fn so_is_an_unsignalled_one_that_no_completion_has_covered() {
    let endings: [fn(&mut Node); 3] = [
        |a| assert_eq!(a.run(wqe::nothing()), Success),
        |a| assert!(a.move_to(IwarpState::Error).is_some()),
        |a| assert!(a.rdma(RdmaOpcode::DestroyQp, QPN).is_some()),
    ];
    for end in endings {
        let (_, mut a, mut b) = pair();
        a.post(wqe::unsignalled(wqe::nothing()));
        let first = a.sq.clone();
        share_rings(&mut a, &mut b);
        assert_eq!(a.run(wqe::nothing()), Success);
        (a.qpn, a.sq) = (QPN, first);
        end(&mut a);
        a.broke(Rule::Overwritten);
    }
}

#[test]
fn so_is_an_rqe() {
    let (_, mut a, mut b) = pair();
    b.receive(Sge::default());
    b.rq.page.put(16, &1u64);
    a.post(wqe::send(&[]));
    b.broke(Rule::Overwritten);
}

#[test]
fn a_ring_must_stay_allocated_until_it_is_destroyed() {
    let (_, mut a, _b) = pair();
    a.cq.page.release();
    a.post(wqe::nothing());
    a.broke(Rule::Dma);
    assert_eq!(a.async_events(), [(AsyncType::Cq, CQN)]);
    a.rq.record.release();
    for (opcode, number) in [(RdmaOpcode::DestroyQp, QPN), (RdmaOpcode::DestroyCq, CQN)] {
        a.rdma(opcode, number).unwrap();
        a.broke(Rule::Dma);
    }
    a.cq.page.release();
    a.broke(Rule::Dma);
}

#[test]
fn a_cq_can_be_required_to_hold_a_flush() {
    let (fabric, mut a, _b) = pair();
    fabric.configure(|settings| settings.cq_must_hold_a_flush = true);
    (0..DEPTH).for_each(|_| a.receive(Sge::default()));
    a.create_qp(a.qp_command(2));
    a.post(wqe::nothing());
    a.broke(Rule::CqTooSmall);
}
