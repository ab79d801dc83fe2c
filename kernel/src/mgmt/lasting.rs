//! What the next boot will run, and the saves that change it.
//!
//! A save that fails may have reached the medium all the same. Its change is refused, so the
//! configuration of before is saved again, for as long as that takes. So is one that was saved
//! without a lineage.

use alloc::string::{String, ToString};
use alloc::sync::Arc;
use core::fmt::{self, Write};
use core::time::Duration;

use super::Platform;
use crate::config::Config;
use crate::store::{self, Resave, Saving, Unsaved};
use drivers::DriveQueue;

const UNDO_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// Beside the text: for its record's header and padding.
const WORKING_MEMORY: usize = 64 << 10;

#[derive(Clone, Copy)]
enum Undo {
    Due(Duration),
    Writing,
}

pub(super) struct Lasting<Q> {
    pub saving: Saving<Q>,
    /// The last that was saved, or else the one that was booted.
    config: Arc<Config>,
    /// `Some` while the medium may hold a refused configuration in place of `config`, or holds it
    /// without a lineage.
    undo: Option<Undo>,
    /// Why the last save failed, unless one has succeeded since.
    failure: Option<Unsaved>,
}

impl<Q> Lasting<Q> {
    pub fn new(booted: Arc<Config>) -> Self {
        Self {
            saving: Saving::nowhere(),
            config: booted,
            undo: None,
            failure: None,
        }
    }

    pub fn save_to(&mut self, saving: Saving<Q>) {
        self.undo = (saving.resave == Resave::AtOnce).then_some(Undo::Due(Duration::ZERO));
        self.saving = saving;
    }

    /// Whether saving `config` would make a difference to any later boot.
    pub fn needs_saving(&self, config: &Config) -> bool {
        !self.is(config) || self.saving.resave != Resave::Never
    }

    /// Whether the next boot is sure to run `config`.
    pub fn is(&self, config: &Config) -> bool {
        !self.is_in_doubt() && *self.config == *config
    }

    pub fn is_in_doubt(&self) -> bool {
        self.undo.is_some()
    }

    /// Whether the first attempt to undo a failed save, or a later one, is running.
    pub fn is_undoing(&self, now: Duration) -> bool {
        self.undo.is_some_and(|undo| match undo {
            Undo::Due(time) => now >= time,
            Undo::Writing => true,
        })
    }

    /// Why there is nowhere to save `config`.
    pub fn lack(&self, config: &Config) -> Option<Unsaved> {
        match (&self.saving.unopened, &config.state) {
            (Some((serial, why)), Some(state)) if *serial == state.drive => Some(*why),
            _ => self.saving.medium.as_ref().err().copied(),
        }
    }

    /// What keeps changes from being saved.
    pub fn obstacle(&self) -> Option<String> {
        self.lack(&self.config)
            .or(self.failure)
            .map(|why| why.to_string())
    }

    /// The most bytes of a canonical form that can be saved.
    pub fn room(&self) -> usize {
        store::MAX_TEXT - self.saving.lineage.len()
    }
}

impl<Q: DriveQueue> Lasting<Q> {
    /// Starts to save a canonical form that fits the [`room`](Self::room). It takes the place of
    /// an undo that is running.
    pub fn begin_saving(&mut self, mut text: String, now: Duration) {
        text.reserve_exact(self.saving.lineage.len());
        text.push_str(&self.saving.lineage);
        if let Ok(medium) = &mut self.saving.medium {
            medium.begin_saving(text, now);
        }
    }

    /// Takes the next step in saving `config`, and gives the outcome at the end. After a failure,
    /// call [`undo`](Self::undo) until nothing is in doubt.
    pub fn poll(&mut self, config: &Arc<Config>, now: Duration) -> Option<Result<(), Unsaved>> {
        let outcome = self.poll_medium(now)?;
        self.undo = outcome.is_err().then_some(Undo::Due(now));
        match outcome {
            Ok(()) => {
                self.config = config.clone();
                log::info!("saved the configuration");
            }
            Err(why) => log::error!("a change is refused, because its save failed: {why}"),
        }
        Some(outcome)
    }

    /// Takes the next step in undoing a failed save. No other save may be running.
    pub fn undo(&mut self, now: Duration, platform: &dyn Platform) {
        let later = Undo::Due(now + UNDO_AGAIN_AFTER);
        self.undo = match self.undo {
            Some(Undo::Due(time)) if now >= time => {
                let begun = self.text(platform).map(|it| self.begin_saving(it, now));
                platform.set_aside(0);
                Some(begun.map_or(later, |()| Undo::Writing))
            }
            Some(Undo::Writing) => match self.poll_medium(now) {
                None => Some(Undo::Writing),
                Some(Err(_)) => Some(later),
                Some(Ok(())) => {
                    log::info!("saved the configuration again: a restart brings no other");
                    None
                }
            },
            waiting => waiting,
        };
    }

    fn poll_medium(&mut self, now: Duration) -> Option<Result<(), Unsaved>> {
        let outcome = match &mut self.saving.medium {
            Ok(medium) => medium.poll(now)?,
            Err(why) => Err(*why),
        };
        self.failure = outcome.err();
        if outcome.is_ok() {
            self.saving.resave = Resave::Never;
        }
        Some(outcome)
    }

    /// `None` if memory is short, or a boot file is too long to save when written out in full.
    fn text(&self, platform: &dyn Platform) -> Option<String> {
        let mut length = Length(0);
        write!(length, "{}", self.config).ok()?;
        let Length(length) = length;
        // The text moves once, as it becomes a record.
        if length > self.room() || !platform.set_aside(2 * length + WORKING_MEMORY) {
            return None;
        }
        let mut text = String::with_capacity(length + self.saving.lineage.len());
        write!(text, "{}", self.config).ok()?;
        Some(text)
    }
}

/// Counts bytes, and keeps none.
struct Length(usize);

impl Write for Length {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text.len();
        Ok(())
    }
}
