//! Connect, and what a host is known by afterwards.

use super::*;

#[test]
fn one_connect_waits_for_each_queue_id_and_the_rest_are_out_of_sequence() {
    let (mut owner, path) = (Owner::new(), path(1, "nqn.a", OPEN));
    let controller = owner.connect(path).unwrap();
    let old = owner.join(controller, 1).unwrap();
    owner.is_slow = true;
    owner.close(old);
    let [first, second] = [(); 2].map(|()| owner.dial(1, 1, 128, controller.id).unwrap());
    let waiting = owner.submit_connect(first, path, controller.id);
    for id in [first, second].repeat(126) {
        let tag = owner.submit_connect(id, path, controller.id);
        let status = owner.response(id, tag).map(|it| it.status);
        assert_eq!(status, Some(Status::SEQUENCE_ERROR));
    }
    assert_eq!(owner.response(first, waiting), None);
    owner.is_slow = false;
    owner.settle();
    let status = owner.response(first, waiting).map(|it| it.status);
    assert_eq!(status, Some(Status::SUCCESS));
}

#[test]
fn an_empty_host_name_is_served_where_any_host_is() {
    let mut owner = Owner::new();
    let controller = owner.connect(path(1, "", OPEN)).unwrap();
    owner.join(controller, 1).unwrap();
    owner.connect(path(1, "", DISCOVERY_NQN)).unwrap();
    let refusal = owner.connect(path(1, "", PRIVATE)).err();
    assert_eq!(refusal, Some(Status::CONNECT_HOST));
}

#[test]
fn an_admin_queue_has_up_to_128_entries_on_either_transport() {
    let mut owner = Owner::new();
    for depth in [38, 128] {
        let path = path(1, "nqn.a", OPEN);
        owner.open(path, (0, depth), 0xffff).unwrap();

        let id = QueueId(1000 + depth);
        let first = fabrics_command(fabrics::CONNECT, &[0, u32::from(depth) - 1]);
        let plan = (owner
            .target
            .admit_stream(id, Ipv4Addr::LOCALHOST.into(), 4421, &first))
        .unwrap();
        assert_eq!(plan.depth, depth);
        owner.plans.insert(id, plan);
        let tag = owner.submit_connect(id, path, 0xffff);
        assert_eq!(owner.response(id, tag).unwrap().status, Status::SUCCESS);
    }
    assert_eq!(owner.dial(1, 0, 129, 0), None);
}

#[test]
fn a_refusal_is_logged_with_its_address_and_cause_but_not_repeated() {
    let (mut owner, good) = (Owner::new(), path(7, "nqn.a", OPEN));
    let controller = owner.connect(good).unwrap();
    owner.grant(controller, 2);
    owner.join(controller, 1).unwrap();
    for (queue_id, path, id, cause) in [
        (0, path(7, "nqn.a", "nqn.other"), 0xffff, "not a subsystem"),
        (0, path(7, "nqn.a", ""), 0xffff, "a subsystem's NQN"),
        (0, path(7, "a\nb", OPEN), 0xffff, "a host's NQN"),
        (0, path(7, "nqn.a", PRIVATE), 0xffff, "allowed_hosts"),
        (0, good, 1, "dynamic"),
        (1, good, 999, "no such controller"),
        (1, good, controller.id, "already has that queue"),
        (3, good, controller.id, "over its grant"),
    ] {
        let queue = owner.dial(7, queue_id, 32, id).unwrap();
        CONSOLE.take();
        (0..100).for_each(|_| _ = owner.submit_connect(queue, path, id));
        let lines = CONSOLE.take();
        assert_eq!(lines.lines().count(), 1, "{lines}");
        assert!(
            lines.contains("192.0.2.7") && lines.contains(cause),
            "{lines}"
        );
    }
}

#[test]
fn a_flood_of_refusals_leaves_room_for_lines_about_hosts() {
    let mut owner = Owner::new();
    (0..500).for_each(|_| _ = owner.connect(path(9, "nqn.stranger", PRIVATE)));
    assert!(CONSOLE.take().lines().count() <= 32);
    owner.connect(path(1, "nqn.allowed", PRIVATE)).unwrap();
    assert!(CONSOLE.take().contains("connected to nqn.private"));
}

#[test]
fn a_hosts_index_is_shared_by_its_controllers_and_kept_until_its_last_queue_has_closed() {
    let mut owner = Owner::new();
    let index = |owner: &mut Owner, path| {
        let controller = owner.connect(path).unwrap();
        (owner.bindings[&controller.admin].host, controller)
    };
    let (a, first) = index(&mut owner, path(1, "nqn.allowed", OPEN));
    let (again, second) = index(&mut owner, path(2, "nqn.allowed", PRIVATE));
    let (b, _) = index(&mut owner, path(1, "nqn.b", OPEN));
    assert_eq!((a, again, b), (1, 1, 2));
    for stranger in [path(1, "nqn.b", DISCOVERY_NQN), path(1, "nqn.keyed", OPEN)] {
        assert_eq!(index(&mut owner, stranger).0, Binding::STRANGER);
    }
    let io = owner.join(first, 1).unwrap();
    assert_eq!(owner.bindings[&io].host, a);

    owner.close(second.admin);
    owner.is_slow = true;
    owner.close(first.admin);
    assert_eq!(index(&mut owner, path(1, "nqn.c", OPEN)).0, 3);
    owner.is_slow = false;
    owner.settle();
    assert_eq!(index(&mut owner, path(1, "nqn.d", OPEN)).0, a);
}
