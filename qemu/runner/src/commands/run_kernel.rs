//! `pollux run-kernel`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::show;
use crate::lab::{Lab, State};
use crate::plan::Plan;
use crate::{cli, note, relay};

/// The status that `timeout` gives.
const TIMED_OUT: u8 = 124;

pub(super) fn run(flags: &cli::RunKernel) -> Result<ExitCode> {
    let plan = Plan::of_kernels(flags)?;
    let echo = |number, line: &str| match number {
        // Standard output is the script's alone.
        _ if plan.host.is_some() => relay(line),
        0 => show(line),
        _ => show(format_args!("peer: {line}")),
    };
    Lab::run(&plan, &echo, |lab| {
        // Linux is slow to boot. Going first, it spares the kernel a long wait for its peer.
        lab.await_boot()?;
        lab.power_on_appliances()?;
        lab.start_script()?;
        let start = Instant::now();
        loop {
            lab.step()?;
            let verdicts = verdicts(&plan, lab);
            let failure = verdicts
                .iter()
                .find(|(_, verdict)| matches!(verdict, Some(1..)));
            if let Some(&(name, Some(status))) = failure {
                note(format_args!("{name} failed with status {status}"));
                return Ok(status.into());
            }
            let Some((name, _)) = verdicts.iter().find(|(_, verdict)| verdict.is_none()) else {
                return Ok(ExitCode::SUCCESS);
            };
            if !flags.gdb && start.elapsed() > Duration::from_secs(flags.timeout) {
                note(format_args!("{name} timed out after {} s", flags.timeout));
                return Ok(TIMED_OUT.into());
            }
        }
    })
}

/// The name of each kernel and of the script, with its status if it has ended.
fn verdicts<'a>(plan: &'a Plan, lab: &Lab) -> Vec<(&'a str, Option<u8>)> {
    let names = plan.appliances.iter().map(|kernel| kernel.name.as_str());
    let statuses = lab.states().map(|state| match state {
        State::Finished(status) => Some(status),
        _ => None,
    });
    let script = plan
        .host
        .as_ref()
        .map(|_| ("the script", lab.script_status()));
    names.zip(statuses).chain(script).collect()
}
