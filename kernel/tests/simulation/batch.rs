//! Runs many seeds on all cores, and adds up what they did.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use crate::drive::Defect;
use crate::scene::{Breach, Checked, Promise};
use crate::tally::{Count, Tally};
use crate::tenants;
use crate::world::World;

/// A batch stops early once it has this many to show.
const MOST_FAILURES: usize = 20;
/// One seed in so many also changes volumes, which takes far longer.
const TENANTS_EVERY: u64 = 100;
const PROGRESS_EVERY: u64 = 10_000;
/// Thousands of times as long as a seed takes. A loop that calls nothing of ours cannot be counted.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(seed: u64, defect: Option<Defect>) -> Result<Tally, Breach> {
    watch(seed, PATIENCE, move || {
        let mut tally = World::new(seed, defect).run()?;
        if seed % TENANTS_EVERY == 1 && defect.is_none() {
            tally.add(&tenants::run(seed)?);
        }
        Ok(tally)
    })
}

/// Runs a seed on a thread of its own, which is left behind if it does not end.
pub fn watch(
    seed: u64,
    patience: Duration,
    run: impl FnOnce() -> Checked<Tally> + Send + 'static,
) -> Checked<Tally> {
    let (sender, outcome) = mpsc::channel();
    let thread = thread::Builder::new().name(format!("seed {seed}"));
    thread.spawn(move || drop(sender.send(catch(run)))).unwrap();
    outcome.recv_timeout(patience).unwrap_or_else(|_| {
        let how = format!("seed {seed} spins: it has not ended in {patience:?}");
        Err(Promise::NoHang.broken(how))
    })
}

fn catch(run: impl FnOnce() -> Checked<Tally>) -> Checked<Tally> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(Promise::NoCrash.broken(text.unwrap_or("a panic")))
    })
}

pub struct Batch {
    left: Range<u64>,
    /// Whether it goes on to the last seed, to show what share of them catch a bug.
    counts_failures: bool,
    passed: u64,
    tally: Tally,
    failures: Vec<(u64, Breach)>,
}

impl Batch {
    pub fn run(seeds: Range<u64>) -> Self {
        let batch = Mutex::new(Self {
            left: seeds,
            counts_failures: std::env::var_os("POLLUX_ALL_FAILURES").is_some(),
            passed: 0,
            tally: Tally::default(),
            failures: Vec::new(),
        });
        let next_seed = || batch.lock().unwrap().next_seed();
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
                scope.spawn(|| {
                    while let Some(seed) = next_seed() {
                        let outcome = run(seed, None);
                        batch.lock().unwrap().record(seed, outcome);
                    }
                });
            }
        });
        batch.into_inner().unwrap()
    }

    fn next_seed(&mut self) -> Option<u64> {
        let goes_on = self.failures.len() < MOST_FAILURES || self.counts_failures;
        self.left.next().filter(|_| goes_on)
    }

    fn record(&mut self, seed: u64, outcome: Result<Tally, Breach>) {
        match outcome {
            Ok(tally) => {
                self.tally.add(&tally);
                self.passed += 1;
                if self.passed.is_multiple_of(PROGRESS_EVERY) {
                    println!("{} seeds have passed", self.passed);
                }
            }
            Err(breach) => {
                println!("seed {seed}: {breach}");
                self.failures.push((seed, breach));
            }
        }
    }

    /// A batch in which some kind of fault or check never happened has not passed either.
    pub fn assert_passed(&self) {
        let (passed, failed) = (self.passed, self.failures.len());
        println!("{}{passed} seeds passed, {failed} failed", self.tally);
        if let Some((seed, breach)) = self.failures.iter().min_by_key(|(seed, _)| seed) {
            panic!(
                "seed {seed}: {breach}\nTo replay it: POLLUX_SEED={seed} \
                 cargo test -p kernel --test simulation replay -- --ignored"
            );
        }
        let never = Vec::from_iter(Count::ALL.iter().filter(|&&count| self.tally[count] == 0));
        assert!(never.is_empty(), "these never happened: {never:?}");
    }
}
