//! The running lab: machines on one link, watched by one polling loop.

mod accelerator;
mod appliance;
mod bay;
mod card;
mod console;
mod faults;
mod forward;
mod host;
mod linux;
mod loader;
mod machine;
mod nic;
mod nvmet;
mod qemu;
mod rack;
mod requests;
mod spdk;
mod switch;
mod terminal;
mod tsc;

use std::net::{SocketAddr, SocketAddrV4};

use anyhow::{Context, Result};

use self::appliance::Appliance;
pub(crate) use self::appliance::State;
pub(crate) use self::card::Card;
use self::forward::Forwarder;
use self::host::Host;
pub(crate) use self::qemu::{add_drive, program as qemu_program};
use self::rack::{Model, Rack};
use crate::interrupt;
use crate::plan::{Plan, Station};
use crate::shell::quote;

/// Takes each line of each appliance's console, with the appliance's number.
pub(crate) type Echo<'a> = &'a dyn Fn(usize, &str);

/// Dropping it ends every process, in the order of the fields.
pub(crate) struct Lab<'a> {
    host: Option<Host>,
    appliances: Vec<Appliance<'a>>,
    model: Model,
    rack: Rack,
    plan: &'a Plan,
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
        let rack = Rack::new(plan)?;
        linux::prepare(&rack)?;
        requests::prepare(&rack)?;

        let model = Model::start(&rack, plan)?;
        let share = plan.host.as_ref().and_then(|host| host.share.as_deref());
        let appliances = (plan.appliances.iter().enumerate())
            .map(|(number, appliance)| Appliance::new(&rack, number, appliance, share))
            .collect::<Result<_>>()?;
        let host = (plan.host.is_some().then(|| Host::boot(&rack, plan, 1))).transpose()?;
        Ok(Self {
            host,
            appliances,
            model,
            rack,
            plan,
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
        Card::plug_in(&self.rack.switch_socket(), None).context("cannot join the switch")
    }

    /// Forwards a port on the workstation's loopback address to each of an appliance's TCP
    /// `services`, and gives those ports in the same order.
    pub(crate) fn forward(&self, number: usize, services: &[u16]) -> Result<Vec<SocketAddr>> {
        let station = self.plan.forwarder(number);
        let station = station.context("its subnet has no address to spare")?;
        let forwarder = Forwarder::join(&self.rack.switch_socket(), station)?;
        let ip = self.plan.appliances[number].station.ip;
        let forward = |&service| Ok(forwarder.forward(SocketAddrV4::new(ip, service))?);
        services.iter().map(forward).collect()
    }

    /// The QEMU arguments, for a shell, that put a VM in the place of the Linux host.
    pub(crate) fn attachment(&self, memory: u64) -> Vec<String> {
        let arguments =
            qemu::attachment(&self.rack, &Station::HOST, qemu::Link::VIRTIO, memory, true);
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
            appliance.poll(&self.rack, |line| (self.echo)(number, line))?;
        }
        Ok(())
    }
}
