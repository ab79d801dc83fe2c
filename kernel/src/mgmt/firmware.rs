//! `PUT /api/v1/firmware` and `POST /api/v1/rollback`, and what the status says of the boots.

use alloc::format;
use alloc::string::{String, ToString};
use core::time::Duration;

use super::Platform;
use super::api::Route;
use super::http::{Problem, Status};
use super::json::{Json, object};
use crate::upgrade::{Fault, SLOT_SIZE, Slot, Slots};
use crate::wall_clock::Timestamp;

pub(super) const UNSAVED: Problem = Status::Invalid.because(
    "the configuration is not saved, so the restart would undo it",
    "apply it without --no-save first",
);
pub(super) const MOVING: Problem = Status::Invalid.because(
    "a change of the network waits for the restart, so the trial could not be followed",
    "run `pollux reboot` first",
);
const BAD_QUERY: Problem = Status::BadRequest.because(
    "the query does not give the firmware's digest",
    "use only sha256=HEX",
);
const BAD_SIZE: Problem = Status::TooLarge.because(
    "the file is empty, or larger than 16MiB",
    "check that it is the firmware",
);

pub(super) fn upgrade_route(length: u64, query: &str) -> Result<Route, Problem> {
    let mut digest = [0; 32];
    let hex = query
        .strip_prefix("sha256=")
        .filter(|it| it.len() == 2 * digest.len());
    (hex.and_then(|it| base16ct::mixed::decode(it, &mut digest).ok())).ok_or(BAD_QUERY)?;
    let fits = (1..=SLOT_SIZE).contains(&length);
    fits.then_some(Route::Upgrade(length as usize, digest))
        .ok_or(BAD_SIZE)
}

impl From<Fault> for Problem {
    fn from(fault: Fault) -> Self {
        let (cause, cure) = fault.cause_and_cure();
        match fault {
            Fault::Drive => Status::SaveFailed.because(cause, cure),
            _ => Status::Invalid.because(cause, cure),
        }
    }
}

pub(super) fn accepted(slot: Slot) -> String {
    format!(r#"{{"restarting":true,"slot":"{}"}}"#, slot.name())
}

/// The status's `boot`.
pub(super) struct BootFacts<'a>(pub &'a Slots, pub &'a dyn Platform);

impl Json for BootFacts<'_> {
    fn write(&self, out: &mut String) {
        let (Self(slots, platform), past) = (self, self.1.past());
        let time = |it: Option<Duration>| it.map(|it| Timestamp(it).to_string());
        object! {
            "time": time(platform.boot_time()),
            "cause": past.map(|it| it.cause.name()),
            "slot": slots.running().map(Slot::name),
            "previous_slot": slots.previous().map(Slot::name),
            "on_trial": slots.is_on_trial(),
            "fell_back": slots.has_fallen_back(),
        }
        .open(out);
        out.push_str(",\"last_crash\":");
        match past.and_then(|it| it.crash.as_ref()) {
            Some(crash) => object! {
                "cause": crash.cause.name(),
                "time": time(crash.unix_time),
                "version": crash.version,
                "console": crash.lines,
            }
            .write(out),
            None => out.push_str("null"),
        }
        out.push('}');
    }
}
