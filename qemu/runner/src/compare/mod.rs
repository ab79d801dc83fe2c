//! `pollux compare`: asks Pollux and nvmet the same questions, and holds each difference in their
//! answers against `docs/internals/differences.md`.

mod admin;
mod connect;
mod data;
mod io;
mod kinds;
mod survey;

use std::fs;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::kinds::{Answers, Kinds};
use self::survey::Survey;
use crate::bench::Racer;
use crate::bench::{BOOT_PATIENCE, Session, Stand};
use crate::{interrupt, note};

/// nvmet runs out of 512 MiB, and panics.
const MEMORY: u64 = 2 << 30;
/// RAM with blocks of 4 KiB, beside the benchmark's two namespaces.
const LARGE_BLOCK_NAMESPACE: u32 = 3;
/// An id that both targets allow, and neither has.
const ABSENT_NAMESPACE: u32 = 9;
/// A subsystem that allows only some other host.
const PRIVATE_NQN: &str = "nqn.2026-12.example.pollux:private";

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// The page whose tables explain the differences
    page: PathBuf,
    /// Print every case with both answers, and not only what is unexplained
    #[arg(long)]
    all: bool,
}

pub(crate) fn run(Flags { page, all }: &Flags) -> Result<ExitCode> {
    let text = fs::read_to_string(page).with_context(|| format!("cannot read {page:?}"))?;
    let mut kinds = Kinds::parse(&text).with_context(|| format!("{page:?}"))?;
    interrupt::catch()?;
    let stand = Stand::new(None)?;
    let own = survey(&stand, Racer::Pollux).context("Pollux")?;
    let peer = survey(&stand, Racer::Nvmet).context("nvmet")?;

    let (mut out, cases) = (stdout().lock(), own.len());
    let (mut different, mut unexplained) = (0, 0);
    for ((case, pollux), (_, nvmet)) in own.iter().zip(&peer) {
        let answers = Answers {
            case,
            pollux,
            nvmet,
        };
        let is_unexplained = pollux != nvmet && !kinds.explain(answers);
        different += usize::from(pollux != nvmet);
        unexplained += usize::from(is_unexplained);
        if is_unexplained || *all {
            let mark = if is_unexplained { "UNEXPLAINED " } else { "" };
            writeln!(out, "{mark}{case} | {pollux} | {nvmet}")?;
        }
    }
    let unused = kinds.unused();
    for entry in &unused {
        writeln!(out, "GONE {entry}")?;
    }
    let (alike, kinds) = (cases - different, kinds.count());
    writeln!(
        out,
        "{cases} cases: {alike} alike, and {different} different in {kinds} kinds"
    )?;
    ensure!(
        unexplained == 0 && unused.is_empty(),
        "{page:?} does not explain {unexplained} differences, and lists {} that are gone",
        unused.len()
    );
    Ok(ExitCode::SUCCESS)
}

/// Each case's name and answer, in the same order for both targets.
fn survey(stand: &Stand, target: Racer) -> Result<Vec<(String, String)>> {
    note(format_args!("asking {}", target.name()));
    let more = format!(
        "[[subsystem.namespace]]\nid = {LARGE_BLOCK_NAMESPACE}\nram = \"8MiB\"\nblock_size = 4096\n\
         [[subsystem]]\nnqn = {PRIVATE_NQN:?}\nallowed_hosts = [\"{PRIVATE_NQN}-host\"]\n"
    );
    Session::run(
        stand.plan_and(target, MEMORY, &more)?,
        BOOT_PATIENCE,
        |session| {
            let mut survey = Survey::new(session);
            for part in [connect::ask, admin::ask, data::ask, io::ask] {
                part(&mut survey)?;
            }
            Ok(survey.answers)
        },
    )
}
