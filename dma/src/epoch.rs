//! Tells a writer when no reader can hold a page that it has replaced, at no lock to the readers.
//!
//! A writer replaces pages and then starts a new epoch. Each core publishes the oldest epoch in
//! which one of its pins began. Once all have published the new one, the pages are free.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, fence};

use crate::domain::Line;

/// What a core publishes while it holds no page, so that it may sleep.
pub(crate) const OFFLINE: u64 = u64::MAX;

pub(crate) struct Epochs {
    latest: Line<AtomicU64>,
    /// By core.
    observed: Box<[Line<AtomicU64>]>,
}

impl Epochs {
    pub fn new(observed: Box<[Line<AtomicU64>]>) -> Self {
        let latest = Line(AtomicU64::new(0));
        Self { latest, observed }
    }

    /// A core that is alone needs no locked instruction.
    #[inline]
    pub fn has_one_core(&self) -> bool {
        self.observed.len() == 1
    }

    /// Starts an epoch that follows all that this core has done, and gives its number.
    pub fn start(&self) -> u64 {
        if self.has_one_core() {
            let next = self.latest.0.load(Relaxed) + 1;
            self.latest.0.store(next, Relaxed);
            return next;
        }
        let next = self.latest.0.fetch_add(1, SeqCst) + 1;
        // Pairs with the fence of a core that comes online.
        fence(SeqCst);
        next
    }

    pub fn all_have_reached(&self, epoch: u64) -> bool {
        self.observed.iter().all(|it| it.0.load(Acquire) >= epoch)
    }
}

/// One core's pins. They are counted in two phases, so that the older can run out under load.
pub(crate) struct Reader {
    core: usize,
    is_online: bool,
    phase: bool,
    pins: [u32; 2],
    /// The epoch of the current phase.
    epoch: u64,
    /// It lags `epoch` while the other phase has pins.
    published: u64,
}

impl Reader {
    pub fn new(core: usize) -> Self {
        Self {
            core,
            is_online: false,
            phase: false,
            pins: [0; 2],
            epoch: 0,
            published: 0,
        }
    }

    /// Pages that are loaded from a table after this stay alive until the next
    /// [`advance`](Self::advance), or for as long as they are pinned.
    #[inline(always)]
    pub fn enter(&mut self, epochs: &Epochs) {
        if !self.is_online {
            self.come_online(epochs);
        }
    }

    #[cold]
    fn come_online(&mut self, epochs: &Epochs) {
        self.is_online = true;
        self.epoch = epochs.latest.0.load(Acquire);
        self.publish(epochs);
        if !epochs.has_one_core() {
            // Either a writer sees that this core is online, or this core sees the new page.
            fence(SeqCst);
        }
    }

    fn publish(&mut self, epochs: &Epochs) {
        self.published = self.epoch;
        epochs.observed[self.core].0.store(self.epoch, Release);
    }

    /// Gives the phase to [`unpin`](Self::unpin) with.
    #[inline(always)]
    pub fn pin(&mut self) -> bool {
        self.pins[usize::from(self.phase)] += 1;
        self.phase
    }

    #[inline(always)]
    pub fn unpin(&mut self, phase: bool) {
        self.pins[usize::from(phase)] -= 1;
    }

    pub fn has_pins(&self) -> bool {
        self.pins != [0; 2]
    }

    /// Whether pins of `phase` are what writers wait for.
    pub fn is_awaited(&self, phase: bool) -> bool {
        phase != self.phase
    }

    /// Catches up with the writers. Returns whether old pins keep it from that.
    #[inline]
    pub fn advance(&mut self, epochs: &Epochs, is_idle: bool) -> bool {
        if !self.is_online {
            return false;
        }
        if is_idle && !self.has_pins() {
            self.go_offline(epochs);
            return false;
        }
        let latest = epochs.latest.0.load(Acquire);
        if self.published == latest {
            return false;
        }
        if self.published == self.epoch {
            (self.phase, self.epoch) = (!self.phase, latest);
        }
        let is_held_back = self.pins[usize::from(!self.phase)] > 0;
        if !is_held_back {
            self.publish(epochs);
        }
        is_held_back
    }

    pub fn go_offline(&mut self, epochs: &Epochs) {
        self.is_online = false;
        epochs.observed[self.core].0.store(OFFLINE, Release);
    }
}
