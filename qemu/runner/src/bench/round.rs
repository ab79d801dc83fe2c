//! One boot of one target, and every workload of the native initiator.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Timing;
use super::contents::{Contents, PAGES};
use super::cpu::CpuMeter;
use super::figures::Figures;
use super::load::Access::{self, Read, Write};
use super::load::{Load, Outcome, Stream, Workload};
use super::native::{Link, QUEUE_ENTRIES, Session};
use super::placement::Placement;
use super::stage::{DRIVE_NAMESPACE, RAM_NAMESPACE, Stage};
use crate::cli::Target;

const DEPTH: usize = 32;
/// A full queue keeps one entry empty.
const FULL_DEPTH: usize = QUEUE_ENTRIES as usize - 1;
const LARGE_DEPTH: usize = 8;
const BOOT_PATIENCE: Duration = Duration::from_secs(300);

pub(super) fn run(stage: &Stage, target: Target, figures: &mut Figures) -> Result<()> {
    Session::run(stage.plan(target, None)?, BOOT_PATIENCE, |session| {
        let mut link = session.connect("first")?;
        let boot = link.accepted - session.powered_on;
        let mut round = Round {
            placement: Placement::separate(session.process_id()?)?,
            session,
            timing: stage.timing,
            target,
            figures,
        };
        let mut ram = Contents::new(RAM_NAMESPACE);
        sweep(&mut link, Write, &mut ram)?;
        round.on_ram(&mut link, &mut ram)?;
        round.beside_writes(&mut link, &mut ram)?;
        sweep(&mut link, Read, &mut ram)?;

        let stream = Stream::new(&mut link, Workload::small(Read, DEPTH));
        let mut drive = Contents::new(DRIVE_NAMESPACE);
        round.throughput("drive_read_4k_iops", stream, &mut drive, Outcome::iops)?;
        round.idle()?;
        round.add("boot_ms", boot.as_secs_f64() * 1e3);
        Ok(())
    })
}

/// Writes or checks a whole namespace.
pub(super) fn sweep(link: &mut Link, access: Access, contents: &mut Contents) -> Result<()> {
    let stream = Stream::new(link, Workload::large(access, LARGE_DEPTH));
    Load::new(vec![stream], contents).sweep()
}

struct Round<'a, 'lab, 'plan> {
    session: &'a mut Session<'lab, 'plan>,
    placement: Placement,
    timing: Timing,
    target: Target,
    figures: &'a mut Figures,
}

/// Who was how busy during a workload, in percent of a core.
struct Shares {
    /// The appliance's core.
    target: f64,
    /// The adapter model's thread, and QEMU's threads for devices.
    devices: f64,
}

impl Round<'_, '_, '_> {
    fn add(&mut self, name: &str, value: f64) {
        self.figures.add(name, self.target, value);
    }

    /// Each read follows a write, and so checks it.
    fn on_ram(&mut self, link: &mut Link, ram: &mut Contents) -> Result<()> {
        for (name, access, depth) in [
            ("write_4k_iops", Write, DEPTH),
            ("read_4k_iops", Read, DEPTH),
            ("write_4k_deep_iops", Write, FULL_DEPTH),
            ("read_4k_deep_iops", Read, FULL_DEPTH),
        ] {
            let stream = Stream::new(link, Workload::small(access, depth));
            self.throughput(name, stream, ram, Outcome::iops)?;
        }
        for (name, access) in [("write_128k_mib_s", Write), ("read_128k_mib_s", Read)] {
            let stream = Stream::new(link, Workload::large(access, LARGE_DEPTH));
            self.throughput(name, stream, ram, Outcome::mib_per_second)?;
        }
        let reader = Stream::new(link, Workload::small(Read, 1));
        self.latency("read_4k", vec![reader], ram)
    }

    /// The two hosts keep to their own halves, so that the reader knows what it must find.
    fn beside_writes(&mut self, link: &mut Link, ram: &mut Contents) -> Result<()> {
        let mut other = self.session.connect("second")?;
        let reads = Workload::small(Read, 1).within(0..PAGES / 2);
        let writes = Workload::large(Write, DEPTH).within(PAGES / 2..PAGES);
        let streams = vec![Stream::new(link, reads), Stream::new(&mut other, writes)];
        self.latency("contended_read_4k", streams, ram)
    }

    fn latency(&mut self, stem: &str, streams: Vec<Stream>, ram: &mut Contents) -> Result<()> {
        let (outcome, _) = self.time(streams, ram)?;
        self.add(&format!("{stem}_latency_us"), outcome.latency_us(50)?);
        self.add(&format!("{stem}_latency_p99_us"), outcome.latency_us(99)?);
        Ok(())
    }

    /// Adds a rate, with the shares that show where its limit lies.
    fn throughput(
        &mut self,
        name: &str,
        stream: Stream,
        contents: &mut Contents,
        rate: fn(&Outcome) -> f64,
    ) -> Result<()> {
        let (outcome, shares) = self.time(vec![stream], contents)?;
        self.add(name, rate(&outcome));
        let stem = name.trim_end_matches("_iops").trim_end_matches("_mib_s");
        for (part, percent) in [
            ("target", shares.target),
            ("initiator", outcome.initiator_busy_percent()),
            ("devices", shares.devices),
        ] {
            self.add(&format!("{stem}_{part}_busy_percent"), percent);
        }
        Ok(())
    }

    fn time(&mut self, streams: Vec<Stream>, contents: &mut Contents) -> Result<(Outcome, Shares)> {
        let measured = self.time_unattended(Load::new(streams, contents));
        // If the lab has failed, it knows the cause better than the initiator does.
        self.session.lab.attend()?;
        measured
    }

    fn time_unattended(&self, mut load: Load) -> Result<(Outcome, Shares)> {
        load.run(self.timing.warm_up)?;
        let qemu = CpuMeter::start(self.session.process_id()?)?;
        let (runner, initiator) = (CpuMeter::start("self")?, CpuMeter::start("thread-self")?);
        let core = CpuMeter::start(&self.placement.core)?;
        let outcome = load.run(self.timing.measured)?;
        let target = core.percent()?;
        let devices = qemu.percent()? - target + runner.percent()? - initiator.percent()?;
        let shares = Shares {
            target,
            devices: devices.max(0.0),
        };
        load.finish()?;
        Ok((outcome, shares))
    }

    /// With a host connected, but silent.
    fn idle(&mut self) -> Result<()> {
        self.rest(self.timing.warm_up)?;
        let qemu = CpuMeter::start(self.session.process_id()?)?;
        self.rest(self.timing.measured)?;
        self.add("idle_cpu_percent", qemu.percent()?);
        Ok(())
    }

    fn rest(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < time {
            self.session.lab.step()?;
        }
        Ok(())
    }
}
