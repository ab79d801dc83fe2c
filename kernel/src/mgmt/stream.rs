//! The bytes of a request and its reply, over a socket with TLS or without.

use alloc::boxed::Box;

use smoltcp::socket::tcp::{Socket, State};

use super::tls::Session;

#[derive(Default)]
pub(super) struct Stream {
    pub session: Option<Box<Session>>,
}

impl Stream {
    /// Takes what has come of the next record out of the socket. Returns whether anything moved.
    pub fn gather(&mut self, socket: &mut Socket<'_>) -> bool {
        let has_sent = self.flush(socket);
        // A client that does not read must not make its answers pile up.
        let Some(session) = self.session.as_mut().filter(|it| it.outgoing.is_empty()) else {
            return has_sent;
        };
        let taken = socket.recv(|bytes| {
            let count = session.gather(bytes);
            (count, count)
        });
        has_sent || taken.is_ok_and(|count| count > 0)
    }

    /// Decrypts the next record, if it has come. Returns whether anything moved.
    pub fn pull(&mut self, socket: &mut Socket<'_>) -> bool {
        let has_moved = self.gather(socket);
        if let Some(session) = &mut self.session {
            session.open_record();
        }
        has_moved
    }

    /// What has arrived, or its first part.
    pub fn peek<'a>(&'a self, socket: &'a mut Socket<'_>) -> &'a [u8] {
        match &self.session {
            Some(session) => &session.plaintext,
            None => socket.peek(usize::MAX).unwrap_or_default(),
        }
    }

    /// Drops so many of the bytes that [`peek`](Self::peek) gave.
    pub fn consume(&mut self, socket: &mut Socket<'_>, count: usize) {
        match &mut self.session {
            Some(session) => session.plaintext = session.plaintext.split_off(count),
            None => _ = socket.recv(|_| (count, ())),
        }
    }

    /// Whether nothing more will arrive.
    pub fn has_ended(&self, socket: &Socket<'_>) -> bool {
        let has_fin = socket.state() == State::CloseWait;
        match &self.session {
            Some(session) => session.has_ended() || has_fin && !socket.can_recv(),
            None => has_fin,
        }
    }

    /// False if the handshake is unfinished, or TLS has failed.
    pub fn can_reply(&self) -> bool {
        self.session.as_ref().is_none_or(|it| it.can_send())
    }

    /// Takes what it has room for, and says how much that was.
    pub fn send(&mut self, socket: &mut Socket<'_>, bytes: &[u8]) -> usize {
        let taken = match &mut self.session {
            Some(session) if session.outgoing.is_empty() && !bytes.is_empty() => {
                session.send(bytes)
            }
            Some(_) => 0,
            None => socket.send_slice(bytes).unwrap_or(0),
        };
        self.flush(socket);
        taken
    }

    /// Gives the socket what TLS has for it. Returns whether it took any.
    pub fn flush(&mut self, socket: &mut Socket<'_>) -> bool {
        let Some(session) = self.session.as_mut().filter(|it| !it.outgoing.is_empty()) else {
            return false;
        };
        let count = socket.send_slice(&session.outgoing).unwrap_or(0);
        if count > 0 {
            session.outgoing = session.outgoing.split_off(count);
        }
        count > 0
    }

    /// Ends the stream. Returns false, to be called again, until the socket has the last of it.
    pub fn close(&mut self, socket: &mut Socket<'_>) -> bool {
        if let Some(session) = &mut self.session {
            session.close();
        }
        self.flush(socket);
        self.session.take_if(|it| it.outgoing.is_empty());
        if self.session.is_none() {
            socket.close();
        }
        self.session.is_none()
    }
}
