//! `pollux run-kernel`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::show;
use crate::interrupt::Interrupted;
use crate::lab::{Lab, State};
use crate::plan::Plan;
use crate::{cli, note, relay};

/// The status that `timeout` gives.
const TIMED_OUT: u8 = 124;

pub(super) fn run(mut flags: cli::RunKernel) -> Result<ExitCode> {
    if flags.twin && flags.host.script.is_none() {
        flags.peer.get_or_insert_with(|| flags.elf.clone());
    }
    let plan = Plan::of_kernels(&flags)?;
    let mut tests = symbols::test_names(plan.appliances[0].elf());
    if tests.is_empty() {
        ensure!(
            flags.filter.is_none(),
            "{:?} has no tests to pick from: give text for its command line with --append",
            flags.elf
        );
        return boot(&plan, &flags, &mut false).map(ExitCode::from);
    }
    let all = tests.len();
    tests.retain(|name| name.contains(flags.filter.as_deref().unwrap_or_default()));
    let failed = run_tests(flags, &tests)?;
    failed
        .iter()
        .for_each(|name| show(format!("failed: {name}")));
    show(format_args!(
        "test result: {} passed; {} failed; {} filtered out",
        tests.len() - failed.len(),
        failed.len(),
        all - tests.len()
    ));
    Ok(u8::from(!failed.is_empty()).into())
}

/// Gives each test a lab of its own, so that it has all the devices and a crash ends no other.
/// Returns those that failed.
fn run_tests<'a>(mut flags: cli::RunKernel, tests: &[&'a str]) -> Result<Vec<&'a str>> {
    let appended = flags.append.take().unwrap_or_default();
    let mut failed = Vec::new();
    for &name in tests {
        show(format_args!("test {name}"));
        flags.append = Some(format!("test={name} {appended}"));
        let mut has_lab = false;
        let has_passed = match boot(&Plan::of_kernels(&flags)?, &flags, &mut has_lab) {
            Ok(status) => status == 0,
            Err(error) if has_lab && !error.is::<Interrupted>() => {
                note(format_args!("{error:#}"));
                false
            }
            Err(error) => return Err(error),
        };
        let verdict = if has_passed { "ok" } else { "FAILED" };
        show(format_args!("test {name} ... {verdict}\n"));
        failed.extend((!has_passed).then_some(name));
    }
    Ok(failed)
}

/// Runs the kernels to their end, and gives the exit status. Sets `has_lab` once the lab stands,
/// after which an error is likely the kernel's doing.
fn boot(plan: &Plan, flags: &cli::RunKernel, has_lab: &mut bool) -> Result<u8> {
    let print = |number, line: &str| match number {
        // Standard output is the script's alone.
        _ if plan.host.is_some() => relay(line),
        0 => show(line),
        _ => show(format_args!("peer: {line}")),
    };
    let echo = |number: usize, line: &str| {
        print(number, line);
        let names = symbols::Trace::parse(line).map(|it| it.named(plan.appliances[number].elf()));
        names.iter().flatten().for_each(|name| print(number, name));
    };
    Lab::run(plan, &echo, |lab| {
        // Linux is slow to boot. Going first, it spares the kernel a long wait for its peer.
        lab.await_boot()?;
        lab.power_on_appliances()?;
        *has_lab = true;
        lab.start_script()?;
        let start = Instant::now();
        loop {
            lab.step()?;
            let verdicts = verdicts(plan, lab);
            let failure = verdicts
                .iter()
                .find(|(_, verdict)| matches!(verdict, Some(1..)));
            if let Some(&(name, Some(status))) = failure {
                note(format_args!("{name} failed with status {status}"));
                return Ok(status);
            }
            let Some((name, _)) = verdicts.iter().find(|(_, verdict)| verdict.is_none()) else {
                return Ok(0);
            };
            if !flags.gdb && start.elapsed() > Duration::from_secs(flags.timeout) {
                note(format_args!("{name} timed out after {} s", flags.timeout));
                return Ok(TIMED_OUT);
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
