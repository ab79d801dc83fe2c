//! The rules that RoCEv2 mode adds.

use erdma::abi::command::{CreateQp, QpTransition, RdmaOpcode};
use erdma::abi::roce::*;
use erdma_model::Fabric;
use erdma_model::Rule::{Command, Number};
use std::net::Ipv4Addr;

use crate::object_rules::{check, rdma};
use crate::rig::*;

#[test]
fn gids_handles_and_states_are_checked() {
    let fabric = Fabric::new();
    fabric.configure(|settings| (settings.roce, settings.quiet) = (true, true));
    let a = &mut Node::without_qp(&fabric, 1);

    let gid = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();
    let slot = GidSlot::new();
    check(
        a,
        rdma(RdmaOpcode::SetGid),
        SetGid { slot, gid },
        &[
            (Number, |it| it.slot.set_index(16)),
            (Command, |it| it.slot.set_ipv6(true)),
        ],
    );
    assert_eq!(a.rdma(RdmaOpcode::SetGid, SetGid { slot, gid }), None);
    a.broke(Number);

    let address = AddressVector {
        gid,
        ..Default::default()
    };
    let handle = AhCommand {
        pd: 1,
        number: 5,
        address,
    };
    check(
        a,
        rdma(RdmaOpcode::CreateAh),
        handle,
        &[
            (Number, |it| it.number = 1024),
            (Number, |it| it.address.gid_index = 1),
            (Command, |it| it.address.gid[0] = 0x20),
        ],
    );
    check(
        a,
        rdma(RdmaOpcode::DestroyAh),
        handle,
        &[(Number, |it| it.number = 6), (Number, |it| it.pd = 2)],
    );

    let create: CreateQp = a.qp_command(2);
    check(
        a,
        rdma(RdmaOpcode::CreateQp),
        create,
        &[
            (Command, |it| it.kind = 2),
            (Command, |it| it.shape[0].set_number(GSI_QPN)),
        ],
    );
    let modify = |state: RoceState| ModifyRoceQp {
        transition: QpTransition::new().with_qpn(2).with_state(state as u8),
        fields: QpFields::all().bits(),
        address,
        ..Default::default()
    };
    let opcode = rdma(RdmaOpcode::ModifyQp);
    check(
        a,
        opcode,
        modify(RoceState::Init),
        &[
            (Command, |it| {
                it.transition.set_state(RoceState::ReadyToReceive as u8)
            }),
            (Command, |it| it.transition.set_state(7)),
            (Command, |it| it.fields = 0),
        ],
    );
    check(
        a,
        opcode,
        modify(RoceState::ReadyToReceive),
        &[
            (Command, |it| it.fields ^= QpFields::RECEIVE_PSN.bits()),
            (Number, |it| it.address.gid_index = 1),
        ],
    );
    check(
        a,
        opcode,
        modify(RoceState::ReadyToSend),
        &[(Command, |it| it.fields ^= QpFields::SEND_PSN.bits())],
    );
}

#[test]
fn iwarp_mode_has_none_of_these_commands() {
    let (_, mut a, _b) = pair();
    for opcode in [
        RdmaOpcode::SetGid,
        RdmaOpcode::CreateAh,
        RdmaOpcode::QueryQp,
    ] {
        assert_eq!(a.rdma(opcode, 0u32), None);
        a.broke(Command);
    }
}
