//! Arming, event queues, interrupts and extended doorbells.

use erdma::abi::command::*;
use erdma::abi::completion::{AsyncType, Ceqe, Syndrome};
use erdma::abi::doorbell::{self, CqDoorbell, EqDoorbell};
use erdma::abi::work::{Sge, WqeHeader};
use erdma_model::Rule;

use crate::rig::*;

fn arming(node: &Node) -> CqDoorbell {
    CqDoorbell::new()
        .with_cqn(CQN)
        .with_arm(true)
        .with_consumer(node.cq.index.into())
}

fn cq_events(node: &mut Node) -> Vec<u32> {
    std::iter::from_fn(|| node.eq.take_event())
        .map(|event: Ceqe| event.header.cqn())
        .collect()
}

fn rearm_eq(node: &Node) {
    let value = EqDoorbell::new()
        .with_arm(true)
        .with_consumer(node.eq.index.into());
    write64(
        &node.function,
        doorbell::EQ + doorbell::EQ_STRIDE,
        value.into_bits(),
    );
}

#[test]
fn an_armed_cq_posts_one_event_and_an_armed_eq_interrupts_once() {
    let (_, mut a, _b) = pair();
    a.run(wqe::nothing());
    write64(&a.function, doorbell::CQ, arming(&a).into_bits());
    assert_eq!(a.function.take_interrupts(), 0);
    a.post(wqe::nothing());
    a.post(wqe::nothing());
    assert_eq!(
        (cq_events(&mut a), a.function.take_interrupts()),
        (vec![CQN], 1 << EQN)
    );

    // Arming with entries unread fires at once, for a CQ and for an EQ.
    write64(&a.function, doorbell::CQ, arming(&a).into_bits());
    assert_eq!(a.function.take_interrupts(), 0);
    rearm_eq(&a);
    assert_eq!(
        (cq_events(&mut a), a.function.take_interrupts()),
        (vec![CQN], 1 << EQN)
    );
    rearm_eq(&a);
    assert_eq!(
        (
            a.function.take_interrupts(),
            a.function.counters().interrupts
        ),
        (0, 2)
    );
}

#[test]
fn solicited_arming_waits_for_a_solicited_receive_or_an_error() {
    let (_, mut a, mut b) = pair();
    let arm = |b: &Node| {
        write64(
            &b.function,
            doorbell::CQ,
            arming(b).with_solicited_only(true).into_bits(),
        );
    };
    (0..3).for_each(|_| b.receive(Sge::default()));
    for (solicited, events) in [(false, 0), (true, 1)] {
        arm(&b);
        a.post(wqe::edited(wqe::send(&[]), |it: &mut WqeHeader| {
            it.set_solicited(solicited)
        }));
        assert_eq!(cq_events(&mut b).len(), events);
    }
    b.completions();
    arm(&b);
    assert!(cq_events(&mut b).is_empty());
    b.move_to(IwarpState::Error);
    assert_eq!(cq_events(&mut b), [CQN]);
}

#[test]
fn commands_and_async_events_share_vector_zero() {
    let (_, mut a, _b) = pair();
    let arm = CqDoorbell::new()
        .with_arm(true)
        .with_consumer(a.command_cq.index.into());
    write64(&a.function, doorbell::COMMAND_CQ, arm.into_bits());
    a.rdma(RdmaOpcode::QueryDevice, ());
    assert!(a.command_eq.take_event::<Ceqe>().is_some());
    assert_eq!(a.function.take_interrupts(), 1);
    a.function.inject_event(AsyncType::Cq, 5);
    assert_eq!(
        (a.async_events(), a.function.take_interrupts()),
        (vec![(AsyncType::Cq, 5)], 1)
    );
}

#[test]
fn a_queue_with_extended_doorbells_is_rung_there_alone() {
    let (_, mut a, _b) = pair();
    let kinds = DoorbellKinds::all().bits();
    assert_eq!(a.common(CommonOpcode::AllocateDoorbells, kinds), None);
    a.broke(Rule::Command);
    let enable = ConfigureDevice::new().with_enable(true).with_page_shift(12);
    a.common(CommonOpcode::ConfigureDevice, enable).unwrap();
    let pages = DoorbellPages::from(a.common(CommonOpcode::AllocateDoorbells, kinds).unwrap()[0]);
    let mut command = a.qp_command(2);
    command.cq[0].set_extended_doorbells(true);
    (command.sq_doorbell_page, command.rq_doorbell_page) = (pages.sq(), pages.cq());
    assert_eq!(a.rdma(RdmaOpcode::CreateQp, command), None);
    a.broke(Rule::Number);
    a.create_qp(CreateQp {
        rq_doorbell_page: pages.rq(),
        ..command
    });

    a.move_to(IwarpState::Error);
    a.post(wqe::nothing());
    a.broke(Rule::Doorbell);
    a.receive(Sge::default());
    a.broke(Rule::Doorbell);
    for (ring, page) in [(&a.sq, pages.sq()), (&a.rq, pages.cq())] {
        write64(
            &a.function,
            usize::from(page) * PAGE + 128,
            ring.record.get(0),
        );
    }
    assert_eq!(a.syndromes(), [Syndrome::Flushed; 2]);

    let free = DoorbellCommand {
        kinds,
        rq: pages.rq(),
        sq: pages.sq(),
        reserved: 0,
        cq: pages.cq(),
    };
    assert_eq!(a.common(CommonOpcode::FreeDoorbells, free), None);
    a.broke(Rule::Number);
    a.rdma(RdmaOpcode::DestroyQp, 2u32).unwrap();
    assert_eq!(a.function.objects().doorbell_sets, 1);
    a.common(CommonOpcode::FreeDoorbells, free).unwrap();
    assert_eq!(a.function.objects().doorbell_sets, 0);
}

#[test]
fn a_command_cq_that_is_never_rung_does_not_lap() {
    let (_, mut a, _b) = pair();
    a.rings_command_cq = false;
    while a.command_cq.index < DEPTH {
        a.rdma(RdmaOpcode::QueryDevice, ()).unwrap();
    }
    a.submit(Module::Rdma, RdmaOpcode::QueryDevice as u8, &[]);
    assert_eq!(a.answer(), None);
    a.broke(Rule::Doorbell);
}
