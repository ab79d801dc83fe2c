//! A drive as unhelpful as the specification allows: it finishes requests in any order, touches
//! their data only at the end, and keeps nothing across a power cut that it need not.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use dma::{Page, Span};
use drivers::{Action, Disk, Drive, DriveError, DriveQueue, Geometry, QueueFull, Request};
use fastrand::Rng;

use super::DISK_BYTES;

const DISKS: [u32; 3] = [1, 2, 3];

/// A disk's id and a block's number.
type Address = (u32, u64);

#[derive(Default)]
struct State {
    durable: HashMap<Address, Vec<u8>>,
    /// Each block with the number of requests that had finished before it was written.
    cache: BTreeMap<Address, (usize, Vec<u8>)>,
    finished: Vec<Request>,
    outstanding: usize,
    holds_new: bool,
    holds_old: bool,
    error: Option<DriveError>,
}

/// Clones are the same drive.
#[derive(Clone)]
pub struct SimulatedDrive {
    pub serial: &'static str,
    pub geometry: Geometry,
    most_queues: usize,
    depth: usize,
    state: Arc<Mutex<State>>,
    cache_losses: Arc<AtomicU32>,
}

impl SimulatedDrive {
    /// What a good NVMe drive offers.
    pub fn full() -> Self {
        let geometry = Geometry {
            blocks: DISK_BYTES >> 12,
            block_shift: 12,
            max_transfer_blocks: 32,
            max_zero_blocks: 100,
            max_discard_blocks: 1000,
            write_cache: true,
            force_unit_access: true,
            read_only: false,
            has_one_segment: false,
            shape: Default::default(),
        };
        Self {
            serial: "FULL",
            geometry,
            most_queues: usize::MAX,
            depth: 64,
            state: Arc::default(),
            cache_losses: Arc::default(),
        }
    }

    /// One shallow queue, small transfers, and nothing but read, write and flush.
    pub fn basic() -> Self {
        let geometry = Geometry {
            blocks: DISK_BYTES >> 9,
            block_shift: 9,
            max_transfer_blocks: 61,
            max_zero_blocks: 0,
            max_discard_blocks: 0,
            force_unit_access: false,
            ..Self::full().geometry
        };
        Self {
            serial: "BASIC",
            geometry,
            most_queues: 1,
            depth: 4,
            state: Arc::default(),
            cache_losses: Arc::default(),
        }
    }

    /// A state drive on which nothing has been saved.
    pub fn store() -> Self {
        let store = Self {
            serial: "STORE",
            most_queues: 1,
            ..Self::full()
        };
        let mut label = kernel::store::label([0; 16], 0);
        label.resize(1 << store.geometry.block_shift, 0);
        store.preload(1, 0, &label);
        store
    }

    pub fn attach(&self, polling_cores: usize) -> Drive<SimulatedQueue> {
        let queue = |seed| SimulatedQueue {
            drive: self.clone(),
            accepted: Vec::new(),
            rng: Rng::with_seed(seed),
        };
        Drive {
            serial: self.serial.into(),
            description: "simulated".into(),
            disks: DISKS
                .map(|id| Disk {
                    id,
                    geometry: self.geometry,
                })
                .into(),
            queues: (0..polling_cores.min(self.most_queues) as u64)
                .map(queue)
                .collect(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Holds every request from now on, until [`resume`](Self::resume).
    pub fn stall(&self) {
        let mut state = self.state();
        (state.holds_new, state.holds_old) = (true, true);
    }

    /// Lets later requests overtake those that are held.
    pub fn let_new_requests_pass(&self) {
        self.state().holds_new = false;
    }

    pub fn resume(&self) {
        let mut state = self.state();
        (state.holds_new, state.holds_old) = (false, false);
    }

    /// Fails every request with `error`, until it is `None` again.
    pub fn fail(&self, error: Option<DriveError>) {
        self.state().error = error;
    }

    pub fn outstanding(&self) -> usize {
        self.state().outstanding
    }

    /// Every request that has finished, in that order.
    pub fn history(&self) -> Vec<Request> {
        self.state().finished.clone()
    }

    /// Whether a power cut would now lose anything.
    pub fn is_dirty(&self) -> bool {
        !self.state().cache.is_empty()
    }

    /// Drops the requests under way, and each cached block but those that `survives` picks.
    pub fn cut_power(&self, mut survives: impl FnMut() -> bool) {
        let state = &mut *self.state();
        let cache = std::mem::take(&mut state.cache).into_iter();
        let kept = cache.filter(|_| survives());
        (state.durable).extend(kept.map(|(address, (_, bytes))| (address, bytes)));
        state.outstanding = 0;
    }

    pub(super) fn lose_cache(&self) {
        self.state().cache.clear();
    }

    /// Empties the cache of an idle drive, as a reset may.
    pub fn reset(&self) {
        self.lose_cache();
        self.cache_losses.fetch_add(1, Ordering::Relaxed);
    }

    pub fn preload(&self, disk: u32, block: u64, bytes: &[u8]) {
        self.state().store((disk, block), bytes, true);
    }

    /// What a power cut would leave in one block.
    pub fn durable_block(&self, disk: u32, block: u64) -> Option<Vec<u8>> {
        self.state().durable.get(&(disk, block)).cloned()
    }
}

/// Holds the appliance to the terms of [`DriveQueue`].
pub fn check_request(geometry: &Geometry, request: &Request, data: Span<'_>) {
    let (most_blocks, moves_data) = match request.action {
        Action::Read | Action::Write => (geometry.max_transfer_blocks, true),
        Action::WriteZeroes { .. } => (geometry.max_zero_blocks, false),
        Action::Discard => (geometry.max_discard_blocks, false),
        Action::Flush => (0, false),
    };
    let blocks = request.extent.blocks;
    let bytes = usize::from(moves_data) * ((blocks as usize) << geometry.block_shift);
    let allowed = DISKS.contains(&request.disk)
        && blocks <= most_blocks
        && (blocks == 0) == (request.action == Action::Flush)
        && request.extent.start + u64::from(blocks) <= geometry.blocks
        && (geometry.force_unit_access || !request.force_unit_access)
        && data.len() == bytes
        && (!geometry.has_one_segment || data.pages().len() <= 1)
        && data.offset().is_multiple_of(4);
    assert!(
        allowed,
        "a drive cannot take {request:?} with {} bytes",
        data.len()
    );
}

/// A request that has not finished.
struct Accepted {
    request: Request,
    held: bool,
    /// How many requests had finished when it came. A flush covers only those.
    after: usize,
    pages: Vec<Page>,
    offset: usize,
    /// What the data was when it came. Nobody else may touch it meanwhile.
    bytes: Vec<u8>,
}

impl Accepted {
    #[expect(unsafe_code, reason = "stands in for a drive's DMA")]
    fn data(&self) -> Span<'_> {
        // SAFETY: the caller of `submit` keeps the pages until the request has been reported.
        unsafe { Span::new(&self.pages) }.slice(self.offset, self.bytes.len())
    }
}

fn contents(data: Span<'_>) -> Vec<u8> {
    let mut bytes = vec![0; data.len()];
    data.read(0, &mut bytes);
    bytes
}

impl State {
    fn execute(&mut self, accepted: &Accepted, block_size: usize) {
        let Request {
            disk,
            action,
            extent,
            force_unit_access,
            ..
        } = accepted.request;
        let addresses = (extent.start..)
            .take(extent.blocks as usize)
            .map(|block| (disk, block));
        for (address, offset) in addresses.zip((0..).step_by(block_size)) {
            match action {
                Action::Read => {
                    let cached = self.cache.get(&address).map(|(_, bytes)| bytes);
                    let stored = cached.or(self.durable.get(&address));
                    let bytes = stored.map_or(&[0; 4096][..block_size], |bytes| bytes);
                    #[expect(unsafe_code, reason = "stands in for a drive's DMA")]
                    // SAFETY: the drive has the pages until it has reported the request.
                    unsafe {
                        accepted.data().write(offset, bytes)
                    };
                }
                Action::Write => self.store(
                    address,
                    &accepted.bytes[offset..][..block_size],
                    force_unit_access,
                ),
                Action::WriteZeroes { .. } => {
                    self.store(address, &vec![0; block_size], force_unit_access)
                }
                // A discard is only a hint, so the blocks keep what they hold.
                Action::Discard | Action::Flush => {}
            }
        }
        if action == Action::Flush {
            let covered = self.cache.extract_if(.., |address, (age, _)| {
                address.0 == disk && *age < accepted.after
            });
            self.durable
                .extend(covered.map(|(address, (_, bytes))| (address, bytes)));
        }
    }

    fn store(&mut self, address: Address, bytes: &[u8], durably: bool) {
        if durably {
            self.cache.remove(&address);
            self.durable.insert(address, bytes.into());
        } else {
            self.cache
                .insert(address, (self.finished.len(), bytes.into()));
        }
    }
}

pub struct SimulatedQueue {
    drive: SimulatedDrive,
    accepted: Vec<Accepted>,
    rng: Rng,
}

#[expect(unsafe_code, reason = "the trait's method is unsafe")]
// SAFETY: it forgets a request's pages when it reports it.
unsafe impl DriveQueue for SimulatedQueue {
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        check_request(&self.drive.geometry, request, data);
        if self.accepted.len() == self.drive.depth {
            return Err(QueueFull);
        }
        let mut state = self.drive.state();
        state.outstanding += 1;
        self.accepted.push(Accepted {
            request: *request,
            held: state.holds_new,
            after: state.finished.len(),
            pages: data.pages().into(),
            offset: data.offset(),
            bytes: contents(data),
        });
        Ok(())
    }

    fn cache_losses(&self) -> Arc<AtomicU32> {
        self.drive.cache_losses.clone()
    }

    fn poll(&mut self, _: Duration, mut finished: impl FnMut(u64, Result<(), DriveError>)) {
        let state = &mut *self.drive.state();
        let (holds_old, rng) = (state.holds_old, &mut self.rng);
        for accepted in self
            .accepted
            .extract_if(.., |it| !(it.held && holds_old) && rng.bool())
        {
            let untouched = contents(accepted.data()) == accepted.bytes;
            assert!(
                untouched,
                "a buffer changed while a drive held it for {:?}",
                accepted.request
            );
            if state.error.is_none() {
                state.execute(&accepted, 1 << self.drive.geometry.block_shift);
            }
            state.outstanding -= 1;
            state.finished.push(accepted.request);
            finished(accepted.request.tag, state.error.map_or(Ok(()), Err));
        }
    }
}
