//! The loads that are counted: random commands, 32 at a time on each busy queue.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use initiator::{Carriage, Request};

use crate::rig::{Counts, DRIVE, Queue, Rig, SUBSYSTEM};
use crate::{callgrind, lines};

const BLOCK_BYTES: usize = 512;
/// The commands that are ready on a queue when its core takes a turn.
const READY: usize = 32;
/// A large write may need a turn of its own. Many more mean that a command is lost.
const MOST_TURNS: usize = 200;
/// The batches that let the waiting lists, the keys and the pool grow to their size.
const WARM_UP: usize = 4;
const IDLE_QUEUES_PER_CONTROLLER: u16 = 125;
/// The queues that each polling core should get, where there are several.
const QUEUES_PER_CORE: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Size {
    bytes: usize,
    /// How many places commands choose from, dealt out among the namespaces.
    places: usize,
    /// The batches that are counted, on all cores together.
    batches: usize,
}

const SMALL: Size = Size {
    bytes: 4 << 10,
    places: 1024,
    batches: 256,
};
const LARGE: Size = Size {
    bytes: 128 << 10,
    places: READY,
    batches: 4,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub(crate) struct Scenario {
    direction: Direction,
    size: Size,
    on_drive: bool,
    over_tcp: bool,
    /// Whether the control core is counted in the place of the polling cores.
    counts_control: bool,
    /// Whether the namespace has a limit, too high to hold anything back.
    is_limited: bool,
    namespaces: usize,
    /// None, or one on the drive for each namespace.
    volumes: usize,
    idle_queues: usize,
    /// With the control core.
    cores: usize,
}

impl Scenario {
    pub fn named(name: &str) -> Result<Self> {
        let large = name.strip_prefix("large-");
        let mut scenario = Self {
            direction: Direction::Read,
            size: large.map_or(SMALL, |_| LARGE),
            on_drive: false,
            over_tcp: false,
            counts_control: false,
            is_limited: false,
            namespaces: 1,
            volumes: 0,
            idle_queues: 0,
            cores: 1,
        };
        match large.unwrap_or(name) {
            "read" => {}
            "write" => scenario.direction = Direction::Write,
            "drive" => scenario.on_drive = true,
            "drive-write" => (scenario.on_drive, scenario.direction) = (true, Direction::Write),
            "tcp-read" => scenario.over_tcp = true,
            "tcp-write" => (scenario.over_tcp, scenario.direction) = (true, Direction::Write),
            "tcp-cores-1" => (scenario.over_tcp, scenario.cores) = (true, 2),
            "tcp-cores-8" => (scenario.over_tcp, scenario.cores) = (true, 9),
            "tcp-control" => {
                (scenario.over_tcp, scenario.cores, scenario.counts_control) = (true, 5, true)
            }
            "cores-write" => (scenario.cores, scenario.direction) = (5, Direction::Write),
            "cores-drive-write" => {
                (scenario.cores, scenario.on_drive) = (5, true);
                scenario.direction = Direction::Write;
            }
            "volume" => scenario.volumes = 1,
            "volumes" => (scenario.volumes, scenario.namespaces) = (1000, 1000),
            "limited" => scenario.is_limited = true,
            "idle-queues" => scenario.idle_queues = 1000,
            "namespaces" => scenario.namespaces = 1000,
            "cores-1" => scenario.cores += 1,
            "cores-2" => scenario.cores += 2,
            "cores-4" => scenario.cores += 4,
            "cores-8" => scenario.cores += 8,
            _ => bail!("there is no scenario {name:?}; docs/internals/counts.md lists them"),
        }
        Ok(scenario)
    }

    fn config(self) -> String {
        let backing = if self.on_drive {
            format!("drive = '{DRIVE}'")
        } else {
            format!(
                "ram = {}",
                self.size.places.div_ceil(self.namespaces) * self.size.bytes
            )
        };
        let limit = if self.is_limited {
            "max_iops = 1000000\n"
        } else {
            ""
        };
        let namespaces: String = (1..=self.namespaces)
            .map(|id| {
                let volume = (self.volumes > 0).then(|| format!("volume = 'vg0/v{id}'"));
                let backing = volume.as_ref().unwrap_or(&backing);
                format!("[[subsystem.namespace]]\nid = {id}\n{backing}\n{limit}")
            })
            .collect();
        let pool = match self.idle_queues {
            0 => "",
            _ => "pool.in_capsule = 0\n",
        };
        let port = match self.over_tcp {
            true => "[[port]]\ntransport = 'tcp'\n",
            false => "",
        };
        let subsystem = format!("[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\n");
        let group = (self.volumes > 0)
            .then(|| format!("volume_group = [{{ name = 'vg0', drives = ['{DRIVE}'] }}]\n"));
        let group = group.unwrap_or_default();
        format!("{group}{pool}{port}{subsystem}{namespaces}")
    }

    pub fn run(self) -> Result<Tally> {
        let rig = Rig::start(&self.config(), self.cores, self.volumes)?;
        let polling_cores = kernel::polling_cores(self.cores);
        let queues = match self.cores {
            1 => 1,
            _ => QUEUES_PER_CORE * polling_cores,
        };
        let mut controller = rig.connect(queues as u16, self.over_tcp)?;
        let memory_before = rig.memory();
        let _idle = (0..self.idle_queues / usize::from(IDLE_QUEUES_PER_CONTROLLER))
            .map(|_| rig.connect(IDLE_QUEUES_PER_CONTROLLER, false))
            .collect::<Result<Vec<_>>>()?;
        let queue_bytes = (rig.memory() - memory_before) / self.idle_queues.max(1);

        // Queues go to the cores in turn, so these are one on each.
        let busy = &mut controller.io[..polling_cores];
        self.fill(&rig, busy)?;
        let mut random = Rng::with_seed(1);
        let mut places = std::iter::repeat_with(|| random.usize(..self.size.places));
        let mut batches = |count: usize| {
            (0..count).try_for_each(|_| self.exchange(&rig, busy, self.direction, &mut places))
        };
        batches(WARM_UP)?;
        if self.counts_control {
            rig.charge_only_control();
        }
        let before = rig.counts();
        callgrind::instrument();
        batches(self.size.batches / polling_cores)?;
        let tally = Tally::of(&before, &rig, self.size.batches * READY, queue_bytes);
        rig.assert_clean();
        Ok(tally)
    }

    /// The cache lines that more than one of `polling_cores` and the control core change, while
    /// each has one busy queue, and no two commands go to the same place.
    pub fn shared_lines(mut self, polling_cores: usize) -> Result<usize> {
        lines::track();
        self.cores = 1 + polling_cores;
        let rig = Rig::start(&self.config(), self.cores, self.volumes)?;
        let mut controller = rig.connect(polling_cores as u16, false)?;
        let busy = &mut controller.io[..];
        if self.direction == Direction::Read {
            self.fill(&rig, busy)?;
        }
        let mut places = 0..;
        rig.shared_lines(|| {
            (0..2).try_for_each(|_| self.exchange(&rig, busy, self.direction, &mut places))
        })
    }

    fn fill(self, rig: &Rig, queues: &mut [Queue]) -> Result<()> {
        let mut places = 0..self.size.places;
        while !places.is_empty() {
            self.exchange(rig, &mut queues[..1], Direction::Write, &mut places)?;
        }
        Ok(())
    }

    /// Makes a batch ready on each of `queues`, and takes turns until all have been answered well.
    fn exchange(
        self,
        rig: &Rig,
        queues: &mut [Queue],
        direction: Direction,
        places: &mut impl Iterator<Item = usize>,
    ) -> Result<()> {
        let mut outstanding = HashMap::new();
        for (index, queue) in queues.iter_mut().enumerate() {
            for place in places.take(READY) {
                outstanding.insert((index, queue.post(self.request(direction, place))?), place);
            }
            queue.ring();
        }
        for _ in 0..MOST_TURNS {
            rig.turn();
            for (index, queue) in queues.iter_mut().enumerate() {
                while let Some(reply) = queue.poll()? {
                    let place = outstanding.remove(&(index, reply.id()));
                    let (place, reply) = (place.context("a stray reply")?, reply.ok()?);
                    let is_right =
                        direction == Direction::Write || reply.data == self.contents(place);
                    ensure!(is_right, "a read of place {place} gave the wrong data");
                }
            }
            if outstanding.is_empty() {
                return Ok(());
            }
        }
        bail!("{} commands were never answered", outstanding.len())
    }

    fn request(self, direction: Direction, place: usize) -> Request {
        let namespace = (1 + place % self.namespaces) as u32;
        let blocks = self.size.bytes / BLOCK_BYTES;
        let first = (place / self.namespaces * blocks) as u64;
        let request = match direction {
            Direction::Read => Request::read(namespace, first, blocks as u32, BLOCK_BYTES),
            Direction::Write => {
                Request::write(namespace, first, &self.contents(place), BLOCK_BYTES)
            }
        };
        // As Linux sends them.
        request.carried(match (direction, self.idle_queues) {
            (Direction::Write, 0) if self.size == SMALL => Carriage::InCapsule,
            _ => Carriage::KeyedInvalidate,
        })
    }

    /// Bytes that only this place holds.
    fn contents(self, place: usize) -> Vec<u8> {
        (place as u32 + 1).to_le_bytes().repeat(self.size.bytes / 4)
    }
}

/// What a scenario counts without callgrind. It travels as lines of a name and a number.
#[derive(Default)]
pub(crate) struct Tally {
    pub commands: f64,
    /// This and the next four are for each command.
    pub doorbells: f64,
    pub wqes: f64,
    pub register_reads: f64,
    pub interrupts: f64,
    pub allocations: f64,
    /// The memory of each idle queue.
    pub queue_bytes: f64,
    pub queue_spread: f64,
}

impl Tally {
    fn of(before: &Counts, rig: &Rig, commands: usize, queue_bytes: usize) -> Self {
        let (after, commands) = (rig.counts(), commands as f64);
        let each = |count: fn(&Counts) -> u64| (count(&after) - count(before)) as f64 / commands;
        Self {
            commands,
            doorbells: each(|counts| counts.doorbells),
            wqes: each(|counts| counts.wqes),
            register_reads: each(|counts| counts.register_reads),
            interrupts: each(|counts| counts.interrupts),
            allocations: each(|counts| counts.allocations),
            queue_bytes: queue_bytes as f64,
            queue_spread: rig.queue_spread() as f64,
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "commands {}", self.commands)?;
        writeln!(f, "doorbells {}", self.doorbells)?;
        writeln!(f, "wqes {}", self.wqes)?;
        writeln!(f, "register_reads {}", self.register_reads)?;
        writeln!(f, "interrupts {}", self.interrupts)?;
        writeln!(f, "allocations {}", self.allocations)?;
        writeln!(f, "queue_bytes {}", self.queue_bytes)?;
        write!(f, "queue_spread {}", self.queue_spread)
    }
}

impl FromStr for Tally {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lines: HashMap<_, _> = text.lines().filter_map(|it| it.split_once(' ')).collect();
        let number = |name: &str| -> Result<f64> {
            let value = lines.get(name);
            Ok(value
                .with_context(|| format!("{name} is missing"))?
                .parse()?)
        };
        Ok(Self {
            commands: number("commands")?,
            doorbells: number("doorbells")?,
            wqes: number("wqes")?,
            register_reads: number("register_reads")?,
            interrupts: number("interrupts")?,
            allocations: number("allocations")?,
            queue_bytes: number("queue_bytes")?,
            queue_spread: number("queue_spread")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_cores_share_is_found() {
        let unlimited = Scenario::named("read").unwrap();
        assert_eq!(unlimited.shared_lines(2).unwrap(), 0);
        let limited = Scenario::named("limited").unwrap();
        assert_eq!(limited.shared_lines(2).unwrap(), 1);
    }
}
