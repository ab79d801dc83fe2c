//! One controller of a host, from its first SYN on. It never waits for the appliance.

use std::time::Duration;

use erdma_model::Function;

use crate::commands::{Commands, Sent};
use crate::harness::*;
use crate::reference::Covered;
use crate::scene::{Breach, Promise, Scene, tell};
use crate::tally::Count;
use crate::workload::{Doubt, Lineage, Workload};

const KEEP_ALIVE: Duration = seconds(4);
/// Until keep-alives start, only this tells a host that the appliance has gone.
const CONNECT_PATIENCE: Duration = seconds(12);
const ADMIN_ENTRIES: u16 = 8;
/// How soon the appliance must have acted on a FIN that reached it.
const FIN_GRACE: Duration = crate::appliance::LONGEST_CORE_DELAY.saturating_mul(5);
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
    /// The host chose to leave, or was told to try again.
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
    is_connected: bool,
    sent: Vec<(u16, Sent)>,
}

impl Connection {
    fn dial(
        station: &Station,
        options: &ControllerOptions,
        queue_id: u16,
        controller: u16,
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
            is_connected: false,
            sent: Vec::new(),
        })
    }

    fn poll(&mut self, scene: &mut Scene) -> Result<Option<Reply>, End> {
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
    /// With what each volume must have made durable.
    Shutdown(Vec<Covered>),
}

pub struct Path {
    options: ControllerOptions,
    stage: Stage,
    io: Vec<Connection>,
    admin: Connection,
    id: u16,
    begun: Duration,
    resets: u32,
    /// One that it forgot at a reset may have been overtaken, and hold its queue's id.
    left_a_connect: bool,
    /// Until the appliance hears of its close, the old queue holds the id.
    replaced_a_queue: bool,
    in_capsule: bool,
    keep_alive_at: Duration,
    keep_alive_id: Option<u16>,
    /// When to read CSTS, while a reset or a shutdown is under way.
    status_at: Option<Duration>,
}

impl Path {
    pub fn begin(station: &Station, name: &str, scene: &mut Scene) -> Result<Self, End> {
        let mut options = ControllerOptions::new(TARGET, SUBSYSTEM);
        if scene.one_in(3) {
            options.target = TCP_TARGET;
            options.tcp = Some(nvmf::tcp::Settings {
                header_digest: scene.rng.bool(),
                data_digest: scene.rng.bool(),
                alignment: scene.pick(&[0, 0, 3, 31]),
            });
        }
        options.host = name.into();
        options.keep_alive = KEEP_ALIVE.as_millis() as u32;
        options.io_queues = scene.pick(&[1, 1, 2, 3]);
        options.io_entries = scene.pick(&[2, 4, 8, 8, 24]);
        Ok(Self {
            admin: Connection::dial(station, &options, 0, 0xffff)?,
            options,
            stage: Stage::Connect,
            io: Vec::new(),
            id: 0,
            begun: scene.now,
            resets: 0,
            left_a_connect: false,
            replaced_a_queue: false,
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

    /// Whether a fault of the appliance may have ended it.
    pub fn is_troubled(&self, scene: &Scene) -> bool {
        Some(self.begun) <= scene.troubled_until
    }

    fn is_roce(&self, scene: &Scene) -> bool {
        scene.is_roce && self.options.tcp.is_none()
    }

    pub fn is_idle(&self) -> bool {
        self.io.iter().all(|it| it.sent.is_empty())
    }

    pub fn has_timer_due(&self, now: Duration) -> bool {
        now >= self.keep_alive_at || self.status_at.is_some_and(|at| now >= at)
    }

    /// Takes the replies that have come, and sends the admin commands that follow from them.
    pub fn step(
        &mut self,
        station: &Station,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Result<(), End> {
        let is_troubled = self.is_troubled(scene);
        let heard_by = match self.keep_alive_at {
            Duration::MAX => self.begun + CONNECT_PATIENCE,
            next if self.keep_alive_id.is_some() => next + KEEP_ALIVE,
            _ => Duration::MAX,
        };
        if is_troubled && scene.now > heard_by {
            return Err(End::Left);
        }
        let may_hold_an_id = self.left_a_connect
            || self.replaced_a_queue && self.is_roce(scene) && scene.may_miss_datagrams;
        for connection in &mut self.io {
            while let Some(reply) = connection.poll(scene)? {
                if !std::mem::replace(&mut connection.is_connected, true) {
                    let status = status_of(&reply);
                    if is_troubled && status != SUCCESS
                        || may_hold_an_id && status == SEQUENCE_ERROR
                    {
                        return Err(End::Left);
                    }
                    expect_success(&reply)?;
                    continue;
                }
                let index = connection.sent.iter().position(|(id, _)| *id == reply.id());
                let (id, sent) = connection.sent.swap_remove(index.unwrap());
                tell!(
                    scene.now,
                    "controller {} ends {id:#x} with {:?}",
                    self.id,
                    reply.status()
                );
                workload.answered(sent, &reply, scene)?;
            }
        }
        while let Some(reply) = self.admin.poll(scene)? {
            expect_success(&reply)?;
            if self.keep_alive_id.take_if(|id| *id == reply.id()).is_none() {
                self.advance(&reply, station, scene)?;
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

    fn advance(&mut self, reply: &Reply, station: &Station, scene: &mut Scene) -> Result<(), End> {
        let (result, enable) = (reply.result(), Request::set_property(CC, ENABLED));
        // A reply to CC's write has no result. Bit 0 of CSTS is ready, and bit 1 is fatal.
        let is_status = self.status_at.take().is_none();
        let (stage, request) = match &self.stage {
            Stage::Connect => {
                self.id = result as u16;
                scene.tally[Count::Controller] += 1;
                scene.tally[Count::TcpController] += u64::from(self.options.tcp.is_some());
                scene.tally[Count::RoceController] += u64::from(self.is_roce(scene));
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
                    self.io
                        .push(Connection::dial(station, &self.options, queue_id, self.id)?);
                }
                self.stage = Stage::Live;
                return Ok(());
            }
            Stage::Reset if is_status && result & 1 == 0 => {
                self.resets += 1;
                (Stage::Enable, enable)
            }
            Stage::Shutdown(covered) if is_status && result & 0xc == 8 => {
                let volumes = scene.reference.volumes.iter_mut().zip(covered);
                for (volume, covered) in
                    volumes.filter(|it| result & 2 == 0 && !it.0.may_be_stranded)
                {
                    volume.end_flush(covered, &mut scene.tally)?;
                }
                return Err(End::Left);
            }
            Stage::Reset | Stage::Shutdown(_) | Stage::Live => {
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

    /// Gives up on a queue's commands. The appliance hears of it at once, or by keep-alive.
    fn abandon(
        &mut self,
        queue: usize,
        silently: bool,
        workload: &mut Workload,
        scene: &mut Scene,
    ) {
        let is_prompt = !silently && scene.now < self.begun + ARP_LIFETIME;
        let expired = scene.now + 2 * KEEP_ALIVE;
        let noticed = if is_prompt {
            scene.now + FIN_GRACE
        } else {
            expired
        };
        let doubt = Doubt {
            left_by: self.lineage(queue),
            died: scene.now,
            noticed,
            surely_noticed: if self.is_roce(scene) {
                expired
            } else {
                noticed
            },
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

    /// Closes any one I/O queue, and at once connects its id again.
    pub fn replace_queue(
        &mut self,
        station: &Station,
        workload: &mut Workload,
        scene: &mut Scene,
    ) -> Result<(), End> {
        let queue = scene.rng.usize(..self.io.len());
        self.abandon(queue, false, workload, scene);
        self.replaced_a_queue = true;
        self.io[queue] = Connection::dial(station, &self.options, queue as u16 + 1, self.id)?;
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
                Stage::Shutdown(volumes.map(|it| it.begin_flush()).collect()),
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
    const CONTROLLER_BUSY: u16 = 0x181;
    match status_of(reply) {
        SUCCESS => Ok(()),
        CONTROLLER_BUSY => Err(End::Left),
        status => Err(Promise::NoDisturbance
            .broken(format_args!(
                "a Fabrics or admin command ended with {status:#x}"
            ))
            .into()),
    }
}
