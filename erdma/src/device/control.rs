//! Reset and start, through the registers, and the rings that exist between the two.
#![allow(unsafe_code)]

use super::claim::Claim;
use super::commands::CommandQueue;
use super::events::{EVENT_DEPTH, Event, EventRing};
use super::health::{Check, Health};
use super::open::DeviceOptions;
use crate::abi::command::CommonOpcode;
use crate::abi::{doorbell, register};
use crate::lifecycle::{Answer, Command, Context, Ending, Held, Job};
use crate::memory::mtt::halves;
use crate::{Error, Machine, Result};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::time::Duration;
use core::{hint, mem};

const RESET_TIMEOUT: Duration = Duration::from_secs(1);
const INIT_TIMEOUT: Duration = Duration::from_secs(10);
/// What every register reads as if the function is absent, or its memory decoding is off.
const UNREACHABLE: u32 = u32::MAX;

/// A started adapter. Dropping it resets the adapter.
pub(super) struct Adapter<M: Machine> {
    pub machine: M,
    pub context: Arc<Context>,
    commands: CommandQueue<M>,
    async_events: EventRing<M>,
    /// What the adapter may touch until it is reset.
    until_reset: Vec<Held>,
    health: Health,
    reported_unresponsive: bool,
    /// Given up only after the reset that dropping does.
    pub claim: Claim,
}

impl<M: Machine> Adapter<M> {
    pub fn start(machine: M, options: &DeviceOptions) -> Result<Self> {
        check_function(&machine)?;
        let claim = Claim::new(&machine)?;
        // An earlier kernel may have left the adapter running. Linux starts every version without
        // a reset, so one that may never report it gets its chance to start too.
        if let Err(error) = reset(&machine)
            && machine.read32(register::VERSION) == register::VERSION_2
        {
            return Err(error);
        }
        let context = Arc::new(Context::default());
        let commands = CommandQueue::new(&machine, &context, options)?;
        let async_events = EventRing::new(&machine, &context, doorbell::AEQ, EVENT_DEPTH)?
            .rearming(options.interrupts);
        let mut adapter = Self {
            until_reset: alloc::vec![commands.memory(), async_events.memory()],
            health: Health::new(options.heartbeat, machine.now()),
            machine,
            context,
            commands,
            async_events,
            reported_unresponsive: false,
            claim,
        };
        adapter.program_rings();
        // SAFETY: the adapter has been given only rings that are held until it is reset.
        unsafe { (adapter.machine).write32(register::CONTROL, register::CONTROL_INIT) };
        let done = register::STATUS_INIT_DONE;
        await_status(&adapter.machine, done, INIT_TIMEOUT, "the adapter to start")?;
        adapter.commands.arm();
        Ok(adapter)
    }

    fn program_rings(&self) {
        use register::*;
        let (commands, aeq) = (&self.commands, &self.async_events);
        let (sq, cq, eq) = (&commands.sq, &commands.cq.ring, &commands.events);
        let rings = [
            (AEQ_LOW, AEQ_HIGH, aeq.bus()),
            (COMMAND_SQ_LOW, COMMAND_SQ_HIGH, sq.bus()),
            (COMMAND_CQ_LOW, COMMAND_CQ_HIGH, cq.bus()),
            (COMMAND_EQ_LOW, COMMAND_EQ_HIGH, eq.bus()),
        ];
        let depths = [
            (AEQ_DEPTH, aeq.depth()),
            (COMMAND_DEPTH, sq.depth()),
            (COMMAND_EQ_DEPTH, eq.depth()),
        ];
        let records = [
            (AEQ_RECORD, aeq.record()),
            (COMMAND_SQ_RECORD, commands.sq_doorbell.record.bus()),
            (COMMAND_CQ_RECORD, commands.cq_doorbell.record.bus()),
            (COMMAND_EQ_RECORD, eq.record()),
        ];
        // SAFETY: `until_reset` holds each of these rings and records, of these sizes.
        unsafe {
            for (low_register, high_register, address) in rings {
                let (low, high) = halves(address);
                self.machine.write32(high_register, high);
                self.machine.write32(low_register, low);
            }
            for (register, depth) in depths {
                self.machine.write32(register, depth as u32);
            }
            for (register, address) in records {
                self.machine.write64(register, address);
            }
        }
    }

    pub fn step(&mut self) {
        let now = self.machine.now();
        (self.commands).step(&self.context, now, &mut self.until_reset);
        match self.health.due(now, self.commands.waiting_since()) {
            Some(Check::ReadStatus) => self.check_status(),
            Some(Check::SendHeartbeat) if !self.commands.unresponsive => {
                let query = Command::common(CommonOpcode::QueryFirmware, ());
                self.context.submit(Job::new(query, (), drop));
            }
            _ => {}
        }
    }

    #[cold]
    fn check_status(&mut self) {
        if !has_status(&self.machine, register::STATUS_INIT_DONE) {
            (self.commands).give_up(Error::Unresponsive, &mut self.until_reset);
        }
    }

    pub fn is_busy(&self) -> bool {
        self.commands.is_busy() || self.context.has_jobs()
    }

    pub fn refused_destroy(&self) -> Option<Error> {
        self.commands.refused_destroy
    }

    pub fn timeout(&self) -> Duration {
        self.commands.timeout
    }

    /// Runs one command to its end.
    pub fn execute(&mut self, command: Command) -> Result<Answer> {
        let mut pending = self.context.request(command, (), Ok);
        loop {
            self.step();
            if let Some(outcome) = pending.poll() {
                return outcome;
            }
        }
    }

    pub fn hold_until_reset(&mut self, held: Held) {
        self.until_reset.push(held);
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        if let Some(failure) = self.take_failure() {
            return Some(failure);
        }
        let event = Event::decode(self.async_events.pop()?);
        // No event is known to mean that the whole adapter has failed, so any of them may.
        self.check_status();
        self.take_failure().or(Some(event))
    }

    fn take_failure(&mut self) -> Option<Event> {
        let failed = self.commands.unresponsive;
        (failed && !mem::replace(&mut self.reported_unresponsive, true))
            .then_some(Event::Unresponsive)
    }

    pub fn close(&mut self) -> Result<()> {
        if !self.context.is_open() {
            return Ok(());
        }
        self.context.close();
        let outcome = reset(&self.machine);
        self.commands.abandon(Error::Gone, &mut self.until_reset);
        let held: Held = Box::new(mem::take(&mut self.until_reset));
        if outcome.is_ok() {
            self.context.end(Ending::Reset);
            drop(held);
        } else {
            self.context.end(Ending::Lost);
            mem::forget(held);
        }
        outcome
    }
}

impl<M: Machine> Drop for Adapter<M> {
    fn drop(&mut self) {
        // Only `Device::close` can report a failed reset. The memory is safe either way.
        _ = self.close();
    }
}

fn check_function(machine: &impl Machine) -> Result<()> {
    if matches!(machine.read32(register::VERSION), 0 | UNREACHABLE) {
        return Err(Error::Garbage("no version: is the PCI function enabled?"));
    }
    super::Mode::read(machine).map(drop)
}

fn reset(machine: &impl Machine) -> Result<()> {
    // SAFETY: a reset points the adapter at nothing.
    unsafe { machine.write32(register::CONTROL, register::CONTROL_RESET) };
    let done = register::STATUS_RESET_DONE;
    await_status(machine, done, RESET_TIMEOUT, "the adapter to reset")
}

fn has_status(machine: &impl Machine, bit: u32) -> bool {
    let status = machine.read32(register::STATUS);
    status != UNREACHABLE && status & bit != 0
}

fn await_status(
    machine: &impl Machine,
    bit: u32,
    timeout: Duration,
    step: &'static str,
) -> Result<()> {
    let deadline = machine.now() + timeout;
    loop {
        // The clock comes first, so that a stall between the two reads is no time-out.
        let expired = machine.now() >= deadline;
        if has_status(machine, bit) {
            return Ok(());
        }
        if expired {
            return Err(Error::Timeout(step));
        }
        hint::spin_loop();
    }
}
