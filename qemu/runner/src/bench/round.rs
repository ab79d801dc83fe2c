//! One boot of one target, and every workload of the native initiator.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::contents::{Contents, PAGES};
use super::cpu::CpuMeter;
use super::figures::Figures;
use super::flags::Topic;
use super::load::Access::{self, Read, Write};
use super::load::{Load, Outcome, Stream, Workload};
use super::native::{BOOT_PATIENCE, Link, QUEUE_ENTRIES, Session};
use super::placement::Placement;
use super::stand::{DRIVE_NAMESPACE, RAM_NAMESPACE};
use super::{Stage, bare_drive};
use crate::cli::Target;

pub(super) const DEPTH: usize = 32;
/// A full queue keeps one entry empty.
const FULL_DEPTH: usize = QUEUE_ENTRIES as usize - 1;
pub(super) const LARGE_DEPTH: usize = 8;

pub(super) fn run(stage: &Stage, target: Target, figures: &mut Figures) -> Result<()> {
    let mut drive_rate = None;
    Session::run(stage.stand.plan(target, None)?, BOOT_PATIENCE, |session| {
        let mut link = session.connect("first")?;
        let boot = link.accepted - session.powered_on;
        let mut round = Round::begin(session, stage, target, figures)?;
        let mut ram = Contents::new(RAM_NAMESPACE);
        sweep(&mut link, Write, &mut ram)?;
        round.on_ram(&mut link, &mut ram)?;
        if stage.wants(Topic::Latency) {
            let reader = Stream::new(&mut link, Workload::small(Read, 1));
            round.latency("read_4k", vec![reader], &mut ram)?;
            round.beside_writes(&mut link, &mut ram)?;
        }
        sweep(&mut link, Read, &mut ram)?;
        if stage.wants(Topic::Drive) {
            let stream = Stream::new(&mut link, Workload::small(Read, DEPTH));
            let mut drive = Contents::new(DRIVE_NAMESPACE);
            let rate = round.throughput("drive_read_4k_iops", stream, &mut drive, Outcome::iops)?;
            drive_rate = Some(rate);
        }
        if stage.wants(Topic::Idle) {
            round.idle()?;
        }
        round.add("boot_ms", boot.as_secs_f64() * 1e3);
        Ok(())
    })?;
    if let (Target::Pollux, Some(served)) = (target, drive_rate) {
        let bare = bare_drive::iops(stage, DEPTH).context("the drive by itself")?;
        figures.add("bare_drive_read_4k_iops", target, bare);
        figures.add(
            "drive_read_4k_percent_of_bare",
            target,
            100.0 * served / bare,
        );
    }
    Ok(())
}

/// Each read follows a write, and so checks it.
pub(super) fn run_over_tcp(stage: &Stage, target: Target, figures: &mut Figures) -> Result<()> {
    Session::run(stage.stand.tcp_plan(target)?, BOOT_PATIENCE, |session| {
        let mut link = session.connect_over_tcp()?;
        let mut round = Round::begin(session, stage, target, figures)?;
        let mut ram = Contents::new(RAM_NAMESPACE);
        sweep(&mut link, Write, &mut ram)?;
        for (name, access) in [("tcp_write_4k_iops", Write), ("tcp_read_4k_iops", Read)] {
            let stream = Stream::new(&mut link, Workload::small(access, DEPTH));
            round.throughput(name, stream, &mut ram, Outcome::iops)?;
        }
        for (name, access) in [
            ("tcp_write_128k_mib_s", Write),
            ("tcp_read_128k_mib_s", Read),
        ] {
            let stream = Stream::new(&mut link, Workload::large(access, LARGE_DEPTH));
            round.throughput(name, stream, &mut ram, Outcome::mib_per_second)?;
        }
        sweep(&mut link, Read, &mut ram)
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
    stage: &'a Stage,
    target: Target,
    figures: &'a mut Figures,
}

/// Who was how busy during a workload, in percent of a core.
struct Shares {
    /// The appliance's core.
    target: f64,
    /// Its work, without its waiting.
    initiator: f64,
    /// The adapter model's thread, and QEMU's threads for devices.
    devices: f64,
}

impl<'a, 'lab, 'plan> Round<'a, 'lab, 'plan> {
    fn begin(
        session: &'a mut Session<'lab, 'plan>,
        stage: &'a Stage,
        target: Target,
        figures: &'a mut Figures,
    ) -> Result<Self> {
        Ok(Self {
            placement: Placement::separate(session.process_id()?)?,
            session,
            stage,
            target,
            figures,
        })
    }

    fn add(&mut self, name: &str, value: f64) {
        self.figures.add(name, self.target, value);
    }

    /// Each read follows a write, and so checks it.
    fn on_ram(&mut self, link: &mut Link, ram: &mut Contents) -> Result<()> {
        for (topic, name, access, depth) in [
            (Topic::Write, "write_4k_iops", Write, DEPTH),
            (Topic::Read, "read_4k_iops", Read, DEPTH),
            (Topic::Write, "write_4k_deep_iops", Write, FULL_DEPTH),
            (Topic::Read, "read_4k_deep_iops", Read, FULL_DEPTH),
        ] {
            if self.stage.wants(topic) {
                let stream = Stream::new(link, Workload::small(access, depth));
                self.throughput(name, stream, ram, Outcome::iops)?;
            }
        }
        if self.stage.wants(Topic::Large) {
            for (name, access) in [("write_128k_mib_s", Write), ("read_128k_mib_s", Read)] {
                let stream = Stream::new(link, Workload::large(access, LARGE_DEPTH));
                self.throughput(name, stream, ram, Outcome::mib_per_second)?;
            }
        }
        Ok(())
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

    /// Adds and gives a rate, with the shares that show where its limit lies.
    fn throughput(
        &mut self,
        name: &str,
        stream: Stream,
        contents: &mut Contents,
        rate: fn(&Outcome) -> f64,
    ) -> Result<f64> {
        let (outcome, shares) = self.time(vec![stream], contents)?;
        self.add(name, rate(&outcome));
        let stem = name.trim_end_matches("_iops").trim_end_matches("_mib_s");
        for (part, percent) in [
            ("target", shares.target),
            ("initiator", shares.initiator),
            ("devices", shares.devices),
        ] {
            self.add(&format!("{stem}_{part}_busy_percent"), percent);
        }
        Ok(rate(&outcome))
    }

    fn time(&mut self, streams: Vec<Stream>, contents: &mut Contents) -> Result<(Outcome, Shares)> {
        let measured = self.time_unattended(Load::new(streams, contents));
        // If the lab has failed, it knows the cause better than the initiator does.
        self.session.lab.attend()?;
        measured
    }

    fn time_unattended(&self, mut load: Load) -> Result<(Outcome, Shares)> {
        load.run(self.stage.timing.warm_up)?;
        let qemu = CpuMeter::start(self.session.process_id()?)?;
        let (runner, own) = (CpuMeter::start("self")?, CpuMeter::start("thread-self")?);
        let core = CpuMeter::start(&self.placement.core)?;
        let outcome = load.run(self.stage.timing.measured)?;
        let (target, own) = (core.percent()?, own.percent()?);
        let devices = qemu.percent()? - target + runner.percent()? - own;
        let shares = Shares {
            target,
            initiator: (own - outcome.spare_percent()).max(0.0),
            devices: devices.max(0.0),
        };
        load.finish()?;
        Ok((outcome, shares))
    }

    /// With a host connected, but silent.
    fn idle(&mut self) -> Result<()> {
        self.rest(self.stage.timing.warm_up)?;
        let qemu = CpuMeter::start(self.session.process_id()?)?;
        self.rest(self.stage.timing.measured)?;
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
