//! Reset and start, through the registers, and the rings that exist between the two.
#![allow(unsafe_code)]

use super::claim::Claim;
use super::commands::CommandQueue;
use super::events::{EVENT_DEPTH, Event, EventRing};
use super::health::{Check, Health};
use super::open::DeviceOptions;
use super::waiting::{block_on, until};
use crate::abi::command::CommonOpcode;
use crate::abi::{doorbell, register};
use crate::lifecycle::{Answer, Command, Context, Ending, Held, Job};
use crate::memory::mtt::halves;
use crate::{Error, Machine, Result};
use alloc::{sync::Arc, vec::Vec};
use core::mem;
use core::time::Duration;

const RESET_TIMEOUT: Duration = Duration::from_secs(1);
/// How long another core may take to finish ringing a doorbell.
const DOORBELL_TIMEOUT: Duration = Duration::from_secs(1);
const INIT_TIMEOUT: Duration = Duration::from_secs(10);
/// What every register reads as if the function is absent, or its memory decoding is off.
const UNREACHABLE: u32 = u32::MAX;

/// How far an adapter is on its way down. Each wait has its deadline.
#[derive(Clone, Copy)]
enum Closure {
    Open,
    AwaitingDoorbells(Duration),
    Resetting(Duration),
    Closed(Result<()>),
}

/// An adapter that has been given rings. Dropping it resets the adapter, and waits for that.
pub(super) struct Adapter<M: Machine> {
    pub machine: M,
    pub context: Arc<Context>,
    commands: CommandQueue<M>,
    async_events: EventRing<M>,
    /// What the adapter may touch until it is reset.
    until_reset: Vec<Held>,
    health: Health,
    watches_status: bool,
    reported_unresponsive: bool,
    closure: Closure,
    /// Given up only after the reset that dropping does.
    pub claim: Claim,
}

impl<M: Machine> Adapter<M> {
    /// Resets the function and allocates its rings, of which it is told nothing yet.
    pub async fn prepare(machine: M, options: &DeviceOptions) -> Result<Self> {
        let claim = claim_and_reset(&machine).await?;
        let context = claim.context.clone();
        let commands = CommandQueue::new(&machine, &context, options)?;
        let async_events = EventRing::new(&machine, &context, doorbell::AEQ, EVENT_DEPTH)?
            .rearming(options.interrupts);
        Ok(Self {
            until_reset: alloc::vec![commands.memory(), async_events.memory()],
            health: Health::new(options.heartbeat, machine.now()),
            machine,
            context,
            commands,
            async_events,
            watches_status: false,
            reported_unresponsive: false,
            closure: Closure::Open,
            claim,
        })
    }

    pub async fn start(&mut self) -> Result<()> {
        self.program_rings();
        // SAFETY: the adapter has been given only rings that are held until it is reset.
        unsafe { (self.machine).write32(register::CONTROL, register::CONTROL_INIT) };
        let (machine, done) = (&self.machine, register::STATUS_INIT_DONE);
        let deadline = machine.now() + INIT_TIMEOUT;
        let is_started = || has_status(machine, done);
        until(|| poll_for(machine, deadline, "the adapter to start", is_started)).await
    }

    /// Starts ringing the command CQ, which Linux does once the event queues exist.
    pub fn arm_commands(&mut self) {
        self.commands.arm();
    }

    /// Starts taking the loss of "init done" for a failure, unless it is lost already. No other
    /// driver reads it twice, so an adapter may well clear it while it works.
    pub fn watch_status(&mut self) {
        self.watches_status = has_status(&self.machine, register::STATUS_INIT_DONE);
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
        (self.commands).step(&self.machine, &self.context, now, &mut self.until_reset);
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
        if self.watches_status && !has_status(&self.machine, register::STATUS_INIT_DONE) {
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
    pub async fn execute(&mut self, command: Command) -> Result<Answer> {
        let mut pending = self.context.request(command, (), Ok);
        let answer = until(|| {
            self.step();
            pending.poll()
        });
        let answer = answer.await?;
        await_old_doorbells(&self.machine, &self.claim).await?;
        Ok(answer)
    }

    /// Whether the adapter has failed, so that only a reset helps.
    pub fn is_unresponsive(&self) -> bool {
        self.commands.unresponsive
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

    /// Takes the adapter as far towards its reset as it goes without waiting.
    pub fn poll_close(&mut self) -> Option<Result<()>> {
        loop {
            self.closure = match self.closure {
                Closure::Open => {
                    self.context.close();
                    Closure::AwaitingDoorbells(self.machine.now() + DOORBELL_TIMEOUT)
                }
                Closure::AwaitingDoorbells(deadline) => {
                    let is_quiet = || !self.context.records.is_any_ringing();
                    // A core that is stuck must not keep the adapter running. It holds up the
                    // next start instead.
                    _ = poll_for(&self.machine, deadline, "a doorbell", is_quiet)?;
                    Closure::Resetting(begin_reset(&self.machine))
                }
                Closure::Resetting(deadline) => {
                    let outcome = poll_reset(&self.machine, deadline)?;
                    self.release(outcome.map_or(Ending::Lost, |()| Ending::Reset));
                    Closure::Closed(outcome)
                }
                Closure::Closed(outcome) => return Some(outcome),
            };
        }
    }

    fn release(&mut self, ending: Ending) {
        self.commands.abandon(Error::Gone, &mut self.until_reset);
        let held = mem::take(&mut self.until_reset);
        self.context.end(ending);
        if ending == Ending::Lost {
            mem::forget(held);
        }
    }
}

impl<M: Machine> Drop for Adapter<M> {
    fn drop(&mut self) {
        // Nobody is left to hear of a failed reset. The memory is safe either way.
        _ = block_on(until(|| self.poll_close()));
    }
}

/// Stops whatever an earlier kernel left the adapter doing. It needs memory decoding only.
///
/// Such an adapter still has rings in memory that is now yours, so call this before you turn bus
/// mastering on. It blocks for up to a second, and fails if the function has an open
/// [`Device`](crate::Device).
pub fn reset(machine: &impl Machine) -> Result<()> {
    block_on(claim_and_reset(machine)).map(drop)
}

async fn claim_and_reset(machine: &impl Machine) -> Result<Claim> {
    check_function(machine)?;
    let claim = Claim::new(machine)?;
    await_old_doorbells(machine, &claim).await?;
    // Alibaba's driver resets only version 2, and Linux none. Another is reset only if it runs.
    let reports_reset = machine.read32(register::VERSION) == register::VERSION_2;
    if !reports_reset && !has_status(machine, register::STATUS_INIT_DONE) {
        return Ok(claim);
    }
    let deadline = begin_reset(machine);
    match until(|| poll_reset(machine, deadline)).await {
        Err(error) if reports_reset => Err(error),
        _ => Ok(claim),
    }
}

fn check_function(machine: &impl Machine) -> Result<()> {
    if matches!(machine.read32(register::VERSION), 0 | UNREACHABLE) {
        return Err(Error::Garbage("no version: is the PCI function enabled?"));
    }
    super::Mode::read(machine).map(drop)
}

async fn await_old_doorbells(machine: &impl Machine, claim: &Claim) -> Result<()> {
    let deadline = machine.now() + DOORBELL_TIMEOUT;
    let step = "another core to finish ringing a doorbell of the closed device";
    until(|| poll_for(machine, deadline, step, || !claim.awaits_old_doorbell())).await
}

/// Gives the reset's deadline.
fn begin_reset(machine: &impl Machine) -> Duration {
    // SAFETY: a reset points the adapter at nothing.
    unsafe { machine.write32(register::CONTROL, register::CONTROL_RESET) };
    machine.now() + RESET_TIMEOUT
}

fn poll_reset(machine: &impl Machine, deadline: Duration) -> Option<Result<()>> {
    let is_reset = || has_status(machine, register::STATUS_RESET_DONE);
    poll_for(machine, deadline, "the adapter to reset", is_reset)
}

fn has_status(machine: &impl Machine, bit: u32) -> bool {
    let status = machine.read32(register::STATUS);
    status != UNREACHABLE && status & bit != 0
}

/// Looks once at whether `step` is done. Gives `None` while it still has time.
fn poll_for(
    machine: &impl Machine,
    deadline: Duration,
    step: &'static str,
    is_done: impl FnOnce() -> bool,
) -> Option<Result<()>> {
    // The clock comes first, so that a stall between the two reads is no time-out.
    let expired = machine.now() >= deadline;
    match is_done() {
        true => Some(Ok(())),
        false => expired.then_some(Err(Error::Timeout(step))),
    }
}
