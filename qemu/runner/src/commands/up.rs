//! `pollux up`.

use std::process::ExitCode;

use anyhow::Result;
use kernel::config::Size;

use super::show;
use crate::lab::{Lab, State};
use crate::plan::{Plan, Station};
use crate::{cli, note};

/// What the printed arguments give the user's VM.
const VM_MEMORY: u64 = 2 << 30;

pub(super) fn run(appliances: &cli::Appliances) -> Result<ExitCode> {
    let plan = Plan::of_appliances(appliances, None)?;
    super::explain_dhcp(&plan);
    let echo = |number, line: &str| match plan.appliances.len() {
        1 => show(line),
        _ => show(format_args!("{number}: {line}")),
    };
    Lab::run(&plan, &echo, |lab| {
        show(format_args!(
            "To attach a VM of your own, give it {} of memory and the address {}, \
             and add this to QEMU 10.1 or later:",
            Size(VM_MEMORY),
            Station::HOST
        ));
        show(format_args!(
            "  {}\n",
            lab.attachment(VM_MEMORY).join(" \\\n  ")
        ));
        note("Ctrl-C stops the lab");
        lab.power_on_appliances()?;
        while lab.states().any(|state| state != State::Off) {
            lab.step()?;
        }
        Ok(ExitCode::SUCCESS)
    })
}
