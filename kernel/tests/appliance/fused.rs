//! Fused Compare and Write.

use crate::harness::*;

const FAILED_FUSED: u16 = 0x009;
const MISSING_FUSED: u16 = 0x00a;

/// Sends the requests with one doorbell, and gives their status codes.
fn codes(queue: &mut Queue, requests: impl IntoIterator<Item = Request>) -> Vec<u16> {
    queue
        .together(requests)
        .iter()
        .map(|reply| reply.status().code())
        .collect()
}

#[test]
fn the_write_happens_only_if_the_compare_holds() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    for namespace in WRITABLE {
        let [zero, one, two] = [0, 1, 2].map(|byte| vec![byte; namespace.block]);
        assert_eq!(codes(io, namespace.swap(5, &zero, &one)), [0, 0]);
        assert_eq!(
            codes(io, namespace.swap(5, &zero, &two)),
            [0x285, FAILED_FUSED]
        );
        assert_same(&io.data(namespace.read(5, 1)), &one);
        assert_eq!(
            codes(
                io,
                namespace
                    .swap(5, &one, &two)
                    .map(|half| half.carried(Carriage::InCapsule))
            ),
            [0, 0]
        );
        assert_same(&io.data(namespace.read(5, 1)), &two);
    }
}

#[test]
fn a_half_without_its_partner_fails_and_changes_nothing() {
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect();
    let io = &mut io[0];
    let [compare, write] = RAM.swap(0, &[0; 512], &[1; 512]);
    assert_eq!(codes(io, [compare.clone()]), [MISSING_FUSED]);
    assert_eq!(codes(io, [write.clone()]), [MISSING_FUSED]);
    for between in [RAM.read(0, 1), FULL.flush()] {
        assert_eq!(
            codes(io, [compare.clone(), between, write.clone()]),
            [MISSING_FUSED, 0, MISSING_FUSED]
        );
    }
    let fabrics = Request::get_property(CSTS);
    assert_eq!(
        codes(io, [compare.clone(), fabrics, write.clone()]),
        [MISSING_FUSED, 0x001, MISSING_FUSED]
    );

    for other in [RAM.write(1, &[1; 512]), BASIC.write(0, &[1; 512])] {
        assert_eq!(
            codes(io, [compare.clone(), other.flags(0x42)]),
            [0x002; 2],
            "the ranges differ"
        );
    }
    assert_eq!(
        codes(io, [RAM.read(0, 1).flags(0x41), write]),
        [0x002, FAILED_FUSED]
    );
    let too_long = 512 * (admin.data(identify_controller()).number(532, 2) as usize + 2);
    assert_eq!(
        codes(io, RAM.swap(0, &vec![0; too_long], &vec![1; too_long]))[0],
        0x014,
        "past ACWU"
    );
    assert!(io.data(RAM.read(0, 2)).is_zero() && io.data(BASIC.read(0, 1)).is_zero());

    let [again, write] = RAM.swap(0, &[0; 512], &[1; 512]);
    assert_eq!(codes(io, [compare, again, write]), [MISSING_FUSED, 0, 0]);
}

fn counter(namespace: Namespace, value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(namespace.block / 8)
}

/// Every queue tries to move a counter on from the same value, and just one may succeed.
fn race(queues: &mut [Queue], namespace: Namespace, value: u64) {
    let pair = namespace.swap(
        0,
        &counter(namespace, value),
        &counter(namespace, value + 1),
    );
    let submit = |queue: &mut Queue| {
        let [compare, write] = pair.clone();
        let others = [
            namespace.write(8, &namespace.pattern(value, 8)),
            namespace.read(0, 1),
        ];
        let [before, after] = others;
        [before, compare, write, after].map(|request| queue.submit(request).unwrap())
    };
    let ids: Vec<_> = queues.iter_mut().map(submit).collect();
    let mut winners = 0;
    for (queue, ids) in queues.iter_mut().zip(ids) {
        let [before, compare, write, read] = ids.map(|id| queue.wait(id).unwrap());
        before.ok().unwrap();
        let seen = read.ok().unwrap().data;
        assert!(
            [value, value + 1]
                .iter()
                .any(|&value| seen == counter(namespace, value))
        );
        match [compare, write].map(|half| half.status().code()) {
            [0, 0] => winners += 1,
            codes => assert_eq!(codes, [0x285, FAILED_FUSED]),
        }
    }
    assert_eq!(winners, 1, "{namespace:?} at {value}");
}

#[test]
fn pairs_are_atomic_across_cores_and_hosts() {
    for (cores, pool) in [(1, ""), (4, "[pool]\nmax = '1MiB'")] {
        let lab = Setup::standard(cores, pool).start();
        let mut options = lab.options();
        (options.host, options.io_queues) = ("second".into(), 3);
        let mut controllers = [
            lab.connect_queues(3, 32),
            Lab::connect_from(&lab.add_host(2), options),
        ];
        let mut queues: Vec<_> = controllers
            .iter_mut()
            .flat_map(|it| it.io.drain(..))
            .collect();
        for namespace in [RAM, FULL, BASIC] {
            (0..40).for_each(|value| race(&mut queues, namespace, value));
        }
    }
}

#[test]
fn no_plain_write_comes_between_the_halves() {
    let lab = Lab::standard();
    let io = &mut lab.connect_queues(2, 32).io;
    let [old, swapped, plain] = [0, 1, 2].map(|value| counter(FULL, value));
    for delay in 0..40 {
        io[0].ok(FULL.write(0, &old));
        let pair = FULL
            .swap(0, &old, &swapped)
            .map(|half| io[0].submit(half).unwrap());
        lab.turns(delay);
        io[1].ok(FULL.write(0, &plain));
        pair.iter().for_each(|&id| drop(io[0].wait(id).unwrap()));
        // Either it came first and the compare failed, or it came last.
        assert_same(&io[0].data(FULL.read(0, 1)), &plain);
    }
}

#[test]
fn pairs_and_commands_that_need_the_whole_pool_do_not_wait_for_each_other() {
    let lab = Setup::standard(1, "[pool]\nmax = '1MiB'").start();
    let io = &mut lab.connect().io[0];
    let whole_pool = RAM_4K.compare(0, &vec![0; 1 << 20]);
    // These leave room in the drive's half of the pool for none, one or both of the halves.
    for blocks in 130..138 {
        let [compare, write] = FULL.swap(0, &[0; 4096], &[0; 4096]);
        assert_eq!(
            codes(
                io,
                [FULL.read(0, blocks), compare, write, whole_pool.clone()]
            ),
            [0; 4]
        );
    }
}

#[test]
fn a_host_that_leaves_in_mid_pair_blocks_nobody() {
    let lab = Lab::standard();
    let mut other = lab.connect_queues(2, 32);
    let mut leaver = lab.connect();
    for delay in 0..60 {
        for half in FULL.swap(0, &[0; 4096], &[0; 4096]) {
            leaver.io[0].submit(half).unwrap();
        }
        lab.turns(delay / 2);
        leaver.io.clear();
        leaver.connect_io_queue(1).unwrap();
        assert_eq!(
            codes(
                &mut other.io[delay % 2],
                FULL.swap(0, &[0; 4096], &[0; 4096])
            ),
            [0, 0]
        );
    }
}
