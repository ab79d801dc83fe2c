//! However a connection ends, the appliance gets back all that it held.

use erdma::abi::command::RdmaOpcode;
use erdma_model::{CommandFault, Commands};

use crate::harness::*;

/// Leaves commands of every kind under way.
fn start_work(controller: &mut Controller) {
    controller.admin.submit(event_request()).unwrap();
    controller.admin.submit(identify_controller()).unwrap();
    for queue in &mut controller.io {
        for namespace in [RAM, FULL, BASIC] {
            let block = namespace.pattern(1, 1);
            let [compare, write] = namespace.swap(0, &block, &block);
            let large = namespace.write(0, &namespace.pattern(2, 100));
            for request in [
                large,
                namespace.read(0, 100),
                compare,
                write,
                namespace.copy(&[(0, 9)], 200),
            ] {
                queue.post(request).unwrap();
            }
        }
        queue.ring();
    }
}

/// Connects as a new host would, and fills a core's smallest pool with one command.
fn assert_serves(lab: &Lab) {
    let data = FULL.pattern(3, 256);
    for queue in &mut lab.connect_queues(2, 8).io {
        queue.ok(FULL.write(0, &data));
        queue.ok(FULL.compare(0, &data));
    }
}

fn smallest_pool() -> Lab {
    Setup::standard(3, "[pool]\nmax = '1MiB'").start()
}

#[test]
fn leaving_at_any_step_of_connecting() {
    let lab = Lab::standard();
    let before = lab.holdings();
    for turns in 0..60 {
        let mut queue = Queue::dial(&lab.host(), TARGET, &QueueOptions::new(0, 32, 0)).unwrap();
        let mut connect = Some(lab.options().connect_command(0, 32, 0xffff));
        for _ in 0..turns {
            lab.turns(1);
            if let Some(connect) = connect.take_if(|_| matches!(queue.state(), State::Open(_))) {
                queue.submit(connect).unwrap();
            }
        }
        drop(queue);
        lab.turns(100);
        lab.assert_returns_to(before);
    }
}

#[test]
fn leaving_at_any_step_of_io() {
    let lab = smallest_pool();
    let before = lab.holdings();
    for turns in (0..40).chain((40..400).step_by(9)) {
        let mut controller = lab.connect_queues(2, 32);
        start_work(&mut controller);
        lab.turns(turns);
        drop(controller);
        lab.assert_returns_to(before);
    }
    assert_serves(&lab);
}

#[test]
fn a_queue_pair_that_the_adapter_breaks() {
    let lab = smallest_pool();
    let before = lab.holdings();
    for round in 0..30 {
        let mut controller = lab.connect_queues(2, 32);
        start_work(&mut controller);
        lab.turns(round);
        lab.adapter.break_qp(lab.adapter.qp_numbers()[round % 3]);
        lab.until(|| lab.adapter.objects().qps < 3);
        drop(controller);
        lab.assert_returns_to(before);
    }
    assert_serves(&lab);
}

/// Makes each step of a connection and a write fail in turn, until there is none left to fail.
fn fail_each_step(lab: &Lab, steps_so_far: impl Fn() -> u64, fail: impl Fn(Option<u64>)) {
    let before = lab.holdings();
    for step in 0.. {
        let start = steps_so_far();
        fail(Some(step));
        match Controller::connect(&lab.host(), lab.options()) {
            Ok(mut controller) => {
                let writes = controller.io[0].together((0..16).map(|n| FULL.write(n, &[1; 4096])));
                assert!(
                    writes.into_iter().all(|reply| reply.ok().is_ok()),
                    "step {step}"
                );
                if steps_so_far() - start <= step {
                    fail(None);
                    return assert!(step > 10);
                }
            }
            Err(error) => assert!(
                matches!(error, Error::Rejected(_) | Error::Disconnected(_)),
                "step {step}: {error}"
            ),
        }
        fail(None);
        lab.assert_returns_to(before);
    }
}

#[test]
fn memory_that_runs_out_at_any_step() {
    let lab = Lab::standard();
    fail_each_step(
        &lab,
        || lab.adapter.allocations(),
        |step| lab.adapter.fail_allocation(step),
    );
}

#[test]
fn an_adapter_that_refuses_any_command() {
    let lab = Lab::standard();
    fail_each_step(
        &lab,
        || lab.adapter.counters().commands,
        |step| match step {
            Some(step) => lab
                .adapter
                .fail_commands(Commands::Nth(step), CommandFault::Refuse),
            None => lab.adapter.clear_faults(),
        },
    );
}

#[test]
fn a_completion_queue_that_the_adapter_will_not_destroy() {
    let lab = Lab::standard();
    let before = lab.holdings();
    let controller = lab.connect();
    let destroy = Commands::Rdma(RdmaOpcode::DestroyCq);
    lab.adapter.fail_commands(destroy, CommandFault::Refuse);
    drop(controller);
    lab.until(|| console().contains("has been reset, and serves again"));
    assert_eq!(lab.control().adapter_resets(), 1);
    lab.adapter.clear_faults();
    lab.assert_returns_to(before);
    assert_serves(&lab);
}

#[test]
fn a_broken_completion_queue_gets_no_new_connection_while_its_old_ones_drain() {
    let lab = Setup::standard(2, "").start();
    let mut lost = lab.connect();
    lab.basic_drive().stall();
    lost.io[0].submit(BASIC.read(0, 1)).unwrap();
    lab.until(|| lab.basic_drive().outstanding() == 1);
    lab.adapter.break_cq(lab.adapter.cq_numbers()[1]);
    lab.until(|| lab.adapter.objects().qps == 1);

    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:other".into();
    lab.connect_with(options).io[0].ok(RAM.read(0, 1));
}

#[test]
fn a_host_that_lost_power_connects_again_and_its_old_controller_goes() {
    let lab = Lab::standard();
    let before = lab.holdings();
    let mut options = lab.options();
    options.keep_alive = 5000;
    let mut lost = lab.connect_with(options);
    start_work(&mut lost);
    lab.turns(5);
    lab.restart_host(lost);

    let mut controller = lab.connect();
    controller.io[0].ok(FULL.write(0, &[1; 4096]));
    lab.pass(seconds(10));
    assert_eq!(lab.adapter.objects().qps, 2);
    drop(controller);
    lab.assert_returns_to(before);
}
