//! Moves one queue pair's PDUs between its socket and its commands' buffers.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use dma::{Buffer, HEADER_SIZE, Slots, Span};
use erdma::Machine;
use nvmf::tcp::pdu::DIGEST_SIZE;
use nvmf::tcp::{Digest, Header, Received, Receiver, Termination};
use nvmf::wire::{Data, Keyed, Response};
use zerocopy::IntoBytes;

use super::stream::{Outlet, Stream};
use crate::transport::Connection;

/// Room in the send buffer for a PDU apart from its data, a response, and a termination.
const OVERHEAD: usize = 3 * Header::MAX + DIGEST_SIZE;
/// One acknowledgement answers up to this many segments: fewer than a sender's first window holds.
const MOST_UNANSWERED: usize = 8;
/// How long it may wait for them.
const HOLD: Duration = Duration::from_millis(1);

/// What the host has sent.
pub(super) enum Arrival {
    Capsule {
        slot: u16,
        data_bytes: u32,
        is_intact: bool,
    },
    Data {
        slot: u16,
        buffer: Buffer,
        is_intact: bool,
    },
}

/// Why the host's side of a connection has ended.
#[derive(Clone, Copy)]
pub(super) enum End {
    Closed,
    /// It sent an H2CTermReq.
    Terminated,
    /// It broke the protocol.
    Fault(Termination),
    Tls(tls_psk::Error),
    /// It began a TLS handshake on a plain port.
    UnwantedTls,
}

enum Pdu {
    /// Asks for the data of the command in this slot.
    R2t(u16),
    /// One C2HData if there is a payload, and the response.
    Reply(u16, Option<Buffer>, Response),
}

/// A C2HData that is partly in the socket.
struct Sending {
    bytes_sent: usize,
    digest: Option<Digest>,
}

pub(crate) struct TcpConnection<M: Machine> {
    pub(super) stream: Stream<M>,
    receiver: Receiver,
    /// By slot, the number of the fetch and where its data goes.
    sinks: Box<[Option<(u64, Buffer)>]>,
    /// With the number of each.
    outgoing: VecDeque<(u64, Pdu)>,
    sending: Option<Sending>,
    /// How many fetches and replies there have been.
    posted: u64,
    /// The segments that have come since it last sent.
    unanswered: usize,
    pub(super) end: Option<End>,
}

impl<M: Machine> TcpConnection<M> {
    /// `receiver` has read the header of the first command.
    pub(super) fn new(stream: Stream<M>, mut receiver: Receiver, depth: u16) -> Self {
        receiver.deepen(depth);
        Self {
            stream,
            receiver,
            sinks: (0..depth).map(|_| None).collect(),
            outgoing: VecDeque::with_capacity(depth.into()),
            sending: None,
            posted: 0,
            unanswered: 0,
            end: None,
        }
    }

    /// Tells the host of its fault if a PDU can start here, and gives up the socket and the buffers.
    pub(super) fn dismantle(mut self) -> (Stream<M>, Vec<Buffer>) {
        if let (Some(End::Fault(why)), None) = (self.end, &self.sending) {
            self.stream.send(&self.receiver.termination(why));
        }
        let sinks = self.sinks.into_iter().flatten().map(|(_, sink)| sink);
        let payloads = self.outgoing.into_iter().filter_map(|(_, pdu)| match pdu {
            Pdu::Reply(_, payload, _) => payload,
            Pdu::R2t(_) => None,
        });
        (self.stream, sinks.chain(payloads).collect())
    }

    /// Reads the socket as far as the next arrival. Every byte has a place to go, so a command
    /// never holds up those behind it.
    pub(super) fn receive(&mut self, slots: &mut Slots<M>) -> Option<Arrival> {
        while self.end.is_none() {
            let (receiver, sinks) = (&mut self.receiver, &mut self.sinks);
            let read = (self.stream).read(|bytes| read(receiver, bytes, slots, sinks).transpose());
            match read {
                Ok((Some(Ok(arrival)), _)) => return Some(arrival),
                Ok((Some(Err(end)), _)) => self.end = Some(end),
                Err(error) => self.end = Some(End::Tls(error)),
                // More lies past the end of the socket's ring, or in the next record.
                Ok((None, true)) => {}
                Ok((None, false)) if self.stream.is_established() => break,
                Ok((None, false)) => self.end = Some(End::Closed),
            }
        }
        None
    }

    /// The slot and the data's length of a capsule that is not yet whole.
    pub(super) fn open_capsule(&self) -> Option<(u16, u32)> {
        self.receiver.open_capsule()
    }

    /// After a segment with `bulk` bytes, returns whether the acknowledgement may wait for more.
    pub(super) fn hold_answer(&mut self, now: Duration, bulk: usize) -> bool {
        self.unanswered += 1;
        let window = self.stream.socket.with(|socket| socket.recv_capacity());
        let may_wait =
            (1..window / 4 / self.unanswered).contains(&bulk) && self.unanswered < MOST_UNANSWERED;
        if may_wait {
            self.stream.due = Some(self.stream.due.unwrap_or(Duration::MAX).min(now + HOLD));
        }
        may_wait
    }

    /// Gives the socket what it has room for, and hands each payload that has gone to `sent`.
    pub(super) fn fill_socket(&mut self, scratch: &mut Vec<u8>, mut sent: impl FnMut(Buffer)) {
        self.unanswered = 0;
        let settings = self.receiver.settings();
        self.stream.write(scratch, |outlet| {
            while let Some((_, pdu)) = self.outgoing.front_mut()
                && let Some(room) = outlet.room().checked_sub(OVERHEAD)
            {
                match pdu {
                    &mut Pdu::R2t(slot) => {
                        let length = self.sinks[usize::from(slot)]
                            .as_ref()
                            .map_or(0, |it| it.1.len());
                        outlet.put(&self.receiver.ask_for_data(slot, length as u32));
                    }
                    Pdu::Reply(slot, payload, response) => {
                        if let Some(data) = payload.as_ref().map(Buffer::span) {
                            let sending = self.sending.get_or_insert_with(|| {
                                let header =
                                    settings.data(response.command_id.get(), 0, data.len(), true);
                                outlet.put(&header);
                                Sending {
                                    bytes_sent: 0,
                                    digest: settings.data_digest.then(Digest::default),
                                }
                            });
                            if !sending.go_on(outlet, data, room) {
                                return;
                            }
                            if let Some(digest) = self.sending.take().and_then(|it| it.digest) {
                                outlet.put(&digest.finish());
                            }
                        }
                        outlet.put(&settings.response(response));
                        payload.take().into_iter().for_each(&mut sent);
                        self.receiver.release(*slot);
                    }
                }
                self.outgoing.pop_front();
            }
        });
    }

    fn post(&mut self, pdu: Pdu) -> u64 {
        self.outgoing.push_back((self.posted, pdu));
        self.posted += 1;
        self.posted - 1
    }
}

impl Sending {
    /// Copies up to `room` more bytes of `data`. Returns whether that was all.
    fn go_on(&mut self, outlet: &mut Outlet<'_, '_>, data: Span<'_>, room: usize) -> bool {
        let end = data.len().min(self.bytes_sent + room);
        while self.bytes_sent < end {
            let copied = outlet.put_some(end - self.bytes_sent, |place| {
                data.read(self.bytes_sent, place);
                self.digest.iter_mut().for_each(|it| it.update(place));
            });
            match copied {
                // The connection has ended.
                0 => break,
                _ => self.bytes_sent += copied,
            }
        }
        self.bytes_sent == data.len()
    }
}

fn read<M: Machine>(
    receiver: &mut Receiver,
    input: &mut &[u8],
    slots: &mut Slots<M>,
    sinks: &mut [Option<(u64, Buffer)>],
) -> Result<Option<Arrival>, End> {
    while let Some(step) = receiver.next(input).map_err(End::Fault)? {
        match step {
            Received::Command { slot, command } => slots.write(slot, 0, command.as_bytes()),
            // What finds no room is dropped, and a command that needs it fails.
            Received::CapsuleData {
                slot,
                offset,
                bytes,
            } => {
                if let Some(room) = slots.data_size().checked_sub(offset as usize) {
                    slots.write(
                        slot,
                        HEADER_SIZE + offset as usize,
                        &bytes[..room.min(bytes.len())],
                    );
                }
            }
            Received::Capsule {
                slot,
                data_bytes,
                is_intact,
            } => {
                let data_bytes = data_bytes.min(slots.data_size() as u32);
                return Ok(Some(Arrival::Capsule {
                    slot,
                    data_bytes,
                    is_intact,
                }));
            }
            Received::Data {
                slot,
                offset,
                bytes,
            } => {
                if let Some((_, sink)) = &mut sinks[usize::from(slot)] {
                    sink.write(offset as usize, bytes);
                }
            }
            Received::Transfer { slot, is_intact } => {
                if let Some((_, buffer)) = sinks[usize::from(slot)].take() {
                    return Ok(Some(Arrival::Data {
                        slot,
                        buffer,
                        is_intact,
                    }));
                }
            }
            Received::Farewell => return Err(End::Terminated),
            Received::Initialised => {}
        }
    }
    Ok(None)
}

impl<M: Machine> Connection<M> for TcpConnection<M> {
    fn fetch(&mut self, slot: u16, _: Keyed, sink: Buffer) -> Result<(), Buffer> {
        self.sinks[usize::from(slot)] = Some((self.post(Pdu::R2t(slot)), sink));
        Ok(())
    }

    fn cancel_fetch(&mut self, slot: u16) -> Option<Buffer> {
        let (number, sink) = self.sinks[usize::from(slot)].take()?;
        self.outgoing.retain(|it| it.0 != number);
        self.receiver.abandon(slot);
        Some(sink)
    }

    /// A slot stays taken until its reply is in the socket, so the queue's depth bounds the list.
    fn admit_reply(&mut self, _: usize) -> bool {
        true
    }

    fn reply(
        &mut self,
        _: &Slots<M>,
        slot: u16,
        _: Data,
        payload: Option<Buffer>,
        response: impl FnOnce() -> Response,
    ) {
        self.post(Pdu::Reply(slot, payload, response()));
    }

    fn forget(&mut self, _: &Slots<M>, slot: u16) {
        self.receiver.release(slot);
    }

    /// A host may answer R2Ts in any order, and one that it sits on stays the oldest.
    fn transfers(&self) -> Range<u64> {
        let fetches = self.sinks.iter().flatten().map(|it| it.0);
        let payload = self
            .outgoing
            .iter()
            .find(|it| matches!(it.1, Pdu::Reply(_, Some(_), _)));
        fetches
            .chain(payload.map(|it| it.0))
            .fold(self.posted, u64::min)..self.posted
    }

    fn for_each_payload(&mut self, mut visit: impl FnMut(&mut Buffer)) {
        for (_, pdu) in &mut self.outgoing {
            if let Pdu::Reply(_, Some(payload), _) = pdu {
                visit(payload);
            }
        }
    }
}
