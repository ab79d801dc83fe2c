//! The control loop: whatever is slow or shared, and none of the I/O commands.

mod connections;
mod locks;
mod network;
mod peer;
mod start;
mod volumes;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::net::SocketAddrV4;
use core::time::Duration;

use erdma::{Device, Machine};

use nvmf::{Action, Target};

pub use network::Card;
pub use start::{Hardware, StartError, polling_cores};

use crate::Worker;
use crate::drive::DriveQueue;
use crate::message::{Event, FlushFor, QueueOrder};
use crate::storage::AllCounters;
use connections::Connections;
use locks::Locks;
use network::{Network, Standing};
use peer::Peer;
use volumes::{Flush, Volumes};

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
    /// The adapter has failed, and only a restart helps.
    Failed(erdma::Error),
}

/// The control core's loop.
pub struct Control<M: Machine, C, Q> {
    // First, so that a dropped appliance resets the adapter before it frees any buffer.
    device: Device<M>,
    network: Network<C>,
    target: Target,
    connections: Connections<M>,
    /// The I/O workers, and last the one for admin queues.
    workers: Vec<Peer<M>>,
    /// The index of that last one.
    admin_worker: usize,
    /// The workers that run on this core: the admin one, and the I/O one if there is no other core.
    local_workers: Vec<Worker<M, Q>>,
    counters: AllCounters,
    locks: Locks,
    /// By subsystem.
    volumes: Vec<Volumes>,
    flushes: BTreeMap<FlushFor, Flush>,
    ports: Vec<u16>,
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
        if self.device.is_busy() {
            self.device.step();
        }
        busy |= self.device.is_busy() | self.advance_connections();
        for worker in &mut self.local_workers {
            busy |= worker.step(now);
        }
        busy |= self.hear_workers();
        if now >= self.next_timer {
            self.next_timer = now + TIMER_PERIOD;
            self.run_timers();
        }
        busy |= self.carry_out_actions();
        if self.state == State::Stopping && self.connections.count() == 0 && self.flushes.is_empty()
        {
            // Writes that were never acknowledged may have landed since the first flush.
            if core::mem::replace(&mut self.has_drained, true) {
                self.state = State::Down;
            } else {
                self.flush(FlushFor::PowerOff);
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
        self.workers[..self.admin_worker]
            .iter()
            .map(|worker| worker.load)
    }

    /// Starts to close every connection and flush the drives. Keep stepping until [`State::Down`].
    pub fn shut_down(&mut self) {
        if self.state == State::Running {
            self.state = State::Stopping;
            for &port in &self.ports {
                self.network.manager().stop_listening(port);
            }
            self.target.close_all();
            self.carry_out_actions();
            // It follows the orders to stop, so it covers every acknowledged write, and a drive
            // that is stuck cannot keep the others from it.
            self.flush(FlushFor::PowerOff);
        }
    }

    fn serve_network(&mut self, now: Duration) -> bool {
        if !self.network.poll(now) {
            return false;
        }
        self.report_standing();
        while let Some(event) = self.network.next_event() {
            self.on_network_event(event);
        }
        true
    }

    fn report_standing(&mut self) {
        let standing = self.network.standing();
        if self.standing.replace(standing) == Some(standing) {
            return;
        }
        match standing {
            Standing::NoLink => log::info!("waiting for the network link to come up"),
            Standing::NoAddress => log::info!("waiting for an address from a DHCP server"),
            Standing::Up(address) => {
                self.target.set_address(address);
                for &port in &self.ports {
                    log::info!("serving on {} over RDMA", SocketAddrV4::new(address, port));
                }
            }
        }
    }

    fn run_timers(&mut self) {
        self.target.expire();
        self.network.check_link();
        self.report_standing();
        while let Some(event) = self.device.poll_event() {
            self.on_adapter_event(event);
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
                    .submit((tag.queue, tag.slot), command, length, data, &self.counters);
            }
            Event::Failed(id, failure) => self.target.record_failure(id, failure),
            Event::Opened(id) => self.on_opened(id),
            Event::WantKeys(id) => self.make_keys(id),
            Event::Stopped(id, link) => self.on_stopped(id, *link),
            Event::Closed(id) => self.forget(id),
            Event::WantLock(volume, tag) => {
                let next = self.locks.request(volume, Some((worker, tag)));
                self.continue_lock(volume, next);
            }
            Event::Drained(volume) => {
                let next = self.locks.drained(volume);
                self.continue_lock(volume, next);
            }
            Event::Unlock(volume) => {
                let next = self.locks.release(volume);
                self.continue_lock(volume, next);
            }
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
                Action::Close(id) => self.close(id),
                Action::Flush(subsystem) => self.flush(FlushFor::Subsystem(subsystem)),
                Action::Fence(subsystem) => self.fence(subsystem),
            }
        }
        busy
    }
}
