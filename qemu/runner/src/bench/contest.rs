//! Appliances that take short turns at each workload.
//!
//! A workstation's speed may halve from one second to the next, and short turns let that hit all
//! alike. Those whose turn it is not are stopped, so that they take nothing from it.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::Timing;
use super::contents::Contents;
use super::cpu::CpuMeter;
use super::load::Access::Write;
use super::load::{Load, Outcome, Stream, Workload, sweep};
use super::native::{Link, Session};
use super::placement::Placement;
use super::stand::{DRIVE_NAMESPACE, RAM_NAMESPACE};

const TURNS: u32 = 5;
/// Time for an appliance to fall idle before it is stopped, and to fill its queue afterwards.
const SETTLE: Duration = Duration::from_millis(20);

/// What the contenders do in a turn.
#[derive(Clone)]
pub(super) enum Task {
    OnRam(Workload),
    OnDrive(Workload),
    /// The first is measured, while a second host does the other.
    Beside(Workload, Workload),
}

/// Who was how busy, in percent of a core.
#[derive(Default)]
pub(super) struct Shares {
    /// The appliance's core.
    pub(super) target: f64,
    /// Its work, without its waiting.
    pub(super) initiator: f64,
    /// The adapter model's thread, and QEMU's threads for devices.
    pub(super) devices: f64,
}

/// What one contender made of a task, over all its turns.
#[derive(Default)]
pub(super) struct Score {
    pub(super) outcome: Outcome,
    pub(super) shares: Shares,
}

pub(super) struct Contender {
    name: &'static str,
    pub(super) qemu: u32,
    /// From power-on to the first Connect's response.
    pub(super) boot: Duration,
    pub(super) link: Link,
    pub(super) second_host: Option<Link>,
    pub(super) ram: Contents,
    drive: Contents,
}

impl Contender {
    /// Fills its RAM namespace.
    pub(super) fn new(name: &'static str, session: &Session, mut link: Link) -> Result<Self> {
        let mut ram = Contents::new(RAM_NAMESPACE);
        sweep(&mut link, Write, &mut ram)?;
        Ok(Self {
            name,
            qemu: session.process_id()?,
            boot: link.accepted - session.powered_on,
            link,
            second_host: None,
            ram,
            drive: Contents::new(DRIVE_NAMESPACE),
        })
    }

    fn load(&mut self, task: Task, turn: u32) -> Result<Load<'_>> {
        let stream = |link, workload| Stream::new(link, workload).seeded(turn.into());
        Ok(match task {
            Task::OnRam(it) => Load::new(vec![stream(&mut self.link, it)], &mut self.ram),
            Task::OnDrive(it) => Load::new(vec![stream(&mut self.link, it)], &mut self.drive),
            Task::Beside(first, second) => {
                let other = self.second_host.as_mut().context("no second host")?;
                let streams = vec![stream(&mut self.link, first), stream(other, second)];
                Load::new(streams, &mut self.ram)
            }
        })
    }

    fn take_turn(
        &mut self,
        task: Task,
        turn: u32,
        timing: Timing,
        score: &mut Score,
    ) -> Result<()> {
        let (qemu, placement) = (self.qemu, Placement::separate(self.qemu)?);
        let mut load = self.load(task, turn)?;
        load.run(if turn == 0 { timing.warm_up } else { SETTLE })?;
        let (qemu, core) = (CpuMeter::start(qemu)?, CpuMeter::start(&placement.core)?);
        let (runner, own) = (CpuMeter::start("self")?, CpuMeter::start("thread-self")?);
        let outcome = load.run(timing.measured / TURNS)?;
        let (target, own) = (core.percent()?, own.percent()?);
        let devices = qemu.percent()? - target + runner.percent()? - own;
        let Score { shares, .. } = score;
        shares.target += target / f64::from(TURNS);
        shares.initiator += (own - outcome.spare_percent()) / f64::from(TURNS);
        shares.devices += devices / f64::from(TURNS);
        score.outcome.merge(outcome);
        load.finish()
    }
}

pub(super) fn compete(all: &mut [Contender], task: &Task, timing: Timing) -> Result<Vec<Score>> {
    let mut scores = Vec::from_iter(all.iter().map(|_| Score::default()));
    for turn in 0..TURNS {
        for (index, score) in scores.iter_mut().enumerate() {
            let _rivals = stop_all_but(all, all[index].qemu)?;
            let taken = all[index].take_turn(task.clone(), turn, timing, score);
            taken.context(all[index].name)?;
        }
    }
    Ok(scores)
}

pub(super) fn stop_all_but(all: &[Contender], qemu: u32) -> Result<Vec<Stopped>> {
    let others = all.iter().filter(|it| it.qemu != qemu);
    others.map(|it| Stopped::new(it.qemu)).collect()
}

/// An appliance's QEMU, which goes on when this is dropped.
pub(super) struct Stopped(Pid);

impl Stopped {
    pub(super) fn new(qemu: u32) -> Result<Self> {
        let process = Pid::from_raw(qemu.try_into()?).context("QEMU has no process id")?;
        thread::sleep(SETTLE);
        kill_process(process, Signal::STOP).context("cannot stop an appliance")?;
        Ok(Self(process))
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // If it has died, its lab says so.
        let _ = kill_process(self.0, Signal::CONT);
    }
}
