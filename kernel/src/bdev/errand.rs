//! Runs the `async` readers and writers of labels, one I/O at a time.
//!
//! An [`Errand`] only asks for each I/O. Whoever steps it has a poll group do that.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::fmt;
use core::future::poll_fn;
use core::ops::Range;
use core::pin::Pin;
use core::sync::atomic::{AtomicU32, Ordering::Acquire};
use core::task::Poll;
use core::time::Duration;

use dma::{Platform, Purpose};
use drivers::{Action, DriveQueue, Extent, Geometry, Io};

use super::{BlockDevice, Devices, Disk, Submission, Submitted};

/// How long a read may take. Its disk is then given up, so that a dead drive costs this once.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long all the reads of one disk may take.
const PATIENCE_WITH_DISK: Duration = Duration::from_secs(30);
/// The most bytes that one Write Zeroes covers, and one write in its place. Hosts' commands pass
/// between two of them.
const ZEROES_AT_ONCE: u64 = 32 << 20;
const WRITTEN_ZEROES_AT_ONCE: u64 = 256 << 10;

/// An I/O outside every namespace.
pub(crate) struct LabelIo {
    pub disk: Disk,
    action: Action,
    extent: Extent,
    /// What a write starts with. The rest of it is zeroes.
    data: Vec<u8>,
}

impl LabelIo {
    /// Returns whether the drive has taken it. It goes ahead of the requests that wait there.
    pub fn start<P: Platform>(&self, tag: u32, devices: &mut Devices<P, impl DriveQueue>) -> bool {
        let mut buffer = None;
        if self.action == Action::Write {
            let length = self.extent.blocks << self.disk.block_shift;
            let Some(room) = devices.pool.allocate(length, Purpose::Scratch) else {
                return false;
            };
            let room = buffer.insert(room);
            room.write(0, &self.data);
            room.zero_from(self.data.len());
        }
        let submission = Submission {
            io: Io {
                tag,
                action: self.action,
                extent: self.extent,
                force_unit_access: false,
                offset: 0,
            },
            purpose: Purpose::Scratch,
            has_turn: true,
            cursor: 0,
        };
        let submitted = self.disk.submit(devices, submission, &mut buffer);
        devices.pool.release_any(buffer);
        submitted == Submitted::Pending(0)
    }
}

pub(crate) enum Step<T> {
    /// Pass the outcome to [`Errand::answer`].
    Io(LabelIo),
    Waiting,
    Working,
    Done(T),
}

/// Joins an errand to its disks.
#[derive(Default)]
pub(super) struct Mailbox {
    now: Cell<Duration>,
    request: Cell<Option<LabelIo>>,
    answer: Cell<Option<Answer>>,
    /// The bytes that have been zeroed, and that are to be.
    pub zeroing: Cell<(u64, u64)>,
    is_cancelled: Cell<bool>,
}

enum Answer {
    Ended(Option<Vec<u8>>),
    TimedOut,
}

pub(crate) struct Errand<T> {
    work: Pin<Box<dyn Future<Output = T>>>,
    mailbox: Rc<Mailbox>,
    /// When the I/O under way is given up.
    deadline: Option<Duration>,
}

impl<T> Errand<T> {
    pub(super) fn new(mailbox: Rc<Mailbox>, work: impl Future<Output = T> + 'static) -> Self {
        Self {
            work: Box::pin(work),
            mailbox,
            deadline: None,
        }
    }

    /// Does a bounded amount of work. It must not be called after [`Step::Done`].
    pub fn step(&mut self, now: Duration) -> Step<T> {
        match self.deadline {
            Some(deadline) if now < deadline => return Step::Waiting,
            Some(_) => self.mailbox.answer.set(Some(Answer::TimedOut)),
            None => {}
        }
        self.mailbox.now.set(now);
        if let Poll::Ready(outcome) = drivers::poll_once(self.work.as_mut()) {
            return Step::Done(outcome);
        }
        let request = self.mailbox.request.take();
        // A write that was given up could land on a later one. Its driver ends it in bounded time.
        self.deadline = request.as_ref().map(|it| match it.action {
            Action::Read => now + PATIENCE,
            _ => Duration::MAX,
        });
        request.map_or(Step::Working, Step::Io)
    }

    /// Takes the outcome of the latest I/O: its bytes, unless it has failed.
    pub fn answer(&mut self, bytes: Option<Vec<u8>>) {
        if self.deadline.take().is_some() {
            self.mailbox.answer.set(Some(Answer::Ended(bytes)));
        }
    }

    /// The bytes that it has zeroed and is to zero, while it is at that.
    pub fn zeroing(&self) -> Option<(u64, u64)> {
        Some(self.mailbox.zeroing.get()).filter(|(done, all)| done < all)
    }

    /// Has it fail, if it is zeroing.
    pub fn cancel(&self) {
        self.mailbox.is_cancelled.set(true);
    }
}

/// A disk, as the readers and writers of labels see it.
pub(super) struct Source {
    pub serial: String,
    pub disk: Disk,
    pub geometry: Geometry,
    /// The drive's count of lost caches, and what that was at first.
    losses: (Arc<AtomicU32>, u32),
    mailbox: Rc<Mailbox>,
    /// How long its reads have taken.
    waited: Cell<Duration>,
}

impl Source {
    pub fn new(
        serial: &str,
        (disk, geometry): (Disk, Geometry),
        losses: &Arc<AtomicU32>,
        mailbox: &Rc<Mailbox>,
    ) -> Self {
        Self {
            serial: serial.into(),
            disk,
            geometry,
            losses: (losses.clone(), losses.load(Acquire)),
            mailbox: mailbox.clone(),
            waited: Cell::default(),
        }
    }

    async fn ask(&self, action: Action, start: u64, blocks: u32, data: Vec<u8>) -> Answer {
        let (disk, extent) = (self.disk, Extent { start, blocks });
        self.mailbox.request.set(Some(LabelIo {
            disk,
            action,
            extent,
            data,
        }));
        poll_fn(|_| (self.mailbox.answer.take()).map_or(Poll::Pending, Poll::Ready)).await
    }

    async fn change(&self, action: Action, start: u64, blocks: u32, data: Vec<u8>) -> Option<()> {
        let is_within = start.checked_add(blocks.into())? <= self.geometry.blocks;
        (is_within && !self.geometry.read_only).then_some(())?;
        matches!(
            self.ask(action, start, blocks, data).await,
            Answer::Ended(Some(_))
        )
        .then_some(())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "drive {:?}", self.serial)
    }
}

impl labels::Disk for Source {
    type Id = Disk;

    fn id(&self) -> Disk {
        self.disk
    }

    fn blocks(&self) -> u64 {
        self.geometry.blocks
    }

    fn block_shift(&self) -> u8 {
        self.geometry.block_shift
    }

    async fn read(&self, start: u64, blocks: u32) -> Option<Vec<u8>> {
        let asked = (self.waited.get() < PATIENCE_WITH_DISK).then(|| self.mailbox.now.get())?;
        let (bytes, wait) = match self.ask(Action::Read, start, blocks, Vec::new()).await {
            Answer::Ended(bytes) => (bytes, self.mailbox.now.get() - asked),
            Answer::TimedOut => (None, PATIENCE_WITH_DISK),
        };
        self.waited.update(|it| it + wait);
        bytes
    }
}

impl labels::WritableDisk for Source {
    async fn write(&self, first: u64, bytes: Vec<u8>) -> Option<()> {
        let blocks = (bytes.len() >> self.geometry.block_shift) as u32;
        self.change(Action::Write, first, blocks, bytes).await
    }

    async fn zero(&self, blocks: Range<u64>) -> Option<()> {
        let (action, most) = match self.geometry.max_zero_blocks {
            0 => (Action::Write, WRITTEN_ZEROES_AT_ONCE),
            _ => (Action::WriteZeroes { deallocate: true }, ZEROES_AT_ONCE),
        };
        let (shift, zeroing) = (self.geometry.block_shift, &self.mailbox.zeroing);
        for start in blocks.clone().step_by((most >> shift) as usize) {
            (!self.mailbox.is_cancelled.get()).then_some(())?;
            let count = (blocks.end - start).min(most >> shift);
            self.change(action, start, count as u32, Vec::new()).await?;
            zeroing.update(|(done, all)| (done + (count << shift), all));
        }
        Some(())
    }

    async fn flush(&self) -> Option<()> {
        if self.geometry.write_cache {
            self.change(Action::Flush, 0, 0, Vec::new()).await?;
        }
        // A host's flush may have been the one to hear that a reset has emptied the cache.
        (self.losses.0.load(Acquire) == self.losses.1).then_some(())
    }
}
