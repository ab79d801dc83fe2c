//! What a power cut leaves: every acknowledged write, unless the host accepted a cache.

use drivers::{Action, DriveError};

use crate::harness::*;

fn is_dirty(lab: &Lab) -> bool {
    lab.setup.drives.iter().any(SimulatedDrive::is_dirty)
}

/// One of each command that changes blocks.
fn changes(namespace: Namespace) -> [Request; 4] {
    [
        namespace.write(0, &namespace.pattern(1, 200)),
        namespace
            .write(0, &pattern(2, 4096))
            .carried(Carriage::InCapsule),
        namespace.write_zeroes(10, 150),
        namespace.copy(&[(0, 100), (150, 20)], 1000),
    ]
}

/// Leaves acknowledged writes in both drives' caches.
fn soil(lab: &Lab, queue: &mut Queue) {
    for namespace in [FULL_CACHED, BASIC_CACHED] {
        queue.ok(namespace.write(0, &namespace.pattern(1, 8)));
    }
    assert!(lab.setup.drives.iter().all(SimulatedDrive::is_dirty));
}

#[test]
fn a_change_is_durable_when_acknowledged_by_default_or_with_fua() {
    let lab = Lab::standard();
    let io = &mut lab.connect_queues(2, 32).io;
    for (namespace, flag) in [
        (FULL, 0),
        (BASIC, 0),
        (FULL_CACHED, FUA),
        (BASIC_CACHED, FUA),
    ] {
        for queue in io.iter_mut() {
            for request in changes(namespace) {
                queue.ok(request.dword::<12>(flag));
                assert!(!is_dirty(&lab), "{namespace:?}");
            }
            let old = queue.data(namespace.read(0, 1));
            let [compare, write] = namespace.swap(0, &old, &namespace.pattern(3, 1));
            queue
                .together([compare, write.dword::<12>(flag)])
                .remove(1)
                .ok()
                .unwrap();
            assert!(!is_dirty(&lab), "{namespace:?}");
        }
    }
}

#[test]
fn each_of_many_writes_is_durable_at_its_own_acknowledgement() {
    let lab = Setup::standard(4, "").start();
    let io = &mut lab.connect_queues(3, 32).io;
    let mut blocks = std::collections::HashMap::new();
    for block in 0..90 {
        let queue = block as usize % 3;
        blocks.insert(
            (
                queue,
                io[queue]
                    .submit(BASIC.write(block, &BASIC.pattern(block, 1)))
                    .unwrap(),
            ),
            block,
        );
    }
    lab.until(|| {
        for (index, queue) in io.iter_mut().enumerate() {
            while let Some(reply) = queue.poll().unwrap() {
                let block = blocks.remove(&(index, reply.ok().unwrap().id())).unwrap();
                assert_eq!(
                    lab.basic_drive().durable_block(1, block),
                    Some(BASIC.pattern(block, 1))
                );
            }
        }
        blocks.is_empty()
    });
}

#[test]
fn with_write_back_a_flush_on_any_queue_decides_what_survives() {
    let lab = Lab::standard();
    let mut controller = lab.connect_queues(2, 32);
    for namespace in [FULL_CACHED, BASIC_CACHED] {
        controller.io[0].ok(namespace.write(0, &namespace.pattern(1, 8)));
        controller.io[1].ok(namespace.flush());
        controller.io[0].ok(namespace.write(0, &namespace.pattern(2, 8)));
    }
    drop(controller);
    let lab = lab.power_cycle();
    for namespace in [FULL_CACHED, BASIC_CACHED] {
        assert_same(
            &lab.connect().io[0].data(namespace.read(0, 8)),
            &namespace.pattern(1, 8),
        );
    }
}

#[test]
fn a_drive_without_a_cache_gets_no_flush() {
    let mut setup = Setup::new(STANDARD);
    setup.drives[1].geometry.write_cache = false;
    let lab = setup.start();
    lab.connect().io[0].ok(BASIC.write(0, &[1; 512]));
    assert_eq!(
        Vec::from_iter(lab.basic_drive().history().iter().map(|it| it.action)),
        [Action::Write]
    );
}

#[test]
fn turning_the_cache_off_empties_it_and_keeps_it_empty() {
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect_queues(2, 32);
    soil(&lab, &mut io[0]);
    admin.ok(Request::set_feature(0x06, 0));
    assert!(!is_dirty(&lab));
    for queue in io.iter_mut() {
        for request in [FULL_CACHED, BASIC_CACHED].into_iter().flat_map(changes) {
            queue.ok(request);
            assert!(!is_dirty(&lab));
        }
    }
    admin.ok(Request::set_feature(0x06, 1));
    soil(&lab, &mut io[1]);
}

#[test]
fn a_write_under_way_when_the_cache_goes_off_is_durable_too() {
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect();
    lab.full_drive().stall();
    let write = io[0].submit(FULL_CACHED.write(0, &[1; 4096])).unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);
    lab.full_drive().let_new_requests_pass();
    let off = admin.submit(Request::set_feature(0x06, 0)).unwrap();
    lab.pass(seconds(1));
    lab.full_drive().resume();
    admin.wait(off).unwrap().ok().unwrap();
    io[0].wait(write).unwrap().ok().unwrap();
    assert!(!is_dirty(&lab), "the host will send no flush for it");
}

#[test]
fn a_shutdown_flushes_and_a_failed_one_does_not_look_clean() {
    for (error, fatal) in [(None, 0), (Some(DriveError::Medium), 2)] {
        let lab = Lab::standard();
        let mut controller = lab.connect();
        soil(&lab, &mut controller.io[0]);
        lab.basic_drive().fail(error);
        controller.shut_down().unwrap();
        assert_eq!(is_dirty(&lab), error.is_some());
        assert_eq!(
            controller.admin.result(Request::get_property(CSTS)) & 2,
            fatal
        );
    }
}

#[test]
fn the_power_button_drains_and_flushes() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    soil(&lab, &mut controller.io[0]);
    lab.full_drive().stall();
    controller.io[0]
        .submit(FULL_CACHED.write(9, &[1; 4096]))
        .unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);
    lab.control().shut_down();
    lab.pass(seconds(5));
    assert_ne!(lab.control().state(), kernel::State::Down);
    assert!(matches!(
        Controller::connect(&lab.host(), lab.options()),
        Err(Error::Disconnected(_))
    ));

    lab.full_drive().resume();
    lab.until(|| lab.control().state() == kernel::State::Down);
    assert!(!is_dirty(&lab));
}

#[test]
fn a_stuck_drive_does_not_keep_the_others_from_the_last_flush() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    controller.io[0].ok(FULL_CACHED.write(9, &[1; 4096]));
    lab.basic_drive().stall();
    controller.io[0].submit(BASIC.read(0, 1)).unwrap();
    lab.until(|| lab.basic_drive().outstanding() == 1);
    lab.control().shut_down();
    lab.pass(seconds(1));
    assert_ne!(lab.control().state(), kernel::State::Down);
    assert_eq!(lab.full_drive().durable_block(2, 9), Some(vec![1; 4096]));
    lab.basic_drive().resume();
}

#[test]
fn a_late_write_never_lands_on_a_newer_one() {
    for story in ["reconnect", "failover", "unnoticed death"] {
        let lab = Lab::standard();
        let other_path = (story == "failover").then(|| lab.connect());
        let mut old = lab.connect();
        lab.full_drive().stall();
        old.io[0].submit(FULL.write(0, &[0xa; 4096])).unwrap();
        lab.until(|| lab.full_drive().outstanding() == 1);
        lab.full_drive().let_new_requests_pass();
        let _lingering = (story == "unnoticed death").then_some(old);
        lab.pass(seconds(1));

        let mut new = other_path.unwrap_or_else(|| lab.connect());
        let io = &mut new.io[0];
        let again = io.submit(FULL.write(0, &[0xa; 4096])).unwrap();
        lab.pass(seconds(1));
        assert!(
            io.poll().unwrap().is_none(),
            "{story}: a write passed the held one"
        );
        io.ok(RAM.read(0, 1));

        lab.full_drive().resume();
        io.wait(again).unwrap().ok().unwrap();
        io.ok(FULL.write(0, &[0xb; 4096]));
        lab.pass(seconds(1));
        assert_eq!(
            lab.full_drive().durable_block(1, 0),
            Some(vec![0xb; 4096]),
            "{story}"
        );
    }
}

#[test]
fn a_connection_that_dies_in_mid_transfer_leaves_no_block_half_new() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    let mut outcomes = std::collections::BTreeSet::new();
    for round in 1..=60 {
        let namespace = [RAM_4K, FULL][usize::from(round % 2)];
        controller.io[0]
            .submit(namespace.write(0, &vec![round; 64 * 4096]))
            .unwrap();
        lab.turns(usize::from(round / 4));
        controller.io.clear();
        controller.connect_io_queue(1).unwrap();
        let data = controller.io[0].data(namespace.read(0, 64));
        assert!(data.chunks(4096).all(|block| block == [block[0]; 4096]));
        outcomes.insert(data[0] == round);
    }
    assert_eq!(
        outcomes.len(),
        2,
        "some writes must be cut off, and some not"
    );
}

#[test]
fn a_lost_cache_is_reported_to_each_host_that_had_writes_in_it() {
    const WRITE_FAULT: u16 = 0x280 | DO_NOT_RETRY;
    for cores in [1, 4] {
        let lab = Setup::standard(cores, "").start();
        let connect = |name: &str| {
            let mut options = lab.options();
            options.host = format!("nqn.2026-12.example.host:{name}");
            lab.connect_with(options)
        };
        let [mut flushed, mut staying, mut leaving, mut idle] = ["a", "b", "c", "d"].map(connect);
        flushed.io[0].ok(FULL_CACHED.write(0, &[1; 4096]));
        flushed.io[0].ok(FULL_CACHED.flush());
        staying.io[0].ok(FULL_CACHED.write(1, &[1; 4096]));
        leaving.io[0].ok(FULL_CACHED.write(2, &[1; 4096]));
        lab.full_drive().reset();
        drop(leaving);
        lab.pass(seconds(1));
        let mut returned = connect("c");
        for expected in [WRITE_FAULT, SUCCESS] {
            let hosts = [&mut idle, &mut flushed, &mut staying, &mut returned];
            let statuses = hosts.map(|it| it.io[0].status(FULL_CACHED.flush()));
            assert_eq!(statuses, [SUCCESS, SUCCESS, expected, expected]);
        }
    }
}

#[test]
fn a_shutdown_fails_only_for_a_host_that_has_lost_writes() {
    let lab = Lab::standard();
    let [mut writer, mut flusher, mut idle] = ["a", "b", "c"].map(|name| {
        let mut options = lab.options();
        options.host = format!("nqn.2026-12.example.host:{name}");
        lab.connect_with(options)
    });
    writer.io[0].ok(FULL_CACHED.write(0, &[1; 4096]));
    lab.full_drive().reset();
    flusher.io[0].ok(FULL_CACHED.flush());
    idle.shut_down().unwrap();
    writer.shut_down().unwrap();
    let fatal = [idle, writer].map(|mut it| it.admin.result(Request::get_property(CSTS)) & 2);
    assert_eq!(fatal, [0, 2]);
}
