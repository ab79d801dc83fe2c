//! Limits on commands and bytes for each second, by the lab's own clock.

use kernel::config::Config;

use crate::harness::*;

const FREE: Namespace = Namespace::new(2, 512, 4 << 20);

fn file(limits: &str) -> String {
    format!(
        "management.token = 'a-token'\n\
         [[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\nnamespace = [\
         {{ id = 1, ram = '4MiB'{limits} }}, {{ id = 2, ram = '4MiB' }},\
         {{ id = 3, drive = 'FULL'{limits} }}]"
    )
}

fn start(limits: &str) -> Lab {
    Setup::new(&file(limits)).start()
}

/// Keeps each queue full for a second, after the burst has gone. Gives what each has completed.
fn one_second(lab: &Lab, queues: &mut [Queue], request: impl Fn() -> Request) -> Vec<usize> {
    let mut counts = vec![0; queues.len()];
    let start = lab.fabric.time() + Duration::from_millis(200);
    lab.until(|| {
        for (queue, count) in queues.iter_mut().zip(&mut counts) {
            while let Some(reply) = queue.poll().unwrap() {
                reply.ok().unwrap();
                *count += usize::from(lab.fabric.time() >= start);
            }
            while queue.room() > 0 {
                queue.submit(request()).unwrap();
            }
        }
        lab.fabric.time() >= start + seconds(1)
    });
    counts
}

#[test]
fn cores_share_a_limit_on_commands_evenly() {
    for namespace in [RAM, FULL] {
        let lab = start(", max_iops = 500");
        let mut controller = lab.connect_queues(2, 16);
        for count in one_second(&lab, &mut controller.io, || namespace.read(0, 1)) {
            assert!((248..=252).contains(&count), "{count}");
        }
    }
}

#[test]
fn the_tighter_of_two_limits_holds() {
    for (kib, expected) in [(1, 400), (4, 256), (64, 16)] {
        let lab = start(", max_iops = 400, max_bandwidth = '1MiB'");
        let mut controller = lab.connect_queues(1, 8);
        let data = pattern(1, kib << 10);
        let counts = one_second(&lab, &mut controller.io, || RAM.write(0, &data));
        assert!(counts[0].abs_diff(expected) <= 1, "{kib} KiB: {counts:?}");
    }
}

#[test]
fn a_backlog_delays_no_other_namespace_and_leaves_with_its_host() {
    let lab = start(", max_iops = 2");
    let before = lab.holdings();
    let mut controller = lab.connect_queues(1, 128);
    for _ in 0..100 {
        controller.io[0].submit(RAM.read(0, 256)).unwrap();
    }
    let start = lab.fabric.time();
    controller.io[0].ok(FREE.write(0, &FREE.pattern(1, 256)));
    assert!(lab.fabric.time() - start < Duration::from_millis(50));

    drop(controller);
    lab.assert_returns_to(before);
    let start = lab.fabric.time();
    lab.connect().io[0].ok(RAM.read(0, 1));
    assert!(lab.fabric.time() - start < seconds(2));
}

#[test]
fn a_fused_pair_passes_a_limit_whole() {
    let lab = start(", max_iops = 20");
    let mut controller = lab.connect();
    let queue = &mut controller.io[0];
    let mut old = vec![0; RAM.block];
    let start = lab.fabric.time();
    for round in 0..10 {
        let new = RAM.pattern(round, 1);
        let ids = RAM.swap(0, &old, &new).map(|it| queue.submit(it).unwrap());
        for id in ids {
            queue.wait(id).unwrap().ok().unwrap();
        }
        old = new;
    }
    assert!(lab.fabric.time() - start >= Duration::from_millis(800));
}

#[test]
fn lifting_a_limit_frees_what_waits_for_it() {
    let lab = start(", max_iops = 1");
    let mut controller = lab.connect();
    let ids = [0; 20].map(|_| controller.io[0].submit(RAM.read(0, 1)).unwrap());
    lab.turns(100);
    let lifted = format!("network.address = '192.0.2.10/24'\n{}", file(""));
    let lifted = Config::parse(lifted.as_bytes()).unwrap();
    let start = lab.fabric.time();
    lab.control().begin_change(lifted, false).unwrap();
    for id in ids {
        controller.io[0].wait(id).unwrap().ok().unwrap();
    }
    assert!(lab.fabric.time() - start < Duration::from_millis(500));
}

#[test]
fn the_blocks_that_a_command_touches_are_charged_though_no_data_crosses_the_network() {
    for namespace in [RAM, FULL] {
        let lab = start(", max_bandwidth = '1MiB'");
        let io = &mut lab.connect().io[0];
        let blocks = (2 << 20) / namespace.block as u32;
        for (request, mebibytes) in [
            (namespace.verify(0, blocks), 2),
            (namespace.write_zeroes(0, blocks), 2),
            (namespace.copy(&[(0, blocks / 2)], blocks.into()), 2),
        ] {
            lab.pass(seconds(2));
            let start = lab.fabric.time();
            io.ok(request);
            // The next command waits for what the last piece still owes.
            io.ok(namespace.read(0, 1));
            let taken = (lab.fabric.time() - start).as_secs_f64();
            assert!((taken - f64::from(mebibytes)).abs() < 0.2, "{taken}");
        }
    }
}
