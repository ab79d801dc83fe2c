//! Applies the running configuration again, when a drive has come or grown, or a volume is to be made.

use erdma::Machine;

use super::{Dispatcher, Exports};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    ReadingLabels,
    Changing,
}

#[derive(Default)]
pub(super) struct Refresh {
    stage: Stage,
    is_wanted: bool,
}

impl Refresh {
    pub fn request(&mut self) {
        self.is_wanted = true;
    }

    pub fn is_under_way(&self) -> bool {
        self.stage != Stage::Idle
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_wanted || self.is_under_way()
    }

    /// Takes the next step. An operator's change that `is_ahead` ends first.
    #[cold]
    pub fn step<M: Machine>(
        &mut self,
        exports: &mut Exports<M>,
        dispatcher: &Dispatcher<M>,
        is_ahead: bool,
    ) {
        let outcome = match self.stage {
            Stage::Idle if is_ahead || exports.has_work() || !dispatcher.is_open => return,
            Stage::Idle => {
                exports.read_labels(&exports.config.clone());
                (self.stage, self.is_wanted) = (Stage::ReadingLabels, false);
                return;
            }
            Stage::ReadingLabels if exports.labels.are_being_read() => return,
            Stage::ReadingLabels => {
                let failures = exports.labels.report.findings.iter();
                for (backing, why) in failures.filter_map(|it| Some((it.0, it.1.as_ref().err()?))) {
                    log::error!("{backing} {why}: {}", why.cure());
                }
                let config = exports.has_news().then(|| exports.config.clone());
                match config.map(|it| exports.prepare(it, false, dispatcher)) {
                    Some(Ok(())) => {
                        self.stage = Stage::Changing;
                        return exports.release();
                    }
                    outcome => outcome.unwrap_or(Ok(())),
                }
            }
            Stage::Changing => match exports.outcome() {
                Some(outcome) => outcome,
                None => return,
            },
        };
        if let Err(refusal) = outcome {
            log::error!("what is served does not follow the drives: {refusal}");
        }
        self.stage = Stage::Idle;
    }
}
