//! A host with one or two paths to the appliance, each of which it connects again when it is lost.

use std::time::Duration;

use erdma_model::{Fabric, Port};

use crate::commands::Draft;
use crate::harness::{self, Error, mac, seconds};
use crate::memory::machine;
use crate::path::{Connection, End, Path, Station};
use crate::scene::{Checked, Promise, Scene, tell};
use crate::tally::Count;
use crate::workload::Workload;

/// Enough for the stack to act on a frame or a call.
const NETWORK_TURNS: u8 = 4;
const HANDSHAKE_TIMEOUT: Duration = seconds(10);
const MEMORY: usize = 32 << 20;
/// This many of the largest Verify need more than the smallest lane of the pool.
const VERIFIES_TO_EMPTY_A_LANE: usize = 19;
/// The commands that a host may send to make up for a burst that went unanswered.
const REWRITES: u32 = 6;

#[derive(Default)]
struct Slot {
    path: Option<Path>,
    connect_at: Duration,
    /// After this many turns the host forsakes the path, and connects again at once.
    dies_in: Option<u8>,
}

pub struct Host {
    /// How many more commands it may send.
    pub credit: u32,
    pub workload: Workload,
    number: u8,
    slots: Vec<Slot>,
    /// Connections that died without a word.
    silent: Vec<Connection>,
    station: Station,
    port: Port,
    /// How many more turns its network stack gets. Idle ones would take most of a run's time.
    network_turns: u8,
    /// How many its adapter had written at the last look.
    completions: u64,
    /// And how many commands it had run.
    commands: u64,
    lost_datagrams: u64,
    /// Until then the appliance may hold a handshake from before the host's power cut.
    haunted_until: Option<Duration>,
}

fn boot(fabric: &Fabric, port: &Port, number: u8) -> Station {
    let adapter = machine(fabric, number, MEMORY);
    let address = [192, 0, 2, number].into();
    let host = harness::Host::open(adapter.clone(), port.clone(), address, 24).unwrap();
    Station { host, adapter }
}

impl Host {
    pub fn adapter(&self) -> &erdma_model::Function {
        &self.station.adapter
    }

    pub fn new(fabric: &Fabric, number: u8, workload: Workload, paths: usize) -> Self {
        let port = fabric.port(mac(number));
        Self {
            credit: 0,
            workload,
            number,
            slots: (0..paths).map(|_| Slot::default()).collect(),
            silent: Vec::new(),
            station: boot(fabric, &port, number),
            port,
            network_turns: 0,
            completions: 0,
            commands: 0,
            lost_datagrams: 0,
            haunted_until: None,
        }
    }

    /// After a `long` turn, a timer of the network stack may be due.
    pub fn turn(&mut self, long: bool, scene: &mut Scene) -> Checked {
        // In RoCEv2 mode, connections are made with commands and completions, and not with frames.
        let counters = self.station.adapter.counters();
        if std::mem::replace(&mut self.lost_datagrams, counters.lost_datagrams)
            != counters.lost_datagrams
        {
            scene.lose_datagram();
        }
        let has_news = std::mem::replace(&mut self.commands, counters.commands)
            != counters.commands
            || counters.cqes != self.completions;
        if self.port.has_frame() || scene.is_roce && has_news {
            (scene.active, self.network_turns) = (true, NETWORK_TURNS);
        }
        let runs_network = long || self.network_turns > 0;
        if runs_network {
            self.network_turns = self.network_turns.saturating_sub(1);
            self.station.host.step();
        }
        let completions = self.station.adapter.counters().cqes;
        let mut paths = self.slots.iter().filter_map(|slot| slot.path.as_ref());
        if std::mem::replace(&mut self.completions, completions) != completions
            || runs_network
            || paths.any(|path| path.has_timer_due(scene.now))
        {
            self.take_replies(scene)?;
        }
        for slot in 0..self.slots.len() {
            match &mut self.slots[slot].dies_in {
                Some(0) => {
                    let path = std::mem::take(&mut self.slots[slot]).path.unwrap();
                    (self.silent).extend(path.forsake(&self.station, &mut self.workload, scene));
                    self.credit += REWRITES;
                }
                Some(turns) => *turns -= 1,
                None => {}
            }
        }
        let is_due = |slot: &Slot| slot.path.is_none() && scene.now >= slot.connect_at;
        if let Some(slot) = self.slots.iter().position(is_due) {
            (scene.active, self.network_turns) = (true, NETWORK_TURNS);
            let Ok(path) = Path::begin(&self.station, self.number, scene) else {
                panic!("a host's own adapter failed");
            };
            self.slots[slot].path = Some(path);
        }
        self.credit += std::mem::take(&mut self.workload.extra_credit);
        if self.credit > 0 || self.workload.has_last_reads() {
            for _ in 0..scene.pick(&[0, 1, 1, 2, 6]) {
                self.send_one(scene);
            }
        }
        Ok(())
    }

    pub fn take_replies(&mut self, scene: &mut Scene) -> Checked {
        for slot in 0..self.slots.len() {
            let Some(path) = &mut self.slots[slot].path else {
                continue;
            };
            let was_live = path.is_live();
            match path.step(&self.station, &mut self.workload, scene) {
                Ok(()) if path.is_live() && !was_live => self.network_turns = NETWORK_TURNS,
                Ok(()) => {}
                Err(end) => self.lose(slot, end, scene)?,
            }
        }
        Ok(())
    }

    fn send_one(&mut self, scene: &mut Scene) -> Option<()> {
        let slot = scene.rng.usize(..self.slots.len());
        let path = self.slots[slot].path.as_mut()?;
        let queue = path.any_queue(2, scene)?;
        let commands = match self.credit {
            0 => self.workload.next_last_read(queue, scene)?,
            _ => self.workload.any_command(queue, scene)?,
        };
        self.credit = self.credit.saturating_sub(1);
        path.send(queue, commands, scene);
        Some(())
    }

    /// Sends more than a lane of the pool can serve at once, if it has a queue that deep.
    pub fn flood(&mut self, volume: usize, scene: &mut Scene) -> Option<()> {
        self.slots.iter_mut().find_map(|slot| {
            let path = slot.path.as_mut()?;
            let queue = path.any_queue(VERIFIES_TO_EMPTY_A_LANE, scene)?;
            let verify = |_| Draft::new(self.workload.host, volume, 0..0, scene).large_verify();
            path.send(
                queue,
                (0..VERIFIES_TO_EMPTY_A_LANE).map(verify).collect(),
                scene,
            );
            Some(())
        })
    }

    /// Fills a queue with small writes, and gives the number of its path.
    pub fn send_burst(&mut self, volume: usize, scene: &mut Scene) -> Option<usize> {
        let slot = scene.rng.usize(..self.slots.len());
        let path = self.slots[slot].path.as_mut()?;
        let queue = path.any_queue(2, scene)?;
        let writes = self.workload.burst(volume, queue, path.room(queue), scene);
        path.send(queue, writes, scene);
        self.network_turns = NETWORK_TURNS;
        Some(slot)
    }

    pub fn doom(&mut self, slot: usize, turns: u8) {
        self.slots[slot].dies_in = Some(turns);
    }

    /// Sends a read of a shared block, and puts off taking its data.
    pub fn send_slow_read(&mut self, scene: &mut Scene) -> Option<()> {
        let slot = scene.rng.usize(..self.slots.len());
        let path = self.slots[slot].path.as_mut()?;
        let queue = path
            .withhold(&self.station, scene)
            .filter(|&it| path.room(it) > 0)?;
        path.send(queue, self.workload.shared_read(scene), scene);
        Some(())
    }

    /// Sends enough commands to register, to acquire or preempt, and to write.
    pub fn seize(&mut self) {
        self.workload.seizes = 3;
        self.credit += 3;
    }

    fn lose(&mut self, slot: usize, end: End, scene: &mut Scene) -> Checked {
        let path = self.slots[slot].path.as_ref().unwrap();
        let is_haunted = Some(path.begun()) < self.haunted_until && path.is_dialling();
        match end {
            End::Breach(breach) => return Err(breach),
            // Unlike Linux, this host's TCP does not reset a connection of its last life that
            // sends it data, so it waits until the appliance gives that up.
            End::Lost(Error::Disconnected(erdma::Error::Timeout(_))) | End::Silence
                if is_haunted => {}
            End::Lost(error @ (Error::Rejected(_) | Error::Disconnected(_))) => {
                tell!(scene.now, "host {}: {error}", self.number);
                if !path.may_be_lost(scene) && !path.may_be_refused(scene) {
                    return Err(Promise::NoDisturbance.broken(error));
                }
            }
            End::Silence if path.may_be_lost(scene) => {}
            End::Silence => return Err(Promise::NoHang.broken("an admin command is not answered")),
            End::Lost(error) => return Err(Promise::NoCrash.broken(error)),
            End::Left => {}
        }
        self.give_up(slot, false, scene);
        Ok(())
    }

    fn give_up(&mut self, slot: usize, silently: bool, scene: &mut Scene) {
        self.network_turns = NETWORK_TURNS;
        let slot = &mut self.slots[slot];
        (slot.connect_at, slot.dies_in) = (scene.now + scene.span(seconds(1)), None);
        if let Some(path) = slot.path.take() {
            let silence = silently.then_some(&self.station);
            self.silent
                .extend(path.end(silence, &mut self.workload, scene));
        }
    }

    /// Brings one of the faults of a host's own upon it, unless it has no path in a state for that.
    pub fn suffer(&mut self, fault: Count, scene: &mut Scene) -> Checked<bool> {
        let slot = scene.rng.usize(..self.slots.len());
        let is_live = |slot: &Slot| slot.path.as_ref().is_some_and(Path::is_live);
        let all_are_live = self.slots.len() > 1 && self.slots.iter().all(is_live);
        let Some(path) = self.slots[slot].path.as_mut() else {
            return Ok(false);
        };
        match fault {
            Count::Disconnect => self.give_up(slot, false, scene),
            Count::SilentDeath => self.give_up(slot, true, scene),
            Count::Failover if all_are_live => {
                self.give_up(slot, scene.rng.bool(), scene);
                self.slots[slot].connect_at = scene.now + seconds(10);
            }
            Count::QueueDisconnect
                if path.is_live() && Some(path.begun()) > scene.last_power_cut =>
            {
                if let Err(end) = path.replace_queue(&self.station, &mut self.workload, scene) {
                    self.lose(slot, end, scene)?;
                }
            }
            Count::ControllerReset | Count::Shutdown if path.is_live() => {
                let silence = scene.rng.bool().then_some(&self.station);
                let shuts_down = fault == Count::Shutdown;
                (self.silent).extend(path.disable(shuts_down, silence, &mut self.workload, scene));
            }
            Count::Withholding => {
                let Some(queue) = path.withhold(&self.station, scene) else {
                    return Ok(false);
                };
                // It leaves commands behind, whose data is then late.
                for _ in 0..4 {
                    if path.room(queue) >= 2
                        && let Some(commands) = self.workload.any_command(queue, scene)
                    {
                        path.send(queue, commands, scene);
                    }
                }
            }
            Count::Abort => {
                if path.abort_any(scene).is_none() {
                    return Ok(false);
                }
            }
            Count::HostPowerCut => self.cut_power(scene),
            _ => return Ok(false),
        }
        self.network_turns = NETWORK_TURNS;
        Ok(true)
    }

    /// It comes back with the same address and name, and uses the same TCP ports again.
    fn cut_power(&mut self, scene: &mut Scene) {
        for slot in 0..self.slots.len() {
            self.give_up(slot, true, scene);
        }
        let adapter = self.station.adapter.clone();
        adapter.power_off();
        adapter.power_on();
        self.silent.clear();
        self.haunted_until = Some(scene.now + HANDSHAKE_TIMEOUT);
        self.station = boot(adapter.fabric(), &self.port, self.number);
    }

    pub fn stop_withholding(&mut self) {
        for path in self.slots.iter_mut().filter_map(|slot| slot.path.as_mut()) {
            path.stop_withholding(&self.station);
        }
    }

    /// Gives up the I/O queues on their way, which would name controllers of the appliance's last life.
    pub fn stop_joining(&mut self, scene: &mut Scene) {
        for slot in 0..self.slots.len() {
            if self.slots[slot].path.as_ref().is_some_and(Path::is_joining) {
                self.give_up(slot, false, scene);
            }
        }
    }

    /// Whether it has been served, and has nothing more to ask.
    pub fn is_done(&self) -> bool {
        let mut paths = self.slots.iter().filter_map(|slot| slot.path.as_ref());
        !self.workload.has_last_reads() && paths.all(Path::is_idle)
    }

    /// Goes for good, with or without a word.
    pub fn leave(&mut self, scene: &mut Scene) {
        for slot in 0..self.slots.len() {
            self.give_up(slot, scene.one_in(4), scene);
        }
        self.slots.clear();
    }
}
