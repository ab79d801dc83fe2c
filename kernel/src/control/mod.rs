//! The control loop: whatever is slow or shared, and none of the I/O commands.

mod change;
mod connections;
mod force;
mod locks;
mod management;
mod network;
mod peer;
mod ports;
mod rdma;
mod recovery;
mod reservations;
mod start;
mod tcp;
mod volumes;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::{Device, Machine};

use nvmf::{Action, Target};

pub use change::{Refusal, RefusalKind};
pub use network::Card;
pub use start::{Hardware, StartError, polling_cores};

use crate::Worker;
use crate::config::{Config, Port};
use crate::drive::DriveQueue;
use crate::message::{Event, FlushFor, QueueOrder};
use crate::storage::{Layout, Shelf};
use change::Change;
use connections::Connections;
use locks::{Locks, Waiter};
use management::Management;
use network::{Network, Standing};
use peer::Peer;
use recovery::Recovery;
use reservations::ReservationSaver;
use start::Booted;
use volumes::Flush;

const TIMER_PERIOD: Duration = Duration::from_millis(100);
/// The most events taken from one worker in a turn.
const EVENTS_PER_TURN: usize = 128;

/// Where the appliance is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It serves hosts, or will once the network is up.
    Running,
    /// It is closing its connections and flushing its drives.
    Stopping,
    /// Every acknowledged write is durable, unless the console says otherwise.
    Down,
    /// The adapter has failed, and resetting it did not help.
    Failed(erdma::Error),
}

/// The control core's loop.
pub struct Control<M: Machine, C, Q> {
    // First, so that a dropped appliance resets the adapter before it frees any buffer.
    // `None` while it is being reset, and on a machine without one.
    device: Option<Device<M>>,
    adapter: M,
    recovery: Option<Recovery<M>>,
    adapter_resets: u64,
    config: Config,
    booted: Booted,
    change: Option<Change<M>>,
    management: Option<Management<Q>>,
    network: Network<M, C>,
    target: Target,
    reservations: ReservationSaver<Q>,
    connections: Connections<M>,
    /// The I/O workers, and last the one for admin queues.
    workers: Vec<Peer<M>>,
    /// How many answers to [`synchronise`](Self::synchronise) are missing.
    unsynchronised: usize,
    /// The workers that run on this core: the I/O one if there is no other core, and the admin one.
    local_workers: Vec<Worker<M, Q>>,
    shelf: Shelf,
    layout: Layout<M>,
    locks: Locks,
    flushes: BTreeMap<FlushFor, Flush>,
    ports: Vec<Port>,
    standing: Option<Standing>,
    next_timer: Duration,
    state: State,
    /// Whether the last connection has closed, on the way down.
    has_drained: bool,
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration) -> bool {
        self.target.set_time(now);
        let mut busy = self.serve_network(now);
        if self.management.is_some() {
            busy |= self.serve_management(now, busy);
        }
        if let Some(device) = self.device.as_mut().filter(|it| it.is_busy()) {
            device.step();
            busy = true;
        }
        busy |= self.advance_connections();
        let running = self.local_workers.len() - usize::from(self.unsynchronised > 0);
        for worker in self.local_workers.iter_mut().take(running) {
            busy |= worker.step(now);
        }
        busy |= self.hear_workers() | self.target.work();
        if self.network.transmit(now) {
            self.hear_streams();
            busy = true;
        }
        if now >= self.next_timer {
            self.next_timer = now + TIMER_PERIOD;
            self.run_timers();
        }
        busy |= self.reservations.step(&mut self.target, now);
        busy |= self.carry_out_actions();
        if self.change.is_some() {
            busy |= self.continue_change();
        }
        if self.recovery.is_some() {
            self.continue_recovery(now);
        }
        if self.state == State::Stopping
            && self.connections.count() == 0
            && self.flushes.is_empty()
            && !self.is_changing()
            && !self.reservations.is_saving()
        {
            // Writes that were never acknowledged may have landed since the first flush.
            if core::mem::replace(&mut self.has_drained, true) {
                self.state = State::Down;
            } else {
                self.flush_for_power_off();
            }
        }
        busy
    }

    /// Where the appliance is in its life.
    pub fn state(&self) -> State {
        self.state
    }

    /// How many I/O queues each polling core has.
    pub fn io_queues(&self) -> impl Iterator<Item = usize> {
        self.workers[..self.admin_worker()]
            .iter()
            .map(|worker| worker.load)
    }

    /// Starts to close every connection and flush the drives. Keep stepping until [`State::Down`].
    pub fn shut_down(&mut self) {
        if self.state == State::Running {
            self.state = State::Stopping;
            self.follow_ports();
            self.target.close_all();
            self.carry_out_actions();
            // It follows the orders to stop, so it covers every acknowledged write, and a drive
            // that is stuck cannot keep the others from it.
            self.flush_for_power_off();
        }
    }

    /// The admin worker's index, which is also the number of I/O workers.
    fn admin_worker(&self) -> usize {
        self.workers.len() - 1
    }

    fn serve_network(&mut self, now: Duration) -> bool {
        if !self.network.poll(now) {
            return false;
        }
        self.report_standing();
        while let Some(event) = self.network.next_event() {
            self.on_network_event(event);
        }
        self.hear_streams();
        true
    }

    fn run_timers(&mut self) {
        self.target.expire();
        self.network.check_link();
        self.report_standing();
        self.device.iter_mut().for_each(Device::step);
        while let Some(event) = self.device.as_mut().and_then(Device::poll_event) {
            self.on_adapter_event(event);
        }
        // Only a reset frees what the adapter would not destroy.
        let refusal = self.device.as_ref().and_then(Device::refused_destroy);
        if let Some(error) = refusal.or(self.network.manager_failure()) {
            self.on_adapter_failure(error);
        }
    }

    /// The admin worker comes last, so a failed command is in the error log before a host that
    /// has seen it fail can read that.
    fn hear_workers(&mut self) -> bool {
        let mut busy = false;
        for worker in 0..self.workers.len() {
            for _ in 0..EVENTS_PER_TURN {
                let Some(event) = self.workers[worker].channel.receive() else {
                    break;
                };
                self.on_worker_event(worker, event);
                busy = true;
            }
        }
        busy
    }

    fn on_worker_event(&mut self, worker: usize, event: Event<M>) {
        match event {
            Event::Command {
                tag,
                command,
                length,
                data,
            } => {
                self.target
                    .submit((tag.queue, tag.slot), command, length, data, &self.layout);
            }
            Event::Failed(id, failure) => self.target.record_failure(id, failure),
            Event::Stream(id, work) => self.network.streams().post(id, work),
            Event::Opened(id) => self.on_opened(id),
            Event::WantKeys(id) => self.make_keys(id),
            Event::Stopped(id, link) => self.on_stopped(id, *link),
            Event::Closed(id) => self.forget(id),
            Event::WantLock(volume, tag) => self.pause(volume, Some(Waiter::Pair(worker, tag))),
            Event::Passed(id) => self.target.passed(id),
            Event::Synchronised => self.unsynchronised -= 1,
            Event::Drained(volume) => self.on_drained(volume),
            Event::Unlock(volume) => self.resume(volume),
            Event::Flushed(purpose, status) => self.on_flushed(purpose, status),
        }
    }

    fn carry_out_actions(&mut self) -> bool {
        let mut busy = false;
        while let Some(action) = self.target.next_action() {
            busy = true;
            match action {
                Action::Respond(id, slot, outcome) => {
                    self.order_queue(id, QueueOrder::Respond(slot, outcome))
                }
                Action::Forget(id, slot) => self.order_queue(id, QueueOrder::Forget(slot)),
                Action::Bind(id, binding) => self.order_queue(id, QueueOrder::Bind(binding)),
                Action::Abort { ticket, .. } => self.target.aborted(ticket, false),
                Action::Close(id) => self.close(id),
                Action::Flush(number, namespaces) => {
                    self.flush(FlushFor::Target(number), self.cached(&*namespaces))
                }
                Action::Barrier(id) => self.order_queue(id, QueueOrder::Barrier),
                Action::Fence(namespaces) => self.fence(&namespaces),
                Action::Settle(volume, ticket) => self.pause(volume, Some(Waiter::Target(ticket))),
            }
        }
        busy
    }
}
