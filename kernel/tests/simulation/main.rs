//! The appliance under faults, checked against a reference disk. One seed decides the machine, the
//! hosts' commands, the faults and the order of every step, so a failure replays exactly.
//!
//! `docs/internals/reliability.md` has the promises and the commands.

extern crate harness;

mod ailments;
mod appliance;
mod batch;
mod commands;
mod content;
mod drive;
mod excuses;
mod faults;
mod host;
mod memory;
mod mishaps;
mod nvme;
mod path;
mod queue;
mod reference;
mod reservation;
mod scene;
mod shape;
mod shared;
mod store;
mod tally;
mod tenants;
mod verdict;
mod workload;
mod world;

use std::ops::Range;

use batch::{Batch, run};
use drive::Defect;
use scene::Promise;

/// The seeds in `POLLUX_SEEDS`, as `FIRST..END`.
fn seeds_or(default: Range<u64>) -> Range<u64> {
    std::env::var("POLLUX_SEEDS").map_or(default, |text| {
        let parse = |(first, end): (&str, &str)| Some(first.parse().ok()?..end.parse().ok()?);
        let seeds = text.split_once("..").and_then(parse);
        seeds.expect("POLLUX_SEEDS is a range, such as 0..1000")
    })
}

#[test]
fn quick_batch() {
    Batch::run(seeds_or(0..5000)).assert_passed();
}

#[test]
fn rare_seeds() {
    // A Copy whose source is rewritten, a Connect that a reset overtakes, writes that a fence stops
    // halfway, a drive that only the last change finds out, and two quick failures of the GSI QP.
    for seed in [2316, 7189, 7568, 45685, 45054, 75419, 80276] {
        assert_eq!(run(seed, None).err(), None, "seed {seed}");
    }
}

#[test]
#[ignore = "takes some 25 minutes of CPU time"]
fn long_run() {
    Batch::run(seeds_or(0..100_000)).assert_passed();
}

#[test]
#[ignore = "tells the story of the one seed in POLLUX_SEED"]
fn replay() {
    let seed = std::env::var("POLLUX_SEED").map(|seed| seed.parse());
    let Ok(Ok(seed)) = seed else {
        panic!("set POLLUX_SEED to the number of a seed");
    };
    harness::attach_console();
    match run(seed, None) {
        Ok(tally) => println!("{tally}"),
        Err(breach) => panic!("{breach}"),
    }
}

#[test]
fn a_seed_runs_the_same_way_every_time() {
    for seed in 0..25 {
        assert_eq!(run(seed, None), run(seed, None), "seed {seed}");
    }
}

#[test]
fn a_seed_that_spins_is_named() {
    let breach = batch::watch(7, std::time::Duration::ZERO, || {
        loop {
            std::thread::park();
        }
    });
    assert_eq!(
        breach,
        Err(Promise::NoHang.broken("seed 7 spins: it has not ended in 0ns"))
    );
}

#[test]
fn the_checker_names_the_promise_that_a_defective_drive_breaks() {
    for (defect, promise) in [
        (Defect::IgnoresFlush, Promise::NoLostWrite),
        (Defect::IgnoresForceUnitAccess, Promise::NoLostWrite),
        (Defect::TearsAtPowerCut, Promise::NoTornBlock),
        (Defect::ReportsAHeldWriteAsFailed, Promise::NoLateWrite),
        (Defect::SkipsTheLastBlockOfARead, Promise::NoForeignBytes),
        (Defect::KeepsAFrame, Promise::NoLeak),
        (Defect::ForgetsAHeldRequest, Promise::NoHang),
        (Defect::FailsUnprovoked, Promise::NoDisturbance),
        (Defect::ScribblesOnAWritesBuffer, Promise::NoCrash),
    ] {
        let mut breaches = (0..300).filter_map(|seed| run(seed, Some(defect)).err());
        // In some runs the damage shows first as another promise's.
        assert!(breaches.any(|it| it.promise == promise), "{defect:?}");
    }
}
