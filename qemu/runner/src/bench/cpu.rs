//! How much of the workstation a process or a thread uses.

use std::fmt::Display;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

/// The processor time that the calling thread has used.
pub(super) fn thread_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// `/proc` counts in hundredths of a second, so ticks for each second are percent of a core.
pub(super) struct CpuMeter {
    file: String,
    start: Instant,
    ticks: u64,
}

impl CpuMeter {
    /// `task` is a name in `/proc`: a process id, `self` or `thread-self`.
    pub(super) fn start(task: impl Display) -> Result<Self> {
        let file = format!("/proc/{task}/stat");
        Ok(Self {
            ticks: read_ticks(&file)?,
            start: Instant::now(),
            file,
        })
    }

    /// The share of one core since the start.
    pub(super) fn percent(&self) -> Result<f64> {
        Ok((read_ticks(&self.file)? - self.ticks) as f64 / self.start.elapsed().as_secs_f64())
    }
}

fn read_ticks(file: &str) -> Result<u64> {
    let text = fs::read_to_string(file).ok();
    (text.as_deref().and_then(ticks)).with_context(|| format!("cannot read CPU time from {file}"))
}

/// User and system time.
fn ticks(stat: &str) -> Option<u64> {
    const FIELDS_BETWEEN_NAME_AND_TIMES: usize = 11;
    let fields = stat.rsplit_once(") ")?.1.split(' ');
    let times = fields.skip(FIELDS_BETWEEN_NAME_AND_TIMES).take(2);
    times.map(|field| field.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_follow_a_name_that_may_hold_anything() {
        let stat = "7 (a) b) S 1 7 7 0 -1 4194304 90 0 0 0 120 34 5 6 20 0";
        assert_eq!(super::ticks(stat), Some(154));
    }
}
