//! The polling loop: one core's queues, each command run from arrival to response.
//!
//! A command passes through [`intake`], [`execute`] and [`transmit`]. Wherever it lacks
//! something (allowance, buffers, a key, ring space, room on a drive, an unpaused volume) it waits
//! in a list. The commonest commands take a [`shortcut`] when they lack nothing.

mod barrier;
mod batch;
mod execute;
mod fetched;
mod flush;
mod fused;
mod hoarding;
mod intake;
mod orders;
mod pulse;
mod queue;
mod readings;
mod review;
mod shortcut;
mod stream;
mod throttle;
mod transmit;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::{Cq, Machine};
use nvmf::QueueId;

use crate::buffers::BufferPool;
use crate::channel::Channel;
use crate::drive::DriveQueue;
use crate::message::{Event, Order, Tag};
use crate::storage::{Finished, Gauges, Store, Turn};
use barrier::Barrier;
use batch::Batch;
use flush::Flushes;
use pulse::Pulse;
use queue::Queue;
use readings::Readings;

/// One core's share of the I/O.
pub struct Worker<M: Machine, Q> {
    cqs: Vec<Cq<M>>,
    queues: Queues<M>,
    /// The stopped queues that the transport has let go of, while drives still hold their commands.
    released: Vec<QueueId>,
    barriers: Vec<Barrier>,
    finished: Vec<Finished>,
    core: Core<M, Q>,
}

/// What a worker's queues share. It is apart from them so that both can be borrowed at once.
struct Core<M: Machine, Q> {
    control: Channel<Event<M>, Order<M>>,
    store: Store<Q>,
    pool: BufferPool<M>,
    /// For each lane of the pool, the commands that wait for pages. They are served strictly in
    /// order, so a large one is never starved and the halves of a fused pair stay together.
    awaiting_buffers: Vec<VecDeque<Tag>>,
    readings: Readings,
    /// The queues that may have something to transmit.
    touched: Vec<QueueId>,
    /// The queues that have not stopped, and whose `fetched` is not empty.
    with_fetched: Vec<QueueId>,
    /// The queues whose latest command is the first half of a fused pair.
    half_fused: Vec<QueueId>,
    /// The volumes on which commands may wait for a limit.
    throttling: Vec<u32>,
    flushes: Flushes,
    pulse: Pulse,
    now: Duration,
}

struct Queues<M: Machine> {
    by_id: Vec<Option<Box<Queue<M>>>>,
    /// By QP number, the queues that have not stopped.
    by_qp: Vec<Option<QueueId>>,
}

impl<M: Machine> Queues<M> {
    #[inline]
    fn get(&mut self, id: QueueId) -> Option<&mut Queue<M>> {
        self.by_id.get_mut(usize::from(id.0))?.as_deref_mut()
    }

    #[inline]
    fn of_qp(&mut self, number: u32) -> Option<&mut Queue<M>> {
        self.get((*self.by_qp.get(number as usize)?)?)
    }
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    pub(crate) fn new(
        control: Channel<Event<M>, Order<M>>,
        store: Store<Q>,
        pool: BufferPool<M>,
        gauges: Arc<Gauges>,
    ) -> Self {
        Self {
            cqs: Vec::new(),
            queues: Queues {
                by_id: Vec::new(),
                by_qp: Vec::new(),
            },
            released: Vec::new(),
            barriers: Vec::new(),
            finished: Vec::new(),
            core: Core {
                awaiting_buffers: alloc::vec![VecDeque::new(); store.lanes()],
                readings: Readings::new(store.lanes()),
                control,
                store,
                pool,
                touched: Vec::new(),
                with_fetched: Vec::new(),
                half_fused: Vec::new(),
                flushes: Flushes::default(),
                throttling: Vec::new(),
                pulse: Pulse::new(gauges),
                now: Duration::ZERO,
            },
        }
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration) -> bool {
        self.core.now = now;
        if self.core.pulse.begin_turn(now) {
            self.look_after_buffers();
        }
        let busy = self.obey() | self.poll_adapter();
        if !self.barriers.is_empty() {
            self.watch_barriers(!busy);
        }
        if !self.core.with_fetched.is_empty() {
            self.start_fetched();
        }
        if !self.core.throttling.is_empty() {
            self.release_throttled();
        }
        self.serve_waiting_buffers();
        let busy = busy | self.poll_volumes();
        self.expire_first_halves();
        let busy = busy | self.transmit();
        if !self.released.is_empty() {
            self.close_drained();
        }
        self.core.pulse.was_busy = busy;
        busy
    }

    #[cold]
    fn look_after_buffers(&mut self) {
        self.drop_hoarders();
        self.core.readings.release_spares(&mut self.core.pool);
        self.core.pulse.review(self.core.now, &mut self.core.pool);
    }

    fn poll_adapter(&mut self) -> bool {
        let mut busy = false;
        for mut batch in self.cqs.iter_mut().filter_map(Batch::of) {
            busy = true;
            while let Some(number) = batch.next_qp() {
                match self.queues.of_qp(number) {
                    Some(queue) => self.core.take_run(queue, &mut batch),
                    // A stopped queue's flushed work needs no attention.
                    None => batch.for_run(|_| false),
                }
            }
        }
        busy
    }

    fn serve_waiting_buffers(&mut self) {
        for lane in 0..self.core.awaiting_buffers.len() {
            while let Some(&tag) = self.core.awaiting_buffers[lane].front() {
                if let Some(queue) = self.queues.get(tag.queue)
                    && !self.core.attach_and_continue(
                        queue,
                        tag.slot,
                        self.core.need(queue, tag.slot),
                    )
                {
                    break;
                }
                self.core.awaiting_buffers[lane].pop_front();
            }
        }
    }

    fn poll_volumes(&mut self) -> bool {
        let served = self.core.store.poll(self.core.now, &mut self.finished);
        let finished = !self.finished.is_empty();
        if finished {
            self.take_finished();
        }
        served | finished | self.retry_due()
    }

    #[inline(never)]
    fn take_finished(&mut self) {
        let Self {
            queues,
            core,
            finished,
            ..
        } = self;
        for (name, result) in finished.drain(..) {
            match Name::decode(name) {
                Name::Flush(number) => core.flush_finished(number, result),
                Name::Reading(number) => core.end_read(queues, number, result),
                Name::Command(tag) => {
                    if let Some(queue) = queues.get(tag.queue) {
                        core.request_finished(queue, tag.slot, result);
                    }
                }
            }
        }
    }

    fn retry_due(&mut self) -> bool {
        let Self { queues, core, .. } = self;
        let mut busy = false;
        while let Some(name) = core.store.next_due() {
            busy = true;
            match Name::decode(name) {
                Name::Flush(number) => core.submit_flush(number, Turn::Due),
                // A drive takes one at once, or not at all.
                Name::Reading(_) => {}
                Name::Command(tag) => {
                    if let Some(queue) = queues.get(tag.queue) {
                        core.drive_job(queue, tag.slot, Turn::Due);
                    }
                }
            }
        }
        busy
    }
}

/// Whose request a volume is working on.
#[derive(Clone, Copy)]
enum Name {
    Command(Tag),
    /// A read by the short way, with the number of its record.
    Reading(u32),
    /// One that the control core ordered.
    Flush(u32),
}

impl Name {
    const READING: u32 = 1 << 31;
    const FLUSH: u32 = 1 << 30;
    const SLOT_BITS: u32 = 8;

    #[inline]
    fn encode(self) -> u32 {
        match self {
            Self::Command(tag) => u32::from(tag.queue.0) << Self::SLOT_BITS | u32::from(tag.slot),
            Self::Reading(number) => Self::READING | number,
            Self::Flush(number) => Self::FLUSH | number,
        }
    }

    #[inline]
    fn decode(name: u32) -> Self {
        if name & Self::READING != 0 {
            return Self::Reading(name & !Self::READING);
        }
        if name & Self::FLUSH != 0 {
            return Self::Flush(name & !Self::FLUSH);
        }
        let queue = QueueId((name >> Self::SLOT_BITS) as u16);
        Self::Command(Tag {
            queue,
            slot: u16::from(name as u8),
        })
    }
}

const _: () = assert!(nvmf::MAX_QUEUE_DEPTH <= 1 << Name::SLOT_BITS);
