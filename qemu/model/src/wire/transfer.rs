//! Runs work requests: moves the bytes, and decides who hears what when that fails.

use erdma::abi::command::TrafficStats;
use erdma::abi::completion::{AsyncType, Syndrome};
use erdma::abi::roce::RoceState;
use erdma::abi::work::{Opcode, Rights, Sge};

use super::connect::Peer;
use super::request::{self, ATOMIC_SIZE, Atomic, Notice, Payload, Push, Read, Request, Transfer};
use super::{QpId, Wire};
use crate::device::{Delivery, Denial, Denied, Invalidation, Party, State, Wqe};
use crate::memory::{CopyFault, Cursor};
use crate::violation::{Breach, Mac, Rule, breach};

/// One end of a transfer.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub id: QpId,
    pub pd: u32,
}

impl End {
    pub fn local(self) -> Party {
        Party {
            pd: self.pd,
            remote: false,
        }
    }

    fn remote(self) -> Party {
        Party {
            pd: self.pd,
            remote: true,
        }
    }
}

/// Why a WQE did not complete successfully.
pub(super) enum Setback {
    /// It must wait for the peer to connect, or to post a receive.
    Held,
    PeerGone,
    /// The requester's own side is wrong, and the peer sees nothing.
    Local(Syndrome, Breach),
    /// The peer's adapter refused it.
    Refused(QpId, Breach),
    /// The peer's receive buffer would not take it.
    Receive(QpId, Denied),
}

impl From<Denied> for Setback {
    fn from(Denied { denial, breach }: Denied) -> Self {
        Self::Local(syndromes(denial).0, breach)
    }
}

/// The syndromes of a send completion and of a receive completion.
pub(super) fn syndromes(denial: Denial) -> (Syndrome, Syndrome) {
    use Syndrome::*;
    match denial {
        Denial::BadStag => (SendBadStag, ReceiveBadStag),
        Denial::OutOfBounds => (SendOutOfBounds, ReceiveOutOfBounds),
        Denial::NoRight => (SendNoRight, ReceiveNoRight),
        Denial::WrongPd => (SendWrongPd, ReceiveWrongPd),
        Denial::AddressWrap => (SendAddressWrap, ReceiveAddressWrap),
    }
}

fn unreachable_memory(breach: Breach) -> Setback {
    Denied::from(breach).into()
}

/// The number of bytes moved.
pub(super) type Outcome = Result<u32, Setback>;

impl Wire {
    pub(super) fn run_next_wqe(&mut self, id: QpId) {
        let Some(&wqe) = self.qp(id).and_then(|qp| qp.next_wqe()) else {
            return;
        };
        match self.attempt(id, &wqe) {
            Ok(length) => {
                self.devices[id.device].finish_send(id.qpn, Syndrome::Success, length);
                self.schedule(id);
            }
            Err(Setback::Held) => self.hold(id),
            Err(Setback::PeerGone) => self.fail(id, Syndrome::RetriesExceeded),
            Err(Setback::Local(syndrome, breach)) => {
                self.blame(id, breach);
                self.fail(id, syndrome);
            }
            Err(Setback::Refused(peer, breach)) => {
                self.judge_refusal(id, peer, breach);
                self.fail(id, Syndrome::General);
                self.devices[peer.device].abort_qp(peer.qpn, AsyncType::QpAccess);
            }
            Err(Setback::Receive(peer, Denied { denial, breach })) => {
                self.blame(
                    if breach.rule == Rule::ReceiveTooShort {
                        id
                    } else {
                        peer
                    },
                    breach,
                );
                let delivery = Delivery::new(Opcode::Receive as u8, syndromes(denial).1, 0);
                self.devices[peer.device].finish_receive(peer.qpn, delivery);
                self.fail(id, Syndrome::General);
                self.devices[peer.device].stop_qp(peer.qpn);
            }
        }
    }

    fn judge_refusal(&mut self, requester: QpId, peer: QpId, breach: Breach) {
        if breach.rule == Rule::Dma {
            // The key was good, and the peer answers for the memory behind it.
            return self.blame(peer, breach);
        }
        let device = &mut self.devices[requester.device];
        device.counters.remote_faults += 1;
        // A requester has only its peer's word for a key, unless one driver holds both ends.
        if self.settings.remote_fault_is_violation || requester.device == peer.device {
            self.blame(requester, breach);
        } else {
            let Breach { rule, detail } = breach.on(format_args!("QP {}", requester.qpn));
            device.print(format_args!(
                "REFUSED {} {rule:?}: {detail}",
                Mac(device.mac)
            ));
        }
    }

    fn blame(&mut self, id: QpId, breach: Breach) {
        self.devices[id.device].note_on_qp(id.qpn, Err(breach));
    }

    fn fail(&mut self, id: QpId, syndrome: Syndrome) {
        let device = &mut self.devices[id.device];
        device.finish_send(id.qpn, syndrome, 0);
        device.stop_qp(id.qpn);
        self.retry_held();
    }

    /// A WQE runs to its end before the next starts, so a fence has nothing to wait for.
    fn attempt(&mut self, id: QpId, wqe: &Wqe) -> Outcome {
        let device = &mut self.devices[id.device];
        let qp = device.qps.find(id.qpn).expect("the WQE came from it");
        let connection = match qp.state {
            State::Connected(connection) => Some(connection),
            State::Roce(RoceState::ReadyToSend) => None,
            _ => return Err(Setback::Held),
        };
        let (us, cookie) = (End { id, pd: qp.pd }, qp.cookie);
        let malformed = |breach| Setback::Local(Syndrome::SendBadWqe, breach);
        qp.check_unchanged(&device.memory, wqe).map_err(malformed)?;
        if qp.roce.is_datagram {
            return self.send_datagram(us, request::decode_datagram(wqe).map_err(malformed)?);
        }
        match request::decode(wqe, &self.settings).map_err(malformed)? {
            Request::Register(body, pages) => {
                device.fast_register(us.local(), body, pages.as_ref().map(|pages| &pages[..]))?;
            }
            Request::Invalidate(stag) => {
                device.invalidate(us.local(), stag, Invalidation::ExactKey)?;
            }
            Request::Transfer(transfer) => {
                let peer = match connection {
                    Some(connection) => self.peer(id, cookie, &connection),
                    None => self.roce_peer(id),
                };
                return match peer {
                    Peer::Ready { id, .. } if self.qp(id).is_some_and(|it| it.stalled) => {
                        Err(Setback::Held)
                    }
                    Peer::Ready { id, pd } => self.transfer(us, End { id, pd }, transfer),
                    Peer::NotYet => Err(Setback::Held),
                    Peer::Gone => Err(Setback::PeerGone),
                };
            }
        }
        Ok(0)
    }

    fn transfer(&mut self, us: End, peer: End, transfer: Transfer) -> Outcome {
        self.source.clear();
        self.sink.clear();
        let (length, from, to) = match transfer {
            Transfer::Push(push) => (self.push(us, peer, push)?, us, peer),
            Transfer::Read(read) => (self.read(us, peer, read)?, peer, us),
            Transfer::Atomic(atomic) => (self.atomic(us, peer, atomic)?, peer, us),
        };
        let packets = length.div_ceil(self.devices[from.id.device].mtu).max(1);
        let count = |traffic: &mut TrafficStats| {
            traffic.packets += u64::from(packets);
            traffic.bytes += u64::from(length);
        };
        count(&mut self.devices[from.id.device].stats.sent);
        count(&mut self.devices[to.id.device].stats.received);
        self.devices[us.id.device].stats.send_requests += 1;
        if self.settings.roce {
            self.count_packets(us.id, peer.id, packets);
        }
        self.bytes_moved += u64::from(length);
        Ok(length)
    }

    fn push(&mut self, us: End, peer: End, push: Push) -> Outcome {
        let Push {
            payload,
            length,
            remote,
            notice,
        } = push;
        let buffer = notice.map(|_| self.receive_buffer(us, peer)).transpose()?;
        let (ours, theirs) = (&self.devices[us.id.device], &self.devices[peer.id.device]);
        if let Payload::Gather(list) = payload {
            for sge in request::sges(list) {
                ours.resolve(us.local(), Rights::LOCAL_READ, sge, &mut self.source)?;
            }
        }
        let rejected = |denied: Denied| match remote {
            Some(_) => Setback::Refused(peer.id, denied.breach),
            None => Setback::Receive(peer.id, denied),
        };
        let (party, right, target) = match remote {
            Some(target) => (peer.remote(), Rights::REMOTE_WRITE, target),
            None => {
                let target = fit(length, buffer.unwrap_or_default()).map_err(rejected)?;
                (peer.local(), Rights::LOCAL_WRITE, target)
            }
        };
        theirs
            .resolve(party, right, target, &mut self.sink)
            .map_err(rejected)?;
        let sink = Cursor::new(&theirs.memory, &self.sink);
        let copied = match payload {
            Payload::Inline(bytes) => sink.write(bytes).map_err(CopyFault::Sink),
            Payload::Gather(_) => Cursor::new(&ours.memory, &self.source).copy_to(sink),
        };
        copied.map_err(|fault| match fault {
            CopyFault::Source(breach) => unreachable_memory(breach),
            CopyFault::Sink(breach) => rejected(breach.into()),
        })?;
        notice.map_or(Ok(length), |notice| self.notify(peer, notice, length))
    }

    fn receive_buffer(&mut self, us: End, peer: End) -> Result<Sge, Setback> {
        if let Some(buffer) = self.qp(peer.id).and_then(|qp| qp.next_receive()) {
            return Ok(buffer);
        }
        if self.settings.missing_receive_is_fatal {
            let breach = breach!(NoReceive, "a send came, and no receive was posted");
            return Err(Setback::Receive(peer.id, breach.into()));
        }
        let counted = self
            .qp_mut(us.id)
            .is_some_and(|qp| std::mem::replace(&mut qp.starved, true));
        self.devices[us.id.device].counters.held_sends += u64::from(!counted);
        Err(Setback::Held)
    }

    fn notify(&mut self, peer: End, notice: Notice, length: u32) -> Outcome {
        let Notice {
            opcode,
            word,
            solicited,
        } = notice;
        let device = &mut self.devices[peer.id.device];
        if opcode == Opcode::ReceiveWithInvalidate {
            device
                .invalidate(
                    peer.remote(),
                    u32::from_le_bytes(word),
                    Invalidation::ExactKey,
                )
                .map_err(|denied| Setback::Refused(peer.id, denied.breach))?;
        }
        let immediate = match opcode {
            Opcode::Receive => [0; 4],
            _ => u32::from_le_bytes(word).to_be_bytes(),
        };
        let plain = Delivery::new(opcode as u8, Syndrome::Success, length);
        device.finish_receive(
            peer.id.qpn,
            Delivery {
                immediate,
                solicited,
                ..plain
            },
        );
        Ok(length)
    }

    fn read(
        &mut self,
        us: End,
        peer: End,
        Read {
            local,
            remote,
            invalidate,
        }: Read,
    ) -> Outcome {
        let (ours, theirs) = (&self.devices[us.id.device], &self.devices[peer.id.device]);
        let right = match self.settings.roce {
            true => Rights::LOCAL_WRITE,
            // The response arrives as a write by the peer.
            false => Rights::REMOTE_WRITE,
        };
        ours.resolve(us.local(), right, local, &mut self.sink)
            .map_err(|mut denied| {
                if matches!(denied.denial, Denial::NoRight) {
                    denied.breach.rule = Rule::ReadSink;
                }
                denied
            })?;
        theirs
            .resolve(peer.remote(), Rights::REMOTE_READ, remote, &mut self.source)
            .map_err(|denied| Setback::Refused(peer.id, denied.breach))?;
        let sink = Cursor::new(&ours.memory, &self.sink);
        Cursor::new(&theirs.memory, &self.source)
            .copy_to(sink)
            .map_err(|fault| match fault {
                CopyFault::Source(breach) => Setback::Refused(peer.id, breach),
                CopyFault::Sink(breach) => unreachable_memory(breach),
            })?;
        if let Some(stag) = invalidate {
            self.devices[us.id.device].invalidate(us.local(), stag, Invalidation::AnyKey)?;
        }
        Ok(local.length)
    }

    /// Atomic against every other adapter's access, since the whole wire is under one lock.
    fn atomic(&mut self, us: End, peer: End, atomic: Atomic) -> Outcome {
        let Atomic {
            local,
            remote,
            operand,
            compare,
        } = atomic;
        let (ours, theirs) = (&self.devices[us.id.device], &self.devices[peer.id.device]);
        let refused = |breach| Setback::Refused(peer.id, breach);
        ours.resolve(us.local(), Rights::LOCAL_WRITE, local, &mut self.sink)?;
        if !remote.address.is_multiple_of(ATOMIC_SIZE.into()) {
            return Err(refused(breach!(
                RemoteAccess,
                "{:#x} is not aligned",
                remote.address
            )));
        }
        theirs
            .resolve(
                peer.remote(),
                Rights::REMOTE_ATOMIC,
                remote,
                &mut self.source,
            )
            .map_err(|denied| refused(denied.breach))?;
        let word = self.source[0].bus;
        let old = theirs.memory.load(word).map_err(refused)?;
        let new = match compare {
            None => Some(old.wrapping_add(operand)),
            Some(expected) => (old == expected).then_some(operand),
        };
        if let Some(new) = new {
            theirs
                .memory
                .write(word, &new.to_le_bytes())
                .map_err(refused)?;
        }
        let result = Cursor::new(&ours.memory, &self.sink);
        result
            .write(&old.to_le_bytes())
            .map_err(unreachable_memory)?;
        Ok(ATOMIC_SIZE)
    }
}

/// The part of a receive buffer that a send of `length` bytes fills.
fn fit(length: u32, buffer: Sge) -> Result<Sge, Denied> {
    if length <= buffer.length {
        return Ok(Sge { length, ..buffer });
    }
    let breach = breach!(
        ReceiveTooShort,
        "sent {length} bytes to a buffer of {}",
        buffer.length
    );
    Err(Denied {
        denial: Denial::OutOfBounds,
        breach,
    })
}
