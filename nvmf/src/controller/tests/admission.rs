//! Strangers and greedy hosts, beside one that must be let in.

use alloc::format;

use super::*;

const MEMORIES: [u64; 3] = [4 << 20, 64 << 20, 4 << 30];

#[track_caller]
fn assert_lets_a_host_in(owner: &mut Owner, address: u8) {
    let controller = owner
        .connect(path(address, "nqn.allowed", PRIVATE))
        .unwrap();
    owner.join(controller, 1).unwrap();
    owner.close(controller.admin);
}

#[test]
fn strangers_of_every_kind_give_way() {
    let kinds: [fn(&mut Owner, u8); 4] = [
        |owner, at| _ = owner.connect(path(at, "nqn.stranger", DISCOVERY_NQN)),
        |owner, at| _ = owner.connect(path(at, "nqn.keyed", PRIVATE)),
        |owner, at| _ = owner.dial(at, 0, 128, 0),
        |owner, at| _ = owner.dial(at, 1, 128, 0),
    ];
    for (memory, kind) in MEMORIES
        .into_iter()
        .flat_map(|it| kinds.map(|kind| (it, kind)))
    {
        for addresses in [1, 2, 200] {
            let mut owner = Owner::serving(catalog(memory));
            (0..1400).for_each(|number| kind(&mut owner, 10 + (number % addresses) as u8));
            assert!(owner.plans.len() <= 512);
            assert_lets_a_host_in(&mut owner, 1);
            assert_lets_a_host_in(&mut owner, 10);
        }
    }
}

#[test]
fn a_flood_from_one_address_closes_only_its_own_connections() {
    let mut owner = Owner::new();
    let discovery = owner.connect(path(1, "nqn.a", DISCOVERY_NQN)).unwrap();
    let host = owner.connect(path(2, "nqn.b", OPEN)).unwrap();
    let joining = Vec::from_iter((1..=128).map(|it| owner.dial(2, it, 128, host.id).unwrap()));
    (0..3000).for_each(|number| _ = owner.dial(9, number % 2, 32, 0));
    assert!(owner.is_open(discovery.admin) && joining.iter().all(|&it| owner.is_open(it)));
}

#[test]
fn strangers_that_are_slow_to_close_are_limited_and_leave_room_for_another_address() {
    let mut owner = Owner::new();
    owner.is_slow = true;
    let admitted = (0..3000).filter_map(|_| owner.dial(9, 0, 2, 0)).count();
    assert_eq!(admitted, 640);
    owner.connect(path(1, "nqn.allowed", PRIVATE)).unwrap();
}

#[test]
fn greedy_hosts_leave_room_however_they_vary_their_names_or_addresses() {
    for memory in [64 << 20, 4 << 30] {
        for (names, addresses, queues) in [(1, 1, 0), (200, 1, 0), (1, 100, 0), (200, 1, 16)] {
            let mut owner = Owner::serving(catalog(memory));
            for greedy in [10, 110] {
                let mut refusals = 0;
                for number in 0..1100 {
                    let name = format!("nqn.{greedy}-{}", number % names);
                    let path = path(greedy + (number % addresses) as u8, &name, OPEN);
                    let Ok(controller) = owner.connect(path) else {
                        refusals += 1;
                        continue;
                    };
                    owner.identify(controller);
                    (1..=queues).for_each(|it| _ = owner.join(controller, it));
                }
                assert!(refusals > 0);
            }
            assert_lets_a_host_in(&mut owner, 1);
        }
    }
}

#[test]
fn one_host_cannot_take_a_narrow_range_of_controller_ids() {
    let mut owner = Owner::new();
    let greedy = (0..6).map(|_| owner.connect(path(1, "nqn.allowed", PRIVATE)));
    assert_eq!(greedy.flatten().count(), 4);
    owner.connect(path(2, "nqn.keyed", PRIVATE)).unwrap();
}

#[test]
fn each_controller_has_its_own_keep_alive_timer() {
    let mut owner = Owner::new();
    let [lively, silent, untimed] = [4000, 4000, 0].map(|milliseconds| {
        let admin = owner.connect(path(1, "nqn.a", OPEN)).unwrap().admin;
        owner.ask(
            admin,
            set_feature(feature::KEEP_ALIVE_TIMER, milliseconds),
            0,
        );
        admin
    });
    for second in 1..200 {
        owner.pass(Duration::from_secs(1));
        owner.ask(lively, command(codes::admin::KEEP_ALIVE, &[]), 0);
        assert_eq!(owner.is_open(silent), second < 5);
    }
    assert!(owner.is_open(lively) && owner.is_open(untimed));
}
