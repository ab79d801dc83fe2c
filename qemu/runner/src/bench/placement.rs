//! Gives the appliance's core one of the workstation's to itself.
//!
//! Left to the scheduler, two threads that poll may share a core, and then each waits
//! milliseconds for the other.

use std::fs;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, Pid, gettid, sched_getaffinity, sched_setaffinity};

/// How QEMU's name for the thread of the first core starts.
const CORE_THREAD: &str = "CPU 0/";

/// Dropping it lets the runner's threads, and so its later children, use every core again.
pub(super) struct Placement {
    allowed: CpuSet,
    /// The thread of the appliance's core, as `/proc` names it.
    pub(super) core: String,
}

impl Placement {
    /// All other threads, of `qemu` and of the runner, play devices and hosts on the other cores.
    pub(super) fn separate(qemu: u32) -> Result<Self> {
        let task = |thread: Pid| format!("{qemu}/task/{}", thread.as_raw_nonzero());
        let is_core = |thread: &Pid| {
            let name = fs::read_to_string(format!("/proc/{}/comm", task(*thread)));
            name.is_ok_and(|name| name.starts_with(CORE_THREAD))
        };
        let core = threads(qemu).find(is_core);
        let core = core.context("cannot find the thread of the appliance's core")?;
        Self::pin(qemu, core, task(core))
    }

    /// The same, with the calling thread in the place of the appliance's core.
    pub(super) fn separate_self(qemu: u32) -> Result<Self> {
        Self::pin(qemu, gettid(), "thread-self".into())
    }

    fn pin(qemu: u32, thread: Pid, core: String) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let last = (0..CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu));
        if let Some(last) = last.filter(|_| allowed.count() > 1) {
            let (mut own, mut rest) = (CpuSet::new(), allowed);
            own.set(last);
            rest.unset(last);
            confine(qemu, &rest);
            confine(std::process::id(), &rest);
            sched_setaffinity(Some(thread), &own).context("cannot pin the appliance's core")?;
        }
        Ok(Self { allowed, core })
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        confine(std::process::id(), &self.allowed);
    }
}

fn confine(process: u32, cores: &CpuSet) {
    for thread in threads(process) {
        // It may have ended meanwhile.
        let _ = sched_setaffinity(Some(thread), cores);
    }
}

fn threads(process: u32) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter();
    (entries.flatten().flatten())
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}
