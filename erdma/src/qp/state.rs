//! The QP state machine, which any core can drive.

use super::roce::{self, Kind};
use crate::abi::command::{IwarpState, ModifyQp, QpTransition, RdmaOpcode, Reflush};
use crate::abi::mpa::CONGESTION_CONTROL_MASK;
use crate::abi::roce::RoceState;
use crate::lifecycle::{Answer, Command, Job, Object, Reply};
use crate::{Error, Pending, Result};
use alloc::sync::{Arc, Weak};
use core::net::SocketAddrV4;
use core::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use spin::Mutex;

/// The state of a QP. A QP that has stopped is not used again, unless it is [reset](crate::Qp::reset).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpState {
    /// Not connected yet. Receives may be posted.
    #[default]
    Idle,
    /// Connected.
    ReadyToSend,
    /// Stopped by an orderly disconnect.
    Closing,
    /// Stopped after a protocol error.
    Terminate,
    /// Stopped for any reason.
    Error,
    /// Joined to its peer, but not sending yet. RoCEv2 mode only.
    ReadyToReceive,
    /// Connected, but starting no request. RoCEv2 mode only.
    Paused,
    /// Between a reset and its restart. RoCEv2 mode only.
    Reset,
}

impl QpState {
    fn is_stopped(self) -> bool {
        matches!(self, Self::Closing | Self::Terminate | Self::Error)
    }
}

/// A TCP connection for a QP to take over. Only kernels that do without [`cm`](crate::cm) need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// This end.
    pub local: SocketAddrV4,
    /// The other end.
    pub peer: SocketAddrV4,
    /// The [`cookie`](QpHandle::cookie) of the peer's QP.
    pub peer_cookie: u32,
    /// The sequence number that follows this end's MPA frame.
    pub send_next: u32,
    /// The sequence number that follows the peer's MPA frame.
    pub receive_next: u32,
    /// The code of the congestion control that the two ends agreed on.
    pub congestion_control: u8,
}

impl Path {
    /// A path whose sequence numbers and congestion control are zero until they are set.
    pub const fn new(local: SocketAddrV4, peer: SocketAddrV4, peer_cookie: u32) -> Self {
        Self {
            local,
            peer,
            peer_cookie,
            send_next: 0,
            receive_next: 0,
            congestion_control: 0,
        }
    }
}

/// What the core that posts shares with the cores that change the state.
#[derive(Default)]
pub(crate) struct Status {
    state: Mutex<QpState>,
    /// Whether `state` is stopped, for the core that must not lock.
    stopped: AtomicBool,
    /// Whether the adapter has said that it is stopped. The lock of `state` guards it.
    stop_confirmed: AtomicBool,
    /// Whether a connection manager has the QP.
    pub booked: AtomicBool,
    pub sends_rung: AtomicU16,
    pub receives_rung: AtomicU16,
}

impl Status {
    pub(super) fn new(state: QpState) -> Self {
        Self {
            state: Mutex::new(state),
            ..Self::default()
        }
    }
}

/// Controls a QP's state while the [`Qp`](crate::Qp) itself is on another core.
///
/// It does not keep the QP alive: once that is dropped, changes fail with [`Error::Gone`].
#[derive(Clone)]
pub struct QpHandle {
    pub(super) object: Weak<Object>,
    pub(crate) status: Arc<Status>,
    pub(super) number: u32,
    pub(super) cookie: u32,
    pub(crate) kind: Kind,
    pub(crate) congestion_control: u8,
}

impl QpHandle {
    /// The QP's number on the adapter.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The value by which the peer's adapter knows this QP.
    pub fn cookie(&self) -> u32 {
        self.cookie
    }

    /// The state last asked for, unless the adapter refused it.
    pub fn state(&self) -> QpState {
        *self.status.state.lock()
    }

    /// Moves an idle QP to [`QpState::ReadyToSend`]. iWARP mode only.
    pub fn connect(&self, path: &Path) -> Pending<()> {
        let congestion_control = path.congestion_control & CONGESTION_CONTROL_MASK as u8;
        let body = ModifyQp {
            transition: QpTransition::new().with_congestion_control(congestion_control),
            peer_cookie: path.peer_cookie,
            remote_address: path.peer.ip().octets(),
            local_address: path.local.ip().octets(),
            local_port: path.local.port().into(),
            remote_port: path.peer.port().into(),
            send_next: path.send_next,
            receive_next: path.receive_next,
        };
        let command = self.iwarp_command(IwarpState::ReadyToSend, body);
        Pending::start(|| match self.kind {
            Kind::Iwarp => self.change(
                |state| state == QpState::Idle,
                QpState::ReadyToSend,
                command,
            ),
            _ => Err(Error::Unsupported("TCP connections in RoCEv2 mode")),
        })
    }

    /// Stops the QP. All its work, and all that is rung later, completes as flushed.
    ///
    /// [`QpState::Error`] can follow any state but a reset. The other two stopped states can follow only
    /// [`QpState::ReadyToSend`].
    pub fn stop(&self, state: QpState) -> Pending<()> {
        Pending::start(|| {
            let code = match state {
                QpState::Closing => IwarpState::Closing,
                QpState::Terminate => IwarpState::Terminate,
                QpState::Error => IwarpState::Error,
                _ => return Err(Error::Invalid("a QP stops in Closing, Terminate or Error")),
            };
            let command = match self.kind {
                Kind::Iwarp => self.iwarp_command(code, ModifyQp::default()),
                _ => roce::plain_command(self.number, RoceState::Error),
            };
            let can_follow = |previous| match previous {
                QpState::Reset => false,
                previous => state == QpState::Error || previous == QpState::ReadyToSend,
            };
            self.change(can_follow, state, command)
        })
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.status.stopped.load(Ordering::Relaxed)
    }

    /// Whether the QP has stopped, or it or its device is gone.
    pub(crate) fn is_over(&self) -> bool {
        self.is_stopped() || self.object().is_err()
    }

    /// Stops the QP unless it has stopped, with nobody waiting for the outcome.
    #[cold]
    pub(crate) fn fail(&self) {
        if !self.is_stopped() {
            drop(self.stop(QpState::Error));
        }
    }

    /// The adapter's object, if commands can still reach it.
    pub(super) fn object(&self) -> Result<Arc<Object>> {
        let open = self.object.upgrade().filter(|qp| qp.context.is_open());
        open.ok_or(Error::Gone)
    }

    fn iwarp_command(&self, state: IwarpState, mut body: ModifyQp) -> Command {
        body.transition.set_qpn(self.number);
        body.transition.set_state(state as u8);
        Command::rdma(RdmaOpcode::ModifyQp, body)
    }

    /// Takes a QP that has been reset to the state of a new one.
    pub(super) fn restart(&self) -> Result<Pending<()>> {
        let (handle, status) = (self.clone(), &self.status);
        status.sends_rung.store(0, Ordering::SeqCst);
        status.receives_rung.store(0, Ordering::SeqCst);
        status.stop_confirmed.store(false, Ordering::SeqCst);
        let (pending, reply) = Pending::new(move |_| {
            handle.set(&mut handle.status.state.lock(), handle.kind.first_state());
            Ok(())
        });
        let commands = self.kind.first_commands(self.number).into_iter();
        let done = move |outcome: Result<()>| reply.send(outcome.map(|()| Answer::default()));
        self.object()?.run_in_turn(commands, done);
        Ok(pending)
    }

    pub(super) fn change(
        &self,
        can_follow: impl FnOnce(QpState) -> bool,
        next: QpState,
        command: Command,
    ) -> Result<Pending<()>> {
        let object = self.object()?;
        let (pending, reply) = Pending::new(|_| Ok(()));

        // The lock keeps the commands in the order of the states.
        let mut state = self.status.state.lock();
        let previous = *state;
        if !can_follow(previous) {
            return Err(Error::WrongState);
        }
        self.set(&mut state, next);
        let (handle, alive) = (self.clone(), object.clone());
        let job = Job::new(command, (), move |outcome| {
            handle.modified(previous, next, outcome, reply);
            drop(alive);
        });
        object.context.submit(job);
        Ok(pending)
    }

    fn set(&self, state: &mut QpState, next: QpState) {
        *state = next;
        (self.status.stopped).store(next.is_stopped(), Ordering::SeqCst);
    }

    fn modified(&self, previous: QpState, next: QpState, outcome: Result<Answer>, reply: Reply) {
        match outcome {
            Ok(_) if next.is_stopped() => {
                let state = self.status.state.lock();
                self.status.stop_confirmed.store(true, Ordering::Relaxed);
                drop(state);
                return self.flush(reply);
            }
            Err(Error::Refused { .. }) => {
                let mut state = self.status.state.lock();
                if *state == next {
                    self.set(&mut state, previous);
                }
            }
            _ => {}
        }
        reply.send(outcome);
    }

    /// The adapter may yet fail to stop the QP. If it does stop it, a flush follows anyway.
    #[cold]
    pub(super) fn flush_late_work(&self) {
        let state = self.status.state.lock();
        if self.status.stop_confirmed.load(Ordering::Relaxed) {
            drop(state);
            self.flush(Reply::default());
        }
    }

    /// Asks for a completion for everything that has been rung.
    #[cold]
    fn flush(&self, reply: Reply) {
        let object = match self.object() {
            Ok(object) => object,
            Err(error) => return reply.send(Err(error)),
        };
        // The lock keeps the indexes of successive commands from moving back.
        let state = self.status.state.lock();
        if *state == QpState::Reset {
            return reply.send(Ok(Answer::default()));
        }
        let body = Reflush {
            qpn: self.number,
            sq_producer: self.status.sends_rung.load(Ordering::SeqCst).into(),
            rq_producer: self.status.receives_rung.load(Ordering::SeqCst).into(),
        };
        let command = Command::rdma(RdmaOpcode::Reflush, body);
        let job = Job::new(command, object.clone(), move |outcome| reply.send(outcome));
        object.context.submit(job.delayed());
    }
}
