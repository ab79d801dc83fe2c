//! One boot of both targets, and every workload of the native initiator.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::contents::PAGES;
use super::contest::{Contender, Score, Stopped, Task, compete};
use super::cpu::CpuMeter;
use super::figures::Figures;
use super::flags::Topic;
use super::load::Access::{Read, Write};
use super::load::{DEPTH, LARGE_DEPTH, Outcome, Workload, sweep};
use super::native::{BOOT_PATIENCE, Link, QUEUE_ENTRIES, Session};
use super::{Stage, TARGETS, bare_drive};
use crate::cli::Target;
use crate::plan::Plan;

/// A full queue keeps one entry empty.
const FULL_DEPTH: usize = QUEUE_ENTRIES as usize - 1;

pub(super) fn run(stage: &Stage, figures: &mut Figures) -> Result<()> {
    let plan = |target| stage.stand.plan(target, None);
    let connect = |session: &Session| session.connect("first");
    let drive_rate = Round::run(stage, figures, plan, connect, |round| {
        round.on_ram()?;
        if stage.wants(Topic::Latency) {
            round.latencies()?;
        }
        let on_drive = Task::OnDrive(Workload::small(Read, DEPTH));
        let drive_rate = (stage.wants(Topic::Drive))
            .then(|| round.throughput("drive_read_4k_iops", &on_drive, Outcome::iops));
        let drive_rate = drive_rate.transpose()?;
        if stage.wants(Topic::Idle) {
            round.idle()?;
        }
        round.add("boot_ms", round.boots.map(|it| it.as_secs_f64() * 1e3));
        Ok(drive_rate)
    })?;
    if let Some([served, _]) = drive_rate {
        let bare = bare_drive::iops(stage, DEPTH).context("the drive by itself")?;
        let percent = 100.0 * served / bare;
        figures.add("bare_drive_read_4k_iops", Target::Pollux, bare);
        figures.add("drive_read_4k_percent_of_bare", Target::Pollux, percent);
    }
    Ok(())
}

/// Each read follows a write, and so checks it.
pub(super) fn run_over_tcp(stage: &Stage, has_tls: bool, figures: &mut Figures) -> Result<()> {
    let plan = |target| stage.stand.tcp_plan(target, has_tls);
    let connect = |session: &Session| session.connect_over_tcp(has_tls);
    let name = |rest| format!("{}_{rest}", if has_tls { "tls" } else { "tcp" });
    Round::run(stage, figures, plan, connect, |round| {
        for (rest, access) in [("write_4k_iops", Write), ("read_4k_iops", Read)] {
            let task = Task::OnRam(Workload::small(access, DEPTH));
            round.throughput(&name(rest), &task, Outcome::iops)?;
        }
        round.large([&name("write_128k_mib_s"), &name("read_128k_mib_s")])
    })
}

/// A target's session, whatever it borrows.
trait Booted {
    fn attend(&mut self) -> Result<()>;
    fn connect(&self, name: &str) -> Result<Link>;
}

impl Booted for Session<'_, '_> {
    fn attend(&mut self) -> Result<()> {
        self.lab.attend()
    }

    fn connect(&self, name: &str) -> Result<Link> {
        Session::connect(self, name)
    }
}

/// Each pair is in the order of [`TARGETS`].
struct Round<'a> {
    sessions: [&'a mut dyn Booted; 2],
    contenders: [Contender; 2],
    /// From power-on to the first Connect's response.
    boots: [Duration; 2],
    stage: &'a Stage,
    figures: &'a mut Figures,
}

impl Round<'_> {
    /// Each target boots with the workstation to itself. At the end all its RAM is read back.
    fn run<T>(
        stage: &Stage,
        figures: &mut Figures,
        plan: impl Fn(Target) -> Result<Plan>,
        connect: impl Fn(&Session) -> Result<Link>,
        work: impl FnOnce(&mut Round) -> Result<T>,
    ) -> Result<T> {
        // The slower to boot comes first, since a long stop would look like a fault.
        Session::run(plan(Target::Linux)?, BOOT_PATIENCE, |peer| {
            let theirs = Contender::new(peer, connect(peer)?)?;
            let stopped = Stopped::new(theirs.qemu)?;
            Session::run(plan(Target::Pollux)?, BOOT_PATIENCE, |pollux| {
                let ours = Contender::new(pollux, connect(pollux)?)?;
                drop(stopped);
                let mut round = Round {
                    boots: [
                        ours.link.accepted - pollux.powered_on,
                        theirs.link.accepted - peer.powered_on,
                    ],
                    sessions: [pollux, peer],
                    contenders: [ours, theirs],
                    stage,
                    figures,
                };
                let result = work(&mut round)?;
                for Contender { link, ram, .. } in &mut round.contenders {
                    sweep(link, Read, ram)?;
                }
                Ok(result)
            })
        })
    }

    fn add(&mut self, name: &str, values: [f64; 2]) {
        for (target, value) in TARGETS.into_iter().zip(values) {
            self.figures.add(name, target, value);
        }
    }

    fn compete(&mut self, task: &Task) -> Result<[Score; 2]> {
        let scores = compete(&mut self.contenders, task, self.stage.timing);
        // If a lab has failed, it knows the cause better than the initiator does.
        self.sessions.iter_mut().try_for_each(|it| it.attend())?;
        scores
    }

    /// Each read follows a write, and so checks it.
    fn on_ram(&mut self) -> Result<()> {
        for (topic, name, access, depth) in [
            (Topic::Write, "write_4k_iops", Write, DEPTH),
            (Topic::Read, "read_4k_iops", Read, DEPTH),
            (Topic::Write, "write_4k_deep_iops", Write, FULL_DEPTH),
            (Topic::Read, "read_4k_deep_iops", Read, FULL_DEPTH),
        ] {
            if self.stage.wants(topic) {
                let task = Task::OnRam(Workload::small(access, depth));
                self.throughput(name, &task, Outcome::iops)?;
            }
        }
        if self.stage.wants(Topic::Large) {
            self.large(["write_128k_mib_s", "read_128k_mib_s"])?;
        }
        Ok(())
    }

    fn large(&mut self, names: [&str; 2]) -> Result<()> {
        for (name, access) in names.into_iter().zip([Write, Read]) {
            let task = Task::OnRam(Workload::large(access, LARGE_DEPTH));
            self.throughput(name, &task, Outcome::mib_per_second)?;
        }
        Ok(())
    }

    fn latencies(&mut self) -> Result<()> {
        self.latency("read_4k", &Task::OnRam(Workload::small(Read, 1)))?;
        for (contender, session) in self.contenders.iter_mut().zip(&self.sessions) {
            contender.second_host = Some(session.connect("second")?);
        }
        // The two hosts keep to their own halves, so that the reader knows what it must find.
        let reads = Workload::small(Read, 1).within(0..PAGES / 2);
        let writes = Workload::large(Write, DEPTH).within(PAGES / 2..PAGES);
        self.latency("contended_read_4k", &Task::Beside(reads, writes))
    }

    fn latency(&mut self, stem: &str, task: &Task) -> Result<()> {
        let scores = self.compete(task)?;
        for (name, percent) in [("latency_us", 50), ("latency_p99_us", 99)] {
            let [ours, theirs] = scores.each_ref().map(|it| it.outcome.latency_us(percent));
            self.add(&format!("{stem}_{name}"), [ours?, theirs?]);
        }
        Ok(())
    }

    /// Adds and gives the rates, with the shares that show where their limit lies.
    fn throughput(
        &mut self,
        name: &str,
        task: &Task,
        rate: fn(&Outcome) -> f64,
    ) -> Result<[f64; 2]> {
        let scores = self.compete(task)?;
        let rates = scores.each_ref().map(|it| rate(&it.outcome));
        self.add(name, rates);
        let stem = name.trim_end_matches("_iops").trim_end_matches("_mib_s");
        let shares = scores.map(|it| it.shares);
        for (part, percents) in [
            ("target", shares.each_ref().map(|it| it.target)),
            ("initiator", shares.each_ref().map(|it| it.initiator)),
            ("devices", shares.each_ref().map(|it| it.devices)),
        ] {
            // Coarse clocks can put a small share below zero.
            let percents = percents.map(|it| it.max(0.0));
            self.add(&format!("{stem}_{part}_busy_percent"), percents);
        }
        Ok(rates)
    }

    /// With hosts connected, but silent.
    fn idle(&mut self) -> Result<()> {
        thread::sleep(self.stage.timing.warm_up);
        let [ours, theirs] = self
            .contenders
            .each_ref()
            .map(|it| CpuMeter::start(it.qemu));
        thread::sleep(self.stage.timing.measured);
        self.add("idle_cpu_percent", [ours?.percent()?, theirs?.percent()?]);
        self.sessions.iter_mut().try_for_each(|it| it.attend())
    }
}
