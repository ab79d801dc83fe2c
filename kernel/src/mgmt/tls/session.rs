//! One connection's TLS, with no I/O.
//!
//! rustls is given one record at a time. That bounds both a turn's work and what is buffered.

use alloc::sync::Arc;
use alloc::vec::Vec;

use rustls::ServerConfig;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, EncryptError, UnbufferedStatus,
};

/// The first byte that a TLS client sends.
pub(crate) const HANDSHAKE: u8 = 22;
const HEADER: usize = 5;
/// The largest record of RFC 8446, section 5.2. The records of one handshake message share it.
const MAX_INCOMING: usize = HEADER + (1 << 14) + 256;
/// The most bytes that are sealed at once.
const MAX_SEALED: usize = 8 << 10;
/// Room for a record's header and tag, and for a KeyUpdate before it.
const OVERHEAD: usize = 128;
/// A fatal `internal_error`, in the clear.
const INTERNAL_ERROR: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

#[derive(Default)]
pub(crate) struct Session {
    /// `None` until the first record has had its turn.
    tls: Option<UnbufferedServerConnection>,
    /// What rustls keeps of a handshake message, and from `kept` on the record that is arriving.
    incoming: Vec<u8>,
    kept: usize,
    /// What the client has said, and nobody has taken yet.
    pub plaintext: Vec<u8>,
    /// What is still to be sent to the client.
    pub outgoing: Vec<u8>,
    has_peer_closed: bool,
    /// Whether it has failed or been closed. rustls is asked nothing after that.
    is_over: bool,
}

/// What to send once the records so far are dealt with.
#[derive(Clone, Copy)]
enum Then<'a> {
    Nothing,
    Data(&'a [u8]),
    Close,
}

impl Session {
    /// Takes the bytes up to the end of the next record, and says how many those were.
    pub fn gather(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while taken < bytes.len() && self.missing() > 0 && !self.has_ended() {
            let missing = self.missing();
            if self.incoming.len() + missing > MAX_INCOMING {
                self.is_over = true;
                break;
            }
            let count = missing.min(bytes.len() - taken);
            self.incoming.reserve_exact(missing);
            self.incoming.extend_from_slice(&bytes[taken..][..count]);
            taken += count;
        }
        taken
    }

    fn missing(&self) -> usize {
        let record = &self.incoming[self.kept..];
        let length = match *record {
            [_, _, _, high, low, ..] => u16::from_be_bytes([high, low]).into(),
            _ => 0_usize,
        };
        HEADER + length - record.len()
    }

    /// The next record, once it is whole.
    pub fn record(&self) -> Option<&[u8]> {
        (self.missing() == 0 && !self.is_over).then(|| &self.incoming[self.kept..])
    }

    /// Whether the key exchange and the signature, which are all that is dear, are done.
    pub fn has_keys(&self) -> bool {
        (self.tls.as_ref()).is_some_and(|tls| tls.negotiated_key_exchange_group().is_some())
    }

    pub fn can_send(&self) -> bool {
        !self.is_over && self.tls.as_ref().is_some_and(|tls| !tls.is_handshaking())
    }

    /// Whether no more plaintext will come.
    pub fn has_ended(&self) -> bool {
        self.is_over || self.has_peer_closed
    }

    /// Reads a record that may end a ClientHello. Without settings, it turns the client away.
    pub fn greet(&mut self, config: Option<Arc<ServerConfig>>) {
        if self.tls.is_none() {
            self.tls = config.and_then(|it| UnbufferedServerConnection::new(it).ok());
        }
        if self.tls.is_none() {
            self.outgoing.extend(INTERNAL_ERROR);
            self.is_over = true;
        }
        self.open_record();
    }

    /// Reads the next record, if it is whole.
    pub fn open_record(&mut self) {
        if self.record().is_some() {
            self.kept = self.incoming.len();
            self.run(Then::Nothing);
            self.incoming.shrink_to_fit();
        }
    }

    /// Seals the start of `bytes`, and says how many those were.
    pub fn send(&mut self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..bytes.len().min(MAX_SEALED)];
        self.run(Then::Data(bytes));
        bytes.len()
    }

    pub fn close(&mut self) {
        if self.can_send() {
            self.run(Then::Close);
        }
        self.is_over = true;
    }

    fn run(&mut self, then: Then<'_>) {
        while !self.is_over {
            match self.advance(then) {
                Some(true) => {}
                Some(false) => return,
                None => self.fail(),
            }
        }
    }

    /// Says whether there is more to do, or gives `None` on an error.
    fn advance(&mut self, then: Then<'_>) -> Option<bool> {
        let (tls, outgoing) = (self.tls.as_mut()?, &mut self.outgoing);
        let UnbufferedStatus { mut discard, state } =
            tls.process_tls_records(&mut self.incoming[..self.kept]);
        let mut has_more = true;
        match (state.ok()?, then) {
            (ConnectionState::ReadTraffic(mut traffic), _) => {
                while let Some(record) = traffic.next_record() {
                    let record = record.ok()?;
                    discard += record.discard;
                    self.plaintext.reserve_exact(record.payload.len());
                    self.plaintext.extend_from_slice(record.payload);
                }
            }
            (ConnectionState::EncodeTlsData(data), _) => encode(data, outgoing)?,
            (ConnectionState::TransmitTlsData(data), _) => data.done(),
            (ConnectionState::PeerClosed, _) => self.has_peer_closed = true,
            (
                ConnectionState::WriteTraffic(_) | ConnectionState::BlockedHandshake,
                Then::Nothing,
            ) => has_more = false,
            (ConnectionState::WriteTraffic(mut traffic), Then::Data(bytes)) => {
                seal(outgoing, bytes.len(), |room| traffic.encrypt(bytes, room))?;
                has_more = false;
            }
            (ConnectionState::WriteTraffic(mut traffic), Then::Close) => {
                seal(outgoing, 0, |room| traffic.queue_close_notify(room))?;
                has_more = false;
            }
            _ => return None,
        }
        self.kept = self.kept.checked_sub(discard)?;
        self.incoming.drain(..discard);
        Some(has_more)
    }

    /// Collects the alert that tells the client why.
    fn fail(&mut self) {
        self.is_over = true;
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write())
            && let Ok(ConnectionState::EncodeTlsData(data)) = tls.process_tls_records(&mut []).state
            && encode(data, &mut self.outgoing).is_some()
        {}
    }

    /// The bytes that its buffers take.
    #[cfg(feature = "fuzz")]
    pub fn footprint(&self) -> usize {
        self.incoming.capacity() + self.plaintext.capacity() + self.outgoing.capacity()
    }
}

fn encode(mut data: EncodeTlsData<'_, ServerConnectionData>, out: &mut Vec<u8>) -> Option<()> {
    let Err(EncodeError::InsufficientSize(lack)) = data.encode(&mut []) else {
        return None;
    };
    data.encode(extend(out, lack.required_size)).ok().map(drop)
}

fn seal(
    out: &mut Vec<u8>,
    length: usize,
    write: impl FnOnce(&mut [u8]) -> Result<usize, EncryptError>,
) -> Option<()> {
    let start = out.len();
    let written = write(extend(out, length + OVERHEAD)).ok();
    out.truncate(start + written.unwrap_or(0));
    written.map(drop)
}

/// Gives the new bytes.
fn extend(out: &mut Vec<u8>, count: usize) -> &mut [u8] {
    let start = out.len();
    out.reserve_exact(count);
    out.resize(start + count, 0);
    &mut out[start..]
}
