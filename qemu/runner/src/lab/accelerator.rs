//! KVM where it works, else emulation.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::qemu;
use crate::cache::Cache;
use crate::process::Group;
use crate::{interrupt, note};

/// KVM that boots Linux more slowly than this is no better than emulation.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(8);
/// The last words of a kernel that booted all the way without a disk.
const TRIAL_SUCCESS: &str = "Unable to mount root fs";

#[derive(Clone, Copy)]
pub(super) enum Accelerator {
    Kvm,
    Tcg,
}

impl Accelerator {
    /// `/dev/kvm` may be there and still not run a guest, so a trial boot decides, once.
    pub(super) fn choose(cache: &Cache, group: &Group) -> Result<Self> {
        if File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_err()
        {
            return Ok(Self::Tcg);
        }
        let finding = cache.finding("kvm", &workstation());
        let recorded = fs::read_to_string(&finding).ok();
        let works = match recorded.and_then(|text| text.parse().ok()) {
            Some(works) => works,
            None => {
                note("trying whether KVM works here");
                let works = kvm_boots_linux(cache, group)?;
                // With a read-only cache, the trial just runs each time.
                let _ = fs::write(finding, works.to_string());
                works
            }
        };
        Ok(if works { Self::Kvm } else { Self::Tcg })
    }

    pub(super) fn arguments(self) -> [&'static str; 4] {
        match self {
            Self::Kvm => ["-accel", "kvm", "-cpu", "host"],
            // A fifth level of page tables, and string instructions, only slow emulation down.
            Self::Tcg => [
                "-accel",
                "tcg,thread=multi",
                "-cpu",
                "max,la57=off,erms=off,fsrm=off",
            ],
        }
    }
}

/// What a trial's result depends on: the kernel and the processor.
fn workstation() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let features = processors.lines().find(|line| line.starts_with("flags"));
    read("/proc/version") + features.unwrap_or_default()
}

fn kvm_boots_linux(cache: &Cache, group: &Group) -> Result<bool> {
    let mut command = qemu::bare(cache, Accelerator::Kvm);
    command.args(["-m", "256M", "-smp", "2", "-serial", "stdio"]);
    command.arg("-kernel").arg(cache.linux_kernel());
    command.args(["-append", "console=ttyS0 quiet panic=-1"]);
    let mut trial = group.spawn("the trial of KVM", "kvm.log", &mut command)?;
    let start = Instant::now();
    while trial.status()?.is_none() && start.elapsed() < TRIAL_TIMEOUT {
        interrupt::pause()?;
    }
    trial.kill();
    Ok(String::from_utf8_lossy(&fs::read(group.path("kvm.log"))?).contains(TRIAL_SUCCESS))
}
