//! Pollux in RoCEv2 mode against Pollux in iWARP mode.

use anyhow::Result;

use super::Stage;
use super::contest::{Contender, Task, compete};
use super::figures::Figures;
use super::load::Access::{Read, Write};
use super::load::{DEPTH, LARGE_DEPTH, Workload};
use super::native::{BOOT_PATIENCE, Session};
use crate::cli::Target::Pollux;
use crate::plan::Plan;

pub(super) fn run(stage: &Stage, figures: &mut Figures) -> Result<()> {
    let plan = |is_roce| (stage.stand.plan(Pollux, None)).map(|plan| Plan { is_roce, ..plan });
    let enter = |session: &Session| Contender::new(session, session.connect("first")?);
    Session::run(plan(false)?, BOOT_PATIENCE, |iwarp| {
        Session::run(plan(true)?, BOOT_PATIENCE, |roce| {
            let mut pair = [enter(iwarp)?, enter(roce)?];
            // Each read follows a write, and so checks it.
            for (name, workload) in [
                ("write_4k", Workload::small(Write, DEPTH)),
                ("read_4k", Workload::small(Read, DEPTH)),
                ("write_128k", Workload::large(Write, LARGE_DEPTH)),
                ("read_128k", Workload::large(Read, LARGE_DEPTH)),
            ] {
                let scores = compete(&mut pair, &Task::OnRam(workload), stage.timing);
                iwarp.lab.attend()?;
                roce.lab.attend()?;
                let [old, new] = scores?.map(|score| score.outcome.iops());
                let name = format!("roce_{name}_percent_of_iwarp");
                figures.add(&name, Pollux, 100.0 * new / old);
            }
            Ok(())
        })
    })
}
