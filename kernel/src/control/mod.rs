//! The control loop: whatever is slow or shared, and none of the I/O commands.
//!
//! It gives each of its parts a bounded turn, and passes on what one has for another.

mod broadcasts;
mod change;
mod connects;
mod dispatcher;
mod force;
mod groups;
mod labels;
mod machine;
mod management;
mod ports;
mod refresh;
mod reservations;
mod start;

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::time::Duration;

use drivers::{Drive, DriveQueue};
use erdma::Machine;
use nvmf::wire::Status;
use nvmf::wire::codes::fabrics;
use nvmf::{Action, Namespace};

pub use change::{Refusal, RefusalKind};
pub(crate) use dispatcher::Dispatcher;
pub use machine::polling_cores;
pub use start::{Hardware, StartError};

use crate::config::Config;
use crate::message::{Event, Message, QueueMessage, TargetCommand, Task};
use crate::mgmt::Platform;
use crate::net::{Card, Network, Servers, Standing};
use crate::qpair::Moved;
use crate::store;
use crate::transport::Listeners;
use crate::upgrade::{Service, Slots};
use broadcasts::{Broadcasts, Waiter};
use change::Exports;
use connects::HeldConnects;
use groups::{Groups, Steering};
use management::{Management, View};
use ports::Ports;
use refresh::Refresh;
use reservations::ReservationSaver;

const TIMER_PERIOD: Duration = Duration::from_millis(100);
/// The most events taken from one poll group in a turn.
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

/// Why the appliance stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It is to be powered off.
    Shutdown,
    /// Management has asked for a restart.
    Reboot,
    /// It is to restart into another firmware.
    Upgrade,
    /// It is on trial, and gives way to the old firmware for this reason.
    FailedTrial(&'static str),
}

/// The control core's loop.
pub struct Control<M: Machine, C, Q> {
    // First, so that a dropped appliance resets the adapter before anything else goes.
    listeners: Listeners<M>,
    network: Network<C>,
    dispatcher: Dispatcher<M>,
    groups: Groups<M, Q>,
    broadcasts: Broadcasts,
    connects: HeldConnects,
    exports: Exports<M>,
    refresh: Refresh,
    ports: Ports,
    reservations: ReservationSaver<Q>,
    management: Option<Management<Q>>,
    next_timer: Duration,
    state: State,
    /// Whether the last connection has closed, on the way down.
    has_drained: bool,
    ending: Ending,
    platform: Rc<dyn Platform>,
    servers: Servers,
    slots: Slots,
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// Brings the adapter up and lays out the namespaces, and only then listens.
    ///
    /// Returns the control loop, and one poll group for each other core.
    pub fn start(
        config: &Config,
        hardware: Hardware<M, C, Q>,
    ) -> Result<(Self, Vec<crate::PollGroup<M, Q>>), StartError> {
        start::start(config, hardware)
    }

    /// Gives the appliance its saved reservations, and a place to save. Call it before the first
    /// step. Without it, nothing is saved and drives offer no reservations.
    pub fn use_store(&mut self, store: store::Store<Q>) {
        self.exports.machine.has_state_drive = store.is_on_state_drive;
        let served = (&self.exports.config, &self.exports.layout);
        let target = &mut self.dispatcher.target;
        self.reservations =
            ReservationSaver::restore(store.reservations, store.found, served, target);
        if let Some(management) = &mut self.management {
            management.save_to(store.saving);
        }
    }

    /// Gives the appliance the machine's memory figures, log and clock.
    pub fn use_platform(&mut self, platform: impl Platform + 'static) {
        self.platform = Rc::new(platform);
        if let Some(management) = &mut self.management {
            management.use_platform(self.platform.clone());
        }
    }

    /// Lets management upgrade the firmware, and has one that is on trial judged.
    pub fn use_slots(&mut self, slots: Slots) {
        self.slots = slots;
    }

    /// Takes another of the card's queue pairs. The first is for the first poll group, and so on.
    pub fn add_card_queue(&mut self, card: C) -> crate::CardQueue<C> {
        self.network.add_queue(card)
    }

    /// The boot disk's slots.
    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// Takes a drive that has been plugged in. If the configuration names it, it is soon served.
    pub fn add_drive(&mut self, drive: Drive<Q>) {
        let Exports {
            config, inventory, ..
        } = &mut self.exports;
        if config.names_drive(&drive.serial) {
            self.refresh.request();
        }
        let channels = inventory.add(config, drive, self.dispatcher.io_groups().len());
        for (group, channel) in channels.into_iter().enumerate() {
            (self.dispatcher).send(group, Message::AddDrive(Box::new(channel)));
        }
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration) -> bool {
        self.dispatcher.target.set_time(now);
        let mut busy = self.serve_network(now);
        busy |= self.listeners.rdma.step(now, &mut self.dispatcher);
        let is_held = self.broadcasts.holds_admin_queues();
        busy |= self.groups.step(now, is_held);
        busy |= self.hear_groups(now) | self.dispatcher.target.work();
        busy |= self.listeners.tcp.shake_hands(now, &mut self.dispatcher);
        busy |= self
            .listeners
            .tcp
            .send_frames(now, &mut self.network.sender());
        busy |= self
            .groups
            .send_frames(now, &mut self.network.sender(), is_held);
        self.network.flush();
        if now >= self.next_timer {
            self.next_timer = now + TIMER_PERIOD;
            self.run_timers(now);
        }
        busy |= self.reservations.step(&mut self.dispatcher.target, now);
        busy |= self.carry_out_actions();
        if self.exports.has_work() || self.refresh.has_work() {
            busy |= self.continue_change(now);
        }
        if self.slots.has_job() {
            self.slots.step(now);
            busy = true;
        }
        if self.state == State::Stopping {
            self.continue_stopping();
        }
        busy
    }

    /// Where the appliance is in its life.
    #[inline]
    pub fn state(&self) -> State {
        self.listeners
            .rdma
            .failure()
            .map_or(self.state, State::Failed)
    }

    /// Why it stops, once it does.
    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// How many I/O queues each polling core has.
    pub fn io_queues(&self) -> impl Iterator<Item = usize> {
        self.dispatcher.io_groups().iter().map(|group| group.load)
    }

    /// How often the adapter has been reset since the boot.
    pub fn adapter_resets(&self) -> u64 {
        self.listeners.rdma.adapter_resets()
    }

    /// The configuration that was applied last.
    pub fn config(&self) -> &Config {
        &self.exports.config
    }

    /// Starts to look for the partitions and volumes that `config` adds. A change to it can be
    /// checked or begun once [`is_reading_labels`](Self::is_reading_labels) is false.
    pub fn read_labels(&mut self, config: &Config) {
        self.exports.read_labels(config);
    }

    /// Whether that is still under way.
    pub fn is_reading_labels(&self) -> bool {
        self.exports.labels.are_being_read()
    }

    /// Says whether [`begin_change`](Self::begin_change) would start, and changes nothing.
    pub fn check_change(&self, config: &Config, force: bool) -> Result<(), Refusal> {
        self.exports.check(config, force, &self.dispatcher)
    }

    /// Starts to apply `config`. [`change_outcome`](Self::change_outcome) tells how that ends.
    pub fn begin_change(&mut self, config: Config, force: bool) -> Result<(), Refusal> {
        self.exports.prepare(config, force, &self.dispatcher)?;
        self.exports.release();
        Ok(())
    }

    /// How the change has ended, once. After success, no command runs under the old rules.
    pub fn change_outcome(&mut self) -> Option<Result<(), Refusal>> {
        self.exports.outcome()
    }

    /// The parts of `config` that differ from those at boot, and take effect only at the next.
    pub fn awaiting_restart(&self, config: &Config) -> Vec<&'static str> {
        self.exports.machine.awaiting_restart(config)
    }

    /// Starts to close every connection and flush the drives. Keep stepping until [`State::Down`].
    pub fn shut_down(&mut self) {
        if self.state == State::Running {
            (self.state, self.dispatcher.is_open) = (State::Stopping, false);
            self.follow_ports();
            self.dispatcher.target.close_all();
            self.carry_out_actions();
            // It follows the messages that stop the queues, so it covers every acknowledged write,
            // and a drive that is stuck cannot keep the others from it.
            self.flush_for_power_off();
        }
    }

    #[cold]
    fn continue_stopping(&mut self) {
        let is_saving = self.reservations.is_saving()
            || self
                .management
                .as_ref()
                .is_some_and(Management::is_changing);
        if self.dispatcher.connection_count() == 0 && self.broadcasts.is_empty() && !is_saving {
            // Writes that were never acknowledged may have landed since the first flush.
            match core::mem::replace(&mut self.has_drained, true) {
                true => self.state = State::Down,
                false => self.flush_for_power_off(),
            }
        }
    }

    fn flush_for_power_off(&mut self) {
        let namespaces = self
            .exports
            .layout
            .exports()
            .map(|(_, export)| &export.namespace);
        self.broadcasts.start(
            Waiter::PowerOff,
            flushes(namespaces, None),
            &mut self.dispatcher,
        );
    }

    fn follow_ports(&mut self) {
        let wanted = self.exports.machine.ports(&self.exports.config);
        self.ports.follow(
            wanted.filter(|_| self.dispatcher.is_open).collect(),
            &mut self.listeners,
        );
    }

    #[inline]
    fn serve_network(&mut self, now: Duration) -> bool {
        let Self {
            listeners,
            network,
            dispatcher,
            groups,
            ..
        } = self;
        let has_frames = network.receive(
            now,
            &mut Steering {
                now,
                listener: &mut listeners.tcp,
                dispatcher,
                groups,
            },
        );
        let has_polled = listeners.rdma.poll_network(now, network, dispatcher);
        if has_polled {
            listeners.tcp.mtu = network.mtu();
            self.ports.report(network, &mut dispatcher.target);
            if self.servers.awaits_answer() {
                self.servers.hear(now, network.sockets(), &*self.platform);
            }
        }
        let management = self
            .management
            .as_mut()
            .filter(|it| has_polled || it.is_due(now));
        let exports = &mut self.exports;
        let has_managed = management.is_some_and(|it| {
            it.step(
                now,
                View {
                    network,
                    listeners,
                    dispatcher,
                    exports,
                    is_refreshing: self.refresh.is_under_way(),
                    slots: &mut self.slots,
                    has_ntp_time: self.servers.has_ntp_time,
                },
            )
        });
        has_frames | has_polled | has_managed
    }

    #[cold]
    fn run_timers(&mut self, now: Duration) {
        if self.state == State::Running
            && let Some(ending) = self.reason_to_restart(now)
        {
            self.ending = ending;
            self.shut_down();
        }
        (self.servers).send(
            now,
            &self.exports.config,
            &mut self.network,
            &*self.platform,
        );
        self.dispatcher.target.expire();
        self.reservations.tend_store(now);
        if self.exports.inventory.follow_drives(&self.exports.config) {
            self.refresh.request();
        }
        self.network.check_link();
        self.ports
            .report(&self.network, &mut self.dispatcher.target);
        self.listeners.rdma.check_adapter(&mut self.dispatcher);
    }

    fn reason_to_restart(&mut self, now: Duration) -> Option<Ending> {
        let standings = [Some(self.network.standing()), self.network.standing_apart()];
        let layout = &self.exports.layout;
        let service = Service {
            is_reachable: (standings.into_iter().flatten()).all(|it| matches!(it, Standing::Up(_))),
            unserved: layout.left_out.len(),
            serves_nothing: !layout.left_out.is_empty() && layout.exports().next().is_none(),
        };
        match (self.slots.judge(service, now), &self.management) {
            (Err(why), _) => Some(Ending::FailedTrial(why)),
            _ if self.slots.wants_restart(now) => Some(Ending::Upgrade),
            (_, Some(it)) if it.wants_restart(now) => Some(Ending::Reboot),
            _ => None,
        }
    }

    #[cold]
    fn continue_change(&mut self, now: Duration) -> bool {
        if self.refresh.has_work() {
            let is_ahead = (self.management.as_ref()).is_some_and(Management::is_changing);
            (self.refresh).step(&mut self.exports, &self.dispatcher, is_ahead);
        }
        if self.exports.labels.are_being_read() {
            return (self.exports.labels).step(now, &mut self.dispatcher, &mut self.broadcasts);
        }
        let progress = self
            .exports
            .step(&mut self.dispatcher, &mut self.broadcasts);
        if progress == change::Progress::Committed {
            self.follow_ports();
            // The new views must be on their way before the tasks that wait for them.
            self.carry_out_actions();
            self.broadcasts
                .start(Waiter::AdminQueues, [], &mut self.dispatcher);
        }
        progress != change::Progress::Waiting
    }

    /// The admin group comes last, so a failed command is in the error log before a host that has
    /// seen it fail can read that.
    #[inline]
    fn hear_groups(&mut self, now: Duration) -> bool {
        let mut busy = false;
        for group in 0..self.dispatcher.groups.len() {
            for _ in 0..EVENTS_PER_TURN {
                let Some(event) = self.dispatcher.groups[group].channel.receive() else {
                    break;
                };
                self.take_event(now, event);
                busy = true;
            }
        }
        if self.connects.start() {
            self.broadcasts
                .start(Waiter::Connects, [Task::CatchUp], &mut self.dispatcher);
        }
        busy
    }

    #[inline(never)]
    fn take_event(&mut self, now: Duration, event: Event<M>) {
        let Self {
            listeners,
            dispatcher,
            ..
        } = self;
        match event {
            Event::Command(it) => {
                let is_io_queue = dispatcher
                    .plan(it.tag.queue)
                    .is_some_and(|plan| plan.queue_id != 0);
                match is_io_queue && it.command.fabrics_type() == Some(fabrics::CONNECT) {
                    true => self.connects.hold(it),
                    false => self.submit(it),
                }
            }
            Event::Failed(id, failure) => dispatcher.target.record_failure(id, failure),
            Event::Moved(host, moved) => {
                (dispatcher.target).count_io(
                    host,
                    moved.map(Moved::commands),
                    moved.map(Moved::bytes),
                );
            }
            Event::Aborted(ticket, was_aborted) => dispatcher.target.aborted(ticket, was_aborted),
            Event::Opened(id) => listeners.opened(id, dispatcher),
            Event::Stalled(id) => {
                if let Some(plan) = dispatcher.plan(id) {
                    dispatcher.warn_of_drop(
                        plan.peer,
                        "it left data unmoved for 2 s, while others lacked buffers",
                    );
                }
            }
            Event::Stopped(id, connection) => {
                self.connects.forget(id);
                listeners.stopped(id, *connection, now, dispatcher);
                dispatcher.target.close_queue(id);
            }
            Event::Closed(id) => listeners.closed(id, dispatcher),
            Event::TaskDone(ticket, status) => {
                if let Some((waiter, status)) = self.broadcasts.answer(ticket, status) {
                    self.end_broadcast(waiter, status);
                }
            }
            Event::LabelIoDone(ticket, bytes) => self.exports.labels.hear(ticket, bytes),
            Event::Transport(event) => listeners.take_event(event),
        }
    }

    fn submit(
        &mut self,
        TargetCommand {
            tag,
            command,
            length,
            data,
        }: TargetCommand,
    ) {
        (self.dispatcher.target).submit(
            (tag.queue, tag.slot),
            command,
            length,
            data,
            &self.exports.layout,
        );
    }

    fn end_broadcast(&mut self, waiter: Waiter, status: Status) {
        let target = &mut self.dispatcher.target;
        if status != Status::SUCCESS {
            target.warn(format_args!(
                "a drive failed to flush: recent writes to it may be lost"
            ));
        }
        match waiter {
            Waiter::TargetFlush(id) => target.flushed(id, status),
            Waiter::TargetSettle(ticket) => target.settled(ticket),
            Waiter::Connects => self
                .connects
                .release()
                .into_iter()
                .for_each(|it| self.submit(it)),
            Waiter::Change => self.exports.hear(status),
            Waiter::AdminQueues | Waiter::PowerOff => {}
        }
    }

    #[inline]
    fn carry_out_actions(&mut self) -> bool {
        let mut busy = false;
        while let Some(action) = self.dispatcher.target.next_action() {
            self.carry_out(action);
            busy = true;
        }
        busy
    }

    #[inline(never)]
    fn carry_out(&mut self, action: Action) {
        let dispatcher = &mut self.dispatcher;
        let (id, message) = match action {
            Action::Respond(id, slot, outcome) => (id, QueueMessage::Respond(slot, outcome)),
            Action::Forget(id, slot) => (id, QueueMessage::Forget(slot)),
            Action::Bind(id, binding) => (id, QueueMessage::Bind(binding)),
            Action::Abort {
                queue,
                command_id,
                ticket,
            } => (queue, QueueMessage::Abort { command_id, ticket }),
            Action::Close(id) => return self.listeners.close(id, dispatcher),
            Action::Flush(id, namespaces) => {
                return self.broadcasts.start(
                    Waiter::TargetFlush(id),
                    flushes(&*namespaces, Some(id.host_name)),
                    dispatcher,
                );
            }
            Action::Settle(volume, ticket) => {
                return self.broadcasts.start(
                    Waiter::TargetSettle(ticket),
                    [Task::Quiesce(volume)],
                    dispatcher,
                );
            }
        };
        dispatcher.send_for(id, Message::Queue(id, message));
    }
}

/// A flush of each of these namespaces that may hold writes in a cache.
fn flushes<'a>(
    namespaces: impl IntoIterator<Item = &'a Namespace>,
    host: Option<u64>,
) -> impl Iterator<Item = Task> {
    let cached = namespaces.into_iter().filter(|it| it.write_back);
    cached.map(move |it| Task::Flush(it.volume, host))
}
