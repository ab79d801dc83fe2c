//! An appliance, a drive and a host in one thread.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use drive_model::{NvmeModel, Spec};
use drivers::nvme::{self, NvmeQueue};
use erdma::PAGE_SIZE;
use erdma_model::{Fabric, Function, Port, Steering};
use initiator::{ControllerOptions, Host, Request};
use kernel::config::{Config, Transport};
use kernel::{CardQueue, Control, Hardware, PollGroup};
use labels::testing::{Image, group, volume};

use crate::account::{self, charged};
use crate::hardware::{Card, Exempt, SharedFrames};
use crate::lines::{self, Writers};

pub(crate) const SUBSYSTEM: &str = "nqn.2026-12.example.pollux:meter";
pub(crate) const DRIVE: &str = "METER";
const TARGET: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 10), 4420);
const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PREFIX_LENGTH: u8 = 24;
const MEMORY: usize = 1 << 30;
const DRIVE_BYTES: u64 = 8 << 30;
const QUEUE_DEPTH: u16 = 128;
const IDENTIFY_CONTROLLER: u8 = 1;
/// How far the clock moves in a turn. It is long, so that a short run pays for the timers too.
const TURN: Duration = Duration::from_micros(500);

pub(crate) type Controller = initiator::Controller<Function, Port>;
pub(crate) type Queue = initiator::Queue<Function, Port>;
type DriveQueue = NvmeQueue<Exempt<NvmeModel>>;

struct Appliance {
    control: Control<Exempt<Function>, Card, DriveQueue>,
    /// Each is boxed to have cache lines of its own, as it has on its core's stack.
    workers: Vec<Box<PollGroup<Exempt<Function>, DriveQueue>>>,
    /// One for each of those, over TCP.
    card_queues: Vec<CardQueue<Card>>,
    /// Whether the control core is charged: when it serves I/O, or its blocks are tracked.
    charges_control: bool,
    charges_workers: bool,
    writers: Option<Writers>,
    fabric: Fabric,
    drive: NvmeModel,
}

impl Appliance {
    /// The devices do all that they have been given, then each core takes one turn.
    fn turn(&mut self) {
        self.fabric.advance(TURN);
        self.fabric.run();
        let held = self.drive.controller().held().len();
        (0..held).for_each(|_| self.drive.controller().finish(0));
        let now = self.fabric.time();
        let mut on_core = |core, step: &mut dyn FnMut() -> bool| match &mut self.writers {
            Some(writers) => writers.watch(core, || _ = step()),
            None => _ = step(),
        };
        if self.charges_control {
            on_core(0, &mut || charged(|| self.control.step(now)));
        } else {
            self.control.step(now);
        }
        let mut queues = self.card_queues.iter_mut();
        for (core, worker) in (1..).zip(&mut self.workers) {
            match (queues.next(), self.charges_workers) {
                (None, _) => on_core(core, &mut || charged(|| worker.step(now))),
                (Some(card), true) => _ = charged(|| worker.step_with(now, card)),
                (Some(card), false) => _ = worker.step_with(now, card),
            }
        }
        self.fabric.run();
    }
}

/// Running totals of what the appliance has asked of its devices and its allocators.
pub(crate) struct Counts {
    pub doorbells: u64,
    pub wqes: u64,
    pub register_reads: u64,
    pub interrupts: u64,
    pub allocations: u64,
}

pub(crate) struct Rig {
    appliance: Rc<RefCell<Appliance>>,
    adapter: Function,
    host: Host<Function, Port>,
}

fn mac(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x52, 0x54, a, b, c, d]
}

/// The group `vg0`, with linear volumes of 4 MiB from `v1` on.
fn write_group(drive: &NvmeModel, volumes: usize) {
    let volumes = (1..=volumes as u32).map(|it| volume(&format!("v{it}"), &[(4, &[(0, 4 * it)])]));
    let text = group(1, 1, &Vec::from_iter(volumes)).replace("pe_count = 60", "pe_count = 8000");
    let mut image = Image::new(0, DRIVE_BYTES, 9);
    image.write_physical_volume(0, text.as_bytes(), 512);
    for (block, bytes) in image.written {
        drive.controller().preload(1, block, &bytes);
    }
}

impl Rig {
    /// `config` is the configuration file, less the address.
    pub fn start(config: &str, cores: usize, volumes: usize) -> Result<Self> {
        let config = format!(
            "network.address = '{}/{PREFIX_LENGTH}'\n{config}",
            TARGET.ip()
        );
        let config = Config::parse(config.as_bytes()).map_err(|error| anyhow!("{error}"))?;
        let fabric = Fabric::new();
        fabric.configure(|settings| settings.defer_work_requests = true);
        let adapter = fabric.add_function(mac(*TARGET.ip()), MEMORY);
        let mut spec = Spec {
            serial: DRIVE,
            ..Spec::default()
        };
        spec.namespaces[0].blocks = DRIVE_BYTES >> 9;
        let drive = NvmeModel::new(spec, Arc::new(SharedFrames(adapter.clone())));
        if volumes > 0 {
            write_group(&drive, volumes);
        }
        let queues = |_: &str| kernel::polling_cores(cores);
        let port = fabric.port(adapter.mac());
        let hardware = Hardware {
            adapter: Exempt(adapter.clone()),
            has_adapter: true,
            card: Card(port.clone()),
            other_cards: Vec::new(),
            drives: vec![nvme::bring_up(Exempt(drive.clone()), "00:04.0", queues)?],
            cores,
            free_memory: MEMORY as u64,
            boot_id: 1,
            random: |_| false,
        };
        let (mut control, workers) = charged(|| Control::start(&config, hardware))?;
        let has_tcp = config.ports.iter().any(|it| it.transport == Transport::Tcp);
        let ports = port.add_queues(if has_tcp { workers.len() } else { 0 }, Steering::Following);
        let card_queues = ports
            .into_iter()
            .map(|it| control.add_card_queue(Card(it)))
            .collect();
        drive.controller().hold = true;

        let host_adapter = fabric.add_function(mac(HOST), MEMORY);
        let host = Host::open(host_adapter, fabric.port(mac(HOST)), HOST, PREFIX_LENGTH)?;
        let appliance = Rc::new(RefCell::new(Appliance {
            control,
            charges_control: workers.is_empty() || lines::is_tracking(),
            workers: charged(|| workers.into_iter().map(Box::new).collect()),
            card_queues,
            charges_workers: true,
            writers: None,
            fabric,
            drive,
        }));
        let waited_for = appliance.clone();
        host.while_waiting(move || waited_for.borrow_mut().turn());
        Ok(Self {
            appliance,
            adapter,
            host,
        })
    }

    /// Connects a controller with `queues` I/O queues, in the order that Linux does.
    pub fn connect(&self, queues: u16, over_tcp: bool) -> Result<Controller> {
        let mut options = ControllerOptions::new(TARGET, SUBSYSTEM);
        (options.io_queues, options.io_entries) = (queues, QUEUE_DEPTH);
        options.tcp = over_tcp.then(Default::default);
        let mut controller = Controller::connect_admin(&self.host, options)?;
        controller.enable()?;
        (controller.admin).run(Request::identify(IDENTIFY_CONTROLLER, 0))?;
        controller.connect_io_queues()?;
        let granted = controller.io.len();
        ensure!(
            granted == usize::from(queues),
            "got {granted} of {queues} queues"
        );
        Ok(controller)
    }

    /// From now on, with a card that has a queue for each core.
    pub fn charge_only_control(&self) {
        let mut appliance = self.appliance.borrow_mut();
        (appliance.charges_control, appliance.charges_workers) = (true, false);
    }

    pub fn turn(&self) {
        self.appliance.borrow_mut().turn();
        self.host.step();
    }

    /// How many cache lines more than one core changes in the turns that `work` takes.
    pub fn shared_lines(&self, work: impl FnOnce() -> Result<()>) -> Result<usize> {
        self.appliance.borrow_mut().writers = Some(Writers::default());
        work()?;
        let writers = self.appliance.borrow_mut().writers.take();
        Ok(writers.unwrap_or_default().shared_lines())
    }

    pub fn counts(&self) -> Counts {
        let adapter = self.adapter.counters();
        let drive = self.appliance.borrow().drive.controller().counters;
        Counts {
            doorbells: adapter.doorbells + drive.doorbells,
            wqes: adapter.wqes,
            register_reads: adapter.register_reads + drive.register_reads,
            interrupts: adapter.interrupts,
            allocations: account::allocations() + self.adapter.allocations(),
        }
    }

    /// The bytes of frames and heap that the appliance holds.
    pub fn memory(&self) -> usize {
        self.adapter.frames_in_use() * PAGE_SIZE + account::heap_bytes()
    }

    /// How many more queues the busiest polling core has than the least busy.
    pub fn queue_spread(&self) -> usize {
        let loads: Vec<_> = self.appliance.borrow().control.io_queues().collect();
        loads.iter().max().unwrap_or(&0) - loads.iter().min().unwrap_or(&0)
    }

    /// Panics if a driver has broken one of the model's rules.
    pub fn assert_clean(&self) {
        self.adapter.fabric().assert_clean();
    }
}
