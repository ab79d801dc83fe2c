//! An adapter that fails is reset, and the appliance serves again.

use erdma::abi::command::{CommonOpcode, RdmaOpcode};
use erdma_model::{CommandFault, Commands, Crash};

use crate::harness::*;

#[test]
fn a_crashed_adapter_is_reset_and_nothing_is_lost_or_leaked() {
    for cores in [1, 3] {
        let lab = Setup::standard(cores, "").start();
        let before = lab.holdings();
        for (round, crash) in (0..).zip([Crash::Reported, Crash::Silent, Crash::Reported]) {
            let mut controller = lab.connect_queues(2, 32);
            for namespace in [RAM, FULL] {
                controller.io[0].ok(namespace.write(round, &namespace.pattern(round, 1)));
                for queue in &mut controller.io {
                    (queue.submit(namespace.write(100, &namespace.pattern(9, 64)))).unwrap();
                    queue.submit(namespace.read(100, 64)).unwrap();
                }
            }
            lab.turns(round as usize);
            lab.adapter.crash(crash);
            while lab.control().adapter_resets() == round {
                assert!(lab.fabric.time() < seconds(60));
                lab.pass(seconds(1));
            }
            lab.assert_returns_to(before);
        }
        let mut controller = lab.connect();
        for (namespace, round) in [RAM, FULL]
            .into_iter()
            .flat_map(|it| (0..3).map(move |n| (it, n)))
        {
            let data = controller.io[0].data(namespace.read(round, 1));
            assert_same(&data, &namespace.pattern(round, 1));
        }
    }
}

#[test]
fn a_write_that_a_drive_holds_across_the_reset_lands_before_its_successor() {
    let lab = Lab::standard();
    let mut old = lab.connect();
    lab.full_drive().stall();
    old.io[0]
        .submit(FULL.write(0, &FULL.pattern(1, 1)))
        .unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);
    lab.full_drive().let_new_requests_pass();
    lab.adapter.crash(Crash::Reported);
    lab.pass(seconds(1));
    assert_eq!(lab.control().adapter_resets(), 1);

    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:other".into();
    let mut new = lab.connect_with(options);
    new.io[0].ok(RAM.read(0, 1));
    let id = new.io[0]
        .submit(FULL.write(0, &FULL.pattern(2, 1)))
        .unwrap();
    lab.pass(seconds(1));
    lab.full_drive().resume();
    new.io[0].wait(id).unwrap().ok().unwrap();
    assert_same(&new.io[0].data(FULL.read(0, 1)), &FULL.pattern(2, 1));
}

#[test]
fn an_adapter_that_will_not_reset_asks_for_a_restart() {
    let lab = Lab::standard();
    let controller = lab.connect();
    lab.adapter.ignore_control();
    lab.fabric.set_tick(Duration::from_micros(100));
    lab.adapter.crash(Crash::Reported);
    lab.until(|| matches!(lab.control().state(), kernel::State::Failed(_)));
    drop(controller);
}

#[test]
fn an_adapter_that_will_not_open_costs_only_rdma_and_is_tried_again() {
    for is_roce in [false, true] {
        let setup = Setup {
            is_roce,
            prepare: |adapter| adapter.fail_commands(Commands::All, CommandFault::Refuse),
            ..Setup::standard(3, BOTH_PORTS)
        };
        let lab = setup.start();
        lab.pass(seconds(60));
        assert_eq!(console().matches("adapter did not start").count(), 1);
        assert_eq!(lab.control().state(), kernel::State::Running);
        let mut tcp = lab.connect_with(lab.options_over_tcp(Default::default()));
        tcp.io[0].ok(RAM.write(0, &RAM.pattern(1, 1)));
        lab.adapter.clear_faults();
        lab.pass(seconds(6));
        assert_same(
            &lab.connect().io[0].data(RAM.read(0, 1)),
            &RAM.pattern(1, 1),
        );
    }
}

#[test]
fn keys_outlast_a_queue_pair_that_the_adapter_fails_to_destroy() {
    for fault in [CommandFault::Ignore, CommandFault::Refuse] {
        let lab = Setup::standard(1, "").start();
        let before = lab.holdings();
        let controller = lab.connect();
        let connected = lab.adapter.objects();
        (lab.adapter).fail_commands(Commands::Rdma(RdmaOpcode::DestroyQp), fault);
        drop(controller);
        lab.until(|| {
            let now = lab.adapter.objects();
            assert!(
                now.qps == 0 || now.mrs == connected.mrs,
                "{fault:?}: {now:?}"
            );
            now.qps == 0
        });
        lab.adapter.clear_faults();
        lab.assert_returns_to(before);
    }
}

#[test]
fn tcp_io_and_admin_commands_go_on_at_each_step_of_a_slow_restart() {
    // A reset, a start, five commands to open the device, and one for the MTU.
    const STEPS_TO_START: usize = 8;
    for (cores, is_roce, steps_to_attach) in [(1, false, 0), (3, true, 6)] {
        let setup = Setup::standard(cores, BOTH_PORTS);
        let lab = Setup { is_roce, ..setup }.start();
        let mut tcp = lab.connect_with(lab.options_over_tcp(Default::default()));
        let _rdma = lab.connect();
        // A wait within a turn must end in a time-out, and not hang the test.
        lab.fabric.set_tick(Duration::from_micros(1));
        lab.adapter.hold();
        lab.adapter.crash(Crash::Reported);
        // The first attempt fails at its last step but one, and is undone by a reset.
        let mtu = Commands::Common(CommonOpcode::ConfigureMtu);
        lab.adapter.fail_commands(mtu, CommandFault::Refuse);
        let first_attempt = 1 + STEPS_TO_START + 1;
        for step in 0..first_attempt + STEPS_TO_START + steps_to_attach {
            if step == first_attempt {
                lab.adapter.clear_faults();
                lab.adapter.hold();
            }
            lab.until(|| lab.adapter.is_holding());
            lab.pass(seconds(1) / 4);
            for namespace in [RAM, FULL] {
                let data = namespace.pattern(step as u64, 9);
                tcp.io[0].ok(namespace.write(0, &data));
                assert_same(&tcp.io[0].data(namespace.read(0, 9)), &data);
            }
            tcp.admin.ok(identify_controller());
            assert!(lab.adapter.let_one_pass(), "step {step}");
        }
        lab.adapter.clear_faults();
        lab.turns(100);
        assert_eq!(lab.control().adapter_resets(), 1);
        lab.connect().io[0].ok(RAM.read(0, 1));
    }
}

#[test]
fn an_adapter_that_fails_to_start_five_times_asks_for_a_restart() {
    let lab = Lab::standard();
    let query = Commands::Rdma(RdmaOpcode::QueryDevice);
    lab.adapter.fail_commands(query, CommandFault::Refuse);
    lab.adapter.crash(Crash::Reported);
    let before = lab.adapter.counters().commands;
    lab.pass(seconds(10));
    assert!(matches!(lab.control().state(), kernel::State::Failed(_)));
    // Each attempt creates an event queue, and then asks.
    assert_eq!(lab.adapter.counters().commands - before, 5 * 2);
}
