//! The states that a QP goes through in RoCEv2 mode, and its reset.

use super::{Qp, QpHandle, QpState};
use crate::abi::command::{QpTransition, RdmaOpcode};
use crate::abi::roce::{ModifyRoceQp, PSN_MASK, PeerQpn, QpFields, QpReport, RoceState};
use crate::lifecycle::Command;
use crate::{Address, Cq, Error, Machine, Pending, Result};
use alloc::{vec, vec::Vec};
use core::sync::atomic::Ordering;

/// The adapter has 20 bits for a QP's number.
const MAX_QP_NUMBER: usize = (1 << 20) - 1;

/// What a QP is, which decides the commands that change its state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Iwarp,
    Roce,
    Datagram { qkey: u32 },
}

/// What the adapter says of a QP in RoCEv2 mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its state, which the adapter may have changed by itself.
    pub state: QpState,
    /// The sequence number of the next packet to send.
    pub send_psn: u32,
    /// The sequence number of the next packet to receive.
    pub receive_psn: u32,
    /// Whether a [paused](QpHandle::pause) QP still has a request under way.
    pub is_draining: bool,
}

pub(super) fn command(qpn: u32, to: RoceState, fields: QpFields, body: ModifyRoceQp) -> Command {
    let body = ModifyRoceQp {
        transition: QpTransition::new().with_qpn(qpn).with_state(to as u8),
        fields: (fields | QpFields::STATE).bits(),
        ..body
    };
    Command::rdma(RdmaOpcode::ModifyQp, body)
}

pub(super) fn plain_command(qpn: u32, to: RoceState) -> Command {
    command(qpn, to, QpFields::empty(), ModifyRoceQp::default())
}

impl Kind {
    /// The state in which the caller gets a QP.
    pub(super) fn first_state(self) -> QpState {
        match self {
            Self::Datagram { .. } => QpState::ReadyToSend,
            Self::Iwarp | Self::Roce => QpState::Idle,
        }
    }

    /// The commands that take a new or reset QP there.
    pub(super) fn first_commands(self, qpn: u32) -> Vec<Command> {
        let zeros = ModifyRoceQp::default();
        match self {
            Self::Iwarp => Vec::new(),
            Self::Roce => vec![plain_command(qpn, RoceState::Init)],
            Self::Datagram { qkey } => vec![
                command(
                    qpn,
                    RoceState::Init,
                    QpFields::QKEY,
                    ModifyRoceQp { qkey, ..zeros },
                ),
                plain_command(qpn, RoceState::ReadyToReceive),
                command(qpn, RoceState::ReadyToSend, QpFields::SEND_PSN, zeros),
            ],
        }
    }
}

/// These are for RoCEv2 mode, and for kernels that do without [`cm`](crate::cm).
/// Sequence numbers are cut to their 24 bits.
impl QpHandle {
    /// Joins an idle QP to the peer's, whose first packet has the sequence number `psn`.
    pub fn start_receiving(&self, peer: &Address, peer_qp: u32, psn: u32) -> Pending<()> {
        Pending::start(|| {
            Self::check_peer_number(peer_qp)?;
            let body = ModifyRoceQp {
                peer: PeerQpn::new().with_qpn(peer_qp),
                receive_psn: psn & PSN_MASK,
                address: peer.encode(self.number.wrapping_mul(peer_qp)),
                ..ModifyRoceQp::default()
            };
            let fields = QpFields::ADDRESS | QpFields::PEER_QPN | QpFields::RECEIVE_PSN;
            let command = command(self.number, RoceState::ReadyToReceive, fields, body);
            self.step(QpState::Idle, QpState::ReadyToReceive, command)
        })
    }

    /// Lets a QP that is ready to receive send too, from the sequence number `psn`.
    pub fn start_sending(&self, psn: u32) -> Pending<()> {
        let body = ModifyRoceQp {
            send_psn: psn & PSN_MASK,
            ..ModifyRoceQp::default()
        };
        let command = command(
            self.number,
            RoceState::ReadyToSend,
            QpFields::SEND_PSN,
            body,
        );
        Pending::start(|| self.step(QpState::ReadyToReceive, QpState::ReadyToSend, command))
    }

    /// Holds back the requests that have not started. The QP still receives.
    pub fn pause(&self) -> Pending<()> {
        let command = plain_command(self.number, RoceState::SendDrain);
        Pending::start(|| self.step(QpState::ReadyToSend, QpState::Paused, command))
    }

    /// Ends a pause.
    pub fn resume(&self) -> Pending<()> {
        let command = plain_command(self.number, RoceState::ReadyToSend);
        Pending::start(|| self.step(QpState::Paused, QpState::ReadyToSend, command))
    }

    /// Asks the adapter about the QP.
    pub fn query(&self) -> Pending<QpStatus> {
        Pending::start(|| {
            self.check_roce()?;
            let (object, command) = (
                self.object()?,
                Command::rdma(RdmaOpcode::QueryQp, self.number),
            );
            let decode = |[report, _]: [u64; 2]| decode(QpReport::from_bits(report));
            Ok(object.context.request(command, object.clone(), decode))
        })
    }

    fn step(&self, from: QpState, to: QpState, command: Command) -> Result<Pending<()>> {
        self.check_roce()?;
        self.change(|state| state == from, to, command)
    }

    pub(crate) fn check_peer_number(peer_qp: u32) -> Result<()> {
        Error::check_limit("QPs at a peer", peer_qp as usize, MAX_QP_NUMBER)
    }

    fn check_roce(&self) -> Result<()> {
        match self.kind {
            Kind::Iwarp => Err(Error::Unsupported("RoCEv2's QP states in iWARP mode")),
            Kind::Roce | Kind::Datagram { .. } => Ok(()),
        }
    }
}

fn decode(report: QpReport) -> Result<QpStatus> {
    let state = match RoceState::from_code(report.state()) {
        Some(RoceState::Reset) => QpState::Reset,
        Some(RoceState::Init) => QpState::Idle,
        Some(RoceState::ReadyToReceive) => QpState::ReadyToReceive,
        Some(RoceState::ReadyToSend) => QpState::ReadyToSend,
        Some(RoceState::SendDrain) => QpState::Paused,
        Some(RoceState::SendError | RoceState::Error) => QpState::Error,
        None => return Err(Error::Garbage("a QP state that does not exist")),
    };
    Ok(QpStatus {
        state,
        send_psn: report.send_psn(),
        receive_psn: report.receive_psn(),
        is_draining: report.draining(),
    })
}

/// A QP whose work the adapter has forgotten.
pub struct ResetQp<M>(Qp<M>);

impl<M: Machine> Qp<M> {
    /// Takes the QP back to its beginning, from any state. RoCEv2 mode only.
    ///
    /// Its outstanding work never completes. End its connection first. If this or
    /// [`ResetQp::restart`] fails, the QP is destroyed.
    ///
    /// ```
    /// # use erdma::{Cq, Device, Machine, Qp};
    /// fn renew<M: Machine>(device: &mut Device<M>, qp: Qp<M>, cq: &mut Cq<M>) -> erdma::Result<Qp<M>> {
    ///     let reset = device.wait(qp.reset())?;
    ///     device.wait(reset.restart(cq, None))
    /// }
    /// ```
    pub fn reset(self) -> Pending<ResetQp<M>> {
        Pending::start(|| {
            self.handle.check_roce()?;
            if self.handle.status.booked.load(Ordering::Acquire) {
                return Err(Error::WrongState);
            }
            let command = plain_command(self.number(), RoceState::Reset);
            let reset = self.handle.change(|_| true, QpState::Reset, command)?;
            Ok(reset.map(|()| ResetQp(self)))
        })
    }
}

impl<M: Machine> ResetQp<M> {
    /// Empties the QP's rings, removes its completions from its CQs, and gives it back as new.
    ///
    /// `receive_cq` is for a QP that has [one of its own](crate::QpOptions::receive_cq).
    pub fn restart(self, cq: &mut Cq<M>, receive_cq: Option<&mut Cq<M>>) -> Pending<Qp<M>> {
        let Self(mut qp) = self;
        Pending::start(|| {
            let for_receives = receive_cq.as_deref().unwrap_or(cq).handle();
            if !cq.handle().holds(&qp.legacy.send_room)
                || !for_receives.holds(&qp.legacy.receive_room)
            {
                return Err(Error::Invalid("those are not the QP's CQs"));
            }
            qp.last_send = cq.position();
            qp.last_receive = receive_cq.as_deref().unwrap_or(cq).position();
            for cq in receive_cq.into_iter().chain([cq]) {
                cq.remove_completions(qp.number());
            }
            qp.sends.clear();
            qp.receives.cursor = Default::default();
            qp.receives.ring.zero();
            qp.receives.holds.release(qp.receives.cursor);
            qp.ids = Default::default();
            // The adapter may read them to make up for a lost doorbell.
            for doorbell in [&qp.send_doorbell, &qp.receive_doorbell] {
                doorbell.record.store(0);
            }
            let started = qp.handle.restart()?;
            Ok(started.map(|()| qp))
        })
    }
}
