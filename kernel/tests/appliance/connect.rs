//! RDMA connection requests, and the Connect command.

use crate::harness::*;

const INVALID_PARAMETER: u16 = 0x182 | DO_NOT_RETRY;
/// What the result of such a refusal points at.
const QID: u64 = 42;
const SQSIZE: u64 = 44;
const CNTLID: u64 = 0x1_0010;
const SUBNQN: u64 = 0x1_0100;
const HOSTNQN: u64 = 0x1_0200;

#[track_caller]
fn assert_points_at(queue: &mut Queue, request: Request, field: u64) {
    let reply = queue.execute(request).unwrap();
    assert_eq!(
        (status_of(&reply), reply.result()),
        (INVALID_PARAMETER, field)
    );
}

#[test]
fn private_data_is_judged() {
    let lab = Lab::standard();
    let State::Open(accept) = lab.open(0, 32, 0).state() else {
        panic!()
    };
    assert_eq!(
        (accept.len(), accept.number(0, 2), accept.number(2, 2)),
        (32, 0, 32)
    );

    let edited = |edit: fn(&mut Vec<u8>)| {
        let mut options = QueueOptions::new(0, 32, 0);
        edit(&mut options.private_data);
        options
    };
    for (options, status) in [
        (edited(Vec::clear), 1),
        (edited(|data| data.truncate(31)), 1),
        (edited(|data| data[0] = 1), 2),
        (QueueOptions::new(0xffff, 32, 0), 3),
        (QueueOptions::new(0, 129, 0), 4),
        (QueueOptions::new(1, 1024, 0), 4),
        (edited(|data| data[6..8].fill(0xff)), 4),
        (edited(|data| data[4] = 0), 5),
    ] {
        let refusal = Queue::open(&lab.host(), TARGET, &options).err();
        assert_eq!(refusal, Some(Error::Rejected(vec![0, 0, status, 0])));
    }
    // Some RDMA stacks pad it.
    Queue::open(&lab.host(), TARGET, &edited(|data| data.resize(56, 0))).unwrap();
}

#[test]
fn a_refused_admin_connect_names_the_field_and_can_be_tried_again() {
    let lab = Lab::standard();
    let good = lab.options();
    let queue = &mut lab.open(0, 32, 0);
    assert_eq!(queue.status(identify_controller()), INVALID_OPCODE);
    assert_eq!(queue.status(Request::get_property(CAP)), INVALID_OPCODE);
    assert_points_at(queue, good.connect_command(1, 32, 0xffff), QID);
    assert_points_at(queue, good.connect_command(0, 1, 0xffff), SQSIZE);
    assert_points_at(queue, good.connect_command(0, 32, 1), CNTLID);
    for name in ["", "nqn.2026-12.example:unknown", &"n".repeat(256)] {
        let options = ControllerOptions::new(TARGET, name);
        assert_points_at(queue, options.connect_command(0, 32, 0xffff), SUBNQN);
    }
    for name in ["n".repeat(224), "n".repeat(256)] {
        let mut options = good.clone();
        options.host = name;
        assert_points_at(queue, options.connect_command(0, 32, 0xffff), HOSTNQN);
    }
    let connect = good.connect_command(0, 32, 0xffff);
    assert_eq!(
        queue.status(connect.clone().dword::<10>(1)),
        0x180 | DO_NOT_RETRY,
        "RECFMT"
    );
    assert_eq!(queue.status(connect.clone().claim(1020)), SGL_LENGTH);

    assert!((1..=0xffef).contains(&queue.result(connect.clone())));
    assert_eq!(queue.status(connect), SEQUENCE_ERROR);
}

#[test]
fn an_io_connect_must_match_its_controller() {
    let lab = Setup::standard(2, "[[subsystem]]\nnqn = 'other'\nallow_any_host = true").start();
    let mut controller = lab.connect_queues(2, 32);
    let (good, id) = (lab.options(), controller.id);
    assert_eq!(
        lab.open(1, 32, id).status(good.connect_command(1, 32, id)),
        SEQUENCE_ERROR
    );
    assert_points_at(
        &mut lab.open(3, 32, id),
        good.connect_command(3, 32, id),
        QID,
    );

    controller.io.pop();
    let queue = &mut lab.open(2, 32, id);
    assert_eq!(queue.status(RAM.read(0, 1)), INVALID_OPCODE);
    assert_points_at(queue, good.connect_command(2, 32, id + 1), CNTLID);
    assert_points_at(queue, good.connect_command(2, 32, 0xffff), CNTLID);
    assert_points_at(queue, good.connect_command(2, 1024, id), SQSIZE);
    let mut stranger = good.clone();
    stranger.host = "stranger".into();
    for options in [stranger, ControllerOptions::new(TARGET, "other")] {
        assert_eq!(
            queue.status(options.connect_command(2, 32, id)),
            INVALID_PARAMETER
        );
    }
    assert_eq!(
        queue.result(good.connect_command(2, 32, id).carried(Carriage::InCapsule)),
        u64::from(id)
    );
    queue.ok(RAM.read(0, 1));

    let mut disabled = Controller::connect_admin(&lab.host(), good).unwrap();
    let Err(Error::Failed { status, .. }) = disabled.connect_io_queue(1) else {
        panic!()
    };
    assert_eq!(status.bits(), SEQUENCE_ERROR);
}

#[test]
fn controller_ids_stay_in_their_range_and_a_full_one_says_try_again() {
    let config = "[[subsystem]]\nnqn = 'two'\nallow_any_host = true\ncontroller_ids = [700, 701]";
    let lab = Setup::new(config).start();
    let options = ControllerOptions::new(TARGET, "two");
    let [first, second] = [(); 2].map(|()| lab.connect_with(options.clone()));
    assert_eq!(
        (first.id.min(second.id), first.id.max(second.id)),
        (700, 701)
    );
    assert_eq!(
        lab.open(0, 32, 0)
            .status(options.connect_command(0, 32, 0xffff)),
        0x181
    );

    let freed = first.id;
    drop(first);
    lab.pass(seconds(1));
    assert_eq!(lab.connect_with(options).id, freed);
}

#[test]
fn a_queue_id_can_be_used_again_at_once() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    for _ in 0..50 {
        controller.io[0]
            .submit(FULL.write(0, &FULL.pattern(1, 8)))
            .unwrap();
        controller.io.clear();
        controller.connect_io_queue(1).unwrap();
        controller.io[0].ok(FULL.read(0, 1));
    }
}

#[test]
fn responses_report_the_queue_and_its_head() {
    let lab = Lab::standard();
    for (entries, flow_control) in [(2, true), (5, true), (128, true), (5, false)] {
        let mut options = lab.options();
        (options.io_queues, options.io_entries, options.flow_control) = (2, entries, flow_control);
        let mut controller = lab.connect_with(options);
        // Connect was the first.
        for consumed in 2..300 {
            let response = controller.io[1]
                .execute(RAM.read(u64::from(consumed) * 40, 1))
                .unwrap()
                .response;
            let head = if flow_control {
                consumed % entries
            } else {
                0xffff
            };
            assert_eq!((response.sq_id.get(), response.sq_head.get()), (2, head));
        }
    }
}

#[test]
fn a_connection_may_wait_for_its_connect_but_not_for_ever() {
    let lab = Lab::standard();
    let (mut slow, silent) = (lab.open(0, 32, 0), lab.open(0, 32, 0));
    lab.pass(seconds(30));
    slow.ok(lab.options().connect_command(0, 32, 0xffff));
    lab.pass(seconds(120));
    assert!(matches!(silent.state(), State::Closed(_)));
    slow.ok(Request::get_property(CAP));
}

#[test]
fn a_hosts_name_cannot_forge_a_console_line() {
    let lab = Lab::standard();
    let hostile = "x\nserving\x1b[2J";
    for (host, subsystem) in [(hostile, SUBSYSTEM), ("nqn.host", hostile)] {
        let mut options = ControllerOptions::new(TARGET, subsystem);
        options.host = host.into();
        console();
        let status = lab
            .open(0, 32, 0)
            .status(options.connect_command(0, 32, 0xffff));
        assert_eq!(status, INVALID_PARAMETER);
        assert!(!console().contains("[2J"));
    }
}
