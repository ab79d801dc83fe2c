//! One boot of each target, and every workload of the native initiator.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Context, Result};
use nvmf::Transport;

use super::Racer;
use super::contents::PAGES;
use super::contest::{Contender, Score, Task, compete, stop_all_but};
use super::cpu::CpuMeter;
use super::figures::Figures;
use super::flags::Topic;
use super::load::Access::{DurableWrite, KeyedRead, Mixed, Read, Write};
use super::load::{DEPTH, LARGE_DEPTH, Outcome, Workload, sweep};
use super::native::{BOOT_PATIENCE, Link, QUEUE_ENTRIES, Session};
use super::{Stage, bare_drive};
use crate::plan::Plan;

/// A full queue keeps one entry empty.
const FULL_DEPTH: usize = QUEUE_ENTRIES as usize - 1;

pub(super) fn run(stage: &Stage, figures: &mut Figures) -> Result<()> {
    let entry = Entry {
        plan: &|racer| stage.stand.plan(racer, None),
        connect: &|session| session.connect("first"),
    };
    let mut drive_rate = None;
    Round::run(stage, figures, stage.over_rdma, entry, &mut |round| {
        round.on_ram()?;
        if stage.wants(Topic::Latency) {
            round.latencies("", Transport::Rdma)?;
        }
        if stage.wants(Topic::Drive) {
            drive_rate = Some(round.on_drive()?);
        }
        if stage.wants(Topic::Idle) {
            round.idle()?;
        }
        let boots = round
            .contenders
            .iter()
            .map(|it| it.boot.as_secs_f64() * 1e3);
        round.add("boot_ms", &Vec::from_iter(boots));
        Ok(())
    })?;
    if let Some(served) = drive_rate {
        let bare = bare_drive::iops(stage, DEPTH).context("the drive by itself")?;
        let percent = 100.0 * served / bare;
        figures.add("bare_drive_read_4k_iops", Racer::Pollux, bare);
        figures.add("drive_read_4k_percent_of_bare", Racer::Pollux, percent);
    }
    Ok(())
}

/// Each read follows a write, and so checks it.
pub(super) fn run_over_tcp(stage: &Stage, has_tls: bool, figures: &mut Figures) -> Result<()> {
    let entry = Entry {
        plan: &|racer| stage.stand.tcp_plan(racer, has_tls),
        connect: &|session| session.connect_over_tcp(has_tls),
    };
    let (prefix, racers) = match has_tls {
        true => ("tls", &Racer::BUILT_IN[..]),
        false => ("tcp", stage.over_tcp),
    };
    Round::run(stage, figures, racers, entry, &mut |round| {
        for (rest, workload) in [
            ("write_4k_iops", Workload::small(Write, DEPTH)),
            ("read_4k_iops", Workload::small(Read, DEPTH)),
            ("write_128k_mib_s", Workload::large(Write, LARGE_DEPTH)),
            ("read_128k_mib_s", Workload::large(Read, LARGE_DEPTH)),
        ] {
            round.throughput(&format!("{prefix}_{rest}"), Task::OnRam(workload))?;
        }
        if !has_tls {
            round.latencies("tcp_", Transport::Tcp)?;
            round.with_losses()?;
        }
        Ok(())
    })
}

/// How a racer comes to the start.
#[derive(Clone, Copy)]
struct Entry<'a> {
    plan: &'a dyn Fn(Racer) -> Result<Plan>,
    connect: &'a dyn Fn(&Session) -> Result<Link>,
}

/// A target's session, whatever it borrows.
trait Booted {
    fn attend(&mut self) -> Result<()>;
    fn connect_second(&self, transport: Transport) -> Result<Link>;
    fn lose_frames(&self, percent: u8);
}

impl Booted for Session<'_, '_> {
    fn attend(&mut self) -> Result<()> {
        self.lab.attend()
    }

    fn connect_second(&self, transport: Transport) -> Result<Link> {
        self.connect_over(transport, "second")
    }

    fn lose_frames(&self, percent: u8) {
        self.loss_percent.store(percent, Relaxed);
    }
}

type Work<'a> = &'a mut dyn FnMut(&mut Round) -> Result<()>;

/// Each list is in the order of [`Racer::ALL`].
struct Round<'a> {
    sessions: Vec<&'a mut dyn Booted>,
    contenders: Vec<Contender>,
    stage: &'a Stage,
    figures: &'a mut Figures,
}

impl<'a> Round<'a> {
    fn run(
        stage: &'a Stage,
        figures: &'a mut Figures,
        racers: &[Racer],
        entry: Entry,
        work: Work,
    ) -> Result<()> {
        let round = Self {
            sessions: Vec::new(),
            contenders: Vec::new(),
            stage,
            figures,
        };
        round.enter(racers, entry, work)
    }

    /// Each racer boots with the workstation to itself. At the end all its RAM is read back.
    fn enter(mut self, racers: &[Racer], entry: Entry, work: Work) -> Result<()> {
        // Pollux comes last, since a long stop would look like a fault to it.
        let Some((&racer, rest)) = racers.split_last() else {
            work(&mut self)?;
            for index in 0..self.contenders.len() {
                let _rivals = stop_all_but(&self.contenders, self.contenders[index].qemu)?;
                let Contender { link, ram, .. } = &mut self.contenders[index];
                sweep(link, Read, ram)?;
            }
            return Ok(());
        };
        let stopped = stop_all_but(&self.contenders, 0)?;
        Session::run((entry.plan)(racer)?, BOOT_PATIENCE, |session| {
            let contender =
                (entry.connect)(session).and_then(|it| Contender::new(racer.name(), session, it));
            self.contenders.insert(0, contender.context(racer.name())?);
            drop(stopped);
            let mut sessions: Vec<&mut dyn Booted> = vec![session];
            sessions.extend(self.sessions.into_iter().map(|it| it as &mut dyn Booted));
            let round = Round {
                sessions,
                contenders: self.contenders,
                stage: self.stage,
                figures: self.figures,
            };
            round.enter(rest, entry, work)
        })
    }

    fn add(&mut self, name: &str, values: &[f64]) {
        for (racer, &value) in Racer::ALL.into_iter().zip(values) {
            self.figures.add(name, racer, value);
        }
    }

    fn compete(&mut self, task: &Task) -> Result<Vec<Score>> {
        let scores = compete(&mut self.contenders, task, self.stage.timing);
        // If a lab has failed, it knows the cause better than the initiator does.
        self.sessions.iter_mut().try_for_each(|it| it.attend())?;
        scores
    }

    /// Each read follows a write, and so checks it.
    fn on_ram(&mut self) -> Result<()> {
        let (small, large) = (Workload::small, |it| Workload::large(it, LARGE_DEPTH));
        for (topic, name, workload) in [
            (Topic::Write, "write_4k_iops", small(Write, DEPTH)),
            (Topic::Read, "read_4k_iops", small(Read, DEPTH)),
            (Topic::Write, "write_4k_deep_iops", small(Write, FULL_DEPTH)),
            (Topic::Read, "read_4k_deep_iops", small(Read, FULL_DEPTH)),
            (Topic::Mixed, "mixed_4k_iops", small(Mixed, DEPTH)),
            (Topic::Mixed, "keyed_read_4k_iops", small(KeyedRead, DEPTH)),
            (Topic::Large, "write_128k_mib_s", large(Write)),
            (Topic::Large, "read_128k_mib_s", large(Read)),
            (Topic::Large, "write_1m_mib_s", Workload::huge(Write)),
            (Topic::Large, "read_1m_mib_s", Workload::huge(Read)),
        ] {
            if self.stage.wants(topic) {
                self.throughput(name, Task::OnRam(workload))?;
            }
        }
        Ok(())
    }

    /// Gives Pollux's rate of small reads.
    fn on_drive(&mut self) -> Result<f64> {
        let mut measure = |name, workload| self.throughput(name, Task::OnDrive(workload));
        let rate = measure("drive_read_4k_iops", Workload::small(Read, DEPTH))?;
        measure("drive_write_4k_iops", Workload::small(DurableWrite, DEPTH))?;
        measure("drive_read_1m_mib_s", Workload::huge(Read))?;
        Ok(rate)
    }

    /// Large reads, on a link that loses 1% of the frames for the host and on one that loses none.
    fn with_losses(&mut self) -> Result<()> {
        for (name, percent) in [("tcp_lossy_read_1m_mib_s", 1), ("tcp_read_1m_mib_s", 0)] {
            self.sessions.iter().for_each(|it| it.lose_frames(percent));
            self.throughput(name, Task::OnRam(Workload::huge(Read)))?;
        }
        Ok(())
    }

    fn latencies(&mut self, prefix: &str, transport: Transport) -> Result<()> {
        let reads = Workload::small(Read, 1);
        self.latency(&format!("{prefix}read_4k"), &Task::OnRam(reads.clone()))?;
        for (contender, session) in self.contenders.iter_mut().zip(&self.sessions) {
            contender.second_host = Some(session.connect_second(transport)?);
        }
        // The two hosts keep to their own halves, so that the reader knows what it must find.
        for (stem, access) in [("contended_read_4k", Write), ("beside_reads_read_4k", Read)] {
            let large = Workload::large(access, DEPTH).within(PAGES / 2..PAGES);
            let task = Task::Beside(reads.clone().within(0..PAGES / 2), large);
            self.latency(&format!("{prefix}{stem}"), &task)?;
        }
        Ok(())
    }

    fn latency(&mut self, stem: &str, task: &Task) -> Result<()> {
        let scores = self.compete(task)?;
        for (name, percent) in [("latency_us", 50), ("latency_p99_us", 99)] {
            let each = scores.iter().map(|it| it.outcome.latency_us(percent));
            self.add(
                &format!("{stem}_{name}"),
                &each.collect::<Result<Vec<_>>>()?,
            );
        }
        Ok(())
    }

    /// Adds the rates in the unit that ends `name`, with the shares that show where their limit
    /// lies. Gives Pollux's rate.
    fn throughput(&mut self, name: &str, task: Task) -> Result<f64> {
        let scores = self.compete(&task).context(name.to_owned())?;
        let (stem, rate): (_, fn(&Outcome) -> f64) = match name.strip_suffix("_iops") {
            Some(stem) => (stem, Outcome::iops),
            None => (name.trim_end_matches("_mib_s"), Outcome::mib_per_second),
        };
        self.add(
            name,
            &Vec::from_iter(scores.iter().map(|it| rate(&it.outcome))),
        );
        for (Score { shares, .. }, racer) in scores.iter().zip(Racer::ALL) {
            for (part, percent) in [
                ("target", shares.target),
                ("initiator", shares.initiator),
                ("devices", shares.devices),
            ] {
                // Coarse clocks can put a small share below zero.
                let name = format!("{stem}_{part}_busy_percent");
                self.figures.add(&name, racer, percent.max(0.0));
            }
        }
        Ok(rate(&scores[0].outcome))
    }

    /// With hosts connected, but silent.
    fn idle(&mut self) -> Result<()> {
        thread::sleep(self.stage.timing.warm_up);
        let meters = Vec::from_iter(self.contenders.iter().map(|it| CpuMeter::start(it.qemu)));
        thread::sleep(self.stage.timing.measured);
        let percents = meters.into_iter().map(|it| it?.percent());
        self.add("idle_cpu_percent", &percents.collect::<Result<Vec<_>>>()?);
        self.sessions.iter_mut().try_for_each(|it| it.attend())
    }
}
