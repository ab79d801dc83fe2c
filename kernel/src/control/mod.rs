//! The control loop: whatever is slow or shared, and none of the I/O commands.

mod connections;
mod locks;
mod network;
mod peer;
mod start;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::net::SocketAddrV4;
use core::time::Duration;

use erdma::{Device, Machine};
use nvmf::wire::Status;
use nvmf::{Action, Target};

pub use network::Card;
pub use start::{Hardware, StartError, polling_cores};

use crate::Worker;
use crate::drive::DriveQueue;
use crate::message::{Event, Order, QueueOrder};
use crate::storage::AllCounters;
use connections::Connections;
use locks::{Locks, Next};
use network::{Network, Standing};
use peer::Peer;

const TIMER_PERIOD: Duration = Duration::from_millis(100);
/// The ticket of the last flush before power-off. The target's own start at 1.
const FINAL_FLUSH: u64 = 0;
/// The most events taken from one worker in a turn.
const EVENTS_PER_TURN: usize = 128;

/// Where the appliance is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It serves hosts, or will once the network is up.
    Running,
    /// It is closing its connections, on the way down.
    Draining,
    /// It is flushing its drives, on the way down.
    Flushing,
    /// Every acknowledged write is durable, unless the console says otherwise.
    Down,
    /// The adapter has failed, and only a restart helps.
    Failed(erdma::Error),
}

/// A flush that the workers are carrying out.
struct Flush {
    unanswered: usize,
    status: Status,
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
    /// The workers that run on this core: the admin one, and the I/O one if there is no other core.
    local_workers: Vec<Worker<M, Q>>,
    counters: AllCounters,
    locks: Locks,
    /// For each subsystem, the volumes that may hold writes that are not durable.
    cached_volumes: Vec<Vec<u32>>,
    flushes: BTreeMap<u64, Flush>,
    ports: Vec<u16>,
    standing: Option<Standing>,
    next_timer: Duration,
    state: State,
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration) -> bool {
        self.target.set_time(now);
        let mut busy = self.serve_network(now);
        self.device.step();
        busy |= self.device.is_busy() | self.advance_connections();
        for worker in &mut self.local_workers {
            busy |= worker.step(now);
        }
        busy |= self.hear_workers();
        if now >= self.next_timer {
            self.next_timer = now + TIMER_PERIOD;
            self.run_timers();
        }
        while let Some(action) = self.target.next_action() {
            self.act(action);
            busy = true;
        }
        if self.state == State::Draining && self.connections.count() == 0 {
            self.state = State::Flushing;
            self.flush(FINAL_FLUSH, self.cached_volumes.concat());
        }
        busy
    }

    /// Where the appliance is in its life.
    pub fn state(&self) -> State {
        self.state
    }

    /// How many I/O queues each polling core has.
    pub fn io_queues(&self) -> impl Iterator<Item = usize> {
        self.workers[..self.workers.len() - 1]
            .iter()
            .map(|worker| worker.load)
    }

    /// Starts to close every connection and flush the drives. Keep stepping until [`State::Down`].
    pub fn shut_down(&mut self) {
        if self.state == State::Running {
            self.state = State::Draining;
            for &port in &self.ports {
                self.network.manager().stop_listening(port);
            }
            self.target.close_all();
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
                let next = self.locks.request(volume, worker, tag);
                self.continue_lock(volume, next);
            }
            Event::Drained(volume) => {
                let next = self.locks.drained(volume);
                self.continue_lock(volume, next);
            }
            Event::Unlock(volume) => {
                self.order_io_workers(|| Order::Resume(volume));
                let next = self.locks.release(volume);
                self.continue_lock(volume, next);
            }
            Event::Flushed { ticket, status } => self.on_flushed(ticket, status),
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Respond(id, slot, outcome) => {
                self.order_queue(id, QueueOrder::Respond(slot, outcome))
            }
            Action::Forget(id, slot) => self.order_queue(id, QueueOrder::Forget(slot)),
            Action::Bind(id, binding) => self.order_queue(id, QueueOrder::Bind(binding)),
            Action::Close(id) => self.close(id),
            Action::Flush { subsystem, ticket } => {
                self.flush(ticket, self.cached_volumes[subsystem].clone())
            }
        }
    }

    fn order_io_workers(&mut self, order: impl Fn() -> Order<M>) {
        let admin = self.workers.len() - 1;
        for worker in &mut self.workers[..admin] {
            worker.channel.send(order());
        }
    }

    fn continue_lock(&mut self, volume: u32, next: Next) {
        match next {
            Next::Nothing => {}
            Next::PauseAll => self.order_io_workers(|| Order::Pause(volume)),
            Next::Grant(worker, tag) => {
                self.workers[worker].channel.send(Order::Grant(volume, tag))
            }
        }
    }

    /// Every core flushes, so the answers also show that each has seen the orders before.
    fn flush(&mut self, ticket: u64, volumes: Vec<u32>) {
        for &volume in &volumes {
            self.order_io_workers(|| Order::Flush { volume, ticket });
        }
        match volumes.len() * self.io_queues().count() {
            0 => self.finish_flush(ticket, Status::SUCCESS),
            unanswered => drop(self.flushes.insert(
                ticket,
                Flush {
                    unanswered,
                    status: Status::SUCCESS,
                },
            )),
        }
    }

    fn on_flushed(&mut self, ticket: u64, status: Status) {
        let Some(flush) = self.flushes.get_mut(&ticket) else {
            return;
        };
        flush.unanswered -= 1;
        if status != Status::SUCCESS {
            flush.status = status;
        }
        if let Flush {
            unanswered: 0,
            status,
        } = *flush
        {
            self.flushes.remove(&ticket);
            self.finish_flush(ticket, status);
        }
    }

    fn finish_flush(&mut self, ticket: u64, status: Status) {
        if status != Status::SUCCESS {
            log::error!("a drive failed to flush its cache: recent writes to it may be lost");
        }
        match ticket {
            FINAL_FLUSH => self.state = State::Down,
            _ => self.target.flushed(ticket, status),
        }
    }
}
