//! The page pool.

use crate::rig::*;
use erdma::{Error, Lease, PAGE_SIZE, Pool, PoolOptions};
use std::collections::HashSet;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn it_grows_by_units_to_its_maximum_and_shrinks_when_idle() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    let mut pool = Pool::new(function.clone(), PoolOptions::new(8, 5, 35)).unwrap();
    assert_eq!(
        (pool.size(), pool.max_size(), pool.shrink(SECOND)),
        (8, 32, None)
    );
    assert_eq!((pool.attach(33), pool.size()), (None, 8));
    let first = pool.attach(9).unwrap();
    assert_eq!(pool.size(), 16);
    let second = pool.attach(23).unwrap();
    assert_eq!((pool.attach(1), function.frames_in_use()), (None, 32));
    pool.detach(second);

    // The burst is recent, so nothing goes yet. Then all goes that is spare.
    assert_eq!(
        (pool.shrink(2 * SECOND), pool.size()),
        (Some(3 * SECOND), 32)
    );
    assert_eq!(
        (pool.shrink(3 * SECOND), pool.size()),
        (Some(4 * SECOND), 16)
    );
    pool.detach(first);
    assert_eq!(
        (pool.shrink(4 * SECOND), pool.size()),
        (Some(5 * SECOND), 16)
    );
    assert_eq!(
        (pool.shrink(5 * SECOND), function.frames_in_use()),
        (None, 8)
    );
    drop(pool);
    assert_eq!(function.frames_in_use(), 0);
}

#[test]
fn it_prefers_adjacent_frames_and_does_without() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    let mut pool = Pool::new(function.clone(), PoolOptions::new(16, 0, 64)).unwrap();
    let mut jumps = || {
        let lease = pool.attach(16)?;
        let pages: Vec<_> = pool.pages(&lease).map(|page| page.bus).collect();
        Some(
            pages
                .windows(2)
                .filter(|it| it[0] + PAGE_SIZE as u64 != it[1])
                .count(),
        )
    };
    assert_eq!(jumps(), Some(0));
    function.fragment();
    assert_eq!(jumps(), Some(15));
    // Four tries at longer runs, then the second single frame.
    function.fail_allocation(Some(5));
    assert_eq!((jumps(), function.frames_in_use()), (None, 32));
    assert_eq!(jumps(), Some(15));
}

#[test]
fn impossible_sizes_are_refused() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    for (unit, min, max) in [(0, 0, 8), (8, 0, 7), (8, 9, 15), (1, 0, usize::MAX)] {
        let refused = Pool::new(function.clone(), PoolOptions::new(unit, min, max)).err();
        assert!(matches!(
            refused,
            Some(Error::Invalid(_) | Error::TooLarge { .. })
        ));
    }
}

#[test]
fn leases_never_overlap_and_keep_their_bytes() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let unit = random.usize(1..70);
        let mut pool = Pool::new(function.clone(), PoolOptions::new(unit, unit, 200)).unwrap();
        let mut leases: Vec<(Lease, usize, Vec<u8>)> = Vec::new();
        for step in 0..600 {
            let filling = step / 100 % 2 == 0;
            if leases.is_empty() || random.u8(..4) < [1, 3][usize::from(filling)] {
                let count = random.usize(..12);
                let fits = pool.in_use() + count <= pool.max_size();
                let lease = pool.attach(count);
                assert_eq!(lease.is_some(), fits, "seed {seed}");
                leases.extend(lease.map(|lease| {
                    let offset = random.usize(..=count * PAGE_SIZE);
                    let data = noise(step, count * PAGE_SIZE - offset);
                    assert_eq!(
                        pool.write(&lease, offset + 1, &data),
                        Err(Error::OutOfBounds)
                    );
                    pool.write(&lease, offset, &data).unwrap();
                    (lease, offset, data)
                }));
            } else {
                let (lease, offset, data) = leases.swap_remove(random.usize(..leases.len()));
                let mut found = vec![0; data.len()];
                pool.read(&lease, offset, &mut found).unwrap();
                assert!(found == data, "seed {seed}");
                pool.detach(lease);
            }
            pool.shrink(SECOND * step as u32 / 8);
            let pages = leases.iter().flat_map(|(lease, ..)| pool.pages(lease));
            let distinct: HashSet<_> = pages.map(|page| page.bus).collect();
            assert_eq!(distinct.len(), pool.in_use(), "seed {seed}");
            assert_eq!(pool.size(), function.frames_in_use(), "seed {seed}");
            assert!((unit..=200).contains(&pool.size()), "seed {seed}");
        }
    }
}

#[test]
fn a_lease_of_another_pool_is_refused_and_changes_nothing() {
    let fabric = Strict::new();
    let function = fabric.function(1);
    let new_pool = || Pool::new(function.clone(), PoolOptions::new(4, 0, 256)).unwrap();
    // The largest names pages that the pool does not have.
    for count in [1, 3, 200] {
        let (mut pool, mut other) = (new_pool(), new_pool());
        let (own, foreign) = (pool.attach(4).unwrap(), other.attach(count).unwrap());
        assert_eq!(pool.pages(&foreign).len(), 0);
        for outcome in [
            pool.write(&foreign, 0, b"x"),
            pool.read(&foreign, 0, &mut [0]),
        ] {
            assert!(matches!(outcome, Err(Error::Invalid(_))));
        }
        let foreign = pool.try_detach(foreign).unwrap_err();
        assert_eq!((other.try_detach(foreign), other.in_use()), (Ok(()), 0));

        let orphan = other.attach(count).unwrap();
        drop(other);
        pool.detach(orphan);
        (0..3).for_each(|turn| _ = pool.shrink(turn * SECOND));
        assert_eq!((pool.in_use(), function.frames_in_use()), (4, 4));
        assert_eq!(pool.try_detach(Lease::default()), Ok(()));
        assert_eq!((pool.try_detach(own), pool.in_use()), (Ok(()), 0));
    }
}
