//! The admin queue, which runs one command at a time while the drive is being started.
#![allow(unsafe_code)]

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use dma::{PAGE_SIZE, Registers};
use nvmf::wire::Status;
use nvmf::wire::codes::{admin, feature};

use super::Error;
use super::function::Function;
use super::inspector;
use super::ring::{Command, Ring};
use crate::Smart;

const CREATE_SUBMISSION_QUEUE: u8 = 0x01;
const CREATE_COMPLETION_QUEUE: u8 = 0x05;
/// In both of those commands. The other flags, interrupts among them, stay clear.
const CONTIGUOUS: u32 = 1;

const ENTRIES: u16 = 32;
/// As long as Linux waits.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// A drive and its admin ring. After a time-out the drive must be reset.
pub(super) struct Admin<'a, M: Registers> {
    pub(super) function: &'a Function<M>,
    ring: &'a mut Ring,
}

impl<'a, M: Registers> Admin<'a, M> {
    pub(super) fn allocate_ring(function: &mut Function<M>) -> Result<Ring, Error> {
        Ring::new(function, 0, ENTRIES, PAGE_SIZE)
    }

    /// `ring` comes from [`allocate_ring`](Self::allocate_ring).
    pub(super) fn new(function: &'a Function<M>, ring: &'a mut Ring) -> Self {
        Self { function, ring }
    }

    /// Enables a drive that is reset.
    pub(super) async fn start(&mut self) -> Result<(), Error> {
        // SAFETY: the function has allocated rings of this size.
        unsafe { self.function.enable(self.ring.addresses(), ENTRIES) }.await
    }

    /// The page that Identify returns for `structure`, a CNS value.
    pub(super) async fn identify(
        &mut self,
        structure: u8,
        namespace: u32,
    ) -> Result<Vec<u8>, Error> {
        let scratch = self.ring.scratch;
        let command = Command {
            namespace,
            ..command(admin::IDENTIFY, scratch.bus, [structure.into(), 0])
        };
        self.execute("identify itself", command).await?;
        let mut page = vec![0; PAGE_SIZE];
        // SAFETY: both are a page long, and the drive has finished writing.
        unsafe { (scratch.cpu.as_ptr()).copy_to_nonoverlapping(page.as_mut_ptr(), PAGE_SIZE) };
        Ok(page)
    }

    /// The SMART log, unless the drive refuses to give it.
    pub(super) async fn smart(&mut self) -> Result<Option<Smart>, Error> {
        match self
            .execute("report its health", inspector::request(self.ring))
            .await
        {
            Err(Error::Command(..)) => Ok(None),
            outcome => outcome.map(|_| Some(inspector::answer(self.ring))),
        }
    }

    /// Asks for `wanted` queue pairs, at least one, and returns how many of them it may create.
    pub(super) async fn request_queues(&mut self, wanted: u16) -> Result<u16, Error> {
        let last = u32::from(wanted - 1);
        let request = [feature::QUEUE_COUNT.into(), last << 16 | last];
        let request = command(admin::SET_FEATURES, 0, request);
        let granted = self.execute("grant queues", request).await?;
        Ok(last.min(granted >> 16).min(granted & 0xffff) as u16 + 1)
    }

    /// Gives the drive `ring`, which is as new, as queue `id`.
    pub(super) async fn create_queue(&mut self, id: u16, ring: &Ring) -> Result<(), Error> {
        let [submissions, completions] = ring.addresses();
        let shape = u32::from(ring.entries - 1) << 16 | u32::from(id);
        let paired = u32::from(id) << 16 | CONTIGUOUS;
        for create in [
            command(CREATE_COMPLETION_QUEUE, completions, [shape, CONTIGUOUS]),
            command(CREATE_SUBMISSION_QUEUE, submissions, [shape, paired]),
        ] {
            self.execute("create a queue", create).await?;
        }
        Ok(())
    }

    /// Runs `command` to its end, and returns its result.
    async fn execute(&mut self, step: &'static str, command: Command) -> Result<u32, Error> {
        let id = self.ring.position();
        let machine = &self.function.machine;
        // SAFETY: every earlier command has completed, and this module's commands name only the
        // function's own frames.
        unsafe { self.ring.push(Command { id, ..command }) };
        self.ring.announce(machine);
        let (status, result) = self
            .function
            .wait(step, COMMAND_TIMEOUT, || {
                let completion = self.ring.pop()?;
                let result = self.ring.last_result();
                self.ring.acknowledge(machine);
                (completion.id == id).then_some((completion.status, result))
            })
            .await?;
        match status {
            status if status.code() == Status::SUCCESS.code() => Ok(result),
            status => Err(Error::Command(step, status)),
        }
    }
}

fn command(opcode: u8, page: u64, [dword10, dword11]: [u32; 2]) -> Command {
    Command {
        opcode,
        data: [page, 0],
        dwords: [dword10, dword11, 0],
        ..Command::default()
    }
}
