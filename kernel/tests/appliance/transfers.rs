//! Reads and writes: every size, every way that data travels, every number of cores.

use nvmf::wire::Sgl;

use crate::harness::*;

#[test]
fn data_of_every_size_comes_back_and_its_neighbours_stay() {
    for cores in [1, 2, 4] {
        let lab = Setup::standard(cores, "").start();
        let io = &mut lab.connect_queues(3, 32).io;
        for namespace in [RAM, RAM_4K, FULL, BASIC] {
            let most = (1 << 20) / namespace.block as u32;
            for blocks in [1, 2, 3, 7, 8, 9, 33, 41, 62, most - 1, most] {
                let first = namespace.blocks - 2 - u64::from(blocks);
                let (data, edge) = (
                    namespace.pattern(blocks.into(), blocks),
                    namespace.pattern(0, 1),
                );
                let edges = [first - 1, first + u64::from(blocks)];
                edges
                    .iter()
                    .for_each(|&block| io[0].ok(namespace.write(block, &edge)));
                io[1].ok(namespace.write(first, &data));
                assert_same(&io[2].data(namespace.read(first, blocks)), &data);
                edges
                    .iter()
                    .for_each(|&block| assert_same(&io[0].data(namespace.read(block, 1)), &edge));
            }
        }
    }
}

#[test]
fn the_adapter_table_suits_an_adapter_that_breaks_the_guesses() {
    let table = "[adapter]\nbatch_receives = false\ninvalidate_keys = false\n\
                 retransmissions = 7\ndelayed_acks = true\nwatch_status = false\n";
    let lab = Setup::standard(3, table).start();
    let tuning = lab.adapter.tuning();
    assert_eq!(
        (tuning.retransmissions, tuning.delayed_acks),
        (Some(7), None)
    );
    let before = lab.adapter.counters();
    let mut controller = lab.connect();
    let (io, data) = (&mut controller.io[0], RAM.pattern(1, 64));
    io.ok(RAM.write(0, &data));
    let read = io.run(RAM.read(0, 64)).unwrap();
    assert_same(&read.data, &data);
    assert_eq!(read.invalidated, None);
    let after = lab.adapter.counters();
    assert!(after.doorbells - before.doorbells > after.rqes - before.rqes);

    lab.adapter.crash(erdma_model::Crash::Reported);
    for (time, resets) in [(10, 0), (10, 1)] {
        lab.pass(seconds(time));
        assert_eq!(lab.control().adapter_resets(), resets);
    }
}

#[test]
fn a_response_invalidates_a_key_only_when_asked() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    for namespace in WRITABLE {
        for (seed, carriage) in (1..).zip([
            Carriage::InCapsule,
            Carriage::Keyed,
            Carriage::KeyedInvalidate,
        ]) {
            let data = pattern(seed, 4096);
            let written = io.run(namespace.write(1, &data).carried(carriage)).unwrap();
            assert_eq!(
                written.invalidated.is_some(),
                carriage == Carriage::KeyedInvalidate
            );
            let read = namespace.read(1, (4096 / namespace.block) as u32);
            let [plain, invalidating] =
                [read.clone().carried(Carriage::Keyed), read].map(|read| io.run(read).unwrap());
            assert_eq!(
                (
                    plain.invalidated.is_some(),
                    invalidating.invalidated.is_some()
                ),
                (false, true)
            );
            assert_same(&plain.data, &data);
            assert_same(&invalidating.data, &data);
        }
    }
}

#[test]
fn in_capsule_data_may_start_at_an_offset() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    let capsule = pattern(1, 4096);
    for namespace in [RAM, BASIC] {
        let write = namespace
            .write(0, &[0; 1024])
            .send(&*capsule)
            .carried(Carriage::InCapsule);
        io.ok(write.forge(Sgl::in_capsule(3072 - 20, 1024)));
        assert_same(
            &io.data(namespace.read(0, 2)),
            &capsule[3072 - 20..][..1024],
        );
    }
}

#[test]
fn new_ram_reads_as_zeroes_and_namespaces_are_apart() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    for namespace in WRITABLE {
        assert!(io.data(namespace.read(0, 256)).is_zero());
        io.ok(namespace.write(0, &namespace.pattern(1, 256)));
    }
}

#[test]
fn the_in_capsule_budget_decides_who_is_offered_it_and_everyone_is_served() {
    // A queue of 128 entries takes 512 KiB, and all three controllers are of one host.
    for (budget, offered) in [("0", 0), ("1MiB", 1), ("64MiB", 3)] {
        let lab = Setup::standard(3, &format!("[pool]\nin_capsule = '{budget}'")).start();
        let mut controllers = [(); 3].map(|()| lab.connect_queues(4, 128));
        for (index, Controller { admin, io, .. }) in controllers.iter_mut().enumerate() {
            let identity = admin.data(identify_controller());
            let in_capsule = identity.number(1792, 4) > 4;
            assert_eq!(in_capsule, index < offered, "{budget}: controller {index}");
            assert_eq!(identity.number(536, 4) >> 20 & 1 == 1, in_capsule);
            assert_eq!(io.len(), 4);
            let carriage = if in_capsule {
                Carriage::InCapsule
            } else {
                Carriage::Keyed
            };
            io.iter_mut()
                .for_each(|queue| queue.ok(RAM.write(0, &[1; 4096]).carried(carriage)));
        }
    }
}

#[test]
fn queues_are_spread_evenly_over_the_polling_cores() {
    for (cores, spread) in [(1, &[12][..]), (2, &[12]), (4, &[4, 4, 4])] {
        let lab = Setup::standard(cores, "").start();
        let _kept = lab.connect_queues(5, 8);
        drop(lab.connect_queues(4, 8));
        lab.pass(seconds(1));
        let _later = lab.connect_queues(7, 8);
        assert_eq!(Vec::from_iter(lab.control().io_queues()), spread);
    }
}

#[test]
fn the_io_path_reads_no_register_and_rings_once_for_a_batch() {
    let lab = Lab::standard();
    let io = &mut lab.connect_queues(1, 64).io[0];
    lab.fabric
        .configure(|settings| settings.defer_work_requests = false);
    let (before, allocations) = (lab.adapter.counters(), lab.adapter.allocations());
    io.together((0..32).map(|block| RAM_4K.read(block, 1)));
    let after = lab.adapter.counters();
    assert_eq!(after.doorbells - before.doorbells, 2, "one for each ring");
    assert_eq!(
        (after.register_reads, after.commands),
        (before.register_reads, before.commands)
    );
    assert_eq!(
        (after.interrupts, lab.adapter.allocations()),
        (before.interrupts, allocations)
    );
}
