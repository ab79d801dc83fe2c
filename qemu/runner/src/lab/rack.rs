//! What every machine plugs into: the switch, the adapter model and a folder of sockets and logs.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use erdma_model::Fabric;

use super::accelerator::Accelerator;
use super::qemu::{self, Link};
use super::{nic, switch};
use crate::cache::Cache;
use crate::cli::MODEL_COMMAND;
use crate::plan::{self, Plan, Station};
use crate::process::{Group, Part};
use crate::tail::Tail;

const MODEL: &str = "the adapter model";
const MODEL_LOG: &str = "model.log";
const MODEL_TIMEOUT: Duration = Duration::from_secs(60);
const VIOLATION: &str = "VIOLATION";
/// The folder that Linux guests see as `/lab`.
const EXCHANGE: &str = "lab";

pub(super) struct Rack {
    pub(super) cache: Cache,
    pub(super) accelerator: Accelerator,
    pub(super) group: Group,
}

impl Rack {
    pub(super) fn new(plan: &Plan) -> Result<Self> {
        let (cache, group) = (Cache::open(plan.linux())?, Group::new()?);
        let accelerator = Accelerator::choose(&cache, &group)?;
        let rack = Self {
            cache,
            accelerator,
            group,
        };
        fs::create_dir(rack.exchange(""))?;
        switch::start(&rack.switch_socket()).context("cannot start the switch")?;
        Ok(rack)
    }

    /// A path in the folder that the runner shares with the Linux guests.
    pub(super) fn exchange(&self, name: impl AsRef<Path>) -> PathBuf {
        self.group.path(EXCHANGE).join(name)
    }

    pub(super) fn switch_socket(&self) -> PathBuf {
        self.group.path("switch")
    }

    pub(super) fn nic_socket(&self, station: &Station) -> PathBuf {
        self.group.path(format!("nic-{}", station.ip))
    }

    pub(super) fn function_socket(&self, station: &Station) -> PathBuf {
        self.group.path(format!("erdma-{}", station.ip))
    }

    /// Sends a line to the control socket of a station's function, and gives the answer.
    pub(super) fn ask_model(&self, station: &Station, request: &str) -> Result<String> {
        let path = self
            .function_socket(station)
            .with_added_extension("control");
        let mut socket = UnixStream::connect(path).context("this model has no control socket")?;
        socket.set_read_timeout(Some(MODEL_TIMEOUT))?;
        socket.write_all(format!("{request}\n").as_bytes())?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer)?;
        if let Some(cause) = answer.strip_prefix("error: ") {
            bail!("{MODEL} refused: {}", cause.trim_end());
        }
        Ok(answer)
    }

    /// QEMU for a machine that is on the link.
    pub(super) fn qemu(
        &self,
        station: &Station,
        link: Link,
        cores: u8,
        memory: u64,
        has_adapter: bool,
    ) -> Result<Command> {
        if let Link::Offloading(pairs) = link {
            nic::start(&self.nic_socket(station), &self.switch_socket(), pairs)
                .context("cannot start a network card")?;
        }
        let mut qemu = qemu::bare(&self.cache, self.accelerator);
        qemu.args(["-smp", &cores.to_string()]);
        qemu.args(qemu::attachment(self, station, link, memory, has_adapter));
        Ok(qemu)
    }
}

/// The running model.
pub(super) enum Model {
    Program { process: Part, output: Tail },
    Fabric(Fabric),
}

impl Model {
    pub(super) fn start(rack: &Rack, plan: &Plan) -> Result<Self> {
        let mut stations: Vec<_> = plan.appliances.iter().map(|each| each.station).collect();
        match &plan.model {
            plan::Model::Program(program) => {
                if !stations.contains(&Station::HOST) {
                    stations.push(Station::HOST);
                }
                Self::spawn(rack, program.as_deref(), &stations, plan)
            }
            plan::Model::Fabric(fabric) => {
                fabric.configure(|settings| settings.roce = plan.is_roce);
                for station in stations {
                    fabric.listen(&rack.function_socket(&station), station.mac)?;
                }
                Ok(Self::Fabric(fabric.clone()))
            }
        }
    }

    /// Serves one function for each station, from `program` or else from our own model.
    fn spawn(
        rack: &Rack,
        program: Option<&Path>,
        stations: &[Station],
        plan: &Plan,
    ) -> Result<Self> {
        let mut command = match program {
            // A bare name is looked up in PATH, unless it is a file here.
            Some(program) if program.is_file() => Command::new(std::path::absolute(program)?),
            Some(program) => Command::new(program),
            None => Command::new(env::current_exe()?),
        };
        command.args(program.is_none().then_some(MODEL_COMMAND));
        command.args(plan.is_roce.then_some("--roce"));
        // A user's kernel that hosts the driver by itself need not know how to turn MSI-X on.
        let is_kernel = |it: &plan::Appliance| matches!(it.software, plan::Software::TestKernel(_));
        if program.is_none() && plan.appliances.iter().any(is_kernel) {
            command.arg("--msix-optional");
        }
        for station in stations {
            let socket = rack.function_socket(station);
            command.arg("--function");
            command.arg(format!("{},{}", socket.display(), station.mac_text()));
        }
        let output = Tail::create(&rack.group.path(MODEL_LOG))?;
        let mut process = rack.group.spawn(MODEL, MODEL_LOG, &mut command)?;
        for station in stations {
            process.await_socket(&rack.function_socket(station))?;
        }
        Ok(Self::Program { process, output })
    }

    /// Fails if the model has ended or seen a violation.
    pub(super) fn check(&mut self) -> Result<()> {
        match self {
            Self::Program { process, output } => match process.status()? {
                Some(status) => Err(process.failure(status)),
                None => relay(&output.lines()?),
            },
            // It prints them itself.
            Self::Fabric(fabric) => verdict(!fabric.take_violations().is_empty()),
        }
    }

    /// Stops the model, and fails if its last lines hold a violation.
    pub(super) fn stop(&mut self) -> Result<()> {
        let Self::Program { process, output } = self else {
            return self.check();
        };
        process.stop();
        relay(&output.last_lines()?)
    }
}

fn relay(lines: &[String]) -> Result<()> {
    lines.iter().for_each(crate::relay);
    verdict(lines.iter().any(|line| line.starts_with(VIOLATION)))
}

fn verdict(saw_violation: bool) -> Result<()> {
    if saw_violation {
        bail!("{MODEL} saw a driver break the adapter's rules");
    }
    Ok(())
}
