//! A drive with a volatile cache, whose requests take effect and end at times of their own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use erdma::{Machine, PAGE_SIZE};
use erdma_model::Function;
use fastrand::Rng;
use kernel::drive::{self, Action, DriveError, DriveQueue, Geometry, QueueFull, Request};
use kernel::{Page, Span};

use crate::content::Content;
use crate::scene::tell;

pub const DISKS: [u32; 2] = [1, 2];
pub const DISK_BLOCKS: u64 = 256;

/// A way for a drive to break its side of the bargain, which the checker must notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    IgnoresFlush,
    IgnoresForceUnitAccess,
    TearsAtPowerCut,
    ReportsAHeldWriteAsFailed,
    SkipsTheLastBlockOfARead,
    KeepsAFrame,
    ForgetsAHeldRequest,
    FailsUnprovoked,
}

/// What happens to the next `requests`, if they come before `until`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spell {
    pub requests: usize,
    pub until: Duration,
    /// Whether they are held until then.
    pub holds: bool,
    pub error: Option<DriveError>,
}

#[derive(Clone, Copy)]
struct Version {
    number: u32,
    content: Content,
}

#[derive(Clone, Copy)]
struct Cell {
    current: Version,
    durable: Version,
}

/// A disk's id and a block's number.
pub type Address = (u32, u64);

struct Job {
    /// `None` if nobody is to hear of its end.
    queue: Option<usize>,
    request: Request,
    pages: Vec<Page>,
    offset: usize,
    /// For a write, what its buffer held when it came.
    contents: Vec<Content>,
    /// For a flush, what was in the cache when it came.
    covered: Vec<(usize, Version)>,
    error: Option<DriveError>,
    acts_at: Option<Duration>,
    ends_at: Duration,
}

pub struct State {
    pub serial: &'static str,
    pub geometry: Geometry,
    pub spell: Spell,
    /// Whether it has been told to fail any request.
    pub may_fail: bool,
    pub changed: Vec<Address>,
    pub reordered: u64,
    most_queues: usize,
    depth: usize,
    defect: Option<Defect>,
    memory: Function,
    cells: Vec<Cell>,
    versions: u32,
    jobs: Vec<Job>,
    now: Duration,
    rng: Rng,
}

/// Clones are the same drive.
#[derive(Clone)]
pub struct Drive(Arc<Mutex<State>>);

impl Drive {
    /// A drive of any shape that `rng` likes, which reaches the frames of `memory`.
    pub fn new(
        serial: &'static str,
        memory: &Function,
        defect: Option<Defect>,
        rng: &mut Rng,
    ) -> Self {
        let geometry = Geometry {
            blocks: DISK_BLOCKS,
            block_shift: [9, 9, 12][rng.usize(..3)],
            max_transfer_blocks: [3, 8, 256][rng.usize(..3)],
            max_zero_blocks: [0, 5, 256][rng.usize(..3)],
            max_discard_blocks: [0, 5, 256][rng.usize(..3)],
            write_cache: rng.u8(..8) != 0,
            force_unit_access: rng.bool(),
            read_only: false,
        };
        let blank = Version {
            number: 0,
            content: Content::ZEROES,
        };
        let blank = Cell {
            current: blank,
            durable: blank,
        };
        Self(Arc::new(Mutex::new(State {
            serial,
            geometry,
            spell: Spell::default(),
            may_fail: false,
            changed: Vec::new(),
            reordered: 0,
            most_queues: [1, 2, 8][rng.usize(..3)],
            depth: [2, 8, 64][rng.usize(..3)],
            defect,
            memory: memory.clone(),
            cells: vec![blank; DISKS.len() * DISK_BLOCKS as usize],
            versions: 0,
            jobs: Vec::new(),
            now: Duration::ZERO,
            rng: rng.fork(),
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn attach(&self, polling_cores: usize) -> drive::Drive<Queue> {
        let state = self.state();
        let geometry = state.geometry;
        let queue = |number| Queue {
            drive: self.clone(),
            number,
        };
        drive::Drive {
            serial: state.serial.into(),
            description: "simulated".into(),
            disks: DISKS.map(|id| drive::Disk { id, geometry }).into(),
            queues: (0..polling_cores.min(state.most_queues))
                .map(queue)
                .collect(),
        }
    }
}

/// One disk of a drive, as the checker sees it.
pub struct Disk {
    pub drive: Drive,
    pub id: u32,
}

impl Disk {
    pub fn current(&self, block: u64) -> Content {
        self.drive.state().cells[index((self.id, block))]
            .current
            .content
    }

    pub fn durable(&self, block: u64) -> Content {
        self.drive.state().cells[index((self.id, block))]
            .durable
            .content
    }
}

fn index((disk, block): Address) -> usize {
    (u64::from(disk - 1) * DISK_BLOCKS + block) as usize
}

impl State {
    /// Carries out the requests whose time has come. Returns whether there were any.
    pub fn advance(&mut self, now: Duration) -> bool {
        self.now = now;
        let mut jobs = std::mem::take(&mut self.jobs);
        let mut acted = false;
        for job in &mut jobs {
            if job.acts_at.take_if(|at| *at <= now).is_some() {
                self.act(job);
                acted = true;
            }
        }
        jobs.retain(|job| job.queue.is_some() || job.acts_at.is_some());
        self.jobs = jobs;
        acted
    }

    /// When a request next takes effect or ends.
    pub fn next_event(&self) -> Option<Duration> {
        let events = self.jobs.iter().map(|it| it.acts_at.unwrap_or(it.ends_at));
        events.min()
    }

    /// Any of the blocks on their way to the medium may have got there.
    pub fn cut_power(&mut self) {
        for mut job in std::mem::take(&mut self.jobs) {
            if job.acts_at.is_some() {
                job.error = Some(DriveError::Failed);
                self.act(&job);
            }
        }
        for cell in &mut self.cells {
            if let (Content::Whole(new), Content::Whole(old), Some(Defect::TearsAtPowerCut)) =
                (cell.current.content, cell.durable.content, self.defect)
                && new != old
            {
                cell.current.content = Content::Mixed(new, old);
            }
            if self.rng.bool() {
                cell.durable = cell.current;
            }
            cell.current = cell.durable;
        }
        self.changed.clear();
    }

    /// A request that fails takes effect on some of its blocks.
    fn act(&mut self, job: &Job) {
        let Request {
            disk,
            action,
            extent,
            ..
        } = job.request;
        tell!(
            self.now,
            "{} does {:?}: {:?}",
            self.serial,
            job.request,
            job.error
        );
        let size = 1 << self.geometry.block_shift;
        let mut bytes = [0; PAGE_SIZE];
        let bytes = &mut bytes[..size];
        let is_held = |page: &Page| self.memory.locate(page.bus, PAGE_SIZE).is_some();
        assert!(job.pages.iter().all(is_held), "a drive's buffer was freed");
        #[expect(unsafe_code, reason = "stands in for a drive's DMA")]
        // SAFETY: the frames are allocated, and the arena outlives the drive.
        let data = unsafe { Span::new(&job.pages) };
        for nth in 0..extent.blocks as usize {
            let (address, offset) = ((disk, extent.start + nth as u64), job.offset + nth * size);
            let is_last = nth + 1 == extent.blocks as usize;
            match action {
                _ if job.error.is_some() && self.rng.bool() => {}
                Action::Read if is_last && self.has(Defect::SkipsTheLastBlockOfARead) => {}
                Action::Read => {
                    self.cells[index(address)].current.content.fill(bytes);
                    data.write(offset, bytes);
                }
                Action::Write => {
                    if !job.pages.is_empty() {
                        data.read(offset, bytes);
                        let is_same = Content::of(bytes) == job.contents[nth];
                        assert!(is_same, "a buffer changed while a drive held it");
                    }
                    self.store(address, job.contents[nth], &job.request);
                }
                Action::Discard if self.rng.bool() => {}
                _ => self.store(address, Content::ZEROES, &job.request),
            }
        }
        for &(cell, version) in &job.covered {
            let durable = &mut self.cells[cell].durable;
            if version.number > durable.number && (job.error.is_none() || self.rng.bool()) {
                *durable = version;
            }
        }
    }

    fn store(&mut self, address: Address, content: Content, request: &Request) {
        let forced = request.force_unit_access && !self.has(Defect::IgnoresForceUnitAccess);
        self.versions += 1;
        let number = self.versions;
        let cell = &mut self.cells[index(address)];
        cell.current = Version { number, content };
        if forced || !self.geometry.write_cache {
            cell.durable = cell.current;
        }
        self.changed.push(address);
    }

    fn has(&self, defect: Defect) -> bool {
        self.defect == Some(defect)
    }

    fn accept(&mut self, queue: usize, request: &Request, data: Span<'_>) {
        let mut delay = || Duration::from_micros(self.rng.u64(..60) >> self.rng.u32(..4));
        let (acts_at, lingers) = (self.now + delay(), delay());
        let mut job = Job {
            queue: Some(queue),
            request: *request,
            pages: data.pages().into(),
            offset: data.offset(),
            contents: self.contents(request, data),
            covered: self.covered_by(request),
            error: None,
            acts_at: Some(acts_at),
            ends_at: acts_at + lingers,
        };
        if self.spell.requests > 0 && self.now < self.spell.until {
            self.spell.requests -= 1;
            job.error = self.spell.error;
            if self.spell.holds {
                // The effect comes at either end of the wait.
                job.ends_at = self.spell.until + (job.ends_at - self.now);
                job.acts_at = Some([acts_at, job.ends_at, job.ends_at][self.rng.usize(..3)]);
            }
        }
        self.misbehave(&mut job);
        self.jobs.push(job);
    }

    fn contents(&self, request: &Request, data: Span<'_>) -> Vec<Content> {
        let size = 1 << self.geometry.block_shift;
        let written = data.len() * usize::from(request.action == Action::Write);
        let mut bytes = [0; PAGE_SIZE];
        let content = |offset| {
            data.read(offset, &mut bytes[..size]);
            Content::of(&bytes[..size])
        };
        (0..written).step_by(size).map(content).collect()
    }

    fn covered_by(&self, request: &Request) -> Vec<(usize, Version)> {
        if request.action != Action::Flush || self.has(Defect::IgnoresFlush) {
            return Vec::new();
        }
        let cells = (index((request.disk, 0))..).take(DISK_BLOCKS as usize);
        let versions = cells.map(|cell| (cell, self.cells[cell].current));
        Vec::from_iter(versions.filter(|(cell, it)| it.number > self.cells[*cell].durable.number))
    }

    fn misbehave(&mut self, job: &mut Job) {
        let is_held = job.ends_at > self.now + Duration::from_millis(1);
        match self.defect {
            Some(Defect::ReportsAHeldWriteAsFailed) if is_held && !job.contents.is_empty() => {
                self.may_fail = true;
                self.jobs.push(Job {
                    queue: None,
                    pages: Vec::new(),
                    contents: job.contents.clone(),
                    covered: Vec::new(),
                    ..*job
                });
                (job.error, job.acts_at, job.ends_at) = (Some(DriveError::Failed), None, self.now);
            }
            Some(Defect::KeepsAFrame) if self.memory.allocate(1).is_some() => self.defect = None,
            Some(Defect::ForgetsAHeldRequest) if is_held => (job.queue, job.acts_at) = (None, None),
            Some(Defect::FailsUnprovoked) => job.error = Some(DriveError::Medium),
            _ => {}
        }
    }
}

pub struct Queue {
    drive: Drive,
    number: usize,
}

#[expect(unsafe_code, reason = "the trait's method is unsafe")]
impl DriveQueue for Queue {
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        let mut state = self.drive.state();
        crate::harness::check_request(&state.geometry, request, data);
        let ours = state.jobs.iter().filter(|it| it.queue == Some(self.number));
        if ours.count() == state.depth {
            return Err(QueueFull);
        }
        state.accept(self.number, request, data);
        Ok(())
    }

    fn poll(&mut self, now: Duration, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        let State {
            jobs, reordered, ..
        } = &mut *self.drive.state();
        let mut overtakes = false;
        jobs.retain(|job| {
            if job.queue != Some(self.number) {
                return true;
            }
            let stays = job.acts_at.is_some() || now < job.ends_at;
            overtakes |= stays;
            if !stays {
                *reordered += u64::from(overtakes);
                finished(job.request.tag, job.error.map_or(Ok(()), Err));
            }
            stays
        });
    }
}
