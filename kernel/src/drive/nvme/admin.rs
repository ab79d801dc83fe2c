//! The admin queue, which runs one command at a time and only during bring-up.
#![allow(unsafe_code)]

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::{Machine, PAGE_SIZE};
use nvmf::wire::Status;
use nvmf::wire::codes::{admin, feature};

use super::function::Function;
use super::ring::{Command, Ring};
use super::{Error, queue};

const CREATE_SUBMISSION_QUEUE: u8 = 0x01;
const CREATE_COMPLETION_QUEUE: u8 = 0x05;
/// In both of those commands. The other flags, interrupts among them, stay clear.
const CONTIGUOUS: u32 = 1;

const ENTRIES: u16 = 32;
/// As long as Linux waits.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// A drive that has been started. After a time-out it must not be used again.
pub(super) struct Admin<'a, M: Machine> {
    pub(super) function: &'a mut Function<M>,
    ring: Ring,
    last_id: u16,
}

impl<'a, M: Machine> Admin<'a, M> {
    pub(super) fn start(function: &'a mut Function<M>) -> Result<Self, Error> {
        let ring = Ring::new(function, 0, ENTRIES, PAGE_SIZE)?;
        // SAFETY: the function has just allocated rings of this size.
        unsafe { function.enable(ring.addresses(), ENTRIES)? };
        Ok(Self {
            function,
            ring,
            last_id: 0,
        })
    }

    /// The page that Identify returns for `structure`, a CNS value.
    pub(super) fn identify(&mut self, structure: u8, namespace: u32) -> Result<Vec<u8>, Error> {
        let scratch = self.ring.scratch;
        let command = Command {
            namespace,
            ..command(admin::IDENTIFY, scratch.bus, [structure.into(), 0])
        };
        self.execute("identify itself", command)?;
        let mut page = vec![0; PAGE_SIZE];
        // SAFETY: both are a page long, and the drive has finished writing.
        unsafe { (scratch.cpu.as_ptr()).copy_to_nonoverlapping(page.as_mut_ptr(), PAGE_SIZE) };
        Ok(page)
    }

    /// Creates `wanted` queue pairs, or as many as the drive and the memory allow if that is at
    /// least one.
    pub(super) fn create_queues(mut self, wanted: usize) -> Result<Vec<Ring>, Error> {
        let Some(last) = wanted.min(u16::MAX.into()).checked_sub(1) else {
            return Ok(Vec::new());
        };
        let last = last as u32;
        let request = [feature::QUEUE_COUNT.into(), last << 16 | last];
        let granted = self.execute("grant queues", command(admin::SET_FEATURES, 0, request))?;
        let last = last.min(granted >> 16).min(granted & 0xffff) as u16;

        let mut rings = Vec::new();
        for id in 1..=last + 1 {
            match self.create_queue(id) {
                Ok(ring) => rings.push(ring),
                Err(Error::Command(..) | Error::OutOfMemory) if !rings.is_empty() => break,
                Err(error) => return Err(error),
            }
        }
        Ok(rings)
    }

    fn create_queue(&mut self, id: u16) -> Result<Ring, Error> {
        const STEP: &str = "create a queue";
        let entries = self.function.max_entries().min(queue::MAX_ENTRIES);
        let ring = Ring::new(self.function, id, entries, queue::scratch_bytes(entries))?;
        let [submissions, completions] = ring.addresses();
        let shape = u32::from(entries - 1) << 16 | u32::from(id);
        let paired = u32::from(id) << 16 | CONTIGUOUS;
        for create in [
            command(CREATE_COMPLETION_QUEUE, completions, [shape, CONTIGUOUS]),
            command(CREATE_SUBMISSION_QUEUE, submissions, [shape, paired]),
        ] {
            self.execute(STEP, create)?;
        }
        Ok(ring)
    }

    /// Runs `command` to its end, and returns its result.
    fn execute(&mut self, step: &'static str, command: Command) -> Result<u32, Error> {
        self.last_id += 1;
        let id = self.last_id;
        let machine = &self.function.machine;
        // SAFETY: every earlier command has completed, and this module's commands name only the
        // function's own frames.
        unsafe { self.ring.push(Command { id, ..command }) };
        self.ring.announce(machine);
        let completion = self.function.wait(step, COMMAND_TIMEOUT, || {
            let completion = self.ring.pop()?;
            self.ring.acknowledge(machine);
            (completion.id == id).then_some(completion)
        })?;
        match completion.status {
            status if status.code() == Status::SUCCESS.code() => Ok(completion.result),
            status => Err(Error::Command(step, status)),
        }
    }
}

fn command(opcode: u8, page: u64, [dword10, dword11]: [u32; 2]) -> Command {
    Command {
        opcode,
        data: [page, 0],
        dwords: [dword10, dword11, 0, 0, 0, 0],
        ..Command::default()
    }
}
