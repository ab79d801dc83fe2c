//! Keeps queues full of commands, checks what they read, and times them.

use std::collections::HashMap;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use initiator::{Carriage, Request};

use super::contents::{Contents, PAGE, PAGES};
use super::figures::percentile;
use super::native::Link;

const BLOCK: usize = 512;
const BLOCKS_PER_PAGE: usize = PAGE / BLOCK;
const LARGE_PAGES: usize = (128 << 10) / PAGE;
/// A doorbell follows this much at the latest, so that the target works while the host does.
const BATCH_PAGES: usize = 8;
/// How long a target may leave every command unanswered.
const PATIENCE: Duration = Duration::from_secs(10);
const SEED: u64 = 0x706f_6c6c_7578;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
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

    pub(super) fn within(self, area: Range<usize>) -> Self {
        Self { area, ..self }
    }
}

/// One workload on one queue.
pub(super) struct Stream<'a> {
    link: &'a mut Link,
    workload: Workload,
    random: fastrand::Rng,
    posted: usize,
    /// How many commands it may post in all.
    limit: usize,
    /// The first page of each, and when it was posted.
    outstanding: HashMap<u16, (usize, Instant)>,
    latencies_us: Vec<f64>,
}

impl<'a> Stream<'a> {
    pub(super) fn new(link: &'a mut Link, workload: Workload) -> Self {
        Self {
            link,
            workload,
            random: fastrand::Rng::with_seed(SEED),
            posted: 0,
            limit: usize::MAX,
            outstanding: HashMap::new(),
            latencies_us: Vec::new(),
        }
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

    fn take_reply(&mut self, contents: &Contents) -> Result<bool> {
        let Some(reply) = self.link.queue().poll()? else {
            return Ok(false);
        };
        let command = self.outstanding.remove(&reply.id());
        let (page, posted) = command.context("a reply to no command")?;
        self.latencies_us.push(posted.elapsed().as_secs_f64() * 1e6);
        contents.check(page, &reply.ok()?.data)?;
        Ok(true)
    }

    fn post(&mut self, contents: &mut Contents) -> Result<bool> {
        if self.outstanding.len() == self.workload.depth || self.posted == self.limit {
            return Ok(false);
        }
        let page = self.next_page();
        let request = self.request(page, contents);
        let now = Instant::now();
        let id = self.link.queue().post(request)?;
        self.outstanding.insert(id, (page, now));
        self.posted += 1;
        Ok(true)
    }

    fn next_page(&mut self) -> usize {
        let Workload { pages, area, .. } = &self.workload;
        let places = area.len() / pages;
        let place = if self.workload.is_random {
            self.random.usize(..places)
        } else {
            self.posted % places
        };
        area.start + place * pages
    }

    fn request(&self, page: usize, contents: &mut Contents) -> Request {
        let (namespace, pages) = (contents.namespace, self.workload.pages);
        let first = (page * BLOCKS_PER_PAGE) as u64;
        if self.workload.access == Access::Read {
            return Request::read(namespace, first, (pages * BLOCKS_PER_PAGE) as u32, BLOCK);
        }
        let data = contents.rewrite(page..page + pages);
        let write = Request::write(namespace, first, &data, BLOCK);
        // As Linux's host chooses.
        if data.len() <= self.link.in_capsule {
            write.carried(Carriage::InCapsule)
        } else {
            write
        }
    }

    fn is_done(&self) -> bool {
        self.posted == self.limit && self.outstanding.is_empty()
    }
}

/// What the first of some streams achieved.
pub(super) struct Outcome {
    latencies_us: Vec<f64>,
    pages: usize,
    elapsed: Duration,
    /// The time in which the initiator had nothing to do but wait for the target.
    waited: Duration,
}

impl Outcome {
    pub(super) fn iops(&self) -> f64 {
        self.latencies_us.len() as f64 / self.elapsed.as_secs_f64()
    }

    pub(super) fn mib_per_second(&self) -> f64 {
        self.iops() * (self.pages * PAGE) as f64 / f64::from(1 << 20)
    }

    pub(super) fn latency_us(&self, percent: usize) -> Result<f64> {
        percentile(&self.latencies_us, percent).context("no command was completed in time")
    }

    pub(super) fn initiator_busy_percent(&self) -> f64 {
        100.0 * (1.0 - self.waited.div_duration_f64(self.elapsed))
    }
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
        let start = Instant::now();
        let waited = self.turn_until(|_, now| now - start >= time)?;
        let first = &mut self.streams[0];
        Ok(Outcome {
            elapsed: start.elapsed(),
            latencies_us: std::mem::take(&mut first.latencies_us),
            pages: first.workload.pages,
            waited,
        })
    }

    /// Waits for the commands that are outstanding.
    pub(super) fn finish(self) -> Result<()> {
        self.run_to(|stream| stream.posted)
    }

    /// Sends as many commands as cover each stream's area once.
    pub(super) fn sweep(self) -> Result<()> {
        self.run_to(|stream| stream.workload.area.len() / stream.workload.pages)
    }

    fn run_to(mut self, limit: impl Fn(&Stream) -> usize) -> Result<()> {
        for stream in &mut self.streams {
            stream.limit = limit(stream);
        }
        self.turn_until(|streams, _| streams.iter().all(Stream::is_done))?;
        Ok(())
    }

    /// Gives the time that went into turns without work.
    fn turn_until(&mut self, is_over: impl Fn(&[Stream], Instant) -> bool) -> Result<Duration> {
        let mut waited = Duration::ZERO;
        let mut now = Instant::now();
        let mut last_work = now;
        while !is_over(&self.streams, now) {
            let mut worked = false;
            for stream in &mut self.streams {
                worked |= stream.turn(self.contents)?;
            }
            if !worked {
                // The model's thread and QEMU's may need this core.
                thread::yield_now();
            }
            let began = std::mem::replace(&mut now, Instant::now());
            if worked {
                last_work = now;
            } else {
                waited += now - began;
                ensure!(now - last_work < PATIENCE, "the target stopped answering");
            }
        }
        Ok(waited)
    }
}
