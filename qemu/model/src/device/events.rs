//! Event queues, and the interrupts that announce their entries.

use std::fs::File;
use std::io::Write;

use erdma::abi::command::{EqCommand, EqType};
use erdma::abi::completion::{Aeqe, AeqeHeader, AsyncType, Ceqe, CeqeHeader};
use erdma::abi::doorbell::EqDoorbell;
use erdma::abi::limits::{EQE_SIZE, MAX_CEQS};
use erdma::abi::register::MAX_VECTORS;
use zerocopy::IntoBytes;

use super::Device;
use super::completion::INDEX_MASK;
use super::ring::{OwnerRing, Ring, join};
use crate::memory::Memory;
use crate::violation::{Checked, breach, require};

/// The command EQ is number 0.
pub(super) const EQ_COUNT: u32 = MAX_CEQS as u32 + 1;
/// Linux keeps only 16 bits of an EQ's consumer index, which could not count a deeper queue.
pub(super) const LOG_MAX_EQ: u8 = 15;

#[derive(Default)]
pub(crate) struct Interrupts {
    /// The eventfd of each vector, when the guest has set it up.
    lines: [Option<File>; MAX_VECTORS],
    /// Vectors that were raised without one.
    pending: u32,
}

impl Interrupts {
    fn raise(&mut self, vector: usize) {
        match &mut self.lines[vector] {
            // It fails only if the guest is gone, or has the interrupt waiting already.
            Some(line) => drop(line.write(&1u64.to_ne_bytes())),
            None => self.pending |= 1 << vector,
        }
    }

    pub fn assign(&mut self, vector: usize, line: Option<File>) {
        self.lines[vector] = line;
        if self.pending & 1 << vector != 0 {
            self.pending &= !(1 << vector);
            self.raise(vector);
        }
    }

    pub fn take_pending(&mut self) -> u32 {
        std::mem::take(&mut self.pending)
    }
}

#[derive(Clone, Copy)]
pub(super) enum EqName {
    Async,
    /// The command EQ, or a completion EQ.
    Numbered(u32),
}

pub(super) struct EventQueue {
    pub entries: OwnerRing,
    vector: usize,
    armed: bool,
}

impl EventQueue {
    /// Linux first rings an EQ from its interrupt handler, so an EQ starts armed.
    pub fn new(ring: Ring, vector: usize) -> Self {
        Self {
            entries: OwnerRing::new(ring),
            vector,
            armed: true,
        }
    }

    /// Disarms the queue, and returns the vector to raise if it was armed.
    fn fire(&mut self) -> Option<usize> {
        std::mem::take(&mut self.armed).then_some(self.vector)
    }
}

impl Device {
    pub(super) fn create_eq(&mut self, command: EqCommand) -> Checked {
        let EqCommand {
            vector, log_depth, ..
        } = command;
        check_kind(command)?;
        require!(
            usize::from(vector) < MAX_VECTORS,
            Number,
            "there is no vector {vector}"
        );
        require!(
            log_depth <= LOG_MAX_EQ,
            Command,
            "an EQ cannot have 2^{log_depth} entries"
        );
        let record = join(command.record_low, command.record_high);
        let ring = Ring::contiguous(&self.memory, command.ring, 1 << log_depth, EQE_SIZE, record)?;
        self.eqs
            .insert(command.eqn.into(), EventQueue::new(ring, vector.into()))
    }

    pub(super) fn destroy_eq(&mut self, command: EqCommand) -> Checked {
        check_kind(command)?;
        let eqn = command.eqn.into();
        require!(
            self.cqs.values().all(|cq| cq.eqn != eqn),
            Number,
            "a CQ still uses EQ {eqn}"
        );
        let eq = self.eqs.remove(eqn)?;
        self.registers.retired_eqs |= 1 << eqn;
        self.note(eq.entries.ring.check_intact(&self.memory));
        Ok(())
    }

    fn event_queue(&mut self, name: EqName) -> Option<(&mut EventQueue, &Memory)> {
        let admin = self.admin.as_mut()?;
        let queue = match name {
            EqName::Async => &mut admin.async_events,
            EqName::Numbered(0) => &mut admin.command_events,
            EqName::Numbered(eqn) => self.eqs.find_mut(eqn)?,
        };
        Some((queue, &self.memory))
    }

    fn interrupt(&mut self, vector: Option<usize>) {
        if let Some(vector) = vector {
            self.counters.interrupts += 1;
            self.interrupts.raise(vector);
        }
    }

    /// Appends the entry that `entry` builds from the owner bit.
    fn post_event<E: IntoBytes + zerocopy::Immutable>(
        &mut self,
        name: EqName,
        entry: impl FnOnce(bool) -> E,
    ) {
        let Some((queue, memory)) = self.event_queue(name) else {
            return;
        };
        let entry = entry(queue.entries.owner());
        let pushed = queue.entries.push(memory, entry.as_bytes());
        let vector = queue.fire();
        self.note(pushed.map_err(|breach| breach.on("event queue")));
        self.interrupt(vector);
    }

    pub(super) fn post_cq_event(&mut self, eqn: u32, cqn: u32, producer: u32) {
        let header = CeqeHeader::new()
            .with_cqn(cqn)
            .with_producer(producer & INDEX_MASK);
        self.post_event(EqName::Numbered(eqn), |owner| Ceqe {
            header: header.with_owner(owner),
            reserved: 0,
        });
    }

    pub fn post_async(&mut self, kind: AsyncType, number: u32) {
        self.post_event(EqName::Async, |owner| Aeqe {
            header: AeqeHeader::new().with_kind(kind as u8).with_owner(owner),
            number,
            ..Aeqe::default()
        });
    }

    pub(super) fn ring_eq(&mut self, name: EqName, doorbell: EqDoorbell) -> Checked {
        let Some((queue, _)) = self.event_queue(name) else {
            return match name {
                // An interrupt handler may still be running when its queue is destroyed.
                EqName::Numbered(eqn) if self.registers.retired_eqs & 1 << eqn == 0 => {
                    Err(breach!(Doorbell, "there is no EQ {eqn}"))
                }
                _ => Ok(()),
            };
        };
        queue.armed |= doorbell.arm();
        if queue.entries.producer as u16 != doorbell.consumer() as u16 {
            let vector = queue.fire();
            self.interrupt(vector);
        }
        Ok(())
    }
}

fn check_kind(EqCommand { kind, .. }: EqCommand) -> Checked {
    require!(
        kind == EqType::Completion as u8,
        Command,
        "type {kind} is not a completion EQ"
    );
    Ok(())
}
