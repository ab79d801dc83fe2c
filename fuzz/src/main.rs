//! The libFuzzer program behind `fuzz/run`. Its arguments are libFuzzer's, so it takes its own
//! settings from the environment.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, process};

use fuzz::{TARGETS, Target};

/// The unit of the times in `/proc`.
const TICKS_PER_SECOND: u64 = 100;
const RUNS_BETWEEN_LOOKS_AT_THE_CLOCK: u64 = 256;

static RUNS: AtomicU64 = AtomicU64::new(0);
static ACCEPTED: AtomicU64 = AtomicU64::new(0);
static CPU_SECONDS: LazyLock<Option<u64>> =
    LazyLock::new(|| env::var("FUZZ_CPU_SECONDS").ok()?.parse().ok());
static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|target| target.name == name);
    found.unwrap_or_else(|| {
        let names: Vec<_> = TARGETS.iter().map(|target| target.name).collect();
        if name.is_empty() {
            println!("{}", names.join("\n"));
            process::exit(0);
        }
        eprintln!("there is no target {name:?}; choose from {names:?}");
        process::exit(2)
    })
});

fn write_seeds(target: &Target) {
    let Some(corpus) = env::var_os("FUZZ_CORPUS") else {
        return;
    };
    for (number, seed) in (target.seeds)().iter().enumerate() {
        let file = Path::new(&corpus).join(format!("seed-{number}"));
        fs::write(&file, seed).unwrap_or_else(|error| panic!("cannot write {file:?}: {error}"));
    }
}

/// libFuzzer's own limit counts wall time, which says little on a busy machine.
fn cpu_seconds_used() -> u64 {
    let stat = fs::read_to_string("/proc/self/stat").expect("Linux has it");
    let (_, fields) = stat.rsplit_once(')').expect("the name is in brackets");
    let user_and_system = fields.split_whitespace().skip(11).take(2);
    let ticks = user_and_system.map(|ticks| ticks.parse::<u64>().expect("a count"));
    ticks.sum::<u64>() / TICKS_PER_SECOND
}

fn run(input: &[u8]) {
    let accepted = (TARGET.run)(input) == Some(true);
    ACCEPTED.fetch_add(accepted.into(), Ordering::Relaxed);
    let runs = RUNS.fetch_add(1, Ordering::Relaxed) + 1;
    if runs.is_multiple_of(RUNS_BETWEEN_LOOKS_AT_THE_CLOCK)
        && let Some(limit) = *CPU_SECONDS
        && cpu_seconds_used() >= limit
    {
        let accepted = ACCEPTED.load(Ordering::Relaxed);
        eprintln!("{limit} CPU seconds, {runs} executions, {accepted} accepted");
        // SAFETY: `_exit` has no preconditions. It skips the hook by which libFuzzer reports an
        // ordinary exit as a crash.
        #[allow(unsafe_code)]
        unsafe {
            libc::_exit(0)
        }
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(&TARGET), |input: &[u8]| run(input));
