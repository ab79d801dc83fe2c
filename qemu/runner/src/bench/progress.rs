//! Takes the steps of a run, shows how far it is, and outlasts those that fail.

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::figures::Figures;
use crate::{interrupt, note};

/// A bar on a terminal, and elsewhere a line for each step. It never draws during a step.
pub(super) struct Progress {
    bar: ProgressBar,
    failures: usize,
}

impl Progress {
    pub(super) fn new(steps: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("[{bar:30}] {pos}/{len} {wide_msg}")?;
        let bar = ProgressBar::new(steps as u64).with_style(style.progress_chars("=> "));
        Ok(Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            failures: 0,
        })
    }

    pub(super) fn bar(&self) -> ProgressBar {
        self.bar.clone()
    }

    /// A step that fails adds no figure, as its target may have given wrong data. Only a signal
    /// ends the run.
    pub(super) fn step(
        &mut self,
        title: &str,
        figures: &mut Figures,
        work: impl FnOnce(&mut Figures) -> Result<()>,
    ) -> Result<()> {
        if self.bar.is_hidden() {
            let (step, steps) = (self.bar.position() + 1, self.steps());
            note(format_args!("[{step}/{steps}] {title}"));
        }
        self.bar.set_message(title.to_owned());
        let mut draft = figures.clone();
        match work(&mut draft) {
            Ok(()) => *figures = draft,
            Err(error) => {
                interrupt::check()?;
                self.failures += 1;
                (self.bar).suspend(|| note(format_args!("{title}: {error:#}")));
            }
        }
        self.bar.inc(1);
        Ok(())
    }

    /// Fails if a step has.
    pub(super) fn finish(self) -> Result<()> {
        let (failures, steps) = (self.failures, self.steps());
        ensure!(
            failures == 0,
            "{failures} of {steps} steps failed, as shown above, and gave no figures"
        );
        Ok(())
    }

    fn steps(&self) -> u64 {
        self.bar.length().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::bench::Racer;

    #[test]
    fn a_failed_step_fails_the_run_and_loses_only_its_own_figures() {
        let (mut progress, mut figures) = (Progress::new(3).unwrap(), Figures::default());
        for name in ["before", "failing", "after"] {
            let work = |figures: &mut Figures| {
                figures.add(name, Racer::Pollux, 1.0);
                ensure!(name != "failing", "wrong data");
                Ok(())
            };
            progress.step(name, &mut figures, work).unwrap();
        }
        let kept = json!({"before": {"pollux": 1.0}, "after": {"pollux": 1.0}});
        assert_eq!(figures.to_json(), kept);
        let error = progress.finish().unwrap_err().to_string();
        assert!(error.starts_with("1 of 3 steps failed"), "{error}");
    }
}
