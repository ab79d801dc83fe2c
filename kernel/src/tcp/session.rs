//! Moves one connection's PDUs between its socket and its worker's memory.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;

use nvmf::QueueId;
use nvmf::tcp::pdu::DIGEST_SIZE;
use nvmf::tcp::{Digest, Header, Received, Receiver, Settings, Termination};
use nvmf::wire::{Command, Response};
use smoltcp::socket::tcp::Socket;
use zerocopy::IntoBytes;

use super::{Loan, News, Work};
use crate::Span;
use crate::inbox::Inbox;

/// Room in the send buffer for a PDU apart from its data, a response, and a termination.
const OVERHEAD: usize = 3 * Header::MAX + DIGEST_SIZE;
/// Data that does not all fit goes in pieces that are multiples of this.
const DATA_STEP: usize = 8192;

/// Why a session has stopped reading.
pub(super) enum Halt {
    /// Its first command waits for [`Session::open`].
    Request(Command),
    Farewell,
    /// The host has been told.
    Fault(Termination),
}

struct Open {
    id: QueueId,
    inbox: Inbox,
    /// By slot, where the data goes that the host has been asked for.
    sinks: Box<[Option<Loan>]>,
}

#[derive(Default)]
pub(super) struct Session {
    receiver: Receiver,
    is_initialised: bool,
    first: Option<(u16, Command)>,
    open: Option<Open>,
    works: VecDeque<Work>,
    /// How much of the oldest work's data has been sent.
    progress: usize,
}

impl Session {
    pub fn is_initialised(&self) -> bool {
        self.is_initialised
    }

    pub fn is_requesting(&self) -> bool {
        self.first.is_some()
    }

    pub fn queue(&self) -> Option<QueueId> {
        self.open.as_ref().map(|open| open.id)
    }

    pub fn open(&mut self, id: QueueId, depth: u16, inbox: Inbox) {
        self.receiver.deepen(depth);
        self.works.reserve(depth.into());
        if let Some((slot, command)) = self.first.take() {
            inbox.capsule(slot).write(0, command.as_bytes());
        }
        let sinks = (0..depth).map(|_| None).collect::<Vec<_>>().into();
        self.open = Some(Open { id, inbox, sinks });
    }

    pub fn post(&mut self, work: Work) {
        self.works.push_back(work);
    }

    /// Reads all that the socket has. Every byte has a place to go, so it never waits for one.
    pub fn receive(
        &mut self,
        socket: &mut Socket<'_>,
        tell: &mut impl FnMut(QueueId, News),
    ) -> Result<(), Halt> {
        let was_initialised = self.is_initialised;
        let mut outcome = Ok(());
        // The second time, for what lies past the end of the socket's ring.
        for _ in 0..2 {
            if outcome.is_ok() && !self.is_requesting() {
                let read = socket.recv(|bytes| {
                    let mut rest = &*bytes;
                    let outcome = self.read(&mut rest, tell);
                    (bytes.len() - rest.len(), outcome)
                });
                outcome = read.unwrap_or(Ok(()));
            }
        }
        if self.is_initialised && !was_initialised {
            send(socket, &self.receiver.settings().acceptance());
        }
        if let Err(Halt::Fault(why)) = outcome {
            send(socket, &self.receiver.termination(why));
        }
        outcome
    }

    fn read(
        &mut self,
        input: &mut &[u8],
        tell: &mut impl FnMut(QueueId, News),
    ) -> Result<(), Halt> {
        while let Some(step) = self.receiver.next(input).map_err(Halt::Fault)? {
            match (step, &mut self.open) {
                (Received::Initialised, _) => self.is_initialised = true,
                (Received::Farewell, _) => return Err(Halt::Farewell),
                (Received::Command { slot, command }, None) => {
                    self.first = Some((slot, command));
                    return Err(Halt::Request(command));
                }
                (_, None) => {}
                (step, Some(open)) => open.take(step).into_iter().for_each(|it| tell(open.id, it)),
            }
        }
        Ok(())
    }

    /// Fills the socket with whole PDUs, so that a termination can follow at any time.
    pub fn transmit(&mut self, socket: &mut Socket<'_>, tell: &mut impl FnMut(QueueId, News)) {
        let Some(open) = &mut self.open else { return };
        let (settings, mut sent) = (self.receiver.settings(), 0);
        while let Some(work) = self.works.pop_front_if(|work| match work {
            Work::Reply(_, payload, response) => {
                send_reply(socket, settings, (payload, response), &mut self.progress)
            }
            _ => room(socket).is_some(),
        }) {
            match work {
                Work::Fetch(slot, sink) => {
                    let length = sink.bytes().len() as u32;
                    send(socket, &self.receiver.ask_for_data(slot, length));
                    open.sinks[usize::from(slot)] = Some(sink);
                }
                Work::Reply(slot, ..) => {
                    self.receiver.release(slot);
                    (self.progress, sent) = (0, sent + 1);
                }
                Work::Forget(slot) => self.receiver.release(slot),
            }
        }
        if sent > 0 {
            tell(open.id, News::Sent(sent));
        }
    }
}

impl Open {
    fn take(&mut self, step: Received<'_>) -> Option<News> {
        match step {
            Received::Command { slot, command } => {
                self.inbox.capsule(slot).write(0, command.as_bytes());
            }
            // What finds no room is dropped, and a command that needs it fails.
            Received::CapsuleData {
                slot,
                offset,
                bytes,
            } => {
                let (capsule, start) = (self.inbox.capsule(slot), Command::SIZE + offset as usize);
                if let Some(room) = capsule.len().checked_sub(start) {
                    capsule.write(start, &bytes[..room.min(bytes.len())]);
                }
            }
            Received::Capsule {
                slot,
                data_bytes,
                is_intact,
            } => {
                let room = self.inbox.capsule(slot).len() - Command::SIZE;
                return Some(News::Arrived {
                    slot,
                    data_bytes: data_bytes.min(room as u32),
                    is_intact,
                });
            }
            Received::Data {
                slot,
                offset,
                bytes,
            } => {
                let sink = self.sinks[usize::from(slot)].as_ref()?;
                sink.bytes().write(offset as usize, bytes);
            }
            Received::Transfer { slot, is_intact } => {
                self.sinks[usize::from(slot)] = None;
                return Some(News::Fetched { slot, is_intact });
            }
            Received::Initialised | Received::Farewell => {}
        }
        None
    }
}

/// How much data the next PDU may hold, if there is room for one at all.
fn room(socket: &Socket<'_>) -> Option<usize> {
    (socket.send_capacity() - socket.send_queue()).checked_sub(OVERHEAD)
}

/// Sends what fits, from `progress` on. Returns whether that was all.
fn send_reply(
    socket: &mut Socket<'_>,
    settings: Settings,
    (payload, response): (&Loan, &Response),
    progress: &mut usize,
) -> bool {
    let Some(room) = room(socket) else {
        return false;
    };
    let payload = payload.bytes();
    let left = payload.len() - *progress;
    let is_last = left <= room;
    let length = if is_last {
        left
    } else {
        room - room % DATA_STEP
    };
    if length > 0 {
        let command_id = response.command_id.get();
        let header = settings.data(command_id, *progress, length, is_last);
        send(socket, &header);
        send_data(socket, payload.slice(*progress, length), settings);
        *progress += length;
    }
    if is_last {
        send(socket, &settings.response(response));
    }
    is_last
}

/// The digest is that of the copy, since a RAM namespace's own bytes may change meanwhile.
fn send_data(socket: &mut Socket<'_>, data: Span<'_>, settings: Settings) {
    let (mut digest, mut done) = (settings.data_digest.then(Digest::default), 0);
    // The second time, for what lies past the end of the socket's ring.
    for _ in 0..2 {
        let copied = socket.send(|buffer| {
            let length = buffer.len().min(data.len() - done);
            let copy = &mut buffer[..length];
            data.read(done, copy);
            digest.iter_mut().for_each(|it| it.update(copy));
            (length, length)
        });
        done += copied.unwrap_or(0);
    }
    if let Some(digest) = digest {
        send(socket, &digest.finish());
    }
}

/// There is room. It fails only on a connection that has ended, which its stream sees.
fn send(socket: &mut Socket<'_>, bytes: &[u8]) {
    socket.send_slice(bytes).ok();
}
