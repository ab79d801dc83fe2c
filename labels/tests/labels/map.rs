//! Random maps, against a list of where each block is.

use std::collections::BTreeSet;

use fastrand::Rng;
use labels::{Map, Part};

type Place = (u8, u64);

/// The list is made by dealing chunks out, so it shares no arithmetic with the map.
fn random_map(rng: &mut Rng) -> (Map<u8>, Vec<Place>) {
    let (mut map, mut places, mut free) = (Map::default(), Vec::new(), [1 << 40; 3]);
    for _ in 0..rng.u8(1..6) {
        let (chunk, rows) = (1 << rng.u8(..4), rng.u64(1..6));
        let mut stripes = Vec::new();
        for _ in 0..rng.u8(1..5) {
            let disk = rng.usize(..3);
            free[disk] += rng.u64(..3);
            stripes.push((disk as u8, free[disk]));
            free[disk] += chunk * rows;
        }
        map.push(&stripes, chunk * rows, chunk).unwrap();
        for _ in 0..rows {
            for (disk, next) in &mut stripes {
                places.extend((*next..*next + chunk).map(|block| (*disk, block)));
                *next += chunk;
            }
        }
    }
    map.build_index();
    (map, places)
}

fn parts(part: impl Fn(u32) -> Option<Part<u8>>) -> Vec<Part<u8>> {
    let next = |last: &Part<u8>| (last.next > 0).then(|| part(last.next).unwrap());
    std::iter::successors(part(0), next).collect()
}

fn places_of(parts: &[Part<u8>]) -> Vec<Place> {
    let each = |&it: &Part<u8>| (0..it.blocks).map(move |n| (it.disk, it.start + u64::from(n)));
    parts.iter().flat_map(each).collect()
}

#[test]
fn the_parts_of_an_io_are_just_its_blocks() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let (map, places) = random_map(rng);
        let runs = map
            .runs()
            .flat_map(|(disk, run)| run.map(move |it| (disk, it)));
        assert_eq!(BTreeSet::from_iter(runs), places.iter().copied().collect());
        assert_eq!(map.blocks(), places.len() as u64);
        for _ in 0..20 {
            let start = rng.usize(..places.len());
            let mut expected = places[start..rng.usize(start + 1..=places.len())].to_vec();
            let (start, blocks) = (start as u64, expected.len() as u32);

            let with_data = parts(|cursor| map.part(start, blocks, cursor));
            assert_eq!(places_of(&with_data), expected, "seed {seed}");
            if let Some(place) = map.locate(start, blocks) {
                assert_eq!((place, with_data.len()), (expected[0], 1), "seed {seed}");
            }
            let mut done = 0;
            for part in with_data {
                done += part.blocks;
                assert_eq!(part.next, done % blocks, "seed {seed}");
            }

            let without = parts(|cursor| map.part_without_data(start, blocks, cursor));
            assert!(without.len() <= map.runs().count() && without.iter().all(|it| it.blocks > 0));
            let mut covered = places_of(&without);
            covered.sort_unstable();
            expected.sort_unstable();
            assert_eq!(covered, expected, "seed {seed}");
        }
    }
}

#[test]
fn nearly_every_block_is_located_at_once() {
    for seed in 0..500 {
        let (map, places) = random_map(&mut Rng::with_seed(seed));
        let found = (0..)
            .zip(&places)
            .filter_map(|(block, place)| Some((map.locate(block, 1)?, place)));
        let found = found.inspect(|(found, place)| assert_eq!(found, *place));
        assert!(found.count() * 8 >= places.len() * 7, "seed {seed}");
    }
}

#[test]
fn an_io_that_leaves_the_map_has_no_part() {
    for seed in 0..200 {
        let (map, _) = random_map(&mut Rng::with_seed(seed));
        let end = map.blocks();
        for (start, blocks) in [(end, 1), (end - 1, 2), (0, u32::MAX), (u64::MAX, 2), (0, 0)] {
            assert!(blocks == 0 || map.locate(start, blocks).is_none());
            assert_eq!(map.part(start, blocks, 0), None);
            assert_eq!(map.part_without_data(start, blocks, 0), None);
        }
    }
}

#[test]
fn a_segment_that_cannot_be_is_refused() {
    let (mut map, two) = (Map::default(), [(0, 0), (1, 0)]);
    assert_eq!(map.push(&[], 8, 8), None);
    for (blocks, chunk) in [(0, 8), (8, 0), (8, 16), (9, 3), (1 << 63, 1)] {
        assert_eq!(map.push(&two, blocks, chunk), None);
    }
    assert_eq!(map.push(&[(0, u64::MAX)], 1, 1), None);
    assert_eq!(map, Map::default());
}
