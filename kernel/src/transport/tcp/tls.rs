//! TLS between a socket and its PDUs.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use nvmf::Target;
use nvmf::auth::TlsProof;
use smoltcp::socket::tcp::Socket;
use tls_psk::{Error, Framer, HEADER_SIZE, Handshake, MAX_PLAINTEXT, OVERHEAD, Progress, Session};

/// Room for a KeyUpdate, and for the alert that ends the connection.
const RESERVE: usize = 2 * (OVERHEAD + 5);

enum Stage {
    Handshake(Handshake<TlsProof>),
    Secure(Box<Session>),
    Ended,
}

pub(super) struct Tls {
    stage: Stage,
    framer: Framer,
    /// Where the record's buffer has data that has been decrypted and not yet read.
    unread: Range<usize>,
    /// Whether a ClientHello waits for [`answer`](Self::answer).
    pub has_hello: bool,
    pub proof: Option<TlsProof>,
}

impl Tls {
    pub fn new() -> Self {
        Self {
            stage: Stage::Handshake(Handshake::default()),
            framer: Framer::default(),
            unread: 0..0,
            has_hello: false,
            proof: None,
        }
    }

    /// Lets `take` have some of the host's data. Says too whether there may be more.
    #[inline(never)]
    pub fn read<R>(
        &mut self,
        socket: &mut Socket<'_>,
        buffer: &mut [u8],
        take: impl FnOnce(&mut &[u8]) -> R,
    ) -> Result<(R, bool), Error> {
        while self.unread.is_empty() && self.can_gather(socket) {
            let gathered = self.gather(socket, buffer);
            gathered.inspect_err(|&error| self.end(socket, error))?;
        }
        let mut rest = &buffer[self.unread.clone()];
        let result = take(&mut rest);
        self.unread.start = self.unread.end - rest.len();
        Ok((result, !rest.is_empty() || self.can_gather(socket)))
    }

    fn can_gather(&self, socket: &Socket<'_>) -> bool {
        !self.has_hello && socket.can_recv()
    }

    fn gather(&mut self, socket: &mut Socket<'_>, buffer: &mut [u8]) -> Result<(), Error> {
        let gathered = socket.recv(|bytes| {
            let mut rest = &*bytes;
            let length = self.framer.gather(&mut rest, buffer);
            (bytes.len() - rest.len(), length)
        });
        let Some(length) = gathered.map_err(|_| Error::Closed)?? else {
            return Ok(());
        };
        let record = &mut buffer[..length];
        match &mut self.stage {
            Stage::Secure(it) => self.unread = HEADER_SIZE..HEADER_SIZE + it.open(record)?,
            Stage::Handshake(it) => match it.take(record)? {
                Progress::Waiting => {}
                Progress::Hello => self.has_hello = true,
                Progress::Done(session, proof) => {
                    (self.stage, self.proof) = (Stage::Secure(session), Some(proof));
                }
            },
            Stage::Ended => return Err(Error::Closed),
        }
        Ok(())
    }

    /// Does the costly part of the handshake.
    pub fn answer(&mut self, socket: &mut Socket<'_>, target: &Target) -> Result<(), Error> {
        self.has_hello = false;
        if let Stage::Handshake(handshake) = &mut self.stage {
            let answer = handshake.answer(|identity| target.tls_keys(identity));
            let answer = answer.inspect_err(|&error| self.end(socket, error))?;
            socket.send_slice(&answer).ok();
        }
        Ok(())
    }

    /// Sends the alert for `why`, and nothing after it.
    pub fn end(&mut self, socket: &mut Socket<'_>, why: Error) {
        let alert = match core::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Handshake(mut handshake) => handshake.alert(why),
            Stage::Secure(mut session) => session.alert(why),
            Stage::Ended => Vec::new(),
        };
        self.has_hello = false;
        socket.send_slice(&alert).ok();
    }

    /// `None` unless data may be sent. `record` is where each record is put together.
    pub fn sealer<'a>(&'a mut self, record: &'a mut Vec<u8>) -> Option<Sealer<'a>> {
        record.resize(HEADER_SIZE, 0);
        match &mut self.stage {
            Stage::Secure(session) => Some(Sealer { session, record }),
            _ => None,
        }
    }
}

/// Packs what it is given into as few records as it can.
pub(super) struct Sealer<'a> {
    session: &'a mut Session,
    record: &'a mut Vec<u8>,
}

impl Sealer<'_> {
    /// How much more data fits in `free` bytes of the socket.
    pub fn room(&self, free: usize) -> usize {
        free.saturating_sub(self.record.len() + free.div_ceil(MAX_PLAINTEXT) * OVERHEAD + RESERVE)
    }

    /// The place for the next `length` bytes, or for those of them that fit in one record.
    pub fn extend(&mut self, socket: &mut Socket<'_>, length: usize) -> &mut [u8] {
        const FULL: usize = HEADER_SIZE + MAX_PLAINTEXT;
        if self.record.len() == FULL {
            self.flush(socket);
        }
        let start = self.record.len();
        self.record.resize(FULL.min(start + length), 0);
        &mut self.record[start..]
    }

    pub fn flush(&mut self, socket: &mut Socket<'_>) {
        if self.record.len() == HEADER_SIZE {
            return;
        }
        if let Some(update) = self.session.key_update() {
            socket.send_slice(&update).ok();
        }
        (self.record).resize(self.record.len() - HEADER_SIZE + OVERHEAD, 0);
        self.session.seal(self.record);
        socket.send_slice(self.record).ok();
        self.record.truncate(HEADER_SIZE);
    }
}
