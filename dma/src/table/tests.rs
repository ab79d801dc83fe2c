extern crate std;

use std::time::Duration;
use std::vec::Vec;
use std::{thread, vec};

use super::*;
use crate::PoolOptions;
use crate::testing::Heap;

const OPTIONS: PoolOptions = PoolOptions {
    unit: 8,
    min: 8,
    max_retired: 256,
};
const BLOCK: usize = 512;

fn table(domain: &Arc<Domain<Heap>>, pages: usize) -> Arc<PageTable<Heap>> {
    let mut table = PageTable::new(domain.clone());
    (0..pages).for_each(|_| table.grow().unwrap());
    Arc::new(table)
}

fn contents(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.span().read(0, &mut bytes);
    bytes
}

/// Stores what the table takes of `bytes` in one go, and gives how many that was.
fn write(mapping: &Mapping<Heap>, pool: &mut Pool<Heap>, start: usize, bytes: &[u8]) -> usize {
    let mut data = pool.allocate(bytes.len() as u32, Purpose::Data).unwrap();
    data.write(0, bytes);
    let stored = mapping.write(pool, start, &mut data, 0..bytes.len());
    pool.release(data);
    stored
}

#[test]
fn a_read_keeps_its_bytes_whatever_follows_and_every_page_comes_back() {
    const PAGES: usize = 100;
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let heap = Heap::default();
        let (domain, mut pools) =
            Domain::new(heap.clone(), 1 + seed as usize % 3, OPTIONS).unwrap();
        let idle = heap.frames_in_use();
        let shared = table(&domain, PAGES);
        let mappings = Vec::from_iter(pools.iter_mut().map(|it| it.map(shared.clone())));
        let mut flat = vec![0; PAGES * PAGE_SIZE];
        let mut held: Vec<(usize, Buffer, Vec<u8>)> = Vec::new();
        let mut now = Duration::ZERO;
        let mut turn =
            |pools: &mut [Pool<Heap>], core: usize, held: &mut [(usize, Buffer, Vec<u8>)]| {
                now += Duration::from_millis(1);
                if pools[core].end_turn(now, now.as_millis().is_multiple_of(3)) {
                    let own = held.iter_mut().filter(|it| it.0 == core);
                    own.for_each(|it| pools[core].hold(&mut it.1));
                }
                pools[core].shrink(now);
            };
        for _ in 0..1000 {
            let core = random.usize(..pools.len());
            let grain = [BLOCK, PAGE_SIZE][random.usize(..2)];
            let len = grain * random.usize(1..20);
            let start = grain * random.usize(..=(flat.len() - len) / grain);
            match random.u8(..8) {
                0 => {
                    let buffer = mappings[core].read(&mut pools[core], start, len as u32);
                    held.push((core, buffer, flat[start..][..len].to_vec()));
                }
                1 if !held.is_empty() => {
                    let (core, buffer, expected) = held.swap_remove(random.usize(..held.len()));
                    assert!(contents(&buffer) == expected, "seed {seed}");
                    pools[core].release(buffer);
                }
                1..4 => {
                    let bytes = vec![random.u8(..); len];
                    let stored = write(&mappings[core], &mut pools[core], start, &bytes);
                    flat[start..][..stored].copy_from_slice(&bytes[..stored]);
                }
                _ => turn(&mut pools, core, &mut held),
            }
        }
        drop(shared);
        pools
            .iter_mut()
            .zip(mappings)
            .for_each(|(pool, mapping)| pool.unmap(mapping));
        let cores = pools.len();
        (0..100).for_each(|count| turn(&mut pools, count % cores, &mut held));
        assert!(
            !pools.iter().any(Pool::is_unmapping),
            "slow readers hold only their own pages"
        );
        for (core, buffer, expected) in held {
            assert!(contents(&buffer) == expected, "seed {seed}");
            pools[core].release(buffer);
        }
        (0..3000).for_each(|count| turn(&mut pools, count % cores, &mut []));
        assert_eq!(heap.frames_in_use(), idle, "seed {seed}");
    }
}

#[test]
fn blocks_are_atomic_and_no_write_is_lost_between_threads() {
    const CORES: usize = 3;
    const ROUNDS: u32 = 20_000;
    let (domain, pools) = Domain::new(Heap::default(), CORES, OPTIONS).unwrap();
    let shared = table(&domain, 1);
    let run = |core: usize, mut pool: Pool<Heap>| {
        let mapping = pool.map(shared.clone());
        for round in 1..=ROUNDS {
            let own = round.to_le_bytes().repeat(BLOCK / 4);
            // Each core has a block of its own in the one page, and all fight over the last.
            for block in [core, CORES] {
                while write(&mapping, &mut pool, block * BLOCK, &own) == 0 {
                    pool.end_turn(Duration::ZERO, true);
                    thread::yield_now();
                }
            }
            let seen = mapping.read(&mut pool, 0, PAGE_SIZE as u32);
            pool.end_turn(Duration::ZERO, round % 2 == 0);
            let bytes = contents(&seen);
            assert!(bytes[core * BLOCK..][..BLOCK] == own);
            assert!(
                bytes
                    .chunks(BLOCK)
                    .all(|block| block[4..] == block[..BLOCK - 4])
            );
            pool.release(seen);
        }
    };
    thread::scope(|scope| {
        for (core, pool) in pools.into_iter().enumerate() {
            scope.spawn(move || run(core, pool));
        }
    });
}

#[test]
fn a_resized_table_shares_the_writes_to_the_old_one() {
    let (domain, mut pools) = Domain::new(Heap::default(), 1, OPTIONS).unwrap();
    let (small, pool) = (table(&domain, 3), &mut pools[0]);
    let mut large = small.prefix(u64::MAX).unwrap();
    (0..100).for_each(|_| large.grow().unwrap());
    let (small, large) = (pool.map(small), pool.map(Arc::new(large)));
    write(&small, pool, 2 * PAGE_SIZE, &[7; PAGE_SIZE]);
    let seen = large.read(pool, 2 * PAGE_SIZE, 2 * PAGE_SIZE as u32);
    assert!(contents(&seen) == [[7; PAGE_SIZE], [0; PAGE_SIZE]].concat());
}

#[test]
fn nothing_is_freed_under_a_buffer_that_was_dropped_in_flight() {
    let heap = Heap::default();
    let (domain, mut pools) = Domain::new(heap.clone(), 1, OPTIONS).unwrap();
    let mapping = pools[0].map(table(&domain, 2));
    drop(mapping.read(&mut pools[0], 0, 1));
    drop(pools[0].allocate(1, Purpose::Data));
    drop((mapping, pools, domain));
    assert_eq!(heap.frames_in_use(), 3);
}
