//! The appliance of one run: a machine and a configuration of any shape, and its cores' turns.

use std::time::Duration;

use erdma_model::{Fabric, Function, Objects};
use fastrand::Rng;

use kernel::store::Boot;
use kernel::{Card as _, Control, Hardware, State};

use crate::ailments::Ailments;
use crate::drive::{DISK_BLOCKS, DISKS, Defect, Disk, Drive};
use crate::harness::{Card, Namespace, Steering, Worker, hardware, mac};
use crate::memory::machine;
use crate::queue::Queue;
use crate::reference::{BLOCKS, Volume};
use crate::scene::{Checked, Promise, Scene, tell};
use crate::shape::Shape;
use crate::store::Store;

const MEMORY: usize = 48 << 20;
/// No core is held up for longer.
pub const LONGEST_CORE_DELAY: Duration = Duration::from_millis(1);

struct Cores {
    control: Control<Function, Card, Queue>,
    workers: Vec<Worker<Queue>>,
    booted_as: Shape,
    /// With when the change began.
    changing_to: Option<(Shape, Duration)>,
    adapter_resets: u64,
}

pub struct Appliance {
    pub adapter: Function,
    pub drives: [Drive; 2],
    pub store: Store,
    pub ailments: Ailments,
    /// For each core, when it next gets a turn.
    pub awake_at: Vec<Duration>,
    card: Card,
    shape: Shape,
    cores: Option<Cores>,
    /// The adapter's objects and the frames of the appliance without hosts.
    when_idle: (Objects, usize),
}

impl Appliance {
    /// An appliance that is switched off, and the reference for its namespaces.
    pub fn new(fabric: &Fabric, defect: Option<Defect>, rng: &mut Rng) -> (Self, Vec<Volume>) {
        let adapter = machine(fabric, 10, MEMORY);
        let drives = ["A", "B"].map(|serial| Drive::new(serial, &adapter, defect, rng));
        let block = [512, 512, 4096][rng.usize(..3)];
        let ram = Namespace::new(1, block, BLOCKS * block as u64);
        let mut volumes = vec![Volume::new(ram, None, false)];
        for drive in &drives {
            let block = 1 << drive.state().geometry.block_shift;
            for id in DISKS {
                let number = volumes.len() as u32 + 1;
                let namespace = Namespace::new(number, block, DISK_BLOCKS * block as u64);
                let drive = drive.clone();
                volumes.push(Volume::new(namespace, Some(Disk { drive, id }), id == 2));
            }
        }
        let shape = Shape::of(&volumes, rng);
        // A command can overtake one that waits for a limit only on another core.
        let cores = [1, 1, 2, 2, 3, 3, 3, 4][rng.usize(4 * usize::from(shape.is_throttled)..8)];
        let appliance = Self {
            adapter,
            drives,
            store: Store::new(fabric),
            ailments: Ailments::default(),
            awake_at: vec![Duration::ZERO; cores],
            card: Card::new(fabric.port(mac(10))),
            shape,
            cores: None,
            when_idle: Default::default(),
        };
        (appliance, volumes)
    }

    pub fn boot(&mut self, scene: &mut Scene) -> Checked {
        let cores = self.awake_at.len();
        let attach = |drive: &Drive| drive.attach(kernel::polling_cores(cores));
        let drives = self.drives.iter().map(attach).collect();
        self.card.set_link(true);
        let hardware = Hardware {
            cores,
            boot_id: scene.rng.u128(..),
            ..hardware(&self.adapter, MEMORY, self.card.clone(), drives)
        };
        let volumes = &mut scene.reference.volumes;
        for (volume, &write_back) in volumes.iter_mut().zip(&self.shape.write_back) {
            volume.write_back = write_back;
            volume.end_change(scene.now);
        }
        let file = self.shape.file(volumes);
        let mut boot = Boot::choose(file.as_bytes(), None).unwrap();
        let store = self.store.open(&mut boot);
        let (mut control, workers) = Control::start(&boot.config, hardware)
            .map_err(|error| Promise::NoCrash.broken(error))?;
        control.use_store(store);
        let steering =
            [None, Some(Steering::Following), Some(Steering::Hashing)][scene.rng.usize(..3)];
        let workers = Worker::all(workers, &mut control, (&self.card, steering));
        self.cores = Some(Cores {
            control,
            workers,
            booted_as: self.shape.clone(),
            changing_to: None,
            adapter_resets: 0,
        });
        self.when_idle = self.holdings();
        Ok(())
    }

    pub fn is_throttled(&self) -> bool {
        self.shape.is_throttled
    }

    pub fn is_on(&self) -> bool {
        self.cores.is_some()
    }

    /// Starts a live change, unless one is under way. Without `alters`, it undoes all since the boot.
    pub fn begin_change(&mut self, alters: bool, scene: &mut Scene) -> Checked<bool> {
        let Some(cores) = self.cores.as_mut().filter(|it| it.changing_to.is_none()) else {
            return Ok(false);
        };
        let shape = match alters {
            true => self.shape.changed(&mut scene.rng),
            false if self.shape == cores.booted_as => return Ok(false),
            false => cores.booted_as.clone(),
        };
        tell!(scene.now, "the configuration becomes {shape:?}");
        let volumes = &mut scene.reference.volumes;
        let begun = cores.control.begin_change(shape.config(volumes), true);
        begun.map_err(|refusal| Promise::NoDisturbance.broken(refusal))?;
        for (volume, write_back) in volumes.iter_mut().zip(&shape.write_back) {
            if volume.write_back && !write_back {
                volume.uncached_at = Some(Duration::MAX);
            }
            volume.write_back |= write_back;
        }
        cores.changing_to = Some((shape, scene.now));
        Ok(true)
    }

    pub fn is_changing(&self) -> bool {
        self.cores
            .as_ref()
            .is_some_and(|it| it.changing_to.is_some())
    }

    /// Follows what the control loop has done by itself.
    fn observe(&mut self, scene: &mut Scene) -> Checked {
        let Some(cores) = &mut self.cores else {
            return Ok(());
        };
        if let State::Failed(error) = cores.control.state() {
            return Err(Promise::NoHang.broken(format_args!("the appliance gave up: {error}")));
        }
        if cores.adapter_resets != cores.control.adapter_resets() {
            cores.adapter_resets += 1;
            self.ailments.was_reset(&self.adapter, scene)?;
        }
        let Some(outcome) = cores.control.change_outcome() else {
            return Ok(());
        };
        let (shape, began) = cores.changing_to.take().unwrap();
        let volumes = &mut scene.reference.volumes;
        let may_fail_flush =
            |it: &Volume| it.uncached_at >= Some(began) && it.may_fail_flush(None, began);
        match outcome {
            Ok(()) => self.shape = shape,
            Err(_) if self.ailments.out_of_memory_at >= Some(began) => {}
            Err(_) if volumes.iter().any(may_fail_flush) => {}
            Err(refusal) => return Err(Promise::NoDisturbance.broken(refusal)),
        }
        for (volume, &on) in volumes.iter_mut().zip(&self.shape.write_back) {
            volume.end_change(scene.now);
            volume.set_write_back(on, &mut scene.tally)?;
        }
        Ok(())
    }

    pub fn cut_power(&mut self) -> Checked {
        let was_idle = self.surplus().is_none();
        self.card.set_link(false);
        for drive in &self.drives {
            drive.state().cut_power();
        }
        self.clear_faults();
        // The adapter forgets all first, so that no destructor can tell a host anything.
        self.adapter.power_off();
        self.adapter.power_on();
        self.cores = None;
        // An appliance that is dropped at work must leak the buffers that devices may hold.
        if !was_idle {
            #[expect(unsafe_code, reason = "stands in for a boot")]
            // SAFETY: the appliance has gone, and its devices have lost their power.
            unsafe {
                self.adapter.release_all()
            };
        }
        match self.adapter.frames_in_use() {
            0 => Ok(()),
            frames => Err(Promise::NoLeak.broken(format_args!("{frames} frames have no owner"))),
        }
    }

    pub fn clear_faults(&mut self) {
        self.ailments.disarm(&self.adapter);
        self.store.cut_in = None;
    }

    /// Gives the cores their turns, from any one on. While there is work, some miss theirs.
    pub fn turn(&mut self, scene: &mut Scene, all_run: bool) -> Checked {
        let Some(Cores {
            control, workers, ..
        }) = &mut self.cores
        else {
            return Ok(());
        };
        let (count, commands) = (self.awake_at.len(), self.adapter.counters().commands);
        let first = scene.rng.usize(..count);
        for core in (first..count).chain(0..first) {
            if scene.now < self.awake_at[core] || !all_run && scene.one_in(4) {
                continue;
            }
            // A core counts some kinds of waiting as work, so its word on that is not taken.
            let worker = core.checked_sub(1).map(|it| &mut workers[it]);
            scene.active |=
                (worker.as_deref()).map_or(self.card.frame_waiting(), Worker::frame_waiting);
            match worker {
                None => control.step(scene.now),
                Some(worker) => worker.step(scene.now),
            };
            // The clock stops again, if the core has set it going by blocking.
            self.adapter.fabric().advance(Duration::ZERO);
        }
        // Each step of a restart takes a turn, as does each of a connection in RoCEv2 mode.
        let steps_matter = scene.is_roce || self.ailments.may_be_restarting(scene.now);
        scene.active |= steps_matter && self.adapter.counters().commands != commands;
        self.ailments.observe(&self.adapter, scene)?;
        self.observe(scene)
    }

    /// Whether a driver is bringing its drive back.
    pub fn is_recovering(&self) -> bool {
        let is_out = |drive: &Drive| (drive.state().front.as_ref()).is_some_and(|it| !it.serves());
        self.drives.iter().any(is_out)
    }

    fn holdings(&self) -> (Objects, usize) {
        (self.adapter.objects(), self.adapter.frames_in_use())
    }

    /// What it holds beyond what it held when it had booted, if anything.
    pub fn surplus(&self) -> Option<String> {
        let control = &self.cores.as_ref()?.control;
        if self.is_changing() {
            return Some("a live change has not ended".into());
        }
        let now = (self.holdings(), control.io_queues().sum::<usize>());
        let before = (self.when_idle, 0);
        (now != before).then(|| format!("objects, frames and queues are {now:?}, not {before:?}"))
    }
}
