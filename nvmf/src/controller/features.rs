//! Get Features and Set Features (NVMe 1.4, sections 5.13 and 5.21).

use alloc::vec;
use core::mem;
use core::time::Duration;

use super::events::{ANA_NOTICES, DISCOVERY_NOTICES, NAMESPACE_NOTICES};
use super::hints::Hints;
use super::state::{Controller, ControllerKey};
use super::{Action, Handled, Outcome, Submission, Target};
use crate::Access;
use crate::reservation::Offer;
use crate::wire::codes::feature;
use crate::wire::{Command, Status};

const SAVE: u32 = 1 << 31;
/// Anything but the current value: the default, the saved one, or what can be changed.
const OTHER_THAN_CURRENT: u32 = 7 << 8;
const HEALTH_WARNINGS: u32 = 0xff;
const EXTENDED_HOST_ID: u32 = 1;
const HOST_BEHAVIOR_SIZE: usize = 512;

/// The settings that a controller reset puts back.
#[derive(Debug)]
pub(super) struct Features {
    pub io_queues: Option<u16>,
    pub notices: u32,
    pub write_cache: bool,
    pub retry_delay: bool,
    hints: Hints,
}

impl Default for Features {
    fn default() -> Self {
        Self {
            io_queues: None,
            notices: 0,
            write_cache: true,
            retry_delay: false,
            hints: Hints::default(),
        }
    }
}

impl Controller {
    pub fn io_queue_limit(&self) -> u16 {
        self.features.io_queues.unwrap_or(self.full_grant)
    }

    pub fn supported_notices(&self) -> u32 {
        if self.subsystem.is_some() {
            NAMESPACE_NOTICES | ANA_NOTICES
        } else {
            DISCOVERY_NOTICES
        }
    }
}

/// Submission and completion queues, each counted from zero.
fn queue_counts(queues: u16) -> Outcome {
    let last = u64::from(queues - 1);
    Outcome::result(last << 16 | last)
}

impl Target {
    /// The feature that `command` names, if this controller has it.
    fn feature_id(&self, key: ControllerKey, command: &Command) -> Result<u8, Status> {
        let id = command.dword::<10>() as u8;
        let present = match (id, key.subsystem) {
            (feature::ASYNC_EVENTS | feature::KEEP_ALIVE_TIMER, _) => true,
            (feature::WRITE_CACHE, _) => self.controllers[&key].has_write_cache,
            (
                feature::RESERVATION_NOTIFICATION_MASK | feature::RESERVATION_PERSISTENCE,
                Some(subsystem),
            ) => !self.subsystems[&subsystem].offer.shared,
            (_, subsystem) => subsystem.is_some(),
        };
        if !present {
            return Err(Status::INVALID_FIELD);
        }
        if let feature::RESERVATION_NOTIFICATION_MASK | feature::RESERVATION_PERSISTENCE = id
            && let Ok(namespace) = self.controllers[&key].namespace(command.namespace.get())
        {
            namespace.access.allows(Access::Reserved)?;
        }
        if id == feature::ERROR_RECOVERY && command.namespace != 0 {
            self.controllers[&key].one_or_all(command.namespace.get())?;
        }
        Ok(id)
    }

    pub(super) fn get_feature(
        &mut self,
        key: ControllerKey,
        command: &Command,
    ) -> Result<Outcome, Status> {
        let id = self.feature_id(key, command)?;
        if command.dword::<10>() & OTHER_THAN_CURRENT != 0 {
            return Err(Status::INVALID_FIELD);
        }
        let controller = self.controller(key);
        Ok(match id {
            feature::WRITE_CACHE => Outcome::result(controller.features.write_cache.into()),
            feature::QUEUE_COUNT => queue_counts(controller.io_queue_limit()),
            feature::ASYNC_EVENTS => Outcome::result(controller.features.notices.into()),
            feature::KEEP_ALIVE_TIMER => {
                Outcome::result(controller.keep_alive_timeout.as_millis() as u64)
            }
            feature::HOST_BEHAVIOR => {
                let mut data = vec![0; HOST_BEHAVIOR_SIZE];
                data[0] = controller.features.retry_delay.into();
                Outcome::data(data)
            }
            feature::HOST_ID if command.dword::<11>() & EXTENDED_HOST_ID != 0 => {
                Outcome::data(controller.host.id.into())
            }
            feature::RESERVATION_NOTIFICATION_MASK => {
                let namespace = controller.namespace(command.namespace.get())?;
                Outcome::result(controller.notifications.mask(namespace.id).into())
            }
            feature::RESERVATION_PERSISTENCE => {
                let namespace = *controller.namespace(command.namespace.get())?;
                Outcome::result((self.ledger.offer(&namespace) == Offer::Persistent).into())
            }
            _ => Outcome::result(controller.features.hints.get(id, command)?.into()),
        })
    }

    pub(super) fn set_feature(&mut self, key: ControllerKey, submission: &Submission) -> Handled {
        let command = &submission.command;
        let id = self.feature_id(key, command)?;
        if command.dword::<10>() & SAVE != 0 {
            return Err(Status::NOT_SAVEABLE);
        }
        let value = command.dword::<11>();
        let controller = self.controller(key);
        match id {
            feature::WRITE_CACHE => {
                controller.features.write_cache = value & 1 != 0;
                return self.pass_to_io_queues(key, submission.tag, id);
            }
            feature::QUEUE_COUNT => return self.set_queue_count(key, value).map(Some),
            feature::ASYNC_EVENTS => {
                if value & !(controller.supported_notices() | HEALTH_WARNINGS) != 0 {
                    return Err(Status::INVALID_FIELD);
                }
                controller.features.notices = value;
            }
            feature::KEEP_ALIVE_TIMER => {
                controller.keep_alive_timeout = Duration::from_millis(value.into());
                self.restart_keep_alive(key);
            }
            feature::HOST_BEHAVIOR => {
                if submission.data.len() != HOST_BEHAVIOR_SIZE {
                    return Err(Status::SGL_LENGTH);
                }
                controller.features.retry_delay = submission.data[0] & 1 != 0;
                return self.pass_to_io_queues(key, submission.tag, id);
            }
            feature::RESERVATION_NOTIFICATION_MASK => {
                let namespaces = controller.one_or_all(command.namespace.get())?.to_vec();
                controller.notifications.set_mask(&namespaces, value)?;
            }
            feature::RESERVATION_PERSISTENCE => {
                let namespaces = self.controllers[&key].one_or_all(command.namespace.get())?;
                let persists = |it| self.ledger.offer(it) == Offer::Persistent;
                if namespaces.iter().any(|it| persists(it) != (value & 1 != 0)) {
                    return Err(Status::NOT_CHANGEABLE);
                }
            }
            // Connect has fixed it.
            feature::HOST_ID => return Err(Status::SEQUENCE_ERROR),
            _ => controller.features.hints.set(id, value)?,
        }
        Ok(Some(Outcome::result(0)))
    }

    fn set_queue_count(&mut self, key: ControllerKey, value: u32) -> Result<Outcome, Status> {
        let (submission, completion) = (value as u16, (value >> 16) as u16);
        if submission == u16::MAX || completion == u16::MAX {
            return Err(Status::INVALID_FIELD);
        }
        let controller = self.controller(key);
        if !controller.io_queues.is_empty() {
            return Err(Status::SEQUENCE_ERROR);
        }
        let granted = (submission.min(completion) + 1).min(controller.full_grant);
        controller.features.io_queues = Some(granted);
        Ok(queue_counts(granted))
    }

    /// A change costs a message for each I/O queue. So it waits for the timer, and however many a
    /// host makes until then cost as much as one.
    fn pass_to_io_queues(&mut self, key: ControllerKey, tag: u16, id: u8) -> Handled {
        let controller = self.controller(key);
        if controller.io_queues.is_empty() {
            return Ok(self.complete_feature(key, tag, id));
        }
        controller.new_features.push((tag, id));
        self.with_new_features.insert(key);
        Ok(None)
    }

    pub(super) fn apply_features(&mut self) {
        while let Some(key) = self.with_new_features.pop_first() {
            let controller = self.controller(key);
            let Some(admin) = controller.admin_queue.filter(|_| !controller.has_ended()) else {
                continue;
            };
            let commands = mem::take(&mut controller.new_features);
            self.rebind_io_queues(key);
            for (tag, id) in commands {
                let outcome = self.complete_feature(key, tag, id);
                (self.actions).extend(outcome.map(|it| Action::Respond(admin, tag, it)));
            }
        }
    }

    /// A change of the write cache completes after a flush, by when every queue has the setting
    /// and the cache is empty.
    fn complete_feature(&mut self, key: ControllerKey, tag: u16, id: u8) -> Option<Outcome> {
        let Some(subsystem) = key.subsystem.filter(|_| id == feature::WRITE_CACHE) else {
            return Some(Outcome::result(0));
        };
        let flush = self.request_flush(subsystem, key);
        self.controller(key).awaiting_flush.push((flush, tag));
        None
    }
}
