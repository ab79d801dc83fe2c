//! The rings that carry commands in and their answers out.

use erdma::abi::command::{CommandHeader, CommonOpcode, Module, RdmaOpcode};
use erdma::abi::completion::{CommandCqe, CqeHeader, QueueType};
use erdma::abi::doorbell::{CqDoorbell, SqDoorbell};
use erdma::abi::limits::{WQEBB_SIZE, WQEBBS_PER_COMMAND};
use zerocopy::{FromBytes, IntoBytes};

use super::Device;
use super::completion::{Cq, INDEX_MASK};
use super::doorbell_pages::Owner;
use super::events::EventQueue;
use super::ring::Ring;
use super::work_queue::{check_advance, check_record};
use crate::violation::{Checked, breach, require};

const STEP: u16 = WQEBBS_PER_COMMAND as u16;
/// The command CQ and the command EQ are each number 0, and share vector 0 with the async EQ.
const ADMIN: u32 = 0;
/// Real status codes are unknown. Drivers take anything but 0 for failure.
const STATUS_REFUSED: u8 = 1;

/// What a command answers: its two result words, or `None` for a refusal.
pub(crate) type Answer = Option<[u64; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Rdma(RdmaOpcode),
    Common(CommonOpcode),
}

pub(crate) struct Command {
    index: u16,
    slot: [u8; WQEBBS_PER_COMMAND * WQEBB_SIZE],
}

impl Command {
    fn header(&self) -> CommandHeader {
        CommandHeader::read_from_prefix(&self.slot)
            .expect("a slot holds a header")
            .0
    }

    pub fn body<T: FromBytes>(&self) -> T {
        let body = &self.slot[size_of::<CommandHeader>()..];
        T::read_from_prefix(body).expect("every body fits a slot").0
    }

    pub fn operation(&self) -> Checked<Operation> {
        let header = self.header();
        let (module, opcode) = (header.module(), header.opcode());
        require!(
            header.producer() == self.index.wrapping_add(STEP)
                && u16::from(header.extra_wqebbs()) + 1 == STEP,
            Header,
            "the command at index {} has {header:?}",
            self.index
        );
        let operation = Module::from_code(module).and_then(|module| match module {
            Module::Rdma => RdmaOpcode::from_code(opcode).map(Operation::Rdma),
            Module::Common => CommonOpcode::from_code(opcode).map(Operation::Common),
        });
        operation.ok_or_else(|| breach!(Command, "module {module} has no opcode {opcode}"))
    }
}

/// The queues that are set up through registers.
pub(super) struct AdminQueues {
    commands: Ring,
    posted: u16,
    fetched: u16,
    pub answers: Cq,
    /// How far the driver has said that it has read them.
    answers_read: u32,
    pub command_events: EventQueue,
    pub async_events: EventQueue,
}

impl AdminQueues {
    pub fn new(sq: Ring, cq: Ring, eq: Ring, aeq: Ring) -> Self {
        Self {
            commands: sq,
            posted: 0,
            fetched: 0,
            answers: Cq::new(cq, ADMIN, Owner::Shared),
            answers_read: 0,
            command_events: EventQueue::new(eq, ADMIN as usize),
            async_events: EventQueue::new(aeq, ADMIN as usize),
        }
    }
}

impl Device {
    pub(super) fn ring_command_sq(&mut self, doorbell: SqDoorbell) -> Checked {
        let admin = self
            .admin
            .as_mut()
            .expect("doorbells are taken only after start-up");
        let producer = doorbell.producer();
        check_advance(&admin.commands, admin.fetched, admin.posted, producer)?;
        require!(
            producer.is_multiple_of(STEP),
            ProducerIndex,
            "{producer} is inside a command"
        );
        admin.posted = producer;
        let record = check_record(&self.memory, &admin.commands, ADMIN, producer);
        self.note(record.map_err(|breach| breach.on("command queue")));
        Ok(())
    }

    pub(super) fn ring_command_cq(&mut self, doorbell: CqDoorbell) -> Checked {
        let admin = self
            .admin
            .as_mut()
            .expect("doorbells are taken only after start-up");
        require!(
            doorbell.cqn() == ADMIN,
            Doorbell,
            "the command CQ is not CQ {}",
            doorbell.cqn()
        );
        admin.answers_read = doorbell.consumer();
        if admin.answers.arm(doorbell) {
            let producer = admin.answers.entries.producer;
            self.post_cq_event(ADMIN, ADMIN, producer);
        }
        Ok(())
    }

    pub fn has_command(&self) -> bool {
        self.has_posted_command() && (!self.faults.is_slow || self.faults.lets_one_pass)
    }

    pub(super) fn has_posted_command(&self) -> bool {
        self.admin
            .as_ref()
            .is_some_and(|admin| admin.fetched != admin.posted && !self.crashed)
    }

    /// Takes the next command. It is `None` too if the ring has gone from memory.
    pub fn fetch_command(&mut self) -> Option<Command> {
        let admin = self
            .admin
            .as_mut()
            .filter(|admin| admin.fetched != admin.posted)?;
        let mut command = Command {
            index: admin.fetched,
            slot: [0; _],
        };
        admin.fetched = admin.fetched.wrapping_add(STEP);
        self.counters.commands += 1;
        self.faults.lets_one_pass = false;
        let read = admin
            .commands
            .read(&self.memory, command.index, &mut command.slot);
        self.note(read.map(|()| command))
    }

    pub fn answer(&mut self, command: &Command, answer: Answer) {
        let admin = self.admin.as_mut().expect("no command resets the function");
        // Only data CQs are known to lap without a word from the driver.
        let entries = &admin.answers.entries;
        let unread = entries.producer.wrapping_sub(admin.answers_read) & INDEX_MASK;
        if unread >= entries.ring.depth {
            return self.report(breach!(
                Doorbell,
                "the command CQ was not rung for {unread} answers, so the next is lost"
            ));
        }
        let header = CqeHeader::new()
            .with_owner(admin.answers.entries.owner())
            .with_opcode(command.header().opcode())
            .with_queue_type(QueueType::Command as u8)
            .with_syndrome(answer.map_or(STATUS_REFUSED, |_| 0));
        let halves = |word: u64| [word as u32, (word >> 32) as u32].map(Into::into);
        let entry = CommandCqe {
            header: header.into_bits().into(),
            index: u32::from(command.index).into(),
            results: answer.unwrap_or_default().map(halves),
            reserved: [0; 2],
        };
        let pushed = admin.answers.push(&self.memory, entry.as_bytes(), true);
        let producer = admin.answers.entries.producer;
        if self.note(pushed) == Some(true) {
            self.post_cq_event(ADMIN, ADMIN, producer);
        }
    }
}
