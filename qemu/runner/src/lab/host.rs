//! The Linux host.

use std::path::PathBuf;
use std::time::Instant;
use std::{fs, io};

use anyhow::{Context, Result};
use kernel::config::Transport;

use super::Rack;
use super::appliance::BOOT_TIMEOUT;
use super::console::{Console, Report};
use super::linux::Guest;
use super::machine::{Assembly, Machine};
use super::qemu::Link;
use super::terminal::Terminal;
use crate::plan::{Plan, Software, Station};
use crate::tail::Tail;

const ID: &str = "host";
const NAME: &str = "the Linux host";
const NQN: &str = "nqn.2026-12.example.pollux:host";
const CORES: u8 = 2;
const MEMORY: u64 = 2 << 30;

/// The files of `guest/host.sh`, in the host's own folder.
mod file {
    pub(super) const SCRIPT: &str = "script";
    pub(super) const STDOUT: &str = "stdout";
    pub(super) const STDERR: &str = "stderr";
    /// Appears when the host has booted.
    pub(super) const READY: &str = "ready";
    /// Lets the script start.
    pub(super) const GO: &str = "go";
    /// Gets a line when the script has ended.
    pub(super) const STATUS: &str = "status";
}

pub(super) struct Host {
    machine: Machine,
    powered_on: Instant,
    /// How often it has been started.
    boots: u32,
    folder: PathBuf,
    console: Console,
    stdout: Tail,
    stderr: Tail,
    /// For a shell, in place of a script.
    terminal: Option<Terminal>,
}

impl Host {
    pub(super) fn boot(rack: &Rack, plan: &Plan, boots: u32) -> Result<Self> {
        let host = plan.host.as_ref().context("the lab has no Linux host")?;
        let mut machine =
            Assembly::new(rack.qemu(&Station::HOST, Link::VIRTIO, CORES, MEMORY, true)?);
        let console = Console::create(rack.group.path("host.console"))?;
        machine.add_console(&console);
        let guest = Guest {
            id: ID,
            name: NAME,
            role: include_str!("../../guest/host.sh"),
            addresses: &plan.host_addresses(),
            environment: &environment(plan, boots),
            share: host.share.as_deref(),
        };
        guest.install(rack, &mut machine)?;

        let folder = rack.exchange(ID);
        let mut terminal = None;
        match &host.script {
            Some(script) => fs::write(folder.join(file::SCRIPT), script)?,
            None => terminal = Some(Terminal::install(rack, &mut machine)),
        }
        Ok(Self {
            stdout: Tail::create(&folder.join(file::STDOUT))?,
            stderr: Tail::create(&folder.join(file::STDERR))?,
            machine: machine.power_on(rack, ID, NAME)?,
            powered_on: Instant::now(),
            boots,
            folder,
            console,
            terminal,
        })
    }

    /// The script then runs again from its start.
    pub(super) fn cut_power_and_restart(mut self, rack: &Rack, plan: &Plan) -> Result<Self> {
        self.poll()?;
        self.machine.cut_power();
        fs::remove_file(self.folder.join(file::READY))?;
        Self::boot(rack, plan, self.boots + 1)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.folder.join(file::READY).exists()
    }

    /// Starts the script or the shell. The host must be ready.
    pub(super) fn go(&mut self) -> Result<()> {
        if let Some(terminal) = &mut self.terminal {
            terminal.attach()?;
        }
        Ok(fs::write(self.folder.join(file::GO), "")?)
    }

    /// Passes on the script's output, and gives its status once it has ended.
    pub(super) fn poll(&mut self) -> Result<Option<u8>> {
        let end = self.machine.end()?;
        // The status comes after all output, so look at it before.
        let status = fs::read_to_string(self.folder.join(file::STATUS)).unwrap_or_default();
        (self.stdout.copy_to(&mut io::stdout()))
            .and_then(|()| self.stderr.copy_to(&mut io::stderr()))
            .context("cannot pass on the script's output")?;
        if let Some(end) = end {
            return Err(self.machine.failure(end, &self.console));
        }
        let is_fatal = |line: &String| matches!(Report::parse(line), Some(Report::Fatal(_)));
        if self.console.tail.lines()?.iter().any(is_fatal) {
            return Err(self.console.failure(NAME, "stopped"));
        }
        if self.powered_on.elapsed() > BOOT_TIMEOUT && !self.is_ready() {
            return Err(self.console.failure(NAME, "did not finish booting"));
        }
        Ok(status.strip_suffix('\n').map(str::parse).transpose()?)
    }
}

/// The variables that a script finds. Those that start with `LAB_` are for our own scripts.
fn environment(plan: &Plan, boots: u32) -> Vec<(&'static str, String)> {
    let first = &plan.appliances[0];
    let mut ports = first.config().into_iter().flat_map(|config| &config.ports);
    let port = ports.find(|port| first.has_adapter || port.transport == Transport::Tcp);
    let subsystem = first.config().and_then(|config| config.subsystems.first());
    let allowed_host = subsystem.and_then(|subsystem| subsystem.allowed_hosts.first());
    let addresses = plan
        .appliances
        .iter()
        .map(|each| each.station.ip.to_string());
    let clients = plan.appliances.iter().filter(|each| each.uses_dhcp());
    let leases = clients.map(|each| format!("{},{}", each.station.mac_text(), each.station.ip));
    let is_linux = matches!(first.software, Software::Linux(_));
    vec![
        ("TARGET_ADDR", first.station.ip.to_string()),
        (
            "TARGET_PORT",
            port.map(|port| port.service.to_string())
                .unwrap_or_default(),
        ),
        (
            "TARGET_TRANSPORT",
            port.map_or(Transport::Rdma, |port| port.transport)
                .name()
                .into(),
        ),
        (
            "TARGET_NQN",
            subsystem.map(|each| each.nqn.clone()).unwrap_or_default(),
        ),
        ("HOST_NQN", NQN.into()),
        ("HOST_BOOTS", boots.to_string()),
        (
            "LAB_ALLOWED_HOST",
            allowed_host.cloned().unwrap_or_default(),
        ),
        ("LAB_APPLIANCES", addresses.collect::<Vec<_>>().join(" ")),
        ("LAB_LEASES", leases.collect::<Vec<_>>().join(" ")),
        ("LAB_TARGET_IS_LINUX", is_linux.to_string()),
        ("LAB_TERMINAL_SIZE", Terminal::size()),
    ]
}
