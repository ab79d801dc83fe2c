//! Each bad command is refused and reported, and changes nothing.

use erdma::abi::command::*;
use erdma::abi::work::Rights;
use erdma_model::Rule::{self, Command, Connection, Dma, Number};
use zerocopy::{Immutable, IntoBytes};

use crate::rig::*;

type Mistakes<'a, T> = &'a [(Rule, fn(&mut T))];

/// Tries `good` with each mistake made in it, and then as it is.
#[track_caller]
pub fn check<T>(node: &mut Node, (module, opcode): (Module, u8), good: T, mistakes: Mistakes<T>)
where
    T: IntoBytes + Immutable + Copy,
{
    let before = node.function.objects();
    for (row, (rule, spoil)) in mistakes.iter().enumerate() {
        let mut command = good;
        spoil(&mut command);
        node.submit(module, opcode, command.as_bytes());
        assert_eq!(
            (node.answer(), node.function.objects()),
            (Some(None), before),
            "row {row}"
        );
        node.broke(*rule);
    }
    node.submit(module, opcode, good.as_bytes());
    assert!(node.answer().flatten().is_some());
}

pub fn rdma(opcode: RdmaOpcode) -> (Module, u8) {
    (Module::Rdma, opcode as u8)
}

#[test]
fn create_eq() {
    let (_, mut a, _b) = pair();
    let good = a.eq_command(2);
    let mistakes: Mistakes<EqCommand> = &[
        (Number, |it| it.eqn = 0),
        (Number, |it| it.eqn = EQN),
        (Number, |it| it.eqn = 32),
        (Number, |it| it.vector = 32),
        (Command, |it| it.kind = EqType::Async as u8),
        (Command, |it| it.ring = 0),
        (Command, |it| it.log_depth = 40),
        (Dma, |it| it.log_depth = 15),
    ];
    check(
        &mut a,
        (Module::Common, CommonOpcode::CreateEq as u8),
        good,
        mistakes,
    );
    let mistakes: Mistakes<EqCommand> = &[(Number, |it| it.eqn = EQN), (Number, |it| it.eqn = 3)];
    check(
        &mut a,
        (Module::Common, CommonOpcode::DestroyEq as u8),
        good,
        mistakes,
    );
}

#[test]
fn create_cq() {
    let (_, mut a, _b) = pair();
    let good = a.cq_command(2);
    let mistakes: Mistakes<CreateCq> = &[
        (Number, |it| it.shape.set_cqn(0)),
        (Number, |it| it.shape.set_cqn(CQN)),
        (Number, |it| it.shape.set_cqn(16384)),
        (Number, |it| it.mtt.set_eqn(2)),
        (Number, |it| it.mtt.set_extended_doorbell(true)),
        (Command, |it| it.shape.set_log_depth(17)),
        (Command, |it| it.shape.set_log_depth(8)),
        (Command, |it| it.first_page_offset = 32),
        (Command, |it| it.mtt.set_page_count(2)),
        (Command, |it| (it.address_low, it.address_high) = (0, 0)),
        (Command, |it| it.record = 0),
        (Dma, |it| it.record += 4),
        (Dma, |it| it.address_high = 0),
    ];
    check(&mut a, rdma(RdmaOpcode::CreateCq), good, mistakes);
    check(
        &mut a,
        rdma(RdmaOpcode::DestroyCq),
        2u32,
        &[(Number, |it| *it = CQN), (Number, |it| *it = 3)],
    );
}

#[test]
fn create_qp() {
    let (_, mut a, _b) = pair();
    let good = a.qp_command(2);
    let mistakes: Mistakes<CreateQp> = &[
        (Number, |it| it.shape[0].set_number(0)),
        (Number, |it| it.shape[0].set_number(QPN)),
        (Number, |it| it.shape[0].set_number(8192)),
        (Number, |it| it.shape[1].set_number(131_072)),
        (Number, |it| it.cq[1].set_cqn(2)),
        (Command, |it| it.shape[0].set_log_depth(16)),
        (Command, |it| it.shape[1].set_log_depth(8)),
        (Command, |it| it.mtt[0].set_page_count(5)),
        (Command, |it| it.address[1] = 0),
        (Command, |it| it.address[0] += 32),
    ];
    check(&mut a, rdma(RdmaOpcode::CreateQp), good, mistakes);
    check(
        &mut a,
        rdma(RdmaOpcode::DestroyQp),
        2u32,
        &[(Number, |it| *it = 3)],
    );
}

#[test]
fn register_mr() {
    let (_, mut a, _b) = pair();
    let (page, _) = a.region(Rights::all());
    let good = a.mr_command(&page, Rights::all());
    let mistakes: Mistakes<RegisterMr> = &[
        (Number, |it| it.identity.set_index(1)),
        (Number, |it| it.identity.set_index(16384)),
        (Number, |it| it.access.set_pd(131_072)),
        (Command, |it| it.start += 1),
        (Command, |it| it.mtt.set_page_count(5)),
        (Command, |it| it.mtt.set_page_shift(11)),
        (Command, |it| it.mtt.set_level(2)),
        (Command, |it| it.access.set_kind(3)),
        (Command, |it| it.access.set_kind(MrType::FastRegister as u8)),
        (Command, |it| {
            (it.mtt, it.pages[0]) = (it.mtt.with_level(1), 0)
        }),
        (Dma, |it| (it.mtt, it.pages[0]) = (it.mtt.with_level(1), 8)),
    ];
    check(&mut a, rdma(RdmaOpcode::RegisterMr), good, mistakes);
    let stale_key = good.identity.with_key(0);
    check(
        &mut a,
        rdma(RdmaOpcode::DeregisterMr),
        stale_key,
        &[(Number, |it| it.set_index(9))],
    );
}

#[test]
fn both_ends_must_describe_one_connection() {
    let (_, mut a, mut b) = unconnected_pair();
    a.rdma(RdmaOpcode::ModifyQp, a.connection(&b)).unwrap();
    let mut good = b.connection(&a);
    // The peer's FIN may have come already.
    good.receive_next += 1;
    let mistakes: Mistakes<ModifyQp> = &[
        (Connection, |it| it.peer_cookie = QPN),
        (Connection, |it| it.peer_cookie += 1),
        (Connection, |it| it.local_address[3] += 1),
        (Connection, |it| it.remote_port += 1),
        (Connection, |it| it.send_next -= 28),
        (Connection, |it| it.receive_next += 1),
        (Command, |it| {
            it.transition.set_state(IwarpState::ReadyToReceive as u8)
        }),
        (Number, |it| it.transition.set_qpn(2)),
    ];
    check(&mut b, rdma(RdmaOpcode::ModifyQp), good, mistakes);
    assert_eq!(b.rdma(RdmaOpcode::ModifyQp, good), None);
    b.broke(Command);
    assert_eq!(
        b.rdma(
            RdmaOpcode::Reflush,
            Reflush {
                qpn: QPN,
                ..Default::default()
            }
        ),
        None
    );
    b.broke(Command);
}

#[test]
fn what_the_capabilities_do_not_offer_is_refused() {
    let (fabric, mut a, _b) = pair();
    let flags =
        |a: &mut Node| Capabilities0::from(a.rdma(RdmaOpcode::QueryDevice, ()).unwrap()[0]).flags();
    assert_eq!(flags(&mut a), 0b1010_1000);
    fabric.configure(|it| {
        (it.atomics, it.multi_level_mtt, it.extended_doorbells) = (false, false, false)
    });
    assert_eq!(flags(&mut a), 0);

    let (page, sge) = a.region(Rights::all());
    page.put(0, &page.bus());
    let mut two_levels = a.mr_command(&page, Rights::all());
    two_levels.identity.set_version(1);
    two_levels.mtt.set_level(2);
    for (module, opcode, body) in [
        (
            Module::Rdma,
            RdmaOpcode::RegisterMr as u8,
            two_levels.as_bytes(),
        ),
        (Module::Common, CommonOpcode::ConfigureDevice as u8, &[0; 4]),
        (Module::Rdma, RdmaOpcode::QueryQpContext as u8, &[]),
        (Module::Rdma, 99, &[]),
    ] {
        a.submit(module, opcode, body);
        assert_eq!(a.answer(), Some(None));
        a.broke(Command);
    }
    a.post(wqe::atomic(sge, sge, 0, None));
    a.broke(Rule::WorkRequest);
}
