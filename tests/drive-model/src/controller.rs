//! Registers and queues.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use erdma::Frames;

use crate::io::{Io, Store};
use crate::{Memory, Spec};

const CAP: usize = 0x00;
const CAP_HIGH: usize = 0x04;
const VS: usize = 0x08;
const INTMS: usize = 0x0c;
const CC: usize = 0x14;
const CSTS: usize = 0x1c;
const AQA: usize = 0x24;
const ASQ: usize = 0x28;
const ACQ: usize = 0x30;
const ACQ_HIGH: usize = 0x34;
const DOORBELLS: usize = 0x1000;

const RUNNING: u32 = 0x0046_0001;
const NORMAL_SHUTDOWN: u32 = 1 << 14;

const TICK: Duration = Duration::from_millis(1);

/// What the driver has made the drive do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Register reads.
    pub register_reads: u64,
    /// Doorbell writes of both kinds.
    pub doorbells: u64,
    /// I/O commands fetched.
    pub commands: u64,
    /// Resets that took effect.
    pub resets: u64,
}

/// A submission queue entry.
#[derive(Clone, Copy)]
pub(crate) struct Command([u8; 64]);

impl Command {
    pub(crate) fn dword(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.0.as_chunks().0[index])
    }

    pub(crate) fn qword(&self, index: usize) -> u64 {
        u64::from(self.dword(index)) | u64::from(self.dword(index + 1)) << 32
    }

    pub(crate) fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub(crate) fn id(&self) -> u16 {
        (self.dword(0) >> 16) as u16
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Ring {
    base: u64,
    entries: u32,
    head: u32,
    tail: u32,
    phase: bool,
}

impl Ring {
    pub(crate) fn new(base: u64, entries: u32) -> Self {
        assert!(base.is_multiple_of(4096), "a ring is not page-aligned");
        assert!(entries >= 2, "a ring has fewer than two entries");
        Self {
            base,
            entries,
            head: 0,
            tail: 0,
            phase: true,
        }
    }
}

/// See [`Controller::garble`].
pub type Garble = Box<dyn FnMut(&mut [u8]) + Send>;

/// The state of a drive. A submission ring completes into the ring with the same id.
pub struct Controller {
    /// What the driver has made the drive do.
    pub counters: Counters,
    /// While set, I/O commands wait for [`finish`](Self::finish).
    pub hold: bool,
    /// The next I/O commands end with these status fields, and do nothing.
    pub failures: VecDeque<u16>,
    /// It reports a fatal state, and finishes nothing, until it is reset.
    pub fatal: bool,
    /// It has left the bus: registers read as all ones, and writes are lost.
    pub absent: bool,
    /// While set, it goes on running when it is told to reset.
    pub ignores_reset: bool,
    /// While clear, it may not reach memory.
    pub bus_mastering: bool,
    /// Whether it has been told that the power is about to go.
    pub shut_down: bool,
    /// Changes each page of Identify data before the driver gets it.
    pub garble: Option<Garble>,
    /// The first bytes of its SMART log.
    pub smart: Vec<u8>,
    /// What it reports as the head of each submission ring, in place of the truth.
    pub false_head: Option<u16>,
    /// What it is. Change it only to make it another drive.
    pub spec: Spec,
    pub(crate) memory: Arc<dyn Memory>,
    pub(crate) submissions: BTreeMap<u16, Ring>,
    pub(crate) completions: BTreeMap<u16, Ring>,
    pub(crate) store: Store,
    held: Vec<(u16, Command)>,
    admin_registers: BTreeMap<usize, u32>,
    now: Duration,
    /// When the drive is or will be ready, if it is enabled.
    ready_at: Option<Duration>,
}

impl Controller {
    pub(crate) fn new(spec: Spec, memory: Arc<dyn Memory>) -> Self {
        Self {
            counters: Counters::default(),
            hold: false,
            failures: VecDeque::new(),
            fatal: false,
            absent: false,
            ignores_reset: false,
            smart: vec![0, 0x2c, 1, 100, 10, 0],
            bus_mastering: true,
            shut_down: false,
            garble: None,
            false_head: None,
            spec,
            memory,
            submissions: BTreeMap::new(),
            completions: BTreeMap::new(),
            store: Store::default(),
            held: Vec::new(),
            admin_registers: BTreeMap::new(),
            now: Duration::ZERO,
            ready_at: Some(Duration::ZERO),
        }
    }

    /// The ids of the commands that wait, oldest first.
    pub fn held(&self) -> Vec<u16> {
        self.held.iter().map(|(_, command)| command.id()).collect()
    }

    /// Executes and completes the command at `index` in [`held`](Self::held).
    pub fn finish(&mut self, index: usize) {
        let (queue, command) = self.held.remove(index);
        let status = self.failures.pop_front();
        let status = status.unwrap_or_else(|| self.execute_io(queue, &command));
        self.complete(queue, command.id(), status, 0);
    }

    /// Hands the oldest command that waits to the caller, who has a medium of its own, and is to
    /// [`complete`](Self::complete) it unless a reset comes first.
    pub fn take(&mut self) -> Option<Io> {
        let (queue, command) = (!self.held.is_empty()).then(|| self.held.remove(0))?;
        Some(self.decode(queue, &command))
    }

    /// Posts a completion on `queue`, whether or not there is such a command.
    pub fn complete(&mut self, queue: u16, id: u16, status: u16, result: u32) {
        assert!(self.bus_mastering, "a completion without bus mastering");
        let fetched = self
            .false_head
            .map_or(self.submissions[&queue].head, u32::from);
        let ring = self.completions.get_mut(&queue).expect("rings are paired");
        let position = u32::from(queue) << 16 | fetched;
        let outcome = u32::from(status) << 17 | u32::from(ring.phase) << 16 | u32::from(id);
        let entry = [result, 0, position, outcome].map(u32::to_le_bytes);
        let address = ring.base + u64::from(ring.tail) * 16;
        ring.tail = (ring.tail + 1) % ring.entries;
        ring.phase ^= ring.tail == 0;
        assert_ne!(ring.tail, ring.head, "completion ring {queue} is full");
        self.memory.write(address, entry.as_flattened());
    }

    /// Whether the drive is enabled and has finished starting.
    pub fn is_ready(&self) -> bool {
        self.ready_at.is_some_and(|time| time <= self.now)
    }

    pub(crate) fn tick(&mut self) -> Duration {
        self.now += TICK;
        self.now
    }

    pub(crate) fn check_unused(&self, frames: Frames) {
        let mut rings = self.submissions.values().chain(self.completions.values());
        assert!(
            rings.all(|ring| ring.base != frames.bus),
            "a ring was released while the drive had it"
        );
    }

    pub(crate) fn read(&mut self, offset: usize) -> u32 {
        const CONTIGUOUS_RINGS: u32 = 1 << 16;
        const NVM_COMMAND_SET: u32 = 1 << 5;
        self.counters.register_reads += 1;
        let spec = &self.spec;
        let timeout = (spec.timeout.as_millis() / 500) as u32;
        match offset {
            _ if self.absent => u32::MAX,
            CAP => timeout << 24 | CONTIGUOUS_RINGS | u32::from(spec.entries - 1),
            CAP_HIGH => NVM_COMMAND_SET | u32::from(spec.doorbell_stride),
            VS => u32::from(spec.version.0) << 16 | u32::from(spec.version.1) << 8,
            CC => self.ready_at.is_some().into(),
            CSTS => {
                u32::from(self.is_ready())
                    | u32::from(self.fatal) << 1
                    | u32::from(self.shut_down) << 3
            }
            _ => panic!("read of register {offset:#x}"),
        }
    }

    pub(crate) fn write(&mut self, offset: usize, value: u32) {
        match offset {
            _ if self.absent => {}
            INTMS => {}
            CC if value & 1 == 0 && self.ignores_reset => {}
            CC if value & 1 == 0 => {
                // The worst that a reset may do.
                self.lose_cache();
                self.counters.resets += 1;
                (self.fatal, self.shut_down) = (false, false);
                self.ready_at = None;
                self.submissions.clear();
                self.completions.clear();
                self.held.clear();
            }
            CC if value == RUNNING | NORMAL_SHUTDOWN => {
                assert!(self.is_ready(), "shut down before the drive is ready");
                self.store.flush_all();
                self.shut_down = true;
            }
            CC => self.enable(value),
            AQA..=ACQ_HIGH => {
                assert!(self.ready_at.is_none(), "admin rings set while enabled");
                self.admin_registers.insert(offset, value);
            }
            DOORBELLS.. => self.ring_doorbell(offset - DOORBELLS, value),
            _ => panic!("write of register {offset:#x}"),
        }
    }

    fn enable(&mut self, configuration: u32) {
        assert!(self.ready_at.is_none(), "enabled without a reset");
        assert_eq!(configuration, RUNNING, "unsupported configuration");
        let register = |offset| self.admin_registers[&offset];
        let ring = |offset, last: u32| {
            let base = u64::from(register(offset + 4)) << 32 | u64::from(register(offset));
            Ring::new(base, (last & 0xfff) + 1)
        };
        self.submissions.insert(0, ring(ASQ, register(AQA)));
        self.completions.insert(0, ring(ACQ, register(AQA) >> 16));
        self.ready_at = Some(self.now + self.spec.start_delay);
    }

    fn ring_doorbell(&mut self, offset: usize, value: u32) {
        assert!(self.is_ready(), "doorbell before the drive is ready");
        self.counters.doorbells += 1;
        let stride = 4 << self.spec.doorbell_stride;
        assert!(offset.is_multiple_of(stride), "write between doorbells");
        let queue = (offset / stride / 2) as u16;
        let submits = (offset / stride).is_multiple_of(2);
        let rings = match submits {
            true => &mut self.submissions,
            false => &mut self.completions,
        };
        let ring = rings.get_mut(&queue).expect("doorbell of no queue");
        assert!(value < ring.entries, "doorbell value beyond the ring");
        if submits {
            assert!(self.bus_mastering, "a command without bus mastering");
            ring.tail = value;
            while let Some(command) = self.fetch(queue) {
                self.start(queue, command);
            }
        } else {
            ring.head = value;
        }
    }

    fn fetch(&mut self, queue: u16) -> Option<Command> {
        let ring = self.submissions.get_mut(&queue)?;
        if ring.head == ring.tail {
            return None;
        }
        let mut entry = [0; 64];
        self.memory
            .read(ring.base + u64::from(ring.head) * 64, &mut entry);
        ring.head = (ring.head + 1) % ring.entries;
        Some(Command(entry))
    }

    fn start(&mut self, queue: u16, command: Command) {
        assert_eq!(command.0[1], 0, "a command is fused or has an SGL");
        if queue == 0 {
            let (status, result) = self.execute_admin(&command);
            return self.complete(queue, command.id(), status, result);
        }
        let mut ids = self.held.iter().map(|(queue, held)| (*queue, held.id()));
        assert!(!ids.any(|id| id == (queue, command.id())), "id in use");
        self.counters.commands += 1;
        self.held.push((queue, command));
        if !self.hold && !self.fatal {
            self.finish(self.held.len() - 1);
        }
    }
}
