//! A drive's registers, and the memory that it has been lent (NVMe Base 2.0, 3.1.3 and 3.5.1).
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::future::poll_fn;
use core::task::Poll;
use core::time::Duration;

use bitfield_struct::bitfield;
use dma::{Frames, PAGE_SIZE, Registers};

use super::{Error, Quirks};
use crate::block_on;
use crate::recovery::Fault;

const CAPABILITIES: usize = 0x00;
const VERSION: usize = 0x08;
const INTERRUPT_MASK_SET: usize = 0x0c;
const CONFIGURATION: usize = 0x14;
const STATUS: usize = 0x1c;
const ADMIN_QUEUE_SIZES: usize = 0x24;
const ADMIN_SUBMISSIONS: usize = 0x28;
const ADMIN_COMPLETIONS: usize = 0x30;
const DOORBELLS: usize = 0x1000;

const ENABLE: u32 = 1;
/// The NVM command set, 4 KiB pages, 64-byte commands and 16-byte completions.
const SETTINGS: u32 = 6 << 16 | 4 << 20;
const SHUT_DOWN: u32 = 1 << 14;
const SHUTDOWN_STATUS: u32 = 3 << 2;
const SHUTDOWN_COMPLETE: u32 = 2 << 2;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const READY: u32 = 1;
const FATAL: u32 = 2;
/// What any register of a function that has left the bus reads as.
const ABSENT: u32 = u32::MAX;
const TIMEOUT_UNIT: Duration = Duration::from_millis(500);

#[bitfield(u64)]
struct Capabilities {
    last_entry: u16,
    __: u8,
    timeout: u8,
    #[bits(4)]
    doorbell_stride: u8,
    __: bool,
    nvm_command_set: bool,
    #[bits(10)]
    __: u16,
    #[bits(4)]
    min_page_size: u8,
    #[bits(12)]
    __: u16,
}

/// A drive's PCI function. It owns every frame of the driver, so that none is released while
/// the drive runs.
pub(super) struct Function<M: Registers> {
    pub(super) machine: M,
    pub(super) quirks: Quirks,
    capabilities: Capabilities,
    lent: Vec<Frames>,
}

impl<M: Registers> Function<M> {
    /// Takes the drive over, in whatever state the boot firmware left it.
    pub(super) async fn reset(machine: M, quirks: Quirks) -> Result<Self, Error> {
        let [low, high] = [0, 4].map(|half| u64::from(machine.read32(CAPABILITIES + half)));
        let capabilities = Capabilities::from_bits(high << 32 | low);
        let function = Self {
            machine,
            quirks,
            capabilities,
            lent: Vec::new(),
        };
        function.disable().await?;
        if !capabilities.nvm_command_set() || capabilities.last_entry() == 0 {
            return Err(Error::Unsupported("the NVM command set"));
        }
        if capabilities.min_page_size() != 0 {
            return Err(Error::Unsupported("4 KiB memory pages"));
        }
        Ok(function)
    }

    async fn disable(&self) -> Result<(), Error> {
        if self.machine.read32(CONFIGURATION) & ENABLE != 0 {
            // Clearing the bit while the drive is still starting is undefined. One that never
            // starts has nothing to lose by it.
            _ = self.wait_until_ready().await;
        }
        self.begin_reset();
        let pause = self.quirks.pause_after_disabling;
        if !pause.is_zero() {
            _ = self.wait("pause", pause, || None::<()>).await;
        }
        self.wait("reset", self.state_timeout(), || {
            match self.machine.read32(STATUS) {
                ABSENT => Some(Err(Error::Fatal)),
                status => (status & READY == 0).then_some(Ok(())),
            }
        })
        .await?
    }

    pub(super) fn begin_reset(&self) {
        // SAFETY: this stops all DMA.
        unsafe { self.machine.write32(CONFIGURATION, 0) };
    }

    /// A drive that still reports a fatal state is not trusted to have stopped.
    pub(super) fn is_reset(&self) -> bool {
        self.machine.read32(STATUS) & (READY | FATAL) == 0
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        match self.machine.read32(STATUS) {
            ABSENT => Some(Fault::Removed),
            status => (status & (READY | FATAL) != READY).then_some(Fault::Fatal),
        }
    }

    /// Has the drive get ready for the loss of power (NVMe Base 2.0, 3.6.1). This blocks.
    pub(super) fn shut_down(&self) -> Result<(), Error> {
        // SAFETY: this names no memory.
        unsafe { (self.machine).write32(CONFIGURATION, SETTINGS | ENABLE | SHUT_DOWN) };
        block_on(self.wait("shut down", SHUTDOWN_TIMEOUT, || {
            (self.machine.read32(STATUS) & SHUTDOWN_STATUS == SHUTDOWN_COMPLETE).then_some(())
        }))
    }

    /// Starts the drive with admin rings of `entries` entries each.
    ///
    /// # Safety
    ///
    /// Both rings come from [`allocate`](Self::allocate), and are large enough.
    pub(super) async unsafe fn enable(&self, rings: [u64; 2], entries: u16) -> Result<(), Error> {
        let last = u32::from(entries - 1);
        let [submissions, completions] = rings;
        let writes = [
            (ADMIN_QUEUE_SIZES, last << 16 | last),
            (ADMIN_SUBMISSIONS, submissions as u32),
            (ADMIN_SUBMISSIONS + 4, (submissions >> 32) as u32),
            (ADMIN_COMPLETIONS, completions as u32),
            (ADMIN_COMPLETIONS + 4, (completions >> 32) as u32),
            (CONFIGURATION, SETTINGS),
            (CONFIGURATION, SETTINGS | ENABLE),
        ];
        for (register, value) in writes {
            // SAFETY: the only addresses are those of the caller's rings.
            unsafe { self.machine.write32(register, value) };
        }
        self.wait_until_ready().await?;
        // SAFETY: this names no memory. The admin queue has no other way to go without interrupts.
        unsafe { self.machine.write32(INTERRUPT_MASK_SET, u32::MAX) };
        Ok(())
    }

    async fn wait_until_ready(&self) -> Result<(), Error> {
        self.wait("become ready", self.state_timeout(), || {
            match self.machine.read32(STATUS) {
                status if status & FATAL != 0 => Some(Err(Error::Fatal)),
                status => (status & READY != 0).then_some(Ok(())),
            }
        })
        .await?
    }

    /// How long the drive says that it may take to start or stop, and a little more.
    pub(super) fn state_timeout(&self) -> Duration {
        TIMEOUT_UNIT * (u32::from(self.capabilities.timeout()) + 1)
    }

    /// Waits until `check` gives a value.
    pub(super) async fn wait<T>(
        &self,
        step: &'static str,
        limit: Duration,
        mut check: impl FnMut() -> Option<T>,
    ) -> Result<T, Error> {
        let deadline = self.machine.now() + limit;
        poll_fn(|_| {
            // The clock comes first, so that a pause of this core is not blamed on the drive.
            let late = self.machine.now() > deadline;
            match check() {
                Some(value) => Poll::Ready(Ok(value)),
                None if late => Poll::Ready(Err(Error::Timeout(step))),
                None => Poll::Pending,
            }
        })
        .await
    }

    /// Zeroed memory of at least `bytes` bytes, which lives as long as the function.
    pub(super) fn allocate(&mut self, bytes: usize) -> Result<Frames, Error> {
        let frames = self.machine.allocate(bytes.div_ceil(PAGE_SIZE));
        let frames = frames.ok_or(Error::OutOfMemory)?;
        // SAFETY: the frames are writable, and nothing else uses them.
        unsafe { frames.cpu.write_bytes(0, frames.count * PAGE_SIZE) };
        self.lent.push(frames);
        Ok(frames)
    }

    /// The major and minor version of the specification that the drive follows.
    pub(super) fn version(&self) -> (u16, u8) {
        let version = self.machine.read32(VERSION);
        ((version >> 16) as u16, (version >> 8) as u8)
    }

    /// The most entries in an I/O ring. At least 2.
    pub(super) fn max_entries(&self) -> u16 {
        self.capabilities.last_entry().saturating_add(1)
    }

    /// The offsets of the submission and completion doorbells of queue `id`.
    pub(super) fn doorbells(&self, id: u16) -> [usize; 2] {
        let stride = 4 << self.capabilities.doorbell_stride();
        [0, 1].map(|ring| DOORBELLS + (2 * usize::from(id) + ring) * stride)
    }
}

impl<M: Registers> Drop for Function<M> {
    fn drop(&mut self) {
        // A drive that will not stop keeps its frames.
        if !self.lent.is_empty() && block_on(self.disable()).is_ok() {
            for frames in self.lent.drain(..) {
                // SAFETY: the drive has stopped, and no ring is used after its function has gone.
                unsafe { self.machine.release(frames) };
            }
        }
    }
}
