//! A seeded crowd on a small machine, where connections give way at every step of their life.

use fastrand::Rng;

use super::*;
use crate::controller::load::Load;
use crate::wire::codes::admin;

const MEMORY: u64 = 4 << 20;

fn act(owner: &mut Owner, rng: &mut Rng, made: &mut Vec<Association<'static>>) {
    made.retain(|it| owner.is_open(it.admin));
    let host = rng.choice(["nqn.allowed", "nqn.keyed", "nqn.a"]).unwrap();
    let subsystem = rng.choice([OPEN, PRIVATE, DISCOVERY_NQN]).unwrap();
    let any_queue = rng.choice(Vec::from_iter(owner.plans.keys().copied()));
    match (rng.u8(..16), rng.choice(&*made).copied()) {
        (0..3, _) => made.extend(owner.connect(path(rng.u8(1..4), host, subsystem))),
        (3..8, Some(to)) => {
            if let Some(id) = owner.dial(to.path.address, rng.u16(1..4), rng.u16(2..=128), to.id) {
                (0..rng.u8(..3)).for_each(|_| _ = owner.submit_connect(id, to.path, to.id));
            }
        }
        (8, Some(to)) => _ = owner.identify(to),
        (9..11, Some(to)) => {
            let requests = [
                set_configuration(rng.choice([0, 1, 1, 1 | 1 << 14]).unwrap()),
                set_feature(feature::WRITE_CACHE, rng.u32(..2)),
                set_feature(feature::KEEP_ALIVE_TIMER, rng.u32(..20_000)),
                command(admin::ABORT, &[rng.u32(..4)]),
            ];
            owner.submit(to.admin, rng.choice(requests).unwrap(), 0, &[]);
        }
        (11, _) => any_queue.into_iter().for_each(|id| owner.close(id)),
        (12, _) => owner.is_slow = rng.bool(),
        (13, _) => owner.pass(Duration::from_millis(rng.u64(..5000))),
        (14, _) => {
            let mut catalog = catalog(MEMORY >> rng.u8(..2));
            catalog.subsystems.truncate(rng.usize(1..8));
            catalog.hosts.truncate(rng.usize(..4));
            owner.target.replace_catalog(catalog);
        }
        _ => answer(owner),
    }
    owner.settle();
}

fn answer(owner: &mut Owner) {
    for action in core::mem::take(&mut owner.asked) {
        match action {
            Action::Flush(number, _) => owner.target.flushed(number, Status::SUCCESS),
            Action::Abort { ticket, .. } => owner.target.aborted(ticket, false),
            _ => {}
        }
    }
}

#[test]
fn connections_stay_within_their_memory_and_give_all_of_it_back() {
    for seed in 0..100 {
        let (mut owner, mut rng) = (Owner::serving(catalog(MEMORY)), Rng::with_seed(seed));
        let mut made = Vec::new();
        for _ in 0..1000 {
            act(&mut owner, &mut rng, &mut made);
            let loads = owner.plans.values().map(|it| owner.target.load_of(it));
            // Strangers have 1.5 MiB here, and a change of the catalog can raise each one's cost.
            assert!(
                loads.map(|it| it.bytes).sum::<u64>() < 2 * MEMORY,
                "seed {seed}"
            );
        }
        owner.is_slow = false;
        owner.target.close_all();
        owner.settle();
        let target = &mut owner.target;
        assert!(target.queues.is_empty() && target.controllers.is_empty());
        assert!(target.aborting.is_empty() && target.with_new_features.is_empty());
        assert_eq!(target.hosts.free(), target.hosts.capacity, "seed {seed}");
        assert_eq!(target.deadlines.pop_due(Duration::MAX), None);
        assert_eq!(target.keep_alives.pop_due(Duration::MAX), None);
        assert!(
            !target
                .joinable
                .needs_in_capsule(crate::Origin::of(Ipv4Addr::LOCALHOST), 0)
        );
        for pool in [&target.strangers, &target.joining] {
            assert!(pool.victim(Load::default()).is_none(), "seed {seed}");
        }
    }
}
