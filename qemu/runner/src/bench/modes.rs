//! Pollux in RoCEv2 mode against Pollux in iWARP mode.
//!
//! Both run at once and take short turns, so that the workstation's drift hits them alike.

use anyhow::Result;

use super::contents::Contents;
use super::figures::Figures;
use super::load::Access::{Read, Write};
use super::load::{Load, Outcome, Stream, Workload};
use super::native::{BOOT_PATIENCE, Link, Session};
use super::placement::Placement;
use super::round::{DEPTH, LARGE_DEPTH, sweep};
use super::stand::RAM_NAMESPACE;
use super::{Stage, Timing};
use crate::cli::Target;
use crate::plan::Plan;

const TURNS: u32 = 4;

struct Contender<'a, 'lab, 'plan> {
    session: &'a mut Session<'lab, 'plan>,
    link: Link,
    ram: Contents,
}

impl<'a, 'lab, 'plan> Contender<'a, 'lab, 'plan> {
    fn new(session: &'a mut Session<'lab, 'plan>) -> Result<Self> {
        let (mut link, mut ram) = (session.connect("first")?, Contents::new(RAM_NAMESPACE));
        sweep(&mut link, Write, &mut ram)?;
        Ok(Self { session, link, ram })
    }

    fn take_turn(&mut self, workload: Workload, timing: Timing) -> Result<Outcome> {
        let _placement = Placement::separate(self.session.process_id()?)?;
        let mut load = Load::new(vec![Stream::new(&mut self.link, workload)], &mut self.ram);
        load.run(timing.warm_up / TURNS)?;
        let outcome = load.run(timing.measured / TURNS)?;
        load.finish()?;
        self.session.lab.attend()?;
        Ok(outcome)
    }
}

pub(super) fn run(stage: &Stage, target: Target, figures: &mut Figures) -> Result<()> {
    let plan = |is_roce| (stage.stand.plan_in_ram(target)).map(|plan| Plan { is_roce, ..plan });
    Session::run(plan(false)?, BOOT_PATIENCE, |iwarp| {
        Session::run(plan(true)?, BOOT_PATIENCE, |roce| {
            let (mut iwarp, mut roce) = (Contender::new(iwarp)?, Contender::new(roce)?);
            // Each read follows a write, and so checks it.
            for (name, workload) in [
                ("write_4k", Workload::small(Write, DEPTH)),
                ("read_4k", Workload::small(Read, DEPTH)),
                ("write_128k", Workload::large(Write, LARGE_DEPTH)),
                ("read_128k", Workload::large(Read, LARGE_DEPTH)),
            ] {
                let (mut old, mut new) = (0.0, 0.0);
                for _ in 0..TURNS {
                    old += iwarp.take_turn(workload.clone(), stage.timing)?.iops();
                    new += roce.take_turn(workload.clone(), stage.timing)?.iops();
                }
                let name = format!("roce_{name}_percent_of_iwarp");
                figures.add(&name, target, 100.0 * new / old);
            }
            Ok(())
        })
    })
}
