//! Keeps queues full of commands, checks what they read, and times them.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use initiator::{Carriage, Request};
use nvmf::wire::codes::nvm;
use rustc_hash::FxHashMap;

use super::contents::{Contents, PAGE, PAGES, Page};
use super::cpu::thread_time;
use super::figures::percentile;
use super::native::Link;

pub(super) const DEPTH: usize = 32;
pub(super) const LARGE_DEPTH: usize = 8;
const BLOCK: usize = 512;
pub(super) const BLOCKS_PER_PAGE: usize = PAGE / BLOCK;
const LARGE_PAGES: usize = (128 << 10) / PAGE;
const MIXED_READS_PERCENT: u8 = 70;
const FORCE_UNIT_ACCESS: u32 = 1 << 30;
/// A doorbell follows this much at the latest, so that the target works while the host does.
const BATCH_PAGES: usize = 8;
/// How long a target may leave every command unanswered.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const SEED: u64 = 0x706f_6c6c_7578;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    /// A write with Force Unit Access.
    DurableWrite,
    /// A read under a key of its own, which the response invalidates, as Linux's host sends it.
    KeyedRead,
    /// Reads of the first half of the area, so that they know what to find, and writes to the other.
    Mixed,
}

impl Access {
    fn writes(self) -> bool {
        matches!(self, Self::Write | Self::DurableWrite)
    }
}

#[derive(Clone)]
pub(super) struct Workload {
    access: Access,
    /// The size of each command.
    pages: usize,
    is_random: bool,
    depth: usize,
    area: Range<usize>,
}

impl Workload {
    /// 4 KiB at a time, at random.
    pub(super) fn small(access: Access, depth: usize) -> Self {
        Self {
            access,
            pages: 1,
            is_random: true,
            depth,
            area: 0..PAGES,
        }
    }

    /// 128 KiB at a time, in order.
    pub(super) fn large(access: Access, depth: usize) -> Self {
        Self {
            pages: LARGE_PAGES,
            is_random: false,
            ..Self::small(access, depth)
        }
    }

    /// 1 MiB at a time, in order.
    pub(super) fn huge(access: Access) -> Self {
        Self {
            pages: (1 << 20) / PAGE,
            ..Self::large(access, 4)
        }
    }

    pub(super) fn within(self, area: Range<usize>) -> Self {
        Self { area, ..self }
    }

    /// At how many pages a command can start.
    fn starts(&self) -> usize {
        self.area.len() - self.pages + 1
    }
}

/// One workload on one queue.
pub(super) struct Stream<'a> {
    link: &'a mut Link,
    workload: Workload,
    random: fastrand::Rng,
    /// Where its next command in order starts, in pages from the start of its area.
    position: usize,
    posted: usize,
    /// How many commands it may post in all.
    limit: usize,
    /// The first page of each, and what is done there.
    outstanding: FxHashMap<u16, (usize, Access)>,
    completed: usize,
    /// When the command was posted, at depth 1. Deeper queues are spared the clock.
    posted_at: Option<Instant>,
    latencies_us: Vec<f64>,
    /// The page on its way to or from a command's buffer.
    page: Box<Page>,
}

impl<'a> Stream<'a> {
    pub(super) fn new(link: &'a mut Link, workload: Workload) -> Self {
        Self {
            link,
            workload,
            random: fastrand::Rng::with_seed(SEED),
            position: 0,
            posted: 0,
            limit: usize::MAX,
            outstanding: FxHashMap::default(),
            completed: 0,
            posted_at: None,
            latencies_us: Vec::new(),
            page: Box::new([0; PAGE]),
        }
    }

    /// Has it pick other places than a stream with another `seed`.
    pub(super) fn seeded(mut self, seed: u64) -> Self {
        self.random.seed(SEED ^ seed);
        self.position = self.random.usize(..self.workload.starts());
        self
    }

    /// Takes a batch of replies and posts a batch of commands. Says whether there were any.
    fn turn(&mut self, contents: &mut Contents) -> Result<bool> {
        let mut worked = false;
        for _ in 0..BATCH_PAGES.div_ceil(self.workload.pages) {
            if !(self.take_reply(contents)? | self.post(contents)?) {
                break;
            }
            worked = true;
        }
        if worked {
            self.link.queue().ring();
        }
        Ok(worked)
    }

    /// A buffer still holds an earlier command's pages, so a read that moved nothing fails too.
    fn take_reply(&mut self, contents: &Contents) -> Result<bool> {
        let checked = self.link.queue().poll_in_place(|reply, buffer| {
            if let Some(posted) = self.posted_at {
                self.latencies_us.push(posted.elapsed().as_secs_f64() * 1e6);
            }
            let first = self.outstanding.remove(&reply.ok()?.id());
            let ((first, access), buffer) = first.zip(buffer).context("a reply to no command")?;
            self.completed += 1;
            if !access.writes() {
                for page in 0..self.workload.pages {
                    buffer.read(page * PAGE, &mut *self.page)?;
                    contents.check(first + page, &self.page)?;
                }
            }
            anyhow::Ok(())
        })?;
        Ok(checked.transpose()?.is_some())
    }

    fn post(&mut self, contents: &mut Contents) -> Result<bool> {
        if self.outstanding.len() == self.workload.depth || self.posted == self.limit {
            return Ok(false);
        }
        let (first, access) = self.next_command();
        let request = self.request(contents.namespace, first, access);
        self.posted_at = (self.workload.depth == 1).then(Instant::now);
        let id = self.link.queue().post_in_place(request, |buffer, start| {
            if access.writes() {
                for page in 0..self.workload.pages {
                    contents.rewrite(first + page, &mut self.page);
                    buffer.write(start + page * PAGE, &*self.page)?;
                }
            }
            Ok(())
        })?;
        self.outstanding.insert(id, (first, access));
        self.posted += 1;
        Ok(true)
    }

    fn next_command(&mut self) -> (usize, Access) {
        let (page, Range { start, end }) = (self.next_page(), self.workload.area.clone());
        let offset = (page - start) / 2;
        match self.workload.access {
            Access::Mixed if self.random.u8(..100) < MIXED_READS_PERCENT => {
                (start + offset, Access::Read)
            }
            Access::Mixed => (end - 1 - offset, Access::Write),
            access => (page, access),
        }
    }

    /// Each pass in order lies one page off the last. At one alignment in 32, a target's buffers
    /// and its RAM evict each other from QEMU's TLB, and which one that is depends on chance.
    fn next_page(&mut self) -> usize {
        let (workload, starts) = (&self.workload, self.workload.starts());
        let offset = if workload.is_random {
            self.random.usize(..starts)
        } else {
            let next = (self.position + workload.pages) % starts;
            std::mem::replace(&mut self.position, next)
        };
        workload.area.start + offset
    }

    fn request(&self, namespace: u32, page: usize, access: Access) -> Request {
        let (first, bytes) = ((page * BLOCKS_PER_PAGE) as u64, self.workload.pages * PAGE);
        let request = |opcode| {
            Request::on_blocks(opcode, namespace, first, (bytes / BLOCK) as u32).scratch(bytes)
        };
        let carriage = match access {
            Access::KeyedRead => Carriage::KeyedInvalidate,
            // As Linux's host chooses.
            _ if access.writes() && bytes <= self.link.in_capsule => Carriage::InCapsule,
            _ => Carriage::LastingKey,
        };
        let mut request = request(if access.writes() {
            nvm::WRITE
        } else {
            nvm::READ
        });
        if access == Access::DurableWrite {
            request = request.dword::<12>(FORCE_UNIT_ACCESS | ((bytes / BLOCK) as u32 - 1));
        }
        request.carried(carriage)
    }

    fn is_done(&self) -> bool {
        self.posted == self.limit && self.outstanding.is_empty()
    }
}

/// What the first of some streams achieved.
#[derive(Default)]
pub(super) struct Outcome {
    latencies_us: Vec<f64>,
    commands: usize,
    pages: usize,
    elapsed: Duration,
    /// The processor time that the initiator spent on waiting, as no other thread wanted it.
    spare: Duration,
}

impl Outcome {
    /// Adds another run of the same workload.
    pub(super) fn merge(&mut self, other: Self) {
        self.latencies_us.extend(other.latencies_us);
        self.commands += other.commands;
        self.pages = other.pages;
        self.elapsed += other.elapsed;
        self.spare += other.spare;
    }

    pub(super) fn iops(&self) -> f64 {
        self.commands as f64 / self.elapsed.as_secs_f64()
    }

    pub(super) fn mib_per_second(&self) -> f64 {
        self.iops() * (self.pages * PAGE) as f64 / f64::from(1 << 20)
    }

    pub(super) fn latency_us(&self, percent: usize) -> Result<f64> {
        percentile(&self.latencies_us, percent).context("no command was completed in time")
    }

    pub(super) fn spare_percent(&self) -> f64 {
        100.0 * self.spare.div_duration_f64(self.elapsed)
    }
}

/// Writes or checks a whole namespace.
pub(super) fn sweep(link: &mut Link, access: Access, contents: &mut Contents) -> Result<()> {
    let stream = Stream::new(link, Workload::large(access, LARGE_DEPTH));
    Load::new(vec![stream], contents).sweep()
}

/// Streams that run side by side on one namespace.
pub(super) struct Load<'a> {
    streams: Vec<Stream<'a>>,
    contents: &'a mut Contents,
}

impl<'a> Load<'a> {
    pub(super) fn new(streams: Vec<Stream<'a>>, contents: &'a mut Contents) -> Self {
        contents.next_edition();
        Self { streams, contents }
    }

    /// Runs for `time`, and leaves the queues full.
    pub(super) fn run(&mut self, time: Duration) -> Result<Outcome> {
        self.streams[0].latencies_us.clear();
        self.streams[0].completed = 0;
        let start = Instant::now();
        let spare = self.turn_until(|_, now| now - start >= time)?;
        let first = &mut self.streams[0];
        Ok(Outcome {
            elapsed: start.elapsed(),
            latencies_us: std::mem::take(&mut first.latencies_us),
            commands: first.completed,
            pages: first.workload.pages,
            spare,
        })
    }

    /// Waits for the commands that are outstanding.
    pub(super) fn finish(self) -> Result<()> {
        self.run_to(|stream| stream.posted)
    }

    /// Sends as many commands as cover each stream's area once.
    fn sweep(self) -> Result<()> {
        self.run_to(|stream| stream.workload.area.len() / stream.workload.pages)
    }

    fn run_to(mut self, limit: impl Fn(&Stream) -> usize) -> Result<()> {
        for stream in &mut self.streams {
            stream.limit = limit(stream);
        }
        self.turn_until(|streams, _| streams.iter().all(Stream::is_done))?;
        Ok(())
    }

    /// Gives the processor time that went into turns without work.
    fn turn_until(&mut self, is_over: impl Fn(&[Stream], Instant) -> bool) -> Result<Duration> {
        let mut spare = Duration::ZERO;
        while !is_over(&self.streams, Instant::now()) {
            if !self.turn()? {
                spare += self.await_reply()?;
            }
        }
        Ok(spare)
    }

    fn turn(&mut self) -> Result<bool> {
        let mut streams = self.streams.iter_mut();
        streams.try_fold(false, |worked, each| Ok(worked | each.turn(self.contents)?))
    }

    /// Gives the processor time that the wait took.
    fn await_reply(&mut self) -> Result<Duration> {
        let (start, used) = (Instant::now(), thread_time());
        while !(self.streams.iter_mut()).any(|stream| stream.link.queue().has_news()) {
            // The model's thread and QEMU's may need this core.
            thread::yield_now();
            let waited = start.elapsed();
            ensure!(waited < PATIENCE, "the target stopped answering");
            // This moves the host's clock, without which its TCP would never resend or probe.
            if waited > Duration::from_millis(1) {
                self.streams[0].link.queue().host().pause();
            }
        }
        Ok(thread_time() - used)
    }
}
