//! `pollux host`, and `pollux demo`, which is the same with a script of ours.

use std::io::{self, IsTerminal, Read};
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::cli::{self, Target};
use crate::lab::Lab;
use crate::note;
use crate::plan::{Host, Plan};

pub(super) fn demo(appliances: &cli::Appliances) -> Result<ExitCode> {
    let script = Some(include_bytes!("../../guest/demo.sh").into());
    let mut plan = Plan::of_appliances(
        appliances,
        Some(Host {
            script,
            share: None,
        }),
    )?;
    // The drives may hold the user's data, so QEMU keeps the demo's writes aside.
    for appliance in &mut plan.appliances {
        appliance.qemu_args.push("-snapshot".into());
    }
    let target = match appliances.target {
        Target::Pollux => "Pollux",
        Target::Linux => "Linux's nvmet",
    };
    let greeting =
        format!("booting {target} and a Linux host in QEMU, on a model of the erdma adapter");
    Lab::run(&plan, &|_, _| {}, |lab| {
        note(greeting);
        Ok(lab.run_script()?.into())
    })
}

pub(super) fn run(appliances: &cli::Appliances, flags: &cli::Host) -> Result<ExitCode> {
    let mut plan = Plan::of_appliances(appliances, None)?;
    let mut host = Host::new(flags)?;
    // As with any shell, input that is not a terminal is a script.
    if host.script.is_none() && !io::stdin().is_terminal() {
        let script = host.script.insert(Vec::new());
        io::stdin()
            .read_to_end(script)
            .context("cannot read a script from standard input")?;
    }
    let greeting = "booting; in the shell, try `nvme connect -t rdma -a $TARGET_ADDR -s $TARGET_PORT \
                    -n $TARGET_NQN`, and leave with `exit`";
    let greeting = host.script.is_none().then_some(greeting);
    plan.host = Some(host);
    super::explain_dhcp(&plan);
    Lab::run(&plan, &|_, _| {}, |lab| {
        super::up::forward_ports(&plan, lab, false, note);
        greeting.inspect(|text| note(text));
        Ok(lab.run_script()?.into())
    })
}
