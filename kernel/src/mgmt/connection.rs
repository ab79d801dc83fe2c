//! One socket's life: listen, shake hands, read one request, reply, close.

use alloc::vec;
use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use nvmf::Origin;
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::IpAddress;

use super::Appliance;
use super::api::{Api, NEEDS_TLS, NO_RANDOM_SOURCE, Route, UNAUTHORIZED, may_change, volume_in};
use super::apply::{NO_MEMORY, Options, Outcome};
use super::firmware;
use super::http::{CONTINUE, Head, MAX_HEAD, Problem, Status};
use super::reply::{Manner, Reply};
use super::stream::Stream;
use super::tls::HANDSHAKE;
use drivers::DriveQueue;

/// A head is read where it lies, so the buffer holds the largest with room to spare.
const BUFFER_SIZE: usize = MAX_HEAD + (4 << 10);
/// For a ClientHello and its answer, for a whole head, and for any progress with a body or a reply.
const PATIENCE: Duration = Duration::from_secs(5);
/// For a whole body, a change, or a whole reply.
const LONGEST_STAGE: Duration = Duration::from_secs(60);
/// What a client sends after its reply is dropped for this long. A reset could cost it the reply.
const LINGER: Duration = Duration::from_secs(2);
/// A reset to a peer that answers no ARP request never leaves.
const RESET_TIME: Duration = Duration::from_millis(50);
/// How long the refusal of a wrong token is held back.
const PENALTY: Duration = Duration::from_secs(1);
/// How long the right token waits if its address has sent a wrong one. Otherwise a moment's silence
/// would tell a guesser to move on.
const PACE: Duration = Duration::from_millis(100);
/// A client's first flight after the server's has at most this many records, its request included.
const FIRST_RECORDS: u8 = 4;

/// A restart waits this long, so that its reply gets out.
const RESTART_DELAY: Duration = Duration::from_millis(300);

const TOO_SLOW: Problem = Status::TooSlow.because(
    "the request did not arrive in time",
    "send it without pauses of 5 seconds",
);
const CUT_SHORT: Problem =
    Status::BadRequest.because("the request ended early", "send all of it before closing");
const BUSY: Problem = Status::Busy.because("another change is under way", "try again");
const RESTARTING: Problem =
    Status::Busy.because("the appliance is restarting", "try again when it is back");
const UPGRADING: Problem =
    Status::Busy.because("an upgrade is under way", "try again when it has ended");
const UNFINISHED: Problem = Status::Unfinished.because(
    "the change still waits for commands or drives",
    "watch `configuration` in the status to see how it ends",
);
const STALE: Problem = Status::Stale.because(
    "the configuration is not the one that the request expects: \
     it has been changed since, or the appliance has restarted",
    "look at the running configuration, add its changes to the file, and apply again",
);

enum Stage {
    /// On this port, if on any.
    Listening(Option<u16>),
    /// Until its ClientHello has been answered.
    Hello,
    /// So many bytes have been looked at.
    Head(usize),
    /// It has sent a wrong token, and waits for the refusal.
    Penalised(Manner),
    /// It has sent the right token from a suspect address. It keeps its socket, whoever else comes.
    Paced,
    Body(Upload),
    Applying(Manner),
    /// It sends a firmware or has asked for the last one, and waits for the outcome.
    Upgrading(Manner),
    Replying(Reply),
    /// The socket holds the last of the reply.
    Closing,
    Resetting,
}

struct Upload {
    file: Vec<u8>,
    length: usize,
    options: Options,
    manner: Manner,
}

/// What a connection would lose if it had to make way, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Claim {
    /// It has its reply.
    Nothing,
    /// It has sent a wrong token.
    Refusal,
    /// It may yet show the right one.
    Request,
}

pub(super) struct Connection {
    socket: SocketHandle,
    stream: Stream,
    peer: Option<IpAddress>,
    stage: Stage,
    /// When the stage began, and when the client last sent or took anything.
    since: Duration,
    heard: Duration,
    unacknowledged: usize,
    /// How often TLS has taken bytes in this stage.
    reads: u8,
    /// Whether its ClientHello had a name that follows from a token. That is no proof, since anyone
    /// on the path can copy it.
    is_expected: bool,
    has_shown_token: bool,
    /// Whether that token opens everything.
    may_change: bool,
}

impl Connection {
    pub fn new(sockets: &mut SocketSet<'static>) -> Self {
        let buffer = || SocketBuffer::new(vec![0; BUFFER_SIZE]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        Self {
            socket: sockets.add(socket),
            stream: Stream::default(),
            peer: None,
            stage: Stage::Listening(None),
            since: Duration::ZERO,
            heard: Duration::ZERO,
            unacknowledged: 0,
            reads: 0,
            is_expected: false,
            has_shown_token: false,
            may_change: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Listening(_))
    }

    pub fn is_spare(&self) -> bool {
        matches!(self.stage, Stage::Listening(_) | Stage::Resetting)
    }

    /// Whether it has the one place for a file, from the head to the outcome.
    pub fn is_uploading(&self) -> bool {
        matches!(
            self.stage,
            Stage::Body(_) | Stage::Applying(_) | Stage::Upgrading(_)
        )
    }

    pub fn awaits_adapter(&self) -> bool {
        matches!(&self.stage, Stage::Replying(reply) if reply.awaits_adapter())
    }

    pub fn origin(&self) -> Option<Origin> {
        self.peer.filter(|_| !self.is_spare()).map(Origin::of)
    }

    pub fn is_expected(&self) -> bool {
        self.is_expected
    }

    /// Whether it has shown the token that only reads.
    pub fn is_reader(&self) -> bool {
        self.has_shown_token && !self.may_change && !self.is_spare()
    }

    /// When its stage began.
    pub fn since(&self) -> Duration {
        self.since
    }

    /// Whether it has a record for [`shake_hands`](Self::shake_hands).
    pub fn awaits_handshake(&self) -> bool {
        let session = self.stream.session.as_ref();
        matches!(self.stage, Stage::Hello) && session.is_some_and(|it| it.record().is_some())
    }

    /// Its claim to the socket. `None` if it need not make way.
    pub fn claim(&self, sockets: &SocketSet<'static>) -> Option<Claim> {
        let has_bytes = || sockets.get::<Socket>(self.socket).can_recv();
        let claim = match self.stage {
            Stage::Closing if self.unacknowledged == 0 => Claim::Nothing,
            Stage::Penalised(_) => Claim::Refusal,
            _ if self.has_shown_token || self.is_spare() => return None,
            // Its first bytes have come, and are read within a few turns.
            Stage::Hello if self.reads == 0 && has_bytes() => return None,
            Stage::Head(0) if self.reads < FIRST_RECORDS && has_bytes() => return None,
            _ => Claim::Request,
        };
        Some(claim)
    }

    /// Gives the socket up. A client with a wrong token is told nothing, since a reset would let
    /// it try the next one at once.
    pub fn make_way(&mut self, now: Duration, sockets: &mut SocketSet<'static>, port: Option<u16>) {
        let socket: &mut Socket = sockets.get_mut(self.socket);
        match (&self.stage, port) {
            (Stage::Penalised(_), Some(_)) => self.listen(now, socket, port),
            _ => self.reset(now, sockets),
        }
    }

    /// Forgets the last client, without a word to it.
    fn listen(&mut self, now: Duration, socket: &mut Socket<'_>, port: Option<u16>) {
        socket.abort();
        let listens = port.filter(|&port| socket.listen(port).is_ok());
        self.enter(Stage::Listening(listens), now);
    }

    fn reset(&mut self, now: Duration, sockets: &mut SocketSet<'static>) {
        sockets.get_mut::<Socket>(self.socket).abort();
        self.enter(Stage::Resetting, now);
    }

    fn enter(&mut self, stage: Stage, now: Duration) {
        (self.stage, self.since, self.heard) = (stage, now, now);
        self.reads = 0;
        if self.is_spare() {
            self.stream = Stream::default();
        }
    }

    fn has_stalled(&self, now: Duration) -> bool {
        now >= self.heard + PATIENCE || now >= self.since + LONGEST_STAGE
    }

    /// Follows the socket's state, which is cheap. Returns whether the socket has news to send.
    pub fn tend(
        &mut self,
        now: Duration,
        sockets: &mut SocketSet<'static>,
        port: Option<u16>,
        has_tls: bool,
    ) -> bool {
        let socket: &mut Socket = sockets.get_mut(self.socket);
        if mem::replace(&mut self.unacknowledged, socket.send_queue()) > socket.send_queue() {
            self.heard = now;
        }
        // A reset during the handshake puts the socket back to listening.
        let is_over = !socket.is_open() || socket.state() == State::Listen;
        let must_end = match self.stage {
            Stage::Listening(_) if !is_over => {
                (self.is_expected, self.has_shown_token) = (false, false);
                self.peer = socket.remote_endpoint().map(|peer| peer.addr);
                self.enter(
                    if has_tls {
                        Stage::Hello
                    } else {
                        Stage::Head(0)
                    },
                    now,
                );
                false
            }
            Stage::Listening(current) if current == port && socket.is_open() == port.is_some() => {
                false
            }
            Stage::Resetting
                if socket.remote_endpoint().is_some() && now < self.since + RESET_TIME =>
            {
                false
            }
            // The outcome is still to be collected.
            Stage::Applying(_) => false,
            _ if is_over => {
                self.listen(now, socket, port);
                false
            }
            Stage::Hello | Stage::Head(_) => {
                socket.state() == State::SynReceived && now >= self.since + PATIENCE
            }
            Stage::Replying(_) => self.has_stalled(now),
            Stage::Closing => {
                let dropped = socket.recv(|bytes| (bytes.len(), bytes.len()));
                let has_lingered = self.unacknowledged == 0 && now >= self.heard + LINGER;
                if !has_lingered && !self.has_stalled(now) {
                    return dropped.is_ok_and(|count| count > 0);
                }
                true
            }
            _ => false,
        };
        if must_end {
            self.reset(now, sockets);
        }
        must_end
    }

    /// Does the next piece of the request's work. Returns whether there was one.
    pub fn serve<Q: DriveQueue>(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        api: &mut Api<Q>,
        another_uploads: bool,
    ) -> bool {
        let mut has_moved = false;
        let next = match &mut self.stage {
            Stage::Hello => {
                let socket = appliance.sockets().get_mut(self.socket);
                has_moved = self.gather_hello(socket, api);
                self.give_up_on_hello(now, socket, api)
            }
            Stage::Head(_) => {
                has_moved = self.stream.pull(appliance.sockets().get_mut(self.socket));
                self.reads = self.reads.saturating_add(has_moved.into());
                self.read_head(now, appliance, api, another_uploads)
            }
            Stage::Paced if now < self.since + PACE => None,
            Stage::Paced => self.read_head(now, appliance, api, another_uploads),
            Stage::Body(_) => return self.read_body(now, appliance, api),
            &mut Stage::Upgrading(manner) => {
                has_moved = self.pass_firmware_on(now, appliance);
                match appliance.slots_mut().take_outcome() {
                    Some(Ok(slot)) => Some(Stage::Replying(Reply::json(
                        Status::Ok,
                        firmware::accepted(slot),
                        None,
                        manner,
                    ))),
                    Some(Err(fault)) => Some(refuse(fault.into(), manner)),
                    None => (!appliance.slots().has_job()).then(|| refuse(CUT_SHORT, manner)),
                }
            }
            &mut Stage::Penalised(manner) => {
                (now >= self.since + PENALTY).then(|| refuse(UNAUTHORIZED, manner))
            }
            &mut Stage::Applying(manner) => match api.changes.take_outcome() {
                Some(Outcome { status, body, etag }) => Some(Stage::Replying(Reply::json(
                    status,
                    body,
                    Some(&etag),
                    manner,
                ))),
                None => (now >= self.since + LONGEST_STAGE).then(|| refuse(UNFINISHED, manner)),
            },
            Stage::Replying(reply) => {
                let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
                let has_room = socket.can_send();
                let has_written = has_room && reply.write_slice(now, appliance, api);
                let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
                has_moved = has_written | reply.send(&mut self.stream, socket);
                let is_done = reply.is_sent() || !self.stream.can_reply();
                let is_closed = is_done && self.stream.close(socket);
                self.unacknowledged = socket.send_queue();
                is_closed.then_some(Stage::Closing)
            }
            Stage::Listening(_) | Stage::Closing | Stage::Resetting => None,
        };
        next.map(|stage| self.advance(stage, now, api)).is_some() || has_moved
    }

    /// Collects a record of the ClientHello, which is cheap. Returns whether anything moved.
    fn gather_hello<Q>(&mut self, socket: &mut Socket<'_>, api: &Api<Q>) -> bool {
        if self.stream.session.is_none() && socket.peek(1) == Ok(&[HANDSHAKE]) {
            self.stream.session = Some(Default::default());
            // A socket that a reset has put back to listening may have another peer by now.
            self.peer = socket.remote_endpoint().map(|peer| peer.addr);
        }
        let has_moved = self.stream.gather(socket);
        self.reads = self.reads.saturating_add(has_moved.into());
        let record = self.stream.session.as_ref().and_then(|it| it.record());
        self.is_expected |= has_moved && record.is_some_and(|it| api.identity.expects(it));
        has_moved
    }

    /// A plain request is refused unread, so it cannot be used to try a token.
    fn give_up_on_hello<Q>(
        &self,
        now: Duration,
        socket: &Socket<'_>,
        api: &Api<Q>,
    ) -> Option<Stage> {
        let is_plain = self.stream.session.is_none() && socket.can_recv();
        let problem = match is_plain {
            true if api.platform.has_random_source() => NEEDS_TLS,
            true => NO_RANDOM_SOURCE,
            _ if self.stream.has_ended(socket) && !self.awaits_handshake() => CUT_SHORT,
            _ if now >= self.since + PATIENCE => TOO_SLOW,
            _ => return None,
        };
        Some(refuse(problem, Manner::PLAIN))
    }

    /// Does the dear part of the handshake, or a part of making the certificate that it needs.
    pub fn shake_hands<Q>(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        api: &mut Api<Q>,
    ) {
        let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
        let address = socket.local_endpoint().map(|local| local.addr);
        let config = match (&appliance.config().management, address) {
            (Some(management), Some(address)) if api.platform.has_random_source() => {
                match api.identity.prepare(management, address.into()) {
                    Ok(None) => return,
                    outcome => outcome.ok().flatten(),
                }
            }
            _ => None,
        };
        let session = self.stream.session.get_or_insert_default();
        session.greet(config);
        if session.has_keys() {
            self.enter(Stage::Head(0), now);
        }
        self.stream.flush(appliance.sockets().get_mut(self.socket));
    }

    fn advance<Q>(&mut self, stage: Stage, now: Duration, api: &mut Api<Q>) {
        if let Stage::Replying(reply) = &stage
            && self.stream.can_reply()
        {
            *api.replies.entry(reply.status.names().0).or_default() += 1;
        }
        self.enter(stage, now);
    }

    /// Takes nothing out of the stream but the head, so no body is read without a token.
    fn read_head<Q>(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        api: &mut Api<Q>,
        another_uploads: bool,
    ) -> Option<Stage> {
        let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
        let arrived = self.stream.peek(socket).len();
        if matches!(self.stage, Stage::Head(seen) if seen == arrived) {
            let problem = match self.stream.has_ended(socket) {
                true => Some(CUT_SHORT),
                false => (now >= self.since + PATIENCE).then_some(TOO_SLOW),
            };
            return problem.map(|problem| refuse(problem, Manner::PLAIN));
        }
        let has_waited = matches!(self.stage, Stage::Paced);
        self.stage = Stage::Head(arrived);
        let bytes = self.stream.peek(socket)[..arrived.min(MAX_HEAD)].to_vec();
        let head = match Head::parse(&bytes) {
            Ok(head) => head?,
            Err(problem) => return Some(refuse(problem, Manner::PLAIN)),
        };
        // A socket that a reset has put back to listening may have another peer by now.
        self.peer = socket.remote_endpoint().map(|peer| peer.addr);

        let manner = Manner::of(&head);
        let management = appliance.config().management.as_ref();
        let route = Route::of(&head, management);
        self.has_shown_token = !matches!(route, Err(UNAUTHORIZED) | Ok(Route::Page(..)));
        self.may_change = may_change(&head, management);
        // Both leave the head in the stream, so that the window does not tell them apart.
        if matches!(route, Err(UNAUTHORIZED)) && head.bearer.is_some() {
            api.wrong_tokens.record(self.peer?, now);
            return Some(Stage::Penalised(manner));
        } else if self.has_shown_token && !has_waited && api.wrong_tokens.suspects(self.peer?) {
            return Some(Stage::Paced);
        }
        let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
        self.stream.consume(socket, head.size);
        let (is_changing, revision) = (api.changes.is_under_way(), &mut api.changes.revision);
        let running = appliance.config();
        let mut is_stale =
            || (head.if_match).is_some_and(|it| !revision.follow(running).matches(it));
        let reply = match route {
            Err(problem) => return Some(refuse(problem, manner)),
            Ok(Route::Page(content_type, content)) => Reply::page(content_type, content, manner),
            Ok(route) if route.runs_alone() && api.restart_at.is_some() => {
                return Some(refuse(RESTARTING, manner));
            }
            Ok(route) if route.runs_alone() && appliance.slots().is_busy() => {
                return Some(refuse(UPGRADING, manner));
            }
            Ok(route) if route.runs_alone() && (another_uploads || is_changing) => {
                return Some(refuse(BUSY, manner));
            }
            Ok(Route::Upgrade(..) | Route::Rollback) if !api.changes.lasting.is(running) => {
                return Some(refuse(firmware::UNSAVED, manner));
            }
            Ok(Route::Upgrade(..) | Route::Rollback)
                if (appliance.awaiting_restart(running).iter())
                    .any(|it| it.ends_with("network")) =>
            {
                return Some(refuse(firmware::MOVING, manner));
            }
            Ok(route @ (Route::Upgrade(..) | Route::Rollback)) => {
                log::info!("management: {} asks for another firmware", self.peer?);
                let (unserved, slots) = (appliance.overview().unserved, appliance.slots_mut());
                let begun = match route {
                    Route::Upgrade(length, digest) => {
                        slots.begin_upgrade((length, digest), unserved, now)
                    }
                    _ => slots.begin_rollback(unserved),
                };
                if begun.is_ok() && head.expects_continue {
                    (self.stream).send(appliance.sockets().get_mut(self.socket), CONTINUE);
                }
                return Some(begun.map_or_else(
                    |it| refuse(it.into(), manner),
                    |()| Stage::Upgrading(manner),
                ));
            }
            // From here to its outcome, a PUT keeps every other change out.
            Ok(Route::Config | Route::Apply(..)) if is_stale() => {
                return Some(refuse(STALE, manner));
            }
            Ok(route @ (Route::Volumes | Route::DeleteVolume)) => {
                let deleted =
                    volume_in(head.query).filter(|_| matches!(route, Route::DeleteVolume));
                api.changes.begin_listing(deleted, self.peer);
                return Some(Stage::Applying(manner));
            }
            Ok(Route::Status) => Reply::status(revision.follow(running), &*api.platform, manner),
            Ok(Route::Log(from)) => Reply::log(revision, from, manner),
            Ok(Route::Reboot) => {
                log::info!("management: {} asks for a restart", self.peer?);
                api.restart_at.get_or_insert(now + RESTART_DELAY);
                Reply::json(Status::Ok, r#"{"restarting":true}"#.into(), None, manner)
            }
            Ok(Route::Config) => Reply::config(revision.follow(running), manner),
            Ok(Route::Metrics) => Reply::metrics(revision.follow(running), now, appliance, manner),
            Ok(Route::Apply(length, options)) => {
                let mut file = Vec::new();
                let fits = api.platform.set_aside(length) && file.try_reserve_exact(length).is_ok();
                api.platform.set_aside(0);
                if !fits {
                    return Some(refuse(NO_MEMORY, manner));
                }
                if head.expects_continue {
                    let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
                    self.stream.send(socket, CONTINUE);
                }
                return Some(Stage::Body(Upload {
                    file,
                    length,
                    options,
                    manner,
                }));
            }
        };
        Some(Stage::Replying(reply))
    }

    /// Returns whether there is work, which a job always is.
    fn pass_firmware_on(&mut self, now: Duration, appliance: &mut dyn Appliance) -> bool {
        let room = appliance.slots().room();
        let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
        let has_pulled = room > 0 && self.stream.pull(socket);
        let arrived = self.stream.peek(socket);
        let bytes = arrived[..arrived.len().min(room)].to_vec();
        if !bytes.is_empty() {
            self.stream.consume(socket, bytes.len());
            appliance.slots_mut().take(&bytes, now);
        }
        has_pulled || appliance.slots().has_job()
    }

    fn read_body<Q>(
        &mut self,
        now: Duration,
        appliance: &mut dyn Appliance,
        api: &mut Api<Q>,
    ) -> bool {
        let has_stalled = self.has_stalled(now);
        let Stage::Body(upload) = &mut self.stage else {
            return false;
        };
        let socket: &mut Socket = appliance.sockets().get_mut(self.socket);
        let has_pulled = self.stream.pull(socket);
        let bytes = self.stream.peek(socket);
        let count = bytes.len().min(upload.length - upload.file.len());
        upload.file.extend_from_slice(&bytes[..count]);
        self.stream.consume(socket, count);
        let next = match has_pulled || count > 0 {
            _ if upload.file.len() == upload.length => {
                (api.changes).begin(mem::take(&mut upload.file), upload.options, self.peer);
                Stage::Applying(upload.manner)
            }
            false if self.stream.has_ended(socket) => refuse(CUT_SHORT, upload.manner),
            _ if has_stalled => refuse(TOO_SLOW, upload.manner),
            false => return false,
            true => {
                self.heard = now;
                return true;
            }
        };
        self.advance(next, now, api);
        true
    }
}

fn refuse(problem: Problem, manner: Manner) -> Stage {
    Stage::Replying(Reply::refusal(problem, manner))
}
