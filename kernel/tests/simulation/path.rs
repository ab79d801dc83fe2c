//! One controller of a host, from its first SYN on. It never waits for the appliance.

use std::time::Duration;

use erdma_model::Function;

use crate::commands::{Commands, Sent};
use crate::excuses::{CONTROLLER_LOST, Transport};
use crate::harness::*;
use crate::reference::Covered;
use crate::scene::{Breach, Promise, Scene, tell};
use crate::tally::Count;
use crate::workload::{Doubt, Lineage, Workload};

const KEEP_ALIVE: Duration = seconds(4);
/// Until keep-alives start, only this tells a host that the appliance has gone.
const CONNECT_PATIENCE: Duration = seconds(12);
const ADMIN_ENTRIES: u16 = 8;
const LONGEST_WITHHOLDING: Duration = Duration::from_millis(500);
/// How soon the appliance must have acted on a FIN that reached it.
pub const FIN_GRACE: Duration = crate::appliance::LONGEST_CORE_DELAY.saturating_mul(5);
/// In a connection this old, a FIN may have to wait for ARP.
const ARP_LIFETIME: Duration = seconds(50);

/// A host's machine.
pub struct Station {
    pub host: Host,
    pub adapter: Function,
}

/// Why a path cannot go on.
pub enum End {
    Lost(Error),
    /// The appliance has not answered an admin command.
    Silence,
    /// The host chose to leave, or a Connect has failed with an excuse.
    Left,
    Breach(Breach),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Lost(error)
    }
}

impl From<Breach> for End {
    fn from(breach: Breach) -> Self {
        Self::Breach(breach)
    }
}

pub struct Connection {
    queue: Queue,
    /// `None` over TCP.
    qp: Option<u32>,
    /// Connect, until the connection is open.
    unsent: Option<Request>,
    dialled: Duration,
    is_connected: bool,
    /// Whether it takes the id of a queue that the host closed as it dialled.
    is_replacement: bool,
    /// Until then the host takes no replies, and gives no data that is not in a capsule.
    withheld_until: Option<Duration>,
    /// Then it stops waiting for the writes that have had time to reach the appliance.
    gives_up_at: Option<Duration>,
    sent: Vec<(u16, Sent)>,
}

impl Connection {
    fn dial(
        station: &Station,
        options: &ControllerOptions,
        queue_id: u16,
        controller: u16,
        now: Duration,
    ) -> Result<Self, End> {
        let entries = if queue_id == 0 {
            ADMIN_ENTRIES
        } else {
            options.io_entries
        };
        let queue_options = options.queue(queue_id, entries, controller);
        let queue = Queue::dial(&station.host, options.target, &queue_options)?;
        Ok(Self {
            queue,
            // The driver hands numbers out in order, and no run uses them up.
            qp: (station.adapter.qp_numbers().pop()).filter(|_| options.tcp.is_none()),
            unsent: Some(options.connect_command(queue_id, entries, controller)),
            dialled: now,
            is_connected: false,
            is_replacement: false,
            withheld_until: None,
            gives_up_at: None,
            sent: Vec::new(),
        })
    }

    fn withhold(&mut self, until: Option<Duration>, station: &Station) {
        self.withheld_until = until;
        if let Some(qp) = self.qp {
            (station.adapter.fabric()).stall_qp(&station.adapter, qp, until.is_some());
        }
    }

    fn poll(&mut self, scene: &mut Scene) -> Result<Option<Reply>, End> {
        if self.withheld_until.is_some() {
            return Ok(None);
        }
        if self.unsent.is_some() && matches!(self.queue.state(), State::Open(_)) {
            self.queue.submit(self.unsent.take().unwrap())?;
        }
        let reply = self.queue.poll()?;
        scene.active |= reply.is_some();
        Ok(reply)
    }
}

/// The admin command that is awaited.
enum Stage {
    Connect,
    Enable,
    Identify,
    CountQueues,
    Live,
    Reset,
    /// With its start, and what each volume must have made durable.
    Shutdown(Duration, Vec<Covered>),
}

pub struct Path {
    options: ControllerOptions,
    transport: Transport,
    stage: Stage,
    io: Vec<Connection>,
    admin: Connection,
    id: u16,
    begun: Duration,
    resets: u32,
    /// One that it forgot at a reset may have been overtaken, and hold its queue's id. That ends
    /// once every queue has connected again.
    left_a_connect: bool,
    /// An Abort's own id, and the queue and id of the command that it names.
    abort: Option<(u16, (usize, u16))>,
    in_capsule: bool,
    keep_alive_at: Duration,
    keep_alive_id: Option<u16>,
    /// When to read CSTS, while a reset or a shutdown is under way.
    status_at: Option<Duration>,
}

impl Path {
    pub fn begin(station: &Station, number: u8, scene: &mut Scene) -> Result<Self, End> {
        let mut options = ControllerOptions::new(TARGET, SUBSYSTEM);
        if scene.one_in(3) {
            options.target = TCP_TARGET;
            options.tcp = Some(nvmf::tcp::Settings {
                header_digest: scene.rng.bool(),
                data_digest: scene.rng.bool(),
                alignment: scene.pick(&[0, 0, 3, 31]),
            });
        }
        options.host = format!("nqn.2026-12.example.host:{number}");
        options.host_id = [number; 16];
        options.keep_alive = KEEP_ALIVE.as_millis() as u32;
        options.io_queues = scene.pick(&[1, 1, 2, 3]);
        options.io_entries = scene.pick(&[2, 4, 8, 8, 24]);
        Ok(Self {
            admin: Connection::dial(station, &options, 0, 0xffff, scene.now)?,
            transport: match (options.tcp, scene.is_roce) {
                (Some(_), _) => Transport::Tcp,
                (None, true) => Transport::Roce,
                (None, false) => Transport::Iwarp,
            },
            options,
            stage: Stage::Connect,
            io: Vec::new(),
            id: 0,
            begun: scene.now,
            resets: 0,
            left_a_connect: false,
            abort: None,
            in_capsule: false,
            keep_alive_at: Duration::MAX,
            keep_alive_id: None,
            status_at: None,
        })
    }

    pub fn begun(&self) -> Duration {
        self.begun
    }

    pub fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Live)
    }

    pub fn is_joining(&self) -> bool {
        self.io.iter().any(|it| !it.is_connected)
    }

    pub fn is_dialling(&self) -> bool {
        !self.admin.is_connected || self.is_joining()
    }

    /// Whether a fault of the appliance may have ended it.
    pub fn may_be_lost(&self, scene: &Scene) -> bool {
        (scene.excuses).allow_loss(self.transport, self.begun, scene.now)
    }

    /// Whether a fault of the appliance may have kept one of its connections from being made.
    pub fn may_be_refused(&self, scene: &Scene) -> bool {
        let mut all = self.io.iter().chain([&self.admin]);
        all.any(|it| {
            !it.is_connected && (scene.excuses).allow_refusal(self.transport, it.dialled, scene.now)
        })
    }

    pub fn is_idle(&self) -> bool {
        self.io.iter().all(|it| it.sent.is_empty())
    }

    pub fn has_timer_due(&self, now: Duration) -> bool {
        let mut timers = (self
            .io
            .iter()
            .flat_map(|it| [it.withheld_until, it.gives_up_at]))
        .chain([self.status_at]);
        now >= self.keep_alive_at || timers.any(|it| it.is_some_and(|at| now >= at))
    }

    /// Takes the replies that have come, and sends the admin commands that follow from them.
    pub fn step(
        &mut self,
        station: &Station,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Result<(), End> {
        let heard_by = match self.keep_alive_at {
            Duration::MAX => self.begun + CONNECT_PATIENCE,
            next if self.keep_alive_id.is_some() => next + KEEP_ALIVE,
            _ => Duration::MAX,
        };
        if scene.now > heard_by {
            return Err(End::Silence);
        }
        let may_be_lost = self.may_be_lost(scene);
        for (queue, connection) in self.io.iter_mut().enumerate() {
            if connection
                .gives_up_at
                .take_if(|at| scene.now >= *at)
                .is_some()
            {
                for (_, sent) in &mut connection.sent {
                    if scene.now >= sent.at + FIN_GRACE {
                        workload.give_up_on(sent, self.begun, scene);
                    }
                }
            }
            if connection.withheld_until.is_some_and(|at| scene.now >= at) {
                connection.withhold(None, station);
                scene.active = true;
            }
            while let Some(reply) = connection.poll(scene)? {
                if !std::mem::replace(&mut connection.is_connected, true) {
                    let (status, closed) = (status_of(&reply), connection.dialled);
                    let is_unheard = connection.is_replacement
                        && (scene.excuses).allow_missed_close(self.transport, closed, scene.now);
                    if may_be_lost && CONTROLLER_LOST.contains(&status)
                        || (self.left_a_connect || is_unheard) && status == SEQUENCE_ERROR
                    {
                        return Err(End::Left);
                    }
                    expect_success(&reply)?;
                    continue;
                }
                let index = connection.sent.iter().position(|(id, _)| *id == reply.id());
                let (id, mut sent) = connection.sent.swap_remove(index.unwrap());
                sent.is_aborted |= self.abort.is_some_and(|(_, victim)| victim == (queue, id));
                tell!(
                    scene.now,
                    "controller {} ends {id:#x} with {:?}",
                    self.id,
                    reply.status()
                );
                workload.answered(sent, &reply, scene)?;
            }
        }
        self.left_a_connect &= !self.is_live() || self.is_joining();
        while let Some(reply) = self.admin.poll(scene)? {
            expect_success(&reply)?;
            self.admin.is_connected = true;
            if let Some((_, (queue, id))) = self.abort.take_if(|(id, _)| *id == reply.id()) {
                let commands = self
                    .io
                    .get_mut(queue)
                    .into_iter()
                    .flat_map(|it| &mut it.sent);
                commands.for_each(|(it, sent)| sent.is_aborted |= *it == id);
            } else if self.keep_alive_id.take_if(|id| *id == reply.id()).is_none() {
                self.advance(&reply, station, workload.host, scene)?;
            }
        }
        if scene.now >= self.keep_alive_at && self.keep_alive_id.is_none() {
            self.keep_alive_at = next_keep_alive(scene.now);
            self.keep_alive_id = Some(self.admin.queue.submit(keep_alive())?);
        }
        if self.status_at.take_if(|at| scene.now >= *at).is_some() {
            self.admin.queue.submit(Request::get_property(CSTS))?;
        }
        Ok(())
    }

    fn advance(
        &mut self,
        reply: &Reply,
        station: &Station,
        host: usize,
        scene: &mut Scene,
    ) -> Result<(), End> {
        let (result, enable) = (reply.result(), Request::set_property(CC, ENABLED));
        // A reply to CC's write has no result. Bit 0 of CSTS is ready, and bit 1 is fatal.
        let is_status = self.status_at.take().is_none();
        let (stage, request) = match &self.stage {
            Stage::Connect => {
                self.id = result as u16;
                scene.tally[Count::Controller] += 1;
                scene.tally[Count::TcpController] += u64::from(self.options.tcp.is_some());
                scene.tally[Count::RoceController] += u64::from(self.transport == Transport::Roce);
                (Stage::Enable, enable)
            }
            Stage::Enable if self.resets == 0 && !scene.one_in(4) => {
                (Stage::Identify, identify_controller())
            }
            Stage::Enable | Stage::Identify => {
                self.in_capsule |= !reply.data.is_empty() && reply.data.number(1792, 4) > 4;
                self.keep_alive_at = self.keep_alive_at.min(next_keep_alive(scene.now));
                let last = u32::from(self.options.io_queues - 1);
                (
                    Stage::CountQueues,
                    Request::set_feature(0x07, last << 16 | last),
                )
            }
            Stage::CountQueues => {
                for queue_id in 1..=self.options.io_queues.min(result as u16 + 1) {
                    self.io.push(Connection::dial(
                        station,
                        &self.options,
                        queue_id,
                        self.id,
                        scene.now,
                    )?);
                }
                self.stage = Stage::Live;
                return Ok(());
            }
            Stage::Reset if is_status && result & 1 == 0 => {
                self.resets += 1;
                (Stage::Enable, enable)
            }
            Stage::Shutdown(began, covered) if is_status && result & 0xc == 8 => {
                let volumes = &mut scene.reference.volumes;
                if result & 2 == 0 {
                    for (volume, covered) in volumes.iter_mut().zip(covered) {
                        volume.end_flush(covered, &mut scene.tally)?;
                    }
                } else if !volumes
                    .iter()
                    .any(|it| it.may_fail_flush(Some(host), *began))
                {
                    return Err(Promise::NoDisturbance.broken("a shutdown failed").into());
                }
                return Err(End::Left);
            }
            Stage::Reset | Stage::Shutdown(..) | Stage::Live => {
                self.status_at = Some(scene.now + scene.span(seconds(1)) * u32::from(is_status));
                return Ok(());
            }
        };
        self.stage = stage;
        self.admin.queue.submit(request)?;
        Ok(())
    }

    /// Any I/O queue that can take this many commands.
    pub fn any_queue(&self, room: usize, scene: &mut Scene) -> Option<Lineage> {
        let queue = scene.rng.usize(..self.io.len().max(1));
        let connection = self.io.get(queue)?;
        (connection.is_connected && connection.queue.room() >= room).then(|| self.lineage(queue))
    }

    fn lineage(&self, queue: usize) -> Lineage {
        Lineage {
            controller: self.begun,
            resets: self.resets,
            queue,
        }
    }

    /// A command that the host's own adapter does not take stays unanswered.
    pub fn send(&mut self, on: Lineage, commands: Commands, scene: &mut Scene) {
        let connection = &mut self.io[on.queue];
        for (mut request, sent) in commands {
            if !self.in_capsule {
                request = request.carried(Carriage::KeyedInvalidate);
            }
            let opcode = request.command.opcode;
            let id = connection.queue.post(request).unwrap();
            tell!(
                scene.now,
                "controller {} queue {} sends {id:#x}: opcode {opcode:#x} on {}:{:?}",
                self.id,
                on.queue + 1,
                sent.volume + 1,
                sent.blocks
            );
            connection.sent.push((id, sent));
        }
        connection.queue.ring();
        scene.active = true;
    }

    /// Holds up any one I/O queue, but too briefly for the appliance to drop it.
    pub fn withhold(&mut self, station: &Station, scene: &mut Scene) -> Option<Lineage> {
        let on = self.any_queue(0, scene)?;
        let until = scene.now + LONGEST_WITHHOLDING / scene.pick(&[1, 10, 500]);
        let connection = &mut self.io[on.queue];
        connection.withheld_until.is_none().then(|| {
            connection.withhold(Some(until), station);
            connection.gives_up_at = Some(scene.now + FIN_GRACE);
            on
        })
    }

    pub fn stop_withholding(&mut self, station: &Station) {
        (self.io.iter_mut()).for_each(|connection| connection.withhold(None, station));
    }

    pub fn room(&self, on: Lineage) -> usize {
        self.io[on.queue].queue.room()
    }

    /// Asks for the end of any one command on blocks.
    pub fn abort_any(&mut self, scene: &mut Scene) -> Option<()> {
        let all = self.io.iter().enumerate().flat_map(|(queue, connection)| {
            let commands = (connection.sent.iter()).filter(|it| it.1.kind.access().is_some());
            commands.map(move |&(id, _)| (queue, id))
        });
        let (queue, id) =
            (scene.rng.choice(Vec::from_iter(all))).filter(|_| self.abort.is_none())?;
        tell!(
            scene.now,
            "controller {} aborts {id:#x} of queue {}",
            self.id,
            queue + 1
        );
        let request = Request::new(0x08).dword::<10>(u32::from(id) << 16 | (queue as u32 + 1));
        self.abort = Some((self.admin.queue.submit(request).ok()?, (queue, id)));
        Some(())
    }

    /// Gives up on a queue's commands. The appliance hears of it at once, or by keep-alive.
    fn abandon(
        &mut self,
        queue: usize,
        silently: bool,
        workload: &mut Workload,
        scene: &mut Scene,
    ) {
        let doubt = Doubt {
            left_by: self.lineage(queue),
            transport: self.transport,
            died: scene.now,
            was_closed: !silently && scene.now < self.begun + ARP_LIFETIME,
            expired: scene.now + 2 * KEEP_ALIVE,
        };
        for (_, sent) in self.io[queue].sent.drain(..) {
            workload.unanswered(sent, doubt, scene);
        }
    }

    /// Ends the I/O queues. Silent ones are given back, as dropping them would send their FINs.
    fn end_io(
        &mut self,
        silence: Option<&Station>,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Vec<Connection> {
        for queue in 0..self.io.len() {
            self.abandon(queue, silence.is_some(), workload, scene);
        }
        mute(std::mem::take(&mut self.io), silence)
    }

    pub fn end(
        mut self,
        silence: Option<&Station>,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Vec<Connection> {
        tell!(
            scene.now,
            "controller {} of {} is given up",
            self.id,
            self.options.host
        );
        let mut silent = self.end_io(silence, workload, scene);
        silent.extend(mute(vec![self.admin], silence));
        silent
    }

    /// Gives the path up, and leaves its connections open. Unlike dead ones they do not answer a
    /// response with an error, so only the keep-alive ends them.
    pub fn forsake(
        mut self,
        station: &Station,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Vec<Connection> {
        tell!(scene.now, "controller {} is forsaken", self.id);
        for queue in 0..self.io.len() {
            self.abandon(queue, true, workload, scene);
            self.io[queue].withhold(Some(Duration::MAX), station);
        }
        self.io.push(self.admin);
        self.io
    }

    /// Closes any one I/O queue, and at once connects its id again.
    pub fn replace_queue(
        &mut self,
        station: &Station,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Result<(), End> {
        let queue = scene.rng.usize(..self.io.len());
        self.abandon(queue, false, workload, scene);
        self.io[queue] =
            Connection::dial(station, &self.options, queue as u16 + 1, self.id, scene.now)?;
        self.io[queue].is_replacement = true;
        Ok(())
    }

    /// Starts a reset or a shutdown of a live controller.
    pub fn disable(
        &mut self,
        shuts_down: bool,
        silence: Option<&Station>,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Vec<Connection> {
        let volumes = scene.reference.volumes.iter();
        let configuration;
        (self.stage, configuration) = match shuts_down {
            true => (
                Stage::Shutdown(scene.now, volumes.map(|it| it.begin_flush()).collect()),
                SHUTTING_DOWN,
            ),
            false => (Stage::Reset, DISABLED),
        };
        self.status_at = Some(Duration::MAX);
        self.left_a_connect |= silence.is_some() && self.is_joining();
        self.admin
            .queue
            .submit(Request::set_property(CC, configuration))
            .unwrap();
        self.end_io(silence, workload, scene)
    }
}

/// Stops each QP or socket behind the back of the host, which therefore tells the peer nothing.
fn mute(mut connections: Vec<Connection>, silence: Option<&Station>) -> Vec<Connection> {
    let Some(station) = silence else {
        return Vec::new();
    };
    for connection in &mut connections {
        match connection.qp {
            Some(qp) => station.adapter.break_qp(qp),
            None => connection.queue.lose_socket(),
        }
    }
    connections
}

/// All hosts send theirs together, which leaves long quiet times to skip.
fn next_keep_alive(now: Duration) -> Duration {
    let period = KEEP_ALIVE.as_secs() * 3 / 4;
    seconds((now.as_secs() / period + 1) * period)
}

fn expect_success(reply: &Reply) -> Result<(), End> {
    match status_of(reply) {
        SUCCESS => Ok(()),
        status => Err(Promise::NoDisturbance
            .broken(format_args!(
                "a Fabrics or admin command ended with {status:#x}"
            ))
            .into()),
    }
}
