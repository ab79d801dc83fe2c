//! Controller properties: enable, reset and shutdown (NVMe 1.4, sections 3.1, 7.3 and 7.6).

use super::state::ControllerKey;
use super::{Action, Handled, Outcome, Target};
use crate::MAX_QUEUE_DEPTH;
use crate::wire::codes::property;
use crate::wire::{Command, Status};

/// NVMe 1.4.
pub(super) const VERSION: u32 = 0x0001_0400;

const CONTIGUOUS_QUEUES: u64 = 1 << 16;
/// In units of 500 ms. A reset waits for the drives.
const READY_TIMEOUT: u64 = 120 << 24;
const NVM_COMMAND_SET: u64 = 1 << 37;
const CAPABILITIES: u64 =
    (MAX_QUEUE_DEPTH as u64 - 1) | CONTIGUOUS_QUEUES | READY_TIMEOUT | NVM_COMMAND_SET;

const ENABLE: u32 = 1;
/// Command set, page size and arbitration, where only zero is offered.
const UNSUPPORTED_CHOICES: u32 = 0x3ff << 4;
const SHUTDOWN_NOTICE: u32 = 3 << 14;

const READY: u32 = 1;
const FATAL: u32 = 1 << 1;
const SHUTDOWN_RUNNING: u32 = 1 << 2;
const SHUTDOWN_COMPLETE: u32 = 2 << 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Shutdown {
    #[default]
    None,
    /// Waits for the I/O queues to close.
    Draining,
    /// Waits for the flush with this number.
    Flushing(u64),
    Complete,
}

#[derive(Debug, Default)]
pub(super) struct Registers {
    configuration: u32,
    fatal: bool,
    pub shutdown: Shutdown,
    pub was_ever_enabled: bool,
}

impl Registers {
    fn is_enabled(&self) -> bool {
        self.configuration & ENABLE != 0 && !self.fatal
    }

    pub fn is_running(&self) -> bool {
        self.is_enabled() && self.shutdown == Shutdown::None
    }

    /// A shutdown that could not make the data durable must not look clean.
    pub fn finish_shutdown(&mut self, durable: bool) {
        self.shutdown = Shutdown::Complete;
        self.fatal |= !durable;
    }

    /// A disabled controller stays ready while drives may hold commands of its I/O queues.
    fn status(&self, has_io_queues: bool) -> u32 {
        let ready = if self.is_enabled() || has_io_queues {
            READY
        } else {
            0
        };
        let fatal = if self.fatal { FATAL } else { 0 };
        let shutdown = match self.shutdown {
            Shutdown::None => 0,
            Shutdown::Draining | Shutdown::Flushing(_) => SHUTDOWN_RUNNING,
            Shutdown::Complete => SHUTDOWN_COMPLETE,
        };
        ready | fatal | shutdown
    }
}

/// The property's offset, and whether the access is eight bytes wide.
fn selected(command: &Command) -> Result<(u32, bool), Status> {
    match command.dword::<10>() & 7 {
        size @ (0 | 1) => Ok((command.dword::<11>(), size == 1)),
        _ => Err(Status::INVALID_FIELD),
    }
}

impl Target {
    pub(super) fn get_property(&mut self, key: ControllerKey, command: &Command) -> Handled {
        let controller = self.controller(key);
        let registers = &controller.registers;
        let value = match selected(command)? {
            (property::CAPABILITIES, true) => CAPABILITIES,
            (property::VERSION, false) => VERSION.into(),
            (property::CONFIGURATION, false) => registers.configuration.into(),
            (property::STATUS, false) => registers.status(!controller.io_queues.is_empty()).into(),
            _ => return Err(Status::INVALID_FIELD),
        };
        Ok(Some(Outcome::result(value)))
    }

    pub(super) fn set_property(&mut self, key: ControllerKey, command: &Command) -> Handled {
        if selected(command)? != (property::CONFIGURATION, false) {
            return Err(Status::INVALID_FIELD);
        }
        let new = command.dword::<12>();
        let registers = &mut self.controller(key).registers;
        let old = core::mem::replace(&mut registers.configuration, new);
        if new & !old & ENABLE != 0 {
            registers.fatal = new & UNSUPPORTED_CHOICES != 0;
            registers.was_ever_enabled = true;
            registers.shutdown = Shutdown::None;
        } else if old & !new & ENABLE != 0 {
            self.reset(key);
        }
        if new & SHUTDOWN_NOTICE != 0 && old & SHUTDOWN_NOTICE == 0 {
            self.controller(key).registers.shutdown = Shutdown::Draining;
            self.close_io_queues(key);
            self.continue_shutdown(key);
        }
        if !self.controller(key).is_running() {
            // A Connect that still waits must fail now, or it would take a queue id afterwards.
            self.retry_connects(key, ..);
        }
        Ok(Some(Outcome::result(0)))
    }

    fn reset(&mut self, key: ControllerKey) {
        self.close_io_queues(key);
        let served = key.subsystem.map(|subsystem| &self.subsystems[&subsystem]);
        let has_write_cache = served.is_some_and(|it| it.offer.has_write_cache());
        let last_connection = self.last_ticket;
        let controller = self.controller(key);
        controller.reset_after = last_connection;
        controller.has_write_cache = has_write_cache;
        controller.registers.fatal = false;
        controller.registers.shutdown = Shutdown::None;
        let event_requests = controller.reset();
        if let Some(queue) = controller.admin_queue {
            self.actions
                .extend(event_requests.map(|tag| Action::Forget(queue, tag)));
        }
    }

    /// Flushes once the last I/O queue of a controller that is shutting down has closed.
    pub(super) fn continue_shutdown(&mut self, key: ControllerKey) {
        let controller = self.controller(key);
        if controller.registers.shutdown != Shutdown::Draining || !controller.io_queues.is_empty() {
            return;
        }
        // Even one that offers no cache may have had one until a moment ago.
        let served = (key.subsystem).filter(|it| self.subsystems.contains_key(it));
        self.controller(key).registers.shutdown = match served {
            Some(subsystem) => Shutdown::Flushing(self.request_flush(subsystem, key)),
            None => Shutdown::Complete,
        };
    }
}
