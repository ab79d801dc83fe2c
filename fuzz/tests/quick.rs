//! Every target, on its seeds and on seeded mutations of them.

use std::collections::BTreeSet;
use std::panic;

use fastrand::Rng;
use fuzz::TARGETS;

const MUTANTS: u64 = 1000;

fn mutate(seeds: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = seeds[rng.usize(..seeds.len())].clone();
    for _ in 0..rng.usize(1..=4) {
        let at = rng.usize(..bytes.len());
        let end = bytes.len().min(at + rng.usize(1..=8));
        match rng.u8(..6) {
            0 => bytes[at] ^= 1 << rng.u8(..8),
            1 => bytes[at] = rng.u8(..),
            2 => bytes[at..end].fill([0, 0xff, b'9'][rng.usize(..3)]),
            3 => drop(bytes.drain(at + 1..end)),
            4 => bytes.truncate(end),
            _ => {
                let donor = &seeds[rng.usize(..seeds.len())];
                let piece = donor.iter().skip(rng.usize(..donor.len()));
                bytes.splice(at..at, piece.take(rng.usize(..100)).copied());
            }
        }
    }
    bytes
}

#[test]
fn every_seed_is_accepted() {
    for target in TARGETS {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            assert_ne!(
                (target.run)(seed),
                Some(false),
                "{}: seed {number}",
                target.name
            );
        }
    }
}

#[test]
fn mutants_break_no_invariant_and_fall_on_both_sides() {
    for target in TARGETS {
        let (name, seeds) = (target.name, (target.seeds)());
        let verdicts = (0..MUTANTS).map(|seed| {
            let mutant = mutate(&seeds, &mut Rng::with_seed(seed));
            let outcome = panic::catch_unwind(|| (target.run)(&mutant));
            outcome.unwrap_or_else(|_| panic!("{name} failed with seed {seed}: {mutant:02x?}"))
        });
        let verdicts: BTreeSet<bool> = verdicts.flatten().collect();
        assert_ne!(verdicts.len(), 1, "{name} only ever says {verdicts:?}");
    }
}
