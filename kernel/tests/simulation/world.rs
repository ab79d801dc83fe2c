//! One run: a storm of faults, a calm in which every host must be served, and the hosts' leaving.

use std::time::Duration;

use erdma_model::Fabric;
use fastrand::Rng;

use crate::appliance::Appliance;
use crate::drive::{DISKS, Defect};
use crate::excuses::{EVERY_TRANSPORT, Excuses, Harm};
use crate::faults::FAULTS;
use crate::harness::seconds;
use crate::host::Host;
use crate::reference::{MOST_HOSTS, Reference};
use crate::scene::{Checked, Promise, Scene, tell};
use crate::tally::{Count, Tally};
use crate::workload::{Mix, Workload};

/// How far the clock moves in a turn. After some quiet turns it grows eightfold with each.
const BUSY_TURN: Duration = Duration::from_micros(10);
const QUIET_TURNS: u32 = 4;
const LONG_TURN: Duration = Duration::from_millis(10);
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// A driver ages its commands by this much in a turn at most.
const LONGEST_TIMED_TURN: Duration = Duration::from_millis(250);
/// Longer than any time-out of the appliance.
const PATIENCE: Duration = seconds(150);
const MOST_TURNS_TO_SETTLE: u32 = 50_000;
/// Whoever reads the clock this often in one turn is blocked, and each further look moves it.
const LOOKS_OF_A_WAIT: u64 = 2000;
const WAITING_TICK: Duration = Duration::from_millis(20);

pub struct World {
    pub scene: Scene,
    pub hosts: Vec<Host>,
    pub appliance: Appliance,
    pub mix: Mix,
    fabric: Fabric,
    boot_at: Duration,
    quiet_turns: u32,
}

impl World {
    pub fn new(seed: u64, defect: Option<Defect>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let fabric = Fabric::new();
        let is_roce = seed % 3 == 2;
        fabric.configure(|settings| {
            settings.roce = is_roce;
            settings.defer_work_requests = true;
            settings.cq_must_hold_a_flush = true;
            settings.remote_fault_is_violation = true;
            settings.quiet = true;
        });
        fabric.set_tick_after(LOOKS_OF_A_WAIT, WAITING_TICK);
        let (appliance, volumes) = Appliance::new(&fabric, defect, &mut rng);
        let mix = Mix::new(volumes.len(), &mut rng);
        let hosts = (0..rng.u64(2..=MOST_HOSTS)).map(|index| {
            let workload = Workload::new(index as usize, mix, volumes.len());
            Host::new(
                &fabric,
                index as u8 + 1,
                workload,
                1 + usize::from(rng.bool()),
            )
        });
        Self {
            hosts: hosts.collect(),
            scene: Scene {
                now: Duration::ZERO,
                rng,
                reference: Reference::new(volumes),
                tally: Tally::default(),
                is_roce,
                active: true,
                excuses: Excuses::default(),
                store_failed_at: None,
                last_power_cut: None,
            },
            appliance,
            mix,
            fabric,
            boot_at: Duration::ZERO,
            quiet_turns: 0,
        }
    }

    pub fn run(mut self) -> Checked<Tally> {
        self.storm()?;
        self.calm()?;
        self.leave()?;
        for drive in &self.appliance.drives {
            let state = drive.state();
            self.scene.tally[Count::Reordered] += state.reordered;
            self.scene.tally[Count::DriveReset] += state.resets;
        }
        self.cut_power()?;
        self.check_rules()?;
        Ok(self.scene.tally)
    }

    /// Each run has its own few kinds of fault, so that those of a kind come close together.
    fn storm(&mut self) -> Checked {
        let rng = &mut self.scene.rng;
        let mut kinds =
            Vec::from_iter((0..rng.usize(3..12)).map(|_| FAULTS[rng.usize(..FAULTS.len())]));
        // These matter most in runs of their own kind.
        if self.appliance.is_throttled() {
            kinds.extend([Count::DeathInBacklog; 4]);
        }
        if self.appliance.awake_at.len() > 2 && self.scene.one_in(3) {
            kinds.extend([Count::DeathInSlowCore; 4]);
        }
        if self.mix.has_reservations() {
            kinds.extend([Count::Seizure; 2]);
            kinds.push(
                self.scene
                    .pick(&[Count::StoreFault, Count::CutInSave, Count::PowerCut]),
            );
        }
        for round in 0..=self.scene.rng.u32(6..16) {
            if round > 0 {
                let fault = self.scene.pick(&kinds);
                self.inject(fault)?;
            }
            for host in &mut self.hosts {
                host.credit = host.credit.max(self.scene.rng.u32(..20));
            }
            let most = self.scene.pick(&[8, 25, 60, 140]);
            for _ in 0..=self.scene.rng.u32(..most) + 40 * u32::from(round == 0) {
                self.turn()?;
            }
            self.check_rules()?;
        }
        Ok(())
    }

    fn calm(&mut self) -> Checked {
        tell!(self.scene.now, "the faults stop");
        self.appliance.clear_faults();
        self.settle(Promise::NoHang, |world| {
            let is_done = |host: &Host| host.credit == 0 && host.is_done();
            (!world.hosts.iter().all(is_done)).then(|| "a host waits to be served".into())
        })?;
        self.await_drives()?;
        for host in &mut self.hosts {
            host.workload.plan_last_reads(&self.scene.reference.volumes);
        }
        self.settle(Promise::NoHang, |world| {
            (!world.hosts.iter().all(Host::is_done)).then(|| "a host waits for a read".into())
        })
    }

    fn leave(&mut self) -> Checked {
        // A change that finds a drive's cache lost is refused once for each such volume. Its flush
        // may also be the first to find that a drive is out.
        for _ in 0..=self.scene.reference.volumes.len() + 1 {
            self.settle(Promise::NoHang, |world| {
                (world.appliance.is_changing()).then(|| "a live change does not end".into())
            })?;
            self.await_drives()?;
            self.appliance.begin_change(false, &mut self.scene)?;
        }
        tell!(self.scene.now, "the hosts leave");
        for host in &mut self.hosts {
            host.leave(&mut self.scene);
        }
        self.settle(Promise::NoLeak, |world| world.appliance.surplus())
    }

    fn await_drives(&mut self) -> Checked {
        self.settle(Promise::NoHang, |world| {
            (world.appliance.is_recovering()).then(|| "a drive does not come back".into())
        })
    }

    /// Takes turns until there is no `complaint`.
    fn settle(&mut self, promise: Promise, complaint: impl Fn(&Self) -> Option<String>) -> Checked {
        const TURNS_PER_LOOK: u32 = 12;
        let deadline = self.scene.now + PATIENCE;
        let mut turns = 0;
        while let Some(complaint) = complaint(self) {
            if self.scene.now > deadline || turns > MOST_TURNS_TO_SETTLE {
                self.check_rules()?;
                return Err(promise.broken(complaint));
            }
            (0..TURNS_PER_LOOK).try_for_each(|_| self.turn())?;
            turns += TURNS_PER_LOOK;
        }
        Ok(())
    }

    fn turn(&mut self) -> Checked {
        let is_long = self.advance_clock() >= LONG_TURN;
        if self.appliance.store.turn(&mut self.scene) {
            self.scene.tally[Count::CutInSave] += 1;
            self.cut_power()?;
        }
        let Self {
            scene, appliance, ..
        } = self;
        scene.tally[Count::Turn] += 1;
        if !appliance.is_on() && scene.now >= self.boot_at {
            appliance.boot(scene)?;
        }
        for (drive, first) in appliance.drives.iter().zip((1..).step_by(DISKS.len())) {
            let reference = &mut scene.reference;
            let changed = {
                let mut state = drive.state();
                state.keeps_cache = [0, 1].map(|it| reference.volumes[first + it].write_back);
                scene.active |= state.advance(scene.now);
                std::mem::take(&mut state.changed)
            };
            for change in changed {
                let (tick, volume) = (reference.tick(), first + change.address.0 as usize - 1);
                reference.volumes[volume].drive_changed(&change, tick)?;
            }
        }
        appliance.turn(scene, self.quiet_turns > 0)?;
        for _ in 0..scene.pick(&[1, 4, 16, 64]) {
            if !self.fabric.step() {
                break;
            }
            scene.active = true;
        }
        let mut hosts = self.hosts.iter_mut();
        hosts.try_for_each(|host| host.turn(is_long, scene))
    }

    /// Returns how far it moved.
    fn advance_clock(&mut self) -> Duration {
        let now = self.scene.now;
        let was_active = std::mem::take(&mut self.scene.active);
        self.quiet_turns = if was_active { 0 } else { self.quiet_turns + 1 };
        let growth = self.quiet_turns.saturating_sub(QUIET_TURNS);
        let mut length = LONGEST_TURN.min(BUSY_TURN * 8u32.pow(growth.min(6)));
        let drives = self.appliance.drives.iter();
        if drives.clone().any(|drive| drive.state().is_timed()) {
            length = length.min(LONGEST_TIMED_TURN);
        }
        let events = drives.filter_map(|drive| drive.state().next_event());
        let events = events.chain(self.appliance.store.ails_until);
        for event in events.chain(self.appliance.awake_at.iter().copied()) {
            if event > now && event <= now + length {
                length = BUSY_TURN.max(event - now);
                self.scene.active = true;
            }
        }
        self.fabric.advance(length);
        self.scene.now = self.fabric.time();
        length
    }

    pub fn cut_power(&mut self) -> Checked {
        // A response that has reached a host's memory is an acknowledgement.
        for host in &mut self.hosts {
            host.stop_withholding();
            host.take_replies(&mut self.scene)?;
            host.stop_joining(&mut self.scene);
        }
        tell!(self.scene.now, "the appliance loses its power");
        self.appliance.cut_power()?;
        let scene = &mut self.scene;
        self.appliance.store.cut_power(&mut scene.rng);
        scene.last_power_cut = Some(scene.now);
        self.boot_at = scene.now + scene.span(seconds(2));
        let outage = (scene.now, self.boot_at - scene.now + LONGEST_TURN);
        scene.excuses.grant(Harm::Loss, EVERY_TRANSPORT, outage);
        let tick = scene.reference.tick();
        let mut volumes = scene.reference.volumes.iter_mut();
        volumes.try_for_each(|volume| volume.power_was_cut(tick, &mut scene.tally))
    }

    fn check_rules(&self) -> Checked {
        match self.fabric.take_violations().first() {
            Some(violation) => Err(Promise::NoCrash.broken(violation)),
            None => Ok(()),
        }
    }
}
