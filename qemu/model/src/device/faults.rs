//! Faults that a test injects into commands.

use erdma::abi::command::{CommonOpcode, RdmaOpcode};

use super::Operation;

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
}

#[derive(Default)]
pub(crate) struct Faults {
    pub ignore_control: bool,
    /// Each with the number of commands that have passed since it was added.
    commands: Vec<(Commands, CommandFault, u64)>,
}

impl Faults {
    pub fn add(&mut self, commands: Commands, fault: CommandFault) {
        self.commands.push((commands, fault, 0));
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
