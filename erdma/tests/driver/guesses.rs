//! Adapters that are as awkward as their drivers allow, and the options that suit them.

use crate::rig::*;
use erdma::abi::command::CommonOpcode;
use erdma::abi::completion::AsyncType;
use erdma::{Device, DeviceOptions, Event, QpOptions, QpState, Sge};
use erdma_model::{CommandFault, Commands, Crash, Rule, Tuning};
use std::time::Duration;

fn open(fabric: &Strict, number: u8, change: impl FnOnce(&mut DeviceOptions)) -> Node {
    let mut options = DeviceOptions::default();
    change(&mut options);
    Node::open(fabric.function(number), options)
}

#[test]
fn a_kernel_that_polls_rings_the_command_cq_for_many_laps() {
    let fabric = Strict::new();
    let mut node = fabric.node(1);
    for _ in 0..2000 {
        node.run(|device, _| device.set_mtu(1500)).unwrap();
    }
}

#[test]
fn the_transport_is_tuned_as_the_vendor_does_unless_that_is_refused_or_turned_off() {
    let fabric = Strict::new();
    let tuned = fabric.node(1);
    let Tuning {
        retransmissions,
        delayed_acks,
    } = tuned.function.tuning();
    assert_eq!((retransmissions, delayed_acks), (Some(24), Some(0)));

    let left = open(&fabric, 2, |it| {
        (it.retransmissions, it.delayed_acks) = (None, true)
    });
    assert_eq!(left.function.tuning(), Tuning::default());

    let function = fabric.function(3);
    for opcode in [
        CommonOpcode::SetRetransmissions,
        CommonOpcode::SetExtendedAttributes,
    ] {
        function.fail_commands(Commands::Common(opcode), CommandFault::Refuse);
    }
    let _device = Device::open(function.clone(), Default::default()).unwrap();
    assert_eq!(function.counters().refused_commands, 2);
}

#[test]
fn no_command_follows_the_event_queues_until_the_start_delay_is_over() {
    let fabric = Strict::new();
    fabric.0.set_tick(Duration::ZERO);
    let (function, mut options) = (fabric.function(1), DeviceOptions::default());
    options.start_delay = Duration::from_millis(500);
    let mut opening = Device::begin_open(function.clone(), options);
    let mut poll_after = |milliseconds| {
        fabric.0.advance(Duration::from_millis(milliseconds));
        (0..20).find_map(|_| opening.poll())
    };
    assert!(poll_after(0).is_none() && poll_after(499).is_none());
    assert_eq!(
        (function.objects().eqs, function.counters().commands),
        (1, 1)
    );
    poll_after(1).unwrap().unwrap();
}

#[test]
fn qps_that_stop_together_are_flushed_after_one_delay() {
    const DELAY: Duration = Duration::from_micros(100);
    let fabric = Strict::new();
    let mut node = open(&fabric, 1, |it| it.flush_delay = DELAY);
    let ends = [(); 3].map(|()| node.end(QpOptions::new(4, 1)));
    fabric.0.set_tick(Duration::ZERO);
    let before = node.function.counters().commands;
    let stops = ends
        .each_ref()
        .map(|it| it.qp.handle().stop(QpState::Error));
    for (pause, commands) in [(Duration::ZERO, 3), (DELAY / 2, 3), (DELAY / 2, 6)] {
        fabric.0.advance(pause);
        (0..5).for_each(|_| node.device.step());
        assert_eq!(node.function.counters().commands - before, commands);
    }
    assert_eq!(stops.map(|mut it| it.poll()), [Some(Ok(())); 3]);
}

#[test]
fn each_receive_can_have_a_doorbell_of_its_own() {
    let fabric = Strict::with(|settings| settings.doorbell_for_each_receive = true);
    for (number, batches, broken) in [(1, false, None), (2, true, Some(Rule::Doorbell))] {
        let mut node = open(&fabric, number, |it| it.batch_receives = batches);
        let mut end = node.end(QpOptions::new(4, 8));
        for count in [1, 5] {
            (0..count).for_each(|_| end.qp.post_receive(Sge::EMPTY, 0).unwrap());
            end.qp.ring();
        }
        assert_eq!(fabric.0.take_violations().pop().map(|it| it.rule), broken);
        assert_eq!(node.function.counters().rqes, if batches { 1 } else { 6 });
    }
}

#[test]
fn an_adapter_that_forgets_that_it_has_started_is_not_taken_for_dead() {
    let fabric = Strict::with(|settings| settings.forgets_init_done = true);
    let mut node = fabric.node(1);
    node.function.inject_event(AsyncType::Cq, 1);
    assert!(matches!(
        node.device.poll_event(),
        Some(Event::CqError { .. })
    ));
    node.function.hold();
    let slow = node.device.set_mtu(1500);
    for _ in 0..3 {
        node.device.step();
        fabric.0.advance(Duration::from_secs(1));
    }
    assert!(node.function.let_one_pass());
    assert_eq!(node.device.wait(slow), Ok(()));
}

#[test]
fn without_its_status_only_a_time_out_fails_an_adapter() {
    let fabric = Strict::new();
    let mut node = open(&fabric, 1, |it| it.watch_status = false);
    node.function.crash(Crash::Reported);
    assert!(matches!(
        node.device.poll_event(),
        Some(Event::QpError { .. })
    ));
    fabric.0.set_tick(Duration::from_millis(100));
    let outcome = node.run(|device, _| device.set_mtu(1500));
    assert_eq!(outcome, Err(erdma::Error::Timeout("ConfigureMtu")));
    assert_eq!(node.device.poll_event(), Some(Event::Unresponsive));
}
