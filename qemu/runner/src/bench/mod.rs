//! `pollux bench`: Pollux against Linux's nvmet and SPDK. `docs/guide/performance.md` gives the method.

mod bare_drive;
mod chart;
mod contents;
mod contest;
mod counts;
mod cpu;
mod figures;
mod fio;
mod flags;
mod footprint;
mod load;
mod modes;
mod native;
mod placement;
mod progress;
mod racer;
mod round;
mod stand;
mod table;

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub(crate) use self::contents::NAMESPACE_BYTES;
use self::figures::Figures;
pub(crate) use self::flags::Flags;
use self::flags::Topic;
pub(crate) use self::native::{BOOT_PATIENCE, Session};
use self::progress::Progress;
pub(crate) use self::racer::Racer;
pub(crate) use self::stand::{ADDRESS, DRIVE_NAMESPACE, NQN, RAM_NAMESPACE, Stand};
use crate::cache::{Cache, Linux};
use crate::{interrupt, note};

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
    fio_rounds: 5,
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

/// What every part of a run works with.
struct Stage {
    stand: Stand,
    timing: Timing,
    /// What to measure. None means all.
    topics: Vec<Topic>,
    /// Who races with the native initiator.
    over_rdma: &'static [Racer],
    over_tcp: &'static [Racer],
}

impl Stage {
    fn wants(&self, topic: Topic) -> bool {
        self.topics.is_empty() || self.topics.contains(&topic)
    }
}

/// Measures something, and adds it to the figures.
type Part = fn(&Stage, &mut Figures) -> Result<()>;

fn one_by_one(
    measure: fn(&Stage, Racer, &mut Figures) -> Result<()>,
    stage: &Stage,
    figures: &mut Figures,
) -> Result<()> {
    Racer::BUILT_IN
        .into_iter()
        .try_for_each(|it| measure(stage, it, figures).context(it.name()))
}

pub(crate) fn run(flags: &Flags) -> Result<ExitCode> {
    let json = flags.json.as_deref();
    let chart = json.map(chart_beside).transpose()?;
    if cfg!(debug_assertions) {
        note("this build is not optimised, which slows the model down: use --release");
    }
    interrupt::catch()?;
    // Setting up has its own account of progress.
    Cache::open(Linux::Stable)?;
    let mut figures = Figures::default();
    let outcome = measure(flags, &mut figures);
    if !figures.0.is_empty() {
        let printed = write!(io::stdout(), "{}", table::Table(&figures));
        if let Some((json, chart)) = json.zip(chart) {
            save(json, format_args!("{:#}\n", figures.to_json()))?;
            save(&chart, chart::Chart(&figures))?;
        }
        printed.context("cannot print the table")?;
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

fn measure(flags: &Flags, figures: &mut Figures) -> Result<()> {
    let effort = if flags.quick { &QUICK } else { &FULL };
    let rounds = |usual| flags.rounds.map_or(usual, usize::from);
    let racers: &[Racer] = match flags.spdk {
        Some(_) => &Racer::ALL,
        None => &Racer::BUILT_IN,
    };
    let mut stage = Stage {
        stand: Stand::new(flags.spdk.clone())?,
        timing: effort.timing,
        topics: flags.only.clone(),
        over_rdma: racers,
        over_tcp: racers,
    };
    let is_native = Topic::NATIVE.iter().any(|&topic| stage.wants(topic));
    if is_native
        && flags.spdk.is_some()
        && let Err(error) = try_spdk_over_rdma(&stage.stand)
    {
        interrupt::check()?;
        note(format_args!(
            "this SPDK does not serve erdma, as no stock one does, so it races over TCP alone: {error:#}"
        ));
        stage.over_rdma = &Racer::BUILT_IN;
    }
    let (native, fio) = (rounds(effort.native_rounds), rounds(effort.fio_rounds));
    let [tcp, tls, roce] = [Topic::Tcp, Topic::Tls, Topic::Roce].map(|it| stage.wants(it));
    let parts: [(bool, &str, usize, Part); 6] = [
        (is_native, "the native initiator", native, round::run),
        (
            tcp,
            "the native initiator over TCP",
            native,
            |stage, figures| round::run_over_tcp(stage, false, figures),
        ),
        (tls, "the same with TLS", native, |stage, figures| {
            round::run_over_tcp(stage, true, figures)
        }),
        (roce, "RoCEv2 beside iWARP", native, modes::run),
        (
            stage.wants(Topic::Fio),
            "Linux with fio",
            fio,
            |stage, figures| one_by_one(fio::run, stage, figures),
        ),
        (
            stage.wants(Topic::Smallest),
            "the smallest machine",
            1,
            |stage, figures| one_by_one(footprint::smallest_machine, stage, figures),
        ),
    ];
    let mut steps = Vec::new();
    for (_, title, rounds, part) in parts.into_iter().filter(|(is_wanted, ..)| *is_wanted) {
        steps.extend((1..=rounds).map(|it| (format!("{title}, round {it} of {rounds}"), part)));
    }
    let wants_counts = stage.wants(Topic::Counts);
    let mut progress = Progress::new(steps.len() + usize::from(wants_counts))?;
    for (title, part) in steps {
        progress.step(&title, figures, |figures| part(&stage, figures))?;
    }
    if wants_counts {
        let bar = progress.bar();
        progress.step("the counted figures", figures, |figures| {
            let counted = [footprint::firmware, counts::run].map(|part| part(&stage, figures));
            interrupt::check()?;
            // A missing tool is no failure of the targets.
            for error in counted.into_iter().filter_map(Result::err) {
                bar.suspend(|| note(format_args!("some figures are left out: {error:#}")));
            }
            Ok(())
        })?;
    }
    progress.finish()
}

fn try_spdk_over_rdma(stand: &Stand) -> Result<()> {
    let plan = stand.plan(Racer::Spdk, None)?;
    Session::run(plan, BOOT_PATIENCE, |it| it.connect("first").map(drop))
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
