//! Properties, features, keep-alive, events, reset and shutdown.

use crate::harness::*;

const READY: u64 = 1;

fn controller_status(controller: &mut Controller) -> u64 {
    controller.admin.result(Request::get_property(CSTS))
}

fn is_closed(queue: &Queue) -> bool {
    matches!(queue.state(), State::Closed(_))
}

#[test]
fn properties_lead_from_connect_to_ready() {
    let lab = Lab::standard();
    let mut controller = Controller::connect_admin(&lab.host(), lab.options()).unwrap();
    let admin = &mut controller.admin;
    let capabilities = admin.result(Request::get_property(CAP));
    assert!(capabilities & 0xffff >= 127, "MQES");
    assert_ne!(capabilities >> 24 & 0xff, 0, "TO");
    assert_eq!(capabilities >> 37 & 1, 1, "the NVM command set");
    assert_eq!(
        (capabilities >> 48 & 0xf, capabilities >> 59 & 3),
        (0, 0),
        "MPSMIN and CRMS"
    );
    assert!(admin.result(Request::get_property(VS)) >= 0x1_0300);
    assert_eq!(admin.result(Request::get_property(CSTS)), 0);
    assert_eq!(admin.status(identify_controller()), SEQUENCE_ERROR);

    for request in [
        Request::get_property(0x24),
        Request::get_property(CSTS).dword::<10>(1),
        Request::get_property(CSTS).dword::<10>(2),
        Request::set_property(VS, 0),
    ] {
        assert_eq!(admin.status(request), INVALID_FIELD);
    }
    admin.ok(Request::set_property(CC, ENABLED));
    assert_eq!(admin.result(Request::get_property(CC)), u64::from(ENABLED));
    assert_eq!(admin.result(Request::get_property(CSTS)), READY);
    admin.ok(identify_controller());
}

#[test]
fn a_page_size_that_is_not_offered_is_fatal_until_a_reset() {
    let lab = Lab::standard();
    let mut controller = Controller::connect_admin(&lab.host(), lab.options()).unwrap();
    controller
        .admin
        .ok(Request::set_property(CC, ENABLED | 1 << 7));
    assert_eq!(controller_status(&mut controller), 2);
    controller.reset().unwrap();
    controller.enable().unwrap();
    assert_eq!(controller_status(&mut controller), READY);
}

#[test]
fn features_read_back_and_a_reset_restores_them() {
    let lab = Lab::standard();
    let mut controller = lab.connect_queues(0, 32);
    let admin = &mut controller.admin;
    assert_eq!(
        admin.result(Request::set_feature(0x07, 0x0003_0003)),
        0x0003_0003
    );
    assert_eq!(admin.result(Request::get_feature(0x07)), 0x0003_0003);
    for (id, value) in [(0x06, 0), (0x0b, 1 << 8), (0x0f, 90_000)] {
        admin.ok(Request::set_feature(id, value));
        assert_eq!(admin.result(Request::get_feature(id)), u64::from(value));
    }
    admin.ok(accept_retry_delays());
    assert_eq!(admin.data(Request::get_feature(0x16).receive(512))[0], 1);
    assert_eq!(
        admin.data(Request::get_feature(0x81).dword::<11>(1).receive(16)),
        lab.options().host_id
    );
    for request in [
        Request::get_feature(0),
        Request::set_feature(0xc0, 0),
        Request::set_feature(0x07, 0xffff),
    ] {
        assert_eq!(admin.status(request), INVALID_FIELD);
    }
    assert_eq!(
        admin.status(Request::set_feature(0x06, 1).dword::<10>(1 << 31)),
        0x10d | DO_NOT_RETRY,
        "save"
    );

    controller.connect_io_queue(4).unwrap();
    assert_eq!(
        controller.admin.status(Request::set_feature(0x07, 0)),
        SEQUENCE_ERROR
    );
    controller.reset().unwrap();
    controller.enable().unwrap();
    assert_eq!(controller.admin.result(Request::get_feature(0x06)), 1);
    assert_eq!(controller.admin.result(Request::get_feature(0x0b)), 0);
}

#[test]
fn a_controller_lives_as_long_as_keep_alives_come() {
    let lab = Lab::standard();
    let mut without_timer = lab.connect();
    let mut options = lab.options();
    options.keep_alive = 5000;
    let mut controller = lab.connect_with(options);
    for _ in 0..10 {
        lab.pass(Duration::from_millis(4900));
        controller.admin.ok(keep_alive());
    }
    controller.io[0].ok(RAM.read(0, 1));

    lab.pass(seconds(10));
    assert!(is_closed(&controller.admin) && is_closed(&controller.io[0]));
    assert!(console().contains("no keep-alive"));
    lab.pass(seconds(200));
    without_timer.io[0].ok(RAM.read(0, 1));
}

#[test]
fn event_requests_wait_up_to_their_limit_and_can_be_aborted() {
    let lab = Lab::standard();
    let admin = &mut lab.connect().admin;
    let limit = admin.data(identify_controller())[259] + 1;
    let ids: Vec<_> = (0..limit)
        .map(|_| admin.submit(event_request()).unwrap())
        .collect();
    assert_eq!(admin.status(event_request()), 0x105 | DO_NOT_RETRY);
    lab.pass(seconds(100));
    assert!(admin.poll().unwrap().is_none());

    let abort = |queue: u32| Request::new(0x08).dword::<10>(u32::from(ids[0]) << 16 | queue);
    assert_eq!(
        admin.result(abort(1)) & 1,
        1,
        "another queue's id is not aborted"
    );
    assert_eq!(admin.result(abort(0)) & 1, 0);
    assert_eq!(admin.wait(ids[0]).unwrap().status().code(), 0x007);
    assert_eq!(admin.result(abort(0)) & 1, 1);
}

#[test]
fn abort_tells_the_truth_about_an_io_command() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    lab.full_drive().stall();
    let id = controller.io[0].submit(FULL.read(0, 1)).unwrap();
    lab.until(|| lab.full_drive().outstanding() == 1);
    let result = controller
        .admin
        .result(Request::new(0x08).dword::<10>(u32::from(id) << 16 | 1));
    lab.full_drive().resume();
    let code = controller.io[0].wait(id).unwrap().status().code();
    assert_eq!(code, if result & 1 == 0 { 0x007 } else { SUCCESS });
}

#[test]
fn resets_keep_data_and_give_back_the_entries_of_event_requests() {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    controller.io[0].ok(RAM.write(0, &RAM.pattern(1, 1)));
    let mut event = event_request().command;
    for round in 0..40 {
        // A reset drops it without a response, so the host does not keep track of it.
        event.id = (0xff00 + round).into();
        controller
            .admin
            .post_raw(zerocopy::IntoBytes::as_bytes(&event))
            .unwrap();
        controller.reset().unwrap();
        assert_eq!(
            controller.admin.status(identify_controller()),
            SEQUENCE_ERROR
        );
        controller.enable().unwrap();
        controller.connect_io_queues().unwrap();
    }
    assert_same(&controller.io[0].data(RAM.read(0, 1)), &RAM.pattern(1, 1));
}

#[test]
fn a_reset_or_shutdown_ends_only_when_drives_hold_no_writes() {
    for (configuration, meanwhile, finally) in [
        (DISABLED, READY, 0),
        (SHUTTING_DOWN, READY | 1 << 2, READY | 2 << 2),
    ] {
        let lab = Lab::standard();
        let mut controller = lab.connect();
        lab.full_drive().stall();
        controller.io[0]
            .submit(FULL_CACHED.write(0, &FULL.pattern(1, 1)))
            .unwrap();
        lab.until(|| lab.full_drive().outstanding() == 1);
        controller
            .admin
            .ok(Request::set_property(CC, configuration));
        lab.pass(seconds(10));
        assert!(is_closed(&controller.io[0]));
        assert_eq!(controller_status(&mut controller), meanwhile);
        controller.admin.ok(keep_alive());

        lab.full_drive().resume();
        lab.until(|| controller_status(&mut controller) == finally);
        assert_eq!(lab.full_drive().outstanding(), 0);
    }
}

#[test]
fn io_queues_end_with_the_admin_queue_but_not_the_reverse() {
    let lab = Lab::standard();
    let mut controller = lab.connect_queues(2, 32);
    controller.io.pop();
    lab.pass(seconds(1));
    controller.admin.ok(keep_alive());

    let mut io = controller.io.remove(0);
    io.ok(RAM.read(0, 1));
    drop(controller);
    lab.until(|| is_closed(&io));
}
