//! Pollux in RoCEv2 mode against Pollux in iWARP mode.

use anyhow::Result;

use super::Racer::Pollux;
use super::Stage;
use super::contest::{Contender, Task, compete};
use super::figures::Figures;
use super::load::Access::{Read, Write};
use super::load::{DEPTH, LARGE_DEPTH, Workload};
use super::native::{BOOT_PATIENCE, Session};
use crate::plan::Plan;

pub(super) fn run(stage: &Stage, figures: &mut Figures) -> Result<()> {
    let plan = |is_roce| {
        let mut plan = stage.stand.plan(Pollux, None)?;
        // Both have the one drive, and neither uses it.
        plan.appliances[0].shared_files = vec![plan.appliances[0].drives[0].file.clone()];
        anyhow::Ok(Plan { is_roce, ..plan })
    };
    let enter =
        |session: &Session| Contender::new(Pollux.name(), session, session.connect("first")?);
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
                let scores = scores?;
                let [old, new] = [0, 1].map(|it| scores[it].outcome.iops());
                let name = format!("roce_{name}_percent_of_iwarp");
                figures.add(&name, Pollux, 100.0 * new / old);
            }
            Ok(())
        })
    })
}
