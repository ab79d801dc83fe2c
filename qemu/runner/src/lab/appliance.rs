//! A machine under test: its power switch, and what its console says about it.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kernel::config::Config;
use serde_json::Value;

use super::bay::Bay;
use super::console::{Console, Report};
use super::faults::{DriveFault, Faults};
use super::linux::Guest;
use super::machine::{Assembly, End, Machine};
use super::qemu::{self, Link};
use super::{Rack, loader, nvmet, spdk};
use crate::cli::Card;
use crate::image::Payload;
use crate::note;
use crate::plan::{self, Bus, Software, Station, TestKernel};
use crate::shell::quote;

/// Far more than any boot takes, even on a busy workstation.
pub(super) const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the firmware gets to finish its account of a panic.
const PANIC_TIMEOUT: Duration = Duration::from_secs(5);

/// Of the network card. The cores past these share the first pair.
const MOST_QUEUE_PAIRS: usize = 8;

/// The device through which a test kernel gives its verdict.
const EXIT_DEVICE: &str = "isa-debug-exit,iobase=0xf4,iosize=4";
/// QEMU's statuses after the kernel writes 0x10 or 0x11 to that device.
const EXIT_PASSED: i32 = 33;
const EXIT_FAILED: i32 = 35;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Off,
    Booting(Instant),
    Running,
    /// It has said that it restarts, as `pollux reboot` asks.
    Restarting,
    Panicking(Instant),
    /// A test kernel has ended with this status.
    Finished(u8),
}

pub(super) struct Appliance<'a> {
    plan: &'a plan::Appliance,
    /// The name of its files.
    id: String,
    share: Option<&'a Path>,
    /// The arguments that boot it. A boot disk or state drive outlasts a power cut.
    loader: Vec<OsString>,
    machine: Option<Machine>,
    state: State,
    console: Console,
    faults: Faults,
    bay: Bay,
    is_on_trial: bool,
}

impl<'a> Appliance<'a> {
    pub(super) fn new(
        rack: &Rack,
        number: usize,
        plan: &'a plan::Appliance,
        share: Option<&'a Path>,
    ) -> Result<Self> {
        let id = format!("appliance{number}");
        let console = Console::create(rack.exchange(format!("{id}.console")))?;
        let prepare = |payload| loader::prepare(rack, &id, plan, payload);
        let loader = payload(&plan.software).map(prepare).transpose()?;
        Ok(Self {
            plan,
            loader: loader.unwrap_or_default(),
            id,
            share,
            machine: None,
            state: State::Off,
            console,
            faults: Faults::default(),
            bay: Bay::new(plan),
            is_on_trial: false,
        })
    }

    pub(super) fn state(&self) -> State {
        self.state
    }

    pub(super) fn process_id(&self) -> Option<u32> {
        self.machine.as_ref().map(Machine::process_id)
    }

    /// Whether a script should wait for it. A test kernel reports no progress.
    pub(super) fn is_awaited(&self) -> bool {
        self.plan.config().is_some() && matches!(self.state, State::Booting(_))
    }

    /// Does nothing if the power is on already.
    pub(super) fn power_on(&mut self, rack: &Rack) -> Result<()> {
        if self.machine.is_some() {
            return Ok(());
        }
        let plan = self.plan;
        let link = match (&plan.software, plan.card) {
            (Software::TestKernel(_), _) | (_, Card::Igb | Card::E1000e) => Link::Plain(plan.card),
            _ => Link::Offloading(MOST_QUEUE_PAIRS.min(plan.cores.into())),
        };
        let qemu = rack.qemu(
            &plan.station,
            link,
            plan.cores,
            plan.memory,
            plan.has_adapter,
        )?;
        let mut machine = Assembly::new(qemu);
        machine.add_console(&self.console);
        if let Some(mac) = plan.management_card() {
            let station = Station {
                mac,
                ..plan.station
            };
            qemu::add_management_card(&mut machine.qemu, rack, &station, plan.card);
        }
        self.bay.install(&mut machine.qemu);
        machine.prelude = self.faults.at_power_on();
        machine.qemu.args(&self.loader);
        match &plan.software {
            Software::Firmware(_) => {}
            Software::Linux(file) => self.install_linux(rack, &mut machine, &file.config)?,
            Software::TestKernel(kernel) => equip_test_kernel(rack, &mut machine, kernel),
        }
        machine.qemu.args(&plan.qemu_args);
        self.machine = Some(machine.power_on(rack, &self.id, &plan.name)?);
        self.state = State::Booting(Instant::now());
        Ok(())
    }

    pub(super) fn cut_power(&mut self) {
        if let Some(machine) = self.machine.take() {
            machine.cut_power();
        }
        if matches!(
            self.state,
            State::Booting(_) | State::Running | State::Restarting
        ) {
            self.state = State::Off;
        }
    }

    /// `None` heals the drive.
    pub(super) fn set_drive_fault(
        &mut self,
        serial: &str,
        fault: Option<DriveFault>,
    ) -> Result<()> {
        let (_, number) = self.bay.find(serial).context(self.plan.name.clone())?;
        let commands = self.faults.set_drive(number, fault);
        self.execute(commands)
    }

    pub(super) fn attach(&mut self, rack: &Rack, serial: &str, shape: (u64, Bus)) -> Result<()> {
        (self.bay).attach(
            self.machine.as_mut(),
            serial,
            shape,
            &rack.group.path(&self.id),
        )
    }

    pub(super) fn detach(&mut self, serial: &str) -> Result<()> {
        self.set_drive_fault(serial, None)?;
        self.bay.detach(self.machine.as_mut(), serial)
    }

    pub(super) fn grow(&mut self, rack: &Rack, serial: &str, bytes: u64) -> Result<()> {
        if !self
            .bay
            .grow_in_place(self.machine.as_mut(), serial, bytes)?
        {
            self.detach(serial)?;
            self.attach(rack, serial, (bytes, Bus::Nvme))?;
        }
        Ok(())
    }

    pub(super) fn set_unplugged(&mut self, is_unplugged: bool) -> Result<()> {
        let commands = self.faults.set_unplugged(is_unplugged);
        self.execute(commands)
    }

    pub(super) fn ask_adapter(&self, rack: &Rack, request: &str) -> Result<String> {
        rack.ask_model(&self.plan.station, request)
    }

    fn execute(&mut self, commands: Vec<Value>) -> Result<()> {
        let Some(machine) = &mut self.machine else {
            return Ok(());
        };
        (commands.into_iter()).try_for_each(|command| machine.execute(command).map(drop))
    }

    /// Gives `echo` the console's new lines. Fails if the machine has.
    pub(super) fn poll(&mut self, rack: &Rack, echo: impl Fn(&str)) -> Result<()> {
        let end = self
            .machine
            .as_mut()
            .map(Machine::end)
            .transpose()?
            .flatten();
        let is_off = self.machine.is_none() || end.is_some();
        let lines = if is_off {
            self.console.tail.last_lines()?
        } else {
            self.console.tail.lines()?
        };
        lines.iter().for_each(|line| echo(line));
        self.read_reports(&lines)?;
        // A test kernel follows a panic with its verdict, and has a time-out of its own.
        let is_test_kernel = matches!(self.plan.software, Software::TestKernel(_));
        if !is_test_kernel {
            self.check_progress(is_off)?;
        }
        if let Some(end) = end
            && let Some(machine) = self.machine.take()
        {
            self.state = match end {
                End::Exited(status) if is_test_kernel && let Some(verdict) = verdict(status) => {
                    State::Finished(verdict)
                }
                End::Reset if self.state == State::Restarting || self.is_on_trial => {
                    drop(machine);
                    return self.power_on(rack);
                }
                End::PoweredOff if !is_test_kernel => {
                    note(format_args!("{} powered off", self.plan.name));
                    State::Off
                }
                _ => return Err(machine.failure(end, &self.console)),
            };
        }
        Ok(())
    }

    fn read_reports(&mut self, lines: &[String]) -> Result<()> {
        for line in lines {
            match (Report::parse(line), self.state) {
                (Some(Report::Trial(is_on)), _) => self.is_on_trial = is_on,
                (Some(Report::Fatal(_) | Report::Panic), _) if self.is_on_trial => {}
                // Linux gives the cause on the lines before.
                (Some(Report::Fatal(_)), _) if matches!(self.plan.software, Software::Linux(_)) => {
                    return Err(self.console.failure(&self.plan.name, "stopped"));
                }
                (Some(Report::Fatal(cause)), _) => bail!("{} stopped: {cause}", self.plan.name),
                (Some(Report::Panic), _) => self.state = State::Panicking(Instant::now()),
                (Some(Report::Restarting), State::Running) => self.state = State::Restarting,
                (Some(Report::Booted), State::Booting(_)) => self.state = State::Running,
                _ => {}
            }
        }
        Ok(())
    }

    fn check_progress(&self, is_off: bool) -> Result<()> {
        let what = match self.state {
            State::Panicking(since) if is_off || since.elapsed() > PANIC_TIMEOUT => "panicked",
            State::Booting(since) if self.is_awaited() && since.elapsed() > BOOT_TIMEOUT => {
                "did not finish booting"
            }
            _ => return Ok(()),
        };
        Err(self.console.failure(&self.plan.name, what))
    }

    fn install_linux(&self, rack: &Rack, machine: &mut Assembly, config: &Config) -> Result<()> {
        let guest = Guest {
            id: &self.id,
            name: &self.plan.name,
            role: match self.plan.spdk {
                Some(_) => include_str!("../../guest/spdk.sh"),
                None => include_str!("../../guest/target.sh"),
            },
            addresses: &[self.plan.station],
            environment: &Vec::from_iter(config.network.mtu.map(|it| ("LAB_MTU", it.to_string()))),
            share: self.share,
        };
        guest.install(rack, machine)?;
        let own = rack.exchange(&self.id);
        let Some(program) = &self.plan.spdk else {
            return Ok(fs::write(own.join("nvmet"), nvmet::script(config))?);
        };
        spdk::copy_program(program, rack.cache.linux_root(), &own.join("spdk"))?;
        let settings = spdk::settings(config, self.plan.station)?;
        Ok(fs::write(
            own.join("spdk/settings.json"),
            settings.to_string(),
        )?)
    }
}

/// What a loader must boot. Linux has its own way.
fn payload(software: &Software) -> Option<Payload<'_>> {
    match software {
        Software::Firmware(file) => Some(Payload::firmware(&file.bytes)),
        Software::Linux(_) => None,
        Software::TestKernel(kernel) => Some(Payload {
            kernel: &kernel.elf,
            command_line: &kernel.command_line,
            config: None,
        }),
    }
}

fn equip_test_kernel(rack: &Rack, machine: &mut Assembly, kernel: &TestKernel) {
    machine.qemu.args(["-device", EXIT_DEVICE]);
    if kernel.await_debugger {
        let socket = rack.group.path("gdb");
        let socket = socket.display();
        machine
            .qemu
            .args(["-gdb", &format!("unix:{socket},server=on,wait=off")]);
        machine.paused = true;
        let elf = quote(&kernel.path.to_string_lossy());
        note(format_args!(
            "waiting for a debugger: gdb {elf} -ex 'target remote {socket}'"
        ));
    }
}

/// A test kernel's exit status, if it was the kernel that ended QEMU.
fn verdict(qemu: ExitStatus) -> Option<u8> {
    match qemu.code()? {
        EXIT_PASSED => Some(0),
        EXIT_FAILED => Some(1),
        _ => None,
    }
}
