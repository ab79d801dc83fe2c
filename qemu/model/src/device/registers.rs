//! The registers of BAR 0, and reset and start-up.

use std::collections::BTreeMap;

use erdma::abi::limits::{CQE_SIZE, EQE_SIZE, WQEBB_SIZE, WQEBBS_PER_COMMAND};
use erdma::abi::register::*;
use zerocopy::IntoBytes;

use super::command_queue::AdminQueues;
use super::doorbells::is_doorbell;
use super::events::LOG_MAX_EQ;
use super::ring::Ring;
use super::{Device, Effect};
use crate::memory::Memory;
use crate::violation::{Checked, breach, require};

/// Version 2, big-endian: the one that Alibaba's driver resets.
const HARDWARE_VERSION: u32 = 2u32.swap_bytes();

#[derive(Default)]
pub(super) struct Registers {
    pub status: u32,
    /// The set-up registers that have been written, by offset.
    written: BTreeMap<usize, u64>,
    /// Whether a reset write stopped the function, as opposed to its never having started.
    pub was_running: bool,
    /// The completion EQs that have been destroyed, a bit each.
    pub retired_eqs: u32,
}

impl Registers {
    fn get(&self, offset: usize) -> Checked<u64> {
        let value = self.written.get(&offset).copied();
        value.ok_or_else(|| breach!(Register, "register {offset:#x} was not set before start-up"))
    }

    fn ring(&self, memory: &Memory, offsets: [usize; 4], entry_size: usize) -> Checked<Ring> {
        let [low, high, depth, record] = offsets.map(|offset| self.get(offset));
        let depth = depth?;
        require!(
            depth <= 1 << LOG_MAX_EQ,
            Register,
            "a depth of {depth} is too great"
        );
        Ring::contiguous(
            memory,
            high? << 32 | low?,
            depth as u32,
            entry_size,
            record?,
        )
    }

    fn admin_queues(&self, memory: &Memory) -> Checked<AdminQueues> {
        let sq = [
            COMMAND_SQ_LOW,
            COMMAND_SQ_HIGH,
            COMMAND_DEPTH,
            COMMAND_SQ_RECORD,
        ];
        let cq = [
            COMMAND_CQ_LOW,
            COMMAND_CQ_HIGH,
            COMMAND_DEPTH,
            COMMAND_CQ_RECORD,
        ];
        let eq = [
            COMMAND_EQ_LOW,
            COMMAND_EQ_HIGH,
            COMMAND_EQ_DEPTH,
            COMMAND_EQ_RECORD,
        ];
        let aeq = [AEQ_LOW, AEQ_HIGH, AEQ_DEPTH, AEQ_RECORD];
        let sq = self.ring(memory, sq, WQEBB_SIZE)?;
        require!(
            sq.depth as usize >= WQEBBS_PER_COMMAND,
            Register,
            "no command fits the ring"
        );
        Ok(AdminQueues::new(
            sq,
            self.ring(memory, cq, CQE_SIZE)?,
            self.ring(memory, eq, EQE_SIZE)?,
            self.ring(memory, aeq, EQE_SIZE)?,
        ))
    }
}

impl Device {
    pub fn read(&mut self, offset: usize, bytes: &mut [u8]) {
        self.counters.register_reads += 1;
        // What a PCI read returns when nothing answers it.
        bytes.fill(0xff);
        if self.powered && self.read_register(offset, bytes).is_none() {
            let len = bytes.len();
            self.report(breach!(
                Register,
                "there are no {len} bytes to read at {offset:#x}"
            ));
        }
        if offset == STATUS && self.settings.forgets_init_done {
            self.registers.status &= !STATUS_INIT_DONE;
        }
    }

    fn read_register(&self, offset: usize, bytes: &mut [u8]) -> Option<()> {
        if offset >= SEND_COUNTERS {
            return self.read_counter(offset, bytes);
        }
        let [a, b, c, d, e, f] = self.mac;
        let value = match offset {
            VERSION if self.is_dead => 0,
            VERSION => HARDWARE_VERSION,
            PROTOCOL if self.settings.roce => PROTOCOL_ROCE_V2,
            PROTOCOL => PROTOCOL_IWARP,
            STATUS => self.registers.status,
            MAC_LOW => u32::from_be_bytes([c, d, e, f]),
            MAC_HIGH => u32::from_be_bytes([0, 0, a, b]),
            DIRECT_WQE_GROUPS => 0,
            _ => return None,
        };
        value.write_to(bytes).ok()
    }

    /// Counters are 64 bits wide, and may be read in halves.
    fn read_counter(&self, offset: usize, bytes: &mut [u8]) -> Option<()> {
        let stats = &self.stats;
        let (block, at) = match offset.checked_sub(RECEIVE_COUNTERS) {
            Some(at) => (stats.received.as_bytes().to_vec(), at),
            None => {
                let block = [stats.send_requests.as_bytes(), stats.sent.as_bytes()].concat();
                (block, offset - SEND_COUNTERS)
            }
        };
        let natural = matches!(bytes.len(), 4 | 8) && at.is_multiple_of(bytes.len());
        bytes.copy_from_slice(block.get(at..)?.get(..bytes.len()).filter(|_| natural)?);
        Some(())
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Effect {
        let effect = match (self.powered, is_doorbell(offset)) {
            (false, _) => Ok(Effect::None),
            _ if self.is_dead => Err(breach!(
                Register,
                "a function with no version was written to"
            )),
            (true, true) => self.ring(offset, bytes),
            (true, false) => self.write_register(offset, bytes),
        };
        self.note(effect).unwrap_or(Effect::None)
    }

    fn write_register(&mut self, offset: usize, bytes: &[u8]) -> Checked<Effect> {
        let width = match offset {
            CONTROL | COMMAND_SQ_LOW..=AEQ_DEPTH => size_of::<u32>(),
            COMMAND_SQ_RECORD..=AEQ_RECORD => size_of::<u64>(),
            _ => {
                return Err(breach!(
                    Register,
                    "there is no register to write at {offset:#x}"
                ));
            }
        };
        require!(
            bytes.len() == width && offset.is_multiple_of(width),
            Register,
            "{} bytes at {offset:#x} are not one whole register",
            bytes.len()
        );
        let mut value = 0u64;
        value.as_mut_bytes()[..width].copy_from_slice(bytes);
        if offset == CONTROL {
            return self.control(value as u32);
        }
        require!(
            self.admin.is_none(),
            Register,
            "register {offset:#x} was set after start-up"
        );
        self.registers.written.insert(offset, value);
        Ok(Effect::None)
    }

    fn control(&mut self, value: u32) -> Checked<Effect> {
        if self.faults.ignore_control {
            return Ok(Effect::None);
        }
        if self.faults.is_slow {
            (self.faults.held_control, self.registers.status) = (Some(value), 0);
            return Ok(Effect::None);
        }
        self.obey(value)
    }

    /// Whether a reset, a start or a command waits to be released.
    pub fn is_holding(&self) -> bool {
        self.faults.held_control.is_some() || self.faults.is_slow && self.has_posted_command()
    }

    /// Lets the oldest of those go on, and says whether there was one.
    pub fn let_one_pass(&mut self) -> bool {
        let was_holding = self.is_holding();
        match self.faults.held_control.take() {
            Some(value) => {
                let outcome = self.obey(value);
                self.note(outcome);
            }
            None => self.faults.lets_one_pass = was_holding,
        }
        was_holding
    }

    fn obey(&mut self, value: u32) -> Checked<Effect> {
        match value {
            CONTROL_RESET => {
                let was_running = self.admin.is_some() || self.registers.was_running;
                self.reset();
                self.registers.was_running = was_running;
                self.registers.status = STATUS_RESET_DONE;
                Ok(Effect::Stopped)
            }
            CONTROL_INIT if self.crashed => Ok(Effect::None),
            CONTROL_INIT => {
                require!(
                    self.admin.is_none(),
                    Register,
                    "the function was started twice"
                );
                require!(self.bus_master, Register, "start-up needs bus mastering");
                let has_interrupts = self.msix_enabled || !self.settings.needs_msix;
                require!(has_interrupts, Register, "start-up needs MSI-X");
                let queues = self.registers.admin_queues(&self.memory);
                self.admin = Some(queues.map_err(|breach| breach.on("start-up"))?);
                self.registers.status = STATUS_INIT_DONE;
                Ok(Effect::None)
            }
            _ => Err(breach!(
                Register,
                "{value:#x} is neither a reset nor a start"
            )),
        }
    }
}
