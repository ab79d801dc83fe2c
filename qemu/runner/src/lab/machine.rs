//! One running QEMU, with the processes that serve it.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::console::Console;
use super::{Rack, qemu};
use crate::interrupt;
use crate::process::Part;

/// QEMU's monitor sends events only after this greeting.
const SUBSCRIBE: &str = r#"{"execute":"qmp_capabilities"}"#;
const RUN: &str = r#"{"execute":"cont"}"#;
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// How a machine came to a stop.
#[derive(Clone, Copy)]
pub(super) enum End {
    PoweredOff,
    /// It restarted itself, or had a triple fault.
    Reset,
    /// QEMU ended for another reason, which may be a test kernel's verdict.
    Exited(ExitStatus),
}

/// A machine that is put together but has no power yet.
pub(super) struct Assembly {
    pub(super) qemu: Command,
    /// Processes that serve QEMU, and end when it does.
    pub(super) helpers: Vec<Part>,
    /// Whether to stay before the first instruction.
    pub(super) paused: bool,
    /// Commands for QEMU's monitor, before the first instruction.
    pub(super) prelude: Vec<Value>,
}

impl Assembly {
    pub(super) fn new(qemu: Command) -> Self {
        Self {
            qemu,
            helpers: Vec::new(),
            paused: false,
            prelude: Vec::new(),
        }
    }

    /// Sends the first serial port to the end of a file.
    pub(super) fn add_console(&mut self, console: &Console) {
        let back_end = qemu::ending_in("file,id=console,append=on,path=", &console.file);
        self.qemu.arg("-chardev").arg(back_end);
        self.qemu.args(["-serial", "chardev:console"]);
    }

    /// Starts QEMU. `id` names the machine's files, and `name` is for messages.
    pub(super) fn power_on(mut self, rack: &Rack, id: &str, name: &str) -> Result<Machine> {
        // The guest runs only once we listen to events, or a quick end would have no known reason.
        let events = rack.group.path(format!("{id}.events"));
        self.qemu.args(["-S", "-qmp", "stdio"]);
        self.qemu
            .stdin(Stdio::piped())
            .stdout(File::create(&events)?);
        let (title, log) = (format!("the QEMU of {name}"), format!("{id}.log"));
        File::create(rack.group.path(&log))?;
        let mut qemu = rack.group.spawn_redirected(&title, &log, &mut self.qemu)?;
        if let Some(monitor) = qemu.input() {
            // If QEMU has ended already, the first poll says why.
            let prelude: String = self.prelude.iter().map(Value::to_string).collect();
            let run = if self.paused { "" } else { RUN };
            let _ = writeln!(monitor, "{SUBSCRIBE}{prelude}{run}");
        }
        Ok(Machine {
            name: name.to_owned(),
            qemu,
            helpers: self.helpers,
            events,
            commands: 0,
        })
    }
}

pub(super) struct Machine {
    name: String,
    qemu: Part,
    helpers: Vec<Part>,
    /// All that QEMU's monitor has said.
    events: PathBuf,
    commands: u64,
}

impl Machine {
    pub(super) fn process_id(&self) -> u32 {
        self.qemu.id()
    }

    /// Gives QEMU's monitor a command, and waits until it is carried out.
    pub(super) fn execute(&mut self, mut command: Value) -> Result<Value> {
        self.commands += 1;
        command["id"] = self.commands.into();
        let monitor = self.qemu.input().context("QEMU has no monitor")?;
        monitor.write_all(format!("{command}\n").as_bytes())?;
        let start = Instant::now();
        loop {
            interrupt::pause()?;
            let said = fs::read_to_string(&self.events)?;
            let mut messages = said.lines().rev().flat_map(serde_json::from_str::<Value>);
            if let Some(reply) = messages.find(|message| message["id"] == command["id"]) {
                if let Some(cause) = reply["error"]["desc"].as_str() {
                    bail!("QEMU refused {}: {cause}", command["execute"]);
                }
                return Ok(reply["return"].clone());
            }
            ensure!(
                self.qemu.status()?.is_none() && start.elapsed() < REPLY_TIMEOUT,
                "the QEMU of {} does not answer",
                self.name
            );
        }
    }

    /// How the machine stopped, if it has. Fails if a helper has crashed.
    pub(super) fn end(&mut self) -> Result<Option<End>> {
        let qemu_status = self.qemu.status()?;
        for helper in &mut self.helpers {
            // A helper may complain that QEMU has gone, but that does not kill it.
            let is_cause = |status: &ExitStatus| {
                !status.success() && (qemu_status.is_none() || status.code().is_none())
            };
            if let Some(status) = helper.status()?.filter(is_cause) {
                return Err(helper.failure(status));
            }
        }
        if let Some(status) = qemu_status {
            let events = fs::read_to_string(&self.events)?;
            let shutdown = events.lines().find(|line| line.contains(r#""SHUTDOWN""#));
            let because = |reason| status.success() && shutdown.is_some_and(|s| s.contains(reason));
            return Ok(Some(if because("guest-shutdown") {
                End::PoweredOff
            } else if because("guest-reset") {
                End::Reset
            } else {
                End::Exited(status)
            }));
        }
        Ok(None)
    }

    /// Describes an end that should not have come.
    pub(super) fn failure(&self, end: End, console: &Console) -> anyhow::Error {
        let what = match end {
            End::PoweredOff => "powered off",
            End::Reset => "crashed or restarted",
            End::Exited(status) => return self.qemu.failure(status),
        };
        console.failure(&self.name, what)
    }

    pub(super) fn cut_power(mut self) {
        self.qemu.kill();
    }
}
