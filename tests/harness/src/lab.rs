//! An appliance and its hosts on one fabric.

use std::cell::{RefCell, RefMut};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::rc::Rc;
use std::time::Duration;

use erdma_model::{Fabric, Function, Objects, Port, Steering};
use fastrand::Rng;
use initiator::{ControllerOptions, QueueOptions};
use kernel::store::Boot;
use kernel::{Control, Hardware, StartError};

use super::drive::{SimulatedDrive, SimulatedQueue};
use super::machine::{Card, Worker, hardware, mac};
use super::tcp::Stack;
use super::{Ask, STANDARD, SUBSYSTEM, console, identify_controller, seconds};

pub const TARGET: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 10), 4420);
pub const TCP_TARGET: SocketAddrV4 = SocketAddrV4::new(*TARGET.ip(), 4421);
/// The configuration for both of those.
pub const BOTH_PORTS: &str = "[[port]]\n[[port]]\ntransport = 'tcp'\nservice = 4421\n";

/// How far the clock moves in a turn while a host waits, and while the test lets time pass.
const TURN: Duration = Duration::from_micros(100);
const IDLE_TURN: Duration = Duration::from_millis(5);
const HOST_MEMORY: usize = 512 << 20;

pub type Host = initiator::Host<Function, Port>;
pub type Queue = initiator::Queue<Function, Port>;
pub type Controller = initiator::Controller<Function, Port>;

/// What a lab is built from.
#[derive(Clone)]
pub struct Setup {
    /// The configuration, after the address.
    pub config: String,
    pub address: &'static str,
    pub cores: usize,
    pub memory: usize,
    pub drives: Vec<SimulatedDrive>,
    /// The state drive, unless the configuration names one of `drives`. No host or status sees it.
    pub store: Option<SimulatedDrive>,
    pub has_adapter: bool,
    pub is_roce: bool,
    /// What is done to the adapter before the boot.
    pub prepare: fn(&Function),
    pub link_is_up: bool,
    /// A console prints what every lab of the process logs.
    pub has_console: bool,
    /// `None` for a card with one queue.
    pub steering: Option<Steering>,
    /// The number in the MAC address of a second card.
    pub other_card: Option<u8>,
    /// Picks the order in which cores and the adapter take their turns.
    pub seed: u64,
}

impl Setup {
    pub fn new(config: &str) -> Self {
        Self {
            config: config.into(),
            address: "192.0.2.10/24",
            cores: 3,
            memory: 256 << 20,
            drives: vec![SimulatedDrive::full(), SimulatedDrive::basic()],
            store: Some(SimulatedDrive::store()),
            has_adapter: true,
            is_roce: false,
            prepare: |_| {},
            link_is_up: true,
            has_console: true,
            steering: Some(Steering::Following),
            other_card: None,
            seed: std::env::var("POLLUX_SEED").map_or(1, |seed| seed.parse().unwrap()),
        }
    }

    /// The standard subsystem on `cores`, and `more` configuration.
    pub fn standard(cores: usize, more: &str) -> Self {
        Self {
            cores,
            ..Self::new(&format!("{STANDARD}{more}"))
        }
    }

    pub fn start(self) -> Lab {
        self.try_start().unwrap()
    }

    pub fn try_start(self) -> Result<Lab, StartError> {
        if self.has_console {
            console::attach();
        }
        let fabric = Fabric::new();
        fabric.configure(|settings| {
            settings.roce = self.is_roce;
            settings.defer_work_requests = true;
            settings.cq_must_hold_a_flush = true;
        });
        let adapter = fabric.add_function(mac(10), self.memory);
        (self.prepare)(&adapter);
        let card = Card::new(fabric.port(mac(10)));
        card.set_link(self.link_is_up);
        let config = format!("network.address = {:?}\n{}", self.address, self.config);
        let polling_cores = kernel::polling_cores(self.cores);
        let drives = self.drives.iter().chain(&self.store);
        let mut drives: Vec<_> = drives.map(|drive| drive.attach(polling_cores)).collect();
        let mut boot = Boot::choose(config.as_bytes(), None).unwrap();
        if let Some(store) = &self.store {
            boot.default_to_state_drive(store.serial);
        }
        let store = boot.open_store(&adapter, &mut drives);
        drives.truncate(self.drives.len());
        let hardware = Hardware {
            has_adapter: self.has_adapter,
            other_cards: Vec::from_iter(self.other_card.map(|it| Card::new(fabric.port(mac(it))))),
            cores: self.cores,
            boot_id: Rng::with_seed(self.seed).u128(..),
            ..hardware(&adapter, self.memory, card.clone(), drives)
        };
        let (mut control, workers) = Control::start(&boot.config, hardware)?;
        control.use_store(store);
        let workers = Worker::all(workers, &mut control, (&card, self.steering));
        let rng = Rng::with_seed(self.seed);
        let appliance = Rc::new(RefCell::new(Appliance {
            control,
            workers,
            fabric: fabric.clone(),
            rng,
            stalled: None,
            is_control_stalled: false,
        }));
        let hosts = RefCell::default();
        let lab = Lab {
            setup: self,
            fabric,
            adapter,
            card,
            appliance,
            hosts,
            stacks: RefCell::default(),
        };
        lab.add_host(1);
        Ok(lab)
    }
}

struct Appliance {
    control: Control<Function, Card, SimulatedQueue>,
    workers: Vec<Worker<SimulatedQueue>>,
    fabric: Fabric,
    rng: Rng,
    /// The polling core that takes no turns.
    stalled: Option<usize>,
    is_control_stalled: bool,
}

impl Appliance {
    /// Each core and the adapter get a random share of the turn, so that races show.
    fn turn(&mut self, length: Duration) {
        self.fabric.advance(length);
        let now = self.fabric.time();
        if self.rng.u8(..4) != 0 && !self.is_control_stalled {
            self.control.step(now);
        }
        for (index, worker) in self.workers.iter_mut().enumerate() {
            if self.rng.u8(..4) != 0 && self.stalled != Some(index) {
                worker.step(now);
            }
        }
        for _ in 0..self.rng.u8(..32) {
            if !self.fabric.step() {
                break;
            }
        }
    }
}

/// One of the lab's hosts, with its hardware.
struct Station {
    host: Host,
    adapter: Function,
    port: Port,
}

/// Dropping it fails the test if any driver has broken one of the model's rules.
pub struct Lab {
    pub setup: Setup,
    pub fabric: Fabric,
    /// The appliance's adapter and memory.
    pub adapter: Function,
    card: Card,
    appliance: Rc<RefCell<Appliance>>,
    hosts: RefCell<Vec<Station>>,
    stacks: RefCell<Vec<Rc<RefCell<Stack>>>>,
}

impl Lab {
    pub fn standard() -> Self {
        Setup::new(STANDARD).start()
    }

    pub fn full_drive(&self) -> &SimulatedDrive {
        &self.setup.drives[0]
    }

    pub fn basic_drive(&self) -> &SimulatedDrive {
        &self.setup.drives[1]
    }

    pub fn store(&self) -> &SimulatedDrive {
        self.setup.store.as_ref().expect("the lab has a store")
    }

    pub fn control(&self) -> RefMut<'_, Control<Function, Card, SimulatedQueue>> {
        RefMut::map(self.appliance.borrow_mut(), |appliance| {
            &mut appliance.control
        })
    }

    /// The first host.
    pub fn host(&self) -> Host {
        self.hosts.borrow()[0].host.clone()
    }

    pub fn host_adapter(&self) -> Function {
        self.hosts.borrow()[0].adapter.clone()
    }

    /// Boots a host at 192.0.2.`number`.
    pub fn add_host(&self, number: u8) -> Host {
        let adapter = self.fabric.add_function(mac(number), HOST_MEMORY);
        let port = self.fabric.port(mac(number));
        let host = Host::open(
            adapter.clone(),
            port.clone(),
            [192, 0, 2, number].into(),
            24,
        )
        .unwrap();
        let appliance = self.appliance.clone();
        host.while_waiting(move || appliance.borrow_mut().turn(TURN));
        self.hosts.borrow_mut().push(Station {
            host: host.clone(),
            adapter,
            port,
        });
        host
    }

    /// Cuts the only host's power, and boots it again with the same addresses.
    pub fn restart_host(&self, lost: Controller) {
        let Station {
            host,
            adapter,
            port,
        } = self.hosts.borrow_mut().remove(0);
        port.set_link(false);
        adapter.power_off();
        // A power cut runs no destructors.
        std::mem::forget((lost, host));
        self.add_host(1);
    }

    /// Cuts the appliance's power, and boots another on the same drives.
    pub fn power_cycle(self) -> Self {
        (self.setup.drives.iter().chain(&self.setup.store)).for_each(SimulatedDrive::lose_cache);
        Setup {
            seed: self.setup.seed + 1,
            ..self.setup.clone()
        }
        .start()
    }

    /// From now on the appliance gets one frame in a turn, as from a link that is slower than it.
    pub fn trickle(&self) {
        self.card.trickle();
    }

    /// From now on, loses the frames from the appliance that `is_lost` picks.
    pub fn lose(&self, is_lost: impl FnMut(&[u8]) -> bool + 'static) {
        self.card.lose(is_lost);
    }

    /// Keeps one polling core from running, as a hypervisor may, or lets all run again.
    pub fn stall_core(&self, index: Option<usize>) {
        self.appliance.borrow_mut().stalled = index;
    }

    pub fn plug_in(&self) {
        self.card.set_link(true);
    }

    pub fn options(&self) -> ControllerOptions {
        ControllerOptions::new(TARGET, SUBSYSTEM)
    }

    pub fn options_over_tcp(&self, settings: nvmf::tcp::Settings) -> ControllerOptions {
        let mut options = ControllerOptions::new(TCP_TARGET, SUBSYSTEM);
        options.tcp = Some(settings);
        options
    }

    /// Connects from the first host, with one I/O queue.
    pub fn connect(&self) -> Controller {
        self.connect_queues(1, 32)
    }

    pub fn connect_queues(&self, count: u16, entries: u16) -> Controller {
        let mut options = self.options();
        (options.io_queues, options.io_entries) = (count, entries);
        self.connect_with(options)
    }

    pub fn connect_with(&self, options: ControllerOptions) -> Controller {
        Self::connect_from(&self.host(), options)
    }

    /// Identifies the controller before it asks for queues, as Linux does.
    pub fn connect_from(host: &Host, options: ControllerOptions) -> Controller {
        let mut controller = Controller::connect_admin(host, options).unwrap();
        controller.enable().unwrap();
        controller.admin.ok(identify_controller());
        controller.connect_io_queues().unwrap();
        controller
    }

    /// Opens a connection that has not seen Connect.
    pub fn open(&self, queue_id: u16, entries: u16, controller_id: u16) -> Queue {
        Queue::open(
            &self.host(),
            TARGET,
            &QueueOptions::new(queue_id, entries, controller_id),
        )
        .unwrap()
    }

    fn turn(&self, length: Duration) {
        self.appliance.borrow_mut().turn(length);
        self.hosts
            .borrow()
            .iter()
            .for_each(|station| station.host.step());
        for stack in self.stacks.borrow().iter() {
            stack.borrow_mut().poll(self.fabric.time());
        }
    }

    pub(super) fn add_stack(&self, stack: &Rc<RefCell<Stack>>) {
        self.stacks.borrow_mut().push(stack.clone());
    }

    /// The control core takes no more turns.
    pub fn stall_control(&self) {
        self.appliance.borrow_mut().is_control_stalled = true;
    }

    /// Gives each of the appliance's cores one turn, and nothing else any.
    pub fn step_cores(&self) {
        let (appliance, now) = (&mut *self.appliance.borrow_mut(), self.fabric.time());
        appliance.control.step(now);
        (appliance.workers.iter_mut()).for_each(|worker| _ = worker.step(now));
    }

    pub fn turns(&self, count: usize) {
        (0..count).for_each(|_| self.turn(TURN));
    }

    pub fn pass(&self, time: Duration) {
        let end = self.fabric.time() + time;
        while self.fabric.time() < end {
            self.turn(IDLE_TURN);
        }
    }

    #[track_caller]
    pub fn until(&self, mut condition: impl FnMut() -> bool) {
        let deadline = self.fabric.time() + seconds(30);
        while !condition() {
            assert!(
                self.fabric.time() < deadline,
                "the condition never came to hold"
            );
            self.turn(TURN);
        }
    }

    /// The appliance's adapter objects and frames.
    pub fn holdings(&self) -> (Objects, usize) {
        (self.adapter.objects(), self.adapter.frames_in_use())
    }

    /// Waits until the appliance holds just what it held before.
    #[track_caller]
    pub fn assert_returns_to(&self, before: (Objects, usize)) {
        let deadline = self.fabric.time() + seconds(120);
        while self.holdings() != before && self.fabric.time() < deadline {
            self.turn(IDLE_TURN);
        }
        assert_eq!(self.holdings(), before);
        assert_eq!(self.control().io_queues().sum::<usize>(), 0);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.fabric.assert_clean();
        }
    }
}
