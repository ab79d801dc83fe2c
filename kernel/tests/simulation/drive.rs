//! A drive with a volatile cache, whose requests take effect and end at times of their own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dma::{Page, Span};
use drivers::{self as drive, Action, DriveError, Geometry, QueueFull, Request};
use erdma::{Machine, PAGE_SIZE};
use erdma_model::Function;
use fastrand::Rng;

use crate::content::Content;
use crate::mishaps::Mishaps;
use crate::nvme::Front;
use crate::queue::Queue;
use crate::scene::tell;

pub const DISKS: [u32; 2] = [1, 2];
pub const DISK_BLOCKS: u64 = 256;
/// A drive that holds a request for no longer gives its driver no cause to reset it.
pub const LONGEST_HOLD: Duration = Duration::from_secs(6);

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
    ScribblesOnAWritesBuffer,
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

/// A block has got new contents.
pub struct Change {
    pub address: Address,
    pub before: Content,
    pub after: Content,
    /// The drive is being reset. No host can read it before it has settled.
    pub is_reset: bool,
}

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
    pub mishaps: Mishaps,
    pub changed: Vec<Change>,
    pub reordered: u64,
    pub resets: u64,
    /// While the appliance is on, if this is an NVMe drive.
    pub front: Option<Front>,
    /// By disk. A reset empties the cache of the others, for which the appliance has vouched.
    pub keeps_cache: [bool; DISKS.len()],
    is_nvme: bool,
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
            has_one_segment: false,
            shape: Default::default(),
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
            mishaps: Mishaps::default(),
            changed: Vec::new(),
            reordered: 0,
            resets: 0,
            front: None,
            keeps_cache: Default::default(),
            // A driver's time-out would hide some of the defects.
            is_nvme: rng.bool() && defect.is_none(),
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
        let state = &mut *self.state();
        let (geometry, queues) = (state.geometry, polling_cores.min(state.most_queues));
        state.mishaps.boot();
        if state.is_nvme {
            let shape = (queues, state.depth);
            let (front, drive) = Front::bring_up(state.serial, &geometry, shape, &state.memory);
            state.front = Some(front);
            let queues = drive.queues.into_iter();
            return drive::Drive {
                serial: drive.serial,
                description: drive.description,
                disks: drive.disks,
                queues: queues.map(|it| Queue::Nvme(Box::new(it))).collect(),
            };
        }
        let queue = |number| Queue::Direct(self.clone(), number);
        drive::Drive {
            serial: state.serial.into(),
            description: "simulated".into(),
            disks: DISKS.map(|id| drive::Disk { id, geometry }).into(),
            queues: (0..queues).map(queue).collect(),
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
        if let Some(front) = &self.front {
            let is_overdue = |job: &Job| job.ends_at > now + 2 * LONGEST_HOLD;
            let ails = front.is_fatal() || self.jobs.iter().any(is_overdue);
            self.mishaps.follow_driver(now, front.serves(), ails);
        }
        let mut acted = self.follow_driver();
        let mut jobs = std::mem::take(&mut self.jobs);
        for job in &mut jobs {
            if job.acts_at.take_if(|at| *at <= now).is_some() {
                self.act(job);
                acted = true;
            }
        }
        jobs.retain(|job| job.queue.is_some() || job.acts_at.is_some());
        self.jobs = jobs;
        if let Some(front) = self.front.take_if(|it| !it.is_fatal()) {
            for queue in 1..=self.most_queues {
                self.end_jobs(queue, |tag, result| {
                    front.complete(queue, tag, result);
                    acted = true;
                });
            }
            self.front = Some(front);
        }
        acted
    }

    /// Does what an NVMe driver has ordered since the last call. Returns whether there was any.
    fn follow_driver(&mut self) -> bool {
        let Some(mut front) = self.front.take() else {
            return false;
        };
        let mut acted = front.was_reset();
        if acted || front.is_cut_off() {
            // A write whose data has been fetched may still land.
            self.jobs.retain(|job| job.request.action != Action::Read);
            (self.jobs.iter_mut()).for_each(|job| (job.queue, job.pages) = (None, Vec::new()));
        }
        if acted {
            self.reset();
        }
        front.heal(self.now);
        while let Some(fetched) = front.fetch() {
            let blocks = fetched.request.extent.blocks as usize;
            let bytes =
                (usize::from(!fetched.pages.is_empty()) * blocks) << self.geometry.block_shift;
            #[expect(unsafe_code, reason = "stands in for a drive's DMA")]
            // SAFETY: `fetch` found the frames allocated.
            let data = unsafe { Span::new(&fetched.pages) }.slice(fetched.offset, bytes);
            self.accept(fetched.queue, &fetched.request, data);
            acted = true;
        }
        self.front = Some(front);
        acted
    }

    fn reset(&mut self) {
        tell!(self.now, "{} is reset", self.serial);
        self.resets += 1;
        self.spell = Spell::default();
        self.abort_jobs();
        for (disk, keeps_cache) in DISKS.into_iter().zip(self.keeps_cache) {
            for block in (0..DISK_BLOCKS).filter(|_| !keeps_cache) {
                let cell = &mut self.cells[index((disk, block))];
                if cell.current.number != cell.durable.number {
                    self.changed.push(Change {
                        address: (disk, block),
                        before: cell.current.content,
                        after: cell.durable.content,
                        is_reset: true,
                    });
                    cell.current = cell.durable;
                }
            }
        }
    }

    /// Any of the blocks on their way to the medium may have got there.
    fn abort_jobs(&mut self) {
        for mut job in std::mem::take(&mut self.jobs) {
            if job.acts_at.is_some() {
                job.error = Some(DriveError::Failed);
                self.act(&job);
            }
        }
    }

    /// Whether a driver is timing it, and so must be polled often.
    pub fn is_timed(&self) -> bool {
        let is_late = |front: &Front| !self.jobs.is_empty() || !front.serves();
        self.front.as_ref().is_some_and(is_late)
    }

    pub fn submit(
        &mut self,
        queue: usize,
        request: &Request,
        data: Span<'_>,
    ) -> Result<(), QueueFull> {
        crate::harness::check_request(&self.geometry, request, data);
        let ours = self.jobs.iter().filter(|it| it.queue == Some(queue));
        if ours.count() == self.depth {
            return Err(QueueFull);
        }
        self.accept(queue, request, data);
        Ok(())
    }

    /// Reports the requests of `queue` whose end has come.
    pub fn end_jobs(
        &mut self,
        queue: usize,
        mut finished: impl FnMut(u64, Result<(), DriveError>),
    ) {
        let (mut overtakes, is_provoked) = (false, !self.has(Defect::FailsUnprovoked));
        self.jobs.retain(|job| {
            if job.queue != Some(queue) {
                return true;
            }
            let stays = job.acts_at.is_some() || self.now < job.ends_at;
            overtakes |= stays;
            if !stays {
                self.reordered += u64::from(overtakes);
                if let Some(error) = job.error.filter(|_| is_provoked) {
                    self.mishaps.record(self.now, job.request, error);
                }
                finished(job.request.tag, job.error.map_or(Ok(()), Err));
            }
            stays
        });
    }

    /// When a request next takes effect or ends.
    pub fn next_event(&self) -> Option<Duration> {
        let events = self.jobs.iter().map(|it| it.acts_at.unwrap_or(it.ends_at));
        events.min()
    }

    pub fn cut_power(&mut self) {
        self.follow_driver();
        self.abort_jobs();
        if let Some(front) = self.front.take() {
            // So that the driver's destructor can give its frames back.
            front.heal(Duration::MAX);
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
                    // SAFETY: this stands in for the drive, which has the pages.
                    #[expect(unsafe_code, reason = "stands in for a drive's DMA")]
                    unsafe {
                        data.write(offset, bytes)
                    };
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
        self.changed.push(Change {
            address,
            before: cell.current.content,
            after: content,
            is_reset: self.mishaps.is_out(),
        });
        cell.current = Version { number, content };
        if forced || !self.geometry.write_cache {
            cell.durable = cell.current;
        }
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
        self.misbehave(&mut job, data);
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

    fn misbehave(&mut self, job: &mut Job, data: Span<'_>) {
        let is_held = job.ends_at > self.now + Duration::from_millis(1);
        match self.defect {
            Some(Defect::ReportsAHeldWriteAsFailed) if is_held && !job.contents.is_empty() => {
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
            Some(Defect::ScribblesOnAWritesBuffer) if !job.contents.is_empty() => {
                // SAFETY: this stands in for the drive, which has the pages.
                #[expect(unsafe_code, reason = "stands in for a drive's DMA")]
                unsafe {
                    data.write(0, &[0xff; 8])
                };
            }
            Some(Defect::FailsUnprovoked) => job.error = Some(DriveError::Medium),
            _ => {}
        }
    }
}
