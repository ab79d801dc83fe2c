//! The command ring and its completions.

use super::events::EventRing;
use super::open::DeviceOptions;
use crate::abi::completion::{CommandCqe, CqeHeader};
use crate::abi::doorbell::{self, CqDoorbell, SqDoorbell};
use crate::abi::limits::WQEBBS_PER_COMMAND;
use crate::cq::EVENT_COUNT_MASK;
use crate::doorbell::Doorbell;
use crate::lifecycle::{Context, Held, Job};
use crate::memory::ring::{CqeInbox, Ring};
use crate::{Error, Machine, Result};
use alloc::{boxed::Box, collections::VecDeque, sync::Arc, vec::Vec};
use core::time::Duration;

/// As many as Linux uses, since the least that works is unknown.
const SLOTS: usize = 128;
const DEPTH: usize = SLOTS * WQEBBS_PER_COMMAND;

struct Sent {
    job: Job,
    at: Duration,
}

pub(super) struct CommandQueue<M> {
    pub sq: Ring,
    pub sq_doorbell: Doorbell<M>,
    pub cq: CqeInbox,
    pub cq_doorbell: Doorbell<M>,
    pub events: EventRing<M>,
    pub timeout: Duration,
    /// Set for good once the adapter has failed.
    pub unresponsive: bool,
    /// The adapter's first refusal to destroy an object.
    pub refused_destroy: Option<Error>,
    flush_delay: Duration,
    /// Whether the CQ has been armed, and so is armed again after each batch of answers.
    is_armed: bool,
    event_count: u8,
    producer: u16,
    /// The slots from the oldest unanswered command up to `producer`.
    sent: VecDeque<Option<Sent>>,
}

impl<M: Machine> CommandQueue<M> {
    pub fn new(machine: &M, context: &Arc<Context>, options: &DeviceOptions) -> Result<Self> {
        Ok(Self {
            sq: Ring::contiguous(machine, DEPTH)?,
            sq_doorbell: Doorbell::new(machine, context, doorbell::COMMAND_SQ)?,
            cq: CqeInbox::new(Ring::contiguous(machine, DEPTH)?),
            cq_doorbell: Doorbell::new(machine, context, doorbell::COMMAND_CQ)?,
            events: EventRing::new(machine, context, doorbell::EQ, SLOTS)?
                .rearming(options.interrupts),
            timeout: options.command_timeout,
            unresponsive: false,
            refused_destroy: None,
            flush_delay: options.flush_delay,
            is_armed: false,
            event_count: 0,
            producer: 0,
            sent: VecDeque::new(),
        })
    }

    /// All that the adapter touches for this queue.
    pub fn memory(&self) -> Held {
        let rings = [self.sq.backing(), self.cq.ring.backing()];
        let records = [&self.sq_doorbell, &self.cq_doorbell].map(|bell| bell.record.clone());
        Box::new((rings, records, self.events.memory()))
    }

    pub fn is_busy(&self) -> bool {
        !self.sent.is_empty()
    }

    pub fn step(
        &mut self,
        machine: &M,
        context: &Context,
        now: Duration,
        until_reset: &mut Vec<Held>,
    ) {
        let taken = self.cq.taken();
        self.collect_answers(until_reset);
        let has_fired = (0..SLOTS).map_while(|_| self.events.pop()).count() > 0;
        self.event_count = self.event_count.wrapping_add(has_fired.into());
        if self.is_armed && (has_fired || self.cq.taken() != taken) {
            self.arm();
        }
        if let Some(Some(oldest)) = self.sent.front()
            && now.saturating_sub(oldest.at) >= self.timeout
        {
            self.give_up(Error::Timeout(oldest.job.command.name), until_reset);
        }
        if self.unresponsive {
            while let Some(job) = context.next_job() {
                until_reset.extend(job.finish(Err(Error::Unresponsive)));
            }
        }
        self.send(machine, context, now);
    }

    /// When the oldest unanswered command was sent.
    pub fn waiting_since(&self) -> Option<Duration> {
        Some(self.sent.front()?.as_ref()?.at)
    }

    /// Fails the unanswered commands with `error`, and sends no more.
    pub fn give_up(&mut self, error: Error, until_reset: &mut Vec<Held>) {
        self.unresponsive = true;
        self.abandon(error, until_reset);
    }

    /// Fails every command that the adapter has not answered.
    pub fn abandon(&mut self, error: Error, until_reset: &mut Vec<Held>) {
        let unanswered = self.sent.drain(..).flatten();
        until_reset.extend(unanswered.map(|sent| sent.job.abandon(error)));
    }

    fn send(&mut self, machine: &M, context: &Context, now: Duration) {
        let before = self.producer;
        while self.sent.len() < SLOTS
            && let Some(job) = context.next_due_job(self.flush_delay, &|| machine.now())
        {
            let first = u32::from(self.producer);
            self.producer = self.producer.wrapping_add(WQEBBS_PER_COMMAND as u16);
            for (index, block) in (first..).zip(job.command.encode(self.producer)) {
                self.sq.store(index, block);
            }
            self.sent.push_back(Some(Sent { job, at: now }));
        }
        if self.producer != before {
            let value = SqDoorbell::new().with_producer(self.producer);
            self.sq_doorbell.ring(value.into_bits());
        }
    }

    fn collect_answers(&mut self, until_reset: &mut Vec<Held>) {
        // Bounded, so that an adapter that never stops writing cannot hold the core.
        for _ in 0..DEPTH {
            let Some(words) = self.cq.pop() else { break };
            let cqe: CommandCqe = zerocopy::transmute!(words);
            // An answer to nothing is dropped. If it was garbled, its command times out.
            let Some(job) = self.take_job(cqe.index.get()) else {
                continue;
            };
            let join = |[low, high]: [_; 2]| u64::from(high) << 32 | u64::from(low);
            let outcome = match CqeHeader::from_bits(cqe.header.get()).syndrome() {
                0 => Ok(cqe.results.map(|halves| join(halves.map(u32::from)))),
                status => Err(Error::Refused {
                    command: job.command.name,
                    status,
                }),
            };
            if let Some(held) = job.finish(outcome) {
                self.refused_destroy = self.refused_destroy.or(outcome.err());
                until_reset.push(held);
            }
        }
        while let Some(None) = self.sent.front() {
            self.sent.pop_front();
        }
    }

    /// Takes the command whose first WQEBB is `index`.
    fn take_job(&mut self, index: u32) -> Option<Job> {
        let in_flight = (self.sent.len() * WQEBBS_PER_COMMAND) as u16;
        let oldest = self.producer.wrapping_sub(in_flight);
        let distance = self.sq.slot(index.wrapping_sub(oldest.into()));
        if !distance.is_multiple_of(WQEBBS_PER_COMMAND) {
            return None;
        }
        let sent = self.sent.get_mut(distance / WQEBBS_PER_COMMAND)?.take()?;
        Some(sent.job)
    }

    /// Tells the adapter how far the CQ has been read, and asks for an event at the next answer.
    /// No driver lets this CQ lap in silence, so even a kernel that polls does it.
    pub fn arm(&mut self) {
        self.is_armed = true;
        let value = CqDoorbell::new()
            .with_consumer(self.cq.consumer())
            .with_arm(true)
            .with_event_count(self.event_count & EVENT_COUNT_MASK)
            .with_doorbell_count(self.event_count);
        self.cq_doorbell.ring(value.into_bits());
    }
}
