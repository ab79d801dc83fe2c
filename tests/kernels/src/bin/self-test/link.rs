//! A trial between two machines. Each has a connection of its own, since it may break one.

use core::time::Duration;

use boot::clock;
use boot::erdma::Bar0;
use erdma::cm::ConnectionId;
use erdma::{
    Access, Completion, Cq, CqOptions, Device, Error, Memory, Mode, Payload, Pd, Qp, QpOptions,
    QpState, Region, Remote, Request, Result,
};
use test_kernels::{Node, Station, within};

use crate::report::Report;

/// How long the adapter or the peer gets for one step.
pub const REPLY_TIME: Duration = Duration::from_secs(30);
pub const BUFFER_SIZE: usize = 32 << 10;
/// Both rings have more pages than a command can name, so both need a table.
pub const SEND_WQEBBS: usize = 1024;
pub const RECEIVES: usize = 1024;

pub struct Queues {
    pub qp: Qp<Bar0>,
    pub cq: Cq<Bar0>,
}

impl Queues {
    pub fn new(device: &mut Device<Bar0>, pd: &Pd, options: QpOptions) -> Result<Self> {
        let cq = device.wait(device.create_cq(CqOptions::new(options.cq_entries())))?;
        let qp = device.wait(device.create_qp(pd, cq.handle(), options))?;
        Ok(Self { qp, cq })
    }
}

type Play = fn(&mut Link) -> Result<()>;
/// One side's part in a trial, and how it should end.
type Part = (Play, Result<()>);

/// A side with no part only lends its buffer, so it has nothing to report.
pub struct Trial {
    pub assumption: &'static str,
    /// The mode that it is about, if not both.
    pub mode: Option<Mode>,
    pub leader: Option<Part>,
    pub follower: Option<Part>,
}

impl Trial {
    /// A trial in which the leader alone acts.
    pub const fn led(assumption: &'static str, part: Play, expected: Result<()>) -> Self {
        Self::of(assumption, Some((part, expected)), None)
    }

    pub const fn of(
        assumption: &'static str,
        leader: Option<Part>,
        follower: Option<Part>,
    ) -> Self {
        Self {
            assumption,
            mode: None,
            leader,
            follower,
        }
    }

    pub const fn only_in(self, mode: Mode) -> Self {
        let mode = Some(mode);
        Self { mode, ..self }
    }

    pub fn run(&self, station: &mut Station, port: u16, report: &mut Report) {
        let own = if station.leads() {
            self.leader
        } else {
            self.follower
        };
        let (part, expected) = own.unwrap_or((|_| Ok(()), Ok(())));
        let seen = play(station, port, part);
        if own.is_some() || seen != expected {
            report.expect(self.assumption, seen, expected);
        }
        while let Some(event) = station.node.device.poll_event() {
            boot::log::info!("seen: the asynchronous event {event:?}");
        }
    }
}

fn play(station: &mut Station, port: u16, part: Play) -> Result<()> {
    let node = &mut station.node;
    let queues = Queues::new(
        &mut node.device,
        &node.pd,
        QpOptions::new(SEND_WQEBBS, RECEIVES),
    )?;
    let (memory, region) = node.create_buffer(BUFFER_SIZE, Access::all())?;
    let (connection, theirs) = station.meet(&queues.qp, port, &region.remote().to_bytes())?;
    // In RoCEv2 mode, zeros follow.
    let theirs = theirs
        .first_chunk()
        .ok_or(Error::Protocol("a bad greeting"))?;

    let mut link = Link {
        node: &mut station.node,
        queues,
        memory,
        region,
        peer: Remote::from_bytes(*theirs),
    };
    let outcome = part(&mut link);
    let Link {
        queues,
        region: _in_use,
        ..
    } = link;
    hang_up(station, &queues.qp, connection);
    outcome
}

/// Ends a connection. The leader's part ends last, so the follower waits for it to begin.
pub fn hang_up(station: &mut Station, qp: &Qp<Bar0>, connection: ConnectionId) {
    if !station.leads() {
        within(REPLY_TIME, || {
            station.node.step();
            (qp.handle().state() != QpState::ReadyToSend).then_some(())
        });
    }
    station.node.disconnect(connection);
}

/// A fresh connection with no receive posted, and a buffer on each side that allows everything.
pub struct Link<'a> {
    pub node: &'a mut Node,
    pub queues: Queues,
    pub memory: Memory,
    pub region: Region,
    pub peer: Remote,
}

impl Link<'_> {
    /// Takes the next completion.
    pub fn complete(&mut self) -> Result<Completion> {
        let Queues { qp, cq } = &mut self.queues;
        let completion = within(REPLY_TIME, || {
            self.node.step();
            cq.poll()
        });
        let completion = completion.ok_or(Error::Timeout("a completion"))?;
        qp.complete(&completion)?;
        completion.status().map_err(Error::Work)?;
        Ok(completion)
    }

    /// Posts a request, signalled, and takes the next completion.
    pub fn run(&mut self, request: Request) -> Result<()> {
        self.queues.qp.post_batch([request.signalled()])?;
        self.complete().map(drop)
    }

    /// Sends a few bytes.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.run(Request::send(Payload::Inline(bytes)))
    }

    /// Receives up to `size` bytes at the start of the buffer.
    pub fn receive(&mut self, size: usize) -> Result<Completion> {
        self.queues.qp.post_receive(self.region.sge(..size)?, 0)?;
        self.queues.qp.ring();
        self.complete()
    }

    /// Lets time pass, with the device and the network running.
    pub fn idle(&mut self, time: Duration) {
        let end = clock::now() + time;
        while clock::now() < end {
            self.node.step();
            clock::delay(Duration::from_millis(1));
        }
    }
}

/// Turns a comparison of data into a trial's outcome.
pub fn verify(same: bool) -> Result<()> {
    same.then_some(()).ok_or(Error::Garbage("wrong data"))
}
