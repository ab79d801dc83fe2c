//! Sends an MPA frame in a way that Linux cannot miss.
//!
//! Linux starts to listen for the reply only after its call that sends the request has returned.
//! A reply that is complete before then is never read, and the connection times out. That happens
//! when its CPU stalls in that call, as a virtual one may, so no fixed delay is long enough.
//! Instead the last bytes of a reply each wait until all before them are acknowledged. Each
//! acknowledgement shows that the peer has run, and each byte makes it look at the socket again.

use super::mpa::{Frame, Kind};
use alloc::vec::Vec;
use smoltcp::socket::tcp::Socket;

/// Linux can still acknowledge from inside its sending call, so one round trip is not proof.
const REPLY_ROUND_TRIPS: usize = 3;

/// The part of a frame that is not in the socket yet.
#[derive(Default)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    /// How many bytes at the end go one at a time.
    trailing: usize,
}

impl Outbox {
    pub fn new(frame: &Frame) -> Self {
        let trailing = match frame.kind {
            Kind::Request => 0,
            Kind::Accept | Kind::Reject => REPLY_ROUND_TRIPS,
        };
        let bytes = frame.encode();
        Self { bytes, trailing }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Gives the socket the next piece, if the peer has all the earlier ones.
    pub fn feed(&mut self, socket: &mut Socket<'_>) {
        if self.is_empty() || socket.send_queue() > 0 {
            return;
        }
        let piece = self.bytes.len().saturating_sub(self.trailing).max(1);
        if let Ok(sent) = socket.send_slice(&self.bytes[..piece]) {
            self.bytes.drain(..sent);
        }
    }
}
