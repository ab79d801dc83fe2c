//! No host starves another, whether it is greedy, silent or a stranger.

use crate::harness::*;

const DEPTH: u16 = 128;

/// The most writes of `blocks` blocks that complete while one small read is under way.
fn writes_during_a_read(namespace: Namespace, blocks: u32) -> usize {
    let lab = Setup::standard(1, "").start();
    let mut writer = lab.connect_queues(1, DEPTH);
    let mut options = lab.options();
    options.host = "nqn.2026-12.example.host:reader".into();
    let mut reader = Lab::connect_from(&lab.add_host(2), options);
    let (writer, reader) = (&mut writer.io[0], &mut reader.io[0]);
    let data = namespace.pattern(1, blocks);
    let mut worst = 0;
    for round in 0..20 {
        while writer.room() > 0 {
            writer.submit(namespace.write(64, &data)).unwrap();
        }
        lab.turns(round);
        while writer.poll().unwrap().is_some() {}
        reader.submit(namespace.read(0, 1)).unwrap();
        let mut writes = 0;
        lab.until(|| {
            while let Some(reply) = writer.poll().unwrap() {
                reply.ok().unwrap();
                writes += 1;
                writer.submit(namespace.write(64, &data)).unwrap();
            }
            reader.poll().unwrap().map(|it| it.ok().unwrap()).is_some()
        });
        worst = worst.max(writes);
    }
    worst
}

#[test]
fn a_small_read_never_waits_for_a_whole_queue_of_large_writes() {
    for namespace in [RAM_4K, FULL] {
        let writes = writes_during_a_read(namespace, 32);
        assert!(writes < usize::from(DEPTH) / 2, "{namespace:?}: {writes}");
    }
}

pub fn tenant(lab: &Lab, number: u8, over_tcp: bool, queues: u16) -> Controller {
    let mut options = match over_tcp {
        true => lab.options_over_tcp(Default::default()),
        false => lab.options(),
    };
    options.host = format!("nqn.2026-12.example.host:{number}");
    (options.io_queues, options.io_entries) = (queues, DEPTH);
    Lab::connect_from(&lab.add_host(number), options)
}

/// How long some large and small commands take, one after another.
fn time_of_work(lab: &Lab, queue: &mut Queue) -> Duration {
    let start = lab.fabric.time();
    for namespace in [RAM_4K, FULL] {
        for blocks in [1, 16, 256] {
            queue.ok(namespace.write(512, &namespace.pattern(1, blocks)));
            queue.ok(namespace.read(512, blocks));
        }
    }
    lab.fabric.time() - start
}

/// The native host moves data over TCP only while its queue is polled.
#[test]
fn hosts_that_move_no_data_take_only_their_shares() {
    for (pool, over_tcp) in [("1MiB", false), ("16MiB", true)] {
        let lab = Setup::standard(2, &format!("{BOTH_PORTS}[pool]\nmax = '{pool}'")).start();
        let mut good = tenant(&lab, 2, over_tcp, 1);
        let alone = time_of_work(&lab, &mut good.io[0]);
        let mut silent = [3, 4].map(|number| tenant(&lab, number, true, 2));
        for (queue, namespace) in silent
            .iter_mut()
            .flat_map(|it| it.io.iter_mut().zip([RAM_4K, FULL]))
        {
            for _ in 0..8 {
                queue.submit(namespace.write(0, &[1; 1 << 20])).unwrap();
                queue.submit(namespace.read(0, 256)).unwrap();
            }
        }
        lab.turns(200);
        let beside = time_of_work(&lab, &mut good.io[0]);
        assert!(
            beside < 2 * alone,
            "{alone:?} alone, {beside:?} beside them"
        );
        tenant(&lab, 5, over_tcp, 1).io[0].ok(RAM.read(0, 1));
    }
}

#[test]
fn a_host_waits_for_a_full_drive_behind_one_command_of_each_other_host() {
    let lab = Setup::standard(2, "").start();
    let (mut greedy, mut modest) = (tenant(&lab, 2, false, 1), tenant(&lab, 3, false, 1));
    lab.basic_drive().stall();
    (0..100).for_each(|block| _ = greedy.io[0].submit(BASIC.read(block, 1)).unwrap());
    lab.turns(100);
    let id = modest.io[0].submit(BASIC.read(1000, 1)).unwrap();
    lab.turns(100);
    lab.basic_drive().resume();
    modest.io[0].wait(id).unwrap().ok().unwrap();
    let place = lab
        .basic_drive()
        .history()
        .iter()
        .position(|it| it.extent.start == 1000);
    assert!(place < Some(25), "{place:?}");
}

#[test]
fn a_stranger_that_reads_no_log_page_holds_up_no_admin_command() {
    for over_tcp in [false, true] {
        let lab = Setup::standard(2, BOTH_PORTS).start();
        let mut good = tenant(&lab, 2, over_tcp, 1);
        let (stranger, mut options) = (lab.add_host(77), lab.options_over_tcp(Default::default()));
        (options.subsystem, options.io_queues) = (DISCOVERY.into(), 0);
        let mut held =
            Vec::from_iter((0..10).map(|_| Lab::connect_from(&stranger, options.clone())));
        for controller in &mut held {
            (0..4).for_each(|_| {
                _ = controller
                    .admin
                    .submit(Request::log(0x70, 0, 1 << 20))
                    .unwrap()
            });
        }
        lab.turns(200);
        let start = lab.fabric.time();
        good.admin.ok(identify_controller());
        tenant(&lab, 3, over_tcp, 1).io[0].ok(RAM.read(0, 1));
        assert!(lab.fabric.time() - start < Duration::from_millis(200));
    }
}

#[test]
fn a_stranger_that_reads_no_log_page_gives_way_to_another_at_its_address() {
    let lab = Setup::standard(2, BOTH_PORTS).start();
    let mut options = lab.options_over_tcp(Default::default());
    (options.subsystem, options.io_queues) = (DISCOVERY.into(), 0);
    let mut silent = lab.connect_with(options.clone());
    for _ in 0..20 {
        silent.admin.submit(Request::log(0x70, 0, 1 << 20)).unwrap();
    }
    lab.turns(200);
    let start = lab.fabric.time();
    lab.connect_with(options)
        .admin
        .ok(Request::log(0x70, 0, 1024));
    assert!(lab.fabric.time() - start < seconds(3));
}

#[test]
fn a_greedy_host_has_a_bounded_backlog_in_a_drive_and_holds_up_no_shutdown() {
    let lab = Setup::standard(2, BOTH_PORTS).start();
    let (mut greedy, mut other) = (tenant(&lab, 2, false, 4), tenant(&lab, 3, false, 1));
    other.io[0].ok(FULL_CACHED.write(0, &[1; 4096]));
    let mut refill = || {
        for queue in &mut greedy.io {
            while queue.poll().unwrap().is_some() {}
            (0..queue.room()).for_each(|_| _ = queue.submit(FULL.read(0, 32)).unwrap());
        }
    };
    lab.full_drive().stall();
    refill();
    lab.turns(200);
    let held = lab.full_drive().outstanding();
    lab.full_drive().resume();
    other.admin.submit(Request::set_feature(0x06, 0)).unwrap();
    lab.until(|| {
        refill();
        other.admin.poll().unwrap().is_some()
    });
    let read = lab
        .full_drive()
        .history()
        .into_iter()
        .filter(|it| it.action == drivers::Action::Read);
    assert!(read.take(held).map(|it| it.extent.blocks).sum::<u32>() <= 1024);
    assert!(!lab.full_drive().is_dirty());
}
