//! Number of Queues, and the offer of in-capsule data.

use alloc::format;

use super::*;

fn is_offered_in_capsule(owner: &mut Owner, to: Association<'_>) -> bool {
    // IOCCSZ, which is 4 for a command alone.
    owner.identify(to)[1792..1794] != [4, 0]
}

#[test]
fn eight_hosts_get_the_same_grant_and_connect_all_of_it() {
    for (memory, expected) in [(128 << 20, 19), (512 << 20, 77), (1 << 30, 128)] {
        let mut owner = Owner::serving(catalog(memory));
        let names = Vec::from_iter((0..8).map(|number| format!("nqn.{number}")));
        let controllers = Vec::from_iter(names.iter().zip(1..).map(|(name, address)| {
            let controller = owner.connect(path(address, name, OPEN)).unwrap();
            assert!(is_offered_in_capsule(&mut owner, controller));
            assert_eq!(owner.grant(controller, 1024), expected);
            controller
        }));
        for controller in controllers {
            // As Linux does, it opens every connection before it sends a Connect.
            let (path, id) = (controller.path, controller.id);
            let dial = |queue_id| owner.dial(path.address, queue_id, 128, id).unwrap();
            for queue in Vec::from_iter((1..=expected).map(dial)) {
                let tag = owner.submit_connect(queue, path, id);
                assert_eq!(owner.response(queue, tag).unwrap().status, Status::SUCCESS);
            }
        }
    }
}

#[test]
fn a_small_machine_withholds_in_capsule_data_rather_than_queues() {
    let mut owner = Owner::serving(catalog(24 << 20));
    let offers = [(1, "nqn.a"), (2, "nqn.b"), (3, "nqn.c")].map(|(address, name)| {
        let controller = owner.connect(path(address, name, OPEN)).unwrap();
        let is_offered = is_offered_in_capsule(&mut owner, controller);
        assert_eq!(owner.grant(controller, 128), 16);
        (1..=16).for_each(|it| _ = owner.join(controller, it).unwrap());
        is_offered
    });
    assert_eq!(offers, [true, false, false]);
}

#[test]
fn idle_controllers_keep_in_capsule_data_from_no_other_host() {
    let (mut owner, idler) = (Owner::new(), path(1, "nqn.idle", OPEN));
    let idle = [(); 300].map(|()| owner.connect(idler).unwrap());
    for controller in idle {
        assert!(is_offered_in_capsule(&mut owner, controller));
        owner.grant(controller, 128);
    }
    (1..=128).for_each(|it| _ = owner.join(idle[299], it).unwrap());
    for (path, is_offered) in [(idler, false), (path(1, "nqn.b", OPEN), true)] {
        let controller = owner.connect(path).unwrap();
        assert_eq!(is_offered_in_capsule(&mut owner, controller), is_offered);
    }
}

#[test]
fn a_queue_with_in_capsule_data_can_come_from_a_second_address() {
    let mut owner = Owner::new();
    let mut controller = owner.connect(path(1, "nqn.a", OPEN)).unwrap();
    assert!(is_offered_in_capsule(&mut owner, controller));
    controller.path.address = 2;
    owner.join(controller, 1).unwrap();
}
