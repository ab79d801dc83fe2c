//! TLS between a queue's PDUs and its socket.

use std::collections::VecDeque;

use tls_psk::testing::{Client, Greeted, records};
use tls_psk::{Framer, HEADER_SIZE, MAX_PLAINTEXT, MAX_RECORD, Session};

/// A pre-shared key, as TLS itself uses it.
#[derive(Clone, Debug)]
pub struct Psk {
    /// Its identity.
    pub identity: String,
    /// The key.
    pub key: Vec<u8>,
}

pub(crate) struct Tls {
    /// Each gives way to the next.
    client: Option<Client>,
    greeted: Option<Greeted>,
    session: Option<Session>,
    framer: Framer,
    record: Vec<u8>,
    /// What the socket has yet to take.
    sealed: VecDeque<u8>,
}

impl Tls {
    pub fn new(psk: &Psk) -> Self {
        let client = Client::new(psk.identity.as_bytes(), &psk.key);
        Self {
            sealed: records(&client.hello, MAX_PLAINTEXT).into(),
            client: Some(client),
            greeted: None,
            session: None,
            framer: Framer::default(),
            record: vec![0; MAX_RECORD],
        }
    }

    /// Takes all of `plain` once the handshake has ended, and gives what is to be sent.
    pub fn seal(&mut self, plain: &mut VecDeque<u8>) -> &mut VecDeque<u8> {
        if let Some(session) = &mut self.session {
            (self.sealed).extend(session.protect(plain.make_contiguous(), MAX_PLAINTEXT));
            plain.clear();
        }
        &mut self.sealed
    }

    /// Adds to `plain` what the records in `bytes` hold. It panics at a record that is not sound.
    pub fn open(&mut self, mut bytes: &[u8], plain: &mut Vec<u8>) {
        while let Some(length) =
            (self.framer.gather(&mut bytes, &mut self.record)).expect("a TLS record")
        {
            let record = &mut self.record[..length];
            if let Some(session) = &mut self.session {
                let length = session.open(record).expect("a sound TLS record");
                plain.extend_from_slice(&record[HEADER_SIZE..][..length]);
            } else if let Some(client) = self.client.take() {
                self.greeted = Some(client.greet(record));
            } else if let Some((session, finished)) =
                (self.greeted.as_mut()).and_then(|it| it.take(record, MAX_PLAINTEXT))
            {
                self.session = Some(session);
                self.sealed.extend(finished);
            }
        }
    }
}
