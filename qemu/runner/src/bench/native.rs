//! The native initiator in the host's place, on a model in the runner's own process.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use erdma_model::{Fabric, Function};
use initiator::{Controller, ControllerOptions, Host, Psk, Queue, Request};
use nvmf::Transport;
use nvmf::auth::{Identity, Key, KeyKind};
use nvmf::wire::{Command, codes::identify};

use super::stand::{ADDRESS, NQN, TCP_ADDRESS, TLS_HOST, TLS_KEY};
use crate::lab::{Card, Lab, State};
use crate::plan::{Model, Plan, Station};

/// The deepest queue that nvmet grants by default.
pub(super) const QUEUE_ENTRIES: u16 = 128;
pub(crate) const BOOT_PATIENCE: Duration = Duration::from_secs(300);
const HOST_MEMORY: usize = 128 << 20;
/// How often the console is read during a boot, which bounds the error in its time.
const BOOT_POLL: Duration = Duration::from_millis(2);
/// The host's clock stands still during a boot, and while replies flow. Were it to catch up afterwards, the
/// next connection would time out at once.
const LONGEST_TICK: Duration = Duration::from_millis(10);

/// Where Identify Controller has IOCCSZ, the size of a capsule in units of 16 bytes.
const CAPSULE_SIZE_AT: usize = 1792;
const CAPSULE_UNIT: usize = 16;

/// An appliance that has booted, and a host that can reach it.
pub(crate) struct Session<'a, 'plan> {
    pub(crate) lab: &'a mut Lab<'plan>,
    pub(super) powered_on: Instant,
    pub(crate) host: Host<Function, Card>,
    pub(crate) fabric: Fabric,
    /// Of the frames for the host.
    pub(super) loss_percent: Arc<AtomicU8>,
}

/// A controller with one I/O queue.
pub(super) struct Link {
    controller: Controller<Function, Card>,
    /// When the target accepted the admin queue's Connect.
    pub(super) accepted: Instant,
    /// The largest write that may travel with its command.
    pub(super) in_capsule: usize,
}

impl Link {
    pub(super) fn queue(&mut self) -> &mut Queue<Function, Card> {
        &mut self.controller.io[0]
    }
}

impl Session<'_, '_> {
    /// Boots the plan's appliance within `patience`, and lets `work` use it.
    pub(crate) fn run<T>(
        mut plan: Plan,
        patience: Duration,
        work: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let fabric = Fabric::new();
        fabric.configure(|settings| settings.remote_fault_is_violation = true);
        plan.model = Model::Fabric(fabric.clone());
        Lab::run(&plan, &|_, _| {}, |lab| {
            let mut card = lab.plug_in()?;
            let config = plan.appliances[0].config();
            card.mtu = config.and_then(|it| it.network.mtu).unwrap_or(card.mtu);
            let loss_percent = card.loss_percent.clone();
            let host = open_host(fabric.clone(), card)?;
            let powered_on = boot(lab, patience)?;
            work(&mut Session {
                lab,
                powered_on,
                host,
                fabric,
                loss_percent,
            })
        })
    }

    /// Connects as the host called `name`.
    pub(super) fn connect_over(&self, transport: Transport, name: &str) -> Result<Link> {
        let mut options = options(transport);
        options.host = format!("{NQN}-{name}");
        self.connect_with(options)
    }

    /// The same over RDMA.
    pub(super) fn connect(&self, name: &str) -> Result<Link> {
        self.connect_over(Transport::Rdma, name)
    }

    pub(super) fn connect_over_tcp(&self, has_tls: bool) -> Result<Link> {
        let mut options = options(Transport::Tcp);
        (options.host, options.psk) = (TLS_HOST.into(), has_tls.then(psk).transpose()?);
        self.connect_with(options)
    }

    fn connect_with(&self, mut options: ControllerOptions) -> Result<Link> {
        options.io_entries = QUEUE_ENTRIES;
        let mut controller = Controller::connect_admin(&self.host, options)?;
        let accepted = Instant::now();
        controller.enable()?;
        let identity = (controller.admin).run(Request::identify(identify::CONTROLLER, 0))?;
        controller.connect_io_queues()?;
        let units = identity.data[CAPSULE_SIZE_AT..].first_chunk();
        let units = u32::from_le_bytes(*units.context("Identify's data is short")?);
        Ok(Link {
            controller,
            accepted,
            in_capsule: (units as usize * CAPSULE_UNIT).saturating_sub(Command::SIZE),
        })
    }

    /// The appliance's QEMU.
    pub(super) fn process_id(&self) -> Result<u32> {
        (self.lab.process_ids().next()).context("the appliance has no power")
    }
}

/// TCP has no digests, as Linux connects unless told otherwise.
fn options(transport: Transport) -> ControllerOptions {
    let (address, tcp) = match transport {
        Transport::Rdma => (ADDRESS, None),
        Transport::Tcp => (TCP_ADDRESS, Some(nvmf::tcp::Settings::default())),
    };
    let mut options = ControllerOptions::new(address, NQN);
    options.tcp = tcp;
    options
}

/// In the old form, which Debian's nvme-cli gives nvmet.
fn psk() -> Result<Psk> {
    let identity = format!("NVMe0R01 {TLS_HOST} {NQN}");
    let key = Key::parse(TLS_KEY, KeyKind::Tls)
        .ok()
        .zip(Identity::parse(identity.as_bytes()));
    let (key, _) = key
        .and_then(|(key, it)| it.tls_keys(&key).last())
        .context("the TLS key is malformed")?;
    Ok(Psk { identity, key })
}

fn open_host(fabric: Fabric, card: Card) -> Result<Host<Function, Card>> {
    let station = Station::HOST;
    let function = fabric.add_function(station.mac, HOST_MEMORY);
    let host = Host::open(function, card, station.ip, station.prefix_len)?;
    let last_step = Cell::new(Instant::now());
    // The fabric's clock moves only when told to, and TCP's timers run on it.
    host.while_waiting(move || {
        let passed = last_step.replace(Instant::now()).elapsed();
        fabric.advance(passed.min(LONGEST_TICK));
        thread::yield_now();
    });
    Ok(host)
}

/// Gives the moment at which QEMU started.
fn boot(lab: &mut Lab, patience: Duration) -> Result<Instant> {
    lab.power_on_appliances()?;
    let Some(State::Booting(powered_on)) = lab.states().next() else {
        bail!("the appliance did not start");
    };
    while lab.states().any(|state| state != State::Running) {
        ensure!(
            powered_on.elapsed() < patience,
            "the appliance did not finish booting"
        );
        thread::sleep(BOOT_POLL);
        lab.attend()?;
    }
    Ok(powered_on)
}
