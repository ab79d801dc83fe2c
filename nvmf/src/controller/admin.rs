//! Routes admin commands to their handlers.

use super::state::ControllerKey;
use super::{Handled, Outcome, Submission, Target, UsageSource};
use crate::wire::Status;
use crate::wire::codes::admin;

impl Target {
    pub(super) fn admin(
        &mut self,
        key: ControllerKey,
        submission: &Submission,
        usage: &impl UsageSource,
    ) -> Handled {
        let command = &submission.command;
        if command.opcode == admin::KEEP_ALIVE {
            // Also answered during a slow reset or shutdown: after an error a host sends no more.
            self.restart_keep_alive(key);
            if self.controller(key).registers.was_ever_enabled {
                return Ok(Some(Outcome::result(0)));
            }
        }
        if !self.controller(key).is_running() {
            return Err(Status::SEQUENCE_ERROR);
        }
        match command.opcode {
            admin::IDENTIFY => self.identify(key, command).map(Outcome::data).map(Some),
            admin::GET_LOG_PAGE => self
                .get_log(key, submission, usage)
                .map(Outcome::data)
                .map(Some),
            admin::GET_FEATURES => self.get_feature(key, command).map(Some),
            admin::SET_FEATURES => self.set_feature(key, submission),
            admin::ASYNC_EVENT => self.request_event(key, submission),
            admin::ABORT if key.subsystem.is_some() => self.abort(key, submission),
            _ => Err(Status::INVALID_OPCODE),
        }
    }
}
