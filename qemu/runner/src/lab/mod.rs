//! The running lab: machines on one link, watched by one polling loop.

mod accelerator;
mod appliance;
mod card;
mod console;
mod host;
mod linux;
mod loader;
mod machine;
mod nvmet;
mod qemu;
mod rack;
mod switch;
mod terminal;
mod tsc;

use std::fs;

use anyhow::{Context, Result, bail};

use self::appliance::Appliance;
pub(crate) use self::appliance::State;
pub(crate) use self::card::Card;
use self::host::Host;
pub(crate) use self::qemu::program as qemu_program;
use self::rack::{Model, Rack};
use crate::interrupt;
use crate::plan::{Plan, Station};
use crate::shell::quote;

/// Where the `appliance` command leaves a file named `VERB.NUMBER.PID`.
const REQUESTS: &str = "requests";

/// Takes each line of each appliance's console, with the appliance's number.
pub(crate) type Echo<'a> = &'a dyn Fn(usize, &str);

/// Dropping it ends every process, in the order of the fields.
pub(crate) struct Lab<'a> {
    host: Option<Host>,
    appliances: Vec<Appliance<'a>>,
    model: Model,
    rack: Rack,
    echo: Echo<'a>,
    script_status: Option<u8>,
}

impl<'a> Lab<'a> {
    /// Sets up the lab, lets `work` drive it, and takes it down. The appliances begin without power.
    pub(crate) fn run<T>(
        plan: &'a Plan,
        echo: Echo<'a>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut lab = Self::new(plan, echo)?;
        let result = work(&mut lab);
        lab.host = None;
        lab.appliances.clear();
        let last_words = lab.model.stop();
        result.and_then(|value| last_words.map(|()| value))
    }

    fn new(plan: &'a Plan, echo: Echo<'a>) -> Result<Self> {
        interrupt::catch()?;
        let rack = Rack::new()?;
        linux::prepare(&rack)?;
        fs::create_dir(rack.exchange(REQUESTS))?;

        let model = Model::start(&rack, plan)?;
        let share = plan.host.as_ref().and_then(|host| host.share.as_deref());
        let appliances = (plan.appliances.iter().enumerate())
            .map(|(number, appliance)| Appliance::new(&rack, number, appliance, share))
            .collect::<Result<_>>()?;
        let host = plan
            .host
            .as_ref()
            .map(|host| Host::boot(&rack, plan, host))
            .transpose()?;
        Ok(Self {
            host,
            appliances,
            model,
            rack,
            echo,
            script_status: None,
        })
    }

    pub(crate) fn power_on_appliances(&mut self) -> Result<()> {
        self.appliances
            .iter_mut()
            .try_for_each(|each| each.power_on(&self.rack))
    }

    /// Waits until the host and the appliances that have power have booted.
    pub(crate) fn await_boot(&mut self) -> Result<()> {
        while self.appliances.iter().any(Appliance::is_awaited)
            || self.host.as_ref().is_some_and(|host| !host.is_ready())
        {
            self.step()?;
        }
        Ok(())
    }

    /// Starts the host's script or shell, if there is a host.
    pub(crate) fn start_script(&mut self) -> Result<()> {
        self.host.as_mut().map_or(Ok(()), Host::go)
    }

    /// Boots all machines, and gives the status of the host's script or shell.
    pub(crate) fn run_script(&mut self) -> Result<u8> {
        self.power_on_appliances()?;
        self.await_boot()?;
        self.start_script()?;
        loop {
            self.step()?;
            if let Some(status) = self.script_status() {
                return Ok(status);
            }
        }
    }

    /// The status of a script that has ended. It is held back while a panic is being printed.
    pub(crate) fn script_status(&self) -> Option<u8> {
        let is_panicking = self
            .states()
            .any(|state| matches!(state, State::Panicking(_)));
        self.script_status.filter(|_| !is_panicking)
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = State> {
        self.appliances.iter().map(Appliance::state)
    }

    /// The QEMU processes of the appliances that have power.
    pub(crate) fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.appliances.iter().filter_map(Appliance::process_id)
    }

    /// A network card for a host in this process.
    pub(crate) fn plug_in(&self) -> Result<Card> {
        Card::plug_in(&self.rack.switch_socket()).context("cannot join the switch")
    }

    /// The QEMU arguments, for a shell, that put a VM in the place of the Linux host.
    pub(crate) fn attachment(&self, memory: u64) -> Vec<String> {
        let arguments = qemu::attachment(&self.rack, &Station::HOST, memory);
        let options = arguments.chunks(2);
        options
            .map(|pair| format!("{} {}", pair[0], quote(&pair[1])))
            .collect()
    }

    /// Waits a moment, then attends to every part. Fails if one of them has.
    pub(crate) fn step(&mut self) -> Result<()> {
        interrupt::pause()?;
        self.attend()
    }

    /// The same without the wait.
    pub(crate) fn attend(&mut self) -> Result<()> {
        interrupt::check()?;
        // First, because the model's death may take the machines with it.
        self.model.check()?;
        if let Some(host) = &mut self.host {
            self.script_status = host.poll()?;
        }
        self.serve_requests()?;
        for (number, appliance) in self.appliances.iter_mut().enumerate() {
            appliance.poll(|line| (self.echo)(number, line))?;
        }
        Ok(())
    }

    fn serve_requests(&mut self) -> Result<()> {
        for request in fs::read_dir(self.rack.exchange(REQUESTS))? {
            let path = request?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let unknown = || format!("the Linux host made an unknown request, {name:?}");
            let mut words = name.split('.');
            let verb = words.next();
            let number = words.next().and_then(|number| number.parse::<usize>().ok());
            let appliance = number.and_then(|number| self.appliances.get_mut(number));
            match (verb, appliance.with_context(unknown)?) {
                (Some("cut"), appliance) => appliance.cut_power(),
                (Some("start"), appliance) => appliance.power_on(&self.rack)?,
                _ => bail!(unknown()),
            }
            fs::remove_file(path)?;
        }
        Ok(())
    }
}
