//! Get Log Page, and the logs of an I/O controller (NVMe 1.4, section 5.14).

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::time::Duration;

use super::events::Topic;
use super::identify::FIRMWARE_REVISION;
use super::record::Record;
use super::state::ControllerKey;
use super::{QueueId, Submission, Target};
use crate::io::{self, RESERVATION_COMMANDS};
use crate::wire::codes::{admin, log, nvm};
use crate::wire::{Command, Status};
use crate::{MAX_ANA_GROUPS, MAX_NAMESPACES, Namespace, Smart};

const RETAIN_EVENT: u32 = 1 << 15;

/// What hosts have done with a namespace since the target started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Successful commands that read blocks.
    pub reads: u64,
    /// Successful commands that wrote data.
    pub writes: u64,
    /// Bytes that those commands read.
    pub bytes_read: u64,
    /// Bytes that those commands wrote.
    pub bytes_written: u64,
    /// Commands that the drive failed.
    pub media_errors: u64,
}

/// Where the SMART log gets its counters (Base, "SMART / Health Information").
pub trait UsageSource {
    /// The counters of a volume, in any number of parts that add up.
    fn usage(&self, volume: u32) -> impl Iterator<Item = Usage>;

    /// What the drives of a volume say of themselves.
    fn smart(&self, _volume: u32) -> impl Iterator<Item = Smart> {
        core::iter::empty()
    }
}

/// A command that ended with an error (Base, "Error Information").
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    command_id: u16,
    status: Status,
    namespace: u32,
    block: u64,
}

impl Failure {
    /// Describes `command`, which failed with `status` on an admin or an I/O queue.
    pub fn of(command: &Command, status: Status, on_io_queue: bool) -> Self {
        let is_fabrics = command.fabrics_type().is_some();
        let names_block = on_io_queue
            && !io::is_for_target(command)
            && !matches!(command.opcode, nvm::FLUSH | nvm::DATASET_MANAGEMENT);
        Self {
            command_id: command.id.get(),
            status,
            namespace: if is_fabrics {
                0
            } else {
                command.namespace.get()
            },
            block: if names_block {
                command.qword::<10>()
            } else {
                0
            },
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct ErrorLog {
    count: u64,
    /// Newest first, each with its queue id.
    recent: VecDeque<(u16, Failure)>,
}

impl ErrorLog {
    pub const ENTRIES: usize = 16;
    const ENTRY_SIZE: usize = 64;

    fn page(&self) -> Vec<u8> {
        let mut record = Record::new(Self::ENTRIES * Self::ENTRY_SIZE);
        for (age, (queue_id, failure)) in self.recent.iter().enumerate() {
            let entry = age * Self::ENTRY_SIZE;
            record
                .u64(entry, self.count - age as u64)
                .u16(entry + 8, *queue_id)
                .u16(entry + 10, failure.command_id)
                .u16(entry + 12, failure.status.bits() << 1)
                .u16(entry + 14, u16::MAX) // No one field is to blame.
                .u64(entry + 16, failure.block)
                .u32(entry + 24, failure.namespace)
                .u8(entry + 29, 1); // RDMA
        }
        record.finish()
    }
}

/// The bytes that a Get Log Page asks for (NUMD).
fn asked_length(command: &Command) -> u64 {
    (u64::from((command.qword::<10>() >> 16) as u32) + 1) * 4
}

/// The size of each log of an I/O controller. Hosts read the ANA log by the most that it can be.
fn log_size(id: u8) -> Option<u64> {
    Some(match id {
        log::ERRORS => (ErrorLog::ENTRIES * ErrorLog::ENTRY_SIZE) as u64,
        log::SMART | log::FIRMWARE_SLOTS => 512,
        log::CHANGED_NAMESPACES | log::EFFECTS => 4096,
        log::ANA => (16 + 32 * MAX_ANA_GROUPS + 4 * MAX_NAMESPACES).into(),
        log::RESERVATION_NOTIFICATION => 64,
        _ => return None,
    })
}

/// The part of a log that a host asked for. The owner sends zeroes for what lies past its end.
pub(super) struct Window {
    offset: u64,
    bytes: Vec<u8>,
}

impl Window {
    /// Zeroes for the part that `command` asks for of a log of `size` bytes.
    pub fn of(command: &Command, size: u64) -> Result<Self, Status> {
        let offset = command.qword::<12>();
        if !offset.is_multiple_of(4) || offset > size {
            return Err(Status::INVALID_FIELD);
        }
        // Without any data, the owner would send no zeroes either.
        let length = asked_length(command).min(size - offset).max(4) as usize;
        let mut bytes = Vec::new();
        (bytes.try_reserve_exact(length)).map_err(|_| Status::INTERNAL_ERROR.retry_later())?;
        bytes.resize(length, 0);
        Ok(Self { offset, bytes })
    }

    /// Where in the log it ends.
    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Places the `size` bytes that start at `position` in the log, building them only if needed.
    pub fn place(&mut self, position: u64, size: usize, build: impl FnOnce() -> Vec<u8>) {
        let start = position.max(self.offset);
        let end = (position + size as u64).min(self.end());
        if start < end {
            let part = &build()[(start - position) as usize..(end - position) as usize];
            self.bytes[(start - self.offset) as usize..][..part.len()].copy_from_slice(part);
        }
    }
}

impl Target {
    /// Adds a failed command, of any queue, to its controller's error log.
    pub fn record_failure(&mut self, queue: QueueId, failure: Failure) {
        let Some(queue) = self.queues.get(&queue).filter(|queue| queue.is_trusted) else {
            return;
        };
        let (Some(member), queue_id) = (queue.member, queue.plan.queue_id) else {
            return;
        };
        if member.controller.subsystem.is_some() {
            let name = self.controller(member.controller).host_name;
            self.totals.of(name).errors += 1;
        }
        let errors = &mut self.controller(member.controller).errors;
        errors.count += 1;
        errors.recent.truncate(ErrorLog::ENTRIES - 1);
        errors.recent.push_front((queue_id, failure));
    }

    pub(super) fn get_log(
        &mut self,
        key: ControllerKey,
        submission: &Submission,
        usage: &impl UsageSource,
    ) -> Result<Vec<u8>, Status> {
        let command = &submission.command;
        if asked_length(command) != submission.length.into() {
            return Err(Status::SGL_LENGTH);
        }
        let id = command.dword::<10>() as u8;
        let bytes = match (id, key.subsystem) {
            (log::DISCOVERY, None) => self.discovery_log(&self.controllers[&key].host, command)?,
            (_, None) => return Err(Status::INVALID_FIELD),
            (_, Some(subsystem)) => {
                let mut window = Window::of(command, log_size(id).ok_or(Status::INVALID_FIELD)?)?;
                let page = self.log_page(key, subsystem, command, usage)?;
                window.place(0, page.len(), || page);
                window.into_bytes()
            }
        };
        if let Some(topic) = Topic::of_log(id).filter(|_| command.dword::<10>() & RETAIN_EVENT == 0)
        {
            self.controller(key).events.acknowledge(topic);
            if topic == Topic::Namespaces && self.controller(key).news.acknowledge() {
                self.refresh_view(key);
            }
        }
        Ok(bytes)
    }

    fn log_page(
        &mut self,
        key: ControllerKey,
        subsystem: usize,
        command: &Command,
        usage: &impl UsageSource,
    ) -> Result<Vec<u8>, Status> {
        let (controller, served) = (&self.controllers[&key], &self.subsystems[&subsystem]);
        Ok(match command.dword::<10>() as u8 {
            log::ERRORS => controller.errors.page(),
            log::SMART => {
                let namespaces = match command.namespace.get() {
                    0 => &controller.view,
                    id => controller.one_or_all(id)?,
                };
                smart(namespaces, usage, controller.errors.count, self.now)
            }
            log::FIRMWARE_SLOTS => Record::new(512)
                .u8(0, 1)
                .text(8, 8, FIRMWARE_REVISION)
                .finish(),
            log::CHANGED_NAMESPACES => controller.news.page(),
            log::EFFECTS => effects(served.offer.shared),
            log::ANA => served.ana_log(&controller.view, command),
            log::RESERVATION_NOTIFICATION if !served.offer.shared => {
                self.controller(key).notifications.take_page()
            }
            _ => return Err(Status::INVALID_FIELD),
        })
    }
}

fn smart(
    namespaces: &[Namespace],
    usage: &impl UsageSource,
    logged_errors: u64,
    uptime: Duration,
) -> Vec<u8> {
    const DATA_UNIT: u64 = 512_000;
    let mut total = Usage::default();
    for part in namespaces.iter().flat_map(|it| usage.usage(it.volume)) {
        total.reads += part.reads;
        total.writes += part.writes;
        total.bytes_read += part.bytes_read;
        total.bytes_written += part.bytes_written;
        total.media_errors += part.media_errors;
    }
    let drives = namespaces.iter().flat_map(|it| usage.smart(it.volume));
    let drive = drives.fold(Smart::UNKNOWN, Smart::worst);
    Record::new(Smart::SIZE)
        .u8(0, drive.critical_warning)
        .u16(1, drive.temperature)
        .u8(3, drive.spare)
        .u8(4, drive.spare_threshold)
        .u8(5, drive.percent_used)
        .u64(32, total.bytes_read.div_ceil(DATA_UNIT))
        .u64(48, total.bytes_written.div_ceil(DATA_UNIT))
        .u64(64, total.reads)
        .u64(80, total.writes)
        .u64(128, drive.power_on_hours.max(uptime.as_secs() / 3600))
        .u64(160, drive.media_errors.max(total.media_errors))
        .u64(176, logged_errors)
        .finish()
}

fn effects(is_shared: bool) -> Vec<u8> {
    const SUPPORTED: u32 = 1;
    const CHANGES_BLOCKS: u32 = 1 << 1;
    const IO_TABLE: usize = 1024;
    let admin = [
        admin::GET_LOG_PAGE,
        admin::IDENTIFY,
        admin::ABORT,
        admin::SET_FEATURES,
        admin::GET_FEATURES,
        admin::ASYNC_EVENT,
        admin::KEEP_ALIVE,
    ];
    let reading = [nvm::FLUSH, nvm::READ, nvm::COMPARE, nvm::VERIFY];
    let writing = [
        nvm::WRITE,
        nvm::WRITE_ZEROES,
        nvm::DATASET_MANAGEMENT,
        nvm::COPY,
    ];
    let reserving = if is_shared {
        &[][..]
    } else {
        &RESERVATION_COMMANDS
    };
    let mut record = Record::new(4096);
    for (table, opcodes, effects) in [
        (0, &admin[..], SUPPORTED),
        (IO_TABLE, &reading, SUPPORTED),
        (IO_TABLE, reserving, SUPPORTED),
        (IO_TABLE, &writing, SUPPORTED | CHANGES_BLOCKS),
    ] {
        for &opcode in opcodes {
            record.u32(table + usize::from(opcode) * 4, effects);
        }
    }
    record.finish()
}
