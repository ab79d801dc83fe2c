//! Runs a scenario under callgrind, and steers callgrind from within.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::OsString;
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};

use crate::scenario::Tally;

/// Client requests, as `callgrind.h` numbers them.
const TOGGLE_COLLECT: u64 = 0x4354_0002;
const START_INSTRUMENTATION: u64 = 0x4354_0004;

/// Starts to count instructions, or stops.
#[inline(always)]
pub(crate) fn toggle() {
    request(&[TOGGLE_COLLECT, 0, 0, 0, 0, 0]);
}

/// Until this is called, callgrind runs fast and can count nothing.
pub(crate) fn instrument() {
    request(&[START_INSTRUMENTATION, 0, 0, 0, 0, 0]);
}

#[inline(always)]
fn request(words: &'static [u64; 6]) {
    // SAFETY: the rotations add up to two full turns, so a CPU changes only its flags. Valgrind
    // knows the sequence, reads the six words and answers in `rdx`.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words, inout("rdx") 0u64 => _, options(nostack),
        );
    }
}

/// What one scenario cost, for each I/O.
pub(crate) struct Run {
    pub instructions: f64,
    /// Instructions that lock the bus. No lock can be taken without one.
    pub locks: f64,
    pub tally: Tally,
}

impl Run {
    pub fn of(program: &Command, scenario: &str) -> Result<Self> {
        let profile = tempfile::NamedTempFile::new()?;
        let mut profile_option = OsString::from("--callgrind-out-file=");
        profile_option.push(profile.path());
        let started = Command::new("valgrind")
            .args(["--tool=callgrind", "--quiet", "--collect-bus=yes"])
            .args(["--instr-atstart=no", "--collect-atstart=no"])
            .arg(profile_option)
            .arg(program.get_program())
            .args(program.get_args())
            .arg(scenario)
            .output();
        let output = match started {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("valgrind is missing; install it, as with `apt-get install valgrind`")
            }
            output => output.context("cannot start valgrind")?,
        };
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}: {complaint}", output.status);

        let tally: Tally = String::from_utf8_lossy(&output.stdout).parse()?;
        let [instructions, locks] = totals(&String::from_utf8_lossy(&fs::read(&profile)?))?;
        Ok(Self {
            instructions: instructions / tally.commands,
            locks: locks / tally.commands,
            tally,
        })
    }
}

/// The sums of a profile's two events. Callgrind leaves a last zero out.
fn totals(profile: &str) -> Result<[f64; 2]> {
    let line = profile.lines().find_map(|it| it.strip_prefix("totals:"));
    let words = line
        .context("callgrind wrote no totals")?
        .split_whitespace();
    match words.map(str::parse).collect::<Result<Vec<f64>, _>>()?[..] {
        [] | [0.0, ..] => bail!("callgrind counted nothing"),
        [instructions] => Ok([instructions, 0.0]),
        [instructions, locks, ..] => Ok([instructions, locks]),
    }
}

#[cfg(test)]
mod tests {
    use super::totals;

    #[test]
    fn reads_totals_and_refuses_an_empty_count() {
        assert_eq!(
            totals("events: Ir Ge\ntotals: 90 2\n").unwrap(),
            [90.0, 2.0]
        );
        assert_eq!(totals("totals: 90\n").unwrap(), [90.0, 0.0]);
        assert!(totals("totals: 0\n").is_err());
        assert!(totals("events: Ir Ge\n").is_err());
    }
}
