//! Drives that are missing, slow or failing.

use drivers::DriveError;

use crate::harness::*;

#[test]
fn a_missing_or_doubled_drive_is_reported_and_the_rest_are_served() {
    let [full, basic] = [SimulatedDrive::full, SimulatedDrive::basic];
    for (drives, report) in [
        (vec![full()], "is missing"),
        (vec![basic(), full(), basic()], "several drives"),
    ] {
        let lab = Setup {
            drives,
            ..Setup::new(STANDARD)
        }
        .start();
        let printed = console();
        assert!(printed.contains("drive \"FULL\""), "{printed}");
        assert!(
            printed
                .lines()
                .any(|line| line.contains("\"BASIC\"") && line.contains(report))
        );
        let io = &mut lab.connect().io[0];
        assert_eq!(io.status(BASIC.read(0, 1)), INVALID_NAMESPACE);
        io.ok(FULL.read(0, 1));
    }
}

#[test]
fn a_drive_that_the_file_does_not_name_gets_no_request() {
    let config = String::from_iter(
        STANDARD
            .split_inclusive('\n')
            .filter(|line| !line.contains("BASIC")),
    );
    let lab = Setup::new(&config).start();
    assert!(
        console().contains("drive \"BASIC\""),
        "it is listed all the same"
    );
    let mut controller = lab.connect();
    controller.io[0].ok(FULL_CACHED.write(0, &[1; 4096]));
    controller.shut_down().unwrap();
    lab.control().shut_down();
    lab.until(|| lab.control().state() == kernel::State::Down);
    assert_eq!(lab.basic_drive().history(), []);
}

#[test]
fn a_namespace_is_the_drives_own_blocks() {
    let lab = Lab::standard();
    let last = BASIC.blocks - 1;
    lab.connect().io[0].ok(BASIC.write(last, &[7; 512]));
    assert_eq!(lab.basic_drive().durable_block(1, last), Some(vec![7; 512]));
}

#[test]
fn a_write_protected_drive_is_a_read_only_namespace() {
    let mut setup = Setup::new(STANDARD);
    setup.drives[1].geometry.read_only = true;
    let lab = setup.start();
    let Controller { admin, io, .. } = &mut lab.connect();
    assert_eq!(admin.data(Request::identify(0, BASIC.id))[99] & 1, 1);
    assert_eq!(io[0].status(BASIC.write(0, &[1; 512])), WRITE_PROTECTED);
}

#[test]
fn a_drives_error_reaches_the_host_as_its_status() {
    let lab = Lab::standard();
    let io = &mut lab.connect_queues(2, 32).io;
    for (error, request, status) in [
        (DriveError::Medium, BASIC.read(0, 200), 0x281 | DO_NOT_RETRY),
        (
            DriveError::Medium,
            BASIC.compare(0, &[0; 512]),
            0x281 | DO_NOT_RETRY,
        ),
        (
            DriveError::Medium,
            BASIC.write(0, &[0; 512]),
            0x280 | DO_NOT_RETRY,
        ),
        (
            DriveError::Medium,
            BASIC.write_zeroes(0, 1),
            0x280 | DO_NOT_RETRY,
        ),
        (
            DriveError::Medium,
            BASIC_CACHED.flush(),
            0x280 | DO_NOT_RETRY,
        ),
        (
            DriveError::Full,
            BASIC.write(0, &[0; 512]),
            0x081 | DO_NOT_RETRY,
        ),
        (
            DriveError::WriteProtected,
            BASIC.write(0, &[0; 512]),
            WRITE_PROTECTED,
        ),
        (DriveError::Refused, BASIC.read(0, 1), 0x006 | DO_NOT_RETRY),
        (DriveError::Failed, BASIC.read(0, 1), 0x281),
    ] {
        lab.basic_drive().fail(Some(error));
        for queue in io.iter_mut() {
            let reply = queue.execute(request.clone()).unwrap();
            assert_eq!(status_of(&reply), status, "{error:?}");
            assert!(
                reply.data.iter().all(|&byte| byte == Reply::UNTOUCHED),
                "stale bytes left the pool"
            );
        }
    }
}

#[test]
fn linux_rides_out_an_outage_of_ten_seconds() {
    const LINUX_RETRIES: usize = 5;
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect();
    admin.ok(accept_retry_delays());
    let identity = admin.data(identify_controller());
    lab.full_drive().fail(Some(DriveError::Failed));
    let end = lab.fabric.time() + seconds(10);
    for _ in 0..LINUX_RETRIES {
        let status = io[0].status(FULL.write(0, &[1; 4096]));
        let delay = usize::from(status >> 11 & 3);
        assert!(status & DO_NOT_RETRY == 0 && delay != 0, "{status:#x}");
        lab.pass(Duration::from_millis(
            100 * identity.number(126 + 2 * delay, 2),
        ));
    }
    assert!(lab.fabric.time() > end);
    lab.full_drive().fail(None);
    io[0].ok(FULL.write(0, &[1; 4096]));
}

#[test]
fn a_stalled_drive_holds_up_nothing_else() {
    for (cores, pool) in [
        (1, ""),
        (3, ""),
        (3, "[pool]\nmax = '8MiB'"),
        (1, "[pool]\nmax = '1MiB'"),
    ] {
        println!("{cores} cores, {pool:?}");
        let lab = Setup::standard(cores, pool).start();
        let mut options = lab.options();
        (options.keep_alive, options.io_queues, options.io_entries) = (5000, 2, 128);
        let Controller { admin, io, .. } = &mut lab.connect_with(options);
        lab.basic_drive().stall();
        let write = BASIC.write(0, &BASIC.pattern(1, 128));
        let stall = |queue: &mut Queue| {
            Vec::from_iter((0..100).map(|_| queue.submit(write.clone()).unwrap()))
        };
        let stalled: Vec<_> = io.iter_mut().map(stall).collect();
        for _ in 0..5 {
            lab.pass(seconds(2));
            admin.ok(keep_alive());
            admin.ok(identify_controller());
            for queue in io.iter_mut() {
                queue.ok(FULL.write(0, &FULL.pattern(2, 16)));
                queue.ok(RAM.write(0, &RAM.pattern(3, 128)));
            }
        }
        lab.basic_drive().resume();
        for (queue, ids) in io.iter_mut().zip(stalled) {
            ids.into_iter()
                .for_each(|id| drop(queue.wait(id).unwrap().ok().unwrap()));
        }
    }
}

#[test]
fn a_fused_pair_does_not_wait_for_a_read_that_the_drive_holds() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    let [old, new] = [1, 2].map(|seed| FULL.pattern(seed, 1));
    io.ok(FULL.write(0, &old));
    lab.full_drive().stall();
    let read = io.submit(FULL.read(0, 1)).unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);
    lab.full_drive().let_new_requests_pass();
    let pair = FULL.swap(0, &old, &new).map(|half| io.post(half).unwrap());
    io.ring();
    for half in pair {
        assert_eq!(status_of(&io.wait(half).unwrap()), SUCCESS);
    }

    lab.full_drive().resume();
    assert_same(&io.wait(read).unwrap().data, &new);
    assert_same(&io.data(FULL.read(0, 1)), &new);
}

#[test]
fn a_closed_queue_lasts_until_the_drive_ends_its_small_read() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    lab.full_drive().stall();
    controller.io[0].submit(FULL.read(0, 1)).unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);
    drop(controller);
    lab.pass(seconds(1));
    assert_eq!(lab.control().io_queues().sum::<usize>(), 1);
    lab.full_drive().resume();
    lab.until(|| lab.control().io_queues().sum::<usize>() == 0);
}
