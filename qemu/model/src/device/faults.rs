//! Faults that a test injects: into commands, into rings, and into the whole function.

use erdma::abi::command::{CommonOpcode, RdmaOpcode};
use erdma::abi::completion::AsyncType;
use erdma::abi::limits::{CQE_SIZE, EQE_SIZE};

use super::{Device, Operation, State};

/// How a function fails for good. Either way it does nothing more until it is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// It posts an event that names no QP, and its status no longer says that it has started.
    Reported,
    /// It gives no sign.
    Silent,
}

/// A ring that the adapter writes and the driver reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inbox {
    /// The CQ with this number.
    Completions(u32),
    /// The command CQ.
    Answers,
    /// The asynchronous EQ.
    Events,
    /// The EQ with this number. The command EQ is 0.
    CompletionEvents(u32),
}

/// Which commands a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Commands {
    /// One command: the next for 0, the one after for 1, and so on.
    Nth(u64),
    /// Every command with this opcode.
    Rdma(RdmaOpcode),
    /// Every command with this opcode.
    Common(CommonOpcode),
    /// Every command.
    All,
}

/// What goes wrong with a command. None of these is a violation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommandFault {
    /// It does nothing, and completes with an error status.
    Refuse,
    /// It does nothing, and never completes.
    Ignore,
    /// It takes effect, but never completes.
    LoseAnswer,
    /// It takes effect, and completes with these results in place of its own.
    Garble([u64; 2]),
}

#[derive(Default)]
pub(crate) struct Faults {
    pub ignore_control: bool,
    /// Whether each reset, start and command waits to be released.
    pub is_slow: bool,
    /// Whether the next command has been released.
    pub lets_one_pass: bool,
    /// The write to the control register that has not taken effect yet.
    pub held_control: Option<u32>,
    /// How often each of the next datagrams arrives.
    pub datagrams: std::collections::VecDeque<u8>,
    /// The offsets and values of bytes that the next datagram gets.
    pub datagram_edits: Vec<(usize, u8)>,
    /// Each with the number of commands that have passed since it was added.
    commands: Vec<(Commands, CommandFault, u64)>,
}

impl Faults {
    pub fn add(&mut self, commands: Commands, fault: CommandFault) {
        self.commands.push((commands, fault, 0));
    }

    pub fn datagram_copies(&mut self) -> u8 {
        self.datagrams.pop_front().unwrap_or(1)
    }

    /// The fault, if any, for the command that is about to run.
    pub fn strike(&mut self, operation: Option<Operation>) -> Option<CommandFault> {
        let mut struck = None;
        for (commands, fault, passed) in &mut self.commands {
            let hit = match *commands {
                Commands::Nth(nth) => nth == *passed,
                Commands::Rdma(opcode) => operation == Some(Operation::Rdma(opcode)),
                Commands::Common(opcode) => operation == Some(Operation::Common(opcode)),
                Commands::All => true,
            };
            *passed += 1;
            struck = struck.or(hit.then_some(*fault));
        }
        struck
    }
}

impl Device {
    pub fn crash(&mut self, crash: Crash) {
        if std::mem::replace(&mut self.crashed, true) {
            return;
        }
        // Nothing is flushed: a dead adapter writes no completions.
        for qpn in self.qps.numbers().collect::<Vec<_>>() {
            self.qps.find_mut(qpn).expect("it was listed").state = State::Stopped;
        }
        if crash == Crash::Reported {
            self.registers.status = 0;
            self.post_async(AsyncType::Other, 0);
        }
    }

    /// Appends `entry` as it is, but for the owner bit. Says whether there is such a ring.
    pub fn inject_entry(&mut self, inbox: Inbox, mut entry: [u8; CQE_SIZE]) -> bool {
        // The owner is the top bit of the first word, which is big-endian in a CQ only.
        let (ring, size, owner_at) = match (inbox, &mut self.admin) {
            (Inbox::Completions(cqn), _) => {
                let cq = self.cqs.find_mut(cqn);
                (cq.map(|cq| &mut cq.entries), CQE_SIZE, 0)
            }
            (Inbox::Answers, Some(admin)) => (Some(&mut admin.answers.entries), CQE_SIZE, 0),
            (Inbox::Events, Some(admin)) => (Some(&mut admin.async_events.entries), EQE_SIZE, 3),
            (Inbox::CompletionEvents(0), Some(admin)) => {
                (Some(&mut admin.command_events.entries), EQE_SIZE, 3)
            }
            (Inbox::CompletionEvents(eqn), _) => {
                let eq = self.eqs.find_mut(eqn);
                (eq.map(|eq| &mut eq.entries), EQE_SIZE, 3)
            }
            (_, None) => return false,
        };
        let Some(ring) = ring else { return false };
        entry[owner_at] = entry[owner_at] & 0x7f | u8::from(ring.owner()) << 7;
        let pushed = ring.push(&self.memory, &entry[..size]);
        self.note(pushed).is_some()
    }
}
