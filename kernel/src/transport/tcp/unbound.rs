//! A connection that has no queue: before its first command, or while it closes.

use core::time::Duration;

use dma::Platform;
use nvmf::tcp::{Received, Receiver};
use nvmf::wire::Command;

use super::connection::End;
use super::stream::Stream;

/// How long a host may take from its SYN to the end of its ICReq.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// And then to its first command. It opens all its connections before it sends any.
const FIRST_COMMAND: Duration = Duration::from_secs(60);
/// How long it gets to take our last bytes and close too, before a reset.
const LINGER: Duration = Duration::from_secs(2);
/// How a TLS handshake starts.
const TLS_RECORD: [u8; 2] = [22, 3];

pub(super) struct Unbound<P: Platform> {
    pub stream: Stream<P>,
    /// `None` once it is closing.
    pub receiver: Option<Receiver>,
    /// When it is reset, unless it has a queue or has closed by then.
    pub deadline: Duration,
    has_spoken: bool,
}

impl<P: Platform> Unbound<P> {
    pub fn new(stream: Stream<P>, now: Duration) -> Self {
        Self {
            stream,
            receiver: Some(Receiver::default()),
            deadline: now + HANDSHAKE,
            has_spoken: false,
        }
    }

    /// Reads the socket as far as the first command, and gives that with its slot.
    pub fn read(&mut self) -> Result<Option<(u16, Command)>, End> {
        let Some(receiver) = &mut self.receiver else {
            (self.stream.socket).with(|socket| _ = socket.recv(|bytes| (bytes.len(), ())));
            return Ok(None);
        };
        loop {
            let is_plain = self.stream.tls.is_none();
            let read = self.stream.read(|bytes| {
                if is_plain && !self.has_spoken && bytes.starts_with(&TLS_RECORD) {
                    return Some(Err(End::UnwantedTls));
                }
                self.has_spoken |= !bytes.is_empty();
                Some(match receiver.next(bytes).transpose()? {
                    Ok(Received::Command { slot, command }) => Ok(Some((slot, command))),
                    Ok(Received::Initialised) => Ok(None),
                    Ok(_) => Err(End::Terminated),
                    Err(why) => Err(End::Fault(why)),
                })
            });
            match read.map_err(End::Tls)? {
                (Some(Ok(None)), _) => {
                    self.deadline += FIRST_COMMAND;
                    self.stream.send(&receiver.settings().acceptance());
                }
                (Some(outcome), _) => {
                    if let Err(End::Fault(why)) = outcome {
                        self.stream.send(&receiver.termination(why));
                    }
                    return outcome;
                }
                (None, true) => {}
                (None, false) if self.stream.is_established() => return Ok(None),
                (None, false) => return Err(End::Closed),
            }
        }
    }

    /// Whether its ClientHello waits for an answer.
    pub fn has_hello(&self) -> bool {
        self.stream.tls.as_ref().is_some_and(|tls| tls.has_hello)
    }

    pub fn close(&mut self, now: Duration) {
        (self.receiver, self.deadline) = (None, now + LINGER);
        self.stream.close();
    }
}
