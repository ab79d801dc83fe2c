//! One function by itself: its registers, commands and objects. What joins functions is in
//! [`crate::wire`].

mod access;
mod command_queue;
mod commands;
mod completion;
mod doorbell_pages;
mod doorbells;
mod events;
mod faults;
mod mr;
mod qp;
mod registers;
mod ring;
mod roce;
mod table;
mod work_queue;

use erdma::abi::command::Stats;
use erdma::abi::limits::{CQS_PER_QP, MRS_PER_QP, QPS_PER_BLOCK};

pub(crate) use access::{Denial, Denied, Invalidation, Party};
pub(crate) use command_queue::{Answer, Command, Operation};
pub(crate) use completion::Delivery;
pub(crate) use doorbell_pages::BAR0_SIZE;
pub use faults::{CommandFault, Commands, Crash, Inbox};
pub(crate) use qp::{Qp, State};
pub(crate) use ring::join;
pub(crate) use roce::Gid;
pub(crate) use work_queue::Wqe;

use crate::memory::Memory;
use crate::violation::{Breach, Checked};
use crate::{Settings, Violation};
use table::Table;

const QP_BLOCKS: u16 = 8;
const MAX_QPS: u32 = QP_BLOCKS as u32 * QPS_PER_BLOCK;
const LOG_MAX_RQ: u8 = 13;
const LOG_MAX_CQ: u8 = 16;
const DEFAULT_MTU: u32 = 1500;
/// Later violations are still printed, but not kept.
const KEPT_VIOLATIONS: usize = 1024;

/// What a driver has asked of a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Doorbell writes of every kind.
    pub doorbells: u64,
    /// Reads of BAR 0.
    pub register_reads: u64,
    /// MSI-X interrupts raised.
    pub interrupts: u64,
    /// Commands fetched.
    pub commands: u64,
    /// Send queue entries posted.
    pub wqes: u64,
    /// Receive queue entries posted.
    pub rqes: u64,
    /// Completions written, those of commands aside.
    pub cqes: u64,
    /// Sends of this function that had to wait for the peer to post a receive.
    pub held_sends: u64,
    /// Requests of this function whose key, rights or range the peer's adapter refused.
    pub remote_faults: u64,
    /// Commands that an injected fault refused.
    pub refused_commands: u64,
    /// Commands that an injected fault left without an answer.
    pub unanswered_commands: u64,
    /// Datagrams of this function that an injected fault lost.
    pub lost_datagrams: u64,
}

/// How many objects a function holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Objects {
    /// Queue pairs.
    pub qps: usize,
    /// Completion queues.
    pub cqs: usize,
    /// Memory regions, valid or not.
    pub mrs: usize,
    /// Completion event queues.
    pub eqs: usize,
    /// Sets of extended doorbell pages.
    pub doorbell_sets: usize,
    /// Address handles.
    pub address_handles: usize,
}

/// What a driver has set of the transport. The modelled wire loses nothing, so it has no effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// How often a packet is resent.
    pub retransmissions: Option<u32>,
    /// How many ACKs may be delayed.
    pub delayed_acks: Option<u8>,
}

/// What a register write leaves for the wire to do.
pub(crate) enum Effect {
    None,
    Sends(u32),
    Receives(u32),
    /// QPs stopped or vanished, which their peers may be waiting to learn.
    Stopped,
}

pub(crate) struct Device {
    pub mac: [u8; 6],
    pub settings: Settings,
    pub powered: bool,
    pub bus_master: bool,
    pub msix_enabled: bool,
    /// Whether it is one of the functions that have no version, which drivers must leave alone.
    pub is_dead: bool,
    pub memory: Memory,
    pub interrupts: events::Interrupts,
    pub faults: faults::Faults,
    pub counters: Counters,
    pub violations: Vec<Violation>,

    // A reset clears the rest.
    registers: registers::Registers,
    crashed: bool,
    /// Present from start-up on.
    admin: Option<command_queue::AdminQueues>,
    doorbell_pages: doorbell_pages::DoorbellPages,
    eqs: Table<events::EventQueue>,
    cqs: Table<completion::Cq>,
    pub qps: Table<Qp>,
    mrs: Table<mr::Mr>,
    pub addresses: roce::Addresses,
    pub mtu: u32,
    pub tuning: Tuning,
    pub stats: Stats,
}

impl Device {
    pub fn new(mac: [u8; 6], settings: Settings) -> Self {
        Self {
            mac,
            settings,
            powered: true,
            bus_master: true,
            msix_enabled: true,
            is_dead: false,
            memory: Memory::default(),
            interrupts: Default::default(),
            faults: Default::default(),
            counters: Counters::default(),
            violations: Vec::new(),
            registers: Default::default(),
            crashed: false,
            admin: None,
            doorbell_pages: Default::default(),
            eqs: Table::new("EQ", 1..events::EQ_COUNT),
            cqs: Table::new("CQ", 1..MAX_QPS * CQS_PER_QP),
            qps: Table::new("QP", 1..MAX_QPS),
            mrs: Table::new("MR", 0..MAX_QPS * MRS_PER_QP),
            addresses: Default::default(),
            mtu: DEFAULT_MTU,
            tuning: Tuning::default(),
            stats: Stats::default(),
        }
    }

    /// Forgets every object and address, and touches no memory in doing so.
    pub fn reset(&mut self) {
        let fresh = Self::new(self.mac, self.settings);
        let old = std::mem::replace(self, fresh);
        self.powered = old.powered;
        self.bus_master = old.bus_master;
        self.msix_enabled = old.msix_enabled;
        self.is_dead = old.is_dead;
        self.memory = old.memory;
        self.interrupts = old.interrupts;
        self.faults = old.faults;
        self.counters = old.counters;
        self.violations = old.violations;
        self.interrupts.take_pending();
    }

    pub fn power_off(&mut self) {
        self.reset();
        self.powered = false;
    }

    pub fn is_alive(&self) -> bool {
        self.powered && !self.crashed
    }

    pub fn objects(&self) -> Objects {
        Objects {
            qps: self.qps.numbers().count(),
            cqs: self.cqs.numbers().count(),
            mrs: self.mrs.numbers().count(),
            eqs: self.eqs.numbers().count(),
            doorbell_sets: self.doorbell_pages.sets_in_use(),
            address_handles: self.addresses.handles.numbers().count(),
        }
    }

    #[cold]
    pub fn report(&mut self, Breach { rule, detail }: Breach) {
        let violation = Violation {
            mac: self.mac,
            rule,
            detail,
        };
        self.print(&violation);
        if self.violations.len() < KEPT_VIOLATIONS {
            self.violations.push(violation);
        }
    }

    pub fn print(&self, line: impl std::fmt::Display) {
        if !self.settings.quiet {
            // One write for the whole line, as other processes may share the stream.
            eprint!("{}", line.to_string() + "\n");
        }
    }

    /// Reports a breach and carries on.
    pub fn note<T>(&mut self, result: Checked<T>) -> Option<T> {
        result.map_err(|breach| self.report(breach)).ok()
    }
}
