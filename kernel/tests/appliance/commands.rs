//! Compare, Verify, Write Zeroes, Dataset Management and Copy, and read-only namespaces.

use drivers::{Action, DriveError};

use crate::harness::*;

const SIZE_LIMIT: u16 = 0x183 | DO_NOT_RETRY;
const BLOCKS: u32 = 256;

/// Runs `test` on each kind of namespace, with known data in its first [`BLOCKS`].
fn on_each_namespace(test: impl Fn(&mut Controller, Namespace, Vec<u8>)) {
    let lab = Lab::standard();
    let mut controller = lab.connect();
    for namespace in WRITABLE {
        println!("{namespace:?}");
        let data = namespace.pattern(namespace.id.into(), BLOCKS);
        controller.io[0].ok(namespace.write(0, &data));
        test(&mut controller, namespace, data);
    }
}

#[test]
fn compare_finds_any_one_wrong_bit_and_changes_nothing() {
    on_each_namespace(|Controller { io, .. }, namespace, data| {
        io[0].ok(namespace.compare(0, &data));
        io[0].ok(namespace
            .compare(1, &data[namespace.block..][..4096])
            .carried(Carriage::InCapsule));
        for place in [0, 4095, 65_536, data.len() - 1] {
            let mut other = data.clone();
            other[place] ^= 1;
            assert_eq!(
                io[0].status(namespace.compare(0, &other)),
                COMPARE_FAILURE,
                "{place}"
            );
        }
        assert_same(&io[0].data(namespace.read(0, BLOCKS)), &data);
    });
}

#[test]
fn verify_reads_every_block_from_the_drive() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    io.ok(RAM.verify(0, RAM.blocks as u32));
    io.ok(BASIC.verify(5, 65_536));
    let mut next = 5;
    let mut reads = lab.basic_drive().history();
    reads.sort_by_key(|it| it.extent.start);
    for request in reads {
        assert_eq!((request.action, request.extent.start), (Action::Read, next));
        next += u64::from(request.extent.blocks);
    }
    assert_eq!(next, 5 + 65_536);
    lab.basic_drive().fail(Some(DriveError::Medium));
    assert_eq!(io.status(BASIC.verify(0, 1)), 0x281 | DO_NOT_RETRY);
}

#[test]
fn write_zeroes_clears_just_its_range() {
    on_each_namespace(|Controller { io, .. }, namespace, mut data| {
        for (first, blocks, deallocate) in [(1, 1, 0), (3, 201, 0), (210, 45, 1 << 25)] {
            io[0].ok(namespace
                .write_zeroes(first as u64, blocks as u32)
                .dword::<12>(deallocate));
            data[first * namespace.block..][..blocks * namespace.block].fill(0);
            assert_same(&io[0].data(namespace.read(0, BLOCKS)), &data);
        }
    });
}

#[test]
fn deallocation_touches_just_its_ranges_and_does_what_identify_says() {
    on_each_namespace(|Controller { io, admin, .. }, namespace, mut data| {
        let reads_zeroes = admin.data(Request::identify(0, namespace.id))[33] & 7 == 1;
        io[0].ok(namespace.dataset(&[(0, BLOCKS)]).dword::<11>(0b11));
        let ranges = [(200, 50), (7, 0), (1, 2)];
        io[0].ok(namespace.deallocate(&ranges).carried(Carriage::InCapsule));
        // The simulated drives keep discarded blocks as they are.
        for (first, blocks) in ranges.into_iter().filter(|_| reads_zeroes) {
            data[first as usize * namespace.block..][..blocks as usize * namespace.block].fill(0);
        }
        assert_same(&io[0].data(namespace.read(0, BLOCKS)), &data);
    });
}

#[test]
fn every_range_of_a_deallocation_reaches_the_drive() {
    let lab = Lab::standard();
    let ranges: Vec<_> = (0..256).map(|n| (n * 10_000, 1 + n as u32 * 10)).collect();
    lab.connect().io[0].ok(FULL.deallocate(&ranges));
    let blocks = |(first, blocks): (u64, u32)| first..first + u64::from(blocks);
    let discards = lab
        .full_drive()
        .history()
        .into_iter()
        .filter(|request| request.action == Action::Discard);
    let discarded =
        discards.flat_map(|request| blocks((request.extent.start, request.extent.blocks)));
    let mut discarded = Vec::from_iter(discarded);
    discarded.sort_unstable();
    assert!(
        discarded
            .into_iter()
            .eq(ranges.into_iter().flat_map(blocks))
    );
}

#[test]
fn copy_joins_its_sources_in_order() {
    on_each_namespace(|Controller { io, .. }, namespace, data| {
        let sources = [(200, 3), (0, 150), (7, 1), (7, 1)];
        let destination = namespace.blocks - 156;
        io[0].ok(namespace.copy(&sources, destination));
        let source = |(first, blocks): (u64, u32)| {
            &data[first as usize * namespace.block..][..blocks as usize * namespace.block]
        };
        let mut expected = sources.map(source).concat();
        expected.resize(expected.len() + namespace.block, 0);
        assert_same(&io[0].data(namespace.read(destination, 156)), &expected);
        assert_same(&io[0].data(namespace.read(0, BLOCKS)), &data);
    });
}

#[test]
fn copy_keeps_to_the_limits_that_identify_gives() {
    let lab = Lab::standard();
    let Controller { admin, io, .. } = &mut lab.connect();
    let identity = admin.data(Request::identify(0, BASIC.id));
    let (range, total) = (identity.number(74, 2) as u32, identity.number(76, 4) as u32);
    let ranges = usize::from(identity[80]) + 1;
    io[0].ok(BASIC.copy(&vec![(0, 1); ranges], 1000));
    for sources in [
        vec![(0, 1); ranges + 1],
        vec![(0, range + 1)],
        vec![(0, range); (total / range) as usize + 1],
    ] {
        assert_eq!(io[0].status(BASIC.copy(&sources, 1 << 20)), SIZE_LIMIT);
    }
    assert_eq!(
        io[0].status(BASIC.copy(&[(0, 1)], 9).dword::<12>(1 << 8)),
        INVALID_FIELD,
        "format 1"
    );
    assert_eq!(
        io[0].status(BASIC.copy(&[(0, 1), (1, 1)], 9).claim(32)),
        SGL_LENGTH
    );
}

#[test]
fn a_command_that_leaves_the_namespace_changes_nothing() {
    on_each_namespace(|Controller { io, .. }, namespace, data| {
        let two = namespace.pattern(99, 2);
        for first in [namespace.blocks - 1, namespace.blocks, u64::MAX] {
            for request in [
                namespace.read(first, 2),
                namespace.write(first, &two),
                namespace.compare(first, &two),
                namespace.verify(first, 2),
                namespace.write_zeroes(first, 2),
                namespace.deallocate(&[(0, 8), (first, 2)]),
                namespace.copy(&[(8, 1), (first, 2)], 0),
                namespace.copy(&[(8, 1), (9, 1)], first),
            ] {
                assert_eq!(
                    io[0].status(request.clone()),
                    OUT_OF_RANGE,
                    "{:?}",
                    request.command
                );
            }
        }
        assert_same(&io[0].data(namespace.read(0, BLOCKS)), &data);
        assert!(
            io[0]
                .data(namespace.read(namespace.blocks - 1, 1))
                .is_zero()
        );
    });
}

#[test]
fn a_read_only_namespace_is_only_read() {
    let lab = Lab::standard();
    let io = &mut lab.connect().io[0];
    let zeroes = [0; 4096];
    for request in [
        READ_ONLY.write(0, &zeroes),
        READ_ONLY.write_zeroes(0, 1),
        READ_ONLY.deallocate(&[(0, 1)]),
        READ_ONLY.copy(&[(0, 1)], 1),
    ] {
        assert_eq!(io.status(request), WRITE_PROTECTED);
    }
    assert_eq!(
        status_of(&io.together(READ_ONLY.swap(0, &zeroes, &zeroes))[1]),
        WRITE_PROTECTED
    );
    for request in [
        READ_ONLY.read(0, 1),
        READ_ONLY.compare(0, &zeroes),
        READ_ONLY.verify(0, 1),
        READ_ONLY.flush(),
    ] {
        io.ok(request);
    }
    let history = lab.full_drive().history();
    assert!(
        history
            .iter()
            .all(|request| matches!(request.action, Action::Read | Action::Flush))
    );
}
