//! `pollux up`.

use std::process::ExitCode;

use anyhow::Result;
use kernel::config::Size;

use super::show;
use crate::lab::{Lab, State};
use crate::plan::{Plan, Software, Station};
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
        forward_management(&plan, lab, show);
        note("Ctrl-C stops the lab");
        lab.power_on_appliances()?;
        while lab.states().any(|state| state != State::Off) {
            lab.step()?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Makes each management port reachable from the workstation, and `tell`s where.
pub(super) fn forward_management(plan: &Plan, lab: &Lab, tell: fn(String)) {
    for (number, appliance) in plan.appliances.iter().enumerate() {
        let (Software::Firmware(file), name) = (&appliance.software, &appliance.name) else {
            continue;
        };
        let Some(management) = &file.config.management else {
            continue;
        };
        match lab.forward(number, &[management.service]) {
            Ok(ports) => tell(format!("Manage {name} at http://{}/", ports[0])),
            Err(error) => note(format_args!(
                "cannot forward the management port of {name}: {error:#}"
            )),
        }
    }
}
