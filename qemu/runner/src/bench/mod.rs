//! `pollux bench`: Pollux against Linux's nvmet. `docs/performance.md` gives the method.

mod chart;
mod contents;
mod counts;
mod cpu;
mod figures;
mod fio;
mod footprint;
mod load;
mod native;
mod placement;
mod round;
mod stage;
mod table;

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::figures::Figures;
use self::stage::Stage;
use crate::cache::Cache;
use crate::cli::Target;
use crate::{interrupt, note};

const TARGETS: [Target; 2] = [Target::Pollux, Target::Linux];

/// How long one workload runs.
#[derive(Clone, Copy)]
struct Timing {
    /// Not measured: QEMU translates the code, and pools grow.
    warm_up: Duration,
    measured: Duration,
}

/// How much measuring is done. In a round, each target boots afresh and runs every workload.
struct Effort {
    native_rounds: usize,
    fio_rounds: usize,
    timing: Timing,
}

const FULL: Effort = Effort {
    native_rounds: 5,
    fio_rounds: 3,
    timing: Timing {
        warm_up: Duration::from_millis(300),
        measured: Duration::from_secs(1),
    },
};
const QUICK: Effort = Effort {
    native_rounds: 3,
    fio_rounds: 1,
    timing: Timing {
        warm_up: Duration::from_millis(200),
        measured: Duration::from_millis(400),
    },
};

/// Measures something about one target, and adds it to the figures.
type Part = fn(&Stage, Target, &mut Figures) -> Result<()>;

pub(crate) fn run(json: Option<&Path>, quick: bool) -> Result<ExitCode> {
    let chart = json.map(chart_beside).transpose()?;
    if cfg!(debug_assertions) {
        note("this build is not optimised, which slows the model down: use --release");
    }
    interrupt::catch()?;
    // Setting up has its own account of progress.
    Cache::open()?;
    let figures = measure(if quick { &QUICK } else { &FULL })?;
    let printed = write!(io::stdout(), "{}", table::Table(&figures));
    if let Some((json, chart)) = json.zip(chart) {
        save(json, format_args!("{:#}\n", figures.to_json()))?;
        save(&chart, chart::Chart(&figures))?;
    }
    printed.context("cannot print the table")?;
    Ok(ExitCode::SUCCESS)
}

fn measure(effort: &Effort) -> Result<Figures> {
    let parts: [(&str, usize, Part); 3] = [
        ("the native initiator", effort.native_rounds, round::run),
        ("Linux with fio", effort.fio_rounds, fio::run),
        ("the smallest machine", 1, footprint::smallest_machine),
    ];
    let rounds: usize = parts.iter().map(|(_, rounds, _)| rounds).sum();
    let progress = Progress::new(rounds * TARGETS.len() + 1)?;
    let stage = Stage::new(effort.timing)?;
    let mut figures = Figures::default();
    for (title, rounds, part) in parts {
        for round in 1..=rounds {
            for target in TARGETS {
                let step = format!("{}: {title}, round {round} of {rounds}", name(target));
                progress.step(step, || part(&stage, target, &mut figures))?;
            }
        }
    }
    progress.step("Pollux: the counted figures".into(), || {
        let counted = footprint::firmware(&stage, &mut figures)
            .and_then(|()| counts::run(&stage, &mut figures));
        interrupt::check()?;
        // A missing tool must not cost the user the rest.
        if let Err(error) = counted {
            let explain = || note(format_args!("some figures are left out: {error:#}"));
            progress.0.suspend(explain);
        }
        Ok(())
    })?;
    Ok(figures)
}

fn name(target: Target) -> &'static str {
    match target {
        Target::Pollux => "Pollux",
        Target::Linux => "nvmet",
    }
}

/// The chart's file. Finds out now, and not after minutes of work, whether both can be written.
fn chart_beside(json: &Path) -> Result<PathBuf> {
    let chart = json.with_extension("svg");
    ensure!(
        chart != json && !json.is_dir() && !chart.is_dir(),
        "--json needs the name of a file, such as bench.json, beside which bench.svg can go"
    );
    let whole = std::path::absolute(json)?;
    tempfile::tempfile_in(whole.parent().unwrap_or(&whole))
        .with_context(|| format!("cannot write in the folder of {json:?}"))?;
    Ok(chart)
}

fn save(path: &Path, text: impl Display) -> Result<()> {
    fs::write(path, text.to_string()).with_context(|| format!("cannot write {path:?}"))?;
    note(format_args!("wrote {path:?}"));
    Ok(())
}

/// A bar on a terminal, and elsewhere a line for each step. It never draws during a step.
struct Progress(ProgressBar);

impl Progress {
    fn new(steps: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("[{bar:30}] {pos}/{len} {wide_msg}")?;
        let bar = ProgressBar::new(steps as u64).with_style(style.progress_chars("=> "));
        Ok(Self(bar.with_finish(ProgressFinish::AndClear)))
    }

    fn step(&self, title: String, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.0.is_hidden() {
            let (step, steps) = (self.0.position() + 1, self.0.length().unwrap_or_default());
            note(format_args!("[{step}/{steps}] {title}"));
        }
        self.0.set_message(title.clone());
        work().context(title)?;
        self.0.inc(1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_be_written_is_refused_at_once() {
        let folder = tempfile::tempdir().unwrap();
        let chart = |name| chart_beside(&folder.path().join(name));
        assert_eq!(chart("a.json").unwrap(), folder.path().join("a.svg"));
        for name in ["a.svg", "", "missing/a.json"] {
            assert!(chart(name).is_err(), "{name}");
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}
