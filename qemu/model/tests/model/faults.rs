//! What a test can do to an in-process function: its commands, power, frames, clock and link.

use std::time::Duration;

use erdma::Machine;
use erdma::abi::command::{Module, RdmaOpcode};
use erdma::abi::register::{CONTROL, CONTROL_RESET, STATUS, STATUS_INIT_DONE};
use erdma_model::{CommandFault, Commands, Fabric, Port};
use smoltcp::phy::{Device, RxToken, TxToken};
use smoltcp::time::Instant;
use zerocopy::IntoBytes;

use crate::rig::*;

#[test]
fn a_command_can_be_refused_ignored_or_left_unanswered() {
    for (fault, answer, cqs) in [
        (CommandFault::Refuse, Some(None), 1),
        (CommandFault::Ignore, None, 1),
        (CommandFault::LoseAnswer, None, 2),
    ] {
        for commands in [Commands::Nth(1), Commands::Rdma(RdmaOpcode::CreateCq)] {
            let (_, mut a, _b) = pair();
            a.function.fail_commands(commands, fault);
            assert!(a.rdma(RdmaOpcode::QueryDevice, ()).is_some());
            a.submit(
                Module::Rdma,
                RdmaOpcode::CreateCq as u8,
                a.cq_command(2).as_bytes(),
            );
            assert_eq!((a.answer(), a.function.objects().cqs), (answer, cqs));
            assert!(a.rdma(RdmaOpcode::QueryDevice, ()).is_some());
            a.function.clear_faults();
            assert!(a.rdma(RdmaOpcode::CreateCq, a.cq_command(3)).is_some());
        }
    }
}

#[test]
fn a_function_can_ignore_a_reset_and_lose_its_power() {
    let (_, mut a, _b) = pair();
    a.function.ignore_control();
    write32(&a.function, CONTROL, CONTROL_RESET);
    assert_eq!(a.function.read32(STATUS), STATUS_INIT_DONE);
    a.function.power_off();
    a.post(wqe::nothing());
    assert_eq!((a.function.read32(STATUS), a.completions()), (!0, vec![]));
    a.function.power_on();
    assert_eq!(
        (a.function.read32(STATUS), a.function.objects()),
        (0, Default::default())
    );
}

#[test]
fn counters_count() {
    let (_, mut a, _b) = pair();
    let before = a.function.counters();
    a.stage(wqe::unsignalled(wqe::nothing()));
    a.post(wqe::nothing());
    a.function.read32(STATUS);
    let after = a.function.counters();
    assert_eq!(
        (after.doorbells - before.doorbells, after.wqes, after.cqes),
        (1, 2, 1)
    );
    assert_eq!(after.register_reads - before.register_reads, 1);
}

#[test]
fn frames_come_dirty_fail_on_demand_and_fragment() {
    let function = Fabric::new().add_function([2; 6], 16 * PAGE);
    function.fail_allocation(Some(1));
    let first = Buffer::dirty(&function, 4);
    assert!(!first.get::<[u8; 4 * PAGE]>(0).contains(&0));
    assert_eq!((function.allocate(1), function.frames_in_use()), (None, 4));
    first.release();
    function.fragment();
    assert_eq!(function.allocate(2), None);
    assert_eq!(std::iter::from_fn(|| function.allocate(1)).count(), 8);
}

#[test]
fn the_clock_moves_only_as_told() {
    let fabric = Fabric::new();
    let function = fabric.add_function([2; 6], PAGE);
    fabric.advance(Duration::from_secs(5));
    assert_eq!([(); 2].map(|()| function.now().as_secs()), [5, 5]);
    fabric.set_tick(Duration::from_secs(1));
    assert_eq!([(); 2].map(|()| function.now().as_secs()), [5, 6]);
    assert_eq!(fabric.time().as_secs(), 7);
}

#[test]
fn the_switch_delivers_by_address_while_the_link_is_up() {
    let fabric = Fabric::new();
    let mut ports = [2, 4, 6].map(|id| fabric.port([id; 6]));
    let mut send = |to: u8, link_up: bool| {
        ports[1].set_link(link_up);
        ports[0]
            .transmit(Instant::ZERO)
            .unwrap()
            .consume(60, |frame| frame.fill(to));
        let waiting = ports.each_ref().map(Port::has_frame);
        for (frame, _) in ports
            .iter_mut()
            .filter_map(|port| port.receive(Instant::ZERO))
        {
            frame.consume(|frame| assert_eq!(frame, [to; 60]));
        }
        waiting
    };
    assert_eq!(send(4, true), [false, true, false]);
    assert_eq!(send(0xff, true), [false, true, true]);
    assert_eq!(send(0xff, false), [false, false, true]);
}
