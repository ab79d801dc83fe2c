//! Admin commands.

use super::*;
use crate::wire::codes::{admin, log};

fn start() -> (Owner, Association<'static>) {
    let mut owner = Owner::new();
    let controller = owner.connect(path(1, "nqn.a", OPEN)).unwrap();
    (owner, controller)
}

#[test]
fn an_abort_waits_for_its_queues_owner_and_four_may() {
    let (mut owner, controller) = start();
    let (queue, io) = (controller.admin, owner.join(controller, 1).unwrap());
    let abort = |queue_id: u32| command(admin::ABORT, &[77 << 16 | queue_id]);
    assert_eq!(owner.ask(queue, abort(2), 0).result, 1, "no such queue");
    let tags = [(); 4].map(|()| owner.submit(queue, abort(1), 0, &[]));
    assert_eq!(owner.ask(queue, abort(1), 0).status, Status::ABORT_LIMIT);
    assert!(owner.responses.is_empty());

    let tickets = Vec::from_iter(owner.asked.drain(..).map(|action| match action {
        Action::Abort {
            queue,
            command_id: 77,
            ticket,
        } if queue == io => ticket,
        other => panic!("{other:?}"),
    }));
    owner.target.aborted(tickets[0], true);
    owner.target.aborted(tickets[1], false);
    owner.close(io);
    owner.target.aborted(tickets[2], true);
    owner.settle();
    let results = tags.map(|tag| owner.response(queue, tag).unwrap().result);
    assert_eq!(results, [0, 1, 1, 1]);
}

#[test]
fn a_log_offset_past_the_end_is_an_invalid_field() {
    let (mut owner, io) = start();
    let discovery = owner.connect(path(1, "nqn.a", DISCOVERY_NQN)).unwrap();
    for (controller, id, size) in [
        (io, log::ERRORS, 1024),
        (io, log::SMART, 512),
        (io, log::FIRMWARE_SLOTS, 512),
        (io, log::CHANGED_NAMESPACES, 4096),
        (io, log::EFFECTS, 4096),
        (io, log::ANA, 12_304),
        (io, log::RESERVATION_NOTIFICATION, 64),
        (discovery, log::DISCOVERY, 5120),
    ] {
        let mut read = |at| owner.ask(controller.admin, get_log(id, at, 1 << 20), 1 << 20);
        assert_eq!(read(0).data.len() as u64, size, "the owner adds the zeroes");
        assert_eq!(read(size).data, [0; 4]);
        for offset in [2, size + 4, 1 << 32, u64::MAX - 3] {
            assert_eq!(read(offset), Status::INVALID_FIELD.into());
        }
    }
}

#[test]
fn the_mandatory_features_keep_their_values_until_a_reset() {
    const UNDER: u32 = 1 << 20;
    let (mut owner, Association { admin: queue, .. }) = start();
    for (id, selector, default, value) in [
        (feature::ARBITRATION, 0, 0, 0x0102_0304),
        (feature::POWER_MANAGEMENT, 0, 0, 1 << 5),
        (feature::TEMPERATURE_THRESHOLD, 0, 0xffff, 350),
        (feature::TEMPERATURE_THRESHOLD, UNDER, UNDER, UNDER | 270),
        (feature::ERROR_RECOVERY, 0, 0, 50),
        (feature::WRITE_ATOMICITY, 0, 0, 1),
    ] {
        let get = command(admin::GET_FEATURES, &[id.into(), selector]);
        owner.ask(queue, set_feature(id, value), 0);
        assert_eq!(owner.ask(queue, get, 0), Outcome::result(value.into()));
        owner.ask(queue, set_configuration(0), 0);
        owner.ask(queue, set_configuration(1), 0);
        assert_eq!(
            owner.ask(queue, get, 0),
            Outcome::result(u64::from(default))
        );
    }
    for (id, value) in [
        (feature::POWER_MANAGEMENT, 1),
        (feature::TEMPERATURE_THRESHOLD, 1 << 16),
        (feature::TEMPERATURE_THRESHOLD, 2 << 20),
        (feature::ERROR_RECOVERY, 1 << 16),
    ] {
        let status = owner.ask(queue, set_feature(id, value), 0).status;
        assert_eq!(status, Status::INVALID_FIELD);
    }
}

#[test]
fn many_changes_of_a_feature_cost_each_io_queue_one_message() {
    let (mut owner, controller) = start();
    let queues = Vec::from_iter((1..=128).map(|it| owner.join(controller, it).unwrap()));
    owner.actions = 0;
    let tags = Vec::from_iter((1..=31).map(|round| {
        let request = set_feature(feature::HOST_BEHAVIOR, 0);
        owner.submit(controller.admin, request, 512, &[round % 2; 512])
    }));
    assert_eq!(owner.actions, 0);
    owner.pass(Duration::from_millis(100));
    assert_eq!(owner.actions, queues.len() + tags.len());
    assert!(queues.iter().all(|it| owner.bindings[it].retry_delay));
    assert!((tags.iter()).all(|&tag| owner.response(controller.admin, tag).is_some()));
}

#[test]
fn the_quiesce_time_of_a_shared_subsystem_outlasts_a_drives_time_out() {
    for (shared, milliseconds) in [(false, 1000_u16), (true, 27_000)] {
        let mut catalog = catalog(1 << 30);
        catalog.subsystems[0].shared = shared;
        let mut owner = Owner::serving(catalog);
        let controller = owner.connect(path(1, "nqn.a", OPEN)).unwrap();
        let identity = owner.identify(controller);
        assert_eq!(identity[386..388], milliseconds.to_le_bytes());
    }
}
