//! `pollux up`.

use std::process::ExitCode;

use anyhow::Result;
use kernel::config::{Size, Transport};

use super::show;
use crate::lab::{Lab, State};
use crate::plan::{Plan, Software, Station};
use crate::shell::quote;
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
        forward_ports(&plan, lab, true, show);
        note("Ctrl-C stops the lab");
        lab.power_on_appliances()?;
        while lab.states().any(|state| state != State::Off) {
            lab.step()?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Makes each management port reachable from the workstation, and `with_storage` each NVMe/TCP
/// port too. It `tell`s where.
pub(super) fn forward_ports(plan: &Plan, lab: &Lab, with_storage: bool, tell: fn(String)) {
    for (number, appliance) in plan.appliances.iter().enumerate() {
        let (Some(config), name) = (appliance.config(), &appliance.name) else {
            continue;
        };
        let is_firmware = matches!(appliance.software, Software::Firmware(_));
        let management = config.management.as_ref().filter(|_| is_firmware);
        let storage =
            (config.ports.iter()).filter(|it| with_storage && it.transport == Transport::Tcp);
        let services = management.map(|it| it.service).into_iter();
        let services = Vec::from_iter(services.chain(storage.map(|it| it.service)));
        if services.is_empty() {
            continue;
        }
        let mut forwarded = match lab.forward(number, &services) {
            Ok(forwarded) => forwarded.into_iter(),
            Err(error) => {
                note(format_args!(
                    "cannot forward the ports of {name}: {error:#}"
                ));
                continue;
            }
        };
        if let Some(management) = management
            && let Some(address) = forwarded.next()
        {
            tell(format!(
                "Manage {name} at {}://{address}/",
                management.scheme
            ));
        }
        for address in forwarded {
            let nqn = (config.subsystems.first()).map_or("NQN".into(), |it| quote(&it.nqn));
            let (ip, port) = (address.ip(), address.port());
            tell(format!(
                "Connect to {name} with: nvme connect -t tcp -a {ip} -s {port} -n {nqn}"
            ));
        }
    }
}
